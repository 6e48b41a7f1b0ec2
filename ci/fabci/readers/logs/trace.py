"""A shell's `set -x` trace: one case per command."""

import re
from collections.abc import Iterator

from fabci.model.results import Case, Outcome, Output
from fabci.readers.logs.capture import Capture
from fabci.readers.logs.cursor import Cursor, line_starting
from fabci.readers.logs.section import Elsewhere, Format

# The second form is what a PS4 with the script and line gives. A diff's `+++ b/` is no command.
COMMAND = (
    r"(?!\+\+\+ (?:b/|/dev/null))\+{1,40}(?:\(?[\w./-]{1,200}:\d+\S{0,80})? (?=[\w./'\"$:(\[~])"
)
_COMMAND = line_starting(rf"{COMMAND}(.*)")
_EXIT = re.compile(r"exit (0*[1-9]\d*) *$")
_FATAL = re.compile(
    r"^(?:.{0,200}: (?:line )?\d+: .{0,200}(?:not found|No such file or directory|Permission denied"
    r"|Segmentation fault|Aborted|Killed|Bus error|unbound variable).*"
    r"|g?make(?:\[\d+\])?: \*\*\* .*(?:Error \d+|Stop\.))$",
    re.MULTILINE,
)
_LONGEST_NAME = 200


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
    if status := _EXIT.match(command):
        return f"the script ended with exit {status[1]}"
    return f"the trace ends with: {fatal[0]}" if (fatal := _FATAL.search(output)) else ""


TRACE = Format("trace", ("+",), COMMAND, _read)
