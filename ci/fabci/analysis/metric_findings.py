"""How the measurements of a report differ from those of its baseline's runs."""

import math
from collections.abc import Collection, Iterator, Sequence
from statistics import median

from fabci.analysis.baselines import SuiteBaseline
from fabci.analysis.findings import (
    BaselineOutcomes,
    ComparisonFinding,
    FindingKind,
    is_accepted,
    recent,
)
from fabci.analysis.history.database import SuiteRun
from fabci.analysis.metrics import MetricKey
from fabci.analysis.statistics import Samples, may_be_worse, metric_changes
from fabci.config.settings import Settings
from fabci.logs.registry import plural
from fabci.model.results import Better, Case, Outcome, Point, Shift
from fabci.reports.summary import describe_change

_MetricId = tuple[str, int | None, str, Better]
_Trends = dict[tuple[str, _MetricId], list[Point]]


def measured(
    settings: Settings, pairs: Sequence[SuiteBaseline], accept: Sequence[str]
) -> list[ComparisonFinding]:
    """All are judged together, since many comparisons give many chances of a false alarm."""
    runs = settings.history.runs
    samples: list[Samples] = []
    owners: list[tuple[SuiteBaseline, Case, list[list[Point]]]] = []
    for pair in (pair for pair in pairs if pair.before):
        cases = [case for shard in pair.now for case in shard.cases() if _has_figures(case)]
        trends = _trends(pair, {case.name for case in cases}, runs) if cases else {}
        for case in cases:
            owners.append((pair, case, its := []))
            for figure, value in _figures(case).items():
                its.append(trend := trends.get((case.name, figure), [])[::-1])
                before = [point.value for point in trend]
                samples.append(Samples(*figure, before, [value], f"{pair.name}: {case.name}"))
    judged = iter(metric_changes(samples, settings.performance) if samples else ())
    has_older_runs = {pair for pair in pairs if len(recent(pair, runs)) < len(pair.before)}
    findings = []
    for pair, case, its in owners:
        found = [next(judged) for _ in its]
        for shift, trend in zip(found, its, strict=True):
            shift.trend = trend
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
    """The passes that lack a figure which each of their passes in the baseline has."""

    def passes(entry: SuiteRun) -> Iterator[Case]:
        cases = entry.cases_named(expected.benchmarks) if expected.benchmarks else ()
        return (one for one in cases if one.outcome is Outcome.PASSED)

    # Filtered runs can fill all of `history.runs`, so the runs that gave the outcomes count too.
    used = [entry for entry in expected.used if entry.hardware == pair.first.hardware]
    entries = dict.fromkeys([*_on_same_hardware(pair, runs), *used])
    usual: dict[str, list[_MetricId]] = {}
    for case in (case for entry in entries for case in passes(entry)):
        had = _figures(case)
        usual[case.name] = [figure for figure in usual.get(case.name, had) if figure in had]
    for case in (case for shard in pair.now for case in passes(shard)):
        has = _figures(case)
        if lost := [figure for figure in usual.get(case.name, ()) if figure not in has]:
            kind = (
                FindingKind.ACCEPTED if is_accepted(accept, pair, case.name) else FindingKind.LOST
            )
            more = f" and {len(lost) - 1} more" * (len(lost) > 1)
            detail = f"it passes, but no longer measures {MetricKey(*lost[0], 0)}{more}"
            yield ComparisonFinding(kind, pair.name, case.name, detail, case)


def _on_same_hardware(pair: SuiteBaseline, runs: int) -> list[SuiteRun]:
    return [one for one in recent(pair, runs) if one.hardware == pair.first.hardware]


def _has_figures(case: Case) -> bool:
    return bool(case.measurements) and case.outcome is Outcome.PASSED and bool(_figures(case))


def _figures(case: Case) -> dict[_MetricId, float]:
    """One value for each: repeats within a run do not show how runs differ."""
    values: dict[_MetricId, list[float]] = {}
    for one in (one for one in case.measurements if math.isfinite(one.value)):
        values.setdefault((one.name, one.size, one.unit, one.better), []).append(one.value)
    return {figure: median(all_of_it) for figure, all_of_it in values.items()}


def _trends(pair: SuiteBaseline, names: Collection[str], runs: int) -> _Trends:
    """The latest first."""
    trends: _Trends = {}
    for entry in _on_same_hardware(pair, runs):
        for case in filter(_has_figures, entry.cases_named(names)):
            for figure, value in _figures(case).items():
                if len(trend := trends.setdefault((case.name, figure), [])) < runs:
                    trend.append(Point(entry.started, entry.commit, value))
    return trends


def _verdict(found: Sequence[Shift], tolerance: float) -> tuple[FindingKind, str]:
    def those(verdict: str) -> list[Shift]:
        chosen = (one for one in found if one.verdict == verdict)
        return sorted(chosen, key=lambda one: -abs(one.change or 0))

    every = plural(len(found), "measurement")
    if worse := those("worse"):
        return (
            FindingKind.WORSE,
            f"{len(worse)} of {every}, most of all {describe_change(worse[0])}",
        )
    if doubtful := [one for one in those("unknown") if may_be_worse(one, tolerance)]:
        return (
            FindingKind.DOUBTFUL,
            f"{len(doubtful)} of {every}, most of all {describe_change(doubtful[0])}",
        )
    if unknown := those("unknown"):
        runs = plural(min(len(one.trend) for one in unknown), "run")
        return FindingKind.UNKNOWN, f"{len(unknown)} of {every}, with {runs} in the baseline"
    if better := those("better"):
        return (
            FindingKind.BETTER,
            f"{len(better)} of {every}, most of all {describe_change(better[0])}",
        )
    return FindingKind.SAME, every
