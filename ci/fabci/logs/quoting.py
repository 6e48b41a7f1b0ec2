"""Tells what a tool printed from what a compiler, a command or a comment only quotes."""

import re

from fabci.logs import prefixes

# The second form is what a PS4 with the script and line gives. A diff's `+++ b/` is no command.
COMMAND = (
    r"(?!\+\+\+ (?:b/|/dev/null))\+{1,40}(?:\(?[\w./-]{1,200}:\d+\S{0,80})? (?=[\w./'\"$:(\[~])"
)
TRACED = re.compile(rf"{prefixes.PREFIX}(?P<depth>{COMMAND})(?P<command>.*)")
_BEFORE_A_QUOTE = re.compile(
    r"""["'`]|/\*|(?<!:)//|^# |(?<!\S)\d+ +\| |:\d+: (?:warning|error|note): """
)
_SOURCE_CODE = re.compile(r"(?<!\S)(?:/\*|//)|(?<!\S)\d+ +\| |:\d+: (?:warning|error|note): ")
_CLOSED_QUOTATION = re.compile(r""""[^"]*"|(?<!\w)['`][^'`]*['`]""")
_QUOTE = re.compile(r"""["`]|(?<!\w)'""")
_DOCKER_JSON = '{"log":"'
_LONGEST_PREFIX = 300


def is_quoted(found: re.Match[str]) -> bool:
    """Takes a match in one line."""
    if found.start() > _LONGEST_PREFIX:
        return True
    before = found.string[: found.start()].removeprefix(_DOCKER_JSON)
    return bool(before and (_BEFORE_A_QUOTE.search(before) or TRACED.match(found.string)))


def opens_a_quotation(before: str) -> bool:
    """Whether the text after this start of a line is in quotes, source code or a traced command.

    This excuses less than `is_quoted`, since a report may follow any unfinished line of output.
    """
    before = before.removeprefix(_DOCKER_JSON)[-_LONGEST_PREFIX:]
    return bool(
        _SOURCE_CODE.search(before)
        or _QUOTE.search(_CLOSED_QUOTATION.sub("", before))
        or traced_command(f"{before}x")
    )


def traced_command(line: str) -> re.Match[str] | None:
    """Matches a line of `set -x`, but not a sum such as "a + b"."""
    traced = TRACED.match(line) if "+" in line else None
    host = (traced and traced["host"]) or ":"
    return traced if host.rstrip().endswith((":", "|")) else None
