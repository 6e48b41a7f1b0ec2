"""Gives one section of a log to a plug-in's function, and checks what that function yields."""

import logging
import re
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

from fabci.logs.cursor import BoundedOutput, Cursor
from fabci.logs.registry import OpensOtherSection, log_error
from fabci.logs.runners import FullOutput, RunnerReader
from fabci.model.errors import explain
from fabci.model.results import Case, Output

_DECODER = msgspec.json.Decoder(Case)


class PluginReader(RunnerReader):
    """Reads one section in a format that `@log_format` defined."""

    def __init__(
        self,
        cursor: Cursor,
        opens_other: OpensOtherSection,
        name: str,
        function: Callable[[Iterator[str]], Iterable[Case]],
        starts: re.Pattern[str],
        ends: re.Pattern[str] | None,
    ) -> None:
        super().__init__(cursor, opens_other)
        self._name, self._function, self._starts, self._ends = name, function, starts, ends
        self._since_case = BoundedOutput()
        """The lines that the function has read since it last yielded."""
        self._body = FullOutput()
        """The lines between `starts` and `ends`, which may hold other tools' results too."""
        self._is_exhausted = self._has_reached_end = False

    def cases(self) -> Iterator[Case]:
        lines, count = self._section_lines(), 0
        try:
            for case in self._with_output(map(_checked, self._function(lines))):
                count += 1
                yield case
        except (Exception, SystemExit) as error:
            logging.getLogger(__name__).debug("log format %s failed", self._name, exc_info=True)
            yield log_error(f'the log format "{self._name}" failed: {_described(error)}')
            count += 1
        if self._ends:
            for _ in lines:  # the function may have returned before the last line
                pass
            yield from self._nested(self._body)
        if self._ends and not self._has_reached_end:
            yield log_error(
                f"the log is cut short: its {self._name} section has no last line, "
                f"which would match {self._ends.pattern}"
            )
        elif not count:
            yield log_error(f'the log format "{self._name}" found no result in its section')

    def _section_lines(self) -> Iterator[str]:
        for number, line in enumerate(self._lines()):
            if number and self._ends and self._ends.match(line):
                self._has_reached_end = True
            elif number and (self._starts.match(line) or (not self._ends and self._opens_other())):
                self._cursor.back()
                break
            elif number and self._ends:
                self._body.add_line(line)
            self._since_case.add_line(line)
            yield line
            if self._has_reached_end:
                break
        self._is_exhausted = True

    def _with_output(self, cases: Iterator[Case]) -> Iterator[Case]:
        """Treat the lines that were read before each case as its output, and check them."""
        for number, case in enumerate(cases):
            output, self._since_case = self._since_case, BoundedOutput()
            # A function that reads every line first does not show which of several cases printed
            # what. The reports then count as printed outside any test.
            if self._is_exhausted and not number and (second := next(cases, None)):
                yield from (case, second)
                continue
            if case.outcome.bad and not case.outputs and (excerpt := output.excerpt()):
                case.outputs = [Output("test", log=self._cursor.log, excerpt=excerpt)]
            if self._cursor.diagnostics.has_reports:
                self._cursor.diagnostics.attribute_to_test(case, output.text)
            yield case


def _checked(case: object) -> Case:
    """Return a copy that is sure to be readable again once it is stored."""
    if not isinstance(case, Case):
        raise TypeError(f"it has to yield Case objects, not {case!r:.100}")
    try:
        return _DECODER.decode(msgspec.json.encode(case))
    except msgspec.ValidationError as error:
        raise TypeError(f'its case "{case.name}" is not valid: {error}') from None


def _described(error: BaseException) -> str:
    """Return one line with the error, and the line of the plug-in's function that led to it."""
    frames = [one for one in traceback.extract_tb(error.__traceback__) if one.filename != __file__]
    place = f" ({Path(frames[0].filename).name}, line {frames[0].lineno})" if frames else ""
    return " ".join(f"{type(error).__name__}: {explain(error)}".split())[:500] + place
