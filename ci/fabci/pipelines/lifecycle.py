"""Runs a graph of jobs to its end, or submits it and comes back to it later."""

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
from fabci.pipelines.engine import Engine
from fabci.pipelines.monitor import Ending
from fabci.pipelines.recording import JobRecorder, forget_suites
from fabci.pipelines.schedulers.api import LOCAL
from fabci.pipelines.schedulers.recovery import ledger_entry
from fabci.pipelines.schedulers.registry import chosen_scheduler, poll_jobs
from fabci.pipelines.state import (
    VERSION,
    Attempt,
    PipelineState,
    Progress,
    load_state,
    save_state,
    state_file,
)
from fabci.results.plan import no_result
from fabci.results.store import LOCKS

_NO_PAGE_OF_THEIR_OWN = {"GITHUB_STEP_SUMMARY": ""} if "GITHUB_STEP_SUMMARY" in os.environ else {}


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
    """Run jobs that are in order as the suite `title`, and return the cases that they came to.

    `logs` takes their output in place of the report's own directory, and may exist already.
    """
    setup = chosen_scheduler(context.settings)
    state = PipelineState(
        VERSION,
        title,
        setup.name,
        setup=setup,
        scripts=str(
            (context.report.out.path / LOCKS / f"jobs-{context.supervisor.run_id}").absolute()
        ),
        logs=str((logs or context.report.out.logs_of(title)).absolute()),
        jobs=[Progress(job) for job in jobs],
        directory=str(Path.cwd()),
        slurm=context.settings.slurm,
        pbs=context.settings.pbs,
        invocation=context.stored_invocation,
        env={**_NO_PAGE_OF_THEIR_OWN, "FABCI_HISTORY_RECORD": "false", **(env or {})},
        properties={"scheduler": setup.name, **context.provenance(), **(properties or {})},
    )
    for job in jobs:
        context.supervisor.secrets.learn(job.env)
        context.supervisor.secrets.learn_from_words(job.argv)
    if detach:
        _check_detachable(context, jobs)
    if context.dry_run:
        _show(context, state)
    elif detach:
        _submit_and_leave(context, state)
    else:
        journal = resuming.read_journal(context, state) if context.report.again else None
        with open_suite(context, title, state.properties, len(jobs)) as recorder:
            _plan_jobs(recorder, state)
            if context.report.again:
                state.logs = str(logs or recorder.logs.absolute())
                resuming.restore(context, state, recorder)
                forget_suites(context, state, recorder)
            with _leased(context, state, journal) as write_down:
                dispatcher = Dispatcher(context, state)
                conclude = JobRecorder(context, recorder, dispatcher).conclude
                _play(Engine(context, state, dispatcher, conclude, write_down))
    return [one.case for one in state.jobs if one.case]


def _plan_jobs(recorder: Recorder, state: PipelineState) -> None:
    recorder.suite.of_jobs = True
    recorder.plan(one.job.name for one in state.jobs)


def is_detached(context: Context) -> bool:
    return state_file(context.report.out.path).exists()


def kept_ledger(context: Context, run_id: str) -> Ledger:
    """It has the jobs of that run, if the run has detached."""
    return Ledger(Path(context.settings.state), f"pipeline-{run_id}")


def refuse_if_detached(context: Context) -> None:
    """A fresh report would take the logs from under jobs that may still be running."""
    if is_detached(context):
        if Path(load_state(context.report.out.path).ledger).exists():
            raise UsageError(
                f"{context.report.out.path} has a detached pipeline: run pipeline.wait or "
                "pipeline.cancel, or choose another --out"
            )
        state_file(context.report.out.path).unlink()


def wait(context: Context, *, cancel: bool = False) -> None:
    """For a detached pipeline. A signal ends the wait, and leaves the jobs to run."""
    out = context.report.out.path
    if not context.report.out.exists:
        load_state(out)
    if cancel and state_file(out).exists():
        _release(load_state(out))  # another fabci that is waiting then completes the report
    with alone(context, patient=cancel):
        if not state_file(out).exists():
            context.console.note(f"no job is left to wait for in {out}")
            context.report.suites += context.report.out.verdict().suites
            return
        state = load_state(out)
        for one in state.jobs if cancel else ():
            one.job = replace(one.job, retries=0)
        context.report.can_rerun = True
        _collect(dataclasses.replace(context, invocation=state.invocation), state)


def _collect(context: Context, state: PipelineState) -> None:
    write_down = functools.partial(save_state, context.report.out.path, state)
    with open_suite(
        context, state.title, state.properties, len(state.jobs), resume=True
    ) as recorder:
        _plan_jobs(recorder, state)
        for one in state.jobs:
            for case in [one.case] if one.case else one.earlier:
                recorder.add(case, one_of_many=True, may_excuse=False)
                if not one.case:
                    recorder.expect_again(case.name)
        dispatcher = Dispatcher(context, state)
        try:
            Engine(
                context,
                state,
                dispatcher,
                JobRecorder(context, recorder, dispatcher).conclude,
                write_down,
            ).play()
        finally:
            write_down()
        _release(state)
        state_file(context.report.out.path).unlink()
        remove_tree(Path(state.scripts))


