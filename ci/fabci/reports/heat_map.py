"""The heat map of `check-fabric`: the bandwidth between all hosts, as data and as text."""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass

from fabci.model.fabric import (
    BANDWIDTH_UNIT,
    FORWARD,
    MEDIAN,
    REVERSE,
    SLOW_BELOW,
    format_bandwidth,
    hosts_of,
)
from fabci.model.results import Case, Outcome, Suite


class LinkState(enum.Enum):
    """The states of a link, from the worst to the best."""

    DEAD = "dead"
    SLOW = "slow"
    UNMEASURED = "unmeasured"
    GOOD = "good"


@dataclass(frozen=True)
class HeatCell:
    """One direction of a link. Where a cell stands for several links, it is the worst of them."""

    state: LinkState
    bandwidth: float | None
    case: str
    """The name of the link's case."""

    @property
    def rank(self) -> tuple[int, float]:
        return list(LinkState).index(self.state), self.bandwidth or 0


@dataclass(frozen=True)
class HeatMap:
    """A square of cells, with a row for each sender and a column for each receiver."""

    labels: list[str]
    """For each row and column, its host, or the first and last of its hosts."""
    is_bad: list[bool]
    """Whether each row has a bad host."""
    cells: list[list[HeatCell | None]]
    """None where no link was planned."""
    median: float
    hosts_per_row: int


def heat_map(suite: Suite, most_rows: int) -> HeatMap | None:
    """Return the heat map of a suite of `check-fabric`, or None for any other suite."""
    try:
        median, slow_below = (float(suite.properties[name]) for name in (MEDIAN, SLOW_BELOW))
        hosts = suite.properties["hosts"].split(",")
    except (KeyError, ValueError):  # a converted JUnit file may have any properties
        return None
    size = math.ceil(len(hosts) / most_rows)
    groups = [hosts[start : start + size] for start in range(0, len(hosts), size)]
    row_of = {host: row for row, group in enumerate(groups) for host in group}
    cells: list[list[HeatCell | None]] = [[None] * len(groups) for _ in groups]
    is_bad = [False] * len(groups)
    for case in suite.cases:
        match [row_of.get(host) for host in hosts_of(case.name)]:
            case [int(row)]:
                is_bad[row] |= case.outcome.bad
            case [int(first), int(second)]:
                for row, column, name in ((first, second, FORWARD), (second, first, REVERSE)):
                    both = filter(None, [cells[row][column], _cell(case, name, slow_below)])
                    cells[row][column] = min(both, key=lambda cell: cell.rank)
    labels = [" .. ".join(dict.fromkeys([group[0], group[-1]])) for group in groups]
    return HeatMap(labels, is_bad, cells, median, size)


def _cell(case: Case, direction: str, slow_below: float) -> HeatCell:
    """Describe one direction of a link. A bad link is a skip if one of its hosts is to blame."""
    figures = {one.name: one.value for one in case.measurements if one.name in (FORWARD, REVERSE)}
    bandwidth = figures.get(direction)
    if case.not_run:
        state = LinkState.UNMEASURED
    elif bandwidth is None:
        state = LinkState.DEAD
    else:
        is_only_the_other_slow = min(figures.values()) < slow_below <= bandwidth
        is_good = case.outcome is Outcome.PASSED or is_only_the_other_slow
        state = LinkState.GOOD if is_good else LinkState.SLOW
    return HeatCell(state, bandwidth, case.name)


_MOST_TEXT_ROWS, _MOST_ROWS_WITH_FIGURES = 32, 8
_SHADES = {0.9: "█", 0.7: "▓", 0.5: "▒", 0.0: "░"}
"""The shade for each least share of the median."""
_SIGNS = {LinkState.DEAD: "X", LinkState.SLOW: "!", LinkState.UNMEASURED: "?"}


def heat_map_lines(suite: Suite) -> Iterator[str]:
    """Yield the heat map for a terminal of 100 columns. It needs no colours."""
    if not (drawn := heat_map(suite, _MOST_TEXT_ROWS)):
        return
    count = len(drawn.labels)
    has_figures = count <= _MOST_ROWS_WITH_FIGURES
    width, label_width = 9 if has_figures else 2, max(map(len, drawn.labels))
    median = f" The median is {format_bandwidth(drawn.median)}." if drawn.median else ""
    unit = f"{BANDWIDTH_UNIT} over {suite.properties.get('transport')}"
    yield f"{unit} from the host of each row to the host of each column.{median}"
    if drawn.hosts_per_row > 1:
        yield f"A row has {drawn.hosts_per_row} hosts, and a cell shows the worst of its links."
    numbers = (str(n) if has_figures or n % 2 else "" for n in range(1, count + 1))
    yield (" " * (label_width + 5) + "".join(f"{n:<{width}}" for n in numbers)).rstrip()
    for number, (label, row) in enumerate(zip(drawn.labels, drawn.cells, strict=True), 1):
        text = "".join(f"{_text(cell, drawn.median, has_figures):<{width}}" for cell in row)
        remark = " <- bad host" if drawn.is_bad[number - 1] else ""
        yield f"{number:>2} {label:<{label_width}}  {text}{remark}".rstrip()
    shades = "  ".join(f"{shade} from {share:.0%}" for share, shade in _SHADES.items())
    yield f"{shades} of the median  ! slow  X dead  ? not measured"


def _text(cell: HeatCell | None, median: float, has_figures: bool) -> str:
    if not cell:
        return "."
    share = (cell.bandwidth or 0) / median if median else 0
    shade = next((shade for least, shade in _SHADES.items() if share >= least), "?")
    sign = _SIGNS.get(cell.state, shade) * 2
    if not has_figures or cell.bandwidth is None:
        return sign
    return f"{sign} {format_bandwidth(cell.bandwidth)}"
