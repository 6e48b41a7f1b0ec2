"""Runs a list of jobs to the end, or detaches from them and later waits for or cancels them."""

import contextlib
import dataclasses
import functools
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from fabci.config.pipeline import Job
from fabci.context.context import Context
from fabci.context.recorder import Recorder, open_suite
from fabci.execution import cleanup
from fabci.execution.files import remove_tree
from fabci.execution.ledger import Ledger
from fabci.execution.locks import FileLock
from fabci.model.errors import FabciError, InfrastructureError, Interrupted, UsageError
from fabci.model.results import WHOLE_SUITE, Case, Suite
from fabci.pipelines import resuming
from fabci.pipelines.dispatch import Dispatcher
from fabci.pipelines.engine import PipelineEngine
from fabci.pipelines.monitor import JobEnding
from fabci.pipelines.recording import JobRecorder, forget_suites
from fabci.pipelines.schedulers.api import LOCAL
from fabci.pipelines.schedulers.recovery import ledger_entry
from fabci.pipelines.schedulers.registry import chosen_scheduler, poll_jobs
from fabci.pipelines.state import (
    VERSION,
    JobAttempt,
    JobProgress,
    PipelineState,
    load_state,
    save_state,
    state_file,
)
from fabci.results.plan import no_result
from fabci.results.report_file import INTERNAL_DIR

_RESULT_DELAY_AFTER_CANCEL = 5.0


def run_jobs(
    context: Context,
    jobs: Sequence[Job],
    title: str,
    *,
    detach: bool = False,
    logs: Path | None = None,
    env: Mapping[str, str] | None = None,
    properties: Mapping[str, str] | None = None,
) -> list[Case]:
    """Run jobs as the suite `title`, and return their cases. They must be in dependency order.

    `logs` is a directory for their output in place of the report's own, and may exist already.
    `env` is given to every job. A dry run and a detached run return no cases.
    """
    setup = chosen_scheduler(context.settings)
    # The pipeline writes GitHub's summary page, so its jobs must not add to it.
    no_summary = {"GITHUB_STEP_SUMMARY": ""} if "GITHUB_STEP_SUMMARY" in os.environ else {}
    state = PipelineState(
        VERSION,
        title,
        setup.name,
        setup=setup,
        scripts=str(
            (
                context.report.out.path / INTERNAL_DIR / f"jobs-{context.supervisor.run_id}"
            ).absolute()
        ),
        logs=str((logs or context.report.out.logs_of(title)).absolute()),
        jobs=[JobProgress(job) for job in jobs],
        directory=str(Path.cwd()),
        invocation=context.stored_invocation,
        env={**no_summary, "FABCI_HISTORY_RECORD": "false", **(env or {})},
        properties={"scheduler": setup.name, **context.provenance(), **(properties or {})},
    )
    for job in jobs:
        context.supervisor.secrets.learn(job.env)
        context.supervisor.secrets.learn_from_words(job.argv)
    if detach:
        _check_detachable(context, jobs)
    if context.dry_run:
        _print_dry_run(context, state)
    elif detach:
        _submit_detached(context, state)
    else:
        journal = resuming.read_journal(context, state) if context.report.again else None
        with open_suite(context, title, state.properties, len(jobs)) as recorder:
            _plan_jobs(recorder, state)
            if context.report.again:
                state.logs = str(logs or recorder.logs.absolute())
                resuming.restore_cases(context, state, recorder)
                forget_suites(context, state, recorder)
            with _jobs_in_ledger(context, state, journal) as save_progress:
                dispatcher = Dispatcher(context, state)
                record_ending = JobRecorder(context, recorder, dispatcher).record_ending
                _run_engine(
                    PipelineEngine(context, state, dispatcher, record_ending, save_progress)
                )
    return [progress.case for progress in state.jobs if progress.case]


def _plan_jobs(recorder: Recorder, state: PipelineState) -> None:
    recorder.suite.of_jobs = True
    recorder.plan(progress.job.name for progress in state.jobs)


def is_detached(context: Context) -> bool:
    """Return whether the output directory has a detached pipeline that is not yet collected."""
    return state_file(context.report.out.path).exists()


def detached_ledger(context: Context, run_id: str) -> Ledger:
    """Return the ledger that holds a run's jobs once the run has detached."""
    return Ledger(Path(context.settings.state), f"pipeline-{run_id}")


