"""Follows submitted jobs, streams their logs, and decides when and how each has ended."""

import codecs
import contextlib
import math
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fabci.config.pipeline import Job
from fabci.context.context import Context
from fabci.model.commands import describe
from fabci.model.errors import EXIT_INFRASTRUCTURE, InfrastructureError, explain
from fabci.model.results import NotRunReason, Outcome
from fabci.pipelines.schedulers.api import JobState, JobStatus, Scheduler
from fabci.pipelines.schedulers.registry import poll_jobs
from fabci.pipelines.schedulers.script import TIMED_OUT, no_result_marker, start_marker
from fabci.pipelines.shared_files import Listings, refresh
from fabci.pipelines.state import JobAttempt, JobProgress
from fabci.reports.summary import short_path

_CAUSED_BY_THE_JOB = (JobState.TIMEOUT, JobState.OUT_OF_MEMORY)

_MIN_POLL_INTERVAL = 0.25
_FILE_CHECK_INTERVAL = 0.2
"""Seconds between checks of the jobs' logs and result files."""
_EXIT_TIMEOUT = 120.0
"""Seconds that a finished or cancelled job gets to leave the scheduler's queue."""
_LONGEST_LINE = 1 << 16
_MAX_READ = 1 << 20


@dataclass(frozen=True)
class JobEnding:
    """How an attempt ended, before the job's own report is taken into account."""

    outcome: Outcome
    reason: str = ""
    infrastructure: bool = False
    is_final: bool = False
    """The job was cancelled or interrupted on purpose, so it is not retried."""
    not_run: NotRunReason | None = None


def _from_exit_status(job: Job, status: int) -> JobEnding:
    if not status:
        return JobEnding(Outcome.PASSED)
    if job.is_task and status == EXIT_INFRASTRUCTURE:
        return JobEnding(Outcome.ERROR, f"ended with {describe(status)}", infrastructure=True)
    return JobEnding(Outcome.FAILED, f"ended with {describe(status)}")


def _from_result_file(job: Job, result: str) -> JobEnding:
    return _timed_out(job) if result == TIMED_OUT else _from_exit_status(job, int(result))


def _from_batch_job(job: Job, result: str, status: JobStatus) -> JobEnding:
    """Judge a batch job. It passes only if it recorded 0 and the scheduler does not disagree."""
    if status.state is JobState.VANISHED and result:
        return _from_result_file(job, result)
    if status.state is not JobState.ENDED:
        return _from_state(status)
    if not result:
        code_text = "" if status.code is None else f", with {describe(status.code)},"
        return JobEnding(
            Outcome.ERROR, f"it ended{code_text} but wrote no result", infrastructure=True
        )
    if result == "0" and status.code:
        reason = f"it wrote exit 0, but the scheduler says {describe(status.code)}"
        return JobEnding(Outcome.ERROR, reason, infrastructure=True)
    return _from_result_file(job, result)


def _from_state(status: JobStatus) -> JobEnding:
    reason = status.state.value + (f" ({status.detail})" if status.detail else "")
    return JobEnding(
        Outcome.ERROR,
        reason,
        status.state not in _CAUSED_BY_THE_JOB,
        status.state is JobState.CANCELLED,
    )


def _timed_out(job: Job) -> JobEnding:
    return JobEnding(Outcome.ERROR, f"timed out after {job.timeout:g} s")


def _silent_too_long(job: Job) -> JobEnding:
    return JobEnding(Outcome.ERROR, f"timed out: it printed nothing for {job.silence:g} s")


def _queued_too_long(limit: float, status: JobStatus | None) -> JobEnding:
    why = f" ({status.detail})" if status and status.detail else ""
    return JobEnding(
        Outcome.ERROR, f"still in the queue after {limit:g} s{why}", infrastructure=True
    )


@dataclass
class _LogTail:
    """How far a job's log has been read, and when it last grew."""

    offset: int = 0
    changed: float = field(default_factory=time.time)
    partial_line: str = ""
    decoder: codecs.IncrementalDecoder = field(
        default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace")
    )


