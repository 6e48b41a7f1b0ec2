"""The findings of `compare` that come from measurements: changed values, and lost metrics."""

import math
from collections.abc import Collection, Iterator, Sequence
from statistics import median

from fabci.analysis.baselines import SuiteBaseline
from fabci.analysis.findings import (
    BaselineOutcomes,
    ComparisonFinding,
    FindingKind,
    is_accepted,
    recent_runs,
)
from fabci.analysis.history.database import SuiteRun
from fabci.analysis.metrics import MetricKey
from fabci.analysis.statistics import Samples, may_be_worse, metric_changes
from fabci.config.settings import Settings
from fabci.model.results import Better, Case, MetricChange, Outcome, TrendPoint
from fabci.model.text import plural
from fabci.reports.summary import describe_change

_MetricId = tuple[str, int | None, str, Better]
_Trends = dict[tuple[str, _MetricId], list[TrendPoint]]


def metric_findings(
    settings: Settings, pairs: Sequence[SuiteBaseline], accept: Sequence[str]
) -> list[ComparisonFinding]:
    """Return a finding for each passed case that has measurements.

    All are judged together, because every added comparison is another chance of a false alarm.
    """
    runs = settings.history.runs
    samples: list[Samples] = []
    owners: list[tuple[SuiteBaseline, Case, list[list[TrendPoint]]]] = []
    for pair in (pair for pair in pairs if pair.earlier):
        cases = [case for shard in pair.current for case in shard.cases() if _has_metrics(case)]
        trends = _trends(pair, {case.name for case in cases}, runs) if cases else {}
        for case in cases:
            owners.append((pair, case, case_trends := []))
            for metric, value in _metric_values(case).items():
                case_trends.append(trend := trends.get((case.name, metric), [])[::-1])
                before = [point.value for point in trend]
                samples.append(Samples(*metric, before, [value], f"{pair.name}: {case.name}"))
    judged = iter(metric_changes(samples, settings.performance) if samples else ())
    has_older_runs = {pair for pair in pairs if len(recent_runs(pair, runs)) < len(pair.earlier)}
    findings = []
    for pair, case, case_trends in owners:
        found = [next(judged) for _ in case_trends]
        for change, trend in zip(found, case_trends, strict=True):
            change.trend = trend
        kind, detail = _verdict(found, settings.performance.tolerance)
        if kind in (FindingKind.UNKNOWN, FindingKind.DOUBTFUL) and pair in has_older_runs:
            detail += f" (history.runs takes only the last {plural(runs, 'run')})"
        if kind in (FindingKind.WORSE, FindingKind.DOUBTFUL) and is_accepted(
            accept, pair, case.name
        ):
            kind = FindingKind.ACCEPTED
        findings.append(ComparisonFinding(kind, pair.name, case.name, detail, case, found))
    return findings


def no_longer_measured(
    pair: SuiteBaseline, expected: BaselineOutcomes, runs: int, accept: Sequence[str]
) -> Iterator[ComparisonFinding]:
    """Report each test that passes without a metric that all of its baseline's passes have."""

    def passes(run: SuiteRun) -> Iterator[Case]:
        cases = run.cases_named(expected.benchmarks) if expected.benchmarks else ()
        return (one for one in cases if one.outcome is Outcome.PASSED)

    # Filtered runs can fill all of `history.runs`, so the runs that gave the outcomes count too.
    used = [run for run in expected.used if run.hardware == pair.first.hardware]
    entries = dict.fromkeys([*_on_same_hardware(pair, runs), *used])
    always_measured: dict[str, list[_MetricId]] = {}
    for case in (case for run in entries for case in passes(run)):
        had = _metric_values(case)
        always_measured[case.name] = [
            metric for metric in always_measured.get(case.name, had) if metric in had
        ]
    for case in (case for shard in pair.current for case in passes(shard)):
        has = _metric_values(case)
        if lost := [metric for metric in always_measured.get(case.name, ()) if metric not in has]:
            kind = (
                FindingKind.ACCEPTED if is_accepted(accept, pair, case.name) else FindingKind.LOST
            )
            more = f" and {len(lost) - 1} more" * (len(lost) > 1)
            detail = f"it passes, but no longer measures {MetricKey(*lost[0], 0)}{more}"
            yield ComparisonFinding(kind, pair.name, case.name, detail, case)


def _on_same_hardware(pair: SuiteBaseline, runs: int) -> list[SuiteRun]:
    return [one for one in recent_runs(pair, runs) if one.hardware == pair.first.hardware]


def _has_metrics(case: Case) -> bool:
    return bool(case.measurements) and case.outcome is Outcome.PASSED and bool(_metric_values(case))


def _metric_values(case: Case) -> dict[_MetricId, float]:
    """Return the median of each metric, as repeats within a run do not show how runs differ."""
    values: dict[_MetricId, list[float]] = {}
    for one in (one for one in case.measurements if math.isfinite(one.value)):
        values.setdefault((one.name, one.size, one.unit, one.better), []).append(one.value)
    return {metric: median(repeats) for metric, repeats in values.items()}


def _trends(pair: SuiteBaseline, names: Collection[str], runs: int) -> _Trends:
    """Return the earlier values of each test's metrics on the same hardware, latest first."""
    trends: _Trends = {}
    for run in _on_same_hardware(pair, runs):
        for case in filter(_has_metrics, run.cases_named(names)):
            for metric, value in _metric_values(case).items():
                if len(trend := trends.setdefault((case.name, metric), [])) < runs:
                    trend.append(TrendPoint(run.started, run.commit, value))
    return trends


def _verdict(found: Sequence[MetricChange], tolerance: float) -> tuple[FindingKind, str]:
    def with_verdict(verdict: str) -> list[MetricChange]:
        chosen = (one for one in found if one.verdict == verdict)
        return sorted(chosen, key=lambda one: -abs(one.change or 0))

    total = plural(len(found), "measurement")
    if worse := with_verdict("worse"):
        return (
            FindingKind.WORSE,
            f"{len(worse)} of {total}, most of all {describe_change(worse[0])}",
        )
    if doubtful := [one for one in with_verdict("unknown") if may_be_worse(one, tolerance)]:
        return (
            FindingKind.DOUBTFUL,
            f"{len(doubtful)} of {total}, most of all {describe_change(doubtful[0])}",
        )
    if unknown := with_verdict("unknown"):
        runs = plural(min(len(one.trend) for one in unknown), "run")
        return FindingKind.UNKNOWN, f"{len(unknown)} of {total}, with {runs} in the baseline"
    if better := with_verdict("better"):
        return (
            FindingKind.BETTER,
            f"{len(better)} of {total}, most of all {describe_change(better[0])}",
        )
    return FindingKind.SAME, total
