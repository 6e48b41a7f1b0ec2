from tests.lab.logs import problem, read, verdicts
from tests.lab.samples import GTEST, GTEST_PASSING, OSU


def test_the_dialect_of_ucx():
    push, pop, peek = read(GTEST)
    assert (push.name, push.outcome.value, push.duration) == ("shm/queue.push/0", "passed", 0.012)
    assert (pop.outcome.value, pop.reason) == ("skipped", "no huge pages")
    assert (peek.name, peek.outcome.value, peek.duration) == ("shm/queue.peek/0", "failed", 1.5)
    assert peek.reason == "queue.cc:40: Failure: Value of: empty()"


def test_a_crash_is_an_error_that_carries_the_signal():
    log = GTEST[: GTEST.index("queue.cc")] + "[     INFO ] 8k [n1:7:0] Caught signal 6 (Aborted)\n"
    *_, crashed = cases = read(log)
    assert len(cases) == 3 and crashed.outcome.value == "error"
    assert "Caught signal 6" in crashed.reason


def test_the_run_after_a_crash_is_read_too():
    first = GTEST[: GTEST.index("[       OK ]")]
    assert verdicts(first + GTEST)[:2] == [
        ("shm/queue.push/0", "error"),
        ("shm/queue.push/0 #2", "passed"),
    ]
    assert "2 tests never started" in problem(first + GTEST)


def test_a_missing_summary_or_a_missing_test_is_an_error():
    assert "summary is missing" in problem(GTEST[: GTEST.index("[ RUN      ] shm/queue.peek")])
    without_push = "".join(line for line in GTEST.splitlines(True) if "push" not in line)
    assert "part of the log is missing" in problem(without_push)


def test_stray_lines_do_not_end_the_summary():
    log = GTEST_PASSING + "a library warns\nand again[  FAILED  ] 0 tests, listed below:\n"
    assert problem(log) == "googletest failed outside any test, as in a global environment"
    assert verdicts(GTEST.replace("\n[  ", "\nwarning\n[  ")) == verdicts(GTEST)
    assert len(read(GTEST_PASSING + "warning\n" + OSU + GTEST_PASSING)) == 3


def test_a_summary_that_stops_after_its_first_line_is_cut_short():
    assert "cut short" in problem(GTEST_PASSING.partition("[  PASSED")[0])


def test_the_last_result_on_a_line_counts():
    marks = "[  FAILED  ] Ring.wraps [ RUN      ] Ring.x " * 300
    log = GTEST_PASSING.replace("[       OK ]", marks + "[       OK ]")
    assert verdicts(log) == [("Ring.wraps", "passed")]
