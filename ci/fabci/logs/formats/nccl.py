"""Reads the tables of nccl-tests, and of rccl-tests, which have the same layout."""

import re
from collections.abc import Iterator, Sequence

from fabci.logs.cursor import Cursor
from fabci.logs.tables import (
    SIZE,
    Table,
    TableColumn,
    TableReader,
    above_zero,
    is_number,
    measured_column,
    table_format,
)
from fabci.model.results import Case

_BANNER = r"# (?:Collective test starting: (\S+)|nThread \d+ nGpus )"
_HEADER = r"#\s+(?:size|bytes)\s.{0,200}\salgbw\s"
_FOOTER = re.compile(r"#? ?Out of bounds values *: *(\d+) *(\w*)")
_FAILURE = re.compile(r"Test (?:NCCL |CUDA |HIP )?failure|Test timeout")
_AVERAGE = re.compile(r"#? ?Avg bus bandwidth *:")
_DEBUG = re.compile(r":\d{1,10}:\d{1,10} \[\d{1,4}\] (?:\S{1,200} )?NCCL (?:INFO|WARN|TRACE) ")
_BEFORE_HOST = re.compile(r"-?\d+(?:\.\d+)?(?:e[+-]\d+)?|N/A|sum|prod|min|max|avg|none|")
_UNITS = {"time": "us", "cputime": "us", "algbw": "GB/s", "busbw": "GB/s"}
_UNITS |= {"i_min": "us", "i_max": "us", "i_p99": "us", "i_cv%": "%"}
"""The headings of the figures, and their units unless the line below the header gives others."""
_UNITS_LINE = re.compile(r"#\s+\(B\)\s+\(elements\)(.*)")
_VARIANT = ("type", "redop", "op")
_PLACES = ("out-of-place", "in-place")
_USUAL = ("float", "sum", "none")


class _NcclReader(TableReader):
    def __init__(self, cursor: Cursor) -> None:
        super().__init__(cursor)
        self._awaits_footer = False
        self._header = ("", "")
        """The line above the headings, and the headings."""
        self._started_row = ""
        """A row is printed in several pieces, and NCCL's own lines land between them."""

    def feed(self, line: str) -> Iterator[Case]:
        table = self.table
        if (banner := re.match(_BANNER, line)) or re.match(_HEADER, line):
            if not table or table.columns:
                yield from self.finish()
                yield from self.begin(table := Table("nccl-tests"))
            if not banner:
                self._header = (self._cursor.line_before, line)
                table.columns, self._awaits_footer = _columns(*self._header), True
            elif banner[1]:
                table.name = f"nccl-tests {banner[1]}"
        elif not table:
            return
        elif units := _UNITS_LINE.match(line):
            table.columns = _columns(*self._header, re.findall(r"\((\S+)\)", units[1]))
        elif footer := _FOOTER.match(line):
            self._end_row(table)
            self._awaits_footer = False
            if int(footer[1]) or footer[2] != "OK":
                table.fail(f"validation failed: {line.strip('# ')}")
        elif _AVERAGE.match(line):
            self.is_over = True
            if "FAILED" in line:
                table.fail(f"the bandwidth is too low: {line.strip('# ')}")
        elif _FAILURE.search(line):
            table.fail(line)
        elif self._awaits_footer:
            self._take(table, line)

    def _take(self, table: Table, line: str) -> None:
        if debug := _DEBUG.search(line):
            piece, _, last = line[: debug.start()].rpartition(" ")
            if not line.startswith(" ") or not re.match(r" *[-\d]", piece + last):
                return
            line = f"{piece} {''.join(_BEFORE_HOST.findall(last)[:1])}"
        self._started_row += f" {line}"
        if not debug or len(self._started_row.split()) >= len(table.columns):
            self._end_row(table)

    def _end_row(self, table: Table) -> None:
        words, self._started_row = self._started_row.split(), ""
        _try_row(table, words)

    def finish(self) -> Iterator[Case]:
        self._started_row = ""
        if self.table and self._awaits_footer:
            self.table.fail('the table is cut short: "Out of bounds values" never follows')
        self._awaits_footer = False
        yield from self.begin(None)


def _try_row(table: Table, words: list[str]) -> None:
    at = [number for number, column in enumerate(table.columns) if column.name in _VARIANT]
    # Some versions leave the operation empty where the collective has none.
    if at and len(words) == len(table.columns) - 1 > at[-1] and is_number(words[at[-1]]):
        words.insert(at[-1], "none")
    unusual = [
        words[number] for number in at if number < len(words) and words[number] not in _USUAL
    ]
    table.try_row(words, f" ({' '.join(unusual)})" if unusual else "")


def _columns(above: str, header: str, units: Sequence[str] = ()) -> list[TableColumn]:
    """Return the columns. An unknown one, such as rccl-tests' `algo`, may hold any word."""
    headings = header.lstrip(" #").split()
    places = [place for place in _PLACES if place in above] or _PLACES
    figures = [number for number, heading in enumerate(headings) if heading in _UNITS]
    stated = dict(zip(figures, units, strict=True)) if len(figures) == len(units) else {}
    columns = []
    for number, heading in enumerate(headings):
        place = places[min(len(places) - 1, headings[:number].count(heading))]
        if number == 0:
            columns.append(SIZE)
        elif heading in _UNITS:
            name, unit = f"{place} {heading}", stated.get(number, _UNITS[heading])
            columns.append(
                TableColumn(name, unit, "lower") if unit == "%" else measured_column(name, unit)
            )
        elif heading == "timestamp":
            columns += [TableColumn("date", is_word=True), TableColumn("time of day", is_word=True)]
        elif heading == "#wrong":  # older versions' `error` is not checked: it is rarely 0
            columns.append(TableColumn(f"{place} #wrong", is_wrong=above_zero))
        else:
            columns.append(TableColumn(heading, is_word=heading not in ("count", "root")))
    return columns


NCCL = table_format(
    "nccl", ("algbw", "# nThread", "Collective test"), f"{_BANNER}|{_HEADER}", _NcclReader
)
