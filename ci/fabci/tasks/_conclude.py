"""The end of a task: its verdict, its entry in the stored plan, the reports and the summary."""

from fabci.model import errors
from fabci.model.errors import FabciError, Interrupted, MissingInput, UsageError
from fabci.model.invocation import Invocation
from fabci.model.results import TESTS
from fabci.reports.console import Console
from fabci.reports.directory import DETACHED, OutputDirectory
from fabci.results.verdict import Status, Verdict, judge
from fabci.run import Run
from fabci.tasks._call import Call


def conclude(
    call: Call, code: int, problem: BaseException | None, *, records_refusals: bool
) -> int:
    """Return the task's exit code. `code` is that of the `problem` which ended it, if one did."""
    run = call.run
    verdict = _own_verdict(run)
    code = code or (verdict.exit_code if verdict else 0) or call.exit_code
    if call.failed_step and not code:
        code, problem = call.failed_step.exit_code, call.failed_step
    try:
        if not run.dry_run and _end_in_plan(run, verdict, code, problem, records_refusals):
            run.out.publish(tap=run.settings.tap, to_ci=not run.console.transcript)
    except (FabciError, OSError) as error:
        trouble = complain(run.console, error)
        code, problem = code or trouble, problem or error
    if run.suites and run.settings.history.record and not run.dry_run:
        from fabci.history.recording import record

        record(run)
    # The last line has to agree with the exit code, whatever has ended the task.
    if run.out.lost:
        run.suites.append(run.out.lost)
        verdict = _own_verdict(run)
    elif verdict and problem and not verdict.counts.bad:
        run.suites.append(run.task.as_error(_reason(run, problem), _is_the_machine(code)))
        verdict = _own_verdict(run)
    code = code or (verdict.exit_code if verdict else 0)
    if call.answer is not None and not code:
        run.console.answer(call.answer)
    elif verdict and code != errors.EXIT_USAGE:
        call.summarize(verdict)
    return code


def complain(console: Console, error: BaseException) -> int:
    """Print an error, and return its exit code."""
    console.note(f"fabci: {errors.explain(error)}")
    console.annotate("error", "fabci", errors.explain(error))
    return errors.exit_code_for(error)


def keep_resumable_report(out: OutputDirectory, call: Invocation) -> None:
    """Before a refusal is recorded, which in a new CI build would start a fresh report."""
    goes_on = call.task == "rerun-failed" or call.flags.get("resume")
    if out.exists and (goes_on or (out.path / DETACHED).exists()):
        out.carry_over()


def _own_verdict(run: Run) -> Verdict | None:
    return judge(run.suites, as_one_cell=True) if run.suites else None


def _end_in_plan(
    run: Run,
    verdict: Verdict | None,
    code: int,
    problem: BaseException | None,
    records_refusals: bool,
) -> bool:
    """Return True if the report has changed."""
    task, is_in_ci = run.task, bool(run.out.ci_build)
    has_failure = bool(verdict and verdict.counts.bad)
    if isinstance(problem, UsageError) and not has_failure:
        # At a terminal, a mistyped flag is simply typed again. In CI, nobody does that.
        is_mistyped = not is_in_ci and not isinstance(problem, MissingInput)
        if is_mistyped and not records_refusals and not run.suites:
            task.withdraw()
            return False
        try:
            keep_resumable_report(run.out, run.invocation)
            task.start()
        except UsageError:
            return False  # the output directory itself is what was refused
        task.break_off(_reason(run, problem), any_flags=is_mistyped)
    elif not task.is_started:
        if not (code and task.later):
            return bool(run.suites)
        task.plan_later_tasks()
    elif problem and (not has_failure or (isinstance(problem, Interrupted) and _has_tests(run))):
        reason = _reason(run, problem)
        task.break_off(reason, infrastructure=_is_the_machine(code), any_flags=has_failure)
    else:
        task.finish(passed_nothing=bool(verdict and verdict.status is Status.NO_TEST_PASSED))
    return True


def _has_tests(run: Run) -> bool:
    """Such a task may have had more suites to run than the one that was interrupted."""
    return any(suite.kind == TESTS for suite in run.suites)


def _reason(run: Run, problem: BaseException) -> str:
    return str(run.supervisor.secrets.mask_all(errors.explain(problem)))


def _is_the_machine(code: int) -> bool:
    return code == errors.EXIT_INFRASTRUCTURE
