"""The script that a batch job runs. Each job in it writes its own result."""

import math
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.model.commands import Command

TIMED_OUT = "timeout"
"""The result of a packed job that ran out of time."""


@dataclass(frozen=True)
class Part:
    command: Command
    result: Path
    """Empty once the job has started, and then its exit code."""
    log: Path | None = None
    timeout: float | None = None


def write_script(
    path: Path, parts: Sequence[Part], needed: Sequence[Path], is_secret: Callable[[str], bool]
) -> Command:
    """`needed` are results that must be 0: Slurm runs a job whose parent it has forgotten.

    A secret is not written down. It travels in the environment of the command that is returned.
    """
    carried: dict[str, str | None] = {}

    def word(text: str) -> str:
        if not is_secret(text):
            return shlex.quote(text)
        carried[name := f"JOB_SECRET_{len(carried)}"] = text
        return f'"${name}"'

    lines = ["#!/bin/sh"]
    lines += [f'[ "$(cat {_path(result)})" = 0 ] || exit 1' for result in needed]
    for part in parts:
        result, command = _path(part.result), part.command
        limit = ["timeout", "-k", "10", str(math.ceil(part.timeout))] if part.timeout else []
        steps = [f"cd {_path(command.cwd or Path.cwd())} || exit"]
        steps += [f"export {k}={word(v)}" for k, v in command.env.items() if v is not None]
        steps.append(f"exec {' '.join(map(word, [*limit, *command.argv]))}")
        redirect = f" >{_path(part.log)} 2>&1" if part.log else ""
        lines += [f": >{result}", f"({'; '.join(steps)}){redirect} </dev/null", "status=$?"]
        lines += [f'[ "$status" != 124 ] || status={TIMED_OUT}'] if limit else []
        lines.append(f'echo "$status" >{result}.new && mv {result}.new {result}')
    lines.append('exit "$status"' if len(parts) == 1 and not parts[0].timeout else "exit 0")
    path.write_text("\n".join([*lines, ""]), errors="surrogateescape")
    path.chmod(0o700)
    return Command([str(path.absolute())], carried)


def _path(path: Path) -> str:
    return shlex.quote(str(path.absolute()))
