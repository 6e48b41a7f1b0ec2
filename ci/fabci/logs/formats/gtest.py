"""Reads googletest's console output, and UCX's variant of it."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from fabci.logs.cursor import BoundedOutput, Cursor
from fabci.logs.diagnostics import DiagnosticKind
from fabci.logs.prefixes import is_quoted
from fabci.logs.registry import (
    Format,
    OpensOtherSection,
    log_error,
    register,
)
from fabci.logs.scanner import scan_text
from fabci.model.results import Case, Outcome, Output
from fabci.model.text import plural

_OUTCOMES = {"       OK ": Outcome.PASSED, "  FAILED  ": Outcome.FAILED}
# Not tied to the start of a line: a test's last output may lack its newline.
_MARK = re.compile(
    r"\[(?P<mark> RUN      |       OK |  FAILED  |  SKIPPED |     SKIP | DISABLED |={10})\] ?"
    r"(?P<rest>.*)"
)
_NAME = re.compile(r"[^\s,]*")
_TIME = re.compile(r" \((\d{1,12}) ms\) *$")
_PLANNED = re.compile(r"Running (\d{1,12}) tests? from ")
_RAN = re.compile(r"(\d{1,12}) tests? from \d+ test \w+ ran\.")
_SUMMARY_LINE = re.compile(r"\[(  PASSED  |  FAILED  |  SKIPPED )\] (.*)|^ ?\d+ FAILED TEST|^\s*$")
_ANY_MARK = re.compile(r"\[(?:[ A-Z]{10}|={10})\] .*")
_COUNT = re.compile(r"(\d{1,12}) tests?[.,]")
_ASSERTION = re.compile(r"^(.{0,300}: (?:Failure|error: .*))\n?(.*)", re.MULTILINE)
_SKIP_MESSAGE = re.compile(r": Skipped\n(.+)")
_GLOBAL_SKIP = re.compile(
    r"Global test environment set-up\.\n(?:(?!\[-{10}\]).*\n)*?.*:\d+: Skipped\n?(?!\[-{10}\])(.*)"
)
_FAILED_CHECK = re.compile(r"(?:\S:\d+|unknown file): Failure$", re.MULTILINE)
_PHASE = re.compile(
    r"\[-{10}\] (?:Global test environment (?P<global>set-up|tear-down)"
    r"|\d+ tests? from (?P<suite>\S+?)(?:, where .*)?$|)",
    re.MULTILINE,
)
_LOOK_AHEAD, _SHORT_LOOK_AHEAD = 256 << 10, 8 << 10
"""How far to look for the result of a test that has none, and of one that seems to have one."""


@dataclass
class _GtestTest:
    name: str
    output: BoundedOutput = field(default_factory=BoundedOutput)
    outcome: Outcome | None = None
    duration: float = 0.0
    ucx_skip: str = ""
    result_is_ahead: bool = False
    owns_output: bool = True
    """Under --gtest_brief, the output before a result is that of the tests that passed as well."""


class GtestOutput:
    """Reads the output of one googletest process."""

    def __init__(self, cursor: Cursor, starts: Callable[[str], bool] | None = None) -> None:
        """`starts` is for following a running program.

        It is called with the name on each `[ RUN ]` line, and says whether that test really starts.
        """
        self._cursor, self._starts = cursor, starts
        self.is_cut_short = False
        """The output ended without a summary."""
        self.crash = ""
        """The line that reports a crash in the test in which the output ended, if any."""
        self.reports = ""
        """What a sanitizer or valgrind said in that test."""
        self.suite_in_set_up = ""
        """The test suite whose heading is the last thing that it printed before it ended."""
        self.failures_outside_tests: list[str] = []
        """Failed checks in a set-up or tear-down that googletest's summary does not name."""
        self.global_skip = ""
        """Why the global set-up has skipped all tests. googletest's summary calls them passed."""
        self._failed_checks: dict[str, str] = {}
        """The first failed check of the global set-up and tear-down, and under "" of any suite."""
        self._test: _GtestTest | None = None
        self._between = BoundedOutput()
        """What was printed since the last result."""
        self._planned: int | None = None
        self._started = 0
        self._seen: Counter[Outcome] = Counter()

    def cases(self, opens_other: OpensOtherSection = lambda: False) -> Iterator[Case]:
        cursor = self._cursor
        while found := cursor.find(_MARK, self._sink):
            found = _last_result(found)
            mark, rest, test = found["mark"], found["rest"], self._test
            line = cursor.line
            if before := line[: len(line) - len(found[0])]:
                self._sink.add_line(before)
            if mark == "     SKIP " and test and not test.outcome:
                test.ucx_skip = rest.strip().removeprefix("(").removesuffix(")") or "skipped"
            elif mark in (*_OUTCOMES, "  SKIPPED ") and test and _name(rest) == test.name:
                self._result(test, mark, rest)
            elif self._is_output(mark, rest):
                self._sink.add_line(found[0])
            elif mark == " RUN      ":
                yield from self._end()
                self._test, self._started = _GtestTest(_name(rest)), self._started + 1
            elif mark == " DISABLED ":
                yield from self._end()
                yield Case(_name(rest), Outcome.SKIPPED, "disabled")
            elif mark in ("  FAILED  ", "  SKIPPED ") and _TIME.search(rest):  # --gtest_brief
                output, self._between = self._between, BoundedOutput()
                yield from self._end()
                self._test = _GtestTest(_name(rest), output, owns_output=False)
                self._result(self._test, mark, rest)
            elif ran := mark[0] == "=" and _RAN.match(rest):
                yield from self._end()
                yield from self._summary(int(ran[1]), opens_other)
                return
            elif planned := mark[0] == "=" and _PLANNED.match(rest):
                if self._planned is not None or self._started:
                    cursor.back()
                    break
                self._planned = int(planned[1])
        yield from self._cut_short()

    @property
    def _sink(self) -> BoundedOutput:
        return self._test.output if self._test and not self._test.outcome else self._between

    def _result(self, test: _GtestTest, mark: str, rest: str) -> None:
        """Record a result. The last one counts, as the test may have printed earlier ones."""
        if test.outcome:
            test.output.add(self._between.text)
        self._between, test.result_is_ahead = BoundedOutput(), False
        test.outcome = _OUTCOMES.get(mark, Outcome.SKIPPED)
        test.duration = int(time[1]) / 1000 if (time := _TIME.search(rest)) else 0.0

    def _is_output(self, mark: str, rest: str) -> bool:
        """Say whether the latest test printed this line, so that its own result is yet to come."""
        test = self._test
        if self._starts:  # a running program allows no looking ahead, but its tests are known
            is_open = bool(test and not test.outcome)
            if mark == " RUN      ":
                return is_open or not self._starts(_name(rest))
            return is_open or mark != "=" * 10 or bool(test and not _RAN.match(rest))
        if not test or not self._started:
            return False
        if test.result_is_ahead or not (test.outcome or mark in (" RUN      ", "=" * 10)):
            return True
        ahead = self._cursor.ahead(_SHORT_LOOK_AHEAD if test.outcome else _LOOK_AHEAD)
        if f"] {test.name}" not in ahead or f"] {test.name} " in f"{self._cursor.line} ":
            return False
        own = rf"\[( RUN      |       OK |  FAILED  |  SKIPPED )\] {re.escape(test.name)}(?![^\s,])"
        found = re.search(f"{own}(.*)", ahead)
        # The summary names failed tests again, but without their time.
        if found and found[1] != " RUN      " and (not test.outcome or _TIME.search(found[2])):
            test.result_is_ahead = True
        return test.result_is_ahead

    def _end(self, note: str = "") -> Iterator[Case]:
        if ": Failure" in (between := self._between.text):
            self._note_failures_outside(between)
        if not self._started and (skip := _GLOBAL_SKIP.search(between)):
            self.global_skip = f"skipped in the global set-up: {skip[1]}".removesuffix(": ")
        test, self._test, self._between = self._test, None, BoundedOutput()
        if not test:
            return
        text, outcome = test.output.text, test.outcome or Outcome.ERROR
        self._seen[outcome] += 1
        if outcome is Outcome.PASSED and test.ucx_skip:
            outcome = Outcome.SKIPPED
        reason = test.ucx_skip if outcome is Outcome.SKIPPED else ""
        case = Case(test.name, outcome, (reason or _reason(outcome, text)) + note, 0, test.duration)
        if excerpt := test.output.excerpt():
            case.outputs = [Output("test", log=self._cursor.log, excerpt=excerpt)]
        if test.owns_output and self._cursor.diagnostics.has_reports:
            self.reports = self._cursor.diagnostics.attribute_to_test(case, text)
        yield case

    def _note_failures_outside(self, text: str) -> None:
        phase, start = "", 0
        for heading in (*_PHASE.finditer(text), None):
            part = text[start : heading.start() if heading else len(text)]
            if _FAILED_CHECK.search(part):
                self._failed_checks.setdefault(phase, _reason(Outcome.FAILED, part))
            if heading:
                phase, start = heading["global"] or "", heading.end()

    def _outside_the_tests(self, *, suites_are_named: bool) -> Iterator[Case]:
        """Return the errors for failed checks outside any test.

        A failed test gives the same exit code as these, and must not hide them.
        """
        self.failures_outside_tests = [
            f"googletest failed outside any test, in the global {phase}: {check}"
            if phase
            else f"googletest failed outside any test: {check}"
            for phase, check in self._failed_checks.items()
            if phase or not suites_are_named
        ]
        return map(log_error, self.failures_outside_tests)

    def _cut_short(self) -> Iterator[Case]:
        left = (self._planned or 0) - self._started
        note = f"; {plural(left, 'test')} never started" if left > 0 else ""
        self.is_cut_short = True
        if self._test and not self._test.outcome:
            self.crash = _crash_in(self._test.output.text)
            yield from self._outside_the_tests(suites_are_named=False)
            yield from self._end(note)
        else:
            headings = list(_PHASE.finditer(self._between.text))
            self.suite_in_set_up = (headings[-1]["suite"] or "") if headings else ""
            yield from self._end()
            yield from self._outside_the_tests(suites_are_named=False)
            yield log_error(f"the log is cut short: googletest's summary is missing{note}")

    def _summary_lines(self, opens_other: OpensOtherSection) -> Iterator[re.Match[str]]:
        """Yield the lines of the summary, skipping what libraries and other processes print."""
        cursor, goes_on_at = self._cursor, 0
        while (line := cursor.next_line()) is not None:
            if found := _in_summary(line):
                yield found
                continue
            if cursor.position > goes_on_at and not _ANY_MARK.search(line):
                mark = _ANY_MARK.search(cursor.ahead(_LOOK_AHEAD))
                goes_on_at = cursor.position + mark.start() if mark and _in_summary(mark[0]) else 0
            if cursor.position > goes_on_at or opens_other():
                cursor.back()
                return

    def _summary(self, ran: int, opens_other: OpensOtherSection) -> Iterator[Case]:
        counts: dict[str, int] = {}
        outside = 0
        for found in self._summary_lines(opens_other):
            word, rest = (found[1] or "").strip(), found[2] or ""
            if count := _COUNT.match(rest):
                counts.setdefault(word, int(count[1]))
            elif word == "FAILED" and "SetUpTest" in rest:
                outside += 1
                name = f"{rest.partition(':')[0]}.(set-up or tear-down)"
                yield Case(name, Outcome.FAILED, "SetUpTestSuite or TearDownTestSuite failed")
        seen, failed = self._seen.total(), self._seen[Outcome.FAILED]
        if not self._started and self._planned is None and "PASSED" in counts:  # --gtest_brief
            unnamed = {
                Outcome.PASSED: counts["PASSED"],
                Outcome.SKIPPED: counts.get("SKIPPED", 0) - self._seen[Outcome.SKIPPED],
            }
            for outcome, number in unnamed.items():
                if number > 0:
                    seen += number
                    name = f"({plural(number, 'test')} {outcome.value})"
                    yield Case(name, outcome, "the log does not name them")
        if self.global_skip and not seen:
            seen = ran
            if not self._starts:
                yield Case(f"({plural(ran, 'test')} skipped)", Outcome.SKIPPED, self.global_skip)
        yield from self._outside_the_tests(suites_are_named=outside > 0)
        if seen != ran or counts.get("FAILED", failed) != failed:
            yield log_error(
                f"part of the log is missing: googletest ran {plural(ran, 'test')} of which "
                f"{counts.get('FAILED', 0)} failed, but it shows {seen} and {failed}"
            )
        elif counts.get("FAILED") == 0 and not outside and not self.failures_outside_tests:
            yield log_error("googletest failed outside any test, as in a global environment")
        elif "PASSED" not in counts and not failed and not self._starts:
            yield log_error("the log is cut short: googletest's summary does not end")


