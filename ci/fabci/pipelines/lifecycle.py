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

from fabci.execution import cleanup
from fabci.execution.files import remove_tree
from fabci.execution.ledger import Ledger, Undo
from fabci.execution.locks import FileLock
from fabci.model.errors import FabciError, InfrastructureError, Interrupted, UsageError
from fabci.model.pipeline import Job
from fabci.model.results import WHOLE_SUITE, Case, Suite
from fabci.pipelines import resuming
from fabci.pipelines.dispatch import Dispatcher
from fabci.pipelines.engine import Engine
from fabci.pipelines.recording import JobRecorder, forget_suites
from fabci.pipelines.state import (
    VERSION,
    Attempt,
    PipelineState,
    Progress,
    load_state,
    save_state,
    state_file,
)
from fabci.pipelines.verdicts import Ending
from fabci.results.plan import no_result
from fabci.results.store import LOCKS
from fabci.run import Recorder, Run
from fabci.schedulers.recovery import batch_scheduler
from fabci.schedulers.slurm import KEPT_VARIABLES

_NO_PAGE_OF_THEIR_OWN = {"GITHUB_STEP_SUMMARY": ""} if "GITHUB_STEP_SUMMARY" in os.environ else {}
_RECOVERY = "fabci.schedulers.recovery"
_TO_REACH_THE_SCHEDULER = ("PATH", "PBS_CONF_FILE", "PBS_DEFAULT", "PBS_SERVER", *KEPT_VARIABLES)


