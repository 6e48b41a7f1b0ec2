"""Wraps a rank in witness.sh, and reads the lines that this script prints when the rank ends."""

import enum
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

WITNESS = Path(__file__).with_name("witness.sh")
WITNESS_LINE = re.compile(r"fabci: a rank on (\S+) (used|had|called|linked|moved) (.*)\n?")
_WINDOW_FUNCTION = re.compile(r"p?mpi_win_(allocate_shared|allocate|create)", re.IGNORECASE)


class Window(enum.Enum):
    """The kinds of MPI window, which an MPI may implement in different ways."""

    CREATED = "create"
    """The program's own memory, from MPI_Win_create or MPI_Win_create_dynamic."""
    ALLOCATED = "allocate"
    SHARED = "allocate_shared"


def witnessed(prefix: Path, argv: Sequence[str]) -> list[str]:
    """Return `argv` wrapped in witness.sh. `prefix` holds the libfabric under test."""
    return ["sh", str(WITNESS), str(prefix), *argv]


def witness_env(switches: Mapping[str, str], *, trace: bool) -> dict[str, str | None]:
    """Return the variables that tell witness.sh which values to expect, and whether to trace."""
    expected = " ".join(f"{name}={value}" for name, value in switches.items())
    return {
        "FABCI_WITNESS_SWITCHES": expected or None,
        "FABCI_WITNESS_TRACE": "1" if trace else None,
    }


@dataclass
class RankReports:
    """What witness.sh printed for all the ranks of one test."""

    libraries: list[tuple[str, str]] = field(default_factory=list)
    """The host of each rank, and the words that say which libfabric it used."""
    changed: dict[str, str] = field(default_factory=dict)
    """The switches that a rank had with another value than fabci gave them."""
    called: set[Window] = field(default_factory=set)
    """The kinds of window that a rank has certainly created."""
    linked: set[Window] = field(default_factory=set)
    """The kinds of window that a rank may have created, including those in `called`."""
    traced_bytes: list[int] = field(default_factory=list)
    """The bytes that each rank sent, read or wrote, if libfabric's trace hook was on."""

    @classmethod
    def parse(cls, output: str) -> "RankReports":
        reports = cls()
        for host, verb, detail in WITNESS_LINE.findall(output):
            if verb == "used":
                reports.libraries.append((host, detail.strip()))
            elif verb == "had":
                name, _, value = detail.strip().partition("=")
                reports.changed[name] = value
            elif verb == "moved" and (count := re.match(r"(\d+) bytes", detail)):
                reports.traced_bytes.append(int(count[1]))
            elif function := _WINDOW_FUNCTION.match(detail):
                reports.linked.add(window := Window(function[1].lower()))
                if verb == "called":
                    reports.called.add(window)
        return reports

    @property
    def host_count(self) -> int:
        return len({host for host, _ in self.libraries})

    @property
    def ranks_share_a_host(self) -> bool:
        return len(self.libraries) > self.host_count

    @property
    def are_on_one_host(self) -> bool:
        """True if there are several ranks, and all on the same host."""
        return self.ranks_share_a_host and self.host_count == 1
