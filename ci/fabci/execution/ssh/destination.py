"""How ssh is called to reach a host."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

from fabci.config.settings import Ssh

_KEEP_ALIVES = 3
# The first value of an option wins, so these hold whatever the user's config says.
_FIXED = (
    *("BatchMode=yes", "RequestTTY=no", "RemoteCommand=none", "EscapeChar=none"),
    *("ClearAllForwardings=yes", "PermitLocalCommand=no", "ControlPersist=no", "LogLevel=INFO"),
)
UNSHARED = ("-o", "ControlPath=none")


def ssh_options(options: Ssh, known_hosts: Path) -> list[str]:
    """`known_hosts` takes the keys of new hosts, if those are trusted."""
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
    escaped = os.fspath(path).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return f'"{escaped}"'
