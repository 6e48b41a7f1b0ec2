"""Reads all that a log holds: each source's sections of text, its XML, and the text in between."""

import functools
import re
import tempfile
from collections.abc import Iterator, Sequence

from fabci.logs.attribution import Leftovers, LogDiagnostics, suite_cases
from fabci.logs.cursor import Cursor
from fabci.logs.decoding import BLOCK
from fabci.logs.diagnostics import IN_A_PROGRAM, IN_ANY_TEST
from fabci.logs.formats import automake, ctest, junit, meson, pytest
from fabci.logs.formats.fabtests import FABTESTS
from fabci.logs.formats.fabtests_programs import FABTESTS_TABLE, FABTESTS_UNIT, MULTINODE
from fabci.logs.formats.gtest import GTEST
from fabci.logs.formats.ib_perftest import IB_PERFTEST
from fabci.logs.formats.mpi_benchmarks import IMB, OSU
from fabci.logs.formats.nccl import NCCL
from fabci.logs.formats.tap import TAP
from fabci.logs.formats.trace import TRACE, Ending
from fabci.logs.formats.ucx_perftest import PERFTEST
from fabci.logs.names import UniqueNames
from fabci.logs.prefixes import is_quoted
from fabci.logs.registry import Format, broken
from fabci.logs.sections import Sections
from fabci.logs.streams import Blocks, separated, untagged_lines
from fabci.model.results import Case

_NAMED_AGAIN = re.compile(r"\[  FAILED  \] [\w/]+\.\w")
# A line that a format's `sign` or `failure` matches holds one of these.
_HINTS = ("[ RUN ", "[=====", "FAILED", "Fail", "not ok", " UCX ")
_HINT = re.compile("|".join(map(re.escape, _HINTS)))
_LONG = 300
"""From this size on, a search for each hint is quicker than one for all."""


class Unread:
    def __init__(self, formats: Sequence[Format]) -> None:
        signs = "|".join(one.sign for one in formats if one.sign)
        self._sign = re.compile(signs or "(?!)")
        self._reads_gtest = GTEST in formats
        self._failures: set[str] = set()
        self.ending = Ending()
        self.result = ""
        """A line that is unmistakably part of some tool's results."""
        self.failed_test = ""
        """A line that names a failed test, which may be one that a reader has taken."""
        self.error = ""
        """A line with an error of a tool whose results came before it."""

    def follow(self, found: Format) -> None:
        """The text from here on comes after results in this format."""
        if found.failure:
            self._failures.add(found.failure)

    def add(self, piece: str) -> None:
        """Takes whole lines, each after a newline."""
        self.ending.add(piece)
        if len(piece) > _LONG and not any(hint in piece for hint in _HINTS):
            return
        end = 0
        while found := _HINT.search(piece, end):
            if (end := piece.find("\n", found.end())) < 0:
                end = len(piece)
            self._check(piece[piece.rfind("\n", 0, found.start()) + 1 : end])

    def _check(self, line: str) -> None:
        if not self.result and _says(self._sign.search(line)):
            self.result = _short(line)
        if not self.failed_test and self._reads_gtest and _says(_NAMED_AGAIN.search(line)):
            self.failed_test = _short(line)
        if not self.error and any(_says(re.search(one, line)) for one in self._failures):
            self.error = _short(line)


def _says(found: re.Match[str] | None) -> bool:
    return bool(found and not is_quoted(found))


def _short(line: str) -> str:
    return " ".join(line.split())[:300]


# Its lines may be of any length, so it is read from the log again and not through the cursor.
_XML = Format("junit", (junit.TAG,), junit.START, lambda *_: iter(()))
_PROGRAMS = (FABTESTS, FABTESTS_UNIT, GTEST, TAP)
_TABLES = (OSU, IMB, NCCL, IB_PERFTEST, PERFTEST, FABTESTS_TABLE, MULTINODE)
_DEEPEST_RUNNER = 3


@functools.cache
def _formats(depth: int) -> tuple[Format, ...]:
    """The formats to look for in text that lies within the output of `depth` test runners."""
    read = functools.partial(_read_nested, depth + 1)
    runners = (
        ctest.log_format(read),
        automake.log_format(read, is_nested=depth > 0),
        meson.log_format(read),
        pytest.log_format(read),
    )
    return (*_PROGRAMS, *(runners if depth <= _DEEPEST_RUNNER else ()), *_TABLES, _XML)


def _read_nested(depth: int, blocks: Blocks, outer: Cursor) -> Iterator[Case]:
    """Read the output of one of a runner's tests as a log of its own."""
    diagnostics, failed, case = outer.diagnostics.of_part(blocks()), 0, None
    found: list[str] = []
    content = Content(blocks, outer.log, UniqueNames(), found, junit.Origin(), diagnostics)
    for case in content.results(_formats(depth), doubt=True):
        failed += case.outcome.bad
        yield case
    outer.diagnostics.failed_by_format.update(diagnostics.failed_by_format)
    if found:
        # A test may provoke a crash, but a program that prints results is meant to run to its end.
        # The runner's own case is charged for the other kinds of report.
        reports = Leftovers(diagnostics, found, False, failed, case).unexplained()
        yield from suite_cases(one for one in reports if one.kind in IN_A_PROGRAM - IN_ANY_TEST)
    for error in (one.error for one in content.unread):
        if error and not diagnostics.acceptance(error, None):
            yield broken(f"its output reports: {error}")
    if line := content.unread_result():
        yield broken(f"the log holds results in an unrecognised layout: {line}")


