"""Reads the clean copy of a log into cases, and adds a failure if the log as a whole is bad."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fabci.config.settings import AcceptedDiagnostic
from fabci.logs.attribution import FailureAccounting, LogDiagnostics, remark, suite_cases
from fabci.logs.content import LogContent, detected_formats, known_formats
from fabci.logs.cursor import Cursor
from fabci.logs.decoding import BLOCK
from fabci.logs.formats import junit
from fabci.logs.formats.tap import TAP
from fabci.logs.formats.trace import TRACE, ScriptEnding
from fabci.logs.names import UniqueNames
from fabci.logs.prefixes import TRACED
from fabci.logs.registry import NothingRan, log_error
from fabci.model.results import NOTHING_PASSED, WHOLE_SUITE, Case, Outcome, Output
from fabci.model.text import excerpt

MPI_MARKER = "Test Passed"
"""What the MPI scripts of libfabric's AWS jobs print last."""
_PASSING_OUTPUT = 4_000_000
"""The most characters that are kept of the output of all passing cases. CI servers trim or drop
that output, and count it against their limits all the same."""
_LAUNCH = re.compile(r"(?:^|[\s/])(?:mpirun|mpiexec)\b(?! +(?:-V|--version|--help))")
_COMMANDS_THAT_RUN_NOTHING = (
    "which ",
    "command -v ",
    "type ",
    "ls ",
    "test ",
    "[",
    "'['",
    "echo ",
    "export ",
)


@dataclass(frozen=True)
class Expectations:
    """What the user has said about a log, with flags such as --format and --status."""

    format: str | None = None
    marker: str | None = None
    """Text without which the log fails. "" requires none, and None lets the content decide."""
    status: int | None = None
    """The exit code of what wrote the log."""
    allow_empty: bool = False


