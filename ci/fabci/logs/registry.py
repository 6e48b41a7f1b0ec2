"""What the readers of the formats have in common."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fabci.logs.cursor import Cursor
from fabci.model.results import WHOLE_SUITE, Case, Outcome

Elsewhere = Callable[[], bool]
"""Says whether the line that the cursor found last opens a section for another reader.

A reader asks this of lines that may not be its own, so they are also checked as unread text.
"""


@dataclass(frozen=True)
class Format:
    """One tool's output. A log may hold any number of sections, with anything between them."""

    name: str
    hints: tuple[str, ...]
    """Any line that opens a section holds one of these, which makes the rest quick to skip."""
    start: str
    """A regular expression for the start of such a line."""
    read: Callable[[Cursor, Elsewhere], Iterator[Case]]
    """Takes one section, from that line on."""
    noise: Callable[[str, Callable[[int], str]], int] | None = None
    """Judges such a line, given it and a way to look ahead. 0 if it does open a section, and
    otherwise the number of characters for which looking ahead again is in vain."""
    sign: str = ""
    """A regular expression for what only this tool prints, whatever stands before it."""
    failure: str = ""
    """One for the tool's errors, which count outside its sections once it has run."""
    may_be_indented: bool = True
    is_table: bool = False
    charges_diagnostics: bool = False
    """Its reader charges each test for the reports in its output. For any other reader, that is
    done by the excerpts of its cases."""


def broken(reason: str) -> Case:
    return Case(WHOLE_SUITE, Outcome.ERROR, reason)


class NothingRan(Case):
    """The error for a runner that found no test to run. --allow-empty leaves it out."""

    @classmethod
    def says(cls, runner: str, words: str) -> "NothingRan":
        reason = f'{runner} ran no test: "{words.strip()}". --allow-empty accepts that'
        return cls(WHOLE_SUITE, Outcome.ERROR, reason)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
