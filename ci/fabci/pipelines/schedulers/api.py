"""The interface between a pipeline and a batch scheduler, for shipped ones and plug-ins alike.

fabci writes each job as a shell script that enforces its own time limit and records its own exit
code. A scheduler only has to queue such scripts, say what state they are in, and cancel them.
"""

import abc
import enum
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

from fabci.config.pipeline import Job
from fabci.config.tables import declare_table
from fabci.model.commands import Command
from fabci.model.errors import InfrastructureError, UsageError

__all__ = [
    "JobHandle",
    "JobState",
    "JobStatus",
    "Scheduler",
    "SchedulerError",
    "SchedulerUnavailable",
    "Submission",
    "scheduler",
]

LOCAL = "local"
"""The name that runs jobs as child processes, without a batch scheduler."""


class SchedulerError(InfrastructureError):
    """The scheduler refused a request. The message is shown to the user, so give the cause in it.

    Raised by `submit`, it makes that job an infrastructure error, and the other jobs go on. Raised
    by any other method, it ends the run.
    """


class SchedulerUnavailable(SchedulerError):
    """The scheduler cannot be reached at the moment.

    fabci repeats a `submit` or `release` that raises this, for up to `pipeline.outage` seconds. If
    the lost request did create a job, that job stays held and is cancelled when the run ends.
    """


class QueueFull(SchedulerError):
    """A limit on queued jobs refused a submission. fabci tries again until there is room."""

    def __init__(self, message: str, *, may_never_fit: bool = False) -> None:
        """With `may_never_fit`, the limit is on resources, and the job alone may exceed it."""
        super().__init__(message)
        self.may_never_fit = may_never_fit


class JobState(enum.Enum):
    """The state of a job. All but PENDING and RUNNING are final.

    Only ENDED and VANISHED can lead to a pass, and only if the job's script recorded exit code 0.
    The value of each state after ENDED is the reason that the report gives.
    """

    PENDING = "pending"
    """Held, waiting for other jobs, or queued. `pipeline.queue_timeout` limits the last."""
    RUNNING = "running"
    """Started, and some process of the job may still exist."""
    ENDED = "ended"
    """The script exited by itself, with any exit code."""
    TIMEOUT = "it reached the scheduler's time limit"
    OUT_OF_MEMORY = "it ran out of memory"
    CANCELLED = "it was cancelled"
    """A cancelled job is not retried."""
    NODE_FAIL = "its node failed"
    PREEMPTED = "it was preempted"
    NEVER = "it can never start"
    """For example, a job that it depends on has failed."""
    VANISHED = "it vanished from the scheduler without a result"
    """The scheduler does not know the id. fabci then goes by what the script recorded."""

    @property
    def is_over(self) -> bool:
        """Whether the state is final."""
        return self not in (JobState.PENDING, JobState.RUNNING)


@dataclass(frozen=True)
class JobStatus:
    """What the scheduler says about one job."""

    state: JobState
    code: int | None = None
    """The exit code, or minus the number of the signal, if the scheduler knows it."""
    detail: str = ""
    """The scheduler's own words, such as why the job is waiting. They are shown to the user."""


@dataclass(frozen=True)
class Submission:
    """A request for one allocation, which runs one job or several short ones in a row."""

    job: Job
    """The name and the resources to ask for: `name`, `nodes`, `cores` (on each node; 0 means one,
    or all if `takes_whole_nodes`), `timeout` (seconds, or None), `partition` (or empty) and
    `options` (more arguments for the submit command). Run `command`, and not `job.argv`."""
    command: Command
    """The script to run once, on the first node. `argv` is its absolute path. It needs fabci's own
    environment with the changes in `env`, where None removes a variable. These can be secrets, so
    keep them off command lines and out of files that others can read."""
    directory: Path
    """An existing directory for the job's log."""
    after: Sequence[str] = ()
    """The ids of earlier jobs. This one must not start until all of them have exited with 0."""


@dataclass(frozen=True)
class JobHandle:
    """A submitted job. It is stored, so it must mean the same to another fabci process."""

    id: str
    """The scheduler's id for the job, without white space."""
    log: Path
    """The file that gets the job's standard output and error while it runs. No two submissions
    share one, even if they have the same name. It need not exist until the job starts."""
    scheduler_log: Path | None = None
    """A file beside `log` in which the scheduler delivers any other output of the job. fabci moves
    its content to the end of `log` once the job is over."""

    def __post_init__(self) -> None:
        if not isinstance(self.id, str) or self.id.split() != [self.id]:
            raise SchedulerError(f"a job id must be a string without white space, not {self.id!r}")


