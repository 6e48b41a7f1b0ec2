"""Commands and tests as data. Suites describe them; `fabci.execution` runs them."""

import contextlib
import dataclasses
import re
import shlex
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fabci.model.errors import signal_name
from fabci.model.metrics import Metric
from fabci.model.results import Measurement, Outcome

PORT = "{port}"
"""A port reserved for the test."""
SPARE_PORT = "{spare_port}"
"""A second reserved port."""
NAME_SERVER_PORT = "{name_server_port}"
"""A reserved port for the name server that a libfabric provider runs inside a test."""
PSM_UUID = "{psm_uuid}"
"""A job key for psm2 and psm3 that no other test has, and that selects NAME_SERVER_PORT."""
LOOPBACK = "{loopback}"
"""An address in 127.0.0.0/8 reserved for the test."""
SERVER = "{server}"
"""The address of the host that the server, which is a test's first side, runs on."""
CLIENT = "{client}"
"""The address of the host that the first client runs on. With one side, that of the next host."""
SSH = "{ssh}"
"""A program that starts commands on the run's hosts, for launchers to call in place of ssh."""
MESSAGE_SIZE = "{message_size}"
"""Each of a test's `sizes` in turn, in bytes."""
WRAPPER = "{wrapper}"
"""A word that marks the place for --wrapper, in a command that starts with a launcher."""

EVERY_CORE = 1 << 16
"""More cores than any host has. A side that asks for them gets all there are, and runs alone."""
NO_TIME_LIMIT = 30 * 86400.0
"""The time-out of a test that has none, in seconds."""

PLACEHOLDERS = (PORT, SPARE_PORT, LOOPBACK, SERVER)
_PLACEHOLDER = re.compile(r"\{[a-z_]+\}")


def fill(text: str, values: Mapping[str, str]) -> str:
    """Replace the placeholders that `values` knows. All other braces stay as they are."""
    return _PLACEHOLDER.sub(lambda found: values.get(found[0], found[0]), text)


@dataclass(frozen=True)
class Command:
    """A program with its arguments, environment and directory. No shell interprets it."""

    argv: Sequence[str]
    env: Mapping[str, str | None] = field(default_factory=dict)
    """Changes to fabci's own environment. None removes a variable."""
    cwd: Path | None = None
    """None means a scratch directory that is removed afterwards."""
    cpus: Sequence[int] = ()
    may_dump_core: bool = True

    def filled(self, values: Mapping[str, str]) -> "Command":
        return dataclasses.replace(
            self,
            argv=[fill(word, values) for word in self.argv],
            env={name: value and fill(value, values) for name, value in self.env.items()},
        )

    @property
    def launch_argv(self) -> list[str]:
        """`argv` behind the programs that turn off core dumps and pin it to its CPUs."""
        pinning = ["taskset", "-c", ",".join(map(str, self.cpus))] if self.cpus else []
        return [*([] if self.may_dump_core else ["prlimit", "--core=0"]), *pinning, *self.argv]

    def __str__(self) -> str:
        """Return the command as one would type it into a POSIX shell."""
        assignments = [f"{k}={shlex.quote(v)}" for k, v in self.env.items() if v is not None]
        return " ".join([*assignments, shlex.join(self.launch_argv)])


TOO_MUCH_OUTPUT = -signal.SIGXFSZ
"""The status of a command that fabci ended because its log outgrew the limit."""


@dataclass(frozen=True)
class Exit:
    """How a process ended."""

    status: int
    """The exit code, or minus the number of the signal that ended it."""
    stopped: bool = False
    """True if fabci ended the process."""

    @property
    def crashed(self) -> bool:
        """True if the process died of a signal that fabci did not send."""
        ours = (-signal.SIGTERM, -signal.SIGKILL, -signal.SIGXCPU) if self.stopped else ()
        return self.status < 0 and self.status not in ours

    @property
    def shell_status(self) -> int:
        """The status as `$?` shows it, which for a signal is 128 plus its number."""
        return self.status if self.status >= 0 else 128 - self.status

    def __str__(self) -> str:
        if self.stopped and not self.crashed:
            return f"stopped by fabci ({describe(self.status)})"
        return describe(self.status)


def describe(status: int) -> str:
    """Return an `Exit.status` in words, such as "exit 1" or "SIGSEGV"."""
    if status == TOO_MUCH_OUTPUT:
        return "too much output"
    return f"exit {status}" if status >= 0 else signal_name(-status)


@dataclass(frozen=True)
class Expect:
    """The ways a process may end, written like `Exit.status`."""

    statuses: frozenset[int] = frozenset({0})

    def __str__(self) -> str:
        if self == ANY_EXIT:
            return "any exit code"
        ways = ["any exit code but 0"] if self.statuses >= FAILING_CODES else []
        rest = self.statuses - FAILING_CODES if ways else self.statuses
        return " or ".join([*ways, *map(describe, sorted(rest, key=abs))])


ANY_EXIT = Expect(frozenset(range(256)))
FAILING_CODES = ANY_EXIT.statuses - {0}


