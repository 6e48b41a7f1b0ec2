"""Judges the text that follows the last row of a benchmark's table."""

import functools
import re
from collections.abc import Sequence

from fabci.logs.attribution import LogDiagnostics, remark
from fabci.logs.capture import Capture
from fabci.logs.diagnostics import IN_A_PROGRAM, Diagnostic, Kind, patterns, scan_text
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
        if (
            self._is_next_step
            or _matches(patterns().after_table.next_step, line.strip())
            or traced_command(line)
        ):
            self._is_next_step = True
            return
        self._text.add_line(line)
        if not self._is_harmless(line.strip()):
            if lines_since_row <= CLOSE:
                self._last_words.add_line(line)
            if len(self._unknown) < _MOST_UNKNOWN_LINES:
                self._unknown.append(line.strip())

    def _is_harmless(self, line: str) -> bool:
        """Open MPI puts a warning of many lines between two rules."""
        follows_rule, self._follows_rule = self._follows_rule, bool(_BOX.match(line))
        if self._follows_rule:
            self._is_in_warning = False
        elif follows_rule and line.upper().startswith("WARNING"):
            self._is_in_warning = True
        known = patterns().after_table
        if self._is_in_warning or _matches(known.harmless, line):
            return True
        return _matches(known.routine, line) and not re.search(known.alarming, line)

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


def _matches(alternatives: tuple[str, ...], line: str) -> bool:
    return bool(_any_of(alternatives).match(line))


@functools.cache
def _any_of(alternatives: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{one})" for one in alternatives))
