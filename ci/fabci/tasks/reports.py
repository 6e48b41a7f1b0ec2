"""Tasks on the report in an output directory."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fabci.tasks._flags import OUT, fabci_task

if TYPE_CHECKING:
    from fabci.tasks._call import Call


@fabci_task(OUT)
def new_report(call: Call) -> None:
    """Start a fresh report, so that earlier results in the directory no longer count."""
    call.run.out.reset()


@fabci_task(OUT)
def summarize(call: Call) -> None:
    """Print the failures and totals of everything in the report."""
    from fabci.reports.summary import summary

    call.say(summary(call.run.out.read().suites, call.run.out.path))


@fabci_task(OUT)
def exit_status(call: Call) -> None:
    """Exit with the verdict of the whole report, which Make and Nox flatten."""
    from fabci.model.results import exit_code
    from fabci.reports.summary import verdict_line

    suites = call.run.out.read().suites
    call.say([verdict_line(suites)])
    call.exit_code = exit_code(suites)