class Scheduler(abc.ABC):
    """The base class of schedulers. Register a subclass with `@scheduler`.

    Jobs outlive the object that submitted them: `pipeline.wait`, `--resume`, the watchdog and
    `cleanup` each create their own in another process, perhaps in another directory. So keep the
    state of jobs in the scheduler and not in the object, and contact nothing in the constructor,
    which a dry run calls too. The methods are called from one thread, and must not wait for jobs.
    """

    variables: ClassVar[Sequence[str]] = ()
    """The environment variables that are needed to reach the scheduler, besides PATH. They are
    stored in the ledger for the watchdog and `cleanup`, except for those that hold a secret."""
    name: ClassVar[str]
    """Set by `@scheduler`."""
    is_batch: ClassVar[bool] = True
    """False only for fabci's own `local`, which starts commands at once and takes no `after`."""

    def __init__(self, options: Any = None) -> None:
        """`options` is an instance of the class given to `@scheduler`, if one was given."""
        self.options = options

    @abc.abstractmethod
    def submit(self, submission: Submission) -> JobHandle:
        """Queue a job, held until `release`. Raise SchedulerError if the scheduler refuses it."""

    def release(self, ids: Sequence[str]) -> None:  # noqa: B027
        """Let held jobs start, now that fabci has stored their ids. Ignore jobs that are gone.

        A scheduler that cannot hold jobs leaves this out, and lets them start when submitted.
        """

    @abc.abstractmethod
    def poll(self, ids: Sequence[str]) -> Mapping[str, JobStatus] | None:
        """Return the status of each job by its id, or None if the scheduler does not answer now.

        An id that is left out counts as VANISHED. There may be thousands of ids, so the number of
        queries should not grow with them. A run begins by calling this without ids: raise
        SchedulerError then if the scheduler is not installed.
        """

    @abc.abstractmethod
    def cancel(self, ids: Sequence[str]) -> None:
        """Remove jobs from the queue, or send SIGTERM to all of their processes if they run.

        This need not wait for them to end. It is called repeatedly until they have, and must
        ignore jobs that are over or unknown.
        """

    def unfinished_jobs(self, directory: Path, ids: Sequence[str]) -> list[str] | None:
        """Return the ids of one run's jobs that are not over, or None if there is no answer now.

        fabci cancels these when the run ends or dies. `directory` holds the scripts of that run
        and no other, and `ids` are those that it recorded. The default polls `ids`. Override it to
        search by `directory` if you can: that also finds a job whose id was never recorded, and
        spares someone else's job that has been given an old id.
        """
        if (statuses := self.poll(ids)) is None:
            return None
        return [one for one in ids if one in statuses and not statuses[one].state.is_over]

    def describe(self, submission: Submission) -> str:
        """Return the line that `--dry-run` shows for a submission, without contacting anything."""
        return f"# submit to {self.name}: {submission.command}"


class Registration(NamedTuple):
    """A scheduler's class, and the class of its options."""

    scheduler: type[Scheduler]
    options: type | None


REGISTERED: dict[str, Registration] = {}
_SchedulerClass = TypeVar("_SchedulerClass", bound=type[Scheduler])


def scheduler(
    name: str, *, options: type | None = None
) -> Callable[[_SchedulerClass], _SchedulerClass]:
    """Register a subclass of `Scheduler`, for `--scheduler NAME` and `pipeline.scheduler`.

    `options` is a dataclass. Its fields become the table `[NAME]` of the settings, and the
    scheduler is constructed with an instance of it. The values are stored with the run for the
    processes that come later, so they cannot be secrets, and paths should be absolute.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w-]*", name, re.ASCII):
        raise UsageError('@scheduler needs a name of letters, digits, "-" and "_", such as "lsf"')

    def register(cls: _SchedulerClass) -> _SchedulerClass:
        if not (isinstance(cls, type) and issubclass(cls, Scheduler)):
            raise UsageError(f'the scheduler "{name}" must be a subclass of fabci.api.Scheduler')
        if missing := sorted(cls.__abstractmethods__):
            raise UsageError(f'the scheduler "{name}" must define {", ".join(missing)}')
        if isinstance(cls.variables, str):
            raise UsageError(f'`variables` of the scheduler "{name}" must be a list of names')
        if name == LOCAL or name in REGISTERED:
            raise UsageError(f'two schedulers are named "{name}". Give the plug-in\'s another name')
        if options:
            declare_table(name, options)
        cls.name = name
        REGISTERED[name] = Registration(cls, options)
        return cls

    return register
