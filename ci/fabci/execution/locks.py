"""Locks between fabci processes. The kernel frees them when their holder dies."""

import contextlib
import errno
import fcntl
import os
import socket
from collections.abc import Iterator
from pathlib import Path


class FileLock:
    """flock(2), used directly for its shared mode and because children can inherit it."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)

    def acquire(self, *, shared: bool = False, wait: bool = True) -> bool:
        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        try:
            fcntl.flock(self.fd, mode if wait else mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def __enter__(self) -> "FileLock":
        return self

    def __exit__(self, *_: object) -> None:
        fcntl.flock(self.fd, fcntl.LOCK_UN)
        os.close(self.fd)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    with FileLock(path) as lock:
        lock.acquire()
        yield


def claim_address(name: str) -> bytes:
    """Return the abstract socket address that `claim` binds for a name."""
    return os.fsencode(f"\0fabci/{name}")[:107]


def claim(name: str) -> socket.socket | None:
    """Take a machine-wide name, or return None when it is taken. Closing the result frees it.

    The name is bound in the abstract socket namespace. That needs no directory that all users
    can write to, and it has the same scope as the ports it guards: one network namespace.
    """
    holder = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        holder.bind(claim_address(name))
    except OSError as error:
        holder.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    return holder
