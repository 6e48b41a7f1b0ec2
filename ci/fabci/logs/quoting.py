"""Tells what a tool printed from what a compiler, a command or a comment only quotes."""

import re

from fabci.logs.trace import TRACED

_BEFORE_A_QUOTE = re.compile(
    r"""["'`]|/\*|(?<!:)//|^# |(?<!\S)\d+ +\| |:\d+: (?:warning|error|note): """
)
_LONGEST_PREFIX = 300


def is_quoted(found: re.Match[str]) -> bool:
    """Takes a match in one line."""
    if found.start() > _LONGEST_PREFIX:
        return True
    before = found.string[: found.start()].removeprefix('{"log":"')  # Docker's JSON lines
    return bool(before and (_BEFORE_A_QUOTE.search(before) or TRACED.match(found.string)))
