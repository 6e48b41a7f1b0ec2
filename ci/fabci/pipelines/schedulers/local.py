"""Runs jobs as processes on this machine or a site's login node, as many as it has cores for."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fabci.config.pipeline import Job
from fabci.execution.files import file_name
from fabci.execution.host import Host, RunningProcess
from fabci.model.errors import HostError
from fabci.pipelines.schedulers.api import (
    LOCAL,
    JobHandle,
    JobState,
    JobStatus,
    Scheduler,
    Submission,
)


@dataclass
class _LocalJob:
    process: RunningProcess
    cores: int
    held: contextlib.ExitStack


class LocalScheduler(Scheduler):
    """Starts each command at once. The engine itself waits for dependencies and for room."""

    name, is_batch = LOCAL, False

    def __init__(self, host: Host, jobs: int | None = None) -> None:
        """`jobs` sets how many run at once, whatever cores they ask for."""
        self.host, self._jobs = host, jobs
        self._started: dict[str, _LocalJob] = {}
        self._serial = itertools.count(1)

    def describe(self, submission: Submission) -> str:
        return str(submission.command)

    def has_room(self, job: Job) -> bool:
        """Return whether this job can start now."""
        if self._jobs:
            return len(self._started) < self._jobs
        taken = sum(one.cores for one in self._started.values())
        return taken + self._cores(job) <= len(self.host.facts.cpus)

    def has_exited_job(self) -> bool:
        """Return whether a job has exited that `poll` has not reported yet."""
        return any(one.process.exit for one in self._started.values())

    def submit(self, submission: Submission) -> JobHandle:
        log = submission.directory / f"{file_name(submission.job.name)}.out"
        log.unlink(missing_ok=True)
        with contextlib.ExitStack() as held:
            process = held.enter_context(self.host.start(submission.command, log))
            process.await_start()
            started = _LocalJob(process, self._cores(submission.job), held.pop_all())
        self._started[job_id := str(next(self._serial))] = started
        return JobHandle(job_id, log)

    def poll(self, ids: Sequence[str]) -> Mapping[str, JobStatus]:
        return {one: self._status(one) for one in ids}

    def cancel(self, ids: Sequence[str]) -> None:
        with contextlib.ExitStack() as all_held:
            for started in (self._started.pop(one) for one in ids if one in self._started):
                started.process.begin_stop()
                all_held.push(started.held)

    def _status(self, job_id: str) -> JobStatus:
        if not (started := self._started.get(job_id)):
            return JobStatus(JobState.CANCELLED)
        try:
            self.host.check()
        except HostError as lost:
            self.cancel([job_id])
            return JobStatus(JobState.NODE_FAIL, None, str(lost))
        if not (ended := started.process.exit):
            return JobStatus(JobState.RUNNING)
        self.cancel([job_id])  # This ends any processes that the job left running.
        return JobStatus(JobState.ENDED, ended.status)

    def _cores(self, job: Job) -> int:
        """Count a job's cores. A task counts as one, since its tests reserve their own."""
        return min((job.cores or 1) * job.nodes, len(self.host.facts.cpus))
