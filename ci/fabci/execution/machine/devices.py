"""Finds a machine's hardware: fabric adapters, GPUs with their CUDA stack, and IP interfaces."""

import contextlib
import functools
import re
import socket
from dataclasses import dataclass, field

from fabci.execution.machine import modules
from fabci.execution.machine.rdma import RdmaPort, parse_ip_addr, rdma_ports
from fabci.execution.machine.view import Machine
from fabci.model.errors import InfrastructureError, MissingPart

_RDMA = ("an RDMA device", "sys/class/infiniband/*")
_OMNI_PATH = ("an Omni-Path adapter", "dev/hfi1*")
# psm3 and ucx can run over plain TCP, so they are not listed.
PROVIDER_DEVICES = {
    "verbs": _RDMA,
    "efa": ("an Elastic Fabric Adapter", "sys/bus/pci/drivers/efa/*:*"),
    "psm2": _OMNI_PATH,
    "opx": _OMNI_PATH,
    "cxi": ("a Slingshot adapter", "dev/cxi*"),
    "usnic": ("a Cisco usNIC", "sys/class/infiniband/usnic*"),
    "lpp": ("a FabreX adapter", "dev/klpp*"),
}
MEMORY_DEVICES = {
    "cuda": ("an NVIDIA GPU", "dev/nvidia[0-9]*"),
    "ze": ("an Intel GPU", "dev/dri/renderD*"),
    "rocr": ("an AMD GPU", "dev/kfd"),
    "neuron": ("an AWS Neuron device", "dev/neuron*"),
    "synapseai": ("a Gaudi accelerator", "dev/accel/accel*"),
}
_PEER_MEMORY = (
    "sys/kernel/mm/memory_peers/nv*",
    "sys/module/nv_peer_mem",
    "sys/module/nvidia_peermem",
)
PORT_STATES = ("ACTIVE", "INIT", "ARMED", "DOWN")
_DEVICES = "sys/class/infiniband"
_NO_GUID = "0000:0000:0000:0000"


def missing_device(name: str, machine: Machine | None = None) -> str | None:
    """Say why the provider or device memory `name` cannot be used, or return None if it can."""
    machine = machine or Machine()
    if need := PROVIDER_DEVICES.get(name) or MEMORY_DEVICES.get(name):
        what, pattern = need
        if not machine.glob(pattern):
            where = f" on {machine.host.name}" if machine.host else ""
            return f"{name} needs {what}, and nothing matches /{pattern}{where}"
    return None


@dataclass(frozen=True)
class Cuda:
    """The state of NVIDIA's driver and toolkit, gdrcopy and peer memory on a machine."""

    missing: str = ""
    """Why CUDA cannot be used. It is empty if it can."""
    gpus: int = 0
    has_gdrcopy: bool = False
    has_peer_memory: bool = False
    env: modules.Changes = field(default_factory=dict)


def find_cuda(cuda_module: str, gdrcopy_module: str, machine: Machine) -> Cuda:
    """Load CUDA and gdrcopy from their modules, or else use what is installed without modules."""
    if not machine.glob("proc/driver/nvidia/version"):
        return Cuda("no NVIDIA driver is loaded")
    env: modules.Changes = {}
    missing = ""
    try:
        env = machine.load(cuda_module)
    except MissingPart as problem:
        missing = "" if machine.has_program("nvcc") else f"nvcc is not on PATH, and {problem}"
    has_gdrcopy = bool(machine.glob("dev/gdrdrv"))
    with contextlib.suppress(MissingPart):
        env, has_gdrcopy = machine.load(gdrcopy_module, env), True
    # With MIG, each GPU is followed by indented lines for its parts.
    listed = (machine.check_output("nvidia-smi", "-L", env=env) or "").splitlines()
    gpus = sum(line.startswith("GPU ") for line in listed)
    has_peer_memory = any(map(machine.glob, _PEER_MEMORY))
    return Cuda(
        missing or ("" if gpus else "nvidia-smi lists no GPU"),
        gpus,
        has_gdrcopy,
        has_peer_memory,
        env,
    )


