"""Reads the output of `make check` under the parallel and serial harnesses and the TAP driver."""

import enum
import functools
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fabci.logs.cursor import Cursor
from fabci.logs.registry import (
    Format,
    OpensOtherSection,
    log_error,
    register,
)
from fabci.logs.runners import FullOutput, RunnerReader, format_counts
from fabci.model.results import Case, Outcome
from fabci.model.text import plural

_VERDICTS = {
    "PASS": (Outcome.PASSED, ""),
    "SKIP": (Outcome.SKIPPED, "skipped"),
    "XFAIL": (Outcome.SKIPPED, "XFAIL: it failed, as expected"),
    "FAIL": (Outcome.FAILED, "automake says FAIL"),
    "XPASS": (Outcome.FAILED, "XPASS: it passed, but is expected to fail"),
    "ERROR": (Outcome.ERROR, "automake says ERROR"),
}
_WORD = "|".join(_VERDICTS)
_RESULT = rf"({_WORD}): (\S.*)"
_SUBDIRECTORY = r"Making (?:check|installcheck) in (\S+) *$"
_BEGIN = r"\S*make +check-TESTS\b"
_SUMMARY = r"Testsuite summary for "
_SERIAL_SUMMARY = (
    r"(?:(\d{1,9}) of |All )?(\d{1,9}) tests? (?:passed|failed|(?:behaved|did not behave) as "
    r"expected \((\d{1,9}) (?:un)?expected \w+\)) *$"
)
_NOT_RUN = r"\n\((\d{1,9}) tests? w\w+ not run\)"
_REST_OF_BANNER = rf"(?:{_NOT_RUN})?(?:\n(?:Please report|See ).*)*\n={{10,}} *(?:\n|$)"
_COUNT = rf"# (TOTAL|{_WORD}): +(\d{{1,9}}) *$"
_DIRECTORY = r"\S*make(?:\[\d+\])?: (Entering|Leaving) directory [`'](.*)'"
_GLOBAL_LOG = r"   \S.*: \S+\.log *$"
_TAP_DIRECTIVE = r"(.*?) +# (?:SKIP|TODO)\b *(.*)"
_LOOK_AHEAD = 256 << 10
"""How far to look for the summary that makes a line like `PASS: x` one of automake's."""


class _Ambiguity(enum.IntEnum):
    """How likely it is that a line which looks like a result is only output.

    Tests and compilers print such lines. The totals decide which of them are results.
    """

    NONE = 0
    PLAUSIBLE = 1
    """`ERROR: name`, or a line of the TAP driver."""
    MID_LINE = 2
    """It follows other text, as it does when a test's output lacks its last newline."""
    PROSE = 3


class _ResultLine(NamedTuple):
    word: str
    case: Case
    ambiguity: _Ambiguity


