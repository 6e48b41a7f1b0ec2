"""Turns a recipe into the commands that build it, and into the key under which it is cached.

It knows autotools, CMake, Meson and plain make, and compilers that are MPI wrappers, such as mpicc.
"""

import enum
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.builds.cache import CacheEntry
from fabci.builds.instrumenting import InstrumentedCompilers
from fabci.builds.providers import ProviderChoice
from fabci.config.instrumentation import INSTRUMENTED, base_mode
from fabci.config.settings import Part, Recipe
from fabci.execution.files import short_digest
from fabci.execution.machine.toolchain import Toolchain, describe_platform
from fabci.execution.short_commands import check_output, environment_with
from fabci.model.commands import Command, fill
from fabci.model.errors import UsageError

_KEY_VERSION = 1
_KEYED_IF_SET = ("subdirectory", "remove", "make", "copy")
_VARIABLE = re.compile(r"\{env:(\w+)(?:=([^{}]*))?\}")
_COPY = 'to=$1; shift; IFS=; mkdir -p "$to" && for pattern; do cp -RP $pattern "$to" || exit; done'
_INSTALL_IF_POSSIBLE = """said=$(LC_ALL=C make install "$@" 2>&1); status=$?
case $said in *"No rule to make target "?install?".  Stop."*)
    case $said in *"make["[0-9]*"]: *** No rule"*) ;; *) echo No install target; exit 0 ;; esac
esac
printf '%s\\n' "$said"; exit $status"""
"""`make install`, for a Makefile that was written by hand and may lack that target."""
_RELEVANT_VARIABLES = """
    CFLAGS CXXFLAGS CPPFLAGS CCASFLAGS LDFLAGS LIBS CPP AR AS LD NM RANLIB
    CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH LIBRARY_PATH LD_LIBRARY_PATH LD_RUN_PATH
    PKG_CONFIG_PATH PKG_CONFIG_LIBDIR CMAKE_PREFIX_PATH CMAKE_BUILD_TYPE CMAKE_GENERATOR
    CMAKE_TOOLCHAIN_FILE CONFIG_SITE ACLOCAL_PATH CUDA_HOME CUDA_PATH ROCM_PATH LOADEDMODULES
    NVCC_GENCODE FABCI_SPACK_LOCK FABCI_IMAGE
""".split()  # noqa: SIM905
# A make that runs fabci passes its own flags and variables down in these.
_NEVER_INHERITED = ("MAKEFLAGS", "MFLAGS", "MAKELEVEL", "MAKEOVERRIDES", "DESTDIR", "CC", "CXX")
# fabtests must be built with the same sanitizers and kinds of device memory as the library.
_FOR_FABTESTS_TOO = (
    *(f"--with-{memory}" for memory in ("cuda", "ze", "rocr", "neuron", "synapseai")),
    *(f"--enable-{tool}" for tool in ("asan", "lsan", "tsan", "ubsan")),
)
NO_OP_MAKEFILE = "GNUmakefile"
"""GNU make reads this in place of the Makefile beside it, which turns off a deferred directory."""

_MPI_CXX = {"mpicc": "mpicxx", "mpigcc": "mpigxx", "mpiicc": "mpiicpc", "mpiicx": "mpiicpx"}
_MPI_CC = re.compile("|".join(_MPI_CXX))


class StepKind(enum.Enum):
    """What a step is for, which decides whether an incremental build repeats it."""

    CONFIGURE = enum.auto()
    MAKE = enum.auto()
    INSTALL = enum.auto()
    OTHER = enum.auto()


_Commands = Iterator[tuple[StepKind, str, list[str], Path]]
"""The kind, name, arguments and directory of each step."""


@dataclass(frozen=True)
class BuildStep:
    """One command of a build."""

    name: str
    command: Command
    check: Callable[[], str | None] | None = None
    """Runs after the command has succeeded, and says what is wrong, if anything."""
    kind: StepKind = StepKind.OTHER
    part: int = 0
    """The index of the recipe's part that the step builds."""


