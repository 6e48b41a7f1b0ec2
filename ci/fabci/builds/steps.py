"""The commands that build a recipe, and the key under which the result is cached."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.builds import mpi_wrappers
from fabci.builds.cache import Entry
from fabci.builds.providers import ProviderChoice
from fabci.builds.systems import IDLE_MAKEFILE, SYSTEMS, Work
from fabci.config.settings import Part, Recipe
from fabci.execution.files import short_digest
from fabci.execution.machine.toolchain import Toolchain, describe_platform
from fabci.model.commands import Command
from fabci.model.errors import UsageError

_KEY_VERSION = 1
_KEYED_IF_SET = ("subdirectory", "remove", "make", "copy")
_VARIABLE = re.compile(r"\{env:(\w+)(?:=([^{}]*))?\}")
_COPY = 'to=$1; shift; IFS=; mkdir -p "$to" && for pattern; do cp -RP $pattern "$to" || exit; done'
_RELEVANT_VARIABLES = """
    CFLAGS CXXFLAGS CPPFLAGS CCASFLAGS LDFLAGS LIBS CPP AR AS LD NM RANLIB
    CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH LIBRARY_PATH LD_LIBRARY_PATH LD_RUN_PATH
    PKG_CONFIG_PATH PKG_CONFIG_LIBDIR CMAKE_PREFIX_PATH CMAKE_BUILD_TYPE CMAKE_GENERATOR
    CMAKE_TOOLCHAIN_FILE CONFIG_SITE ACLOCAL_PATH CUDA_HOME CUDA_PATH ROCM_PATH LOADEDMODULES
    NVCC_GENCODE
