"""Failures that the settings expect."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from msgspec.structs import replace

from fabci.model.results import Case, Outcome
from fabci.model.settings import KnownFailure, Settings
from fabci.plan.matrix import rule_matches


def known_failure(settings: Settings, test: str, cell: Mapping[str, str]) -> KnownFailure | None:
    """The first entry for this test. `cell` holds the suite's compiler, mode and provider."""
    axes = (cell.get("compiler"), cell.get("mode"), cell.get("provider"))
    for entry in settings.known_failures:
        named = entry.test == test or fnmatchcase(test, entry.test)
        if named and rule_matches(entry, settings, *axes):
            return entry
    return None


def excuse(case: Case, entry: KnownFailure) -> Case:
    """A known failure becomes a skip, never a pass. An error is not excused."""
    if case.outcome is Outcome.FAILED:
        reason = f"known failure: {entry.reason} ({case.reason})"
        return replace(case, outcome=Outcome.SKIPPED, reason=reason, known_failure=entry.reason)
    if case.outcome is Outcome.PASSED:
        return replace(case, known_failure=entry.reason)
    return case
