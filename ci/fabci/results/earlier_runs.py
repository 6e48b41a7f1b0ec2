"""Keeps the results of a suite's earlier runs that a new run of it does not replace.

A failure leaves the report only when the same case passes later, or a fresh report is started.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from fabci.execution.files import remove_tree
from fabci.model.invocation import Invocation
from fabci.model.results import (
    COMPARISON,
    NOTHING_PASSED,
    WHOLE_SUITE,
    Case,
    Outcome,
    Output,
    Suite,
    tally,
)
from fabci.results.attempts import (
    SuiteFailureCheck,
    from_earlier_build,
    has_no_verdict,
    is_suite_level,
    kept_after_skip,
    needs_rerun,
    really_failed,
    tested_another_build,
)
from fabci.results.identity import CaseSelection

FLEET_ID = "fleet"
"""The property of a suite whose cases are EC2 instances. A run on a new fleet replaces them all."""
_LOGS = "earlier-"
"""Starts the names of the directories, within a suite's logs, that hold earlier runs' logs."""
_MOST_SUSPECTS = 250_000
"""The most passes that are kept as suspects, as a converted log may not fit into memory."""
_OF_AN_EARLIER_RUN = f"{WHOLE_SUITE} of an earlier run"


@dataclass
class KeptCases:
    """The cases of earlier runs that stay in the report unless the new run replaces them."""

    cases: list[Case] = field(default_factory=list)
    clearable: set[str] = field(default_factory=set)
    """The names of suite-level failures, which the new run clears if `SuiteFailureCheck` agrees."""
    suspects: set[str] = field(default_factory=set)
    """The names of the tests that passed in the run which had such a failure."""

    def after(self, new: Iterable[Case]) -> Iterator[Case]:
        """Yield the cases of the new run, and then the kept ones that it has not replaced."""
        left, check = {case.name: case for case in self.cases}, SuiteFailureCheck(self.suspects)
        for case in new:
            if self.clearable:
                check.add(case)
            old = left.pop(case.name, None)
            if not old or replaces_failure(case):
                if old and really_failed(old) and has_no_verdict(case):
                    failure = replace(old, earlier=[], invocation=None)
                    case = replace(case, earlier=[*old.earlier, failure, *case.earlier])
            elif old.outcome.bad or case.name in self.suspects:
                case = kept_after_skip(old, case)
            yield case
        cleared = self.clearable if check.is_cleared else ()
        yield from (case for case in left.values() if case.name not in cleared)


def keep_earlier_cases(
    earlier: Sequence[Suite], new: Suite, out: Path, logs_of: Callable[[str], Path]
) -> KeptCases:
    """Choose which cases of `earlier` runs to keep, move their logs aside, and remove the rest."""
    kept, by_name = KeptCases(), dict[str, Case]()
    logs = logs_of(new.name)
    if not any(suite.name == new.name for suite in earlier):
        remove_tree(logs)
    for suite in earlier:  # the one with the new suite's own name comes first
        source, its = logs_of(suite.name), cases_to_keep(suite, new, by_name)
        for case in _set_logs_aside(its.cases, source, logs, out) if its.cases else ():
            if case.name not in by_name or case.outcome.bad:
                by_name[case.name] = case
        kept.clearable |= its.clearable
        kept.suspects |= its.suspects
        if not its.cases or source != logs:
            remove_tree(source)
    kept.cases = list(by_name.values())
    return kept


def kept_during_retry(stored: Iterable[Case], own: Collection[Case]) -> KeptCases:
    """Return the `stored` cases that a retry has to keep in addition to its run's `own` cases.

    Those are the cases that `own` lacks, and the failures that `own` does not show as failures.
    """
    has_failed = {case.name: case.outcome.bad for case in own}
    return KeptCases(
        [c for c in stored if c.name not in has_failed or c.outcome.bad > has_failed[c.name]]
    )


def cases_for_call(
    suite: Suite, call: Invocation | None
) -> tuple[list[Case], Callable[[Case], bool]]:
    """Return a suite's cases, and a function that tells whether `call` may run a case again.

    A failure that was kept from an earlier run may belong to a call with other flags.
    `rerun-failed` makes each of those calls in turn.
    """
    cases = list(suite.cases)
    if call and any(case.invocation and case.invocation.is_like(call) for case in cases):
        # This call is about to replace the suite's, so each open case has to record its own call.
        cases = [
            replace(case, invocation=case.invocation or suite.invocation)
            if needs_rerun(case)
            else case
            for case in cases
        ]
    return cases, lambda case: not (case.invocation and call) or case.invocation.is_like(call)


def cases_to_keep(earlier: Suite, new: Suite, taken: Collection[str] = ()) -> KeptCases:
    """Choose the cases of the run `earlier` that stay in the report when the run `new` starts.

    Failed tests stay, and so do tests that the new run does not select. A pass that it selects is
    dropped, as the test may no longer exist, unless that test may have caused a suite-level
    failure. `taken` holds the names that other kept cases already have.
    """
    chosen, kept, counts = CaseSelection.of(new.properties), KeptCases(), tally(earlier.cases)
    is_partial = bool(chosen.filter or chosen.matching or chosen.selected)
    fleets = {suite.properties.get(FLEET_ID) for suite in (earlier, new)} - {None}
    if new.kind == COMPARISON or len(fleets) > 1 or not (is_partial or counts.bad):
        return kept
    failures = [case for case in earlier.cases if is_suite_level(case) and case.outcome.bad]
    used = {*taken, *(case.name for case in failures)}
    names = (f"{_OF_AN_EARLIER_RUN} {number}" for number in itertools.count(1))
    for case in failures:
        call = case.invocation or earlier.invocation
        is_repeated = not is_partial or (call and new.invocation and call.is_like(new.invocation))
        is_a_tests_fault = really_failed(case) and not case.reason.startswith(NOTHING_PASSED)
        if is_repeated and not (is_a_tests_fault and 0 < counts.passed <= _MOST_SUSPECTS):
            continue
        is_named = case.name.startswith(_OF_AN_EARLIER_RUN) and case.name not in taken
        name = case.name if is_named else next(one for one in names if one not in used)
        kept.cases.append(replace(case, name=name, invocation=call))
        kept.clearable |= {name} if is_repeated else set()
    is_rebuilt = tested_another_build(earlier, new)
    for case in (case for case in earlier.cases if not is_suite_level(case)):
        if case.outcome.bad or (is_partial and needs_rerun(case)):
            kept.cases.append(replace(case, invocation=case.invocation or earlier.invocation))
        elif is_partial and not chosen.takes(case.name):
            kept.cases.append(from_earlier_build(case) if is_rebuilt else case)
        elif kept.clearable and case.outcome is Outcome.PASSED:
            kept.cases.append(case)
            kept.suspects.add(case.name)
    return kept


def replaces_failure(case: Case) -> bool:
    """Return True if the case replaces an earlier failure: all do but an ordinary skip."""
    return case.outcome is not Outcome.SKIPPED or bool(case.known_failure)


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
