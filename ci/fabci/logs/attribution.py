"""Attributes each diagnostic to the test that printed it, and keeps those that no test printed.

The whole log is scanned separately from its readers, so that no layout can hide a report. Tests
then claim the reports in their own output. What is left over was printed outside any test, and
fails the log unless a failed test explains it.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from fabci.config.settings import AcceptedDiagnostic
from fabci.logs.diagnostics import IN_A_LOG, IN_ANY_TEST, Diagnostic, DiagnosticKind, is_for_test
from fabci.logs.scanner import MOST_REPORTS, DiagnosticScanner, scan_text
from fabci.logs.signatures import DIRECT_LEAK, INDIRECT_LEAK
from fabci.model.results import WHOLE_SUITE, Case, Outcome, Output

REPORT = "report"
"""The role of an output that shows a report which the case's other excerpts lack."""
_MOST_REMARKS = _MOST_SIGNATURES = 3


def attribute_diagnostics(
    case: Case, found: Iterable[Diagnostic], test: str | None = None, lead: str = ""
) -> str:
    """Fail a case for the reports that are not accepted, and remark on those that are.

    `test` is the name that the settings know it by, if that differs. `lead` goes before the
    reports, as in "server: ". Returns what the reason says of the reports that fail it.
    """
    unaccepted, remarks = [], []
    for diagnostic in found:
        if entry := diagnostic.acceptance(test or case.name):
            remarks.append(remark(diagnostic.reason, entry))
        else:
            unaccepted.append(diagnostic)
    reason = f"{lead}: " * bool(lead) + describe(unaccepted) if unaccepted else ""
    if unaccepted:
        earlier = case.reason if case.outcome.bad else ""
        case.reason = earlier if reason in earlier else _joined(earlier, reason)
        case.outcome = case.outcome if case.outcome.bad else Outcome.FAILED
        case.leaked |= any(one.kind is DiagnosticKind.LEAK for one in unaccepted)
        if not any(unaccepted[0].text[:40] in output.excerpt for output in case.outputs):
            case.outputs = [*case.outputs, Output(REPORT, excerpt=unaccepted[0].report)]
    case.reason = _joined(case.reason, *list(dict.fromkeys(remarks))[:_MOST_REMARKS])
    return reason


def describe(found: Sequence[Diagnostic]) -> str:
    """Name the first report, the first leak, which no known failure excuses, and some signatures.

    So a bug that strikes first in every test does not hide the others.
    """
    # An indirect leak is memory that only leaked memory points to, and so is no further bug.
    if any(one.signature.startswith(DIRECT_LEAK) for one in found):
        found = [one for one in found if not one.signature.startswith(INDIRECT_LEAK)]
    shown = [found[0], *[one for one in found if one.kind is DiagnosticKind.LEAK][:1]]
    # A bug that struck many times is one bug, in this test as in any other.
    signatures = list(dict.fromkeys(one.signature for one in found if one.signature))
    reasons = list(dict.fromkeys([*(one.reason for one in shown), *signatures[:_MOST_SIGNATURES]]))
    more = len(signatures) + sum(one.times for one in found if not one.signature) - len(reasons)
    return _joined(*reasons) + (f" (and {more} more)" if more > 0 else "")


def remark(text: str, entry: AcceptedDiagnostic) -> str:
    """Return the remark for an accepted report.

    The report is in quotes, so that a log of fabci's own output does not seem to hold it.
    """
    return f"accepted: {entry.reason} (`{text}`)"


