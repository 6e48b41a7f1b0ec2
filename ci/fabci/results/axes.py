"""Tells which cell of a matrix a suite or a job belongs to.

A suite declares its axes as properties, so they survive JUnit files and the history. A job, which
is one case of its pipeline's suite, has them in `Case.axes`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from fabci.model.results import COMPARISON, Case, Suite

AXIS = "axis."
"""A property named `axis.NAME` puts its suite on the axis NAME."""
USUAL_AXES = ("compiler", "mode", "mpi", "provider")
"""The properties that are axes without that prefix."""
Cell = tuple[tuple[str, str], ...]
"""The name and the value of each axis. It is empty for what is in no matrix."""


def as_properties(axes: Mapping[str, str]) -> dict[str, str]:
    """Return the properties with which a suite declares these axes."""
    return {AXIS + name: value for name, value in axes.items()}


def axes_of(properties: Mapping[str, str]) -> dict[str, str]:
    """Return the axes that a suite's properties declare. `axis.mode` overrides `mode`."""
    axes = {name: properties[name] for name in USUAL_AXES if name in properties}
    axes |= {k.removeprefix(AXIS): v for k, v in properties.items() if k.startswith(AXIS)}
    return {name: value for name, value in axes.items() if value}


def label(cell: Cell) -> str:
    """Return text such as "gcc dbg libfabric=2.1.0". A number alone would not tell its axis."""
    return " ".join(f"{name}={value}" if value[0].isdigit() else value for name, value in cell)


class ReportAxes:
    """The axes of a whole report, in the order in which they are shown."""

    def __init__(self, suites: Sequence[Suite]) -> None:
        declared = list(_declared(suites))
        self._synonyms = _synonyms(declared)
        found = dict.fromkeys(self._synonyms.get(name, name) for axes in declared for name in axes)
        self.axes = [name for name in USUAL_AXES if name in found]
        self.axes += [name for name in found if name not in USUAL_AXES]
        self.values = {value for axes in declared for value in axes.values()}

    def cell_of(self, suite: Suite, case: Case | None = None) -> Cell:
        if suite.kind == COMPARISON:
            return ()
        own = axes_of(suite.properties) | (case.axes if case else {})
        axes = {self._synonyms.get(name, name): value for name, value in own.items()}
        return tuple((name, axes[name]) for name in self.axes if axes.get(name))


def _declared(suites: Iterable[Suite]) -> Iterator[dict[str, str]]:
    for suite in (suite for suite in suites if suite.kind != COMPARISON):
        yield (own := axes_of(suite.properties))
        yield from (own | case.axes for case in (suite.cases if suite.of_jobs else ()))


def _synonyms(declared: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Find the user's own names for the usual axes, such as a job matrix's `cc` for `compiler`.

    Without that, a job's build and its tests would be in different cells. Two axes are one if they
    share a value and never differ where both are given.
    """
    values: defaultdict[str, set[str]] = defaultdict(set)
    for axes in declared:
        for name, value in axes.items():
            values[name].add(value)

    def agree(one: str, other: str) -> bool:
        return all(axes[one] == axes[other] for axes in declared if one in axes and other in axes)

    found: dict[str, str] = {}
    for usual in (name for name in USUAL_AXES if name in values):
        own = (name for name in values if name not in USUAL_AXES and name not in found)
        alike = [name for name in own if values[name] & values[usual] and agree(name, usual)]
        if all(agree(one, other) for one in alike for other in alike):
            found |= dict.fromkeys(alike, usual)
    return found