@dataclass(frozen=True)
class BuildConfiguration:
    """Everything but the source that decides what a build produces."""

    recipe: Recipe
    mode: str
    toolchain: Toolchain
    flags: Sequence[str]
    env: Mapping[str, str]
    providers: ProviderChoice | None
    needs: Mapping[str, Path]
    """The prefixes of the projects that it is built against. Their paths contain their keys."""
    hardware: str

    @property
    def parts(self) -> list[Part]:
        return [Part(".", self.recipe.flags, self.recipe.modes), *self.recipe.then]

    @property
    def _base_mode(self) -> str:
        return base_mode(self.recipe, self.mode)

    @property
    def _instrumented(self) -> InstrumentedCompilers | None:
        if self.mode not in INSTRUMENTED:
            return None
        is_plain_make = self.recipe.system == "make"
        return InstrumentedCompilers(INSTRUMENTED[self.mode], self.toolchain, is_plain_make)

    def key(self, source_digest: str) -> str:
        """Return the cache key, which changes with anything that can change the result."""
        environ = environment_with(self.toolchain.loaded)
        inherited = {name: environ[name] for name in _RELEVANT_VARIABLES if name in environ}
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
            *filter(None, [self.recipe.configure.get(self._base_mode), self.recipe.deferred]),
            *((name, value) for name in _KEYED_IF_SET if (value := getattr(self.recipe, name))),
            *(_mpi_identity(self.toolchain) if self.recipe.mpi else ()),
            *(self._instrumented.identity if self._instrumented else ()),
        ]
        return short_digest(json.dumps(inputs, sort_keys=True), 16)

    def steps(self, entry: CacheEntry, jobs: int, *, ccache: bool) -> Iterator[BuildStep]:
        """Yield the steps lazily, as only the unpacked source shows if autogen is needed."""
        recipe, env = self.recipe, self.environment(entry, jobs, ccache=ccache)
        if recipe.mpi:
            _require_mpi_wrapper(self.toolchain, env)
        if recipe.remove:
            yield BuildStep(
                "remove", Command(["rm", "-rf", "--", *recipe.remove], env, entry.source)
            )
        if self._instrumented:
            env = {**self._instrumented.instrumentation.build_env, **env}
            plain = self._plain_environment(entry, jobs, ccache=ccache)
            for name, command in self._instrumented.preparations(self.tree(entry), plain):
                yield BuildStep(name, command)
        for index, part in enumerate(self.parts):
            flags = self._filled_flags(part, entry, env)
            source, tree = entry.source / part.directory, self.tree(entry) / part.directory
            build = _PartBuild(source, tree, entry.prefix, flags, jobs)
            build.is_instrumented = bool(self._instrumented)
            if index == 0:
                build.script = recipe.configure.get(self._base_mode, build.script)
                build.deferred = recipe.deferred
                build.runs = [[self._fill(word, entry) for word in run] for run in recipe.make]
            for kind, name, argv, cwd in _BUILD_SYSTEMS[recipe.system](build):
                checked = self.providers if name == "configure" and index == 0 else None
                yield BuildStep(
                    f"{part.directory} {name}" if index else name,
                    Command(argv, env, cwd),
                    (lambda: checked.dropped(entry.tree)) if checked else None,  # noqa: B023
                    kind,
                    index,
                )
        for directory, patterns in recipe.copy.items():
            argv = ["sh", "-c", _COPY, "sh", str(entry.prefix / directory), *patterns]
            yield BuildStep(f"copy to {directory}", Command(argv, env, self.tree(entry)))

    @property
    def all_flags(self) -> list[str]:
        return [flag for part in self.parts for flag in self._flags(part)]

    @property
    def can_be_incremental(self) -> bool:
        return self.recipe.incremental and self.toolchain.is_local

    def tree(self, entry: CacheEntry) -> Path:
        """Return the build directory. A plain Makefile builds in the entry's copy of the source."""
        return entry.source if self.recipe.system == "make" else entry.tree

    def make_variables(self, entry: CacheEntry, env: Mapping[str, str | None]) -> list[str]:
        """Return the arguments that each run of make needs, which for a configured tree is none."""
        if self.recipe.system != "make":
            return []
        return _make_variables(entry.prefix, self._filled_flags(self.parts[0], entry, env))

    def _filled_flags(
        self, part: Part, entry: CacheEntry, env: Mapping[str, str | None]
    ) -> list[str]:
        compilers = {"{cc}": env.get("CC") or "cc", "{cxx}": env.get("CXX") or "c++"}
        return [fill(self._fill(flag, entry), compilers) for flag in self._flags(part)]

    def _flags(self, part: Part) -> list[str]:
        own = [*part.flags, *part.modes.get(self._base_mode, [])]
        flags = [_VARIABLE.sub(self._variable, flag) for flag in own]
        if part.directory == ".":
            return [*(self.providers.flags() if self.providers else []), *flags, *self.flags]
        if part.directory == "fabtests" and self.providers:
            of_library = [*self.recipe.modes.get(self.mode, [])] if self._instrumented else []
            passed_on = [
                flag
                for flag in (*of_library, *self.flags)
                if flag.partition("=")[0] in _FOR_FABTESTS_TOO
            ]
            return [*self.providers.fabtests_flags(), *flags, *passed_on]
        return flags

    def _variable(self, found: re.Match[str]) -> str:
        name, default = found.groups()
        inherited = environment_with(self.toolchain.loaded).get(name)
        value: str | None = self._own_env().get(name) or inherited or default
        if value is None:
            raise UsageError(f"the recipe's flag {found.string} needs the variable {name}. Set it")
        return value

    def _fill(self, text: str, entry: CacheEntry) -> str:
        for name, prefix in {**self.needs, "prefix": entry.prefix}.items():
            text = text.replace(f"{{{name}}}", str(prefix))
        return text

    def _own_env(self) -> dict[str, str]:
        return {**self.toolchain.env, **self.recipe.env, **self.env}

    def environment(self, entry: CacheEntry, jobs: int, *, ccache: bool) -> dict[str, str | None]:
        """Return the changes to the environment with which every step runs."""
        env = self._plain_environment(entry, jobs, ccache=ccache)
        if not self._instrumented:
            return env
        ldflags = env.get("LDFLAGS") or os.environ.get("LDFLAGS", "")
        return self._instrumented.environment(self.tree(entry), env, ldflags)

    def _plain_environment(
        self, entry: CacheEntry, jobs: int, *, ccache: bool
    ) -> dict[str, str | None]:
        # Makefiles pass $(CXX) on as one word, and ccache cannot see the compiler in a wrapper.
        ccache = ccache and self.recipe.system != "make" and not self.recipe.mpi
        launcher = ["ccache"] if ccache and shutil.which("ccache") else []
        env = {**self.toolchain.loaded, **dict.fromkeys(_NEVER_INHERITED)}
        for name, program in (("CC", self.toolchain.cc), ("CXX", self.toolchain.cxx)):
            if program and self.recipe.system == "cmake":
                env[name] = program
                language = "C" if name == "CC" else name
                env[f"CMAKE_{language}_COMPILER_LAUNCHER"] = launcher[0] if launcher else None
            elif program:
                env[name] = " ".join([*launcher, program])
        if self.recipe.mpi:
            env |= _mpi_environment(self.toolchain)
        if launcher:  # lets entries, which differ in their paths, share objects
            env |= {"CCACHE_BASEDIR": str(entry.path), "CCACHE_NOHASHDIR": "1"}
        env |= {"AUTOMAKE_JOBS": str(jobs)}
        env |= {name: self._fill(value, entry) for name, value in self._own_env().items()}
        prefixes = list(self.needs.values())
        pkgconfig = [lib / "pkgconfig" for one in prefixes for lib in library_directories(one)]
        search_paths = {"PKG_CONFIG_PATH": pkgconfig, "CMAKE_PREFIX_PATH": prefixes}
        for name, ours in search_paths.items() if self.needs else ():
            inherited = env.get(name) or os.environ.get(name)
            env[name] = ":".join(filter(None, [*map(str, ours), inherited]))
        return env


