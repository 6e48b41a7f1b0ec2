"""`ab`: run the same benchmarks on two builds in alternation, and report what has changed."""

import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from fabci.analysis.metrics import DURATION, MetricFilter, MetricKey
from fabci.analysis.revisions import Revision, TrialRepository
from fabci.analysis.statistics import Samples, may_be_worse, metric_changes
from fabci.analysis.trials import (
    Flags,
    TestKey,
    Trial,
    TrialRunner,
    TrialTask,
    is_plain_skip,
    require_testable,
)
from fabci.context.context import Context
from fabci.context.recorder import Recorder, open_suite
from fabci.model.errors import FabciError, UsageError
from fabci.model.results import COMPARISON, WHOLE_SUITE, Case, Change, MetricChange, Outcome, Output
from fabci.reports.summary import describe_change

_VERDICT_WORDS: dict[Change, str] = {
    "worse": "worse",
    "better": "better",
    "same": "the same",
    "unknown": "undecided",
}
_OPTIONS = ("--base", "--head")


@dataclass(frozen=True)
class AbRequest:
    """The flags of `ab`. A `head` of None is the working tree."""

    base: str
    head: str | None
    test: str | None
    filter: re.Pattern[str] | None
    rounds: int
    metric_filter: MetricFilter

    def selection_flags(self, task: TrialTask) -> Flags:
        return (
            task.flags_for_regex(self.filter.pattern)
            if self.filter
            else task.flags_for_test(self.test)
        )

    def selects(self, name: str) -> bool:
        return bool(self.filter.search(name)) if self.filter else self.test in (None, name)


@dataclass
class _Benchmark:
    """What has been collected for one test in one cell."""

    name: str
    outputs: list[Output] = field(default_factory=list)
    duration: float = 0.0
    rounds: list[list[dict[MetricKey, float]]] = field(default_factory=list)
    """For each finished round, the values of the base and those of the head."""
    error: str = ""
    skip: str = ""

    def samples(self) -> Iterator[Samples]:
        """Yield each metric's values, from the rounds in which both sides measured it."""
        for one in dict.fromkeys(f for pair in self.rounds for side in pair for f in side):
            pairs = [(old[one], new[one]) for old, new in self.rounds if one in old and one in new]
            before, after = [old for old, _ in pairs], [new for _, new in pairs]
            yield Samples(one.name, one.size, one.unit, one.better, before, after, self.name)


def compare(
    context: Context, repository: TrialRepository, task: TrialTask, request: AbRequest
) -> None:
    """Run the comparison and record it as a suite, with a case for each benchmark."""
    base = repository.resolve(request.base)
    head = repository.resolve(request.head) if request.head else repository.working_tree()
    if context.dry_run or not base or not head:
        context.console.say(
            f"# a warm-up, then {request.rounds} rounds of each test, in the order ABBA"
        )
        for revision, ref in ((base, request.base), (head, request.head)):
            named = revision or Revision(repository.location, ref or "")
            context.console.say(task.command(context, named, request.selection_flags(task)))
        return
    properties = {"before": base.short, "after": head.short, "task": task.name}
    name = f"ab({task.label(request.filter.pattern if request.filter else request.test)})"
    with open_suite(
        context, name, properties | {"rounds": str(request.rounds)}, kind=COMPARISON
    ) as recorder:
        recorder.note_hosts()
        _AbRun(
            context, recorder, TrialRunner(context, task, recorder.logs), request, (base, head)
        ).run()


