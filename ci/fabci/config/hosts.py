"""Host names, from lists, hostlist expressions and host files."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from fabci.config.hostlist import expand_hostlist
from fabci.model.errors import UsageError
from fabci.model.text import read_text

# Nothing that ssh could take for an option, or that a ProxyCommand's shell could take for code.
_NAME = re.compile(r"(?:\w[\w.-]*@)?(?:\w[\w.-]*|[0-9a-fA-F]*:[0-9a-fA-F:.]*:[\w.%]*)", re.ASCII)
_SLOTS = re.compile(r"^([^:]+):\d+$")


def read_hosts(given: Iterable[str]) -> list[str]:
    """The settings have made a host file's name absolute."""
    return [
        name
        for text in given
        for name in (_host_file(Path(text)) if text.startswith("/") else _expand(text, "--hosts"))
    ]


def allocated_nodes(environ: Mapping[str, str]) -> list[str]:
    """Those of the Slurm job around fabci, if there is one."""
    listed = environ.get("SLURM_JOB_ID") and environ.get("SLURM_JOB_NODELIST")
    return _expand(listed, "SLURM_JOB_NODELIST") if listed else []


def is_host_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def _host_file(path: Path) -> list[str]:
    """As Open MPI, Hydra and PBS write them. Slots are ignored, and each host counts once."""
    names = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        words = [word for word in line.partition("#")[0].split() if "=" not in word]
        for word in words:
            names += _expand(_SLOTS.sub(r"\1", word), f"{path}, line {number}")
    if not names:
        raise UsageError(f"the host file {path} names no host")
    return list(dict.fromkeys(names))


def _expand(text: str, origin: str) -> list[str]:
    try:
        listed = re.sub(r"\s*,\s*|\s+", ",", text.strip())
        names = expand_hostlist(listed)
    except ValueError as problem:
        raise UsageError(f'{origin}: "{text}" is not a list of hosts: {problem}') from None
    for name in names:
        if not is_host_name(name):
            raise UsageError(f'{origin}: "{name}" is not a host name')
    if text.strip() and not names:
        raise UsageError(f'{origin}: "{text}" names no host')
    return names
