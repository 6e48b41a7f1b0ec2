"""The ledger: a file that lists what a run holds, from before it exists until it is gone.

Each kind of resource knows how to release itself. The tags and field names of these classes are the
stored format.
"""

import contextlib
import glob
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from fabci.execution.files import remove_tree, replace_atomically
from fabci.execution.process_tree import ProcessTree, is_alive, process_info
from fabci.execution.shared_memory import SharedMemory
from fabci.execution.short_commands import NO_TIMEOUT, run_command
from fabci.model.debug_log import logger
from fabci.model.errors import InfrastructureError

VERSION = 2
_RETRY_HOST_SECONDS = 7 * 86400
"""How long `cleanup` keeps trying a host that it cannot reach."""
_MOVED = {"fabci.schedulers.recovery": "fabci.pipelines.schedulers.recovery"}
"""Module names are stored in ledgers. This maps the old name of a module to its present one."""


class LedgerOwner(Struct, frozen=True):
    """The process that a ledger belongs to, identified across reboots and containers."""

    host: str
    boot: str
    pid_namespace: str
    pid: int
    started: int

    @classmethod
    def of_this_process(cls) -> "LedgerOwner":
        info = process_info(os.getpid())
        if info is None:
            raise InfrastructureError("fabci needs Linux's /proc to keep track of processes")
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        namespace = str(Path("/proc/self/ns/pid").readlink())
        return cls(socket.gethostname(), boot, namespace, info.pid, info.started)


class MarkedProcesses(Struct, frozen=True, tag="processes"):
    """Every process that carries the run's marker."""

    marker: str

    def release(self, lease: LedgerOwner) -> None:
        _terminate(ProcessTree(self.marker, lease.started), lease)

    def __str__(self) -> str:
        return f"processes marked {self.marker.rstrip('=')}"


class ProcessSession(Struct, frozen=True, tag="session"):
    """A command's session, for programs that clear their environment and so lose the marker."""

    marker: str
    pid: int
    started: int
    autogroup: str = ""
    output_pipe: str = ""
    shared_memory: SharedMemory | None = None

    def release(self, lease: LedgerOwner) -> None:
        # Without one of these proofs, the session's number may be someone else's by now.
        session = self.pid if self.autogroup or is_alive(self.pid, self.started) else None
        tree = ProcessTree(
            self.marker, self.started, session, self.autogroup, self.output_pipe, self.shared_memory
        )
        _terminate(tree, lease)

    def __str__(self) -> str:
        return f"process group {self.pid}"


class Directory(Struct, frozen=True, tag="directory"):
    """A local directory that is removed with all its content."""

    path: str

    def release(self, lease: LedgerOwner) -> None:
        remove_tree(Path(self.path))

    def __str__(self) -> str:
        return f"directory {self.path}"


class Files(Struct, frozen=True, tag="files"):
    """Files whose names hold something reserved for the run, such as a port."""

    pattern: str

    def release(self, lease: LedgerOwner) -> None:
        for name in glob.glob(self.pattern):  # noqa: PTH207
            with contextlib.suppress(FileNotFoundError, PermissionError):
                Path(name).unlink()

    def __str__(self) -> str:
        return f"files {self.pattern}"


class RemoteRun(Struct, frozen=True, tag="remote"):
    """The run's processes and its directory on an SSH host."""

    destination: str
    options: tuple[str, ...]
    marker: str
    directory: str
    number: int
    since: float

    @classmethod
    def of(
        cls, destination: str, options: Sequence[str], marker: str, directory: str, number: int
    ) -> "RemoteRun":
        return cls(destination, tuple(options), marker, directory, number, time.time())

    @property
    def variables(self) -> dict[str, object]:
        """The shell variables by which remote.sh identifies the run."""
        return {"marker": self.marker, "directory": self.directory, "number": self.number}

    def release(self, lease: LedgerOwner) -> None:
        from fabci.execution.ssh.shell import sweep

        try:
            sweep(self.options, self.destination, **self.variables)
        except InfrastructureError:
            if time.time() - self.since < _RETRY_HOST_SECONDS:
                raise

    def __str__(self) -> str:
        return f"processes and files on {self.destination}"


