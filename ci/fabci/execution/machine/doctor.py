"""The checks of the `doctor` task: what this machine can run, and how to get what it lacks."""

import os
import platform
import resource
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fabci.config.providers import parse_provider
from fabci.config.settings import Settings
from fabci.execution.backtraces import core_pattern
from fabci.execution.machine.cpus import usable_cpus
from fabci.execution.machine.devices import MEMORY_DEVICES, PROVIDER_DEVICES, missing_device
from fabci.execution.machine.packages import PACKAGES, install_hint, missing_packages
from fabci.execution.machine.toolchain import describe_platform, find_toolchain
from fabci.model.errors import MissingPart


@dataclass(frozen=True)
class DoctorCheck:
    """One line of `doctor`."""

    subject: str
    ok: bool
    detail: str


def examine(settings: Settings, *, with_test_tools: bool) -> Iterator[str]:
    """Yield the lines of `doctor`. The test tools are those that fabci's own tests need."""
    sections = {
        "Machine": _machine(settings),
        "Tools": _tools(with_test_tools),
        "Compilers": _compilers(settings),
        "Providers and device memory": _devices(settings),
        "Packages to install": _installs(with_test_tools),
    }
    for title, findings in sections.items():
        yield title
        for found in findings:
            yield f"  {'ok' if found.ok else 'missing':<8} {found.subject:<14} {found.detail}"


def _machine(settings: Settings) -> Iterator[DoctorCheck]:
    yield DoctorCheck(
        "platform", True, f"{describe_platform()}, Python {platform.python_version()}"
    )
    count = len(usable_cpus())
    slow = "" if count > 1 else ": fabtests spin, so pairs are slow on fewer than 2"
    yield DoctorCheck("cores", count > 1, f"{count}{slow}")
    for name, path in (("cache", Path(settings.cache)), ("state", Path(settings.state))):
        existing = next(place for place in (path, *path.parents) if os.access(place, os.F_OK))
        writable = os.access(existing, os.W_OK)
        free = f"{shutil.disk_usage(existing).free / 2**30:.0f} GiB free"
        advice = f"not writable: set FABCI_{name.upper()}"
        yield DoctorCheck(name, writable, f"{path} ({free if writable else advice})")
    if resource.getrlimit(resource.RLIMIT_CORE)[1] == 0:
        yield DoctorCheck("core files", False, "backtraces need a hard limit (ulimit -Hc) above 0")
    elif (pattern := core_pattern()).startswith(("|", "@")):
        yield DoctorCheck(
            "core files", False, "backtraces need: sudo sysctl kernel.core_pattern=core"
        )
    else:
        yield DoctorCheck("core files", True, f"written as {pattern}")


def _tools(with_test_tools: bool) -> Iterator[DoctorCheck]:
    for need in PACKAGES:
        if not (with_test_tools or need.job == "run" or need.is_for_users):
            continue
        advice = "" if need.is_installed else f": install the Debian package {need.package}"
        yield DoctorCheck(need.package, need.is_installed, f"for {need.purpose}{advice}")


def _compilers(settings: Settings) -> Iterator[DoctorCheck]:
    for name in dict.fromkeys([settings.compiler, *settings.matrix.compilers, *settings.compilers]):
        try:
            yield DoctorCheck(name, True, find_toolchain(name, settings).version)
        except MissingPart as problem:
            yield DoctorCheck(
                name, False, f"{problem}: put it on PATH, or name it under [compilers]"
            )


def _devices(settings: Settings) -> Iterator[DoctorCheck]:
    named = [settings.provider, *settings.matrix.providers]
    cores = [parse_provider(name, settings.extra_providers).core for name in named]
    needy = {**PROVIDER_DEVICES, **MEMORY_DEVICES}
    for name in dict.fromkeys([*cores, *needy]):
        present = f"found {needy[name][0]}" if name in needy else "needs no device"
        problem = missing_device(name)
        yield DoctorCheck(
            name, not problem, problem.removeprefix(f"{name} ") if problem else present
        )


def _installs(with_test_tools: bool) -> Iterator[DoctorCheck]:
    missing = {
        "required": [need for need in PACKAGES if need.job == "run" and not need.is_installed],
        "optional": [need for need in PACKAGES if need.is_for_users and not need.is_installed],
    }
    if with_test_tools:
        missing |= {
            "make test": missing_packages("test"),
            "make test-full": missing_packages("full"),
        }
    for group, needs in missing.items():
        yield DoctorCheck(group, not needs, install_hint(needs) if needs else "nothing is missing")
