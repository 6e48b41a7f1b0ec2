"""Follows the jobs that have been submitted, and says when each is over."""

import codecs
import contextlib
import math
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
from fabci.pipelines.schedulers.script import TIMED_OUT, start_of
from fabci.pipelines.state import Attempt, Progress
from fabci.reports.summary import short_path

_OF_ITS_OWN_MAKING = (JobState.TIMEOUT, JobState.OUT_OF_MEMORY)

_SOONEST_QUERY = 0.25
_LOOK = 0.2
"""Seconds between looks at the logs and results of jobs."""
_FOR_THE_RESULT = 5.0
"""Seconds that a shared file system gets to show the result of a job that has ended."""
_TO_LEAVE = 120.0
_LONGEST_LINE = 1 << 16
_MOST_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Ending:
    outcome: Outcome
    reason: str = ""
    infrastructure: bool = False
    is_final: bool = False
    """Someone wants it ended, so it is not tried again."""
    not_run: NotRunReason | None = None


def of_exit(job: Job, status: int) -> Ending:
    if not status:
        return Ending(Outcome.PASSED)
    if job.is_task and status == EXIT_INFRASTRUCTURE:
        return Ending(Outcome.ERROR, f"ended with {describe(status)}", infrastructure=True)
    return Ending(Outcome.FAILED, f"ended with {describe(status)}")


def of_result(job: Job, result: str) -> Ending:
    return over_time(job) if result == TIMED_OUT else of_exit(job, int(result))


def of_batch_job(job: Job, result: str, status: JobStatus) -> Ending:
    """It passes only if it wrote 0, and the scheduler does not contradict that."""
    if status.state is JobState.VANISHED and result:
        return of_result(job, result)
    if status.state is not JobState.ENDED:
        return of_state(status)
    if not result:
        said = "" if status.code is None else f", with {describe(status.code)},"
        return Ending(Outcome.ERROR, f"it ended{said} but wrote no result", infrastructure=True)
    if result == "0" and status.code:
        reason = f"it wrote exit 0, but the scheduler says {describe(status.code)}"
        return Ending(Outcome.ERROR, reason, infrastructure=True)
    return of_result(job, result)


def of_state(status: JobStatus) -> Ending:
    reason = status.state.value + (f" ({status.detail})" if status.detail else "")
    return Ending(
        Outcome.ERROR,
        reason,
        status.state not in _OF_ITS_OWN_MAKING,
        status.state is JobState.CANCELLED,
    )


def over_time(job: Job) -> Ending:
    return Ending(Outcome.ERROR, f"timed out after {job.timeout:g} s")


def silent(job: Job) -> Ending:
    return Ending(Outcome.ERROR, f"timed out: it printed nothing for {job.silence:g} s")


def too_long_queued(limit: float, status: JobStatus | None) -> Ending:
    why = f" ({status.detail})" if status and status.detail else ""
    return Ending(Outcome.ERROR, f"still in the queue after {limit:g} s{why}", infrastructure=True)


@dataclass
class _LogTail:
    offset: int = 0
    changed: float = field(default_factory=time.time)
    rest: str = ""
    decoder: codecs.IncrementalDecoder = field(
        default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace")
    )


