"""Tasks on the report in an output directory."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fabci.tasks._flags import OUT, TAP, Flag, fabci_task

if TYPE_CHECKING:
    from fabci.tasks._call import Call


@fabci_task(OUT)
def new_report(call: Call) -> None:
    """Start a fresh report, so that earlier results in the directory no longer count."""
    call.run.out.reset()


@fabci_task(
    Flag("verbose", "List every case.", kind=bool),
    Flag("format", "What to print: text (default), markdown or tap."),
    TAP,
    OUT,
)
def summarize(call: Call) -> None:
    """Print the failures and totals of everything in the report, and render its files again."""
    from fabci.model import values
    from fabci.reports.markdown import render_markdown
    from fabci.reports.tap import render_tap

    form = call.value("format", values.one_of("text", "markdown", "tap"), "text")
    out = call.run.out
    suites = out.read().suites
    if not out.exists:
        call.run.console.warn(f"there is no report in {out.path}")
    else:
        try:
            out.publish(suites, tap=call.run.settings.tap)
        except PermissionError as error:  # a report that one may only read
            call.run.console.warn(f"the report's files are left as they are: {error.strerror}")
    if form == "text":
        call.summarize(suites, verbose=bool(call.flags.get("verbose")))
    else:
        pieces = render_tap(suites) if form == "tap" else [render_markdown(suites)]
        call.say(piece.removesuffix("\n") for piece in pieces)


@fabci_task(OUT)
def exit_status(call: Call) -> None:
    """Exit with the verdict of the whole report, which Make and Nox flatten."""
    from fabci.model.results import exit_code
    from fabci.reports.summary import verdict_line

    suites = call.run.out.read().suites
    call.say([verdict_line(suites)])
    call.exit_code = exit_code(suites)
