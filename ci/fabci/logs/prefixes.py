"""Interprets the start of a line: a CI server's or launcher's prefix, a `set -x` mark, a quote.

A prefix is removed only once it has been seen before the first line of some results. Removing
whatever looks like one would turn a test's own output into results. Text in quotes, in source code
or in a traced command only mentions a message, and so does not count as one.
"""

import re

_CLOCK = (
    r"(?:\d{4}[-/]\d\d[-/]\d\d[T _]|(?:[A-Z][a-z]{2} ){1,2}[ \d]?\d )?"
    r"\d\d?:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d| [AP]M| UTC)?(?: \d{4})?"
)
_ADDRESS = r"\d{1,3}(?:\.\d{1,3}){3}"
_GAP = r"(?: {1,2}?|\t)"
CLOCK_OR_ADDRESS = rf"(?:\[?(?:{_CLOCK}|{_ADDRESS})\]?:?{_GAP})"
_PART = "|".join(
    (
        CLOCK_OR_ADDRESS,
        rf"(?:{_CLOCK})?\[\d+,\d+\]<stdout>: ??",
        rf"\[[^\]\n]{{1,80}}\]:?{_GAP}",  # a Jenkins branch, a rank, seconds since boot
        r" {0,6}\d{1,10}(?:\.\d{1,9} |: |\t)",  # epoch seconds, `srun -l`, ctest, `cat -n`
        r"\d\d[OE][ +]",  # GitLab's stream, after its clock
        r"std(?:out|err) F ",  # Kubernetes' stream, after its clock
        r"#\d{1,6} \d{1,9}\.\d{1,9} ",  # BuildKit's step and seconds
        r"(?:[\w.-]{1,80} )?[\w.@/-]{1,80}\[\d{1,10}\]: ",  # journald's host, program and pid
    )
)
_HOST = rf"\w[\w.@:-]{{0,79}}(?: {{1,40}}\| |{_GAP})"
_JOB_AND_STEP = r"[^\t\n]{1,120}\t[^\t\n]{1,120}\t(?=\d{4}-)"  # `gh run view --log`
PREFIX = (
    rf"(?P<prefix>(?:{_JOB_AND_STEP})??(?:{_PART}){{0,3}}?"
    rf"(?P<host>{_HOST})??(?:{_PART}){{0,2}}?| )"
)
"""Matches as little as it can. `host` is any word, so it needs other lines to confirm it."""

OPEN_MPI_TAG = re.compile(
    r"(?:(?:[A-Z][a-z]{2} ){2}[ \d]\d [\d:]{8} \d{4}|\[\w{3} \w{3} [ \d:]{16}\])?"
    r"(\[[\w.@-]{1,90},\d+\](?:\[[\w.-]{1,80}:\d+\])?<std(?:out|err|diag)>:)"
)
"""What `mpirun --tag-output` adds, even in the middle of a line. The group lacks its clock."""

