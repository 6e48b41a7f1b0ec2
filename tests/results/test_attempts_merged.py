"""What a later attempt can and cannot make of an earlier failure."""

from fabci.model.results import WHOLE_SUITE, Case, NotRunReason, Outcome, Suite
from fabci.results.attempts import AttemptMerger, merge_attempt, not_run
from fabci.results.earlier_runs import KeptCases, cases_to_keep


def test_only_another_build_clears_a_leak():
    leak, clean = Case("a", Outcome.FAILED, "8 bytes", leaked=True), Case("a", Outcome.PASSED)
    again = merge_attempt(merge_attempt(leak, clean), clean)
    assert again.outcome is Outcome.FAILED and again.reason.count("does not excuse a leak") == 1
    assert merge_attempt(again, clean, is_rebuilt=True).outcome is Outcome.PASSED


def test_a_suites_failure_stays_while_a_test_that_passed_is_skipped():
    def cleared(**again):
        passes = [Case(name, Outcome.PASSED) for name in "ab"]
        merger = AttemptMerger([*passes, Case(WHOLE_SUITE, Outcome.FAILED, "a leak at exit")])
        for name, outcome in again.items():
            merger.put(Case(name, outcome, "why"), lambda case: case, is_rebuilt=False)
        return bool(merger.cleared_suite_failures())

    assert cleared(a=Outcome.PASSED, b=Outcome.PASSED)
    assert not cleared(a=Outcome.PASSED, b=Outcome.SKIPPED)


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
