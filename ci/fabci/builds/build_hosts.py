"""Where the steps of a build run: on this machine, or on a remote host."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fabci.builds.cache import CacheEntry
from fabci.builds.steps import BuildStep
from fabci.context.context import Context
from fabci.execution.containers import IMAGE_VARIABLE
from fabci.execution.machine.toolchain import Toolchain, find_toolchain, probe_toolchain
from fabci.model.commands import Exit
from fabci.model.errors import MissingPart

if TYPE_CHECKING:
    from fabci.execution.ssh.host import SshHost


class BuildHost:
    """Runs build steps on this machine."""

    label = ""
    """A suffix for the name of the build."""
    can_use_ccache = True

    def __init__(self, context: Context) -> None:
        self._context = context
        self.facts = context.hosts.local.facts
        self.name = self.facts.hostname
        if image := os.environ.get(IMAGE_VARIABLE):  # This fabci is a job in a container.
            self.label = f"-{image.split()[0]}"

    @property
    def jobs(self) -> int:
        return self._context.settings.build.jobs or len(self.facts.cpus)

    @property
    def uses_ccache(self) -> bool:
        return self._context.settings.build.ccache and self.can_use_ccache

    def toolchain(self) -> Toolchain:
        return find_toolchain(self._context.settings.compiler, self._context.settings)

    @contextlib.contextmanager
    def staged(self, entry: CacheEntry, needs: Iterable[Path]) -> Iterator[None]:
        """Make the entry's source available for the block. What is built ends up in the entry."""
        yield

    def run_step(self, step: BuildStep, log: Path, limit: float, lock_fds: Sequence[int]) -> Exit:
        assert step.command.cwd
        step.command.cwd.mkdir(parents=True, exist_ok=True)
        return self._context.supervisor.run(step.command, log, limit, keep_fds=lock_fds)


class RemoteBuildHost(BuildHost):
    """Runs build steps on an SSH host, which may be of another platform.

    The result is kept in this machine's cache, so it outlives a host that is thrown away.
    """

    can_use_ccache = False

    def __init__(self, context: Context, host: "SshHost") -> None:
        self._context, self._host = context, host
        self.facts, self.name = host.facts, host.name
        self.label = "-" + "-".join(host.facts.platform.split()[:3])

    def toolchain(self) -> Toolchain:
        host, platform = self._host, self.facts.platform
        earlier = host.software.changes if host.software else {}
        try:
            return probe_toolchain(
                self._context.settings, host.check_output, host.name, platform, earlier
            )
        except MissingPart as error:
            why = f"{host.name} needs a build of its own, as it is {platform}"
            raise MissingPart(f"{why}, but {error}") from None

    @contextlib.contextmanager
    def staged(self, entry: CacheEntry, needs: Iterable[Path]) -> Iterator[None]:
        from fabci.execution.ssh import copies

        host, supervisor = self._host, self._context.supervisor
        for prefix in needs:
            copies.provide(supervisor, {host: prefix}, prefix)
        with host.scratch() as there:
            copies.send(supervisor, host, entry.source, there)
            host.path_map[entry.path] = there
            try:
                yield
            finally:
                del host.path_map[entry.path]
            copies.fetch(supervisor, host, there, ["."], entry.path)
        for archive in entry.prefix.rglob("*.la"):  # libtool would look where it was built
            archive.unlink()

    def run_step(self, step: BuildStep, log: Path, limit: float, lock_fds: Sequence[int]) -> Exit:
        ended, cwd = self._host.run(step.command, log, limit), step.command.cwd
        assert cwd
        wanted = ["config.log"] if ended.status else ["config.h"] if step.check else []
        for name in wanted:
            if (text := self._host.check_output("cat", cwd / name)) is not None:
                cwd.mkdir(parents=True, exist_ok=True)
                (cwd / name).write_bytes(os.fsencode(text))
        return ended
