"""`run-ctest` gives each test the result that ctest gives it, unless that is a false pass."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from fabci.suites.project.ctest import python_pattern
from tests.lab.workspace import lacking, require

slow = pytest.mark.slow
HEAD = """cmake_minimum_required(VERSION 3.22)
project(Demo {languages})
enable_testing()
function(sh name code)
  add_test(NAME ${{name}} COMMAND sh -c "${{code}}")
  if(ARGN)
    set_tests_properties(${{name}} PROPERTIES ${{ARGN}})
  endif()
endfunction()
"""


@pytest.fixture
def cmake(ws):
    require("cmake", "ctest")

    def write(text, languages="NONE"):
        ws.write("demo/CMakeLists.txt", HEAD.format(languages=languages) + text)
        return lambda *flags, **options: ws.run("run-ctest", "--source=demo", *flags, **options)

    return write


PROPERTIES = r"""
sh(good "echo hello")
sh(bad "echo sorry && exit 3")
sh(will-fail "exit 1" WILL_FAIL ON)
sh(will-fail-passes "true" WILL_FAIL ON)
sh(will-fail-crashes "kill -KILL $$" WILL_FAIL ON)
sh(will-fail-by-text "echo oops" WILL_FAIL ON FAIL_REGULAR_EXPRESSION oops)
sh(pass-text "echo a && echo b{2} && exit 1" PASS_REGULAR_EXPRESSION "^a.b{2}")
sh(pass-text-absent "echo b && echo a" PASS_REGULAR_EXPRESSION "^a")
sh(fail-text "echo ERROR 7" FAIL_REGULAR_EXPRESSION "ERROR [0-9]")
sh(skip-code "exit 9" SKIP_RETURN_CODE 9)
sh(skip-text "echo no device && exit 1" SKIP_REGULAR_EXPRESSION "no device")
sh(skip-text-crashes "echo no device && kill -KILL $$" SKIP_REGULAR_EXPRESSION "no device")
sh(disabled "false" DISABLED ON)
sh(environment "test $A = 1:2" ENVIRONMENT A=1 ENVIRONMENT_MODIFICATION A=path_list_append:2)
sh(directory "test -f CMakeLists.txt" WORKING_DIRECTORY ${CMAKE_SOURCE_DIR})
sh(has-file "true" REQUIRED_FILES CMakeCache.txt)
sh(lacks-file "true" REQUIRED_FILES nothing WILL_FAIL ON)
add_test(NAME lacks-program COMMAND nothing)
set_tests_properties(lacks-program PROPERTIES WILL_FAIL ON)
"""
ENDINGS = """
sh(hangs "sleep 600" TIMEOUT 0.3)
sh(hangs-after-match "echo go && sleep 600" TIMEOUT 500)
set_property(TEST hangs-after-match PROPERTY TIMEOUT_AFTER_MATCH 0.3 go)
sh(ends-after-match "echo go")
set_property(TEST ends-after-match PROPERTY TIMEOUT_AFTER_MATCH 100 go)
"""


@pytest.mark.parametrize("tests", [PROPERTIES, pytest.param(ENDINGS, marks=slow)], ids=["0", "1"])
def test_the_results_are_ctests_own(ws, cmake, tests):
    cmake(tests)(code=1)
    entry = Path(ws.suites()["ctest(demo-gcc-reg)"]["properties"]["prefix"]).parent
    said = subprocess.run(["ctest"], cwd=entry / "build", capture_output=True, text=True).stdout
    meanings = {"Passed": "passed", "Skipped": "skipped", "Not Run (Disabled)": "skipped"}
    meanings |= {"Not Run": "error"}
    theirs = re.findall(r"Test +#\d+: (\S+) \.+[ *]*(Not Run(?: \(Disabled\))?|\w+)", said)
    assert ws.outcomes("ctest") == {name: meanings.get(word, "failed") for name, word in theirs}
    if tests is PROPERTIES:
        bad = ws.cases("ctest")["bad"]
        assert bad["outputs"][0]["excerpt"].strip() == "sorry" and "^bad$" in bad["reproduce"]
        assert "hello" in ws.log(ws.cases("ctest")["good"]["outputs"][0])
        stored = (entry / "build/CTestTestfile.cmake").read_text()
        assert str(entry / "source") in stored and "warmed/" not in stored


LAUNCHED = """
add_test(NAME absent COMMAND timeout 60 ${CMAKE_BINARY_DIR}/absent)
add_test(NAME absent-by-name COMMAND ${CMAKE_COMMAND} -E env A=1 absent)
add_test(NAME present COMMAND timeout 60 cat ${CMAKE_BINARY_DIR}/absent)
sh(make "cp /bin/false made")
add_test(NAME made COMMAND timeout 60 ./made)
set_tests_properties(absent absent-by-name present made PROPERTIES WILL_FAIL ON)
set_tests_properties(made PROPERTIES DEPENDS make)
"""


def test_a_launcher_that_lacks_its_program_is_not_the_failure_that_a_test_expects(ws, cmake):
    cmake(LAUNCHED)(code=1)
    assert ws.outcomes("ctest") == {
        **dict.fromkeys(["absent", "absent-by-name"], "error"),
        **dict.fromkeys(["present", "make", "made"], "passed"),
    }


FIXTURES = """
sh(uses "kill -0 $(cat pid) && echo uses >> $TRACE && (test -e $TRACE.2 || ! touch $TRACE.2)"
   FIXTURES_REQUIRED server LABELS net)