def library_directories(prefix: Path) -> list[Path]:
    """Return where a prefix has its libraries. Only fabci's own builds always use `lib`."""
    others = [*prefix.glob("lib64"), *prefix.glob(f"lib/{os.uname().machine}-linux-*")]
    return [prefix / "lib", *others]


def deferred_steps(
    directory: Path, jobs: int, arguments: Sequence[str], env: Mapping[str, str | None]
) -> Iterator[BuildStep]:
    """Yield the steps that make a directory which the first build left out."""
    env = {**dict.fromkeys(_NEVER_INHERITED), **env}
    yield BuildStep("resume", Command(["rm", "-f", NO_OP_MAKEFILE], env, directory))
    yield BuildStep("make", Command(["make", f"-j{jobs}", *arguments], env, directory))


@dataclass
class _PartBuild:
    """What a build system needs to know to build one part of a recipe."""

    source: Path
    tree: Path
    prefix: Path
    flags: list[str]
    jobs: int
    script: str = "configure"
    deferred: Sequence[str] = ()
    runs: Sequence[list[str]] = ()
    """The arguments of each run of make, in place of `make` and `make install`."""
    is_instrumented: bool = False


def _autotools(build: _PartBuild) -> _Commands:
    source, tree, prefix = build.source, build.tree, build.prefix
    if not (source / "configure").exists():
        own = source / "autogen.sh"
        if not source.exists() or os.access(own, os.X_OK):  # a dry run has no source yet
            autogen = ["./autogen.sh"]
        else:
            autogen = ["sh", "autogen.sh"] if own.exists() else ["autoreconf", "--install"]
        yield StepKind.CONFIGURE, "autogen", ["env", "NOCONFIGURE=1", *autogen], source
    # A relative path keeps the entry's name out of the objects, so ccache can reuse them.
    configure = os.path.relpath(source / build.script, tree)
    places = [f"--prefix={prefix}", f"--libdir={prefix}/lib"]
    yield StepKind.CONFIGURE, "configure", [configure, *places, *build.flags], tree
    if build.deferred:
        idle = f'for d; do mkdir -p "$d" && echo "%: ; @:" > "$d/{NO_OP_MAKEFILE}" || exit; done'
        yield StepKind.OTHER, "defer", ["sh", "-c", idle, "sh", *build.deferred], tree
    is_handwritten = (source / "Makefile.in").exists() and not (source / "Makefile.am").exists()
    yield from _make_and_install(build, may_lack_install=is_handwritten)


