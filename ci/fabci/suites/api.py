"""The public names for writing a suite in Python. `fabci.api` exports them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from fabci.model.commands import CLIENT, MESSAGE_SIZE, PORT, SERVER, Command
from fabci.model.metrics import Metric
from fabci.suites.registry import suite

if TYPE_CHECKING:
    from fabci.execution.machine.rdma import RdmaPort

__all__ = [
    "CLIENT",
    "MESSAGE_SIZE",
    "PORT",
    "SERVER",
    "Command",
    "Metric",
    "Pair",
    "Program",
    "Skip",
    "SuiteContext",
    "suite",
]


@dataclass(frozen=True, kw_only=True)
class _TestOptions:
    """The keyword arguments that `Program` and `Pair` share."""

    metrics: Sequence[Metric] = ()
    """These are read from the output of the program, or of the client and then the server."""
    timeout: float = 120
    """Seconds after which it is ended and fails. `--timeout` overrides this."""
    log_format: str | None = None
    """The name of a log format, such as "perftest". That same output must hold a result in this
    format that passed, and none that failed. Their measurements become the test's."""
    sizes: Sequence[int] = ()
    """For a benchmark that takes one message size at a time. It runs once for each, with that as
    `MESSAGE_SIZE` and with a `timeout` of its own, and the runs make one case."""
    package: str | None = None
    """The package that its programs come from. If a host lacks one of them, the task ends with
    exit 65 and names this package, since nothing is wrong with the code under test."""
    exclusive: bool = False
    """For benchmarks. Such tests take turns on their first host, even in separate tasks."""


@dataclass(frozen=True)
class Program(_TestOptions):
    """A test that runs one command on the first host. It passes if that exits 0."""

    name: str
    command: Command
    """Without a `cwd`, it runs in the directory in which fabci was started."""


@dataclass(frozen=True)
class Pair(_TestOptions):
    """A test of a server on the first host and a client on the second. Both have to exit 0.

    `PORT` in either command becomes a free port, and `SERVER` the server's address. The client
    starts as soon as the server listens on that port, or on any port if it is given none.
    """

    name: str
    server: Command
    client: Command
    _: KW_ONLY
    ready: str | None = None
    """A regular expression. If given, the client starts when the server prints such a line."""
    stop_server: bool = False
    """The server is not meant to exit, and is stopped when the client is done."""


@dataclass(frozen=True)
class Skip:
    """A test that cannot run here. It is reported with the reason."""

    name: str
    reason: str


@dataclass(frozen=True)
class SuiteContext:
    """What a suite's function is told about the run that it plans for."""

    cell: Mapping[str, str]
    """The `compiler`, `mode` and `provider` that the settings and flags choose."""
    hosts: Sequence[str]
    """The names of the SSH hosts. It is empty when the tests run on this machine."""
    builds: Mapping[str, Path]
    """The install prefix of each recipe in `needs`. It has the same path on the hosts."""
    _find_port: Callable[[int, str | None, int | None], "RdmaPort | None"] = field(
        default=lambda *_: None, repr=False
    )

    def rdma_port(
        self, host: int = 0, device: str | None = None, port: int | None = None
    ) -> "RdmaPort | None":
        """Return the active RDMA port of the server's host (0) or the client's (1).

        `device`, `port` and the user's `--interface` narrow the choice. If that leaves no port, or
        several, the task ends with an error that says so. A dry run asks no host, and gets None.

        The result has `device`, `number` and `is_software`, which is true for Soft-RoCE. Its
        `interface`, IPv4 `address` and RoCE v2 `gid_index` are None where there is no such thing.
        """
        return self._find_port(host, device, port)
