"""Finds the sections of a log, and hands each to the reader of its format."""

import functools
import re
from collections.abc import Iterator, Sequence

from fabci.model.results import Case
from fabci.readers.logs import prefixes
from fabci.readers.logs.cursor import Cursor
from fabci.readers.logs.section import Format

_NEIGHBOURS = 2000
"""How far to look for a line that shares a prefix."""


class Sections:
    def __init__(self, cursor: Cursor, formats: Sequence[Format], *, doubt: bool = True) -> None:
        """Without `doubt`, a line that only may open a section does."""
        self._cursor, self._formats, self._doubt = cursor, formats, doubt
        self._hints = re.compile("|".join(re.escape(hint) for f in formats for hint in f.hints))
        starts = "|".join(f"(?P<f{at}>{one.start})" for at, one in enumerate(formats))
        self._bare = re.compile(starts)
        self._prefixed = re.compile(f"{prefixes.PREFIX}(?:{starts})")

    def __iter__(self) -> Iterator[tuple[Format, Iterator[Case]]]:
        """Each section's cases must be taken before the next section is."""
        cursor = self._cursor
        while cursor.find(self._hints):
            if not (opened := self._opened()):
                continue
            found, prefix = opened
            cursor.back()
            if prefix:
                cursor.remove_from_here_on(prefix)
            before = cursor.position
            yield found, found.read(cursor, functools.partial(self._is_elsewhere, found))
            if cursor.position == before:
                cursor.next_line()

    def _is_elsewhere(self, current: Format) -> bool:
        opened = self._hints.search(self._cursor.line) and self._opened()
        return bool(opened and opened != (current, None))

    def _opened(self) -> tuple[Format, re.Pattern[str] | None] | None:
        """The format that the line found last opens, and what its prefix is like."""
        cursor, line = self._cursor, self._cursor.line
        if not (found := self._bare.match(line) or self._prefixed.match(line)):
            return None
        opened = self._formats[int(str(found.lastgroup)[1:])]
        text = found["prefix"] if found.re is self._prefixed else ""
        prefix = prefixes.like(text) if text else None
        if prefix and (found["host"] or text.isspace()) and not self._is_shared(prefix):
            return None

        def ahead(size: int) -> str:
            return prefix.sub("\n", cursor.ahead(size)) if prefix else cursor.ahead(size)

        if self._doubt and opened.confirm and not opened.confirm(line[len(text) :], ahead):
            return None
        return opened, prefix

    def _is_shared(self, prefix: re.Pattern[str]) -> bool:
        cursor = self._cursor
        before, after = cursor.line_before, "\n" + cursor.ahead(_NEIGHBOURS).lstrip("\n")
        if not before and after == "\n":
            return True
        return bool(prefix.match(after) or prefix.match(f"\n{before}\n"))
