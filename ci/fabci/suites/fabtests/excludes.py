"""fabtests' exclude patterns, with the meaning that runfabtests.sh gives them."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fabci.model.errors import UsageError
from fabci.model.text import read_text

# Bash matches POSIX extended expressions. These are the parts that Python spells differently.
_POSIX = {
    "[:alpha:]": "a-zA-Z",
    "[:alnum:]": "a-zA-Z0-9",
    "[:digit:]": "0-9",
    "[:xdigit:]": "0-9a-fA-F",
    "[:lower:]": "a-z",
    "[:upper:]": "A-Z",
    "[:space:]": r"\s",
    "[:blank:]": r" \t",
    "[:punct:]": r"!-/:-@\[-`{-~",
    "[:graph:]": "!-~",
    "[:print:]": " -~",
    r"\<": r"\b(?=\w)",
    r"\>": r"\b(?<=\w)",
}


@dataclass(frozen=True)
class Exclude:
    """An unanchored pattern, matched against a test's command line before `-p` is added."""

    text: str
    origin: str
    pattern: re.Pattern[str]


def parse_excludes(text: str, origin: str) -> Iterator[Exclude]:
    """Commas separate patterns, and spaces around them count."""
    for piece in filter(str.strip, text.split(",")):
        translated = piece
        for posix, python in _POSIX.items():
            translated = translated.replace(posix, python)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)
                pattern = re.compile(translated)
        except (re.error, OverflowError) as error:
            raise UsageError(f'{origin}: "{piece}" is not a valid pattern: {error}') from None
        yield Exclude(piece, origin, pattern)


def read_exclude_file(path: Path) -> Iterator[Exclude]:
    """A line with a `#` anywhere in it is a comment as a whole."""
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if "#" not in line:
            yield from parse_excludes(line.strip(), f"{path.name}:{number}")
