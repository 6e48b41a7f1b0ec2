"""Writes the output of commands to their logs, and limits the size of those logs.

A command must not hold its log file itself. `> /dev/stderr` opens that file again, which truncates
it, whatever flags it was first opened with. So the command writes to a pipe, which has nothing to
truncate.

The pipe is read by `cat` and not by a thread, so that a command can go on printing while fabci is
suspended or after it is killed.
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
"""How much is kept at each end of a truncated log."""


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
        """The end that the command writes to. Close it here once the command has inherited it."""
        self.pipe_name = f"pipe:[{os.fstat(self.pipe.fileno()).st_ino}]"
        """What /proc shows for a file descriptor of that pipe."""
        self.has_failed = False
        """Whether output was lost, as on a full disk. It is known after `close`."""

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
        """Wait for as long as `cat` is emptying the pipe. Return False if it does not exit."""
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
        """Tell whether output is in transit. `cat` sleeps only when the pipe is empty."""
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
    """Block the stop signals. A process that this thread starts meanwhile keeps them blocked."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


class LogSizeLimit:
    """Keeps a command that prints without end from filling the disk.

    One thread checks the size of the logs of all running commands.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._logs: dict[object, tuple[Path, Callable[[], None]]] = {}
        self._closed = threading.Event()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Run the checking thread for the length of the block."""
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
        """Truncate a log that has outgrown the limit, keeping its start and its end."""
        if not log.is_file() or (size := log.stat().st_size) <= self.limit:
            return
        kept = min(_KEPT_BYTES, self.limit // 4)
        with log.open("r+b") as file:
            # Mask first, because half of a secret would not be recognised.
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
                # The thread that started the command gets the same error, and reports it.
                with contextlib.suppress(OSError, FabciError):
                    if log.stat().st_size > self.limit:
                        self._logs.pop(key, None)
                        end()
