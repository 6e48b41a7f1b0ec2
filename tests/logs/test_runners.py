"""ctest, automake, meson, pytest and fabtests' unit programs, from samples."""

import re

import pytest

from tests.lab import samples
from tests.lab.logs import figures, problem, read, verdicts
from tests.lab.samples import FABTESTS_PASSING, GTEST, GTEST_PASSING, automake_summary

EXPECTED = {
    "CTEST": {
        "ring, four ranks": "failed",
        "rdma": "skipped",
        "later": "skipped",
        "ring": "passed",
    },
    "CTEST_VERBOSE": dict.fromkeys(["Queue.pop", "Stack.pop", "queue", "stack"], "passed"),
    "AUTOMAKE": {
        "unit/put": "passed",
        "unit/get": "skipped",
        "unit/fence": "error",
        "unit/atomics.sh 1 - add": "passed",
        "unit/atomics.sh 2 - swap": "skipped",
        "apps/put": "failed",
        "apps/ring": "passed",
    },
    "MESON": {
        "ring:unit / put": "passed",
        "ring / get": "failed",
        "ring / rdma": "skipped",
        "ring / fence": "failed",
    },
    "MESON_OLD": {"put": "passed", "get": "failed", "fence": "failed"},
    "PYTEST": {
        "test_rma.py::TestRma::test_put[tcp]": "failed",
        "test_msg.py::(passed test 1)": "passed",
        "test_rma.py::(passed test 1)": "passed",
        "test_msg.py::(skipped test 1)": "skipped",
    },
    "PYTEST_VERBOSE": {
        "test_msg.py::test_send[a b]": "passed",
        "test_msg.py::test_inject": "skipped",
        "test_msg.py::test_cancel": "skipped",
    },
    "FABTESTS_UNIT": {
        "av_open (FI_AV_MAP)": "passed",
        "av_null (FI_AV_MAP)": "skipped",
        "av_open (FI_AV_TABLE)": "failed",
        "av_null (FI_AV_TABLE)": "skipped",
    },
}
SESSION = "=== test session starts ===\ncollected 2 items\n\n"
PASSING = {
    "ctest": "Test project /b\n    Start 1: a\n1/2 Test #1: a ...   Passed    0.10 sec\n"
    "    Start 2: b\n2/2 Test #2: b ...   Passed    0.10 sec\n\n"
    "100% tests passed, 0 tests failed out of 2\n",
    "automake": "make  check-TESTS\nPASS: a\nPASS: b\n" + automake_summary(PASS=2),
    "serial automake": "PASS: a\nPASS: b\n==========\nAll 2 tests passed\n==========\n",
    "meson": "1/2 a OK   0.10s\n2/2 b OK   0.10s\n\nOk:   2\nFail:   0\n",
    "pytest": f"{SESSION}a.py . [ 50%]\nb.py . [100%]\n\n=== 2 passed in 0.10s ===\n",
    "pytest -v": f"{SESSION}t.py::a PASSED [ 50%]\nt.py::b PASSED [100%]\n"
    "=== 2 passed in 0.10s ===\n",
    "pytest -q": ". [ 50%]\n. [100%]\n2 passed in 0.10s\n",
    "unit": "Running a [A]...PASS!\nRunning b [B]...PASS!\nSummary: all tests passed\n",
}


def under_ctest(output, status="   Passed"):
    lines = "".join(f"1: {line}\n" for line in output.splitlines())
    failed = int("***" in status)
    return (
        f"Test project /b\n    Start 1: outer\n1: Test command: /b/outer\n{lines}"
        f"1/1 Test #1: outer ...{status}    0.10 sec\n\n"
        f"{100 - 100 * failed}% tests passed, {failed} tests failed out of 1\n"
    )


def under_meson(output, status="OK", totals="Ok:  1\nFail:  0"):
    rule = "―" * 30
    return f"1/1 outer {status}  0.10s\n{rule} ✀  {rule}\n{output}{rule}\n\n{totals}\n"


def under_automake(output):
    return f"make  check-TESTS\n{output}PASS: outer\n==========\n1 test passed\n==========\n"


def under_pytest(output):
    header = SESSION.replace("2 items", "1 item")
    return f"{header}t.py::outer {output}PASSED\n\n=== 1 passed in 0.10s ===\n"


RUNNERS = [under_ctest, under_meson, under_automake, under_pytest]


