"""Locks between fabci processes, and the reservation of ports that is built on them.

The kernel frees every one of these locks when its holder dies.
"""

import contextlib
import errno
import fcntl
import os
import random
import socket
import struct
import uuid
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from fabci.execution.signals import Signals
from fabci.model.errors import InfrastructureError


class FileLock:
    """A lock on a file. It uses flock(2), which has a shared mode and which children inherit."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)

    def acquire(self, *, shared: bool = False, wait: bool = True) -> bool:
        """Take the lock. Without `wait`, return False if another process holds it."""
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
    """Hold an exclusive lock on a file for the length of the block."""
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


def wait_for_claim(name: str, signals: Signals) -> socket.socket:
    """Wait until a machine-wide name is free, and claim it. Closing the result frees it."""
    holder: socket.socket | None = None

    def is_claimed() -> bool:
        nonlocal holder
        holder = claim(name)
        return holder is not None

    signals.wait_for(is_claimed, what=f"the lock {name}")
    assert holder
    return holder


def describe_holders(names: Collection[str]) -> str:
    """Name the processes that have claimed any of `names`.

    Their command lines are not shown, because those may hold secrets.
    """
    import psutil  # slow to import, and needed only after a long wait

    # /proc shows the null byte that starts an abstract address as "@".
    addresses = {"@" + os.fsdecode(claim_address(name)[1:]) for name in names}
    holders = []
    with contextlib.suppress(psutil.Error, OSError):
        pids = {one.pid for one in psutil.net_connections("unix") if str(one.laddr) in addresses}
        holders = [_describe_process(pid) for pid in sorted(filter(None, pids))]
        if None in pids:
            holders.append("a fabci of another user or container")
    return ", ".join(holders) or "another fabci"


def _describe_process(pid: int) -> str:
    import psutil

    try:
        process = psutil.Process(pid)
        return f"pid {pid} ({process.name()} of {process.username()}, in {process.cwd()})"
    except psutil.Error:
        return f"pid {pid}"


@contextlib.contextmanager
def reserve_port(ports: range, accepts: Callable[[int], bool] | None = None) -> Iterator[int]:
    """Reserve a port that is free for both TCP and UDP, without binding it.

    No other fabci picks the port during the block. `accepts` replaces the local check that it is
    free. The default range lies below the one from which the kernel numbers outgoing connections.
    """
    first = random.randrange(len(ports))
    for offset in range(len(ports)):
        port = ports[(first + offset) % len(ports)]
        if holder := claim(f"port/{port}"):
            with holder:
                if (accepts or is_free)(port):
                    yield port
                    return
    raise InfrastructureError(f"no free port in {ports[0]}-{ports[-1]}. Widen the setting `ports`")


def hold_fixed_port(port: int, signals: Signals, scope: str = "") -> socket.socket:
    """Wait until no other test on the host may be using a fixed port, and claim it."""
    return wait_for_claim(f"{scope}port/{port}", signals)


def loopback_for(port: int) -> str:
    """Return the address that is reserved along with `port`. Linux answers on all of 127/8."""
    return f"127.{port // 256}.{port % 256}.1"


def psm_uuid_for(port: int) -> str:
    """Return a random UUID for which psm2 and psm3 start their name server on `port`.

    They take the sum of the UUID's eight 16-bit words as the port.
    """
    words = [random.getrandbits(16) for _ in range(7)]
    return str(uuid.UUID(bytes=struct.pack("<8H", *words, (port - sum(words)) % 2**16)))


def is_free(port: int) -> bool:
    """Tell whether a port can be bound on this machine, for TCP and UDP over IPv4 and IPv6."""
    # Without SO_REUSEADDR, a port in TIME_WAIT counts as taken, as it would for many servers.
    for family in (socket.AF_INET, socket.AF_INET6):
        for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
            try:
                with socket.socket(family, kind) as trial:
                    trial.bind(("", port))
            except OSError as error:
                if error.errno in (errno.EADDRINUSE, errno.EACCES):
                    return False
    return True
