"""Where a PBS job stands, by its attributes."""

import re
import signal

from fabci.config.pipeline import PbsFlavour
from fabci.pipelines.schedulers.protocol import State, Status
from fabci.pipelines.schedulers.qstat import Attributes, seconds

_WAITING = ("Q", "H", "W", "T", "M")
_FINISHED = ("F", "C", "X")
_HOPELESS = re.compile(r"can never run|too many failed attempts to run", re.IGNORECASE)
_DELETED, _RAN_TO_ITS_END = "91", "92"
"""Substates of Pro."""
_SIGNALLED = 256
_STOPS = (signal.SIGTERM, signal.SIGKILL)
# The server's own exit statuses. With any other below 0, a node could not start or keep the job.
_LIMITS = {
    "pro": {
        **dict.fromkeys((-24, -25), State.CANCELLED),  # it used more cores than it had
        **dict.fromkeys((-26, -27), State.OUT_OF_MEMORY),
        **dict.fromkeys((-28, -29), State.TIMEOUT),
    },
    "torque": {-10: State.OUT_OF_MEMORY, -11: State.TIMEOUT, -12: State.TIMEOUT},
}


def has_finished(job: Attributes) -> bool:
    """Not yet in state E, in which its exit status may be missing or may change."""
    letter = job.get("job_state")
    return letter in _FINISHED or (letter == "M" and job.get("substate") == _RAN_TO_ITS_END)


def status_of(job: Attributes, flavour: PbsFlavour) -> Status:
    letter, comment = job.get("job_state"), job.get("comment", "")
    if not has_finished(job):
        if letter not in _WAITING:
            return Status(State.RUNNING)
        state = State.NEVER if _HOPELESS.search(comment) else State.PENDING
        return Status(state, None, comment or "held" * (letter == "H"))
    if re.fullmatch(r"-?\d+", code := job.get("exit_status", "")):
        return _ending(job, int(code), flavour)
    if flavour == "slurm" or letter == "M":  # they do not tell
        return Status(State.ENDED)
    return Status(State.CANCELLED, None, comment or "deleted before it ran")


def _ending(job: Attributes, code: int, flavour: PbsFlavour) -> Status:
    said = f"exit status {code}"
    if code < 0:
        return Status(_LIMITS.get(flavour, {}).get(code, State.NODE_FAIL), None, said)
    # A shell between PBS and the job makes 143 of 271.
    was_stopped = code > 128 and code % 128 in _STOPS
    if was_stopped and _used_up_its_time(job):
        return Status(State.TIMEOUT, None, said)
    if (was_stopped and code > _SIGNALLED) or job.get("substate") == _DELETED:
        return Status(State.CANCELLED, None, said)
    return Status(State.ENDED, _SIGNALLED - code if code > _SIGNALLED else code, said)


def _used_up_its_time(job: Attributes) -> bool:
    used, limit = (
        seconds(job.get(f"{kind}.walltime", "")) for kind in ("resources_used", "resource_list")
    )
    return bool(used and limit and used >= limit)
