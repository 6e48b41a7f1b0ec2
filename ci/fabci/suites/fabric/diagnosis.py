"""Decides from the measurements which links are dead or slow, and which hosts are to blame."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median_high, median_low

from fabci.model.fabric import BANDWIDTH_UNIT, FORWARD, LATENCY, REVERSE, format_bandwidth
from fabci.model.results import Case, Outcome
from fabci.suites.fabric.rounds import HostPair

# A slow latency exceeds the median by both of these. The margin is there because a busy host can
# delay a message by a time slice of its scheduler, even on a good link.
_LATENCY_FACTOR, _LATENCY_MARGIN_US = 10, 1000
_SPREAD_OF_A_SOUND_NETWORK = 5
"""How many times the median a host's best link may be, as under an oversubscribed switch."""


@dataclass
class Link:
    """The path between two hosts, with each attempt to measure it."""

    hosts: HostPair
    attempts: list[Case] = field(default_factory=list)

    @property
    def successes(self) -> list[Case]:
        return [case for case in self.attempts if case.outcome is Outcome.PASSED]

    @property
    def is_dead(self) -> bool:
        """It has been tried, and has never worked."""
        return bool(self.attempts) and not self.successes

    @property
    def bandwidths(self) -> list[float]:
        """The best bandwidth of each direction. Other load can only lower a measurement."""
        return [max(self._values(name)) for name in (FORWARD, REVERSE) if self.successes]

    @property
    def latency(self) -> float | None:
        return min(self._values(LATENCY), default=None)

    def _values(self, name: str) -> list[float]:
        return [m.value for case in self.successes for m in case.measurements if m.name == name]


@dataclass(frozen=True)
class SpeedStandard:
    """The bandwidth and latency that a link has to reach, or else it is slow."""

    bandwidth: float
    """The cluster's median, or 0 if no link works."""
    latency: float
    share: float
    """The share of the median bandwidth below which a link is slow. With 0, no median is used."""
    floor: float
    """The least bandwidth whatever the median is, from `--min-bandwidth`."""
    best: float
    """The median of each host's best link. It stays high if only the links between switches are
    slow, though those are most of the links."""

    @classmethod
    def of(cls, links: Collection[Link], share: float, floor: float) -> "SpeedStandard":
        """Take the median of each host's links, and then the median of the hosts.

        The plain median of the links would not do: among three hosts, a slow one has two of the
        three links.
        """
        bandwidths = _by_host(links, lambda link: link.bandwidths)
        both_ways = _by_host(links, lambda link: sorted(link.bandwidths)[:1])
        latencies = _by_host(links, lambda link: [link.latency] if link.latency else [])
        return cls(
            median_high(map(median_high, bandwidths)) if bandwidths else 0,
            median_low(map(median_low, latencies)) if latencies else 0,
            share,
            floor,
            median_high(map(max, both_ways)) if both_ways else 0,
        )

    @property
    def least_bandwidth(self) -> float:
        usual = max(self.bandwidth, self.best / _SPREAD_OF_A_SOUND_NETWORK)
        return max(self.share * usual, self.floor)

    def shortfall(self, link: Link) -> str | None:
        """Say how a link that works is too slow, or return None if it is not."""
        if not link.successes:
            return None
        worst = min(link.bandwidths)
        source, target = link.hosts if worst == link.bandwidths[0] else link.hosts[::-1]
        measured = f"{_with_unit(worst)} from {source} to {target}"
        if worst < self.share * self.bandwidth:
            median = _with_unit(self.bandwidth)
            return (
                f"{measured}, which is {100 * worst / self.bandwidth:.2g}% of the median {median}"
            )
        if worst < self.floor:
            return f"{measured}, under --min-bandwidth {self.floor:g}"
        if worst < self.least_bandwidth:
            return f"{measured}, where a typical host's best link has {_with_unit(self.best)}"
        longest = max(_LATENCY_FACTOR * self.latency, self.latency + _LATENCY_MARGIN_US)
        if self.share and link.latency and link.latency > longest:
            return f"a latency of {link.latency:.0f} us, where the median is {self.latency:.3g} us"
        return None

    def problem(self, link: Link) -> str | None:
        """Say what is wrong with a link that is dead or slow, or return None."""
        if link.is_dead:
            return link.attempts[-1].reason
        shortfall, count = self.shortfall(link), len(link.successes)
        return shortfall and shortfall + f" (the best of {count} measurements)" * (count > 1)


def verdict_word(bad_links: Iterable[Link]) -> str:
    """Return "dead", "slow" or "dead or slow"."""
    return " or ".join(sorted({"dead" if link.is_dead else "slow" for link in bad_links}))


def _by_host(links: Iterable[Link], values: Callable[[Link], list[float]]) -> list[list[float]]:
    found = defaultdict(list)
    for link in links:
        for host, value in itertools.product(link.hosts, values(link)):
            found[host].append(value)
    return list(found.values())


def _with_unit(bandwidth: float) -> str:
    return f"{format_bandwidth(bandwidth)} {BANDWIDTH_UNIT}"


def links_by_host(links: Iterable[Link]) -> dict[str, list[Link]]:
    """Return the links of each host that have been tried."""
    found = defaultdict(list)
    for link in links:
        for host in link.hosts if link.attempts else ():
            found[host].append(link)
    return found


def hosts_to_blame(links: Iterable[Link], standard: SpeedStandard) -> dict[str, list[Link]]:
    """Return each host whose links are all bad, with those links.

    It takes at least two, since a single link does not tell which of its ends is at fault.
    """
    return {
        host: own
        for host, own in links_by_host(links).items()
        if len(own) > 1 and all(map(standard.problem, own))
    }


def healthy_hosts(hosts: Sequence[str], is_good: Mapping[HostPair, bool]) -> list[str]:
    """Choose, from hosts without a fault of their own, a large set that has no bad link.

    If the network is split, that is its largest part. Of the two ends of a bad link, the one with
    more bad links is left out, or else the later one.
    """
    position = {host: number for number, host in enumerate(hosts)}
    links = {pair: good for pair, good in is_good.items() if position.keys() >= set(pair)}
    bad = [pair for pair in links if not links[pair]]
    chosen: set[str] = set()
    # A small sample also falls into parts, but no bad link runs between those.
    for part in _parts(hosts, [pair for pair in links if links[pair]]):
        if not any(part & set(pair) and chosen & set(pair) for pair in bad):
            chosen |= part
    while bad := [pair for pair in bad if chosen >= set(pair)]:
        counts = Counter(itertools.chain(*bad))
        chosen.remove(max(counts, key=lambda host: (counts[host], position[host])))
    return [host for host in hosts if host in chosen]


def _parts(hosts: Sequence[str], links: Iterable[HostPair]) -> list[set[str]]:
    """Return the sets of hosts that these links connect, with the largest first."""
    part_of = {host: {host} for host in hosts}
    for a, b in links:
        if part_of[a] is not part_of[b]:
            smaller, larger = sorted((part_of[a], part_of[b]), key=len)
            larger |= smaller
            part_of |= dict.fromkeys(smaller, larger)
    return sorted({id(part): part for part in part_of.values()}.values(), key=len, reverse=True)
