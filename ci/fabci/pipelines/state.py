"""The progress of a pipeline's jobs. A detached pipeline stores it in pipeline.json."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from fabci.config.pipeline import Job
from fabci.execution.files import read_versioned, replace_atomically
from fabci.model.errors import UsageError
from fabci.model.invocation import Invocation
from fabci.model.results import Case
from fabci.pipelines.schedulers.registry import SchedulerSetup
from fabci.reports.directory import DETACHED
from fabci.results.migration import with_not_run_reason

VERSION = 1


class JobAttempt(Struct, omit_defaults=True):
    """One submission of a job."""

    id: str
    log: str
    result: str = ""
    """The file in which a batch job records its exit code. Empty for a local job."""
    report: str = ""
    """The output directory that the job is given, in case it runs fabci."""
    is_packed: bool = False
    """The job shares its allocation with other short jobs."""
    command: str = ""
    """A digest of the job's command."""
    queued: float = 0.0
    """The time from which it has waited only for resources. 0 while it waits for other jobs."""
    started: float = 0.0
    ended: float = 0.0
    scheduler_log: str = ""
    """A file in which the scheduler delivers more of the job's output when the job ends."""


class JobProgress(Struct, omit_defaults=True):
    """A job and how far it has got."""

    job: Job
    attempt: JobAttempt | None = None
    """Set while the job is queued or running."""
    earlier: list[Case] = []
    """The cases of the attempts that failed and were retried."""
    case: Case | None = None
    """The final result, once there is one."""


class PipelineState(Struct):
    """One run of a pipeline, with its settings as they were when it was submitted."""

    version: int
    title: str
    scheduler: str
    scripts: str
    """The directory of the batch scripts and their result files."""
    logs: str
    jobs: list[JobProgress]
    directory: str
    """The working directory of the run."""
    invocation: Invocation
    """The call that started the run."""
    env: dict[str, str] = {}
    """The variables that every job gets."""
    properties: dict[str, str] = {}
    ledger: str = ""
    """The path of the ledger that holds the jobs of a detached pipeline."""
    setup: SchedulerSetup | None = None
    """Missing in older files, which have the scheduler's options only in `slurm` and `pbs`."""
    slurm: dict[str, Any] = {}
    pbs: dict[str, Any] = {}

    @property
    def scheduler_setup(self) -> SchedulerSetup:
        """The scheduler and its options, as they were when the pipeline was submitted."""
        options = self.pbs if self.scheduler == "pbs" else self.slurm
        return self.setup or SchedulerSetup(self.scheduler, options)


def state_file(out: Path) -> Path:
    return out / DETACHED


def save_state(out: Path, state: PipelineState) -> None:
    replace_atomically(state_file(out), msgspec.json.encode(state), durable=True)


def load_state(out: Path) -> PipelineState:
    """Read the detached pipeline of an output directory. Raises UsageError if that fails."""
    path = state_file(out)
    try:
        state = read_versioned(path, PipelineState, VERSION)
        for case in (case for one in state.jobs for case in (one.case, *one.earlier) if case):
            with_not_run_reason(case)
        return state
    except FileNotFoundError:
        raise UsageError(f"{out} has no detached pipeline. `summarize` shows its report") from None
    except msgspec.DecodeError as error:
        raise UsageError(
            f"{path} is damaged ({error}). `cleanup` cancels its jobs once pipeline.keep has passed"
        ) from None
