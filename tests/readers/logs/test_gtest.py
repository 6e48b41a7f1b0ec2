from tests.lab.logs import problem, read, verdicts
from tests.lab.samples import GTEST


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
