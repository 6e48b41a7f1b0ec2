"""What the readers of benchmark tables share: rows under a header, and the checks on them.

Most benchmarks print no verdict. A table passes when its rows are whole, and the text after it
does not show that the benchmark died.
"""

import abc
import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from fabci.logs.attribution import LogDiagnostics, remark
from fabci.logs.cursor import BoundedOutput, Cursor, line_starting
from fabci.logs.diagnostics import IN_A_PROGRAM, Diagnostic, DiagnosticKind, diagnostic_patterns
from fabci.logs.prefixes import traced_command
from fabci.logs.registry import Format, OpensOtherSection, register
from fabci.logs.scanner import scan_text
from fabci.model.results import Better, Case, Measurement, Outcome, Output

NEAR_LINES = 3
"""`Killed` counts only within this many lines after a row, since a clean-up kills processes too."""
_MOST_UNKNOWN_LINES = 1000
_LONGEST_BOX = 100
_BOX = re.compile(r"-{70,}$")


class TextAroundTable:
    """What is printed between and after the rows of one table, up to the start of the next step."""

    def __init__(self) -> None:
        self._text = BoundedOutput()
        self._near_last_row = BoundedOutput()
        self._unknown: list[str] = []
        """The lines since the last row that are not known to be harmless."""
        self._is_next_step = False
        self._follows_rule = False
        self._open_box: list[str] = []
        """The lines of a harmless message of Open MPI, until the rule that closes it."""

    def note_row(self) -> None:
        """Note a row, which shows that the benchmark survived all that it printed before."""
        self._unknown, self._is_next_step, self._open_box = [], False, []

    def add(self, line: str, lines_since_row: int) -> None:
        if (
            self._is_next_step
            or _matches(diagnostic_patterns().after_table.next_step, line.strip())
            or traced_command(line)
        ):
            self._is_next_step = True
            return
        self._text.add_line(line)
        if not self._is_harmless(line.strip()):
            if lines_since_row <= NEAR_LINES:
                self._near_last_row.add_line(line)
            if len(self._unknown) < _MOST_UNKNOWN_LINES:
                self._unknown.append(line.strip())

    def _is_harmless(self, line: str) -> bool:
        """Say whether a line is known to be harmless, alone or in a message of Open MPI."""
        follows_rule, self._follows_rule = self._follows_rule, bool(_BOX.match(line))
        known = diagnostic_patterns().after_table
        if self._follows_rule:
            self._open_box = []
        elif self._open_box or (follows_rule and _matches(known.harmless_boxes, line)):
            self._open_box.append(line)
            return len(self._open_box) < _LONGEST_BOX
        if _matches(known.harmless, line):
            return True
        is_routine = _matches(known.routine, line)
        return is_routine and not re.search(known.alarming, re.sub(known.reassuring, "", line))

    def judge(self, case: Case, diagnostics: LogDiagnostics, *, has_last_line: bool) -> None:
        """Fail the table's case if this output shows that it died, or leaves its end in doubt."""
        reports = (
            diagnostics.claim(self._text.text, IN_A_PROGRAM) if diagnostics.has_reports else []
        )
        possible_crashes = diagnostics.find(
            self._near_last_row.text, {DiagnosticKind.POSSIBLE_CRASH}
        )
        found = [*reports, *(one for one in possible_crashes if not _is_part_of(one.text, reports))]
        fatal = [
            one for one in found if one.kind not in (DiagnosticKind.LEAK, DiagnosticKind.CHECKER)
        ]
        diagnostics.attribute_diagnostics(case, fatal, "the benchmark died")
        diagnostics.attribute_diagnostics(case, [one for one in found if one not in fatal])
        if not (case.outcome.bad or has_last_line or diagnostics.has_ended_well):
            self._judge_unknown_lines(case, diagnostics, found)

    def _judge_unknown_lines(
        self, case: Case, diagnostics: LogDiagnostics, accepted: Sequence[Diagnostic]
    ) -> None:
        lines = [
            line for line in (*self._unknown, *self._open_box) if not _is_part_of(line, accepted)
        ]
        if len(self._unknown) == _MOST_UNKNOWN_LINES:
            lines.append(f"{_MOST_UNKNOWN_LINES} lines or more of other text")
        entries = {line: diagnostics.acceptance(line, case.name) for line in lines}
        if not (unknown := "\n".join(line for line, entry in entries.items() if not entry)):
            remarks = {entry: remark(line[:200], entry) for line, entry in entries.items() if entry}
            case.reason = "; ".join(filter(None, [case.reason, *remarks.values()]))
            return
        case.outcome = Outcome.FAILED
        case.outputs.append(Output("after the table", excerpt=unknown[:2000]))
        if errors := scan_text(unknown, kinds={DiagnosticKind.LIBRARY_ERROR}):
            case.reason = f"the benchmark died: {errors[0].text}"
        else:
            first = unknown.partition("\n")[0][:200]
            case.reason = (
                f"the table has no last line, and unknown text follows it: {first} (if the "
                "benchmark ran to its end, give --status 0 or --marker, or accept that text)"
            )