def suite_cases(found: Iterable[Diagnostic], name: str = WHOLE_SUITE) -> Iterator[Case]:
    """Yield a case for each tool whose reports were printed outside any test.

    Leaks get a case of their own. Where all of a case's reports are accepted it is a skip, so that
    it is shown and does not count as a pass.
    """
    groups: dict[str, list[Diagnostic]] = {}
    for one in found:
        groups.setdefault(one.rule.tool + " leaks" * (one.kind is DiagnosticKind.LEAK), []).append(
            one
        )
    for tool, group in groups.items():
        case = Case(f"{name} {tool}", Outcome.FAILED, "outside any test")
        if unaccepted := [one for one in group if not one.acceptance(None)]:
            what = (
                "leaks outside any test"
                if unaccepted[0].kind is DiagnosticKind.LEAK
                else case.reason
            )
            case.reason = f"{what}: {describe(unaccepted)}"
            case.outputs = [Output(REPORT, excerpt=unaccepted[0].report)]
            case.leaked = unaccepted[0].kind is DiagnosticKind.LEAK
        else:
            remarks = (remark(one.reason, e) for one in group if (e := one.acceptance(None)))
            case.outcome = Outcome.SKIPPED
            case.reason = _joined(*list(dict.fromkeys(remarks))[:_MOST_REMARKS])
        yield case


class LogDiagnostics:
    """The reports in a log that holds the output of many tests, and which test printed each."""

    def __init__(
        self,
        accepted: Sequence[AcceptedDiagnostic] = (),
        *,
        has_ended_well: bool = True,
        test_name: Callable[[str], str] = str,
    ) -> None:
        """`test_name` turns the name that the log gives a test into the one of the settings."""
        self._accepted, self._test_name = accepted, test_name
        self.has_ended_well = has_ended_well
        """The exit code was 0, or a success marker will be checked, so the end is not in doubt."""
        self._scanner = DiagnosticScanner(accepted)
        self._claimed: Counter[int] = Counter()
        self._claimed_overflow = 0
        self.failed_by_format: Counter[str] = Counter()
        """How many failed tests each reader took. Counted only while the log has reports."""
        self.before_any_failure: set[int] = set()
        """The identities of the errors of make or a CI server that precede every failed test."""

    @property
    def has_reports(self) -> bool:
        """False for a clean log, whose tests therefore need no scan of their own."""
        return self._scanner.has_reports

    def add(self, piece: str) -> None:
        """Scan the next piece of the log. It must come here before it goes to a reader."""
        self._scanner.add(piece)

    def watch(self, pieces: Iterable[str]) -> Iterator[str]:
        """Scan each piece of a log on its way to a reader."""
        for piece in pieces:
            self.add(piece)
            yield piece

    def of_part(self, pieces: Iterable[str]) -> "LogDiagnostics":
        """Return the reports in a part of this log that is read as a log of its own."""
        part = LogDiagnostics(self._accepted, test_name=self._test_name)
        for piece in pieces if self.has_reports else ():
            part.add(piece)
        return part

    def claim(self, output: Iterable[str], kinds: Collection[DiagnosticKind]) -> list[Diagnostic]:
        """Return the reports of these kinds in a test's output, and count them as that test's."""
        found = [one for one in scan_text(output, self._accepted) if one.kind in kinds]
        for one in found:
            if one.identity in self._scanner.found or len(self._scanner.found) < MOST_REPORTS:
                self._claimed[one.identity] += one.times
            elif not one.acceptance(None):
                self._claimed_overflow += one.times
        return found

    def attribute_to_test(self, case: Case, output: Iterable[str]) -> str:
        """Fail a test for the reports in its output, and return what that adds to its reason.

        This is for a test that has a verdict of its own. It may provoke a crash or an error on
        purpose, so those count as its output, but do not fail it.
        """
        found = self.claim(output, IN_A_LOG - {DiagnosticKind.CI}) if output else []
        return self.attribute_diagnostics(case, [one for one in found if one.kind in IN_ANY_TEST])

    def count_failures(
        self, format_name: str, cases: Iterable[Case], *, attributes: bool
    ) -> Iterator[Case]:
        """Count a reader's failures. With `attributes`, also check each case's excerpts."""
        for case in cases:
            if attributes and case.outputs and not case.name.startswith(WHOLE_SUITE):
                self.attribute_to_test(case, "\n".join(output.excerpt for output in case.outputs))
            if case.outcome.bad:
                self.failed_by_format[format_name] += 1
            yield case

    def attribute_diagnostics(self, case: Case, found: Sequence[Diagnostic], lead: str = "") -> str:
        return attribute_diagnostics(case, found, self._test_name(case.name), lead) if found else ""

    def find(self, text: str, kinds: Collection[DiagnosticKind]) -> list[Diagnostic]:
        """Search a text for the kinds of report that count only in some places."""
        return scan_text(text, self._accepted, kinds) if text else []

    def acceptance(self, line: str, test: str | None) -> AcceptedDiagnostic | None:
        """Return the entry of accepted_diagnostics that accepts a line, if there is one."""
        name = test and self._test_name(test)
        entries = (entry for entry in self._accepted if is_for_test(entry, name))
        return next((entry for entry in entries if re.search(entry.pattern, line)), None)

    def reports(self) -> list[Diagnostic]:
        """Return all the reports. Call this only after the whole log has been added."""
        return self._scanner.finish()

    def outside_tests(self) -> list[Diagnostic]:
        """Return the reports that no test has claimed."""
        return [
            one
            for one in self.reports()
            if one.times
            > (
                self._claimed_overflow
                if one is self._scanner.overflow
                else self._claimed[one.identity]
            )
        ]

    def has_seen(self, diagnostic: Diagnostic) -> bool:
        """Say whether this log holds a report that was also found somewhere else."""
        return diagnostic.identity in self._claimed or diagnostic.identity in self._scanner.found

    def explains_exit(self, status: int) -> bool:
        """Return True if this is the exit code of a sanitizer or valgrind that has reported."""
        return any(status in one.rule.exit_codes for one in self.reports())


