"""One process of a googletest program: follows its output, and charges a crash or a hang."""

import contextlib
import dataclasses
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from fabci.config.settings import AcceptedDiagnostic
from fabci.context.context import Context
from fabci.execution.backtraces import discard_cores, protect_from_core_dump
from fabci.execution.host import Host, RunningProcess
from fabci.execution.signals import POLL
from fabci.logs.attribution import REPORT, LogDiagnostics, suite_cases
from fabci.logs.cursor import Cursor
from fabci.logs.decoding import BLOCK, clean_text
from fabci.logs.diagnostics import IN_A_PROGRAM, Diagnostic
from fabci.logs.formats.gtest import GtestOutput
from fabci.model.commands import Exit
from fabci.model.errors import HostError
from fabci.model.results import WHOLE_SUITE, Case, Outcome, Output
from fabci.model.text import excerpt
from fabci.suites.gtest.program import GtestProgram

_TO_DUMP = 30.0
"""Seconds that a hung process gets to write its core file."""


class GtestBatch:
    def __init__(
        self,
        context: Context,
        host: Host,
        program: GtestProgram,
        names: Sequence[str],
        log: Path,
        record: Callable[[Case], bool],
        accepted: Sequence[AcceptedDiagnostic] = (),
    ) -> None:
        """`record` takes each case, and says whether to go on."""
        self._context, self._program, self._log, self._record = context, program, log, record
        self._host, self._names = host, names
        self._role, self._log_name = (
            host.label("test"),
            str(log.relative_to(context.report.out.path)),
        )
        self._waiting = dict.fromkeys(names)
        self._starts: dict[str, float] = {}
        self._since = time.monotonic()
        self._previous_end = time.time()
        self._board = contextlib.ExitStack()
        self._hung = False
        self._stack = ""
        self._diagnostics = LogDiagnostics(accepted)
        self._any_failed = False

    def run(self) -> list[str]:
        """Returns the tests that it did not get to. Raises HostError if its host is lost."""
        try:
            self._play()
        except HostError as lost:
            for name in list(self._starts):
                self._report(Case(name, Outcome.ERROR, str(lost), infrastructure=True))
            raise
        return list(self._waiting)

    def _play(self) -> None:
        context, host, began = self._context, self._host, time.time()
        with contextlib.ExitStack() as held:
            command = self._program.running(self._names)
            cwd = command.cwd
            if not cwd or (host.name and host.check_output("test", "-d", cwd) is None):
                cwd = held.enter_context(host.scratch())
            command = protect_from_core_dump(dataclasses.replace(command, cwd=cwd))
            script = f"#!/bin/sh\n{context.supervisor.secrets.mask(str(command))}\n"
            self._log.with_suffix(".sh").write_text(script, errors="surrogateescape")
            with self._board, host.start(command, self._log) as process:
                process.await_start()
                text = clean_text(self._output(process), context.supervisor.secrets, "utf-8")
                text = self._diagnostics.watch(text)
                output = GtestOutput(Cursor(text, diagnostics=self._diagnostics), self._begins)
                unsettled = self._follow(output, text)
            if unsettled is not None:
                assert process.exit
                if process.exit.status:
                    host.ping()  # one that is going down kills its processes first
                if process.exit.status < 0 and not self._stack:
                    keep = context.settings.keep_cores
                    self._stack = host.backtrace(process, cwd, began, keep_core=keep)
                self._settle(output, unsettled, process.exit)
            discard_cores(process.pid, cwd, began)

    def _follow(self, output: GtestOutput, text: Iterator[str]) -> list[Case] | None:
        """Records results as they come. Returns the cases that the process's end must explain."""
        unsettled = []
        for case in output.cases():
            if case.outcome is Outcome.ERROR:
                unsettled.append(case)
            elif not self._report(case):
                self._waiting |= dict.fromkeys(self._starts)
                return None
        self._since = time.monotonic()
        for _ in text:
            pass
        return unsettled

    def _begins(self, name: str) -> bool:
        if name not in self._waiting:
            return False
        del self._waiting[name]
        self._starts[name], self._since = time.time(), time.monotonic()
        if self._context.console.has_live_display:
            self._board.close()
            self._board.enter_context(self._context.console.running(name))
        return True

    def _output(self, process: RunningProcess) -> Iterator[bytes]:
        """The log as it grows, until the process has ended or has been given up on."""
        yield b"\n"  # so that what it prints first is not taken for a sign of an encoding
        with self._log.open("rb") as log:
            while not process.exit:
                left = self._since + self._program.timeout - time.monotonic()
                if block := log.read(BLOCK):
                    self._context.signals.check()
                    yield block
                elif left > 0:
                    self._host.wait(lambda: process.exit, min(POLL, left))
                if time.monotonic() > self._since + self._program.timeout and not process.exit:
                    self._give_up_on(process)
            process.stop()  # a child that it left could go on writing for ever
            yield from iter(lambda: log.read(BLOCK), b"")
        self._host.check()  # or the log may lack its end

    def _give_up_on(self, process: RunningProcess) -> None:
        host, self._hung = self._host, True
        if not self._program.is_under_valgrind:
            self._stack = host.stack_of_hung(process)
        if not self._stack:  # leaves a core file, and valgrind prints the stack
            process.send(signal.SIGQUIT)
            host.wait(lambda: process.exit, min(_TO_DUMP, max(2.0, self._program.timeout)))
        process.stop()
        host.check()

    def _report(self, case: Case, status: str = "") -> bool:
        self._any_failed |= case.outcome is Outcome.FAILED
        seen = self._starts.pop(case.name, time.time())
        case.started = max(self._previous_end, min(seen, time.time() - case.duration))
        self._previous_end = case.started + case.duration
        output = Output(self._role, status=status, log=self._log_name)
        if case.outcome is not Outcome.PASSED:
            text = next((one.excerpt for one in case.outputs if one.role != REPORT), "")
            output.excerpt, output.backtrace = text, self._stack if status else ""
        if case.outcome.bad and case.name in self._names:
            output.command = str(self._program.running([case.name]))
        case.outputs = [output, *[one for one in case.outputs if one.role == REPORT]]
        return self._record(case)

    def _settle(self, output: GtestOutput, unsettled: list[Case], ended: Exit) -> None:
        """Charge the process's end to a test if it can be, and record all else as the suite's."""
        what = (
            f"timed out after {self._program.timeout:g} s" if self._hung else f"ended with {ended}"
        )
        is_charged = self._charge_last_test(output, unsettled, what, ended)
        is_charged = is_charged or self._charge_waiting_tests(output, what, ended)
        reports = [one for one in self._diagnostics.outside_tests() if one.kind in IN_A_PROGRAM]
        problems = list(output.failures_outside_tests)
        if not is_charged and self._has_ended_badly(output, unsettled, ended):
            problems.append(f"the process {what} outside any test")
        elif not is_charged:
            problems += [case.reason for case in unsettled if case.reason not in problems]
        self._report_for_the_suite(problems, reports, ended)

    def _charge_last_test(
        self, output: GtestOutput, unsettled: list[Case], what: str, ended: Exit
    ) -> bool:
        """True if the process ended in a test."""
        if not (case := next((case for case in unsettled if case.name in self._starts), None)):
            return False
        crash = output.crash and f": {output.crash}"
        case.reason = f"{what}{crash}" if self._hung else f"crashed: the process {what}{crash}"
        case.reason += output.reports and f"; {output.reports}"
        case.outcome = Outcome.FAILED if self._hung and not crash else Outcome.ERROR
        case.duration = round(min(time.time() - self._starts[case.name], self._program.timeout), 3)
        self._report(case, str(ended))
        return True

    def _charge_waiting_tests(self, output: GtestOutput, what: str, ended: Exit) -> bool:
        """True if it ended before some tests, which another process would not get to either."""
        in_set_up = output.suite_in_set_up
        victims = [name for name in self._waiting if in_set_up and name.startswith(f"{in_set_up}.")]
        reason = f"the process {what} while setting up {in_set_up}"
        if not victims and len(self._waiting) == len(self._names):
            victims, reason = list(self._waiting), "listed, but never run"
            if output.is_cut_short:
                reason = f"the process {what} before any test"
        for number, name in enumerate(victims):
            del self._waiting[name]
            outputs = [] if number else [Output("test", excerpt=excerpt(self._log))]
            self._report(
                Case(name, Outcome.ERROR, reason, outputs=outputs), "" if number else str(ended)
            )
        return bool(victims)

    def _has_ended_badly(self, output: GtestOutput, unsettled: list[Case], ended: Exit) -> bool:
        """Whether its exit needs more explanation than googletest's failures and the reports."""
        if self._hung or not ended.status:
            return self._hung
        if output.is_cut_short:
            return True
        is_googletests = ended.status == 1 and (self._any_failed or bool(unsettled))
        return not is_googletests and not self._diagnostics.explains_exit(ended.status)

    def _report_for_the_suite(
        self, problems: Sequence[str], reports: Sequence[Diagnostic], ended: Exit
    ) -> None:
        """These are cases of their own, so that no test's known failure or retry covers them."""
        name = f"{WHOLE_SUITE} {self._log.stem}"
        cases = [Case(name, Outcome.ERROR, "; ".join(problems))] if problems else []
        cases += suite_cases(reports, name)
        ran = [one for one in self._names if one not in self._waiting] if cases else []
        for case in cases:
            if case.outcome.bad and ran:
                case.reason += f" (its {len(ran)} tests: {', '.join(ran[:3])}"
                case.reason += ", ...)" if len(ran) > 3 else ")"
            case.outputs.append(Output("test", excerpt=excerpt(self._log)))
            self._report(case, str(ended))
