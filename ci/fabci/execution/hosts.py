"""The hosts of a run: those that the user names, or else the machine that fabci runs on."""

import contextlib
import itertools
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fabci.config.settings import Ssh
from fabci.execution.host import Host, on_each
from fabci.execution.machine.modules import SoftwareEnvironment
from fabci.execution.supervisor import Supervisor
from fabci.model.debug_log import logger
from fabci.model.errors import HostError, MissingPart, UsageError

if TYPE_CHECKING:
    from fabci.execution.ssh.host import SshHost

_SYSTEM = tuple(map(Path, ("/", "/usr", "/usr/local")))
_SYSTEM_PARTS = tuple(
    map(Path, ("/bin", "/sbin", "/usr/bin", "/usr/sbin", "/usr/lib", "/usr/lib64"))
)
_LONGEST_PAUSE = 5.0
_numbers = itertools.count()
_PERMANENT_ERRORS = (
    "Host key verification failed",
    "ad configuration",
    "it has no",
    "cannot create",
)


class Hosts:
    """The hosts of a run, by position.

    All are connected in parallel when the first is used, and stay connected until the task ends.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        local: Host,
        names: Sequence[str] = (),
        options: Ssh = Ssh(),  # noqa: B008
        known_hosts: Path = Path("known_hosts"),
    ) -> None:
        self.names, self.local = names, local
        self._all_names = list(dict.fromkeys(names))
        self._supervisor, self._options, self._known_hosts = supervisor, options, known_hosts
        self._connected: dict[str, SshHost] = {}
        self._failure: HostError | None = None
        self._sockets: Path | None = None
        self._lock = threading.Lock()
        self._held = contextlib.ExitStack()
        self.software = SoftwareEnvironment()

    def __enter__(self) -> "Hosts":
        return self

    def __exit__(self, *_: object) -> None:
        with self._held:
            for host in self._connected.values():
                host.begin_close()
            for host in self._connected.values():
                host.close()

    def __len__(self) -> int:
        return len(self.names) or 1

    def __getitem__(self, index: int) -> Host:
        """Return the host at a position, which wraps around after the last host."""
        if not self.names:
            return self.local
        self.connect()
        return self._connected[self.names[index % len(self.names)]]

    def __iter__(self) -> Iterator[Host]:
        return (self[index] for index in range(len(self)))

    @property
    def remote(self) -> list["SshHost"]:
        """The SSH hosts, without repeats."""
        self.connect()
        return [self._connected[name] for name in dict.fromkeys(self.names)]

    @property
    def name_parts(self) -> list[str]:
        """The number of hosts, for a suite's name. Their names differ between allocations."""
        count = len(set(self.names))
        return [f"{count}host{'s' * (count > 1)}"] if count else []

    @contextlib.contextmanager
    def only_first(self, count: int | None) -> Iterator[None]:
        """Hide all but the first `count` hosts within the block. None keeps all.

        The hidden hosts must still answer, but they get no files and count in no suite's name.
        """
        before = self.names
        self.names = before[:count]
        try:
            yield
        finally:
            self.names = before

    def use(self, software: SoftwareEnvironment) -> None:
        """Have each host load this software for its commands. The controller is not such a host."""
        self.software = software
        for host in self._connected.values() if self._all_names else [self.local]:
            host.use(software)

    @contextlib.contextmanager
    def using(self, software: SoftwareEnvironment) -> Iterator[None]:
        """Use other software within the block."""
        before = self.software
        self.use(software)
        try:
            yield
        finally:
            self.use(before)

    def others(self, names: Sequence[str], options: Ssh) -> "Hosts":
        """Return a separate set of hosts that has the same supervisor."""
        return Hosts(self._supervisor, self.local, names, options, self._known_hosts)

    def subset(self, names: Sequence[str]) -> "Hosts":
        """Return some of the hosts that are connected, so that the loss of another is no error.

        They share their connections with this object, which also closes them.
        """
        chosen = self.others(names, self._options)
        chosen._connected = {name: self._connected[name] for name in names}
        return chosen

    def only_local(self) -> "Hosts":
        return Hosts(self._supervisor, self.local)

    def connect(self) -> None:
        """Connect to every host, or raise a HostError that names all that cannot be reached."""
        with self._lock:
            if not self._failure and len(self._connected) < len(self._all_names):
                problems = [str(one) for one in self.wait_for_all(0).values() if one]
                self._failure = HostError("\n".join(problems)) if problems else None
        if self._failure:
            raise HostError(str(self._failure))

    def wait_for_all(
        self, timeout: float, on_result: Callable[[str, HostError | None], None] = lambda *_: None
    ) -> dict[str, HostError | None]:
        """Connect to all hosts in parallel, retrying for `timeout` seconds.

        Return each host's error, or None if it was reached. `on_result` is told as soon as that is
        known.
        """
        names = self._all_names
        sockets, deadline = self._prepare(), time.monotonic() + timeout

        def reach(name: str) -> HostError | None:
            host, pause = self._new_host(name, next(_numbers)), 0.1
            while problem := self._try_to_connect(host, sockets):
                left = deadline - time.monotonic()
                if (
                    left <= 0
                    or name in self._connected
                    or any(h in str(problem) for h in _PERMANENT_ERRORS)
                ):
                    break
                logger.debug("waiting %.1f s to connect again: %s", min(pause, left), problem)
                self._supervisor.wait(lambda: False, min(pause, left))
                pause = min(2 * pause, _LONGEST_PAUSE)
            on_result(name, problem)
            return problem

        return dict(zip(names, on_each(names, reach), strict=True))

    def reached(self, name: str) -> "SshHost":
        """Return a host that `wait_for_all` connected to, even if others failed."""
        return self._connected[name]

    def check(self) -> None:
        """Raise HostError if any host is already known to be lost."""
        for host in list(self._connected.values()):
            host.check()

    @property
    def all_reachable(self) -> bool:
        """Whether no host is known to be lost or unreachable."""
        return not self._failure and not any(
            one.connection.lost for one in self._connected.values()
        )

    def ping(self) -> None:
        """Contact every host, and raise HostError unless all answer."""
        on_each(self._connected.values(), lambda host: host.ping())

    def provide(
        self, path: Path, *, exact: bool = True, builds: Mapping[str, Path] | None = None
    ) -> None:
        """Make a local file or directory usable in commands on the hosts, copying it if needed.

        Without `exact`, a host's own file at that path will do. `builds` gives the replacement for
        each other platform. A host whose platform has no replacement uses its own file if it has
        one.
        """
        if not self.names or path in _SYSTEM or any(map(path.is_relative_to, _SYSTEM_PARTS)):
            return
        from fabci.execution.ssh import copies

        known = {self.local.facts.platform: path, **(builds or {})}
        sources = {host: known.get(host.facts.platform, path) for host in self.remote}
        trusted = [host for host in sources if not exact or host.facts.platform not in known]
        copies.provide(self._supervisor, sources, path, trusted)

    def _prepare(self) -> Path:
        """Check the SSH settings, and return the directory for ssh's control sockets.

        The path goes through /proc, because the real one may be too long for a socket.
        """
        if not shutil.which(tool := "srun" if self._options.through == "srun" else "ssh"):
            raise MissingPart(f"--hosts needs {tool}, which is not installed")
        for path in filter(None, (self._options.config, self._options.identity)):
            if not Path(path).exists():
                raise UsageError(f"ssh's file {path} does not exist")
        if self._options.trust_new:
            self._known_hosts.parent.mkdir(parents=True, exist_ok=True)
        if not self._sockets:
            directory = os.open(self._held.enter_context(self._supervisor.scratch()), os.O_RDONLY)
            self._held.callback(os.close, directory)
            self._sockets = Path(f"/proc/{os.getpid()}/fd/{directory}")
        return self._sockets

    def _new_host(self, name: str, number: int) -> "SshHost":
        from fabci.execution.ssh.connection import SrunConnection, SshConnection
        from fabci.execution.ssh.host import SshHost
        from fabci.execution.ssh.shell import ssh_options

        if self._options.through == "srun":
            return SshHost(
                self._supervisor, SrunConnection(self._supervisor, name), number, self._options
            )
        user = self._options.user
        destination = f"{user}@{name}" if user and "@" not in name else name
        options = ssh_options(self._options, self._known_hosts)
        connection = SshConnection(self._supervisor, name, destination, options)
        connection.outlives_fabci = not self._options.disposable
        return SshHost(self._supervisor, connection, number, self._options)

    def _try_to_connect(self, host: "SshHost", sockets: Path) -> HostError | None:
        try:
            host.connect(sockets, self._options.timeout)
            self._connected[host.name] = host
            host.describe()
            host.use(self.software)
        except HostError as problem:
            return problem
        return None
