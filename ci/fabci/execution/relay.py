"""Stands in for ssh when a test's own program starts commands on hosts, as mpirun does.

Each such command becomes one of the run's: it is supervised, logged, and sent over the run's
connections. So the hosts need no keys to each other, and a daemon cannot outlive the test.

Unlike ssh, the relay gives a command no input, and prints both its streams on standard output once
it has exited. A call to a host that is lost gets no answer, so whoever waits must check the hosts.
"""

import contextlib
import itertools
import math
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fabci.execution.files import file_name
from fabci.execution.host import Host, RunningProcess, take_stacks
from fabci.execution.hosts import Hosts
from fabci.execution.supervisor import CannotStart, Supervisor
from fabci.model.commands import Command
from fabci.model.errors import FabciError, HostError, InfrastructureError, Interrupted, explain

_SSH_FAILED = 255
_POLL = 0.01
_TIMEOUT = re.compile(r"timeout (\d+) (.*)", re.DOTALL)
_TIMED_OUT = 124
_HEAD_START = 2.0
"""A caller that has the same time limit as its command may reach it this many seconds earlier."""
# This script holds the pipe `alive` open, so that its exit is noticed even if it is killed.
_FAKE_SSH = """#!/bin/sh
here=${0%/*} host=
while [ $# -gt 0 ]; do
    case $1 in
    -[BbcDEeFIiJLlmOoPpQRSWw]) [ $# -lt 2 ] || shift ;;
    -*) ;;
    *) [ -z "$host" ] || break; host=$1 ;;
    esac
    shift
done
[ $# -gt 0 ] || { echo "fabci: this ssh needs a host and a command" >&2; exit 255; }
call=$(mktemp -d "$here/XXXXXXXXXX") && mkfifo "$call/status" "$call/alive" || exit 255
exec 3<>"$call/status" 4<>"$call/alive"
printf '%s\\0%s %s' "$RELAY_CALLER" "$host" "$*" >"$call/request" &&
    echo "call ${call##*/}" >"$here/calls" || exit 255
read -r status <&3
cat "$call/output"
exit "${status:-255}"
"""
# A single writer keeps long requests apart. Opening a pipe both ways never blocks.
_LISTEN = """
while read -r verb id; do
    if [ "$verb" = call ]; then
        echo call "$id" $(od -An -v -tx1 "$id/request")
        (exec 3<>"$id/alive" <"$id/alive" 3>&-; cat; echo "gone $id" >calls; rm -rf "$id") &
    else
        echo gone "$id"
    fi
done <>calls
"""
_EVENT = re.compile(r"(call|gone) (\w+)([ 0-9a-f]*)")
_INSTALL = "cat >ssh && chmod +x ssh && mkfifo calls && test -x ssh && type od && type mktemp"
_REFUSING_SSH = """#!/bin/sh
echo "fabci: this ssh works only on the host where the test started" >&2
exit 255
"""
_INSTALL_IF_MISSING = "[ -x ssh ] || { cat >ssh && chmod +x ssh; }"
_ANSWER = 'read -r status && cat >"$1/output" && echo "$status" 1<>"$1/status"'


@dataclass(frozen=True)
class RelayOptions:
    """How the relayed commands are run."""

    env: Mapping[str, str | None] = field(default_factory=dict)
    aliases: Mapping[str, Host] = field(default_factory=dict)
    """Extra names for hosts, which take precedence over their own names and addresses."""
    daemons: bool = True
    """Whether what a command leaves running stays until the relay ends."""
    running: dict[RunningProcess, Host] = field(default_factory=dict)
    """The relay keeps the commands that it has started and not yet stopped in here."""
    on_timeout: Callable[[str, Host, Path, str], None] | None = None
    """With this, the relay itself enforces the limit of a command that starts with `timeout N`.

    It first takes the stacks of all commands of the same test, which the caller of ssh names in the
    variable RELAY_CALLER. It calls this for each, with the test, the host, the log and the stacks.
    """


@contextlib.contextmanager
def relay(
    supervisor: Supervisor,
    hosts: Hosts,
    caller: Host,
    logs: Path,
    options: RelayOptions | None = None,
) -> Iterator[Path]:
    """Give the path of a program on `caller` to use in place of ssh during the block.

    The logs of the relayed commands are named after `logs`.
    """
    with caller.scratch() as directory, supervisor.scratch() as local:
        if (
            caller.check_output("sh", "-c", _INSTALL, cwd=directory, data=_FAKE_SSH.encode())
            is None
        ):
            where = f"{directory.parent.parent} on {caller.name or 'this machine'}"
            setting = "ssh.scratch" if caller.name else "TMPDIR"
            raise InfrastructureError(
                f"cannot run a script that uses od and mktemp in {where}. Set {setting}"
            )
        listen = Command(["sh", "-c", _LISTEN], cwd=directory)
        with caller.start(listen, local / "calls") as listener:
            listener.await_start()
            server = _RelayServer(
                supervisor, hosts, caller, directory, logs, options or RelayOptions()
            )
            thread = threading.Thread(target=server.serve, args=(listener.log,))
            thread.start()
            try:
                yield directory / "ssh"
            finally:
                server.close()
                thread.join()
    if server.problem:
        raise server.problem


