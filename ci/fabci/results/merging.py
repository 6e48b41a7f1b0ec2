"""Merges the results of another output directory, such as a job's, into this report."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from fabci.model.results import BUILD, Case, Report, ShardScope, StoredCases, Suite
from fabci.results.attempts import really_failed
from fabci.results.earlier_runs import cases_to_keep
from fabci.results.identity import identify
from fabci.results.store import ResultStore


def import_suites(
    out: ResultStore,
    report: Report,
    directory: Path,
    label: str,
    *,
    builds_too: bool = False,
    shards: ShardScope = ShardScope.ALL,
) -> list[Suite]:
    """Return the suites of `report` with names and log paths that fit the report in `out`.

    `directory` is where `report` was written, and lies below `out`. Suites are renamed
    `LABEL/NAME`, but builds only with `builds_too`. The caller saves them.
    """
    below = directory.absolute().relative_to(out.path.absolute())

    def moved(case: Case) -> Case:
        outputs = (output for attempt in (*case.earlier, case) for output in attempt.outputs)
        for output in (output for output in outputs if output.log):
            log = os.path.normpath(f"{below}/{output.log}")
            is_inside = log.startswith(f"{below}/") and not output.log.startswith("/")
            output.log = log if is_inside else ""
        case.invocation = None
        return case

    def imported(suite: Suite) -> Suite:
        cases = map(moved, suite.cases)
        return replace(
            suite,
            name=f"{label}/{suite.name}" if builds_too or suite.kind != BUILD else suite.name,
            invocation=None,
            job=label,
            shard_scope=shards,
            cases=out.spool.take(cases) if isinstance(suite.cases, StoredCases) else list(cases),
        )

    return [imported(suite) for suite in report.suites]


def with_earlier_failures(earlier: Sequence[Suite], new: Sequence[Suite]) -> list[Suite]:
    """Return the suites of a job's new attempt, plus earlier failures that did not run again."""

    def key(suite: Suite) -> str:
        return identify(suite.name, suite.properties).key

    merged = {suite.name: suite for suite in new}
    by_key = {key(suite): suite.name for suite in new}
    for old in (suite for suite in earlier if any(map(really_failed, suite.cases))):
        name = old.name if old.name in merged else by_key.get(key(old), old.name)
        suite = merged.get(name) or replace(old, cases=[])
        kept = cases_to_keep(old, replace(suite, properties={}))
        kept.cases = [c for c in kept.cases if really_failed(c) or c.name in kept.suspects]
        for case in kept.cases:  # the job's directory now holds the new attempt's logs
            for attempt in (*case.earlier, case):
                attempt.outputs = [replace(output, log="") for output in attempt.outputs]
        if cases := list(kept.after(suite.cases)):
            merged[name] = replace(suite, cases=cases)
    return list(merged.values())