def _is_part_of(line: str, reports: Sequence[Diagnostic]) -> bool:
    return any(line in one.report or _is_total(line, one) for one in reports)


def _is_total(line: str, diagnostic: Diagnostic) -> bool:
    rule = diagnostic.rule
    is_heading = bool(rule.heading) and rule.heading in line
    return is_heading or any(re.search(total, line) for total in rule.totals)


def _matches(alternatives: tuple[str, ...], line: str) -> bool:
    return bool(_any_of(alternatives).match(line))


@functools.cache
def _any_of(alternatives: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{one})" for one in alternatives))


MOST_MEASUREMENTS = 10_000
"""The most measurements of one case. Rows beyond that are still checked."""
_MOST_PROBLEMS = 3
_NOT_EMPTY = line_starting(r"(.+)")
_NOT_DEBUG = line_starting(
    r"(?!\[[\d.]+\] \[[^\]\n]+\] +\S+ +UCX +(?:DEBUG|TRACE|INFO|REQ|DATA) "
    r"|libfabric:\d+:\S+<(?:debug|trace|info)> |\S+:\d+:\d+ \[\d+\] NCCL (?:INFO|TRACE) )(.+)"
)
_FAR_LINES = 20
"""From this many lines after a row, the debug lines of libraries are skipped in bulk."""
_NUMBER = re.compile(r"-?(?:\d{1,30}(?:\.\d{1,30})?(?:e[+-]?\d{1,3})?|(?i:nan)|inf)|N/A")
_TYPE = re.compile(r"(?:b?float|half|double|u?int)\d*$")


@dataclass(frozen=True)
class TableColumn:
    """One column of a benchmark's table."""

    name: str
    unit: str = ""
    better: Better | None = None
    """Set if its values are measurements."""
    is_word: bool = False
    is_wrong: Callable[[str], bool] | None = None
    """For a validation column, a function that says whether a value reports corrupt data."""


SIZE = TableColumn("size")


def measured_column(name: str, unit: str) -> TableColumn:
    """Return a column whose unit says whether higher or lower is better.

    With any other unit, its values are not measurements.
    """
    if unit in ("ns", "us", "ms", "s"):
        return TableColumn(name, unit, "lower")
    return TableColumn(name, unit, "higher" if unit == "%" or unit.endswith("/s") else None)


def is_number(word: str) -> bool:
    return bool(_NUMBER.fullmatch(word))


def above_zero(word: str) -> bool:
    return word != "N/A" and float(word) != 0


class Table:
    """One table that is being read, with its measurements and its problems."""

    def __init__(self, name: str, columns: Sequence[TableColumn] = ()) -> None:
        self.name, self.columns = name, columns
        self.rows = 0
        self.gap = 0
        """Lines since the last row."""
        self.output = BoundedOutput()
        self.text_around = TextAroundTable()
        self._measurements: list[Measurement] = []
        self._problems: list[str] = []
        self._size = -1
        self._row_endings = ("", "")
        """The last word of each of the last two rows."""

    @property
    def has_problems(self) -> bool:
        return bool(self._problems)

    def fail(self, problem: str) -> None:
        if len(self._problems) < _MOST_PROBLEMS:
            self._problems.append(problem.strip()[:300])

    def measure(self, column: TableColumn, size: int | None, word: str, suffix: str = "") -> None:
        value = math.nan if word == "N/A" else float(word)
        if column.better and math.isfinite(value) and len(self._measurements) < MOST_MEASUREMENTS:
            name = column.name + suffix
            self._measurements.append(Measurement(name, size, value, column.unit, column.better))

    def try_row(self, words: Sequence[str], suffix: str = "") -> bool:
        """Take a line and return True if it is a row. Part of a row fails the table."""
        columns = self.columns
        if not columns or not words or not is_number(words[0]):
            return False
        size = words[columns.index(SIZE)] if SIZE in columns[: len(words)] else None
        if (
            len(words) != len(columns)
            or self._is_stray(words)
            or not all(
                column.is_word or (is_number(word) and (column != SIZE or word.isdigit()))
                for column, word in zip(columns, words, strict=True)
            )
        ):
            if self._was_meant_as_a_row(words):
                self.fail(f"a row is cut short or unreadable: {' '.join(words)}")
            return False
        if size is None and self.rows:  # such a table has one row
            return False
        self.rows += 1
        self._size = int(size or -1)
        self._row_endings = (self._row_endings[1], words[-1])
        where = f" at size {size}" if size else ""
        pairs = list(zip(columns, words, strict=True))
        for column, word in pairs:
            if column.is_wrong and column.is_wrong(word):
                self.fail(f"validation failed{where}: {column.name} is {word}")
            elif column.better and column.unit != "%" and word.lower().endswith("nan"):
                self.fail(f"{column.name} is {word}{where}")  # a share of no time may be 0/0
            elif column.better:
                self.measure(column, int(size) if size else None, word, suffix)
        if not any(column.better and word[-1].isdigit() for column, word in pairs):
            self.fail(f"the row{where} holds no figure")
        return True

    def check_last_digits(self) -> None:
        """Fail the table if the row that ends the log has fewer decimals than the one before."""
        before, last = (len(word.partition(".")[2]) for word in self._row_endings)
        if last < before:
            self.fail(f"the table is cut short in its last row, at {self._row_endings[1]}")

    def case(self, log: str) -> Case:
        if not self.rows and not self._problems:
            self.fail("the table is cut short: it has no row")
        reason = "; ".join(self._problems)
        case = Case(self.name, Outcome.FAILED if reason else Outcome.PASSED, reason)
        if len(self._measurements) == MOST_MEASUREMENTS and not reason:
            case.reason = f"only the first {MOST_MEASUREMENTS} measurements are kept"
        case.outputs = [Output("benchmark", log=log, excerpt=self.output.excerpt())]
        case.measurements = self._measurements
        return case

    def _is_stray(self, words: Sequence[str]) -> bool:
        """Say whether these are a few whole numbers from other output, in a table of decimals."""
        has_decimals = "." in self._row_endings[1]
        return bool(self.gap and has_decimals and len(words) <= 3 and all(map(str.isdigit, words)))

    def _was_meant_as_a_row(self, words: Sequence[str]) -> bool:
        """Tell a damaged row from other output that starts with a number.

        A row continues the table, with a larger size.
        """
        if self.columns[0] != SIZE or not words[0].isdigit():
            return not self.rows
        doubled = str(max(1, 2 * self._size))
        if len(words) == 1:
            return doubled == words[0] if self.gap else doubled.startswith(words[0])
        if int(words[0]) <= self._size or not (
            re.match(r"-?\d+(?:\.|$)", words[1]) or _TYPE.match(words[1])
        ):
            return False
        is_alike = any(_TYPE.match(word) or re.match(r"\d+\.\d+$", word) for word in words[1:3])
        return not self.gap or words[0] == doubled or (is_alike and self.gap <= NEAR_LINES)


