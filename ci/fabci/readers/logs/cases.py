"""Reads the clean copy of a log into cases, and makes sure that no bad log passes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fabci.model.results import WHOLE_SUITE, Case, Outcome, Output
from fabci.readers.logs import junit, prefixes
from fabci.readers.logs.cursor import Cursor
from fabci.readers.logs.decoding import BLOCK
from fabci.readers.logs.fabtests import FABTESTS
from fabci.readers.logs.gtest import GTEST
from fabci.readers.logs.names import UniqueNames
from fabci.readers.logs.section import Format, broken
from fabci.readers.logs.sections import Sections
from fabci.readers.logs.tables.fabtests import FABTESTS_TABLE
from fabci.readers.logs.tables.imb import IMB
from fabci.readers.logs.tables.multinode import MULTINODE
from fabci.readers.logs.tables.nccl import NCCL
from fabci.readers.logs.tables.osu import OSU
from fabci.readers.logs.tables.perftest import PERFTEST
from fabci.readers.logs.tap import TAP
from fabci.readers.logs.trace import COMMAND, TRACE
from fabci.readers.text import excerpt

MPI_MARKER = "Test Passed"
"""What the MPI scripts of libfabric's AWS jobs print last."""
_PASSING_OUTPUT = 4_000_000
"""Characters kept of all that passing cases print. CI servers trim or drop it, and count it
against their limits all the same."""
# Its lines may be of any length, so it is read from the start again and not through the cursor.
_XML = Format("junit", ("<testsuite",), junit.START, lambda *_: iter(()))
_DETECTED = (FABTESTS, GTEST, TAP, OSU, IMB, NCCL, PERFTEST, FABTESTS_TABLE, MULTINODE, _XML)
FORMATS = {one.name: one for one in (*_DETECTED, TRACE)} | {"gtest-xml": _XML}
_LAUNCH = re.compile(r"(?:^|[\s/])(?:mpirun|mpiexec)\b(?! +(?:-V|--version|--help))")
_ASKS_ONLY = ("which ", "command -v ", "type ", "ls ", "test ", "[", "'['", "echo ", "export ")
_TRACED = re.compile(rf"{prefixes.PREFIX}{COMMAND}(?P<command>.*)")


@dataclass(frozen=True)
class Expectations:
    """What the user knows of a log."""

    format: str | None = None
    marker: str | None = None
    """Text without which the log fails. Empty means none, and None leaves it to the content."""
    status: int | None = None
    """The exit code of what wrote the log."""
    allow_empty: bool = False