def status(context: Context) -> Iterator[str]:
    state = load_state(context.report.out.path)
    ids = [one.attempt.id for one in state.jobs if one.attempt]
    if (statuses := poll_jobs(state.scheduler_setup.create(), ids)) is None:
        raise InfrastructureError(f"{state.scheduler} does not answer")
    width = max(len(one.job.name) for one in state.jobs)
    for one in state.jobs:
        said = one.case.outcome.value if one.case else "not submitted"
        if one.attempt and (known := statuses[one.attempt.id]):
            code = "" if known.code is None else f"exit {known.code}"
            words = [f"{one.attempt.id:>8}", known.state.name.lower(), code or known.detail]
            said = "  ".join(words).rstrip()
        yield f"{one.job.name:<{width}}  {said}"


def _play(engine: Engine) -> None:
    try:
        engine.play()
    except Interrupted as signal:
        left = engine.abort(str(signal))
        raise Interrupted(signal.exit_code - 128, f"; {left} never started" * bool(left)) from None
    except (FabciError, OSError) as problem:
        engine.abort(str(problem), infrastructure=True)
        raise


@contextlib.contextmanager
def _leased(
    context: Context, state: PipelineState, earlier: resuming.Journal | None
) -> Iterator[Callable[[], None]]:
    """At the end of the block, the scheduler has none of the run's jobs, nor of the `earlier`.

    Yields what writes the journal.
    """
    if state.scheduler == LOCAL:
        yield lambda: None
        return
    state.scheduler_setup.create().poll([])  # raises if it is not installed
    context.supervisor.start_watchdog()
    ledger, directories = context.supervisor.ledger, [state.scripts]
    directories += earlier.scripts if earlier else []
    undos = [ledger_entry(state.scheduler_setup, scripts) for scripts in directories]
    for undo in undos:
        ledger.add(undo)
    try:
        Path(state.scripts).mkdir(parents=True)
        if earlier:
            resuming.take_over(context, state, earlier)
        write_down = functools.partial(resuming.write_journal, context, state, directories)
        write_down()
        yield write_down
    finally:
        for undo, scripts in zip(undos, directories, strict=True):
            undo.release(ledger.lease)  # if this fails, `cleanup` needs the scripts' directory
            ledger.remove(undo)
            remove_tree(Path(scripts))
        resuming.journal_file(context, state).unlink(missing_ok=True)


def _check_detachable(context: Context, jobs: Sequence[Job]) -> None:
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


def _submit_and_leave(context: Context, state: PipelineState) -> None:
    def refuse(one: Progress, _: Attempt | None, ending: Ending) -> None:
        raise InfrastructureError(f"{one.job.name}: {ending.reason}")

    refuse_if_detached(context)
    reason = "detached: `pipeline.wait` collects the results"
    unfinished = no_result(WHOLE_SUITE, reason, time.time())
    remove_tree(context.report.out.logs_of(state.title))
    context.report.out.save(Suite(state.title, socket.gethostname(), time.time(), [unfinished]))
    undo, leased = ledger_entry(state.scheduler_setup, state.scripts), context.supervisor.ledger
    context.supervisor.start_watchdog()
    leased.add(undo)
    try:
        Path(state.scripts).mkdir(parents=True)
        Engine(context, state, Dispatcher(context, state), refuse).submit_all(pack=False)
        kept = kept_ledger(context, context.supervisor.run_id)
        kept.add(undo)
        kept.keep(time.time() + context.settings.pipeline.keep)
        state.ledger = str(kept.path)
        save_state(context.report.out.path, state)
    except BaseException:
        undo.release(leased.lease)
        leased.remove(undo)
        raise
    leased.remove(undo)
    context.console.say(f"Submitted {len(state.jobs)} jobs. See pipeline.status, .wait and .cancel")


def _release(state: PipelineState) -> None:
    for step in cleanup.release(Path(state.ledger)):
        if step.failed:
            raise InfrastructureError(step.text)


@contextlib.contextmanager
def alone(context: Context, *, patient: bool) -> Iterator[None]:
    """Be the only one that runs, or waits for, the pipeline of this output directory."""
    context.report.out.create()
    with FileLock(context.report.out.path / LOCKS / "pipeline") as lock:
        if not context.signals.wait_for(
            lambda: lock.acquire(wait=False), None if patient else 0, what="the pipeline's lock"
        ):
            raise UsageError(f"another fabci is running a pipeline in {context.report.out.path}")
        yield


def _show(context: Context, state: PipelineState) -> None:
    dispatcher, lines = Dispatcher(context, state), []
    for job in (one.job for one in state.jobs):
        lines.append(f"# {job.name}" + (f" needs {', '.join(job.needs)}" if job.needs else ""))
        lines += dispatcher.describe(job)
    context.console.say("\n".join(lines))
