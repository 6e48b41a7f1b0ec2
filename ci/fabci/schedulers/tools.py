"""Calls a scheduler's commands, with their two streams apart."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fabci.model.errors import MissingPart

_LIMIT = 120.0


@dataclass(frozen=True)
class Answer:
    status: int
    out: str
    err: str

    @property
    def complaint(self) -> str:
        return "; ".join(self.err.strip().splitlines()[-3:]) or f"exit {self.status}"


def call(argv: Sequence[str], env: Mapping[str, str | None], limit: float = _LIMIT) -> Answer:
    """In a session of its own: Ctrl-C must not come between a submission and its id."""
    changed = {**os.environ, **env}
    try:
        done = subprocess.run(
            argv,
            env={name: value for name, value in changed.items() if value is not None},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=limit,
            start_new_session=True,
            check=False,
        )
    except FileNotFoundError:
        raise MissingPart(f"{argv[0]} is not installed") from None
    except subprocess.TimeoutExpired:
        return Answer(1, "", f"{argv[0]} timed out after {limit:g} s")
    return Answer(done.returncode, *(os.fsdecode(text) for text in (done.stdout, done.stderr)))
