"""Runs the command-line tools of Slurm and PBS, and interprets their error messages."""

import logging
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.execution.short_commands import run_command
from fabci.model.errors import MissingPart
from fabci.pipelines.schedulers.api import QueueFull, SchedulerError, SchedulerUnavailable

_TIMEOUT = 120.0
_IDS_PER_COMMAND = 500
_OUTAGE = re.compile(
    r"unable to contact|timed out|connection refused|cannot connect|zero bytes were", re.IGNORECASE
)
# The words of PBS Pro and Torque, and the names of Slurm's limits on submitted jobs.
_TOO_MANY_JOBS = re.compile(
    r"Maximum number of jobs .*already in|would exceed .*'s per-\w+ limit|(?:Max|Grp)SubmitJob"
)
_TOO_MANY_RESOURCES = re.compile(r"would exceed .*limit on resource")


def scheduler_error(message: str) -> SchedulerError:
    """Return the exception for a tool's error message, which may be about something temporary."""
    if _TOO_MANY_JOBS.search(message) or _TOO_MANY_RESOURCES.search(message):
        return QueueFull(message, may_never_fit=not _TOO_MANY_JOBS.search(message))
    return SchedulerUnavailable(message) if _OUTAGE.search(message) else SchedulerError(message)


@dataclass(frozen=True)
class ToolOutput:
    """The exit status, standard output and standard error of a tool."""

    status: int
    out: str
    err: str

    @property
    def error_text(self) -> str:
        """The last lines of the error message, on one line."""
        return "; ".join(self._error_lines[-3:]) or f"exit {self.status}"

    def failure_apart_from(self, harmless: str) -> str | None:
        """Return the error message, or None if every line of it matches the pattern `harmless`.

        This is for a command on many jobs, which prints a line for each job that it fails on.
        """
        serious = [line for line in self._error_lines if not re.search(harmless, line)]
        if not self.status or (self._error_lines and not serious):
            return None
        return "; ".join(serious[-3:]) or f"exit {self.status}"

    @property
    def _error_lines(self) -> list[str]:
        lines = (line.strip(" '") for line in (self.err.strip() or self.out).splitlines())
        return [line for line in lines if line]


def require(program: str) -> str:
    """Return a program's absolute path. Raises MissingPart if it is not installed."""
    if not (found := shutil.which(program)):
        raise MissingPart(f"{program} is not installed")
    return str(Path(found).absolute())


def call(
    argv: Sequence[str],
    env: Mapping[str, str | None],
    limit: float = _TIMEOUT,
    *,
    cwd: Path | None = None,
    text: str = "",
    is_submission: bool = False,
) -> ToolOutput:
    """Run a tool in a session of its own, so Ctrl-C cannot come between a submission and its id.

    `text` is its standard input, as a regular file without a name: qsub needs a regular file.
    """
    result = run_command(
        [require(argv[0]), *argv[1:]],
        cwd=cwd,
        env=env,
        data=os.fsencode(text),
        timeout=limit,
        low_overhead=is_submission,
        log_level=logging.INFO,
    )
    if result.timed_out:
        return ToolOutput(1, "", f"{argv[0]} timed out after {limit:g} s")
    return ToolOutput(result.status, result.stdout, result.stderr)


def chunks(ids: Sequence[str]) -> Iterator[Sequence[str]]:
    """Split ids into groups that are small enough for one command line."""
    return (ids[start : start + _IDS_PER_COMMAND] for start in range(0, len(ids), _IDS_PER_COMMAND))
