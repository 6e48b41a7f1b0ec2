"""Adds the flags of an instrumented mode to a build.

The flags become part of the compiler's command, as in `CC="gcc -fsanitize=thread"`. In CFLAGS they
would replace a project's default flags, or be replaced by its own, and libtool drops some of them.
"""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from fabci.config.instrumentation import Instrumentation
from fabci.execution.machine.toolchain import Toolchain
from fabci.model.commands import Command

_COMPILERS = ("CC", "CXX", "MPICC", "MPICXX")
_SAVE_COUNTS = Path(__file__).with_name("save_counts.c")
_DIRECTORY = ".fabci"
_WRITE_SCRIPT = 'printf \'#!/bin/sh\\nexec %s "$@"\\n\' "$2" > "$1" && chmod +x "$1"'
_COMPILE = 'printf %s "$SOURCE" | "$1" -x c -std=gnu99 -O1 -fPIC -c -o "$2" -'

_Env = Mapping[str, str | None]


@dataclass(frozen=True)
class InstrumentedCompilers:
    """The compilers of one instrumented build, and the files in its tree that they need."""

    instrumentation: Instrumentation
    toolchain: Toolchain
    as_scripts: bool
    """Each compiler is a script, because plain Makefiles pass $(CXX) on as one word."""

    @property
    def flags(self) -> list[str]:
        tool = self.instrumentation
        return [*tool.flags, *(tool.gcc_flags if self._is_gcc else ())]

    @property
    def _is_gcc(self) -> bool:
        return "Free Software Foundation" in self.toolchain.identity[1]

    @property
    def identity(self) -> list[object]:
        """What the instrumentation adds to the key of a build."""
        linked_in = _SAVE_COUNTS.read_text() if self.instrumentation.counts else ""
        return [
            self.flags,
            self._linker_flags(Path()),
            dict(self.instrumentation.build_env),
            linked_in,
        ]

    def environment(self, tree: Path, plain: _Env, ldflags: str) -> dict[str, str | None]:
        """Return the environment `plain` of a build in `tree`, with the instrumentation added."""
        env = dict(plain)
        names = [name for name in _COMPILERS if plain.get(name)]
        if self.as_scripts:
            scripts = {name: str(tree / _DIRECTORY / name.lower()) for name in names}
            # As arguments of make, these also replace a `CC = gcc` in the Makefile.
            arguments = " ".join(f"{name}={script}" for name, script in scripts.items())
            return {**env, **scripts, "MAKEFLAGS": arguments}
        env |= {name: " ".join([str(plain[name]), *self.flags]) for name in names}
        return env | {"LDFLAGS": " ".join([ldflags, *self._linker_flags(tree)]).strip()}

    def preparations(self, tree: Path, plain: _Env) -> Iterator[tuple[str, Command]]:
        """Yield the named commands that create the files which `environment` refers to."""
        directory = tree / _DIRECTORY
        if self.instrumentation.counts:
            argv = ["sh", "-c", _COMPILE, "sh", self.toolchain.cc, "save_counts.o"]
            env = {
                **self.toolchain.loaded,
                **self.toolchain.env,
                "SOURCE": _SAVE_COUNTS.read_text(),
            }
            yield "prepare gcov", Command(argv, env, directory)
        for name in _COMPILERS if self.as_scripts else ():
            if compiler := plain.get(name):
                # clang would warn of the linker's flags whenever it only compiles.
                quiet = [] if self._is_gcc else ["-Wno-unused-command-line-argument"]
                added = shlex.join([*self.flags, *self._linker_flags(tree), *quiet])
                argv = ["sh", "-c", _WRITE_SCRIPT, "sh", name.lower(), f"{compiler} {added}"]
                yield f"prepare {name}", Command(argv, {}, directory)

    def _linker_flags(self, tree: Path) -> list[str]:
        # Once a library is unloaded, the frames of its leaks have no names, and the signal handler
        # of save_counts.c is gone.
        linked_in = [f"-Wl,{tree / _DIRECTORY / 'save_counts.o'}"] * self.instrumentation.counts
        return [*linked_in, "-Wl,-z,nodelete"]
