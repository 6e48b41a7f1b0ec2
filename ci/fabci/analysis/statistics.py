"""Whether measurements have changed. docs/regressions.md gives the method and its limits."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import NormalDist, fmean, median

from fabci.config.settings import Performance
from fabci.model.results import Better, Change, Shift

_EXACT_UP_TO = 200
"""Degrees of freedom. Beyond, a series in their inverse is as good."""


def _beyond(t: float, freedom: int) -> float:
    """The chance of a value further from 0 than t, from the finite series for whole degrees."""
    angle = math.atan2(t, math.sqrt(freedom))
    cosine, odd = math.cos(angle), freedom % 2
    term, total = cosine if odd else 1.0, 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= cosine * cosine * (power + 1) / (power + 2)
    total *= math.sin(angle)
    return 1 - ((angle + total) * 2 / math.pi if odd else total)


@functools.lru_cache(maxsize=4096)
def critical_t(risk: float, freedom: int) -> float:
    """The t that is exceeded, in one direction or the other, with the chance `risk`."""
    low = high = z = -NormalDist().inv_cdf(min(risk, 1.0) / 2)
    if freedom > _EXACT_UP_TO:
        return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    while high < 1e15 and _beyond(high, freedom) > risk:
        low, high = high, 2 * high + 1
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if _beyond(middle, freedom) > risk else (low, middle)
    return high


_NEIGHBOURS = 2
"""On each side. Their noise tells of a size's own."""
_OUTLIER = 4.0
"""In standard deviations."""
_STEPS_TO_JUDGE_OUTLIERS = 12
_MEDIAN_STEP = 0.954
"""The median distance between two draws from a standard normal distribution."""


@dataclass(frozen=True)
class ScaledValues:
    """One measurement on a scale where changes add up."""

    sides: Sequence[Sequence[float]]
    """Before and after, or only the differences within pairs."""
    step: float
    """What rounding can hide."""


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float
    freedom: int
    step: float

    def margin(self, risk: float) -> float:
        return math.hypot(critical_t(risk, self.freedom) * self.error, self.step)


class _Fit:
    """The mean of each side, less its outliers, and the scatter that is left."""

    def __init__(self, column: ScaledValues, limit: float) -> None:
        self.step = column.step
        self.means: list[float] = []
        self.residuals: list[float] = []
        self.weight = self.unpooled = self.spike = 0.0
        self.freedom = 0
        for side in column.sides:
            centre = median(side)
            distances = sorted(abs(value - centre) for value in side)
            reach = max(limit, distances[-1 - len(side) // 4])
            kept = [value for value in side if abs(value - centre) <= reach]
            mean = fmean(kept)
            left = [value - mean if abs(value - centre) <= reach else 0.0 for value in side]
            self.means.append(mean)
            self.residuals += left
            self.weight += 1 / len(kept)
            self.freedom += len(kept) - 1
            self.unpooled += _dot(left, left) / max(len(kept) - 1, 1) / len(kept)
            self.spike = max(self.spike, distances[-1])
        self.variance = _dot(self.residuals, self.residuals) / self.freedom

    def estimate(self, variance: float, freedom: int) -> Estimate:
        variance = max(variance, self.variance, self.step**2 / 12)
        error = math.sqrt(max(variance * self.weight, self.unpooled))
        return Estimate(self.means[-1] - sum(self.means[:-1]), error, freedom, self.step)


def _dot(left: Sequence[float], right: Sequence[float]) -> float:
    return sum(map(float.__mul__, left, right))


def _around(at: int) -> slice:
    return slice(max(at - _NEIGHBOURS, 0), at + _NEIGHBOURS + 1)


def _outlier_limit(columns: Sequence[ScaledValues]) -> float:
    steps = [abs(a - b) for column in columns for side in column.sides for a, b in pairwise(side)]
    if len(steps) < _STEPS_TO_JUDGE_OUTLIERS:
        return math.inf
    return _OUTLIER * max(median(steps) / _MEDIAN_STEP, *(column.step for column in columns))


class Curve:
    """The sizes of one benchmark in order, all measured in the same runs."""

    def __init__(self, columns: Sequence[ScaledValues]) -> None:
        self._columns = columns
        self._limits = [_outlier_limit(columns[_around(at)]) for at in range(len(columns))]
        self._fits = [_Fit(*pair) for pair in zip(columns, self._limits, strict=True)]
        self.spike = max(fit.spike for fit in self._fits)
        """The furthest that any value lies from the median of its side."""

    def size(self, at: int) -> Estimate:
        """One size, taken to be at least as noisy as its neighbours."""
        near = self._fits[_around(at)]
        # Satterthwaite: sizes that move together, or one far noisier than the rest, count as one.
        total = sum(_dot(fit.residuals, fit.residuals) for fit in near)
        overlap = sum(_dot(a.residuals, b.residuals) ** 2 for a in near for b in near)
        independent = max(total**2 / overlap, 1.0) if overlap else 1.0
        fit = self._fits[at]
        return fit.estimate(fmean(one.variance for one in near), int(fit.freedom * independent))

    def band(self, sizes: range) -> Estimate:
        """Each run counts once, with its median over the sizes, so spikes at a few drop out."""
        columns = [self._columns[at] for at in sizes]
        paired = len(columns[0].sides) == 1
        origins = [0.0 if paired else self._fits[at].means[0] for at in sizes]
        sides = [
            [median(map(float.__sub__, run, origins)) for run in zip(*side, strict=True)]
            for side in zip(*(column.sides for column in columns), strict=True)
        ]
        step = median(column.step for column in columns)
        fit = _Fit(ScaledValues(sides, step), median(self._limits[at] for at in sizes))
        return fit.estimate(0.0, fit.freedom)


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
        self.column: ScaledValues | None = None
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
        self.column = ScaledValues(sides, step / scale)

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


def metric_changes(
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
