"""Stands in for ssh when a test's own program starts commands on hosts, as mpirun does.

Each such command becomes one of the run's: supervised, logged, and sent over its connections.
So hosts need no keys to each other, and a daemon cannot outlive the test.
"""

import contextlib
import re
import threading
from collections.abc import Iterator
from pathlib import Path

from fabci.execution.files import file_name
from fabci.execution.host import Host
from fabci.execution.hosts import Hosts
from fabci.execution.supervisor import CannotStart, Supervisor
from fabci.model.commands import Command
from fabci.model.errors import FabciError, InfrastructureError, Interrupted

_SSH_FAILED = 255
_POLL = 0.01
_AGENT = """#!/bin/sh
here=${0%/*}
while :; do
    case $1 in
    -[BbcDEeFIiJLlmOoPpQRSWw]) shift 2 ;;
    -*) shift ;;
    *) break ;;
    esac
done
mkfifo "$here/$$.status" && exec 3<>"$here/$$.status" || exit 255
trap 'echo "cancel $$" >"$here/calls"; exit 255' TERM INT HUP
printf '%s' "$*" >"$here/$$.command"
echo "call $$" >"$here/calls"
read -r status <&3
cat "$here/$$.output"
rm -f "$here/$$".*
exit "$status"
"""
_INSTALL = "cat >ssh && chmod +x ssh && mkfifo calls && test -x ssh"
_ANSWER = 'cat >"$1.output" && echo "$2" 1<>"$1.status"'


@contextlib.contextmanager
def relay(supervisor: Supervisor, hosts: Hosts, caller: Host, logs: Path) -> Iterator[Path]:
    """Gives the program to call in place of ssh. The commands' logs are named after `logs`."""
    with caller.scratch() as directory, supervisor.scratch() as local:
        if caller.ask("sh", "-c", _INSTALL, cwd=directory, data=_AGENT.encode()) is None:
            where = f"{directory.parent.parent} on {caller.name or 'this machine'}"
            raise InfrastructureError(f"cannot run a script in {where}. Set ssh.scratch")
        listen = Command(["sh", "-c", "exec cat <>calls"], cwd=directory)
        with caller.start(listen, local / "calls") as listener:
            listener.await_start()
            switchboard = _Switchboard(supervisor, hosts, caller, directory, logs)
            operator = threading.Thread(target=switchboard.serve, args=(listener.log,))
            operator.start()
            try:
                yield directory / "ssh"
            finally:
                switchboard.closing.set()
                operator.join()
    if switchboard.problem:
        raise switchboard.problem


class _Switchboard:
    def __init__(
        self, supervisor: Supervisor, hosts: Hosts, caller: Host, directory: Path, logs: Path
    ) -> None:
        self.closing = threading.Event()
        self.problem: BaseException | None = None
        self._supervisor, self._hosts, self._caller = supervisor, hosts, caller
        self._directory, self._logs = directory, logs
        self._cancelled: set[str] = set()

    def serve(self, calls: Path) -> None:
        threads: list[threading.Thread] = []
        with calls.open("rb") as file:
            rest = b""
            while not self.closing.wait(_POLL):
                *lines, rest = (rest + file.read()).split(b"\n")
                for verb, caller in re.findall(rb"^(call|cancel) (\d+)$", b"\n".join(lines), re.M):
                    if verb == b"cancel":
                        self._cancelled.add(caller.decode())
                        continue
                    self._cancelled.discard(caller.decode())
                    work = threading.Thread(
                        target=self._put_through, args=(caller.decode(), len(threads))
                    )
                    threads.append(work)
                    work.start()
        for thread in threads:
            thread.join()

    def _put_through(self, caller: str, number: int) -> None:
        try:
            request = self._caller.ask("cat", f"{caller}.command", cwd=self._directory) or ""
            name, _, command = request.partition(" ")
            status, output = self._run(name.rpartition("@")[2], command, caller, number)
            if not self.closing.is_set():
                answer = ["sh", "-c", _ANSWER, "sh", caller, str(status)]
                self._caller.ask(*answer, cwd=self._directory, data=output)
        except (FabciError, Interrupted, OSError) as problem:
            self.problem = self.problem or problem

    def _run(self, name: str, command: str, caller: str, number: int) -> tuple[int, bytes]:
        known = (h for h in self._hosts if name in (h.address, h.name, h.facts.hostname))
        if not (host := next(known, None)):
            return _SSH_FAILED, f"fabci: {name} is not one of this run's hosts\n".encode()
        log = self._logs.with_name(f"{self._logs.name}.{file_name(host.name or name)}.{number}.log")
        with host.start(Command(["sh", "-c", command]), log) as process:
            try:
                process.await_start()
            except CannotStart as problem:
                return _SSH_FAILED, f"fabci: {problem}\n".encode()

            def over() -> object:
                return process.exit or self.closing.is_set() or caller in self._cancelled

            host.wait(over, float("inf"))
            ended = process.exit
        output = log.read_bytes()
        if not output:
            log.unlink()
        if not ended:
            return _SSH_FAILED, output
        return ended.status if ended.status >= 0 else 128 - ended.status, output
