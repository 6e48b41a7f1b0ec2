"""What makes one run of a bisection fail: the test's verdict, or a measurement."""

import math
import time
from dataclasses import dataclass, field
from statistics import median

from fabci.analysis.bisect_search import MEASUREMENT_NOISE, TEST_NOISE, Untestable
from fabci.analysis.metrics import DURATION, MetricFilter, MetricKey
from fabci.analysis.revisions import Revision
from fabci.analysis.statistics import last_digit
from fabci.analysis.trials import TestKey, Trial, TrialRunner, is_skip, require_tests
from fabci.model.errors import FabciError, UsageError
from fabci.model.results import Outcome, Output
from fabci.reports.summary import first_line

_TRIES = 5
"""Runs in which a test has to pass once, where it is needed to."""
_TO_CHOOSE = 5


@dataclass
class CommitEvidence:
    """What the runs at one commit showed."""

    started: float = field(default_factory=time.time)
    duration: float = 0.0
    runs: int = 0
    problems: list[str] = field(default_factory=list)
    changes: list[float] = field(default_factory=list)
    untestable: str = ""
    outputs: dict[bool, list[Output]] = field(default_factory=dict)
    """Of the first run that passed, and of the first that did not."""


class OutcomeCriterion:
    noise = TEST_NOISE

    def __init__(
        self, trials: TrialRunner, test: str | None, good: Revision, bad: Revision
    ) -> None:
        self._trials, self._test, self._good, self._bad = trials, test, good, bad
        self._keys: list[TestKey] = []
        """The test, in each cell in which it passes at the good commit."""
        self._is_gone_at_bad = False
        """Then the search is for the commit that lost the test. Otherwise such a one is skipped."""
        self.evidence: dict[Revision, CommitEvidence] = {}

    def begin(self) -> list[Trial]:
        """The runs that it took to see the test pass at the good commit."""
        made: list[Trial] = []
        while not self._keys and len(made) < _TRIES:
            made.append(trial := self._run(self._good))
            cases = {key: trial.cases[key] for key in self._named(trial)}
            self._keys = [key for key, case in cases.items() if case.outcome is Outcome.PASSED]
            problem = self._note(trial, self._keys or list(cases))
            self._trials.tell(trial, problem or "passed")
            if all(map(is_skip, cases.values())):
                break
        if not self._keys:
            raise FabciError(f"--good {self._good.short} is not good: {self.account(self._good)}")
        return made

    def fails(self, revision: Revision) -> bool:
        trial = self._run(revision)
        if not trial.is_halted and trial.cases.keys().isdisjoint(self._keys):
            self._is_gone_at_bad |= revision == self._bad
            if not self._is_gone_at_bad:
                raise self._skip(trial, "it does not have the test")
        problem = self._note(trial, self._keys)
        self._trials.tell(trial, problem or "passed")
        return bool(problem)

    def account(self, revision: Revision) -> str:
        known = self.evidence[revision]
        if not known.problems:
            return f"passed {known.runs} of {known.runs} runs"
        return f"failed {len(known.problems)} of {known.runs} runs: {known.problems[0]}"

    def no_difference(self) -> str:
        bad = f"--bad {self._bad.short}"
        if not self.evidence[self._bad].problems:
            return f"{bad} is not bad: {self.account(self._bad)}. --repeat gives it more"
        return (
            f"{bad} does not fail clearly more often than --good {self._good.short}\n"
            f"good {first_line(self.account(self._good))}\n"
            f"bad {first_line(self.account(self._bad))}"
        )

    def _named(self, trial: Trial) -> list[TestKey]:
        keys = [key for key in trial.cases if self._test in (None, key[0])]
        if not keys and trial.is_halted:
            self.evidence[self._good].outputs[False] = trial.outputs
            raise FabciError(f"--good {self._good.short} is not good: {trial.remark}")
        if not keys:
            raise self._trials.no_such_test(trial, self._test or "")
        if len(names := sorted({name for name, _ in keys})) > 1:
            raise UsageError(f'--test is required: there are {len(names)}, such as "{names[0]}"')
        return keys

    def _run(self, revision: Revision) -> Trial:
        known = self.evidence.setdefault(revision, CommitEvidence())
        trial = self._trials.run(revision, self._trials.task.only(self._test))
        known.duration += trial.duration
        if trial.untestable:
            raise self._skip(trial, trial.untestable)
        return trial

    def _skip(self, trial: Trial, reason: str) -> Untestable:
        self._trials.tell(trial, reason)
        self.evidence[trial.revision].outputs[False] = trial.outputs
        return self._give_up(trial, reason)

    def _give_up(self, trial: Trial, reason: str) -> Untestable:
        self.evidence[trial.revision].untestable = trial.untestable = reason
        if trial.revision in (self._good, self._bad):
            require_tests(trial, "--good" if trial.revision == self._good else "--bad")
        return Untestable()

    def _note(self, trial: Trial, keys: list[TestKey]) -> str:
        problem = next(filter(None, map(trial.problem_of, keys)), "")
        known = self.evidence[trial.revision]
        known.runs += 1
        known.problems += [problem] if problem else []
        known.outputs.setdefault(not problem, trial.outputs_of(*keys))
        return problem


