"""Finds the error in the log of a failed build step."""

import re
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from fabci.model.text import printable

_ERROR = re.compile(
    r"\berror(?: #\d+|\[\w+\])?: |undefined reference to|multiple definition of|^CMake Error"
    r"|cannot find -l|: (?:command )?not found$|Can't exec|No rule to make target"
)
_BEFORE, _AFTER, _LONGEST_LINE = 3, 20, 500


@dataclass(frozen=True)
class BuildError:
    """The line with an error, and that line with those around it."""

    line: str
    context: str


def first_error(log: Path) -> BuildError | None:
    """Return the first error, which a parallel make buries under the output of other jobs."""
    before: deque[str] = deque(maxlen=_BEFORE)
    with log.open(encoding="utf-8", errors="replace") as file:
        lines = (printable(line).rstrip()[:_LONGEST_LINE] for line in file)
        for line in lines:
            if _ERROR.search(line):
                after = [text for _, text in zip(range(_AFTER), lines, strict=False)]
                return BuildError(line.strip(), "\n".join([*before, line, *after]))
            before.append(line)
    return None
