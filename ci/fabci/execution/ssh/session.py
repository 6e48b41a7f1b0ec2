"""One ssh process, and the conversation with the shell at its other end."""

import contextlib
import os
import select
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import IO

from fabci.execution.ssh.shell import TOKEN
from fabci.execution.supervisor import Supervisor

_MOST_REMARKS = 20
_CHECK_MS = 250
_CHATTER = ("Warning: Permanently added", "debug", "Transferred:", "Bytes per second", "channel ")


class Session:
    """`heard` holds the last value of each word that the remote side has said."""

    def __init__(
        self,
        supervisor: Supervisor,
        argv: Sequence[str],
        script: bytes,
        output: IO[bytes] | None,
        on_change: Callable[["Session"], None],
    ) -> None:
        self.heard: dict[str, str] = {}
        self.remarks: list[str] = []
        """What ssh and the remote shell have printed since the command started."""
        self.is_over = False
        self._changed, self._on_change = supervisor.changed, on_change
        self._writing, self._calling = threading.Lock(), threading.Lock()
        self._child = supervisor.spawn_tool(argv, output)
        self._reader = threading.Thread(target=self._listen, args=(script,), daemon=True)
        self._reader.start()

    @property
    def complaint(self) -> str:
        said = [line for line in self.remarks if not line.startswith(_CHATTER)]
        return "; ".join(said[-3:]).rstrip(".") or "the connection closed"

    def send(self, request: str) -> None:
        self._write(os.fsencode(f"{request}\n"))

    def stream(self, data: IO[bytes]) -> None:
        assert self._child.stdin
        with self._writing, contextlib.suppress(OSError, ValueError):
            shutil.copyfileobj(data, self._child.stdin)

    def call(self, request: str, wait: Callable[[Callable[[], object]], object]) -> str | None:
        """What the request prints, on one line. None if the session ends first."""
        with self._calling:
            # Numbered, because a wait that a signal cut short leaves its answer on the way.
            expected = f"{int(self.heard.get('asked', 0)) + 1}"
            self.heard["asked"] = expected

            def answer() -> str | None:
                number, _, text = self.heard.get("=", "").partition(" ")
                return text if number == expected else None

            self.send(f"_say = {expected} $({request})")
            wait(lambda: self.is_over or answer() is not None)
            return answer()

    def end_input(self) -> None:
        assert self._child.stdin
        with self._writing, contextlib.suppress(OSError):
            self._child.stdin.close()

    def close(self) -> None:
        """End ssh itself, whatever it is doing."""
        self._child.terminate()
        self._reader.join(1)
        self._child.kill()
        self.end_input()

    def _write(self, data: bytes) -> None:
        assert self._child.stdin
        with self._writing, contextlib.suppress(OSError, ValueError):
            self._child.stdin.write(data)
            self._child.stdin.flush()

    def _listen(self, script: bytes) -> None:
        self._write(script)
        for line in self._lines():
            if not line.startswith(TOKEN):
                self.remarks = [*self.remarks[-_MOST_REMARKS:], line]
                continue
            word, _, value = line.removeprefix(TOKEN).strip().partition(" ")
            with self._changed:
                if word == "started":
                    self.remarks = []
                self.heard[word] = value
                self._on_change(self)
                self._changed.notify_all()
        self._child.wait()
        with self._changed:
            self.is_over = True
            self._on_change(self)
            self._changed.notify_all()

    def _lines(self) -> Iterator[str]:
        """Until ssh exits: a proxy that it started may hold the pipe for longer."""
        assert self._child.stderr
        with self._child.stderr as pipe:
            poller, rest = select.poll(), b""
            poller.register(pipe, select.POLLIN)
            while True:
                has_exited = self._child.poll() is not None
                if not poller.poll(0 if has_exited else _CHECK_MS) and not has_exited:
                    continue
                block = os.read(pipe.fileno(), 1 << 16) if poller.poll(0) else b""
                *lines, rest = (rest + (block or b"\n")).split(b"\n")
                yield from filter(None, (line.decode(errors="replace").strip() for line in lines))
                if not block:
                    return
