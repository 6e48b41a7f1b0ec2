"""--repeat and --until-fail."""

import signal
import subprocess

import pytest

from fabci.runtime.definition import TASKS, TEST_SUITE
from fabci.tasks.flags import DIAGNOSIS_FLAGS
from tests.lab.workspace import eventually, require

SLOW = pytest.mark.slow


def failing_in(*numbers):
    """A task whose test counts its runs in the file `runs`, and fails in these."""
    code = f"echo >>runs; case $(wc -l <runs) in {'|'.join(map(str, numbers))}) exit 7; esac"
    return ["run-loopback-app", "--name", "a", "--command", f"sh -c '{code}'"]


def runs(ws):
    return (ws.path / "runs").read_text().count("\n")


def logs(ws):
    return sorted(path.name for path in ws.path.glob("fabci-out/logs/*/*"))


def test_one_failure_fails_the_test_whatever_is_tried_again(ws):
    result = ws.run(*failing_in(2, 4), "--repeat", "8", "--retries", "2", code=1)
    case = ws.only_case()
    assert case["reason"].startswith("failed 2 of 8 repetitions (25%), first in number 2: ")
    assert (case["repetitions"], case["failed_repetitions"], runs(ws)) == (8, 2, 8)
    assert "2 of 8 runs failed (25%)" in result.stderr and case["reason"] in result.stdout
    assert logs(ws) == ["repetition-2", "repetition-4"]
    ws.run("rerun-failed", code=1)
    assert "does not excuse a failed repetition" in ws.only_case()["reason"] and runs(ws) == 16


def test_until_fail_stops_at_a_failure_or_at_the_count(ws):
    ws.run(*failing_in(6), "--until-fail", "--repeat", "3")
    assert ws.only_case()["reason"] == "passed 3 repetitions" and logs(ws) == ["repetition-3"]
    ws.run(*failing_in(6), "--until-fail", code=1)
    assert ws.only_case()["reason"].startswith("failed 1 of 3 repetitions (33.3%)")
    assert runs(ws) == 6


def test_a_known_failure_gets_its_rate(ws):
    ws.write("fabci.toml", '[[known_failures]]\ntest = "a"\nreason = "old"\n')
    ws.run(*failing_in(1), "--repeat", "2", code=None)
    case = ws.only_case()
    assert case["outcome"] == "skipped" and case["reason"].startswith("failed 1 of 2 repetitions")


@SLOW
def test_a_test_whose_repetitions_were_cut_short_has_not_passed(ws):
    process = ws.start(*failing_in(0), "--repeat", "99999")
    eventually(lambda: runs(ws) > 2)
    process.send_signal(signal.SIGINT)
    ws.finish(process, code=130)
    assert "passed" not in ws.outcomes().values()


@SLOW
def test_gtests_are_repeated_and_a_run_of_skips_ends(ws, binary):
    task = ["run-gtest", "--binary", binary, "--jobs", "1"]
    ws.run(*task, "--repeat", "4", env={"TESTS": "A.pass A.once A.skip"}, code=1)
    cases = ws.cases()
    assert cases["A.once"]["reason"].startswith("failed 1 of 4 repetitions (25%)")
    assert cases["A.pass"]["repetitions"] == 4 and cases["A.skip"]["reason"] == "no device"
    result = ws.run(*task, "--until-fail", env={"TESTS": "B.skip"}, code=1)
    assert "every test was skipped" in result.stdout


def test_every_task_that_runs_tests_has_the_flags():
    names = [name for name, task in TASKS.items() if TEST_SUITE in task.traits]
    for name in [*names, "make-check", "shard.do-distributed-task"]:
        assert set(DIAGNOSIS_FLAGS) <= set(TASKS[name].flags.values()), name


@SLOW
def test_a_gtest_that_leaks_after_its_pass_counts_once_in_each_repetition(ws):
    require("g++")
    source = ws.write("a.cc", "#include <gtest/gtest.h>\nTEST(A, leak) { new int[9]; }\n")
    build = ["g++", "-g", "-fsanitize=address", source, "-lgtest", "-lgtest_main"]
    subprocess.run(build, cwd=ws.path, check=True)
    ws.run("run-gtest", "--binary", "a.out", "--jobs", "1", "--repeat", "2", code=1)
    assert ws.cases()["A.leak"]["reason"].startswith("failed 2 of 2 repetitions")


@SLOW
def test_one_skip_does_not_end_the_repetitions(ws):
    require("cmake", "ctest")
    code = f"echo >>{ws.path}/runs && exit $(($(wc -l <{ws.path}/runs) - 1))"
    test = f'add_test(a sh -c "{code}")\nset_tests_properties(a PROPERTIES SKIP_RETURN_CODE 1)'
    ws.write("CMakeLists.txt", f"project(p NONE)\nenable_testing()\n{test}\n")
    ws.run("run-ctest", "--repeat", "3", code=1)
    assert ws.cases("ctest")["a"]["reason"].startswith("failed 1 of 2 repetitions")
