"""The sockets of a local process. Never found by connecting: that may use up its one accept."""

import contextlib
import socket
from collections.abc import Collection

import psutil

from fabci.execution.supervisor import Process


def listens(server: Process, ports: Collection[int] | None) -> bool:
    """A socket of the server's own listens (TCP) or is bound (UDP). None means on any port."""
    return _has_socket(server.pid, ports) or any(
        _has_socket(member.pid, ports)
        for member in server.family.members()
        if member.pid != server.pid
    )


def _has_socket(pid: int, ports: Collection[int] | None) -> bool:
    with contextlib.suppress(psutil.Error, OSError):
        for own in psutil.Process(pid).net_connections("inet"):
            bound = own.type == socket.SOCK_DGRAM and own.laddr and not own.raddr
            open_ = bound or own.status == psutil.CONN_LISTEN
            if open_ and (ports is None or own.laddr.port in ports):
                return True
    return False
