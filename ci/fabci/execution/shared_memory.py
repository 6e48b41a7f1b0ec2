"""Removes the shared memory that local processes leave when fabci stops them.

shared_memory.sh decides what is theirs, as it does on SSH hosts. It is started only if there is
some shared memory that is newer than the command.
"""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

from msgspec import Struct

from fabci.execution.short_commands import run_command
from fabci.model.debug_log import logger

SCRIPT = Path(__file__).with_name("shared_memory.sh")
_TIMEOUT = 10.0
"""Reading the mappings of a process can block, and that must not keep it from being stopped."""


class SharedMemory(Struct, frozen=True):
    """What is needed to find the shared memory of one command. The ledger stores it."""

    run: str
    """What the processes of the command's run have in their environment."""
    notes: str
    """The directory in which all commands of the run note what is to be removed."""
    before: tuple[str, ...] = ()
    """The objects that existed when the command started."""

    def note(self, pids: Collection[int]) -> None:
        """Note what these processes have made. Call it before they are stopped."""
        if pids and not set(existing_objects()) <= set(self.before):
            self._call("_note_shm", *map(str, pids))

    def remove_noted(self) -> None:
        """Remove all that the run has noted, unless a process still uses it."""
        if _entries(self.notes):
            self._call("_remove_shm")

    def _call(self, *call: str) -> None:
        code = '. "$0"; _shm_run=$1 _shm_notes=$2 _shm_before=$(cat); shift 2; "$@"'
        try:
            run_command(
                ["/bin/sh", "-c", code, SCRIPT, self.run, self.notes, *call],
                data="\n".join(self.before).encode(),
                timeout=_TIMEOUT,
                low_overhead=True,
            )
        except OSError as error:  # as on a full disk; the processes have to end all the same
            logger.warning("cannot look for shared memory: %s", error)


def existing_objects() -> tuple[str, ...]:
    """Return the names that shared_memory.sh has for the shared memory on this machine."""
    names = [f"f{entry.inode()}" for entry in _entries("/dev/shm")]
    with contextlib.suppress(FileNotFoundError):  # a kernel without System V IPC
        rows = Path("/proc/sysvipc/shm").read_text().splitlines()[1:]
        names += [f"s{row.split()[1]}" for row in rows]
    return tuple(names)


def _entries(directory: str) -> list[os.DirEntry[str]]:
    with contextlib.suppress(OSError):
        return list(os.scandir(directory))
    return []
