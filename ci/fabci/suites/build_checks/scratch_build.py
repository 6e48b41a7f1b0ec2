"""A private copy of a project's source, in which a check builds from nothing.

The cache's builds do not serve: they leave some directories out, and need not compile a file that
has not changed.
"""

import contextlib
import dataclasses
import filecmp
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from fabci.builds.cache import CacheEntry
from fabci.builds.sources import Source
from fabci.builds.steps import BuildConfiguration, BuildStep
from fabci.context.context import Context
from fabci.execution.machine.cpus import usable_cpus
from fabci.model.commands import Command
from fabci.model.errors import FabciError
from fabci.model.text import read_text
from fabci.suites.build_checks.recording import BuildFinding

READABLE_MAKE = "--print-directory --output-sync=target"
"""Flags with which a parallel make keeps each command's output together, and says where it ran."""
_UNTRANSLATED = {"LANGUAGE": "C"}
_UNRECOGNIZED = re.compile(r"^configure: WARNING: unrecognized options: (.*)", re.MULTILINE)


@dataclass(frozen=True)
class ScratchBuild:
    """The source, build tree and prefix of a check, laid out like an entry of the cache."""

    context: Context
    entry: CacheEntry
    configuration: BuildConfiguration

    @property
    def jobs(self) -> int:
        return self.context.settings.build.jobs or len(usable_cpus())

    def steps(self) -> Iterator[BuildStep]:
        """Yield the recipe's steps. The caller must run each before it takes the next."""
        ccache = self.context.settings.build.ccache
        for step in self.configuration.steps(self.entry, self.jobs, ccache=ccache):
            yield with_env(step, _UNTRANSLATED)

    def step(self, name: str, argv: Sequence[str], cwd: Path, **env: str) -> BuildStep:
        """Return a further command, with the compiler and variables of the recipe's steps."""
        ccache = self.context.settings.build.ccache
        usual = self.configuration.environment(self.entry, self.jobs, ccache=ccache)
        return BuildStep(name, Command(argv, {**usual, **_UNTRANSLATED, **env}, cwd))

    def ignored_options(self, log: Path) -> Iterator[BuildFinding]:
        """Yield the user's options that configure does not have. It only warns of them.

        The recipe's own do not count, since one recipe serves many versions of a project.
        """
        given = {flag.partition("=")[0] for flag in self.configuration.flags}
        for found in _UNRECOGNIZED.finditer(read_text(log)):
            for option in (one for one in found[1].split(", ") if one in given):
                message = "configure has no such option, so what it asks for was not checked"
                yield BuildFinding(f"unrecognized {option}", message, None, found[0])

    def source_file(self, path: Path) -> str | None:
        """Return the name in the source of a file that is, or is a copy of, one of its files.

        `make distcheck` and the packaging tools compile copies, in directories of their own.
        """
        path = Path(os.path.normpath(path))
        if not path.is_relative_to(self.entry.path):
            return None
        parts = path.relative_to(self.entry.path).parts
        for name in (Path(*parts[start:]) for start in range(1, len(parts))):
            original = self.entry.source / name
            if original.is_file() and (not path.exists() or filecmp.cmp(path, original)):
                return str(name)
        return None

    def short_name(self, path: Path) -> str:
        """Return a name for any file that is the same in every run."""
        path = Path(os.path.normpath(path))
        is_ours = path.is_relative_to(self.entry.path)
        return self.source_file(path) or str(path.relative_to(self.entry.path) if is_ours else path)


def with_env(step: BuildStep, changes: Mapping[str, str]) -> BuildStep:
    command = dataclasses.replace(step.command, env={**step.command.env, **changes})
    return dataclasses.replace(step, command=command)


@contextlib.contextmanager
def scratch_build(
    context: Context, source: Source, configuration: BuildConfiguration
) -> Iterator[ScratchBuild]:
    """Copy the source to a directory that is removed after the block. A dry run copies nothing."""
    whole = dataclasses.replace(configuration, recipe=replace(configuration.recipe, deferred=[]))
    if context.dry_run:
        entry = CacheEntry(Path("/SCRATCH"))
        context.console.say(f"# copy {source.description} to {entry.source}")
        yield ScratchBuild(context, entry, whole)
        return
    with context.supervisor.scratch() as scratch:
        entry = CacheEntry(scratch.resolve())  # make prints its directories without links
        with context.console.running(f"source: {source.description}", announce=True):
            source.unpack(entry.source)
        for part in whole.parts:
            if not (entry.source / part.directory).is_dir():
                raise FabciError(f"{source.description} has no {part.directory} directory")
        yield ScratchBuild(context, entry, whole)
