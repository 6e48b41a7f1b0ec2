"""Reads a shell's `set -x` trace as a case for each command, and finds how a script ended."""

import re
from collections.abc import Callable, Iterator

from fabci.logs.cursor import BoundedOutput, Cursor, line_starting
from fabci.logs.diagnostics import IN_A_PROGRAM, Diagnostic, DiagnosticKind
from fabci.logs.prefixes import COMMAND, TRACED, traced_command
from fabci.logs.registry import Format, OpensOtherSection, register
from fabci.logs.scanner import scan_text
from fabci.model.results import Case, Outcome, Output

_COMMAND = line_starting(rf"{COMMAND}(.*)")
_WITH_A_PLUS = line_starting(r"([^+\n]{0,300}\+.*)")
_EXIT = re.compile(r"exit (\d{1,9}) *$")
_KILLS = re.compile(r"(?:sudo )?(?:p?kill|killall)\b")
_ECHOED_STATUS = re.compile(r"[$#%>] echo \$\? *\n([1-9]\d{0,2}) *(?:\n|$)")
_STATED_STATUS = re.compile(
    r"(?i)^(?!.*(?:expect|ignor|warn))(?:\S+ +){0,6}"
    r"(?:exit(?:ed with)?[ _](?:code|status)|return code|rc)[ :=]+([1-9]\d{0,2})\.?$"
)
_PROSE = re.compile(r"\+ (?!(?:echo|printf|for|case|logger) )[A-Za-z,' ]+[.!:]?$")
_SMALL_WORD = re.compile(r" (?:the|an?|for|of|to|is|are|and|with) ")
_LONGEST_NAME = 200


class ScriptEnding:
    """Follows a trace, to tell how its script ended."""

    def __init__(self) -> None:
        self._has_begun = False
        self._status = self._inner_status = 0
        self.fatal = ""
        """An error of the shell in the output of the last command."""
        self._follows_exit = self._has_killed = False
        self.last_lines: list[str] = []
        """The last few lines that are not blank."""

    def add(self, lines: str) -> None:
        output = 0
        for line in _WITH_A_PLUS.finditer(lines) if "+" in lines else ():
            if (traced := TRACED.match(line[1])) and self._take(traced):
                output = line.end()
        if self._has_begun and not self.fatal:
            errors = scan_text(lines[output:], kinds={DiagnosticKind.SCRIPT_ERROR})
            errors = _unintended(errors, has_killed=self._has_killed)
            self.fatal = errors[0].text if errors else ""
        if end := lines[-1000:].strip():
            self.last_lines = [*self.last_lines, *end.rsplit("\n", 3)][-3:]

    def note_results(self) -> None:
        """A section of results comes next, so the lines before it do not end the log."""
        self.last_lines = []

    def untraced(self) -> tuple[int, str]:
        """Return the exit code that the last lines show, or else the error that they end with."""
        last = self.last_lines[-1] if self.last_lines else ""
        if shown := _ECHOED_STATUS.search("\n".join(self.last_lines)):
            return int(shown[1]), ""
        if self.fatal or self._has_killed or scan_text(last):  # that is reported in its own right
            return 0, ""
        if (shown := _STATED_STATUS.search(last)) and not traced_command(last):
            return int(shown[1]), ""
        errors = scan_text(last, kinds={DiagnosticKind.SCRIPT_ERROR})
        return 0, errors[0].text if errors else ""

    def _take(self, traced: re.Match[str]) -> bool:
        command = traced["command"].strip()
        status = _EXIT.match(command)
        if not status and not traced_command(traced.string):
            return False
        self._has_begun, self.fatal, self._inner_status = True, "", 0
        # A subshell's parent goes on after `++ exit`. Only traps run after the script's own.
        if status and traced["depth"].startswith("++"):
            self._inner_status = int(status[1])
        elif status:
            self._status = int(status[1])
        elif self._follows_exit and command in ("true", ":"):  # (exit 1) || true
            self._status = 0
        self._follows_exit, self._has_killed = bool(status), bool(_KILLS.match(command))
        return True

    @property
    def status(self) -> int:
        """The code of its last `exit`."""
        return self._inner_status or self._status


def _unintended(errors: list[Diagnostic], *, has_killed: bool) -> list[Diagnostic]:
    """Leave out the shell's notice of a process that the script has just killed on purpose."""
    return [one for one in errors if not (has_killed and re.search("Killed|Terminated", one.text))]


def _read(cursor: Cursor, _: OpensOtherSection) -> Iterator[Case]:
    found, diagnostics = cursor.find(_COMMAND), cursor.diagnostics
    while found:
        command, output = found[1].strip(), BoundedOutput()
        found = cursor.find(_COMMAND, output)
        excerpt = output.excerpt()
        case = Case(command[:_LONGEST_NAME], Outcome.PASSED)
        if excerpt or len(command) > _LONGEST_NAME:
            case.outputs = [Output("shell", command, log=cursor.log, excerpt=excerpt)]
        if excerpt and diagnostics.has_reports:
            diagnostics.attribute_diagnostics(case, diagnostics.claim(output.text, IN_A_PROGRAM))
        # A trace shows no exit codes. If the script went on, it has handled any earlier error.
        if not found and (status := _EXIT.match(command)) and int(status[1]):
            case.outcome, case.reason = Outcome.FAILED, f"the script ended with exit {status[1]}"
        elif not found:
            fatal = diagnostics.find(output.text, {DiagnosticKind.SCRIPT_ERROR})
            fatal = _unintended(fatal, has_killed=bool(_KILLS.match(command)))
            fatal += diagnostics.claim(output.text, {DiagnosticKind.BUILD})
            diagnostics.attribute_diagnostics(case, fatal, "the trace ends with")
        yield case


def _noise_length(line: str, _: Callable[[int], str]) -> int:
    """A sentence in a list with `+` for bullets opens no trace."""
    return int(bool(_PROSE.match(line) and _SMALL_WORD.search(line)))


TRACE = register(
    Format(
        "trace",
        ("+",),
        COMMAND,
        _read,
        _noise_length,
        may_be_indented=False,
        attributes_diagnostics=True,
    )
)
