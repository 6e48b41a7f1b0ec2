"""RDMA devices, IP interfaces and their addresses."""

import functools
import re
import socket
from dataclasses import dataclass, field

import psutil

from fabci.execution.machine.view import Machine
from fabci.model.errors import InfrastructureError

PORT_STATES = ("ACTIVE", "INIT", "ARMED", "DOWN")
_DEVICES = "sys/class/infiniband"
_NO_GUID = "0000:0000:0000:0000"


@dataclass(frozen=True)
class Network:
    """Asks the usual tools. Where one is missing, it reads what the tool would have read."""

    machine: Machine = field(default_factory=Machine)

    def ib_ports(self, state: str = "ACTIVE") -> list[str]:
        """As DEVICE:PORT."""
        return [port for port, its_state in self._port_states.items() if its_state == state]

    def check(self) -> None:
        if stuck := self.ib_ports("INIT"):
            raise InfrastructureError(
                f"{', '.join(stuck)} in state PORT_INIT: no subnet manager has brought it up"
            )

    def active_interfaces(self) -> list[str]:
        """Those that are up and have an IPv4 address. Loopback does not count as up."""
        return [
            name for name, (is_up, addresses) in self._interfaces.items() if is_up and addresses
        ]

    def addresses(self, interface: str) -> list[str] | None:
        """Its IPv4 addresses. None if there is no such interface."""
        return self._interfaces[interface][1] if interface in self._interfaces else None

    def rdma_address(self) -> str | None:
        """The address of the first RDMA device that is up and has one."""
        if not self.machine.glob("dev/infiniband/rdma_cm"):
            return None
        for device, interface, is_up in self._rdma_interfaces:
            guid = self.machine.read(f"{_DEVICES}/{device}/node_guid")
            if is_up and guid != _NO_GUID and (addresses := self.addresses(interface)):
                return addresses[0]
        return None

    def non_rdma_address(self) -> str | None:
        """The address of the first default route's interface that is neither IPoIB nor RoCE."""
        rdma = {interface for _, interface, _ in self._rdma_interfaces}
        if (routes := self.machine.ask("ip", "route", "show")) is not None:
            defaults = re.findall(r"^default .*?\bdev (\S+)", routes, re.MULTILINE)
        else:
            defaults = re.findall(
                r"^(\S+)\t0{8}\t", self.machine.read("proc/net/route"), re.MULTILINE
            )
        plain = (self.addresses(name) for name in defaults if name not in rdma)
        return next((addresses[0] for addresses in plain if addresses), None)

    @functools.cached_property
    def _port_states(self) -> dict[str, str]:
        if (listing := self.machine.ask("ibv_devinfo", "-l")) is None:
            files = self.machine.glob(f"{_DEVICES}/*/ports/*/state")
            return {
                f"{f.parts[-4]}:{f.parts[-2]}": self.machine.read(f).rpartition(" ")[2]
                for f in files
            }
        states = {}
        for device in " ".join(listing.splitlines()[1:]).split():
            summary = self.machine.ask("ibv_devinfo", "-d", device) or ""
            count = re.search(r"phys_port_cnt:\s*(\d+)", summary)
            for port in range(1, int(count[1]) + 1 if count else 1):
                described = self.machine.ask("ibv_devinfo", "-d", device, "-i", str(port)) or ""
                if state := re.search(r"\bPORT_(\w+)", described):
                    states[f"{device}:{port}"] = state[1]
        return states

    @functools.cached_property
    def _interfaces(self) -> dict[str, tuple[bool, list[str]]]:
        if (text := self.machine.ask("ip", "addr")) is None:
            if host := self.machine.host:
                raise InfrastructureError(
                    f"cannot list the interfaces of {host.name}: it has no ip"
                )
            return {
                name: (
                    self.machine.read(f"sys/class/net/{name}/operstate") == "up",
                    [one.address for one in addresses if one.family == socket.AF_INET],
                )
                for name, addresses in psutil.net_if_addrs().items()
            }
        blocks = re.findall(r"^\d+: ([^\s:@]+)(.*)((?:\n[ \t].*)*)", text, re.MULTILINE)
        return {
            name: ("state UP" in heading, re.findall(r"\binet ([\d.]+)", body))
            for name, heading, body in blocks
        }

    @functools.cached_property
    def _rdma_interfaces(self) -> list[tuple[str, str, bool]]:
        """Each RDMA device with its IP interface, and whether that is up."""
        if (text := self.machine.ask("ibdev2netdev")) is None:
            found = self.machine.glob(f"{_DEVICES}/*/device/net/*")
            return [
                (p.parts[-4], p.name, self.machine.read(p / "operstate") == "up") for p in found
            ]
        rows = re.findall(r"^(\S+) port \d+ ==> (\S+) \((\w+)\)", text, re.MULTILINE)
        return [(device, interface, state == "Up") for device, interface, state in rows]