_VARYING = re.compile(
    r"""
    (?P<step>   ^[^\t]+\t[^\t]+\t(?=\d{4}-) )
    | (?P<day>    \b[A-Z][a-z]{2}(?=\ (?:[A-Z][a-z]{2}\ )?[\ \d]?\d\ \d\d?:) )
    | (?P<half>   (?<=\d\ )[AP]M\b )
    | (?P<stream> \b\d\d[OE][\ +] )
    | (?P<pipe>   \bstd(?:out|err)\b )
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
    "pipe": "std(?:out|err)",
    "branch": r"\[[^\]\n]{1,80}\]",
    "padded": r" {0,8}\d{1,20}",
    "spaces": " {1,40}",
}
_TIME = re.compile(
    rf"\[?{_CLOCK}\]?:?|(?<![\w.])\[? *\d+\.\d+(?![\w.])\]?|\b\d\d[OE][ +]|\bstd(?:out|err) F\b"
)
_MOST_HOSTS = 64


def matching_any_line(prefix: str) -> re.Pattern[str]:
    """Compile a pattern for a newline and this prefix, with any time and any rank in it."""
    return _line_start(_general(prefix.rstrip()), prefix)


def on_any_host(prefix: str, host: str, lines: str) -> re.Pattern[str] | None:
    """Like `matching_any_line`, for every host that starts one of these lines.

    Returns None if there is only one host.
    """
    if not (found := re.fullmatch(r"([\w.@-]+)(?::|( +)\|)\s+", host)):
        return None
    before, _, after = prefix.rstrip().rpartition(found[1])
    before, after = _general(before), _general(after)
    anyone = _line_start(rf"{before}([\w.@-]{{1,80}}){after}", prefix)
    hosts, at = {_general(found[1])}, 0
    while (line := anyone.match(lines, at)) and len(hosts) < _MOST_HOSTS:
        hosts.add(_general(line[1]))
        if (at := lines.find("\n", line.end())) < 0:
            break
    if len(hosts) == 1:
        return None
    return _line_start(f"{before}(?:{'|'.join(sorted(hosts))}){after}", prefix)


def source(prefix: str) -> str:
    """Return the host, branch or rank that a prefix names, or "" if it only has the time."""
    return " ".join(_TIME.sub("", prefix).split()).rstrip(":| ")


def of_same_source(prefix: str) -> re.Pattern[str]:
    """Compile a pattern for a newline and this prefix, with any time in it."""
    visible, pattern, at = prefix.rstrip(), "", 0
    for time in _TIME.finditer(visible):
        bracket = "[" if time[0].startswith("[") else ""
        pattern += re.escape(visible[at : time.start()] + bracket)
        pattern += _general(time[0][len(bracket) :])
        at = time.end()
    return _line_start(pattern + re.escape(visible[at:]), prefix)


def _general(text: str) -> str:
    """Return a pattern for a prefix in which the parts that vary may have any value."""
    return _VARYING.sub(
        lambda part: _GENERAL[part.lastgroup] if part.lastgroup else re.escape(part[0]), text
    )


def _line_start(visible: str, prefix: str) -> re.Pattern[str]:
    # An empty line may have lost the space at the end of its prefix.
    return re.compile(rf"\n{visible}(?:{re.escape(prefix[len(prefix.rstrip()) :])}| ?(?=\n))")


# The second form is what a PS4 with the script and line gives. A diff's `+++ b/` is no command.
COMMAND = (
    r"(?!\+\+\+ (?:b/|/dev/null))\+{1,40}(?:\(?[\w./-]{1,200}:\d+\S{0,80})? (?=[\w./'\"$:(\[~])"
)
TRACED = re.compile(rf"{PREFIX}(?P<depth>{COMMAND})(?P<command>.*)")
_BEFORE_A_QUOTE = re.compile(
    r"""["'`]|/\*|(?<!:)//|^# |(?<!\S)\d+ +\| |:\d+: (?:warning|error|note): """
)
_SOURCE_CODE = re.compile(
    r"(?<!\S)(?:/\*|//)|(?<!\S)\d+ +\| |:\d+: (?:warning|error|note): "
    r"|HEAD (?:is now at|position was) "  # git shows the subject of a commit
)
_CLOSED_QUOTATION = re.compile(r""""[^"]*"|(?<!\w)['`][^'`]*['`]""")
_QUOTE = re.compile(r"""["`]|(?<!\w)'""")
_DOCKER_JSON = '{"log":"'
_LONGEST_PREFIX = 300


def is_quoted(found: re.Match[str]) -> bool:
    """Say whether a match in one line is in quotes, source code, a comment or a command."""
    if found.start() > _LONGEST_PREFIX:
        return True
    before = found.string[: found.start()].removeprefix(_DOCKER_JSON)
    return bool(before and (_BEFORE_A_QUOTE.search(before) or TRACED.match(found.string)))


def opens_a_quotation(before: str, rest: str) -> bool:
    """Whether the text after this start of a line is in quotes, source code or a traced command.

    This is stricter than `is_quoted`, since a report may follow any unfinished line of output.
    """
    before = before.removeprefix(_DOCKER_JSON)[-_LONGEST_PREFIX:]
    quote = found[0] if (found := _QUOTE.search(_CLOSED_QUOTATION.sub("", before))) else ""
    # Reports have quotes of their own, which come in pairs.
    is_closed = (
        quote == "`" or (quote == '"' and '"' in rest) or (quote == "'" and rest.count("'") % 2)
    )
    return bool(_SOURCE_CODE.search(before) or is_closed or traced_command(f"{before}x"))


def traced_command(line: str) -> re.Match[str] | None:
    """Match a line of `set -x`, but not a sum such as "a + b"."""
    traced = TRACED.match(line) if "+" in line else None
    host = (traced and traced["host"]) or ":"
    return traced if host.rstrip().endswith((":", "|")) else None