def _cmake(build: _PartBuild) -> _Commands:
    places = [f"-DCMAKE_INSTALL_PREFIX={build.prefix}", "-DCMAKE_INSTALL_LIBDIR=lib"]
    yield (
        StepKind.CONFIGURE,
        "configure",
        ["cmake", "-S", str(build.source), "-B", ".", *places, *build.flags],
        build.tree,
    )
    if build.runs:
        yield from _make_and_install(build)
    else:
        yield (
            StepKind.MAKE,
            "make",
            ["cmake", "--build", ".", "--parallel", str(build.jobs)],
            build.tree,
        )
        yield StepKind.INSTALL, "install", ["cmake", "--install", "."], build.tree


def _meson(build: _PartBuild) -> _Commands:
    tree, source = build.tree, os.path.relpath(build.source, build.tree)
    options = [f"--prefix={build.prefix}", "--libdir=lib"]
    # clang leaves a sanitizer's runtime out of shared libraries, so its symbols are undefined.
    options += ["-Db_lundef=false"] * build.is_instrumented
    setup = ["meson", "setup", *options, *build.flags, ".", source]
    yield StepKind.CONFIGURE, "configure", setup, tree
    # Incremental builds read the compiler's dependency files, which ninja would delete.
    ninja, rules = ["ninja", "-d", "keepdepfile", f"-j{build.jobs}"], tree / "build.ninja"
    for run in build.runs:
        yield StepKind.MAKE, " ".join(["make", *run]), [*ninja, *run], tree
    if not build.runs:
        # From Meson 1.7 on, `all` leaves out the tests' programs. Their target is new in 0.63.
        is_old = rules.exists() and b"meson-test-prereq" not in rules.read_bytes()
        yield StepKind.MAKE, "make", [*ninja, "all", *["meson-test-prereq"] * (not is_old)], tree
        yield StepKind.INSTALL, "install", ["meson", "install", "--no-rebuild"], tree


