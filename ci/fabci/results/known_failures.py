"""Failures that the settings expect, and diagnostics that they accept."""

from collections.abc import Mapping
from datetime import date
from fnmatch import fnmatchcase

from msgspec.structs import replace

from fabci.config.matrix import rule_matches
from fabci.config.settings import AcceptedDiagnostic, KnownFailure, Limit, Settings
from fabci.model.results import Case, Outcome


def applies(
    rule: KnownFailure | Limit, settings: Settings, test: str, cell: Mapping[str, str]
) -> bool:
    """Return True if the rule covers this test, given the compiler, mode and provider in `cell`."""
    axes = (cell.get("compiler"), cell.get("mode"), cell.get("provider"))
    named = rule.test == test or fnmatchcase(test, rule.test)
    return named and rule_matches(rule, settings, *axes)


def known_failure(settings: Settings, test: str, cell: Mapping[str, str]) -> KnownFailure | None:
    """The first entry for this test that has not expired, else the first that has."""
    entries = [entry for entry in settings.known_failures if applies(entry, settings, test, cell)]
    return min(entries, key=has_expired, default=None)


def accepted_diagnostics(settings: Settings, cell: Mapping[str, str]) -> list[AcceptedDiagnostic]:
    """The entries that are in force for a suite with this compiler, mode and provider."""
    axes = (cell.get("compiler"), cell.get("mode"), cell.get("provider"))
    return [
        entry
        for entry in settings.accepted_diagnostics
        if rule_matches(entry, settings, *axes) and not has_expired(entry)
    ]


def has_expired(entry: KnownFailure | AcceptedDiagnostic) -> bool:
    return entry.expires is not None and entry.expires < date.today()


def excuse(case: Case, entry: KnownFailure) -> Case:
    """A known failure becomes a skip, never a pass. An error or a leak is not excused."""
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