sh(stop "kill $(cat pid) && echo stop >> $TRACE" FIXTURES_CLEANUP server)
sh(start "sleep 600 >/dev/null 2>&1 & echo $! > pid && echo start >> $TRACE && exit $BROKEN"
   FIXTURES_SETUP server)
sh(second "test -e first.done" DEPENDS first)
sh(first "touch first.done")
sh(other "true")
"""


@pytest.fixture
def fixtures(ws, cmake):
    ws.env |= {"TRACE": str(ws.tmp / "trace"), "BROKEN": "0"}
    return cmake(FIXTURES)


def test_a_filter_and_a_retry_bring_the_fixture_and_its_daemon(ws, fixtures):
    fixtures("--label", "net", "--retries", "1")
    assert (ws.tmp / "trace").read_text().split() == ["start", "uses", "stop"] * 2
    assert ws.outcomes("ctest") == dict.fromkeys(["start", "uses", "stop"], "passed")
    assert [name for name, case in ws.cases("ctest").items() if case.get("flaky")] == ["uses"]


@slow
def test_a_failed_setup_keeps_its_tests_from_running_even_if_it_is_known(ws, fixtures):
    ws.write("fabci.toml", '[[known_failures]]\ntest = "start"\nreason = "no"')
    fixtures(env={"BROKEN": "1"}, code=1)
    assert (ws.tmp / "trace").read_text().split() == ["start", "stop"]
    assert ws.cases("ctest")["uses"]["reason"] == 'not run: "start" failed'
    assert ws.outcomes("ctest")["second"] == "passed"


@slow
def test_fail_fast_still_cleans_up(ws, cmake):
    ws.env |= {"TRACE": str(ws.tmp / "trace"), "BROKEN": "0"}
    cmake(FIXTURES + 'sh(last "true" DEPENDS uses)')("--fail-fast", code=1)
    assert (ws.tmp / "trace").read_text().split() == ["start", "uses", "stop"]
    assert ws.outcomes("ctest")["last"] == "skipped"


@slow
def test_shards_keep_related_tests_together_and_known_failures_apply(ws, fixtures):
    ws.write("fabci.toml", '[[known_failures]]\ntest = "uses"\nreason = "the first time"')
    for worker in range(3):
        fixtures("--worker", worker, "--nworkers", 3)
    shares = [set(ws.outcomes(f"ctest(demo-gcc-reg-worker{n}")) for n in range(3)]
    assert shares == [{"start", "uses", "stop"}, {"first", "second"}, {"other"}]
    ws.run("exit-status")


@slow
def test_locks_and_serial_tests_keep_tests_apart(ws, cmake):
    alone = "mkdir held && sleep 0.2 && rmdir held"
    tests = [f'sh(locked{n} "{alone}" RESOURCE_LOCK port)\n' for n in range(3)]
    tests += [f'sh(serial{n} "{alone}" RUN_SERIAL ON)\n' for n in range(2)]
    cmake("".join(tests))("--jobs", 5)


@slow
def test_nothing_to_run_is_no_pass(ws, cmake):
    assert "defines no test" in cmake("")(code=1).text
    cmake("")("--allow-empty")
    run = cmake('sh(one "true")\nsh(two "false")')
    assert "no test is selected" in run("--filter", "three", code=1).text
    assert '"tree" matches no test' in run("--exclude", "two", "--exclude", "tree").text
    assert ws.outcomes("ctest") == {"one": "passed", "two": "skipped"}


@slow
def test_a_wrapper_a_repeat_and_a_dry_run(ws, cmake):
    run = cmake('sh(one "test $WRAPPED" REQUIRED_FILES CMakeCache.txt)')
    assert "known once the project is built" in run("--dry-run").stdout and not ws.cache.exists()
    run("--wrapper", "env WRAPPED=1", "--repeat", 2)
    assert ws.cases("ctest")["one"]["repetitions"] == 2
    assert "test $WRAPPED" in run("--dry-run").stdout


@slow
def test_a_googletest_program_that_ran_nothing_does_not_pass(ws, cmake):
    if not Path("/usr/include/gtest/gtest.h").exists():
        lacking("googletest")
    ws.write(
        "demo/unit.cc",
        "#include <gtest/gtest.h>\nTEST(A, Good) {}\nTEST(A, Skips) { GTEST_SKIP(); }\n"
        "TEST(A, Bad) { FAIL(); }\n",
    )
    filters = {"good": "A.Good", "none": "A.Renamed", "skips": "A.Skips", "mixed": "A.*"}
    text = "add_executable(unit unit.cc)\ntarget_link_libraries(unit gtest_main gtest pthread)\n"
    text += "".join(f"add_test({name} unit --gtest_filter={f})\n" for name, f in filters.items())
    text += "set_tests_properties(mixed PROPERTIES SKIP_REGULAR_EXPRESSION SKIPPED)\n"
    cmake(text, "CXX")(code=1)
    expected = {"good": "passed", "none": "failed", "skips": "skipped", "mixed": "failed"}
    assert ws.outcomes("ctest") == expected
    words = shlex.split(ws.cases("ctest")["none"]["reproduce"])
    ws.run(*words[words.index("run-ctest") :], code=1)
    assert ws.outcomes("ctest", "fabci-out-rerun") == {"none": "failed"}


@pytest.mark.parametrize(
    ("pattern", "text", "matches"),
    [
        (r"\d", "d", True),
        (r"\d", "1", False),
        (r"a{2}", "aa", False),
        (r"a$", "a\n", False),
        (r"[\]x", "\\x", True),
        (r"[]a]", "]", True),
        (r"\[  SKIPPED \]", "[  SKIPPED ]", True),
    ],
)
def test_regular_expressions_are_cmakes(pattern, text, matches):
    assert bool(python_pattern(pattern).search(text)) == matches


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["run-ctest"], "has no CMakeLists.txt"),
        (["run-tests"], "run `fabci init`"),
        (["run-ctest", "--missing", "maybe"], 'unknown value "maybe"'),
    ],
)
def test_bad_usage(ws, flags, message):
    assert message in ws.run(*flags, code=2).stderr and not ws.cache.exists()
