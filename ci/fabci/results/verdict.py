"""The one function that decides whether a report passes.

A report must meet five rules. The first two are applied here, and the others as cases are stored.

Complete     Everything in the stored plan has a result (`plan`, `shards`).
Substantial  A test has passed. Builds and jobs count only where no test was planned.
Clean        No output holds a diagnostic that nothing accounts for (`logs.diagnostics`).
Narrow       A known failure or a retry excuses one test only (`known_failures`, `attempts`).
Kept         A failure stays until the same case passes (`earlier_runs`, `store`).
"""

import enum
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fabci.model.errors import EXIT_FAILED, EXIT_INFRASTRUCTURE
from fabci.model.results import (
    COMPARISON,
    TESTS,
    NotRunReason,
    Plan,
    Suite,
    Tally,
    tally,
    tally_all,
)
from fabci.results.plan import tasks_that_passed_nothing, tests_that_never_ran, with_missing_results
from fabci.results.shards import ShardSet, shard_errors, shard_sets


class Status(enum.Enum):
    PASSED = "passed"
    NOTHING_TO_RUN = "nothing-to-run"
    """No test passed, and that is allowed, as in a worker's empty shard."""
    NO_TEST_PASSED = "no-test-passed"
    FAILED = "failed"
    INFRASTRUCTURE_ERROR = "infrastructure-error"
    """Every failure was caused by the machine, and none by the code under test."""


_EXIT_CODES = {
    Status.PASSED: 0,
    Status.NOTHING_TO_RUN: 0,
    Status.NO_TEST_PASSED: EXIT_FAILED,
    Status.FAILED: EXIT_FAILED,
    Status.INFRASTRUCTURE_ERROR: EXIT_INFRASTRUCTURE,
}


@dataclass(frozen=True)
class Verdict:
    """Whether a report passes, with the suites and totals that show why."""

    status: Status
    suites: Sequence[Suite]
    """What reports show: the suites, with an error for whatever was planned and is missing."""
    counts: Tally
    """The totals of `suites`. If no case failed and no test passed, passed builds are left out."""

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.status]


def judge(
    suites: Sequence[Suite],
    plan: Plan | None = None,
    *,
    ignoring: Collection[str] = (),
    as_one_cell: bool = False,
) -> Verdict:
    """Judge suites against their plan, apart from the tasks that `ignoring` names.

    Set `as_one_cell` to judge one task or job, and not a whole report. One cell of a matrix may be
    skipped for a missing compiler or device, whereas a whole report has to pass a test.
    """
    shown = with_missing_results(suites, plan, ignoring) if plan else list(suites)
    counts, sets = tally_all(shown), shard_sets(shown)
    if not counts.bad and (errors := tests_that_never_ran(shown) + shard_errors(sets)):
        shown, counts = shown + errors, counts + tally_all(errors)
    if counts.bad:
        is_machine = counts.infrastructure == counts.bad
        return Verdict(Status.INFRASTRUCTURE_ERROR if is_machine else Status.FAILED, shown, counts)
    deciding = _suites_needing_a_pass(shown)
    if any(map(_has_passed_a_test, deciding)):
        if plan and (errors := tasks_that_passed_nothing(plan)):
            return Verdict(Status.FAILED, shown + errors, counts + tally_all(errors))
        return Verdict(Status.PASSED, shown, counts)
    is_allowed = deciding and _may_all_be_empty(deciding, sets, as_one_cell=as_one_cell)
    status = Status.NOTHING_TO_RUN if is_allowed else Status.NO_TEST_PASSED
    return Verdict(status, shown, tally_all(deciding))


def _suites_needing_a_pass(suites: Sequence[Suite]) -> Sequence[Suite]:
    """Return the suites that need a pass: tests, or else jobs, comparisons or builds, in turn."""
    tests = [suite for suite in suites if suite.kind == TESTS and not suite.of_jobs]
    jobs = [suite for suite in suites if suite.of_jobs]
    return tests or jobs or [suite for suite in suites if suite.kind == COMPARISON] or suites


def _has_passed_a_test(suite: Suite) -> bool:
    if not suite.build_steps:
        return bool(tally(suite.cases).passed)
    return bool(tally(case for case in suite.cases if case.name not in suite.build_steps).passed)


def _may_all_be_empty(
    suites: Sequence[Suite], sets: Sequence[ShardSet], *, as_one_cell: bool
) -> bool:
    is_merged = {suite.name: one.is_merged for one in sets for suite in one.suites}
    is_one_worker = bool(is_merged) and not any(is_merged.values())

    def may_be_empty(suite: Suite) -> bool:
        if suite.allow_empty:
            return True
        # One job or shard may be empty, but here all of them are, so nothing was tested.
        if is_merged.get(suite.name, bool(suite.job)):
            return False
        if any(case.not_run is NotRunReason.MISSING_PART for case in suite.cases):
            return as_one_cell or (is_one_worker and suite.may_be_empty)
        return suite.may_be_empty

    return all(map(may_be_empty, suites))
