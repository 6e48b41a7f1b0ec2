"""Compiler names and the programs that they stand for."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from fabci.config.settings import Compiler
from fabci.model.errors import unknown

_CXX = {
    "gcc": "g++",
    "clang": "clang++",
    "cc": "c++",
    "icx": "icpx",
    "icc": "icpc",
    "armclang": "armclang++",
    "amdclang": "amdclang++",
    "nvc": "nvc++",
}
_FAMILY = re.compile(rf"(?P<before>.*[/-])?(?P<family>{'|'.join(_CXX)})(?P<after>-[\d.]+)?")


def compiler_for(name: str, defined: Mapping[str, Compiler]) -> Compiler:
    """Resolve a name from `[compilers]`, a well-known compiler, or any program on PATH.

    A well-known compiler that is not installed is valid: it is missing, not misspelt.
    """
    if name in defined:
        return defined[name]
    if found := _FAMILY.fullmatch(name):
        return Compiler(
            name, f"{found['before'] or ''}{_CXX[found['family']]}{found['after'] or ''}"
        )
    if shutil.which(name):
        return Compiler(name)
    raise ValueError(unknown("compiler", name, [*_CXX, *defined]))


def compiler_label(name: str) -> str:
    """The name as it appears in session and suite names."""
    return Path(name).name
