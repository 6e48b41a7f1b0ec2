"""Which hosts and links are found bad, on simulated clusters."""

import functools
import math
from collections import Counter
from types import SimpleNamespace

import pytest

from fabci.config.suites import Fabric
from fabci.model.fabric import FORWARD, LATENCY, REVERSE
from fabci.model.results import Case, Measurement, Outcome
from fabci.suites.fabric.diagnosis import SpeedStandard, healthy_hosts, hosts_to_blame, verdict_word
from fabci.suites.fabric.inspection import HostState, check_locked_memory, compare_mtus
from fabci.suites.fabric.links import measure_links
from fabci.suites.fabric.rounds import plan_rounds


class Cluster:
    """Hosts 1 to `count`. `speed(sender, receiver, attempt)` gives MB/s, or 0 for a dead path."""

    def __init__(self, count, speed, latency=lambda *_: 20, share=0.5, floor=0):
        self._speed, self._latency = speed, latency
        self.tries, self.batches, self.timeouts = Counter(), 0, 0
        hosts = list(range(1, count + 1))
        standard_of = functools.partial(SpeedStandard.of, share=share, floor=floor)
        self.links = measure_links(plan_rounds(hosts), self._measure, standard_of)
        self.standard = standard = standard_of(self.links)
        blamed = hosts_to_blame(self.links, standard)
        self.bad_hosts = {host: verdict_word(own) for host, own in blamed.items()}
        self.bad_links = {
            link.hosts: verdict_word([link])
            for link in self.links
            if standard.problem(link) and not blamed.keys() & link.hosts
        }
        is_good = {link.hosts: not standard.problem(link) for link in self.links}
        self.healthy = healthy_hosts([host for host in hosts if host not in blamed], is_good)
        assert all(link.attempts for link in self.links), "a planned link was never tried"

    def _measure(self, _title, links):
        cases = [self._case(*link.hosts) for link in links]
        self.batches += 1
        self.timeouts += any(case.outcome.bad for case in cases)
        return cases

    def _case(self, a, b):
        self.tries[a, b] += 1
        attempt = self.tries[a, b]
        figures = {FORWARD: self._speed(a, b, attempt), REVERSE: self._speed(b, a, attempt)}
        if not all(figures.values()):
            return Case("link", Outcome.FAILED, "no answer")
        figures[LATENCY] = self._latency(a, b)
        measured = [Measurement(name, None, value, "", "higher") for name, value in figures.items()]
        return Case("link", Outcome.PASSED, measurements=measured)


def test_a_healthy_cluster_takes_one_measurement_of_each_link():
    cluster = Cluster(8, lambda a, b, _: 1000 + 20 * a - 30 * b)
    assert not cluster.bad_hosts and not cluster.bad_links and len(cluster.healthy) == 8
    assert cluster.batches == 7 and set(cluster.tries.values()) == {1}


@pytest.mark.parametrize(("speed", "word"), [(0, "dead"), (100, "slow")])
@pytest.mark.parametrize("count", [2, 3, 4, 9])
def test_a_bad_link_is_named_after_a_second_measurement(count, speed, word):
    cluster = Cluster(count, lambda a, b, _: speed if (a, b) == (2, 1) else 1000)
    assert (cluster.bad_hosts, cluster.bad_links) == ({}, {(1, 2): word})
    assert cluster.tries[1, 2] > 1 and cluster.healthy == [1, *range(3, count + 1)]


@pytest.mark.parametrize(("speed", "word"), [(0, "dead"), (100, "slow")])
@pytest.mark.parametrize("count", [3, 4, 30, 130])
def test_a_host_whose_links_are_all_bad_is_one_bad_host_and_costs_few_rounds(count, speed, word):
    cluster = Cluster(count, lambda a, b, _: speed if 2 in (a, b) else 1000)
    assert (cluster.bad_hosts, cluster.bad_links) == ({2: word}, {})
    assert cluster.healthy == [1, *range(3, count + 1)]
    assert cluster.timeouts <= 3 and cluster.batches <= len(plan_rounds(range(count))) + 6


def test_a_host_whose_first_links_are_dead_still_has_the_others_measured():
    first_two = [pair for pairs in plan_rounds(range(1, 9))[:2] for pair in pairs if 1 in pair]
    cluster = Cluster(8, lambda a, b, _: 0 if (a, b) in first_two else 1000)
    assert (cluster.bad_hosts, cluster.bad_links) == ({}, dict.fromkeys(first_two, "dead"))
    assert cluster.healthy == list(range(2, 9))


