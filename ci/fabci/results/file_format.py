"""Reads and writes results.json. With one case to a line, it can be read in blocks."""

import itertools
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from fabci.model.errors import UsageError
from fabci.model.results import FORMAT, VERSION, Case, Report, StoredCases, Suite, Tally

_BLOCK = 1 << 20
_SMALL = 2 << 20
"""A report up to this size is read whole."""
_BYTES_IN_MEMORY, _CASES_IN_MEMORY = 24 << 20, 150_000
"""Up to these limits, a spool also keeps its cases in memory, to save decoding them."""
_BATCH = 32
_NEXT, _END = b",\n", b"\n]}"
_decode_cases = msgspec.json.Decoder(list[Case]).decode
_encode = msgspec.json.Encoder().encode


class UnreadableReport(UsageError):
    """A file cannot be read as a report. `problem` is the message without the advice."""

    def __init__(self, problem: str, advice: str = "") -> None:
        super().__init__(f"{problem}. {advice}" if advice else problem)
        self.problem = problem


class DamagedReport(UnreadableReport):
    """The file is empty or cut short, or holds what no fabci writes."""


class _Header(msgspec.Struct):
    format: str
    version: int


class _OpenFile:
    """An open file, which stays readable after it is replaced, as long as cases refer to it."""

    def __init__(self, fd: int, path: Path) -> None:
        self.fd, self.path = fd, path
        self.size = os.fstat(fd).st_size
        weakref.finalize(self, os.close, fd)

    def blocks(self, start: int, end: int) -> Iterator[bytes]:
        for at in range(start, end, _BLOCK):
            yield os.pread(self.fd, min(_BLOCK, end - at), at)

    def find(self, wanted: bytes, start: int) -> int:
        step = 4096
        while start < self.size:
            if (at := os.pread(self.fd, step + len(wanted), start).find(wanted)) >= 0:
                return start + at
            start, step = start + step, min(step * 4, _BLOCK)
        raise EOFError


class CaseFile(StoredCases):
    """Cases that are read on demand from a byte range of a file, then any added in memory."""

    def __init__(
        self,
        file: _OpenFile,
        span: tuple[int, int],
        counted: Tally | None = None,
        more: Sequence[Case] = (),
        decoded: Sequence[Case] | None = None,
    ) -> None:
        self._file, self._span, self._counted, self._more = file, span, counted, more
        self._decoded = decoded

    @property
    def tally(self) -> Tally:
        if self._counted is None:
            self._counted = Tally().count(self._stored())
        return self._counted + Tally().count(self._more)

    @property
    def size(self) -> int:
        """The number of bytes that the cases take up in the file."""
        return self._span[1] - self._span[0]

    def plus(self, cases: Sequence[Case]) -> "CaseFile":
        return CaseFile(self._file, self._span, self._counted, [*self._more, *cases], self._decoded)

    def __iter__(self) -> Iterator[Case]:
        return itertools.chain(self._decoded or self._stored(), self._more)

    def encoded(self) -> Iterator[bytes]:
        yield from self._file.blocks(*self._span)
        if self._more and self._span[1] > self._span[0]:
            yield _NEXT
        yield from _encoded(self._more)

    def _stored(self) -> Iterator[Case]:
        rest = b""
        try:
            for block in self._file.blocks(*self._span):
                lines, _, rest = (rest + block).rpartition(_NEXT)
                yield from _decode_cases(b"[%b]" % lines)
            yield from _decode_cases(b"[%b]" % rest)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise _damaged(self._file.path, error) from None


