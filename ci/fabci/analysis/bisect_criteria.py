"""Decide whether one run of a bisection is bad: by the test's outcome, or by a measurement."""

import math
import time
from dataclasses import dataclass, field
from statistics import median

from fabci.analysis.bisect_search import MEASUREMENT_NOISE, TEST_NOISE, Untestable
from fabci.analysis.metrics import DURATION, MetricFilter, MetricKey
from fabci.analysis.revisions import Revision
from fabci.analysis.statistics import rounding_step
from fabci.analysis.trials import TestKey, Trial, TrialRunner, is_plain_skip, require_testable
from fabci.model.errors import FabciError, UsageError
from fabci.model.results import Outcome, Output
from fabci.reports.summary import first_line

_MOST_TRIES = 5
"""How often a test is run to get one pass, where a pass is needed to go on."""
_RUNS_TO_CHOOSE_METRIC = 5


@dataclass
class CommitEvidence:
    """What the runs at one commit showed."""

    started: float = field(default_factory=time.time)
    duration: float = 0.0
    runs: int = 0
    problems: list[str] = field(default_factory=list)
    changes: list[float] = field(default_factory=list)
    """For each measured run, the relative change against the good commit."""
    untestable: str = ""
    outputs: dict[bool, list[Output]] = field(default_factory=dict)
    """The output of the first run that passed (True), and of the first that did not (False)."""


class OutcomeCriterion:
    """A run is bad if the test does not pass."""

    noise = TEST_NOISE

    def __init__(
        self, trials: TrialRunner, test: str | None, good: Revision, bad: Revision
    ) -> None:
        self._trials, self._test, self._good, self._bad = trials, test, good, bad
        self._keys: list[TestKey] = []
        """The test's key in each cell in which it passes at the good commit."""
        self._is_gone_at_bad = False
        """If the bad commit lacks the test, the search is for the commit that removed it.

        Otherwise, a commit that lacks the test is skipped.
        """
        self.evidence: dict[Revision, CommitEvidence] = {}

    def begin(self) -> list[Trial]:
        """Run the good commit until the test passes, and return those runs."""
        trials: list[Trial] = []
        while not self._keys and len(trials) < _MOST_TRIES:
            trials.append(trial := self._run(self._good))
            cases = {key: trial.cases[key] for key in self._matching_keys(trial)}
            self._keys = [key for key, case in cases.items() if case.outcome is Outcome.PASSED]
            problem = self._record_run(trial, self._keys or list(cases))
            self._trials.log_progress(trial, problem or "passed")
            if all(map(is_plain_skip, cases.values())):
                break
        if not self._keys:
            raise FabciError(
                f"--good {self._good.short} is not good: {self.describe_runs(self._good)}"
            )
        return trials

    def fails(self, revision: Revision) -> bool:
        """Run the test once at a commit, and return whether that was bad. May raise Untestable."""
        trial = self._run(revision)
        if not trial.stopped_early and trial.cases.keys().isdisjoint(self._keys):
            self._is_gone_at_bad |= revision == self._bad
            if not self._is_gone_at_bad:
                raise self._skip(trial, "it does not have the test")
        problem = self._record_run(trial, self._keys)
        self._trials.log_progress(trial, problem or "passed")
        return bool(problem)

    def describe_runs(self, revision: Revision) -> str:
        evidence = self.evidence[revision]
        if not evidence.problems:
            return f"passed {evidence.runs} of {evidence.runs} runs"
        return f"failed {len(evidence.problems)} of {evidence.runs} runs: {evidence.problems[0]}"

    def no_difference(self) -> str:
        """Return the error message for a bad commit that is no worse than the good one."""
        bad = f"--bad {self._bad.short}"
        if not self.evidence[self._bad].problems:
            return f"{bad} is not bad: {self.describe_runs(self._bad)}. Use --repeat for more runs"
        return (
            f"{bad} does not fail clearly more often than --good {self._good.short}\n"
            f"good {first_line(self.describe_runs(self._good))}\n"
            f"bad {first_line(self.describe_runs(self._bad))}"
        )

    def _matching_keys(self, trial: Trial) -> list[TestKey]:
        keys = [key for key in trial.cases if self._test in (None, key[0])]
        if not keys and trial.stopped_early:
            self.evidence[self._good].outputs[False] = trial.outputs
            raise FabciError(f"--good {self._good.short} is not good: {trial.suite_reason}")
        if not keys:
            raise self._trials.no_such_test(trial, self._test or "")
        if len(names := sorted({name for name, _ in keys})) > 1:
            raise UsageError(f'--test is required: there are {len(names)}, such as "{names[0]}"')
        return keys

    def _run(self, revision: Revision) -> Trial:
        evidence = self.evidence.setdefault(revision, CommitEvidence())
        trial = self._trials.run(revision, self._trials.task.flags_for_test(self._test))
        evidence.duration += trial.duration
        if trial.untestable:
            raise self._skip(trial, trial.untestable)
        return trial

    def _skip(self, trial: Trial, reason: str) -> Untestable:
        self._trials.log_progress(trial, reason)
        self.evidence[trial.revision].outputs[False] = trial.outputs
        return self._mark_untestable(trial, reason)

    def _mark_untestable(self, trial: Trial, reason: str) -> Untestable:
        """Return the exception that skips a commit. For --good or --bad, raise an error instead."""
        self.evidence[trial.revision].untestable = trial.untestable = reason
        if trial.revision in (self._good, self._bad):
            require_testable(trial, "--good" if trial.revision == self._good else "--bad")
        return Untestable()

    def _record_run(self, trial: Trial, keys: list[TestKey]) -> str:
        """Add a run to its commit's evidence. Return why the test did not pass, or ""."""
        problem = next(filter(None, map(trial.problem_of, keys)), "")
        evidence = self.evidence[trial.revision]
        evidence.runs += 1
        evidence.problems += [problem] if problem else []
        evidence.outputs.setdefault(not problem, trial.outputs_of(*keys))
        return problem


