"""Copies what a warm tree has built into a cache entry, as if it had been built there.

Builds write their own path into run paths, provider directories, scripts and libtool archives. The
paths of a warm tree and of its entries are equally long, so one can replace the other in any file.
A file that does not name the path is shared with the previous entry by a hard link.
"""

import contextlib
import os
import stat
import struct
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_SHF_ALLOC = 2
_PIECE = 8
"""A compiler may store a string in pieces of this many bytes, inside instructions."""


class NotRelocatable(Exception):
    """The installed file that the message names holds the path in pieces."""


@dataclass
class Relocation:
    """One copy from a warm tree to an entry."""

    tree: Path
    entry: Path
    previous: Path | None = None
    """The entry that was copied from the tree last. It may have been removed since."""
    edited_in_previous: Collection[str] = ()
    edited: set[str] = field(default_factory=set)
    """The files in which the path was replaced."""
    written: int = 0
    """The size of the files that are not shared."""
    _copies: dict[tuple[str, int, int], Path] = field(default_factory=dict)
    """The edited files, by their base name, size and mode."""

    def __post_init__(self) -> None:
        self._old, self._new = (
            os.fsencode("/".join(path.parts[-2:])) for path in (self.tree, self.entry)
        )
        assert len(self._old) == len(self._new)

    def copy(self, files: Mapping[str, os.stat_result]) -> None:
        """Copy these directories, links and files. A directory must come before its content."""
        # The prefix comes last, as an installed file may take the time of its twin in the tree.
        for name in sorted(files, key=lambda name: name.startswith("prefix")):
            if stat.S_ISDIR((status := files[name]).st_mode):
                (self.entry / name).mkdir(parents=True, exist_ok=True)
            elif stat.S_ISLNK(status.st_mode):
                target = os.fsencode((self.tree / name).readlink())
                (self.entry / name).symlink_to(os.fsdecode(target.replace(self._old, self._new)))
            elif stat.S_ISREG(status.st_mode) and not self._share(name, status):
                self._copy_file(name, status)

    def _copy_file(self, name: str, status: os.stat_result) -> None:
        data, copy = (self.tree / name).read_bytes(), self.entry / name
        mode, is_installed = stat.S_IMODE(status.st_mode) & ~0o222, name.startswith("prefix/")
        twin = copy
        # Objects are most of a build, and their debug information alone may stay as it is.
        if self._old in data and not (name.endswith(".o") and _only_in_debug_info(self._old, data)):
            data = data.replace(self._old, self._new)
            self.edited.add(name)
            twin = self._copies.setdefault((copy.name, len(data), mode), copy)
        if is_installed and self._has_piece_of_key(data):
            raise NotRelocatable(name)
        if is_installed and twin != copy and twin.read_bytes() == data:
            copy.hardlink_to(twin)
            return
        copy.write_bytes(data)
        copy.chmod(mode)
        os.utime(copy, ns=(status.st_mtime_ns, status.st_mtime_ns))
        self.written += len(data)

    def _share(self, name: str, status: os.stat_result) -> bool:
        """Link to the previous entry's file, if that is still a copy of the tree's."""
        if self.previous and name not in self.edited_in_previous:
            with contextlib.suppress(OSError):
                if _version(os.lstat(earlier := f"{self.previous}/{name}")) == _version(status):
                    os.link(earlier, f"{self.entry}/{name}")
                    return True
        return False

    def _has_piece_of_key(self, data: bytes) -> bool:
        """Look for the end of the tree's name. However that is cut, one piece lies wholly in it."""
        key = os.fsencode(self.tree.name[-2 * _PIECE :])
        return any(key[start : start + _PIECE] in data for start in range(_PIECE + 1))


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_mode & ~0o222


def _only_in_debug_info(text: bytes, data: bytes) -> bool:
    """Tell whether an object file has `text` in none of the sections that a program loads."""
    if not data.startswith(_ELF_64_LITTLE_ENDIAN):
        return False
    try:
        table, size, count = struct.unpack_from("<40xQ10xHH", data)
        sections = [struct.unpack_from("<8xQ8xQQ", data, table + i * size) for i in range(count)]
    except struct.error:
        return False
    return bool(sections) and not any(
        flags & _SHF_ALLOC and data.find(text, start, start + length) >= 0
        for flags, start, length in sections
    )
