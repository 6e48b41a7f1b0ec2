"""Runs tests side by side, as far as the cores of the whole machine allow."""

import contextlib
import dataclasses
import random
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from fabci.execution.locks import claim, describe_holders
from fabci.execution.signals import POLL, Signals, join
from fabci.model.commands import Side, Test
from fabci.model.debug_log import logger

_LONG_WAIT_SECONDS = 5.0


@dataclass(frozen=True)
class HostCores:
    """The cores of one host. The scopes keep its lock names apart from those of other hosts."""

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
        hosts: Sequence[HostCores],
        jobs: int | None,
        note: Callable[[str], None],
    ) -> None:
        self._signals = signals
        self._hosts = hosts
        self._jobs = jobs
        self._note = note
        self._noted = False
        self._refused: set[str] = set()
        """The locks that the last attempt to start a test could not get."""
        self._freed = threading.Event()

    @property
    def width(self) -> int:
        """How many tests of one core run at once when they are spread."""
        cores = {(host.scope, cpu) for host in self._hosts for cpu in host.cpus}
        return self._jobs * len(self._hosts) if self._jobs else len(cores)

    def run(
        self,
        tests: Sequence[Test],
        run_test: Callable[[Test, Sequence[int]], bool],
        *,
        spread: bool = False,
    ) -> list[Test]:
        """Call `run_test` for each test until one call returns False. Return the tests not started.

        With `spread`, each test is moved to the least busy host that has room, and `jobs` counts
        for each host.
        """
        waiting = list(tests)
        started: list[Future[None]] = []
        running: dict[int, int | None] = {}  # the host of each running test
        stop = threading.Event()
        most = self.width if spread else self._jobs or len(self._hosts[0].cpus)

        def work(number: int, test: Test, cpus: list[int], held: contextlib.ExitStack) -> None:
            go_on = False
            try:
                go_on = run_test(test, cpus)
            finally:
                if not go_on:
                    stop.set()  # before its cores are free for the next test
                held.close()
                del running[number]
                self._freed.set()

        idle_since, is_blocked = time.monotonic(), False
        with ThreadPoolExecutor(most) as threads:
            while waiting and self._signals.received is None and not stop.is_set():
                self._freed.clear()
                self._refused.clear()
                if running:
                    idle_since = time.monotonic()
                busy = list(running.values())
                choices = self._placements(waiting[0], busy) if spread else waiting[:1]
                for test in choices if len(busy) < most else ():
                    held = contextlib.ExitStack()
                    if (cpus := self._claim(test, held)) is not None and not stop.is_set():
                        running[len(started)] = test.sides[0].host
                        started.append(threads.submit(work, len(started), test, cpus, held))
                        del waiting[0]
                        is_blocked = False
                        break
                    held.close()
                else:
                    if not is_blocked:
                        logger.debug("%s waits for free cores or locks", waiting[0].name)
                    is_blocked = True
                    self._note_long_wait(idle_since)
                    self._freed.wait(POLL * random.uniform(0.5, 1))  # jitter, for fairness
            join(started)
        for future in started:
            future.result()
        return waiting

    def _placements(self, test: Test, busy: Sequence[int | None]) -> Iterator[Test]:
        """Yield the test as it would run on each host, the least busy host first."""
        for host in sorted(range(len(self._hosts)), key=busy.count):
            sides = [dataclasses.replace(side, host=host) for side in test.sides]
            yield dataclasses.replace(test, sides=sides)

    def _claim(self, test: Test, held: contextlib.ExitStack) -> list[int] | None:
        """Claim a test's cores and exclusive resources. Return None if any of them is taken.

        The cores are in the order of the sides. There are fewer than the sides want if a host has
        too few.
        """

        def take(name: str) -> socket.socket | None:
            if not (holder := claim(name)):
                self._refused.add(name)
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

    def _host_of(self, side: Side) -> HostCores:
        return self._hosts[(side.host or 0) % len(self._hosts)]

    def _note_long_wait(self, since: float) -> None:
        if not self._noted and time.monotonic() - since > _LONG_WAIT_SECONDS:
            self._noted = True
            holders = describe_holders(self._refused)
            if any("exclusive/" in name for name in self._refused):
                self._note(f"waiting for a port or another resource held by {holders}")
            else:
                self._note(f"waiting for cores held by {holders}. --jobs N does not wait")
