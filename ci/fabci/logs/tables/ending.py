"""Judges the text that follows the last row of a benchmark's table."""

import functools
import re
from collections.abc import Sequence

from fabci.logs.attribution import LogDiagnostics, remark
from fabci.logs.capture import Capture
from fabci.logs.diagnostics import (
    IN_A_PROGRAM,
    Diagnostic,
    Kind,
    patterns,
    scan_text,
    without_prefix,
)
from fabci.logs.quoting import traced_command
from fabci.model.results import Case, Outcome, Output

CLOSE = 3
"""Lines after a row. Cleaning up kills processes too, so `Killed` counts only this close."""
_MOST_UNKNOWN_LINES = 1000
_BOX = re.compile(r"-{70,}$")


class OtherOutput:
    """What is printed between and after the rows of one table, up to the start of the next step."""

    def __init__(self) -> None:
        self._text = Capture()
        self._last_words = Capture()
        self._unknown: list[str] = []
        """The lines since the last row that are not known to be harmless."""
        self._is_next_step = False
        self._follows_rule = self._is_in_warning = False

    def note_row(self) -> None:
        """The benchmark has gone on, so it has survived all that it printed before."""
        self._unknown, self._is_next_step, self._is_in_warning = [], False, False

    def add(self, line: str, lines_since_row: int) -> None:
        readings = list(without_prefix(line))
        self._is_next_step |= _matches("next_step", readings) or bool(traced_command(line))
        if self._is_next_step:
            return
        self._text.add_line(line)
        if not self._is_harmless(readings):
            if lines_since_row <= CLOSE:
                self._last_words.add_line(line)
            if len(self._unknown) < _MOST_UNKNOWN_LINES:
                self._unknown.append(line.strip())

    def _is_harmless(self, readings: Sequence[str]) -> bool:
        """Open MPI puts a warning of many lines between two rules."""
        follows_rule, self._follows_rule = self._follows_rule, bool(_BOX.match(readings[-1]))
        if self._follows_rule:
            self._is_in_warning = False
        elif follows_rule and any(one.upper().startswith("WARNING") for one in readings):
            self._is_in_warning = True
        if self._is_in_warning or _matches("harmless", readings):
            return True
        is_alarming = re.search(patterns().after_table.alarming, readings[0])
        return not is_alarming and _matches("routine", readings)

    def judge(self, case: Case, diagnostics: LogDiagnostics, *, has_last_line: bool) -> None:
        """Fail the table's case if this output shows that it died, or leaves its end in doubt."""
        reports = (
            diagnostics.claim(self._text.text, IN_A_PROGRAM) if diagnostics.has_reports else []
        )
        last_words = diagnostics.find(self._last_words.text, {Kind.LAST_WORDS})
        found = [*reports, *(one for one in last_words if not _is_part_of(one.text, reports))]
        deaths = [one for one in found if one.kind not in (Kind.LEAK, Kind.CHECKER)]
        diagnostics.charge(case, deaths, "the benchmark died")
        diagnostics.charge(case, [one for one in found if one not in deaths])
        if not (case.outcome.bad or has_last_line or diagnostics.has_ended_well):
            self._judge_unknown_lines(case, diagnostics, found)

    def _judge_unknown_lines(
        self, case: Case, diagnostics: LogDiagnostics, accepted: Sequence[Diagnostic]
    ) -> None:
        lines = [line for line in self._unknown if not _is_part_of(line, accepted)]
        if len(self._unknown) == _MOST_UNKNOWN_LINES:
            lines.append(f"{_MOST_UNKNOWN_LINES} lines or more of other text")
        entries = {line: diagnostics.acceptance(line, case.name) for line in lines}
        if not (unknown := "\n".join(line for line, entry in entries.items() if not entry)):
            remarks = {entry: remark(line[:200], entry) for line, entry in entries.items() if entry}
            case.reason = "; ".join(filter(None, [case.reason, *remarks.values()]))
            return
        case.outcome = Outcome.FAILED
        case.outputs.append(Output("after the table", excerpt=unknown[:2000]))
        if errors := scan_text(unknown, kinds={Kind.LIBRARY_ERROR}):
            case.reason = f"the benchmark died: {errors[0].text}"
        else:
            first = unknown.partition("\n")[0][:200]
            case.reason = (
                f"the table has no last line, and unknown text follows it: {first} (if the "
                "benchmark ran to its end, give --status 0 or --marker, or accept that text)"
            )


def _is_part_of(line: str, reports: Sequence[Diagnostic]) -> bool:
    return any(line in one.report or _is_total(line, one) for one in reports)


def _is_total(line: str, diagnostic: Diagnostic) -> bool:
    family = diagnostic.family
    is_heading = bool(family.heading) and family.heading in line
    return is_heading or any(re.search(total, line) for total in family.totals)


def _matches(name: str, readings: Sequence[str]) -> bool:
    return any(pattern.match(one) for pattern in _compiled(name) for one in readings)


@functools.cache
def _compiled(name: str) -> list[re.Pattern[str]]:
    return [re.compile(pattern) for pattern in getattr(patterns().after_table, name)]
