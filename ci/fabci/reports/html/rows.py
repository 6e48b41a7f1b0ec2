"""One case as the JSON array that assets/report.js reads: [brief, details, measurements].

The last two are null when the budget had no room for them.
"""

import math

from msgspec.structs import replace

from fabci.model.results import Case, Output
from fabci.reports.html.budget import Budget
from fabci.reports.html.encoding import script_json

_LONGEST_LABEL = 4_000
_LONGEST_TEXT = 40_000
_NOTHING, _LEFT_OUT = b"[]", b"null"
_FRAME = len(b"[,null,null],")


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
        )
    )
    cost = len(brief) + _FRAME
    if cost > budget.briefs:
        return None
    budget.briefs -= cost
    budget.cases -= 1
    details = _details(case, budget) if case.outputs or case.reproduce else _NOTHING
    measurements = _measurements(case, budget) if case.measurements else _NOTHING
    return b"[%b,%b,%b]" % (brief, details, measurements)


def _details(case: Case, budget: Budget) -> bytes:
    """[reproduce, outputs, whether log text was left out]"""
    outputs = case.outputs
    text = _text_length(outputs)
    if text > _LONGEST_TEXT:
        outputs = [_with_text(output, _LONGEST_TEXT) for output in outputs]
        text = _text_length(outputs)
    if text <= budget.text:
        data = script_json((case.reproduce, outputs, 0))
        if len(data) <= budget.details:
            budget.details -= len(data)
            budget.text -= text
            return data
    if text:
        bare = [replace(output, excerpt="", backtrace="") for output in outputs]
        data = script_json((case.reproduce, bare, 1))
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
