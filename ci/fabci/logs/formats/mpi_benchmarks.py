"""The tables of the OSU micro-benchmarks (versions 5 to 7) and of the Intel MPI Benchmarks."""

import re
from collections.abc import Iterator

from fabci.logs.cursor import Cursor
from fabci.logs.tables import (
    SIZE,
    Table,
    TableColumn,
    TableReader,
    above_zero,
    measured_column,
    table_format,
)
from fabci.model.results import WHOLE_SUITE, Case, Outcome

_OSU_BANNER = r"# (OSU .{1,200}?)(?: Test)?(?: v\d[\w.]*)? *$"
_OSU_HEADER = (
    r"# ?(?:Size\s+(?:[A-Za-z][\w .-]{0,40}\([^)]{1,20}\)|MB/s)|(?:Avg Latency|Overall) ?\(us\))"
)
_SETTING = r"# (?:Datatype: (\w+)|\[ (pairs: \d+) \] \[ (window size: \d+) \])"
_HEADING = re.compile(
    r"Size|Iterations|Validation|([A-Za-z](?:[\w.-]| (?! )){0,40}?) ?\(([^)]{1,20})\)|\S+"
)
_OSU_COLUMNS = {
    "Size": SIZE,
    "Iterations": TableColumn("Iterations"),
    "MB/s": measured_column("bandwidth", "MB/s"),
    "Messages/s": measured_column("message rate", "msg/s"),
    "Validation": TableColumn("validation", is_word=True, is_wrong=lambda word: word != "Pass"),
}
_START_UP = re.compile(r"nprocs: \d+, min: (\d+) ms, max: (\d+) ms, avg: (\d+) ms")


class _OsuReader(TableReader):
    has_last_line = False

    def __init__(self, cursor: Cursor) -> None:
        super().__init__(cursor)
        self._title = ""
        self._settings = ""

    def feed(self, line: str) -> Iterator[Case]:
        table = self.table
        if not line.lstrip().startswith("#"):
            if table and not table.try_row(line.split()):
                _read_prose(table, line)
        elif banner := re.match(_OSU_BANNER, line):
            self._title, self._settings = banner[1], ""
            yield from self.begin(Table(self._title))
        elif setting := re.match(_SETTING, line):
            self._settings = ", ".join(filter(None, setting.groups()))
        elif re.match(_OSU_HEADER, line):
            if not table or table.columns:
                yield from self.begin(table := Table(""))
            table.columns = [_osu_column(found) for found in _HEADING.finditer(line.lstrip(" #"))]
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
            table.measure(measured_column(f"{name} start-up time", "ms"), None, value)
    elif line.startswith("This is a test with "):
        table.rows += 1


def _osu_column(heading: re.Match[str]) -> TableColumn:
    if heading[1]:
        return measured_column(heading[1].strip(" .").lower(), heading[2])
    return _OSU_COLUMNS.get(heading[0], TableColumn(heading[0], is_word=True))


OSU = table_format(
    "osu",
    ("# OSU ", "Size", "(us)", "# Datatype", "# [ pairs"),
    f"{_OSU_BANNER}|{_OSU_HEADER}|# Datatype: MPI_|# \\[ pairs: ",
    _OsuReader,
)


_IMB_BANNER = r"# +Intel ?\(R\) MPI Benchmark"
_TITLE = r"# Benchmarking +(\S+)"
_IMB_HEADER = r"\s*(?:Group +)?(?:#bytes +)?(?:#\w+ +)?#repetitions +\S"
_GROUP = re.compile(r"# (?:#processes = (\d+)|\( (\d+ groups of \d+ processes))")
_MODE = re.compile(r"# +MODE: +(\S+)")
_UNMEASURED = re.compile(r"\s*(\d{1,20})\s+(time-out|out-of-mem|int-overflow)\.?;")
_WRONG = re.compile(
    r"(?:\d+: )?Error \w+,|.*(?:ERRORS? DETECTED|BENCHMARKS? FAILED|Application error code)"
)
_REFUSED = re.compile(r"# !! Benchmark (\S+) (invalid for \d+ processes)")
_IMB_COLUMNS = {
    "#bytes": SIZE,
    "Mbytes/sec": measured_column("bandwidth", "MB/s"),
    "Msg/sec": measured_column("message rate", "msg/s"),
    "defects": TableColumn("defects", is_wrong=above_zero),
}


class _ImbReader(TableReader):
    has_last_line = False
    """It becomes True with the banner of a program that prints a last line."""

    def __init__(self, cursor: Cursor) -> None:
        super().__init__(cursor)
        self._has_banner = False
        self._title = self._group = self._mode = ""

    def feed(self, line: str) -> Iterator[Case]:
        table = self.table
        if table and (unmeasured := _UNMEASURED.match(line)):
            table.rows += 1
            name = f"{table.name}, {unmeasured[1]} bytes"
            yield Case(name, Outcome.SKIPPED, f"unmeasured: {unmeasured[2]}")
        elif table and table.try_row(line.split()):
            return
        elif _WRONG.match(line):
            if table:
                table.fail(f"validation failed: {line}")
            else:
                yield Case(WHOLE_SUITE, Outcome.FAILED, line.strip())
        elif "#" in line:
            yield from self._comment(line)

    def _comment(self, line: str) -> Iterator[Case]:
        if re.match(_IMB_BANNER, line):
            yield from self.finish()
            self._has_banner = "MT part" not in line  # which prints no last line
            self.has_last_line = self._has_banner
        elif title := re.match(_TITLE, line):
            self._title, self._group, self._mode = title[1], "", ""
            yield from self.begin(Table(self._name))
        elif group := _GROUP.match(line):
            self._group = group[2] or f"{group[1]} processes"
        elif mode := _MODE.match(line):
            self._mode = mode[1].lower()
        elif re.match(_IMB_HEADER, line):
            if not (table := self.table) or table.columns:
                yield from self.begin(table := Table(""))
            table.name, table.columns = self._name, [_imb_column(word) for word in line.split()]
        elif refused := _REFUSED.match(line):
            yield Case(f"IMB {refused[1]}", Outcome.SKIPPED, refused[2])
        elif "All processes entering MPI_Finalize" in line:
            self._has_banner, self.is_over, self.has_last_line = False, True, True

    def finish(self) -> Iterator[Case]:
        if self._has_banner:
            problem = "the log is cut short: IMB never reached MPI_Finalize"
            if self.table:
                self.table.fail(problem)
            else:
                yield Case(WHOLE_SUITE, Outcome.FAILED, problem)
        yield from super().finish()

    @property
    def _name(self) -> str:
        return ", ".join(filter(None, (f"IMB {self._title or 'table'}", self._group, self._mode)))


def _imb_column(heading: str) -> TableColumn:
    if found := re.fullmatch(r"(\w+)\[(.+)\]", heading):
        return measured_column(found[1], found[2].replace("usec", "us"))
    return _IMB_COLUMNS.get(heading, TableColumn(heading, is_word=not heading.startswith("#")))


IMB = table_format(
    "imb",
    ("MPI Benchmark", "# Benchmarking ", "#repetitions"),
    f"{_IMB_BANNER}|{_TITLE} *$|{_IMB_HEADER}",
    _ImbReader,
)