@dataclass
class _RelayServer:
    """Reads the calls that the stand-in for ssh makes, and runs each in a thread."""

    supervisor: Supervisor
    hosts: Hosts
    caller: Host
    directory: Path
    logs: Path
    options: RelayOptions
    problem: BaseException | None = None
    _closing: threading.Event = field(default_factory=threading.Event)
    _gone: set[str] = field(default_factory=set)
    _with_ssh: set[Host] = field(default_factory=set)
    _callers: dict[RunningProcess, str] = field(default_factory=dict)
    _timed_out: dict[RunningProcess, threading.Event] = field(default_factory=dict)
    """The commands that are over their time. The event is set once their stacks are taken."""

    def close(self) -> None:
        with self.supervisor.changed:
            self._closing.set()
            self.supervisor.changed.notify_all()

    def serve(self, calls: Path) -> None:
        threads: list[threading.Thread] = []
        numbers, rest = itertools.count(), ""
        with calls.open(encoding="latin-1") as file:
            while not self._closing.wait(_POLL):
                *lines, rest = (rest + file.read()).split("\n")
                for verb, call, text in (e.groups() for e in map(_EVENT.fullmatch, lines) if e):
                    if verb == "gone":
                        self._gone.add(call)
                        continue
                    request = bytes.fromhex(text).decode(errors="surrogateescape")
                    work = threading.Thread(
                        target=self._handle, args=(call, request, next(numbers))
                    )
                    work.start()
                    threads = [*filter(threading.Thread.is_alive, threads), work]
        for thread in threads:
            thread.join()

    def _handle(self, call: str, request: str, number: int) -> None:
        caller, _, request = request.partition("\0")
        destination, _, command = request.partition(" ")
        try:
            self._run_command(call, caller, destination.rpartition("@")[2], command, number)
        except (HostError, Interrupted) as problem:
            self.problem = self.problem or problem
        except (FabciError, OSError) as problem:
            if not isinstance(problem, CannotStart):
                self.problem = self.problem or problem
            with contextlib.suppress(FabciError, Interrupted, OSError):
                self._refuse(call, explain(problem))

    def _run_command(self, call: str, caller: str, name: str, command: str, number: int) -> None:
        known = (h for h in self.hosts if name in (h.address, h.name, h.facts.hostname))
        if not (host := self.options.aliases.get(name) or next(known, None)):
            self._refuse(call, f"{name} is not one of this run's hosts")
            return
        self._provide_ssh(host)
        log = self.logs.with_name(f"{self.logs.name}.{file_name(host.name or name)}.{number}.log")
        limit, began = math.inf, time.monotonic()
        if self.options.on_timeout and (limited := _TIMEOUT.fullmatch(command)):
            limit, command = int(limited[1]) or math.inf, limited[2]
        with (
            host.start(Command(["sh", "-c", command], self.options.env), log) as process,
            self._listed(process, host, caller),
        ):
            host.wait(
                lambda: process.exit or process in self._timed_out or self._is_over(call), limit
            )
            is_overdue = not process.exit and time.monotonic() - began > limit - _HEAD_START
            if is_overdue or process in self._timed_out:
                self._take_stacks(process)
                process.stop()
                self._answer(call, _TIMED_OUT, log.read_bytes())
            elif ended := process.exit:
                if self.options.daemons:
                    process.catch_up()
                else:
                    process.stop()
                status = ended.status if ended.status >= 0 else 128 - ended.status
                self._answer(call, status, log.read_bytes())
                if self.options.daemons:
                    self._closing.wait()
        if not log.stat().st_size:
            log.unlink()

    @contextlib.contextmanager
    def _listed(self, process: RunningProcess, host: Host, caller: str) -> Iterator[None]:
        process.await_start()
        with self.supervisor.changed:
            self.options.running[process], self._callers[process] = host, caller
        try:
            yield
        finally:
            with self.supervisor.changed:
                del self.options.running[process], self._callers[process]

    def _take_stacks(self, process: RunningProcess) -> None:
        """Take the stacks of a command and its peers, or wait while a peer's thread does so."""
        caller, taken = self._callers[process], threading.Event()
        with self.supervisor.changed:
            peers = {
                other: host
                for other, host in self.options.running.items()
                if process not in self._timed_out
                and other not in self._timed_out
                and (other is process or (caller and self._callers[other] == caller))
            }
            self._timed_out |= dict.fromkeys(peers, taken)
        try:
            for peer, stacks in take_stacks(peers).items():
                if stacks and self.options.on_timeout:
                    self.options.on_timeout(caller, peers[peer], peer.log, stacks)
        finally:
            taken.set()
        self._timed_out[process].wait()

    def _provide_ssh(self, host: Host) -> None:
        """Put a program at the path of the caller's ssh on a host that does not share its files.

        Open MPI passes that path on to its daemons, which never run it but abort without it.
        """
        if self.caller.name and host is not self.caller and host not in self._with_ssh:
            script = _REFUSING_SSH.encode()
            host.check_output("sh", "-c", _INSTALL_IF_MISSING, cwd=self.directory, data=script)
            self._with_ssh.add(host)

    def _is_over(self, call: str) -> bool:
        return self._closing.is_set() or call in self._gone

    def _refuse(self, call: str, reason: str) -> None:
        self._answer(call, _SSH_FAILED, f"fabci: {reason}\n".encode(errors="replace"))

    def _answer(self, call: str, status: int, output: bytes) -> None:
        if not self._is_over(call):
            data = b"%d\n" % status + self.supervisor.secrets.mask_bytes(output)
            self.caller.check_output("sh", "-c", _ANSWER, "sh", call, cwd=self.directory, data=data)
