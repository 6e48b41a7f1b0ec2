"""Tells the build system and the name of a source tree for which there is no recipe yet."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from fabci.builds.sources import declared_name

BuildSystem = Literal["autotools", "cmake", "meson", "make"]
BUILD_FILES: dict[str, BuildSystem] = {
    "configure.ac": "autotools",
    "CMakeLists.txt": "cmake",
    "meson.build": "meson",
    "configure": "autotools",
    "GNUmakefile": "make",
    "makefile": "make",
    "Makefile": "make",
}
"""The first that a directory has decides. A Makefile may be generated, or only call CMake."""


def build_file_in(directory: Path) -> Path | None:
    return next(filter(Path.is_file, (directory / name for name in BUILD_FILES)), None)


def plain_name(name: str) -> str:
    """Return a project's name in the characters that a recipe's name may have."""
    return re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-_")


def new_recipe_name(declared: str, root: Path, recipes: Collection[str]) -> str:
    """Return the declared name or the directory's. A shipped recipe's would bring its flags."""
    name = plain_name(declared) or plain_name(root.name) or "project"
    return f"{name}-checkout" if name in recipes else name


def name_in(root: Path, system: BuildSystem) -> str:
    """Return the name that a CMake or Meson project gives itself, or ""."""
    file = root / ("CMakeLists.txt" if system == "cmake" else "meson.build")
    return declared_name(file) if system in ("cmake", "meson") and file.is_file() else ""
