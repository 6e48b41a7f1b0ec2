"""The CPUs that this process may use."""

import math
import os
from pathlib import Path


def usable_cpus(cgroups: Path = Path("/sys/fs/cgroup")) -> list[int]:
    """The affinity mask, cut to the CPU quota of the container."""
    cpus = sorted(os.sched_getaffinity(0))
    try:
        quota, period = (cgroups / "cpu.max").read_text().split()
        return cpus[: math.ceil(int(quota) / int(period))]
    except (OSError, ValueError):  # no such controller, or the quota is "max"
        return cpus