@dataclass(frozen=True)
class Network:
    """A machine's RDMA devices, IP interfaces and addresses.

    It asks the usual tools. Where one is missing, it reads the files that the tool would have read.
    """

    machine: Machine = field(default_factory=Machine)

    def ib_ports(self, state: str = "ACTIVE") -> list[str]:
        """Return the InfiniBand ports that are in a state, as DEVICE:PORT."""
        return [port for port, its_state in self._port_states.items() if its_state == state]

    def check(self) -> None:
        """Raise if a port is stuck waiting for a subnet manager."""
        if stuck := self.ib_ports("INIT"):
            raise InfrastructureError(
                f"{', '.join(stuck)} in state PORT_INIT: no subnet manager has brought it up"
            )

    def active_interfaces(self) -> list[str]:
        """Return the interfaces that are up and have an IPv4 address, apart from loopback."""
        return [
            name for name, (is_up, addresses) in self._interfaces.items() if is_up and addresses
        ]

    def addresses(self, interface: str) -> list[str] | None:
        """Return an interface's IPv4 addresses, or None if there is no such interface."""
        return self._interfaces[interface][1] if interface in self._interfaces else None

    def rdma_address(self, wanted: str | None = None) -> str | None:
        """The address of the `wanted` RDMA device, or of the first that is up and has one."""
        if not self.machine.glob("dev/infiniband/rdma_cm"):
            return None
        for device, interface, is_up in self._rdma_interfaces:
            guid = self.machine.read(f"{_DEVICES}/{device}/node_guid")
            is_usable = is_up and guid != _NO_GUID and wanted in (None, device)
            if is_usable and (addresses := self.addresses(interface)):
                return addresses[0]
        return None

    def non_rdma_address(self) -> str | None:
        """The address of the first default route's interface that is neither IPoIB nor RoCE."""
        rdma = {interface for _, interface, _ in self._rdma_interfaces}
        if (routes := self.machine.check_output("ip", "route", "show")) is not None:
            defaults = re.findall(r"^default .*?\bdev (\S+)", routes, re.MULTILINE)
        else:
            defaults = re.findall(
                r"^(\S+)\t0{8}\t", self.machine.read("proc/net/route"), re.MULTILINE
            )
        plain = (self.addresses(name) for name in defaults if name not in rdma)
        return next((addresses[0] for addresses in plain if addresses), None)

    @functools.cached_property
    def _ports(self) -> list[RdmaPort]:
        return rdma_ports(self.machine)

    @functools.cached_property
    def _port_states(self) -> dict[str, str]:
        if (listing := self.machine.check_output("ibv_devinfo", "-l")) is None:
            return {port.name: port.state for port in self._ports}
        states = {}
        for device in " ".join(listing.splitlines()[1:]).split():
            summary = self.machine.check_output("ibv_devinfo", "-d", device) or ""
            count = re.search(r"phys_port_cnt:\s*(\d+)", summary)
            for port in range(1, int(count[1]) + 1 if count else 1):
                described = (
                    self.machine.check_output("ibv_devinfo", "-d", device, "-i", str(port)) or ""
                )
                if state := re.search(r"\bPORT_(\w+)", described):
                    states[f"{device}:{port}"] = state[1]
        return states

    @functools.cached_property
    def _interfaces(self) -> dict[str, tuple[bool, list[str]]]:
        if (text := self.machine.check_output("ip", "addr")) is None:
            if host := self.machine.host:
                raise InfrastructureError(
                    f"cannot list the interfaces of {host.name}: it has no ip"
                )
            import psutil  # slow to import, and most machines have ip

            return {
                name: (
                    self.machine.read(f"sys/class/net/{name}/operstate") == "up",
                    [one.address for one in addresses if one.family == socket.AF_INET],
                )
                for name, addresses in psutil.net_if_addrs().items()
            }
        return parse_ip_addr(text)

    @functools.cached_property
    def _rdma_interfaces(self) -> list[tuple[str, str, bool]]:
        """Each RDMA device with its IP interface, and whether that is up."""
        if (text := self.machine.check_output("ibdev2netdev")) is None:
            return [
                (port.device, interface.name, port.is_active and interface.is_up)
                for port in self._ports
                for interface in port.interfaces
            ]
        rows = re.findall(r"^(\S+) port \d+ ==> (\S+) \((\w+)\)", text, re.MULTILINE)
        return [(device, interface, state == "Up") for device, interface, state in rows]
