"""The interface of a machine that commands run on, and its implementation for the local one."""

import abc
import contextlib
import functools
import itertools
import os
import socket
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, TypeVar

from fabci.execution import backtraces, locks, short_commands, stacks
from fabci.execution.ledger import Files
from fabci.execution.machine.modules import HostSoftware, SoftwareEnvironment
from fabci.execution.machine.packages import find_program
from fabci.execution.signals import join
from fabci.execution.supervisor import CannotStart, Process, Supervisor
from fabci.model.commands import Command, Exit
from fabci.model.errors import HostError

Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_THREADS = 64


class RunningProcess(Protocol):
    """A command that has been started on a host. `exit` is None while it runs."""

    pid: int
    log: Path
    exit: Exit | None

    def await_start(self) -> None:
        """Wait until the command has started. Raise `CannotStart` if it could not."""

    def catch_up(self) -> None:
        """Wait until the output that came before the command's exit is in its log."""

    def send(self, number: int) -> None:
        """Send a signal to the command itself, and to none of its children."""

    def give_up(self) -> list[int]:
        """Count the command as stopped by fabci, however it ends, and return its live pids."""

    def begin_stop(self) -> None:
        """Start stopping without waiting, so that many commands can stop at the same time."""

    def stop(self) -> Exit | None:
        """Stop the command and all that it started. Return None if its exit is unknown."""


@dataclass(frozen=True)
class HostFacts:
    """What fabci finds out about a host when it first reaches it."""

    hostname: str
    platform: str
    boot: str
    """The kernel's boot id. Hosts that have the same one share their cores."""
    network: str
    """The network namespace. Hosts that have the same kernel and namespace share their ports."""
    cpus: Sequence[int]
    is_root: bool
    can_pin: bool
    shows_rdma: bool
    """The host has an RDMA device, and iproute2's `rdma` can list the resources of processes."""


class Host(abc.ABC):
    """A machine that commands run on. Suites need not know whether it is local or remote."""

    name: str
    """The name that the user gave. It is empty for the machine that fabci runs on."""
    address: str
    """The address at which the other hosts of a test reach this one."""
    facts: HostFacts
    software: HostSoftware | None = None
    """The modules and the Spack environment that commands on this host get."""
    _supervisor: Supervisor

    @abc.abstractmethod
    def start(self, command: Command, log: Path) -> AbstractContextManager[RunningProcess]:
        """Run a command for the length of the block, with its output going to `log`."""

    @abc.abstractmethod
    def check_output(
        self,
        *argv: str | Path,
        cwd: Path | None = None,
        env: Mapping[str, str | None] | None = None,
        data: bytes = b"",
    ) -> str | None:
        """Return a short command's standard output, or None if it is missing or fails."""

    @abc.abstractmethod
    def scratch(self) -> AbstractContextManager[Path]:
        """Give a directory to run commands in, which is removed after the block."""

    @abc.abstractmethod
    def removing(self, pattern: str) -> AbstractContextManager[None]:
        """Remove the files that match after the block, even if fabci is killed."""

    @abc.abstractmethod
    def port_is_free(self, port: int) -> bool: ...

    @abc.abstractmethod
    def file_state(self, path: Path) -> object:
        """Return a value that changes when the file does, or None if there is no such file."""

    @abc.abstractmethod
    def listens(self, process: RunningProcess, ports: Collection[int] | None) -> bool:
        """Tell whether a process listens (TCP) or is bound (UDP) on one of `ports`, or on any.

        This never connects, because that could use up the one connection that a server accepts.
        """

    @abc.abstractmethod
    def rdma_resources(self, process: RunningProcess, kinds: Sequence[str]) -> str:
        """Return what `rdma resource show KIND` says of a process and its descendants."""

    @abc.abstractmethod
    def backtrace(
        self, process: RunningProcess, cwd: Path, since: float, *, keep_core: bool
    ) -> str:
        """Return the backtrace of a process that dumped core, or the reason why there is none."""

    def take_stacks(self, processes: Sequence[RunningProcess]) -> list[str]:
        """Return the stacks of all processes and threads of each command, which has timed out.

        The commands cannot go on afterwards, and have to be stopped. The youngest process comes
        first, as launchers and scripts only wait for it.
        """
        members = [sorted(process.give_up(), reverse=True) for process in processes]
        found: dict[int, str] = {}
        if pids := [pid for own in members for pid in own]:
            with self._supervisor.scratch() as scratch:
                with self.start(stacks.stacks_command(pids), scratch / "stacks") as script:
                    script.await_start()
                    self.wait(lambda: script.exit, stacks.TIMEOUT)
                found = stacks.stacks_by_pid(script.log)
        return [
            stacks.save_stacks((found[pid] for pid in own if pid in found), process.log)
            for process, own in zip(processes, members, strict=True)
        ]

    def check(self) -> None:  # noqa: B027
        """Raise HostError if the host is already known to be lost."""

    def ping(self) -> None:  # noqa: B027
        """Contact the host, and raise HostError unless it answers."""

    def run(self, command: Command, log: Path, timeout: float) -> Exit:
        """Run a command to its end.

        If it runs out of time, the result is `stopped`, and the log ends with its stacks.
        """
        with self.start(command, log) as process:
            process.await_start()
            if not self.wait(lambda: process.exit, timeout):
                (taken,) = self.take_stacks([process])
                process.stop()
                with log.open("a", encoding="utf-8") as file:
                    file.write(f"\nfabci: timed out after {timeout:g} s\n{taken}\n")
        self.check()
        assert process.exit
        return process.exit

    def wait(self, condition: Callable[[], object], timeout: float) -> bool:
        """Wait as `Supervisor.wait` does, but raise HostError if the host is lost first."""

        def unless_lost() -> object:
            self.check()
            return condition()

        return self._supervisor.wait(unless_lost, timeout)

    def use(self, software: SoftwareEnvironment) -> None:
        """Have all later commands run with this software loaded, in place of any other."""
        self.software = HostSoftware(software, self.check_output, self.name) if software else None

    def _with_software(self, env: Mapping[str, str | None]) -> Mapping[str, str | None]:
        return self.software.under(env) if self.software else env

    def label(self, role: str) -> str:
        return f"{role} on {self.name}" if self.name else role

    @property
    def cpu_scope(self) -> str:
        """The prefix of the lock names for this host's cores. It is empty for the local cores."""
        return "" if self.facts.boot == _boot() else f"{self.facts.boot[:13]}/"

    @property
    def port_scope(self) -> str:
        """The prefix of the lock names for this host's ports. It is empty for the local ports."""
        is_ours = not self.cpu_scope and self.facts.network == _network()
        return "" if is_ours else f"{self.cpu_scope}{self.facts.network}/"


