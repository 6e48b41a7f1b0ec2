"""Reads the output of ucx_perftest, as a table or as CSV, with or without batch files."""

import re
from collections.abc import Iterator

from fabci.logs.cursor import Cursor
from fabci.logs.tables import (
    Table,
    TableColumn,
    TableReader,
    is_number,
    measured_column,
    table_format,
)
from fabci.model.results import Case

_BANNER = r"\| (Test|Message size): (.*)"
_GROUPS = r"\|[ |]+(latency|overhead) \(usec\)"
_HEADER = r"\|(?: +(?:Stage|Test) +\|)? *# iterations *\|"
_CSV_HEADER = r"(?:[^,\s]{1,200},){0,8}iterations,[\w.]+_lat,"
_BATCH = re.compile(r"\+-*([^-+][^+]*)(?:\+-+)*\+$")
_ROW = re.compile(r"\s*(?:(\[thread \d+\]|Final:)\s*)?(.*)")
_ERROR = re.compile(r" UCX +(?:ERROR|FATAL) ")
_QUANTITIES = {
    "lat": ("latency", "us"),
    "bw": ("bandwidth", "MB/s"),
    "mr": ("message rate", "msg/s"),
}
THREADS = " (threads)"
"""Ends a measurement of several threads in a batch, which may list a name with one thread too."""
_TYPICAL = re.compile(r"typical|50(?:\.0)?(?:%ile|_percentile)")


class _UcxPerftestReader(TableReader):
    has_last_line = False

    def __init__(self, cursor: Cursor) -> None:
        super().__init__(cursor)
        self._test, self._time = "", "latency"
        self._size: int | None = None
        self._columns: list[TableColumn] = []
        self._names: int | None = None
        """How many fields of a CSV row name its test. None in a table."""
        self._batch: list[str] = []
        self._row: list[tuple[TableColumn, str]] = []
        """The latest figures of the test that is being read."""
        self._awaits_final = False

    def feed(self, line: str) -> Iterator[Case]:
        if banner := re.match(_BANNER, line):
            yield from self.finish()
            if banner[1] == "Test":
                self._test = banner[2].strip(" |")
            else:
                self._size = _size(banner[2].strip(" |"))
        elif groups := re.match(_GROUPS, line):
            self._time = groups[1]
        elif re.match(_HEADER, line):
            headings = line.partition("# iterations")[2].replace("|", " ").split()
            yield from self._header(_with_quantities(headings), None)
        elif re.match(_CSV_HEADER, line):
            fields = line.strip().split(",")
            names = fields.index("iterations")
            yield from self._header([f.rpartition("_")[::2] for f in fields[names + 1 :]], names)
        elif _ERROR.search(line):
            if not self.table:  # it failed between its banner and its header
                yield from self._header([], None)
            assert self.table
            self.table.fail(line)
        elif not self.table:
            return
        elif self._names is not None:
            *batch, values = line.strip().split(",", self._names)
            yield from self._take(batch, values.replace(",", " "))
        elif batch_line := _BATCH.match(line):
            yield from self._move_to(batch_line[1].rstrip("-").split("/"))
            self._awaits_final = True
        else:
            name = re.match(r"\s*(\w[\w/.-]*)\s+(?=\d[\d,]*\s+\d+\.\d)", line)
            batch = name[1].split("/") if name else self._batch
            yield from self._take(batch, line[name.end() if name else 0 :].replace(",", ""))

    def finish(self) -> list[Case]:
        if self.table and self.ends_in_a_row and _has_lost_digits(self._row):
            self.table.fail(f"the table is cut short in its last row, at {self._row[-1][1]}")
            self._row = []
        self._record_last_row()
        return self.begin(None)

    def _header(self, headings: list[tuple[str, str]], names: int | None) -> Iterator[Case]:
        yield from self.finish()
        self._columns = [self._column(*heading) for heading in headings]
        self._names, self._batch = names, []
        yield from self.begin(Table(f"ucx_perftest {self._test}".strip()))

    def _column(self, statistic: str, quantity: str) -> TableColumn:
        name, unit = _QUANTITIES.get(quantity, (quantity, ""))
        statistic = "typical" if _TYPICAL.fullmatch(statistic) else statistic
        statistic = statistic.replace("avg", "average").replace("_", " ")
        return measured_column(f"{statistic} {self._time if name == 'latency' else name}", unit)

    def _take(self, batch: list[str], text: str) -> Iterator[Case]:
        found = _ROW.match(text)
        label, words = (found[1], found[2].split()) if found else (None, [])
        if not label and not (len(words) > 1 and words[0].isdigit() and "." in words[1][1:-1]):
            return
        yield from self._move_to(batch)
        assert self.table
        values, columns = words[1 : len(self._columns) + 1], self._columns
        if len(values) == 3 and values[-1].isdigit():  # all that several threads give
            columns = [column for column in columns if column.name.startswith("overall")]
        if len(values) != len(columns) or not all(map(is_number, values)):
            self.table.fail(f"a row is cut short, or its numbers are fused: {text.strip()}")
            return
        self.table.rows += 1
        self._row = list(zip(columns, values, strict=True))
        self._awaits_final = bool(label) and label != "Final:"

    def _move_to(self, batch: list[str]) -> Iterator[Case]:
        """Go on to another test of a batch. Tests that differ only in their size make one table."""
        if batch == self._batch or not self.table:
            return
        self._record_last_row()
        self._batch, self._size = batch, _size(batch[-1])
        name = " ".join(["ucx_perftest", *(batch if self._size is None else batch[:-1])])
        if self.table.rows and name != self.table.name:
            yield from self.begin(Table(name))
        self.table.name = name

    def _record_last_row(self) -> None:
        if self.table and self._awaits_final:
            self.table.fail('the table is cut short: it has no "Final:" row')
        elif self.table:
            is_threaded = self._batch and len(self._row) < len(self._columns)
            for column, value in self._row:
                self.table.measure(column, self._size, value, THREADS if is_threaded else "")
        self._row, self._awaits_final = [], False


def _has_lost_digits(row: list[tuple[TableColumn, str]]) -> bool:
    """Say whether the message rate, which ends a row, was cut short.

    Each thread adds the inverse of the time per message to the rate, so it cannot be much lower
    than that.
    """
    overall = {c.unit: float(v) for c, v in row if c.name.startswith("overall") and v != "N/A"}
    if "us" not in overall or "msg/s" not in overall:
        return False
    return (overall["msg/s"] + 1) * (overall["us"] + 0.001) < 0.2e6


def _with_quantities(headings: list[str]) -> list[tuple[str, str]]:
    """Pair each heading with its quantity. Each quantity's columns end with `overall`."""
    kinds = [*_QUANTITIES, ""]
    return [(h, kinds[min(3, headings[:n].count("overall"))]) for n, h in enumerate(headings)]


def _size(text: str) -> int | None:
    found = re.fullmatch(r"(\d{1,18})([kKmMgG]?)", text)
    return int(found[1]) << 10 * " kmg".index(found[2].lower() or " ") if found else None


PERFTEST = table_format(
    "ucx-perftest",
    ("| Test: ", "| Message size: ", "(usec)", "iterations"),
    f"{_BANNER}|{_GROUPS}|{_HEADER}|{_CSV_HEADER}",
    _UcxPerftestReader,
    failure=_ERROR.pattern,
    check_hints=(" UCX ",),
)
