"""--wrapper, with real valgrind, strace and perf."""

import sqlite3
import subprocess

import pytest

from tests.lab.workspace import lacking, require

SLOW = pytest.mark.slow
PLUGIN = """
from dataclasses import dataclass
from fabci.api import Command, Metric, Program, suite

@suite("bench")
def bench(context):
    time = Metric("time", r"took (\\d+)", "s", "lower")
    yield Program("time", Command(["echo", "took 5"]), metrics=[time])

@dataclass
class Options:
    repeat: int = 1

@suite("own", options=Options)
def own(context, options):
    yield Program(f"repeat is {options.repeat}", Command(["true"]))
"""


def require_tool(wrapper):
    require(tool := wrapper.split()[0])
    if tool == "perf" and subprocess.run(["perf", "stat", "true"], capture_output=True).returncode:
        lacking("a perf that may count")


@pytest.mark.parametrize(
    ("wrapper", "wrote"),
    [
        ("strace -f -o {log}.out", b"listen("),
        pytest.param("valgrind --log-file={log}.out", b"ERROR SUMMARY: 0", marks=SLOW),
        pytest.param("perf stat -o {log}.out", b"task-clock", marks=SLOW),
        pytest.param("perf record -e cpu-clock -N -o {log}.out", b"PERFILE2", marks=SLOW),
    ],
)
def test_a_pair_meets_under_a_tool_whose_files_are_kept(anywhere, steps, pair, wrapper, wrote):
    require_tool(wrapper)
    anywhere.run(*pair(steps("serve", "{port}"), steps("call", "{port}")), "--wrapper", wrapper)
    client, server = sorted(anywhere.path.glob("fabci-out/logs/**/*.out"))
    assert client.name.endswith(".client.out") and wrote in server.read_bytes()


@SLOW
def test_what_valgrind_finds_fails_the_test_and_a_plain_pass_does_not_clear_it(ws, steps):
    require("valgrind")
    task = ["run-loopback-app", "--name", "a", "--command", steps("overrun")]
    assert "Invalid write" in ws.run(*task, "--wrapper", "valgrind -q", code=1).stdout
    ws.run(*task)
    ws.run("exit-status", code=1)


@SLOW
@pytest.mark.parametrize("wrapper", ["perf stat", "strace -o /dev/null", "valgrind -q"])
def test_a_crash_under_a_tool_fails(ws, steps, wrapper):
    require_tool(wrapper)
    ws.run("run-loopback-app", "--command", steps("crash"), "--wrapper", wrapper, code=1)
    assert "app ended with" in ws.only_case()["reason"]


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        ("true", "did not run a trial program"),
        ("sh -c '\"$@\"; true' sh", "so failed tests would pass"),
        ("no-such-tool", "cannot run"),
        ("strace | less", "needs a shell"),
    ],
)
def test_a_wrapper_that_cannot_work_is_refused(ws, wrapper, message):
    result = ws.run("run-loopback-app", "--command", "true", "--wrapper", wrapper, code=None)
    assert result.returncode in (2, 65) and message in result.text


def test_the_place_of_the_wrapper_can_be_marked(ws):
    task = ["run-loopback-app", "--command", "nice {wrapper} printenv A"]
    assert "nice printenv A" in ws.run(*task, "--dry-run").stdout
    assert (
        "nice env A=1 env printenv A" in ws.run(*task, "--wrapper", "A=1 env", "--dry-run").stdout
    )
    ws.run(*task, "--env", "A=1")


def test_figures_under_a_wrapper_reach_no_limit_and_no_history(ws):
    ws.write("checks.py", PLUGIN)
    limit = '[[limits]]\ntest = "time"\nmeasurement = "time"\nmax = 1\n'
    ws.write("fabci.toml", f'plugins = ["checks.py"]\n{limit}')
    ws.run("run-bench", "--wrapper", "nice")
    assert "measurements" not in ws.only_case()
    assert "over the limit" in ws.run("run-bench", code=1).stdout
    (history,) = ws.state.glob("history*.sqlite*")
    assert sqlite3.connect(history).execute("SELECT name FROM suites").fetchall() == [("bench()",)]
    assert "repeat is 3" in ws.run("run-own", "--repeat", "3").stderr  # its own option


@SLOW
def test_each_batch_of_gtests_is_wrapped(ws, binary):
    require("valgrind")
    task, env = (
        ["run-gtest", "--binary", binary, "--wrapper", "valgrind"],
        {"TESTS": "A.a A.overrun"},
    )
    ws.run(*task, "--jobs", "1", env=env, code=1)
    assert ws.outcomes() == {"A.a": "passed", "A.overrun": "failed"}
    assert "does not go with --valgrind" in ws.run(*task, "--valgrind", env=env, code=2).stderr


@SLOW
def test_make_check_wraps_the_real_programs_and_repeats(ws):
    require("valgrind", "autoreconf", "libtoolize")
    ws.write(
        "p/configure.ac",
        "AC_INIT([p], [1])\nAM_INIT_AUTOMAKE([foreign])\nLT_INIT\n"
        "AC_CONFIG_FILES([Makefile])\nAC_OUTPUT\n",
    )
    ws.write(
        "p/Makefile.am",
        "lib_LTLIBRARIES = libp.la\nlibp_la_SOURCES = p.c\n"
        "check_PROGRAMS = t\nt_LDADD = libp.la\nTESTS = t\n",
    )
    ws.write(
        "p/p.c", "#include <stdlib.h>\nvoid p(void) { volatile char *a = malloc(1); a[1] = 1; }\n"
    )
    ws.write("p/t.c", "void p(void);\nint main(void) { p(); }\n")
    ws.write("fabci.toml", 'project = "p"\n[recipes.p]\nsource = "p"\n')
    ws.run("make-check", "--wrapper", "valgrind -q", "--repeat", "2", code=1)
    case = ws.cases("make-check")["t"]
    assert case["failed_repetitions"] == 2 and "Invalid write" in case["reason"]
