"""What this process is allowed, and what its tools are able, to do."""

import re

from packaging.version import Version

from fabci.execution.machine.view import Machine

_CAP_SYS_PTRACE = 19


def may_ptrace(machine: Machine) -> bool:
    """Whether the capability is in the bounding set. Containers drop it."""
    bounding = re.search(r"^CapBnd:\s*(\w+)", machine.read("proc/self/status"), re.MULTILINE)
    return bool(bounding and int(bounding[1], 16) >> _CAP_SYS_PTRACE & 1)


def version_in(text: str) -> Version | None:
    """From the first line of `--version`, less a distribution's remark in brackets."""
    line = re.sub(r"\([^)]*\)", "", text.strip().partition("\n")[0])
    return Version(found[0]) if (found := re.search(r"\d+(?:\.\d+)+", line)) else None
