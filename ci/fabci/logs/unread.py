"""Looks for failures in the text that no reader took, so that other results cannot hide them."""

import re
from collections.abc import Sequence

from fabci.logs.gtest import GTEST
from fabci.logs.quoting import is_quoted
from fabci.logs.section import Format
from fabci.logs.trace import Ending

LAUNCHER_FAILURE = (
    r"(?:mpirun|mpiexec|prterun) (?:noticed|detected|has exited)|Primary job +terminated"
    r"|MPI_ABORT was invoked|BAD TERMINATION|Abort\(\d+\) on node|Fatal error in P?MPI"
    r"|An error occurred in MPI|Process received signal|Caught signal"
    r"|srun: error: .{0,200} tasks? |CANCELLED AT|APPLICATION TIMED OUT"
    r"|time limit for job execution"
)
_SIGNAL = r"(?:Segmentation fault|Bus error|Illegal instruction|Floating point exception|Aborted)"
_CRASH = (
    rf"{_SIGNAL} +\(core dumped\)|^{_SIGNAL}(?:: \d+)? *$"
    rf"|: line \d+: +\d+ {_SIGNAL}|Test (?:NCCL|CUDA|HIP) failure|ERROR: \w+Sanitizer"
)
_NAMED_AGAIN = r"\[  FAILED  \] [\w/]+\.\w"
# A line that any of the patterns matches holds one of these.
_HINTS = (
    *("[ RUN ", "[=====", "FAILED", "Fail", "not ok", "mpirun ", "mpiexec ", "prterun ", "MPI"),
    *("Primary job", "BAD TERM", "Abort", " signal", "srun: ", "CANCELLED", "TIMED OUT"),
    *("time limit", "Segmentation", "Bus error", "Illegal", "Floating", " failure", "Sanitizer"),
    " UCX ",
)
_HINT = re.compile("|".join(map(re.escape, _HINTS)))
_LONG = 300
"""From this size on, a search for each hint is quicker than one for all."""


class Unread:
    def __init__(self, formats: Sequence[Format]) -> None:
        signs = "|".join(one.sign for one in formats if one.sign)
        self._sign = re.compile(signs or "(?!)")
        self._ending = Ending()
        self._crash = ""
        self.result = ""
        """A line that is unmistakably part of some tool's results."""
        # A build's own probes may crash, but it starts no MPI job and runs no googletest.
        self._failures = {LAUNCHER_FAILURE, *([_NAMED_AGAIN] if GTEST in formats else [])}
        self._failure = re.compile("|".join(sorted(self._failures)))

    def follow(self, found: Format) -> None:
        """The text from here on comes after results in this format."""
        self._failures |= {_CRASH, found.failure or _CRASH}
        self._failure = re.compile("|".join(sorted(self._failures)))

    @property
    def failure(self) -> str:
        """What may only be the consequence of a failed test."""
        return self._ending.problem or (self._crash and f"it reports: {self._crash}")

    def add(self, piece: str) -> None:
        """Takes whole lines, each after a newline."""
        self._ending.add(piece)
        if len(piece) > _LONG and not any(hint in piece for hint in _HINTS):
            return
        end = 0
        while found := _HINT.search(piece, end):
            if (end := piece.find("\n", found.end())) < 0:
                end = len(piece)
            self._check(piece[piece.rfind("\n", 0, found.start()) + 1 : end])

    def _check(self, line: str) -> None:
        if not self.result and _says(self._sign.search(line)):
            self.result = _short(line)
        if not self._crash and _says(self._failure.search(line)):
            self._crash = _short(line)


def _says(found: re.Match[str] | None) -> bool:
    return bool(found and not is_quoted(found) and "conftest" not in found.string)


def _short(line: str) -> str:
    return " ".join(line.split())[:300]
