"""Parses the output of PBS's `qstat -f`, as text or JSON, and derives a job's status from it."""

import json
import re
import signal
from typing import Literal

from fabci.pipelines.schedulers.api import JobState, JobStatus

PbsFlavour = Literal["pro", "torque", "slurm"]
"""`pro` is also OpenPBS. `slurm` is the PBS commands that come with Slurm."""
Attributes = dict[str, str]
"""One job's attributes. Names are lower case: Pro has `Exit_status`, and Torque `exit_status`."""

_HEADING = re.compile(r"^Job Id:([ \t])\s*(\S+)[ \t]*$", re.MULTILINE)
_ATTRIBUTE = re.compile(r"^(?: {4}|\t)([\w.]+) = ?(.*)$", re.MULTILINE)
_UNKNOWN = re.compile(r"Unknown Job Id\D*(\d+)", re.IGNORECASE)

_WAITING = ("Q", "H", "W", "T", "M")
_FINISHED = ("F", "C", "X")
_CAN_NEVER_START = re.compile(r"can never run|too many failed attempts to run", re.IGNORECASE)
_DELETED, _COMPLETED = "91", "92"
"""The values of PBS Pro's `substate`."""
_SIGNALLED = 256
"""PBS adds this to the number of the signal that ended a job."""
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGKILL)
# Exit statuses that the server sets. Any other negative one means that the job's node failed.
_LIMITS = {
    "pro": {
        **dict.fromkeys((-24, -25), JobState.CANCELLED),  # it used more cores than it had
        **dict.fromkeys((-26, -27), JobState.OUT_OF_MEMORY),
        **dict.fromkeys((-28, -29), JobState.TIMEOUT),
    },
    "torque": {-10: JobState.OUT_OF_MEMORY, -11: JobState.TIMEOUT, -12: JobState.TIMEOUT},
}


def number_of(job_id: str) -> str:
    """Return the number in a job's id. qsub and qstat may differ in the server name after it."""
    return job_id.partition(".")[0]


def read_text(text: str) -> dict[str, Attributes]:
    """Return the attributes of each job by its id."""
    jobs, parts = {}, _HEADING.split(text)
    for gap, job_id, body in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        # PBS continues a long value after a tab. Slurm's qstat indents every line with one.
        joined = body if gap == "\t" else body.replace("\n\t", "")
        jobs[job_id] = {name.lower(): value for name, value in _ATTRIBUTE.findall(joined)}
    return jobs


def read_json(text: str) -> dict[str, Attributes] | None:
    """Return what `read_text` would, or None for invalid JSON, which PBS does print at times."""
    try:
        jobs = json.loads(text, strict=False).get("Jobs", {})
        return {job_id: _flattened(attributes) for job_id, attributes in jobs.items()}
    except (ValueError, AttributeError):
        return None


def unknown_jobs(stderr: str) -> set[str]:
    """Return the numbers of the jobs that the server says it does not know."""
    return set(_UNKNOWN.findall(stderr))


def seconds(walltime: str) -> int | None:
    """Convert `[[HH:]MM:]SS` to seconds. Returns None for any other text."""
    if not re.fullmatch(r"\d+(?::\d+){0,2}", walltime):
        return None
    return sum(int(part) * 60**place for place, part in enumerate(walltime.split(":")[::-1]))


def _flattened(attributes: dict[str, object], prefix: str = "") -> Attributes:
    flat: Attributes = {}
    for name, value in attributes.items():
        key = prefix + name.lower()
        flat |= _flattened(value, f"{key}.") if isinstance(value, dict) else {key: str(value)}
    return flat


def has_finished(job: Attributes) -> bool:
    """Return whether a job is over. In state E, its exit status may yet appear or change."""
    letter = job.get("job_state")
    return letter in _FINISHED or (letter == "M" and job.get("substate") == _COMPLETED)


def status_of(job: Attributes, flavour: PbsFlavour) -> JobStatus:
    letter, comment = job.get("job_state"), job.get("comment", "")
    if not has_finished(job):
        if letter not in _WAITING:
            return JobStatus(JobState.RUNNING)
        state = JobState.NEVER if _CAN_NEVER_START.search(comment) else JobState.PENDING
        return JobStatus(state, None, comment or "held" * (letter == "H"))
    if re.fullmatch(r"-?\d+", code := job.get("exit_status", "")):
        return _status_from_exit(job, int(code), flavour)
    if flavour == "slurm" or letter == "M":  # Neither case reports an exit status.
        return JobStatus(JobState.ENDED)
    return JobStatus(JobState.CANCELLED, None, comment or "deleted before it ran")


def _status_from_exit(job: Attributes, code: int, flavour: PbsFlavour) -> JobStatus:
    detail = f"exit status {code}"
    if code < 0:
        return JobStatus(_LIMITS.get(flavour, {}).get(code, JobState.NODE_FAIL), None, detail)
    # PBS reports SIGTERM as 271, and as 143 if a shell stands between it and the job.
    was_stopped = code > 128 and code % 128 in _STOP_SIGNALS
    if was_stopped and _reached_walltime(job):
        return JobStatus(JobState.TIMEOUT, None, detail)
    if (was_stopped and code > _SIGNALLED) or job.get("substate") == _DELETED:
        return JobStatus(JobState.CANCELLED, None, detail)
    return JobStatus(JobState.ENDED, _SIGNALLED - code if code > _SIGNALLED else code, detail)


def _reached_walltime(job: Attributes) -> bool:
    used, limit = (
        seconds(job.get(f"{kind}.walltime", "")) for kind in ("resources_used", "resource_list")
    )
    return bool(used and limit and used >= limit)
