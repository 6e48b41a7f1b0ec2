"""Builds the user's project against the chosen versions of what it needs."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from fabci.builds.builder import BuildResult, build_at, build_project, label_of
from fabci.builds.cache import CacheEntry
from fabci.builds.other_versions import at_ref, prefix_named_by
from fabci.builds.steps import BuildConfiguration, library_directories
from fabci.builds.under_test import note_build
from fabci.config.project import version_name, version_part
from fabci.context.context import Context
from fabci.execution.files import is_elf, list_tree, short_digest
from fabci.execution.short_commands import environment_with
from fabci.model.errors import FabciError, MissingInput, MissingPart, UsageError
from fabci.results.axes import as_properties
from fabci.suites.project.own_libraries import own_library_directories

_LIBRARIES = {"libfabric": "libfabric.so", "ucx": "libucs.so"}
"""A library that every user of the project loads."""
_MOST_CHECKED = 50
_SYSTEM_PREFIXES = (Path("/"), Path("/usr"))


@dataclass(frozen=True)
class ProjectChoices:
    """The flags of the tasks that test a project, other than those that are settings."""

    filter: re.Pattern[str] | None = None
    exclude: Sequence[re.Pattern[str]] = ()
    label: re.Pattern[str] | None = None
    against: Mapping[str, str] = field(default_factory=dict)
    """The git ref or the prefix that takes the place of each needed project's usual source."""
    env: Mapping[str, str] = field(default_factory=dict)
    timeout: float | None = None
    jobs: int | None = None
    variant: str | None = None
    may_skip: bool = False
    """A missing compiler is a skip."""

    @property
    def version_parts(self) -> list[str]:
        return [version_part(*one) for one in self.against.items()]

    @property
    def name_parts(self) -> list[str]:
        digest = self.env and short_digest(str(sorted(self.env.items())))
        return [*self.version_parts, *filter(None, [self.variant or digest or None])]

    @property
    def axes(self) -> dict[str, str]:
        """The properties that put a suite on the axes of its versions and its variant."""
        versions = {project: version_name(version) for project, version in self.against.items()}
        return as_properties(versions | ({"variant": self.variant} if self.variant else {}))


@dataclass(frozen=True)
class ProjectUnderTest:
    """A build of the project, with the builds that it needs."""

    build: BuildResult
    entry: CacheEntry
    configuration: BuildConfiguration
    needs: Mapping[str, BuildResult]
    choices: ProjectChoices
    own_libraries: Sequence[Path] = ()
    """The directories of the tree that have to come first on LD_LIBRARY_PATH."""

    @property
    def tree(self) -> Path:
        return self.configuration.tree(self.entry)

    @property
    def name_parts(self) -> list[str]:
        return [label_of(self.entry.path), *self.choices.name_parts]

    def environment(self, *, with_own_prefix: bool = False) -> dict[str, str]:
        """Return the variables with which tests find what the project was built against."""
        toolchain = self.configuration.toolchain
        prefixes = [self.build.prefix] * with_own_prefix + [b.prefix for b in self.needs.values()]
        # The system's directories are searched anyway, and must not come before any other.
        prefixes = [prefix for prefix in prefixes if prefix not in _SYSTEM_PREFIXES]
        search_paths = {
            "PATH": [prefix / "bin" for prefix in prefixes],
            "LD_LIBRARY_PATH": [one for prefix in prefixes for one in library_directories(prefix)],
        }
        env, inherited = (
            dict(toolchain.env),
            environment_with({**toolchain.loaded, **toolchain.env}),
        )
        for name, ours in search_paths.items():
            if found := [str(one) for one in ours if one.is_dir()]:
                env[name] = ":".join(filter(None, [*found, inherited.get(name)]))
        env |= self.choices.env
        if self.own_libraries:
            others = env.get("LD_LIBRARY_PATH", inherited.get("LD_LIBRARY_PATH"))
            env["LD_LIBRARY_PATH"] = ":".join(map(str, filter(None, [*self.own_libraries, others])))
        return env

    def with_modules(self, env: Mapping[str, str | None]) -> dict[str, str | None]:
        """Return `env` on top of what the compiler's modules set, for a command on this machine."""
        return {**self.configuration.toolchain.loaded, **env}


