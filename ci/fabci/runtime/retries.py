"""`--retries`, and a task's part in `rerun-failed`: it runs again, for the cases that need it."""

from collections import Counter
from collections.abc import Callable, Iterable

from fabci.model.results import TESTS, Case, Suite
from fabci.results.attempts import RetryPlan, is_suite_level, needs_rerun, never_ran, really_failed
from fabci.runtime.call import Call


def go_on_from_report(call: Call) -> None:
    """Make the task run only the cases that failed, had an error or never started."""
    _resume(call, call.context.report.out.read().suites, lambda _, case: needs_rerun(case))


def retry(call: Call, body: Callable[[Call], None]) -> None:
    """Each case that fails gets `retries` more attempts, after the others have had their turn."""
    context = call.context
    tries = Counter[tuple[str, str]]()
    while True:
        failed = {
            (suite.name, case.name)
            for suite in context.report.suites
            if suite.kind == TESTS
            for case in suite.cases
            if really_failed(case)
            and not is_suite_level(case)
            and not case.flaky
            and not case.leaked
            and not case.failed_repetitions
        }
        due = {key for key in failed if tries[key] < context.settings.retries}
        is_hopeless = context.settings.fail_fast and due != failed
        if not due or is_hopeless or context.signals.received or not context.hosts.all_reachable:
            return
        tries.update(due)
        context.console.note(f"trying {len(due)} failed case{'s' * (len(due) > 1)} again")

        def wants(suite: str, case: Case, due: set[tuple[str, str]] = due) -> bool:
            return (suite, case.name) in due or never_ran(case)

        before = {suite.name: suite for suite in context.report.suites}
        _resume(call, before.values(), wants)
        context.report.suites.clear()  # or --fail-fast would stop at once
        try:
            body(call)
        finally:
            context.report.suites[:] = (
                before | {suite.name: suite for suite in context.report.suites}
            ).values()


def _resume(call: Call, suites: Iterable[Suite], wants: Callable[[str, Case], bool]) -> None:
    """Prepare a rerun with the first run's seed, since that can decide which tests there are."""
    context = call.context
    context.report.again = RetryPlan(
        {suite.name: suite for suite in suites if suite.kind == TESTS}, wants
    )
    invocation = context.stored_invocation
    own = (one for one in context.report.again.suites.values() if one.invocation)
    seeds = [
        s.properties.get("seed") for s in own if s.invocation and invocation.is_like(s.invocation)
    ]
    if seed := next(filter(None, seeds), None):
        call.context = context.with_settings(seed=context.settings.seed or int(seed))
