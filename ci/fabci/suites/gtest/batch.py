"""One process of a googletest program: follows its output, and charges a crash or a hang."""

import contextlib
import dataclasses
import re
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from fabci.execution.backtraces import discard_cores, sparing_files
from fabci.execution.host import Host, Running
from fabci.execution.signals import POLL
from fabci.logs.cursor import Cursor
from fabci.logs.decoding import BLOCK, clean_text
from fabci.logs.gtest import GtestOutput
from fabci.model.commands import Exit
from fabci.model.errors import HostError
from fabci.model.results import WHOLE_SUITE, Case, Outcome, Output
from fabci.readers.text import excerpt
from fabci.run import Run
from fabci.suites.gtest.program import Program

_VALGRIND_ERROR = re.compile(r"==\d+== (\S.*)\n==\d+== +at 0x")
_VALGRIND_SUMMARY = re.compile(r"==\d+== ERROR SUMMARY: [1-9]")
_LAST_MARK = re.compile(
    r".*\[(?:-{10}\] \d+ tests? from (\S+?)(?:, where .*?)?(?:\n|$)|[ A-Z-]{10}\])", re.S
)
_TEAR_DOWN = "[----------] Global test environment tear-down"
_TO_DUMP = 30.0
"""Seconds that a hung process gets to write its core file."""


