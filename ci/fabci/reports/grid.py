"""Lays the cells of a report out as a table, on whatever axes it has."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fabci.model.results import Suite, Tally, tally
from fabci.reports.counts import Counts, Role, added_up, describe, tallies_of
from fabci.results.axes import Cell, ReportAxes, label


@dataclass(frozen=True)
class CellResult:
    """The result of a cell of the matrix, or of a suite that is in no cell."""

    tone: str
    """The worst result: failed, error, skipped, flaky or passed."""
    lines: list[str]
    """The counts of its tests, builds and jobs. The line that accounts for `tone` is the first."""

    @classmethod
    def of(cls, counts: Counts) -> "CellResult":
        """Judge the counts. Passed builds and jobs do not make up for tests that did not run."""
        tones = {role: _tone(one) for role, one in counts.items()}
        for role in list(tones)[1:]:  # a build or job that was skipped on purpose spoils nothing
            if tones[role] == "skipped" and not counts[role].never_ran:
                tones[role] = "passed"
        roles = sorted(counts, key=lambda role: _WORST_FIRST.index(tones[role]))
        lines = [describe(role, counts[role]) for role in roles]
        return cls(tones[roles[0]], lines) if roles else cls("skipped", ["no cases"])


_WORST_FIRST = ("failed", "error", "skipped", "flaky", "passed")


def _tone(counts: Tally) -> str:
    if counts.bad:
        return "failed" if counts.failed else "error"
    if counts.never_ran or not counts.passed:
        return "skipped"
    return "flaky" if counts.flaky else "passed"


class Grid:
    """One axis makes the columns, and each combination of the others a row."""

    def __init__(self, suites: Sequence[Suite]) -> None:
        self.matrix = ReportAxes(suites)
        parts: defaultdict[Cell, list[tuple[Role, Tally]]] = defaultdict(list)
        self.outside: dict[int, CellResult] = {}
        """The results that are in no cell, by the index of their suite."""
        for index, suite in enumerate(suites):
            own: defaultdict[Cell, list[tuple[Role, Tally]]] = defaultdict(list)
            if suite.of_jobs and suite.cases:
                for case in suite.cases:
                    own[self.matrix.cell_of(suite, case)].append((Role.JOB, tally([case])))
            else:
                own[self.matrix.cell_of(suite)] += tallies_of(suite)
            if () in own:
                self.outside[index] = CellResult.of(added_up(own.pop(())))
            for cell, found in own.items():
                parts[cell] += found
        counts = {cell: added_up(found) for cell, found in parts.items()}
        self.cells = {cell: CellResult.of(found) for cell, found in counts.items()}

        across = _column_axis(self.matrix.axes, self.cells)
        rows: defaultdict[Cell, dict[str, Cell]] = defaultdict(dict)
        for cell in self.cells:
            down = tuple(pair for pair in cell if pair[0] != across)
            rows[down][dict(cell).get(across, "")] = cell
        columns = sorted({value for row in rows.values() for value in row}, key=_natural)
        without = {role for row in rows.values() if "" in row for role in counts[row[""]]}
        rest = "build" if Role.BUILD in without and Role.TEST not in without else f"no {across}"
        self.headings = [label(((across, value),)) if value else rest for value in columns]
        self.rows = [
            (label(down), [rows[down].get(value) for value in columns])
            for down in sorted(rows, key=lambda down: _natural(label(down)))
        ]
        """Each row's label, and its cell in each column, or None where nothing was run."""


def _column_axis(axes: Sequence[str], cells: Iterable[Cell]) -> str:
    """Choose the provider or else, of the axes that most cells have, the last."""
    uses = Counter(name for cell in cells for name, _ in cell)
    return max(reversed(axes), key=lambda name: (name == "provider", uses[name]), default="")


def _natural(text: str) -> list[str]:
    """Return a sort key that puts 1.9 before 1.10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", text)]
