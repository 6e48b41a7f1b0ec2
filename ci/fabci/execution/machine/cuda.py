"""NVIDIA's driver and toolkit, gdrcopy, and peer memory."""

import contextlib
from dataclasses import dataclass, field

from fabci.execution.machine import modules
from fabci.execution.machine.view import Machine
from fabci.model.errors import MissingPart

_PEER_MEMORY = (
    "sys/kernel/mm/memory_peers/nv*",
    "sys/module/nv_peer_mem",
    "sys/module/nvidia_peermem",
)


@dataclass(frozen=True)
class Cuda:
    missing: str = ""
    """Why it cannot be used. Empty if it can."""
    gpus: int = 0
    has_gdrcopy: bool = False
    has_peer_memory: bool = False
    env: modules.Changes = field(default_factory=dict)


def find_cuda(cuda_module: str, gdrcopy_module: str, machine: Machine) -> Cuda:
    """From the modules, or where those are not to be had, from what is installed anyway."""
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
    listed = (machine.ask("nvidia-smi", "-L", env=env) or "").splitlines()
    gpus = sum(line.startswith("GPU ") for line in listed)
    has_peer_memory = any(map(machine.glob, _PEER_MEMORY))
    return Cuda(
        missing or ("" if gpus else "nvidia-smi lists no GPU"),
        gpus,
        has_gdrcopy,
        has_peer_memory,
        env,
    )
