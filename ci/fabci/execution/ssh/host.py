"""The implementation of `Host` for a remote machine, including backtraces by its own gdb."""

import contextlib
import dataclasses
import fnmatch
import io
import itertools
import math
import os
import re
import tempfile
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from fabci.config.settings import Ssh
from fabci.execution.backtraces import DUMP_STATUSES, GDB, without_gdb_noise
from fabci.execution.host import Host, HostFacts, RunningProcess
from fabci.execution.ledger import RemoteRun
from fabci.execution.ssh import shell
from fabci.execution.ssh.connection import SshConnection, SshSession
from fabci.execution.ssh.process import RemoteProcess
from fabci.execution.supervisor import Supervisor
from fabci.model import values
from fabci.model.commands import Command
from fabci.model.debug_log import logger
from fabci.model.errors import HostError

_HEARTBEATS = 4
"""How many heartbeats fabci sends within the time after which a host counts as lost."""
_OUTPUT_START = b"\n" + shell.TOKEN.encode() + b"\n"
_SHORT_COMMAND_TIMEOUT = 60.0
_serial = itertools.count(1)
_CORE_GUARD = 'if [ -e core ]; then ulimit -c 0; else ulimit -c "$(ulimit -Hc)"; fi'
"""Shell code that allows core dumps, unless one would overwrite a file."""
_LIST_FILES = r"""for name in *; do [ ! -f "$name" ] || printf '%s\0' "$name"; done"""
_GDB_WRAPPER = ("sh", "-c", 'DEBUGINFOD_URLS= "$@" 2>&1', "sh")
# Only an ELF file can be the core. gdb's output then shows whether it is this process's.
_FIND_CORE = """for name in "core.$1" core; do
    [ -f "$name" ] && [ "$(head -c 4 "$name" | tail -c 3)" = ELF ] && echo "$name" && exit
done"""


@dataclass(frozen=True)
class PipeResult:
    """How a command that was run by `SshHost.pipe` ended."""

    status: int
    error_text: str


