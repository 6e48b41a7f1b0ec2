"""Divides work among the workers of a CI job, and among the processes of one."""

import hashlib
import heapq
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from fabci.config.settings import Settings
from fabci.suites.durations_file import read_durations

Item = TypeVar("Item")
_SHORTEST = 0.001
"""googletest counts in milliseconds, and thousands of tests that take 0 do take time."""


def estimates(names: Sequence[str], known: Mapping[str, float], default: float) -> list[float]:
    """An item without a duration is taken to be as long as the others are on average."""
    found = [known[name] for name in names if name in known]
    usual = statistics.fmean(found) if found else default
    return [max(known.get(name, usual), _SHORTEST) for name in names]


def balance(weights: Sequence[float], bins: int) -> list[list[int]]:
    """Indexes by bin. The heaviest goes first, each into the bin that is lightest so far.

    So equal weights are dealt like cards.
    """
    filled: list[list[int]] = [[] for _ in range(min(bins, len(weights)))]
    loads = [(0.0, number) for number in range(len(filled))]
    for index in sorted(range(len(weights)), key=lambda index: -weights[index]):
        load, number = loads[0]
        filled[number].append(index)
        heapq.heapreplace(loads, (load + weights[index], number))
    return filled


@dataclass(frozen=True)
class Shard:
    """One worker's part. It depends only on what all workers are given, never on their history."""

    worker: int = 0
    nworkers: int = 1
    durations: Mapping[str, float] = field(default_factory=dict)
    _dealt: list[list[str]] = field(default_factory=list, init=False, compare=False, repr=False)
    """What `take` has given to each worker so far. `for_another_suite` starts again."""

    @classmethod
    def of(cls, settings: Settings) -> "Shard":
        durations = read_durations(Path(settings.durations)) if settings.durations else {}
        return cls(settings.worker, settings.nworkers, durations)

    def take(self, items: Sequence[Item], name: Callable[[Item], str]) -> list[Item]:
        """This worker's items, in their order."""
        if self.nworkers == 1:
            return list(items)
        names = list(map(name, items))
        bins = balance(estimates(names, self.durations, 1.0), self.nworkers)
        self._dealt.extend(sorted(names[index] for index in one) for one in bins)
        mine = bins[self.worker] if self.worker < len(bins) else []
        return [items[index] for index in sorted(mine)]

    def for_another_suite(self) -> "Shard":
        return replace(self)

    @property
    def name_parts(self) -> list[str]:
        return [f"worker{self.worker}of{self.nworkers}"] if self.nworkers > 1 else []

    @property
    def properties(self) -> dict[str, str]:
        """`listed` is the same on all workers only if they dealt the same tests in the same way."""
        if self.nworkers == 1:
            return {}
        digest = hashlib.sha256(ascii(self._dealt).encode()).hexdigest()[:6]
        listed = f"{sum(map(len, self._dealt))} ({digest})"
        return {"shard": f"{self.worker} of {self.nworkers}", "listed": listed}

    @property
    def flags_for_all(self) -> dict[str, int]:
        """What makes a command take everything, whatever the variables say."""
        return {"worker": 0, "nworkers": 1} if self.nworkers > 1 else {}
