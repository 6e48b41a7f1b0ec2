"""Reads the content of a log: the sections from each host or rank, any XML, and all other text."""

import functools
import importlib
import pkgutil
import re
import tempfile
from collections.abc import Iterator, Sequence

from fabci.logs import formats as shipped
from fabci.logs.attribution import FailureAccounting, LogDiagnostics, suite_cases
from fabci.logs.cursor import Cursor
from fabci.logs.decoding import BLOCK
from fabci.logs.diagnostics import IN_A_PROGRAM, IN_ANY_TEST, DiagnosticKind
from fabci.logs.formats import junit
from fabci.logs.formats.gtest import GTEST
from fabci.logs.formats.trace import TRACE, ScriptEnding
from fabci.logs.names import UniqueNames
from fabci.logs.prefixes import is_quoted
from fabci.logs.registry import Format, log_error, registered
from fabci.logs.scanner import MOST_REPORTS
from fabci.logs.sections import Sections
from fabci.logs.streams import Blocks, split_by_source, untagged_lines
from fabci.model.results import Case

_GTEST_FAILED_TEST = re.compile(r"\[  FAILED  \] [\w/]+\.\w")
_LONG_PIECE = 300
"""From this size on, a search for each hint is quicker than one for all."""


class UnreadText:
    """Checks the text that no reader took, so that passing results cannot hide a failure in it."""

    def __init__(self, formats: Sequence[Format], diagnostics: LogDiagnostics) -> None:
        self._diagnostics = diagnostics
        self._verdicts: set[int] = set()
        """The identities of the errors of make or a CI server in this text so far."""
        signatures = "|".join(one.signature for one in formats if one.signature)
        self._signature = re.compile(signatures or "(?!)")
        self._hints = [hint for one in formats for hint in one.check_hints]
        unhinted = [f"(?={one.signature})" for one in formats if one.is_plugin]
        self._hint = re.compile("|".join([*map(re.escape, self._hints), *unhinted]) or "(?!)")
        self._has_only_hints = not unhinted
        self._reads_gtest = GTEST in formats
        self._failures: set[str] = set()
        self.ending = ScriptEnding()
        self.result = ""
        """A line that is unmistakably part of some tool's results."""
        self.failed_test = ""
        """A line that names a failed test, which may be one that a reader has taken."""
        self.error = ""
        """A line with an error of a tool whose results came before it."""

    def note_section(self, found: Format) -> None:
        """Note that a section in this format comes next."""
        self.ending.note_results()
        # A script may print a JUnit file after make has failed for a test in it, so XML is exempt.
        if not self._diagnostics.failed_by_format and found is not junit.JUNIT:
            self._diagnostics.before_any_failure |= self._verdicts
        if found.failure:
            self._failures.add(found.failure)

    def add(self, piece: str) -> None:
        """Check whole lines, each of which starts with a newline."""
        self.ending.add(piece)
        if self._diagnostics.has_reports and len(self._verdicts) < MOST_REPORTS:
            verdicts = self._diagnostics.find(piece, {DiagnosticKind.BUILD, DiagnosticKind.CI})
            self._verdicts.update(one.identity for one in verdicts)
        if (
            len(piece) > _LONG_PIECE
            and self._has_only_hints
            and not any(h in piece for h in self._hints)
        ):
            return
        end = 0
        while found := self._hint.search(piece, end):
            if (end := piece.find("\n", max(found.end(), found.start() + 1))) < 0:
                end = len(piece)
            self._check(piece[piece.rfind("\n", 0, found.start()) + 1 : end])

    def _check(self, line: str) -> None:
        if not self.result and _is_unquoted(self._signature.search(line)):
            self.result = _short(line)
        if (
            not self.failed_test
            and self._reads_gtest
            and _is_unquoted(_GTEST_FAILED_TEST.search(line))
        ):
            self.failed_test = _short(line)
        if not self.error and any(_is_unquoted(re.search(one, line)) for one in self._failures):
            self.error = _short(line)


def _is_unquoted(found: re.Match[str] | None) -> bool:
    return bool(found and not is_quoted(found))


def _short(line: str) -> str:
    return " ".join(line.split())[:300]


_DEEPEST_RUNNER = 3
"""Runners are looked for in the output of at most this many runners, one inside the other."""
_MOST_FAILURES = 100_000


def known_formats() -> dict[str, Format]:
    """Return every format that `--format` accepts, by name. This imports all the readers."""
    _import_shipped_formats()
    return registered() | {"gtest-xml": junit.JUNIT}


def detected_formats() -> list[Format]:
    """Return the formats that are recognised by content. A trace is only read as a last resort."""
    _import_shipped_formats()
    return [one for one in registered().values() if one is not TRACE]


@functools.cache
def _import_shipped_formats() -> None:
    for module in pkgutil.iter_modules(shipped.__path__, f"{shipped.__name__}."):
        importlib.import_module(module.name)


