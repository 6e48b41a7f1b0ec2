"""The settings for testing a project that is neither libfabric nor UCX."""

from pathlib import Path

from msgspec import Struct

from fabci.config.notations import (
    CommandLine,
    Count,
    Duration,
    Environment,
    MetricText,
    Regex,
    is_prefix,
)
from fabci.config.suites import Reader

AUTOMATIC, NO_CHECK = "auto", "none"
"""The values of a recipe's `check` that are no target of make."""

USUAL_MODES: dict[str, dict[str, list[str]]] = {
    "cmake": {"reg": ["-DCMAKE_BUILD_TYPE=RelWithDebInfo"], "dbg": ["-DCMAKE_BUILD_TYPE=Debug"]},
    "meson": {"reg": ["--buildtype=debugoptimized"], "dbg": ["--buildtype=debug"]},
    "autotools": {"reg": [], "dbg": ["CFLAGS=-O0 -g", "CXXFLAGS=-O0 -g"]},
    "make": {"reg": []},
}
"""The modes that suit any project of each build system."""


class ProjectTest(Struct, frozen=True):
    """A test of the project's own programs: one program, a server with its client, or MPI ranks."""

    command: CommandLine
    """The program, the server of a pair, or what each rank runs."""
    client: CommandLine | None = None
    """Makes it a pair. The client starts when the server listens."""
    stop_server: bool = False
    """The server is not meant to exit, and is stopped when the client is done."""
    ranks: Count | None = None
    """Makes it an MPI test, which `mpiexec` starts with this many ranks."""
    ppn: Count = 1
    """How many ranks a host gets before the next one's turn."""
    env: Environment = {}
    """Variables for its programs."""
    timeout: Duration = 120.0
    """The time limit."""
    passes: list[Regex] = []
    """Expressions that the output, for a pair the client's, must match."""
    fails: list[Regex] = []
    """Expressions that no line of any output may match."""
    metrics: list[MetricText] = []
    """Figures that the output must hold, each as NAME:UNIT:lower|higher:REGEX or as a table."""
    reader: Reader = "none"
    """A log format in which the output must hold a result, and no failure."""


def version_name(version: str) -> str:
    """Return a version's value on its axis: the git ref, or the last part of the prefix."""
    if not is_prefix(version):
        return version
    path = Path(version).expanduser().resolve()
    return path.parent.name if path.name in ("prefix", "install") else path.name or "root"


def version_part(project: str, version: str) -> str:
    """Return a version as it appears in the names of sessions and suites, as `ucx-v1.18.0`."""
    name = version_name(version)
    return name if name.startswith(project) else f"{project}-{name}"
