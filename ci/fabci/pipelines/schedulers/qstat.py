"""What PBS's `qstat -f` says about jobs, as text or as JSON."""

import json
import re

Attributes = dict[str, str]
"""Of one job. Names are in lower case, since Pro has `Exit_status` and Torque `exit_status`."""

_HEADING = re.compile(r"^Job Id:([ \t])\s*(\S+)[ \t]*$", re.MULTILINE)
_ATTRIBUTE = re.compile(r"^(?: {4}|\t)([\w.]+) = ?(.*)$", re.MULTILINE)
_UNKNOWN = re.compile(r"Unknown Job Id\D*(\d+)", re.IGNORECASE)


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
