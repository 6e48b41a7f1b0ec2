"""Keeps a command that prints without end from filling the disk."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from fabci.execution.files import LONGEST_SECRET
from fabci.model.errors import FabciError
from fabci.model.secrets import Secrets

_LOOK = 0.1
_KEPT = 1 << 20
"""Of each end of a log that is cut."""


class LogSizeLimit:
    """One thread looks at the logs of all running commands."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._logs: dict[object, tuple[Path, Callable[[], None]]] = {}
        self._closed = threading.Event()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        threading.Thread(target=self._watch, daemon=True).start()
        try:
            yield
        finally:
            self._closed.set()

    @contextlib.contextmanager
    def watching(self, log: Path, end: Callable[[], None]) -> Iterator[None]:
        """Call `end` if the log outgrows the limit during the block."""
        self._logs[key := object()] = log, end
        try:
            yield
        finally:
            self._logs.pop(key, None)

    def cut(self, log: Path, secrets: Secrets) -> None:
        """Keep the two ends of a log that has outgrown the limit."""
        if not log.is_file() or (size := log.stat().st_size) <= self.limit:
            return
        kept = min(_KEPT, self.limit // 4)
        with log.open("r+b") as file:
            # Masked first, as a secret that the cut divides would not be known for one.
            head = secrets.blot(os.pread(file.fileno(), kept + LONGEST_SECRET, 0))[:kept]
            file.seek(max(0, size - kept - LONGEST_SECRET))
            tail = secrets.blot(file.read(kept + LONGEST_SECRET))[-kept:]
            file.truncate(0)
            file.seek(0)
            file.write(b"%b\n[... %d bytes left out ...]\n%b" % (head, size - 2 * kept, tail))
            file.write(b"\n[fabci ended it for printing over %d bytes: see max_log]\n" % self.limit)

    def _watch(self) -> None:
        while not self._closed.wait(_LOOK):
            for key, (log, end) in self._logs.copy().items():
                # Whoever started the command meets the same trouble, and can report it.
                with contextlib.suppress(OSError, FabciError):
                    if log.stat().st_size > self.limit:
                        self._logs.pop(key, None)
                        end()
