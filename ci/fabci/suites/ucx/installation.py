"""The UCX to test: a build from the cache, or a prefix and a build tree that the user names."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace
from packaging.version import Version

from fabci.builds.builder import BuildResult, build_deferred
from fabci.builds.delivery import build_for_hosts, prefix_for_hosts
from fabci.config.references import compiler_for
from fabci.context.context import Context
from fabci.context.recorder import Reported
from fabci.execution.hosts import Hosts
from fabci.execution.machine.view import Env
from fabci.model.errors import MissingInput, MissingPart, UsageError

PROJECT = "ucx"
GTEST = "test/gtest"
_CLEAN_WITH_GCC_12 = Version("1.14")


@dataclass(frozen=True)
class UcxInstallation:
    """An installed UCX, with its build tree and its source if they are known."""

    prefix: Path
    tree: Path | None
    source: Path | None
    build: BuildResult

    @property
    def properties(self) -> Mapping[str, str]:
        return {"prefix": str(self.prefix), **self.build.properties, "project": PROJECT}

    @property
    def version(self) -> Version | None:
        header = self.prefix / "include/ucp/api/ucp_version.h"
        text = header.read_text(errors="replace") if header.is_file() else ""
        numbers = re.findall(r"#define UCP_API_M(?:AJ|IN)OR +(\d+)", text)
        return Version(".".join(numbers)) if numbers else None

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

    def make_gtest(self, context: Context) -> None:
        """Build the gtest program, which the build of UCX leaves out until a suite needs it."""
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


def _require_ucx(prefix: Path, name: str) -> None:
    if not (prefix / "bin/ucx_info").exists():
        raise MissingInput(f"{name} has no UCX: bin/ucx_info does not exist")


def given_installation(context: Context, prefix: str) -> UcxInstallation:
    options, build = context.settings.ucx, prefix_for_hosts(context, Path(prefix))
    _require_ucx(build.prefix, prefix)
    if not options.tree:
        return _from_build(build)
    source = _configured(Path(options.tree), "abs_top_srcdir")
    return UcxInstallation(
        build.prefix, Path(options.tree), Path(source) if source else None, build
    )


def _configured(tree: Path, name: str) -> str:
    makefile = tree / "Makefile"
    text = makefile.read_text(errors="replace") if makefile.is_file() else ""
    return found[1].strip() if (found := re.search(rf"^{name} = (.*)", text, re.MULTILINE)) else ""


def build_ucx(
    context: Context, mode: str, env: Env, compiler: str | None = None
) -> UcxInstallation:
    """Build UCX through the cache.

    `env` holds what modules have set, and is part of the cache key.
    """
    settings = context.settings
    changed = {name: value for name, value in env.items() if value is not None}
    name = compiler or settings.compiler
    compilers = dict(settings.compilers)
    if changed:
        known = compiler_for(name, compilers)
        compilers[name] = replace(known, env={**changed, **known.env})
    chosen = with_workspace(context).with_settings(mode=mode, compiler=name, compilers=compilers)
    return _from_build(build_for_hosts(chosen, PROJECT))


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


@dataclass(frozen=True)
class UcxBuildConfig:
    """The build of UCX that a suite asks for."""

    mode: str
    """One of the modes of UCX's recipe."""
    env: Env
    compiler: str | None = None


class UcxBuilds:
    """One task's builds. Each is made when first needed, and one that failed is not tried again."""

    def __init__(self, context: Context) -> None:
        self._context = context
        check_given(context)
        self._made: dict[str, UcxInstallation] = {}
        self._with_gtest: set[str] = set()
        self._failed: dict[str, Reported] = {}

    def get(self, wanted: UcxBuildConfig, *, with_gtest: bool) -> UcxInstallation:
        prefix = self._context.settings.ucx.prefix
        mode = "given" if prefix else wanted.mode
        if prefix and mode not in self._made:
            self._made[mode] = given_installation(self._context, prefix)
        if mode not in self._made:
            with self._remembering_failure(mode):
                self._made[mode] = build_ucx(self._context, mode, wanted.env, wanted.compiler)
        if with_gtest and mode not in self._with_gtest:
            with self._remembering_failure(f"{mode} gtest"):
                self._made[mode].make_gtest(self._context)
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
