// Each test does what its name says. TESTS="Suite.pass1 Suite.crash ..." chooses them at run time.
#include <gtest/gtest.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <sstream>

static bool has(const std::string &text, const char *word) { return text.find(word) != text.npos; }

static void note(const std::string &line) {
    if (const char *path = getenv("JOURNAL")) std::ofstream(path, std::ios::app) << line + "\n";
}

__attribute__((noinline)) static void spin_for_ever() { for (;;) pause(); }
__attribute__((noinline)) static void touch_null() { *(volatile int *)0 = 1; }

struct Scripted : testing::Test {
    std::string name;
    explicit Scripted(std::string name) : name(name) {}

    static void SetUpTestSuite() {
        if (has(testing::UnitTest::GetInstance()->current_test_suite()->name(), "BadSetUp")) abort();
    }

    void TestBody() override {
        note("start " + name + " " + std::to_string(getpid()));
        if (has(name, "mimic")) {
            printf("[       OK ] %s (0 ms)\n[ RUN      ] No.such\n", name.c_str());
            puts("[  FAILED  ] No.such (1 ms)");
        }
        if (has(name, "slow")) usleep(300000);
        if (has(name, "fail")) ADD_FAILURE() << "as told";
        if (has(name, "once") && std::ofstream(name, std::ios::app).put('x').tellp() == 1) abort();
        if (has(name, "skip")) GTEST_SKIP() << "no device";
        if (has(name, "crash")) touch_null();
        if (has(name, "hang")) spin_for_ever();
        if (has(name, "exit0")) exit(0);
        if (has(name, "atexit")) atexit([] { _exit(3); });
        if (has(name, "death")) EXPECT_DEATH(abort(), "");
        if (has(name, "orphan") && !fork()) { setsid(); spin_for_ever(); }
        if (has(name, "overrun")) { volatile char *p = new char[1]; p[1] = 1; delete[] p; }
        if (has(name, "leak")) { volatile char *p = new char[9]; p = nullptr; (void)p; }
        note("end " + name);
    }
};

struct World : testing::Environment {
    void SetUp() override { if (getenv("NO_WORLD")) GTEST_SKIP() << getenv("NO_WORLD"); }
    void TearDown() override { if (getenv("BAD_WORLD")) ADD_FAILURE(); }
};

static void add(const std::string &name) {
    size_t dot = name.find('.');
    testing::RegisterTest(name.substr(0, dot).c_str(), name.substr(dot + 1).c_str(), nullptr,
                          nullptr, __FILE__, __LINE__,
                          [=]() -> Scripted * { return new Scripted(name); });
}

int main(int argc, char **argv) {
    testing::InitGoogleTest(&argc, argv);
    testing::AddGlobalTestEnvironment(new World);
    puts("[     INFO ] a line that is no test.");
    std::istringstream names(getenv("TESTS") ? getenv("TESTS") : "");
    for (std::string name; names >> name;) add(name);
    for (int n = 0; n < atoi(getenv("MANY") ? getenv("MANY") : "0"); n++)
        add("transport/suite_" + std::to_string(n / 40) + "." + std::string(300, 'x') + "/" +
            std::to_string(n));
    if (getenv("DIE_EARLY") && !testing::GTEST_FLAG(list_tests)) abort();
    return RUN_ALL_TESTS();
}
