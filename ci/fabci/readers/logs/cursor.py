"""Moves through a log from one interesting line to the next, a block at a time."""

import re
from collections import deque
from collections.abc import Iterator

from fabci.readers.logs.capture import Capture
from fabci.readers.logs.ranks import Untagger
from fabci.readers.text import head_and_tail

_HALF_LINE = 8 << 10
"""A longer line than twice this loses its middle."""
_MOST_PREFIXES = 4
_ANY_LINE = re.compile(r"\n(.*)")


def line_starting(pattern: str) -> re.Pattern[str]:
    """A literal newline is found many times faster than `^`."""
    return re.compile(rf"\n(?:{pattern})")


class Cursor:
    """Sees lines without rank tags, and without the prefixes that it has been told of."""

    def __init__(self, blocks: Iterator[str], log: str = "") -> None:
        self.log = log
        """Where the full log is, for the cases to refer to."""
        self._blocks = _untagged(_whole_lines(blocks))
        self._prefixes: deque[re.Pattern[str]] = deque(maxlen=_MOST_PREFIXES)
        self._text = "\n"
        self._at = 0
        """The newline before the next line."""
        self._last = 0
        self._dropped = 0

    def find(
        self, pattern: re.Pattern[str], skipped: Capture | None = None
    ) -> re.Match[str] | None:
        """Go past the next line that holds a match. The lines before it go to `skipped`."""
        while not (found := pattern.search(self._text, self._at, len(self._text) - 1)):
            if skipped:
                skipped.add(self._text[self._at : -1])
            self._at = len(self._text) - 1
            if not self._read_more():
                return None
        text = self._text
        self._last = text.rfind("\n", self._at, found.start() + 1)
        if skipped and self._last > self._at:
            skipped.add(text[self._at : self._last])
        self._at = text.find("\n", max(found.end(), self._last + 1))
        return found

    def next_line(self) -> str | None:
        return found[1] if (found := self.find(_ANY_LINE)) else None

    @property
    def line(self) -> str:
        """The line that was found last."""
        return self._text[self._last + 1 : self._at]

    @property
    def line_before(self) -> str:
        return self._text[self._text.rfind("\n", 0, self._last) + 1 : self._last]

    @property
    def position(self) -> int:
        """Grows as lines are read."""
        return self._dropped + self._at

    def back(self) -> None:
        """Make the line that was found last the next one again."""
        self._at = self._last

    def ahead(self, size: int) -> str:
        """Up to `size` characters of what comes next, starting with a newline."""
        while len(self._text) - self._at < size and self._read_more():
            pass
        return self._text[self._at : self._at + size]

    def remove_from_here_on(self, prefix: re.Pattern[str]) -> None:
        self._prefixes.append(prefix)
        self._text, self._at, self._last = prefix.sub("\n", self._text[self._at :]), 0, 0

    def _read_more(self) -> bool:
        if (block := next(self._blocks, None)) is None:
            return False
        block = "\n" + block
        for prefix in self._prefixes:
            block = prefix.sub("\n", block)
        # The line found last stays, unless a search has left it far behind.
        last = self._last if self._at - self._last <= 8 * _HALF_LINE else self._at
        self._text = self._text[last:-1] + block
        self._at, self._last, self._dropped = self._at - last, 0, self._dropped + last
        return True


def _whole_lines(blocks: Iterator[str]) -> Iterator[str]:
    rest, left_out = "", 0
    for block in blocks:
        lines, newline, rest = (rest + block).rpartition("\n")
        if newline:
            yield _shortened(lines, left_out)
            left_out = 0
        if len(rest) > 2 * _HALF_LINE + 1:
            left_out += len(rest) - 2 * _HALF_LINE - 1
            rest = rest[: _HALF_LINE + 1] + rest[-_HALF_LINE:]
    if rest:
        yield _shortened(rest, left_out)


def _shortened(lines: str, left_out: int) -> str:
    """`left_out` is what the first line has lost already."""
    probes = range(0, len(lines) - _HALF_LINE + 1, _HALF_LINE)
    if all(lines.find("\n", at, at + _HALF_LINE) >= 0 for at in probes):
        return lines + "\n"
    return "".join(
        head_and_tail(line, 0 if number else left_out, _HALF_LINE, _HALF_LINE).replace("\n", " ")
        + "\n"
        for number, line in enumerate(lines.split("\n"))
    )


def _untagged(blocks: Iterator[str]) -> Iterator[str]:
    untagger = Untagger()
    yield from map(untagger.untag, blocks)
    if rest := untagger.rest():
        yield rest
