import pytest

from tests.lab.logs import problem, read, verdicts
from tests.lab.samples import TAP


def test_results_times_and_diagnostics():
    passed, failed, skipped = read(TAP)
    assert (passed.name, passed.outcome.value, passed.duration) == ("./pt2pt/ring 2", "passed", 0.5)
    assert (failed.outcome.value, failed.reason) == ("failed", "rank 3 got 7")
    assert "ok 3 - not a result" in failed.outputs[0].excerpt
    assert (skipped.outcome.value, skipped.reason) == ("skipped", "no windows")


@pytest.mark.parametrize(
    ("line", "name", "outcome"),
    [
        ("ok", "test 2", "passed"),
        ("not ok", "test 2", "failed"),
        ("not ok 2 x # todo later", "x", "skipped"),
        ("ok 2 - x # TODO later", "x", "passed"),
        ("not ok 2 - x # Skipped: no device", "x", "skipped"),
        ("ok 2 - x # time=1 # SKIP", "x", "skipped"),
        (r"not ok 2 - x \# SKIP", "x # SKIP", "failed"),
        ("not ok 2 - issue#skip", "issue#skip", "failed"),
        ("Bail out! 2 ucp.wakeup", "ucp.wakeup", "failed"),
    ],
)
def test_one_line(line, name, outcome):
    assert verdicts(f"1..3\nok 1\n{line}\nok 3\n")[1:] == [(name, outcome), ("test 3", "passed")]


@pytest.mark.parametrize(
    ("log", "reason"),
    [
        ("ok 1\nok 2\n", "no TAP plan"),
        ("ok\nok\n", "no TAP plan"),
        ("1..3\nok\nok\n", "cut short"),
        ("1..1\nok\nok\n", "go up to 2"),
        ("1..2\nok 1\nok 7\n", "go up to 7"),
        ("1..3\nok 1\nok 2\nok 2\n", "occurs twice"),
        ("ok 1\n1..2\nok 2\n", "in the middle"),
        ("1..1\nok 1\n1..1\n", "cut short"),
        ("1..2\nok 1\nBail out! no disk\nok 2\n", "Bail out! no disk"),
        ("1..1\n# Subtest: a\n    Bail out! deep\nok 1\n", "Bail out! deep"),
        ("1..0 # SKIP no MPI\n", "nothing passed"),
    ],
)
def test_what_breaks_the_protocol_is_no_pass(log, reason):
    assert reason in problem(log)


def test_subtests_are_the_output_of_their_test():
    log = "TAP version 14\n1..2\nok 1\n# Subtest: b\n    1..1\n    not ok 1 - inner\nnot ok 2 - b\n"
    first, second = read(log)
    assert not first.outputs and "not ok 1 - inner" in second.outputs[0].excerpt


def test_unnumbered_results_before_their_plan_and_files_joined_together():
    assert len(read("ok - a\nok - b\n1..2\n" + "1..1\nok 1 c\n" + "ok 1 d\n1..1\n")) == 4


@pytest.mark.parametrize("noise", ["ok\n", "linking\nok\n", "ok  \texample.org/pkg\t0.2s\n"])
def test_an_unnumbered_ok_after_a_complete_plan_is_noise(noise):
    first, second = "1..2\nok 1 a\nok 2 b\n", "1..1\nok 1 c\n"
    assert verdicts(first + noise + second + noise) == verdicts(first + second)
    assert problem(first + noise + "not ok 3\n") and problem(first + "not ok\n")


def test_unnumbered_results_are_found_after_much_noise_like_them():
    noise = f"ok then {'x' * 200}\n" * 2000
    assert verdicts(noise + "ok - a\nok - b\n1..2\n") == [("a", "passed"), ("b", "passed")]


def test_subtests_that_open_the_log_are_no_indented_log():
    assert verdicts("# Subtest: a\n    not ok 1 - x\n    1..1\nok 1 - a\n1..1\n") == [
        ("a", "passed")
    ]
