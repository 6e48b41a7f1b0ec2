"""Describes a log format, and keeps the formats that fabci ships and that plug-ins add.

Plug-ins import this module in every fabci process, so it imports none of the readers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fabci.model.errors import UsageError
from fabci.model.results import WHOLE_SUITE, Case, Outcome

if TYPE_CHECKING:
    from fabci.logs.cursor import Cursor

OpensOtherSection = Callable[[], bool]
"""Says whether the line that the cursor found last opens a section for another reader.

A reader asks this of lines that may not be its own, so they are also checked as unread text.
"""
NoiseCheck = Callable[[str, Callable[[int], str]], int]
"""Decides whether a line that looks like the start of a section is other output.

It takes the line, and a function that returns the next so many characters. It returns 0 if the
line does open a section, and otherwise for how many characters there is no need to look again.
"""


@dataclass(frozen=True)
class Format:
    """One tool's output. A log may hold any number of sections, with anything between them."""

    name: str
    hints: tuple[str, ...]
    """Strings of which every line that opens a section contains at least one. This makes other
    lines quick to skip. Without hints, `start` is searched for."""
    start: str
    """A regular expression for the start of a line that opens a section."""
    read: Callable[[Cursor, OpensOtherSection], Iterator[Case]]
    """Reads one section, from that line on."""
    noise: NoiseCheck | None = None
    nested_noise: NoiseCheck | None = None
    """Replaces `noise` in the output of a runner's test, and in a plug-in's section."""
    signature: str = ""
    """A regular expression for what only this tool prints, whatever stands before it. Such a line
    outside any section is an error, since it shows that some results were not read."""
    failure: str = ""
    """A regular expression for the tool's errors, which count outside its sections once it ran."""
    check_hints: tuple[str, ...] = ()
    """Strings of which every line that matches `signature` or `failure` contains at least one."""
    may_be_indented: bool = True
    is_table: bool = False
    is_runner: bool = False
    """Its tests may print results in other formats, or run this same runner."""
    is_plugin: bool = False
    attributes_diagnostics: bool = False
    """Its reader fails each test for the diagnostics in that test's output. For any other reader,
    the excerpts of its cases are checked instead."""
    explains_exit: Callable[[int, int], bool] | None = None
    """Takes an exit code other than 1 and the number of failed tests, and says whether the tool
    exits with that code because of them."""


_SHIPPED: dict[str, Format] = {}
_FROM_PLUGINS: dict[str, Format] = {}


def register(format_: Format) -> Format:
    """Make a format known. It replaces one that was registered with its name before."""
    (_FROM_PLUGINS if format_.is_plugin else _SHIPPED)[format_.name] = format_
    return format_


def registered() -> dict[str, Format]:
    """Return the formats by name. Where several match one line, the first of these takes it."""
    if taken := _FROM_PLUGINS.keys() & _SHIPPED.keys():
        raise UsageError(
            f'a plug-in defines the log format "{min(taken)}", but fabci has one of that name. '
            "Give @log_format another name"
        )
    formats = [*_FROM_PLUGINS.values(), *_SHIPPED.values()]
    formats.sort(key=lambda one: (not one.is_plugin, one.is_table, one.name))
    return {one.name: one for one in formats}


def exit_counts_failures(status: int, failed: int) -> bool:
    """The `explains_exit` of a runner whose exit code may be its number of failed tests."""
    return 0 < status <= failed


def log_error(reason: str) -> Case:
    """Return the case for a fault of the log as a whole. No known failure excuses it."""
    return Case(WHOLE_SUITE, Outcome.ERROR, reason)


class NothingRan(Case):
    """The error for a runner that found no test to run. --allow-empty leaves it out."""

    @classmethod
    def reported_by(cls, runner: str, message: str) -> NothingRan:
        reason = f'{runner} ran no test: "{message.strip()}". --allow-empty accepts that'
        return cls(WHOLE_SUITE, Outcome.ERROR, reason)
