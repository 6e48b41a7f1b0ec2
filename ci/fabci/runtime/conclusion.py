"""The end of a task: its verdict, its entry in the stored plan, the reports and the summary."""

from collections.abc import Sequence

from fabci.config.settings import Settings
from fabci.context.context import Context
from fabci.model import errors
from fabci.model.errors import FabciError, Interrupted, MissingInput, UsageError
from fabci.model.invocation import Invocation
from fabci.model.results import TESTS, Suite
from fabci.reports.console import Console
from fabci.reports.directory import DETACHED, OutputDirectory
from fabci.reports.recent_runs import RecentRuns
from fabci.results.verdict import Status, Verdict, judge
from fabci.runtime.call import Call


def conclude(
    call: Call, code: int, problem: BaseException | None, *, records_refusals: bool
) -> int:
    """Record how the task ended, write the reports, print the summary and return the exit code.

    `problem` is the exception that ended the task, if any, and `code` is its exit code.
    """
    context = call.context
    verdict = _own_verdict(context)
    code = code or (verdict.exit_code if verdict else 0) or call.exit_code
    if call.failed_step and not code:
        code, problem = call.failed_step.exit_code, call.failed_step
    try:
        if not context.dry_run and _end_in_plan(context, verdict, code, problem, records_refusals):
            context.report.out.publish(
                tap=context.settings.tap, to_ci=not context.console.transcript
            )
    except (FabciError, OSError) as error:
        trouble = complain(context.console, error)
        code, problem = code or trouble, problem or error
    if context.report.suites and context.settings.history.record and not context.dry_run:
        from fabci.analysis.history.recording import record

        record(context)
    # The last line has to agree with the exit code, whatever has ended the task.
    if context.report.out.lost:
        context.report.suites.append(context.report.out.lost)
        verdict = _own_verdict(context)
    elif verdict and problem and not verdict.counts.bad:
        context.report.suites.append(
            context.report.task.as_error(_reason(context, problem), _is_the_machine(code))
        )
        verdict = _own_verdict(context)
    code = code or (verdict.exit_code if verdict else 0)
    if call.answer is not None and not code:
        context.console.answer(call.answer)
        call.result = call.result or call.answer
    elif verdict and code != errors.EXIT_USAGE:
        call.summarize(verdict)
    return code


def recent_runs(settings: Settings, suites: Sequence[Suite]) -> RecentRuns:
    """Return the earlier runs for report.html. A run that is kept out of the history has none."""
    if not settings.history.record:
        return {}
    from fabci.analysis.history import recent

    return recent.recent_runs(settings, suites)


def complain(console: Console, error: BaseException) -> int:
    """Print an error, and return its exit code."""
    console.note(f"fabci: {errors.explain(error)}")
    console.annotate("error", "fabci", errors.explain(error))
    return errors.exit_code_for(error)


def keep_resumable_report(out: OutputDirectory, call: Invocation) -> None:
    """Take over a report that can be resumed, so that recording a usage error does not erase it.

    Otherwise a new CI build would start a fresh report to hold that error.
    """
    goes_on = call.task == "rerun-failed" or call.flags.get("resume")
    if out.exists and (goes_on or (out.path / DETACHED).exists()):
        out.continue_in_this_build()


def _own_verdict(context: Context) -> Verdict | None:
    return judge(context.report.suites, as_one_cell=True) if context.report.suites else None


def _end_in_plan(
    context: Context,
    verdict: Verdict | None,
    code: int,
    problem: BaseException | None,
    records_refusals: bool,
) -> bool:
    """Record in the stored plan how the task ended. Return True if the report has changed."""
    task, is_in_ci = context.report.task, bool(context.report.out.ci_build)
    has_failure = bool(verdict and verdict.counts.bad)
    if isinstance(problem, UsageError) and not has_failure:
        # At a terminal, a mistyped flag is simply typed again. In CI, nobody does that.
        is_mistyped = not is_in_ci and not isinstance(problem, MissingInput)
        if is_mistyped and not records_refusals and not context.report.suites:
            task.withdraw()
            return False
        try:
            keep_resumable_report(context.report.out, context.invocation)
            task.start()
        except UsageError:
            return False  # the output directory itself is what was refused
        task.break_off(_reason(context, problem), any_flags=is_mistyped)
    elif not task.is_started:
        if not (code and task.later):
            return bool(context.report.suites)
        task.plan_later_tasks()
    elif problem and (
        not has_failure or (isinstance(problem, Interrupted) and _has_tests(context))
    ):
        reason = _reason(context, problem)
        task.break_off(reason, infrastructure=_is_the_machine(code), any_flags=has_failure)
    else:
        task.finish(passed_nothing=bool(verdict and verdict.status is Status.NO_TEST_PASSED))
    return True


def _has_tests(context: Context) -> bool:
    """Return True if the task runs tests. If it is interrupted, it may have suites left to run."""
    return any(suite.kind == TESTS for suite in context.report.suites)


def _reason(context: Context, problem: BaseException) -> str:
    return str(context.supervisor.secrets.mask_all(errors.explain(problem)))


def _is_the_machine(code: int) -> bool:
    return code == errors.EXIT_INFRASTRUCTURE