class _AutomakeReader(RunnerReader):
    """Reads one directory after another, until another tool's results begin."""

    def __init__(self, cursor: Cursor, opens_other: OpensOtherSection) -> None:
        super().__init__(cursor, opens_other)
        self._top = self._subdirectory = self._directory = ""
        self._results: list[_ResultLine] = []
        self._output = FullOutput()
        self._is_running = False
        """The tests of a directory have begun, and their summary is still to come."""
        self._noise_up_to = 0
        self._has_cases = self._has_summary = False

    def cases(self) -> Iterator[Case]:
        for number, line in enumerate(self._lines()):
            self._follow_directory(line)
            if re.match(_BEGIN, line):
                yield from self._end_directory(None)
                self._is_running = True
            elif line.startswith(_SUMMARY):
                totals = self._parallel_totals()
                if totals is None and not self._results:
                    yield log_error("the log is cut short: automake's summary does not end")
                yield from self._end_directory(totals)
            elif totals := self._serial_totals(line):
                yield from self._end_directory(totals)
            elif result := self._result_in(line, is_first=not number):
                yield from self._take(result)
            elif self._results and re.match(_GLOBAL_LOG, line) and self._totals_follow():
                yield from self._global_log()
            elif self._is_running:
                self._output.add_line(line)
            elif self._opens_other():
                self._cursor.back()
                break
        if self._is_running and not self._results:
            yield log_error("the log is cut short: automake's tests began, but none has a result")
        yield from self._end_directory(None)
        if self._has_summary and not self._has_cases:
            yield Case("(no tests)", Outcome.SKIPPED, "automake's summary counts no test")

    def _follow_directory(self, line: str) -> None:
        """Tests are named from the directory in which make began, as in `unit/ring`."""
        if found := re.match(_SUBDIRECTORY, line):
            self._subdirectory = found[1]
        elif (found := re.match(_DIRECTORY, line)) and found[1] == "Entering":
            path = found[2]
            if self._subdirectory and not f"{path}/".startswith(self._top or "\0"):
                self._top = path.removesuffix(f"/{self._subdirectory}") + "/"
            self._directory = f"{path}/".removeprefix(self._top) if self._top else ""
            self._subdirectory = ""
        elif found and not self._results:  # a serial harness without tests prints no summary
            self._is_running = False

    def _result_in(self, line: str, *, is_first: bool) -> re.Match[str] | None:
        result = re.match(_RESULT, line)
        if self._is_running:
            return result or re.search(rf"({_WORD}): (\S+) *$", line)
        if is_first or not result:
            return result
        position = self._cursor.position
        ahead = self._cursor.ahead if position >= self._noise_up_to else lambda _: "\n..."
        if size := _noise_length(line, ahead, is_nested=self._cursor.is_nested):
            self._noise_up_to = max(self._noise_up_to, position + size)
        return None if size else result

    def _take(self, result: re.Match[str]) -> Iterator[Case]:
        """Record a result. Under the serial harness, the lines since the last are its output."""
        self._is_running = True
        before, word, text = result.string[: result.start()], result[1], result[2].strip()
        outcome, reason = _VERDICTS[word]
        name = text
        if directive := re.match(_TAP_DIRECTIVE, text):
            name, reason = directive[1], directive[2] or reason
        elif whole_script := re.match(r"(\S+) - (.*)", text):
            name, reason = whole_script.groups()
        case = Case(posixpath.join(self._directory, name), outcome, reason)
        self._results.append(_ResultLine(word, case, ambiguity := _ambiguity(before, word, text)))
        if ambiguity and not before[-1:].strip():
            self._output.add_line(result.string)
            return
        self._output.add_line(before)
        output, self._output = self._output, FullOutput()
        self._attach(case, output)
        if word != "XFAIL":
            yield from self._nested(output, case)

    def _totals_follow(self) -> bool:
        return bool(re.match(r"\n=+ *\n *\n# TOTAL:", self._cursor.ahead(400)))

    def _global_log(self) -> Iterator[Case]:
        """With VERBOSE=1, test-suite.log comes before the summary. It has each test's output."""
        results = {result.case.name: result for result in self._results}
        for heading, output, is_tap in self._logs_of_tests():
            # The heading lacks the extension of a test that is in TEST_EXTENSIONS.
            name = posixpath.join(self._directory, heading)
            alike = (r for key, r in results.items() if key.startswith((f"{name}.", f"{name} ")))
            if result := results.get(name) or next(alike, None):
                self._attach(result.case, output)
                if result.word != "XFAIL" and not is_tap:
                    yield from self._nested(output, result.case)

    def _logs_of_tests(self) -> Iterator[tuple[str, FullOutput, bool]]:
        """Yield each test's name and output, and whether the TAP driver has read that output."""
        name, output, is_tap = "", FullOutput(), False
        for line in self._lines():
            if line.startswith(_SUMMARY):
                self._cursor.back()
                break
            result = re.match(_RESULT, line)
            if result and _is_underlined(line, self._cursor.ahead):
                if name:
                    yield name, output, is_tap
                name, output, is_tap = result[2].strip(), FullOutput(), False
            elif result and result[2].startswith(name):
                is_tap = True
            elif not re.fullmatch("=+", line):
                output.add_line(line)
        if name:
            yield name, output, is_tap

    def _parallel_totals(self) -> dict[str, int] | None:
        """Read the totals. Return None if they do not add up, as when they are cut short."""
        totals: dict[str, int] = {}
        for line in self._lines():
            if count := re.match(_COUNT, line):
                totals[count[1]] = int(count[2])
            elif totals or not line.startswith("="):
                self._cursor.back()
                break
        return totals if totals.pop("TOTAL", None) == sum(totals.values()) else None

    def _serial_totals(self, line: str) -> dict[str, int] | None:
        if not (found := re.match(_SERIAL_SUMMARY, line)):
            return None
        if not (rest := re.match(_REST_OF_BANNER, self._cursor.ahead(1000))):
            return None
        failed, ran, special = (int(count or 0) for count in found.groups())
        totals = {"SKIP": int(rest[1] or 0), "FAIL": failed}
        if failed:  # this banner does not count the expected failures
            expected = sum(result.word == "XFAIL" for result in self._results)
            totals |= {"FAIL": failed - special, "XPASS": special, "XFAIL": expected}
        else:
            totals["XFAIL"] = special
        return {"PASS": ran - failed - totals["XFAIL"], **totals}

    def _end_directory(self, totals: dict[str, int] | None) -> Iterator[Case]:
        results, output = self._results, self._output
        self._results, self._output, self._is_running = [], FullOutput(), False
        if totals is not None:
            for ambiguity in (_Ambiguity.PROSE, _Ambiguity.MID_LINE, _Ambiguity.PLAUSIBLE):
                surplus = Counter(result.word for result in results) - Counter(totals)
                results = [
                    r for r in results if r.ambiguity is not ambiguity or r.word not in surplus
                ]
        self._has_cases |= bool(results)
        self._has_summary |= totals is not None
        yield from (result.case for result in results)
        yield from self._nested(output)
        shown = Counter(result.word for result in results)
        if totals is None and results:
            done = plural(len(results), "test")
            yield log_error(f"the log is cut short: automake's summary is missing after {done}")
        elif totals is not None and shown != Counter(totals):
            self._has_cases = True
            yield log_error(
                f"part of the log is missing: automake's totals are {format_counts(totals)}, "
                f"but it shows {format_counts(shown)}"
            )


