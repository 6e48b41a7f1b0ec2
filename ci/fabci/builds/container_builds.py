"""Runs the steps of builds in a container image, which needs compilers but no Python."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from fabci.builds.build_hosts import BuildHost
from fabci.builds.steps import BuildStep
from fabci.config.references import compiler_for
from fabci.context.context import Context
from fabci.execution.containers import ContainerImage
from fabci.execution.machine.modules import SoftwareEnvironment
from fabci.execution.machine.toolchain import Toolchain
from fabci.model.commands import Exit
from fabci.model.errors import MissingPart

_PLATFORM = """[ ! -r /etc/os-release ] || . /etc/os-release
echo "$(uname -m)" "${ID:-Linux}" $VERSION_ID $(getconf GNU_LIBC_VERSION 2>/dev/null)"""


def local_build_host(context: Context) -> BuildHost:
    """Return what builds on this machine: the image of `build.container`, or the machine itself."""
    name = context.settings.build.container
    return ContainerBuildHost(context, name) if name else BuildHost(context)


class ContainerBuildHost(BuildHost):
    """Runs each step in a container of its own, which has the cache at its usual path."""

    can_use_ccache = False

    def __init__(self, context: Context, name: str) -> None:
        super().__init__(context)
        options = context.settings.containers[name]
        self._image = ContainerImage(
            context.supervisor, name, options, may_pull=not context.dry_run
        )
        self.label = f"-{name}"
        platform = self._image.check_output("sh", "-c", _PLATFORM)
        self.facts = dataclasses.replace(self.facts, platform=(platform or name).strip())

    def toolchain(self) -> Toolchain:
        settings, image = self._context.settings, self._image
        compiler = compiler_for(settings.compiler, settings.compilers)
        loaded = SoftwareEnvironment.of(compiler).load(
            None, image.check_output, f"the image {image.name}"
        )
        cc, cxx = (
            name and image.check_output(name, "--version", env={**loaded, **compiler.env})
            for name in (compiler.cc, compiler.cxx)
        )
        if cc is None:
            raise MissingPart(f"the image of the container {image.name} has no {compiler.cc}")
        identity = [compiler.cc, cc, cxx or "", image.identity]
        return Toolchain(
            compiler.cc, compiler.cxx if cxx else None, compiler.env, identity, False, loaded
        )

    def run_step(self, step: BuildStep, log: Path, limit: float, lock_fds: Sequence[int]) -> Exit:
        assert step.command.cwd
        step.command.cwd.mkdir(parents=True, exist_ok=True)
        with self._image.running(step.command, [Path(self._context.settings.cache)]) as command:
            return self._context.supervisor.run(command, log, limit, keep_fds=lock_fds)
