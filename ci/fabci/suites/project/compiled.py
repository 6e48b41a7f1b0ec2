"""Checks that a project's build has used the compiler and the instrumentation of its cell.

A `set(CMAKE_C_COMPILER gcc)`, or a rule that calls gcc by name, silently replaces both.
"""

import mmap
import re
from collections.abc import Iterator
from pathlib import Path

from fabci.builds.under_test import is_instrumented
from fabci.config.instrumentation import INSTRUMENTED
from fabci.execution.files import is_elf, list_tree
from fabci.model.errors import FabciError
from fabci.suites.project.under_test import ProjectUnderTest

_PROBES = re.compile(r"(?:^|/)(?:CMakeFiles|meson-private)/")
"""Where build systems keep the programs with which they have tried the compiler."""
_ANY_COMPILER = re.compile(rb"GCC: \(|clang version \d")
_ADVICE = "The build files must not choose a compiler: fabci gives it in CC and CXX"


def check_compiler(project: ProjectUnderTest) -> None:
    """Raise if the build has programs or libraries, and none is made as the cell says."""
    tree, mode = project.tree, project.configuration.mode
    toolchain = project.configuration.toolchain
    files = list(_linked_files(tree))
    if files and mode in INSTRUMENTED and not any(is_instrumented(one, mode) for one in files):
        raise FabciError(
            f"the mode is {mode}, but neither {files[0].relative_to(tree)} nor anything else in "
            f"the build has {INSTRUMENTED[mode].tool}. {_ADVICE}"
        )
    if not (mark := _mark_of(toolchain.identity[1])) or any(_holds(one, mark) for one in files):
        return
    for file in (one for one in files if _holds(one, _ANY_COMPILER)):
        raise FabciError(
            f"neither {file.relative_to(tree)} nor anything else in the build was compiled by "
            f"{toolchain.cc}. {_ADVICE}"
        )


def _mark_of(version_text: str) -> re.Pattern[bytes] | None:
    """Return what gcc or clang of this `--version` writes into a file's .comment section."""
    if found := re.search(r"clang version \d+\.", version_text):
        return re.compile(re.escape(found[0]).encode())
    if "Free Software Foundation" in version_text and (
        found := re.search(r"\) (\d+)\.", version_text)
    ):
        return re.compile(rb"GCC: \([^\0]*\) %d\." % int(found[1]))
    return None


def _linked_files(tree: Path) -> Iterator[Path]:
    for name in sorted(list_tree(tree)):
        file = tree / name
        if not (_PROBES.search(name) or file.suffix == ".o" or file.is_symlink()) and is_elf(file):
            yield file


def _holds(file: Path, pattern: re.Pattern[bytes]) -> bool:
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as data:
        return bool(pattern.search(data))
