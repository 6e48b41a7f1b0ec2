"""The UCX to test: a build from the cache, or a prefix and a build tree that the user names."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace
from packaging.version import Version

from fabci.builds.builder import BuildResult, build_at, build_deferred, read_build
from fabci.builds.cache import BUILDS
from fabci.builds.delivery import build_for_hosts, prefix_for_hosts
from fabci.builds.other_versions import other_version, prefix_named_by, refuse_same_commit
from fabci.builds.sources import Source, checkout_around, find_source
from fabci.builds.under_test import use_suppressions
from fabci.config.references import compiler_for
from fabci.context.context import Context
from fabci.context.recorder import Reported
from fabci.execution.hosts import Hosts
from fabci.execution.machine.view import Env
from fabci.model.errors import MissingInput, MissingPart, UsageError
from fabci.suites.ucx.script import UcxScript

PROJECT = "ucx"
GTEST = "test/gtest"
_COMPILER_VARIABLES = ("CXX", "CXXFLAGS", "BASE_CXXFLAGS")
_NOWHERE = Path("/nonexistent")
_CLEAN_WITH_GCC_12 = Version("1.14")


@dataclass(frozen=True)
class UcxInstallation:
    """An installed UCX, with its build tree and its source if they are known."""

    prefix: Path
    tree: Path | None
    source: Path | None
    build: BuildResult
    still_to_make: tuple[str, ...] = ()
    """The directories of the build tree that a dry run has left unmade."""

    @classmethod
    def unbuilt(cls, source: Path | None, properties: Mapping[str, str]) -> "UcxInstallation":
        """Return a UCX of which there is only the source. That is enough to name its tests."""
        return cls(_NOWHERE, _NOWHERE, source, BuildResult(_NOWHERE, properties))

    @property
    def is_built(self) -> bool:
        """False for `unbuilt`, and in a dry run if the cache lacks the build."""
        return self.prefix.exists()

    @property
    def properties(self) -> Mapping[str, str]:
        place = {"prefix": str(self.prefix)} if self.is_built else {}
        return {**place, **self.build.properties, "project": PROJECT}

    @property
    def version(self) -> Version | None:
        header = self.prefix / "include/ucp/api/ucp_version.h"
        text = header.read_text(errors="replace") if header.is_file() else ""
        numbers = re.findall(r"#define UCP_API_M(?:AJ|IN)OR +(\d+)", text)
        return Version(".".join(numbers)) if numbers else None

    @property
    def libraries(self) -> list[Path]:
        """The installed libucp, libuct and libucs."""
        places = ("lib*", "lib/*-linux-*")
        return [one for place in places for one in self.prefix.glob(f"{place}/libuc[pts].so.0")]

    def configured(self, name: str) -> str:
        """Return a variable that configure has set, or an empty string without a build tree."""
        return _configured(self.tree, name) if self.tree else ""

    def library_path(self, env: Env, *, on_hosts: bool) -> dict[str, str]:
        """Return an LD_LIBRARY_PATH that puts this UCX before a module's or the shell's."""
        own = [
            self.prefix / n for n in ("lib", "lib64") if (self.prefix / n / "libucs.so").exists()
        ]
        # gtest and some modules link to libuct_ib, whose run path is wrong in a copy.
        own += [directory / "ucx" for directory in own if on_hosts]
        others = env.get("LD_LIBRARY_PATH", os.environ.get("LD_LIBRARY_PATH"))
        search = ":".join(filter(None, [*map(str, own), others]))
        return {"LD_LIBRARY_PATH": search} if own else {}

    def provide(self, hosts: Hosts, path: Path) -> bool:
        """Get a file of the tree or the source to the hosts. Return whether any needed a copy."""
        if (path.parent / ".libs").is_dir():  # libtool's script runs the program in there
            path = path.parent
        builds = {}
        if (entry := self.build.entry) and path.is_relative_to(entry.path):
            below, prefixes = path.relative_to(entry.path), self.build.by_platform
            builds = {name: prefix.parent / below for name, prefix in prefixes.items()}
        if lacking := [name for name, one in builds.items() if not one.exists()]:
            raise MissingPart(f"the build of UCX for {lacking[0]} has no {path.name}")
        hosts.provide(path, builds=builds)
        return any(path in host.path_map for host in hosts.remote)

    def with_gtest(self, context: Context) -> "UcxInstallation":
        """Build the gtest program, which the build of UCX leaves out until a suite needs it."""
        entry = self.build.entry
        if not (entry and self.tree and entry.tree.resolve() == self.tree.resolve()):
            return self  # the user's own build tree has the gtest that will run
        if others := sorted(set(self.build.by_platform) - {context.hosts.local.facts.platform}):
            raise MissingPart(
                f"gtest is made on demand, which cannot be done for {others[0]}. "
                "Run fabci on such a machine"
            )
        # Older releases' tests trip over warnings that their compilers did not have yet.
        is_old = self.version and self.version < _CLEAN_WITH_GCC_12
        # A variable on make's command line replaces the configured one, so that is repeated.
        flags = f"{self.configured('CXXFLAGS')} -Wno-error".strip()
        build_deferred(context, self.build, GTEST, [f"CXXFLAGS={flags}"] if is_old else [])
        return dataclasses.replace(self, still_to_make=(GTEST,)) if context.dry_run else self


def check_given(context: Context) -> None:
    """Check --prefix and --tree as far as possible here. The prefix may exist only on the hosts."""
    options = context.settings.ucx
    here = None if context.hosts.names else options.prefix
    for flag, path in (("prefix", here), ("tree", options.tree)):
        if path and not Path(path).is_dir():
            raise MissingInput(f"the {flag} {path} is not a directory")
    if options.tree and not options.prefix:
        raise UsageError("--tree needs --prefix, where that build is installed")
    if options.prefix and Path(options.prefix).is_dir():
        _require_ucx(Path(options.prefix), options.prefix)


def check_against(context: Context, version: str) -> None:
    """Check a prefix that --against names, before anything is built."""
    if not (prefix := prefix_named_by(version)):
        return
    if (own := context.settings.ucx.prefix) and Path(own).resolve() == prefix:
        raise UsageError(f"--against and --prefix both name {prefix}. Give two versions")
    if prefix.is_dir() or not context.hosts.names:
        _require_ucx(prefix, version)


def _require_ucx(prefix: Path, name: str) -> None:
    if not (prefix / "bin/ucx_info").exists():
        raise MissingInput(f"{name} has no UCX: bin/ucx_info does not exist")


def given_installation(context: Context, prefix: str) -> UcxInstallation:
    options, build = context.settings.ucx, prefix_for_hosts(context, Path(prefix))
    _require_ucx(build.prefix, prefix)
    if not options.tree:
        return _from_build(build)
    flags = " ".join(_configured(Path(options.tree), name) for name in _COMPILER_VARIABLES)
    if context.settings.mode == "asan" and "-fsanitize=address" not in flags:
        raise UsageError(
            f"the mode is asan, but the tree {options.tree} is configured without --enable-asan"
        )
    source = _configured(Path(options.tree), "abs_top_srcdir")
    if source:
        use_suppressions(context, Path(source))
    return UcxInstallation(
        build.prefix, Path(options.tree), Path(source) if source else None, build
    )


def _configured(tree: Path, name: str) -> str:
    makefile = tree / "Makefile"
    text = makefile.read_text(errors="replace") if makefile.is_file() else ""
    return found[1].strip() if (found := re.search(rf"^{name} = (.*)", text, re.MULTILINE)) else ""


@dataclass(frozen=True)
class UcxBuildConfig:
    """The build of UCX that a suite asks for."""

    mode: str
    """One of the modes of UCX's recipe."""
    env: Env
    """What modules have set. It is part of the cache key."""
    compiler: str | None = None
    flags: Sequence[str] = ()
    """Options for configure, in addition to the mode's."""
    script: str = ""
    """A script in the source that configures in place of the mode's."""


