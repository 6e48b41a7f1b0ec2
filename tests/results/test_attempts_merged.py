"""What a later attempt can and cannot make of an earlier failure."""

import pytest

from fabci.model.results import WHOLE_SUITE, Case, NotRunReason, Outcome, Suite
from fabci.results.attempts import AttemptMerger, merge_attempt, not_run
from fabci.results.earlier_runs import KeptCases, cases_to_keep


def test_only_another_build_clears_a_leak():
    leak, clean = Case("a", Outcome.FAILED, "8 bytes", leaked=True), Case("a", Outcome.PASSED)
    again = merge_attempt(merge_attempt(leak, clean), clean)
    assert again.outcome is Outcome.FAILED and again.reason.count("does not excuse a leak") == 1
    assert merge_attempt(again, clean, is_rebuilt=True).outcome is Outcome.PASSED


def cleared_by_a_retry(earlier, new):
    merger = AttemptMerger(earlier)
    for case in new:
        merger.put(case, lambda case: case, is_rebuilt=False)
    return bool(merger.cleared_suite_failures())


def cleared_by_a_new_run(earlier, new):
    kept = cases_to_keep(Suite("s", "h", 1.0, earlier), Suite("s", "h", 2.0, []))
    return not any(case.reason == "a leak at exit" for case in kept.after(new))


@pytest.mark.parametrize("cleared", [cleared_by_a_retry, cleared_by_a_new_run])
@pytest.mark.parametrize(
    ("b", "expected"),
    [
        ([Case("b", Outcome.PASSED)], True),
        ([Case("b", Outcome.SKIPPED, "no device")], False),
        ([Case("b", Outcome.SKIPPED, "known failure", known_failure="bug 5")], False),
        ([not_run("b", Outcome.ERROR, NotRunReason.INTERRUPTED, "SIGINT")], False),
        ([Case("b", Outcome.PASSED), Case("c", Outcome.ERROR, "lost", infrastructure=True)], False),
    ],
)
def test_a_suites_failure_is_cleared_only_by_a_whole_run_of_its_tests(cleared, b, expected):
    passes = [Case(name, Outcome.PASSED) for name in "ab"]
    earlier = [*passes, Case(WHOLE_SUITE, Outcome.FAILED, "a leak at exit")]
    assert cleared(earlier, [Case("a", Outcome.PASSED), *b]) is expected


def test_an_interrupted_run_and_then_a_skip_leave_the_failure():
    interrupted = not_run("a", Outcome.ERROR, NotRunReason.INTERRUPTED, "SIGINT")
    (stored,) = KeptCases([Case("a", Outcome.FAILED, "exit 1")]).after([interrupted])
    assert merge_attempt(stored, Case("a", Outcome.SKIPPED, "no device")).outcome is Outcome.FAILED


def test_only_a_new_fleet_discards_the_failure_of_an_instance():
    def kept(fleet):
        failed = [Case("10.0.0.5", Outcome.ERROR, "unreachable")]
        earlier = Suite("ssh", "h", 1.0, properties={"fleet": "a"}, cases=failed)
        return cases_to_keep(earlier, Suite("ssh", "h", 2.0, properties=fleet, cases=[])).cases

    assert kept({"fleet": "a"}) and kept({}) and not kept({"fleet": "b"})