class ThresholdCriterion(OutcomeCriterion):
    """A run is bad if a measurement is worse than at the good commit by more than a threshold.

    Each run is paired with a fresh run of the good commit, so that a drift in the machine's speed
    cancels out.
    """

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
        self._metric: tuple[TestKey, MetricKey] | None = None

    def begin(self) -> list[Trial]:
        """Choose the metric to follow: the one that is most reliably worse at the bad commit."""
        first = super().begin()[-1]
        self._metric_filter.check(first.cases[key] for key in self._keys)
        if not (values := self._values(first)):
            raise UsageError(
                f"--threshold: the test measures nothing. --measurement {DURATION} uses its time"
            )
        rounding = self._precise_metrics(values)
        if len(rounding) > 1:
            pairs = [
                self._measure_pair(self._bad, number) for number in range(_RUNS_TO_CHOOSE_METRIC)
            ]

            def assured_slowdown(one: tuple[TestKey, MetricKey]) -> float:
                shared = [(old[one], new[one]) for old, new in pairs if one in old and one in new]
                worse = sorted(_slowdown(one[1], _change(*pair)) for pair in shared)
                return worse[1] - rounding[one] if len(worse) == len(pairs) else -math.inf

            self._metric = max(rounding, key=assured_slowdown)
        else:
            (self._metric,) = rounding
        return []

    def fails(self, revision: Revision) -> bool:
        assert self._metric
        evidence = self.evidence.setdefault(revision, CommitEvidence())
        old, new = self._measure_pair(revision, len(evidence.changes))
        evidence.changes.append(change := _change(old[self._metric], new[self._metric]))
        return self._exceeds_threshold(change)

    def describe_runs(self, revision: Revision) -> str:
        changes = self.evidence[revision].changes
        if not self._metric or not changes:
            return super().describe_runs(revision)
        past = sum(map(self._exceeds_threshold, changes))
        return (
            f"{self._metric[1]} {median(changes):+.1%} against good, worse by more than "
            f"{100 * self._threshold:g}% in {past} of {len(changes)} runs"
        )

    def no_difference(self) -> str:
        return f"--bad {self._bad.short} is not clearly bad: {self.describe_runs(self._bad)}"

    def _precise_metrics(
        self, values: dict[tuple[TestKey, MetricKey], float]
    ) -> dict[tuple[TestKey, MetricKey], float]:
        """Return the metrics that rounding alone cannot move past the threshold.

        Each comes with the relative change that rounding can cause.
        """
        if self._metric_filter.name == DURATION:
            return dict.fromkeys(values, 0.0)
        found = {}
        for one, value in values.items():
            step = rounding_step([v for (_, f), v in values.items() if f.name == one[1].name])
            if step <= self._threshold * abs(value):
                found[one] = step / abs(value)
        if not found:
            (_, metric), value = next(iter(values.items()))
            raise UsageError(
                f"--threshold: {metric} is {value:g} {metric.unit}, which has too few digits "
                f"to show {100 * self._threshold:g}%. Choose another --measurement or --size"
            )
        return found

    def _exceeds_threshold(self, change: float) -> bool:
        assert self._metric
        return _slowdown(self._metric[1], change) > self._threshold

    def _measure_pair(
        self, revision: Revision, number: int
    ) -> list[dict[tuple[TestKey, MetricKey], float]]:
        """Return the values of the good commit and of this one, measured in alternating order.

        This commit goes first in its first pair, when it has yet to be built.
        """
        order = (self._good, revision) if number % 2 else (revision, self._good)
        measured = {one: self._measure(one) for one in order}
        return [measured[self._good], measured[revision]]

    def _measure(self, revision: Revision) -> dict[tuple[TestKey, MetricKey], float]:
        for _ in range(_MOST_TRIES):
            trial = self._run(revision)
            problem, values = self._record_run(trial, self._keys), self._values(trial)
            if not problem and self._metric and self._metric in values:
                metric = self._metric[1]
                self._trials.log_progress(
                    trial, f"{metric}: {values[self._metric]:g} {metric.unit}"
                )
                return values
            if not problem and values and not self._metric:
                self._trials.log_progress(trial, f"{len(values)} measurements")
                return values
            problem = problem or f"no {self._metric[1] if self._metric else 'measurements'}"
            self._trials.log_progress(trial, problem)
        raise self._mark_untestable(trial, f"cannot be measured: {problem}")

    def _values(self, trial: Trial) -> dict[tuple[TestKey, MetricKey], float]:
        cases = ((key, trial.cases[key]) for key in self._keys if key in trial.cases)
        return {(key, f): v for key, case in cases for f, v in self._metric_filter.of(case).items()}


def _change(old: float, new: float) -> float:
    if old == 0:
        return math.copysign(math.inf, new) if new else 0.0
    return (new - old) / abs(old)


def _slowdown(metric: MetricKey, change: float) -> float:
    """Return a relative change with its sign set so that positive means worse."""
    return change if metric.better == "lower" else -change
