"""The one helper for short commands, such as `git ls-files`, `squeue` or `cc --version`.

Their output is held in memory, and they are not in the ledger: each ends by itself or at its time
limit, even if fabci is killed. Builds, tests and downloads go through the `Supervisor` instead.
"""

import logging
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from fabci.model.commands import Command, describe
from fabci.model.debug_log import logger
from fabci.model.errors import MissingPart

DEFAULT_TIMEOUT = 60.0
NO_TIMEOUT = 0.0
_CANNOT_START = 126
"""The exit code that a shell gives for a command that it cannot execute."""
_LOGGED_STDERR = 2000


@dataclass(frozen=True)
class CommandResult:
    """How a short command ended, and what it printed."""

    status: int
    """The exit code, or minus the number of the signal that ended it. 127 if it was not found."""
    stdout: str
    stderr: str
    timed_out: bool = False


def check_output(
    *argv: str | Path,
    cwd: Path | None = None,
    env: Mapping[str, str | None] | None = None,
    data: bytes = b"",
) -> str | None:
    """Return a command's standard output in the C locale, or None if it is missing or fails."""
    result = run_command(argv, cwd=cwd, env={"LC_ALL": "C", **(env or {})}, data=data)
    return None if result.status else result.stdout


def run_command(
    argv: Sequence[str | Path],
    *,
    cwd: Path | None = None,
    env: Mapping[str, str | None] | None = None,
    data: bytes = b"",
    timeout: float = DEFAULT_TIMEOUT,
    low_overhead: bool = False,
    log_level: int = logging.DEBUG,
) -> CommandResult:
    """Run a command to its end. A failure is returned, not raised.

    The command has its own session, so Ctrl-C cannot come between a job's submission and its id.
    `data` is its standard input. That is a regular file without a name, because qsub wants a file.

    `sh` forks the whole interpreter, which costs about ten times as much as `subprocess` does.
    `low_overhead` avoids that, for the commands that run once for every task or batch job.
    """
    shown = Command(list(map(str, argv)))
    # sh's own _timeout adds 0.1 s to every call, and ends only the direct child.
    limited = [_timeout_program(), "-s", "KILL", f"{timeout:g}", *shown.argv]
    spawn = _run_with_subprocess if low_overhead else _run_with_sh
    logger.log(log_level, "running in %s: %s", cwd or "the working directory", shown)
    start = time.monotonic()
    with tempfile.TemporaryFile() if data else Path(os.devnull).open("r+b") as stdin:
        stdin.write(data)
        stdin.seek(0)
        status, stdout, stderr = spawn(limited, cwd, environment_with(env or {}), stdin)
    took = time.monotonic() - start
    timed_out = status in (-signal.SIGKILL, 128 + signal.SIGKILL) and NO_TIMEOUT < timeout <= took
    result = CommandResult(status, os.fsdecode(stdout), os.fsdecode(stderr), timed_out)
    if timed_out:
        logger.warning("%s timed out after %g s", argv[0], timeout)
    else:
        logger.log(log_level, "%s ended with %s after %.3f s", argv[0], describe(status), took)
    # Whole or not at all: a secret that is cut in two would not be masked.
    if 0 < len(stderr) <= _LOGGED_STDERR:
        logger.debug("%s printed to standard error: %s", argv[0], result.stderr.rstrip())
    return result


def environment_with(changes: Mapping[str, str | None]) -> dict[str, str]:
    """Return fabci's environment with these changes, in which None removes a variable."""
    return {name: value for name, value in {**os.environ, **changes}.items() if value is not None}


def _timeout_program() -> str:
    if found := shutil.which("timeout") or shutil.which("timeout", path=os.defpath):
        return str(Path(found).absolute())
    raise MissingPart("fabci needs the program timeout, which is not installed. Install coreutils")


def _run_with_sh(
    argv: Sequence[str], cwd: Path | None, env: dict[str, str], stdin: IO[bytes]
) -> tuple[int, bytes, bytes]:
    import sh  # slow to import, and most tasks never get here

    try:
        done: Any = sh.Command(argv[0])(
            # sh encodes arguments strictly. Latin-1 lets the bytes of any file name through.
            *(os.fsencode(word).decode("latin-1") for word in argv[1:]),
            _encoding="latin-1",
            _cwd=str(cwd) if cwd else None,
            _env=env,
            _in=stdin,
            _tty_out=False,
            _new_session=True,
            _return_cmd=True,
        )
    except sh.ErrorReturnCode as failure:
        done = failure
    except sh.ForkException as problem:  # its text is the traceback of the child
        return _CANNOT_START, b"", os.fsencode(str(problem).strip().rpartition("\n")[2].strip())
    return done.exit_code, done.stdout, done.stderr


def _run_with_subprocess(
    argv: Sequence[str], cwd: Path | None, env: dict[str, str], stdin: IO[bytes]
) -> tuple[int, bytes, bytes]:
    try:
        done = subprocess.run(
            argv, cwd=cwd, env=env, stdin=stdin, capture_output=True, start_new_session=True
        )
    except OSError as problem:
        return _CANNOT_START, b"", os.fsencode(str(problem))
    return done.returncode, done.stdout, done.stderr