def configured_for(context: Context, wanted: UcxBuildConfig) -> Context:
    """Return a context whose settings describe that build."""
    settings, mode = context.settings, wanted.mode
    changed = {name: value for name, value in wanted.env.items() if value is not None}
    name = wanted.compiler or settings.compiler
    compilers = dict(settings.compilers)
    if changed:
        known = compiler_for(name, compilers)
        compilers[name] = replace(known, env={**changed, **known.env})
    recipe = settings.recipes[PROJECT]
    if wanted.flags:
        flags = list(dict.fromkeys([*recipe.modes.get(mode, []), *wanted.flags]))
        recipe = replace(recipe, modes={**recipe.modes, mode: flags})
    if wanted.script:
        recipe = replace(recipe, configure={**recipe.configure, mode: wanted.script})
    return with_workspace(context).with_settings(
        mode=mode, compiler=name, compilers=compilers, recipes={**settings.recipes, PROJECT: recipe}
    )


def build_ucx(context: Context, wanted: UcxBuildConfig) -> UcxInstallation:
    """Build UCX through the cache."""
    return _from_build(build_for_hosts(configured_for(context, wanted), PROJECT))


def local_script(context: Context) -> UcxScript:
    """Read the scripts of the UCX that would be built if that is a directory, and fetch nothing."""
    settings = with_workspace(context).settings
    location = settings.source or checkout_around(PROJECT, any_name=False)
    is_directory = location and Path(location).is_dir() and not settings.ref
    return UcxScript.read(Path(location) if location and is_directory else None)


