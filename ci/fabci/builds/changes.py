"""Decides whether make can be trusted with a change to the source, or the build must be cold.

make sees only the dependencies that a Makefile declares, and configure declares none. So fabci
records which source files each step really read, and checks afterwards that make acted on them.
"""

import contextlib
import os
import re
import stat
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

_COMPILED = re.compile(r"\.(c|cc|cpp|cxx|C|cu|hip|S|s|[fF](90|95|03|08)?)$")
_INCLUDED = re.compile(r"\.(h|hh|hpp|hxx|cuh|inl|inc)$")
_BUILD_FILE = re.compile(
    r"\.(ac|am|in|m4|mk|cmake)$|(^|/)(CMakeLists\.txt|configure|autogen\.sh|GNUmakefile|[Mm]akefile)$"
    r"|(^|/)meson(\.build|\.options|_options\.txt)$|\.wrap$"
)
_NEVER_BUILT_FROM = re.compile(r"\.(md|rst|[1-9])$|^\.git")
_LOOKS_FOR = r"(?:\b(?:wildcard|EXISTS|AC_CHECK_FILES?|s?include|cat)\b|(?:test|\[|!) +-[efrsx] )"
"""How a build file asks for a file that need not exist. A failed look leaves no access time."""
_FIRST_PREREQUISITE = 1024
"""A dependency file names the file that was compiled within this many bytes."""


class ColdBuildNeeded(Exception):
    """An incremental build might differ from a cold one. The message says why."""


class Reads(msgspec.Struct):
    """The source files that were read, by the kind of step that read them."""

    configure: set[str] = set()
    make: set[str] = set()
    deferred: set[str] = set()
    """By make, in the directories that are made only on demand."""


def is_code(name: str) -> bool:
    """Tell whether a file is one that a compiler reads."""
    return bool(_COMPILED.search(name) or _INCLUDED.search(name))


def is_compiled(name: str) -> bool:
    """Tell whether a file is one that a compiler is given, and no header."""
    return bool(_COMPILED.search(name))


def is_dependency_file(name: str) -> bool:
    """Tell whether a file is one in which a compiler lists what an object was made from."""
    return name.endswith((".Po", ".Plo", ".d"))


def take_reads(root: Path, names: Iterable[str]) -> set[str]:
    """Return the files that were read since the last call, as their access times show."""
    read = set()
    for name in names:
        with contextlib.suppress(FileNotFoundError):  # a recipe may remove files
            status = os.lstat(path := f"{root}/{name}")
            if status.st_atime_ns and stat.S_ISREG(status.st_mode):
                read.add(name)
                os.utime(path, ns=(0, status.st_mtime_ns))
    return read


def records_reads(file: Path) -> bool:
    """Try on `file` whether its file system keeps access times, which `noatime` and NFS do not."""
    take_reads(file.parent, [file.name])
    file.read_bytes()
    return bool(take_reads(file.parent, [file.name]))


def assumed_reads(names: Iterable[str]) -> set[str]:
    """Return the files that make may have read, where access times cannot tell."""
    return {name for name in names if not _NEVER_BUILT_FROM.search(name)}


@dataclass(frozen=True)
class ExpectedWork:
    """What make has to do about the changed files for its result to be believed."""

    dependency_files: Mapping[str, str]
    """Those that the compiler must write again, each with a changed file that it lists."""
    sources: Collection[str]
    """Changed files that no dependency file lists, and that must be read again."""


def expected_work(
    before: Collection[str],
    after: Collection[str],
    changed: Collection[str],
    reads: Reads,
    dependency_files: Mapping[str, Path],
) -> ExpectedWork:
    """Return what make must do about the `changed` files, or raise ColdBuildNeeded.

    `before` and `after` are the names of all source files.
    """
    for name in changed:
        verb = "was added" if name not in before else "changed" if name in after else "was deleted"
        is_read = name in reads.make or name in reads.deferred
        if name in reads.configure:
            raise ColdBuildNeeded(f"{name} {verb}, and configure reads it")
        # A new file of code can hide another on the include path, or match a wildcard.
        if _BUILD_FILE.search(name) or (is_code(name) and name not in before):
            raise ColdBuildNeeded(f"{name} {verb}")
        if is_read and name not in after:
            raise ColdBuildNeeded(f"{name} {verb}, and make reads it")
    read = [name for name in changed if name in reads.make or name in reads.deferred]
    listing = files_that_list(read, dependency_files)
    unlisted = [name for name in read if not listing[name]]
    for name in unlisted:
        if not is_compiled(name):
            raise ColdBuildNeeded(f"{name} changed, and no compiler has listed what depends on it")
    return ExpectedWork(
        {file: name for name in read for file in listing[name]},
        [name for name in unlisted if name in reads.make],
    )


def check_not_looked_for(root: Path, names: Collection[str], reads: Reads) -> None:
    """Raise ColdBuildNeeded if a build file asks whether one of these files exists."""
    if not names:
        return
    by_base_name = {Path(name).name: name for name in names}
    words = "|".join(map(re.escape, by_base_name))
    asking = re.compile(rf"{_LOOKS_FOR}[^\n;|&]*?(?<![\w.-])({words})(?![\w.-])")
    for file in filter(_BUILD_FILE.search, sorted(reads.configure | reads.make)):
        with contextlib.suppress(FileNotFoundError):
            if found := asking.search(os.fsdecode((root / file).read_bytes())):
                name = by_base_name[found[1]]
                raise ColdBuildNeeded(f"{name} was added or deleted, and {file} looks for it")


def compiled_unlisted(names: Iterable[str], dependency_files: Mapping[str, Path]) -> list[str]:
    """Return the files among `names` that a compiler takes, and that have no dependency file."""
    compiled = list(filter(is_compiled, names))
    listing = files_that_list(compiled, dependency_files, _FIRST_PREREQUISITE)
    return [name for name in compiled if not listing[name]]


def files_that_list(
    sources: Collection[str], dependency_files: Mapping[str, Path], size: int = -1
) -> dict[str, list[str]]:
    """Return, for each of `sources`, the dependency files that list it within `size` bytes."""
    listing: dict[str, list[str]] = {name: [] for name in sources}
    by_base_name: dict[str, list[str]] = {}
    for name in sources:
        by_base_name.setdefault(Path(name).name, []).append(name)
    for file, path in dependency_files.items() if sources else ():
        with path.open("rb") as opened:
            words = set(os.fsdecode(opened.read(size)).split())
        for word in words:
            for name in by_base_name.get(word.rpartition("/")[2], ()):
                # The path is relative to the compiler's directory, which the file does not give.
                tail = re.sub(r"^(\.\./)*", "/", os.path.normpath(word))
                if tail.endswith(f"/source/{name}") or f"/{name}".endswith(tail):
                    listing[name].append(file)
    return listing
