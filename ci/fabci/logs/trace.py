"""A shell's `set -x` trace: one case per command."""

import re
from collections.abc import Callable, Iterator

from fabci.logs import prefixes
from fabci.logs.capture import Capture
from fabci.logs.cursor import Cursor, line_starting
from fabci.logs.section import Elsewhere, Format
from fabci.model.results import Case, Outcome, Output

# The second form is what a PS4 with the script and line gives. A diff's `+++ b/` is no command.
COMMAND = (
    r"(?!\+\+\+ (?:b/|/dev/null))\+{1,40}(?:\(?[\w./-]{1,200}:\d+\S{0,80})? (?=[\w./'\"$:(\[~])"
)
_COMMAND = line_starting(rf"{COMMAND}(.*)")
_WITH_A_PLUS = line_starting(r"([^+\n]{0,300}\+.*)")
TRACED = re.compile(rf"{prefixes.PREFIX}(?P<depth>{COMMAND})(?P<command>.*)")
_EXIT = re.compile(r"exit (\d{1,9}) *$")
_PROSE = re.compile(r"\+ (?!(?:echo|printf|for|case|logger) )[A-Za-z,' ]+[.!:]?$")
_SMALL_WORD = re.compile(r" (?:the|an?|for|of|to|is|are|and|with) ")
_FATAL_HINTS = ("not found", "No such", "denied", "fault", "Aborted", "Killed", "Bus", "unb", "***")
_FATAL = re.compile(
    r"^(?:.{0,200}: (?:line )?\d+: .{0,200}(?:not found|No such file or directory|Permission denied"
    r"|Segmentation fault|Aborted|Killed|Bus error|unbound variable).*"
    r"|g?make(?:\[\d+\])?: \*\*\* .*(?:Error \d+|Stop\.))$",
    re.MULTILINE,
)
_LONGEST_NAME = 200


class Ending:
    """Follows a trace, to tell how its script ended."""

    def __init__(self) -> None:
        self._has_begun = False
        self._status = self._inner_status = 0
        self._fatal = ""
        self._follows_exit = False

    def add(self, lines: str) -> None:
        output = 0
        for line in _WITH_A_PLUS.finditer(lines) if "+" in lines else ():
            if (traced := TRACED.match(line[1])) and self._take(traced):
                output = line.end()
        if self._has_begun and not self._fatal:
            self._fatal = _fatal_line(lines[output:])

    def _take(self, traced: re.Match[str]) -> bool:
        command, host = traced["command"].strip(), traced["host"] or ""
        status = _EXIT.match(command)
        if host and not status and not host.rstrip().endswith((":", "|")):  # as in "a + b"
            return False
        self._has_begun, self._fatal, self._inner_status = True, "", 0
        # A subshell's parent goes on after `++ exit`. Only traps run after the script's own.
        if status and traced["depth"].startswith("++"):
            self._inner_status = int(status[1])
        elif status:
            self._status = int(status[1])
        elif self._follows_exit and command in ("true", ":"):  # (exit 1) || true
            self._status = 0
        self._follows_exit = bool(status)
        return True

    @property
    def problem(self) -> str:
        if status := self._inner_status or self._status:
            return f"its script ended with exit {status}"
        return f"its trace ends with: {self._fatal}" if self._fatal else ""


def _read(cursor: Cursor, _: Elsewhere) -> Iterator[Case]:
    found = cursor.find(_COMMAND)
    while found:
        command, output = found[1].strip(), Capture()
        found = cursor.find(_COMMAND, output)
        excerpt = output.excerpt()
        case = Case(command[:_LONGEST_NAME], Outcome.PASSED)
        if excerpt or len(command) > _LONGEST_NAME:
            case.outputs = [Output("shell", command, log=cursor.log, excerpt=excerpt)]
        # A trace shows no exit codes. A script that went on has forgiven what came before.
        if not found and (reason := _why_it_ended_badly(command, excerpt)):
            case.outcome, case.reason = Outcome.FAILED, reason
        yield case


def _why_it_ended_badly(command: str, output: str) -> str:
    if (status := _EXIT.match(command)) and int(status[1]):
        return f"the script ended with exit {status[1]}"
    return f"the trace ends with: {fatal}" if (fatal := _fatal_line(output)) else ""


def _fatal_line(output: str) -> str:
    found = any(hint in output for hint in _FATAL_HINTS) and _FATAL.search(output)
    return found[0][:500] if found else ""


def _noise(line: str, _: Callable[[int], str]) -> int:
    """A sentence in a list with `+` for bullets opens no trace."""
    return int(bool(_PROSE.match(line) and _SMALL_WORD.search(line)))


TRACE = Format("trace", ("+",), COMMAND, _read, _noise, may_be_indented=False)
