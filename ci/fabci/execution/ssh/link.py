"""The shared connections to one host, and the sessions on them."""

import contextlib
import itertools
import math
import random
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

from fabci.execution.ssh.destination import ssh_argv
from fabci.execution.ssh.session import Session
from fabci.execution.supervisor import Supervisor
from fabci.model.errors import HostError

_USUAL_SESSIONS = 10
_REFUSED = "Session open refused by peer"
# sshd drops a connection before its greeting when more than MaxStartups are logging in.
_DROPPED = re.compile(r"exchange_identification|Connection (?:reset|closed) by|MaxStartups")
_MOST_DROPS = 6


class Link:
    """The first connection runs the keeper. More are opened, one at a time, as they fill up."""

    outlives_us = True
    """What runs there needs a place in the ledger. Slurm's steps end with their job."""

    def __init__(
        self, supervisor: Supervisor, name: str, destination: str, options: Sequence[str]
    ) -> None:
        self.name, self.destination, self.options = name, destination, options
        self.lost: HostError | None = None
        self._supervisor = supervisor
        self._masters: dict[Path, Session] = {}
        self._busy: Counter[Path] = Counter()
        self._room = _USUAL_SESSIONS
        self._lock = threading.Lock()
        self._is_closing = False

    def open(self, sockets: Path, script: bytes, limit: float) -> Session:
        """Connect, and wait until `script` has started. `sockets` starts the sockets' names."""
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
        on_change: Callable[[Session], None] = lambda _: None,
    ) -> Iterator[Session]:
        """A session whose script has started, or has ended without."""
        while True:
            socket = self._take_place()
            # Without the proxy, ssh would answer a refusal with a connection of its own, and
            # many of those at once run into MaxStartups.
            shared = ["-S", str(socket), "-o", "ControlMaster=no", "-o", "ProxyCommand=false"]
            argv = ssh_argv([*shared, *self.options], self.destination, command)
            session = Session(self._supervisor, argv, script, output, on_change)
            try:
                self.wait(lambda s=session: s.heard or s.is_over)  # type: ignore[misc]
                if session.heard or _REFUSED not in " ".join(session.remarks):
                    yield session
                    return
                self._note_refusal(socket)
            finally:
                session.close()
                with self._supervisor.changed:
                    self._busy[socket] -= 1

    def wait(self, condition: Callable[[], object], timeout: float = math.inf) -> bool:
        """Raises if the host is lost before `condition` is true."""
        self._supervisor.wait(lambda: condition() or self.lost, timeout)
        if not condition():
            self.check()
        return bool(condition())

    def check(self) -> None:
        if self.lost:
            raise HostError(str(self.lost))

    def give_up(self, cause: str) -> None:
        with self._supervisor.changed:
            self.lost = self.lost or HostError(f"lost the host {self.name}: {cause}")
            self._supervisor.changed.notify_all()

    def expect_end(self) -> None:
        self._is_closing = True

    def close(self) -> None:
        self.expect_end()
        for master in self._masters.values():
            master.close()

    def _take_place(self) -> Path:
        with self._lock:
            self.check()
            free = (socket for socket in self._masters if self._busy[socket] < self._room)
            socket = next(free, None) or self._connect(None)
            with self._supervisor.changed:
                self._busy[socket] += 1
            return socket

    def _note_refusal(self, socket: Path) -> None:
        """sshd does not tell its MaxSessions, so it is learnt."""
        with self._lock:
            self._room = max(1, min(self._room, self._busy[socket] - 1))

    def _connect(self, script: bytes | None) -> Path:
        socket = self._sockets.with_name(f"{self._sockets.name}.{len(self._masters)}")
        options = ["-S", str(socket), "-o", "ControlMaster=yes", *self.options]
        if script is None:
            argv = ssh_argv(["-N", *options], self.destination)
        else:
            argv = ssh_argv(options, self.destination, "exec sh")
        for drops in itertools.count():
            socket.unlink(missing_ok=True)
            master = Session(self._supervisor, argv, script or b"", None, self._watch)
            try:
                if self._await(master, (lambda: False) if script else socket.exists):
                    self._masters[socket] = master
                    return socket
            finally:
                if socket not in self._masters:
                    cause = master.complaint if master.is_over else ""
                    master.close()
            if not _DROPPED.search(cause) or drops == _MOST_DROPS:
                break
            pause = random.uniform(0.5, 1) * 0.05 * 2**drops
            self._supervisor.wait(lambda: False, pause)
        cause = cause or f"no answer in {self._limit:g} s"
        if self._masters:
            self.give_up(cause)
        raise self.lost or HostError(f"cannot reach the host {self.name}: {cause}")

    def _await(self, master: Session, is_up: Callable[[], bool]) -> bool:
        """ssh's own limit leaves out the login, which can hang on a home directory."""
        deadline = time.monotonic() + self._limit + 1

        def settled() -> bool:
            return master.is_over or "started" in master.heard or is_up()

        while not self._supervisor.wait(settled, 0.01) and time.monotonic() < deadline:
            pass
        return settled() and not master.is_over

    def _watch(self, master: Session) -> None:
        if master.is_over and master in self._masters.values() and not self._is_closing:
            self.give_up(master.complaint)