def _make(build: _PartBuild) -> _Commands:
    variables = _make_variables(build.prefix, build.flags)
    return _make_and_install(build, variables, may_lack_install=True)


def _make_variables(prefix: Path, flags: Sequence[str]) -> list[str]:
    return [f"PREFIX={prefix}", f"prefix={prefix}", *flags]


def _make_and_install(
    build: _PartBuild, variables: Sequence[str] = (), *, may_lack_install: bool = False
) -> _Commands:
    parallel = ["make", f"-j{build.jobs}"]
    for run in build.runs:
        yield StepKind.MAKE, " ".join(["make", *run]), [*parallel, *run, *variables], build.tree
    if not build.runs:
        yield StepKind.MAKE, "make", [*parallel, *variables], build.tree
        lenient = ["sh", "-c", _INSTALL_IF_POSSIBLE, "sh"]
        install = lenient if may_lack_install else ["make", "install"]
        yield StepKind.INSTALL, "install", [*install, *variables], build.tree


_BUILD_SYSTEMS: dict[str, Callable[[_PartBuild], _Commands]] = {
    "autotools": _autotools,
    "cmake": _cmake,
    "meson": _meson,
    "make": _make,
}


def _mpi_environment(toolchain: Toolchain) -> dict[str, str]:
    """Return variables that keep configure or a Makefile from taking another MPI off PATH."""
    cc = Path(toolchain.cc)
    env = {"MPICC": str(cc)}
    sibling = cc.with_name(_MPI_CC.sub(lambda name: _MPI_CXX[name[0]], cc.name))
    if cxx := toolchain.cxx or (sibling != cc and sibling.exists() and str(sibling)):
        env |= {"CXX": cxx, "MPICXX": cxx}
    # Intel's wrappers find their own installation only through this variable.
    if cc.resolve().with_name("mpigcc").exists():
        root = cc.resolve().parents[1]
        env["I_MPI_ROOT"] = str(root.parent if root.name == "intel64" else root)
    return env


def _mpi_identity(toolchain: Toolchain) -> list[int]:
    """Return values that change when the MPI is upgraded in place.

    The wrapper's `--version` shows only the compiler behind it.
    """
    if not toolchain.is_local:
        return []
    status = Path(toolchain.cc).stat()
    return [status.st_size, int(status.st_mtime)]


def _require_mpi_wrapper(toolchain: Toolchain, env: Mapping[str, str | None]) -> None:
    probe = [toolchain.cc, "-E", "-include", "mpi.h", "-x", "c", os.devnull]
    if toolchain.is_local and check_output(*probe, env=env) is None:
        raise UsageError(
            f"this project is built with an MPI compiler wrapper, and {toolchain.cc} cannot "
            "include mpi.h. Install the MPI's development package, or pass --compiler PATH/mpicc"
        )