class CleanupCommand(Struct, frozen=True, tag="undo"):
    """A resource of a higher layer, such as batch jobs or instances.

    It is released by running a module of fabci with `python -m` and these arguments.
    """

    what: str
    module: str
    arguments: tuple[str, ...]
    env: dict[str, str]

    def release(self, lease: LedgerOwner) -> None:
        if not self.module.startswith("fabci."):
            raise InfrastructureError(f"{self.module} is no part of fabci")
        argv = [sys.executable, "-m", _MOVED.get(self.module, self.module), *self.arguments]
        if (result := run_command(argv, env=self.env, timeout=NO_TIMEOUT)).status:
            cause = result.stderr.strip().rpartition("\n")[2]
            raise InfrastructureError(f"{self.what} may be left: {cause}")

    def __str__(self) -> str:
        return self.what


Resource = MarkedProcesses | ProcessSession | Directory | Files | RemoteRun | CleanupCommand


class LedgerFile(Struct):
    """The format of a ledger file."""

    version: int
    run: str
    lease: LedgerOwner
    resources: list[Resource]
    kept_until: float | None = None
    """Until this time, in seconds since the epoch, the resources stay even if the owner is dead."""


def ledger_directory(state: Path) -> Path:
    return state / "ledgers"


class Ledger:
    """The ledger of the run in this process. Its file exists only while it lists something."""

    def __init__(self, state: Path, run: str, kept_until: float | None = None) -> None:
        self.path = ledger_directory(state) / f"{run}.json"
        self.lease = LedgerOwner.of_this_process()
        self._record = LedgerFile(VERSION, run, self.lease, [], kept_until)
        self._lock = threading.Lock()

    def add(self, resource: Resource) -> None:
        """Write a resource to the file. Call this before the resource is created."""
        logger.debug("ledger %s: adding %s", self.path.stem, resource)
        with self._lock:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._record.resources.append(resource)
            self._save()

    def remove(self, resource: Resource, *, save: bool = True) -> None:
        """Take a released resource off the list.

        Without `save`, the file lists it until the next change. That is for a resource which is
        harmless to release twice, and so frequent that the extra write would cost time.
        """
        logger.debug("ledger %s: removing %s", self.path.stem, resource)
        with self._lock:
            self._record.resources.remove(resource)
            if save:
                self._save()

    def keep(self, until: float) -> None:
        """Let all that is listed outlive this process, until a time in seconds since the epoch.

        Resources that are to be kept need a ledger of their own, because the watchdog releases
        everything in the run's ledger.
        """
        logger.debug("ledger %s: kept for %.0f s", self.path.stem, until - time.time())
        with self._lock:
            self._record.kept_until = until
            self._save()

    @contextlib.contextmanager
    def holding(self, resource: Resource) -> Iterator[None]:
        """Record a resource before the block creates it, and release it afterwards."""
        self.add(resource)
        try:
            yield
        finally:
            resource.release(self.lease)
            self.remove(resource)

    def _save(self) -> None:
        save_ledger_file(self.path, self._record)


def save_ledger_file(path: Path, record: LedgerFile) -> None:
    """Write a ledger, or delete its file if it lists nothing."""
    if record.resources:
        replace_atomically(path, msgspec.json.encode(record))
    else:
        path.unlink(missing_ok=True)


def _terminate(tree: ProcessTree, lease: LedgerOwner) -> None:
    """Stop a process tree, unless the machine has rebooted since it was recorded."""
    if lease.boot == LedgerOwner.of_this_process().boot and (survivors := tree.end()):
        raise InfrastructureError(f"processes {survivors} survived SIGKILL")