@dataclass
class LogReading:
    path: Path
    reference: str
    """How cases refer to `path`."""
    expect: Expectations = field(default_factory=Expectations)
    trouble: str = ""
    """What is wrong with it that its text does not show."""
    formats: list[str] = field(default_factory=list)
    """Those that were found."""
    origin: junit.Origin = field(default_factory=junit.Origin)
    _launches_mpi: bool = False

    def cases(self) -> Iterator[Case]:
        names = UniqueNames()
        passed = bad = total = 0
        room, passing, path_only = _PASSING_OUTPUT, Outcome.PASSED, [self._whole_log(False)]
        for case in self._read():
            total += 1
            if case.outcome is passing:
                passed += 1
                if room < 0 and case.outputs:
                    case.outputs = path_only
                else:
                    for output in case.outputs:
                        room -= len(output.excerpt) + len(output.command)
            elif case.outcome.bad:
                bad += 1
                case.outputs = case.outputs or [self._whole_log(case.name == WHOLE_SUITE)]
            case.name = names.of(case.name)
            yield case
        for case in self._about_the_whole(total, passed, bad):
            case.name, case.outputs = names.of(case.name), [self._whole_log(True)]
            yield case

    def _read(self) -> Iterator[Case]:
        chosen = FORMATS[self.expect.format] if self.expect.format else None
        if chosen is not TRACE:
            yield from self._sections([chosen] if chosen else _DETECTED, doubt=not chosen)
        only_tables = all(FORMATS[name].is_table for name in self.formats)
        if chosen is TRACE or (not chosen and only_tables and (not self.formats or self.marker)):
            for case in self._sections([TRACE]):
                self._launches_mpi |= _is_launch(case)
                yield case
        if not chosen and not self.formats:
            yield from self._sections([TAP], doubt=False)

    def _sections(self, formats: Sequence[Format], *, doubt: bool = True) -> Iterator[Case]:
        for found, cases in Sections(Cursor(self._blocks(), self.reference), formats, doubt=doubt):
            if found is _XML and self.formats:
                continue  # a copy of the results that were just printed
            if found is _XML:
                self.formats.append(found.name)
                yield from junit.read_junit(self._blocks(), self.origin, self.reference)
                return
            if (first := next(cases, None)) is not None:
                self.formats += [] if found.name in self.formats else [found.name]
                yield first
                yield from cases

    @property
    def marker(self) -> str:
        if self.expect.marker is None:
            return MPI_MARKER if self._launches_mpi else ""
        return self.expect.marker

    def _about_the_whole(self, total: int, passed: int, bad: int) -> Iterator[Case]:
        problems = [broken(self.trouble)] if self.trouble else []
        if self.marker and not self._shows(self.marker):
            reason = f'the success marker "{self.marker}" is missing'
            problems.append(Case(WHOLE_SUITE, Outcome.FAILED, reason))
        elif self.marker and not total:
            total = passed = 1
            yield Case(f"prints {self.marker}", Outcome.PASSED)
        if not problems and not total and not (self.formats and self.expect.allow_empty):
            problems.append(broken(self._why_nothing_was_read()))
        if not problems and not bad and (status := self.expect.status or self._traced_exit()):
            reason = f"the log shows no failure, but its program ended with exit {status}"
            problems.append(Case(WHOLE_SUITE, Outcome.FAILED, reason))
        if not problems and not bad and not passed and not self.expect.allow_empty:
            reason = "nothing passed: every test was skipped. --allow-empty accepts that"
            problems.append(Case(WHOLE_SUITE, Outcome.FAILED, reason))
        yield from problems

    def _why_nothing_was_read(self) -> str:
        if not any(block.strip() for block in self._blocks()):
            return "the log is empty"
        if self.formats:
            return "the log holds no test. --allow-empty accepts that"
        if self.expect.format:
            return f"the log is unrecognised: it holds no {self.expect.format} results"
        return f"the log is unrecognised: it is in none of the formats {', '.join(FORMATS)}"

    def _shows(self, marker: str) -> bool:
        """A traced command that only names the marker, such as grep, does not count."""
        cursor, pattern = Cursor(self._blocks()), re.compile(re.escape(marker))
        while cursor.find(pattern):
            if not _TRACED.match(cursor.line):
                return True
        return False

    def _traced_exit(self) -> int:
        """The code of an `exit` that is the last traced command."""
        for line in reversed(excerpt(self.path).splitlines()):
            if traced := _TRACED.match(line):
                found = re.fullmatch(r"exit (\d{1,9}) *", traced["command"])
                return int(found[1]) if found else 0
        return 0

    def _whole_log(self, with_text: bool) -> Output:
        text = "\n".join(excerpt(self.path).splitlines()[-20:]) if with_text else ""
        return Output("end of the log" if text else "", log=self.reference, excerpt=text)

    def _blocks(self) -> Iterator[str]:
        with self.path.open(encoding="utf-8", newline="\n") as file:
            yield from iter(lambda: file.read(BLOCK), "")


def _is_launch(case: Case) -> bool:
    command = (case.outputs and case.outputs[0].command) or case.name
    is_assignment = re.fullmatch(r"\w+=(?:'[^']*'|\S*)", command)
    return (
        bool(_LAUNCH.search(command)) and not command.startswith(_ASKS_ONLY) and not is_assignment
    )
