"""The Intel MPI Benchmarks."""

import re
from collections.abc import Iterator

from fabci.logs.cursor import Cursor
from fabci.logs.tables.table import (
    SIZE,
    Column,
    Table,
    TableReader,
    above_zero,
    figure,
    table_format,
)
from fabci.model.results import WHOLE_SUITE, Case, Outcome

_BANNER = r"# +Intel ?\(R\) MPI Benchmark"
_TITLE = r"# Benchmarking +(\S+)"
_HEADER = r"\s*(?:Group +)?(?:#bytes +)?(?:#\w+ +)?#repetitions +\S"
_GROUP = re.compile(r"# (?:#processes = (\d+)|\( (\d+ groups of \d+ processes))")
_MODE = re.compile(r"# +MODE: +(\S+)")
_UNMEASURED = re.compile(r"\s*(\d{1,20})\s+(time-out|out-of-mem|int-overflow)\.?;")
_WRONG = re.compile(
    r"(?:\d+: )?Error \w+,|.*(?:ERRORS? DETECTED|BENCHMARKS? FAILED|Application error code)"
)
_REFUSED = re.compile(r"# !! Benchmark (\S+) (invalid for \d+ processes)")
_NAMED = {
    "#bytes": SIZE,
    "Mbytes/sec": figure("bandwidth", "MB/s"),
    "Msg/sec": figure("message rate", "msg/s"),
    "defects": Column("defects", is_wrong=above_zero),
}


class _Reader(TableReader):
    has_last_line = False
    """Until a banner promises one."""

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
        elif table and table.offer(line.split()):
            return
        elif _WRONG.match(line):
            if table:
                table.fail(f"validation failed: {line}")
            else:
                yield Case(WHOLE_SUITE, Outcome.FAILED, line.strip())
        elif "#" in line:
            yield from self._comment(line)

    def _comment(self, line: str) -> Iterator[Case]:
        if re.match(_BANNER, line):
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
        elif re.match(_HEADER, line):
            if not (table := self.table) or table.columns:
                yield from self.begin(table := Table(""))
            table.name, table.columns = self._name, [_column(word) for word in line.split()]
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


def _column(heading: str) -> Column:
    if found := re.fullmatch(r"(\w+)\[(.+)\]", heading):
        return figure(found[1], found[2].replace("usec", "us"))
    return _NAMED.get(heading, Column(heading, is_word=not heading.startswith("#")))


IMB = table_format(
    "imb",
    ("MPI Benchmark", "# Benchmarking ", "#repetitions"),
    f"{_BANNER}|{_TITLE} *$|{_HEADER}",
    _Reader,
)