class TableReader(abc.ABC):
    """Reads one tool's tables, and the text between them, until another tool's results begin."""

    has_last_line = True
    """The tool marks the end of its tables, and the reader fails a table without that mark."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self.table: Table | None = None
        self.is_over = False
        self.ends_in_a_row = False

    @abc.abstractmethod
    def feed(self, line: str) -> Iterable[Case]:
        """Read one line, and return the cases of the tables that it ends."""

    def finish(self) -> Iterable[Case]:
        """End the section, and return the case of its last table."""
        if self.table and self.ends_in_a_row:
            self.table.check_last_digits()
        return self.begin(None)

    def begin(self, table: Table | None) -> list[Case]:
        """Start a table, or none, and return the case of the table before."""
        ended, self.table = self.table, table
        if not ended:
            return []
        case = ended.case(self._cursor.log)
        ended.text_around.judge(case, self._cursor.diagnostics, has_last_line=self.has_last_line)
        return [case]

    def cases(self, opens_other: OpensOtherSection) -> Iterator[Case]:
        cursor, after = self._cursor, BoundedOutput()
        while not self.is_over:
            is_far = bool(self.table and self.table.gap > _FAR_LINES)
            if not (found := cursor.find(_NOT_DEBUG, after) if is_far else cursor.find(_NOT_EMPTY)):
                break
            line = found[1]
            if line.startswith("+ ") or opens_other():
                cursor.back()
                self.ends_in_a_row = False
                break
            table, rows = self.table, self.table.rows if self.table else 0
            yield from self.feed(line)
            self.ends_in_a_row = bool(table and table.rows > rows)
            if not self.table:
                continue
            if self.table is not table:
                after = BoundedOutput()
            if self.ends_in_a_row:
                self.table.text_around.note_row()
            else:
                self.table.text_around.add(line, self.table.gap)
            self.table.gap = 0 if self.ends_in_a_row or not self.table.rows else self.table.gap + 1
            # What follows the last row belongs to the table only if it tells what went wrong.
            after.add_line(line)
            if self.ends_in_a_row or self.table.has_problems or not self.table.rows:
                self.table.output.add(after.text)
                after = BoundedOutput()
        yield from self.finish()


def table_format(
    name: str,
    hints: tuple[str, ...],
    start: str,
    reader: Callable[[Cursor], TableReader],
    *,
    failure: str = "",
    check_hints: tuple[str, ...] = (),
) -> Format:
    """Register the format of a benchmark. `Format` describes the arguments."""

    def read(cursor: Cursor, opens_other: OpensOtherSection) -> Iterator[Case]:
        return reader(cursor).cases(opens_other)

    return register(
        Format(
            name,
            hints,
            start,
            read,
            failure=failure,
            check_hints=check_hints,
            is_table=True,
            attributes_diagnostics=True,
        )
    )
