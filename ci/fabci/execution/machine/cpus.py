"""The CPUs and the memory that this process may use."""

import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from fabci.model.errors import UsageError


def usable_cpus(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> list[int]:
    """Return the affinity mask, cut to the tightest CPU quota of this process's control groups."""
    cpus = sorted(os.sched_getaffinity(0))
    return cpus[: min(_quotas(cgroups, membership), default=None)]


def available_memory(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """Return the bytes that are free, or the tightest limit of a control group if that is less."""
    import psutil  # slow to import

    limits = [
        int(word)
        for directory in _control_groups("memory", cgroups, membership)
        for name in ("memory.max", "memory.limit_in_bytes")
        for word in _words(directory / name)
        if word.isdecimal()
    ]
    return min([psutil.virtual_memory().available, *limits])


def executor_number(environ: Mapping[str, str]) -> int | None:
    """Return the number of the Jenkins executor, if any. Jenkins gives -1 to a job without one."""
    text = environ.get("EXECUTOR_NUMBER", "").strip()
    if text in ("", "-1"):
        return None
    if not (text.isascii() and text.isdecimal() and len(text) < 6):
        raise UsageError(f'EXECUTOR_NUMBER: "{text}" is not a whole number')
    return int(text)


def executor_cpus(environ: Mapping[str, str]) -> list[int]:
    """Return the two cores of a Jenkins executor that runs tests, and none anywhere else.

    Executor N has the Nth pair of the cores that may be used, wrapping around when they run out.
    """
    runs_tests = environ.get("JENKINS_RUN_TESTS") or not environ.get("BUILD_NUMBER")
    if (executor := executor_number(environ)) is None or not runs_tests:
        return []
    cpus = sorted(os.sched_getaffinity(0))
    return sorted({cpus[(2 * executor + offset) % len(cpus)] for offset in (0, 1)})


def _quotas(cgroups: Path, membership: Path) -> Iterator[int]:
    for directory in _control_groups("cpu", cgroups, membership):
        limit = _words(directory / "cpu.max") or [
            *_words(directory / "cpu.cfs_quota_us"),
            *_words(directory / "cpu.cfs_period_us"),
        ]
        if len(limit) == 2 and limit[0].isdecimal():  # no quota is "max", or -1
            yield math.ceil(int(limit[0]) / int(limit[1]))


def _control_groups(controller: str, cgroups: Path, membership: Path) -> Iterator[Path]:
    """Yield the directories of this process's groups for a controller, and of those above them."""
    for line in [*_words(membership), "0::/"]:
        _, controllers, group = [*line.split(":", 2), "", ""][:3]
        if not controllers or controller in controllers.split(","):
            below = Path(group.lstrip("/"))
            yield from (cgroups / controllers / part for part in (below, *below.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
