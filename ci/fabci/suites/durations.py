"""Durations to plan by: those of a report, and those that this machine has seen."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from fabci.execution.files import file_name, replace_atomically
from fabci.execution.locks import locked
from fabci.model.errors import UsageError
from fabci.model.results import TESTS, WHOLE_SUITE, Outcome, Suite, tally
from fabci.results.store import RESULTS, load_report
from fabci.suites.durations_file import encode_durations, read_durations

ITEM = "item"
"""The property of a suite that is dealt to a worker whole, under this name."""


def write_durations(path: Path, directories: Sequence[Path]) -> int:
    """Returns their number. What the file has of tests that these reports lack stays."""
    suites = []
    for directory in directories:
        if not (directory / RESULTS).is_file():
            raise UsageError(f"there is no report in {directory}")
        suites += load_report(directory / RESULTS).suites
    seconds = {**(read_durations(path) if path.exists() else {}), **_durations_in(suites)}
    replace_atomically(path, encode_durations(seconds))
    return len(seconds)


def _durations_in(suites: Sequence[Suite]) -> dict[str, float]:
    """The mean for each name, over the suites that ran it."""
    seen: defaultdict[str, list[float]] = defaultdict(list)
    for suite in (suite for suite in suites if suite.kind == TESTS):
        if ITEM in suite.properties:
            seen[suite.properties[ITEM]].append(tally(suite.cases).seconds)
        for case in suite.cases:
            ran = case.outcome is not Outcome.SKIPPED or case.duration
            if ran and not case.name.startswith(WHOLE_SUITE):
                seen[case.name].append(case.duration)
    return {name: sum(times) / len(times) for name, times in seen.items()}


class History:
    """It only saves time, so trouble with it stops no run, and a file that is not ours stays."""

    def __init__(self, state: Path, key: str) -> None:
        self._path = state / "durations" / f"{file_name(key)}.json"

    def read(self) -> Mapping[str, float]:
        try:
            return read_durations(self._path)
        except UsageError:
            return {}

    def update(self, seconds: Mapping[str, float]) -> None:
        if not seconds:
            return
        with contextlib.suppress(OSError, UsageError), locked(self._path.with_suffix(".lock")):
            earlier = read_durations(self._path) if self._path.exists() else {}
            replace_atomically(self._path, encode_durations({**earlier, **seconds}))
