"""Runs the steps of builds in a container image, which needs compilers but no Python."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from fabci.builds.build_hosts import BuildHost
from fabci.builds.steps import BuildStep
from fabci.context.context import Context
from fabci.execution.containers import ContainerImage
from fabci.execution.machine.toolchain import Toolchain, probe_toolchain
from fabci.model.commands import Exit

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
        image = self._image
        place = f"the image of the container {image.name}"
        return probe_toolchain(self._context.settings, image.check_output, place, image.identity)

    def run_step(self, step: BuildStep, log: Path, limit: float, lock_fds: Sequence[int]) -> Exit:
        assert step.command.cwd
        step.command.cwd.mkdir(parents=True, exist_ok=True)
        with self._image.running(step.command, [Path(self._context.settings.cache)]) as command:
            return self._context.supervisor.run(command, log, limit, keep_fds=lock_fds)
