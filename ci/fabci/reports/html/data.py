"""Choose what the page embeds within its size limit, and encode it as one JSON object.

assets/report.js reads the object, and must agree with the layouts that are described here.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median

import msgspec
from msgspec.structs import replace

from fabci.model.results import Case, MetricChange, Outcome, Output, Suite, Tally, tally
from fabci.reports.counts import Role, added_up, role_of, tallies_of
from fabci.reports.failures import Failure
from fabci.reports.grid import CellResult, Grid
from fabci.reports.heat_map import heat_map
from fabci.reports.html.history import history_rows
from fabci.reports.recent_runs import RecentRuns
from fabci.results.axes import label


@dataclass
class PageBudget:
    """How much more the page may embed. The limits in bytes keep the file under 30 MB.

    Each kind of content has its own limit, so that long logs cannot crowd out names.
    """

    cases: int = 50_000
    briefs: int = 9_000_000
    """Bytes of names, reasons and times."""
    details: int = 16_000_000
    """Bytes of commands, links and log text."""
    text: int = 11_000_000
    """Characters of log text. It runs out before `details`, which leaves room for links."""
    measurements: int = 3_000_000
    """Bytes of measurements and their comparisons."""

    def take_share(self, suites: int) -> "PageBudget":
        """Remove and return an equal share, rounded up, for one of this many suites."""
        share = {name: -(-left // suites) for name, left in vars(self).items()}
        for name, amount in share.items():
            setattr(self, name, getattr(self, name) - amount)
        return PageBudget(**share)

    def give_back(self, unused: "PageBudget") -> None:
        for name, amount in vars(unused).items():
            setattr(self, name, getattr(self, name) + amount)


_ROWS_PER_CHUNK = 200
_MOST_HEAT_MAP_ROWS = 50
_BAD = (Outcome.FAILED, Outcome.ERROR)

# The groups of cases, most important first. Each has a function that gives the most cases that a
# suite can have in the group, and one that says whether a case belongs to it.
_PRIORITIES: tuple[tuple[Callable[[Tally], int], Callable[[Case], bool]], ...] = (
    (lambda counts: counts.bad, lambda case: case.outcome in _BAD),
    (
        lambda counts: counts.known_failures + counts.flaky,
        lambda case: bool(case.known_failure or case.flaky) and case.outcome not in _BAD,
    ),
    (
        lambda counts: counts.total - counts.bad,
        lambda case: not (case.known_failure or case.flaky) and case.outcome not in _BAD,
    ),
)


_HISTORY_BYTES = 1_200_000
_CaseKey = tuple[int, int]
"""A suite's index, and a case's position among the failures of that suite."""


def render_data(
    suites: Sequence[Suite], failures: Sequence[Failure], recent: RecentRuns
) -> Iterator[bytes]:
    """Yield the JSON object, with its suites, grid, groups, history and cases, in chunks."""
    grid, tallies = Grid(suites), [tally(suite.cases) for suite in suites]
    cells = {cell: number for number, cell in enumerate(grid.cells)}

    def cell_number(suite: Suite, case: Case | None = None) -> int | None:
        return cells.get(grid.matrix.cell_of(suite, case))

    groups = {
        (member.suite, member.nth): number
        for number, failure in enumerate(failures)
        for member in failure.members
    }

    def placement(key: _CaseKey, case: Case) -> dict[str, object]:
        """Return what ties a case to hosts, a group of failures and a cell, where it has those."""
        suite = suites[key[0]]
        found = {
            "hosts": case.hosts or None,
            "group": groups.get(key) if case.outcome in _BAD else None,
            "cell": cell_number(suite, case) if case.axes else None,
            "role": Role.BUILD.value if case.name in suite.build_steps else None,
        }
        return {name: value for name, value in found.items() if value is not None}

    head = {
        "suites": [
            _describe(suite, counts)
            | {"cell": cell_number(suite), "outside": grid.outside.get(index)}
            for index, (suite, counts) in enumerate(zip(suites, tallies, strict=True))
        ],
        "cells": [{"name": label(cell), **vars(result)} for cell, result in grid.cells.items()],
        "grid": {
            "axes": grid.matrix.axes,
            "headings": grid.headings,
            "rows": [(name, [cells.get(cell or ()) for cell in row]) for name, row in grid.rows],
        },
        "groups": [{"rank": one.rank.name.lower(), "size": len(one.members)} for one in failures],
    }
    yield _script_json(head)[:-1] + b',"history":[%b],"cases":[' % _history(suites, recent)
    rows = _rows(suites, tallies, placement)
    separator = b""
    while chunk := b",".join(itertools.islice(rows, _ROWS_PER_CHUNK)):
        yield separator + chunk
        separator = b","
    yield b"]}"


def _history(suites: Sequence[Suite], recent: RecentRuns) -> bytes:
    """Encode the earlier runs of the suites that fit."""
    fitting, left = [], _HISTORY_BYTES
    for row in map(_script_json, history_rows(suites, recent)):
        if len(row) <= left:
            fitting.append(row)
            left -= len(row)
    return b",".join(fitting)


def _describe(suite: Suite, counts: Tally) -> dict[str, object]:
    links = heat_map(suite, _MOST_HEAT_MAP_ROWS)
    return {
        **({"heat_map": links} if links else {}),
        "name": suite.name,
        "host": suite.host,
        "kind": suite.kind,
        "properties": suite.properties,
        "role": role_of(suite).value,
        "result": CellResult.of(added_up(tallies_of(suite))),
        "counts": {
            "failed": counts.failed,
            "error": counts.errors,
            "passed": counts.passed,
            "skipped": counts.skipped,
        },
    }


def _rows(
    suites: Sequence[Suite], tallies: Sequence[Tally], placement: Callable[[_CaseKey, Case], object]
) -> Iterator[bytes]:
    """Yield the rows of the cases that fit, the most important first.

    Suites share the budget equally. Small ones go first, and leave what they do not use to large
    ones. A suite is read only as far as the last case that is wanted from it.
    """
    budget = PageBudget()
    for how_many, belongs in _PRIORITIES:
        queue = sorted((n, index) for index, n in enumerate(map(how_many, tallies)) if n)
        for position, (wanted, index) in enumerate(queue):
            share = budget.take_share(len(queue) - position)
            cases = filter(belongs, suites[index].cases)
            for nth, case in enumerate(itertools.islice(cases, min(wanted, share.cases))):
                row = _case_row(index, case, placement((index, nth), case), share)
                if row is None:
                    break
                yield row
            budget.give_back(share)


_LONGEST_LABEL = 4_000
_LONGEST_TEXT = 40_000
_NOTHING, _LEFT_OUT = b"[]", b"null"
_ROW_OVERHEAD = len(b"[,null,null,null],")


def _case_row(suite_index: int, case: Case, placement: object, budget: PageBudget) -> bytes | None:
    """Encode a case and charge `budget`. Return None if not even its name and reason fit.

    The row is [brief, details, measurements], followed by the metric changes if the case is from a
    comparison. Each part but the first is null if there was no room for it.
    """
    brief = _script_json(
        (
            suite_index,
            case.outcome,
            _clip(case.name, _LONGEST_LABEL),
            _clip(case.reason, _LONGEST_LABEL),
            case.started,
            case.duration,
            int(case.infrastructure),
            _clip(case.known_failure, _LONGEST_LABEL),
            placement,
            *((int(case.flaky), len(case.earlier) + 1) if case.flaky or case.earlier else ()),
        )
    )
    cost = len(brief) + _ROW_OVERHEAD
    if cost > budget.briefs:
        return None
    budget.briefs -= cost
    budget.cases -= 1
    details = _details(case, budget) if case.outputs or case.reproduce or case.earlier else _NOTHING
    measurements = _measurements(case, budget) if case.measurements else _NOTHING
    if case.shifts:
        changes = _metric_changes(case.shifts, budget) or _LEFT_OUT
        return b"[%b,%b,%b,%b]" % (brief, details, measurements, changes)
    return b"[%b,%b,%b]" % (brief, details, measurements)


def _details(case: Case, budget: PageBudget) -> bytes:
    """Encode [reproduce, outputs, whether log text was left out, each earlier attempt...]."""

    def encoded(outputs: list[list[Output]], left_out: int) -> bytes:
        earlier = [
            (one.outcome, _clip(one.reason, _LONGEST_LABEL), one.duration, own)
            for one, own in zip(case.earlier, outputs[1:], strict=True)
        ]
        return _script_json((case.reproduce, outputs[0], left_out, *earlier))

    outputs = [attempt.outputs for attempt in (case, *case.earlier)]
    text = sum(map(_text_length, outputs))
    if text > _LONGEST_TEXT:
        outputs = [[_with_text(output, _LONGEST_TEXT) for output in own] for own in outputs]
        text = sum(map(_text_length, outputs))
    if text <= budget.text:
        data = encoded(outputs, 0)
        if len(data) <= budget.details:
            budget.details -= len(data)
            budget.text -= text
            return data
    if text:
        bare = [[replace(output, excerpt="", backtrace="") for output in own] for own in outputs]
        data = encoded(bare, 1)
        if len(data) <= budget.details:
            budget.details -= len(data)
            return data
    return _LEFT_OUT


def _measurements(case: Case, budget: PageBudget) -> bytes:
    """Encode [[name, unit, better, [[size, value], ...]], ...]."""
    if len(case.measurements) * len(b"[0,0.0]") > budget.measurements:
        return _LEFT_OUT
    series: dict[tuple[str, str, str], list[tuple[int | None, float]]] = {}
    for one in case.measurements:
        if math.isfinite(one.value):
            series.setdefault((one.name, one.unit, one.better), []).append((one.size, one.value))
    data = _script_json([(*key, points) for key, points in series.items()])
    if len(data) > budget.measurements:
        budget.measurements //= 2  # so that later cases are rejected without being encoded
        return _LEFT_OUT
    budget.measurements -= len(data)
    return data


def _text_length(outputs: list[Output]) -> int:
    return sum([len(output.excerpt) + len(output.backtrace) for output in outputs])


def _with_text(output: Output, limit: int) -> Output:
    return replace(
        output, excerpt=_clip(output.excerpt, limit), backtrace=_clip(output.backtrace, limit)
    )


def _clip(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    gap = f"[... {len(text) - 2 * half:,} characters left out; see results.json ...]"
    return f"{text[:half]} {gap} {text[-half:]}"


_MOST_RUNS = 60
_LEAST_BYTES = len(b'[0,"same",[],[],0.0,0.0,0.0,[]]')


def _metric_changes(changes: Sequence[MetricChange], budget: PageBudget) -> bytes | None:
    """Encode the changes and charge `budget`, without trends if need be. Return None if too big."""
    if len(changes) * _LEAST_BYTES > budget.measurements:
        return None
    for trends in (True, False):
        data = _encode_changes(changes, trends)
        if len(data) <= budget.measurements:
            budget.measurements -= len(data)
            return data
    budget.measurements //= 2  # so that later cases are rejected without being encoded
    return None


def _encode_changes(changes: Sequence[MetricChange], trends: bool) -> bytes:
    """Encode [[[name, unit, better, rows], ...], [[started, commit], ...], trends left out]."""
    runs: dict[tuple[float, str], int] = {}
    series: dict[tuple[str, str, str], list[object]] = {}
    for one in changes:
        trend = [
            (runs.setdefault((point.started, point.commit), len(runs)), _rounded(point.value))
            for point in (one.trend[-_MOST_RUNS:] if trends else ())
            if math.isfinite(point.value)
        ]
        sides = _spread(one.before), _spread(one.after)
        row = one.size, one.verdict, *sides, *map(_rounded, (one.change, one.low, one.high)), trend
        series.setdefault((one.name, one.unit, one.better), []).append(row)
    left_out = not trends and any(one.trend for one in changes)
    return _script_json(([(*key, rows) for key, rows in series.items()], list(runs), int(left_out)))


def _spread(values: Sequence[float]) -> list[float | None]:
    """Return [median, minimum, maximum, count], or [] without any finite value."""
    found = [value for value in values if math.isfinite(value)]
    return [*map(_rounded, (median(found), min(found), max(found))), len(found)] if found else []


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.6g}")


_encode = msgspec.json.Encoder().encode


def _script_json(value: object) -> bytes:
    """Encode JSON for a script element. With `<` escaped, it cannot end it or open a comment."""
    try:
        data = _encode(value)
    except UnicodeEncodeError:  # a lone surrogate, as from a file name that is not UTF-8
        data = _encode(_encodable(msgspec.to_builtins(value)))
    return data.replace(b"<", b"\\u003c")


def _encodable(value: object) -> object:
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encodable(item) for item in value]
    return value