def refuse_if_detached(context: Context) -> None:
    """Raise UsageError if the output directory has a detached pipeline.

    A fresh report would remove the logs of jobs that may still be running. A pipeline whose jobs
    `cleanup` has cancelled is forgotten instead.
    """
    if is_detached(context):
        if Path(load_state(context.report.out.path).ledger).exists():
            raise UsageError(
                f"{context.report.out.path} has a detached pipeline: run pipeline.wait or "
                "pipeline.cancel, or choose another --out"
            )
        state_file(context.report.out.path).unlink()


def wait(context: Context, *, cancel: bool = False) -> None:
    """Wait for a detached pipeline, or cancel it, and complete its report.

    A signal ends the wait, and leaves the jobs running.
    """
    out = context.report.out.path
    if not context.report.out.exists:
        load_state(out)
    if cancel and state_file(out).exists():
        _cancel_detached(load_state(out))  # If another fabci is waiting, it completes the report.
    with pipeline_lock(context, blocking=cancel):
        if not state_file(out).exists():
            context.console.note(f"no job is left to wait for in {out}")
            context.report.suites += context.report.out.verdict().suites
            return
        state = load_state(out)
        for progress in state.jobs if cancel else ():
            progress.job = replace(progress.job, retries=0)
        if cancel:  # Most jobs that have no result now will never have one.
            options = context.settings.pipeline
            delay = min(options.result_delay, _RESULT_DELAY_AFTER_CANCEL)
            context = context.with_settings(pipeline=replace(options, result_delay=delay))
        context.report.can_rerun = True
        _collect(dataclasses.replace(context, invocation=state.invocation), state)


def _collect(context: Context, state: PipelineState) -> None:
    """Follow a detached pipeline to its end, and then remove its state, scripts and ledger."""
    save_progress = functools.partial(save_state, context.report.out.path, state)
    with open_suite(
        context, state.title, state.properties, len(state.jobs), resume=True
    ) as recorder:
        _plan_jobs(recorder, state)
        for progress in state.jobs:
            for case in [progress.case] if progress.case else progress.earlier:
                recorder.add(case, one_of_many=True, may_excuse=False)
                if not progress.case:
                    recorder.expect_again(case.name)
        dispatcher = Dispatcher(context, state)
        try:
            PipelineEngine(
                context,
                state,
                dispatcher,
                JobRecorder(context, recorder, dispatcher).record_ending,
                save_progress,
            ).run()
        finally:
            save_progress()
        _cancel_detached(state)
        state_file(context.report.out.path).unlink()
        remove_tree(Path(state.scripts))


def status(context: Context) -> Iterator[str]:
    """Yield a line about each job of a detached pipeline."""
    state = load_state(context.report.out.path)
    ids = [progress.attempt.id for progress in state.jobs if progress.attempt]
    if (statuses := poll_jobs(state.scheduler_setup.create(), ids)) is None:
        raise InfrastructureError(f"{state.scheduler} does not answer")
    width = max(len(progress.job.name) for progress in state.jobs)
    for progress in state.jobs:
        text = progress.case.outcome.value if progress.case else "not submitted"
        if progress.attempt and (known := statuses[progress.attempt.id]):
            code = "" if known.code is None else f"exit {known.code}"
            words = [f"{progress.attempt.id:>8}", known.state.name.lower(), code or known.detail]
            text = "  ".join(words).rstrip()
        yield f"{progress.job.name:<{width}}  {text}"


def _run_engine(engine: PipelineEngine) -> None:
    """Run the jobs. On a signal or an error, cancel them and record those that had started."""
    try:
        engine.run()
    except Interrupted as signal:
        left = engine.abort(str(signal))
        raise Interrupted(signal.exit_code - 128, f"; {left} never started" * bool(left)) from None
    except (FabciError, OSError) as problem:
        engine.abort(str(problem), infrastructure=True)
        raise


