"""Runs tests side by side, as far as the cores of the whole machine allow."""

import contextlib
import random
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from fabci.execution.locks import claim
from fabci.execution.signals import POLL, Signals
from fabci.model.commands import Test

_WORTH_A_NOTE = 5.0


class Pool:
    """Hands each test its own cores.

    Tests that spin slow each other down many times over when they share a core. So cores are
    claimed machine-wide, and fabci processes that run at once, as under `nox -j`, take turns.
    With `jobs`, exactly that many tests run at once and cores are not claimed.
    """

    def __init__(
        self, signals: Signals, cpus: Sequence[int], jobs: int | None, note: Callable[[str], None]
    ) -> None:
        self._signals = signals
        self._cpus = cpus
        self._jobs = jobs
        self._note = note
        self._noted = False
        self._freed = threading.Event()

    def run(self, tests: Sequence[Test], play: Callable[[Test, Sequence[int]], bool]) -> list[Test]:
        """Call `play` for each test until one returns False. Returns the tests never started."""
        waiting = list(tests)
        active: list[Future[bool]] = []
        idle_since = time.monotonic()
        with ThreadPoolExecutor(self._jobs or len(self._cpus)) as threads:
            while waiting and self._signals.received is None:
                self._freed.clear()
                done = [future for future in active if future.done()]
                active = [future for future in active if future not in done]
                if not all(future.result() for future in done):
                    break
                if active or done:
                    idle_since = time.monotonic()
                held = contextlib.ExitStack()
                room = len(active) < (self._jobs or len(self._cpus))
                if room and (cpus := self._claim(waiting[0], held)) is not None:
                    future = threads.submit(_holding, held, play, waiting.pop(0), cpus)
                    future.add_done_callback(lambda _: self._freed.set())
                    active.append(future)
                else:
                    held.close()
                    self._note_long_wait(idle_since)
                    self._freed.wait(POLL * random.uniform(0.5, 1))  # out of step with rivals
        for future in active:
            future.result()
        return waiting

    def _claim(self, test: Test, held: contextlib.ExitStack) -> list[int] | None:
        def take(name: str) -> socket.socket | None:
            holder = claim(name)
            return holder and held.enter_context(holder)

        if not all(take(f"exclusive/{name}") for name in test.exclusive):
            return None
        if self._jobs:
            return []
        wanted = min(test.cores_per_side * len(test.sides), len(self._cpus))
        cpus = []
        for cpu in self._cpus:
            if take(f"cpu/{cpu}"):
                cpus.append(cpu)
                if len(cpus) == wanted:
                    return cpus
        return None

    def _note_long_wait(self, since: float) -> None:
        if not self._noted and time.monotonic() - since > _WORTH_A_NOTE:
            self._noted = True
            self._note("waiting for cores that another fabci is using (--jobs N does not wait)")


def _holding(
    held: contextlib.ExitStack,
    play: Callable[[Test, Sequence[int]], bool],
    test: Test,
    cpus: Sequence[int],
) -> bool:
    with held:
        return play(test, cpus)
