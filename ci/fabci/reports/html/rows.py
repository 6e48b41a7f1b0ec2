"""One case as the JSON array that assets/report.js reads: [brief, details, measurements].

A comparison's shifts follow. All but the brief are null when the budget had no room for them.
"""

import math

from msgspec.structs import replace

from fabci.model.results import Case, Output
from fabci.reports.html.budget import Budget
from fabci.reports.html.encoding import script_json
from fabci.reports.html.metric_changes import shifts_json

_LONGEST_LABEL = 4_000
_LONGEST_TEXT = 40_000
_NOTHING, _LEFT_OUT = b"[]", b"null"
_FRAME = len(b"[,null,null,null],")


def case_row(suite_index: int, case: Case, budget: Budget) -> bytes | None:
    """Charges `budget`. None when even the name and reason do not fit."""
    brief = script_json(
        (
            suite_index,
            case.outcome,
            _clip(case.name, _LONGEST_LABEL),
            _clip(case.reason, _LONGEST_LABEL),
            case.started,
            case.duration,
            int(case.infrastructure),
            _clip(case.known_failure, _LONGEST_LABEL),
            *((int(case.flaky), len(case.earlier) + 1) if case.flaky or case.earlier else ()),
        )
    )
    cost = len(brief) + _FRAME
    if cost > budget.briefs:
        return None
    budget.briefs -= cost
    budget.cases -= 1
    details = _details(case, budget) if case.outputs or case.reproduce or case.earlier else _NOTHING
    measurements = _measurements(case, budget) if case.measurements else _NOTHING
    if case.shifts:
        shifts = shifts_json(case.shifts, budget) or _LEFT_OUT
        return b"[%b,%b,%b,%b]" % (brief, details, measurements, shifts)
    return b"[%b,%b,%b]" % (brief, details, measurements)


def _details(case: Case, budget: Budget) -> bytes:
    """[reproduce, outputs, whether log text was left out, each earlier attempt...]"""

    def encoded(outputs: list[list[Output]], left_out: int) -> bytes:
        earlier = [
            (one.outcome, _clip(one.reason, _LONGEST_LABEL), one.duration, its)
            for one, its in zip(case.earlier, outputs[1:], strict=True)
        ]
        return script_json((case.reproduce, outputs[0], left_out, *earlier))

    outputs = [attempt.outputs for attempt in (case, *case.earlier)]
    text = sum(map(_text_length, outputs))
    if text > _LONGEST_TEXT:
        outputs = [[_with_text(output, _LONGEST_TEXT) for output in its] for its in outputs]
        text = sum(map(_text_length, outputs))
    if text <= budget.text:
        data = encoded(outputs, 0)
        if len(data) <= budget.details:
            budget.details -= len(data)
            budget.text -= text
            return data
    if text:
        bare = [[replace(output, excerpt="", backtrace="") for output in its] for its in outputs]
        data = encoded(bare, 1)
        if len(data) <= budget.details:
            budget.details -= len(data)
            return data
    return _LEFT_OUT


def _measurements(case: Case, budget: Budget) -> bytes:
    """[[name, unit, better, [[size, value], ...]], ...]"""
    if len(case.measurements) * len(b"[0,0.0]") > budget.measurements:
        return _LEFT_OUT
    series: dict[tuple[str, str, str], list[tuple[int | None, float]]] = {}
    for one in case.measurements:
        if math.isfinite(one.value):
            series.setdefault((one.name, one.unit, one.better), []).append((one.size, one.value))
    data = script_json([(*key, points) for key, points in series.items()])
    if len(data) > budget.measurements:
        budget.measurements //= 2  # or every later case would be encoded in vain too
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
