"""Tasks on the report in an output directory."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fabci.tasks._flags import DRY_RUN, OUT, RETRIES, TAP, Flag, fabci_task

if TYPE_CHECKING:
    from fabci.tasks._call import Call

VERBOSE = Flag("verbose", "List every case.", kind=bool)
RELEASE = Flag("release", "Call it a release, whatever pipeline.release found.", kind=bool)


@fabci_task(OUT)
def new_report(call: Call) -> None:
    """Start a fresh report, so that earlier results in the directory no longer count."""
    call.run.out.reset()


@fabci_task(
    VERBOSE,
    Flag("format", "What to print: text (default), markdown or tap."),
    RELEASE,
    Flag("send_mail", "Also send it, as pipeline.send-summary does.", kind=bool),
    TAP,
    OUT,
    DRY_RUN,
)
def summarize(call: Call) -> None:
    """Print the failures and totals of everything in the report, and render its files again."""
    from fabci.model import values
    from fabci.reports.markdown import render_markdown
    from fabci.reports.tap import render_tap
    from fabci.steps.digest import digest_of, release_of

    form = call.value("format", values.one_of("text", "markdown", "tap"), "text")
    out = call.run.out
    report = out.read()
    forced, verbose = (bool(call.flags.get(name)) for name in ("release", "verbose"))
    suites, release = call.run.shown_suites(report), release_of(call.run, report, forced=forced)
    if not out.exists:
        call.run.console.warn(f"there is no report in {out.path}")
    elif not call.run.dry_run:
        try:
            out.publish(suites, tap=call.run.settings.tap)
        except PermissionError as error:  # a report that one may only read
            call.run.console.warn(f"the report's files are left as they are: {error.strerror}")
    if form == "text":
        call.say(filter(None, [release]))
        call.summarize(suites, verbose=verbose)
    else:
        pieces = render_tap(suites) if form == "tap" else [render_markdown(suites, release)]
        call.say(piece.removesuffix("\n") for piece in pieces)
    if call.flags.get("send_mail"):
        from fabci.steps.mail import send_summary

        send_summary(call.run, digest_of(call.run, release=forced, verbose=verbose))


@fabci_task(RETRIES._replace(setting=None), TAP, OUT, DRY_RUN)
def rerun_failed(call: Call) -> None:
    """Run the report's failed cases again, each in its own cell, and update the report."""
    from fabci.model import values
    from fabci.pipelines import rerunning

    run = call.run
    given: dict[str, object] = {}
    if "retries" in call.flags:
        given["retries"] = call.value("retries", values.whole_number)
    call.exit_code = rerunning.rerun_failed(run, given)
    if not run.dry_run:
        call.summarize(run.out.read().suites)


@fabci_task(OUT)
def exit_status(call: Call) -> None:
    """Exit with the verdict of the whole report, which Make and Nox flatten."""
    from fabci.model.results import exit_code
    from fabci.reports.summary import verdict_line
    from fabci.results.limits import mistyped

    run, report = call.run, call.run.out.read()
    for warning in mistyped(run.settings.limits, report.suites):
        run.console.warn(warning)
    suites = run.shown_suites(report)
    call.exit_code = exit_code(suites)
    call.say(f"never started: {c.reproduce}" for s in suites[len(report.suites) :] for c in s.cases)
    call.say([verdict_line(suites)])
