"""Runs one test: reserves what it needs, starts its sides in order, and returns its case.

A side is one of the test's commands, such as its server or a client.
"""

import contextlib
import dataclasses
import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from fabci.config.settings import AcceptedDiagnostic
from fabci.execution.files import file_name
from fabci.execution.host import Host, RunningProcess, on_each, take_stacks
from fabci.execution.hosts import Hosts
from fabci.execution.locks import hold_fixed_port, loopback_for, psm_uuid_for, reserve_port
from fabci.execution.readiness import ReadinessWatch
from fabci.execution.relay import RelayOptions, relay
from fabci.execution.stacks import stacks_output
from fabci.execution.supervisor import CannotStart, Supervisor
from fabci.execution.terminal import start_on_terminal
from fabci.execution.verdicts import ObservedRun, apply_diagnostics, as_expected, judge_exits
from fabci.logs.diagnostics import Diagnostic
from fabci.logs.figures import read_metrics
from fabci.logs.scanner import scan_file
from fabci.model.commands import (
    CLIENT,
    LOOPBACK,
    NAME_SERVER_PORT,
    PORT,
    PSM_UUID,
    SERVER,
    SPARE_PORT,
    SSH,
    CaseVerdict,
    Side,
    Test,
    fill,
)
from fabci.model.errors import HostError, Interrupted
from fabci.model.metrics import Metric
from fabci.model.results import Case, Measurement, Outcome, Output
from fabci.model.text import excerpt, printable

_SKIP_AGREEMENT_SECONDS = 2.0
"""How long the other sides get to exit with "not supported" too, after one side has."""


@dataclass(frozen=True)
class _StartedSide:
    side: Side
    host: Host
    process: RunningProcess
    cwd: Path


@dataclass
class _TestProcesses:
    """What has been started for a test. The caller has it even after an error."""

    sides: list[_StartedSide] = field(default_factory=list)
    relayed: dict[RunningProcess, Host] = field(default_factory=dict)
    """The running commands that a launcher has started through SSH."""
    stacks: dict[RunningProcess, tuple[Host, str]] = field(default_factory=dict)

    def take_stacks(self) -> None:
        hosts = {one.process: one.host for one in self.sides} | self.relayed
        taken = take_stacks(hosts)
        self.stacks = {process: (hosts[process], text) for process, text in taken.items() if text}


