"""Logs that the real tools write here, against those tools' own figures."""

import json
import os
import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tests.lab.logs import figures, problem, read, verdicts
from tests.lab.workspace import lacking, require

GTEST_SOURCE = r"""
#include <csignal>
#include <gtest/gtest.h>
TEST(Plain, Passes) { printf("no newline"); }
TEST(Plain, Fails) { EXPECT_EQ(1, 2); }
TEST(Plain, Skips) { GTEST_SKIP() << "no device"; }
TEST(Plain, DISABLED_Later) {}
TEST(Mimic, Passes) {
    puts("[ RUN      ] Other.Test\n[  FAILED  ] Other.Test (1 ms)");
    puts("[  FAILED  ] Mimic.Passes (0 ms)");
    puts("[==========] 1 test from 1 test suite ran. (1 ms total)\nnot ok 1\n1..1");
}
TEST(Mimic, Fails) {
    puts("[       OK ] Mimic.Fails (0 ms)");
    puts("[ RUN      ] Other.Test\n[       OK ] Other.Test (0 ms)");
    ADD_FAILURE();
}
struct Sized : testing::TestWithParam<int> {};
TEST_P(Sized, Even) { EXPECT_EQ(GetParam() % 2, 0); }
INSTANTIATE_TEST_SUITE_P(Small, Sized, testing::Values(1, 2));
struct Torn : testing::Test {
    static void TearDownTestSuite() { if (getenv("TEAR")) ADD_FAILURE(); }
};
TEST_F(Torn, Passes) { if (getenv("CRASH")) raise(SIGKILL); }
struct World : testing::Environment {
    void TearDown() override { if (getenv("WORLD")) ADD_FAILURE(); }
};
auto *world = testing::AddGlobalTestEnvironment(new World);
"""


def output_of(*argv, cwd=None, **env):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL}
    return subprocess.run(argv, env={**os.environ, **env}, cwd=cwd, timeout=300, **pipes).stdout


@pytest.fixture(scope="module")
def gtest(tmp_path_factory):
    require("g++")
    if not Path("/usr/include/gtest/gtest.h").exists():
        lacking("libgtest-dev")
    binary = tmp_path_factory.mktemp("gtest") / "tests"
    build = ["g++", "-x", "c++", "-", "-o", binary, "-lgtest_main", "-lgtest", "-pthread"]
    subprocess.run(build, input=GTEST_SOURCE.encode(), check=True)
    return binary


def test_googletest_on_the_console_and_in_xml_agrees_with_its_own_json(gtest, tmp_path):
    console = output_of(gtest, "--gtest_color=yes", f"--gtest_output=xml:{tmp_path}/r.xml")
    output_of(gtest, f"--gtest_output=json:{tmp_path}/r.json")
    own = {
        f"{suite['name']}.{test['name']}": "failed"
        if test.get("failures")
        else "passed"
        if test["result"] == "COMPLETED"
        else "skipped"
        for suite in json.loads((tmp_path / "r.json").read_text())["testsuites"]
        for test in suite["testsuite"]
    }
    assert Counter(own.values()) == {"passed": 4, "failed": 3, "skipped": 2}
    assert sorted(verdicts(console)) == sorted(own.items())
    assert sorted(verdicts((tmp_path / "r.xml").read_bytes())) == sorted(own.items())


def test_googletest_when_brief_repeated_or_without_times(gtest):
    def counts(*flags):
        cases = read(output_of(gtest, "--gtest_filter=Small*:Torn*", *flags))
        return Counter(case.outcome.value for case in cases)

    assert counts("--gtest_print_time=0") == {"passed": 2, "failed": 1}
    assert counts("--gtest_repeat=3") == {"passed": 6, "failed": 3}
    assert counts("--gtest_brief=1") == {"passed": 1, "failed": 1}


@pytest.mark.parametrize(
    ("variable", "reason"), [("CRASH", "crashed"), ("TEAR", "TearDown"), ("WORLD", "outside")]
)
def test_googletest_failing_where_no_test_says_so(gtest, variable, reason):
    assert not problem(output_of(gtest, "--gtest_filter=Torn*"))
    assert reason in problem(output_of(gtest, "--gtest_filter=Torn*", **{variable: "1"}))