class Spool:
    """An unnamed temporary file for cases that may be too many to hold in memory."""

    def __init__(self, directory: Path) -> None:
        with tempfile.TemporaryFile(dir=directory) as file:
            self._file = _OpenFile(os.dup(file.fileno()), directory)

    def take(self, cases: Iterable[Case]) -> CaseFile:
        """Append the cases to the file, and return a collection that reads them back."""
        counted, rest = Tally(), iter(cases)
        decoded: list[Case] | None = []
        with os.fdopen(self._file.fd, "ab", _BLOCK, closefd=False) as file:
            start, separator = file.tell(), b""
            while batch := list(itertools.islice(rest, _BATCH)):
                counted.count(batch)
                file.write(separator + _NEXT.join(map(_encode, batch)))
                separator = _NEXT
                fits = file.tell() < _BYTES_IN_MEMORY and counted.total < _CASES_IN_MEMORY
                if decoded is not None and fits:
                    decoded += batch
                else:
                    decoded = None
            return CaseFile(self._file, (start, file.tell()), counted, decoded=decoded)


def encode_report(report: Report) -> Iterator[bytes]:
    yield _opening(msgspec.structs.replace(report, suites=[]), "suites")
    for number, suite in enumerate(report.suites):
        yield _NEXT if number else b""
        yield _opening(msgspec.structs.replace(suite, cases=[]), "cases")
        yield from _encoded(suite.cases)
        yield _END
    yield _END + b"\n"


def decode_report(path: Path) -> Report:
    """Read a results file without its journal. `store.load_report` applies the journal too."""
    file = _OpenFile(os.open(path, os.O_RDONLY), path)
    try:
        if file.size > _SMALL and (report := _decode_lazily(file)):
            return report
        return _decode_json(b"".join(file.blocks(0, file.size)), path)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _damaged(path, error) from None


def _opening(holder: Report | Suite, key: str) -> bytes:
    """Encode an object as one line that ends with the opening bracket of its list `key`."""
    fields = msgspec.to_builtins(holder)
    del fields[key]
    return b'%b,"%b":[\n' % (_encode(fields)[:-1], key.encode())


def _encoded(cases: Iterable[Case]) -> Iterator[bytes]:
    """Yield the lines of the cases in batches, so that a large suite is never in memory twice."""
    if isinstance(cases, CaseFile):
        yield from cases.encoded()
        return
    rest, separator = iter(cases), b""
    while batch := list(itertools.islice(rest, _BATCH)):
        yield separator + _NEXT.join(map(_encode, batch))
        separator = _NEXT


def _decode_json(data: bytes, path: Path) -> Report:
    try:
        header = msgspec.json.decode(data, type=_Header)
    except msgspec.ValidationError as error:
        raise _foreign_file(path, error) from None
    if header.format != FORMAT:
        raise _foreign_file(path, f'its format is "{header.format}"')
    if header.version > VERSION:
        raise UnreadableReport(f"{path} has format version {header.version}: upgrade fabci")
    return msgspec.json.decode(data, type=Report)


def _decode_lazily(file: _OpenFile) -> Report | None:
    """Read a large report, leaving its cases in the file until they are needed.

    Return None if the file does not have the line layout that `encode_report` writes.
    """

    def opening(at: int, key: bytes) -> tuple[bytes, int]:
        end = file.find(b"\n", at) + 1
        if os.pread(file.fd, len(key), max(0, end - len(key))) != key:
            raise EOFError
        return os.pread(file.fd, end - at, at) + b"]}", end

    try:
        line, at = opening(0, b',"suites":[\n')
        report = _decode_json(line, file.path)
        while True:
            line, at = opening(at, b',"cases":[\n')
            suite = msgspec.json.decode(line, type=Suite)
            end = file.find(_END, at)
            suite.cases = CaseFile(file, (at, end))
            report.suites.append(suite)
            after = os.pread(file.fd, 8, end + len(_END))
            if not after.startswith(_NEXT):
                return report if after == _END + b"\n" else None
            at = end + len(_END + _NEXT)
    except EOFError:
        return None


def _damaged(path: Path, why: object) -> DamagedReport:
    return DamagedReport(
        f"{path} is not a fabci report ({why})",
        "Move it away, or run `new-report`, which does that",
    )


def _foreign_file(path: Path, why: object) -> UnreadableReport:
    return UnreadableReport(
        f"{path} is not a fabci report ({why})", "Move it away, or choose another --out"
    )
