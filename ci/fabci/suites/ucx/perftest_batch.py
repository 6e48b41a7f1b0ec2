"""A verdict for each test in a batch of ucx_perftest.

ucx_perftest runs every combination of the lines of its batch files. Where one of them goes wrong,
it prints an error, goes on to the next, and exits 0 in the end.
"""

import itertools
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fabci.model.commands import Test
from fabci.model.results import Case, NotRunReason, Outcome, Output
from fabci.model.text import head_and_tail, printable

_HEADING = re.compile(r"\+([^-+\s][^+\s]*?)-*(?:\+-+)*\+$")
_ROW = re.compile(r"(Final:|\[thread \d+\])?\s*\d[\d,]*\s+(?:\d[\d,]*\.\d+|inf|-?nan)\s")
_ERROR = re.compile(r" UCX +(?:ERROR|FATAL) +(.*)")
_UNSUPPORTED = re.compile(
    r"(?:does not|doesn't|do not) support |is not supported as |Unsupported memory type"
    r"|is (?:larger|smaller) than (?:max|min) supported|Wrong number of IOV entries"
    r"|AM header size .*larger than|Atomic size should be|without OpenMP"
    r"|^Cannot use |^\S+ \S+ was not found"
)
"""What libperf.c says when it finds, before it starts, that a transport cannot run a test."""


@dataclass(frozen=True)
class BatchTest(Test):
    """One start of ucx_perftest. Its own case tells how it ended, and holds the measurements."""

    steps: Sequence[tuple[str, str]] = ()
    """In the order in which they run: the heading that it prints for each, and the case's name."""

    @property
    def case_names(self) -> list[str]:
        return list(dict.fromkeys(name for _, name in self.steps))


def steps_of(label: str, batch_files: Sequence[Sequence[str]]) -> list[tuple[str, str]]:
    """Return `BatchTest.steps`, given the lines of each batch file.

    The second file has the message sizes, and all sizes of a test make one case.
    """
    names = [[line.split()[0] for line in lines] for lines in batch_files]
    return [
        ("/".join(step), f"{' '.join([step[0], *step[2:]])}[{label}]")
        for step in itertools.product(*names)
    ]


@dataclass
class _Step:
    """What ucx_perftest printed for one test at one size."""

    lines: list[str] = field(default_factory=list)
    has_result: bool = False
    errors: list[str] = field(default_factory=list)
    unsupported: str = ""


def error_outside_tests(client_log: Path, server_log: Path) -> str | None:
    """Return an error that no test of the batch is charged with, if there is one.

    The server does not print which test it runs, so its errors count where the client had none.
    """
    lines = _lines(client_log)
    before_tests = _errors(itertools.takewhile(lambda line: not _HEADING.match(line), lines))
    on_server = [] if _errors(lines) else _errors(_lines(server_log))
    return next(iter([*before_tests, *(f"on the server: {one}" for one in on_server)]), None)


def _errors(lines: Iterable[str]) -> list[str]:
    said = (found[1] for found in map(_ERROR.search, lines) if found)
    return [message for message in said if not _UNSUPPORTED.search(message)]


def batch_cases(test: BatchTest, whole: Case, out: Path) -> Iterator[Case]:
    """Yield a case for each test of the batch. `whole` is the stored case of its processes."""
    if not whole.outputs:  # it never started
        return
    output = whole.outputs[-1]
    printed, occurrences = _read_steps(_lines(out / output.log)), Counter[str]()
    by_case: dict[str, list[tuple[str, _Step | None]]] = defaultdict(list)
    stopped_in = None
    for heading, name in test.steps:
        step = printed.get((heading, occurrences[heading]))
        occurrences[heading] += 1
        by_case[name].append((heading, step))
        if step and (step.has_result or step.errors or step.unsupported):
            stopped_in = None
        else:
            stopped_in = stopped_in or name
    for name, steps in by_case.items():
        case = _judge(name, steps, whole, is_last_started=name == stopped_in)
        shown = "\n".join(line for _, step in steps if step for line in step.lines)
        excerpt = head_and_tail(shown) if case.outcome.bad else ""
        case.outputs = [Output(output.role, log=output.log, excerpt=excerpt)]
        yield case


def _judge(
    name: str, steps: Sequence[tuple[str, _Step | None]], whole: Case, *, is_last_started: bool
) -> Case:
    def case(outcome: Outcome, reason: str = "") -> Case:
        return Case(name, outcome, reason, time.time())

    for heading, step in steps:
        if step and step.errors:
            return case(Outcome.FAILED, f"{heading}: {step.errors[0]}")
    done = [step for _, step in steps if step and (step.has_result or step.unsupported)]
    silent = [heading for heading, s in steps if not (s and (s.has_result or s.unsupported))]
    if silent and whole.outcome is Outcome.PASSED:
        return case(Outcome.FAILED, f"{silent[0]} printed no result")
    if silent and not whole.outcome.bad:  # a hang or a crash that is a known failure
        return case(Outcome.SKIPPED, f"{whole.name} ended before it had a result")
    if silent and is_last_started and whole.outcome is Outcome.FAILED:
        return case(Outcome.FAILED, f"{silent[0]} printed no result: {whole.reason}")
    if silent:
        lost = case(Outcome.ERROR, f"not run: {whole.name} ended before it had a result")
        lost.infrastructure, lost.not_run = whole.infrastructure, NotRunReason.PREREQUISITE
        return lost
    if any(step.has_result for step in done):
        return case(Outcome.PASSED)
    return case(Outcome.SKIPPED, f"not supported: {done[0].unsupported}")


def _read_steps(lines: Iterable[str]) -> Mapping[tuple[str, int], _Step]:
    """Return the steps by their heading, and by how many with that heading came before."""
    steps: dict[tuple[str, int], _Step] = {}
    occurrences, step = Counter[str](), _Step()
    for line in lines:
        if heading := _HEADING.match(line):
            step = steps[heading[1], occurrences[heading[1]]] = _Step()
            occurrences[heading[1]] += 1
        elif error := _ERROR.search(line):
            if _UNSUPPORTED.search(error[1]):
                step.unsupported = error[1]
            else:
                step.errors.append(error[1])
        elif row := _ROW.match(line):  # early versions do not label their last row
            step.has_result |= row[1] in (None, "Final:")
        step.lines.append(line)
    return steps


def _lines(log: Path) -> list[str]:
    text = log.read_text("utf-8", "replace") if log.exists() else ""
    return printable(text).splitlines()
