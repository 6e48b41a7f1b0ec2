"""Reads the files and runs the tools of a machine, whether that is this one or an SSH host."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from fabci.execution import short_commands
from fabci.execution.host import Host
from fabci.execution.machine import modules

Env = Mapping[str, str | None]
_GLOB = 'IFS=; for path in "$1"/$2; do [ ! -e "$path" ] || echo "$path"; done'
_ADMINISTRATIVE = 'PATH=$PATH:/usr/sbin:/sbin; exec "$@"'
"""Adds the sbin directories, since the PATH of an ssh command often lacks that of `ip`."""
_CAP_SYS_PTRACE = 19


@dataclass(frozen=True)
class Machine:
    """A machine to inspect. Paths are relative to `root`, which tests point at a fake tree."""

    root: Path = Path("/")
    host: Host | None = None
    """The SSH host, or None for the machine that fabci runs on."""

    def check_output(self, *argv: str, env: Env | None = None) -> str | None:
        if self.host:
            return self.host.check_output("sh", "-c", _ADMINISTRATIVE, "sh", *argv, env=env)
        return short_commands.check_output(*argv, env=env)

    def has_program(self, name: str, env: Env | None = None) -> bool:
        if self.host:
            return (
                self.host.check_output("sh", "-c", 'command -v "$1"', "sh", name, env=env)
                is not None
            )
        return bool(shutil.which(name, path=(env or {}).get("PATH")))

    def glob(self, pattern: str) -> list[Path]:
        if self.host:
            found = self.host.check_output("sh", "-c", _GLOB, "sh", self.root, pattern) or ""
            return sorted(map(Path, found.splitlines()))
        return sorted(self.root.glob(pattern))

    def read(self, path: str | Path) -> str:
        """Return a file's text without surrounding white space, or nothing if it cannot be read."""
        if self.host:
            return (self.host.check_output("cat", self.root / path) or "").strip()
        try:
            return (self.root / path).read_text().strip()
        except OSError:
            return ""

    @property
    def is_root(self) -> bool:
        return self.host.facts.is_root if self.host else os.geteuid() == 0

    def load(self, module: str, earlier: Env | None = None) -> modules.Changes:
        """Return `earlier` plus the changes of one of this machine's environment modules."""
        if self.host:
            return modules.SoftwareEnvironment([module]).load(
                earlier, self.host.check_output, self.host.name
            )
        return modules.load(module, earlier)


def may_ptrace(machine: Machine) -> bool:
    """Tell whether CAP_SYS_PTRACE is in the bounding set. Containers drop it."""
    bounding = re.search(r"^CapBnd:\s*(\w+)", machine.read("proc/self/status"), re.MULTILINE)
    return bool(bounding and int(bounding[1], 16) >> _CAP_SYS_PTRACE & 1)


def version_in(text: str) -> Version | None:
    """Find the version in the first line of `--version`, ignoring a remark in parentheses."""
    line = re.sub(r"\([^)]*\)", "", text.strip().partition("\n")[0])
    return Version(found[0]) if (found := re.search(r"\d+(?:\.\d+)+", line)) else None
