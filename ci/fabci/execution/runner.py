"""Runs one test: reserves what it needs, starts its sides in order, and makes a case of it."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.execution.backtraces import backtrace
from fabci.execution.files import file_name
from fabci.execution.ledger import Files
from fabci.execution.ports import loopback_for, reserve_port, take_turn_at
from fabci.execution.readiness import ReadinessWatch, listens
from fabci.execution.supervisor import CannotStart, Process, Supervisor
from fabci.execution.verdicts import Ending, as_expected, judge
from fabci.model.commands import LOOPBACK, PORT, SERVER, SPARE_PORT, Side, Test, Verdict, fill
from fabci.model.errors import Interrupted
from fabci.model.results import Case, Outcome, Output
from fabci.readers.text import excerpt

_LAST_WORDS = 1.0
"""Seconds that the other sides get to report their view after one has failed."""
_TO_AGREE = 2.0
"""Seconds that they get to find, like the first, that the test is not supported."""


@dataclass(frozen=True)
class _Started:
    side: Side
    process: Process
    cwd: Path


@dataclass(frozen=True)
class Runner:
    supervisor: Supervisor
    out: Path
    logs: Path
    ports: range
    keep_cores: bool = False

    def run(self, test: Test, cpus: Sequence[int] = ()) -> Case:
        """`cpus` are the ones set aside for this test. A signal makes the case an error."""
        began, clock = time.time(), time.monotonic()
        started: list[_Started] = []
        with contextlib.ExitStack() as resources:
            test = self._reserve(_pinned(test, cpus), resources)
            try:
                verdict = self._play(test, started, resources)
            except (CannotStart, Interrupted) as problem:
                verdict = Verdict(Outcome.ERROR, str(problem))
            duration = time.monotonic() - clock
            outputs = [self._output(one, verdict, began) for one in started]
        case = Case(test.name, verdict.outcome, verdict.reason, began, round(duration, 3), outputs)
        for one in reversed(started):
            if test.measure and not case.measurements:
                case.measurements = test.measure(one.process.log)
        return case

    def _reserve(self, test: Test, resources: contextlib.ExitStack) -> Test:
        values = {}
        if test.uses(PORT) or test.uses(LOOPBACK):
            port = resources.enter_context(reserve_port(self.ports))
            values = {PORT: str(port), LOOPBACK: loopback_for(port)}
        if test.uses(SPARE_PORT):
            values[SPARE_PORT] = str(resources.enter_context(reserve_port(self.ports)))
        values[SERVER] = fill(test.server_address, values)
        for pattern in test.leftovers:
            resources.enter_context(self.supervisor.ledger.holding(Files(fill(pattern, values))))
        sides = [dataclasses.replace(s, command=s.command.filled(values)) for s in test.sides]
        return dataclasses.replace(test, sides=sides, ready=test.ready.filled(values))

    def _play(
        self, test: Test, started: list[_Started], resources: contextlib.ExitStack
    ) -> Verdict:
        signals = self.supervisor.signals
        turn = resources.enter_context(contextlib.ExitStack())
        if test.fixed_port:
            turn.enter_context(take_turn_at(test.fixed_port, signals))
        deadline = time.monotonic() + test.timeout
        ending = Ending()
        with contextlib.ExitStack() as processes:

            def start(side: Side, cwd: Path) -> Process:
                log = self.logs / f"{file_name(test.name)}.{file_name(side.role)}.log"
                command = dataclasses.replace(side.command, cwd=cwd)
                process = processes.enter_context(self.supervisor.start(command, log))
                started.append(_Started(side, process, cwd))
                return process

            # Scratch directories outlive the processes, because core files land in them.
            places = [
                side.command.cwd or resources.enter_context(self.supervisor.scratch())
                for side in test.sides
            ]
            watch = ReadinessWatch(test.ready, places[0])
            server = start(test.sides[0], places[0])
            if len(test.sides) > 1:
                self._await_ready(test, server, watch, ending)
            # "Not supported" takes the word of every side, so that exit still starts the clients.
            if ending.ready or (server.exit and server.exit.status in test.skip_codes):
                for side, place in zip(test.sides[1:], places[1:], strict=True):
                    start(side, place)
                if test.fixed_port and self._await_release(test.fixed_port, started, deadline):
                    turn.close()
                ending.overdue = self._await_end(test, started, deadline)
        ending.exits = [one.process.exit for one in started if one.process.exit]
        verdict = judge(test, ending)
        if test.review and not ending.overdue:
            return test.review(started[-1].process.log, verdict)
        return verdict

    def _await_ready(
        self, test: Test, server: Process, watch: ReadinessWatch, ending: Ending
    ) -> None:
        def settled() -> bool:
            ended = server.exit is not None  # read first: a last line may come with the exit
            ending.ready = watch.is_ready(server)
            return ending.ready or ended

        if not self.supervisor.signals.wait_for(settled, test.timeout):
            ending.overdue = (
                f"{test.sides[0].role} was not ready after {test.timeout:g} s: "
                f"waited for {test.ready}"
            )

    def _await_release(self, port: int, started: Sequence[_Started], deadline: float) -> bool:
        """Wait until the server is done with a fixed port. False if a side ends before that."""

        def released() -> bool:
            return not listens(started[0].process, [port])

        def settled() -> bool:
            return any(one.process.exit for one in started) or released()

        self.supervisor.signals.wait_for(settled, deadline - time.monotonic())
        return released()

    def _await_end(self, test: Test, started: Sequence[_Started], deadline: float) -> str:
        """Wait for as long as waiting can change the verdict. Says which limit was reached."""

        def wait(condition: Callable[[], object], limit: float | None = None) -> bool:
            left = deadline - time.monotonic()
            return self.supervisor.wait(condition, left if limit is None else min(left, limit))

        def running(among: Sequence[_Started] = started) -> list[str]:
            return [one.side.role for one in among if not one.process.exit]

        def wrong() -> list[int]:
            exits = [(one.side, one.process.exit) for one in started]
            return [end.status for side, end in exits if end and not as_expected(side, end)]

        clients = started[1:] or started
        if not wait(lambda: wrong() or not running(clients)):
            return f"timed out after {test.timeout:g} s waiting for {' and '.join(running())}"
        if statuses := wrong():
            awaited = clients if test.stop_server else started
            patience = _TO_AGREE if statuses[0] in test.skip_codes else _LAST_WORDS
            wait(lambda: not running(awaited), patience)
            return ""
        clients_done = time.monotonic()
        if test.stop_server or wait(lambda: not running(), test.linger):
            return ""
        return (
            f"timed out: {test.sides[0].role} was still running "
            f"{time.monotonic() - clients_done:.1f} s after {clients[-1].side.role} finished"
        )

    def _output(self, one: _Started, verdict: Verdict, began: float) -> Output:
        process = one.process
        trace = ""
        with contextlib.suppress(Interrupted):  # the case is worth more than its backtrace
            trace = backtrace(self.supervisor, process, one.cwd, began, keep_core=self.keep_cores)
        return Output(
            role=one.side.role,
            command=str(one.side.command),
            status=str(process.exit),
            log=str(process.log.relative_to(self.out)),
            excerpt="" if verdict.outcome is Outcome.PASSED else excerpt(process.log),
            backtrace=trace,
        )


def _pinned(test: Test, cpus: Sequence[int]) -> Test:
    """Sides that spin lose seconds when the kernel starts them on one core."""
    share = test.cores_per_side
    if not test.pin or len(cpus) < share * len(test.sides):
        return test
    sides = [
        dataclasses.replace(
            side, command=dataclasses.replace(side.command, cpus=cpus[i * share : (i + 1) * share])
        )
        for i, side in enumerate(test.sides)
    ]
    return dataclasses.replace(test, sides=sides)
