"""Tasks on the report in an output directory."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fabci.runtime.definition import TASKS, Flag, Trait
from fabci.tasks.definition import fabci_task
from fabci.tasks.flags import DRY_RUN, OUT, RETRIES, TAP

if TYPE_CHECKING:
    from fabci.runtime.call import Call

VERBOSE = Flag("verbose", "List every case.", kind=bool)
RELEASE = Flag("release", "Call it a release, whatever pipeline.release found.", kind=bool)


@fabci_task(OUT)
def new_report(call: Call) -> None:
    """Start a fresh report, so that earlier results in the directory no longer count."""
    call.context.report.out.reset()
    call.context.report.out.write_junit()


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
    from fabci.pipelines.steps.summary import release_of, summarize_report
    from fabci.reports.markdown import render_markdown
    from fabci.reports.tap import render_tap

    form = call.value("format", values.one_of("text", "markdown", "tap"), "text")
    out = call.context.report.out
    report = out.read()
    forced, verbose = (bool(call.flags.get(name)) for name in ("release", "verbose"))
    verdict, release = out.verdict(), release_of(call.context, report, forced=forced)
    if not out.exists:
        call.context.console.warn(f"there is no report in {out.path}")
    elif not call.context.dry_run:
        _render(call)
    if form == "text":
        call.say(filter(None, [release]))
        call.summarize(verdict, verbose=verbose)
    else:
        pieces = render_tap(verdict) if form == "tap" else [render_markdown(verdict, release)]
        call.say(piece.removesuffix("\n") for piece in pieces)
    if call.flags.get("send_mail"):
        from fabci.pipelines.steps.mail import send_summary

        send_summary(call.context, summarize_report(call.context, release=forced, verbose=verbose))


def _render(call: Call, *, to_ci: bool = True) -> None:
    try:
        call.context.report.out.publish(tap=call.context.settings.tap, to_ci=to_ci)
    except PermissionError as error:  # a report that one may only read
        call.context.console.warn(f"the report's files are left as they are: {error.strerror}")


@fabci_task(RETRIES._replace(setting=None), TAP, OUT, DRY_RUN)
def rerun_failed(call: Call) -> None:
    """Run the report's failed cases again, each in its own cell, and update the report."""
    from fabci.model import values
    from fabci.pipelines import rerunning

    context = call.context
    given: dict[str, object] = {}
    if "retries" in call.flags:
        given["retries"] = call.value("retries", values.whole_number)
    takes_retries = {name for name, task in TASKS.items() if task.has(Trait.KEEPS_PASSES)}
    call.exit_code = rerunning.rerun_failed(context, dict.fromkeys(takes_retries, given))
    if not context.dry_run:
        call.summarize(context.report.out.verdict())


@fabci_task(OUT)
def exit_status(call: Call) -> None:
    """Exit with the verdict of the whole report. Make and Nox lose a task's exit code."""
    from fabci.reports.summary import verdict_line
    from fabci.results.plan import is_derived
    from fabci.results.rules import mistyped_limits

    context, out = call.context, call.context.report.out
    verdict = out.verdict()
    for warning in mistyped_limits(context.settings.limits, verdict.suites):
        context.console.warn(warning)
    if out.is_left_from_an_earlier_build or out.has_journal:  # no task has rendered these results
        _render(call, to_ci=False)
    elif out.is_of_another_build:
        context.console.warn(f"another build has taken over {out.path}. Give each its own --out")
    call.exit_code = verdict.exit_code
    for suite in filter(is_derived, verdict.suites):
        call.say(f"{suite.name}: {case.name}: {case.reason}" for case in suite.cases)
    call.say([verdict_line(verdict)])