def read_script(context: Context) -> UcxScript:
    """Read the scripts of the UCX that would be built, without building it."""
    if (script := local_script(context)).source:
        return script
    context = with_workspace(context)
    source = find_source(context, PROJECT)
    for prefix in Path(context.settings.cache, BUILDS).glob(f"{PROJECT}-*/prefix"):
        is_same = source.properties.items() <= read_build(prefix).properties.items()
        if source.properties and is_same and (entry := build_at(context, prefix).entry):
            return UcxScript.read(entry.source)
    return UcxScript.read(None if context.dry_run else _private_copy(context, source))


def _private_copy(context: Context, source: Source) -> Path:
    copy = context.held.enter_context(context.supervisor.scratch()) / PROJECT
    source.unpack(copy)
    return copy


def with_workspace(context: Context) -> Context:
    """Return a context whose source is Jenkins' WORKSPACE, if UCX is there and no source is set."""
    workspace = os.environ.get("WORKSPACE")
    if (
        workspace
        and not context.settings.source
        and Path(workspace, "contrib/configure-devel").exists()
    ):
        return context.with_settings(source=workspace)
    return context


def _from_build(build: BuildResult) -> UcxInstallation:
    if entry := build.entry:
        return UcxInstallation(build.prefix, entry.tree, entry.source, build)
    return UcxInstallation(build.prefix, None, None, build)


class UcxBuilds:
    """One task's builds. Each is made when first needed, and one that failed is not tried again."""

    def __init__(self, context: Context) -> None:
        self._context = context
        check_given(context)
        self._made: dict[str, UcxInstallation] = {}
        self._with_gtest: set[str] = set()
        self._failed: dict[str, Reported] = {}

    @functools.cached_property
    def _given(self) -> UcxInstallation | None:
        prefix = self._context.settings.ucx.prefix
        return given_installation(self._context, prefix) if prefix else None

    def script(self) -> UcxScript:
        given = self._given
        return UcxScript.read(given.source, given.version) if given else read_script(self._context)

    def other(self, wanted: UcxBuildConfig, version: str) -> UcxInstallation:
        """Return the UCX that a prefix or a git ref names. A ref is built as `wanted` says."""
        context = configured_for(self._context, wanted)
        if not prefix_named_by(version):
            own = self._given.build if self._given else find_source(context, PROJECT)
            refuse_same_commit(context, PROJECT, version, own.properties)
        build = other_version(context, PROJECT, version)
        if prefix_named_by(version):
            _require_ucx(build.prefix, version)
        return _from_build(build)

    def source_only(self) -> UcxInstallation:
        """Return the given UCX, or else a private copy of the source, which is not built."""
        if self._given:
            return self._given
        context = with_workspace(self._context)
        source = find_source(context, PROJECT)
        copy = Path("SOURCE") if context.dry_run else _private_copy(context, source)
        return UcxInstallation.unbuilt(copy, {"source": source.description, **source.properties})

    def get(self, wanted: UcxBuildConfig, *, with_gtest: bool) -> UcxInstallation:
        mode = "given" if self._given else wanted.mode
        if self._given:
            self._made.setdefault(mode, self._given)
        if mode not in self._made:
            with self._remembering_failure(mode):
                self._made[mode] = build_ucx(self._context, wanted)
        if with_gtest and mode not in self._with_gtest:
            with self._remembering_failure(f"{mode} gtest"):
                self._made[mode] = self._made[mode].with_gtest(self._context)
            self._with_gtest.add(mode)
        return self._made[mode]

    @contextlib.contextmanager
    def _remembering_failure(self, what: str) -> Iterator[None]:
        if what in self._failed:
            raise self._failed[what]
        try:
            yield
        except Reported as failure:
            self._failed[what] = failure
            raise
