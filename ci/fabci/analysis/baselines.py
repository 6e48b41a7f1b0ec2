"""Finds, for each suite of a report, the runs that it is to be compared with."""

import sqlite3
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from fabci.analysis.history import database
from fabci.analysis.history.database import SuiteRun, entry_of
from fabci.config.settings import Settings
from fabci.model.errors import UsageError, explain
from fabci.model.results import COMPARISON, TESTS, Suite
from fabci.results.attempts import is_open
from fabci.results.identity import is_pipeline, is_waived
from fabci.results.store import RESULTS, load_report

Item = TypeVar("Item")


@dataclass(eq=False)
class SuiteBaseline:
    """One suite. Either side may be empty."""

    now: list[SuiteRun]
    """Its shards."""
    before: list[SuiteRun] = field(default_factory=list)
    """The latest first."""

    @property
    def first(self) -> SuiteRun:
        return (self.now or self.before)[0]

    @property
    def name(self) -> str:
        return self.first.identity.name


def comparable(settings: Settings, suites: Iterable[Suite], file: str = "") -> list[SuiteRun]:
    kept = (one for one in suites if one.kind != COMPARISON and not is_waived(one))
    return [entry_of(settings, suite, file) for suite in kept]


def from_files(
    settings: Settings, now: Sequence[SuiteRun], paths: Sequence[Path], *, partial: bool
) -> list[SuiteBaseline]:
    """Unless this run is `partial`, it was to have every suite of the files."""
    every = [one for path in paths for one in comparable(settings, _read(path), str(path))]
    own = {one.stamp for one in now}
    others = _latest_first({one.stamp: one for one in every if one.stamp not in own}.values())
    if every and not others:
        raise UsageError(f"--baseline: {paths[0]} holds the very run that is to be compared")
    by_key = _grouped(others, lambda one: one.identity.key)
    pairs = _pair_up(now, lambda one: by_key.get(one.identity.key, []))
    if partial:
        return pairs
    taken = {one for pair in pairs for one in pair.before}
    return [*pairs, *_gone(one for one in others if one not in taken)]


def from_history(
    db: sqlite3.Connection, settings: Settings, now: Sequence[SuiteRun], branch: str
) -> list[SuiteBaseline]:
    """A branch has the suites of many jobs. This run was to have only those of its own."""
    own = {one.stamp for one in now}

    def earlier(like: SuiteRun) -> list[SuiteRun]:
        found = database.of_branch(db, branch, like.identity.key, _project(settings, like))
        if not (itself := [one for one in found if one.stamp in own]):
            return found
        # On the branch itself: not what came later, nor an earlier attempt of this CI build.
        start, build = itself[-1].started, itself[-1].ci_build or None
        return [one for one in found if one.started < start and one.ci_build != build]

    pairs = _pair_up(now, earlier)
    taken = {one.stamp for pair in pairs for one in pair.before} | own
    names = {pair.name for pair in pairs}
    missing = []
    for pair in (one for one in pairs if one.before and is_pipeline(one.first.properties)):
        jobs = {case.name for shard in pair.now for case in shard.cases()}
        for latest in pair.before:
            if not jobs:
                break
            had = {case.name: case for case in latest.cases() if case.name in jobs}
            then = database.of_run(db, branch, latest.run) if had else []
            missing += [one for one in then if one.identity.job in had]
            # A job that never came to its tests does not tell which it has. An earlier run may.
            tested = {one.identity.job for one in then if one.kind == TESTS}
            jobs -= {name for name, case in had.items() if name in tested or not is_open(case)}
    left = (one for one in missing if one.stamp not in taken and one.identity.name not in names)
    return [*pairs, *_gone(left)]


def _read(path: Path) -> list[Suite]:
    try:
        return load_report(path / RESULTS if path.is_dir() else path).suites
    except OSError as error:
        raise UsageError(f"--baseline: cannot read {explain(error)}") from None
    except UsageError as error:
        raise UsageError(f"--baseline: {str(error).partition('. Move it')[0]}") from None


def _project(settings: Settings, entry: SuiteRun) -> str | None:
    """None for a cell that was skipped before it came to its build, and so does not say."""
    named = settings.history.project or entry.properties.get("project")
    is_cell = "provider" in entry.properties or "compiler" in entry.properties
    return named or (None if is_cell else settings.project)


def _pair_up(
    now: Sequence[SuiteRun], with_key_of: Callable[[SuiteRun], list[SuiteRun]]
) -> list[SuiteBaseline]:
    pairs = [
        SuiteBaseline(shards) for shards in _grouped(now, lambda one: one.identity.name).values()
    ]
    for alike in _grouped(pairs, lambda pair: pair.first.identity.key).values():
        alike.sort(key=lambda pair: -pair.first.started)
        _share_out(alike, with_key_of(alike[0].first), _TRAITS)
    return pairs


_Trait = Callable[[SuiteRun], str]
_TRAITS: tuple[_Trait, ...] = (
    lambda one: one.identity.job,
    lambda one: one.hardware,
    lambda one: one.identity.prefix,
)


def _share_out(
    pairs: Sequence[SuiteBaseline], runs: list[SuiteRun], traits: Sequence[_Trait]
) -> None:
    """Suites with one key take the runs that are most like them. The rest pair up in order."""
    if not traits:
        names = _grouped(runs, lambda one: one.run).values()
        has_twins = any(len({one.identity.name for one in run}) > 1 for run in names)
        if len(pairs) == 1 and not has_twins:
            pairs[0].before = runs  # whatever their paths were
            return
    trait = traits[0] if traits else lambda one: one.identity.name
    theirs, ours = _grouped(runs, trait), _grouped(pairs, lambda pair: trait(pair.first))
    free = (found for value, found in theirs.items() if value not in ours)
    for value, some in ours.items():
        found = theirs.get(value) or next(free, [])
        if traits:
            _share_out(some, found, traits[1:])
        else:
            some[0].before = found


def _gone(runs: Iterable[SuiteRun]) -> list[SuiteBaseline]:
    tests = _latest_first(one for one in runs if one.kind == TESTS)
    return [
        SuiteBaseline([], found)
        for found in _grouped(tests, lambda one: one.identity.name).values()
    ]


def _latest_first(runs: Iterable[SuiteRun]) -> list[SuiteRun]:
    return sorted(runs, key=lambda one: -one.started)


def _grouped(items: Iterable[Item], by: Callable[[Item], str]) -> dict[str, list[Item]]:
    groups: dict[str, list[Item]] = {}
    for item in items:
        groups.setdefault(by(item), []).append(item)
    return groups
