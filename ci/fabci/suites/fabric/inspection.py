"""Looks at each host on its own: its device, port, MTU and limit on locked memory."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fabci.builds.build_hosts import RemoteBuildHost
from fabci.builds.builder import build_project
from fabci.config.settings import Settings
from fabci.context.context import Context
from fabci.execution.host import on_each
from fabci.execution.machine.rdma import RdmaPort, rdma_ports, verbs_port
from fabci.execution.machine.view import Machine
from fabci.model import values
from fabci.model.errors import InfrastructureError, MissingPart

PERFTEST = "ib_write_bw"
_PROBE_RECIPE, _PROBE = "tcp-probe", "bin/tcp_probe"
_LOCKED_MEMORY_FOR_RDMA = "1G"
_MOST_NAMED = 3


@dataclass
class HostState:
    """What is known about one host."""

    name: str
    faults: list[str] = field(default_factory=list)
    """Why it is bad. A host that has a fault takes part in no measurement."""
    ports: Sequence[RdmaPort] = ()
    port: RdmaPort | None = None
    """The port to measure, on RDMA."""
    tcp_probe: Path | None = None
    """The program that measures its links, on tcp."""
    interface: str | None = None
    mtu: int | None = None
    """The MTU of the interface."""
    port_mtu: int | None = None
    """The active MTU of the RDMA port, if the host has ibv_devinfo to tell it."""
    locked_memory: float | None = None
    """The bytes that a command which fabci starts there may lock."""

    def __str__(self) -> str:
        port = self.port
        facts = [
            port and f"{port.name} is {port.state}",
            port and " at ".join(filter(None, [port.link_layer, port.rate])),
            self.port_mtu and f"port MTU {self.port_mtu}",
            self.mtu and f"{self.interface} with MTU {self.mtu}",
            not (self.mtu or self.port_mtu) and "MTU unknown",
            self.locked_memory is not None and f"locked memory {_size(self.locked_memory)}",
        ]
        return ", ".join(fact for fact in facts if fact)


def inspect_hosts(context: Context, names: Sequence[str]) -> tuple[list[HostState], str]:
    """Return the state of each host, and the transport to measure: "rdma" or "tcp"."""
    settings, problems = context.settings, context.hosts.wait_for_all(0)
    hosts = [HostState(name, [str(problems[name])] if problems[name] else []) for name in names]

    def on_good_hosts(step: Callable[[Context, HostState], None]) -> None:
        def run_and_note_faults(host: HostState) -> None:
            try:
                step(context, host)
                context.hosts.reached(host.name).check()
            except InfrastructureError as problem:
                host.faults.append(str(problem))

        on_each([host for host in hosts if not host.faults], run_and_note_faults)

    on_good_hosts(_read_limit_and_ports)
    transport: str = settings.fabric.transport
    if transport == "auto":
        is_asked_for = settings.fabric.device or settings.fabric.port
        has_rdma = any(_has_rc(port) for host in hosts for port in host.ports)
        transport = "rdma" if is_asked_for or has_rdma else "tcp"
    if transport == "rdma":
        on_good_hosts(_prepare_for_rdma)
    else:
        _build_tcp_probe(context, hosts, on_good_hosts)
    compare_mtus(hosts)
    check_locked_memory(hosts, settings, transport)
    return hosts, transport


def _has_rc(port: RdmaPort) -> bool:
    """Tell whether a port has RC, by its link layer. EFA and usNIC, which lack it, show others."""
    return port.link_layer in ("InfiniBand", "Ethernet")


def _machine(context: Context, host: HostState) -> Machine:
    return Machine(host=context.hosts.reached(host.name))


def _read_limit_and_ports(context: Context, host: HostState) -> None:
    machine = _machine(context, host)
    if found := re.search(r"(?m)^Max locked memory +(\w+)", machine.read("proc/self/limits")):
        host.locked_memory = int(found[1]) if found[1].isdecimal() else math.inf
    if context.settings.fabric.transport != "tcp":
        host.ports = rdma_ports(machine)


def _prepare_for_rdma(context: Context, host: HostState) -> None:
    options, instead = context.settings.fabric, "give --transport tcp to check TCP instead"
    if not host.ports:
        raise MissingPart(f"{host.name} has no RDMA device. Load its driver, or {instead}")
    host.port = verbs_port(
        host.ports,
        host.name,
        device=options.device,
        number=options.port,
        interface=context.settings.ssh.interface,
        address=context.hosts.reached(host.name).address,
    )
    if not _has_rc(host.port):
        raise MissingPart(f"{host.port.device} on {host.name} has no RC transport, so {instead}")
    machine, port = _machine(context, host), host.port
    host.interface, host.mtu = port.interface, port.mtu
    described = machine.check_output("ibv_devinfo", "-d", port.device, "-i", str(port.number))
    if found := re.search(r"active_mtu:\s*(\d+)", described or ""):  # sysfs does not have it
        host.port_mtu = int(found[1])
    if not machine.has_program(PERFTEST):
        raise MissingPart(f"{host.name} has no {PERFTEST}. Install perftest, or {instead}")


def _build_tcp_probe(
    context: Context,
    hosts: Sequence[HostState],
    on_good_hosts: Callable[[Callable[[Context, HostState], None]], None],
) -> None:
    """Copy the probe to each host, and run it there to find the host's interface and MTU.

    The probe is built on this machine, so that hosts seldom need a compiler. If a host cannot run
    that build, the probe is built again on one host of its platform.
    """
    if all(host.faults for host in hosts):
        return
    local = build_project(context, _PROBE_RECIPE).prefix
    on_good_hosts(lambda context, host: _try_tcp_probe(context, host, local))
    builds: dict[str, Path] = {}
    for host in (host for host in hosts if not (host.faults or host.tcp_probe)):
        remote = context.hosts.reached(host.name)
        try:
            if (platform := remote.facts.platform) not in builds:
                build_host = RemoteBuildHost(context, remote)
                builds[platform] = build_project(context, _PROBE_RECIPE, build_host).prefix
            _try_tcp_probe(context, host, builds[platform])
            if not host.tcp_probe:
                raise MissingPart(
                    f"{host.name} cannot run fabci's tcp_probe for the address {remote.address}. "
                    "Check that address, and that ssh.scratch allows programs to run"
                )
        except InfrastructureError as problem:
            host.faults.append(str(problem))


def _try_tcp_probe(context: Context, host: HostState, prefix: Path) -> None:
    remote = context.hosts.reached(host.name)
    context.hosts.subset([host.name]).provide(prefix, builds={remote.facts.platform: prefix})
    if (answer := remote.check_output(prefix / _PROBE, "interface", remote.address)) is None:
        return
    host.tcp_probe = prefix / _PROBE
    if answer:  # behind NAT, no interface has the address
        host.interface, state, mtu = answer.split()
        host.mtu = int(mtu)
        if state != "up":
            host.faults.append(f"the interface {host.interface} of {host.name} is down")


def compare_mtus(hosts: Sequence[HostState]) -> None:
    """Give a fault to each host whose interface, or else whose RDMA port, has an unusual MTU."""
    of_interfaces = _unusual({host.name: host.mtu for host in hosts if host.mtu})
    of_ports = _unusual({host.name: host.port_mtu for host in hosts if host.port_mtu})
    for host in hosts:
        if host.name in of_interfaces:
            host.faults.append(f"the MTU of {host.interface} is {of_interfaces[host.name]}")
        elif host.name in of_ports:
            host.faults.append(f"the active MTU of the RDMA port is {of_ports[host.name]}")


def _unusual(mtus: Mapping[str, int]) -> dict[str, str]:
    """Describe each host's MTU that is not the commonest. In a tie, the largest is right."""
    counts = Counter(mtus.values())
    usual = max(counts, key=lambda mtu: (counts[mtu], mtu), default=None)
    others = [name for name, mtu in mtus.items() if mtu == usual]
    named = ", ".join(others) if len(others) <= _MOST_NAMED else f"{len(others)} other hosts"
    return {
        name: f"{mtu} on {name}, but {usual} on {named}"
        for name, mtu in mtus.items()
        if mtu != usual
    }


def check_locked_memory(hosts: Sequence[HostState], settings: Settings, transport: str) -> None:
    """Give a fault to each host that may lock too little. RDMA locks the memory it registers."""
    default = _LOCKED_MEMORY_FOR_RDMA if transport == "rdma" else None
    if not (least := settings.fabric.min_locked_memory or default):
        return
    for host in hosts:
        if host.locked_memory is None and not host.faults:
            host.faults.append(f"cannot read the limit on locked memory of {host.name}")
        elif host.locked_memory is not None and host.locked_memory < values.size(least):
            host.faults.append(
                f"{host.name} may lock only {_size(host.locked_memory)} of memory (ulimit -l), "
                f"and {least} is needed. Raise memlock in /etc/security/limits.conf, or lower "
                "--min-locked-memory"
            )


def _size(size: float) -> str:
    if size == math.inf:
        return "unlimited"
    return f"{size / (1 << 20):.0f} MiB" if size >= 1 << 20 else f"{size / 1024:.0f} KiB"