def build_under_test(context: Context, choices: ProjectChoices) -> ProjectUnderTest:
    """Build the project and what it needs, through the cache."""
    settings, known_as = context.settings, " ".join(choices.version_parts)
    needs: dict[str, BuildResult] = {}

    def obtain(project: str) -> None:
        version = choices.against.get(project)
        if version and (prefix := prefix_named_by(version)):
            needs[project] = _installed(context, project, prefix)
            return
        for need in settings.recipes[project].needs:
            if need not in needs:
                obtain(need)
        # The flags and the source on the command line are for the project under test alone.
        options = replace(settings.build, configure_flags=[], env={}, clean=False)
        own = at_ref(context, project, version).with_settings(build=options) if version else context
        is_affected = version or project == settings.project or settings.recipes[project].needs
        needs[project] = build_project(
            own, project, given=needs, known_as=known_as if is_affected else ""
        )

    obtain(settings.project)
    build = needs.pop(settings.project)
    assert build.entry and build.configuration
    project = ProjectUnderTest(build, build.entry, build.configuration, needs, choices)
    if not context.dry_run:
        _require_same_platform(context, build)
        for one in (*needs.values(), build):
            context.hosts.provide(one.prefix, exact=bool(one.entry))
        project = _with_own_libraries(context, project)
    note_build(context, build)
    return project


def _with_own_libraries(context: Context, project: ProjectUnderTest) -> ProjectUnderTest:
    """Keep the build's shared libraries ahead of others that have their names."""
    env = environment_with(project.with_modules(project.environment()))
    searched = [Path(one) for one in env.get("LD_LIBRARY_PATH", "").split(":") if one]
    if not searched and not context.hosts.names:
        return project

    def is_at_risk(library: str) -> bool:
        return bool(context.hosts.names) or any((one / library).exists() for one in searched)

    found = own_library_directories(project.tree, is_at_risk)
    return dataclasses.replace(project, own_libraries=found)


def check_versions(context: Context, choices: ProjectChoices) -> None:
    """Raise for a mistake in --against, before anything is built."""
    settings = context.settings
    for project, version in choices.against.items():
        if project not in settings.all_needs():
            raise UsageError(
                f'--against: {settings.project} does not need "{project}". '
                f"Add it to recipes.{settings.project}.needs"
            )
        if project == settings.project or not version or version.startswith("-"):
            raise UsageError(f'--against: "{version}" is no git ref or prefix of {project}')
        if prefix := prefix_named_by(version):
            _installed(context, project, prefix)


def _installed(context: Context, project: str, prefix: Path) -> BuildResult:
    if not prefix.is_dir():
        raise MissingInput(f"the prefix {prefix} is not a directory")
    library = _LIBRARIES.get(project)
    if library and not any((one / library).exists() for one in library_directories(prefix)):
        raise MissingInput(f"the prefix {prefix} has no {library}, which builds link to")
    return build_at(context, prefix)


def _require_same_platform(context: Context, build: BuildResult) -> None:
    for host in context.hosts.remote if context.hosts.names else ():
        if host.facts.platform != (platform := build.properties["platform"]):
            raise MissingPart(
                f"{host.name} is {host.facts.platform}, and the project was built for {platform}. "
                "Run fabci there, as in a pipeline's job"
            )


def check_loaded_versions(context: Context, project: ProjectUnderTest) -> None:
    """Raise if the project's programs would load another libfabric or UCX than the chosen one.

    That happens when its build has found the system's copy, and has stored the path to it.
    """
    env = project.with_modules(project.environment())
    for name, version in project.choices.against.items():
        if not (library := _LIBRARIES.get(name)) or name not in project.needs:
            continue
        prefix, users = project.needs[name].prefix.resolve(), 0
        # To lie below the prefix is not enough, as /usr/local is below /usr.
        own = {f.resolve() for one in library_directories(prefix) for f in one.glob(f"{library}*")}
        for file in _files_that_may_load(project.tree, name):
            listing = context.hosts.local.check_output("ldd", file, env=env) or ""
            if not (found := re.search(rf"\s{re.escape(library)}\S* => (/.*) \(0x", listing)):
                continue
            if Path(found[1]).resolve() not in own:
                raise FabciError(
                    f"{file.relative_to(project.tree)} loads {found[1]}, and not the {name} in "
                    f"{prefix}. Give the build {{{name}}} in the recipe's flags"
                )
            if (users := users + 1) == _MOST_CHECKED:
                break
        if not users:
            context.console.warn(
                f"nothing in the build is linked to {library}, so fabci cannot tell "
                f"whether the tests use {name} {version_name(version)}"
            )


def _files_that_may_load(tree: Path, project: str) -> Iterator[Path]:
    mark = b"libuc" if project == "ucx" else _LIBRARIES[project].encode()
    for file in (tree / name for name in sorted(list_tree(tree))):
        if not file.is_symlink() and os.access(file, os.X_OK) and is_elf(file):
            with file.open("rb") as opened:
                # The names of the libraries that it needs come before a file's code.
                is_user = mark in opened.read(16 << 20)
            if is_user:
                yield file
