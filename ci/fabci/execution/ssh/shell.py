"""Builds ssh's command lines and the scripts that a remote shell runs.

This is the one place where text is quoted for a remote shell.
"""

import functools
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from fabci.config.settings import Ssh
from fabci.execution import shared_memory
from fabci.execution.short_commands import run_command
from fabci.model.errors import InfrastructureError

TOKEN = "fabci-ssh:"
"""The start of each line that the remote side writes to fabci."""
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_KEEP_ALIVES = 3
# The first value of an option wins, so these hold whatever the user's config says.
_FIXED = (
    *("BatchMode=yes", "RequestTTY=no", "RemoteCommand=none", "EscapeChar=none"),
    *("ClearAllForwardings=yes", "PermitLocalCommand=no", "ControlPersist=no", "LogLevel=INFO"),
)
_UNSHARED = ("-o", "ControlPath=none")
_SWEEP_TIMEOUT = 120.0


def quote(word: object) -> str:
    """Quote a word so that it fits on one line, since requests are read a line at a time."""
    return "'" + str(word).replace("'", "'\\''").replace("\n", "'\"$_nl\"'") + "'"


def join(words: Iterable[object]) -> str:
    return " ".join(map(quote, words))


def exports(env: Mapping[str, str | None]) -> str:
    """Return shell code that sets these variables, except for names that no shell can set."""
    return "".join(
        f"unset {name}; " if value is None else f"export {name}={quote(value)}; "
        for name, value in env.items()
        if _NAME.fullmatch(name)
    )


def script(body: str, **variables: object) -> bytes:
    """Return remote.sh, the variables and `body` as one script.

    It is a single compound command, so that a script that arrives only in part does nothing.
    """
    values = {"token": TOKEN, "leader": "", "own": "", "since": 0, **variables}
    assignments = " ".join(f"_{name}={quote(value)}" for name, value in values.items())
    return os.fsencode(f"{{\n_nl='\n'\n{functions()}\n{assignments}\n{body}\nexit\n}}\n")


@functools.cache
def functions() -> str:
    """Return the shell functions of remote.sh and shared_memory.sh. Batch scripts use them too."""
    files = Path(__file__).with_name("remote.sh"), shared_memory.SCRIPT
    lines = [line for file in files for line in file.read_text().splitlines()]
    return "\n".join(line for line in lines if line and not line.startswith("#"))


def ssh_options(options: Ssh, known_hosts: Path) -> list[str]:
    """Turn the settings into ssh's options. `known_hosts` gets the keys of trusted new hosts."""
    chosen = [
        *_FIXED,
        f"ConnectTimeout={math.ceil(options.timeout)}",
        f"ServerAliveInterval={max(1, round(options.timeout / (_KEEP_ALIVES + 1)))}",
        f"ServerAliveCountMax={_KEEP_ALIVES}",
        *options.options,
    ]
    if options.trust_new:
        files = f"{in_config(known_hosts.absolute())} ~/.ssh/known_hosts"
        chosen += ["StrictHostKeyChecking=accept-new", f"UserKnownHostsFile={files}"]
    flags = {"-F": options.config, "-i": options.identity}
    given = [word for flag, value in flags.items() if value for word in (flag, value)]
    return [*given, *(word for option in chosen for word in ("-o", option))]


def ssh_argv(options: Sequence[str], destination: str, *command: str) -> list[str]:
    return ["ssh", *options, "--", destination, *command]


def in_config(path: Path) -> str:
    """Quote a path for use in an ssh config file or a `-o` option."""
    escaped = os.fspath(path).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return f'"{escaped}"'


def sweep(options: Sequence[str], destination: str, **variables: object) -> None:
    """Remove the processes and files that a dead run left on a host, over a new connection."""
    argv = ssh_argv([*_UNSHARED, *options], destination, "exec sh")
    result = run_command(argv, data=script("_sweep", **variables), timeout=_SWEEP_TIMEOUT)
    if result.timed_out:
        raise InfrastructureError(f"no answer in {_SWEEP_TIMEOUT:g} s")
    errors = result.stderr.strip()
    if f"{TOKEN} clean" not in errors:
        raise InfrastructureError(errors.rpartition("\n")[2] or "processes survived SIGKILL")
