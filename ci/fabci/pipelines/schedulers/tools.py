"""Calls a scheduler's commands, with their two streams apart."""

import logging
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.execution.short_commands import run_command
from fabci.model.errors import MissingPart
from fabci.pipelines.schedulers.api import SchedulerError, SchedulerUnavailable

_LIMIT = 120.0
_AT_ONCE = 500
_OUTAGE = re.compile(
    r"unable to contact|timed out|connection refused|cannot connect|zero bytes were", re.IGNORECASE
)


def refusal(message: str) -> SchedulerError:
    return SchedulerUnavailable(message) if _OUTAGE.search(message) else SchedulerError(message)


@dataclass(frozen=True)
class Answer:
    status: int
    out: str
    err: str

    @property
    def complaint(self) -> str:
        return "; ".join(self._complaints[-3:]) or f"exit {self.status}"

    def failure_apart_from(self, harmless: str) -> str | None:
        """For a command on many jobs, which complains of each in a line."""
        serious = [line for line in self._complaints if not re.search(harmless, line)]
        if not self.status or (self._complaints and not serious):
            return None
        return "; ".join(serious[-3:]) or f"exit {self.status}"

    @property
    def _complaints(self) -> list[str]:
        lines = (line.strip(" '") for line in (self.err.strip() or self.out).splitlines())
        return [line for line in lines if line]


def require(program: str) -> str:
    if not (found := shutil.which(program)):
        raise MissingPart(f"{program} is not installed")
    return str(Path(found).absolute())


def call(
    argv: Sequence[str],
    env: Mapping[str, str | None],
    limit: float = _LIMIT,
    *,
    cwd: Path | None = None,
    text: str = "",
    is_submission: bool = False,
) -> Answer:
    """In a session of its own: Ctrl-C must not come between a submission and its id.

    `text` is its standard input: a regular file, as qsub wants, that has no name.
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
        return Answer(1, "", f"{argv[0]} timed out after {limit:g} s")
    return Answer(result.status, result.stdout, result.stderr)


def chunks(ids: Sequence[str]) -> Iterator[Sequence[str]]:
    return (ids[start : start + _AT_ONCE] for start in range(0, len(ids), _AT_ONCE))
