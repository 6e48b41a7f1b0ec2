"""`bisect`: find the first bad commit, and report every commit that was tried.

bisect_criteria.py decides whether one run is bad, and bisect_search.py which commit to run next.
"""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass

from fabci.analysis.bisect_criteria import OutcomeCriterion, ThresholdCriterion
from fabci.analysis.bisect_search import BisectSearch, NoDifference
from fabci.analysis.metrics import MetricFilter
from fabci.analysis.revisions import CommitRange, Revision, TrialRepository
from fabci.analysis.trials import TrialRunner, TrialTask
from fabci.context.context import Context
from fabci.context.recorder import Recorder, open_suite
from fabci.model.errors import FabciError
from fabci.model.results import COMPARISON, Case, Outcome
from fabci.reports.summary import short_path

VERDICT = "first bad commit"
_MOST_NAMED = 50


@dataclass(frozen=True)
class BisectRequest:
    """The flags of `bisect`. With a `threshold`, it looks for a slowdown and not for a failure."""

    good: str
    bad: str
    test: str | None
    repeat: int
    first_parent: bool
    threshold: float | None
    metric_filter: MetricFilter


def bisect(
    context: Context, repository: TrialRepository, task: TrialTask, request: BisectRequest
) -> str | None:
    """Run the bisection. Return the hash of the first bad commit, or None if it is not just one."""
    good, bad = repository.resolve(request.good), repository.resolve(request.bad)
    if not good or not bad:
        context.console.say(f"# fetch the history of {repository}, and run {task.name} in it")
        return None
    span = repository.between(good, bad, first_parent=request.first_parent)
    if context.dry_run:
        _preview(context, task, request, span, good, bad)
        return None
    properties = {"before": good.short, "after": bad.short, "task": task.name}
    with open_suite(
        context, f"bisect({task.label(request.test)})", properties, kind=COMPARISON
    ) as recorder:
        recorder.note_hosts()
        context.console.note(f"   {_describe_range(span)}")
        trials = TrialRunner(context, task, recorder.logs)
        criterion = OutcomeCriterion(trials, request.test, good, bad)
        if request.threshold is not None:
            criterion = ThresholdCriterion(
                trials, request.test, good, bad, request.threshold, request.metric_filter
            )
        return _Bisection(context, recorder, repository, span, criterion, request).find()


def _describe_range(span: CommitRange) -> str:
    count = len(span.parents)
    return f"{count} commit{'s' * (count > 1)}, about {2 + math.ceil(math.log2(count))} builds"


def _preview(
    context: Context,
    task: TrialTask,
    request: BisectRequest,
    span: CommitRange,
    good: Revision,
    bad: Revision,
) -> None:
    context.console.say(f"# good: {good}\n# bad: {bad}\n# {_describe_range(span)}, and at each:")
    context.console.say(
        task.command(context, Revision(good.location, "COMMIT"), task.flags_for_test(request.test))
    )