@dataclass(frozen=True)
class Side:
    """One process of a test, such as its server or a client."""

    role: str
    command: Command
    expect: Expect = Expect()
    host: int | None = 0
    """An index into the run's hosts, which wraps around. None means the machine fabci runs on."""
    fails: Sequence[str] = ()
    """Regular expressions. A line of this side's output that matches one fails the test."""
    on_terminal: bool = False
    """The user works with it, as with gdb. The test's time limit starts when it has ended."""


@dataclass(frozen=True)
class Ready:
    """Signs that a server can take clients. Any one of them is enough."""

    ports: Sequence[str] = ()
    """The server itself listens (TCP or rdma_cm) or is bound (UDP) on one of these."""
    any_socket: bool = False
    queue_pair: bool = False
    """One of the server's RDMA queue pairs is ready to send, as a datagram server's is."""
    log: str | None = None
    """A regular expression that a line of the server's output matches."""
    file: str | None = None
    """A file that the server creates or changes."""
    delay: float | None = None
    """Seconds after which a server that gave no sign counts as ready."""
    delay_if_rdma_is_hidden: float | None = None
    """Replaces `delay` on a host that cannot show rdma_cm listeners and queue pairs."""

    def filled(self, values: Mapping[str, str]) -> "Ready":
        return dataclasses.replace(
            self,
            ports=[fill(port, values) for port in self.ports],
            log=self.log and fill(self.log, {k: re.escape(v) for k, v in values.items()}),
            file=self.file and fill(self.file, values),
        )

    def __str__(self) -> str:
        signs = [
            self.ports and f"a socket on port {' or '.join(self.ports)}",
            self.any_socket and "a listening or bound socket",
            self.queue_pair and "a queue pair",
            self.log and f"a line matching {self.log}",
            self.file and f"the file {self.file}",
            self.delay is not None and f"{self.delay:g} s",
        ]
        return " or ".join(str(sign) for sign in signs if sign)


@dataclass(frozen=True)
class CaseVerdict:
    """The outcome of one test, with the reason if it did not pass."""

    outcome: Outcome
    reason: str = ""
    exits: Sequence[Exit] = field(default=(), compare=False)
    """How the sides ended. Only the verdict that a test's `review` is given has them."""


@dataclass(frozen=True)
class Test:
    """One case: a program on its own, or a server and the clients started once it is ready."""

    name: str
    sides: Sequence[Side]
    timeout: float
    ready: Ready = Ready(any_socket=True)
    server_address: str = ""
    """The value of SERVER. Empty means the address of the first side's host."""
    stop_server: bool = False
    """The server is not meant to exit: stop it when the clients are done."""
    check_stop_status: bool = False
    """The server must end as expected when it is stopped, too."""
    linger: float | None = None
    """How long the server may outlive its clients. None leaves it the rest of `timeout`."""
    failure_grace: float = 1.0
    """Seconds that the other sides get to print their own errors after one has failed."""
    skip_codes: Mapping[int, str] = field(default_factory=dict)
    """Exit codes that mean "not supported" when every side gives the same one."""
    before_start: Callable[[], None] | None = None
    """Called before each attempt at the test, as to read counters that `review` compares."""
    review: Callable[[Path, CaseVerdict], CaseVerdict] | None = None
    """May change the verdict of a test that ended by itself, given the log of `reviewed_side`."""
    reviewed_side: int = -1
    scan_output: bool = True
    """False if the output covers many tests, and the suite assigns its diagnostics to them."""
    measure: Callable[[Path], list[Measurement]] | None = None
    """Finds a benchmark's figures in a side's log. The last side that has any counts."""
    metrics: Sequence[Metric] = ()
    """More figures, each from the last side that prints it. One that none prints is an error."""
    noise: re.Pattern[str] | None = None
    """Text that matches this is left out of the excerpts of the logs."""
    cores_per_side: int = 1
    pin: bool = False
    """Pin each side to its share of the cores that the test was given."""
    fixed_port: int | None = None
    """A port that cannot be changed, on which the server may listen until its client connects."""
    exclusive: Sequence[str] = ()
    """The names of resources that only one test on a machine may use at a time."""
    leftovers: Sequence[str] = ()
    """Globs of files that the test leaves outside its directory when it is killed."""
    keeps_children: contextlib.ExitStack | None = None
    """What it leaves running, such as a daemon for later tests, lasts until this is closed."""
    sizes: Sequence[int] = ()
    """If there are any, the sides run once for each MESSAGE_SIZE, and the runs make one case."""

    def at_size(self, size: int) -> "Test":
        """Return the run for one of `sizes`. It has a name, and so logs, of its own."""
        values = {MESSAGE_SIZE: str(size)}
        sides = [dataclasses.replace(one, command=one.command.filled(values)) for one in self.sides]
        return dataclasses.replace(self, name=f"{self.name}.{size}", sides=sides, sizes=())

    def texts(self) -> Iterator[str]:
        """Yield every string that may hold a placeholder for a port or an address to reserve."""
        yield from (self.server_address, *self.ready.ports, self.ready.file or "")
        for side in self.sides:
            yield from side.command.argv
            yield from filter(None, side.command.env.values())

    def uses(self, placeholder: str) -> bool:
        return any(placeholder in text for text in self.texts())
