"""Takes the results of another output directory into this one."""

import os
from pathlib import Path

from msgspec.structs import replace

from fabci.model.results import BUILD, Case, Report, ShardScope, StoredCases, Suite
from fabci.results.store import ResultStore


def adopt(
    out: ResultStore,
    report: Report,
    directory: Path,
    label: str,
    *,
    builds_too: bool = False,
    shards: ShardScope = ShardScope.ALL,
) -> list[Suite]:
    """The suites of the report in `directory`, which lies below `out`'s logs, as `out` holds them.

    Test suites, or with `builds_too` all, are named `LABEL/NAME`. Nothing is saved.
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

    def adopted(suite: Suite) -> Suite:
        cases = map(moved, suite.cases)
        return replace(
            suite,
            name=f"{label}/{suite.name}" if builds_too or suite.kind != BUILD else suite.name,
            invocation=None,
            job=label,
            shard_scope=shards,
            cases=out.spool.take(cases) if isinstance(suite.cases, StoredCases) else list(cases),
        )

    return [adopted(suite) for suite in report.suites]