@dataclass(frozen=True)
class Runner:
    """Runs tests on a run's hosts, and writes their logs below `logs`."""

    supervisor: Supervisor
    hosts: Hosts
    out: Path
    logs: Path
    ports: range
    keep_cores: bool = False
    accepted: Sequence[AcceptedDiagnostic] = ()

    def run(self, test: Test, cpus: Sequence[int] = ()) -> Case:
        """Run a test on the `cpus` that were set aside for it.

        A signal or the loss of a host makes the case an error.
        """
        if test.sizes:
            return self._run_each_size(test, cpus)
        began, clock = time.time(), time.monotonic()
        running = _TestProcesses()
        started = running.sides
        is_lost = False
        with contextlib.ExitStack() as resources:
            try:
                verdict = self._run_sides(_pinned(test, cpus), running, resources)
            except (CannotStart, Interrupted, HostError) as problem:
                verdict, is_lost = (
                    CaseVerdict(Outcome.ERROR, str(problem)),
                    type(problem) is HostError,
                )
            duration = time.monotonic() - clock
            figures, missing = _metrics(test, started)
            if missing and verdict.outcome is Outcome.PASSED:
                verdict = CaseVerdict(Outcome.ERROR, missing)
            diagnostics = [self._diagnostics(test, one) for one in started]
            is_clean = verdict.outcome is Outcome.PASSED and not any(diagnostics)
            outputs = [
                self._output(test, one, began, running, with_text=not is_clean) for one in started
            ]
            outputs += [
                stacks_output(host.label("remote command"), process.log, text, self.out)
                for process, (host, text) in running.stacks.items()
                if all(process is not one.process for one in started)
            ]
        case = Case(test.name, verdict.outcome, verdict.reason, began, round(duration, 3), outputs)
        case.infrastructure = is_lost
        for one, found in zip(started, diagnostics, strict=True):
            apply_diagnostics(case, test, one.side.role, one.process.exit, found)
        if case.outcome is Outcome.PASSED:
            case.outputs = [replace(output, excerpt="") for output in case.outputs]
        for one in reversed(started):
            if test.measure and not case.measurements:
                case.measurements = test.measure(one.process.log)
        case.measurements = [*case.measurements, *figures]
        return case

    def _run_each_size(self, test: Test, cpus: Sequence[int]) -> Case:
        """Run a test at each of its sizes until one does not pass, and join the cases."""
        whole = Case(test.name, Outcome.PASSED, started=time.time())
        for size in test.sizes:
            case = self.run(test.at_size(size), cpus)
            sized = [replace(m, size=size) if m.size is None else m for m in case.measurements]
            whole = replace(
                case,
                name=test.name,
                reason=case.reason and f"at {size} bytes: {case.reason}",
                started=whole.started,
                duration=round(whole.duration + case.duration, 3),
                outputs=[*whole.outputs, *case.outputs],
                measurements=[*whole.measurements, *sized],
            )
            if case.outcome is not Outcome.PASSED:
                break
        return whole

    def _host(self, side: Side) -> Host:
        return self.hosts.local if side.host is None else self.hosts[side.host]

    def _addresses(self, test: Test) -> tuple[str, str]:
        """Return the addresses that SERVER and CLIENT stand for: those of the first two sides.

        A test with one side is a launcher such as mpirun, which places the processes itself. It
        gets the addresses of its own host and of the next one.
        """
        if len(test.sides) == 1:
            index = test.sides[0].host or 0
            return self.hosts[index].address, self.hosts[index + 1].address
        local, hosts = self.hosts.local, [self._host(side) for side in test.sides]
        # A side on an SSH host cannot reach this machine at its loopback address.
        local_address = local.address if set(hosts) == {local} else local.facts.hostname
        server, client = (local_address if host is local else host.address for host in hosts[:2])
        return server, client

    def _reserve(self, test: Test, resources: contextlib.ExitStack) -> dict[str, str]:
        """Reserve the ports that a test uses, and return the values of its placeholders."""
        first, involved = self._host(test.sides[0]), set(map(self._host, test.sides))

        def is_free(port: int) -> bool:
            return all(on_each(list(involved), lambda host: host.port_is_free(port)))

        server, client = self._addresses(test)
        values = {CLIENT: client}
        if test.uses(PORT) or test.uses(LOOPBACK):
            port = resources.enter_context(reserve_port(self.ports, is_free))
            values |= {PORT: str(port), LOOPBACK: loopback_for(port)}
        if test.uses(SPARE_PORT):
            values[SPARE_PORT] = str(resources.enter_context(reserve_port(self.ports, is_free)))
        if test.uses(NAME_SERVER_PORT) or test.uses(PSM_UUID):
            port = resources.enter_context(reserve_port(self.ports, is_free))
            values |= {NAME_SERVER_PORT: str(port), PSM_UUID: psm_uuid_for(port)}
        values[SERVER] = fill(test.server_address, values) or server
        for pattern in test.leftovers:
            resources.enter_context(first.removing(fill(pattern, values)))
        return values

    def _run_sides(
        self, test: Test, running: _TestProcesses, resources: contextlib.ExitStack
    ) -> CaseVerdict:
        """Start the server, wait until it is ready, run the clients, and judge how all ended."""
        started = running.sides
        values, first = self._reserve(test, resources), self._host(test.sides[0])
        port_lock = resources.enter_context(contextlib.ExitStack())
        if test.fixed_port:
            signals = self.supervisor.signals
            port_lock.enter_context(hold_fixed_port(test.fixed_port, signals, first.port_scope))
        if test.before_start:
            test.before_start()
        deadline = time.monotonic() + test.timeout
        observed = ObservedRun()
        with contextlib.ExitStack() as processes:
            if test.uses(SSH):
                stem, options = (
                    self.logs / file_name(test.name),
                    RelayOptions(running=running.relayed),
                )
                calls = relay(self.supervisor, self.hosts, first, stem, options)
                values[SSH] = str(processes.enter_context(calls))
            # Scratch directories outlive the processes, because core files land in them.
            directories = [
                side.command.cwd or resources.enter_context(self._host(side).scratch())
                for side in test.sides
            ]
            logs = [
                self.logs / f"{file_name(test.name)}.{file_name(s.role)}.log" for s in test.sides
            ]
            test = self._filled(test, values)

            def start(*numbers: int) -> None:
                for number in numbers:
                    side, host = test.sides[number], self._host(test.sides[number])
                    command = dataclasses.replace(side.command, cwd=directories[number])
                    process = processes.enter_context(
                        start_on_terminal(host, command, logs[number])
                        if side.on_terminal
                        else host.start(command, logs[number])
                    )
                    started.append(_StartedSide(side, host, process, directories[number]))
                for one in started:  # these run first, so that all sides stop at once
                    processes.callback(one.process.begin_stop)
                for one in started:
                    one.process.await_start()

            watch = ReadinessWatch(test.ready, first, directories[0])
            start(0)
            server = started[0].process
            if len(test.sides) > 1:
                self._await_ready(test, server, watch, observed)
            # A skip needs every side to exit "not supported", so the clients start then too.
            if observed.ready or (server.exit and server.exit.status in test.skip_codes):
                start(*range(1, len(test.sides)))
                if test.fixed_port and self._await_release(test.fixed_port, started, deadline):
                    port_lock.close()
                if user := next((one for one in started if one.side.on_terminal), None):
                    user.host.wait(lambda: user.process.exit, math.inf)
                    deadline = time.monotonic() + test.timeout
                observed.overdue = self._await_end(test, started, deadline)
            if observed.overdue:
                running.take_stacks()
            elif test.keeps_children and all(one.process.exit for one in started):
                test.keeps_children.enter_context(processes.pop_all())
        observed.exits = [one.process.exit for one in started if one.process.exit]
        verdict = judge_exits(test, observed)
        if test.review and not observed.overdue:
            verdict = dataclasses.replace(verdict, exits=observed.exits)
            verdict = test.review(started[test.reviewed_side].process.log, verdict)
        if verdict.outcome is Outcome.PASSED:
            verdict = next(filter(None, map(_printed_failure, started)), verdict)
        if verdict.outcome is not Outcome.PASSED:
            self.hosts.ping()  # a peer often notices the loss of a host before ssh does
        return verdict

    def _filled(self, test: Test, values: Mapping[str, str]) -> Test:
        sides = [
            dataclasses.replace(
                side, role=self._host(side).label(side.role), command=side.command.filled(values)
            )
            for side in test.sides
        ]
        return dataclasses.replace(test, sides=sides, ready=test.ready.filled(values))

    def _await_ready(
        self, test: Test, server: RunningProcess, watch: ReadinessWatch, observed: ObservedRun
    ) -> None:
        def is_decided() -> bool:
            self.hosts.check()
            ended = server.exit is not None  # read first: a last line may come with the exit
            observed.ready = watch.is_ready(server)
            return observed.ready or ended

        limit = None if test.sides[0].on_terminal else test.timeout
        if not self.supervisor.signals.wait_for(
            is_decided, limit, what=f"the server of {test.name} to be ready"
        ):
            observed.overdue = (
                f"{test.sides[0].role} was not ready after {test.timeout:g} s: "
                f"waited for {test.ready}"
            )

    def _await_release(self, port: int, started: Sequence[_StartedSide], deadline: float) -> bool:
        """Wait until the server closes a fixed port. Return False if a side ends before that."""

        def released() -> bool:
            return not started[0].host.listens(started[0].process, [port])

        def is_decided() -> bool:
            return any(one.process.exit for one in started) or released()

        self.supervisor.signals.wait_for(
            is_decided, deadline - time.monotonic(), what=f"the server to release port {port}"
        )
        return released()

    def _await_end(self, test: Test, started: Sequence[_StartedSide], deadline: float) -> str:
        """Wait while that can change the verdict. Say which limit was reached, if any."""

        def wait(condition: Callable[[], object], limit: float | None = None) -> bool:
            def unless_lost() -> object:
                self.hosts.check()
                return condition()

            left = deadline - time.monotonic()
            return self.supervisor.wait(unless_lost, left if limit is None else min(left, limit))

        def running(among: Sequence[_StartedSide] = started) -> list[str]:
            return [one.side.role for one in among if not one.process.exit]

        def unexpected_statuses() -> list[int]:
            exits = [(one.side, one.process.exit) for one in started]
            return [end.status for side, end in exits if end and not as_expected(side, end)]

        clients = started[1:] or started
        if not wait(lambda: unexpected_statuses() or not running(clients)):
            return f"timed out after {test.timeout:g} s waiting for {' and '.join(running())}"
        if statuses := unexpected_statuses():
            awaited = clients if test.stop_server else started
            grace = (
                _SKIP_AGREEMENT_SECONDS if statuses[0] in test.skip_codes else test.failure_grace
            )
            wait(lambda: not running(awaited), grace)
            return ""
        clients_done = time.monotonic()
        if test.stop_server or wait(lambda: not running(), test.linger):
            return ""
        return (
            f"timed out: {test.sides[0].role} was still running "
            f"{time.monotonic() - clients_done:.1f} s after {clients[-1].side.role} finished"
        )

    def _diagnostics(self, test: Test, one: _StartedSide) -> list[Diagnostic]:
        if not test.scan_output:
            return []
        return scan_file(one.process.log, self.accepted, secrets=self.supervisor.secrets)

    def _output(
        self,
        test: Test,
        one: _StartedSide,
        began: float,
        running: _TestProcesses,
        *,
        with_text: bool,
    ) -> Output:
        process = one.process
        _, trace = running.stacks.get(process, (None, ""))
        with contextlib.suppress(
            Interrupted, HostError
        ):  # the case matters more than its backtrace
            if not (trace and process.exit and process.exit.stopped):
                dumped = one.host.backtrace(process, one.cwd, began, keep_core=self.keep_cores)
                trace = "\n\n".join(filter(None, [dumped, trace]))
        shown = excerpt(process.log) if with_text else ""
        return Output(
            role=one.side.role,
            command=str(one.side.command),
            status=str(process.exit or "unknown"),
            log=str(process.log.relative_to(self.out)),
            excerpt=test.noise.sub("", shown) if test.noise else shown,
            backtrace=trace,
        )