class _AbRun:
    """One comparison in progress: a warm-up of each side, and then the measured rounds."""

    def __init__(
        self,
        context: Context,
        recorder: Recorder,
        trials: TrialRunner,
        request: AbRequest,
        sides: Sequence[Revision],
    ) -> None:
        self._context, self._recorder, self._trials = context, recorder, trials
        self._request, self._sides = request, sides
        self._tests: dict[TestKey, _Benchmark] = {}
        self._started = time.time()

    def run(self) -> None:
        self._warm_up()
        try:
            for number in range(self._request.rounds):
                for name in dict.fromkeys(name for name, _ in self._tests):
                    self._round(number, name)
        finally:  # what was measured before a signal or the loss of a host still counts
            cases = self._report()
        if undecided := sum(c.outcome is Outcome.SKIPPED and bool(c.shifts) for c in cases):
            reason = f"not enough data for {undecided} of {len(cases)} tests. Raise --rounds"
            reproduce = self._reproduce(rounds=3 * self._request.rounds)
            self._recorder.add(
                Case(WHOLE_SUITE, Outcome.ERROR, reason, time.time(), reproduce=reproduce)
            )

    def _warm_up(self) -> None:
        """Build both sides and find the benchmarks. What this run measures is not used."""
        request, pair = self._request, []
        for side, option in zip(self._sides, _OPTIONS, strict=True):
            pair.append(trial := self._trials.run(side, request.selection_flags(self._trials.task)))
            self._trials.log_progress(trial, trial.untestable or f"warm-up of {option[2:]}")
            if trial.untestable and not trial.is_usage_error:
                began, took = trial.started, trial.duration
                name = f"{option[2:]}: {side}"
                self._recorder.add(
                    Case(name, Outcome.ERROR, trial.untestable, began, took, trial.outputs)
                )
            require_testable(trial, option)
        keys = list(
            dict.fromkeys(key for one in pair for key in one.cases if request.selects(key[0]))
        )
        if not keys:
            raise self._no_tests_error(pair[0])
        request.metric_filter.check(
            one.cases[key] for one in pair for key in keys if key in one.cases
        )
        cells = Counter(name for name, _ in keys)
        for key in keys:
            test = _Benchmark(key[0] if cells[key[0]] == 1 else f"{key[0]} ({key[1]})")
            cases = [one.cases[key] for one in pair if key in one.cases]
            if len(cases) == 2 and all(map(is_plain_skip, cases)):
                test.skip = f"skipped on both sides: {cases[0].reason}"
            elif _is_new(key, *pair):
                test.skip = "only the head runs it"
            else:
                self._collect_values(test, key, pair)
            is_benchmark = any(request.metric_filter.of(c) or c.outcome.bad for c in cases)
            if request.test or request.filter or is_benchmark or len(keys) == 1:
                self._tests[key] = test
        if not self._tests:
            raise FabciError(
                f"no test measures anything. --measurement {DURATION} uses their run times"
            )

    def _no_tests_error(self, trial: Trial) -> FabciError:
        if trial.stopped_early:
            return FabciError(f"--base {trial.revision.short}: {trial.suite_reason}")
        if self._request.test:
            return self._trials.no_such_test(trial, self._request.test)
        chosen = self._request.filter
        return UsageError(
            f'no test matches "{chosen.pattern}"' if chosen else "no test is selected"
        )

    def _round(self, number: int, name: str) -> None:
        """Run one test on both sides. Their order alternates, so that a drift favours neither."""
        tests = {k: t for k, t in self._tests.items() if k[0] == name and not (t.error or t.skip)}
        if not tests:
            return
        trials = {}
        for index in (1, 0) if number % 2 else (0, 1):
            trial = trials[index] = self._trials.run(
                self._sides[index], self._trials.task.flags_for_test(name)
            )
            problem = next(filter(None, map(trial.problem_of, tests)), "")
            what = f"round {number + 1} of {self._request.rounds}, {_OPTIONS[index][2:]}: {name}"
            self._trials.log_progress(trial, f"{what}: {problem}" if problem else what)
        for key, test in tests.items():
            if values := self._collect_values(test, key, [trials[0], trials[1]]):
                test.rounds.append(values)

    def _collect_values(
        self, test: _Benchmark, key: TestKey, pair: Sequence[Trial]
    ) -> list[dict[MetricKey, float]]:
        """Return the values of both sides, or end the test with an error and return []."""
        found, test.outputs = [], []
        for trial, option in zip(pair, _OPTIONS, strict=True):
            side, problem = option[2:], trial.problem_of(key)
            found.append({} if problem else self._request.metric_filter.of(trial.cases[key]))
            test.duration += trial.cases[key].duration if key in trial.cases else 0
            test.outputs += [replace(o, role=f"{side} {o.role}") for o in trial.outputs_of(key)]
            if not found[-1]:
                test.error = test.error or f"{side}: {problem or 'it measured nothing'}"
        if not test.error and (lost := [one for one in found[0] if one not in found[1]]):
            more = f" and {len(lost) - 1} more" * (len(lost) > 1)
            test.error = f"head: it did not measure {lost[0]}{more}"
        return [] if test.error else found

    def _report(self) -> list[Case]:
        """Record a case for each benchmark. All are judged together, to limit false alarms."""
        tests = self._tests.values()
        samples = [[] if test.error else list(test.samples()) for test in tests]
        everything = [one for own in samples for one in own]
        options = self._context.settings.performance
        judged = iter(metric_changes(everything, options, paired=True))
        cases = []
        for ((name, _), test), own in zip(self._tests.items(), samples, strict=True):
            found = [next(judged) for _ in own]
            verdict = _verdict(test, found, options.tolerance)
            case = Case(test.name, *verdict, self._started, round(test.duration, 3))
            case.outputs, case.shifts = test.outputs, found
            case.reproduce = self._reproduce(test=name, filter=None) if case.outcome.bad else ""
            cases.append(self._recorder.add(case))
            # The final summary lists only failures, so a pass is printed here.
            if case.outcome is Outcome.PASSED:
                self._context.console.say(f"{case.name}: {case.reason}")
        return cases

    def _reproduce(self, **changes: object) -> str:
        base, head = self._sides
        return self._context.reproduce(base=base.sha, head=head.sha or None, **changes)


def _is_new(key: TestKey, base: Trial, head: Trial) -> bool:
    """Return whether the test passes at the head, and the base lacks or skips it."""
    is_absent = is_plain_skip(base.cases[key]) if key in base.cases else not base.stopped_early
    return is_absent and not head.problem_of(key)


def _verdict(
    test: _Benchmark, found: Sequence[MetricChange], tolerance: float
) -> tuple[Outcome, str]:
    if test.error:
        return Outcome.ERROR, test.error
    counts = Counter(change.verdict for change in found)
    if test.skip or not found:
        return Outcome.SKIPPED, test.skip or "not enough data: no round was finished"
    totals = ", ".join(f"{counts[v]} {word}" for v, word in _VERDICT_WORDS.items() if counts[v])
    shown = next(verdict for verdict in _VERDICT_WORDS if counts[verdict])
    chosen = [s for s in found if s.verdict == shown]
    doubtful = [s for s in found if may_be_worse(s, tolerance)]
    if doubtful and shown != "worse":
        shown, chosen = "unknown", doubtful
    largest = max(chosen, key=lambda s: abs(s.change or 0))
    outcome = {"worse": Outcome.FAILED, "unknown": Outcome.SKIPPED}.get(shown, Outcome.PASSED)
    return outcome, f"{describe_change(largest)}; of {len(found)} measurements, {totals}"
