"""`--repeat` and `--until-fail`: runs a suite's tests again and again, and gives each one case."""

import itertools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from fabci.config.settings import Settings
from fabci.context.context import Context
from fabci.context.recorder import Recorder
from fabci.execution.files import remove_tree
from fabci.model.results import Case, Outcome
from fabci.model.text import plural
from fabci.reports.summary import case_line
from fabci.results.attempts import is_suite_level, really_failed

_PROGRESS_SECONDS = 10.0


def is_repeated(settings: Settings) -> bool:
    return settings.until_fail or (settings.repeat or 1) > 1


def repeat(context: Context, recorder: Recorder, run_tests: Callable[[Recorder], None]) -> None:
    """Call `run_tests` as often as the settings say. It runs and records each test once."""
    settings = context.settings
    if not is_repeated(settings):
        run_tests(recorder)
        return
    repetitions = _Repetitions(context, recorder)
    is_complete = settings.repeat is None  # then a signal is the only way to end with passes
    try:
        repetitions.run(run_tests)
        is_complete = True
    finally:
        repetitions.record(with_passes=is_complete)


def _has_failed(case: Case) -> bool:
    return really_failed(case) or (case.outcome is Outcome.SKIPPED and bool(case.known_failure))


def _weight(case: Case) -> tuple[bool, ...]:
    """Order the results of one test, so that the greatest is the one to report."""
    passed = case.outcome is Outcome.PASSED
    return really_failed(case), case.outcome.bad, _has_failed(case), passed, not case.not_run


@dataclass
class _TestResults:
    """The results of one test so far."""

    case: Case
    """The first failure, or else the latest pass."""
    number: int
    """The repetition that `case` is from."""
    results: int = 0
    passes: int = 0
    failures: int = 0
    _latest_pass: int = 0

    def add(self, case: Case, number: int) -> None:
        if self._latest_pass == number:  # a leak shows only after its test has passed
            self.results, self.passes = self.results - 1, self.passes - 1
        self._latest_pass = number if case.outcome is Outcome.PASSED else 0
        self.results += 1
        self.passes += case.outcome is Outcome.PASSED
        self.failures += _has_failed(case)
        new, old = _weight(case), _weight(self.case)
        if new > old or (new == old and not self.failures):
            self.case, self.number = case, number

    def summary(self, finished: int) -> Case:
        """Return the test's case, given the number of repetitions that have run to their end."""
        case, runs = self.case, self.passes + self.failures
        if is_suite_level(case):  # it has a result only when it fails
            runs = max(runs, finished)
        elif self.results < finished and not case.outcome.bad:
            reason = f"it has no result in {finished - self.results} of {finished} repetitions"
            return replace(case, outcome=Outcome.ERROR, reason=reason, known_failure="")
        reason = case.reason
        if self.failures:
            reason = (
                f"failed {self.failures} of {plural(runs, 'repetition')} "
                f"({100 * self.failures / runs:.3g}%), first in number {self.number}: {reason}"
            )
        elif case.outcome is Outcome.PASSED:
            skips = f", and was skipped in {self.results - runs}" if self.results > runs else ""
            reason = f"passed {plural(runs, 'repetition')}{skips}{reason and f': {reason}'}"
        return replace(case, reason=reason, repetitions=runs, failed_repetitions=self.failures)


class _Repetitions:
    """Collects the cases of all repetitions of a suite."""

    def __init__(self, context: Context, recorder: Recorder) -> None:
        self._context, self._recorder = context, recorder
        self._tests: dict[str, _TestResults] = {}
        self._number = self._finished = 0
        self._clean_logs: set[int] = set()
        """The repetitions without a failure whose logs are still there."""
        self._lock = threading.Lock()

    def run(self, run_tests: Callable[[Recorder], None]) -> None:
        settings, console, noted = self._context.settings, self._context.console, time.monotonic()
        of_all = f" of {settings.repeat}" if settings.repeat else ""
        for self._number in itertools.islice(itertools.count(1), settings.repeat):
            once = self._recorder.for_repetition(self._logs(self._number), self._add)
            with console.running(f"repetition {self._number}{of_all}"):
                run_tests(once)
            self._finished += 1
            bad = [case for case in once.suite.cases if case.outcome.bad]
            self._remove_unneeded_logs(is_clean=not bad)
            if bad and (settings.until_fail or settings.fail_fast):
                return
            has_run = any(test.passes or test.failures for test in self._tests.values())
            if not has_run or any(case.infrastructure for case in bad):
                return
            if time.monotonic() - noted > _PROGRESS_SECONDS and not console.has_live_display:
                noted = time.monotonic()
                console.note(f"   repetition {self._number}{of_all}: {self._rate()}")

    def record(self, *, with_passes: bool) -> None:
        """Add the cases to the report. A test has not passed until all its repetitions have."""
        for test in self._tests.values():
            if with_passes or test.case.outcome.bad:
                case = test.summary(self._finished)
                self._recorder.add(case, one_of_many=True, may_excuse=False)
        if self._tests:
            self._context.console.note(f"   {plural(self._number, 'repetition')}: {self._rate()}")

    def _add(self, case: Case) -> None:
        with self._lock:
            test = self._tests.setdefault(case.name, _TestResults(case, self._number))
            test.add(case, self._number)
            if really_failed(case) and test.case is case:
                self._context.console.note(f"   repetition {self._number}: {case_line(case)}")

    def _rate(self) -> str:
        failures = sum(test.failures for test in self._tests.values())
        runs = failures + sum(test.passes for test in self._tests.values())
        return f"{failures} of {plural(runs, 'run')} failed ({100 * failures / max(runs, 1):.3g}%)"

    def _logs(self, number: int) -> Path:
        return self._recorder.logs / f"repetition-{number}"

    def _remove_unneeded_logs(self, *, is_clean: bool) -> None:
        """Keep the logs of each repetition that had a failure, or that a case refers to."""
        self._clean_logs |= {self._number} if is_clean else set()
        for number in self._clean_logs - {test.number for test in self._tests.values()}:
            self._clean_logs.remove(number)
            remove_tree(self._logs(number))