def _joined(*parts: str) -> str:
    return "; ".join(filter(None, parts))


_MAKE_FAILED = 2


@dataclass(frozen=True)
class FailureAccounting:
    """Decides which of the failures outside a log's tests are caused by its failed tests.

    A failed test makes its runner exit with 1, make stop and the CI server mark the build. Those
    are the same failure again, and a known failure excuses them with the test. It excuses nothing
    else.
    """

    diagnostics: LogDiagnostics
    formats: Collection[str]
    only_commands: bool
    """The user has asked for the commands of a trace, whatever results they print."""
    failed: int
    """The number of cases that failed, known failures included."""
    last: Case | None
    is_runners_exit: Callable[[int, int], bool] = lambda status, failed: False
    """Says whether one of the log's runners exits with a code when so many tests have failed."""

    def explains_exit(self, status: int) -> bool:
        """Say whether the failures that are already in the report account for this exit code."""
        if self._ends_in_a_test:
            return True
        has_own_verdicts = bool(set(self.formats) - {"trace"})
        if has_own_verdicts and self.diagnostics.explains_exit(status):
            return True
        if not self.failed:
            return False
        return (
            status == 1
            or self.is_runners_exit(status, self.failed)
            or (status == _MAKE_FAILED and self._make_has_failed)
        )

    def unexplained(self) -> list[Diagnostic]:
        """Return the reports outside any test that are failures of their own."""
        return [one for one in self.diagnostics.outside_tests() if not self._explains(one)]

    @property
    def _ends_in_a_test(self) -> bool:
        """True if the last test has no result. That is an error, which nothing excuses."""
        is_error = bool(self.last and self.last.outcome is Outcome.ERROR)
        is_a_test = bool(self.last and not self.last.name.startswith(WHOLE_SUITE))
        return is_error and is_a_test and "junit" not in self.formats

    @property
    def _make_has_failed(self) -> bool:
        return any(one.rule.tool in ("make", "ninja") for one in self.diagnostics.reports())

    def _explains(self, diagnostic: Diagnostic) -> bool:
        rule, failed = diagnostic.rule, self.diagnostics.failed_by_format
        if rule.kind is DiagnosticKind.RUNNER:
            # Any runner may have written its results as JUnit too.
            were_read = sum(failed[name] for name in {rule.format, "junit"} if rule.format)
            return self.only_commands or diagnostic.failed_tests <= were_read
        is_earlier = diagnostic.identity in self.diagnostics.before_any_failure
        if is_earlier or not rule.follows_failed_tests:
            return False
        if diagnostic.status is None:
            return self.failed > 0
        return self.explains_exit(diagnostic.status)
