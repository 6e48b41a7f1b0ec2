import math
import random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabci.analysis.statistics import Samples, critical_t, metric_changes
from fabci.config.settings import Performance
from tests.lab.noise import Noise, alarms

STEADY = [10.0, 10.1, 9.9, 10.2, 9.8, 10.05, 9.95, 10.0]


def judge(before, after, better="lower", paired=False, **options):
    samples = [Samples("t", None, "us", better, before, after)]
    return metric_changes(samples, Performance(**options), paired=paired)[0]


def curve(factors, seed=0, spread=0.02, **more):
    rng = random.Random(seed)

    def values(count, factor):
        return [100 * factor * math.exp(rng.gauss(0, spread)) for _ in range(count)]

    return [
        Samples("t", 2**n, "us", "lower", values(10, 1), values(1, factor), **more)
        for n, factor in enumerate(factors)
    ]


def verdicts(samples):
    return [shift.verdict for shift in metric_changes(samples, Performance())]


@pytest.mark.parametrize(
    ("risk", "freedom", "published"),
    [
        *((0.05, 1, 12.706), (0.05, 2, 4.303), (0.05, 5, 2.571), (0.05, 30, 2.042)),
        *((0.01, 3, 5.841), (0.01, 10, 3.169), (0.01, 120, 2.617), (0.1, 20, 1.725)),
        *((0.001, 1, 636.619), (0.001, 4, 8.610), (0.001, 1000, 3.300), (0.05, 10**6, 1.960)),
    ],
)
def test_critical_values_match_the_tables(risk, freedom, published):
    assert critical_t(risk, freedom) == pytest.approx(published, abs=0.0006)


def test_one_measurement_gets_the_textbook_intervals():
    logs = [0.1, -0.1, 0.0, 0.2, -0.2]
    values, deviation = [100 * math.exp(x) for x in logs], math.sqrt(0.025)
    predicted = judge(values, [100.0])
    assert math.log1p(predicted.high) == pytest.approx(2.776 * deviation * 1.2**0.5, rel=0.001)
    paired = judge([100.0] * 5, values, paired=True)
    assert math.log1p(paired.low) == pytest.approx(-2.776 * deviation / 5**0.5, rel=0.001)


@pytest.mark.parametrize(
    ("after", "better", "verdict"),
    [
        (12, "lower", "worse"),
        (12, "higher", "better"),
        (8, "lower", "better"),
        (8, "higher", "worse"),
        (10.1, "lower", "same"),
        (10.45, "lower", "same"),  # certain, but within the tolerance
    ],
)
def test_the_verdict_knows_which_way_is_better(after, better, verdict):
    shift = judge(STEADY, [after], better)
    assert shift.verdict == verdict
    assert shift.low < shift.change == pytest.approx(after / 10 - 1, abs=0.001)


def test_the_settings_move_the_verdict():
    assert judge(STEADY, [12], tolerance=0.3).verdict == "same"
    assert judge(STEADY, [10.45], tolerance=0.02).verdict == "worse"
    assert judge(STEADY, [10.45], tolerance=0.02, confidence=0.999).verdict == "unknown"
    for bad in ({"tolerance": -0.1}, {"confidence": 1.0}, {"tolerance": math.nan}):
        with pytest.raises(msgspec.ValidationError):
            msgspec.convert(bad, Performance)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([10], [30]),
        ([10], [10]),
        ([], [10]),
        (STEADY, [math.nan]),
        ([7, 10, 14, 10], [10]),  # no sign of a change, and no proof that there is none
        ([0.03] * 8, [0.04]),  # a third more, or only rounding
        ([0.0] * 8, [0.0]),
    ],
)
def test_too_little_data_is_neither_a_change_nor_the_same(before, after):
    assert judge(before, after).verdict == "unknown"


def test_zeros_negative_and_identical_values():
    assert judge([1.5] * 5, [1.5]).verdict == "same"
    assert judge([1.5] * 5, [1.8]).verdict == "worse"
    assert judge([0.001234] * 5, [0.002468]).verdict == "worse"
    dead = judge(STEADY, [0], "higher")
    assert (dead.verdict, dead.change) == ("worse", pytest.approx(-1))
    risen = judge([0] * 5, [7])
    assert (risen.verdict, risen.change) == ("worse", None)
    below = judge([-value for value in STEADY], [-8])
    assert (below.verdict, below.change) == ("worse", pytest.approx(0.2))


def test_pairs_cancel_drift():
    before = [10, 14, 19, 25, 32, 40]
    after = [value * 1.1 + wobble for value, wobble in zip(before, (0.1, -0.1) * 3, strict=True)]
    assert judge(before, after, paired=True).verdict == "worse"
    assert judge(before, after).verdict == "unknown"
    assert judge([math.nan, *before], [1, *after], paired=True).verdict == "worse"


def test_a_spike_in_the_history_hides_nothing_and_a_new_one_raises_no_alarm():
    samples = curve([1.2] * 6)
    for one in samples:
        one.before[3] *= 3
    assert verdicts(samples) == ["worse"] * 6
    assert verdicts(curve([1, 1, 1.5, 1, 1, 1]))[2] == "unknown"
    assert verdicts(curve([1, 1, 4, 1, 1, 1]))[2] == "worse"


def test_only_the_sizes_that_moved_are_worse_in_the_order_given():
    samples = curve([1.2] * 4 + [1] * 8)
    random.Random(1).shuffle(samples)
    found = metric_changes(samples, Performance())
    assert [shift.size for shift in found] == [one.size for one in samples]
    assert sorted(shift.size for shift in found if shift.verdict == "worse") == [1, 2, 4, 8]


def test_benchmarks_with_the_same_names_stay_apart_and_widen_each_others_intervals():
    slower = curve([1.2] * 6)
    noisy = [one for seed in range(20) for one in curve([1] * 6, seed, spread=0.3)]
    alone, among = (
        metric_changes(samples, Performance())[:6] for samples in (slower, slower + noisy)
    )
    assert [shift.verdict for shift in among] == ["worse"] * 6
    assert all(a.change == b.change and a.high < b.high for a, b in zip(alone, among, strict=True))


SIDE = st.lists(st.floats(-1e12, 1e12) | st.sampled_from([0, 1, math.nan, math.inf]), max_size=6)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(SIDE, SIDE), max_size=5), st.booleans())
def test_any_values_give_finite_intervals_around_the_change(sides, paired):
    samples = [Samples("t", n, "us", "lower", *pair) for n, pair in enumerate(sides)]
    for shift in metric_changes(samples, Performance(), paired=paired):
        if shift.low is not None:
            assert -math.inf < shift.low <= shift.change <= shift.high < math.inf


@pytest.mark.parametrize(("runs", "paired"), [(10, False), (20, False), (5, True), (10, True)])
def test_few_false_alarms_and_most_slowdowns_are_caught(runs, paired):
    assert alarms(200, runs, paired) <= 0.05
    assert alarms(120, runs, paired, slowdown=0.15) >= 0.9


def test_much_noise_costs_detection_and_not_false_alarms():
    noise = Noise(size=0.15, run=0.1)
    assert alarms(150, 10, False, noise=noise) <= 0.05
    assert alarms(150, 5, True, noise=noise) <= 0.05