def _metrics(test: Test, started: Sequence[_StartedSide]) -> tuple[list[Measurement], str]:
    """Return the figures of a test's metrics, and a reason that names one which is missing."""
    found: dict[Metric, list[Measurement]] = {}
    for one in reversed(started):
        if wanted := [metric for metric in test.metrics if metric not in found]:
            found |= read_metrics(wanted, one.process.log)
    figures = [figure for own in found.values() for figure in own]
    if missing := next((metric for metric in test.metrics if not found.get(metric)), None):
        return figures, f'it printed no number for "{missing.name}": {missing.pattern}'
    return figures, ""


def _printed_failure(one: _StartedSide) -> CaseVerdict | None:
    """Return a failure if a side printed a line that matches its `fails`."""
    if one.side.fails:
        with one.process.log.open(encoding="utf-8", errors="replace") as log:
            for line in map(printable, log):
                if any(re.search(pattern, line) for pattern in one.side.fails):
                    reason = f"{one.side.role} printed: {line.strip()[:300]}"
                    return CaseVerdict(Outcome.FAILED, reason)
    return None


def _pinned(test: Test, cpus: Sequence[int]) -> Test:
    """Give each side its own cores. Sides that busy-poll lose seconds on a shared one."""
    cores = test.cores_per_side
    if not test.pin or len(cpus) < cores * len(test.sides):
        return test
    sides = [
        dataclasses.replace(
            side, command=dataclasses.replace(side.command, cpus=cpus[i * cores : (i + 1) * cores])
        )
        for i, side in enumerate(test.sides)
    ]
    return dataclasses.replace(test, sides=sides)
