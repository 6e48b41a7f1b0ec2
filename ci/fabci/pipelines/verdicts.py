"""Judges a job by its own result and by what its scheduler says."""

from dataclasses import dataclass

from fabci.config.pipeline import Job
from fabci.model.commands import describe
from fabci.model.errors import EXIT_INFRASTRUCTURE
from fabci.model.results import NotRunReason, Outcome
from fabci.pipelines.schedulers.protocol import State, Status
from fabci.pipelines.schedulers.script import TIMED_OUT

_OF_ITS_OWN_MAKING = (State.TIMEOUT, State.OUT_OF_MEMORY)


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


def of_batch_job(job: Job, result: str, status: Status) -> Ending:
    """It passes only if it wrote 0, and the scheduler does not contradict that."""
    if status.state is State.VANISHED and result:
        return of_result(job, result)
    if status.state is not State.ENDED:
        return of_state(status)
    if not result:
        said = "" if status.code is None else f", with {describe(status.code)},"
        return Ending(Outcome.ERROR, f"it ended{said} but wrote no result", infrastructure=True)
    if result == "0" and status.code:
        reason = f"it wrote exit 0, but the scheduler says {describe(status.code)}"
        return Ending(Outcome.ERROR, reason, infrastructure=True)
    return of_result(job, result)


def of_state(status: Status) -> Ending:
    reason = status.state.value + (f" ({status.detail})" if status.detail else "")
    return Ending(
        Outcome.ERROR,
        reason,
        status.state not in _OF_ITS_OWN_MAKING,
        status.state is State.CANCELLED,
    )


def over_time(job: Job) -> Ending:
    return Ending(Outcome.ERROR, f"timed out after {job.timeout:g} s")


def silent(job: Job) -> Ending:
    return Ending(Outcome.ERROR, f"timed out: it printed nothing for {job.silence:g} s")


def too_long_queued(limit: float, status: Status | None) -> Ending:
    why = f" ({status.detail})" if status and status.detail else ""
    return Ending(Outcome.ERROR, f"still in the queue after {limit:g} s{why}", infrastructure=True)
