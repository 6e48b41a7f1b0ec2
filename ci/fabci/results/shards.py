"""Checks that the shards of a suite add up to all of its tests, where a report merges them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fabci.model.results import NOTHING_PASSED, Case, Outcome, ShardScope, Suite
from fabci.results.identity import identify
from fabci.results.plan import derived_suite, no_result

_SHARD = re.compile(r"(\d+) of (\d+)")


@dataclass
class ShardSet:
    """The shards of one suite that a report holds."""

    name: str
    nworkers: int
    by_worker: dict[int, list[Suite]]

    @property
    def suites(self) -> list[Suite]:
        return [suite for suites in self.by_worker.values() for suite in suites]

    @property
    def is_merged(self) -> bool:
        """True if the report has to hold every shard, and not only those of some workers."""
        scopes = {suite.shard_scope for suite in self.suites}
        is_converted = any("log" in suite.properties for suite in self.suites)
        if is_converted or ShardScope.ALL in scopes or len(self.by_worker) == self.nworkers:
            return True
        return len(self.by_worker) > 1 and ShardScope.SELECTED not in scopes


def shard_sets(suites: Sequence[Suite]) -> list[ShardSet]:
    found: defaultdict[tuple[str, int], dict[int, list[Suite]]] = defaultdict(dict)
    for suite in suites:
        if "log" in suite.properties:  # a worker's junit.xml, whose file may have any name
            if shard := _SHARD.fullmatch(suite.properties.get("shard", "")):
                found["logs", int(shard[2])].setdefault(int(shard[1]), []).append(suite)
        elif (
            "worker" in suite.name and (who := identify(suite.name, suite.properties)).nworkers > 1
        ):
            found[who.key, who.nworkers].setdefault(who.worker, []).append(suite)
    return [ShardSet(name, nworkers, shards) for (name, nworkers), shards in found.items()]


def own_shard(suites: Sequence[Suite]) -> dict[str, str]:
    """Return the `shard` and `listed` properties of one worker's report, or {} for any other."""
    sets = shard_sets(suites)
    shards = {(worker, one.nworkers) for one in sets for worker in one.by_worker}
    if len(shards) != 1:
        return {}
    listed = sorted(suite.properties.get("listed", "") for one in sets for suite in one.suites)
    return {"shard": "{} of {}".format(*shards.pop()), "listed": ", ".join(filter(None, listed))}


def shard_errors(sets: Sequence[ShardSet]) -> list[Suite]:
    """Return a suite with a case for each problem of the merged shards, or none if all is well."""
    cases = [case for one in sets if one.is_merged for case in _errors(one)]
    if not cases:
        return []
    first = sets[0].suites[0]
    return [derived_suite("shards", cases, first.host, first.started)]


def _errors(shards: ShardSet) -> Iterator[Case]:
    # Cells of a pipeline may run suites of the same name, so each worker has to have as many.
    most = max(map(len, shards.by_worker.values()))
    lacking = (n for n in range(shards.nworkers) if len(shards.by_worker.get(n, ())) < most)
    name = f"{shards.name} on {shards.nworkers} workers"
    if workers := ", ".join(map(str, lacking)):
        yield no_result(name, f"a shard is missing: the report has no results of worker {workers}")
        return
    listings = {
        worker: Counter(suite.properties.get("listed", "nothing") for suite in suites)
        for worker, suites in sorted(shards.by_worker.items())
    }
    if other := next((n for n, listed in listings.items() if listed != listings[0]), None):
        first, second = (", ".join(listings[n]) for n in (0, other))
        yield no_result(
            name,
            f"the shards listed different tests, or divided them by different durations, so some "
            f"may not have run: worker 0 listed {first}, and worker {other} listed {second}",
        )
    elif all(suite.unproved for suite in shards.suites):
        cause = max((suite.unproved for suite in shards.suites), key=len)
        yield Case(name, Outcome.FAILED, f"{NOTHING_PASSED} in any shard: {cause}")
