"""Figures that users take from their own programs' output by regular expressions."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fabci.model import values
from fabci.model.results import Measurement
from fabci.model.text import printable

NOTATION = "NAME:UNIT:lower|higher:REGEX"


@dataclass(frozen=True)
class Metric:
    """A figure that a test prints. Limits, the history, `compare` and `ab` then apply to it.

    A test that does not print the figure is an error.
    """

    name: str
    pattern: str
    """A regular expression that is searched for in each line. Its first group, or the one named
    `value`, is the number, and the last match counts. With a group named `size`, each message size,
    such as 64 or 1.5k, has a figure of its own."""
    unit: str = ""
    better: Literal["lower", "higher"] = "lower"

    def __post_init__(self) -> None:
        try:
            compiled = re.compile(self.pattern)
        except re.error as problem:
            raise ValueError(f'the pattern of the metric "{self.name}": {problem}') from None
        if compiled.groups <= ("size" in compiled.groupindex):
            raise ValueError(f'the pattern of the metric "{self.name}" needs a group for its value')
        if self.better not in ("lower", "higher"):
            raise ValueError(f'`better` of the metric "{self.name}" must be "lower" or "higher"')


def parse_metric(text: str) -> Metric:
    """Read NOTATION. The expression may hold colons, and the unit may be empty."""
    if not (found := re.fullmatch(r"([^:]*[^:\s][^:]*):([^:]*):(lower|higher):(.+)", text)):
        raise ValueError(f'"{text}" is not {NOTATION}, such as "latency:us:lower:took (\\S+)"')
    name, unit, better, pattern = found.groups()
    return Metric(name.strip(), pattern, unit.strip(), "lower" if better == "lower" else "higher")


def metrics_of(suite: Sequence[str], test: Sequence[str] = ()) -> list[Metric]:
    """Return a test's metrics from the settings. Its own replace the suite's of the same name."""
    return list({one.name: one for one in map(parse_metric, [*suite, *test])}.values())


def read_metrics(metrics: Sequence[Metric], log: Path) -> dict[Metric, list[Measurement]]:
    """Return the figures of each metric that a log prints. The last match at each size counts.

    If that is no number at any one size, the metric's list is empty.
    """
    last: dict[Metric, dict[str | None, str | None]] = {}
    with log.open(encoding="utf-8", errors="replace") as lines:
        for line in map(printable, lines):
            for metric in metrics:
                if not (match := re.search(metric.pattern, line.rstrip("\n"))):
                    continue
                named, size = match.re.groupindex, match.groupdict().get("size")
                if size is None or size.lstrip()[:1].isdigit():  # A table's heading may match too.
                    group = named.get("value") or (2 if named.get("size") == 1 else 1)
                    last.setdefault(metric, {})[size] = match[group]
    return {metric: _measurements(metric, printed) for metric, printed in last.items()}


def _measurements(metric: Metric, printed: Mapping[str | None, str | None]) -> list[Measurement]:
    try:
        figures = {
            values.size(size) if size else None: float(text or "") for size, text in printed.items()
        }
    except ValueError:
        return []
    if not all(map(math.isfinite, figures.values())):
        return []
    return [Measurement(metric.name, *one, metric.unit, metric.better) for one in figures.items()]
