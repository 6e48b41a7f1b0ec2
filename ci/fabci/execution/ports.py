"""Reserves ports that no other program uses and no other fabci will pick."""

import contextlib
import errno
import random
import socket
from collections.abc import Callable, Iterator

from fabci.execution.locks import claim
from fabci.execution.signals import Signals
from fabci.model.errors import InfrastructureError


@contextlib.contextmanager
def reserve_port(ports: range, accepts: Callable[[int], bool] | None = None) -> Iterator[int]:
    """Hold a port that is free for both TCP and UDP, without binding it.

    The default range lies below the one from which the kernel numbers outgoing connections.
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


@contextlib.contextmanager
def take_turn_at(port: int, signals: Signals, scope: str = "") -> Iterator[None]:
    """Wait until no other test on its host may be using a fixed port, and hold it."""
    name = f"{scope}port/{port}"
    with contextlib.ExitStack() as held:
        signals.wait_for(lambda: (holder := claim(name)) and held.enter_context(holder))
        yield


def loopback_for(port: int) -> str:
    """An address that is reserved by holding `port`. Linux answers on all of 127.0.0.0/8."""
    return f"127.{port // 256}.{port % 256}.1"


def is_free(port: int) -> bool:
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
