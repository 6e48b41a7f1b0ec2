"""The output of fabtests' programs when they are run without runfabtests.sh.

There are three layouts: the benchmarks' table, fi_multinode's patterns with their timings, and the
list of tests that a unit program such as fi_av_test prints.
"""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

from fabci.logs.cursor import BoundedOutput, Cursor
from fabci.logs.registry import (
    Format,
    OpensOtherSection,
    log_error,
    register,
)
from fabci.logs.tables import (
    MOST_MEASUREMENTS,
    Table,
    TableColumn,
    TableReader,
    is_number,
    measured_column,
    table_format,
)
from fabci.model.results import Case, Measurement, Outcome, Output
from fabci.model.text import plural

_HEADER = r"(?:    )?(?:name +)?bytes +#?iters +total +time +(\S.*)"
_YAML_ROW = r"\s*- \{ (?:name: .*)?xfer_size: (\d{1,18}), .*"
_ANY_HEADER = re.compile(r"iters +total +time +(\S.*)")
_COUNTS = r"(\d{1,9}(?:\.\d)?[kmg]?) +\d[\d.]*[kmb]? +\d"
_TOTAL_AND_TIME = r"[\d.]{0,30}[kmg]? *\d{1,30}\.\d\ds"
_SEARCHED_CHARACTERS = 4 << 20
_NAMED = {
    "MB/sec": measured_column("bandwidth", "MB/s"),
    "Gb/sec": measured_column("bandwidth", "Gb/s"),
    "usec/xfer": measured_column("latency", "us"),
    "Mxfers/sec": measured_column("message rate", "Mmsg/s"),
}


@functools.lru_cache(maxsize=16)
def _layout(headings: str) -> tuple[list[TableColumn], re.Pattern[str]]:
    """Return the columns under these headings, and a pattern for a row.

    Every figure has two decimals, so even those that have run together can be told apart.
    """
    columns = [_NAMED.get(heading, TableColumn(heading)) for heading in headings.split()[:8]]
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
    """Return the measurements near the start of a log file, or none if it cannot be read."""
    try:
        with log.open(errors="replace", encoding="utf-8") as file:
            return measurements_in(file.read(_SEARCHED_CHARACTERS))
    except OSError:
        return []


def measurements_in(output: str) -> list[Measurement]:
    """Return the measurements in one test's output, without judging the test."""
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
        cases = _FabtestsTableReader(Cursor(iter([output]))).cases(lambda: False)
        return [one for case in cases for one in case.measurements]
    if "Min Send" in output:
        cursor = Cursor(iter([output.replace("\n    ", "\n")]))
        return [
            Measurement(f"{case.name.split()[-1]} {m.name}", m.size, m.value, m.unit, m.better)
            for case in _MultinodeReader(cursor).cases(lambda: False)
            for m in case.measurements
        ]
    return []


class _FabtestsTableReader(TableReader):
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
                table.measure(_NAMED.get(key, TableColumn(key)), int(yaml[1]), value)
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
    "fabtests-table", ("usec/xfer", "xfer_size: "), f"{_HEADER}|{_YAML_ROW}", _FabtestsTableReader
)


_MULTINODE_PATTERN = r"starting (full_mesh|ring|gather|broadcast)\.\.\. ?"
_MULTINODE_HEADER = r"Iteration +Min Send"
_MULTINODE_HEADING = re.compile(r"([A-Z][\w ]{0,40}?) ?\((\w+)\)")


