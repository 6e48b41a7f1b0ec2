"""The rounds of disjoint pairs."""

import itertools
from collections import Counter

import pytest

from fabci.suites.fabric.diagnosis import healthy_hosts
from fabci.suites.fabric.rounds import into_rounds, plan_rounds, restricted_to


def names(count):
    return [f"n{number}" for number in range(count)]


def pairs_of(rounds):
    for pairs in rounds:
        hosts = list(itertools.chain(*pairs))
        assert len(hosts) == len(set(hosts)), "a host is in two pairs of one round"
    return list(itertools.chain(*rounds))


def partners(rounds):
    return Counter(itertools.chain(*pairs_of(rounds)))


@pytest.mark.parametrize("count", [2, 3, 4, 5, 16, 33, 128])
def test_every_pair_is_planned_once_in_the_fewest_rounds(count):
    rounds = plan_rounds(names(count))
    assert sorted(pairs_of(rounds)) == sorted(itertools.combinations(names(count), 2))
    assert len(rounds) == count - 1 + count % 2


@pytest.mark.parametrize("count", [129, 1000, 1001])
def test_a_sample_has_each_host_often_and_links_the_whole_cluster(count):
    hosts = names(count)
    rounds = plan_rounds(hosts)
    pairs = pairs_of(rounds)
    assert len(rounds) == 16 and len(pairs) == len(set(pairs))
    assert len(counts := partners(rounds)) == count and min(counts.values()) >= 15
    assert healthy_hosts(hosts, dict.fromkeys(pairs, True)) == hosts
    assert rounds == plan_rounds(hosts)


def test_a_single_round_is_not_taken_for_a_split_network():
    hosts = names(8)
    ((bad, *good),) = plan_rounds(hosts, 1)
    healthy = healthy_hosts(hosts, {bad: False, **dict.fromkeys(good, True)})
    assert set(hosts) - set(healthy) == {bad[1]}


def test_the_number_of_rounds_can_be_chosen():
    assert len(plan_rounds(names(20), 3)) == 3
    assert len(pairs_of(plan_rounds(names(130), 10_000))) == 130 * 129 // 2


def test_hosts_whose_partners_are_down_get_others():
    hosts = names(200)
    sound = hosts[::10]
    rounds = restricted_to(plan_rounds(hosts), sound)
    assert partners(rounds).keys() == set(sound) and min(partners(rounds).values()) >= 3
    assert len(set(pairs_of(rounds))) == len(pairs_of(rounds))


def test_a_full_plan_only_loses_the_pairs_of_a_bad_host():
    rounds = restricted_to(plan_rounds(names(4)), names(3))
    assert sorted(pairs_of(rounds)) == sorted(itertools.combinations(names(3), 2))
    assert restricted_to(plan_rounds(names(4)), names(1)) == []


def test_any_pairs_can_be_put_into_rounds():
    pairs = [("a", "b"), ("a", "c"), ("c", "d"), ("b", "d")]
    assert into_rounds(pairs) == [[("a", "b"), ("c", "d")], [("a", "c"), ("b", "d")]]


def test_a_dry_run_plans_a_thousand_hosts_without_contacting_any(ws):
    lines = ws.run("check-fabric", "--hosts", "n[0001-1000]", "--dry-run").stdout.splitlines()
    assert "8,000 of their 499,500 pairs in 16 rounds. Each host is in at least 16" in lines[-1]
    assert sum(line.count("n0777") for line in lines) == 16
    assert not (ws.path / "fabci-out").exists()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--hosts", "a,a"], "at least two hosts"),
        (["--hosts", "a,b", "--slow", "2"], "--slow"),
        (["--hosts", "a,b", "--transport", "rmda"], 'Did you mean "rdma"'),
    ],
)
def test_bad_usage_is_refused(ws, flags, said):
    assert said in ws.run("check-fabric", "--dry-run", *flags, code=2).stderr
