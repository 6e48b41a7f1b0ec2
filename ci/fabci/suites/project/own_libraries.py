"""Finds the shared libraries of a build tree that its programs would otherwise not load.

CMake and Meson point a program to them with RUNPATH. LD_LIBRARY_PATH comes before that, and may
hold an installed release of the same library. On a host with a copy of the tree, the path is wrong.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from fabci.execution.files import is_elf, list_tree
from fabci.execution.short_commands import check_output

_SHARED_LIBRARY = re.compile(r"\.so(?:\.\d+)*$")
_NEEDED = re.compile(r"\(NEEDED\).*?\[(.*)\]")
_RUN_PATH = re.compile(r"\(R(?:UN)?PATH\).*?\[(.*)\]")
_ORIGIN = re.compile(r"\$ORIGIN|\$\{ORIGIN\}")


def own_library_directories(tree: Path, is_at_risk: Callable[[str], bool]) -> list[Path]:
    """Return the directories that hold the libraries for whose names `is_at_risk` is true.

    A directory is left out if putting it first would change what any program is meant to load, as
    when it holds a mock that only some tests use.
    """
    files = [tree / name for name in sorted(list_tree(tree))]
    libraries = [file for file in files if _SHARED_LIBRARY.search(file.name)]
    if not any(is_at_risk(library.name) for library in libraries):
        return []
    loaded_from: defaultdict[str, set[Path | None]] = defaultdict(set)
    for file in files:
        if file.is_symlink() or not os.access(file, os.X_OK) or not is_elf(file):
            continue
        tags = check_output("readelf", "--dynamic", file) or ""
        run_path = [
            Path(os.fspath(file.parent).join(_ORIGIN.split(entry)))
            for text in _RUN_PATH.findall(tags)
            for entry in filter(None, text.split(":"))
        ]
        for name in _NEEDED.findall(tags):
            found = (directory.resolve() for directory in run_path if (directory / name).exists())
            loaded_from[name].add(next(found, None))
    used = [library for library in libraries if library.name in loaded_from]
    ambiguous = {one.parent for one in used if loaded_from[one.name] != {one.parent.resolve()}}
    return sorted({one.parent for one in used if is_at_risk(one.name)} - ambiguous)
