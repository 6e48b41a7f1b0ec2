"""What a task that has run tests returns to the Python code that called it."""

from collections.abc import Iterator
from pathlib import Path

from fabci.model.results import Case
from fabci.results.verdict import Verdict


class TaskResult:
    """The results of a task that has succeeded. One that fails raises `invoke.Exit` instead."""

    def __init__(self, verdict: Verdict, out: Path) -> None:
        self._verdict, counts = verdict, verdict.counts
        self.out = out
        """The directory of the report."""
        self.verdict: str = verdict.status.value
        """As in results.json, such as `passed`."""
        self.passed, self.failed = counts.passed, counts.failed
        self.errors, self.skipped = counts.errors, counts.skipped

    @property
    def cases(self) -> Iterator[Case]:
        """Every case, those of builds included."""
        return (case for suite in self._verdict.suites for case in suite.cases)

    def __repr__(self) -> str:
        return f"<TaskResult {self.verdict}: {self.passed} passed, {self.skipped} skipped>"
