"""Compares a report with its stored plan, and makes an error for each part that has no result."""

import time
from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import replace

from fabci.model.invocation import Invocation
from fabci.model.results import (
    COMPARISON,
    WHOLE_SUITE,
    Case,
    NotRunReason,
    Outcome,
    Plan,
    PlannedSuite,
    PlannedTask,
    Suite,
    TaskState,
    tally,
)
from fabci.results.earlier_runs import replaces_failure

UNFINISHED = "did not finish: fabci was killed, or is still running"
NOT_STARTED = "not-started"
"""The name of the suite that lists the tasks which are still waiting."""
_DERIVED = {"derived_from": "plan"}


def does_work_of(new: PlannedTask, old: PlannedTask) -> bool:
    """Return True if the task `new` does the work that was planned as `old`."""
    if old.any_flags and new.call and old.cell in (new.cell, new.call.task):
        return True
    if old.cell and new.cell and old.cell != new.cell:
        return False
    if not new.call or not old.call or new.call.directory != old.call.directory:
        return False
    # A waiting task was planned before its variables were known, so only its flags are compared.
    is_waiting = old.state is TaskState.WAITING
    return new.call.work == old.call.work if is_waiting else new.call.is_like(old.call)


def missing_tests(cases: Collection[Case], planned: Sequence[str]) -> list[Case]:
    """Return an error for each planned test that has no case."""
    missing = dict.fromkeys(planned)
    for case in cases if missing else ():
        missing.pop(case.name, None)
    return [no_result(name, "it was planned, and has no result") for name in missing]


def with_missing_results(
    suites: Sequence[Suite], plan: Plan, ignoring: Collection[str] = ()
) -> list[Suite]:
    """Return the suites with an error wherever the plan has no result.

    `ignoring` holds the id and the group of the calling task. That task is still running, so
    neither it nor the waiting tasks of its group count as missing.
    """
    shown = [_with_missing_cases(suite, plan.suites.get(suite.name)) for suite in suites]
    for name in sorted(plan.suites.keys() - {suite.name for suite in suites}):
        shown.append(Suite(name, "", 0, [no_result(WHOLE_SUITE, "its results are missing")]))
    unfinished = [
        task for task in plan.tasks if not task.state.has_ended and task.id not in ignoring
    ]
    if not unfinished:
        return shown
    failing = [suite.name for suite in shown if tally(suite.cases).bad]
    # An unfinished task gets no error of its own if one of its suites already shows a failure.
    explained = {plan.suites[name].task for name in failing if name in plan.suites}
    broken = [t for t in unfinished if t.state is not TaskState.WAITING and t.id not in explained]
    shown += _uniquely_named([suite_of_task(task) for task in broken], shown)
    waiting = [t for t in unfinished if t.state is TaskState.WAITING and t.group not in ignoring]
    if waiting and not failing and not broken:
        shown += _uniquely_named([_not_started(waiting)], shown)
    return shown


def without_missing_results(suites: Sequence[Suite], plan: Plan) -> list[Suite]:
    """Undo `with_missing_results`, for a report that is read back from results.json."""
    own = [suite for suite in suites if suite.name in plan.suites or not is_derived(suite)]
    for suite in own:
        if (planned := plan.suites.get(suite.name)) and not planned.finished:
            suite.cases = list(suite.cases)[: planned.recorded]
    return own


def suite_of_task(task: PlannedTask) -> Suite:
    """Return a suite with one error, for a task that stopped early or has not ended."""
    case = no_result(WHOLE_SUITE, task.reason or UNFINISHED, task.started)
    case.infrastructure = task.infrastructure
    case.reproduce = task.call.command() if task.call else ""
    cell = task.cell or (task.call.task if task.call else "")
    again = task.call if task.can_rerun else None
    return derived_suite(f"task({cell})", [case], task.host, task.started, again)


def tests_that_never_ran(suites: Sequence[Suite]) -> list[Suite]:
    """Return errors for the tests that were skipped without being started, as by --fail-fast.

    They keep the report from passing after the failure that held them back has been cleared.
    """
    cases = [
        no_result(suite.name, f"{count} of its cases never ran: `rerun-failed` runs them")
        for suite in suites
        if suite.kind != COMPARISON and (count := tally(suite.cases).never_ran)
    ]
    return [derived_suite("not-run", cases, suites[0].host, suites[0].started)] if cases else []


def tasks_that_passed_nothing(plan: Plan) -> list[Suite]:
    """Return an error for each task that passed no test, so that other passes do not hide it."""
    with_suites = {suite.task for suite in plan.suites.values()}
    tasks = [t for t in plan.tasks if t.state is TaskState.PASSED_NOTHING and t.id in with_suites]
    errors = [suite_of_task(replace(task, reason="none of its tests passed")) for task in tasks]
    return list(_uniquely_named(errors, ()))


def derived_suite(
    name: str, cases: list[Case], host: str, started: float, call: Invocation | None = None
) -> Suite:
    """Make a suite of errors that is computed for each verdict, and dropped on reading a report."""
    return Suite(name, host, started or time.time(), cases, dict(_DERIVED), invocation=call)


def no_result(name: str, reason: str, started: float = 0.0) -> Case:
    return Case(name, Outcome.ERROR, reason, started, not_run=NotRunReason.NO_RESULT)


def is_derived(suite: Suite) -> bool:
    return suite.properties == _DERIVED


def _with_missing_cases(suite: Suite, planned: PlannedSuite | None) -> Suite:
    if not planned or (planned.finished and len(suite.cases) >= planned.recorded):
        return suite
    missing = missing_tests(suite.cases, planned.tests)
    if planned.finished:
        lost = f"{planned.recorded - len(suite.cases)} of its results are missing"
        return replace(suite, cases=[*suite.cases, *(missing or [no_result(WHOLE_SUITE, lost)])])
    cases = list(suite.cases)
    replaced = {case.name for case in cases if replaces_failure(case)} if planned.kept else ()
    cases += [case for case in planned.kept if case.name not in replaced]
    if not any(case.name == WHOLE_SUITE and case.outcome.bad for case in cases):
        count = f"; {len(missing)} of {len(planned.tests)} planned have no result"
        cases.append(no_result(WHOLE_SUITE, UNFINISHED + count * bool(missing), suite.started))
    return replace(suite, cases=cases)


def _not_started(tasks: Sequence[PlannedTask]) -> Suite:
    cases = {}
    for call in (task.call for task in tasks if task.call):
        case = no_result(" ".join(call.words()), "never started: `rerun-failed` runs it")
        cases[case.name] = replace(case, reproduce=call.command())
    return derived_suite(NOT_STARTED, list(cases.values()), tasks[0].host, tasks[0].started)


def _uniquely_named(new: Sequence[Suite], present: Sequence[Suite]) -> Iterator[Suite]:
    taken = {suite.name for suite in present}
    for suite in new:
        wanted, number = suite.name, 1
        while suite.name in taken:
            number += 1
            suite.name = f"{wanted} {number}"
        taken.add(suite.name)
        yield suite