class ThresholdCriterion(OutcomeCriterion):
    """Each run is paired with one of the good commit, so that a machine may drift."""

    noise = MEASUREMENT_NOISE

    def __init__(
        self,
        trials: TrialRunner,
        test: str | None,
        good: Revision,
        bad: Revision,
        threshold: float,
        metric_filter: MetricFilter,
    ) -> None:
        super().__init__(trials, test, good, bad)
        self._threshold, self._metric_filter = threshold, metric_filter
        self._followed: tuple[TestKey, MetricKey] | None = None

    def begin(self) -> list[Trial]:
        """Of many figures, it follows the one that is most surely worse at the bad commit."""
        first = super().begin()[-1]
        self._metric_filter.check(first.cases[key] for key in self._keys)
        if not (figures := self._figures(first)):
            raise UsageError(
                f"--threshold: the test measures nothing. --measurement {DURATION} takes its time"
            )
        rounding = self._fine_enough(figures)
        if len(rounding) > 1:
            pairs = [self._pair(self._bad, turn) for turn in range(_TO_CHOOSE)]

            def surely(one: tuple[TestKey, MetricKey]) -> float:
                shared = [(old[one], new[one]) for old, new in pairs if one in old and one in new]
                worse = sorted(_worse(one[1], _change(*pair)) for pair in shared)
                return worse[1] - rounding[one] if len(worse) == len(pairs) else -math.inf

            self._followed = max(rounding, key=surely)
        else:
            (self._followed,) = rounding
        return []

    def fails(self, revision: Revision) -> bool:
        assert self._followed
        known = self.evidence.setdefault(revision, CommitEvidence())
        old, new = self._pair(revision, len(known.changes))
        known.changes.append(change := _change(old[self._followed], new[self._followed]))
        return self._is_past(change)

    def account(self, revision: Revision) -> str:
        changes = self.evidence[revision].changes
        if not self._followed or not changes:
            return super().account(revision)
        past = sum(map(self._is_past, changes))
        return (
            f"{self._followed[1]} {median(changes):+.1%} against good, worse by more than "
            f"{100 * self._threshold:g}% in {past} of {len(changes)} runs"
        )

    def no_difference(self) -> str:
        return f"--bad {self._bad.short} is not clearly bad: {self.account(self._bad)}"

    def _fine_enough(
        self, figures: dict[tuple[TestKey, MetricKey], float]
    ) -> dict[tuple[TestKey, MetricKey], float]:
        """Those that rounding alone cannot take past the threshold, and by how much it can."""
        if self._metric_filter.name == DURATION:
            return dict.fromkeys(figures, 0.0)
        found = {}
        for one, value in figures.items():
            step = last_digit([v for (_, f), v in figures.items() if f.name == one[1].name])
            if step <= self._threshold * abs(value):
                found[one] = step / abs(value)
        if not found:
            (_, figure), value = next(iter(figures.items()))
            raise UsageError(
                f"--threshold: {figure} is {value:g} {figure.unit}, which has too few digits "
                f"to show {100 * self._threshold:g}%. Choose another --measurement or --size"
            )
        return found

    def _is_past(self, change: float) -> bool:
        assert self._followed
        return _worse(self._followed[1], change) > self._threshold

    def _pair(self, revision: Revision, turn: int) -> list[dict[tuple[TestKey, MetricKey], float]]:
        """The good commit's figures and this one's, which goes first when it has to be built."""
        order = (self._good, revision) if turn % 2 else (revision, self._good)
        measured = {one: self._measure(one) for one in order}
        return [measured[self._good], measured[revision]]

    def _measure(self, revision: Revision) -> dict[tuple[TestKey, MetricKey], float]:
        for _ in range(_TRIES):
            trial = self._run(revision)
            problem, figures = self._note(trial, self._keys), self._figures(trial)
            if not problem and self._followed and self._followed in figures:
                figure = self._followed[1]
                self._trials.tell(trial, f"{figure}: {figures[self._followed]:g} {figure.unit}")
                return figures
            if not problem and figures and not self._followed:
                self._trials.tell(trial, f"{len(figures)} figures")
                return figures
            problem = problem or f"no {self._followed[1] if self._followed else 'figures'}"
            self._trials.tell(trial, problem)
        raise self._give_up(trial, f"cannot be measured: {problem}")

    def _figures(self, trial: Trial) -> dict[tuple[TestKey, MetricKey], float]:
        cases = ((key, trial.cases[key]) for key in self._keys if key in trial.cases)
        return {(key, f): v for key, case in cases for f, v in self._metric_filter.of(case).items()}


def _change(old: float, new: float) -> float:
    if old == 0:
        return math.copysign(math.inf, new) if new else 0.0
    return (new - old) / abs(old)


def _worse(figure: MetricKey, change: float) -> float:
    return change if figure.better == "lower" else -change
