"""Keeps the results of a suite's earlier runs that a new run of it does not replace.

A failure leaves the report only when the same case passes later, or a fresh report is started.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from fabci.execution.files import remove_tree
from fabci.model.invocation import Invocation
from fabci.model.results import COMPARISON, WHOLE_SUITE, Case, Outcome, Output, Suite, tally
from fabci.results.attempts import is_open, is_whole, tested_another_build
from fabci.results.identity import Selection

_LOGS = "earlier-"
"""Starts the names of the directories, within a suite's logs, that hold earlier runs' logs."""
_OF_AN_EARLIER_RUN = f"{WHOLE_SUITE} of an earlier run"


def take_over(
    earlier: Sequence[Suite], new: Suite, out: Path, logs_of: Callable[[str], Path]
) -> list[Case]:
    """Return the cases of `earlier` runs that stay unless `new` runs them again.

    Their logs are moved aside, and the others are removed.
    """
    kept: dict[str, Case] = {}
    logs = logs_of(new.name)
    if not any(suite.name == new.name for suite in earlier):
        remove_tree(logs)
    for suite in earlier:  # the one with the new suite's own name comes first
        source = logs_of(suite.name)
        cases = _cases_to_keep(suite, new, kept)
        for case in _set_logs_aside(cases, source, logs, out) if cases else ():
            if case.name not in kept or case.outcome.bad:
                kept[case.name] = case
        if not cases or source != logs:
            remove_tree(source)
    return list(kept.values())


def beside(stored: Iterable[Case], own: Collection[Case]) -> list[Case]:
    """The kept cases among those `stored`, for a retry that knows only its run's `own`."""
    has_failed = {case.name: case.outcome.bad for case in own}
    return [c for c in stored if c.name not in has_failed or c.outcome.bad > has_failed[c.name]]


def for_call(suite: Suite, call: Invocation | None) -> tuple[list[Case], Callable[[Case], bool]]:
    """The cases of a suite that `call` is to run again, and a test of which are that call's own.

    Kept failures come from other calls, which `rerun-failed` makes one after the other.
    """
    cases = list(suite.cases)
    if call and any(case.invocation and case.invocation.is_like(call) for case in cases):
        # The suite is about to name this call, so the failures of the last one have to name theirs.
        cases = [
            replace(case, invocation=case.invocation or suite.invocation) if is_open(case) else case
            for case in cases
        ]
    return cases, lambda case: not (case.invocation and call) or case.invocation.is_like(call)


def _cases_to_keep(earlier: Suite, new: Suite, taken: Collection[str]) -> list[Case]:
    """A run discards the earlier passes that it selects, as such a test may be gone by now."""
    chosen = Selection.of(new.properties)
    is_partial = bool(chosen.filter or chosen.matching or chosen.selected)
    if new.kind == COMPARISON or not (is_partial or tally(earlier.cases).bad):
        return []
    is_rebuilt, kept = tested_another_build(earlier, new), []
    used = {*taken, *(case.name for case in earlier.cases if is_whole(case))}
    names = (f"{_OF_AN_EARLIER_RUN} {number}" for number in itertools.count(1))
    for case in earlier.cases:
        call = case.invocation or earlier.invocation
        if is_whole(case):
            # Nobody knows which test leaked or crashed, so all of them have to run again.
            is_repeated = bool(call and new.invocation and call.is_like(new.invocation))
            if case.outcome.bad and is_partial and not is_repeated:
                is_named = case.name.startswith(_OF_AN_EARLIER_RUN) and case.name not in taken
                name = case.name if is_named else next(one for one in names if one not in used)
                kept.append(replace(case, name=name, invocation=call))
        elif case.outcome.bad or (is_partial and is_open(case)):
            kept.append(replace(case, invocation=call))
        elif is_partial and not chosen.takes(case.name):
            is_outdated = is_rebuilt and case.outcome is Outcome.PASSED and not case.reason
            kept.append(
                replace(case, reason="passed with an earlier build") if is_outdated else case
            )
    return kept


def replaces_failure(case: Case) -> bool:
    """Return True if the test really ran. A skip does not make up for an earlier failure."""
    return case.outcome is not Outcome.SKIPPED or bool(case.known_failure)


def with_kept_cases(cases: Iterable[Case], kept: Sequence[Case]) -> Iterator[Case]:
    """The cases of a run, followed by the kept ones that it has not replaced."""
    left = {case.name: case for case in kept}
    for case in cases:
        old = left.pop(case.name, None)
        if old and old.outcome.bad and not replaces_failure(case):
            was_said = " (and was skipped when run again: "
            reason = f"{old.reason.partition(was_said)[0]}{was_said}{case.reason})"
            yield replace(old, reason=reason)
        else:
            yield case
    yield from left.values()


def _set_logs_aside(kept: Sequence[Case], source: Path, logs: Path, out: Path) -> list[Case]:
    """Move an earlier run's logs from `source` to where the new run in `logs` leaves them alone.

    Returns the cases with their new paths.
    """
    places = (logs / f"{_LOGS}{number}" for number in itertools.count(1))
    place = next(path for path in places if not path.exists())
    moved = {}
    for entry in list(source.iterdir()) if source.is_dir() else ():
        if source != logs or not entry.name.startswith(_LOGS):
            place.mkdir(parents=True, exist_ok=True)
            moved[entry.relative_to(out).as_posix()] = entry.rename(place / entry.name)

    def moved_output(output: Output) -> Output:
        *top, rest = [*output.log.split("/", 3), ""][:4]
        to = moved.get("/".join(top))
        return replace(output, log=(to / rest).relative_to(out).as_posix()) if to else output

    def moved_case(case: Case) -> Case:
        earlier = list(map(moved_case, case.earlier))
        return replace(case, outputs=list(map(moved_output, case.outputs)), earlier=earlier)

    return list(map(moved_case, kept))


def remove_unused_logs(cases: Iterable[Case], logs: Path) -> None:
    """Remove the logs of those earlier runs of which no case is left."""
    attempts = (attempt for case in cases for attempt in (case, *case.earlier))
    used = {part for one in attempts for output in one.outputs for part in output.log.split("/")}
    for directory in logs.glob(f"{_LOGS}*"):
        if directory.name not in used:
            remove_tree(directory)
