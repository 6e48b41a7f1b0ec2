"""Applies the settings' rules for tests: known failures, accepted diagnostics and fixed limits."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from fnmatch import fnmatchcase

from msgspec.structs import replace

from fabci.config.matrix import rule_matches, versions_match
from fabci.config.settings import AcceptedDiagnostic, KnownFailure, Limit, Settings
from fabci.model.errors import nearest
from fabci.model.results import TESTS, Case, Outcome, Suite
from fabci.results.axes import axes_of


def _applies(
    rule: KnownFailure | Limit, settings: Settings, test: str, cell: Mapping[str, str]
) -> bool:
    """Return True if the rule covers this test, given the compiler, mode and provider in `cell`."""
    named = rule.test == test or fnmatchcase(test, rule.test)
    is_in_cell = named and rule_matches(rule, settings, *_usual_axes(cell))
    return is_in_cell and versions_match(rule.against, axes_of(cell))


def _usual_axes(cell: Mapping[str, str]) -> tuple[str | None, str | None, str | None]:
    """Return the compiler, mode and provider. A suite that builds nothing has them as `axis.*`."""
    axes = {**axes_of(cell), **cell}
    return axes.get("compiler"), axes.get("mode"), axes.get("provider")


def known_failure(settings: Settings, test: str, cell: Mapping[str, str]) -> KnownFailure | None:
    """Return the first entry for this test that has not expired, or else the first that has."""
    entries = [entry for entry in settings.known_failures if _applies(entry, settings, test, cell)]
    return min(entries, key=has_expired, default=None)


def accepted_diagnostics(settings: Settings, cell: Mapping[str, str]) -> list[AcceptedDiagnostic]:
    """Return the entries that are in force for a suite with this compiler, mode and provider."""
    axes = _usual_axes(cell)
    return [
        entry
        for entry in settings.accepted_diagnostics
        if rule_matches(entry, settings, *axes) and not has_expired(entry)
    ]


def has_expired(entry: KnownFailure | AcceptedDiagnostic) -> bool:
    return entry.expires is not None and entry.expires < date.today()


def apply_known_failure(case: Case, entry: KnownFailure) -> Case:
    """Turn a known failure into a skip, and never a pass. An error or a leak is not excused."""
    if case.outcome is Outcome.FAILED and case.leaked:
        note = "a known failure does not excuse a leak: see accepted_diagnostics"
        return replace(case, reason=f"{case.reason} ({note})")
    if case.outcome is Outcome.FAILED and has_expired(entry):
        reason = f"{case.reason} (a known failure until {entry.expires}: {entry.reason})"
        return replace(case, reason=reason)
    if case.outcome is Outcome.FAILED:
        reason = f"known failure: {entry.reason} ({case.reason})"
        return replace(case, outcome=Outcome.SKIPPED, reason=reason, known_failure=entry.reason)
    if case.outcome is Outcome.PASSED:
        return replace(case, known_failure=entry.reason)
    return case


def apply_limits(case: Case, settings: Settings, cell: Mapping[str, str]) -> Case:
    """Turn a pass into a failure if a limited measurement is out of bounds or missing."""
    if case.outcome is not Outcome.PASSED:
        return case
    limits = [one for one in settings.limits if _applies(one, settings, case.name, cell)]
    breaches = [breach for limit in limits for breach in _breaches(case, limit)]
    return replace(case, outcome=Outcome.FAILED, reason="; ".join(breaches)) if breaches else case


def mistyped_limits(limits: Sequence[Limit], suites: Sequence[Suite]) -> Iterator[str]:
    """Yield a warning for each limit that matches no case and looks like a typing mistake.

    Only the program's name is compared, and not its arguments, because a filter or a shard may
    leave out some of a program's tests.
    """
    unused, words = {limit.test for limit in limits}, set[str]()
    measured: dict[str, str] = {}
    for case in (c for suite in suites if unused and suite.kind == TESTS for c in suite.cases):
        unused -= {test for test in unused if test == case.name or fnmatchcase(case.name, test)}
        words.update(case.name.split())
        for word in case.name.split() if case.measurements else ():
            measured.setdefault(word, case.name)
    for test in sorted(unused):
        said, program = f'the limit on "{test}" matches no test', test.partition(" ")[0].strip("*")
        if program in measured and " " not in test:
            yield f'{said}. It must match a whole name, such as "{measured[program]}"'
        elif program not in words and (guess := nearest(program, measured, cutoff=0.9)):
            yield f'{said}. Did you mean "{guess}"?'


def _breaches(case: Case, limit: Limit) -> Iterator[str]:
    wanted = limit.measurement.lower()
    found = [
        one
        for one in case.measurements
        if (one.name.lower() == wanted or fnmatchcase(one.name.lower(), wanted))
        and limit.size in (None, one.size)
    ]
    if not found:
        has = ", ".join(sorted({one.name for one in case.measurements})) or "nothing"
        yield f'a limit is set on "{limit.measurement}"{_at(limit.size)}, but it measured {has}'
    for one in found:
        said = f"{one.name}{_at(one.size)} is {one.value:g} {one.unit}"
        if limit.max is not None and not one.value <= limit.max:
            yield f"{said}, over the limit of {limit.max:g}"
        if limit.min is not None and not one.value >= limit.min:
            yield f"{said}, under the limit of {limit.min:g}"


def _at(size: int | None) -> str:
    return "" if size is None else f" at {size} bytes"
