"""Running a suite again: which cases need it, and what a case is after several attempts."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from fabci.model.results import UNFINISHED, WHOLE_SUITE, Case, Outcome, Suite

NOT_RUN = "not run:"
"""Starts the reason of a case that never got its turn."""
_FAIL_FAST = f"{NOT_RUN} --fail-fast"
_CUT_SHORT = (NOT_RUN, "interrupted by", UNFINISHED)
REBUILT = "earlier_build"
"""The property of a suite that was run again on another build. It names the first."""
_OF_THE_BUILD = ("prefix", "modified")
"""The properties that tell which build a suite tested."""


def never_ran(case: Case) -> bool:
    return case.outcome is not Outcome.PASSED and case.reason.startswith(NOT_RUN)


def lost_its_turn(case: Case) -> bool:
    """To --fail-fast. Unlike a case whose prerequisite failed, that tells nothing about it."""
    return case.reason == _FAIL_FAST


def is_whole(case: Case) -> bool:
    return case.name.startswith(WHOLE_SUITE)


def really_failed(case: Case) -> bool:
    """It had a fair chance, and did not pass."""
    return case.outcome.bad and not case.infrastructure and not case.reason.startswith(_CUT_SHORT)


def has_no_verdict(case: Case) -> bool:
    return never_ran(case) or (case.outcome.bad and not really_failed(case))


def is_open(case: Case) -> bool:
    return case.outcome.bad or never_ran(case)


def stands_failed(case: Case) -> bool:
    """The last of its attempts that came to a verdict is a failure."""
    judged = (one for one in reversed([*case.earlier, case]) if not has_no_verdict(one))
    return really_failed(next(judged, case))


def merged(old: Case, new: Case, *, is_rebuilt: bool = False) -> Case:
    """`new`, with `old` among its earlier attempts. A skip never makes up for a failure."""
    if never_ran(new) and not never_ran(old):
        return old
    is_worth_keeping = not never_ran(old) and (old.outcome.bad or new.outcome.bad or old.flaky)
    earlier = [*old.earlier, *[replace(old, earlier=[])] * is_worth_keeping]
    case = replace(new, earlier=earlier)
    if (
        new.outcome.bad
        or (new.known_failure and new.outcome is Outcome.SKIPPED)
        or not (stands_failed(old) or old.flaky)
    ):
        return case
    failure = next(filter(really_failed, reversed(earlier)))
    if new.outcome is Outcome.SKIPPED:
        reason = f"{failure.reason} (and was skipped when run again: {new.reason})"
        others = [one for one in earlier if one is not failure]
        return replace(failure, reason=reason, earlier=others)
    if is_rebuilt:
        return replace(case, reason="passed with another build")
    before = failure.reason.partition("\n")[0]
    return replace(
        case, flaky=True, reason=f"flaky: passed on attempt {len(earlier) + 1}, after: {before}"
    )


@dataclass(frozen=True)
class Again:
    """Makes a task add to the suites of an earlier run, where it would replace them."""

    suites: Mapping[str, Suite]
    wants: Callable[[str, Case], bool]
    """Given a suite's name, whether its case is to run again. One without a case always is."""

    def sequel(self, earlier: Suite, properties: Mapping[str, str]) -> "Sequel":
        known = {key: properties[key] for key in _OF_THE_BUILD if key in properties}
        is_rebuilt = any(earlier.properties.get(key, now) != now for key, now in known.items())
        wants = functools.partial(self.wants, earlier.name)
        return Sequel(earlier.cases, wants, is_rebuilt=is_rebuilt)


class Sequel:
    """A suite's cases, where one can be another attempt at a case from before."""

    def __init__(
        self,
        earlier: Iterable[Case] = (),
        wants: Callable[[Case], bool] = is_open,
        *,
        is_rebuilt: bool = False,
    ) -> None:
        self.is_rebuilt, cases = is_rebuilt, list(earlier)
        due = {case.name for case in cases if wants(case)}
        # What was said of the whole suite is found out anew. After a failure, by all its tests.
        anew = {case.name: case for case in cases if case.name in due and is_whole(case)}
        self.doubted = {name: case for name, case in anew.items() if stands_failed(case)}
        self.cases = [case for case in cases if case.name not in anew]
        self._settled = set() if self.doubted else {case.name for case in self.cases} - due
        self._places = {case.name: number for number, case in enumerate(self.cases)}
        for case in self.cases if is_rebuilt else ():
            if case.outcome is Outcome.PASSED and not case.reason:
                case.reason = "passed with an earlier build"

    def wants(self, name: str) -> bool:
        return name not in self._settled

    def expect_again(self, name: str) -> None:
        """The next case of this name is another attempt at the last."""
        self._settled.discard(name)
        self._places[name] = max(n for n, case in enumerate(self.cases) if case.name == name)

    def forget(self, name: str) -> None:
        """It is not the same test any more."""
        self._settled.discard(name)
        if (place := self._places.get(name)) is not None:
            self.cases[place] = Case(name, Outcome.ERROR, f"{NOT_RUN} it has changed")

    def put(self, case: Case, judge: Callable[[Case], Case], *, is_rebuilt: bool) -> Case | None:
        """Returns it as it is stored. None if it is no news."""
        old, place = self.doubted.pop(case.name, None), self._places.pop(case.name, None)
        if place is not None:
            old = self.cases[place]
            if not self.wants(case.name) and (old.outcome.bad or not case.outcome.bad):
                return None
        case = judge(merged(old, case, is_rebuilt=is_rebuilt or self.is_rebuilt) if old else case)
        if place is None:
            self.cases.append(case)
        else:
            self.cases[place] = case
        return case

    def last_words(self) -> list[Case]:
        """On the failures of the whole suite that did not come back."""
        if not self.doubted:
            return []
        is_cleared = not any(map(has_no_verdict, self.cases)) and any(
            case.outcome is Outcome.PASSED for case in self.cases
        )
        verdict = (Outcome.PASSED, "") if is_cleared else (Outcome.ERROR, f"{NOT_RUN} cut short")
        return [Case(name, *verdict) for name in self.doubted]

    def not_found(self) -> list[str]:
        """The failures that were to run again, and have not."""
        left = (self.cases[place] for name, place in self._places.items() if self.wants(name))
        return [case.name for case in left if case.outcome.bad]