class _MultinodeReader(TableReader):
    _missing = ""
    """The line without which the current table is cut short."""

    def feed(self, line: str) -> Iterator[Case]:
        if pattern := re.match(_MULTINODE_PATTERN, line):
            yield from self.finish()
            yield from self.begin(Table(f"fi_multinode {pattern[1]}"))
            self._missing, line = "passed", line[pattern.end() :]
        table, words = self.table, line.split()
        if re.match(_MULTINODE_HEADER, line):
            if not table or table.columns:
                yield from self.finish()
                yield from self.begin(table := Table("fi_multinode"))
            headings = _MULTINODE_HEADING.findall(line.partition("Iteration")[2])
            table.columns = [measured_column(name.lower(), unit) for name, unit in headings]
            self._missing = "Average"
        elif not table or not words:
            return
        elif words[0] == "Average" and len(words) == len(table.columns) + 1:
            if all(map(is_number, words[1:])):
                table.rows, self._missing = table.rows + 1, ""
                for column, word in zip(table.columns, words[1:], strict=True):
                    table.measure(column, None, word)
        elif words == ["failed"]:
            self._missing = ""
            table.fail("fi_multinode says that the pattern failed")
        elif words == [self._missing] == ["passed"]:
            table.rows, self._missing = table.rows + 1, ""

    def finish(self) -> list[Case]:
        if self.table and self._missing:
            self.table.fail(f'the table is cut short: "{self._missing}" never follows')
        self._missing = ""
        return self.begin(None)


MULTINODE = table_format(
    "multinode",
    ("starting ", "Min Send"),
    f"{_MULTINODE_PATTERN}|{_MULTINODE_HEADER}",
    _MultinodeReader,
)


_BANNER = r"Testing (?:AVs|CNTRS|CQs|EQs|MR|MR cache) on fabric "
_TEST = r"Running (\w+) \[.*?\]\.\.\.(.*)"
_AV_TYPE = r"Testing with type = (\w+)"
_SUMMARY = r"Summary: (?:all tests passed|(\d{1,9}) tests failed) *$"
# What the test prints comes between its name and its result, and may lack its last newline.
_RESULT = (
    r"(PASS!) *$|(FAIL|FATAL(?=: unexpected code)"
    r"|skipped because|requires unsupported feature):(.*)"
)


def _read(cursor: Cursor, opens_other: OpensOtherSection) -> Iterator[Case]:
    name, av_type, output = "", "", BoundedOutput()
    done = failed = 0
    summary = None
    for number, line in enumerate(iter(cursor.next_line, None)):
        if summary := re.match(_SUMMARY, line):
            break
        test = re.match(_TEST, line)
        is_next_run = (test and name) or (number and re.match(_BANNER, line))
        if is_next_run or (not test and not (name and re.search(_RESULT, line)) and opens_other()):
            cursor.back()
            break
        if test:
            name, output, line = test[1] + av_type, BoundedOutput(), test[2]
        elif found := re.match(_AV_TYPE, line):  # fi_av_test runs its tests once for each
            av_type = f" ({found[1]})"
        if name and (result := re.search(_RESULT, line)):
            output.add_line(line[: result.start()])
            case = _with_output(_case(name, result), output, cursor)
            name, done, failed = "", done + 1, failed + case.outcome.bad
            yield case
        elif name:
            output.add_line(line)
    if name:
        reason = "no result: it crashed or hung, or the log is cut short"
        yield _with_output(Case(name, Outcome.ERROR, reason), output, cursor)
    elif not summary:
        after = plural(done, "test")
        yield log_error(
            f"the log is cut short: the unit program's summary is missing after {after}"
        )
    elif (declared := int(summary[1] or 0)) != failed:
        yield log_error(
            f"part of the log is missing: the unit program says that {plural(declared, 'test')} "
            f"failed, but it shows {failed}"
        )


def _case(name: str, result: re.Match[str]) -> Case:
    if result[1]:
        return Case(name, Outcome.PASSED)
    word, why = result[2], result[3].strip()
    if word in ("FAIL", "FATAL"):
        return Case(name, Outcome.FAILED, why or f"the unit program says {word}")
    return Case(name, Outcome.SKIPPED, f"{word}: {why}".rstrip(": "))


def _with_output(case: Case, output: BoundedOutput, cursor: Cursor) -> Case:
    if excerpt := output.excerpt():
        case.outputs = [Output("test", log=cursor.log, excerpt=excerpt)]
    return case


FABTESTS_UNIT = register(
    Format("fabtests-unit", ("]...", " on fabric "), f"{_BANNER}|{_TEST}", _read)
)
