"""Finds and ends everything that descends from a command. Nothing here looks at a name.

It reads /proc directly because start times in clock ticks are exact, and so tell a process
from a later one with the same pid, whatever happens to the wall clock.
"""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

GRACE = 3.0
"""Seconds between TERM and KILL."""
_KILL_WAIT = 10.0
_A_MOMENT = 0.25


@dataclass(frozen=True)
class ProcessInfo:
    pid: int
    parent: int
    session: int
    started: int
    """Clock ticks since boot."""
    zombie: bool


def process_info(pid: int) -> ProcessInfo | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        # A thread group whose first thread has exited shows as a zombie while the others run.
        zombie = fields[0] in (b"Z", b"X") and int(fields[17]) <= 1
        return ProcessInfo(pid, int(fields[1]), int(fields[3]), int(fields[19]), zombie)
    except (OSError, IndexError):
        return None


def is_alive(pid: int, started: int) -> bool:
    info = process_info(pid)
    return info is not None and info.started == started and not info.zombie


@dataclass(frozen=True)
class Family:
    """Processes with a marker in their environment or in a session, and their children."""

    marker: str
    """The start of an entry in the environment, ending in `=` or in a NUL."""
    since: int
    """No member started before this tick."""
    session: int | None = None

    def members(self) -> list[ProcessInfo]:
        candidates = [info for info in _processes(self._lowest_pid()) if info.started >= self.since]
        found = {i.pid for i in candidates if i.session == self.session or self._is_marked(i.pid)}
        while children := {i.pid for i in candidates if i.parent in found} - found:
            found |= children
        return [info for info in candidates if info.pid in found and not info.zombie]

    def end(self, hurry: Callable[[], bool] = lambda: False) -> list[int]:
        """Send TERM, then KILL. Returns the pids of those that survived even that."""
        start = time.monotonic()
        told: dict[tuple[int, int], int] = {}
        while True:
            # A member found only through its parent must not be lost when that parent dies.
            alive = {(info.pid, info.started) for info in self.members()}
            alive |= {identity for identity in told if is_alive(*identity)}
            waited = time.monotonic() - start
            if not alive or waited > GRACE + _KILL_WAIT:
                return sorted(pid for pid, _ in alive)
            number = signal.SIGKILL if waited > GRACE or hurry() else signal.SIGTERM
            for identity in sorted(alive, key=lambda one: one[::-1]):
                if told.get(identity) != number:
                    told[identity] = number
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.kill(identity[0], number)
                        os.kill(identity[0], signal.SIGCONT)  # a stopped process must wake to die
            time.sleep(min(0.05, 0.002 + waited / 10))

    def _lowest_pid(self) -> int:
        """Pids go up until they start over, and cannot get all the way round in a moment.

        That spares a short command the cost of looking at every process.
        """
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - self.since / os.sysconf("SC_CLK_TCK")
        if self.session and 0 <= age < _A_MOMENT:
            with contextlib.suppress(OSError, ValueError):
                if int(Path("/proc/sys/kernel/ns_last_pid").read_text()) >= self.session:
                    return self.session
        return 0

    def _is_marked(self, pid: int) -> bool:
        try:
            return f"\0{self.marker}".encode() in b"\0" + Path(f"/proc/{pid}/environ").read_bytes()
        except OSError:
            return False


def _processes(lowest: int) -> Iterator[ProcessInfo]:
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())  # noqa: PTH208
    own = os.getpid()
    return filter(None, (process_info(pid) for pid in pids if pid >= lowest and pid != own))
