"""Decide whether measurements have changed, given their noise.

The module has three parts: Student's t distribution; estimates of how far one message size, or a
band of neighbouring sizes, has moved; and `metric_changes`, which turns those into verdicts.
docs/regressions.md explains the method and its limits.

Throughout, `risk` is an accepted chance of a false alarm, and `degrees` are degrees of freedom.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import NormalDist, fmean, median

from fabci.config.settings import Performance
from fabci.model.results import Better, Change, MetricChange

_EXACT_UP_TO = 200
"""Above this many degrees of freedom, a series in their inverse is as accurate."""


def _two_tailed_chance(t: float, degrees: int) -> float:
    """Return the chance of a value further from 0 than t, from the exact finite series."""
    angle = math.atan2(t, math.sqrt(degrees))
    cosine, odd = math.cos(angle), degrees % 2
    term, total = cosine if odd else 1.0, 0.0
    for power in range(odd, degrees - 1, 2):
        total += term
        term *= cosine * cosine * (power + 1) / (power + 2)
    total *= math.sin(angle)
    return 1 - ((angle + total) * 2 / math.pi if odd else total)


@functools.lru_cache(maxsize=4096)
def critical_t(risk: float, degrees: int) -> float:
    """Return the t that is exceeded, in one direction or the other, with the chance `risk`."""
    low = high = z = -NormalDist().inv_cdf(min(risk, 1.0) / 2)
    if degrees > _EXACT_UP_TO:
        return z + (z**3 + z) / (4 * degrees) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * degrees**2)
    while high < 1e15 and _two_tailed_chance(high, degrees) > risk:
        low, high = high, 2 * high + 1
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if _two_tailed_chance(middle, degrees) > risk else (low, middle)
    return high


_NEIGHBOURS = 2
"""How many sizes on each side of a size help to estimate its noise."""
_OUTLIER = 4.0
"""A value this many standard deviations from the median is an outlier."""
_FEWEST_STEPS_FOR_OUTLIERS = 12
_MEDIAN_STEP = 0.954
"""The median distance between two draws from a standard normal distribution."""


@dataclass(frozen=True)
class ScaledValues:
    """The values of one metric, on a scale on which changes add up, such as logarithms."""

    sides: Sequence[Sequence[float]]
    """The values before and those after. For paired runs, one list of their differences."""
    step: float
    """The largest difference that the rounding of the printed values can hide."""


@dataclass(frozen=True)
class ChangeEstimate:
    """A change on the scale of ScaledValues, with its standard error."""

    value: float
    error: float
    degrees: int
    step: float

    def margin(self, risk: float) -> float:
        """Return half the width of the confidence interval, widened for rounding."""
        return math.hypot(critical_t(risk, self.degrees) * self.error, self.step)


class _Fit:
    """The mean of each side without its outliers, and the scatter around those means."""

    def __init__(self, column: ScaledValues, limit: float) -> None:
        self.step = column.step
        self.means: list[float] = []
        self.residuals: list[float] = []
        self.weight = 0.0
        """The sum of 1/n over the sides, which turns a variance into that of the change."""
        self.unpooled = 0.0
        """The variance of the change if each side has a variance of its own, as in Welch's test."""
        self.spike = 0.0
        """The furthest that any value lies from the median of its side."""
        self.degrees = 0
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
            self.degrees += len(kept) - 1
            self.unpooled += _dot(left, left) / max(len(kept) - 1, 1) / len(kept)
            self.spike = max(self.spike, distances[-1])
        self.variance = _dot(self.residuals, self.residuals) / self.degrees

    def estimate(self, variance: float, degrees: int) -> ChangeEstimate:
        variance = max(variance, self.variance, self.step**2 / 12)
        error = math.sqrt(max(variance * self.weight, self.unpooled))
        return ChangeEstimate(self.means[-1] - sum(self.means[:-1]), error, degrees, self.step)


def _dot(left: Sequence[float], right: Sequence[float]) -> float:
    return sum(map(float.__mul__, left, right))


def _around(at: int) -> slice:
    return slice(max(at - _NEIGHBOURS, 0), at + _NEIGHBOURS + 1)


def _outlier_limit(columns: Sequence[ScaledValues]) -> float:
    """Return the distance from the median beyond which a value is dropped.

    The noise is estimated from the steps between consecutive runs. With too few of them, no value
    is dropped.
    """
    steps = [abs(a - b) for column in columns for side in column.sides for a, b in pairwise(side)]
    if len(steps) < _FEWEST_STEPS_FOR_OUTLIERS:
        return math.inf
    return _OUTLIER * max(median(steps) / _MEDIAN_STEP, *(column.step for column in columns))