class SshHost(Host):
    """A remote host, for the length of a run.

    A control shell runs on it throughout. That shell answers quick queries, and removes the run's
    processes and files when fabci ends or its heartbeats stop.
    """

    def __init__(
        self, supervisor: Supervisor, connection: SshConnection, number: int, options: Ssh
    ) -> None:
        self.name, self.connection = connection.name, connection
        self.directory = Path(options.scratch, f"fabci-{supervisor.run_id}-ssh")
        """The run's directory. It is the same everywhere, as all MPI ranks get one command."""
        self.path_map: dict[Path, Path] = {}
        """For each local path that commands name, the path of its copy on this host."""
        self._supervisor, self._number, self._options = supervisor, number, options
        # Not the controller's own marker: a host may be the controller, reached through sshd.
        self._variable = f"FABCI_RUN_{supervisor.run_id}_{number}"
        self._closed = threading.Event()

    def connect(self, sockets: Path, limit: float) -> None:
        """Connect and start the control shell. After a HostError this can be tried again."""
        connection, ledger = self.connection, self._supervisor.ledger
        marker, directory = f"{self._variable}=", str(self.directory)
        self._entry = RemoteRun.of(
            connection.destination, connection.options, marker, directory, self._number
        )
        keep = shell.script(f"_keep {math.ceil(self._options.timeout)}", **self._entry.variables)
        if connection.outlives_fabci:
            ledger.add(self._entry)
        try:
            self._control = connection.open(sockets / str(self._number), keep, limit)
        except BaseException:
            self._remove_from_ledger()  # a control shell that did start cleans up at end of file
            raise
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def describe(self) -> None:
        """Find out the host's `facts` and `address`."""
        fields = [" ".join(one.split()) for one in self._call("_facts").split("|")]
        hostname, platform, boot, network, cpus, reached_at, uid, taskset, rdma = fields
        self.facts = HostFacts(
            *(hostname, platform, boot, network, values.cpu_list(cpus)),
            is_root=uid == "0",
            can_pin=bool(taskset),
            shows_rdma=bool(rdma),
        )
        self.address = self._test_address(reached_at)

    def begin_close(self) -> None:
        """Tell the host to clean up, without waiting, so that all hosts do that at once."""
        self._closed.set()
        self.connection.expect_end()
        self._control.end_input()

    def close(self) -> None:
        """Wait for the host to clean up. Unless it confirms that, it stays in the ledger."""
        control, signals = self._control, self._supervisor.signals
        self._supervisor.wait_despite_signals(
            lambda: control.is_over or "clean" in control.reported or signals.repeated
        )
        self.connection.close()
        if "clean" in control.reported:
            self._remove_from_ledger()

    def check(self) -> None:
        self.connection.check()

    def ping(self) -> None:
        self._call(":")

    @contextlib.contextmanager
    def start(self, command: Command, log: Path) -> Iterator[RunningProcess]:
        self._supervisor.signals.check()
        command = dataclasses.replace(command, env=self._with_software(command.env))
        self._supervisor.secrets.learn(command.env)
        command = self._supervisor.instrumented.add_to(command, log, self.directory)
        log.parent.mkdir(parents=True, exist_ok=True)
        mark = f"{next(_serial)}."
        cpus = command.cpus if self.facts.can_pin else ()
        argv = dataclasses.replace(command, cpus=cpus, may_dump_core=True).launch_argv
        cores = _CORE_GUARD if command.may_dump_core else "ulimit -c 0"
        with self.scratch() as spare:
            lines = [
                f"_prepare() {{ {self._cd_code(command.cwd, spare)}; {cores}; }}",
                f"_export() {{ {self._exports({**command.env, self._variable: mark})} }}",
                f"_supervise {self._quoted(argv)}",
            ]
            script = shell.script(
                "\n".join(lines),
                path=self.map_paths(command.env.get("PATH") or ""),
                marker=f"{self._variable}={mark}",
                program=self.map_paths(command.argv[0]),
                shm_notes=self.directory / f"shm.{self._number}",
                shm_run=f"FABCI_RUN_{self._supervisor.run_id}",
            )
            logger.info(
                "starting on %s in %s, logging to %s: %s",
                self.name,
                command.cwd or spare,
                log,
                command,
            )
            process = RemoteProcess(
                self._supervisor, self.connection, self._shell, script, log, command.argv[0]
            )
            try:
                with self._supervisor.log_limit.watching(log, process.stop_for_log_size):
                    yield process
            finally:
                self._supervisor.finish_log(log, process.stop())

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """Give the path of a directory, which is created by the first command that runs in it."""
        path = self.new_path()
        try:
            yield path
        finally:
            there = shell.quote(path)
            self._control.send(f"[ ! -e {there} ] || rm -rf {there} >/dev/null 2>&1 &")

    def new_path(self) -> Path:
        """Return an unused path in the run's directory."""
        return self.directory / str(next(_serial))

    @contextlib.contextmanager
    def removing(self, pattern: str) -> Iterator[None]:
        note = shell.quote(self.directory / f"glob.{self._number}.{next(_serial)}")
        self._call(f"echo {shell.quote(pattern)} > {note}")
        try:
            yield
        finally:
            self._control.send(f"_remove_noted {note}")

    def port_is_free(self, port: int) -> bool:
        return not self._call(f"_net {port:04X}")

    def file_state(self, path: Path) -> object:
        return self._call(f"stat -Lc '%i %y' -- {self._quoted([path])} 2>/dev/null") or None

    def listens(self, process: RunningProcess, ports: Collection[int] | None) -> bool:
        assert isinstance(process, RemoteProcess)
        return process.listens(ports)

    def rdma_resources(self, process: RunningProcess, kinds: Sequence[str]) -> str:
        assert isinstance(process, RemoteProcess)
        return process.rdma_resources(kinds)

    def backtrace(
        self, process: RunningProcess, cwd: Path, since: float, *, keep_core: bool
    ) -> str:
        assert isinstance(process, RemoteProcess)
        return self._masked(_backtrace(self, process, cwd, keep_core=keep_core))

    def check_output(
        self,
        *argv: str | Path,
        cwd: Path | None = None,
        env: Mapping[str, str | None] | None = None,
        data: bytes = b"",
    ) -> str | None:
        answer = io.BytesIO()
        command = Command(
            list(map(str, argv)), {"LC_ALL": "C", **self._with_software(env or {})}, cwd
        )
        reply = self.pipe(
            command, io.BytesIO(data) if data else None, answer, _SHORT_COMMAND_TIMEOUT
        )
        return None if reply.status else os.fsdecode(answer.getvalue())

    def pipe(
        self, command: Command, source: IO[bytes] | None, sink: IO[bytes], limit: float = math.inf
    ) -> PipeResult:
        """Run a tool such as tar from `source` to `sink`, leaving out what the login prints."""
        cd = self._cd_code(command.cwd, None) if command.cwd else ":"
        context = f"{cd} && {self._exports(command.env)} exec {self._quoted(command.argv)}"
        logger.debug("running on %s: %s", self.name, Command(command.argv))
        stdin = "" if source else "</dev/null"
        body = f"printf '\\n%s\\n' \"$_token\"; _say started; ({context}) {stdin}; _say status $?"
        with (
            tempfile.TemporaryFile() as output,
            self.connection.session(self._shell, shell.script(body), output) as session,
        ):
            feeder = threading.Thread(target=_feed, args=(session, source), daemon=True)
            feeder.start()
            if not self.connection.wait(lambda: session.is_over, limit):
                logger.warning("%s timed out on %s after %g s", command.argv[0], self.name, limit)
                return PipeResult(1, f"no answer in {limit:g} s")
            if "status" not in session.reported:
                self.connection.mark_lost(session.error_text)
                self.check()
            status = int(session.reported["status"])
            logger.debug("%s ended on %s with exit %d", command.argv[0], self.name, status)
            output.seek(0)
            output.seek(output.read(1 << 20).find(_OUTPUT_START) + len(_OUTPUT_START))
            sink.writelines(iter(lambda: output.read(1 << 20), b""))
            return PipeResult(status, session.error_text)

    def fetch_files(self, directory: Path, here: Path) -> None:
        """Copy the regular files of a directory, if there are any, into a local one."""
        listed = self.check_output("sh", "-c", _LIST_FILES, cwd=directory) or ""
        for name in (Path(name).name for name in listed.split("\0") if name):
            here.mkdir(parents=True, exist_ok=True)
            with (here / name).open("wb") as copy:
                self.pipe(Command(["cat", f"./{name}"], cwd=directory), None, copy)

    def map_paths(self, text: str | Path) -> str:
        """Replace the local paths in a text by those of their copies on this host."""
        if not self.path_map:
            return str(text)
        places = {str(here): str(there) for here, there in self.path_map.items()}
        either = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))
        whole = rf"(?:(?<![\w./+~-])|(?<=-[IL]))(?:{either})(?![\w.+-])"
        return re.sub(whole, lambda found: places[found[0]], str(text))

    @property
    def _shell(self) -> str:
        """The only command that the login shell gets, in syntax that every shell accepts."""
        return f"exec env {self._variable}=shell. sh"

    def _remove_from_ledger(self) -> None:
        if self.connection.outlives_fabci:
            self._supervisor.ledger.remove(self._entry)

    def _masked(self, text: str) -> str:
        return self._supervisor.secrets.mask_log(text)

    def _quoted(self, argv: Collection[str | Path]) -> str:
        return shell.join(map(self.map_paths, argv))

    def _exports(self, env: Mapping[str, str | None]) -> str:
        patterns = self._options.forward
        forwarded = {
            name: value
            for name, value in os.environ.items()
            if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
        }
        every = {**forwarded, **env}
        return shell.exports(
            {name: value and self.map_paths(value) for name, value in every.items()}
        )

    def _cd_code(self, cwd: Path | None, spare: Path | None) -> str:
        """Return shell code that enters `cwd`, or else `spare` if the host does not have `cwd`."""
        place = Path(self.map_paths(cwd)) if cwd else spare
        there = shell.quote(place)
        if place and self.directory in place.parents:
            return f"{{ [ -d {there} ] || mkdir -p {there}; }} && cd {there} || exit"
        instead = f"{{ {self._cd_code(spare, None)}; }}" if spare else "exit"
        return f"cd {there} 2>/dev/null || {instead}"

    def _test_address(self, reached_at: str) -> str:
        """Choose the address for test traffic: the configured one, or the one that ssh reached."""
        options = self._options
        if address := options.addresses.get(self.name):
            return address
        if not options.interface:
            return reached_at.removeprefix("::ffff:") or self.facts.hostname
        ip = ["sh", "-c", 'PATH=$PATH:/usr/sbin:/sbin; ip -o addr show dev "$1"', "sh"]
        if found := re.search(
            r"\binet6? ([^\s/]+)", self.check_output(*ip, options.interface) or ""
        ):
            return found[1]
        raise HostError(f"the host {self.name} has no address on {options.interface}")

    def _call(self, request: str) -> str:
        """Run shell code in the control shell, and return what it prints."""
        answer = self._control.call(request, self.connection.wait)
        if answer is None:
            self.connection.mark_lost(self._control.error_text)
            self.check()
        return answer or ""

    def _send_heartbeats(self) -> None:
        while not self._closed.wait(self._options.timeout / _HEARTBEATS):
            self._control.send("_beat")


