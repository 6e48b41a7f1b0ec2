"""The changes to a report since results.json was last written, one JSON record to a line.

Appending a record costs the same however large the report is, which rewriting it does not.
"""

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fabci.model.results import Case, PlannedSuite, Report, Suite
from fabci.results.file_format import CaseFile

_BATCH = 256
"""The most cases in one line."""


class PutSuite(Struct, tag=True):
    """Adds a suite with its cases, in the place of any of the same name."""

    suite: Suite
    planned: PlannedSuite


class UpdateSuite(Struct, tag=True):
    """Replaces every field of a suite except its cases, and adds `more_tests` to its plan."""

    suite: Suite
    more_tests: list[str] = []
    finished: bool = False


class PutCases(Struct, tag=True):
    """Replaces the cases of a suite from the index `start` on, or adds to them."""

    suite: str
    start: int
    cases: list[Case]


class RemoveSuite(Struct, tag=True):
    suite: str


JournalRecord = PutSuite | UpdateSuite | PutCases | RemoveSuite
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(JournalRecord).decode


def finished(suite: Suite, task: str = "", tests: Iterable[str] = ()) -> PlannedSuite:
    """Return the plan's entry for a suite that has ended."""
    return PlannedSuite(task, True, list(tests), recorded=len(suite.cases))


def suite_of(record: JournalRecord) -> str:
    return record.suite if isinstance(record.suite, str) else record.suite.name


def extend(last: JournalRecord, new: JournalRecord) -> bool:
    """Add the cases of `new` to `last` and return True, if they come right after its own."""
    if type(last) is not PutCases or type(new) is not PutCases or len(last.cases) >= _BATCH:
        return False
    if last.suite != new.suite or last.start + len(last.cases) != new.start:
        return False
    last.cases += new.cases
    return True


class LoadedReport:
    """A report in memory, to which the journal's records are applied."""

    def __init__(self, report: Report) -> None:
        self.head = replace(report, suites=[])
        """Everything in the report but its suites."""
        self.suites = {suite.name: suite for suite in report.suites}

    def report(self) -> Report:
        return replace(self.head, suites=list(self.suites.values()))

    def apply(self, record: JournalRecord) -> None:
        planned = self.head.plan.suites
        if isinstance(record, PutSuite):
            cases = record.suite.cases
            suite = replace(record.suite, cases=list(cases) if isinstance(cases, list) else cases)
            self.suites[suite.name], planned[suite.name] = suite, replace(record.planned)
        elif isinstance(record, RemoveSuite):
            self.suites.pop(record.suite, None)
            planned.pop(record.suite, None)
        elif suite_of(record) not in self.suites or suite_of(record) not in planned:
            # Another task has removed the suite. That is reported as missing results.
            planned[suite_of(record)] = PlannedSuite()
        elif isinstance(record, PutCases):
            suite = self.suites[record.suite]
            if not isinstance(suite.cases, list):
                suite.cases = list(suite.cases)
            suite.cases[record.start : record.start + len(record.cases)] = record.cases
        else:
            name = record.suite.name
            self.suites[name] = replace(record.suite, cases=self.suites[name].cases)
            planned[name].tests = planned[name].tests + record.more_tests
            if record.finished:
                planned[name] = finished(self.suites[name], planned[name].task, planned[name].tests)


class Journal:
    """The journal's file, in version 1 of its format.

    Its name holds an id from results.json, so it is never applied to another version of that file.
    """

    def __init__(self, directory: Path, identifier: str) -> None:
        self.path = directory / f"journal-1-{identifier}.jsonl"
        self.size = 0
        """The number of bytes that have been read or written."""

    def read_new(self) -> Iterator[JournalRecord]:
        """Yield the records added since the last read or write, up to the first damaged one."""
        try:
            file = self.path.open("rb")
        except (FileNotFoundError, NotADirectoryError):
            return
        with file:
            file.seek(self.size)
            for line in file:
                try:
                    record = _decode(line) if line.endswith(b"\n") else None
                except msgspec.DecodeError:
                    record = None
                if record is None:
                    return
                self.size += len(line)
                yield record

    def append(self, lines: Iterable[bytes]) -> None:
        """Add lines, overwriting any record that a killed writer left incomplete.

        The caller must hold the report's lock, and must have read every complete record.
        """
        with os.fdopen(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.truncate(self.size)
            file.seek(self.size)
            file.writelines(lines)
            file.flush()
            self.size = file.tell()

    def remove_all(self) -> None:
        for path in self.path.parent.glob("journal-*.jsonl"):
            path.unlink(missing_ok=True)


def encode(record: JournalRecord) -> tuple[Iterable[bytes], int]:
    """Return a record's lines, and about how many bytes they have."""
    if not isinstance(record, PutSuite):
        line = _encode(record) + b"\n"
        return [line], len(line)
    suite = record.suite
    first = _encode(PutSuite(replace(suite, cases=[]), record.planned)) + b"\n"
    lines = itertools.chain([first], _case_lines(suite))
    if isinstance(suite.cases, CaseFile):  # these may not fit into memory
        return lines, len(first) + suite.cases.size
    encoded = list(lines)
    return encoded, sum(map(len, encoded))


def _case_lines(suite: Suite) -> Iterator[bytes]:
    rest, start = iter(suite.cases), 0
    while batch := list(itertools.islice(rest, _BATCH)):
        yield _encode(PutCases(suite.name, start, batch)) + b"\n"
        start += len(batch)