class SizeCurve:
    """One benchmark's values at each message size, in order, all measured in the same runs."""

    def __init__(self, columns: Sequence[ScaledValues]) -> None:
        self._columns = columns
        self._limits = [_outlier_limit(columns[_around(at)]) for at in range(len(columns))]
        self._fits = [_Fit(*pair) for pair in zip(columns, self._limits, strict=True)]
        self.spike = max(fit.spike for fit in self._fits)
        """The furthest that any value lies from the median of its side."""

    def size(self, at: int) -> ChangeEstimate:
        """Estimate the change at one size, taken to be at least as noisy as its neighbours."""
        near = self._fits[_around(at)]
        # Satterthwaite: sizes that move together, or one far noisier than the rest, count as one.
        total = sum(_dot(fit.residuals, fit.residuals) for fit in near)
        overlap = sum(_dot(a.residuals, b.residuals) ** 2 for a in near for b in near)
        independent = max(total**2 / overlap, 1.0) if overlap else 1.0
        fit = self._fits[at]
        return fit.estimate(fmean(one.variance for one in near), int(fit.degrees * independent))

    def band(self, sizes: range) -> ChangeEstimate:
        """Estimate the change over several sizes.

        Each run counts once, with its median over the sizes, so spikes at a few sizes drop out.
        """
        columns = [self._columns[at] for at in sizes]
        paired = len(columns[0].sides) == 1
        origins = [0.0 if paired else self._fits[at].means[0] for at in sizes]
        sides = [
            [median(map(float.__sub__, run, origins)) for run in zip(*side, strict=True)]
            for side in zip(*(column.sides for column in columns), strict=True)
        ]
        step = median(column.step for column in columns)
        fit = _Fit(ScaledValues(sides, step), median(self._limits[at] for at in sizes))
        return fit.estimate(0.0, fit.degrees)


_NARROWEST_BAND = 3
"""The fewest sizes whose median is not affected by a spike at one of them."""
_SPIKE = math.log(2)
"""With a single run, one size alone must move this much beyond its noise to count as changed."""


@dataclass(frozen=True)
class Samples:
    """The values of one metric before and after. The runs have the same order at all sizes."""

    name: str
    size: int | None
    unit: str
    better: Better
    before: Sequence[float]
    after: Sequence[float]
    benchmark: str = ""
    """Tells apart metrics of the same name that belong to different cases."""


class _ScaledMetric:
    """A metric's scaled values, and the result that is filled in for it.

    The scale is logarithmic. If a value is 0 or less, it is fractions of the median before.
    """

    def __init__(self, samples: Samples, paired: bool) -> None:
        before, after = samples.before, samples.after
        paired = paired and len(before) == len(after)
        if paired:
            pairs = [p for p in zip(before, after, strict=True) if all(map(math.isfinite, p))]
            before, after = [p[0] for p in pairs], [p[1] for p in pairs]
        before, after = ([float(v) for v in side if math.isfinite(v)] for side in (before, after))
        self.result = MetricChange(
            samples.name, samples.size, samples.unit, samples.better, "unknown", before, after
        )
        self.column: ScaledValues | None = None
        self.logarithmic, self.base = False, 0.0
        if not before or not after:
            return
        self.logarithmic, self.base = min(before + after) > 0, abs(median(before))
        step = rounding_step(before + after)
        if self.base < step / 2:  # A change relative to a base that rounds to zero is meaningless.
            self.base = 0.0
        scale = self.base or step
        sides = [
            [math.log(value) if self.logarithmic else value / scale for value in side]
            for side in (before, after)
        ]
        if len(before) == len(after) == 1:
            self.result.change = self.as_fraction(sides[1][0] - sides[0][0]) if self.base else None
            return
        if paired:
            sides = [[new - old for old, new in zip(*sides, strict=True)]]
        self.column = ScaledValues(sides, step / scale)

    def as_fraction(self, value: float) -> float:
        """Convert a change on this scale to a relative change, such as 0.25 for +25%."""
        return math.expm1(min(value, 50.0)) if self.logarithmic else value


def rounding_step(values: Sequence[float]) -> float:
    """Return the unit of the values' last decimal. At least two decimals are assumed."""
    exact = (n for n in range(2, 15) if all(round(value, n) == value for value in values))
    return max(10.0 ** -next(exact, 15), max(map(abs, values)) * 1e-15)


def may_be_worse(result: MetricChange, tolerance: float) -> bool:
    """Return whether an undecided metric is worse by over twice the tolerance plus rounding."""
    if result.verdict != "unknown" or result.change is None:
        return False
    worse = result.change if result.better == "lower" else -result.change
    step = rounding_step([*result.before, *result.after])
    return worse > 2 * tolerance + step / abs(median(result.before))