def run_jobs(
    run: Run,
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
    scheduler = run.settings.pipeline.scheduler
    state = PipelineState(
        VERSION,
        title,
        scheduler,
        scripts=str((run.out.path / LOCKS / f"jobs-{run.supervisor.run_id}").absolute()),
        logs=str((logs or run.out.logs_of(title)).absolute()),
        jobs=[Progress(job) for job in jobs],
        directory=str(Path.cwd()),
        slurm=run.settings.slurm,
        pbs=run.settings.pbs,
        invocation=run.stored_invocation,
        env={**_NO_PAGE_OF_THEIR_OWN, "FABCI_HISTORY_RECORD": "false", **(env or {})},
        properties={"scheduler": scheduler, **run.provenance(), **(properties or {})},
    )
    for job in jobs:
        run.supervisor.secrets.learn(job.env)
        run.supervisor.secrets.learn_from_words(job.argv)
    if detach:
        _check_detachable(run, jobs)
    if run.dry_run:
        _show(run, state)
    elif detach:
        _submit_and_leave(run, state)
    else:
        journal = resuming.read_journal(run, state) if run.again else None
        with run.suite(title, state.properties, len(jobs)) as recorder:
            _plan_jobs(recorder, state)
            if run.again:
                state.logs = str(logs or recorder.logs.absolute())
                resuming.restore(run, state, recorder)
                forget_suites(run, state)
            with _leased(run, state, journal) as write_down:
                dispatcher = Dispatcher(run, state)
                conclude = JobRecorder(run, recorder, dispatcher).conclude
                _play(Engine(run, state, dispatcher, conclude, write_down))
    return [one.case for one in state.jobs if one.case]


def _plan_jobs(recorder: Recorder, state: PipelineState) -> None:
    recorder.suite.of_jobs = True
    recorder.plan(one.job.name for one in state.jobs)


def is_detached(run: Run) -> bool:
    return state_file(run.out.path).exists()


def kept_ledger(run: Run, run_id: str) -> Ledger:
    """It has the jobs of that run, if the run has detached."""
    return Ledger(Path(run.settings.state), f"pipeline-{run_id}")


def refuse_if_detached(run: Run) -> None:
    """A fresh report would take the logs from under jobs that may still be running."""
    if is_detached(run):
        if Path(load_state(run.out.path).ledger).exists():
            raise UsageError(
                f"{run.out.path} has a detached pipeline: run pipeline.wait or pipeline.cancel, "
                "or choose another --out"
            )
        state_file(run.out.path).unlink()


def wait(run: Run, *, cancel: bool = False) -> None:
    """For a detached pipeline. A signal ends the wait, and leaves the jobs to run."""
    out = run.out.path
    if not run.out.exists:
        load_state(out)
    if cancel and state_file(out).exists():
        _release(load_state(out))  # another fabci that is waiting then completes the report
    with alone(run, patient=cancel):
        if not state_file(out).exists():
            run.console.note(f"no job is left to wait for in {out}")
            run.suites += run.out.verdict().suites
            return
        state = load_state(out)
        for one in state.jobs if cancel else ():
            one.job = replace(one.job, retries=0)
        _collect(dataclasses.replace(run, invocation=state.invocation, can_rerun=True), state)


def _collect(run: Run, state: PipelineState) -> None:
    run = run.with_settings(slurm=state.slurm, pbs=state.pbs)
    write_down = functools.partial(save_state, run.out.path, state)
    with run.suite(state.title, state.properties, len(state.jobs), resume=True) as recorder:
        _plan_jobs(recorder, state)
        for one in state.jobs:
            for case in [one.case] if one.case else one.earlier:
                recorder.add(case, one_of_many=True, may_excuse=False)
                if not one.case:
                    recorder.expect_again(case.name)
        dispatcher = Dispatcher(run, state)
        try:
            Engine(
                run, state, dispatcher, JobRecorder(run, recorder, dispatcher).conclude, write_down
            ).play()
        finally:
            write_down()
        _release(state)
        state_file(run.out.path).unlink()
        remove_tree(Path(state.scripts))


def status(run: Run) -> Iterator[str]:
    state = load_state(run.out.path)
    ids = [one.attempt.id for one in state.jobs if one.attempt]
    if (statuses := batch_scheduler(state.scheduler, run.settings).poll(ids)) is None:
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


def _undo(state: PipelineState, scripts: str) -> Undo:
    env = {name: os.environ[name] for name in _TO_REACH_THE_SCHEDULER if name in os.environ}
    env.pop("SLURM_JWT", None)  # a secret
    return Undo(f"{state.scheduler} jobs", _RECOVERY, (state.scheduler, scripts), env)


@contextlib.contextmanager
def _leased(
    run: Run, state: PipelineState, earlier: resuming.Journal | None
) -> Iterator[Callable[[], None]]:
    """At the end of the block, the scheduler has none of the run's jobs, nor of the `earlier`.

    Yields what writes the journal.
    """
    if state.scheduler == "local":
        yield lambda: None
        return
    batch_scheduler(state.scheduler, run.settings).poll([])  # raises if it is not installed
    run.supervisor.guard()
    ledger, directories = run.supervisor.ledger, [state.scripts]
    directories += earlier.scripts if earlier else []
    undos = [_undo(state, scripts) for scripts in directories]
    for undo in undos:
        ledger.add(undo)
    try:
        Path(state.scripts).mkdir(parents=True)
        if earlier:
            resuming.take_over(run, state, earlier)
        write_down = functools.partial(resuming.write_journal, run, state, directories)
        write_down()
        yield write_down
    finally:
        for undo, scripts in zip(undos, directories, strict=True):
            undo.release(ledger.lease)  # if this fails, `cleanup` needs the scripts' directory
            ledger.remove(undo)
            remove_tree(Path(scripts))
        resuming.journal_file(run, state).unlink(missing_ok=True)


def _check_detachable(run: Run, jobs: Sequence[Job]) -> None:
    options = run.settings.pipeline
    if options.scheduler == "local":
        raise UsageError("--detach needs --scheduler slurm or pbs")
    if options.jobs and options.jobs < len(jobs):
        raise UsageError("--detach submits every job at once, so it does not go with --jobs")
    for job in jobs:
        if job.site:
            raise UsageError(f'--detach cannot leave "{job.name}" to run on the site {job.site}')
        if any(
            run.supervisor.secrets.mask(text) != text for text in (*job.argv, *job.env.values())
        ):
            raise UsageError(f'--detach would store a secret of "{job.name}". Export it instead')


def _submit_and_leave(run: Run, state: PipelineState) -> None:
    def refuse(one: Progress, _: Attempt | None, ending: Ending) -> None:
        raise InfrastructureError(f"{one.job.name}: {ending.reason}")

    refuse_if_detached(run)
    reason = "detached: `pipeline.wait` collects the results"
    unfinished = no_result(WHOLE_SUITE, reason, time.time())
    remove_tree(run.out.logs_of(state.title))
    run.out.save(Suite(state.title, socket.gethostname(), time.time(), [unfinished]))
    undo, leased = _undo(state, state.scripts), run.supervisor.ledger
    run.supervisor.guard()
    leased.add(undo)
    try:
        Path(state.scripts).mkdir(parents=True)
        Engine(run, state, Dispatcher(run, state), refuse).submit_all(pack=False)
        kept = kept_ledger(run, run.supervisor.run_id)
        kept.add(undo)
        kept.keep(time.time() + run.settings.pipeline.keep)
        state.ledger = str(kept.path)
        save_state(run.out.path, state)
    except BaseException:
        undo.release(leased.lease)
        leased.remove(undo)
        raise
    leased.remove(undo)
    run.console.say(f"Submitted {len(state.jobs)} jobs. See pipeline.status, .wait and .cancel")


def _release(state: PipelineState) -> None:
    for step in cleanup.release(Path(state.ledger)):
        if step.failed:
            raise InfrastructureError(step.text)


@contextlib.contextmanager
def alone(run: Run, *, patient: bool) -> Iterator[None]:
    """Be the only one that runs, or waits for, the pipeline of this output directory."""
    run.out.create()
    with FileLock(run.out.path / LOCKS / "pipeline") as lock:
        if not run.signals.wait_for(lambda: lock.acquire(wait=False), None if patient else 0):
            raise UsageError(f"another fabci is running a pipeline in {run.out.path}")
        yield


def _show(run: Run, state: PipelineState) -> None:
    dispatcher, lines = Dispatcher(run, state), []
    for job in (one.job for one in state.jobs):
        lines.append(f"# {job.name}" + (f" needs {', '.join(job.needs)}" if job.needs else ""))
        lines += dispatcher.describe(job)
    run.console.say("\n".join(lines))
