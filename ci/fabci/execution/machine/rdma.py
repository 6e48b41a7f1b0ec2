"""Reads a machine's RDMA ports from sysfs, and chooses the one that tests should use.

`rdma_ports` costs one round trip to an SSH host, and needs nothing there but a POSIX shell.
"""

import dataclasses
import ipaddress
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fabci.execution.machine.view import Machine
from fabci.model.errors import InfrastructureError, MissingPart, UsageError

_IP_OUTPUT = "== addresses =="
# Prints "PATH VALUE" for each file below /sys/class, and then the IP addresses, which sysfs lacks.
# Most entries of a GID table are unused, and reading the interface of such an entry fails.
_SCRIPT = f"""
show() {{
    for file; do
        value=
        read -r value <"$file"
        [ -z "$value" ] || printf '%s %s\\n' "$file" "$value"
    done
    [ -n "$value" ]
}}
describe() {{ show "net/$1/mtu" "net/$1/operstate" "net/$1/dev_port" "net/$1/dev_id"; }}
exec 2>/dev/null
cd "$1/sys/class" && [ -d infiniband ] || exit 0
for device in infiniband/*; do
    show "$device/parent" && describe "$value"
    for net in "$device"/device/net/*; do
        [ -e "$net" ] && printf '%s\\n' "$net" && describe "${{net##*/}}"
    done
    for port in "$device"/ports/*; do
        show "$port/state" "$port/link_layer" "$port/rate" "$port"/counters/* "$port"/hw_counters/*
        for entry in "$port"/gid_attrs/ndevs/*; do
            show "$entry" || continue
            describe "$value"
            show "$port/gids/${{entry##*/}}" "$port/gid_attrs/types/${{entry##*/}}"
        done
    done
done
echo '{_IP_OUTPUT}'
PATH=$PATH:/usr/sbin:/sbin
ip addr || while IFS= read -r line; do printf '%s\\n' "$line"; done <"$1/proc/net/fib_trie"
while IFS= read -r line; do printf '%s\\n' "$line"; done <"$1/proc/net/route"
exit 0
"""
# The names of the packet counters: the InfiniBand standard's, Soft-RoCE's and EFA's.
_SENT = ("port_xmit_packets", "sent_pkts", "tx_pkts")


class NoActivePort(MissingPart):
    """A machine has no active RDMA port, or none that the user's flags allow."""


class NoFabricAddress(MissingPart):
    """A machine has active RDMA ports, but none of them has an IPv4 address."""


class SeveralPorts(UsageError):
    """A machine has several suitable RDMA ports, so the user has to choose."""


@dataclass(frozen=True)
class PortInterface:
    """A network interface of an RDMA port: Ethernet for RoCE and iWARP, or IPoIB."""

    name: str
    is_up: bool
    mtu: int | None
    addresses: Sequence[str] = ()
    """Its IPv4 addresses."""
    gid_indexes: Mapping[str, int] = field(default_factory=dict)
    """The index of the RoCE v2 GID of each address. It is empty on other kinds of fabric."""


@dataclass(frozen=True)
class RdmaPort:
    """One port of an RDMA device.

    `interface`, `mtu`, `address` and `gid_index` describe the first of its `interfaces`, and are
    None where there is no such thing. An EFA, for one, has no interface.
    """

    device: str
    number: int
    state: str
    """ACTIVE, INIT, ARMED or DOWN."""
    link_layer: str = ""
    """InfiniBand or Ethernet. An EFA says Unknown."""
    rate: str = ""
    """As the kernel prints it, such as `100 Gb/sec (4X EDR)`."""
    interfaces: Sequence[PortInterface] = ()
    """Interfaces with an address come first. VLANs and IPoIB partitions give a port several."""
    counters: Mapping[str, int] = field(default_factory=dict)
    """The files of `counters/` and `hw_counters/`, by name. They count every process's traffic."""
    is_software: bool = False
    """Soft-RoCE or Soft-iWARP, which are far slower than an adapter."""

    @property
    def name(self) -> str:
        """DEVICE:PORT, as UCX spells it."""
        return f"{self.device}:{self.number}"

    @property
    def is_active(self) -> bool:
        return self.state == "ACTIVE"

    @property
    def interface(self) -> str | None:
        return self.interfaces[0].name if self.interfaces else None

    @property
    def mtu(self) -> int | None:
        """The interface's MTU. sysfs does not show the port's own, which RoCE derives from it."""
        return self.interfaces[0].mtu if self.interfaces else None

    @property
    def address(self) -> str | None:
        return next(iter(self.interfaces[0].addresses), None) if self.interfaces else None

    @property
    def gid_index(self) -> int | None:
        """The index of the RoCE v2 GID of `address`, as perftest's -x takes it."""
        return self.interfaces[0].gid_indexes.get(self.address) if self.address else None

    @property
    def packets_sent(self) -> int | None:
        """None if the driver does not count them."""
        return next((self.counters[name] for name in _SENT if name in self.counters), None)


