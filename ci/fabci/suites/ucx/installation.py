"""A UCX to test: one from the cache, or a prefix and a build tree that the user names."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace
from packaging.version import Version

from fabci.builds.builder import Build, build_at, build_deferred, build_project
from fabci.model.compilers import compiler_for
from fabci.model.errors import UsageError
from fabci.run import Run
from fabci.suites.ucx.job import Env

PROJECT = "ucx"
GTEST = "test/gtest"
_CLEAN_WITH_GCC_12 = Version("1.14")


@dataclass(frozen=True)
class Installation:
    prefix: Path
    tree: Path | None
    source: Path | None
    build: Build

    @property
    def properties(self) -> Mapping[str, str]:
        return {**self.build.properties, "project": PROJECT, "prefix": str(self.prefix)}

    @property
    def version(self) -> Version | None:
        header = self.prefix / "include/ucp/api/ucp_version.h"
        text = header.read_text(errors="replace") if header.is_file() else ""
        numbers = re.findall(r"#define UCP_API_M(?:AJ|IN)OR +(\d+)", text)
        return Version(".".join(numbers)) if numbers else None

    def configured(self, name: str) -> str:
        """A variable that configure has set. Empty without a build tree."""
        return _configured(self.tree, name) if self.tree else ""

    def library_path(self, env: Env) -> dict[str, str]:
        """Keeps a module's UCX, or the shell's, from being loaded in place of this one."""
        own = [
            path for name in ("lib", "lib64") if (path := self.prefix / name / "libucs.so").exists()
        ]
        others = env.get("LD_LIBRARY_PATH", os.environ.get("LD_LIBRARY_PATH"))
        search = ":".join(filter(None, [*(str(path.parent) for path in own), others]))
        return {"LD_LIBRARY_PATH": search} if own else {}

    def make_gtest(self, run: Run) -> None:
        # Older releases' tests trip over warnings that their compilers did not have yet.
        is_old = self.version and self.version < _CLEAN_WITH_GCC_12
        build_deferred(run, self.build, GTEST, ["CXXFLAGS=-Wno-error"] if is_old else [])


def given_installation(run: Run) -> Installation | None:
    options = run.settings.ucx
    for flag, path in (("prefix", options.prefix), ("tree", options.tree)):
        if path and not Path(path).is_dir():
            raise UsageError(f"the {flag} {path} is not a directory")
    if not options.prefix:
        if options.tree:
            raise UsageError("--tree needs --prefix, where that build is installed")
        return None
    if not (Path(options.prefix) / "bin/ucx_info").exists():
        raise UsageError(f"{options.prefix} has no UCX: bin/ucx_info does not exist")
    build = build_at(run, Path(options.prefix))
    if not options.tree:
        return _of(build)
    source = _configured(Path(options.tree), "abs_top_srcdir")
    return Installation(build.prefix, Path(options.tree), Path(source) if source else None, build)


def _configured(tree: Path, name: str) -> str:
    makefile = tree / "Makefile"
    text = makefile.read_text(errors="replace") if makefile.is_file() else ""
    return found[1].strip() if (found := re.search(rf"^{name} = (.*)", text, re.MULTILINE)) else ""


def build_ucx(run: Run, mode: str, env: Env, compiler: str | None = None) -> Installation:
    """`env` holds what modules have changed. It is part of the build's identity."""
    settings = run.settings
    changed = {name: value for name, value in env.items() if value is not None}
    name = compiler or settings.compiler
    compilers = dict(settings.compilers)
    if changed:
        known = compiler_for(name, compilers)
        compilers[name] = replace(known, env={**changed, **known.env})
    chosen = with_workspace(run).with_settings(mode=mode, compiler=name, compilers=compilers)
    return _of(build_project(chosen, PROJECT))


def with_workspace(run: Run) -> Run:
    """Jenkins checks UCX out in WORKSPACE."""
    workspace = os.environ.get("WORKSPACE")
    if (
        workspace
        and not run.settings.source
        and Path(workspace, "contrib/configure-devel").exists()
    ):
        return run.with_settings(source=workspace)
    return run


def _of(build: Build) -> Installation:
    if entry := build.entry:
        return Installation(build.prefix, entry.tree, entry.source, build)
    return Installation(build.prefix, None, None, build)
