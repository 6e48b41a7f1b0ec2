"""Decides which of the failures outside a log's tests its failed tests explain.

A failed test makes its runner exit with 1, make stop and the CI server mark the build. Those are
the same failure again, and a known failure excuses them with the test. It excuses nothing else.
"""

from collections.abc import Collection
from dataclasses import dataclass

from fabci.logs.attribution import LogDiagnostics
from fabci.logs.diagnostics import Diagnostic, Kind
from fabci.model.results import WHOLE_SUITE, Case, Outcome

_EXIT_WITH_THE_COUNT = ("fabtests", "tap", "meson")
"""The formats of the runners whose exit code may be the number of failed tests."""
_CTEST_FAILED, _MAKE_FAILED = 8, 2


@dataclass(frozen=True)
class Leftovers:
    diagnostics: LogDiagnostics
    formats: Collection[str]
    only_commands: bool
    """The user has asked for the commands of a trace, whatever results they print."""
    failed: int
    """The number of cases that failed, known failures included."""
    last: Case | None

    def explains_exit(self, status: int) -> bool:
        if self._ends_in_a_test:
            return True
        has_own_verdicts = bool(set(self.formats) - {"trace"})
        if has_own_verdicts and self.diagnostics.explains_exit(status):
            return True
        if not self.failed:
            return False
        return (
            status == 1
            or (0 < status <= self.failed and any(f in self.formats for f in _EXIT_WITH_THE_COUNT))
            or (status == _CTEST_FAILED and "ctest" in self.formats)
            or (status == _MAKE_FAILED and self._make_has_failed)
        )

    def unexplained(self) -> list[Diagnostic]:
        """The reports outside any test that are failures of their own."""
        return [one for one in self.diagnostics.outside_tests() if not self._explains(one)]

    @property
    def _ends_in_a_test(self) -> bool:
        """The last test has no result. That is an error, which nothing excuses."""
        is_error = bool(self.last and self.last.outcome is Outcome.ERROR)
        is_a_test = bool(self.last and not self.last.name.startswith(WHOLE_SUITE))
        return is_error and is_a_test and "junit" not in self.formats

    @property
    def _make_has_failed(self) -> bool:
        return any(one.kind is Kind.BUILD for one in self.diagnostics.reports())

    def _explains(self, diagnostic: Diagnostic) -> bool:
        family, failed = diagnostic.family, self.diagnostics.failed_by_format
        if family.kind is Kind.RUNNER:  # any runner may have written its results as JUnit too
            were_read = failed[family.format] + failed["junit"]
            return self.only_commands or diagnostic.failed_tests <= were_read
        if not family.follows_failed_tests:
            return False
        if diagnostic.status is None:
            return self.failed > 0
        return self.explains_exit(diagnostic.status)
