"""`coverage`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from fabci.runtime.definition import Flag
from fabci.tasks.definition import fabci_task
from fabci.tasks.flags import OUT

if TYPE_CHECKING:
    from fabci.runtime.call import Call


@fabci_task(
    Flag("base", "Git ref to compare with. Lists the lines changed since then that no test ran."),
    Flag("min_changed", "Fail if tests ran less than this percentage of the changed lines."),
    Flag("min_total", "Fail if tests ran less than this percentage of all lines."),
    Flag("include", "Count only paths that start with this regex. Can be repeated.", kind=list),
    Flag("exclude", "Leave out paths that start with this regex. Can be repeated.", kind=list),
    Flag("merge", "Output directory of another run to add. Can be repeated.", kind=list),
    Flag("project", "Whose coverage to show. Default: the only one, or else the settings'."),
    Flag("repo", "Checkout of the source. Default: the directory that was built, or else this."),
    OUT,
)
def coverage(call: Call) -> None:
    """Merge the coverage of the report's tests in mode cov, and write coverage.xml."""
    from fabci.analysis.coverage import CoverageRequest, report_coverage
    from fabci.model import values
    from fabci.reports.coverage import coverage_text

    request = CoverageRequest(
        base=call.flags.get("base"),
        project=call.flags.get("project"),
        repo=next(iter(call.values("repo", Path)), None),
        merge=call.values("merge", Path),
        include=call.values("include", values.regex),
        exclude=call.values("exclude", values.regex),
        min_total=next(iter(call.values("min_total", _percentage)), None),
        min_changed=next(iter(call.values("min_changed", _percentage)), None),
    )
    call.say(coverage_text(report_coverage(call.context, request)))


def _percentage(text: str) -> float:
    try:
        if 0 <= (number := float(text.removesuffix("%"))) <= 100:
            return number
    except ValueError:
        pass
    raise ValueError(f'"{text}" is not a percentage from 0 to 100')