DETECTED = _formats(0)
FORMATS = {one.name: one for one in (*DETECTED, TRACE)} | {"gtest-xml": _XML}
_MOST_FAILURES = 100_000


class Content:
    def __init__(
        self,
        blocks: Blocks,
        log: str,
        names: UniqueNames,
        found: list[str],
        origin: junit.Origin,
        diagnostics: LogDiagnostics,
    ) -> None:
        """The names of the formats go to `found`. The caller puts each case's in `names`."""
        self._blocks, self._log, self._names = blocks, log, names
        self._found, self._origin = found, origin
        self._diagnostics = diagnostics
        self.unread: list[Unread] = []
        self._failures: set[int] = set()

    def note_failure(self, name: str) -> None:
        """Lets a later copy in XML be left out. One that is not remembered only counts twice."""
        if len(self._failures) < _MOST_FAILURES:
            self._failures.add(hash(name))

    def unread_result(self) -> str:
        return next((one.result for one in self.unread if one.result), "")

    def results(self, formats: Sequence[Format], *, doubt: bool) -> Iterator[Case]:
        streams = [("", self._blocks)] if formats == [_XML] else separated(self._blocks)
        for source, blocks in streams:
            self.unread.append(unread := Unread(formats))
            for name in self._found:
                unread.follow(FORMATS[name])
            cases = self._stream(blocks, formats, doubt, unread)
            yield from _from_source(cases, source) if source else cases

    def commands(self, *, doubt: bool) -> Iterator[Case]:
        # Beside tables, the reports have been charged already.
        cursor = Cursor(self._blocks(), self._log, "", None if self._found else self._diagnostics)
        for found, cases in Sections(cursor, [TRACE], doubt=doubt):
            yield from self._noted(found, cases)

    def doubtful(self, format_: Format) -> Iterator[Case]:
        """Read again, and take what may only be noise for results."""
        unread = Unread(DETECTED)
        yield from self._stream(self._blocks, [format_], False, unread)
        if self._found:
            self.unread = [unread]

    def pass_over(self) -> None:
        """Take no results, and only see how the log ends."""
        self.unread.append(unread := Unread(()))
        _pass_over(self._blocks(), unread)

    def _stream(
        self, blocks: Blocks, formats: Sequence[Format], doubt: bool, unread: Unread
    ) -> Iterator[Case]:
        cursor = Cursor(blocks(), self._log, junit.TAG, self._diagnostics)
        for found, cases in Sections(cursor, formats, doubt=doubt, unread=unread):
            unread.follow(found)
            if found is _XML:
                others = [one for one in formats if one is not _XML]
                rest = junit.after_tags(blocks(), cursor.tallied)
                yield from self._from_xml_on(rest, others, unread)
                return
            yield from self._noted(found, cases)

    def _from_xml_on(
        self, blocks: Iterator[str], others: Sequence[Format], unread: Unread
    ) -> Iterator[Case]:
        with tempfile.SpooledTemporaryFile(BLOCK, "w+", encoding="utf-8", newline="\n") as text:

            def between() -> Iterator[str]:
                text.seek(0)
                return iter(lambda: text.read(BLOCK), "")

            cases = junit.read_junit(blocks, self._origin, self._log, text.write)
            cases = self._diagnostics.follow(_XML.name, cases, charges=True)
            if self._found:
                yield from self._noted(_XML, self._new(cases))
            else:
                self._found.append(_XML.name)
                yield from cases
            if others:
                yield from self._stream(between, others, True, unread)
            else:
                _pass_over(between(), unread)

    def _new(self, cases: Iterator[Case]) -> Iterator[Case]:
        """XML often repeats the results that were just printed."""
        was_read, failures = self._names.so_far(), set(self._failures)
        for case in cases:
            names = (case.name, case.name.removeprefix(f"{case.class_name}."))
            if not any(hash(n) in failures if case.outcome.bad else was_read(n) for n in names):
                yield case

    def _noted(self, found: Format, cases: Iterator[Case]) -> Iterator[Case]:
        if (first := next(cases, None)) is not None:
            if found.name not in self._found:
                self._found.append(found.name)
            yield first
            yield from cases


def _pass_over(blocks: Iterator[str], unread: Unread) -> None:
    for block in untagged_lines(blocks):
        unread.add(f"\n{block}")


def _from_source(cases: Iterator[Case], source: str) -> Iterator[Case]:
    for case in cases:
        if case.outcome.bad:
            case.reason += f" (from {source})"
        yield case
