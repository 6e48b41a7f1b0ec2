"""Starts `fabci`, `inv` and `nox` by forking a Python process that has imported fabci already.

That spares each command the start of Python and the imports, which are most of its cost.
`TEST_FABCI_FORK=0` turns it off.
"""

import atexit
import contextlib
import io
import os
import pickle
import resource
import selectors
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.lab import fork_server

PROGRAMS = ("fabci", "inv", "nox")
_READ_AT_START_UP = ("PYTHON", "LD_", "LC_", "LANG", "TZ", "GLIBC_")
"""The prefixes of the variables that Python and the C library read only when they start."""
_READ_AGAIN_BY_FABCI = {"FABCI_CONFIG", "FABCI_PLUGINS"}
"""Importing the tasks loads the plug-ins. Unlike `inv` and `nox`, `fabci` then does so again."""
_PADDING = "x" * fork_server.MAX_REQUEST
_servers = []


def _inherited_state():
    """What a child would inherit from this process, and a test may have changed."""
    status = Path("/proc/thread-self/status").read_text().splitlines()
    return (
        [line for line in status if line.startswith(("Umask", "Uid", "Gid", "Cpus_allowed"))],
        [Path("/proc/thread-self/ns", kind).readlink() for kind in ("mnt", "net", "user")],
        [resource.getrlimit(kind) for kind in (resource.RLIMIT_NOFILE, resource.RLIMIT_FSIZE)],
    )


class _Server:
    """A running `fork_server`. It runs one command at a time, and ends when this process does."""

    def __init__(self, env):
        self.env, self.state, self.is_busy = env, _inherited_state(), False
        self.connection, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        argv = [sys.executable, "-m", fork_server.__name__, str(theirs.fileno()), _PADDING]
        with theirs:
            self.process = subprocess.Popen(
                ["/usr/bin/env", "--default-signal=INT,HUP", *argv],
                env={**env, "PADDING": _PADDING},
                cwd=Path(__file__).parents[2],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        # Many tests set HOME. sysconfig and Nox read it, for directories that no test uses.
        self.read_at_import = self.receive() - {"HOME"}
        atexit.register(self.close)

    def receive(self, timeout=None):
        self.connection.settimeout(timeout)
        answer = self.connection.recv(fork_server.MAX_REQUEST)
        assert answer, "the fork server has ended; try TEST_FABCI_FORK=0"
        return pickle.loads(answer)

    def can_run(self, program, env):
        """True if a new Python with this environment would start as the server did."""
        changed = {name for name, _ in env.items() ^ self.env.items()}
        changed -= _READ_AGAIN_BY_FABCI if program == "fabci" else set()
        return (
            not changed & self.read_at_import
            and not any(name.startswith(_READ_AT_START_UP) for name in changed)
            and self.state == _inherited_state()
        )

    def close(self):
        self.connection.close()
        self.process.kill()
        self.process.wait()


class ForkedProcess:
    """The part of `subprocess.Popen` that is needed to collect a command's output and status."""

    def __init__(self, server, args, request):
        self.args, self.returncode, self._server = args, None, server
        self._readers, writers = zip(os.pipe(), os.pipe(), strict=True)
        descriptors = [os.open(os.devnull, os.O_RDWR), *writers]
        server.is_busy = True
        socket.send_fds(server.connection, [request], descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        self.pid = server.receive()

    def communicate(self, timeout):
        deadline = time.monotonic() + timeout
        outputs = {reader: io.BytesIO() for reader in self._readers}
        with selectors.DefaultSelector() as selector:
            for reader in self._readers:
                selector.register(reader, selectors.EVENT_READ)
            while selector.get_map():
                if time.monotonic() > deadline:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(self.pid, signal.SIGKILL)
                    raise subprocess.TimeoutExpired(self.args, timeout)
                for key, _ in selector.select(deadline - time.monotonic()):
                    if not outputs[key.fd].write(os.read(key.fd, 1 << 16)):
                        selector.unregister(key.fd)
                        os.close(key.fd)
        self.returncode = self._server.receive(timeout)
        self._server.is_busy = False
        return tuple(
            io.TextIOWrapper(io.BytesIO(output.getvalue())).read() for output in outputs.values()
        )


def fork(argv, env, cwd, usual_env):
    """Start a console script as a fork, with no input and with its output in pipes.

    Return None where a fork would differ from a real start: `env` must agree with `usual_env` in
    every variable that Python or a module reads while it is loaded.
    """
    argv = [os.fspath(word) for word in argv]
    env = {name: os.fspath(value) for name, value in env.items()}
    request = pickle.dumps((argv, env, os.path.abspath(cwd)))  # noqa: PTH100
    if os.environ.get("TEST_FABCI_FORK") == "0" or len(request) >= fork_server.MAX_REQUEST:
        return None
    server = next((server for server in _servers if not server.is_busy), None)
    if server is None:
        _servers.append(server := _Server(usual_env))
    return ForkedProcess(server, argv, request) if server.can_run(Path(argv[0]).name, env) else None