def rdma_ports(machine: Machine) -> list[RdmaPort]:
    """Return all RDMA ports of a machine, whatever their state, ordered by device and number."""
    output = machine.check_output("/bin/sh", "-c", _SCRIPT, "sh", str(machine.root))
    if output is None:
        raise InfrastructureError(f"cannot read the RDMA ports of {_name(machine)} from sysfs")
    listing, _, network = output.partition(f"{_IP_OUTPUT}\n")
    files = dict(line.partition(" ")[::2] for line in listing.splitlines())
    addresses = {name: its for name, (_, its) in parse_ip_addr(network).items()}
    sysfs = _Sysfs(files, addresses or _addresses_from_routes(network))
    found = (re.fullmatch(r"infiniband/([^/]+)/ports/(\d+)/state", path) for path in files)
    return [sysfs.port(*port) for port in sorted((one[1], int(one[2])) for one in found if one)]


def fabric_port(
    machine: Machine, interface: str | None = None, address: str | None = None
) -> RdmaPort:
    """Return the active port that tests on a machine should use. Its `address` is never None.

    `interface` is the user's `--interface`, and only a port with that interface will do. `address`
    settles a choice if one of the ports has it: pass `Host.address`, which is the address that the
    user configured or that ssh reached. Raises NoActivePort, NoFabricAddress or SeveralPorts.
    """
    return _choose_port(rdma_ports(machine), _name(machine), interface, address)


def _choose_port(
    ports: Sequence[RdmaPort], where: str, interface: str | None = None, address: str | None = None
) -> RdmaPort:
    """Choose from `ports` by the rules of `fabric_port`. `where` names the machine in errors."""
    if not (active := [port for port in ports if port.is_active]):
        states = ", ".join(f"{port.name} is {port.state}" for port in ports)
        advice = ". Check the cable, the interface and the subnet manager" if ports else ""
        raise NoActivePort(f"{where} has no active RDMA port: {states or 'no device'}{advice}")
    choices = [
        dataclasses.replace(port, interfaces=[one])
        for port in active
        for one in port.interfaces
        if one.is_up and one.addresses
    ]
    if not choices:
        named = ", ".join(f"{port.name} ({port.interface or 'no interface'})" for port in active)
        raise NoFabricAddress(
            f"no active RDMA port of {where} has an IPv4 address on an interface that is up: "
            f"{named}. Give the interface an address, which on InfiniBand needs IPoIB"
        )
    listed = ", ".join(f"{port.interface} ({port.name}, {port.address})" for port in choices)
    if interface and not (choices := [port for port in choices if port.interface == interface]):
        raise NoActivePort(
            f"{interface} is not the interface of an active RDMA port of {where}. "
            f"Give --interface one of: {listed}"
        )
    for port in choices:
        if address and address in (own := port.interfaces[0]).addresses:
            narrowed = dataclasses.replace(own, addresses=[address])
            return dataclasses.replace(port, interfaces=[narrowed])
    # Devices that share an interface, as Soft-RoCE and an adapter can, have the same address.
    if len({port.interface for port in choices}) > 1:
        raise SeveralPorts(
            f"{where} has several active RDMA ports: {listed}. "
            f"Choose one, as in --interface {choices[0].interface}"
        )
    return choices[0]


def verbs_port(
    ports: Sequence[RdmaPort],
    where: str,
    *,
    device: str | None = None,
    number: int | None = None,
    interface: str | None = None,
    address: str | None = None,
) -> RdmaPort:
    """Choose as `fabric_port` does, for a program that is given a device and needs no IP address.

    `device` and `number` are the user's `--device` and `--port`.
    """
    named = [one for one in ports if device in (None, one.device) and number in (None, one.number)]
    if ports and not named:
        wanted = f"{device or ''}{f' with port {number}' if number else ''}".lstrip()
        listed = ", ".join(port.name for port in ports)
        raise NoActivePort(f"{where} has no RDMA device {wanted}. Its ports are {listed}")
    try:
        return _choose_port(named, where, interface, address)
    except SeveralPorts as problem:
        raise SeveralPorts(f"{problem}, or with --device and --port") from None
    except NoFabricAddress:
        first, *others = (port for port in named if port.is_active)
    if others:
        raise SeveralPorts(
            f"{where} has several active RDMA ports: "
            f"{', '.join(port.name for port in (first, *others))}. "
            f"Choose one, as in --device {first.device} --port {first.number}"
        )
    return first


