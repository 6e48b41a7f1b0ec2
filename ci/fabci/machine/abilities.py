"""What this process is allowed, and what its tools are able, to do."""

import re
from collections.abc import Mapping
from pathlib import Path

from packaging.version import Version

from fabci.execution.probes import ask

_CAP_SYS_PTRACE = 19


def may_ptrace(status: Path = Path("/proc/self/status")) -> bool:
    """Whether the capability is in the bounding set. Containers drop it."""
    bounding = re.search(r"^CapBnd:\s*(\w+)", status.read_text(), re.MULTILINE)
    return bool(bounding and int(bounding[1], 16) >> _CAP_SYS_PTRACE & 1)


def version_in(text: str) -> Version | None:
    """From the first line of `--version`, less a distribution's remark in brackets."""
    line = re.sub(r"\([^)]*\)", "", text.strip().partition("\n")[0])
    return Version(found[0]) if (found := re.search(r"\d+(?:\.\d+)+", line)) else None


def version_of(*argv: str, env: Mapping[str, str | None] | None = None) -> Version | None:
    return version_in(ask(*argv, env=env) or "")