class _Bisection:
    """Runs the search, and records its commits and its conclusion as cases."""

    def __init__(
        self,
        context: Context,
        recorder: Recorder,
        repository: TrialRepository,
        span: CommitRange,
        criterion: OutcomeCriterion,
        request: BisectRequest,
    ) -> None:
        self._context, self._recorder = context, recorder
        self._span, self._criterion = span, criterion
        self._revision = repository.revision
        self._search = BisectSearch(
            span,
            criterion.noise,
            lambda sha: criterion.fails(self._revision(sha)),
            request.repeat,
            reruns_good=request.threshold is None,
        )

    def find(self) -> str | None:
        probabilities = self._search.probabilities
        try:
            first_runs = self._criterion.begin()
            for trial in first_runs:
                probabilities.record(self._span.good, failed=trial is not first_runs[-1])
            found = self._search.run()
        except NoDifference:
            self._add_commits()
            raise FabciError(self._criterion.no_difference()) from None
        except BaseException:
            self._add_commits()
            self._record_progress()
            raise
        self._add_commits()
        if len(found) > 1:
            self._add(VERDICT, Outcome.FAILED, self._ambiguity(found))
            return None
        (culprit,) = map(self._revision, found)
        lines = [f"commit {culprit.sha}", f"Author: {culprit.author}", f"    {culprit.subject}"]
        lines += [self._criterion.describe_runs(culprit), *self._caveats()]
        self._add(f"{VERDICT}: {culprit}", Outcome.PASSED, "\n".join(lines))
        self._recorder.suite.properties["culprit"] = culprit.sha
        where = f"Report: {short_path(self._context.report.out.path)}/"
        self._context.console.say("\n".join(["The first bad commit is", *lines, where]))
        return culprit.sha

    def _add_commits(self) -> None:
        """Record a case for each commit that was tried.

        Finding bad commits is the purpose, so they pass. Only the conclusion can fail the report.
        """
        order = {sha: index for index, sha in enumerate(self._span.parents)}
        evidence = self._criterion.evidence
        for revision in sorted(evidence, key=lambda one: order.get(one.sha, -1)):
            known = evidence[revision]
            label = "skipped" if known.untestable else self._label(revision.sha)
            reason = known.untestable or (
                self._criterion.describe_runs(revision) if known.runs else "no run"
            )
            outcome = Outcome.PASSED if label in ("good", "bad") else Outcome.SKIPPED
            outputs = [one for _, shown in sorted(known.outputs.items()) for one in shown]
            took = round(known.duration, 3)
            self._recorder.add(
                Case(f"{label}: {revision}", outcome, reason, known.started, took, outputs)
            )

    def _label(self, sha: str) -> str:
        """Return "good", "bad" or "undecided" for a commit that was run."""
        search, probabilities = self._search, self._search.probabilities
        if not self._has_culprit or not probabilities.is_counted(sha):
            is_root = probabilities.count(sha) and sha not in (*self._span.parents, *search.dropped)
            return "good" if is_root and self._has_culprit else "undecided"
        chance = probabilities.chance_of_bad(sha)
        return "bad" if chance > 0.95 else "good" if chance < 0.05 else "undecided"

    @property
    def _has_culprit(self) -> bool:
        """Whether the runs so far show that some commit in the range is to blame."""
        return self._search.probabilities.chance_of_no_culprit < 0.03

    def _record_progress(self) -> None:
        """Record which commits are still candidates when the search is interrupted."""
        if self._has_culprit:
            found = self._search.probabilities.remaining()
            self._add(VERDICT, Outcome.SKIPPED, f"so far, {self._format_candidates(found)}")

    def _ambiguity(self, found: Mapping[str, float]) -> str:
        has_untestable = found.keys() & self._search.probabilities.skipped
        cause = (
            "some commits cannot be tested"
            if has_untestable
            else "more runs did not tell them apart"
        )
        return "\n".join([f"{cause}, so {self._format_candidates(found)}", *self._caveats()])

    def _format_candidates(self, found: Mapping[str, float]) -> str:
        skipped, named = self._search.probabilities.skipped, list(found)[:_MOST_NAMED]
        lines = [f"{self._revision(sha)}{' (skipped)' * (sha in skipped)}" for sha in named]
        lines += [f"and {len(found) - len(named)} more"] * (len(found) > len(named))
        return "\n".join([f"it is one of these {len(found)}:", *lines])

    def _caveats(self) -> list[str]:
        probabilities = self._search.probabilities
        good = [runs for sha, runs in probabilities.runs.items() if self._label(sha) == "good"]
        failed, total = sum(runs.failed for runs in good), sum(runs.total for runs in good)
        lines = [f"{failed} of {total} runs at good commits were bad too."] if failed else []
        return lines + [
            f"The branch from {root[:12]} was not searched: the test does not pass there."
            for root in self._search.dropped
        ]

    def _add(self, name: str, outcome: Outcome, reason: str) -> None:
        self._recorder.add(Case(name, outcome, reason, time.time()))
