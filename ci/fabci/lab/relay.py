"""The ProxyCommand of a lab: `relay.py ADDRESS PORT` joins its standard streams to a connection.

Handing ssh the socket instead would keep its ConnectTimeout from working on a host that is
disconnected. This is run by its path and imports only the standard library, so that it starts
quickly.
"""

import os
import select
import socket
import sys

_CHUNK = 1 << 16


def relay(address: str, port: int) -> None:
    with socket.socket() as peer:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        peer.setblocking(False)
        peer.connect_ex((address, port))
        # Waiting for the peer to take data must not outlast ssh, whose end shows as a hang-up.
        writable = select.poll()
        writable.register(peer, select.POLLOUT)
        writable.register(0, 0)
        while True:
            readable, _, _ = select.select([0, peer.fileno()], [], [])
            for source in readable:
                if not (data := os.read(source, _CHUNK)):
                    return
                while data:
                    if source != 0:
                        data = data[os.write(1, data) :]
                    elif peer.fileno() in dict(writable.poll()):
                        data = data[peer.send(data) :]
                    else:
                        return


if __name__ == "__main__":
    try:
        relay(sys.argv[1], int(sys.argv[2]))
    except (BrokenPipeError, ConnectionResetError):
        sys.exit(1)
    except OSError as error:
        sys.exit(f"connect to host {sys.argv[1]} port {sys.argv[2]}: {error.strerror}")