class LogContent:
    """Reads the results in a log, or in the output of one of a runner's tests."""

    def __init__(
        self,
        blocks: Blocks,
        log: str,
        names: UniqueNames,
        found: list[str],
        origin: junit.JunitOrigin,
        diagnostics: LogDiagnostics,
        depth: int = 0,
    ) -> None:
        """The names of the formats that yield cases are appended to `found`.

        The caller adds each case's name to `names`. `depth` is the number of runners around this
        text.
        """
        self._blocks, self._log, self._names = blocks, log, names
        self._found, self._origin = found, origin
        self._diagnostics, self._depth = diagnostics, depth
        self.unread: list[UnreadText] = []
        self._failures: set[int] = set()

    def note_failure(self, name: str) -> None:
        """Remember a failure, so that its later copy in XML is left out.

        Beyond the limit, such a failure only counts twice.
        """
        if len(self._failures) < _MOST_FAILURES:
            self._failures.add(hash(name))

    def unread_result(self) -> str:
        return next((one.result for one in self.unread if one.result), "")

    def results(self, formats: Sequence[Format], *, checks_noise: bool) -> Iterator[Case]:
        """Yield the cases of every section in these formats."""
        streams = (
            [("", self._blocks)] if formats == [junit.JUNIT] else split_by_source(self._blocks)
        )
        for source, blocks in streams:
            self.unread.append(unread := UnreadText(formats, self._diagnostics))
            for name in self._found:
                unread.note_section(known_formats()[name])
            cases = self._stream(blocks, formats, checks_noise, unread)
            yield from _from_source(cases, source) if source else cases

    def commands(self, *, checks_noise: bool) -> Iterator[Case]:
        """Yield a case for each command of a `set -x` trace."""
        # If tables were read from this log, their readers have attributed its reports already.
        cursor = Cursor(self._blocks(), self._log, "", None if self._found else self._diagnostics)
        for found, cases in Sections(cursor, [TRACE], checks_noise=checks_noise):
            yield from self._recording_format(found, cases)

    def results_without_noise_check(self, format_: Format) -> Iterator[Case]:
        """Read the log again, and take as results the lines that may only be other output."""
        unread = UnreadText(detected_formats(), self._diagnostics)
        yield from self._stream(self._blocks, [format_], False, unread)
        if self._found:
            self.unread = [unread]

    def read_ending_only(self) -> None:
        """Read no results, and only note how the log ends."""
        self.unread.append(unread := UnreadText((), self._diagnostics))
        _skip_as_unread(self._blocks(), unread)

    def _stream(
        self, blocks: Blocks, formats: Sequence[Format], checks_noise: bool, unread: UnreadText
    ) -> Iterator[Case]:
        read_nested = functools.partial(self._read_nested, formats)
        cursor = Cursor(
            blocks(),
            self._log,
            junit.TAG,
            self._diagnostics,
            read_nested=read_nested,
            is_nested=self._depth > 0,
        )
        for found, cases in Sections(cursor, formats, checks_noise=checks_noise, unread=unread):
            unread.note_section(found)
            if found is junit.JUNIT:
                others = [one for one in formats if one is not junit.JUNIT]
                rest = junit.after_tags(blocks(), cursor.occurrences)
                yield from self._read_xml_and_rest(rest, others, unread)
                return
            yield from self._recording_format(found, cases)

    def _read_nested(self, outer: Sequence[Format], blocks: Blocks) -> Iterator[Case]:
        """Read the output of one of a runner's tests as a log of its own."""
        if all(one.is_plugin for one in outer):  # the user asked for this format alone
            return
        diagnostics, failed, case = self._diagnostics.of_part(blocks()), 0, None
        found: list[str] = []
        depth, origin = self._depth + 1, junit.JunitOrigin()
        content = LogContent(blocks, self._log, UniqueNames(), found, origin, diagnostics, depth)
        formats = [f for f in detected_formats() if depth <= _DEEPEST_RUNNER or not f.is_runner]
        for case in content.results(formats, checks_noise=True):
            failed += case.outcome.bad
            yield case
        self._diagnostics.failed_by_format.update(diagnostics.failed_by_format)
        if found:
            # A test may provoke a crash, but a program that prints results is meant to run to its
            # end. The runner's own case fails for the other kinds of report.
            reports = FailureAccounting(diagnostics, found, False, failed, case).unexplained()
            yield from suite_cases(one for one in reports if one.kind in IN_A_PROGRAM - IN_ANY_TEST)
        for error in (one.error for one in content.unread):
            if error and not diagnostics.acceptance(error, None):
                yield log_error(f"its output reports: {error}")
        if line := content.unread_result():
            yield log_error(f"the log holds results in an unrecognised layout: {line}")

    def _read_xml_and_rest(
        self, blocks: Iterator[str], others: Sequence[Format], unread: UnreadText
    ) -> Iterator[Case]:
        """Read the rest of the log: first its XML documents, then the text between them."""
        with tempfile.SpooledTemporaryFile(BLOCK, "w+", encoding="utf-8", newline="\n") as text:

            def between() -> Iterator[str]:
                text.seek(0)
                return iter(lambda: text.read(BLOCK), "")

            cases = junit.read_junit(blocks, self._origin, self._log, text.write)
            cases = self._diagnostics.count_failures(junit.JUNIT.name, cases, attributes=True)
            if self._found:
                yield from self._recording_format(junit.JUNIT, self._without_repeats(cases))
            else:
                self._found.append(junit.JUNIT.name)
                yield from cases
            if others:
                yield from self._stream(between, others, True, unread)
            else:
                _skip_as_unread(between(), unread)

    def _without_repeats(self, cases: Iterator[Case]) -> Iterator[Case]:
        """Leave out the cases of XML that only repeat results which were printed before."""
        was_read, failures = self._names.snapshot(), set(self._failures)
        for case in cases:
            names = (case.name, case.name.removeprefix(f"{case.class_name}."))
            if not any(hash(n) in failures if case.outcome.bad else was_read(n) for n in names):
                yield case

    def _recording_format(self, found: Format, cases: Iterator[Case]) -> Iterator[Case]:
        if (first := next(cases, None)) is not None:
            if found.name not in self._found:
                self._found.append(found.name)
            yield first
            yield from cases


def _skip_as_unread(blocks: Iterator[str], unread: UnreadText) -> None:
    for block in untagged_lines(blocks):
        unread.add(f"\n{block}")


def _from_source(cases: Iterator[Case], source: str) -> Iterator[Case]:
    for case in cases:
        if case.outcome.bad:
            case.reason += f" (from {source})"
        yield case
