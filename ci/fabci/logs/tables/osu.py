"""The OSU micro-benchmarks, versions 5 to 7."""

import re
from collections.abc import Iterator

from fabci.logs.cursor import Cursor
from fabci.logs.tables.table import SIZE, Column, Table, TableReader, figure, table_format
from fabci.model.results import Case

_BANNER = r"# (OSU .{1,200}?)(?: Test)?(?: v\d[\w.]*)? *$"
_HEADER = (
    r"# ?(?:Size\s+(?:[A-Za-z][\w .-]{0,40}\([^)]{1,20}\)|MB/s)|(?:Avg Latency|Overall) ?\(us\))"
)
_SETTING = r"# (?:Datatype: (\w+)|\[ (pairs: \d+) \] \[ (window size: \d+) \])"
_HEADING = re.compile(
    r"Size|Iterations|Validation|([A-Za-z](?:[\w.-]| (?! )){0,40}?) ?\(([^)]{1,20})\)|\S+"
)
_NAMED = {
    "Size": SIZE,
    "Iterations": Column("Iterations"),
    "MB/s": figure("bandwidth", "MB/s"),
    "Messages/s": figure("message rate", "msg/s"),
    "Validation": Column("validation", is_word=True, is_wrong=lambda word: word != "Pass"),
}
_START_UP = re.compile(r"nprocs: \d+, min: (\d+) ms, max: (\d+) ms, avg: (\d+) ms")


class _Reader(TableReader):
    has_last_line = False

    def __init__(self, cursor: Cursor) -> None:
        super().__init__(cursor)
        self._title = ""
        self._settings = ""

    def feed(self, line: str) -> Iterator[Case]:
        table = self.table
        if not line.lstrip().startswith("#"):
            if table and not table.offer(line.split()):
                _read_prose(table, line)
        elif banner := re.match(_BANNER, line):
            self._title, self._settings = banner[1], ""
            yield from self.begin(Table(self._title))
        elif setting := re.match(_SETTING, line):
            self._settings = ", ".join(filter(None, setting.groups()))
        elif re.match(_HEADER, line):
            if not table or table.columns:
                yield from self.begin(table := Table(""))
            table.columns = [_column(found) for found in _HEADING.finditer(line.lstrip(" #"))]
            first = next((column.name for column in table.columns if column.better), "table")
            table.name = self._title or f"OSU {first}"
            table.name += f" ({self._settings})" if self._settings else ""


def _read_prose(table: Table, line: str) -> None:
    """osu_init and osu_hello print a sentence in place of a table."""
    if "VALIDATION ERROR" in line:
        table.fail(line)
    elif times := _START_UP.match(line):
        table.rows += 1
        for name, value in zip(("min", "max", "avg"), times.groups(), strict=True):
            table.measure(figure(f"{name} start-up time", "ms"), None, value)
    elif line.startswith("This is a test with "):
        table.rows += 1


def _column(heading: re.Match[str]) -> Column:
    if heading[1]:
        return figure(heading[1].strip(" .").lower(), heading[2])
    return _NAMED.get(heading[0], Column(heading[0], is_word=True))


OSU = table_format(
    "osu",
    ("# OSU ", "Size", "(us)", "# Datatype", "# [ pairs"),
    f"{_BANNER}|{_HEADER}|# Datatype: MPI_|# \\[ pairs: ",
    _Reader,
)
