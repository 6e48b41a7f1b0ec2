"""How the processes of a fabtests test find each other on an RDMA provider."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from fabci.config.providers import Provider
from fabci.config.suites import Fabtests
from fabci.context.context import Context
from fabci.execution.host import Host, on_each
from fabci.execution.machine.rdma import (
    NoActivePort,
    NoFabricAddress,
    RdmaPort,
    SeveralPorts,
    fabric_port,
)
from fabci.execution.machine.view import Machine
from fabci.model.commands import NAME_SERVER_PORT, PSM_UUID

_CHOOSE_THEIR_OWN_DEVICE = ("psm2", "psm3", "opx", "ucx", "usnic")
"""These work with any address that the hosts can reach, and some even without an RDMA port."""
_VERBS_INTERFACE = "FI_VERBS_IFACE"
_VERBS_DEVICE = "FI_VERBS_DEVICE_NAME"
"""Datagram endpoints, and so rxd, ignore the interface. Without this they use the first device."""
# The first process on a host to open one of these providers starts a name server on a fixed port.
# Other tests would share that name server, and lose it when the first process exits.
_NAME_SERVERS = {
    "psm2": ("FI_PSM2_UUID", PSM_UUID),
    "psm3": ("FI_PSM3_UUID", PSM_UUID),
    "ucx": ("FI_UCX_NS_PORT", NAME_SERVER_PORT),
    "verbs": ("FI_VERBS_DGRAM_NAME_SERVER_PORT", NAME_SERVER_PORT),
}


@dataclass(frozen=True)
class FabricAddresses:
    """Where the hosts are on the fabric."""

    addresses: Sequence[str] = ()
    """One for each host. It is empty if the hosts' usual addresses are to be used."""
    env: Mapping[str, str] = field(default_factory=dict)
    """Makes tests that give the provider no address use the port that the user chose."""


def implied_options(options: Fabtests, provider: Provider) -> Fabtests:
    """Turn on out-of-band addressing for efa, which takes only a GID as an address."""
    return replace(options, oob=True) if provider.core == "efa" else options


def own_name_server(provider: Provider) -> dict[str, str]:
    """Return the variable that gives a test a name server of its own, unless the user set it."""
    name, placeholder = _NAME_SERVERS.get(provider.core, ("", ""))
    return {name: placeholder} if name and name not in os.environ else {}


def with_fabric_addresses(context: Context, provider: Provider, *, has_pairs: bool) -> Fabtests:
    """Return fabtests' options, with the fabric's addresses for those that the user left out."""
    options = context.settings.fabtests
    is_on_one_host = len(set(context.hosts.names)) < 2
    is_addressed = bool(
        options.server_interface and (options.client_interface or options.oob or is_on_one_host)
    )
    if is_addressed and not context.settings.ssh.interface:
        return options
    # rxd uses datagrams, which need no rdma_cm and so no IP address on the port.
    is_needed = has_pairs and not (is_addressed or options.oob) and provider.util != "rxd"
    found = fabric_addresses(context, provider, options.env, is_needed=is_needed)
    options = replace(options, env={**found.env, **options.env})
    if is_addressed or not found.addresses:
        return options
    server, client = found.addresses[0], found.addresses[1 % len(found.addresses)]
    return replace(
        options,
        server_interface=options.server_interface or server,
        client_interface=options.client_interface or client,
    )


def warn_of_hidden_servers(context: Context, provider: Provider) -> None:
    """Warn if fabci cannot see when a server on verbs is ready, and so waits a fixed time."""
    if provider.core != "verbs" or context.settings.fabtests.oob or context.dry_run:
        return
    if not (server := context.hosts[0]).facts.shows_rdma:
        context.console.warn(
            f"{server.name or 'this machine'} cannot run `rdma resource show`, so each server gets "
            "a fixed time to start. Install iproute2 there, or give --oob"
        )


def fabric_addresses(
    context: Context, provider: Provider, env: Mapping[str, str], *, is_needed: bool
) -> FabricAddresses:
    """Find the address of each host's active RDMA port, if the provider uses such a port.

    For verbs, a host with no active port or with several is an error. So is a port without an
    address, if that `is_needed`. `env` holds the user's variables for the tests.
    """
    is_verbs = provider.core == "verbs"
    if not (is_verbs or provider.core in _CHOOSE_THEIR_OWN_DEVICE):
        return FabricAddresses()
    if context.dry_run and context.hosts.names:
        return FabricAddresses()
    ssh, is_remote = context.settings.ssh, bool(context.hosts.names)
    given = env.get(_VERBS_INTERFACE, os.environ.get(_VERBS_INTERFACE)) if is_verbs else None

    def port_of(host: Host) -> RdmaPort | None:
        machine = Machine(host=host if is_remote else None)
        if is_remote and (ssh.interface or host.name in ssh.addresses):
            # The user's address stands even if it is not on the fabric, as it may be with --oob.
            with contextlib.suppress(NoActivePort, NoFabricAddress, SeveralPorts):
                port = fabric_port(machine, ssh.interface, host.address)
                return port if port.address == host.address else None
            return None
        if given and not ssh.interface:
            with contextlib.suppress(NoActivePort):  # libfabric also takes a name's prefix
                return fabric_port(machine, given, host.address)
        return fabric_port(machine, ssh.interface, host.address)

    hosts = list(context.hosts)
    try:
        ports = on_each(hosts, port_of)
    except (NoActivePort, NoFabricAddress, SeveralPorts) as problem:
        if is_verbs and (is_needed or not isinstance(problem, NoFabricAddress)):
            if not context.dry_run:
                raise
            context.console.warn(str(problem))
        return FabricAddresses()
    if first := ports[0]:
        where = f" on {hosts[0].name}" if is_remote else ""
        context.console.note(f"fabric{where}: {first.interface} ({first.name}, {first.address})")
    addresses = [(port and port.address) or h.address for h, port in zip(hosts, ports, strict=True)]
    if is_verbs and ssh.interface and all(ports) and not given:
        chosen, devices = {_VERBS_INTERFACE: ssh.interface}, {p.device for p in ports if p}
        if len(devices) == 1 and _VERBS_DEVICE not in os.environ:
            chosen[_VERBS_DEVICE] = devices.pop()
        return FabricAddresses(addresses, chosen)
    return FabricAddresses(addresses)