@pytest.mark.parametrize("sample", EXPECTED)
def test_each_test_is_a_case(sample):
    assert sorted(verdicts(samples.ALL[sample])) == sorted(EXPECTED[sample].items())


@pytest.mark.parametrize("sample", ["CTEST", "AUTOMAKE", "MESON", "MESON_OLD", "PYTEST"])
def test_a_failed_test_has_its_output(sample):
    failed = next(case for case in read(samples.ALL[sample]) if case.outcome.value == "failed")
    assert "rank 1 got 7" in failed.outputs[0].excerpt


def test_runs_that_follow_each_other_are_all_read():
    logs = [*PASSING.values(), GTEST_PASSING]
    for first in logs:
        for second in logs:
            outcomes = [outcome for _, outcome in verdicts(first + second)]
            assert outcomes == ["passed"] * (len(read(first)) + len(read(second))), first + second


@pytest.mark.parametrize("tool", PASSING)
def test_a_run_that_is_cut_short_is_no_pass(tool):
    log = PASSING[tool]
    last_count = list(re.finditer(r"of 2|PASS:  2|passed|Fail:   0", log))[-1].end()
    assert all(problem(log[:end]) for end in range(last_count))
    cut = log[: log.rfind("\n", 0, last_count) + 1].removesuffix("==========\n")
    assert "cut short" in problem(FABTESTS_PASSING + cut)
    # Without a summary or make's own lines, `PASS: a` could be any script's.
    assert tool == "serial automake" or problem(cut + GTEST_PASSING)
    assert tool == "unit" or problem(cut + log)


@pytest.mark.parametrize("tool", sorted(PASSING.keys() - {"unit"}))
def test_a_lost_result_does_not_match_the_totals(tool):
    log = re.sub(r".*(?:1/2|PASS: a|50%).*\n", "", PASSING[tool])
    assert "part of the log is missing" in problem(log)


def test_totals_that_count_a_failure_fail():
    assert "1 test failed" in problem(PASSING["unit"].replace("all tests passed", "1 tests failed"))
    assert "1 failed" in problem(PASSING["ctest"].replace("0 tests failed", "1 tests failed"))
    assert "1 timeout" in problem(PASSING["meson"] + "Timeout:   1\n")
    assert "1 FAIL" in problem("PASS: a\n" + automake_summary(PASS=1, FAIL=1))
    assert "failed" in problem(PASSING["pytest -q"].replace("2 passed", "1 failed, 2 passed"))


@pytest.mark.parametrize(
    "log",
    [
        PASSING["ctest"].replace("/2 Test", "/3 Test"),
        PASSING["meson"].replace("/2 ", "/3 "),
        PASSING["pytest"].replace("2 items", "3 items").replace("100%", " 66%"),
    ],
)
def test_a_run_that_stopped_early_is_no_pass(log):
    assert "1 test never ran" in problem(log)


@pytest.mark.parametrize(
    "log",
    [
        "Test project /b\nNo tests were found!!!\n",
        "No tests defined.\n",
        "=== test session starts ===\ncollected 0 items\n\n=== no tests ran in 0.01s ===\n",
        "3 deselected in 0.01s\n",
    ],
)
def test_a_runner_that_ran_nothing_fails_even_beside_passes(log):
    assert "ran no test" in problem(log) and "ran no test" in problem(FABTESTS_PASSING + log)
    assert not problem(log, allow_empty=True)


def test_an_automake_directory_without_tests_is_harmless_beside_others():
    assert "nothing passed" in problem(automake_summary())
    assert len(read(automake_summary() + PASSING["automake"] + automake_summary())) == 2


@pytest.mark.parametrize(
    "lines",
    [
        "PASS: lint\nERROR: no cache yet\nSKIP: docs\ndone\n",
        "PASS: everything\n",
        "All 3 tests passed\n",
        "  Start 1: warm up\n",
        "OK:   3\n",
        "Making check in src\nmake[1]: Nothing to be done for 'check'.\nPASS: lint\n",
    ],
)
def test_lines_that_only_resemble_a_runner_are_harmless(lines):
    assert verdicts(FABTESTS_PASSING + lines) == [("fi_poll", "passed")]
    assert verdicts(under_ctest(lines + "PASS: a\nPASS: b\n")) == [("outer", "passed")]


