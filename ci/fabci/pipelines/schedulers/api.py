"""What the pipeline's engine asks of a scheduler."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from fabci.config.pipeline import Job
from fabci.model.commands import Command


class JobState(enum.Enum):
    """The values of those after ENDED say what went wrong."""

    PENDING = "pending"
    RUNNING = "running"
    ENDED = "ended"
    """By itself, with whatever exit code."""
    TIMEOUT = "it reached the scheduler's time limit"
    OUT_OF_MEMORY = "it ran out of memory"
    CANCELLED = "it was cancelled"
    NODE_FAIL = "its node failed"
    PREEMPTED = "it was preempted"
    NEVER = "it can never start"
    VANISHED = "it vanished from the scheduler without a result"

    @property
    def is_over(self) -> bool:
        return self not in (JobState.PENDING, JobState.RUNNING)


@dataclass(frozen=True)
class JobStatus:
    state: JobState
    code: int | None = None
    """As `Exit.status`, where the scheduler knows it."""
    detail: str = ""
    """In the scheduler's own words."""


@dataclass(frozen=True)
class Submission:
    """One allocation: a job, or several short ones under the name and resources of `job`."""

    job: Job
    command: Command
    """For a batch scheduler, a script that exits with the job's status and writes its result."""
    directory: Path
    """Where its output goes."""
    after: Sequence[str] = field(default_factory=list)
    """The ids of jobs that must succeed first."""


@dataclass(frozen=True)
class JobHandle:
    id: str
    log: Path


class Scheduler(Protocol):
    name: str
    is_batch: bool
    """It queues scripts, and takes dependencies. Others start a command at once."""

    def describe(self, submission: Submission) -> str:
        """The command that would submit it. This contacts nothing."""

    def has_room(self, job: Job) -> bool:
        """If so, `submit` is called next."""

    def submit(self, submission: Submission) -> JobHandle:
        """A batch job is held until it is released. Raises FabciError if it is refused."""

    def release(self, ids: Sequence[str]) -> None: ...

    def poll(self, ids: Sequence[str]) -> Mapping[str, JobStatus] | None:
        """In a number of queries that does not grow with `ids`. None if there is no answer now.

        A job that the scheduler has forgotten is VANISHED.
        """

    def cancel(self, ids: Sequence[str]) -> None:
        """Harmless for those that have ended. They may take a while to go."""
