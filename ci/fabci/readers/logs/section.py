"""What the readers of the formats have in common."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fabci.model.results import WHOLE_SUITE, Case, Outcome
from fabci.readers.logs.cursor import Cursor

Elsewhere = Callable[[], bool]
"""Says whether the line that the cursor found last opens a section for another reader."""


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
    confirm: Callable[[str, Callable[[int], str]], bool] | None = None
    """Decides about a line that may be noise, given it and a way to look ahead."""
    is_table: bool = False


def broken(reason: str) -> Case:
    return Case(WHOLE_SUITE, Outcome.ERROR, reason)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
