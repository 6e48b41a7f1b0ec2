"""The coverage that tasks store with a report, from which `coverage` works without any build.

A suite whose programs counted names its data in a property. The data is a directory among the logs
with gcovr's JSON for each build, and an index that is written last.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import msgspec

from fabci.model.results import Suite
from fabci.results.identity import CaseSelection
from fabci.results.report_file import LOGS

PROPERTY = "coverage"
SUITE = "coverage"
"""The name of the suite in which the task `coverage` records what it has found."""
DIRECTORY = "@coverage"
"""It is below logs/, where no suite's directory can have this name."""
INDEX = "index.json"
VERSION = 1


class BuildCoverage(msgspec.Struct):
    """The coverage of one build in one task."""

    project: str
    source: str
    """What the build's report says of its source, such as the directory."""
    file: str
    """The name of gcovr's JSON, whose paths are relative to the source."""
    digests: dict[str, str]
    """The SHA-256 of each source file in it."""


class CoverageIndex(msgspec.Struct):
    """What one task has stored."""

    version: int
    written: float
    builds: list[BuildCoverage]
    lost: list[str]
    """The processes that ended without writing their counts."""


def data_names(suites: Iterable[Suite]) -> dict[str, str]:
    """Return the names of the data that these suites refer to, each with one of its suites."""
    return {name: s.name for s in suites for name in s.properties.get(PROPERTY, "").split()}


def names_to_keep(
    earlier: Sequence[Suite], properties: Mapping[str, str], *, is_retry: bool
) -> list[str]:
    """Return the data of a suite's earlier runs that a new run with these properties adds to.

    A run of some of the tests keeps the others' results, and so their coverage.
    """
    names, chosen = list(data_names(earlier)), CaseSelection.of(properties)
    if is_retry:
        return names
    if not (chosen.filter or chosen.matching or chosen.selected):
        return []
    is_a_repeat = earlier and CaseSelection.of(earlier[0].properties) == chosen
    return names[:-1] if is_a_repeat else names


def data_directory(out: Path) -> Path:
    return out / LOGS / DIRECTORY