def _ambiguity(before: str, word: str, text: str) -> _Ambiguity:
    if before:
        return _Ambiguity.MID_LINE
    if " " not in text:
        return _Ambiguity.PLAUSIBLE if word == "ERROR" else _Ambiguity.NONE
    return _Ambiguity.PLAUSIBLE if re.match(r"\S+ (?:\d+\b|- )", text) else _Ambiguity.PROSE


def _is_underlined(line: str, ahead: Callable[[int], str]) -> bool:
    """Whether the line is a heading in test-suite.log."""
    size = len(line.rstrip())
    return bool(re.match(rf"\n={{{size}}} *\n *\n", ahead(size + 8)))


def _noise_length(line: str, ahead: Callable[[int], str], *, is_nested: bool) -> int:
    """Many scripts print `PASS: x` or `All 3 tests passed`. What follows tells them apart."""
    if re.match(_SERIAL_SUMMARY, line):
        return int(not re.match(_REST_OF_BANNER, ahead(1000)))
    if not (result := re.match(_RESULT, line)):
        return 0
    if _is_underlined(line, ahead):
        return 1
    near = ahead(4000)
    if result[1] == "ERROR" and not re.match(rf"\n(?:{_RESULT}|={{10}})", near):
        return 1
    text = ahead(_LOOK_AHEAD)
    marks = rf"\n(?:({_SUMMARY}|{_SERIAL_SUMMARY[:-1]}\n)|{_BEGIN}|{_SUBDIRECTORY[:-1]}\n)"
    if (mark := re.search(marks, text)) and mark[1]:
        return 0
    if not is_nested and " " not in result[2].strip():
        # Without a summary: a failure, or a list of results in the middle of which the log ends.
        is_cut = re.fullmatch(rf"(?:\n(?:{_WORD}): \S+ *)+(?:\n[^\n]*)?\n?", text)
        if result[1] in ("FAIL", "XPASS") or is_cut:
            return 0
    return mark.start() + 1 if mark else max(1, len(text) - 4000)


# Within a test's output, lines like `PASS: x` count only if a summary follows.
AUTOMAKE = register(
    Format(
        "automake",
        (
            *("PASS: ", "FAIL: ", "SKIP: ", "ERROR: ", "check in ", "check-TESTS", _SUMMARY),
            *(" test passed", " tests passed", " test failed", " tests failed", " as expected"),
        ),
        f"{_RESULT}|{_SUBDIRECTORY}|{_BEGIN}|{_SUMMARY}|{_SERIAL_SUMMARY}",
        lambda cursor, opens_other: _AutomakeReader(cursor, opens_other).cases(),
        functools.partial(_noise_length, is_nested=False),
        functools.partial(_noise_length, is_nested=True),
        is_runner=True,
    )
)
