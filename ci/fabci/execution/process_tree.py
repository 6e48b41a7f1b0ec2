"""Finds and stops everything that descends from a command, never by the name of a process.

It reads /proc directly, because start times in clock ticks are exact. They tell a process from a
later one with the same pid, whatever happens to the wall clock.
"""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fabci.execution.shared_memory import SharedMemory

GRACE = 3.0
"""Seconds between TERM and KILL."""
_KILL_WAIT = 10.0
_PID_WRAP_SECONDS = 0.25


@dataclass(frozen=True)
class ProcessInfo:
    """What /proc/PID/stat says about a process."""

    pid: int
    parent: int
    session: int
    started: int
    """When it started, in clock ticks since boot."""
    zombie: bool
    sleeping: bool
    """Whether it waits for an event, as opposed to a CPU or a disk."""


def process_info(pid: int) -> ProcessInfo | None:
    """Read the state of a process. Return None if there is no such process."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:  # noqa: PTH123 (it is quicker)
            fields = file.read(4096).rpartition(b")")[2].split()
        # A thread group whose first thread has exited shows as a zombie while the others run.
        zombie = fields[0] in (b"Z", b"X") and int(fields[17]) <= 1
        parent, session, started = int(fields[1]), int(fields[3]), int(fields[19])
        return ProcessInfo(pid, parent, session, started, zombie, fields[0] == b"S")
    except (OSError, IndexError):
        return None


def is_alive(pid: int, started: int) -> bool:
    """Tell whether the process with this pid and start time is still running."""
    info = process_info(pid)
    return info is not None and info.started == started and not info.zombie


def autogroup_of(pid: int) -> str:
    """Return the kernel's own name for a process's session, or "" if it keeps none.

    Each setsid() makes a new scheduler autogroup, even where their use is turned off (see
    sched(7)). Unlike the number of a session, that of an autogroup is never used again.
    """
    try:
        return Path(f"/proc/{pid}/autogroup").read_text().partition(" ")[0]
    except OSError:
        return ""


@dataclass(frozen=True)
class ProcessTree:
    """The processes that have a command's marker, session or output pipe, and their children."""

    marker: str
    """The start of an entry in the environment, ending in `=` or in a NUL."""
    since: int
    """No member started before this clock tick."""
    session: int | None = None
    autogroup: str = ""
    """Tells the session from a later one with the same number. See `autogroup_of`."""
    output_pipe: str = ""
    """The name in /proc of the pipe that the command prints to."""
    shared_memory: SharedMemory | None = None
    """With this, the shared memory that the members have made is removed when they are stopped."""

    def members(self) -> list[ProcessInfo]:
        """Return the members that are alive."""
        candidates = [info for info in _processes(self._lowest_pid()) if info.started >= self.since]
        found = {info.pid for info in candidates if self._is_member(info)}
        while children := {i.pid for i in candidates if i.parent in found} - found:
            found |= children
        return [info for info in candidates if info.pid in found and not info.zombie]

    def end(self, hurry: Callable[[], bool] = lambda: False) -> list[int]:
        """Send SIGTERM, and later SIGKILL. Return the pids of the processes that survived both.

        SIGKILL follows after `GRACE` seconds, or as soon as `hurry` returns true.
        """
        survivors = self._signal_until_gone(hurry)
        if self.shared_memory:
            self.shared_memory.remove_noted()
        return survivors

    def _signal_until_gone(self, hurry: Callable[[], bool]) -> list[int]:
        start = time.monotonic()
        signalled: dict[tuple[int, int], int] = {}
        while True:
            # A member found only through its parent must not be lost when that parent dies.
            alive = {(info.pid, info.started) for info in self.members()}
            alive |= {identity for identity in signalled if is_alive(*identity)}
            waited = time.monotonic() - start
            if not alive or waited > GRACE + _KILL_WAIT:
                return sorted(pid for pid, _ in alive)
            number = signal.SIGKILL if waited > GRACE or hurry() else signal.SIGTERM
            if self.shared_memory and number not in signalled.values():
                self.shared_memory.note([pid for pid, _ in alive])
                start = time.monotonic() - waited  # the members get all of their grace
            for identity in sorted(alive, key=lambda one: one[::-1]):
                if signalled.get(identity) != number:
                    signalled[identity] = number
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.kill(identity[0], number)
                        os.kill(identity[0], signal.SIGCONT)  # a stopped process must wake to die
            time.sleep(min(0.05, 0.002 + waited / 10))

    def _lowest_pid(self) -> int:
        """Return the lowest pid that a member can have, or 0 if that is unknown.

        Pids go up until they wrap around, and cannot get all the way round in a fraction of a
        second. That spares a short command the cost of looking at every process.
        """
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - self.since / os.sysconf("SC_CLK_TCK")
        if self.session and 0 <= age < _PID_WRAP_SECONDS:
            with contextlib.suppress(OSError, ValueError):
                if int(Path("/proc/sys/kernel/ns_last_pid").read_text()) >= self.session:
                    return self.session
        return 0

    def _is_member(self, info: ProcessInfo) -> bool:
        if info.session == self.session and self.autogroup in ("", autogroup_of(info.pid)):
            return True
        return self._is_marked(info.pid) or self._prints_to_pipe(info.pid)

    def _prints_to_pipe(self, pid: int) -> bool:
        """Check standard output and standard error only.

        A shared ssh connection holds the pipes of its clients as other descriptors.
        """
        for descriptor in (1, 2) if self.output_pipe else ():
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/fd/{descriptor}") == self.output_pipe:  # noqa: PTH115
                    return True
        return False

    def _is_marked(self, pid: int) -> bool:
        try:
            return f"\0{self.marker}".encode() in b"\0" + Path(f"/proc/{pid}/environ").read_bytes()
        except OSError:
            return False


def _processes(lowest: int) -> Iterator[ProcessInfo]:
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())  # noqa: PTH208
    own = os.getpid()
    return filter(None, (process_info(pid) for pid in pids if pid >= lowest and pid != own))