class JobMonitor:
    def __init__(self, context: Context) -> None:
        self._context, self._options = context, context.settings.pipeline
        self.statuses: dict[str, JobStatus] = {}
        """By id, what the batch scheduler last said."""
        self._logs: defaultdict[str, _LogTail] = defaultdict(_LogTail)
        self._over_since: dict[str, float] = {}
        self._leaving: dict[str, tuple[float, Ending | None]] = {}
        """Jobs that are done or cancelled: until when the scheduler gets to say so, and why."""
        self._answered = self._stirred = time.monotonic()
        self._asked = self._looked = 0.0

    def stir(self) -> None:
        """Something has happened, so the scheduler is asked sooner for a while."""
        self._stirred = time.monotonic()

    def endings(
        self, active: Sequence[Progress], schedulers: Mapping[str, Scheduler]
    ) -> Iterator[tuple[Progress, Ending | None]]:
        """None is for a packed job whose allocation ended before its turn."""
        if may_look := time.monotonic() - self._looked >= _LOOK:
            self._looked = time.monotonic()
        queued = [one for one in active if schedulers[one.job.site].is_batch]
        if queued and may_look:
            self._ask(schedulers[""], [one.attempt.id for one in queued if one.attempt])
        for one in active:
            scheduler = schedulers[one.job.site]
            if not (attempt := one.attempt) or (scheduler.is_batch and not may_look):
                continue
            if scheduler.is_batch:
                is_over, ending = self._batch_ending(one, attempt)
            else:
                ending = self._own_ending(one, attempt, scheduler)
                is_over = ending is not None
            if attempt.started and may_look and not is_over:
                self._follow(one, attempt, to_the_end=False)
            if not is_over and (ending := self._overdue(one, attempt)):
                scheduler.cancel([attempt.id])
                if not (is_over := not (scheduler.is_batch and attempt.started)):
                    self._await_departure(attempt, ending)
            if is_over:
                self.show_rest(one, attempt)
                yield one, ending

    def show_rest(self, one: Progress, attempt: Attempt) -> None:
        """Stream the output that is left of a job that has ended or has been cancelled."""
        self._follow(one, attempt, to_the_end=True)
        self._logs.pop(attempt.log, None)

    def _ask(self, scheduler: Scheduler, ids: Sequence[str]) -> None:
        now = time.monotonic()
        pause = min(self._options.poll, max(_SOONEST_QUERY, (now - self._stirred) / 4))
        if now - self._asked < pause:
            return
        answer, self._asked = poll_jobs(scheduler, ids), time.monotonic()
        if answer is not None:
            self.statuses, self._answered = answer, self._asked
        elif now - self._answered > self._options.outage:
            raise InfrastructureError(
                f"{scheduler.name} has not answered for {self._options.outage:g} s"
            )

    def _own_ending(self, one: Progress, attempt: Attempt, scheduler: Scheduler) -> Ending | None:
        status = (scheduler.poll([attempt.id]) or {})[attempt.id]
        if status.code is not None:
            return of_exit(one.job, status.code)
        return of_state(status) if status.state.is_over else None

    def _batch_ending(self, one: Progress, attempt: Attempt) -> tuple[bool, Ending | None]:
        status, result = self.statuses.get(attempt.id), ""
        # One that waits for other jobs cannot have written anything, and there may be thousands.
        if attempt.queued or (status and status.state is not JobState.PENDING):
            with contextlib.suppress(OSError):
                path = Path(attempt.result)
                attempt.started = attempt.started or _time_of(start_of(path))
                result, attempt.ended = path.read_text().strip(), _time_of(path)
        if result and attempt.is_packed:
            return True, of_result(one.job, result)
        if result and attempt.result not in self._leaving:
            self._await_departure(attempt, None)
        deadline, decided = self._leaving.get(attempt.result, (math.inf, None))
        is_gone = status and status.state.is_over
        if decided and (is_gone or time.monotonic() > deadline):
            return True, decided
        if result and not is_gone and time.monotonic() > deadline:  # as when stuck in an epilog
            return True, of_result(one.job, result)
        if not status or not is_gone:
            self._over_since.pop(attempt.result, None)
            return False, None
        since = self._over_since.setdefault(attempt.result, time.monotonic())
        may_yet_show = not result and status.state in (JobState.ENDED, JobState.VANISHED)
        if may_yet_show and time.monotonic() - since < _FOR_THE_RESULT:
            self.stir()
            return False, None
        if attempt.is_packed and not attempt.started and status.state is JobState.TIMEOUT:
            return True, None
        return True, of_batch_job(one.job, result, status)

    def _await_departure(self, attempt: Attempt, ending: Ending | None) -> None:
        """A retry must not run beside the attempt before it."""
        self._leaving[attempt.result] = time.monotonic() + _TO_LEAVE, ending
        self.stir()

    def _overdue(self, one: Progress, attempt: Attempt) -> Ending | None:
        job, now, status = one.job, time.time(), self.statuses.get(attempt.id)
        if attempt.result in self._leaving:
            return None
        if not attempt.started:
            limit = self._options.queue_timeout
            is_waiting = attempt.queued and status and status.state is JobState.PENDING
            if is_waiting and now - attempt.queued > limit:
                return too_long_queued(limit, status)
            return None
        if attempt.is_packed:  # its script keeps its time, and to cancel would hit the others
            return None
        if job.site and self._context.settings.sites[job.site].scheduler != "local":
            return None  # the fabci there knows when it leaves the queue
        margin = _TO_LEAVE if attempt.result else 0  # a script keeps its own time
        if job.timeout and now - attempt.started > job.timeout + margin:
            return over_time(job)
        is_silent = job.silence and now - self._logs[attempt.log].changed > job.silence
        return silent(job) if is_silent else None

    def _follow(self, one: Progress, attempt: Attempt, *, to_the_end: bool) -> None:
        log, path = self._logs[attempt.log], Path(attempt.log)
        try:
            if (size := path.stat().st_size) < log.offset and to_the_end and self._options.stream:
                self._show(one, [f"[... the rest is left out here: see {short_path(path)} ...]"])
            if size <= log.offset and not (to_the_end and log.rest):
                return
            with path.open("rb") as file:
                start = file.seek(max(log.offset, size - _MOST_AT_ONCE))
                data = file.read(max(0, size - start)) if self._options.stream else b""
        except OSError as error:
            if to_the_end and log.offset and self._options.stream:
                self._show(one, [f"[... any further output is not shown: {explain(error)} ...]"])
            return
        if start > log.offset and data:
            # The gap ends with a whole line, so that no part of a secret comes after it.
            cut, _, data = data.partition(b"\n")
            missed = start - log.offset + len(cut) + 1 + len(log.rest.encode())
            self._show(one, [f"[... {missed} bytes left out here: see {short_path(path)} ...]"])
            log.rest = ""
            log.decoder.reset()
        log.offset, log.changed = size, time.time()
        *lines, log.rest = (log.rest + log.decoder.decode(data)).split("\n")
        if log.rest and (to_the_end or len(log.rest) > _LONGEST_LINE):
            lines, log.rest = [*lines, log.rest], ""
        if lines:
            self._show(one, lines)

    def _show(self, one: Progress, lines: Sequence[str]) -> None:
        text = self._context.supervisor.secrets.mask_log("\n".join(lines))
        self._context.console.note(
            "\n".join(f"{one.job.name} | {line}" for line in text.split("\n"))
        )


def _time_of(path: Path) -> float:
    return min(time.time(), path.stat().st_mtime)
