"""The first process of a lab, and of each of its hosts: `init.py PLAN [EXPIRY]`.

It runs the steps of its plan, adopts and reaps orphans, and kills all its descendants when it ends.
Given an expiry, it ends at that time. It then also ends if its standard input closes before a line
has come, which means that `lab.up` died.

It is run by its path and imports only the standard library, so that it starts quickly.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
_POLL = 0.005
_CLOCK_CHECK = 30.0
"""The longest wait, in seconds. A suspend of the machine pauses a wait, but not the expiry."""


class Init:
    """Runs the steps of a plan, and reaps children while it waits."""

    def __init__(self, expiry: float | None) -> None:
        self._expiry = expiry or float("inf")
        self._daemons: dict[int, Path] = {}
        self._statuses: dict[int, int | None] = {}
        self._signals, notify = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._watched = [self._signals, 0] if expiry else [self._signals]
        signal.set_wakeup_fd(notify, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))

    def run_step(self, argv: list[str], log: str | None, until: str | None) -> None:
        """Carry out a `layout.InitStep`."""
        files = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
        if log:
            append = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            files += [(os.POSIX_SPAWN_OPEN, fd, log, append, 0o600) for fd in (1, 2)]
        pid = os.posix_spawn(
            argv[0], argv, os.environ, file_actions=files, setsigdef=signal.valid_signals()
        )
        if log:
            self._daemons[pid] = Path(log).with_suffix(".ended")
        else:
            self._statuses[pid] = None
            self.wait(lambda: self._statuses[pid] is not None, _CLOCK_CHECK)
            if self._statuses.pop(pid):
                sys.exit(f"{argv[0]} failed")
        if until:
            self.wait(Path(until).exists, _POLL)

    def wait(self, condition: Callable[[], bool], interval: float) -> None:
        """Wait for `condition`. Exit on a stop signal, at the expiry, or if lab.up died."""
        while not condition():
            if (left := self._expiry - time.time()) <= 0:
                sys.exit("the lab has expired")
            readable, _, _ = select.select(self._watched, [], [], min(left, interval))
            if 0 in readable:
                if not os.read(0, 1):
                    sys.exit("lab.up did not finish")
                self._watched.remove(0)
            if self._signals in readable and set(os.read(self._signals, 4096)) - {signal.SIGCHLD}:
                sys.exit()
            self._reap()

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                if pid in self._statuses:
                    self._statuses[pid] = status
                elif marker := self._daemons.pop(pid, None):
                    with contextlib.suppress(OSError):
                        marker.touch()


def _kill_descendants() -> None:
    """Kill children until none is left. Each one that dies hands its own to this process."""
    with contextlib.suppress(ChildProcessError):
        while True:
            for stat in Path("/proc").glob("[0-9]*"):
                with contextlib.suppress(OSError, IndexError):
                    fields = (stat / "stat").read_bytes().rpartition(b")")[2].split()
                    if int(fields[1]) == os.getpid():
                        os.kill(int(stat.name), signal.SIGKILL)
            os.wait()


def main(plan: str, expiry: str | None = None) -> None:
    init = Init(float(expiry) if expiry else None)
    try:
        for step in json.loads(Path(plan).read_bytes()):
            init.run_step(**step)
        init.wait(lambda: False, _CLOCK_CHECK)
    except OSError as error:
        sys.exit(str(error))
    finally:
        _kill_descendants()


if __name__ == "__main__":
    main(*sys.argv[1:])
