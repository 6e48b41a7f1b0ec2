"""What CI servers, remote shells and launchers put at the start of every line.

A prefix is removed only once it has been seen before the first line of some results. Removing
whatever looks like one would turn a test's own output into results.
"""

import re

_CLOCK = (
    r"(?:\d{4}[-/]\d\d[-/]\d\d[T _]|(?:[A-Z][a-z]{2} ){1,2}[ \d]?\d )?"
    r"\d\d?:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d| [AP]M| UTC)?(?: \d{4})?"
)
_ADDRESS = r"\d{1,3}(?:\.\d{1,3}){3}"
_GAP = r"(?: {1,2}?|\t)"
UNMISTAKABLE = rf"(?:\[?(?:{_CLOCK}|{_ADDRESS})\]?:?{_GAP})"
_PART = "|".join(
    (
        UNMISTAKABLE,
        rf"(?:{_CLOCK})?\[\d+,\d+\]<stdout>: ??",
        rf"\[[^\]\n]{{1,80}}\]:?{_GAP}",  # a Jenkins branch, a rank, seconds since boot
        r" {0,6}\d{1,10}(?:\.\d{1,9} |: |\t)",  # epoch seconds, `srun -l`, ctest, `cat -n`
        r"\d\d[OE][ +]",  # GitLab's stream, after its clock
    )
)
_HOST = rf"\w[\w.@:-]{{0,79}}(?: {{1,40}}\| |{_GAP})"
_JOB_AND_STEP = r"[^\t\n]{1,120}\t[^\t\n]{1,120}\t(?=\d{4}-)"  # `gh run view --log`
PREFIX = (
    rf"(?P<prefix>(?:{_JOB_AND_STEP})??(?:{_PART}){{0,3}}?"
    rf"(?P<host>{_HOST})??(?:{_PART}){{0,2}}?| )"
)
"""Matches as little as it can. `host` is any word, so it needs other lines to confirm it."""

_VARYING = re.compile(
    r"""
    (?P<step>   ^[^\t]+\t[^\t]+\t(?=\d{4}-) )
    | (?P<day>    \b[A-Z][a-z]{2}(?=\ (?:[A-Z][a-z]{2}\ )?[\ \d]?\d\ \d\d?:) )
    | (?P<half>   (?<=\d\ )[AP]M\b )
    | (?P<stream> \b\d\d[OE][\ +] )
    | (?P<branch> \[[^\]]+\] )
    | (?P<padded> \ *\d+ )
    | (?P<spaces> \ +(?=\|) )
    | .
    """,
    re.VERBOSE,
)
_GENERAL = {
    "step": r"[^\t\n]+\t[^\t\n]+\t",
    "day": "[A-Z][a-z]{2}",
    "half": "[AP]M",
    "stream": r"\d\d[OE][ +]",
    "branch": r"\[[^\]\n]{1,80}\]",
    "padded": r" {0,8}\d{1,20}",
    "spaces": " {1,40}",
}


def like(prefix: str) -> re.Pattern[str]:
    """Matches a newline and this prefix as it is on other lines, at other times and ranks."""
    visible = prefix.rstrip()
    general = _VARYING.sub(
        lambda part: _GENERAL[part.lastgroup] if part.lastgroup else re.escape(part[0]), visible
    )
    # An empty line may have lost the space at the end of its prefix.
    return re.compile(rf"\n{general}(?:{re.escape(prefix[len(visible) :])}| ?(?=\n))")
