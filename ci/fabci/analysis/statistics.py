"""Whether measurements have changed. docs/statistics.md gives the method and its limits."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from fabci.analysis.estimates import Column, Curve, Estimate
from fabci.config.performance import Performance
from fabci.model.results import Better, Change, Shift

_BAND = 3
"""The fewest sizes whose median outvotes a spike."""
_SPIKE = math.log(2)
"""A single value at a single size must move by this much more than its noise to be believed."""


@dataclass(frozen=True)
class Samples:
    """The values of one measurement, with the runs in the same order for all sizes."""

    name: str
    size: int | None
    unit: str
    better: Better
    before: Sequence[float]
    after: Sequence[float]
    benchmark: str = ""
    """Tells apart the measurements of several cases that have the same names."""


class _Measured:
    """A measurement on its scale: logarithms, or with a value of 0 or less, shares of before."""

    def __init__(self, samples: Samples, paired: bool) -> None:
        before, after = samples.before, samples.after
        paired = paired and len(before) == len(after)
        if paired:
            pairs = [p for p in zip(before, after, strict=True) if all(map(math.isfinite, p))]
            before, after = [p[0] for p in pairs], [p[1] for p in pairs]
        before, after = ([float(v) for v in side if math.isfinite(v)] for side in (before, after))
        self.shift = Shift(
            samples.name, samples.size, samples.unit, samples.better, "unknown", before, after
        )
        self.column: Column | None = None
        self.logarithmic, self.base = False, 0.0
        if not before or not after:
            return
        self.logarithmic, self.base = min(before + after) > 0, abs(median(before))
        step = last_digit(before + after)
        if self.base < step / 2:  # no share of it means anything
            self.base = 0.0
        scale = self.base or step
        sides = [
            [math.log(value) if self.logarithmic else value / scale for value in side]
            for side in (before, after)
        ]
        if len(before) == len(after) == 1:
            self.shift.change = self.share(sides[1][0] - sides[0][0]) if self.base else None
            return
        if paired:
            sides = [[new - old for old, new in zip(*sides, strict=True)]]
        self.column = Column(sides, step / scale)

    def share(self, value: float) -> float:
        return math.expm1(min(value, 50.0)) if self.logarithmic else value


def last_digit(values: Sequence[float]) -> float:
    """Tables have two decimals unless their values show more."""
    exact = (n for n in range(2, 15) if all(round(value, n) == value for value in values))
    return max(10.0 ** -next(exact, 15), max(map(abs, values)) * 1e-15)


def may_be_worse(shift: Shift, tolerance: float) -> bool:
    """Undecided, but worse by twice the tolerance, and by more than rounding can explain."""
    if shift.verdict != "unknown" or shift.change is None:
        return False
    worse = shift.change if shift.better == "lower" else -shift.change
    step = last_digit([*shift.before, *shift.after])
    return worse > 2 * tolerance + step / abs(median(shift.before))


def _curves(samples: Sequence[Samples], measured: Sequence[_Measured]) -> list[list[_Measured]]:
    """The sizes of each benchmark. A size that comes again starts the next one."""
    curves: list[dict[int | None, _Measured]] = []
    latest: dict[tuple[str, str, str], dict[int | None, _Measured]] = {}
    for one, scaled in zip(samples, measured, strict=True):
        key = one.benchmark, one.name, one.unit
        if key not in latest or one.size in latest[key]:
            latest[key] = {}
            curves.append(latest[key])
        latest[key][one.size] = scaled
    judged = ([one for one in curve.values() if one.column] for curve in curves)
    return [sorted(curve, key=lambda one: one.shift.size or 0) for curve in judged if curve]


def _alike(curve: Sequence[_Measured]) -> Iterator[tuple[list[_Measured], Curve]]:
    """Only sizes with the same runs and the same scale can speak for each other."""
    parts: dict[object, list[_Measured]] = defaultdict(list)
    for one in curve:
        shape = len(one.shift.before), len(one.shift.after)
        parts[shape if one.logarithmic else id(one)].append(one)
    for part in parts.values():
        yield part, Curve([one.column for one in part if one.column])


def _bands(count: int, risk: float) -> list[tuple[range, float]]:
    """All sizes with half of the risk, and each few neighbours with a quarter between them."""
    if count < _BAND:
        return []
    width = _BAND if count < 10 else _BAND + 2
    starts = range(count - width + 1 if count > width else 0)
    windows = [(range(at, at + width), risk / 4 / len(starts)) for at in starts]
    return [(range(count), risk / 2), *windows]


def _judge(
    one: _Measured,
    own: Estimate,
    margin: float,
    doubt: float,
    moved: Sequence[tuple[float, float]],
    options: Performance,
) -> None:
    """`moved` has the intervals of the bands around this size that have changed."""
    low, high = own.value - margin, own.value + margin
    certain = abs(own.value) > margin + doubt
    matters = abs(one.share(own.value)) > options.tolerance
    agreeing = [ends for ends in moved if ends[0] * own.value > 0]
    if matters and agreeing and not certain:
        ends = min(agreeing, key=lambda ends: max(ends[1], own.value) - min(ends[0], own.value))
        low, high, certain = min(ends[0], own.value), max(ends[1], own.value), True
    verdict: Change = "unknown"
    if matters and certain:
        verdict = "worse" if (own.value > 0) == (one.shift.better == "lower") else "better"
    elif not matters:
        # Two one-sided tests. Calling one measurement the same raises no alarm: no correction.
        reach = own.margin(2 * (1 - options.confidence))
        if all(abs(one.share(own.value + end)) < 2 * options.tolerance for end in (-reach, reach)):
            verdict = "same"
    one.shift.verdict = verdict
    if one.base:
        one.shift.change, one.shift.low, one.shift.high = map(one.share, (own.value, low, high))


def _judge_curve(sizes: Sequence[_Measured], risk: float, options: Performance) -> None:
    for part, curve in _alike(sizes):
        share = risk * len(part) / len(sizes)
        bands = _bands(len(part), share)
        moved: dict[int, list[tuple[float, float]]] = defaultdict(list)
        for band, band_risk in bands:
            found = curve.band(band)
            margin = found.margin(band_risk)
            if abs(found.value) > margin and abs(part[0].share(found.value)) > options.tolerance:
                for at in band:
                    moved[at].append((found.value - margin, found.value + margin))
        left = (share - sum(band_risk for _, band_risk in bands)) / len(part)
        for at, one in enumerate(part):
            single = len(sizes) >= _BAND and min(len(one.shift.before), len(one.shift.after)) == 1
            own = curve.size(at)
            doubt = max(_SPIKE, curve.spike) if single else 0.0
            _judge(one, own, own.margin(left), doubt, moved[at], options)


def shifts(
    samples: Sequence[Samples], options: Performance, *, paired: bool = False
) -> list[Shift]:
    """A verdict for each, in the same order. They share one chance of a false alarm.

    With `paired`, the nth values of the two sides come from the same round.
    """
    measured = [_Measured(one, paired) for one in samples]
    curves = _curves(samples, measured)
    for curve in curves:
        _judge_curve(curve, (1 - options.confidence) / len(curves), options)
    return [one.shift for one in measured]
