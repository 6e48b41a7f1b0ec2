"""A case's shifts as the JSON that assets/shifts.js reads."""

import math
from collections.abc import Sequence
from statistics import median

from fabci.model.results import Shift
from fabci.reports.html.budget import Budget
from fabci.reports.html.encoding import script_json

_MOST_RUNS = 60
_LEAST_BYTES = len(b'[0,"same",[],[],0.0,0.0,0.0,[]]')


def shifts_json(shifts: Sequence[Shift], budget: Budget) -> bytes | None:
    """Charges `budget`. Trends go first when room is short. None when nothing fits."""
    if len(shifts) * _LEAST_BYTES > budget.measurements:
        return None
    for trends in (True, False):
        data = _encoded(shifts, trends)
        if len(data) <= budget.measurements:
            budget.measurements -= len(data)
            return data
    budget.measurements //= 2  # or every later case would be encoded in vain too
    return None


def _encoded(shifts: Sequence[Shift], trends: bool) -> bytes:
    """[[[name, unit, better, rows], ...], [[started, commit], ...], whether trends are left out]"""
    runs: dict[tuple[float, str], int] = {}
    series: dict[tuple[str, str, str], list[object]] = {}
    for one in shifts:
        trend = [
            (runs.setdefault((point.started, point.commit), len(runs)), _short(point.value))
            for point in (one.trend[-_MOST_RUNS:] if trends else ())
            if math.isfinite(point.value)
        ]
        sides = _spread(one.before), _spread(one.after)
        row = one.size, one.verdict, *sides, *map(_short, (one.change, one.low, one.high)), trend
        series.setdefault((one.name, one.unit, one.better), []).append(row)
    left_out = not trends and any(one.trend for one in shifts)
    return script_json(([(*key, rows) for key, rows in series.items()], list(runs), int(left_out)))


def _spread(values: Sequence[float]) -> list[float | None]:
    """[median, least, most, how many]"""
    found = [value for value in values if math.isfinite(value)]
    return [*map(_short, (median(found), min(found), max(found))), len(found)] if found else []


def _short(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.6g}")