@pytest.mark.parametrize("speed", [0, 100])
def test_one_bad_measurement_is_no_fault(speed):
    cluster = Cluster(4, lambda a, _, attempt: speed if a == 3 and attempt == 1 else 1000)
    assert not cluster.bad_hosts and not cluster.bad_links


def test_two_slow_senders_among_four_do_not_set_the_median():
    cluster = Cluster(4, lambda a, *_: 100 if a in (1, 2) else 1000)
    assert cluster.bad_hosts == {1: "slow", 2: "slow"} and cluster.healthy == [3, 4]


@pytest.mark.parametrize(("between", "share", "bad"), [(50, 0.5, 16), (250, 0.5, 0), (50, 0, 0)])
def test_a_slow_path_between_two_switches_is_found_though_most_links_take_it(between, share, bad):
    cluster = Cluster(8, lambda a, b, _: 1000 if (a <= 4) == (b <= 4) else between, share=share)
    assert not cluster.bad_hosts and len(cluster.bad_links) == bad
    assert cluster.healthy == list(range(1, 5 if bad else 9))


def test_two_slow_hosts_among_four_are_found():
    cluster = Cluster(4, lambda a, b, _: 50 if {a, b} & {3, 4} else 1000)
    assert cluster.bad_hosts == {3: "slow", 4: "slow"} and cluster.healthy == [1, 2]
    assert "a typical host's best link" in cluster.standard.problem(cluster.links[0])


def test_only_the_floor_finds_a_cluster_that_is_slow_everywhere():
    assert len(Cluster(3, lambda *_: 100).healthy) == 3
    cluster = Cluster(3, lambda *_: 100, floor=500)
    assert cluster.healthy == [] and len(cluster.bad_hosts) == 3
    assert "under --min-bandwidth 500" in cluster.standard.problem(cluster.links[0])


def test_the_comparison_with_the_median_can_be_turned_off():
    assert not Cluster(4, lambda a, *_: 1 if a == 1 else 1000, share=0).bad_hosts


@pytest.mark.parametrize(("latency", "bad"), [(900, {}), (5000, {(1, 3): "slow"})])
def test_a_long_delay_is_slow_too(latency, bad):
    cluster = Cluster(4, lambda *_: 1000, lambda *pair: latency if pair == (1, 3) else 20)
    assert cluster.bad_links == bad


@pytest.mark.parametrize("count", [7, 150])
def test_of_a_split_network_the_larger_part_is_healthy(count):
    edge = count * 2 // 5
    cluster = Cluster(count, lambda a, b, _: 1000 * ((a <= edge) == (b <= edge)))
    assert cluster.healthy == list(range(edge + 1, count + 1))


def test_a_dead_fabric_has_no_healthy_host():
    cluster = Cluster(20, lambda *_: 0)
    assert len(cluster.bad_hosts) == 20 and not cluster.healthy and cluster.timeouts == 3


@pytest.mark.parametrize(
    ("mtus", "bad"),
    [([9000, 1500, 9000], [1]), ([1500, 9000, 1500], [1]), ([1500, 9000], [0]), ([None, 1500], [])],
)
def test_a_host_with_an_unusual_mtu_is_bad(mtus, bad):
    hosts = [HostState(f"n{n}", interface="ib0", mtu=mtu) for n, mtu in enumerate(mtus)]
    compare_mtus(hosts)
    assert [n for n, host in enumerate(hosts) if host.faults] == bad
    assert all("1500" in fault and "9000" in fault for host in hosts for fault in host.faults)


def test_infiniband_without_ipoib_has_the_mtus_of_its_ports_compared():
    hosts = [HostState(f"n{n}", port_mtu=mtu) for n, mtu in enumerate([4096, 2048, 4096])]
    compare_mtus(hosts)
    fault = "the active MTU of the RDMA port is 2048 on n1, but 4096 on n0, n2"
    assert [host.faults for host in hosts] == [[], [fault], []]


@pytest.mark.parametrize(
    ("transport", "least", "limit", "said"),
    [
        ("rdma", None, math.inf, ""),
        ("rdma", None, 8 << 20, "n may lock only 8 MiB"),
        ("rdma", None, None, "cannot read"),
        ("rdma", "8M", 8 << 20, ""),
        ("tcp", None, 64 << 10, ""),
        ("tcp", "1M", 64 << 10, "64 KiB"),
    ],
)
def test_rdma_needs_locked_memory(transport, least, limit, said):
    host = HostState("n", locked_memory=limit)
    check_locked_memory([host], SimpleNamespace(fabric=Fabric(min_locked_memory=least)), transport)
    assert bool(host.faults) == bool(said) and said in "".join(host.faults)
