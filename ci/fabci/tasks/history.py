"""Tasks on the history of results, and `compare`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from fabci.runtime.definition import REPEATABLE, Flag
from fabci.tasks.definition import FabciTask, fabci_task
from fabci.tasks.flags import DRY_RUN, OUT, TAP

if TYPE_CHECKING:
    from fabci.analysis.history.listing import HistoryQuery
    from fabci.config.settings import Settings
    from fabci.runtime.call import Call

_QUERY = (
    Flag("limit", "List this many tests. Default: 20."),
    Flag("since", "Look this far back, such as 7d. Default: 30d."),
    Flag("branch", "Take only the runs of this branch. Default: all runs."),
    Flag("suite", "Take only the suites whose name matches this regular expression."),
)


@fabci_task(*_QUERY)
def flaky(call: Call) -> None:
    """List the tests that pass on a retry, or both pass and fail on one build."""
    from fabci.analysis.history.listing import flakiest

    _list(call, flakiest)


@fabci_task(*_QUERY)
def slowest(call: Call) -> None:
    """List the tests that take longest, by the median of their passes."""
    from fabci.analysis.history import listing

    _list(call, listing.slowest)


@fabci_task(
    Flag("older_than", "Remove the runs that are older than this. Default: 90d.", "history.keep"),
    Flag("all", "Remove every run, or a damaged history.", kind=bool),
    DRY_RUN,
)
def prune(call: Call) -> None:
    """Remove old runs from the history, and give their space back."""
    from fabci.analysis.history import prune
    from fabci.model.errors import UsageError

    if call.flags.get("all") and "older_than" in call.flags:
        raise UsageError("--all does not go with --older-than")
    context = call.context
    age = None if call.flags.get("all") else context.settings.history.keep
    _say(call, lambda: [prune.prune(context.settings, age, dry_run=context.dry_run)])


@fabci_task(
    Flag("baseline", "A results.json or an output directory. Can be repeated.", kind=list),
    Flag("branch", "Branch in the history to compare with. Default: the target.", "change.target"),
    Flag(
        "accept",
        "Pattern for tests or suites that are lost or slower on purpose. Can be repeated.",
        kind=list,
    ),
    Flag("partial", "This run is only a part of --baseline: ignore its other suites.", kind=bool),
    Flag("allow_no_baseline", "Succeed even if there is nothing to compare with.", kind=bool),
    Flag("runs", "Runs of the baseline that give the noise. Default: 20.", "history.runs"),
    Flag("tolerance", "Smallest change of a measurement that counts.", "performance.tolerance"),
    Flag("verbose", "List every finding, and not only the first of each kind.", kind=bool),
    TAP,
    OUT,
    DRY_RUN._replace(help="Print the findings, and leave the report as it is."),
    traits=REPEATABLE,
)
def compare(call: Call) -> None:
    """Compare the report with a baseline: new failures, fixes, lost coverage and slowdowns."""
    from fabci.analysis import comparison
    from fabci.model.errors import UsageError

    files = call.values("baseline", Path)
    if files and "branch" in call.flags:
        raise UsageError("--branch does not go with --baseline")
    switches = {n: bool(call.flags.get(n)) for n in ("partial", "allow_no_baseline", "verbose")}
    request = comparison.CompareRequest(files, call.values("accept", str), **switches)
    call.exit_code = comparison.compare(call.context, request)


def _query(call: Call) -> HistoryQuery:
    from fabci.analysis.history.listing import HistoryQuery
    from fabci.model import values
    from fabci.model.text import printable
    from fabci.reports.ci_systems import branch_of

    return HistoryQuery(
        call.value("limit", values.positive_number, "20"),
        call.value("since", values.duration, "30d"),
        next(map(branch_of, call.values("branch", printable)), None),
        next(iter(call.values("suite", values.regex)), None),
    )


def _list(call: Call, table: Callable[[Settings, HistoryQuery], list[str]]) -> None:
    """Print a table of the history, and warn if a limit has cut the runs that it is made from."""
    from fabci.analysis.history.listing import truncation_warnings

    def lines() -> list[str]:
        settings, query = call.context.settings, _query(call)
        for warning in truncation_warnings(settings, query):
            call.context.console.warn(warning)
        return table(settings, query)

    _say(call, lines)


def _say(call: Call, lines: Callable[[], list[str]]) -> None:
    from fabci.analysis.history.database import HistoryUnusable

    try:
        call.say(lines())
    except HistoryUnusable as trouble:
        call.context.console.warn(f"cannot use the history: {trouble}")


TASKS: tuple[FabciTask, ...] = (flaky, slowest, prune)
TOP_LEVEL: tuple[FabciTask, ...] = (compare,)