""".split()  # noqa: SIM905
# A make that runs fabci passes its own flags and variables down in these.
_NEVER_INHERITED = ("MAKEFLAGS", "MFLAGS", "MAKELEVEL", "MAKEOVERRIDES", "DESTDIR", "CC", "CXX")
# A sanitizer or a kind of device memory that the library has, its tests need too.
_FOR_FABTESTS_TOO = (
    *(f"--with-{memory}" for memory in ("cuda", "ze", "rocr", "neuron", "synapseai")),
    *(f"--enable-{tool}" for tool in ("asan", "lsan", "tsan", "ubsan")),
)


@dataclass(frozen=True)
class Step:
    name: str
    command: Command
    check: Callable[[], str | None] | None = None
    """Says what is wrong after the command has succeeded."""


@dataclass(frozen=True)
class Configuration:
    """Everything but the source that decides what a build produces."""

    recipe: Recipe
    mode: str
    toolchain: Toolchain
    flags: Sequence[str]
    env: Mapping[str, str]
    providers: ProviderChoice | None
    needs: Mapping[str, Path]
    """The prefixes of the projects it is built against. Their paths hold their keys."""
    hardware: str

    @property
    def parts(self) -> list[Part]:
        return [Part(".", self.recipe.flags, self.recipe.modes), *self.recipe.then]

    def key(self, source_digest: str) -> str:
        inherited = {name: os.environ[name] for name in _RELEVANT_VARIABLES if name in os.environ}
        inputs = [
            _KEY_VERSION,
            source_digest,
            self.recipe.system,
            self.recipe.creates,
            [(part.directory, self._flags(part)) for part in self.parts],
            self.toolchain.identity,
            {**inherited, **self._own_env()},
            {name: str(prefix) for name, prefix in self.needs.items()},
            describe_platform(),
            self.hardware,
            *filter(None, [self.recipe.configure.get(self.mode), self.recipe.deferred]),
            *((name, value) for name in _KEYED_IF_SET if (value := getattr(self.recipe, name))),
            *(mpi_wrappers.identity(self.toolchain) if self.recipe.mpi else ()),
        ]
        return short_digest(json.dumps(inputs, sort_keys=True), 16)

    def steps(self, entry: Entry, jobs: int, *, ccache: bool) -> Iterator[Step]:
        """Lazy, because whether a part needs autogen shows only once the source is there."""
        recipe, env = self.recipe, self.environment(entry, jobs, ccache=ccache)
        if recipe.mpi:
            mpi_wrappers.require(self.toolchain, env)
        if recipe.remove:
            yield Step("remove", Command(["rm", "-rf", "--", *recipe.remove], env, entry.source))
        for index, part in enumerate(self.parts):
            flags = [self._fill(flag, entry) for flag in self._flags(part)]
            source, tree = entry.source / part.directory, self.tree(entry) / part.directory
            work = Work(source, tree, entry.prefix, flags, jobs)
            if index == 0:
                work.script = recipe.configure.get(self.mode, work.script)
                work.deferred = recipe.deferred
                work.runs = [[self._fill(word, entry) for word in run] for run in recipe.make]
            for name, argv, cwd in SYSTEMS[recipe.system](work):
                checked = self.providers if name == "configure" and index == 0 else None
                yield Step(
                    f"{part.directory} {name}" if index else name,
                    Command(argv, env, cwd),
                    (lambda: checked.dropped(entry.tree)) if checked else None,  # noqa: B023
                )
        for directory, patterns in recipe.copy.items():
            argv = ["sh", "-c", _COPY, "sh", str(entry.prefix / directory), *patterns]
            yield Step(f"copy to {directory}", Command(argv, env, self.tree(entry)))

    def tree(self, entry: Entry) -> Path:
        """A plain Makefile builds in the entry's copy of the source."""
        return entry.source if self.recipe.system == "make" else entry.tree

    def _flags(self, part: Part) -> list[str]:
        own = [*part.flags, *part.modes.get(self.mode, [])]
        flags = [_VARIABLE.sub(self._variable, flag) for flag in own]
        if part.directory == ".":
            return [*(self.providers.flags() if self.providers else []), *flags, *self.flags]
        if part.directory == "fabtests" and self.providers:
            passed_on = [flag for flag in self.flags if flag.partition("=")[0] in _FOR_FABTESTS_TOO]
            return [*self.providers.fabtests_flags(), *flags, *passed_on]
        return flags

    def _variable(self, found: re.Match[str]) -> str:
        name, default = found.groups()
        value: str | None = self._own_env().get(name) or os.environ.get(name) or default
        if value is None:
            raise UsageError(f"the recipe's flag {found.string} needs the variable {name}. Set it")
        return value

    def _fill(self, text: str, entry: Entry) -> str:
        for name, prefix in {**self.needs, "prefix": entry.prefix}.items():
            text = text.replace(f"{{{name}}}", str(prefix))
        return text

    def _own_env(self) -> dict[str, str]:
        return {**self.toolchain.env, **self.recipe.env, **self.env}

    def environment(self, entry: Entry, jobs: int, *, ccache: bool) -> dict[str, str | None]:
        # Makefiles pass $(CXX) on as one word, and ccache cannot see the compiler in a wrapper.
        ccache = ccache and self.recipe.system != "make" and not self.recipe.mpi
        launcher = ["ccache"] if ccache and shutil.which("ccache") else []
        env: dict[str, str | None] = dict.fromkeys(_NEVER_INHERITED)
        for name, program in (("CC", self.toolchain.cc), ("CXX", self.toolchain.cxx)):
            if program and self.recipe.system == "cmake":
                env[name] = program
                language = "C" if name == "CC" else name
                env[f"CMAKE_{language}_COMPILER_LAUNCHER"] = launcher[0] if launcher else None
            elif program:
                env[name] = " ".join([*launcher, program])
        if self.recipe.mpi:
            env |= mpi_wrappers.environment(self.toolchain)
        if launcher:  # lets entries, which differ in their paths, share objects
            env |= {"CCACHE_BASEDIR": str(entry.path), "CCACHE_NOHASHDIR": "1"}
        env |= {"AUTOMAKE_JOBS": str(jobs)}
        env |= {name: self._fill(value, entry) for name, value in self._own_env().items()}
        search_paths = {"PKG_CONFIG_PATH": "lib/pkgconfig", "CMAKE_PREFIX_PATH": ""}
        for name, below in search_paths.items() if self.needs else ():
            ours = [str(prefix / below) for prefix in self.needs.values()]
            env[name] = ":".join(filter(None, [*ours, env.get(name) or os.environ.get(name)]))
        return env


def deferred_steps(
    directory: Path, jobs: int, arguments: Sequence[str], env: Mapping[str, str | None]
) -> Iterator[Step]:
    env = {**dict.fromkeys(_NEVER_INHERITED), **env}
    yield Step("resume", Command(["rm", "-f", IDLE_MAKEFILE], env, directory))
    yield Step("make", Command(["make", f"-j{jobs}", *arguments], env, directory))
