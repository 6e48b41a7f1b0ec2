"""Divides work among the workers of a CI job, and among the processes of one."""

import contextlib
import functools
import hashlib
import heapq
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import msgspec

from fabci.config.settings import Settings
from fabci.execution.files import file_name, replace_atomically
from fabci.execution.locks import locked
from fabci.model.errors import UsageError, explain
from fabci.model.results import TESTS, WHOLE_SUITE, Outcome, Suite, tally
from fabci.model.text import encoding_of
from fabci.results.store import RESULTS, load_report

FORMAT, VERSION = "fabci-durations", 1

ITEM = "item"
"""The property of a suite that is dealt to a worker whole, under this name."""
Item = TypeVar("Item")
_SHORTEST = 0.001
"""googletest counts in milliseconds, and thousands of tests that take 0 do take time."""


@functools.lru_cache(maxsize=4)
def _decoded(path: Path, data: bytes) -> dict[str, float]:
    try:
        content = msgspec.json.decode(data.decode(encoding_of(data)), type=dict[str, object])
        if content.get("format") == FORMAT:
            if msgspec.convert(content.get("version"), int) > VERSION:
                raise UsageError(f"{path} has format version {content['version']}: upgrade fabci")
            seconds = msgspec.convert(content.get("seconds"), dict[str, float])
        elif content.get("format") == "fabci-results":
            raise UsageError(f"{path} is a report. shard.write-durations makes durations of it")
        else:
            seconds = msgspec.convert(content, dict[str, float])
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is not JSON of names and seconds: {error}") from None
    for name in (name for name, value in seconds.items() if not 0 <= value < math.inf):
        raise UsageError(f'{path}: "{name}" cannot take {seconds[name]:g} seconds')
    return seconds


def read_durations(path: Path) -> Mapping[str, float]:
    """Seconds by name, from fabci's own file or from a plain JSON object."""
    try:
        return _decoded(path, path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read the durations in {explain(error)}") from None


def encode_durations(seconds: Mapping[str, float]) -> bytes:
    rounded = {name: round(seconds[name], 3) for name in sorted(seconds)}
    content = {"format": FORMAT, "version": VERSION, "seconds": rounded}
    return msgspec.json.format(msgspec.json.encode(content), indent=1) + b"\n"


def write_durations(path: Path, directories: Sequence[Path]) -> int:
    """Returns their number. What the file has of tests that these reports lack stays."""
    suites = []
    for directory in directories:
        if not (directory / RESULTS).is_file():
            raise UsageError(f"there is no report in {directory}")
        suites += load_report(directory / RESULTS).suites
    seconds = {**(read_durations(path) if path.exists() else {}), **_durations_in(suites)}
    replace_atomically(path, encode_durations(seconds))
    return len(seconds)


def _durations_in(suites: Sequence[Suite]) -> dict[str, float]:
    """The mean for each name, over the suites that ran it."""
    seen: defaultdict[str, list[float]] = defaultdict(list)
    for suite in (suite for suite in suites if suite.kind == TESTS):
        if ITEM in suite.properties:
            seen[suite.properties[ITEM]].append(tally(suite.cases).seconds)
        for case in suite.cases:
            ran = case.outcome is not Outcome.SKIPPED or case.duration
            if ran and not case.name.startswith(WHOLE_SUITE):
                seen[case.name].append(case.duration)
    return {name: sum(times) / len(times) for name, times in seen.items()}


class DurationHistory:
    """It only saves time, so trouble with it stops no run, and a file that is not ours stays."""

    def __init__(self, state: Path, key: str) -> None:
        self._path = state / "durations" / f"{file_name(key)}.json"

    def read(self) -> Mapping[str, float]:
        try:
            return read_durations(self._path)
        except UsageError:
            return {}

    def update(self, seconds: Mapping[str, float]) -> None:
        if not seconds:
            return
        with contextlib.suppress(OSError, UsageError), locked(self._path.with_suffix(".lock")):
            earlier = read_durations(self._path) if self._path.exists() else {}
            replace_atomically(self._path, encode_durations({**earlier, **seconds}))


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
