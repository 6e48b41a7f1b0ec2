"""Moves through a log from one relevant line to the next, and collects the text in between."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from typing import Protocol

from fabci.logs.attribution import LogDiagnostics
from fabci.logs.streams import LONGEST_LINE, Blocks, untagged_lines
from fabci.model.results import Case
from fabci.model.text import head_and_tail

_MOST_PREFIXES = 4
_ANY_LINE = re.compile(r"\n(.*)")


def line_starting(pattern: str) -> re.Pattern[str]:
    """Compile a pattern for the start of a line. A newline is found much faster than `^`."""
    return re.compile(rf"\n(?:{pattern})")


def less_indented(indent: str) -> re.Pattern[str]:
    """Compile a pattern for the next line that has text and lacks this indentation."""
    return line_starting(rf"(?!{indent})(?= *\S)(.*)")


class Sink(Protocol):
    """Receives the lines that a search skips, each starting with a newline."""

    def add(self, piece: str) -> None: ...


class Cursor:
    """A position in a log, which is read a block at a time.

    Its lines come without rank tags, and without the prefixes given to `remove_from_here_on`.
    """

    def __init__(
        self,
        blocks: Iterator[str],
        log: str = "",
        counted: str = "",
        diagnostics: LogDiagnostics | None = None,
        *,
        read_nested: Callable[[Blocks], Iterator[Case]] = lambda _: iter(()),
        is_nested: bool = False,
    ) -> None:
        self.read_nested = read_nested
        """Reads the results, in any format, that one test of a runner has printed."""
        self.is_nested = is_nested
        """This text is such a test's output."""
        self.diagnostics = diagnostics or LogDiagnostics()
        """The reports in the log, for its tests to claim."""
        self.log = log
        """Where the full log is, for the cases to refer to."""
        self._blocks = untagged_lines(blocks)
        self._prefixes: deque[re.Pattern[str]] = deque(maxlen=_MOST_PREFIXES)
        self._text = "\n"
        self._at = 0
        """The newline before the next line."""
        self._last = 0
        self._dropped = 0
        self._indent = ""
        self._counted, self._dropped_occurrences = counted, 0

    def find(self, pattern: re.Pattern[str], skipped: Sink | None = None) -> re.Match[str] | None:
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
        """The line before the one that was found last."""
        return self._text[self._text.rfind("\n", 0, self._last) + 1 : self._last]

    @property
    def position(self) -> int:
        """The number of characters before the next line."""
        return self._dropped + self._at

    @property
    def occurrences(self) -> int:
        """How often the text given as `counted` occurs before the next line."""
        return self._dropped_occurrences + self._text.count(self._counted, 0, self._at)

    def back(self) -> None:
        """Make the line that was found last the next one again."""
        self._at = self._last

    def ahead(self, size: int) -> str:
        """Return up to `size` characters of what comes next, starting with a newline."""
        while len(self._text) - self._at < size and self._read_more():
            pass
        return self._text[self._at : self._at + size]

    def remove_from_here_on(self, prefix: re.Pattern[str]) -> None:
        """Remove a prefix from all later lines. The pattern includes the newline before it."""
        self._prefixes.append(prefix)
        self._replace_the_rest(prefix.sub("\n", self._text[self._at :]))

    def dedent(self, indent: str) -> None:
        """Remove an indentation, up to the first line without it.

        Further on, indentation may mark a test's output.
        """
        self._indent = indent
        self._replace_the_rest(self._dedented(self._text[self._at :]))

    def _dedented(self, text: str) -> str:
        indent, end = self._indent, len(text)
        if found := less_indented(indent).search(text):
            self._indent, end = "", found.start()
        return text[:end].replace(f"\n{indent}", "\n") + text[end:]

    def _replace_the_rest(self, text: str) -> None:
        self._drop(self._at)
        self._text, self._at, self._last = text, 0, 0

    def _drop(self, size: int) -> None:
        self._dropped += size
        if self._counted and self._text.find(self._counted[0], 0, size) >= 0:  # many times quicker
            self._dropped_occurrences += self._text.count(self._counted, 0, size)

    def _read_more(self) -> bool:
        if (block := next(self._blocks, None)) is None:
            return False
        block = "\n" + block
        for prefix in self._prefixes:
            block = prefix.sub("\n", block)
        if self._indent:
            block = self._dedented(block)
        # The line found last stays, unless a search has left it far behind.
        last = self._last if self._at - self._last <= 4 * LONGEST_LINE else self._at
        self._drop(last)
        self._text = self._text[last:-1] + block
        self._at, self._last = self._at - last, 0
        return True


_KEPT_AT_EACH_END = 256 << 10


class BoundedOutput:
    """Collects the output of one case, keeping the start and the end of any amount of text.

    Each piece starts with a newline.
    """

    __slots__ = ("_pieces", "_size", "left_out")

    def __init__(self, first: str = "") -> None:
        self._pieces = [first]
        self._size = len(first)
        self.left_out = 0

    def add(self, piece: str) -> None:
        self._pieces.append(piece)
        self._size += len(piece)
        if self._size > 4 * _KEPT_AT_EACH_END:
            text = "".join(self._pieces)
            self._pieces = [text[:_KEPT_AT_EACH_END], text[-_KEPT_AT_EACH_END:]]
            self.left_out += self._size - 2 * _KEPT_AT_EACH_END
            self._size = 2 * _KEPT_AT_EACH_END

    def add_line(self, line: str) -> None:
        self.add("\n" + line)

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def excerpt(self) -> str:
        return head_and_tail(self.text.lstrip("\n").rstrip(), self.left_out)

    def keep(self, size: int) -> None:
        """Forget all but the first `size` characters."""
        self._pieces, self._size = [self.text[:size]], size
