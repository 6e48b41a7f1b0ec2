"""An Ethernet switch for a lab's RDMA guests: `switch.py SOCKET`.

Each guest's QEMU connects to the Unix socket, and sends frames that are preceded by their length in
four bytes. The switch learns which address is behind which connection, and sends other frames to
all. It is run by its path and imports only the standard library, so that it starts quickly.
"""

import select
import socket
import sys
from dataclasses import dataclass, field
from pathlib import Path

_CHUNK = 1 << 20
_LONGEST_QUEUE = 32 << 20
"""Frames for a guest that is this many bytes behind are dropped, so that it stalls no other."""


@dataclass(eq=False)
class SwitchPort:
    """One guest's connection, with what is not yet a whole frame and what is not yet sent."""

    connection: socket.socket
    received: bytearray = field(default_factory=bytearray)
    queued: bytearray = field(default_factory=bytearray)

    def fileno(self) -> int:
        return self.connection.fileno()


def serve(listener: socket.socket) -> None:
    ports: list[SwitchPort] = []
    learned: dict[bytes, SwitchPort] = {}
    while True:
        sources: list[SwitchPort | socket.socket] = [listener, *ports]
        readable, writable, _ = select.select(sources, [one for one in ports if one.queued], [])
        if listener in readable:
            ports.append(SwitchPort(listener.accept()[0]))
        for port in list(ports):
            try:
                if port in writable:
                    del port.queued[: port.connection.send(port.queued, socket.MSG_DONTWAIT)]
                if port in readable:
                    if not (data := port.connection.recv(_CHUNK)):
                        raise ConnectionResetError
                    port.received += data
                    _forward(port, ports, learned)
            except ConnectionError:
                ports.remove(port)
                port.connection.close()


def _forward(source: SwitchPort, ports: list[SwitchPort], learned: dict[bytes, SwitchPort]) -> None:
    data = source.received
    while len(data) >= (end := 4 + int.from_bytes(data[:4], "big")):
        frame = bytes(data[:end])
        del data[:end]
        learned[frame[10:16]] = source
        known = learned.get(frame[4:10])
        for port in [known] if known else ports:
            if port is not source and len(port.queued) < _LONGEST_QUEUE:
                port.queued += frame


def main(path: str) -> None:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{path}.new")
        listener.listen(socket.SOMAXCONN)
        Path(f"{path}.new").rename(path)  # guests start as soon as the path exists
        serve(listener)


if __name__ == "__main__":
    main(sys.argv[1])
