"""Upgrades reports from the first release, which stored no plan and no `not_run` field."""

import msgspec

from fabci.model.invocation import Invocation
from fabci.model.results import Case, NotRunReason, Outcome, PlannedTask, Report, TaskState

# Those reports told why a case had not run only by the start of its reason.
_REASONS = {
    "not run: --fail-fast": NotRunReason.FAIL_FAST,
    "not run: it has changed": NotRunReason.CHANGED,
    "not run:": NotRunReason.PREREQUISITE,
    "interrupted by": NotRunReason.INTERRUPTED,
    "did not finish": NotRunReason.NO_RESULT,
}


def add_plan(report: Report) -> None:
    """Give such a report the plan that its waiting tasks and its `task(...)` suites imply."""
    tasks = report.plan.tasks
    for call in msgspec.convert(report.state.pop("waiting", []), list[Invocation]):
        tasks.append(PlannedTask(f"old-{len(tasks)}", TaskState.WAITING, call, can_rerun=True))
    for suite in list(report.suites):
        kind, _, cell = suite.name.removesuffix(")").partition("(")
        first = next(iter(suite.cases), None)
        if kind in ("task", "session") and first and first.not_run is None and _is_marker(first):
            task = PlannedTask(f"old-{len(tasks)}", TaskState.BROKE_OFF, suite.invocation)
            task.cell = cell if kind == "task" else f"run-fabtests-{cell}"
            task.host, task.started, task.any_flags = suite.host, suite.started, True
            task.reason, task.infrastructure = first.reason, first.infrastructure
            task.can_rerun = True
            tasks.append(task)
            report.suites.remove(suite)
        elif suite.invocation or suite.job:  # the others, such as huge logs, cannot be run again
            suite.cases = [with_not_run_reason(case) for case in suite.cases]


def with_not_run_reason(case: Case) -> Case:
    """Fill in `not_run` from the start of the reason, in the case and its earlier attempts."""
    for attempt in (case, *case.earlier):
        if attempt.outcome is not Outcome.PASSED and not attempt.not_run:
            found = (why for start, why in _REASONS.items() if attempt.reason.startswith(start))
            attempt.not_run = next(found, None)
    return case


def _is_marker(case: Case) -> bool:
    return case.name == "(suite)" and case.outcome is Outcome.ERROR
