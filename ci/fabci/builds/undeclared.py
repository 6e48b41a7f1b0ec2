"""Finds what make has left outdated because a Makefile does not declare what it depends on."""

import contextlib
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from fabci.execution.files import is_elf
from fabci.execution.short_commands import check_output

_INCLUDE = re.compile(rb'(?m)^[ \t]*#[ \t]*include[ \t]*["<](?:[^">\n]*/)?([^">\n]+)')
_STRONG_SYMBOL = re.compile(r"(?m)\[([^][]+)\]: (\S+) [BDRT] ")
"""A line of `nm -AP` for a member of an archive."""


def included_by_any(
    root: Path, sources: Iterable[str], changed: Collection[str], names: Iterable[str]
) -> set[str]:
    """Return those of the `changed` files that any of `sources` includes, directly or not.

    `names` are all files below `root`. The include path is not known, so base names decide.
    """
    if not changed or not (pending := list(sources)):
        return set()
    by_base_name: dict[str, list[str]] = {}
    for name in names:
        by_base_name.setdefault(name.rpartition("/")[2], []).append(name)
    included: set[str] = set()
    while pending:
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            for base_name in _INCLUDE.findall((root / pending.pop()).read_bytes()):
                found = by_base_name.pop(os.fsdecode(base_name), [])
                included.update(found)
                pending += found
    return included.intersection(changed)


def is_plain_archive(name: str) -> bool:
    """Tell whether a file is a static library other than libtool's, whose users Automake knows."""
    return name.endswith(".a") and ".libs/" not in name


def not_linked_again(
    tree: Path, products: Mapping[str, os.stat_result], since: int
) -> Iterator[str]:
    """Yield each static library whose new code an older program or shared library may lack.

    A rule that links with `-lname` often does not depend on the library.
    """
    new = {name for name, status in products.items() if status.st_mtime_ns >= since}
    archives = sorted(filter(is_plain_archive, new))
    if not archives:
        return
    older = [
        _defined_names(tree / name)
        for name, status in products.items()
        if name not in new and status.st_mode & stat.S_IXUSR and is_elf(tree / name)
    ]
    compiled = {name.rpartition("/")[2] for name in new}
    for archive in archives if older else ():
        symbols = _STRONG_SYMBOL.findall(check_output("nm", "-AP", tree / archive) or "")
        # The Makefile may have removed the objects.
        changed = {name for member, name in symbols if member in compiled}
        changed = (changed or {name for _, name in symbols}) - {"main"}
        # A stripped program does not say what it holds.
        if any(not names or names & changed for names in older):
            yield archive


def _defined_names(program: Path) -> set[str]:
    listing = check_output("nm", "-P", "--defined-only", program) or ""
    return {line.partition(" ")[0] for line in listing.splitlines()}
