"""Carries a command's output to its log through a pipe.

A command must not hold the log file itself. `> /dev/stderr` opens that file anew, which
truncates it, whatever flags it was first opened with. A pipe has nothing to truncate.

The pipe is read by `cat` and not by a thread, so that a command can go on printing while fabci
is suspended or after it is killed.
"""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from fabci.execution.files import LONGEST_SECRET
from fabci.execution.process_tree import process_info
from fabci.model.errors import FabciError
from fabci.model.secrets import Secrets

_STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
_CATCH_UP_SECONDS = 1.0
_IDLE_SECONDS = 0.5
_MOST_BUFFERED = 4 << 20
"""More bytes than a pipe and `cat` can hold between them."""
_CHECK_INTERVAL = 0.1
_KEPT_BYTES = 1 << 20
"""Of each end of a log that is cut."""


class LogWriter:
    """A `cat` that appends to a log. It exits by itself once nobody can write to its pipe."""

    def __init__(self, log: Path, env: Mapping[str, str]) -> None:
        self._log = log
        self._closing = threading.Lock()
        # A scheduler sends TERM to every process of a job, and the command's last lines follow it.
        with log.open("ab") as file, _blocked_signals():
            self._cat = subprocess.Popen(
                [_cat_program()],
                env=env,
                cwd="/",
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        assert self._cat.stdin
        self.pipe = self._cat.stdin
        """The command's end. Close it here once the command has it."""
        self.pipe_name = f"pipe:[{os.fstat(self.pipe.fileno()).st_ino}]"
        """What /proc shows for a file descriptor of that pipe."""
        self.has_failed = False
        """Output was lost, as on a full disk. Known after `close`."""

    def catch_up(self) -> None:
        """Wait until what has been printed so far is in the log."""
        start = time.monotonic()
        while self._is_busy() and (waited := time.monotonic() - start) < _CATCH_UP_SECONDS:
            time.sleep(0.0002 + waited / 10)

    def close(self) -> None:
        """Wait for the rest of the output. Call it once the command's processes have ended."""
        with self._closing:
            self.pipe.close()
            if self._cat.poll() is None and not self._exits_by_itself():
                self._cat.kill()  # a process that is out of our reach still holds the pipe
                self._cat.wait()
            self.has_failed = self._cat.returncode not in (0, -signal.SIGKILL)

    def _exits_by_itself(self) -> bool:
        most = self._log_size() + _MOST_BUFFERED
        while True:
            try:
                self._cat.wait(_IDLE_SECONDS)
            except subprocess.TimeoutExpired:
                if not self._is_busy() or self._log_size() > most:
                    return False
            else:
                return True

    def _is_busy(self) -> bool:
        """Writing to the pipe wakes `cat` at once, so it sleeps only when the pipe is empty."""
        info = process_info(self._cat.pid) if self._cat.poll() is None else None
        return info is not None and not info.sleeping

    def _log_size(self) -> int:
        with contextlib.suppress(OSError):
            return self._log.stat().st_size
        return 0


@functools.cache
def _cat_program() -> str:
    return shutil.which("cat", path=os.defpath) or "cat"


@contextlib.contextmanager
def _blocked_signals() -> Iterator[None]:
    """A process that this thread starts within the block keeps them blocked for good."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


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
        kept = min(_KEPT_BYTES, self.limit // 4)
        with log.open("r+b") as file:
            # Masked first, as a secret that the cut divides would not be known for one.
            head = secrets.mask_bytes(os.pread(file.fileno(), kept + LONGEST_SECRET, 0))[:kept]
            file.seek(max(0, size - kept - LONGEST_SECRET))
            tail = secrets.mask_bytes(file.read(kept + LONGEST_SECRET))[-kept:]
            file.truncate(0)
            file.seek(0)
            file.write(b"%b\n[... %d bytes left out ...]\n%b" % (head, size - 2 * kept, tail))
            file.write(b"\n[fabci ended it for printing over %d bytes: see max_log]\n" % self.limit)

    def _watch(self) -> None:
        while not self._closed.wait(_CHECK_INTERVAL):
            for key, (log, end) in self._logs.copy().items():
                # Whoever started the command meets the same trouble, and can report it.
                with contextlib.suppress(OSError, FabciError):
                    if log.stat().st_size > self.limit:
                        self._logs.pop(key, None)
                        end()
