"""Notices when a development package that a build looked for is installed, upgraded or removed.

A package is seen as its headers, libraries and pkg-config or CMake files, wherever they came from.
It matters to a build if its name is a word of the build's configure script, CMake files or logs.
"""

import contextlib
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import msgspec

from fabci.execution.files import list_tree, short_digest
from fabci.execution.short_commands import check_output, run_command

_RECORD = "packages.json"
_NAMES_PACKAGES = re.compile(
    r"(^|/)(configure|config\.log|CMakeLists\.txt|CMakeCache\.txt|meson\.build)$"
    r"|^source/.*(\.cmake|\.mk|[Mm]akefile)$"
)
_PACKAGE_FILE = re.compile(r"(?:lib)?(.+?)(?:\.(?:h|hpp|so|a|pc)|-?[Cc]onfig\.cmake)")
_SEPARATOR = re.compile(r"[-.+]")
_USUAL_DIRECTORIES = ("include", "lib", "lib64")


class _Record(msgspec.Struct):
    directories: list[str]
    words: set[str]
    digest: str


def record_packages(
    place: Path, compiler: str, env: Mapping[str, str | None], flags: Iterable[str]
) -> None:
    """Store what the build in `place` could see."""
    texts = (place / name for name in list_tree(place) if _NAMES_PACKAGES.search(name))
    text = b"\n".join(path.read_bytes() for path in texts if path.is_file()).lower()
    words = {word.decode() for word in set(re.findall(rb"[a-z0-9_]+", text))}
    words |= {
        word[len(start) :] for word in words for start in ("l", "lib") if word.startswith(start)
    }
    cache = str(place.parents[1])  # the builds that it needs are in its key already
    directories = sorted(
        one for one in _search_directories(compiler, env, flags) if not one.startswith(f"{cache}/")
    )
    record = _Record(directories, words, _digest(directories, words))
    (place / _RECORD).write_bytes(msgspec.json.encode(record))


def packages_have_changed(place: Path) -> bool:
    """Tell whether the build in `place` would see other packages now. Without a record, say no."""
    try:
        record = msgspec.json.decode((place / _RECORD).read_bytes(), type=_Record)
    except (OSError, msgspec.DecodeError):
        return False
    return record.digest != _digest(record.directories, record.words)


def _search_directories(
    compiler: str, env: Mapping[str, str | None], flags: Iterable[str]
) -> set[str]:
    """Return where the compiler, the linker and pkg-config look, and the places that flags name."""
    env = {**env, "LC_ALL": "C"}
    verbose = run_command([compiler, "-E", "-v", "-x", "c", os.devnull], env=env).stderr
    found = re.findall(r'(?m)^(?: |ignoring nonexistent directory ")(/[^\s"]+)"?$', verbose)
    linker = check_output(compiler, "-print-search-dirs", env=env) or ""
    found += "".join(re.findall(r"(?m)^libraries: =?(.*)", linker)).split(":")
    found += ["/usr/local/lib", "/usr/local/lib64", "/usr/share/pkgconfig"]
    variables = {**os.environ, **env}
    searched = ["CPPFLAGS", "CFLAGS", "LDFLAGS", "CPATH", "LIBRARY_PATH"]
    searched += ["PKG_CONFIG_PATH", "PKG_CONFIG_LIBDIR", "CMAKE_PREFIX_PATH"]
    named = " ".join([*flags, *(variables.get(name) or "" for name in searched)])
    for path in re.findall(r"(?:^|[\s=:;]|-[IL])(/[^\s:;,]+)", named):
        found += [path, *(f"{path}/{below}" for below in _USUAL_DIRECTORIES)]
    return {os.path.realpath(path) for path in found if path}


def _digest(directories: Iterable[str], words: Collection[str]) -> str:
    files = (file for directory in directories for file in _package_files(directory, words, 3))
    return short_digest("\n".join(sorted(files)), 32)


def _package_files(directory: str, words: Collection[str], depth: int) -> Iterator[str]:
    """Yield the path, size and time of each file that belongs to a package among `words`."""

    def is_named(name: str) -> bool:
        return _SEPARATOR.split(name.lower(), 1)[0] in words

    with contextlib.suppress(OSError), os.scandir(directory) as listing:
        for one in listing:
            if package := _PACKAGE_FILE.fullmatch(one.name):
                if is_named(package[1]):
                    with contextlib.suppress(FileNotFoundError):  # a link that leads nowhere
                        status = one.stat()
                        yield f"{one.path} {status.st_size} {int(status.st_mtime)}"
            elif depth > 1 and one.is_dir() and _may_hold_packages(one, is_named(one.name)):
                yield from _package_files(one.path, words, depth - 1)


def _may_hold_packages(one: os.DirEntry[str], is_named: bool) -> bool:
    """Accept `include/infiniband`, `lib/pkgconfig` and `lib/cmake/ucx`, but not `lib/python3`."""
    above = one.path.split("/")[-3:-1]
    is_wanted = is_named and ("include" in above or "cmake" in above)
    return is_wanted or one.name in ("pkgconfig", "cmake")
