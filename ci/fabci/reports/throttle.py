"""Keeps a file current without letting that slow a run down."""

import threading
import time
from collections.abc import Callable

_SHARE = 0.02
"""The part of a run's time that the work may take."""


class Throttle:
    """Does work at once, or later if it has been costly. Newer work replaces waiting work."""

    def __init__(self, lock: threading.RLock) -> None:
        self._lock = lock
        self._cost = 0.0
        self._due = 0.0
        self._timer: threading.Timer | None = None

    def soon(self, work: Callable[[], None], *, unless_over: float = 0.0) -> None:
        """Work that last took less than `unless_over` seconds is done at once anyway."""
        with self._lock:
            if (wait := self._due - time.monotonic()) <= 0 or self._cost < unless_over:
                self.now(work)
                return
            self.cancel()
            self._timer = threading.Timer(wait, self._catch_up, [work])
            self._timer.daemon = True
            self._timer.start()

    def now(self, work: Callable[[], None]) -> None:
        with self._lock:
            self.cancel()
            started = time.monotonic()
            work()
            self._cost = time.monotonic() - started
            self._due = started + self._cost / _SHARE

    def cancel(self) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            self._timer = None

    def _catch_up(self, work: Callable[[], None]) -> None:
        with self._lock:
            if self._timer is not threading.current_thread():
                return  # replaced while it waited for the lock
            try:
                self.now(work)
            except Exception:
                self._due = 0.0  # the next caller meets the same trouble, and can report it
