"""Finds a compiler and describes the platform, both of which decide what a build contains."""

import os
import platform
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from fabci.config.references import compiler_for
from fabci.config.settings import Settings
from fabci.execution.machine.modules import SoftwareEnvironment
from fabci.execution.short_commands import check_output
from fabci.model.errors import MissingPart


@dataclass(frozen=True)
class Toolchain:
    """A C compiler, its C++ compiler if there is one, and the environment that they need."""

    cc: str
    cxx: str | None
    env: Mapping[str, str]
    identity: list[str]
    """The real path and the version text of each compiler, for the key of a build."""
    is_local: bool = True
    loaded: Mapping[str, str | None] = field(default_factory=dict)
    """The changes that its modules and its Spack environment make to the environment."""

    @property
    def version(self) -> str:
        return self.identity[1].strip().partition("\n")[0]


def find_toolchain(name: str, settings: Settings) -> Toolchain:
    """Find the compiler of this name on the local machine, or raise MissingPart."""
    compiler = compiler_for(name, settings.compilers)
    loaded = SoftwareEnvironment.of(compiler).load()
    env = {**loaded, **compiler.env}
    search = env.get("PATH")
    cc = shutil.which(compiler.cc, path=search)
    cxx = shutil.which(compiler.cxx, path=search) if compiler.cxx else None
    if not cc:
        raise MissingPart(f"the compiler {compiler.cc} is not installed")
    identity = []
    for program in filter(None, (cc, cxx)):
        real = os.path.realpath(program)
        version = check_output(program, "--version", env=env)
        # A compiler without --version is identified by the time of its file.
        identity += [real, version or f"{real} of {os.path.getmtime(real)}"]  # noqa: PTH204
    return Toolchain(cc, cxx, compiler.env, identity, loaded=loaded)


def probe_toolchain(
    settings: Settings,
    run: Callable[..., str | None],
    place: str,
    system: str,
    earlier: Mapping[str, str | None] | None = None,
) -> Toolchain:
    """Find the settings' compiler on another host or in an image, or raise MissingPart.

    `run` is the `check_output` of that place. `system` identifies its platform or its image, and
    `earlier` holds the changes that its own modules make to the environment.
    """
    compiler = compiler_for(settings.compiler, settings.compilers)
    loaded = SoftwareEnvironment.of(compiler).load(earlier, run, place)
    cc, cxx = (
        name and run(name, "--version", env={**loaded, **compiler.env})
        for name in (compiler.cc, compiler.cxx)
    )
    if cc is None:
        raise MissingPart(f"{place} has no {compiler.cc}")
    identity = [compiler.cc, cc, cxx or "", system]
    return Toolchain(
        compiler.cc, compiler.cxx if cxx else None, compiler.env, identity, False, loaded
    )


def describe_platform() -> str:
    """Return the architecture, the distribution and the C library, with their versions."""
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        release = {}
    system = [release.get("ID", platform.system()), release.get("VERSION_ID", "")]
    return " ".join(filter(None, [platform.machine(), *system, *platform.libc_ver()]))
