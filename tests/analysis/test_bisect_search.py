"""The search alone, against simulated histories."""

import contextlib
import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabci.analysis.bisect_search import (
    MEASUREMENT_NOISE,
    TEST_NOISE,
    BisectSearch,
    NoDifference,
    Untestable,
)
from fabci.analysis.revisions import CommitRange


def line(count):
    parents = {str(n): [str(n - 1)] for n in range(1, count + 1)}
    return CommitRange("0", str(count), parents, frozenset(parents))


def search(span, fails, noise=TEST_NOISE, **options):
    made = BisectSearch(span, noise, fails, reruns_good=noise is TEST_NOISE, **options)
    return list(made.run()), made.probabilities.runs


@given(st.data())
def test_any_graph_gives_the_culprit_or_a_list_that_holds_it(data):
    count = data.draw(st.integers(1, 25))
    parents, ancestors = {}, {0: {0}}
    for n in range(1, count + 1):
        own = data.draw(st.sets(st.integers(max(0, n - 4), n - 1), min_size=1, max_size=2))
        own |= set(range(n)) if n == count else set()
        parents[str(n)] = list(map(str, own))
        ancestors[n] = {n}.union(*(ancestors[one] for one in own))
    culprit = data.draw(st.integers(1, count))
    broken = data.draw(st.sets(st.integers(1, count), max_size=5)) - {count}

    def fails(sha):
        if int(sha) in broken:
            raise Untestable
        return culprit in ancestors[int(sha)]

    def verdicts(suspect):
        return [suspect in ancestors[n] for n in ancestors if n not in broken]

    found, _ = search(CommitRange("0", str(count), parents, frozenset(parents)), fails)
    assert found == [sha for sha in parents if verdicts(int(sha)) == verdicts(culprit)]


def test_a_steady_failure_takes_no_more_builds_than_halving():
    found, runs = search(line(4096), lambda sha: int(sha) >= 1234)
    assert found == ["1234"]
    assert len(runs) <= 2 + 12 and sum(one.total for one in runs.values()) <= 32


def test_a_long_stretch_that_does_not_build_is_not_walked_through():
    tried = set()

    def fails(sha):
        tried.add(sha)
        if 80 < int(sha) < 180:
            raise Untestable
        return int(sha) >= 200

    assert search(line(256), fails)[0] == ["200"]
    assert len(tried) <= 16


@pytest.mark.parametrize(
    ("bad", "good", "noise"),
    [
        (0.5, 0, TEST_NOISE),
        (0.25, 0, TEST_NOISE),
        (1, 0.2, TEST_NOISE),
        (0.8, 0.15, MEASUREMENT_NOISE),
    ],
)
def test_runs_that_mislead_do_not_lead_to_the_wrong_commit(bad, good, noise):
    right = 0
    for seed in range(20):
        dice = random.Random(seed)
        culprit = dice.randint(1, 30)

        def fails(sha, dice=dice, culprit=culprit):
            return dice.random() < (bad if int(sha) >= culprit else good)

        try:
            found, _ = search(line(30), fails, noise)
        except NoDifference:
            continue
        assert str(culprit) in found
        right += len(found) == 1
    assert right >= 19


@pytest.mark.parametrize("rate", [0, 0.3, 1])
def test_nobody_is_blamed_for_a_test_that_fails_as_often_everywhere(rate):
    for seed in range(5):
        dice = random.Random(seed)
        with pytest.raises(NoDifference):
            search(line(8), lambda _, dice=dice: dice.random() < rate)


def test_repeat_is_the_least_at_every_commit():
    found, runs = search(line(16), lambda sha: int(sha) >= 5, repeat=7)
    assert found == ["5"] and "0" in runs
    assert {one.total for sha, one in runs.items() if sha != "0"} == {7} and runs["0"].total >= 7


def test_the_bad_commit_comes_first_however_often_the_good_one_has_passed():
    tried = []
    with pytest.raises(NoDifference):
        search(line(16), lambda sha: bool(tried.append(sha)), repeat=20)
    assert set(tried) == {"0", "16"}


@pytest.mark.parametrize("working", range(10, 17))
def test_a_machine_that_stops_working_gets_no_other_commit_blamed(working):
    runs = itertools.count(1)
    with contextlib.suppress(NoDifference):
        assert search(line(16), lambda sha: next(runs) > working or sha == "16")[0] == ["16"]
