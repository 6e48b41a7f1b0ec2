"""Describes a lab: its hosts, its files, and the steps that `init.py` carries out for it."""

import json
import os
import pwd
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from fabci.execution.files import replace_atomically
from fabci.execution.machine.packages import PACKAGES, find_program, install_hint
from fabci.execution.process_tree import is_alive
from fabci.model import values
from fabci.model.errors import InfrastructureError, MissingPart, UsageError, unknown

MOST_HOSTS = 64
# Mounts may hide the lab's directory. It is then brought back from the working directory.
RESTORE_LAB_DIRECTORY = """
    [ "$lab" -ef . ] || { mkdir -p "$lab"; mount --no-canonicalize --bind . "$lab"; }
"""


class GuestSpec(Struct, frozen=True):
    """How the hosts of a lab with RDMA, which are QEMU guests, are equipped."""

    memory: int
    """MiB for each guest."""
    cpus: int | None
    """CPUs for each guest. None divides the machine's cores among the guests."""
    kernel: str | None
    """The name of a package, or an absolute path. None is the distribution's usual kernel."""
    packages: list[str]
    """Packages for the image, besides those that every guest has."""
    is_emulated: bool

    def flags(self) -> list[str]:
        return [
            *("--rdma", "--guest-memory", f"{self.memory}M"),
            *(["--guest-cpus", str(self.cpus)] if self.cpus else []),
            *(["--kernel", self.kernel] if self.kernel else []),
            *(word for name in self.packages for word in ("--package", name)),
            *(["--emulate"] if self.is_emulated else []),
        ]


class LabSpec(Struct, frozen=True):
    """The kind of lab that was asked for. Labs with equal specifications are interchangeable."""

    count: int
    loopback: bool
    slurm: bool
    private: list[str]
    sshd_options: list[str]
    guests: GuestSpec | None = None
    accounting: bool = False

    @property
    def in_namespaces(self) -> bool:
        return not (self.loopback or self.guests)

    def flags(self) -> list[str]:
        """Return the flags of `lab.up` that ask for this lab."""
        return [
            *("--count", str(self.count)),
            *(["--loopback"] if self.loopback else []),
            *(["--slurm"] if self.slurm else []),
            *(["--accounting"] if self.accounting else []),
            *(word for path in self.private for word in ("--private", path)),
            *(word for option in self.sshd_options for word in ("--sshd-option", option)),
            *(self.guests.flags() if self.guests else []),
        ]


class LabHost(Struct, frozen=True):
    """One host of a lab, and where its sshd listens."""

    name: str
    address: str
    port: int


class Lab(Struct):
    """The format of `lab.json`, which exists once the lab is up."""

    directory: str
    run: str
    shape: LabSpec
    expires: float
    hosts: list[LabHost]
    pid: int = 0
    """The process from which all of the lab descends."""
    started: int = 0

    @classmethod
    def running_in(cls, directory: Path) -> "Lab | None":
        """Return the lab in a directory, or None unless it is running."""
        try:
            lab = msgspec.json.decode((directory / "lab.json").read_bytes(), type=cls)
        except (FileNotFoundError, msgspec.DecodeError):
            return None
        return lab if is_alive(lab.pid, lab.started) else None

    def save(self) -> None:
        replace_atomically(self.path("lab.json"), msgspec.json.encode(self))

    def path(self, *parts: str) -> Path:
        return Path(self.directory, *parts)

    @property
    def variable(self) -> str:
        """The environment variable that marks the lab's processes."""
        return f"FABCI_RUN_{self.run}"

    @property
    def shortcut(self) -> Path:
        """A short link to the directory, since the path of a socket has at most 107 bytes."""
        return Path("/tmp", f"fabci-lab-{self.run}")

    def host(self, name: str) -> LabHost:
        by_name = {host.name: host for host in self.hosts}
        if name not in by_name:
            raise UsageError(unknown("host", name, by_name))
        return by_name[name]


def lab_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,39}", text):
        raise ValueError(f'"{text}" is not a name of up to 40 letters, digits, "_", "." and "-"')
    return text


def host_count(text: str) -> int:
    if not 1 <= (count := values.integer(text)) <= MOST_HOSTS:
        raise ValueError(f"a lab has 1 to {MOST_HOSTS} hosts, not {count}")
    return count


def mac_address(address: str) -> str:
    """Return the Ethernet address of the lab's network card that has this IPv4 address."""
    return "02:00:" + ":".join(f"{int(part):02x}" for part in address.split("."))


def static_neighbours(device: str, addresses: Iterable[str]) -> list[str]:
    """Return `ip` commands for static ARP entries, so that a cut host only falls silent."""
    return [
        f"neighbour add {a} lladdr {mac_address(a)} dev {device} nud permanent" for a in addresses
    ]


def user() -> str:
    """Return the name of the current user, which OpenSSH needs."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        raise InfrastructureError(
            f"uid {os.getuid()} has no entry in the user database, and OpenSSH needs one"
        ) from None


def program(name: str) -> str:
    """Return the absolute path of a program that the lab needs, or raise MissingPart."""
    if found := find_program(name):
        return str(Path(found).absolute())
    needs = [need for need in PACKAGES if need.sign == name]
    advice = f". Run: {install_hint(needs)}" if needs else ""
    raise MissingPart(f"the lab needs {name}, which is not installed{advice}")


class InitStep(NamedTuple):
    """One command in the plan that `init.py` carries out."""

    argv: Sequence[str]
    """The command, whose program is given by its absolute path."""
    log: str | None = None
    """With a log the command is a daemon, and its exit leaves a file `*.ended` beside the log.

    Any other command must succeed before the next step.
    """
    until: str | None = None
    """A file that must exist before the next step."""


def script(name: str) -> list[str]:
    """Return the command that runs a module of this package as a script."""
    return [sys.executable, "-SI", str(Path(__file__).with_name(name))]


def init_command(directory: Path, steps: Sequence[InitStep]) -> list[str]:
    """Write a plan into a directory, and return the command that carries it out."""
    plan = directory / "plan.json"
    plan.write_text(json.dumps([step._asdict() for step in steps], indent=1))
    return [*script("init.py"), str(plan)]


def shell(code: str, *arguments: str | Path) -> InitStep:
    """Return a step that runs fixed shell code. Whatever varies is passed as arguments."""
    with_path = f"PATH=$PATH:/usr/sbin:/usr/bin:/sbin:/bin\n{code}"
    return InitStep(["/bin/sh", "-ec", with_path, "sh", *map(str, arguments)])
