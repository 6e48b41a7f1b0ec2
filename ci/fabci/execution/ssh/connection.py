"""The connections to one remote host, and the shell sessions that run over them."""

import contextlib
import itertools
import math
import os
import random
import re
import select
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

from fabci.execution.ssh.shell import TOKEN, ssh_argv
from fabci.execution.supervisor import Supervisor
from fabci.model.debug_log import logger
from fabci.model.errors import HostError

_MOST_STDERR_LINES = 20
_CHECK_MS = 250
_SSH_NOISE = ("Warning: Permanently added", "debug", "Transferred:", "Bytes per second", "channel ")
_USUAL_SESSIONS = 10
_REFUSED = "Session open refused by peer"
# sshd drops a connection before its greeting when more than MaxStartups are logging in.
_DROPPED = re.compile(r"exchange_identification|Connection (?:reset|closed) by|MaxStartups")
_MOST_DROPS = 6
_ONE_TASK = ("--nodes=1", "--ntasks=1", "--ntasks-per-node=1", "--overlap", "--whole")
_PLAIN = ("--mpi=none", "--cpu-bind=none", "--export=ALL", "--quiet", "--job-name=fabci")


class SshSession:
    """One ssh or srun process, and the exchange with the shell at its other end.

    The remote shell reports events as lines of the form `TOKEN word value` on standard error.
    `reported` holds the last value of each word.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        argv: Sequence[str],
        script: bytes,
        output: IO[bytes] | None,
        on_change: Callable[["SshSession"], None],
    ) -> None:
        self.reported: dict[str, str] = {}
        self.stderr_lines: list[str] = []
        """What ssh and the remote shell have printed since the command started."""
        self.is_over = False
        self._changed, self._on_change = supervisor.changed, on_change
        self._writing, self._calling = threading.Lock(), threading.Lock()
        self._child = supervisor.spawn_tool(argv, output)
        self._reader = threading.Thread(target=self._listen, args=(script,), daemon=True)
        self._reader.start()

    @property
    def error_text(self) -> str:
        """The last lines that ssh or the remote shell printed, to explain a failure."""
        lines = [line for line in self.stderr_lines if not line.startswith(_SSH_NOISE)]
        return "; ".join(lines[-3:]).rstrip(".") or "the connection closed"

    def send(self, request: str) -> None:
        self._write(os.fsencode(f"{request}\n"))

    def stream(self, data: IO[bytes]) -> None:
        assert self._child.stdin
        with self._writing, contextlib.suppress(OSError, ValueError):
            shutil.copyfileobj(data, self._child.stdin)

    def call(self, request: str, wait: Callable[[Callable[[], object]], object]) -> str | None:
        """Run shell code and return its output as one line, or None if the session ends."""
        with self._calling:
            # Requests are numbered, since the answer to an interrupted one may still arrive.
            expected = f"{int(self.reported.get('asked', 0)) + 1}"
            self.reported["asked"] = expected

            def answer() -> str | None:
                number, _, text = self.reported.get("=", "").partition(" ")
                return text if number == expected else None

            self.send(f"_say = {expected} $({request})")
            wait(lambda: self.is_over or answer() is not None)
            return answer()

    def end_input(self) -> None:
        assert self._child.stdin
        with self._writing, contextlib.suppress(OSError):
            self._child.stdin.close()

    def close(self) -> None:
        """Stop the local ssh process, whatever it is doing."""
        self._child.terminate()
        self._reader.join(1)
        self._child.kill()
        self.end_input()

    def _write(self, data: bytes) -> None:
        assert self._child.stdin
        with self._writing, contextlib.suppress(OSError, ValueError):
            self._child.stdin.write(data)
            self._child.stdin.flush()

    def _listen(self, script: bytes) -> None:
        self._write(script)
        for line in self._lines():
            if not line.startswith(TOKEN):
                self.stderr_lines = [*self.stderr_lines[-_MOST_STDERR_LINES:], line]
                continue
            word, _, value = line.removeprefix(TOKEN).strip().partition(" ")
            with self._changed:
                if word == "started":
                    self.stderr_lines = []
                self.reported[word] = value
                self._on_change(self)
                self._changed.notify_all()
        self._child.wait()
        with self._changed:
            self.is_over = True
            self._on_change(self)
            self._changed.notify_all()

    def _lines(self) -> Iterator[str]:
        """Yield lines of standard error until ssh exits. A proxy may hold the pipe longer."""
        assert self._child.stderr
        with self._child.stderr as pipe:
            poller, rest = select.poll(), b""
            poller.register(pipe, select.POLLIN)
            while True:
                has_exited = self._child.poll() is not None
                if not poller.poll(0 if has_exited else _CHECK_MS) and not has_exited:
                    continue
                block = os.read(pipe.fileno(), 1 << 16) if poller.poll(0) else b""
                *lines, rest = (rest + (block or b"\n")).split(b"\n")
                yield from filter(None, (line.decode(errors="replace").strip() for line in lines))
                if not block:
                    return


class SshConnection:
    """The multiplexed ssh connections to one host.

    The first one runs the control shell, which cleans up the host when fabci ends. More are opened,
    one at a time, as they reach sshd's limit of sessions.
    """

    outlives_fabci = True
    """Whether remote processes can outlive fabci, and so must be in the ledger."""

    def __init__(
        self, supervisor: Supervisor, name: str, destination: str, options: Sequence[str]
    ) -> None:
        self.name, self.destination, self.options = name, destination, options
        self.lost: HostError | None = None
        self._supervisor = supervisor
        self._masters: dict[Path, SshSession] = {}
        self._busy: Counter[Path] = Counter()
        self._max_sessions = _USUAL_SESSIONS
        self._lock = threading.Lock()
        self._is_closing = False

    def open(self, sockets: Path, script: bytes, limit: float) -> SshSession:
        """Connect, and wait until `script` has started. `sockets` is the prefix of socket paths."""
        self._sockets, self._limit = sockets, limit
        socket = self._connect(script)
        self._busy[socket] += 1
        return self._masters[socket]

    @contextlib.contextmanager
    def session(
        self,
        command: str,
        script: bytes,
        output: IO[bytes],
        on_change: Callable[[SshSession], None] = lambda _: None,
    ) -> Iterator[SshSession]:
        """Run a script in a new session. The block is entered once it has started, or failed to."""
        while True:
            socket = self._reserve_slot()
            # Without the proxy, ssh would answer a refusal with a connection of its own, and
            # many of those at once run into MaxStartups.
            shared = ["-S", str(socket), "-o", "ControlMaster=no", "-o", "ProxyCommand=false"]
            argv = ssh_argv([*shared, *self.options], self.destination, command)
            session = SshSession(self._supervisor, argv, script, output, on_change)
            try:
                self.wait(lambda s=session: s.reported or s.is_over)  # type: ignore[misc]
                if session.reported or _REFUSED not in " ".join(session.stderr_lines):
                    yield session
                    return
                self._note_refusal(socket)
            finally:
                session.close()
                with self._supervisor.changed:
                    self._busy[socket] -= 1

    def wait(self, condition: Callable[[], object], timeout: float = math.inf) -> bool:
        """Wait until `condition` is true. Raise HostError if the host is lost first."""
        self._supervisor.wait(lambda: condition() or self.lost, timeout)
        if not condition():
            self.check()
        return bool(condition())

    def check(self) -> None:
        if self.lost:
            raise HostError(str(self.lost))

    def mark_lost(self, cause: str) -> None:
        logger.warning("lost the host %s: %s", self.name, cause)
        with self._supervisor.changed:
            self.lost = self.lost or HostError(f"lost the host {self.name}: {cause}")
            self._supervisor.changed.notify_all()

    def expect_end(self) -> None:
        """From now on, do not take the end of a connection for the loss of the host."""
        self._is_closing = True

    def close(self) -> None:
        self.expect_end()
        for master in self._masters.values():
            master.close()

    def _reserve_slot(self) -> Path:
        with self._lock:
            self.check()
            free = (socket for socket in self._masters if self._busy[socket] < self._max_sessions)
            socket = next(free, None) or self._connect(None)
            with self._supervisor.changed:
                self._busy[socket] += 1
            return socket

    def _note_refusal(self, socket: Path) -> None:
        """Lower the number of sessions per connection, as sshd does not reveal its MaxSessions."""
        with self._lock:
            self._max_sessions = max(1, min(self._max_sessions, self._busy[socket] - 1))

    def _connect(self, script: bytes | None) -> Path:
        socket = self._sockets.with_name(f"{self._sockets.name}.{len(self._masters)}")
        options = ["-S", str(socket), "-o", "ControlMaster=yes", *self.options]
        if script is None:
            argv = ssh_argv(["-N", *options], self.destination)
        else:
            argv = ssh_argv(options, self.destination, "exec sh")
        for drops in itertools.count():
            socket.unlink(missing_ok=True)
            master = SshSession(self._supervisor, argv, script or b"", None, self._watch)
            try:
                if self._await(master, (lambda: False) if script else socket.exists):
                    self._masters[socket] = master
                    return socket
            finally:
                if socket not in self._masters:
                    cause = master.error_text if master.is_over else ""
                    master.close()
            if not _DROPPED.search(cause) or drops == _MOST_DROPS:
                break
            pause = random.uniform(0.5, 1) * 0.05 * 2**drops
            self._supervisor.wait(lambda: False, pause)
        cause = cause or f"no answer in {self._limit:g} s"
        if self._masters:
            self.mark_lost(cause)
        raise self.lost or HostError(f"cannot reach the host {self.name}: {cause}")

    def _await(self, master: SshSession, is_up: Callable[[], bool]) -> bool:
        """Wait for a connection to come up.

        ssh's own time limit does not cover the login, which can hang on a home directory.
        """
        deadline = time.monotonic() + self._limit + 1

        def is_decided() -> bool:
            return master.is_over or "started" in master.reported or is_up()

        while not self._supervisor.wait(is_decided, 0.01) and time.monotonic() < deadline:
            pass
        return is_decided() and not master.is_over

    def _watch(self, master: SshSession) -> None:
        if master.is_over and master in self._masters.values() and not self._is_closing:
            self.mark_lost(master.error_text)


class SrunConnection(SshConnection):
    """Reaches a node of the Slurm allocation that fabci runs in. Each session is a job step."""

    outlives_fabci = False
    """Slurm ends the steps along with their job."""

    def __init__(self, supervisor: Supervisor, name: str) -> None:
        super().__init__(supervisor, name, name, [])

    def open(self, sockets: Path, script: bytes, limit: float) -> SshSession:
        self._limit = limit
        # An inherited SSH_CONNECTION describes the user's login, and not this node.
        argv = self._srun("unset SSH_CONNECTION; exec sh")
        control = SshSession(self._supervisor, argv, script, None, self._watch)
        try:
            if self._await(control, lambda: False):
                self._masters[sockets] = control
                return control
            cause = control.error_text if control.is_over else f"no answer in {limit:g} s"
            raise HostError(f"cannot reach the node {self.name} through srun: {cause}")
        finally:
            if not self._masters:
                control.close()

    @contextlib.contextmanager
    def session(
        self,
        command: str,
        script: bytes,
        output: IO[bytes],
        on_change: Callable[[SshSession], None] = lambda _: None,
    ) -> Iterator[SshSession]:
        self.check()
        session = SshSession(self._supervisor, self._srun(command), script, output, on_change)
        try:
            self.wait(lambda: session.reported or session.is_over)
            yield session
        finally:
            session.close()

    def _srun(self, command: str) -> list[str]:
        return ["srun", f"--nodelist={self.name}", *_ONE_TASK, *_PLAIN, "sh", "-c", command]
