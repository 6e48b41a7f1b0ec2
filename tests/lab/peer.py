"""A server and a client for tests. Usage: peer.py serve|call tcp|udp PORT [ENDING] [DELAY].

ENDING is an exit code, a signal name, or `hang`. The server takes exactly one message.
"""

import os
import signal
import socket
import sys
import time

role, protocol, port, ending, delay = [*sys.argv[1:], *["0", "0"][len(sys.argv) - 4 :]]
address = ("127.0.0.1", int(port))
time.sleep(float(delay))
with socket.socket(type=socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM) as sock:
    if role == "call":
        sock.connect(address)
        sock.send(b"hello")
        print("sent to", port, flush=True)
    else:
        sock.bind(address)
        if protocol == "tcp":
            sock.listen()
            message = sock.accept()[0].recv(16)
        else:
            message = sock.recv(16)
        assert message == b"hello", message
        print("served on", port, flush=True)
if ending == "hang":
    time.sleep(600)
if ending.startswith("SIG"):
    os.kill(os.getpid(), signal.Signals[ending])
sys.exit(int(ending))