class JobMonitor:
    """Polls schedulers and result files, and enforces the limits on time, silence and queueing."""

    def __init__(self, context: Context) -> None:
        self._context, self._options = context, context.settings.pipeline
        self.statuses: dict[str, JobStatus] = {}
        """The batch scheduler's last answer, by job id."""
        self._logs: defaultdict[str, _LogTail] = defaultdict(_LogTail)
        self._over_since: dict[str, float] = {}
        self._exiting: dict[str, tuple[float, JobEnding | None]] = {}
        """The jobs that are finished or cancelled but still in the queue, by result file. Each has
        the time at which to stop waiting for it, and its ending if fabci cancelled it.
        """
        self._last_answer = self._last_event = time.monotonic()
        self._last_poll = self._last_file_check = 0.0
        self._listings = Listings()

    def poll_sooner(self) -> None:
        """Poll the scheduler more often for a while, because a change of state is likely."""
        self._last_event = time.monotonic()

    def finished_jobs(
        self, active: Sequence[JobProgress], schedulers: Mapping[str, Scheduler]
    ) -> Iterator[tuple[JobProgress, JobEnding | None]]:
        """Check the active jobs once, and yield each that is over with its ending.

        The ending is None for a packed job whose allocation ran out of time before it started.
        """
        if checks_files := time.monotonic() - self._last_file_check >= _FILE_CHECK_INTERVAL:
            self._last_file_check = time.monotonic()
        queued = [progress for progress in active if schedulers[progress.job.site].is_batch]
        if queued and checks_files:
            self._poll_if_due(
                schedulers[""], [progress.attempt.id for progress in queued if progress.attempt]
            )
        self._listings = Listings()  # after the poll, so a job that has ended has its files in it
        for progress in active:
            scheduler = schedulers[progress.job.site]
            if not (attempt := progress.attempt) or (scheduler.is_batch and not checks_files):
                continue
            if scheduler.is_batch:
                is_over, ending = self._batch_ending(progress, attempt)
            else:
                ending = self._local_ending(progress, attempt, scheduler)
                is_over = ending is not None
            if attempt.started and checks_files and not is_over and self._has_log(attempt):
                self._stream_log(progress, attempt, to_the_end=False)
            if not is_over and (ending := self._exceeded_limit(progress, attempt)):
                scheduler.cancel([attempt.id])
                if not (is_over := not (scheduler.is_batch and attempt.started)):
                    self._await_exit(attempt, ending)
            if is_over:
                self.flush_log(progress, attempt)
                yield progress, ending

    def flush_log(self, progress: JobProgress, attempt: JobAttempt) -> None:
        """Stream the remaining output of a job that has ended or has been cancelled."""
        if attempt.result:
            refresh(log := Path(attempt.log), log.parent)
            _append_scheduler_log(attempt)
        self._stream_log(progress, attempt, to_the_end=True)
        self._logs.pop(attempt.log, None)

    def _has_log(self, attempt: JobAttempt) -> bool:
        is_known = not attempt.result or self._logs[attempt.log].offset > 0
        return is_known or self._listings.has(Path(attempt.log))

    def _poll_if_due(self, scheduler: Scheduler, ids: Sequence[str]) -> None:
        """Poll the scheduler, at an interval that grows with the time since the last event."""
        now = time.monotonic()
        pause = min(self._options.poll, max(_MIN_POLL_INTERVAL, (now - self._last_event) / 4))
        if now - self._last_poll < pause:
            return
        answer, self._last_poll = poll_jobs(scheduler, ids), time.monotonic()
        if answer is not None:
            self.statuses, self._last_answer = answer, self._last_poll
        elif now - self._last_answer > self._options.outage:
            raise InfrastructureError(
                f"{scheduler.name} has not answered for {self._options.outage:g} s"
            )

    def _local_ending(
        self, progress: JobProgress, attempt: JobAttempt, scheduler: Scheduler
    ) -> JobEnding | None:
        status = (scheduler.poll([attempt.id]) or {})[attempt.id]
        if status.code is not None:
            return _from_exit_status(progress.job, status.code)
        return _from_state(status) if status.state.is_over else None

    def _batch_ending(
        self, progress: JobProgress, attempt: JobAttempt
    ) -> tuple[bool, JobEnding | None]:
        """Return whether a batch job is over, and its ending as `finished_jobs` yields it."""
        status, result, path = self.statuses.get(attempt.id), "", Path(attempt.result)
        # Skip the files of jobs that wait for others: they have none, and there may be thousands.
        if attempt.queued or (status and status.state is not JobState.PENDING):
            with contextlib.suppress(OSError):
                if not attempt.started and self._listings.has(start_marker(path)):
                    attempt.started = _modified_at(start_marker(path))
                if self._listings.has(path):
                    result, attempt.ended = path.read_text().strip(), _modified_at(path)
        if result and attempt.is_packed:
            return True, _from_result_file(progress.job, result)
        if result and attempt.result not in self._exiting:
            self._await_exit(attempt, None)
        deadline, decided = self._exiting.get(attempt.result, (math.inf, None))
        is_gone = status and status.state.is_over
        if decided and (is_gone or time.monotonic() > deadline):
            return True, decided
        if result and not is_gone and time.monotonic() > deadline:  # It may hang in an epilog.
            return True, _from_result_file(progress.job, result)
        if not status or not is_gone:
            self._over_since.pop(attempt.result, None)
            return False, None
        since = self._over_since.setdefault(attempt.result, time.monotonic())
        result_may_be_late = not result and status.state in (JobState.ENDED, JobState.VANISHED)
        may_wait = time.monotonic() - since < self._options.result_delay
        if result_may_be_late and may_wait and not self._listings.has(no_result_marker(path)):
            return False, None
        if attempt.is_packed and not attempt.started and status.state is JobState.TIMEOUT:
            return True, None
        return True, _from_batch_job(progress.job, result, status)

    def _await_exit(self, attempt: JobAttempt, ending: JobEnding | None) -> None:
        """Begin waiting for a job to leave the queue, so that a retry never overlaps with it."""
        self._exiting[attempt.result] = time.monotonic() + _EXIT_TIMEOUT, ending
        self.poll_sooner()

    def _exceeded_limit(self, progress: JobProgress, attempt: JobAttempt) -> JobEnding | None:
        """Return an ending if the job has been queued, running or silent for too long."""
        job, now, status = progress.job, time.time(), self.statuses.get(attempt.id)
        if attempt.result in self._exiting or attempt.result in self._over_since:
            return None
        if not attempt.started:
            limit = self._options.queue_timeout
            is_waiting = attempt.queued and status and status.state is JobState.PENDING
            if is_waiting and now - attempt.queued > limit:
                return _queued_too_long(limit, status)
            return None
        if attempt.is_packed:  # Its script has the limit. Cancelling would end the others too.
            return None
        if job.site and self._context.settings.sites[job.site].scheduler != "local":
            return None  # Only the site's fabci knows when the job left the queue.
        margin = _EXIT_TIMEOUT if attempt.result else 0  # A script enforces the limit itself.
        if job.timeout and now - attempt.started > job.timeout + margin:
            return _timed_out(job)
        is_silent = job.silence and now - self._logs[attempt.log].changed > job.silence
        return _silent_too_long(job) if is_silent else None

    def _stream_log(self, progress: JobProgress, attempt: JobAttempt, *, to_the_end: bool) -> None:
        """Print a job's new lines of output. Of a large burst, only the end is shown."""
        log, path = self._logs[attempt.log], Path(attempt.log)
        try:
            with path.open("rb") as file:  # Unlike stat, opening gets the size from an NFS server.
                size = os.fstat(file.fileno()).st_size
                if size < log.offset and to_the_end and self._options.stream:
                    self._show(
                        progress, [f"[... the rest is left out here: see {short_path(path)} ...]"]
                    )
                if size <= log.offset and not (to_the_end and log.partial_line):
                    return
                start = file.seek(max(log.offset, size - _MAX_READ))
                data = file.read(max(0, size - start)) if self._options.stream else b""
        except OSError as error:
            if to_the_end and log.offset and self._options.stream:
                self._show(
                    progress, [f"[... any further output is not shown: {explain(error)} ...]"]
                )
            return
        if start > log.offset and data:
            # Skip to the end of a line, since the tail of a secret would not be masked.
            cut, _, data = data.partition(b"\n")
            missed = start - log.offset + len(cut) + 1 + len(log.partial_line.encode())
            self._show(
                progress, [f"[... {missed} bytes left out here: see {short_path(path)} ...]"]
            )
            log.partial_line = ""
            log.decoder.reset()
        log.offset, log.changed = size, time.time()
        *lines, log.partial_line = (log.partial_line + log.decoder.decode(data)).split("\n")
        if log.partial_line and (to_the_end or len(log.partial_line) > _LONGEST_LINE):
            lines, log.partial_line = [*lines, log.partial_line], ""
        if lines:
            self._show(progress, lines)

    def _show(self, progress: JobProgress, lines: Sequence[str]) -> None:
        text = self._context.supervisor.secrets.mask_log("\n".join(lines))
        self._context.console.note(
            "\n".join(f"{progress.job.name} | {line}" for line in text.split("\n"))
        )


def _append_scheduler_log(attempt: JobAttempt) -> None:
    """Move the output that the scheduler kept for itself to the end of the job's log."""
    if not attempt.scheduler_log:
        return
    path = Path(attempt.scheduler_log)
    with contextlib.suppress(FileNotFoundError), path.open("rb") as own:
        if os.fstat(own.fileno()).st_size:
            with Path(attempt.log).open("ab") as log:
                log.write(b"\n[the scheduler's own output for this job]\n")
                shutil.copyfileobj(own, log)
        path.unlink()


def _modified_at(path: Path) -> float:
    """Return a file's modification time, or now if the file server's clock is ahead."""
    return min(time.time(), path.stat().st_mtime)
