"""Where a pipeline stands. A detached one keeps this in its output directory."""

from pathlib import Path

import msgspec
from msgspec import Struct

from fabci.config.pipeline import Job, Pbs, Slurm
from fabci.execution.files import replace_atomically
from fabci.model.errors import UsageError
from fabci.model.invocation import Invocation
from fabci.model.results import Case
from fabci.pipelines.schedulers.registry import SchedulerSetup
from fabci.reports.directory import DETACHED
from fabci.results.migration import with_not_run_reason

VERSION = 1


class Attempt(Struct, omit_defaults=True):
    """One submission of a job."""

    id: str
    log: str
    result: str = ""
    """The file in which a batch job tells its start and its exit code."""
    report: str = ""
    """Where the job's own fabci would write."""
    is_packed: bool = False
    command: str = ""
    """A digest of what it runs."""
    queued: float = 0.0
    """Since when nothing but the queue has kept it waiting. 0 while it waits for other jobs."""
    started: float = 0.0
    ended: float = 0.0


class Progress(Struct, omit_defaults=True):
    job: Job
    attempt: Attempt | None = None
    """Set while it is queued or running."""
    earlier: list[Case] = []
    """The attempts that failed."""
    case: Case | None = None


class PipelineState(Struct):
    version: int
    title: str
    scheduler: str
    scripts: str
    """The directory of its batch scripts and their results."""
    logs: str
    jobs: list[Progress]
    directory: str
    slurm: Slurm
    pbs: Pbs
    invocation: Invocation
    """Like the three before it, as they were when it was submitted."""
    env: dict[str, str] = {}
    """For every job."""
    properties: dict[str, str] = {}
    ledger: str = ""
    """The kept ledger of a detached one."""
    setup: SchedulerSetup | None = None
    """Missing in older files, which have the scheduler's options only in `slurm` and `pbs`."""

    @property
    def scheduler_setup(self) -> SchedulerSetup:
        """The scheduler and its options, as they were when the pipeline was submitted."""
        options = self.pbs if self.scheduler == "pbs" else self.slurm
        return self.setup or SchedulerSetup(self.scheduler, msgspec.to_builtins(options))


class _StateVersion(Struct):
    version: int


def state_file(out: Path) -> Path:
    return out / DETACHED


def save_state(out: Path, state: PipelineState) -> None:
    replace_atomically(state_file(out), msgspec.json.encode(state), durable=True)


def load_state(out: Path) -> PipelineState:
    path = state_file(out)
    try:
        data = path.read_bytes()
        if (version := msgspec.json.decode(data, type=_StateVersion).version) > VERSION:
            raise UsageError(f"{path} has format version {version}: upgrade fabci")
        state = msgspec.json.decode(data, type=PipelineState)
        for case in (case for one in state.jobs for case in (one.case, *one.earlier) if case):
            with_not_run_reason(case)
        return state
    except FileNotFoundError:
        raise UsageError(f"{out} has no detached pipeline. `summarize` shows its report") from None
    except msgspec.DecodeError as error:
        raise UsageError(
            f"{path} is damaged ({error}). `cleanup` cancels its jobs in time"
        ) from None
