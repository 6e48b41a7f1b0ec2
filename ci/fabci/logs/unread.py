"""Looks for results in the text that no reader took, so that other results cannot hide them."""

import re
from collections.abc import Sequence

from fabci.logs.gtest import GTEST
from fabci.logs.quoting import is_quoted
from fabci.logs.section import Format
from fabci.logs.trace import Ending

_NAMED_AGAIN = re.compile(r"\[  FAILED  \] [\w/]+\.\w")
# A line that a format's `sign` or `failure` matches holds one of these.
_HINTS = ("[ RUN ", "[=====", "FAILED", "Fail", "not ok", " UCX ")
_HINT = re.compile("|".join(map(re.escape, _HINTS)))
_LONG = 300
"""From this size on, a search for each hint is quicker than one for all."""


class Unread:
    def __init__(self, formats: Sequence[Format]) -> None:
        signs = "|".join(one.sign for one in formats if one.sign)
        self._sign = re.compile(signs or "(?!)")
        self._reads_gtest = GTEST in formats
        self._failures: set[str] = set()
        self.ending = Ending()
        self.result = ""
        """A line that is unmistakably part of some tool's results."""
        self.failed_test = ""
        """A line that names a failed test, which may be one that a reader has taken."""
        self.error = ""
        """A line with an error of a tool whose results came before it."""

    def follow(self, found: Format) -> None:
        """The text from here on comes after results in this format."""
        if found.failure:
            self._failures.add(found.failure)

    def add(self, piece: str) -> None:
        """Takes whole lines, each after a newline."""
        self.ending.add(piece)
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
        if not self.failed_test and self._reads_gtest and _says(_NAMED_AGAIN.search(line)):
            self.failed_test = _short(line)
        if not self.error and any(_says(re.search(one, line)) for one in self._failures):
            self.error = _short(line)


def _says(found: re.Match[str] | None) -> bool:
    return bool(found and not is_quoted(found))


def _short(line: str) -> str:
    return " ".join(line.split())[:300]
