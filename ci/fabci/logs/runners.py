"""What the readers of test runners share: a test's output, and the results that it holds."""

import abc
import re
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO

from fabci.logs.cursor import BoundedOutput, Cursor
from fabci.logs.decoding import BLOCK
from fabci.logs.registry import OpensOtherSection
from fabci.model.results import Case, Outcome, Output

MOST_UNNAMED = 1_000_000
"""The most cases that are made from one number in a runner's totals."""
GOOGLETEST_RAN_NOTHING = "googletest ran no tests: its filter matches none"
_NO_GOOGLETEST_RAN = re.compile(r"\[={10}\] 0 tests from 0 test (?:suite|case)s ran")


class FullOutput:
    """All that one test printed. Beyond the size of a block, it is kept in a temporary file."""

    def __init__(self) -> None:
        self.bounded = BoundedOutput()
        self.is_blank = True
        self._lines: list[str] = []
        self._size = 0
        self._file: IO[str] | None = None

    def add_line(self, line: str) -> None:
        self.bounded.add_line(line)
        self.is_blank = self.is_blank and not line.strip()
        self._lines.append(f"{line}\n")
        self._size += len(line) + 1
        if self._size > BLOCK:
            if not self._file:
                self._file = tempfile.TemporaryFile("w+", encoding="utf-8", newline="\n")  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._file.writelines(self._lines)
            self._lines, self._size = [], 0

    def blocks(self) -> Iterator[str]:
        """Yield the whole output from its start."""
        if file := self._file:
            file.seek(0)
            yield from iter(lambda: file.read(BLOCK), "")
        yield "".join(self._lines)


class RunnerReader(abc.ABC):
    """Reads one run of a test runner, with whatever its tests printed."""

    def __init__(self, cursor: Cursor, opens_other: OpensOtherSection) -> None:
        self._cursor, self._opens_other = cursor, opens_other

    @abc.abstractmethod
    def cases(self) -> Iterator[Case]: ...

    def _lines(self) -> Iterator[str]:
        return iter(self._cursor.next_line, None)

    def _attach(self, case: Case, output: FullOutput) -> None:
        """Show the output with the case."""
        if not output.is_blank:
            excerpt = output.bounded.excerpt()
            case.outputs.append(Output("test", log=self._cursor.log, excerpt=excerpt))
            diagnostics = self._cursor.diagnostics
            # Every case's excerpt is checked for reports later, but this one lacks the middle.
            if diagnostics.has_reports and excerpt not in output.bounded.text:
                diagnostics.attribute_to_test(case, output.blocks())

    def _nested(self, output: FullOutput, test: Case | None = None) -> Iterator[Case]:
        """Yield the results in the output. A test that skipped all of its own is marked skipped."""
        if output.is_blank:
            return
        outcomes = set()
        for case in self._cursor.read_nested(output.blocks):
            outcomes.add(case.outcome)
            if test and case.outcome.bad:
                case.reason += f" (in {test.name})"
            yield case
        if test and test.outcome is Outcome.PASSED and outcomes == {Outcome.SKIPPED}:
            test.outcome, test.reason = Outcome.SKIPPED, "every test that it ran was skipped"
        is_empty = not outcomes and any(map(_NO_GOOGLETEST_RAN.search, output.blocks()))
        if test and test.outcome is Outcome.PASSED and is_empty:
            test.outcome, test.reason = Outcome.FAILED, GOOGLETEST_RAN_NOTHING


def format_counts(counts: dict[str, int]) -> str:
    """Return counts as text, for example "2 PASS, 1 FAIL"."""
    return ", ".join(f"{count} {word}" for word, count in counts.items() if count) or "no test"
