"""Finds the sections of a log, and hands each one to the reader of its format."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fabci.logs import prefixes
from fabci.logs.cursor import Cursor, Sink, less_indented
from fabci.logs.decoding import clean_text, unpacked
from fabci.logs.registry import Format, NoiseCheck
from fabci.model.results import Case, Measurement
from fabci.model.secrets import Secrets

_PREFIX_LOOK_AHEAD = 2000
"""How far to look for a line that shares a prefix."""
_NESTING_LOOK_AHEAD = 8 << 10
"""How far to look for the result that indented lines belong to."""


class _Opening(NamedTuple):
    """The format that a line opens, and the prefix and indentation before it."""

    format: Format
    prefix: re.Pattern[str] | None = None
    indent: str = ""


class Sections:
    """Iterates over the sections of a log, as pairs of a format and its cases."""

    def __init__(
        self,
        cursor: Cursor,
        formats: Sequence[Format],
        *,
        checks_noise: bool = True,
        unread: Sink | None = None,
    ) -> None:
        """Without `checks_noise`, every line that looks like the start of a section is one.

        `unread` gets the lines that no reader takes.
        """
        self._cursor, self._formats = cursor, formats
        self._checks_noise, self._unread = checks_noise, unread
        self._noise: tuple[_Opening | None, int] = (None, 0)
        """An opening that was found to be other output, and up to which position that holds."""
        hints = [re.escape(hint) for one in formats for hint in one.hints]
        hints += [f"(?={one.start})" for one in formats if not one.hints]
        self._hints = re.compile("|".join(hints))
        starts = "|".join(f"(?P<f{at}>{one.start})" for at, one in enumerate(formats))
        self._starts = starts
        self._bare = re.compile(starts)

    @functools.cached_property
    def _prefixed(self) -> re.Pattern[str]:
        return re.compile(rf"{prefixes.PREFIX}(?P<indent> {{2,16}})??(?:{self._starts})")

    def __iter__(self) -> Iterator[tuple[Format, Iterator[Case]]]:
        """Each section's cases must be taken before the next section is."""
        cursor = self._cursor
        while cursor.find(self._hints, self._unread):
            if not (opened := self._opened()):
                self._skip_as_unread()
                continue
            found, prefix, indent = opened
            cursor.back()
            if prefix:
                cursor.remove_from_here_on(prefix)
            if indent:
                cursor.dedent(indent)
            before = cursor.position
            cases = found.read(cursor, functools.partial(self._opens_other_section, found))
            if cursor.diagnostics.has_reports:
                attributes = not found.attributes_diagnostics
                cases = cursor.diagnostics.count_failures(found.name, cases, attributes=attributes)
            yield found, cases
            if cursor.position == before:
                cursor.next_line()

    def _skip_as_unread(self) -> None:
        if self._unread:
            self._unread.add(f"\n{self._cursor.line}")

    def _opens_other_section(self, current: Format) -> bool:
        if opened := self._hints.search(self._cursor.line) and self._opened(current.is_plugin):
            return opened != _Opening(current)
        if not (current.failure and re.search(current.failure, self._cursor.line)):
            self._skip_as_unread()  # the reader itself reports its tool's errors
        return False

    def _opened(self, is_in_plugin: bool = False) -> _Opening | None:
        """Return the section that the line found last opens, if it opens one."""
        line = self._cursor.line
        if not (found := self._bare.match(line) or self._prefixed.match(line)):
            return None
        format_ = self._formats[int(str(found.lastgroup)[1:])]
        opening = (
            _Opening(format_)
            if found.re is self._bare
            else self._opening_after_prefix(format_, found)
        )
        noise = format_.noise
        if is_in_plugin or self._cursor.is_nested:
            noise = format_.nested_noise or noise
        if not opening or self._is_noise(noise, opening, line[found.start(str(found.lastgroup)) :]):
            return None
        return None if opening.indent and self._is_nested(opening) else opening

    def _opening_after_prefix(self, format_: Format, found: re.Match[str]) -> _Opening | None:
        """Return the opening of a section behind a prefix, if that prefix is plausible."""
        text, host, indent = found["prefix"], found["host"], found["indent"] or ""
        if indent and text.isspace():
            text, indent = "", text + indent
        if indent and not format_.may_be_indented:
            return None
        prefix = prefixes.matching_any_line(text) if text else None
        if host:
            prefix = (
                prefixes.on_any_host(text, host, self._cursor.ahead(_PREFIX_LOOK_AHEAD)) or prefix
            )
        if prefix and (host or text.isspace()) and not self._is_shared(prefix):
            return None
        return _Opening(format_, prefix, indent)

    def _is_noise(self, noise: NoiseCheck | None, opening: _Opening, line: str) -> bool:
        if not self._checks_noise or not noise:
            return False
        position = self._cursor.position
        if self._noise[0] == opening and position < self._noise[1]:
            return bool(noise(line, lambda _: ""))

        def ahead(size: int) -> str:
            return self._ahead(opening, size).replace(f"\n{opening.indent}", "\n")

        if size := noise(line, ahead):
            self._noise = (opening, position + size)
        return bool(size)

    def _is_nested(self, opening: _Opening) -> bool:
        """Say whether indented lines are part of a result of the same format that follows them."""
        ahead = self._ahead(opening, _NESTING_LOOK_AHEAD)
        if not ahead.lstrip("\n").startswith(opening.indent):
            return True
        end = less_indented(opening.indent).search(ahead)
        return bool(end and re.match(opening.format.start, end[1].lstrip()))

    def _ahead(self, opening: _Opening, size: int) -> str:
        text = self._cursor.ahead(size)
        return opening.prefix.sub("\n", text) if opening.prefix else text

    def _is_shared(self, prefix: re.Pattern[str]) -> bool:
        """Say whether the line before or the line after has this prefix too."""
        cursor = self._cursor
        before, after = cursor.line_before, "\n" + cursor.ahead(_PREFIX_LOOK_AHEAD).lstrip("\n")
        if not before and after == "\n":
            return True
        return bool(prefix.match(after) or prefix.match(f"\n{before}\n"))


def tables_of(log: Path, format_: Format, noise: re.Pattern[str] | None = None) -> list[Case]:
    """Return the tables in the log of a benchmark that fabci itself ran.

    `noise` is removed first, since a launcher may print it in the middle of a row.
    """
    with log.open("rb") as file:
        text = clean_text(unpacked(file), Secrets(), "utf-8")
        cursor = Cursor(iter([noise.sub("", "".join(text))]) if noise else text)
        return [table for _, tables in Sections(cursor, [format_]) for table in tables]


def measurements_of(tables: Iterable[Case], program: str) -> list[Measurement]:
    """Return the measurements, each named after its table without the program's name."""
    return [
        Measurement(
            f"{table.name.removeprefix(program)} {m.name}".strip(),
            m.size,
            m.value,
            m.unit,
            m.better,
        )
        for table in tables
        for m in table.measurements
    ]
