"""Runs the steps of a build, on this machine or on a remote host, and turns them into a case."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fabci.builds.cache import CacheEntry
from fabci.builds.device_memory import check_source
from fabci.builds.sources import Source
from fabci.builds.steps import BuildConfiguration, BuildStep
from fabci.config.references import compiler_for
from fabci.context.context import Context
from fabci.context.recorder import Recorder
from fabci.execution.files import file_name, mask_file, remove_tree
from fabci.execution.machine.packages import PACKAGES, install_hint
from fabci.execution.machine.toolchain import Toolchain, find_toolchain
from fabci.logs.build_log import first_error
from fabci.model.commands import Exit
from fabci.model.errors import FabciError, InfrastructureError, MissingPart
from fabci.model.results import Case, Outcome, Output
from fabci.model.text import excerpt

if TYPE_CHECKING:
    from fabci.execution.ssh.host import SshHost
_AUTOTOOLS = ("autoconf", "automake", "libtool")


class BuildHost:
    """Runs build steps on this machine."""

    label = ""
    """A suffix for the name of the build."""
    can_use_ccache = True

    def __init__(self, context: Context) -> None:
        self._context = context
        self.facts = context.hosts.local.facts

    def toolchain(self) -> Toolchain:
        return find_toolchain(self._context.settings.compiler, self._context.settings)

    @contextlib.contextmanager
    def staged(self, entry: CacheEntry, needs: Iterable[Path]) -> Iterator[None]:
        """Make the entry's source available for the block. What is built ends up in the entry."""
        yield

    def run_step(self, step: BuildStep, log: Path, limit: float, lock_fd: int) -> Exit:
        assert step.command.cwd
        step.command.cwd.mkdir(parents=True, exist_ok=True)
        return self._context.supervisor.run(step.command, log, limit, keep_fds=[lock_fd])


class RemoteBuildHost(BuildHost):
    """Runs build steps on an SSH host, which may be of another platform.

    The result is kept in this machine's cache, so it outlives a host that is thrown away.
    """

    can_use_ccache = False

    def __init__(self, context: Context, host: "SshHost") -> None:
        self._context, self._host = context, host
        self.facts = host.facts
        self.label = "-" + "-".join(host.facts.platform.split()[:3])

    def toolchain(self) -> Toolchain:
        compiler = compiler_for(self._context.settings.compiler, self._context.settings.compilers)
        cc, cxx = (
            name and self._host.check_output(name, "--version", env=compiler.env)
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

    def run_step(self, step: BuildStep, log: Path, limit: float, lock_fd: int) -> Exit:
        ended, cwd = self._host.run(step.command, log, limit), step.command.cwd
        assert cwd
        wanted = ["config.log"] if ended.status else ["config.h"] if step.check else []
        for name in wanted:
            if (text := self._host.check_output("cat", cwd / name)) is not None:
                cwd.mkdir(parents=True, exist_ok=True)
                (cwd / name).write_bytes(os.fsencode(text))
        return ended


@dataclass
class BuildRunner:
    """Runs the steps of one build in a cache entry, and returns the outcome as a case."""

    context: Context
    recorder: Recorder
    entry: CacheEntry
    lock_fd: int
    """The entry's lock. Every step inherits it, so no new build starts while a killed one writes.
    """
    build_host: BuildHost

    def build(
        self,
        source: Source,
        configuration: BuildConfiguration,
        steps: Iterator[BuildStep],
        properties: dict[str, str],
    ) -> Case:
        """Build from scratch. The entry is marked finished if that succeeds, or else removed."""
        began, clock = time.time(), time.monotonic()
        outputs: list[Output] = []
        remove_tree(self.entry.path)
        self.entry.path.mkdir()
        try:
            with self.context.console.running(f"source: {source.description}", announce=True):
                source.unpack(self.entry.source)
            for part in configuration.parts:
                if not (self.entry.source / part.directory).is_dir():
                    raise FabciError(f"{source.description} has no {part.directory} directory")
            if configuration.providers:
                check_source(self.context.settings.fabtests, self.entry.source)
            with self.build_host.staged(self.entry, configuration.needs.values()):
                problem = self._run_steps(
                    steps, outputs, clock + self.context.settings.build.timeout
                )
            for name in configuration.recipe.creates:
                if not problem and not (self.entry.prefix / name).exists():
                    problem = f"the build did not install {name}"
            if not problem:
                self.entry.mark_finished(self.context.supervisor.secrets.mask_all(properties))
        finally:
            if not self.entry.manifest():
                remove_tree(self.entry.path)
        return self._case(problem, began, clock, outputs)

    def resume(self, steps: Iterator[BuildStep]) -> Case:
        """Run further steps in an entry that is already built."""
        began, clock = time.time(), time.monotonic()
        outputs: list[Output] = []
        problem = self._run_steps(steps, outputs, clock + self.context.settings.build.timeout)
        return self._case(problem, began, clock, outputs)

    def _case(self, problem: str, began: float, clock: float, outputs: list[Output]) -> Case:
        outcome = Outcome.FAILED if problem else Outcome.PASSED
        case = Case("build", outcome, problem, began, round(time.monotonic() - clock, 3), outputs)
        if problem:
            case.outputs, case.reproduce = outputs[-1:], self.context.reproduce()
        return case

    def _run_steps(self, steps: Iterator[BuildStep], outputs: list[Output], deadline: float) -> str:
        """Run the steps until one fails. Return what went wrong, or an empty string."""
        for step in steps:
            assert step.command.cwd
            log = (
                self.recorder.logs
                / f"{len(outputs) + 1}-{file_name(step.name.replace(' ', '-'))}.log"
            )
            with self.context.console.running(step.name, announce=True):
                left = deadline - time.monotonic()
                ended = self.build_host.run_step(step, log, left, self.lock_fd)
            relative = str(log.relative_to(self.context.report.out.path))
            outputs.append(output := Output(step.name, str(step.command), str(ended), relative))
            if ended.stopped:
                problem = (
                    f"timed out after {self.context.settings.build.timeout:g} s in {step.name}"
                )
            elif ended.status:
                problem = f"{step.name} ended with {ended}"
            elif not (problem := (step.check and step.check()) or ""):
                continue
            output.excerpt = excerpt(log)
            self._keep_config_log(step.command.cwd, log)
            _raise_if_infrastructure(step, output.excerpt)
            if ended.status > 0 and (error := first_error(log)):
                output.excerpt = error.context
                return f"{problem}: {error.line}"
            return problem
        return ""

    def _keep_config_log(self, tree: Path, log: Path) -> None:
        if (tree / "config.log").is_file():
            copy = Path(shutil.copyfile(tree / "config.log", log.with_name("config.log")))
            mask_file(copy, self.context.supervisor.secrets)


def _raise_if_infrastructure(step: BuildStep, output: str) -> None:
    """Raise for a failure that is the machine's fault, and says nothing about the source."""
    if "No space left on device" in output:
        raise InfrastructureError(f"{step.name} ran out of disk space in {step.command.cwd}")
    lacking = [need for need in PACKAGES if need.package in _AUTOTOOLS and not need.is_installed]
    if step.name.endswith("autogen") and lacking:
        raise InfrastructureError(f"autogen needs the autotools. Run: {install_hint(lacking)}")