def _last_result(found: re.Match[str]) -> re.Match[str]:
    """Return the last result on a line. Any mark before it is the test's output."""
    rest = found["rest"]
    at = max(rest.rfind("[       OK ]"), rest.rfind("[  FAILED  ]"))
    return (at >= 0 and _MARK.match(rest, at)) or found


def _in_summary(line: str) -> re.Match[str] | None:
    """Match a line of the summary. A result with a time belongs to the next run."""
    found = _SUMMARY_LINE.search(line)
    return None if not found or _TIME.search(line) or is_quoted(found) else found


def _name(text: str) -> str:
    return found[0] if (found := _NAME.match(text, 0, 2000)) else ""


def _reason(outcome: Outcome, output: str) -> str:
    if outcome is Outcome.FAILED:
        found = _ASSERTION.search(output)
        return f"{found[1]}: {found[2]}".rstrip(": ") if found else "googletest says FAILED"
    if outcome is Outcome.SKIPPED:
        return found[1] if (found := _SKIP_MESSAGE.search(output)) else "skipped"
    if outcome is Outcome.ERROR:
        if crash := _crash_in(output):
            return f"crashed without a result: {crash}"
        return "no result: it crashed or hung, or the log is cut short"
    return ""


def _crash_in(output: str) -> str:
    found = scan_text(
        output, kinds={DiagnosticKind.CRASH, DiagnosticKind.LAUNCHER, DiagnosticKind.POSSIBLE_CRASH}
    )
    return found[0].text if found else ""


def _read(cursor: Cursor, opens_other: OpensOtherSection) -> Iterator[Case]:
    return GtestOutput(cursor).cases(opens_other)


GTEST = register(
    Format(
        "gtest",
        ("[ RUN      ]", "[==========]", "[  FAILED  ]"),
        r"\[ RUN      \] \S|\[==========\] (?:Running )?\d+ tests? from "
        r"|\[  FAILED  \] \S+\.\S.* \(\d+ ms\)",
        _read,
        signature=r"\[ RUN      \] [\w/]+\.\w|\[==========\] Running \d+ tests? from "
        r"|\[  FAILED  \] (?:\d+ tests?, listed|[\w/]+\.\w.{0,500} \(\d+ ms\))",
        check_hints=("[ RUN ", "[=====", "FAILED"),
        attributes_diagnostics=True,
    )
)
