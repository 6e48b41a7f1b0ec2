"""Where a build's steps run: on this machine, or on a host of another platform."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from fabci.builds.cache import Entry
from fabci.builds.steps import Step
from fabci.config.compilers import compiler_for
from fabci.context.context import Context
from fabci.execution.machine.toolchain import Toolchain, find_toolchain
from fabci.model.commands import Exit
from fabci.model.errors import MissingPart

if TYPE_CHECKING:
    from fabci.execution.ssh.host import SshHost


class BuildHost:
    """This machine."""

    label = ""
    """Added to the name of the build."""
    can_use_ccache = True

    def __init__(self, context: Context) -> None:
        self._context = context
        self.facts = context.hosts.local.facts

    def toolchain(self) -> Toolchain:
        return find_toolchain(self._context.settings.compiler, self._context.settings)

    @contextlib.contextmanager
    def holding(self, entry: Entry, needs: Iterable[Path]) -> Iterator[None]:
        """Has the entry's source for the block. What is built there ends up in the entry."""
        yield

    def perform(self, step: Step, log: Path, limit: float, lock_fd: int) -> Exit:
        assert step.command.cwd
        step.command.cwd.mkdir(parents=True, exist_ok=True)
        return self._context.supervisor.run(step.command, log, limit, keep_fds=[lock_fd])


class RemoteWorkshop(BuildHost):
    """The result is kept in this machine's cache, so it outlives a host that is thrown away."""

    can_use_ccache = False

    def __init__(self, context: Context, host: "SshHost") -> None:
        self._context, self._host = context, host
        self.facts = host.facts
        self.label = "-" + "-".join(host.facts.platform.split()[:3])

    def toolchain(self) -> Toolchain:
        compiler = compiler_for(self._context.settings.compiler, self._context.settings.compilers)
        cc, cxx = (
            name and self._host.ask(name, "--version", env=compiler.env)
            for name in (compiler.cc, compiler.cxx)
        )
        if cc is None:
            raise MissingPart(
                f"{self._host.name} needs a build of its own, as it is {self.facts.platform}, "
                f"but it has no {compiler.cc}"
            )
        identity = [compiler.cc, cc, cxx or "", self.facts.platform]
        return Toolchain(
            compiler.cc, compiler.cxx if cxx else None, compiler.env, identity, is_local=False
        )

    @contextlib.contextmanager
    def holding(self, entry: Entry, needs: Iterable[Path]) -> Iterator[None]:
        from fabci.execution.ssh import copies

        host, supervisor = self._host, self._context.supervisor
        for prefix in needs:
            copies.provide(supervisor, {host: prefix}, prefix)
        with host.scratch() as there:
            copies.send(supervisor, host, entry.source, there)
            host.places[entry.path] = there
            try:
                yield
            finally:
                del host.places[entry.path]
            copies.fetch(supervisor, host, there, ["."], entry.path)
        for archive in entry.prefix.rglob("*.la"):  # libtool would look where it was built
            archive.unlink()

    def perform(self, step: Step, log: Path, limit: float, lock_fd: int) -> Exit:
        ended, cwd = self._host.run(step.command, log, limit), step.command.cwd
        assert cwd
        wanted = ["config.log"] if ended.status else ["config.h"] if step.check else []
        for name in wanted:
            if (text := self._host.ask("cat", cwd / name)) is not None:
                cwd.mkdir(parents=True, exist_ok=True)
                (cwd / name).write_bytes(os.fsencode(text))
        return ended
