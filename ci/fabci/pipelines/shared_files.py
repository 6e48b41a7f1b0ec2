"""Sees the files that another machine has just written on a shared file system.

An NFS client remembers that a file does not exist, and a file's size, for up to a minute. But it
asks the server whenever a file or directory is opened, and forgets what it knew of a directory that
has changed. So a directory is listed before a name in it is looked up.
"""

import contextlib
import os
from pathlib import Path


class Listings:
    """Tells which files exist at one moment. Each directory is listed once."""

    def __init__(self) -> None:
        self._names: dict[Path, set[str]] = {}

    def has(self, path: Path) -> bool:
        if path.parent not in self._names:
            self._names[path.parent] = set()
            with contextlib.suppress(OSError):
                self._names[path.parent].update(os.listdir(path.parent))  # noqa: PTH208
        return path.name in self._names[path.parent]


def refresh(path: Path, top: Path) -> None:
    """Drop what this machine remembers about the directories from `top` down to `path`."""
    for directory in reversed(path.parents):
        if directory.is_relative_to(top):
            with contextlib.suppress(OSError), os.scandir(directory):
                pass
