"""A command that runs on an SSH host."""

import contextlib
import os
import signal
import threading
from collections.abc import Collection, Sequence
from pathlib import Path

from fabci.execution.process_tree import GRACE
from fabci.execution.ssh.connection import SshConnection, SshSession
from fabci.execution.supervisor import CannotStart, Supervisor
from fabci.model.commands import TOO_MUCH_OUTPUT, Exit
from fabci.model.debug_log import logger
from fabci.model.errors import FabciError, InfrastructureError, Interrupted

_SIGNALLED = 128
_SILENT_SIGNALS = (signal.SIGINT, signal.SIGPIPE)
"""A shell prints no notice when a command dies of one of these."""
_DRAIN_SECONDS = 2.0


class RemoteProcess:
    """A command on an SSH host. It starts in the background, so that many ranks start at once."""

    def __init__(
        self,
        supervisor: Supervisor,
        connection: SshConnection,
        shell: str,
        script: bytes,
        log: Path,
        program: str,
    ) -> None:
        self.log, self.program = log, program
        self.pid = 0
        self.exit: Exit | None = None
        self._supervisor, self._connection = supervisor, connection
        self._session: SshSession | None = None
        self._problem: BaseException | None = None
        self._stopping = self._is_given_up = self._is_log_too_large = False
        self._held = contextlib.ExitStack()
        output = self._held.enter_context(log.open("ab"))
        self._earlier = output.tell()
        self._opening = connection.session(shell, script, output, self._on_change)
        self._opener = threading.Thread(target=self._open, daemon=True)
        self._opener.start()

    def await_start(self) -> None:
        self._opener.join()
        if self._problem:
            raise self._problem
        assert self._session
        if "started" not in self._session.reported:
            self._connection.check()
            cause = self._session.error_text
            raise CannotStart(f"cannot run {self.program} on {self._connection.name}: {cause}")

    def listens(self, ports: Collection[int] | None) -> bool:
        assert self._session
        pattern = "...." if ports is None else "|".join(f"{port:04X}" for port in ports)
        request = f"_sockets '{pattern}'"
        addresses = (self._session.call(request, self._connection.wait) or "").split()
        open_ = {int(address.rpartition(":")[2], 16) for address in addresses}
        return bool(open_ if ports is None else open_ & set(ports))

    def rdma_resources(self, kinds: Sequence[str]) -> str:
        assert self._session
        return self._session.call(f"_rdma_resources {' '.join(kinds)}", self._connection.wait) or ""

    def catch_up(self) -> None:
        """Wait for one round trip, since the last output may arrive just after the exit status."""
        assert self._session
        self._session.call(":", self._connection.wait)

    def send(self, number: int) -> None:
        if self._session and not self.exit:
            self._session.send(f"kill -{signal.Signals(number).name[3:]} {self.pid} 2>/dev/null")

    def give_up(self) -> list[int]:
        self._is_given_up = True
        members = self._session and self._session.call("_members", self._connection.wait)
        return [int(one.partition(":")[0]) for one in (members or "").split()]

    def begin_stop(self) -> None:
        self._opener.join()
        if self._session and not self._stopping:
            self._stopping = True
            grace = 0 if self._supervisor.signals.repeated else round(GRACE * 100)
            self._session.send(f'_end {grace}; _say ended "$_alive"; exit')

    def stop_for_log_size(self) -> None:
        """Stop a command whose log is over the limit. It fails, whatever its exit code."""
        self._is_log_too_large = True
        self.begin_stop()

    def stop(self) -> Exit | None:
        """Stop the command. Return None if it never started, or if its host is lost."""
        self.begin_stop()
        with self._held:
            if session := self._session:
                self._await_end(session)
        if session and (survivors := session.reported.pop("ended", "")):
            pids = [one.partition(":")[0] for one in survivors.split()]
            raise InfrastructureError(
                f"processes {pids} on {self._connection.name} survived SIGKILL"
            )
        return self.exit

    def _open(self) -> None:
        try:
            self._session = self._held.enter_context(self._opening)
        except (FabciError, Interrupted, OSError) as problem:
            self._problem = problem

    def _await_end(self, session: SshSession) -> None:
        """Wait until the command's processes are gone and its output has arrived.

        Only a second signal cuts this short, because the next test must find the host clean.
        """
        wait, signals = self._supervisor.wait_despite_signals, self._supervisor.signals

        def over() -> object:
            return session.is_over or self._connection.lost

        wait(lambda: over() or "ended" in session.reported or signals.repeated)
        # A process that has escaped can hold the session open, but then the log stops growing.
        size = -1
        while size != (size := self.log.stat().st_size) and not wait(over, _DRAIN_SECONDS):
            pass

    def _on_change(self, session: SshSession) -> None:
        reported = session.reported
        if not self.pid and "started" in reported:
            self.pid = int(reported["started"])
            with contextlib.suppress(OSError):
                os.truncate(self.log, self._earlier)  # drop what the login printed
            session.send("go")
        if self.pid and "status" in reported and not self.exit:
            status = _status(int(reported["status"]), session)
            ended = Exit(status, stopped=self._stopping or self._is_given_up)
            logger.info("%s ended on %s: %s", self.program, self._connection.name, ended)
            self.exit = Exit(TOO_MUCH_OUTPUT) if self._is_log_too_large else ended
        elif session.is_over and "status" not in reported and self.pid and "ended" not in reported:
            self._connection.mark_lost(
                f"a session ended before its command did ({session.error_text})"
            )


def _status(code: int, session: SshSession) -> int:
    """Turn a shell's exit status into `Exit.status`.

    A shell gives 128 + N both for signal N and for that exit code, but prints a notice only for the
    signal.
    """
    number = code - _SIGNALLED
    is_signal = 0 < number < signal.NSIG and (session.stderr_lines or number in _SILENT_SIGNALS)
    return -number if is_signal else code
