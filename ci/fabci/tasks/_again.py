"""`--retries`, and a task's part in `rerun-failed`: it runs again, for the cases that need it."""

from collections import Counter
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from fabci.model.results import TESTS, Case, Suite
from fabci.results.attempts import RetryPlan, is_open, is_whole, never_ran, really_failed
from fabci.run import Run


def go_on_from_report(run: Run) -> None:
    _resume(run, run.out.read().suites, lambda _, case: is_open(case))


def retry(run: Run, body: Callable[[], None]) -> None:
    """Each case that fails gets `retries` more attempts, after the others have had their turn."""
    tries = Counter[tuple[str, str]]()
    while True:
        failed = {
            (suite.name, case.name)
            for suite in run.suites
            if suite.kind == TESTS
            for case in suite.cases
            if really_failed(case) and not is_whole(case) and not case.flaky and not case.leaked
        }
        due = {key for key in failed if tries[key] < run.settings.retries}
        is_hopeless = run.settings.fail_fast and due != failed
        if not due or is_hopeless or run.signals.received or not run.hosts.are_there:
            return
        tries.update(due)
        run.console.note(f"trying {len(due)} failed case{'s' * (len(due) > 1)} again")

        def wants(suite: str, case: Case, due: set[tuple[str, str]] = due) -> bool:
            return (suite, case.name) in due or never_ran(case)

        before = {suite.name: suite for suite in run.suites}
        _resume(run, before.values(), wants)
        run.suites.clear()  # or --fail-fast would stop at once
        try:
            body()
        finally:
            run.suites[:] = (before | {suite.name: suite for suite in run.suites}).values()


def _resume(run: Run, suites: Iterable[Suite], wants: Callable[[str, Case], bool]) -> None:
    """With the same seed, as that can decide which tests there are."""
    run.again = RetryPlan({suite.name: suite for suite in suites if suite.kind == TESTS}, wants)
    call = run.stored_invocation
    own = (one for one in run.again.suites.values() if one.invocation)
    seeds = [s.properties.get("seed") for s in own if s.invocation and call.is_like(s.invocation)]
    if seed := next(filter(None, seeds), None):
        run.settings = replace(run.settings, seed=run.settings.seed or int(seed))
