"""Reads ctest's console output: plain, with -V or --output-on-failure, parallel or repeated."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from fabci.logs.diagnostics import IN_A_LOG, IN_ANY_TEST, DiagnosticKind
from fabci.logs.registry import (
    Format,
    NothingRan,
    log_error,
    register,
)
from fabci.logs.runners import FullOutput, RunnerReader
from fabci.model.results import WHOLE_SUITE, Case, Outcome, Output
from fabci.model.text import plural

_PROJECT = r"(?:Test|Memory check) project (?:/|[A-Z]:)"
_START = r" {1,40}Start +(\d{1,9}): (\S.*)"
_RESULT = r" {0,40}(?:\d{1,9}/(\d{1,9}) +)?(?:Test|MemCheck) +#(\d{1,9}): (.+?) \.{2,}(.*)"
_TOTALS = r"\d+% tests passed(?:, (\d{1,9}) tests? failed)? out of (\d{1,9}) *$"
_EXIT_FOR_FAILURES = 8
_NO_TESTS = "No tests were found!!!"
_OPENING = f"{_PROJECT}|{_START}|{_RESULT}|{_TOTALS}|{_NO_TESTS}"
_LINE = re.compile(
    rf"(?P<output>(\d{{1,9}}):(?: |$))|(?P<start>{_START})|(?P<result>{_RESULT})"
    rf"|(?P<project>{_PROJECT})|(?P<end>{_TOTALS}|{_NO_TESTS}|Total Tests: \d+ *$)"
    r"|(?P<announcement>test \d+ *$)"
)
_SECONDS = r" *(\d{1,9}\.\d+) sec *$"
_WHY_NOT_RUN = r"(?m)^(?:Unable to find|Failed test dependencies|Failed to |Test not available).*"
_LIST_OF_TESTS = r"The following tests (?:FAILED|did not run):|\s+\d+ - .+ \(.+\)"
_DEFECTS = r" *\d+/\d+ MemCheck: +#\d+: (.+?) \.{2,} *Defects: ([1-9]\d*)"
_DEFECT_KIND = r"(?:Memory Leak|Uninitialized Memory \w+|Mismatched deallocation) - [1-9]\d* *$"


@dataclass
class _CtestAttempt:
    """One run of one test. With --repeat a test has several."""

    name: str
    output: FullOutput = field(default_factory=FullOutput)
    is_verbose: bool = False
    """Its output comes as it runs, with its number before each line."""


class _CtestReader(RunnerReader):
    def cases(self) -> Iterator[Case]:
        self._running: dict[str, _CtestAttempt] = {}
        self._results: dict[str, Case] = {}
        self._failed_output: dict[str, FullOutput] = {}
        """The output of failed tests is read last, since they may be run again."""
        self._disabled: set[str] = set()
        self._planned = 0
        self._other = self._sink = FullOutput()
        self._follows_a_failure = False
        last_line, inner_runs = "", 0
        for number, line in enumerate(self._lines()):
            kind = found.lastgroup if (found := _LINE.match(line)) else None
            if inner_runs or (kind == "project" and number):
                inner_runs += (kind == "project") - (kind == "end")
                self._sink.add_line(line)
            elif kind == "end":
                last_line = line
                break
            elif found and kind == "output":
                self._take_output(found[2], line[found.end() :], line)
            elif kind == "start" and (start := re.match(_START, line)):
                attempt = self._running[start[1]] = _CtestAttempt(start[2].strip())
                self._sink, self._follows_a_failure = attempt.output, False
            elif kind == "result" and (result := re.match(_RESULT, line)):
                yield from self._take_result(*result.groups())
            elif not kind:
                self._sink.add_line(line)
        yield from self._all_results()
        if problem := self._check(last_line):
            yield problem
        yield from self._after_the_totals(has_failed=bool(problem or self._failures))

    def _take_output(self, number: str, text: str, line: str) -> None:
        """The output of a failed test may also start with numbers, as that of `srun -l` does."""
        attempt = self._running.get(number)
        if attempt and (attempt.is_verbose or not self._follows_a_failure):
            attempt.is_verbose = True
            attempt.output.add_line(text)
        else:
            self._sink.add_line(line)

    def _take_result(
        self, planned: str | None, number: str, name: str, status: str
    ) -> Iterator[Case]:
        self._planned = max(self._planned, int(planned or 0))
        attempt = self._running.pop(number, None) or _CtestAttempt(name)
        case = _case(name, status, attempt.output)
        if before := self._results.get(number):
            if output := self._failed_output.pop(number, None):
                self._keep_as_earlier_attempt(before, output)
            case.earlier, before.earlier = before.earlier, []
            case.earlier += [before] if before.outcome.bad else []
            case.flaky = case.outcome is Outcome.PASSED and bool(case.earlier)
        self._results[number] = case
        if "(Disabled)" in status:
            self._disabled.add(number)
        self._follows_a_failure = case.outcome.bad
        if case.outcome.bad:
            self._failed_output[number] = attempt.output
            # --output-on-failure prints the output next, even if -V has shown it already.
            self._sink = FullOutput() if attempt.is_verbose else attempt.output
        else:
            self._sink = self._other
            self._attach(case, attempt.output)
            yield from self._nested(attempt.output, case)

    def _keep_as_earlier_attempt(self, case: Case, output: FullOutput) -> None:
        """A later attempt excuses this one's failure or crash, but not a sanitizer's report."""
        case.outputs = [Output("test", log=self._cursor.log, excerpt=output.bounded.excerpt())]
        if self._cursor.diagnostics.has_reports:
            self._cursor.diagnostics.claim(
                output.blocks(), IN_A_LOG - IN_ANY_TEST - {DiagnosticKind.CI}
            )

    def _all_results(self) -> Iterator[Case]:
        for number, case in self._results.items():
            if output := self._failed_output.get(number):
                self._attach(case, output)
                yield from self._nested(output, case)
            yield case
        for attempt in self._running.values():
            case = Case(attempt.name, Outcome.ERROR, "no result: it hung, or the log is cut short")
            self._attach(case, attempt.output)
            yield from self._nested(attempt.output, case)
            yield case
        yield from self._nested(self._other)

    @property
    def _failures(self) -> int:
        return len(self._failed_output)

    def _check(self, last_line: str) -> Case | None:
        """Compare the results with ctest's totals.

        Those count skipped tests as passed, and leave out disabled ones.
        """
        counted = len(self._results) - len(self._disabled)
        if totals := re.match(_TOTALS, last_line):
            failed, total = int(totals[1] or 0), int(totals[2])
            if (failed, total) != (self._failures, counted):
                return log_error(
                    f"part of the log is missing: ctest ran {plural(total, 'test')} of which "
                    f"{failed} failed, but it shows {counted} and {self._failures}"
                )
        elif counted or not last_line:
            done = plural(len(self._results), "test")
            return log_error(f"the log is cut short: ctest's totals are missing after {done}")
        elif last_line.startswith(_NO_TESTS) and not self._disabled:
            return NothingRan.reported_by("ctest", _NO_TESTS)
        if (left := self._planned - len(self._results)) > 0:
            return log_error(f"ctest stopped early: {plural(left, 'test')} never ran")
        return None

    def _after_the_totals(self, *, has_failed: bool) -> Iterator[Case]:
        """The failed tests are listed again here, and `-T memcheck` gives its findings."""
        for line in self._lines():
            if defects := re.match(_DEFECTS, line):
                has_failed, reason = True, f"ctest's memory checker found defects: {defects[2]}"
                yield Case(f"{defects[1]} (memory check)", Outcome.FAILED, reason)
            elif re.match(_DEFECT_KIND, line) and not has_failed:  # older versions name no test
                has_failed, reason = True, f"ctest's memory checker found defects: {line}"
                yield Case(WHOLE_SUITE, Outcome.FAILED, reason)
            elif line.startswith("Errors while running CTest"):
                if not has_failed:
                    yield Case(WHOLE_SUITE, Outcome.FAILED, f"no test failed, but: {line}")
                return
            elif re.match(_LIST_OF_TESTS, line):
                continue
            elif line.startswith("+ ") or re.match(_OPENING, line) or self._opens_other():
                self._cursor.back()
                return


def _case(name: str, status: str, output: FullOutput) -> Case:
    seconds = re.search(_SECONDS, status[-40:])
    status = status.removesuffix(seconds[0]) if seconds else status
    status = " ".join(status.replace("***", " ").split()).rstrip(":")
    if status == "Passed":
        outcome, reason = Outcome.PASSED, ""
    elif status in ("Skipped", "Not Run (Disabled)"):
        outcome, reason = Outcome.SKIPPED, "skipped" if status == "Skipped" else "disabled"
    elif status.startswith("Not Run"):
        why = re.search(_WHY_NOT_RUN, output.bounded.text)
        outcome, reason = Outcome.ERROR, f"ctest says {status}" + (f": {why[0]}" if why else "")
    else:
        outcome, reason = Outcome.FAILED, f"ctest says {status or 'nothing of its result'}"
    return Case(name, outcome, reason, 0, float(seconds[1]) if seconds else 0.0)


def _noise_length(line: str, ahead: Callable[[int], str]) -> int:
    """Other programs print "Start 1: ..." too. It is ctest's if more of ctest's lines follow."""
    if not re.match(_START, line):
        return 0
    return int(not re.search(rf"\n(?:\d+: Test command:|{_RESULT})", ahead(8 << 10)))


CTEST = register(
    Format(
        "ctest",
        (" project ", " Start ", "Test #", "Test  ", "% tests passed", _NO_TESTS),
        _OPENING,
        lambda cursor, opens_other: _CtestReader(cursor, opens_other).cases(),
        _noise_length,
        is_runner=True,
        explains_exit=lambda status, _: status == _EXIT_FOR_FAILURES,
    )
)
