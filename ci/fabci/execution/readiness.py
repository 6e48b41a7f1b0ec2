"""Finds out when a test's server can take clients."""

import re
import time
from pathlib import Path

from fabci.execution.host import Host, RunningProcess
from fabci.model.commands import Ready
from fabci.model.text import printable

_CHUNK = 1 << 20
_LONGEST_LINE = 1 << 16
# These match the output of iproute2's `rdma resource show`, whose lines may have been joined.
_RDMA_CM_LISTENER = re.compile(r"\bstate LISTEN .*?\bsrc-addr \S*:(\d+)")
_READY_QUEUE_PAIR = re.compile(r"\bstate RTS\b")


class ReadinessWatch:
    """Watches a server for signs that it is ready.

    It never connects, because that could use up the one connection that the server accepts. Create
    it before the server starts, so that a file left by an earlier run does not count.
    """

    def __init__(self, ready: Ready, host: Host, cwd: Path) -> None:
        self._ready, self._host = ready, host
        self._ports = None if ready.any_socket else {int(port) for port in ready.ports}
        self._file = cwd / ready.file if ready.file else None
        self._file_before = self._file_state()
        self._pattern = re.compile(ready.log, re.MULTILINE) if ready.log else None
        self._log_offset = 0
        self._open_line = b""
        self._created = time.monotonic()

    def is_ready(self, server: RunningProcess) -> bool:
        if server.exit:
            server.catch_up()
        if self._logged(server.log) or self._file_state() not in (None, self._file_before):
            return True
        if server.exit:
            return False
        if self._ports != set() and self._host.listens(server, self._ports):
            return True
        delay = self._ready.delay
        if not self._host.facts.shows_rdma:
            delay = self._ready.delay_if_rdma_is_hidden or delay
        elif self._is_ready_on_rdma(server):
            return True
        return delay is not None and time.monotonic() - self._created >= delay

    def _is_ready_on_rdma(self, server: RunningProcess) -> bool:
        kinds = ["cm_id"] * (self._ports != set()) + ["qp"] * self._ready.queue_pair
        shown = self._host.rdma_resources(server, kinds) if kinds else ""
        listeners = set(map(int, _RDMA_CM_LISTENER.findall(shown)))
        asked_for = listeners if self._ports is None else listeners & self._ports
        return bool(asked_for or _READY_QUEUE_PAIR.search(shown))

    def _logged(self, log: Path) -> bool:
        if not self._pattern:
            return False
        with log.open("rb") as file:
            end = log.stat().st_size
            file.seek(self._log_offset)
            while self._log_offset < end and (fresh := file.read(_CHUNK)):
                self._log_offset += len(fresh)
                data = self._open_line + fresh
                self._open_line = data.rpartition(b"\n")[2][-_LONGEST_LINE:]
                if self._pattern.search(printable(data.decode("utf-8", "replace"))):
                    return True
        return False

    def _file_state(self) -> object:
        return self._host.file_state(self._file) if self._file else None