class Batch:
    def __init__(
        self,
        run: Run,
        host: Host,
        program: Program,
        names: Sequence[str],
        log: Path,
        record: Callable[[Case], bool],
    ) -> None:
        """`record` takes each case, and says whether to go on."""
        self._run, self._program, self._log, self._record = run, program, log, record
        self._host, self._names = host, names
        self._waiting = dict.fromkeys(names)
        self._starts: dict[str, float] = {}
        self._since = time.monotonic()
        self._previous_end = time.time()
        self._board = contextlib.ExitStack()
        self._hung = False
        self._stack = ""
        self._any_failed = self._valgrind_blamed = False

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
        run, host, began = self._run, self._host, time.time()
        with contextlib.ExitStack() as held:
            command = self._program.running(self._names)
            cwd = command.cwd
            if not cwd or (host.name and host.ask("test", "-d", cwd) is None):
                cwd = held.enter_context(host.scratch())
            command = sparing_files(dataclasses.replace(command, cwd=cwd))
            script = f"#!/bin/sh\n{run.supervisor.secrets.mask(str(command))}\n"
            self._log.with_suffix(".sh").write_text(script, errors="surrogateescape")
            with self._board, host.start(command, self._log) as process:
                process.await_start()
                blocks = self._output(process)
                cursor = Cursor(clean_text(blocks, run.supervisor.secrets))
                output = GtestOutput(cursor, self._begins)
                unsettled = self._follow(output, blocks)
            if unsettled is not None:
                assert process.exit
                if process.exit.status:
                    host.ping()  # one that is going down kills its processes first
                if process.exit.status < 0 and not self._stack:
                    keep = run.settings.keep_cores
                    self._stack = host.backtrace(process, cwd, began, keep_core=keep)
                self._settle(output, unsettled, process.exit)
            discard_cores(process.pid, cwd, began)

    def _follow(self, output: GtestOutput, blocks: Iterator[bytes]) -> list[Case] | None:
        """Records results as they come. Returns the cases that the process's end must explain."""
        unsettled = []
        for case in output.cases():
            if case.outcome is Outcome.ERROR:
                unsettled.append(case)
            elif not self._report(case):
                self._waiting |= dict.fromkeys(self._starts)
                return None
        self._since = time.monotonic()
        for _ in blocks:
            pass
        return unsettled

    def _begins(self, name: str) -> bool:
        if name not in self._waiting:
            return False
        del self._waiting[name]
        self._starts[name], self._since = time.time(), time.monotonic()
        self._board.close()
        self._board.enter_context(self._run.console.running(name))
        return True

    def _output(self, process: Running) -> Iterator[bytes]:
        """The log as it grows, until the process has ended or has been given up on."""
        yield b"\n"  # so that what it prints first is not taken for a sign of an encoding
        with self._log.open("rb") as log:
            while not process.exit:
                left = self._since + self._program.timeout - time.monotonic()
                if block := log.read(BLOCK):
                    self._run.signals.check()
                    yield block
                elif left > 0:
                    self._host.wait(lambda: process.exit, min(POLL, left))
                if time.monotonic() > self._since + self._program.timeout and not process.exit:
                    self._give_up_on(process)
            process.stop()  # a child that it left could go on writing for ever
            yield from iter(lambda: log.read(BLOCK), b"")
        self._host.check()  # or the log may lack its end

    def _give_up_on(self, process: Running) -> None:
        host, self._hung = self._host, True
        if not self._program.is_under_valgrind:
            self._stack = host.stack_of_hung(process)
        if not self._stack:  # leaves a core file, and valgrind prints the stack
            process.send(signal.SIGQUIT)
            host.wait(lambda: process.exit, min(_TO_DUMP, max(2.0, self._program.timeout)))
        process.stop()
        host.check()

    def _report(self, case: Case, status: str = "") -> bool:
        text = case.outputs[0].excerpt if case.outputs else ""
        self._any_failed |= case.outcome is Outcome.FAILED
        if error := self._program.is_under_valgrind and _VALGRIND_ERROR.search(text):
            self._valgrind_blamed = True
            if not case.outcome.bad:
                case.outcome, case.reason = Outcome.FAILED, f"valgrind: {error[1]}"
        seen = self._starts.pop(case.name, time.time())
        case.started = max(self._previous_end, min(seen, time.time() - case.duration))
        self._previous_end = case.started + case.duration
        log = str(self._log.relative_to(self._run.out.path))
        output = Output(self._host.label("test"), status=status, log=log)
        if case.outcome is not Outcome.PASSED:
            output.excerpt, output.backtrace = text, self._stack if status else ""
        if case.outcome.bad and case.name in self._names:
            output.command = str(self._program.running([case.name]))
        case.outputs = [output]
        return self._record(case)

    def _settle(self, output: GtestOutput, unsettled: list[Case], ended: Exit) -> None:
        what = (
            f"timed out after {self._program.timeout:g} s" if self._hung else f"ended with {ended}"
        )
        for case in (case for case in unsettled if case.name in self._starts):
            crash = output.crash and f": {output.crash}"
            case.reason = f"{what}{crash}" if self._hung else f"crashed: the process {what}{crash}"
            case.outcome = Outcome.FAILED if self._hung and not crash else Outcome.ERROR
            case.duration = round(
                min(time.time() - self._starts[case.name], self._program.timeout), 3
            )
            self._report(case, str(ended))
            return
        tail, cut_short = excerpt(self._log), output.is_cut_short
        in_set_up = cut_short and (found := _LAST_MARK.match(tail)) and found[1]
        victims = [name for name in self._waiting if name.startswith(f"{in_set_up}.")]
        if victims:
            reason = f"the process {what} while setting up {in_set_up}"
        elif len(self._waiting) == len(self._names):  # to try again would end the same way
            victims = list(self._waiting)
            reason = f"the process {what} before any test" if cut_short else "listed, but never run"
        elif reason := self._after_the_tests(what, ended, unsettled, tail):
            last = [name for name in self._names if name not in self._waiting]
            victims = [f"{WHOLE_SUITE} {self._log.stem}"]
            reason += f" (its {len(last)} tests: {', '.join(last[:3])}{', ...' * (len(last) > 3)})"
        for number, name in enumerate(victims):
            self._waiting.pop(name, None)
            outputs = [] if number else [Output("test", excerpt=tail)]
            self._report(
                Case(name, Outcome.ERROR, reason, outputs=outputs), "" if number else str(ended)
            )

    def _after_the_tests(self, what: str, ended: Exit, unsettled: list[Case], tail: str) -> str:
        """What is wrong with a process in which every test that started has a result."""
        # A test's own failure, which may be a known one, must not hide these behind its exit 1.
        ending = tail.partition(_TEAR_DOWN)[2]
        is_unclaimed = _VALGRIND_SUMMARY.search(tail) and not self._valgrind_blamed
        if is_unclaimed or _VALGRIND_ERROR.search(ending):
            return "valgrind found errors outside any test, such as leaks"
        if ended.status == 1 and re.search(r": Failure$", ending, re.MULTILINE):
            return "the global test environment failed in its tear-down"
        is_explained = ended.status == 1 and (self._any_failed or self._valgrind_blamed)
        if self._hung or (ended.status and not is_explained):
            return f"the process {what} outside any test"
        return "; ".join(case.reason for case in unsettled)
