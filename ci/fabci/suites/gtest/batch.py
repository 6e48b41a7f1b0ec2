"""Follows one process of a googletest program, and finds the test that crashed or hung."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from fabci.config.settings import AcceptedDiagnostic
from fabci.context.context import Context
from fabci.execution.backtraces import discard_cores, protect_from_core_dump
from fabci.execution.host import Host, RunningProcess
from fabci.execution.signals import POLL
from fabci.execution.terminal import start_on_terminal
from fabci.logs.attribution import REPORT, LogDiagnostics, suite_cases
from fabci.logs.cursor import Cursor
from fabci.logs.decoding import BLOCK, clean_text
from fabci.logs.diagnostics import IN_A_PROGRAM, Diagnostic
from fabci.logs.formats.gtest import GtestOutput
from fabci.logs.gtest_list import matches
from fabci.model.commands import Exit
from fabci.model.errors import HostError
from fabci.model.results import WHOLE_SUITE, Case, Outcome, Output
from fabci.model.text import excerpt
from fabci.suites.gtest.leaks import blame_leaks
from fabci.suites.gtest.program import GtestProgram

ROLE = "test"


class GtestBatch:
    """One process that runs several tests. Their results are recorded as they are printed."""

    def __init__(
        self,
        context: Context,
        host: Host,
        program: GtestProgram,
        names: Sequence[str],
        log: Path,
        record: Callable[[Case], bool],
        accepted: Sequence[AcceptedDiagnostic],
        wrapper_files: Path,
        *,
        is_guessed: bool = False,
        wider_filter: str | None = None,
    ) -> None:
        """`record` is called with each case, and returns whether to go on.

        With `is_guessed`, the program may not have all of `names`. With a `wider_filter`, the batch
        also runs whatever else that selects.
        """
        self._is_guessed, self._wider_filter = is_guessed, wider_filter
        self._started: set[str] = set()
        self.has_run_all = False
        """The process has reached its summary, and so has run all that its filter selects."""
        self._stem = wrapper_files / log.stem
        self._context, self._program, self._log, self._record = context, program, log, record
        self._host, self._names = host, names
        self._role = host.label(ROLE)
        self._log_name = str(log.relative_to(context.report.out.path))
        self._waiting = dict.fromkeys(names)
        self._starts: dict[str, float] = {}
        self._since = time.monotonic()
        self._previous_end = time.time()
        self._progress_line = contextlib.ExitStack()
        self._hung = False
        self._stack = ""
        self._diagnostics = LogDiagnostics(accepted)
        self._any_failed = False
        self._passed: list[Case] = []

    def run(self) -> list[str]:
        """Run the process, and return the tests that it did not reach.

        Raises HostError if its host is lost.
        """
        try:
            self._run_process()
        except HostError as lost:
            for name in list(self._starts):
                self._report(Case(name, Outcome.ERROR, str(lost), infrastructure=True))
            raise
        return list(self._waiting)

    def _run_process(self) -> None:
        context, host, began = self._context, self._host, time.time()
        with contextlib.ExitStack() as held:
            command = self._program.run_command(self._names, self._stem, self._wider_filter)
            cwd = command.cwd
            if not cwd or (host.name and host.check_output("test", "-d", cwd) is None):
                cwd = held.enter_context(host.scratch())
            command = protect_from_core_dump(dataclasses.replace(command, cwd=cwd))
            script = f"#!/bin/sh\n{context.supervisor.secrets.mask(str(command))}\n"
            self._log.parent.mkdir(parents=True, exist_ok=True)
            self._log.with_suffix(".sh").write_text(script, errors="surrogateescape")
            is_debugged = self._program.wrapper and self._program.wrapper.debugged
            start = functools.partial(start_on_terminal, host) if is_debugged else host.start
            with self._progress_line, start(command, self._log) as process:
                process.await_start()
                text = clean_text(self._output(process), context.supervisor.secrets, "utf-8")
                text = self._diagnostics.watch(text)
                output = GtestOutput(
                    Cursor(text, diagnostics=self._diagnostics), self._on_test_start
                )
                unfinished = self._follow(output, text)
            if unfinished is not None:
                assert process.exit
                if process.exit.status:
                    host.ping()  # a host that is shutting down kills its processes first
                if process.exit.status < 0 and not self._stack:
                    keep = context.settings.keep_cores
                    self._stack = host.backtrace(process, cwd, began, keep_core=keep)
                self._explain_exit(output, unfinished, process.exit)
            discard_cores(process.pid, cwd, began)

    def _follow(self, output: GtestOutput, text: Iterator[str]) -> list[Case] | None:
        """Record results as they come, and return the cases that have no proper result.

        Return None if `record` asked to stop.
        """
        unfinished = []
        for case in output.cases():
            if case.outcome is Outcome.ERROR:
                unfinished.append(case)
            elif not self._report(case):
                self._waiting |= dict.fromkeys(self._starts)
                return None
        self._since = time.monotonic()
        for _ in text:
            pass
        return unfinished

    def _on_test_start(self, name: str) -> bool:
        """Note that a test has started. Return False if it is not one that this batch waits for."""
        is_new = self._wider_filter and matches(name, self._wider_filter)
        if name in self._started or not (name in self._waiting or is_new):
            return False
        self._started.add(name)
        self._waiting.pop(name, None)
        self._starts[name], self._since = time.time(), time.monotonic()
        if self._context.console.has_live_display:
            self._progress_line.close()
            self._progress_line.enter_context(self._context.console.running(name))
        return True

    def _output(self, process: RunningProcess) -> Iterator[bytes]:
        """Yield the log as it grows, until the process has ended or has been stopped as hung."""
        yield b"\n"  # so that its first output is not mistaken for a byte order mark
        with self._log.open("rb") as log:
            while not process.exit:
                left = self._since + self._program.timeout - time.monotonic()
                if block := log.read(BLOCK):
                    self._context.signals.check()
                    yield block
                elif left > 0:
                    self._host.wait(lambda: process.exit, min(POLL, left))
                if time.monotonic() > self._since + self._program.timeout and not process.exit:
                    self._stop_hung(process)
            process.stop()  # a child that it left could go on writing for ever
            yield from iter(lambda: log.read(BLOCK), b"")
        self._host.check()  # if the host was lost, the log may be incomplete

    def _stop_hung(self, process: RunningProcess) -> None:
        host, self._hung = self._host, True
        (self._stack,) = host.take_stacks([process])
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
        if case.outcome.bad and (case.name in self._started or case.name in self._names):
            output.command = str(self._program.run_command([case.name], self._stem))
        case.outputs = [output, *[one for one in case.outputs if one.role == REPORT]]
        self._passed += [case] if case.outcome is Outcome.PASSED else []
        return self._record(case)

    def _explain_exit(self, output: GtestOutput, unfinished: list[Case], ended: Exit) -> None:
        """Blame a crash or a hang on a test if possible, and record all else as the suite's."""
        what = (
            f"timed out after {self._program.timeout:g} s" if self._hung else f"ended with {ended}"
        )
        self.has_run_all = not (output.is_cut_short or output.global_skip)
        if self._is_guessed and self.has_run_all and not ended.status:
            self._waiting.clear()  # a listing will tell whether they exist
        if output.global_skip and not output.is_cut_short:
            for name in list(self._waiting):
                del self._waiting[name]
                self._report(Case(name, Outcome.SKIPPED, output.global_skip))
        is_explained = self._blame_running_test(output, unfinished, what, ended)
        is_explained = is_explained or self._blame_waiting_tests(output, what, ended)
        reports = [one for one in self._diagnostics.outside_tests() if one.kind in IN_A_PROGRAM]
        leaking, reports = blame_leaks(self._passed, reports)
        for case in leaking:
            self._record(case)
        problems = list(output.failures_outside_tests)
        if not is_explained and self._has_ended_badly(output, unfinished, ended):
            problems.append(f"the process {what} outside any test")
        elif not is_explained:
            problems += [case.reason for case in unfinished if case.reason not in problems]
        self._report_suite_problems(problems, reports, ended)

    def _blame_running_test(
        self, output: GtestOutput, unfinished: list[Case], what: str, ended: Exit
    ) -> bool:
        """If the process ended inside a test, fail that test and return True."""
        if not (case := next((case for case in unfinished if case.name in self._starts), None)):
            return False
        crash = output.crash and f": {output.crash}"
        case.reason = f"{what}{crash}" if self._hung else f"crashed: the process {what}{crash}"
        case.reason += output.reports and f"; {output.reports}"
        case.outcome = Outcome.FAILED if self._hung and not crash else Outcome.ERROR
        case.duration = round(min(time.time() - self._starts[case.name], self._program.timeout), 3)
        self._report(case, str(ended))
        return True

    def _blame_waiting_tests(self, output: GtestOutput, what: str, ended: Exit) -> bool:
        """Fail the tests that a new process would not reach either. Return True if there are any.

        That is so if the process ended before its first test, or while setting up a test suite.
        """
        in_set_up = output.suite_in_set_up
        blocked = [name for name in self._waiting if in_set_up and name.startswith(f"{in_set_up}.")]
        reason = f"the process {what} while setting up {in_set_up}"
        if not blocked and not self._started:
            blocked, reason = list(self._waiting), "listed, but never run"
            if output.is_cut_short:
                reason = f"the process {what} before any test"
        for number, name in enumerate(blocked):
            del self._waiting[name]
            outputs = [] if number else [Output("test", excerpt=excerpt(self._log))]
            self._report(
                Case(name, Outcome.ERROR, reason, outputs=outputs), "" if number else str(ended)
            )
        return bool(blocked)

    def _has_ended_badly(self, output: GtestOutput, unfinished: list[Case], ended: Exit) -> bool:
        """Return whether neither failed tests nor diagnostics explain how the process ended."""
        if self._hung or not ended.status:
            return self._hung
        if output.is_cut_short:
            return True
        is_googletests = ended.status == 1 and (self._any_failed or bool(unfinished))
        return not is_googletests and not self._diagnostics.explains_exit(ended.status)

    def _report_suite_problems(
        self, problems: Sequence[str], reports: Sequence[Diagnostic], ended: Exit
    ) -> None:
        """Record problems as cases of their own, so that no known failure or retry covers them."""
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
