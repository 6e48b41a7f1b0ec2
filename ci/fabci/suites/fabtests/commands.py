"""How fabtests' tests are started: their arguments, and the cores and fixed ports that they need.

Each line of runfabtests.sh's lists becomes a test with the arguments that upstream gives it.
"""

import dataclasses
import errno
import os
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.config.providers import SOFTWARE, Provider
from fabci.config.suites import Fabtests
from fabci.context.context import Context
from fabci.execution.locks import hold_fixed_port
from fabci.logs.formats.fabtests_programs import measurements_of_log
from fabci.model.commands import (
    CLIENT,
    EVERY_CORE,
    LOOPBACK,
    PORT,
    SERVER,
    SPARE_PORT,
    CaseVerdict,
    Command,
    Exit,
    Expect,
    Ready,
    Side,
    Test,
)
from fabci.model.errors import UsageError
from fabci.model.results import Outcome
from fabci.model.text import excerpt
from fabci.suites.fabtests.addressing import own_name_server
from fabci.suites.fabtests.installation import FabtestsInstallation
from fabci.suites.fabtests.lists import NIC_AFFINITY, THREADED, Kind

_NOT_SUPPORTED = {errno.ENODATA: "ENODATA", errno.ENOSYS: "ENOSYS"}
_LOCALHOST = "127.0.0.1"
BUILT_IN_OOB_PORT = 3000
"""Some tests always connect out of band first. Moving that port would change what they test."""
DEFAULT_PORT, UBERTEST_PORT = "fabtests default port", "ubertest"
"""The names of locks on ports, each of which one test on a machine can use at a time."""
MULTINODE_RANKS = 3
SHARED_MEMORY = ("shm", "sm2")
_OVER_SOCKETS = ("tcp", "udp", "sockets", "net")
# The sides' extra arguments, server first. -H registers host memory as device memory is.
_MEMORY_ARGS = {
    "host": ("", ""),
    "h2d": ("-D {device}", "-H"),
    "d2d": ("-D {device}", "-D {device}"),
    "xd2d": ("-D {device} -i 1", "-D {device}"),
}

MULTINODE_PORT = "multinode"
"""The name of the lock on fi_multinode's port, which no flag can change."""
_THREADS = re.compile(r" -n *([1-9]\d*)")
_NIC_AFFINITY_FILE = "/tmp/test_config.conf"
"""fi_nic_affinity_test writes and removes this file, whose path no flag can change."""
_AGAINST_BASELINE = 'nics=$("$1" --test baseline) && exec "$1" --expected "$nics" --test "$2"'
_TOTAL = re.compile(r"^(Success|ENODATA|ENOSYS|EIO|ERROR) *: (\d+)$", re.MULTILINE)


def shared_memory_locks(addresses: Iterable[str]) -> list[str]:
    """Return the names of the locks on the shared memory regions that these addresses name."""
    return [f"shared memory {address}" for address in sorted(addresses)]


