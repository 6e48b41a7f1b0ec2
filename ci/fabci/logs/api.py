"""The public names for a plug-in that adds a log format. `fabci.api` exports them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from fabci.logs.registry import Format, OpensOtherSection, register
from fabci.model.errors import UsageError
from fabci.model.results import Case, Measurement, Outcome

if TYPE_CHECKING:
    from fabci.logs.cursor import Cursor

__all__ = ["Case", "Measurement", "Outcome", "log_format"]

_Function = TypeVar("_Function", bound=Callable[[Iterator[str]], Iterable[Case]])
_Regex = str | re.Pattern[str]
_REGEX_PART = (
    r"(?P<anchor>\^|\\A)|(?P<end>\\Z)|(?P<reference>\\[1-9]|\(\?P=|\(\?\()"
    r"|(?P<flags>\(\?[aiLmsux]+\))|(?P<group>\(\?P<\w+>)|\\.|\[\^?\]?(?:\\.|[^\]\\])*\]"
)
_defined_by: dict[str, str] = {}
"""The function that reads each plug-in's format."""


def log_format(
    name: str, *, starts: _Regex, ends: _Regex | None = None
) -> Callable[[_Function], _Function]:
    """Teach fabci to read another tool's output, by its content and with `--format NAME`.

    The function is called once for each section of a log. It takes an iterator over the section's
    lines, and yields a `Case` for each result. The lines come without line ends, colour codes,
    secrets, and the prefixes that CI servers and launchers add.

        @log_format("tally", starts=r"^== tally ==", ends=r"^== end ==")
        def tally(lines):
            for line in lines:
                if found := re.fullmatch(r"(.+): (good|bad)", line):
                    name, word = found.groups()
                    outcome = Outcome.PASSED if word == "good" else Outcome.FAILED
                    yield Case(name, outcome, reason=f"tally says {word}")

    `starts` and `ends` are regular expressions for the beginning of a section's first and last
    lines, both of which the function gets. Without `ends`, a section goes on until the next one
    begins, in any format, or until the function returns. Give `ends` if the tool has a last line:
    only then does a run that broke off between two tests fail.

    A section is an error if the function yields nothing, if it raises an exception, or if `ends`
    never matches. A case that did not pass needs a reason. The lines that the function has read
    since the case before are that case's output, so a sanitizer's report in them fails it.
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise UsageError(
            f"@log_format needs a name of letters, digits, dots and dashes, not {name!r}, "
            'as in @log_format("tally", starts="^== tally ==")'
        )
    first = _compiled(name, "starts", starts)
    last = None if ends is None else _compiled(name, "ends", ends)
    start = _as_alternative(name, first)

    def decorate(function: _Function) -> _Function:
        def read(cursor: Cursor, opens_other: OpensOtherSection) -> Iterator[Case]:
            from fabci.logs.plugin_reader import PluginReader  # only reading a log needs it

            return PluginReader(cursor, opens_other, name, function, first, last).cases()

        label = f"{function.__module__}.{getattr(function, '__qualname__', name)}"
        if _defined_by.setdefault(name, label) != label:
            raise UsageError(
                f'the log format "{name}" is defined twice, by {_defined_by[name]} and by '
                f"{label}. Rename one of them"
            )
        # After what looks like the end of an unknown prefix, a first line must not go unnoticed.
        signature = rf"(?<=[\]>:|] ){start}"
        register(
            Format(
                name,
                (),
                start,
                read,
                signature=signature,
                is_plugin=True,
                attributes_diagnostics=True,
            )
        )
        return function

    return decorate


def _compiled(name: str, keyword: str, pattern: _Regex) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
        matches_nothing = compiled.match("")
    except (re.error, TypeError) as error:
        raise UsageError(
            f'log format "{name}": {keyword}={pattern!r} is not a regular expression: {error}'
        ) from None
    if matches_nothing and keyword == "starts":
        raise UsageError(
            f'log format "{name}": starts={pattern!r} matches an empty line. '
            "It has to match some text of the section's first line"
        )
    return compiled


def _as_alternative(name: str, pattern: re.Pattern[str]) -> str:
    """Rewrite a pattern so that it can follow a prefix, in one expression with other formats'."""

    def rewrite(part: re.Match[str]) -> str:
        if part["reference"]:
            raise UsageError(
                f'log format "{name}": starts={pattern.pattern!r} refers back to a group, which '
                "is not supported. Check for that in the function instead"
            )
        return {"anchor": "", "flags": "", "end": "$", "group": "(?:"}.get(
            part.lastgroup or "", part[0]
        )

    letters = {"a": re.ASCII, "i": re.IGNORECASE, "x": re.VERBOSE}
    flags = "".join(letter for letter, flag in letters.items() if pattern.flags & flag)
    end_of_comment = "\n" if "x" in flags else ""
    return f"(?m{flags}:{re.sub(_REGEX_PART, rewrite, pattern.pattern)}{end_of_comment})"