def _feed(session: SshSession, source: IO[bytes] | None) -> None:
    if source:
        session.stream(source)
    session.end_input()


def _backtrace(host: SshHost, process: RemoteProcess, cwd: Path, *, keep_core: bool) -> str:
    if not process.exit or process.exit.status not in DUMP_STATUSES:
        return ""
    core = (
        host.check_output("sh", "-c", _FIND_CORE, "sh", str(process.pid), cwd=cwd) or ""
    ).strip()
    if not core:
        return f"No backtrace: no core file on {host.name}."
    # A launcher or libtool's script may have executed another program, so ask the core which.
    vector = (
        host.check_output("gdb", "-batch", "-nx", "-ex", "info auxv", "-c", core, cwd=cwd) or ""
    )
    program = re.search(r'AT_EXECFN .*? "([^"\\]+)"$', vector, re.MULTILINE)
    text = host.check_output(
        *_GDB_WRAPPER, *GDB, program[1] if program else process.program, core, cwd=cwd
    )
    if text and f"LWP {process.pid}" not in text:
        return f"No backtrace: a core file would have overwritten {core} on {host.name}."
    note = ""
    if keep_core or not text:
        kept = process.log.with_suffix(".core")
        with kept.open("wb") as copy:
            host.pipe(Command(["cat", core], cwd=cwd), None, copy)
        note = f"\nThe core file is {kept}"
    if text or host.directory in cwd.parents:
        host.check_output("rm", "-f", core, cwd=cwd)
    return (without_gdb_noise(text) if text else f"No backtrace: gdb failed on {host.name}.") + note