@dataclass
class LogReading:
    """One log file, and what was learned about it while its cases were read."""

    path: Path
    reference: str
    """The path that the cases give for their full log."""
    expect: Expectations = field(default_factory=Expectations)
    problem: str = ""
    """A fault of the log that its text does not show, such as damaged compression."""
    formats: list[str] = field(default_factory=list)
    """The names of the formats that were found in it."""
    origin: junit.JunitOrigin = field(default_factory=junit.JunitOrigin)
    accepted: Sequence[AcceptedDiagnostic] = ()
    test_name: Callable[[str], str] = str
    """Turns the name that the log gives a test into the one that the settings know."""
    diagnostics: LogDiagnostics = field(default_factory=LogDiagnostics, init=False)
    _launches_mpi: bool = False

    def cases(self) -> Iterator[Case]:
        """Yield each result with a unique name, and then the cases about the whole log."""
        names = UniqueNames()
        passed = bad = total = 0
        room, passing, path_only = _PASSING_OUTPUT, Outcome.PASSED, [self._whole_log(False)]
        self.diagnostics, last = self._scan(), None
        content = LogContent(
            self._blocks, self.reference, names, self.formats, self.origin, self.diagnostics
        )
        cases = self._read(content)
        if self.expect.allow_empty:
            cases = (case for case in cases if not isinstance(case, NothingRan))
        for case in cases:
            total, last = total + 1, case
            if case.outcome is passing:
                passed += 1
                if room < 0 and case.outputs:
                    case.outputs = path_only
                else:
                    for output in case.outputs:
                        room -= len(output.excerpt) + len(output.command)
            elif case.outcome.bad:
                bad += 1
                content.note_failure(case.name)
                case.outputs = case.outputs or [self._whole_log(case.name == WHOLE_SUITE)]
            case.name = names.of(case.name)
            yield case
        only_commands = self.expect.format == TRACE.name
        accounting = FailureAccounting(
            self.diagnostics, self.formats, only_commands, bad, last, self._is_runners_exit
        )
        for case in self._log_level_cases(content, accounting, total, passed):
            case.name, case.outputs = names.of(case.name), [*case.outputs, self._whole_log(True)]
            yield case

    def _scan(self) -> LogDiagnostics:
        has_ended_well = self.expect.status == 0 or bool(self.expect.marker)
        diagnostics = LogDiagnostics(
            self.accepted, has_ended_well=has_ended_well, test_name=self.test_name
        )
        for block in self._blocks():
            diagnostics.add(block)
        diagnostics.add("\n")  # the last line may lack its own
        return diagnostics

    def _read(self, content: LogContent) -> Iterator[Case]:
        formats = known_formats()
        chosen = formats[self.expect.format] if self.expect.format else None
        if chosen is TRACE:
            content.read_ending_only()
        else:
            yield from content.results(
                [chosen] if chosen else detected_formats(), checks_noise=not chosen
            )
        only_tables = all(formats[name].is_table for name in self.formats)
        if chosen is TRACE or (not chosen and only_tables and (not self.formats or self.marker)):
            for case in content.commands(checks_noise=not chosen):
                self._launches_mpi |= _is_launch(case)
                yield case
        if not chosen and not self.formats:
            yield from content.results_without_noise_check(TAP)

    @property
    def marker(self) -> str:
        """The text without which the log fails, or "" if none is required."""
        if self.expect.marker is None:
            return MPI_MARKER if self._launches_mpi else ""
        return self.expect.marker

    def _is_runners_exit(self, status: int, failed: int) -> bool:
        checks = (known_formats()[name].explains_exit for name in self.formats)
        return any(check(status, failed) for check in checks if check)

    def _log_level_cases(
        self, content: LogContent, accounting: FailureAccounting, total: int, passed: int
    ) -> Iterator[Case]:
        """Yield the failures that belong to no test."""
        problems = [log_error(self.problem)] if self.problem else []
        if line := content.unread_result():
            problems.append(log_error(f"the log holds results in an unrecognised layout: {line}"))
        if self.marker and not self._has_marker(self.marker):
            reason = f'the success marker "{self.marker}" is missing'
            problems.append(Case(WHOLE_SUITE, Outcome.FAILED, reason))
        elif self.marker and not total:
            total = passed = 1
            yield Case(f"prints {self.marker}", Outcome.PASSED)
        # One worker's JUnit file may hold only skips. The merged report judges the shards together.
        may_be_empty = self.expect.allow_empty or "shard" in (self.origin.properties or {})
        if not problems and not total and not (self.formats and may_be_empty):
            problems.append(log_error(self._why_nothing_was_read()))
        problems += suite_cases(accounting.unexplained())
        problems += self._bad_endings(content, accounting, any(c.outcome.bad for c in problems))
        has_failed = accounting.failed or any(case.outcome.bad for case in problems)
        if not has_failed and not passed and not may_be_empty:
            reason = f"{NOTHING_PASSED}: every test was skipped. --allow-empty accepts that"
            problems.append(Case(WHOLE_SUITE, Outcome.FAILED, reason))
        yield from problems

    def _bad_endings(
        self, content: LogContent, accounting: FailureAccounting, has_failed_as_a_whole: bool
    ) -> Iterator[Case]:
        """Yield a failure if the log's program or script ended badly, and no test explains it."""
        lead = "no failed test explains it" if accounting.failed else "the log shows no failure"
        # If a trace was read as cases, its last command has already failed for a bad ending.
        is_attributed = (
            TRACE.name in self.formats and accounting.last and accounting.last.outcome.bad
        )
        endings = [] if is_attributed else [one.ending for one in content.unread]
        shown_status, last_error = self._untraced_ending(endings, accounting.last)
        statuses = {shown_status: "program"} | {one.status: "script" for one in endings}
        statuses |= {self.expect.status or 0: "program"}
        for status, what in statuses.items():
            is_repeated = status == 1 and has_failed_as_a_whole
            if status and not is_repeated and not accounting.explains_exit(status):
                reason = f"{lead}, but its {what} ended with exit {status}"
                yield Case(WHOLE_SUITE, Outcome.FAILED, reason)
        lines = {last_error: "it ends with"} | {one.fatal: "its trace ends with" for one in endings}
        lines |= {one.error: "it reports" for one in content.unread}
        lines |= {one.failed_test: "it reports" for one in content.unread if not accounting.failed}
        for line, what in lines.items():
            if line and (entry := self.diagnostics.acceptance(line, None)):
                yield Case(WHOLE_SUITE, Outcome.SKIPPED, remark(line, entry))
            elif line:
                yield Case(WHOLE_SUITE, Outcome.FAILED, f"{lead}, but {what}: {line}")

    def _untraced_ending(self, endings: list[ScriptEnding], last: Case | None) -> tuple[int, str]:
        """Return the exit code or the error that ends the log, unless the user has given one."""
        if self.expect.status is not None or self.expect.marker or not last:
            return 0, ""
        end = excerpt(self.path).rstrip()
        shown = last.reason + "".join(output.excerpt for output in last.outputs)
        for ending in endings:
            line = ending.last_lines[-1].strip() if ending.last_lines else ""
            if line and end.endswith(line) and not (last.outcome.bad and line in shown):
                return ending.untraced()
        return 0, ""

    def _why_nothing_was_read(self) -> str:
        if not any(block.strip() for block in self._blocks()):
            return "the log is empty"
        if self.formats:
            return "the log holds no test. --allow-empty accepts that"
        if self.expect.format:
            return f"the log is unrecognised: it holds no {self.expect.format} results"
        return f"the log is unrecognised: it is in none of the formats {', '.join(known_formats())}"

    def _has_marker(self, marker: str) -> bool:
        """Say whether the log has the marker. A traced command that names it does not count."""
        cursor, pattern = Cursor(self._blocks()), re.compile(re.escape(marker))
        while cursor.find(pattern):
            if not TRACED.match(cursor.line):
                return True
        return False

    def _whole_log(self, with_text: bool) -> Output:
        text = "\n".join(excerpt(self.path).splitlines()[-20:]) if with_text else ""
        return Output("end of the log" if text else "", log=self.reference, excerpt=text)

    def _blocks(self) -> Iterator[str]:
        with self.path.open(encoding="utf-8", newline="\n") as file:
            yield from iter(lambda: file.read(BLOCK), "")


def _is_launch(case: Case) -> bool:
    """Say whether a traced command runs mpirun or mpiexec, and does not only name it."""
    command = (case.outputs and case.outputs[0].command) or case.name
    is_assignment = re.fullmatch(r"\w+=(?:'[^']*'|\S*)", command)
    return (
        bool(_LAUNCH.search(command))
        and not command.startswith(_COMMANDS_THAT_RUN_NOTHING)
        and not is_assignment
    )
