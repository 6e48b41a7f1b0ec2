"""Runs tests side by side, as far as the cores of the whole machine allow."""

import contextlib
import random
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from fabci.execution.locks import claim
from fabci.execution.signals import POLL, Signals
from fabci.model.commands import Side, Test

_WORTH_A_NOTE = 5.0


@dataclass(frozen=True)
class Cores:
    """Those of one host. The scopes tell its cores and its ports from those of other hosts."""

    cpus: Sequence[int]
    scope: str = ""
    port_scope: str = ""


class Pool:
    """Hands each test its own cores.

    Tests that spin slow each other down many times over when they share a core. So cores are
    claimed machine-wide, and fabci processes that run at once, as under `nox -j`, take turns.
    With `jobs`, exactly that many tests run at once and cores are not claimed.
    """

    def __init__(
        self,
        signals: Signals,
        hosts: Sequence[Cores],
        jobs: int | None,
        note: Callable[[str], None],
    ) -> None:
        self._signals = signals
        self._hosts = hosts
        self._jobs = jobs
        self._note = note
        self._noted = False
        self._freed = threading.Event()

    def run(self, tests: Sequence[Test], play: Callable[[Test, Sequence[int]], bool]) -> list[Test]:
        """Call `play` for each test until one returns False. Returns the tests never started."""
        waiting = list(tests)
        started: list[Future[None]] = []
        running: set[int] = set()
        stop = threading.Event()
        most = self._jobs or len(self._hosts[0].cpus)

        def work(number: int, test: Test, cpus: list[int], held: contextlib.ExitStack) -> None:
            go_on = False
            try:
                go_on = play(test, cpus)
            finally:
                if not go_on:
                    stop.set()  # before its cores are free for the next test
                held.close()
                running.discard(number)
                self._freed.set()

        idle_since = time.monotonic()
        with ThreadPoolExecutor(most) as threads:
            while waiting and self._signals.received is None and not stop.is_set():
                self._freed.clear()
                if running:
                    idle_since = time.monotonic()
                held = contextlib.ExitStack()
                cpus = self._claim(waiting[0], held) if len(running) < most else None
                if cpus is not None and not stop.is_set():
                    running.add(len(started))
                    started.append(threads.submit(work, len(started), waiting.pop(0), cpus, held))
                else:
                    held.close()
                    self._note_long_wait(idle_since)
                    self._freed.wait(POLL * random.uniform(0.5, 1))  # out of step with rivals
        for future in started:
            future.result()
        return waiting

    def _claim(self, test: Test, held: contextlib.ExitStack) -> list[int] | None:
        """The sides' cores, in their order. Fewer than they want if a host has too few."""

        def take(name: str) -> socket.socket | None:
            holder = claim(name)
            return holder and held.enter_context(holder)

        if not all(take(f"{self._hosts[0].port_scope}exclusive/{name}") for name in test.exclusive):
            return None
        if self._jobs:
            return []
        taken: list[tuple[str, int]] = []
        for host in map(self._host_of, test.sides):
            left = [cpu for cpu in host.cpus if (host.scope, cpu) not in taken]
            wanted = len(taken) + min(test.cores_per_side, len(left))
            for cpu in left:
                if len(taken) < wanted and take(f"{host.scope}cpu/{cpu}"):
                    taken.append((host.scope, cpu))
            if len(taken) < wanted:
                return None
        return [cpu for _, cpu in taken]

    def _host_of(self, side: Side) -> Cores:
        return self._hosts[(side.host or 0) % len(self._hosts)]

    def _note_long_wait(self, since: float) -> None:
        if not self._noted and time.monotonic() - since > _WORTH_A_NOTE:
            self._noted = True
            self._note("waiting for cores that another fabci is using (--jobs N does not wait)")
