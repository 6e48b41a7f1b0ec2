"""Runs builds and tests as local processes, and makes sure that none outlives its run."""

import contextlib
import errno
import itertools
import math
import os
import resource
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

from fabci.config.settings import MAX_LOG
from fabci.execution.files import mask_file
from fabci.execution.instrumented import InstrumentedTests
from fabci.execution.ledger import Directory, Ledger, MarkedProcesses, ProcessSession
from fabci.execution.log_files import LogSizeLimit, LogWriter
from fabci.execution.process_tree import ProcessTree, autogroup_of, is_alive, process_info
from fabci.execution.shared_memory import SharedMemory, existing_objects
from fabci.execution.short_commands import environment_with
from fabci.execution.signals import POLL, Signals
from fabci.model import values
from fabci.model.commands import TOO_MUCH_OUTPUT, Command, Exit
from fabci.model.debug_log import is_log_on, logger, mask_in_log
from fabci.model.errors import FabciError, InfrastructureError, explain
from fabci.model.secrets import Secrets
from fabci.model.text import excerpt

# The watchdog is a shell that waits on a pipe from fabci. A line means all is well. End of file
# means that fabci was killed, and only then does it pay for starting Python.
_WATCHDOG = 'read -r _ || exec "$@"'


class CannotStart(FabciError):
    """A command's program does not exist or cannot be executed."""


class Process:
    """A command running in its own session, and so in its own process group."""

    def __init__(
        self,
        child: subprocess.Popen[bytes],
        marker: str,
        log: Path,
        writer: LogWriter,
        supervisor: "Supervisor",
        shared_memory: SharedMemory,
    ) -> None:
        self.pid = child.pid
        self.log = log
        self.exit: Exit | None = None
        info = process_info(child.pid)  # not reaped yet, so the pid is still ours
        started = info.started if info else 0
        self.tree = ProcessTree(
            marker, started, child.pid, autogroup_of(child.pid), writer.pipe_name, shared_memory
        )
        self._writer, self._supervisor = writer, supervisor
        self._stopping = self._is_log_too_large = False
        self._reaper = threading.Thread(target=self._reap, args=(child,), daemon=True)
        self._reaper.start()

    def await_start(self) -> None:
        """Return at once. A local command that cannot start raises before it is a `Process`."""

    def catch_up(self) -> None:
        """Wait until what the command has printed so far is in its log."""
        self._writer.catch_up()

    def give_up(self) -> list[int]:
        """Count the command as stopped by fabci, however it ends, and return its live pids."""
        self._stopping = True
        return [member.pid for member in self.tree.members()]

    def begin_stop(self) -> None:
        """Do nothing. Stopping in two steps saves time only over a network."""

    def stop(self) -> Exit:
        """Stop the command and all that it started. This is harmless if they have ended."""
        self._stopping = True
        if survivors := self.tree.end(hurry=lambda: self._supervisor.signals.repeated):
            raise InfrastructureError(f"processes {survivors} survived SIGKILL")
        self._reaper.join()
        self._writer.close()
        assert self.exit is not None
        return self.exit

    def stop_for_log_size(self) -> None:
        """Stop a command whose log is over the limit. It fails, whatever its exit code."""
        logger.warning("%s is over the limit max_log, so pid %d is stopped", self.log, self.pid)
        self._is_log_too_large = True
        self.tree.end()

    def send(self, number: int) -> None:
        """Send a signal to the command itself, and to none of its children."""
        with contextlib.suppress(ProcessLookupError):
            if is_alive(self.pid, self.tree.since):
                os.kill(self.pid, number)

    def _reap(self, child: subprocess.Popen[bytes]) -> None:
        # A thread per child reaps it at once: some peers hang for as long as it is a zombie.
        ended = Exit(child.wait(), self._stopping)
        logger.info("pid %d ended: %s", self.pid, ended)
        self._writer.catch_up()
        with self._supervisor.changed:
            self.exit = Exit(TOO_MUCH_OUTPUT) if self._is_log_too_large else ended
            self._supervisor.changed.notify_all()


