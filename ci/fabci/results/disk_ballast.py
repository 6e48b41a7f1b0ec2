"""Disk space that is set aside, so that a report can still be saved when the disk fills up."""

import contextlib
import errno
import os
import tempfile
import weakref
from pathlib import Path

_SIZE = 4 << 20


class DiskBallast:
    """Reserves disk space in an unnamed file, which the kernel frees when the process ends."""

    def __init__(self, directory: Path) -> None:
        self._close: weakref.finalize[[], DiskBallast] | None = None
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            file = held.enter_context(tempfile.TemporaryFile(dir=directory))
            os.posix_fallocate(file.fileno(), 0, _SIZE)
            self._close = weakref.finalize(self, held.pop_all().close)

    def give_up_for(self, error: OSError) -> bool:
        """Free the reserved space if `error` is a full disk or quota. Return True if it did."""
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self._close:
            return False
        self._close()
        self._close = None
        return True


def is_full(directory: Path) -> bool:
    """Return True if no block is free. A file system that reports no size is never full."""
    try:
        disk = os.statvfs(directory)
    except OSError:
        return False
    return bool(disk.f_blocks) and not (disk.f_bavail if os.geteuid() else disk.f_bfree)