@dataclass(frozen=True)
class FabtestsTestBuilder:
    """Makes tests of the lines in runfabtests.sh's lists."""

    installation: FabtestsInstallation
    provider: Provider
    options: Fabtests
    complex_config: Path | None
    hosts: int = 1
    is_remote: bool = False
    of_clients: FabtestsInstallation | None = None
    """Replaces `installation` for every side but the first."""

    def make(self, test_set: str, line: str, kind: Kind) -> Test:
        test = self._make(test_set, line, kind)
        if not self.of_clients:
            return test
        other = dataclasses.replace(self, installation=self.of_clients)._make(test_set, line, kind)
        return dataclasses.replace(test, sides=[test.sides[0], *other.sides[1:]])

    def _make(self, test_set: str, line: str, kind: Kind) -> Test:
        if kind is Kind.NIC_AFFINITY:
            return self._nic_affinity(line)
        if kind.is_one_process:
            return self._single(test_set, line, kind)
        if kind is Kind.UBERTEST:
            return self._ubertest(line)
        if kind is Kind.MULTINODE:
            return self._multinode(line)
        return self._threaded(line) if test_set == THREADED else self._pair(line)

    @property
    def _server(self) -> str:
        return self.options.server_interface or (SERVER if self.is_remote else _LOCALHOST)

    @property
    def _hosts_used(self) -> int:
        """The number of hosts that a test uses. Shared memory providers stay on the first."""
        return 1 if self.provider.core in SHARED_MEMORY else self.hosts

    @property
    def cores_per_side(self) -> int:
        """The sockets provider gets two cores, because its progress threads spin too."""
        return self.options.cores_per_side or (2 if self.provider.core == "sockets" else 1)

    def addresses(self) -> dict[str, str]:
        """Return the values of the placeholders in the unit tests' lines."""
        good = self.options.good_address or self._server
        return {"GOOD_ADDR": good, "SERVER_ADDR": good if self.options.oob else self._server}

    def env(self, own: dict[str, str] | None = None) -> dict[str, str | None]:
        return {**self.installation.env(), **self._huge_pages(), **(own or {}), **self.options.env}

    def _single(self, test_set: str, line: str, kind: Kind) -> Test:
        words = [self.addresses().get(word, word) for word in shlex.split(line)]
        command = self._command(words, "-p", str(self.provider))
        if kind is Kind.NEGATIVE:
            side = Side("test", command, Expect(frozenset({errno.ENODATA})))
            return dataclasses.replace(self._test(line, [side]), skip_codes={})
        test = self._test(line, [Side("test", command)])
        if test_set == "regression":  # these open fabtests' default port
            return dataclasses.replace(test, exclusive=[DEFAULT_PORT])
        return test

    def _nic_affinity(self, name: str) -> Test:
        """Return a test that compares verbs' NICs under a policy with those that it has without."""
        program = self.installation.program("fi_nic_affinity_test")
        argv = ["sh", "-c", _AGAINST_BASELINE, "sh", program, name.removeprefix(NIC_AFFINITY)]
        test = self._test(name, [Side("test", Command(argv, self.env()))])
        return dataclasses.replace(test, exclusive=["nic affinity"], leftovers=[_NIC_AFFINITY_FILE])

    def _threaded(self, line: str) -> Test:
        """Return a pair with a core for each thread, so that the threads really run at once."""
        threads = int(found[1]) if (found := _THREADS.search(line)) else EVERY_CORE
        cores = self.options.cores_per_side or threads
        return dataclasses.replace(self._pair(line), cores_per_side=cores)

    def _pair(self, line: str) -> Test:
        words = [*shlex.split(line), "-p", str(self.provider)]
        server_args, client_args = self.side_args()
        if self.options.oob:
            server = self._command(words, *server_args, f"-E={PORT}")
            client = self._command(words, *client_args, f"-E={PORT}", self._server)
            return self._two_sided(line, server, client, Ready([PORT], delay=self._readiness_limit))

        # Shared memory takes addresses as the names of its regions, so each test gets its own.
        by_name = self.provider.core in SHARED_MEMORY
        server_address = self.options.server_interface or (LOOPBACK if by_name else self._server)
        client_address = self.options.client_interface or (
            CLIENT if self._hosts_used > 1 else server_address
        )
        # Only fi_msg_sockets has a client that binds a fixed port, which -B moves. verbs would
        # bind a port from -B twice, so there the client keeps the default port, under a lock.
        binds_port = words[0].endswith("msg_sockets")
        uses_default_port = binds_port and self.provider.core == "verbs"
        if binds_port and not uses_default_port:
            client_args += ["-B", SPARE_PORT]
        server = self._command(words, *server_args, "-s", server_address, "-B", PORT)
        client = self._command(
            words, *client_args, "-s", client_address, "-P", PORT, server_address
        )
        region = f"/dev/shm/{server_address}:{PORT}" if by_name else None
        names = {server_address, client_address} if by_name else set()
        return dataclasses.replace(
            self._two_sided(line, server, client, self._ready_in_band(region)),
            fixed_port=BUILT_IN_OOB_PORT,
            exclusive=[
                *shared_memory_locks(names - {LOOPBACK}),
                *[DEFAULT_PORT] * uses_default_port,
            ],
            leftovers=[f"/dev/shm/{LOOPBACK}:*"] if LOOPBACK in names else [],
        )

    def _two_sided(self, line: str, server: Command, client: Command, ready: Ready) -> Test:
        test = self._test(
            line, [Side("server", server), Side("client", client, host=1 % self._hosts_used)]
        )
        return dataclasses.replace(test, ready=ready)

    def _ready_in_band(self, region: str | None) -> Ready:
        """Return the signs of a server that its client reaches through the provider itself."""
        ready = Ready([PORT, str(BUILT_IN_OOB_PORT)], file=region, delay=self._readiness_limit)
        if self.provider.core == "verbs":
            return dataclasses.replace(
                ready, queue_pair=True, delay_if_rdma_is_hidden=self._fixed_delay
            )
        if self.provider.core in (*_OVER_SOCKETS, "shm"):
            return ready
        return dataclasses.replace(ready, delay=self._fixed_delay)

    @property
    def _readiness_limit(self) -> float:
        """Seconds after which the client starts anyway. An unknown server may show no sign."""
        is_quick = self.provider.core in SOFTWARE and self.options.memory == "host"
        return 10.0 if is_quick else self.options.timeout / 2

    @property
    def _fixed_delay(self) -> float:
        """Seconds to give a server whose readiness is not visible. A GPU takes long to set up."""
        return 1.0 if self.options.memory == "host" else 10.0

    def _ubertest(self, line: str) -> Test:
        words = [*shlex.split(line), "-q", PORT, *(["-f"] if self.options.fork else [])]
        words += [f"-E={SPARE_PORT}"] if self.options.oob else []
        server_args, client_args = self.side_args()
        target = ["-P", SPARE_PORT] if not self.options.oob else []
        target += ["-u", str(self.complex_config), self._server]
        quiet = {"FI_LOG_LEVEL": "error"}
        server = self._command(words, *server_args, "-x", env=quiet)
        client = self._command(words, *client_args, *target, env=quiet)
        return dataclasses.replace(
            self._two_sided(line, server, client, Ready([PORT])),
            review=review_ubertest,
            exclusive=[UBERTEST_PORT],  # its configuration may name a port
        )

    def _multinode(self, line: str) -> Test:
        words = [*shlex.split(line), "-n", str(MULTINODE_RANKS), "-p", str(self.provider)]
        command = self._command(words, *self.side_args()[0], "-s", self._server)
        hosts = [rank % self._hosts_used for rank in range(MULTINODE_RANKS)]
        return self._with_options(ranks_test(line, command, hosts, self.options.timeout))

    def side_args(self) -> tuple[list[str], list[str]]:
        """Return the extra arguments of the server and of the client."""
        server, client = (
            args.format(device=self.options.device).split()
            for args in _MEMORY_ARGS[self.options.memory]
        )
        return [*server, *self.options.server_args], [*client, *self.options.client_args]

    def _command(
        self, words: Sequence[str], *arguments: str, env: dict[str, str] | None = None
    ) -> Command:
        argv = [self.installation.program(words[0]), *words[1:], *arguments]
        return Command(argv, self.env({**own_name_server(self.provider), **(env or {})}))

    def _huge_pages(self) -> dict[str, str]:
        """Return the variable that makes malloc use huge pages, where that is safe.

        Many tests spend most of their time faulting in a 1 GiB buffer, 4 KiB at a time. The effect
        is the same as with transparent huge pages set to `always`. Page size matters to devices
        that register memory, so their providers are left as they are.
        """
        software = self.provider.core in SOFTWARE and self.options.memory == "host"
        if self.options.huge_pages and software and "GLIBC_TUNABLES" not in os.environ:
            return {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
        return {}

    def _test(self, line: str, sides: Sequence[Side]) -> Test:
        return self._with_options(Test(line, sides, self.options.timeout))

    def _with_options(self, test: Test) -> Test:
        return dataclasses.replace(
            test,
            skip_codes={} if self.options.strict else _NOT_SUPPORTED,
            measure=measurements_of_log,
            cores_per_side=self.cores_per_side,
            pin=self.options.pin and len(test.sides) > 1,
        )


def ranks_test(name: str, command: Command, hosts: Sequence[int], timeout: float) -> Test:
    """Return a test with one rank for each of `hosts`, which connect without a launcher.

    Rank 0 starts first, and the others once it listens.
    """
    return Test(
        name,
        [Side(f"rank{rank}", command, host=host) for rank, host in enumerate(hosts)],
        timeout,
        Ready(any_socket=True),
        failure_grace=0.0,  # the others would only wait for the one that has failed
        exclusive=[MULTINODE_PORT],
    )


def review_ubertest(client_log: Path, verdict: CaseVerdict) -> CaseVerdict:
    """Judge fi_ubertest by its totals, because it exits 0 even if some of its tests had errors."""
    totals = {name: int(count) for name, count in _TOTAL.findall(excerpt(client_log))}
    if "Success" not in totals:
        if verdict.outcome is Outcome.PASSED:
            return CaseVerdict(Outcome.ERROR, "the client printed no totals")
        return verdict
    counts = ", ".join(f"{name} {count}" for name, count in totals.items() if count)
    broken = totals.get("ERROR", 0) + totals.get("EIO", 0)
    unsupported = totals.get("ENOSYS", 0) + totals.get("ENODATA", 0)
    # A configuration lists what the provider supports, so losing a part of it is a failure.
    if broken or (unsupported and totals["Success"]):
        return CaseVerdict(Outcome.FAILED, f"not all of its tests succeeded: {counts}")
    if verdict.outcome is not Outcome.PASSED:
        return verdict
    if not totals["Success"]:
        return CaseVerdict(Outcome.SKIPPED, "none of its tests ran")
    return CaseVerdict(Outcome.PASSED, counts)


def check_addresses(script: str, options: Fabtests) -> None:
    """Refuse addresses that upstream's scripts would paste into a shell as code."""
    for address in (options.server_interface, options.client_interface, options.good_address):
        if address and not re.fullmatch(r"\w[\w.:%-]*|::[\w.:]*", address):
            raise UsageError(f'{script} would take "{address}" for shell code')


def run_with_cores_and_ports(
    context: Context,
    script: str,
    builder: FabtestsTestBuilder,
    work: Callable[[], Exit],
    client_host: int = 0,
    exclusive: Sequence[str] = (),
    cores_per_side: int = 0,
) -> Exit:
    """Call `work` while holding the cores and the fixed ports that any of the tests may use.

    This is for runfabtests.sh and runfabtests.py, which run all their tests in one process.
    """
    exits = []

    def run(_test: Test, _cpus: Sequence[int]) -> bool:
        with (
            hold_fixed_port(BUILT_IN_OOB_PORT, context.signals, context.hosts[0].port_scope),
            context.console.running(script, announce=True),
        ):
            exits.append(work())
        return True

    whole = Test(
        script,
        [Side("server", Command([])), Side("client", Command([]), host=client_host)],
        builder.options.timeout,
        exclusive=[DEFAULT_PORT, UBERTEST_PORT, MULTINODE_PORT, *exclusive],
        cores_per_side=cores_per_side or builder.cores_per_side,
    )
    if context.pool(builder.options.jobs).run([whole], run):  # only a signal keeps it from starting
        context.signals.check()
    return exits[0]