def parse_ip_addr(text: str) -> dict[str, tuple[bool, list[str]]]:
    """Parse the output of `ip addr`: whether each interface is up, and its IPv4 addresses."""
    blocks = re.findall(r"^\d+: ([^\s:@]+)(.*)((?:\n[ \t].*)*)", text, re.MULTILINE)
    return {
        name: ("state UP" in heading, re.findall(r"\binet ([\d.]+)", body))
        for name, heading, body in blocks
    }


def _addresses_from_routes(text: str) -> dict[str, list[str]]:
    """Match the local addresses in /proc/net/fib_trie to the subnets in /proc/net/route.

    This is for a machine without `ip`. It leaves out an address in a subnet of two interfaces.
    """
    routes = re.findall(r"^(\S+)\t(\w{8})\t0{8}\t(?:\w+\t){4}(?!0{8})(\w{8})\t", text, re.MULTILINE)
    found: dict[str, list[str]] = {}
    for address in dict.fromkeys(re.findall(r"-- ([\d.]+)\n\s+/32 host LOCAL", text)):
        number = int.from_bytes(ipaddress.IPv4Address(address).packed, "little")
        owners = {name for name, net, mask in routes if number & int(mask, 16) == int(net, 16)}
        if len(owners) == 1:
            found.setdefault(owners.pop(), []).append(address)
    return found


def _name(machine: Machine) -> str:
    return (machine.host and machine.host.name) or "this machine"


@dataclass(frozen=True)
class _Sysfs:
    """The parsed output of `_SCRIPT`."""

    files: Mapping[str, str]
    """The first line of each file, by its path below /sys/class."""
    addresses: Mapping[str, Sequence[str]]
    """The IPv4 addresses of each interface."""

    def port(self, device: str, number: int) -> RdmaPort:
        path = f"infiniband/{device}/ports/{number}"
        counters = {**self._directory(f"{path}/hw_counters"), **self._directory(f"{path}/counters")}
        counters.pop("lifespan", None)  # a setting, and not a counter
        interfaces = [self._interface(name, path) for name in self._interface_names(device, number)]
        return RdmaPort(
            device,
            number,
            state=self.files[f"{path}/state"].rpartition(" ")[2],
            link_layer=self.files.get(f"{path}/link_layer", ""),
            rate=self.files.get(f"{path}/rate", ""),
            interfaces=sorted(interfaces, key=lambda one: not (one.is_up and one.addresses)),
            counters={name: int(value) for name, value in counters.items() if value.isdecimal()},
            is_software=f"infiniband/{device}/parent" in self.files or device.startswith("siw"),
        )

    def _directory(self, path: str) -> dict[str, str]:
        prefix = f"{path}/"
        return {k.removeprefix(prefix): v for k, v in self.files.items() if k.startswith(prefix)}

    def _interface_names(self, device: str, number: int) -> list[str]:
        """Ask the GID table (RoCE), then a software device's parent, then the PCI device."""
        path = f"infiniband/{device}"
        names = list(self._directory(f"{path}/ports/{number}/gid_attrs/ndevs").values())
        if not names and (parent := self.files.get(f"{path}/parent")):
            names = [parent]
        if not names:
            has_one_port = f"{path}/ports/2/state" not in self.files
            siblings = self._directory(f"{path}/device/net")
            names = [name for name in siblings if has_one_port or self._port_of(name) == number]
        # A container sees the host's devices, but not the interfaces of another network namespace.
        return sorted(name for name in set(names) if f"net/{name}/operstate" in self.files)

    def _port_of(self, interface: str) -> int:
        """Return the number of an interface's port. Old drivers give it in dev_id."""
        index = int(self.files.get(f"net/{interface}/dev_port", "0"))
        return 1 + (index or int(self.files.get(f"net/{interface}/dev_id", "0"), 16))

    def _interface(self, name: str, port: str) -> PortInterface:
        gids = dict(sorted(self._ipv4_gids(name, port), key=lambda gid: gid[1], reverse=True))
        mtu = self.files.get(f"net/{name}/mtu")
        return PortInterface(
            name,
            is_up=self.files[f"net/{name}/operstate"] in ("up", "unknown"),
            mtu=int(mtu) if mtu else None,
            addresses=list(self.addresses.get(name) or sorted(gids, key=gids.__getitem__)),
            gid_indexes=gids,
        )

    def _ipv4_gids(self, interface: str, port: str) -> Iterator[tuple[str, int]]:
        """Yield the IPv4 address and the index of each RoCE v2 GID of an interface that has one."""
        for index, name in self._directory(f"{port}/gid_attrs/ndevs").items():
            if name == interface and self.files.get(f"{port}/gid_attrs/types/{index}") == "RoCE v2":
                gid = ipaddress.IPv6Address(self.files.get(f"{port}/gids/{index}", "::"))
                if gid.ipv4_mapped:
                    yield str(gid.ipv4_mapped), int(index)