class LocalHost(Host):
    """The machine that fabci runs on."""

    def __init__(self, supervisor: Supervisor, platform: str, cpus: Sequence[int]) -> None:
        self.name, self.address = "", "127.0.0.1"
        self.facts = HostFacts(
            *(socket.gethostname(), platform, _boot(), _network(), cpus),
            is_root=os.geteuid() == 0,
            can_pin=True,
            shows_rdma=_shows_rdma(),
        )
        self._supervisor = supervisor

    def start(self, command: Command, log: Path) -> AbstractContextManager[RunningProcess]:
        return self._supervisor.start(replace(command, env=self._with_software(command.env)), log)

    def check_output(
        self,
        *argv: str | Path,
        cwd: Path | None = None,
        env: Mapping[str, str | None] | None = None,
        data: bytes = b"",
    ) -> str | None:
        return short_commands.check_output(
            *argv, cwd=cwd, env=self._with_software(env or {}), data=data
        )

    def scratch(self) -> AbstractContextManager[Path]:
        return self._supervisor.scratch()

    def removing(self, pattern: str) -> AbstractContextManager[None]:
        return self._supervisor.ledger.holding(Files(pattern))

    def port_is_free(self, port: int) -> bool:
        return locks.is_free(port)

    def file_state(self, path: Path) -> object:
        with contextlib.suppress(OSError):
            status = path.stat()
            return status.st_ino, status.st_mtime_ns
        return None

    def listens(self, process: RunningProcess, ports: Collection[int] | None) -> bool:
        assert isinstance(process, Process)
        return _listens(process, ports)

    def rdma_resources(self, process: RunningProcess, kinds: Sequence[str]) -> str:
        assert isinstance(process, Process)
        # The kernel names the thread that made a resource as its owner.
        tasks = (Path(f"/proc/{member.pid}/task") for member in process.tree.members())
        threads = [thread.name for directory in tasks for thread in _entries(directory)]
        owners = ",".join([str(process.pid), *threads])
        return "".join(_show_rdma(kind, "pid", owners) or "" for kind in kinds)

    def backtrace(
        self, process: RunningProcess, cwd: Path, since: float, *, keep_core: bool
    ) -> str:
        assert isinstance(process, Process)
        return backtraces.backtrace(self._supervisor, process, cwd, since, keep_core=keep_core)


def on_each(items: Iterable[Item], work: Callable[[Item], Result]) -> list[Result]:
    """Call `work` for all items in parallel. Raise the first error, if any, once all are done."""
    with ThreadPoolExecutor(_MOST_THREADS) as threads:
        futures = [threads.submit(work, item) for item in items]
        join(futures)
    return [future.result() for future in futures]


def take_stacks(running: Mapping[RunningProcess, Host]) -> dict[RunningProcess, str]:
    """Call `Host.take_stacks` on all hosts at once. A host that is lost contributes nothing."""

    def on(host: Host) -> Iterable[tuple[RunningProcess, str]]:
        own = [process for process, where in running.items() if where is host]
        with contextlib.suppress(HostError, CannotStart):
            return zip(own, host.take_stacks(own), strict=True)
        return ()

    return dict(itertools.chain(*on_each(set(running.values()), on)))


@functools.cache
def _boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


@functools.cache
def _network() -> str:
    return str(Path("/proc/self/ns/net").readlink())


@functools.cache
def _shows_rdma() -> bool:
    return bool(_entries(Path("/sys/class/infiniband"))) and _show_rdma("cm_id") is not None


def _show_rdma(*arguments: str) -> str | None:
    return short_commands.check_output(
        find_program("rdma") or "rdma", "resource", "show", *arguments
    )


def _entries(directory: Path) -> list[Path]:
    with contextlib.suppress(OSError):
        return list(directory.iterdir())
    return []


def _listens(server: Process, ports: Collection[int] | None) -> bool:
    """Look at the server's own sockets first, since finding its children takes longer."""
    return _has_socket(server.pid, ports) or any(
        _has_socket(member.pid, ports)
        for member in server.tree.members()
        if member.pid != server.pid
    )


def _has_socket(pid: int, ports: Collection[int] | None) -> bool:
    import psutil  # slow to import, and only tests with a server need it

    with contextlib.suppress(psutil.Error, OSError):
        for own in psutil.Process(pid).net_connections("inet"):
            bound = own.type == socket.SOCK_DGRAM and own.laddr and not own.raddr
            open_ = bound or own.status == psutil.CONN_LISTEN
            if open_ and (ports is None or own.laddr.port in ports):
                return True
    return False
