"""Turns SIGINT, SIGTERM and SIGHUP into an orderly stop."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent import futures
from types import FrameType
from typing import Any

from fabci.model.debug_log import logger
from fabci.model.errors import Interrupted

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
POLL = 0.05
"""The longest time, in seconds, that any wait goes without noticing a signal."""


def join(work: Collection["futures.Future[Any]"]) -> None:
    """Wait for futures, waking up regularly.

    Python runs a signal handler only when the main thread wakes, so an endless wait could miss the
    signal.
    """
    while futures.wait(work, POLL).not_done:
        pass


class Signals:
    """Records a signal, and lets each thread raise `Interrupted` at a point where that is safe.

    That way no report is left half written, and no process is started but not recorded.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self.repeated = False
        """Whether a second signal came, which means that the user wants no graceful stop."""
        self._raise_at_once = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
                if not under_nohup:
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def check(self) -> None:
        """Raise `Interrupted` if a signal has been received."""
        if self.received is not None:
            raise Interrupted(self.received)

    def wait_for(
        self, condition: Callable[[], object], timeout: float | None = None, *, what: str = ""
    ) -> bool:
        """Poll until `condition` is true, quickly at first. Return False on time-out.

        `what` names the awaited thing in the debug log. A signal raises `Interrupted`.
        """
        start = time.monotonic()
        self.check()
        if condition():
            return True
        if what:
            logger.debug("waiting for %s", what)
        is_met = False
        while not is_met:
            waited = time.monotonic() - start
            if timeout is not None and waited >= timeout:
                break
            time.sleep(min(POLL, 0.002 + waited / 20))
            self.check()
            is_met = bool(condition())
        if what:
            logger.debug("waited %.3f s for %s", time.monotonic() - start, what)
        return is_met

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Let a signal raise at once, in blocking work of the main thread that needs no cleanup."""
        previous, self._raise_at_once = self._raise_at_once, True
        try:
            self.check()
            yield
        finally:
            self._raise_at_once = previous

    def _note(self, number: int, _: FrameType | None) -> None:
        self.repeated = self.received is not None
        self.received = self.received or number
        if self._raise_at_once:
            self._raise_at_once = False
            self.check()
