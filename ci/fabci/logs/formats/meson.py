"""Reads the output of `meson test`, in the layouts before and after Meson 0.57."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from fabci.logs.registry import (
    Format,
    NothingRan,
    exit_counts_failures,
    log_error,
    register,
)
from fabci.logs.runners import MOST_UNNAMED, FullOutput, RunnerReader, format_counts
from fabci.model.results import Case, Outcome
from fabci.model.text import plural

_STATUSES = {
    "OK": (Outcome.PASSED, "ok"),
    "SKIP": (Outcome.SKIPPED, "skipped"),
    "IGNORED": (Outcome.SKIPPED, "ignored"),
    "EXPECTEDFAIL": (Outcome.SKIPPED, "expected fail"),
    "FAIL": (Outcome.FAILED, "fail"),
    "UNEXPECTEDPASS": (Outcome.FAILED, "unexpected pass"),
    "TIMEOUT": (Outcome.FAILED, "timeout"),
    "ERROR": (Outcome.ERROR, "fail"),
    "INTERRUPT": (Outcome.ERROR, "fail"),
}
"""The outcome of each status, and the line of the totals that counts it."""
_TEST = (
    r" {0,40}(\d{1,9})/(\d{1,9}) (\S.*?)(?<! ) +"
    rf"(?:RUNNING *$|({'|'.join(_STATUSES)}) +(\d{{1,9}}\.\d+) ?s(?!\S)(.*))"
)
_TOTAL = r"(?i:(ok|expected fail|fail|unexpected pass|skip|skipped|ignored|timeout)): +(\d{1,9}) *$"
_FIRST_TOTAL = r"O[kK]: {2,}\d+ *$"
_NO_TESTS = r"No (?:suitable )?tests defined\."
_REPEATS = ("Summary of Failures:", "The output from the failed tests:")
_OUTPUT_BEGINS = r"(?:―{10,} ✀ +―+|-{10,} 8< -+|--- command ---) *$"
_OUTPUT_ENDS = {"―": r"―{20,} *$", "-": r"-{20,} *$", "old": r"-{7} *$"}


@dataclass
class _MesonTest:
    name: str
    status: str = ""
    case: Case | None = None
    output: FullOutput = field(default_factory=FullOutput)


class _MesonReader(RunnerReader):
    def cases(self) -> Iterator[Case]:
        self._tests: dict[str, _MesonTest] = {}
        self._planned = 0
        totals: dict[str, int] = {}
        other, latest, repeats = FullOutput(), None, False
        for number, line in enumerate(self._lines()):
            if not number and re.match(_NO_TESTS, line):
                yield NothingRan.reported_by("meson", line)
                return
            if (total := re.match(_TOTAL, line)) and (totals or re.match(_FIRST_TOTAL, line)):
                if (word := re.sub("^skip$", "skipped", total[1].lower())) in totals:
                    self._cursor.back()
                    break
                totals[word], repeats = int(total[2]), False
            elif line.startswith(_REPEATS):
                repeats = True
            elif totals and line.strip() and (not repeats or line.startswith("Full log written")):
                self._cursor.back()
                break
            elif found := re.match(_TEST, line):
                if not (latest := self._take(found, repeats)):
                    self._cursor.back()  # another run has begun
                    break
                # Meson pads the number to the width of the count. Any more is the log's own.
                if not number and (indent := found.end(1) - len(found[2])) > 0:
                    self._cursor.dedent(" " * indent)
                yield from self._read_output(latest)
            elif latest and re.match(_OUTPUT_BEGINS, line):
                self._take_output(latest, "old" if "command" in line else line[0])
                yield from self._read_output(latest)
            else:
                other.add_line(line)
        for test in self._tests.values():
            reason = "no result: it hung, or the log is cut short"
            test.case = test.case or Case(test.name, Outcome.ERROR, reason)
            yield from self._read_output(test)
            yield test.case
        yield from self._nested(other)
        yield from self._check(totals)

    def _take(self, found: re.Match[str], repeats: bool) -> _MesonTest | None:
        """Record a test's line, and return the test, or None if it cannot belong to this run."""
        number, planned, name, status, seconds, detail = found.groups()
        if self._planned not in (0, int(planned)):
            return None
        self._planned = int(planned)
        test = self._tests.setdefault(number, _MesonTest(name))
        if test.case:
            return test if repeats and test.status == status else None
        if status:
            outcome, detail = _STATUSES[status][0], detail.strip().removeprefix("(").rstrip(")")
            reason = f"meson says {status}: {detail}".rstrip(": ") if status != "OK" else ""
            test.status, test.case = status, Case(name, outcome, reason, 0, float(seconds))
        return test

    def _take_output(self, test: _MesonTest, style: str) -> None:
        for line in self._lines():
            if re.match(_OUTPUT_ENDS[style], line):
                return
            test.output.add_line(line)

    def _read_output(self, test: _MesonTest) -> Iterator[Case]:
        """A test's output comes before its result or after it, depending on the options."""
        if test.case:
            output, test.output = test.output, FullOutput()
            self._attach(test.case, output)
            if test.status != "EXPECTEDFAIL":
                yield from self._nested(output, test.case)

    def _check(self, totals: dict[str, int]) -> Iterator[Case]:
        shown = Counter(_STATUSES[test.status][1] for test in self._tests.values() if test.status)
        if "fail" not in totals:
            done = plural(shown.total(), "test")
            yield log_error(f"the log is cut short: meson's totals are missing after {done}")
            return
        if totals["fail"] == shown["fail"] + shown["timeout"]:
            totals["fail"] = shown["fail"]  # older versions count a timeout as a failure too
        if not shown["ok"]:  # --quiet names only the tests that went wrong
            for status in ("OK", "SKIP", "EXPECTEDFAIL"):
                outcome, word = _STATUSES[status]
                for number in range(shown[word], min(totals.get(word, 0), MOST_UNNAMED)):
                    shown[word] += 1
                    yield Case(f"({word} test {number + 1})", outcome, "the log does not name it")
        if shown != Counter(totals):
            yield log_error(
                f"part of the log is missing: meson's totals are {format_counts(totals)}, "
                f"but it shows {format_counts(shown)}"
            )
        elif (left := self._planned - shown.total()) > 0:
            yield log_error(f"meson stopped early: {plural(left, 'test')} never ran")
        elif not shown.total():
            yield NothingRan.reported_by("meson", "Ok: 0")


def _noise_length(line: str, ahead: Callable[[int], str]) -> int:
    """Totals open a run only under --quiet, and then come with Meson's last line."""
    return int(bool(re.match(_FIRST_TOTAL, line)) and "\nFull log written to " not in ahead(600))


MESON = register(
    Format(
        "meson",
        (*(f" {status} " for status in _STATUSES), " RUNNING", "Ok:  ", "OK:  ", "tests defined."),
        f"{_TEST}|{_FIRST_TOTAL}|{_NO_TESTS}",
        lambda cursor, opens_other: _MesonReader(cursor, opens_other).cases(),
        _noise_length,
        is_runner=True,
        explains_exit=exit_counts_failures,
    )
)
