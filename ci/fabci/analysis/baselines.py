"""Find, for each suite of a report, the earlier runs that `compare` compares it with."""

import sqlite3
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from fabci.analysis.history import database
from fabci.analysis.history.database import SuiteRun, suite_run_of
from fabci.config.settings import Settings
from fabci.model.errors import UsageError, explain
from fabci.model.results import COMPARISON, TESTS, Suite
from fabci.results.attempts import needs_rerun
from fabci.results.file_format import UnreadableReport
from fabci.results.identity import is_pipeline, is_skipped_pipeline
from fabci.results.report_file import RESULTS
from fabci.results.store import load_report

Item = TypeVar("Item")


@dataclass(eq=False)
class SuiteBaseline:
    """One suite's runs in this report, paired with its earlier runs. Either may be empty."""

    current: list[SuiteRun]
    """The suite's shards in this report. Empty if the suite has gone missing."""
    earlier: list[SuiteRun] = field(default_factory=list)
    """The runs of the baseline, latest first."""

    @property
    def first(self) -> SuiteRun:
        return (self.current or self.earlier)[0]

    @property
    def name(self) -> str:
        return self.first.identity.name


def comparable(settings: Settings, suites: Iterable[Suite], file: str = "") -> list[SuiteRun]:
    """Return the suites that can be compared: all but comparisons and skipped pipelines."""
    kept = (one for one in suites if one.kind != COMPARISON and not is_skipped_pipeline(one))
    return [suite_run_of(settings, suite, file) for suite in kept]


def from_files(
    settings: Settings, current: Sequence[SuiteRun], paths: Sequence[Path], *, partial: bool
) -> list[SuiteBaseline]:
    """Take the baselines from results files.

    Unless this run is `partial`, a suite that only the files have is returned as missing.
    """
    every = [one for path in paths for one in comparable(settings, _read(path), str(path))]
    own = {one.unique_id for one in current}
    others = _latest_first(
        {one.unique_id: one for one in every if one.unique_id not in own}.values()
    )
    if every and not others:
        raise UsageError(f"--baseline: {paths[0]} holds the very run that is to be compared")
    by_key = _grouped(others, lambda one: one.identity.key)
    pairs = _match_baselines(current, lambda one: by_key.get(one.identity.key, []))
    if partial:
        return pairs
    taken = {one for pair in pairs for one in pair.earlier}
    return [*pairs, *_missing_suites(one for one in others if one not in taken)]


def from_history(
    db: sqlite3.Connection, settings: Settings, current: Sequence[SuiteRun], branch: str
) -> list[SuiteBaseline]:
    """Take the baselines from a branch in the history.

    A branch has the suites of many jobs, so a suite counts as missing only if it belonged to a
    pipeline job that this run has too.
    """
    own = {one.unique_id for one in current}

    def earlier(like: SuiteRun) -> list[SuiteRun]:
        found = database.runs_on_branch(db, branch, like.identity.key, _project(settings, like))
        if not (own_runs := [one for one in found if one.unique_id in own]):
            return found
        # This run is itself on the branch. Leave out later runs, and earlier attempts of the same
        # CI build.
        start, build = own_runs[-1].started, own_runs[-1].ci_build or None
        return [one for one in found if one.started < start and one.ci_build != build]

    pairs = _match_baselines(current, earlier)
    taken = {one.unique_id for pair in pairs for one in pair.earlier} | own
    names = {pair.name for pair in pairs}
    missing = []
    for pair in (one for one in pairs if one.earlier and is_pipeline(one.first.properties)):
        jobs = {case.name for shard in pair.current for case in shard.cases()}
        for latest in pair.earlier:
            if not jobs:
                break
            job_cases = {case.name: case for case in latest.cases() if case.name in jobs}
            suites_of_task = database.runs_of_task(db, branch, latest.run) if job_cases else []
            missing += [one for one in suites_of_task if one.identity.job in job_cases]
            # A job that never reached its tests does not show which suites it has, so look for it
            # in an earlier run.
            tested = {one.identity.job for one in suites_of_task if one.kind == TESTS}
            jobs -= {
                name for name, case in job_cases.items() if name in tested or not needs_rerun(case)
            }
    left = (one for one in missing if one.unique_id not in taken and one.identity.name not in names)
    return [*pairs, *_missing_suites(left)]


def _read(path: Path) -> list[Suite]:
    try:
        return load_report(path / RESULTS if path.is_dir() else path).suites
    except OSError as error:
        raise UsageError(f"--baseline: cannot read {explain(error)}") from None
    except UnreadableReport as error:
        raise UsageError(f"--baseline: {error.problem}") from None


def _project(settings: Settings, run: SuiteRun) -> str | None:
    """Return the project whose runs to use, or None for any.

    A matrix cell that was skipped before its build does not record its project.
    """
    named = settings.history.project or run.properties.get("project")
    is_cell = "provider" in run.properties or "compiler" in run.properties
    return named or (None if is_cell else settings.project)


def _match_baselines(
    current: Sequence[SuiteRun], with_key_of: Callable[[SuiteRun], list[SuiteRun]]
) -> list[SuiteBaseline]:
    pairs = [
        SuiteBaseline(shards)
        for shards in _grouped(current, lambda one: one.identity.name).values()
    ]
    for same_key in _grouped(pairs, lambda pair: pair.first.identity.key).values():
        same_key.sort(key=lambda pair: -pair.first.started)
        _assign_runs(same_key, with_key_of(same_key[0].first), _TRAITS)
    return pairs


_Trait = Callable[[SuiteRun], str]
_TRAITS: tuple[_Trait, ...] = (
    lambda one: one.identity.job,
    lambda one: one.hardware,
    lambda one: one.identity.prefix,
)


def _assign_runs(
    pairs: Sequence[SuiteBaseline], runs: list[SuiteRun], traits: Sequence[_Trait]
) -> None:
    """Divide earlier runs among suites that have the same key.

    Runs are matched with suites by each of `traits` in turn (job, hardware, prefix), and last by
    name. Suites and runs that have no match are paired in order.
    """
    if not traits:
        names = _grouped(runs, lambda one: one.run).values()
        has_several_per_task = any(len({one.identity.name for one in run}) > 1 for run in names)
        if len(pairs) == 1 and not has_several_per_task:
            # There is nothing to mix up, so the suites' full names need not match.
            pairs[0].earlier = runs
            return
    trait = traits[0] if traits else lambda one: one.identity.name
    runs_by_trait = _grouped(runs, trait)
    pairs_by_trait = _grouped(pairs, lambda pair: trait(pair.first))
    unmatched = (found for value, found in runs_by_trait.items() if value not in pairs_by_trait)
    for value, some in pairs_by_trait.items():
        found = runs_by_trait.get(value) or next(unmatched, [])
        if traits:
            _assign_runs(some, found, traits[1:])
        else:
            some[0].earlier = found


def _missing_suites(runs: Iterable[SuiteRun]) -> list[SuiteBaseline]:
    """Return a baseline with no current run for each test suite among `runs`."""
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