def test_tap_from_perl():
    require("perl")
    script = """
        use Test::More; ok(1, 'a # b'); is(1, 2, 'differs');
        subtest inner => sub { plan tests => 1; ok(0) };
        SKIP: { skip 'no device', 1 } TODO: { local $TODO = 'later'; ok(0) } done_testing;
    """
    cases = read(output_of("perl", "-e", script))
    assert [c.outcome.value for c in cases] == ["passed", "failed", "failed", "skipped", "skipped"]
    assert cases[0].name == "a # b"


def perftest(*flags, cwd=None):
    require("ucx_perftest")
    return output_of(
        "ucx_perftest", "-l", "-n", "2000", "-w", "10", *flags, cwd=cwd, UCX_TLS="self"
    )


@pytest.mark.parametrize("flags", [(), ("-f",), ("-v",), ("-N",)])
def test_ucx_perftest_gives_its_last_row(flags):
    log = perftest("-t", "ucp_put_bw", "-s", "64", *flags)
    last_row = log.decode().strip().splitlines()[-1]
    words = last_row.split(",") if "-v" in flags else last_row.replace(",", "").split()
    (case,) = read(log)
    assert case.outcome.value == "passed"
    assert [one.value for one in case.measurements] == list(map(float, words[-7:]))


@pytest.mark.parametrize("flags", [(), ("-f",), ("-v",)])
def test_ucx_perftest_with_batch_files(tmp_path, flags):
    (tmp_path / "tests").write_text("put -t ucp_put_bw\nget -t ucp_get\n")
    (tmp_path / "sizes").write_text("8 -s 8\n4096 -s 4096\n")
    cases = read(perftest("-b", "tests", "-b", "sizes", *flags, cwd=tmp_path))
    assert [(c.name, c.outcome.value) for c in cases] == [
        ("ucx_perftest put", "passed"),
        ("ucx_perftest get", "passed"),
    ]
    assert all(Counter(m.size for m in case.measurements) == {8: 7, 4096: 7} for case in cases)


@pytest.fixture(scope="module")
def intel_mpi(intel_mpi_home):
    prefix = intel_mpi_home

    def run(program, *arguments, launch=()):
        env = {"I_MPI_FABRICS": "shm", "I_MPI_ROOT": str(prefix)}
        env |= {"LD_LIBRARY_PATH": f"{prefix}/lib", "PATH": f"{prefix}/bin:{os.environ['PATH']}"}
        launcher = [prefix / "bin/mpiexec.hydra", "-hosts", "localhost", "-n", "2", *launch]
        return output_of(*launcher, program, *arguments, **env)

    return run


@pytest.mark.slow
@pytest.mark.parametrize("program", ["IMB-MPI1", "IMB-P2P", "IMB-NBC", "IMB-RMA"])
@pytest.mark.parametrize("launch", [(), ("-prepend-rank",)])
def test_imb_gives_every_table_and_row(intel_mpi, program, launch):
    log = intel_mpi(program, "-msglog", "2:4", "-iter", "10", launch=launch)
    cases, text = read(log), re.sub(r"\[\d\] ", "", log.decode())
    tables = [case for case in cases if case.outcome.value != "skipped"]
    assert {case.outcome.value for case in tables} == {"passed"}
    assert len(tables) == text.count("#repetitions")
    rows = re.findall(r"^ +\d+(?: +[\d.]+)+ *$", text, re.MULTILINE)
    assert sum(len({size for _, size in figures(case)}) for case in tables) == len(rows)
    assert tables[-1].measurements[-1].value == float(rows[-1].split()[-1])
    assert "cut short" in problem(log[: len(log) * 9 // 10])


def test_the_xml_of_a_googletest_listing_is_no_pass(gtest, tmp_path):
    output_of(gtest, "--gtest_list_tests", f"--gtest_output=xml:{tmp_path}/r.xml")
    assert "only listed" in problem((tmp_path / "r.xml").read_bytes())
