"""The table that fabtests' benchmarks print, and its machine-readable form."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

from fabci.logs.cursor import Cursor
from fabci.logs.tables import multinode
from fabci.logs.tables.table import (
    MOST_MEASUREMENTS,
    Column,
    Table,
    TableReader,
    figure,
    table_format,
)
from fabci.model.results import Case, Measurement

_HEADER = r"(?:    )?(?:name +)?bytes +#?iters +total +time +(\S.*)"
_YAML_ROW = r"\s*- \{ (?:name: .*)?xfer_size: (\d{1,18}), .*"
_ANY_HEADER = re.compile(r"iters +total +time +(\S.*)")
_COUNTS = r"(\d{1,9}(?:\.\d)?[kmg]?) +\d[\d.]*[kmb]? +\d"
_TOTAL_AND_TIME = r"[\d.]{0,30}[kmg]? *\d{1,30}\.\d\ds"
_SEARCHED = 4 << 20
_NAMED = {
    "MB/sec": figure("bandwidth", "MB/s"),
    "Gb/sec": figure("bandwidth", "Gb/s"),
    "usec/xfer": figure("latency", "us"),
    "Mxfers/sec": figure("message rate", "Mmsg/s"),
}


@functools.lru_cache(maxsize=16)
def _layout(headings: str) -> tuple[list[Column], re.Pattern[str]]:
    """Every figure has two decimals, so even those that have run together can be told apart."""
    columns = [_NAMED.get(heading, Column(heading)) for heading in headings.split()[:8]]
    figure_, anything = r" *(\d{1,30}\.\d\d|-?inf|-?nan)", r" *(\d{1,30}\.\d\d|(?<= )\S+)"
    figures = "".join(figure_ if column.better else anything for column in columns)
    return columns, re.compile(rf"\n *(?:\S+ +)??{_COUNTS}{_TOTAL_AND_TIME}{figures} *(?!.)")


@functools.lru_cache(maxsize=256)
def _size(text: str) -> int:
    return (
        int(float(text[:-1]) * 1024 ** " kmg".index(text[-1]))
        if text[-1] > "9"
        else int(float(text))
    )


def measurements_of_log(log: Path) -> list[Measurement]:
    try:
        with log.open(errors="replace", encoding="utf-8") as file:
            return measurements_in(file.read(_SEARCHED))
    except OSError:
        return []


def measurements_in(output: str) -> list[Measurement]:
    """The figures in one test's output. Whether the test passed is not for them to say."""
    if "x" not in output:  # quick, and each of the three headers has one
        return []
    if "usec/xfer" in output and (header := _ANY_HEADER.search(output)):
        columns, row = _layout(header[1])
        wanted = [(at, c.name, c.unit, c.better) for at, c in enumerate(columns, 1) if c.better]
        return [
            Measurement(name, size, float(words[at]), unit, better)
            for words in row.findall(output, header.end())
            for size in [_size(words[0])]
            for at, name, unit, better in wanted
            if words[at][-1] <= "9"
        ][:MOST_MEASUREMENTS]
    if "xfer_size: " in output:
        cases = _Reader(Cursor(iter([output]))).cases(lambda: False)
        return [one for case in cases for one in case.measurements]
    if "Min Send" in output:
        cursor = Cursor(iter([output.replace("\n    ", "\n")]))
        return [
            Measurement(f"{case.name.split()[-1]} {m.name}", m.size, m.value, m.unit, m.better)
            for case in multinode.Reader(cursor).cases(lambda: False)
            for m in case.measurements
        ]
    return []


class _Reader(TableReader):
    has_last_line = False
    _row: re.Pattern[str] | None = None

    def feed(self, line: str) -> Iterator[Case]:
        table = self.table
        if header := re.match(_HEADER, line):
            columns, self._row = _layout(header[1])
            yield from self.begin(Table("fabtests table", columns))
        elif yaml := re.match(_YAML_ROW, line):
            if not table:
                yield from self.begin(table := Table("fabtests table"))
            table.rows += 1
            for key, value in re.findall(r"(\S{1,20}): (\d{1,30}\.\d+)\b", line):
                table.measure(_NAMED.get(key, Column(key)), int(yaml[1]), value)
            if not line.rstrip().endswith("}"):
                table.fail(f"a row is cut short: {line}")
        elif not table or not self._row:
            return
        elif row := self._row.match(f"\n{line}"):
            table.rows += 1
            for column, value in zip(table.columns, row.groups()[1:], strict=True):
                if column.better:
                    table.measure(column, _size(row[1]), value)
        elif re.match(rf"\s*(?:\S+ +)??{_COUNTS}|\s*\d[\d.]*[kmg](?: +[\d.km]*)? *$", line):
            table.fail(f"a row is cut short or unreadable: {line}")
        elif re.search(r"Data check error|\[error\] fabtests:|, ret=-\d+ \(", line):
            table.fail(line)


FABTESTS_TABLE = table_format(
    "fabtests-table", ("usec/xfer", "xfer_size: "), f"{_HEADER}|{_YAML_ROW}", _Reader
)
