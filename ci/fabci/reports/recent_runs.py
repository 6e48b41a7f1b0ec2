"""The earlier runs of a report's suites, which the HTML report shows beside each case."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fabci.model.results import Case, Suite


class EarlierRun(NamedTuple):
    """One run of a suite in the history."""

    started: float
    commit: str
    branch: str
    is_modified: bool
    """It tested a checkout with uncommitted changes."""
    cases: Sequence[Case]


RecentRuns = Mapping[str, Sequence[EarlierRun]]
"""The runs of each suite by its name, the oldest first. The most important suites come first."""
RecentRunsReader = Callable[[Sequence[Suite]], RecentRuns]
MOST_RUNS = 10
"""How many earlier results of one case are shown."""
