"""NVIDIA's driver and toolkit, gdrcopy, and peer memory."""

import contextlib
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from fabci.execution.probes import ask
from fabci.machine import modules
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


def find_cuda(cuda_module: str, gdrcopy_module: str, root: Path = Path("/")) -> Cuda:
    """From the modules, or where those are not to be had, from what is installed anyway."""
    if not (root / "proc/driver/nvidia/version").exists():
        return Cuda("no NVIDIA driver is loaded")
    env: modules.Changes = {}
    missing = ""
    try:
        env = modules.load(cuda_module)
    except MissingPart as problem:
        missing = "" if shutil.which("nvcc") else f"nvcc is not on PATH, and {problem}"
    has_gdrcopy = (root / "dev/gdrdrv").exists()
    with contextlib.suppress(MissingPart):
        env, has_gdrcopy = modules.load(gdrcopy_module, env), True
    # With MIG, each GPU is followed by indented lines for its parts.
    listed = (ask("nvidia-smi", "-L", env=env) or "").splitlines()
    gpus = sum(line.startswith("GPU ") for line in listed)
    has_peer_memory = any(any(root.glob(pattern)) for pattern in _PEER_MEMORY)
    return Cuda(
        missing or ("" if gpus else "nvidia-smi lists no GPU"),
        gpus,
        has_gdrcopy,
        has_peer_memory,
        env,
    )
