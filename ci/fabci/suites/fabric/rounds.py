"""Arranges pairs of hosts in rounds, so that no host is in two pairs of one round."""

import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

HostPair = tuple[str, str]
"""Two hosts, in the order in which the user listed them."""
Round = list[HostPair]

_MOST_HOSTS_WITHOUT_SAMPLING = 128
_SAMPLED_ROUNDS = 16
_FEWEST_PARTNERS = 3


def plan_rounds(hosts: Sequence[str], count: int | None = None) -> list[Round]:
    """Return the first `count` rounds of a round-robin tournament, in which no pair repeats.

    The default is all rounds, or a sample for a large cluster. In each round every host has a
    partner, but for one if their number is odd. Any two successive rounds link all hosts together,
    so even a sample finds a network that is split in two.
    """
    # The circle method: one seat stays, the others rotate, and opposite seats form a pair.
    seats: list[int | None] = [*range(len(hosts)), *[None] * (len(hosts) % 2)]
    all_rounds = len(seats) - 1
    usual = all_rounds if len(hosts) <= _MOST_HOSTS_WITHOUT_SAMPLING else _SAMPLED_ROUNDS
    count = min(count or usual, all_rounds)
    if count < all_rounds:
        # Hosts with neighbouring names share a switch, so a host's partners are drawn from all.
        # The sample is the same in every run, so that a second run measures a bad link again.
        random.Random(0).shuffle(seats)
    rounds = []
    for _ in range(count):
        facing = zip(seats[: len(seats) // 2], reversed(seats), strict=False)
        pairs = sorted(sorted((a, b)) for a, b in facing if a is not None and b is not None)
        rounds.append([(hosts[a], hosts[b]) for a, b in pairs])
        seats.insert(1, seats.pop())
    return rounds


def restricted_to(rounds: Sequence[Round], hosts: Sequence[str]) -> list[Round]:
    """Keep only the pairs among `hosts`. A host that is left with too few partners gets more."""
    position = {host: number for number, host in enumerate(hosts)}
    kept = [[(a, b) for a, b in pairs if a in position and b in position] for pairs in rounds]
    planned = set(itertools.chain(*kept))
    partners = Counter(itertools.chain(*planned))
    wanted, added = min(_FEWEST_PARTNERS, len(rounds)), []
    for number, host in enumerate(hosts):
        for step in range(1, len(hosts)):
            if partners[host] >= wanted:
                break
            first, second = sorted((number, (number + step) % len(hosts)))
            if (pair := (hosts[first], hosts[second])) not in planned:
                planned.add(pair)
                partners.update(pair)
                added.append(pair)
    return [*filter(None, kept), *into_rounds(added)]


def into_rounds(pairs: Iterable[HostPair]) -> list[Round]:
    """Put each pair into the first round in which both of its hosts are free."""
    rounds: defaultdict[int, Round] = defaultdict(list)
    busy: defaultdict[str, set[int]] = defaultdict(set)
    for a, b in pairs:
        number = next(n for n in itertools.count() if n not in busy[a] and n not in busy[b])
        rounds[number].append((a, b))
        busy[a].add(number)
        busy[b].add(number)
    return list(rounds.values())