@pytest.mark.parametrize("runner", RUNNERS)
def test_results_within_a_tests_output_are_kept(runner):
    assert set(verdicts(GTEST)) < set(verdicts(runner(GTEST)))
    assert "queue.cc:40" in problem(runner(GTEST))
    assert "cut short" in problem(runner(GTEST_PASSING.partition("[       OK")[0]))
    assert not problem(runner(GTEST_PASSING))
    (table,) = (case for case in read(runner(samples.OSU)) if case.measurements)
    assert figures(table) == figures(read(samples.OSU)[0])


def test_runners_within_runners():
    assert "rank 1 got 7" in problem(under_meson(under_ctest(samples.PYTEST)))
    assert verdicts(under_ctest(under_ctest(GTEST_PASSING)))[0] == ("Ring.wraps", "passed")


def test_inner_passes_do_not_hide_the_outer_failure():
    assert problem(under_ctest(GTEST_PASSING, "***Exception: SegFault")).endswith("SegFault")


def test_a_test_that_skipped_all_of_its_own_is_no_pass():
    assert "nothing passed" in problem(under_ctest("1..1\nok 1 # SKIP no device\n"))


def test_a_test_whose_googletest_program_ran_nothing_is_no_pass():
    log = """Test project /build
    Start 1: unit
1: [==========] Running 0 tests from 0 test suites.
1: [==========] 0 tests from 0 test suites ran. (0 ms total)
1: [  PASSED  ] 0 tests.
1/1 Test #1: unit .............................   Passed    0.01 sec

100% tests passed, 0 tests failed out of 1
"""
    assert verdicts(log) == [("unit", "failed")]


def test_an_expected_failure_accounts_for_the_failures_within():
    log = under_meson(GTEST, "EXPECTEDFAIL", "Ok:  0\nExpected Fail:  1\nFail:  0")
    assert verdicts(log + GTEST_PASSING) == [("outer", "skipped"), ("Ring.wraps", "passed")]


def test_a_large_output_is_read_whole():
    filler = "x" * 99 + "\n"
    log = under_ctest(filler * 6000 + GTEST + filler * 6000)
    assert verdicts(log) == [*verdicts(GTEST), ("outer", "passed")]


def test_ctest_runs_of_two_branches_are_separated():
    pairs = zip(*[samples.CTEST_VERBOSE.splitlines(True)] * 2, strict=True)
    log = "".join(f"[gcc] {one}[clang] {other}" for one, other in pairs)
    assert [outcome for _, outcome in verdicts(log)] == ["passed"] * 8


def test_ctest_memory_check_defects_fail():
    log = PASSING["ctest"].replace(" Test #", " MemCheck #")
    assert not problem(log)
    assert "defects: 3" in problem(f"{log}2/2 MemCheck: #2: b ......   Defects: 3\n")


def test_a_pytest_test_that_passes_when_rerun_is_flaky():
    log = PASSING["pytest -v"].replace("t.py::b", "t.py::b RERUN [100%]\nt.py::b")
    cases = read(log.replace("2 passed", "2 passed, 1 rerun"))
    assert [(case.flaky, len(case.earlier)) for case in cases] == [(False, 0), (True, 1)]


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_sanitizers_report_within_a_passing_test_fails_the_log(runner):
    report = "ring.c:9:5: runtime error: signed integer overflow\n"
    assert "UndefinedBehaviorSanitizer" in problem(
        runner(GTEST_PASSING.replace("[       OK", f"{report}[       OK"))
    )


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("results", [samples.OSU, GTEST_PASSING], ids=["osu", "gtest"])
def test_a_crash_after_results_fails_although_the_runner_says_passed(runner, results):
    crash = "mpirun noticed that process rank 1 with PID 0 on node a exited on signal 9 (Killed).\n"
    assert "exited on signal 9" in problem(runner(results + crash))
    assert not problem(under_ctest(crash))


def test_a_repeat_excuses_the_failure_of_an_earlier_attempt_but_no_sanitizers_report():
    def repeated(output):
        first = f"    Start 2: b\n2/2 Test #2: b ...***Failed    0.10 sec\n{output}"
        return PASSING["ctest"].replace("    Start 2", f"{first}    Start 2")

    assert [(case.name, case.flaky) for case in read(repeated(GTEST))] == [
        ("a", False),
        ("b", True),
    ]
    assert "UndefinedBehaviorSanitizer" in problem(
        repeated("ring.c:9:5: runtime error: division by zero\n")
    )
