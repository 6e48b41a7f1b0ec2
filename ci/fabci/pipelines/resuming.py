"""Resumes a pipeline: keeps the results of finished jobs, and adopts the jobs still queued."""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from fabci.context.context import Context
from fabci.context.recorder import Recorder
from fabci.execution import cleanup
from fabci.execution.files import file_name, read_versioned, remove_tree, replace_atomically
from fabci.execution.ledger import ledger_directory
from fabci.model.errors import FabciError, InfrastructureError, UsageError
from fabci.model.results import Case
from fabci.pipelines.dispatch import command_digest, job_reports_directory
from fabci.pipelines.recording import blocked_by, unblocks_dependents
from fabci.pipelines.schedulers.api import JobState
from fabci.pipelines.schedulers.recovery import recorded_ids
from fabci.pipelines.schedulers.registry import poll_jobs
from fabci.pipelines.shared_files import Listings
from fabci.pipelines.state import JobAttempt, JobProgress, PipelineState
from fabci.results.report_file import INTERNAL_DIR

VERSION = 1


class SubmissionJournal(Struct):
    """The batch jobs that a run has submitted, stored for `--resume` in case the run dies.

    It holds no commands, and so no secrets.
    """

    version: int
    run: str
    scheduler: str
    scripts: list[str]
    """The directories of the jobs' scripts: the run's own, and those of the runs that it resumed.
    """
    attempts: dict[str, JobAttempt]
    """By the job's name."""


def journal_file(context: Context, state: PipelineState) -> Path:
    return context.report.out.path / INTERNAL_DIR / f"submitted-{file_name(state.title)}.json"


def write_journal(context: Context, state: PipelineState, scripts: Sequence[str]) -> None:
    attempts = {p.job.name: p.attempt for p in state.jobs if p.attempt and p.attempt.result}
    journal = SubmissionJournal(
        VERSION, context.supervisor.run_id, state.scheduler, list(scripts), attempts
    )
    replace_atomically(journal_file(context, state), msgspec.json.encode(journal))


def read_journal(context: Context, state: PipelineState) -> SubmissionJournal | None:
    """Return the journal left by a run of this pipeline that died, or None if there is none."""
    path = journal_file(context, state)
    try:
        journal = read_versioned(path, SubmissionJournal, VERSION)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise UsageError(f"{path} is damaged ({error}). Run `cleanup`, then remove it") from None
    if journal.scheduler != state.scheduler:
        raise UsageError(f"that run was on {journal.scheduler}: give it as --scheduler")
    return journal


def restore_cases(context: Context, state: PipelineState, recorder: Recorder) -> None:
    """Give each job that need not run again its case from the earlier report.

    A job whose command has changed starts afresh, and so do all the jobs that depend on it.
    """
    cases = {case.name: case for case in recorder.suite.cases}
    mask = context.supervisor.secrets.mask
    by_name, changed = {progress.job.name: progress for progress in state.jobs}, set[str]()
    for progress in state.jobs:
        case, job = cases.get(context.supervisor.secrets.mask_name(progress.job.name)), progress.job
        commands = {output.command for output in case.outputs} if case else set()
        if commands - {mask(job.command_line)} or changed.intersection(job.needs):
            changed.add(job.name)
            recorder.forget(job.name)
            remove_tree(job_reports_directory(context, state) / file_name(job.name))
        elif case and not recorder.wants(job.name):
            progress.case = case
            continue
        ended = (by_name[need].case for need in job.needs)
        if failed := next((c for c in ended if c and not unblocks_dependents(c)), None):
            skip = blocked_by(failed.name)
            progress.case = Case(
                job.name, skip.outcome, skip.reason, time.time(), not_run=skip.not_run
            )
            recorder.add(progress.case, may_excuse=False)


def adopt_jobs(context: Context, state: PipelineState, journal: SubmissionJournal) -> None:
    """Take over a dead run's jobs that are unfinished or have a result, and cancel the rest."""
    ledger = ledger_directory(Path(context.settings.state)) / f"{journal.run}.json"
    cleanup.remove_cleanup_commands(ledger, journal.scripts, context.signals.check)
    scheduler = state.scheduler_setup.create()
    statuses = poll_jobs(scheduler, (attempt.id for attempt in journal.attempts.values()))
    if statuses is None:
        raise InfrastructureError(f"{scheduler.name} does not answer")
    by_name, waiting = {progress.job.name: progress for progress in state.jobs}, set()
    listings = Listings()

    def may_succeed(need: JobProgress) -> bool:
        return bool(need.attempt or (need.case and unblocks_dependents(need.case)))

    for progress in state.jobs:
        attempt = journal.attempts.get(progress.job.name)
        if progress.case or not attempt or attempt.command != command_digest(progress.job):
            continue
        now = statuses[attempt.id].state
        is_alive = listings.has(Path(attempt.result)) or not now.is_over
        if is_alive and all(may_succeed(by_name[need]) for need in progress.job.needs):
            progress.attempt = attempt
            waiting |= {attempt.id} if now is JobState.PENDING else set()
    followed = {progress.attempt.id for progress in state.jobs if progress.attempt}
    for scripts in map(Path, journal.scripts):
        ids = recorded_ids(scripts)
        if unfollowed := set(scheduler.unfinished_jobs(scripts, ids) or ()) - followed:
            scheduler.cancel(sorted(unfollowed))
    for name in sorted(waiting):
        with contextlib.suppress(FabciError):  # most have been released, and PBS objects to that
            scheduler.release([name])
    if followed:
        context.console.note(f"following {len(followed)} jobs that were submitted before")
