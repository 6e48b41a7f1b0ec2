"""Divides tests among workers by their durations, and reads and writes files of durations."""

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
from typing import Annotated, TypeVar

import msgspec

from fabci.config.settings import Settings
from fabci.execution.files import file_name, replace_atomically
from fabci.execution.locks import locked
from fabci.model.errors import UsageError, explain
from fabci.model.results import TESTS, WHOLE_SUITE, Outcome, Suite, tally
from fabci.model.text import decode
from fabci.results.report_file import RESULTS
from fabci.results.store import load_report

FORMAT, VERSION = "fabci-durations", 1

ITEM = "item"
"""The property of a suite that goes to one worker as a whole. It holds the name to shard by."""
Item = TypeVar("Item")
_SHORTEST = 0.001
"""The least duration in seconds. googletest reports 0 ms for quick tests, but thousands add up."""


@functools.lru_cache(maxsize=4)
def _decode_durations(path: Path, data: bytes) -> dict[str, float]:
    try:
        content = msgspec.json.decode(decode(data), type=dict[str, object])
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
    """Return seconds by test name, from fabci's own format or from a plain JSON object."""
    try:
        return _decode_durations(path, path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read the durations in {explain(error)}") from None


def encode_durations(seconds: Mapping[str, float]) -> bytes:
    rounded = {name: round(seconds[name], 3) for name in sorted(seconds)}
    content = {"format": FORMAT, "version": VERSION, "seconds": rounded}
    return msgspec.json.format(msgspec.json.encode(content), indent=1) + b"\n"


def write_durations(path: Path, directories: Sequence[Path]) -> int:
    """Write the durations in some reports to a file, and return how many the file holds.

    It keeps its entries for tests that the reports lack.
    """
    suites = []
    for directory in directories:
        if not (directory / RESULTS).is_file():
            raise UsageError(f"there is no report in {directory}")
        suites += load_report(directory / RESULTS).suites
    seconds = {**(read_durations(path) if path.exists() else {}), **_durations_in(suites)}
    replace_atomically(path, encode_durations(seconds))
    return len(seconds)


def _durations_in(suites: Sequence[Suite]) -> dict[str, float]:
    """Return each test's mean duration over the suites that ran it."""
    seen: defaultdict[str, list[float]] = defaultdict(list)
    for suite in (suite for suite in suites if suite.kind == TESTS):
        if ITEM in suite.properties:
            seen[suite.properties[ITEM]].append(tally(suite.cases).seconds)
        for case in suite.cases:
            ran = case.outcome is not Outcome.SKIPPED or case.duration
            if ran and not case.name.startswith(WHOLE_SUITE):
                seen[case.name].append(case.duration)
    return {name: sum(times) / len(times) for name, times in seen.items()}


class _StoredDurations(msgspec.Struct):
    format: str
    version: int
    seconds: dict[str, Annotated[float, msgspec.Meta(ge=0)]]


class DurationHistory:
    """How long tests took on this machine in earlier runs.

    It only serves to save time, so errors in reading or writing it are ignored. A file that is not
    in fabci's format is never overwritten.
    """

    def __init__(self, state: Path, key: str) -> None:
        self._path = state / "durations" / f"{file_name(key)}.json"

    def read(self) -> Mapping[str, float]:
        try:
            # fabci wrote it, so there is no encoding to find out, which takes a slow import.
            stored = msgspec.json.decode(self._path.read_bytes(), type=_StoredDurations)
        except (OSError, UnicodeDecodeError, msgspec.MsgspecError):
            return {}
        return stored.seconds if stored.format == FORMAT and stored.version <= VERSION else {}

    def update(self, seconds: Mapping[str, float]) -> None:
        if not seconds:
            return
        with contextlib.suppress(OSError, UsageError), locked(self._path.with_suffix(".lock")):
            earlier = self.read() or (read_durations(self._path) if self._path.exists() else {})
            replace_atomically(self._path, encode_durations({**earlier, **seconds}))


def estimates(names: Sequence[str], known: Mapping[str, float], default: float) -> list[float]:
    """Return a duration for each name. Unknown names get the mean of the known ones."""
    found = [known[name] for name in names if name in known]
    usual = statistics.fmean(found) if found else default
    return [max(known.get(name, usual), _SHORTEST) for name in names]


def balance(weights: Sequence[float], bins: int) -> list[list[int]]:
    """Divide weights evenly among bins, and return the indexes in each bin.

    The heaviest goes first, each into the bin that is lightest so far. So equal weights are
    assigned round robin.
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
    """One worker's part of the tests.

    It depends only on inputs that all workers have in common, and never on a machine's own history,
    so the workers agree without talking to each other.
    """

    worker: int = 0
    nworkers: int = 1
    durations: Mapping[str, float] = field(default_factory=dict)
    _assigned: list[list[str]] = field(default_factory=list, init=False, compare=False, repr=False)
    """The names that `take` has assigned to each worker so far."""

    @classmethod
    def of(cls, settings: Settings) -> "Shard":
        durations = read_durations(Path(settings.durations)) if settings.durations else {}
        return cls(settings.worker, settings.nworkers, durations)

    def take(self, items: Sequence[Item], name: Callable[[Item], str]) -> list[Item]:
        """Return this worker's items, in their original order."""
        if self.nworkers == 1:
            return list(items)
        names = list(map(name, items))
        bins = balance(estimates(names, self.durations, 1.0), self.nworkers)
        self._assigned.extend(sorted(names[index] for index in one) for one in bins)
        mine = bins[self.worker] if self.worker < len(bins) else []
        return [items[index] for index in sorted(mine)]

    def for_another_suite(self) -> "Shard":
        """Return a copy that has assigned nothing yet."""
        return replace(self)

    @property
    def name_parts(self) -> list[str]:
        return [f"worker{self.worker}of{self.nworkers}"] if self.nworkers > 1 else []

    @property
    def properties(self) -> dict[str, str]:
        """What a suite stores, so that the workers' reports can be checked when they are merged.

        `listed` is equal on all workers only if they divided the same tests in the same way.
        """
        if self.nworkers == 1:
            return {}
        digest = hashlib.sha256(ascii(self._assigned).encode()).hexdigest()[:6]
        listed = f"{sum(map(len, self._assigned))} ({digest})"
        return {"shard": f"{self.worker} of {self.nworkers}", "listed": listed}

    @property
    def flags_for_all(self) -> dict[str, int]:
        """The flags that turn sharding off in a reproduce line, whatever the environment says."""
        return {"worker": 0, "nworkers": 1} if self.nworkers > 1 else {}