@contextlib.contextmanager
def _jobs_in_ledger(
    context: Context, state: PipelineState, earlier: resuming.SubmissionJournal | None
) -> Iterator[Callable[[], None]]:
    """Put the run's batch jobs in the ledger, and cancel any that are left when the block ends.

    With `earlier`, that includes the jobs of the run that is being resumed. Yields the function
    that writes the journal.
    """
    if state.scheduler == LOCAL:
        yield lambda: None
        return
    state.scheduler_setup.create().poll([])  # raises if it is not installed
    context.supervisor.start_watchdog()
    ledger, directories = context.supervisor.ledger, [state.scripts]
    directories += earlier.scripts if earlier else []
    entries = [ledger_entry(state.scheduler_setup, scripts) for scripts in directories]
    for entry in entries:
        ledger.add(entry)
    try:
        Path(state.scripts).mkdir(parents=True)
        if earlier:
            resuming.adopt_jobs(context, state, earlier)
        save_progress = functools.partial(resuming.write_journal, context, state, directories)
        save_progress()
        yield save_progress
    finally:
        for entry, scripts in zip(entries, directories, strict=True):
            entry.release(ledger.lease)  # if this fails, `cleanup` needs the scripts' directory
            ledger.remove(entry)
            remove_tree(Path(scripts))
        resuming.journal_file(context, state).unlink(missing_ok=True)


def _check_detachable(context: Context, jobs: Sequence[Job]) -> None:
    """Raise UsageError if these jobs need a running fabci, or if they hold a secret."""
    options = context.settings.pipeline
    if options.scheduler == LOCAL:
        raise UsageError("--detach needs --scheduler slurm or pbs, or the scheduler of a plug-in")
    if options.jobs and options.jobs < len(jobs):
        raise UsageError("--detach submits every job at once, so it does not go with --jobs")
    for job in jobs:
        if job.site:
            raise UsageError(f'--detach cannot leave "{job.name}" to run on the site {job.site}')
        if any(
            context.supervisor.secrets.mask(text) != text for text in (*job.argv, *job.env.values())
        ):
            raise UsageError(f'--detach would store a secret of "{job.name}". Export it instead')


def _submit_detached(context: Context, state: PipelineState) -> None:
    """Submit all jobs, and move them to a ledger that outlives this process.

    The report is marked unfinished first, so that it cannot pass before `pipeline.wait`.
    """

    def refuse(progress: JobProgress, _: JobAttempt | None, ending: JobEnding) -> None:
        raise InfrastructureError(f"{progress.job.name}: {ending.reason}")

    refuse_if_detached(context)
    reason = "detached: `pipeline.wait` collects the results"
    unfinished = no_result(WHOLE_SUITE, reason, time.time())
    remove_tree(context.report.out.logs_of(state.title))
    context.report.out.save(Suite(state.title, socket.gethostname(), time.time(), [unfinished]))
    entry, ledger = ledger_entry(state.scheduler_setup, state.scripts), context.supervisor.ledger
    context.supervisor.start_watchdog()
    ledger.add(entry)
    try:
        Path(state.scripts).mkdir(parents=True)
        PipelineEngine(context, state, Dispatcher(context, state), refuse).submit_for_detaching()
        kept = detached_ledger(context, context.supervisor.run_id)
        kept.add(entry)
        kept.keep(time.time() + context.settings.pipeline.keep)
        state.ledger = str(kept.path)
        save_state(context.report.out.path, state)
    except BaseException:
        entry.release(ledger.lease)
        ledger.remove(entry)
        raise
    ledger.remove(entry)
    context.console.say(f"Submitted {len(state.jobs)} jobs. See pipeline.status, .wait and .cancel")


def _cancel_detached(state: PipelineState) -> None:
    """Cancel any remaining jobs of a detached pipeline, by replaying its ledger."""
    for step in cleanup.release(Path(state.ledger)):
        if step.failed:
            raise InfrastructureError(step.text)


@contextlib.contextmanager
def pipeline_lock(context: Context, *, blocking: bool) -> Iterator[None]:
    """Hold the lock that lets only one fabci run or wait for this output directory's pipeline."""
    context.report.out.create()
    with FileLock(context.report.out.path / INTERNAL_DIR / "pipeline") as lock:
        if not context.signals.wait_for(
            lambda: lock.acquire(wait=False), None if blocking else 0, what="the pipeline's lock"
        ):
            raise UsageError(f"another fabci is running a pipeline in {context.report.out.path}")
        yield


def _print_dry_run(context: Context, state: PipelineState) -> None:
    dispatcher, lines = Dispatcher(context, state), []
    for job in (progress.job for progress in state.jobs):
        lines.append(f"# {job.name}" + (f" needs {', '.join(job.needs)}" if job.needs else ""))
        lines += dispatcher.describe(job)
    context.console.say("\n".join(lines))
