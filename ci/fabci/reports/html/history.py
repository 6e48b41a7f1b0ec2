"""Encodes each case's earlier results for the page. assets/history.js reads them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from fabci.model.results import Case, Suite
from fabci.reports.recent_runs import MOST_RUNS, EarlierRun, RecentRuns


def history_rows(suites: Sequence[Suite], recent: RecentRuns) -> Iterator[tuple[object, ...]]:
    """Yield (suite index, runs, [(case name, results, series), ...]) for each suite."""
    indexes = {suite.name: index for index, suite in enumerate(suites)}
    for name, runs in recent.items():
        described = [(run.started, run.commit, run.branch, run.is_modified) for run in runs]
        yield indexes[name], described, list(_cases(runs))


def _cases(runs: Sequence[EarlierRun]) -> Iterator[tuple[object, ...]]:
    by_name: defaultdict[str, list[tuple[int, Case]]] = defaultdict(list)
    for number, run in enumerate(runs):
        for case in run.cases:
            by_name[case.name].append((number, case))
    for name, found in by_name.items():
        latest = found[-MOST_RUNS:]
        results = [
            (number, case.outcome, int(case.flaky), round(case.duration, 3), _reason(case))
            for number, case in latest
        ]
        yield name, results, _series(latest)


def _reason(case: Case) -> str:
    return case.reason if case.outcome.bad else ""


def _series(results: Sequence[tuple[int, Case]]) -> list[object]:
    """Return [(name, unit, size, [(run, value), ...]), ...]."""
    series: defaultdict[tuple[str, str, int | None], dict[int, float]] = defaultdict(dict)
    for number, case in results:
        for one in (one for one in case.measurements if math.isfinite(one.value)):
            series[one.name, one.unit, one.size].setdefault(number, float(f"{one.value:.6g}"))
    return [(*key, list(values.items())) for key, values in series.items()]
