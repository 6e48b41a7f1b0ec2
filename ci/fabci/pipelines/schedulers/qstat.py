"""What PBS's `qstat -f` says about jobs, as text or as JSON."""

import json
import re
import signal

from fabci.config.pipeline import PbsFlavour
from fabci.pipelines.schedulers.api import JobState, JobStatus

Attributes = dict[str, str]
"""Of one job. Names are in lower case, since Pro has `Exit_status` and Torque `exit_status`."""

_HEADING = re.compile(r"^Job Id:([ \t])\s*(\S+)[ \t]*$", re.MULTILINE)
_ATTRIBUTE = re.compile(r"^(?: {4}|\t)([\w.]+) = ?(.*)$", re.MULTILINE)
_UNKNOWN = re.compile(r"Unknown Job Id\D*(\d+)", re.IGNORECASE)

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
        **dict.fromkeys((-24, -25), JobState.CANCELLED),  # it used more cores than it had
        **dict.fromkeys((-26, -27), JobState.OUT_OF_MEMORY),
        **dict.fromkeys((-28, -29), JobState.TIMEOUT),
    },
    "torque": {-10: JobState.OUT_OF_MEMORY, -11: JobState.TIMEOUT, -12: JobState.TIMEOUT},
}


def number_of(job_id: str) -> str:
    """qsub and qstat may disagree on how much of the server's name follows it."""
    return job_id.partition(".")[0]


def read_text(text: str) -> dict[str, Attributes]:
    """By job id."""
    jobs, parts = {}, _HEADING.split(text)
    for gap, job_id, body in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        # PBS continues a long value after a tab. Slurm's qstat indents every line with one.
        joined = body if gap == "\t" else body.replace("\n\t", "")
        jobs[job_id] = {name.lower(): value for name, value in _ATTRIBUTE.findall(joined)}
    return jobs


def read_json(text: str) -> dict[str, Attributes] | None:
    """By job id, and named as in the text form. None if it is not valid, which does happen."""
    try:
        jobs = json.loads(text, strict=False).get("Jobs", {})
        return {job_id: _flattened(attributes) for job_id, attributes in jobs.items()}
    except (ValueError, AttributeError):
        return None


def unknown_jobs(complaints: str) -> set[str]:
    """The numbers of the jobs that the server says it does not know."""
    return set(_UNKNOWN.findall(complaints))


def seconds(walltime: str) -> int | None:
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
    """Not yet in state E, in which its exit status may be missing or may change."""
    letter = job.get("job_state")
    return letter in _FINISHED or (letter == "M" and job.get("substate") == _RAN_TO_ITS_END)


def status_of(job: Attributes, flavour: PbsFlavour) -> JobStatus:
    letter, comment = job.get("job_state"), job.get("comment", "")
    if not has_finished(job):
        if letter not in _WAITING:
            return JobStatus(JobState.RUNNING)
        state = JobState.NEVER if _HOPELESS.search(comment) else JobState.PENDING
        return JobStatus(state, None, comment or "held" * (letter == "H"))
    if re.fullmatch(r"-?\d+", code := job.get("exit_status", "")):
        return _ending(job, int(code), flavour)
    if flavour == "slurm" or letter == "M":  # they do not tell
        return JobStatus(JobState.ENDED)
    return JobStatus(JobState.CANCELLED, None, comment or "deleted before it ran")


def _ending(job: Attributes, code: int, flavour: PbsFlavour) -> JobStatus:
    said = f"exit status {code}"
    if code < 0:
        return JobStatus(_LIMITS.get(flavour, {}).get(code, JobState.NODE_FAIL), None, said)
    # A shell between PBS and the job makes 143 of 271.
    was_stopped = code > 128 and code % 128 in _STOPS
    if was_stopped and _used_up_its_time(job):
        return JobStatus(JobState.TIMEOUT, None, said)
    if (was_stopped and code > _SIGNALLED) or job.get("substate") == _DELETED:
        return JobStatus(JobState.CANCELLED, None, said)
    return JobStatus(JobState.ENDED, _SIGNALLED - code if code > _SIGNALLED else code, said)


def _used_up_its_time(job: Attributes) -> bool:
    used, limit = (
        seconds(job.get(f"{kind}.walltime", "")) for kind in ("resources_used", "resource_list")
    )
    return bool(used and limit and used >= limit)