def _curves(
    samples: Sequence[Samples], measured: Sequence[_ScaledMetric]
) -> list[list[_ScaledMetric]]:
    """Group the metrics by benchmark, in order of size. A repeated size starts a new curve."""
    curves: list[dict[int | None, _ScaledMetric]] = []
    latest: dict[tuple[str, str, str], dict[int | None, _ScaledMetric]] = {}
    for one, scaled in zip(samples, measured, strict=True):
        key = one.benchmark, one.name, one.unit
        if key not in latest or one.size in latest[key]:
            latest[key] = {}
            curves.append(latest[key])
        latest[key][one.size] = scaled
    judged = ([one for one in curve.values() if one.column] for curve in curves)
    return [sorted(curve, key=lambda one: one.result.size or 0) for curve in judged if curve]


def _comparable_parts(
    curve: Sequence[_ScaledMetric],
) -> Iterator[tuple[list[_ScaledMetric], SizeCurve]]:
    """Split a curve, since only sizes with the same runs and scale can support each other."""
    parts: dict[object, list[_ScaledMetric]] = defaultdict(list)
    for one in curve:
        shape = len(one.result.before), len(one.result.after)
        parts[shape if one.logarithmic else id(one)].append(one)
    for part in parts.values():
        yield part, SizeCurve([one.column for one in part if one.column])


def _bands(count: int, risk: float) -> list[tuple[range, float]]:
    """Return the bands of sizes to test, each with its part of the risk.

    The band of all sizes gets half of the risk. The windows of a few neighbouring sizes share a
    quarter.
    """
    if count < _NARROWEST_BAND:
        return []
    width = _NARROWEST_BAND if count < 10 else _NARROWEST_BAND + 2
    starts = range(count - width + 1 if count > width else 0)
    windows = [(range(at, at + width), risk / 4 / len(starts)) for at in starts]
    return [(range(count), risk / 2), *windows]


def _judge(
    one: _ScaledMetric,
    own: ChangeEstimate,
    margin: float,
    spike_margin: float,
    moved: Sequence[tuple[float, float]],
    options: Performance,
) -> None:
    """Set one size's verdict and interval. `moved` has the intervals of its bands that changed."""
    low, high = own.value - margin, own.value + margin
    certain = abs(own.value) > margin + spike_margin
    matters = abs(one.as_fraction(own.value)) > options.tolerance
    agreeing = [ends for ends in moved if ends[0] * own.value > 0]
    if matters and agreeing and not certain:
        ends = min(agreeing, key=lambda ends: max(ends[1], own.value) - min(ends[0], own.value))
        low, high, certain = min(ends[0], own.value), max(ends[1], own.value), True
    verdict: Change = "unknown"
    if matters and certain:
        verdict = "worse" if (own.value > 0) == (one.result.better == "lower") else "better"
    elif not matters:
        # Equivalence is shown by two one-sided tests. A verdict of "same" raises no alarm, so it
        # needs no correction for multiple comparisons.
        reach = own.margin(2 * (1 - options.confidence))
        if all(
            abs(one.as_fraction(own.value + end)) < 2 * options.tolerance for end in (-reach, reach)
        ):
            verdict = "same"
    one.result.verdict = verdict
    if one.base:
        one.result.change, one.result.low, one.result.high = map(
            one.as_fraction, (own.value, low, high)
        )


def _judge_curve(sizes: Sequence[_ScaledMetric], risk: float, options: Performance) -> None:
    for part, curve in _comparable_parts(sizes):
        part_risk = risk * len(part) / len(sizes)
        bands = _bands(len(part), part_risk)
        moved: dict[int, list[tuple[float, float]]] = defaultdict(list)
        for band, band_risk in bands:
            found = curve.band(band)
            margin = found.margin(band_risk)
            if (
                abs(found.value) > margin
                and abs(part[0].as_fraction(found.value)) > options.tolerance
            ):
                for at in band:
                    moved[at].append((found.value - margin, found.value + margin))
        left = (part_risk - sum(band_risk for _, band_risk in bands)) / len(part)
        for at, one in enumerate(part):
            single = (
                len(sizes) >= _NARROWEST_BAND
                and min(len(one.result.before), len(one.result.after)) == 1
            )
            own = curve.size(at)
            spike_margin = max(_SPIKE, curve.spike) if single else 0.0
            _judge(one, own, own.margin(left), spike_margin, moved[at], options)


def metric_changes(
    samples: Sequence[Samples], options: Performance, *, paired: bool = False
) -> list[MetricChange]:
    """Return the change and verdict of each metric, in the order of `samples`.

    The chance of any false alarm among all of them is 1 - `options.confidence`. With `paired`, the
    nth values of the two sides come from the same round.
    """
    measured = [_ScaledMetric(one, paired) for one in samples]
    curves = _curves(samples, measured)
    for curve in curves:
        _judge_curve(curve, (1 - options.confidence) / len(curves), options)
    return [one.result for one in measured]