class Supervisor:
    """Starts a run's processes and makes sure that none outlives it.

    Each process carries a marker in its environment and is listed in the ledger. If fabci is
    killed, a watchdog process releases everything in the ledger.
    """

    def __init__(
        self, state: Path, signals: Signals, known_secrets: Secrets, max_log: str = MAX_LOG
    ) -> None:
        self.run_id = secrets.token_hex(8)
        self.signals = signals
        self.secrets = known_secrets
        mask_in_log(known_secrets)
        self.ledger = Ledger(state, self.run_id)
        self.instrumented = InstrumentedTests()
        self.changed = threading.Condition()
        """Notified whenever a process exits or a remote shell reports something."""
        self.log_limit = LogSizeLimit(values.size(max_log))
        # The id is in the variable's name, so that a fabci run by fabci adds to the markers
        # of its processes instead of replacing them.
        self._variable = f"FABCI_RUN_{self.run_id}"
        # In the C locale, `cat` starts without loading locale files.
        self._writer_env = {**os.environ, self._variable: "log", "LC_ALL": "C"}
        self._serial = itertools.count(1)
        self._scratch = Path(tempfile.gettempdir(), f"fabci-{self.run_id}")
        self._has_watchdog = False
        self._watchdog_lock = threading.Lock()
        self._exit_stack = contextlib.ExitStack()

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """Give an empty directory that is removed after the block, even if fabci is killed."""
        self.start_watchdog()
        with tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as name:
            yield Path(name)

    @contextlib.contextmanager
    def start(
        self, command: Command, log: Path, *, keep_fds: Sequence[int] = ()
    ) -> Iterator[Process]:
        """Run a command for the length of the block, and append its output to `log`."""
        self.signals.check()
        self.start_watchdog()
        self.secrets.learn(command.env)
        command = self.instrumented.add_to(command, log)
        serial = next(self._serial)
        env = environment_with({**command.env, self._variable: str(serial)})
        log.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            cwd = command.cwd or stack.enter_context(self.scratch())
            _check_program(command, cwd, env)
            writer = LogWriter(log, self._writer_env)
            stack.callback(writer.close)
            memory = SharedMemory(self._variable, str(self._scratch / "shm"), existing_objects())
            with writer.pipe:
                child = _spawn(command, cwd, env, writer.pipe, keep_fds)
            logger.info("started pid %d in %s, logging to %s: %s", child.pid, cwd, log, command)
            process = Process(child, f"{self._variable}={serial}\0", log, writer, self, memory)
            tree = process.tree
            entry = ProcessSession(
                tree.marker, process.pid, tree.since, tree.autogroup, tree.output_pipe, memory
            )
            stack.callback(lambda: self.finish_log(log, process.exit))
            try:
                self.ledger.add(entry)
                with self.log_limit.watching(log, process.stop_for_log_size):
                    yield process
            finally:
                ended = process.stop()
                self.ledger.remove(entry, save=False)
            # The lost output may have shown a failure, or its loss may have caused one.
            if writer.has_failed and ended.status in (0, -signal.SIGPIPE, 128 + signal.SIGPIPE):
                raise InfrastructureError(
                    f"{log}: output was lost. Check that its disk is not full or over quota"
                )

    def finish_log(self, log: Path, ended: Exit | None) -> None:
        """Mask the secrets in a log, once nothing writes to it any more.

        The log is truncated only if its command failed for printing too much, so that truncation
        never hides a failure.
        """
        if ended and ended.status == TOO_MUCH_OUTPUT:
            self.log_limit.cut(log, self.secrets)
        mask_file(log, self.secrets)

    def spawn_tool(self, argv: Sequence[str], output: IO[bytes] | None) -> subprocess.Popen[bytes]:
        """Start a program that fabci talks to, such as ssh. It ends with the run at the latest."""
        self.start_watchdog()
        logger.debug("starting %s", Command(argv))
        return subprocess.Popen(
            argv,
            env={**os.environ, self._variable: "tool"},
            stdin=subprocess.PIPE,
            stdout=output or subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )

    def wait(self, condition: Callable[[], object], timeout: float) -> bool:
        """Wait until `condition` is true. Return False on time-out, and raise on a signal."""

        def unless_interrupted() -> object:
            self.signals.check()
            return condition()

        return self.wait_despite_signals(unless_interrupted, timeout)

    def wait_despite_signals(
        self, condition: Callable[[], object], timeout: float = math.inf
    ) -> bool:
        """Wait as `wait` does, but go on after a signal. This is for cleaning up."""
        deadline = time.monotonic() + timeout
        with self.changed:
            while True:
                if condition():
                    return True
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                self.changed.wait(min(left, POLL))

    def run(
        self, command: Command, log: Path, timeout: float, *, keep_fds: Sequence[int] = ()
    ) -> Exit:
        """Run a command to its end. The result is `stopped` if it ran out of time."""
        with self.start(command, log, keep_fds=keep_fds) as process:
            self.wait(lambda: process.exit, timeout)
            return process.exit or process.stop()

    def check_call(self, command: Command, purpose: str, timeout: float) -> None:
        """Run a slow tool, such as tar or git fetch. Its error starts "cannot `purpose`"."""
        with self.scratch() as scratch:
            output = scratch / "output"
            ended = self.run(command, output, timeout)
            if ended.stopped or ended.status:
                cause = "timed out" if ended.stopped else excerpt(output) or str(ended)
                raise InfrastructureError(f"cannot {purpose}: {cause}")

    def start_watchdog(self) -> None:
        """Prepare for the first process: start the watchdog and the ledger, and allow core dumps.

        Later calls do nothing.
        """
        with self._watchdog_lock:
            if self._has_watchdog:
                return
            stack = self._exit_stack
            replay = [sys.executable, "-m", "fabci.execution.cleanup", str(self.ledger.path)]
            watchdog = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG, "fabci-watchdog", *replay],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=None if is_log_on() else subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
            stack.callback(watchdog.communicate, b"\n")
            stack.enter_context(self.ledger.holding(Directory(str(self._scratch))))
            self._scratch.mkdir(mode=0o700)
            stack.enter_context(self.ledger.holding(MarkedProcesses(f"{self._variable}=")))
            limits = resource.getrlimit(resource.RLIMIT_CORE)
            resource.setrlimit(resource.RLIMIT_CORE, (limits[1], limits[1]))
            stack.callback(resource.setrlimit, resource.RLIMIT_CORE, limits)
            stack.enter_context(self.log_limit.running())
            self._has_watchdog = True


def _check_program(command: Command, cwd: Path, env: dict[str, str]) -> None:
    """Raise for a missing program. Behind taskset or prlimit it would look like exit code 127."""
    program = command.argv[0]
    if command.launch_argv[0] != program and not shutil.which(
        cwd / program if "/" in program else program, path=env.get("PATH")
    ):
        raise CannotStart(f"cannot run {program}: No such executable file")


def _spawn(
    command: Command, cwd: Path, env: dict[str, str], output: IO[bytes], keep_fds: Sequence[int]
) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            command.launch_argv,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            pass_fds=keep_fds,
        )
    except OSError as error:
        logger.warning("cannot start %s: %s", command, error)
        if error.errno in (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE):
            raise  # the machine is short of something; the command is not to blame
        raise CannotStart(f"cannot run {explain(error)}") from None
