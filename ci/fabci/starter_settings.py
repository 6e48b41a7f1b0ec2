"""Works out the fabci.toml of a project for which fabci ships no suites, from its build files."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fabci.builds.checkouts import BUILD_FILES, BuildSystem
from fabci.builds.snapshot import source_files
from fabci.config.project import AUTOMATIC, NO_CHECK, USUAL_MODES
from fabci.execution.short_commands import check_output

_DEFINES_TESTS = {
    "cmake": (
        r"CMakeLists\.txt$|\.cmake$",
        r"(?i)\b(add_test|enable_testing)\s*\(|\(\s*CTest\s*\)",
    ),
    "meson": (r"meson\.build$", r"\btest\s*\("),
    "autotools": (r"\.(am|mk)$", r"(?m)^\s*TESTS\s*\+?="),
}
"""For each build system, the names of its files and the sign of a test in them."""
_MAKEFILES = [name for name, system in BUILD_FILES.items() if system == "make"]
_MPI_WRAPPER = re.compile(r"(?m)^C(?:C|XX)\s*[:?]?=\s*\S*mpi")
_SETTINGS = """\
project = "{project}"

[recipes.{project}]
system = "{system}"
source = "."
{recipe}
# needs = ["libfabric"]  # or "ucx". It is built first, and {{libfabric}} in `flags` is its prefix

# `nox` and `inv run-pipeline` {purpose} each combination.
[matrix]
compilers = {compilers}
modes = {modes}  # every project also has {more_modes}
# against.libfabric = ["v2.1.0", "/opt/libfabric"]  # git refs and prefixes of what it needs

# Programs, client/server pairs and MPI programs can be tests too.
# [tests.latency]
# command = "{{build}}/server --port {{port}}"
# client = "{{build}}/client {{server}} {{port}}"
"""
FIRST_FILES = {
    "Makefile": """\
# Replace this with your project's build. `make check` is to fail if a test does.
all: first_test

check: first_test
\t./first_test

.PHONY: all check
""",
    "first_test.c": """\
/* A first test, to be replaced by your own: a message passes through a pair of sockets. */
#include <string.h>
#include <sys/socket.h>

int main(void)
{
    int ends[2];
    char got[5] = "";

    if (socketpair(AF_UNIX, SOCK_DGRAM, 0, ends) || send(ends[0], "ping", 4, 0) != 4)
        return 1;
    return recv(ends[1], got, 4, 0) != 4 || strcmp(got, "ping");
}
""",
}
"""What a repository without a build gets, so that there is something to build and test."""


def installed_compilers() -> list[str]:
    return [name for name in ("gcc", "clang") if shutil.which(name)] or ["gcc"]


@dataclass(frozen=True)
class ProjectCheckout:
    """The source tree of a project."""

    root: Path
    project: str
    """The name of the project's recipe."""
    system: BuildSystem | None
    """None if it has no build files yet."""

    @property
    def compilers(self) -> list[str]:
        return ["mpicc"] if self._uses_mpi_wrapper else installed_compilers()

    def check(self) -> str:
        """Return the recipe's `check`, which says how the project's tests are run."""
        if not self.system:
            return "check"
        if self.system in _DEFINES_TESTS:
            names, sign = _DEFINES_TESTS[self.system]
            files = (name for name in source_files(self.root) if re.search(names, name))
            if any(re.search(sign, _without_comments(self.root / name)) for name in files):
                return AUTOMATIC
        if self.system in ("cmake", "meson"):
            return NO_CHECK
        if self.system == "autotools" and "check-local" in self._makefile(".am"):
            return "check"
        rules = self._makefile("" if self.system == "make" else ".in")
        is_generated = self.system == "autotools" and self._makefile(".am")
        for target in () if is_generated else ("check", "test", "tests"):
            if re.search(rf"(?m)^(?:[\w-]+[ \t]+)*{target}(?:[ \t]+[\w-]+)*[ \t]*:(?!=)", rules):
                return target
        return NO_CHECK

    def settings(self) -> str:
        """Return the text of fabci.toml."""
        system, check = self.system or "make", self.check()
        modes = list(USUAL_MODES[system])
        # No variable is sure to give a plain Makefile a debug build, but any can be sanitized.
        modes += ["asan"] if system == "make" and all(map(_has_asan, self.compilers)) else []
        return _SETTINGS.format(
            project=self.project,
            system=system,
            recipe="\n".join(self._recipe_lines(system, check)),
            purpose="build" if check == NO_CHECK else "build and test",
            compilers=json.dumps(self.compilers),
            modes=json.dumps(modes),
            more_modes="tsan and cov" if "asan" in modes else "asan, tsan and cov",
        )

    def _recipe_lines(self, system: str, check: str) -> Iterator[str]:
        if self._uses_mpi_wrapper:
            yield "mpi = true  # the compiler is an MPI's wrapper"
        if system == "make":
            yield 'flags = ["CC={cc}", "CXX={cxx}"]  # in place of those that the Makefile sets'
        else:
            for mode, flags in USUAL_MODES[system].items():
                yield f"modes.{mode} = {json.dumps(flags)}"
        if check == NO_CHECK:
            yield f'check = "{check}"  # init found no tests. Remove this line once there are some'
        elif check != AUTOMATIC:
            yield f'check = "{check}"  # the target of make that runs the tests'

    @property
    def _uses_mpi_wrapper(self) -> bool:
        return self.system == "make" and bool(_MPI_WRAPPER.search(self._makefile("")))

    def _makefile(self, suffix: str) -> str:
        return "".join(_without_comments(self.root / f"{name}{suffix}") for name in _MAKEFILES)


def _without_comments(path: Path) -> str:
    return re.sub(r"(?m)^\s*#.*", "", path.read_text("utf-8", "replace")) if path.is_file() else ""


def _has_asan(compiler: str) -> bool:
    link = [compiler, "-fsanitize=address,undefined", "-x", "c", "-", "-o", os.devnull]
    return check_output(*link, data=b"int main(void) { return 0; }\n") is not None
