"""Figures that users take from their own programs' output by regular expressions."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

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
    `value`, is the number, and the last match counts. With a group named `size`, each message size
    in bytes has a figure of its own."""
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


def read_metrics(metrics: Sequence[Metric], log: Path) -> list[Measurement]:
    """Return the figures in a log. A last match that is no number cancels the earlier ones.

    If that happens at one message size, the metric has no figure at any, and so is missing.
    """
    last: dict[tuple[Metric, str | None], str | None] = {}
    with log.open(encoding="utf-8", errors="replace") as lines:
        for line in map(printable, lines):
            for metric in metrics:
                if match := re.search(metric.pattern, line.rstrip("\n")):
                    named = match.re.groupindex
                    group = named.get("value") or (2 if named.get("size") == 1 else 1)
                    last[metric, match.groupdict().get("size")] = match[group]
    found = {key: _measurement(*key, value) for key, value in last.items()}
    # A table's heading may match too, but has no number for a size.
    spoilt = {metric for (metric, size), one in found.items() if not one and (size or "").isdigit()}
    return [one for (metric, _), one in found.items() if one and metric not in spoilt]


def _measurement(metric: Metric, size: str | None, value: str | None) -> Measurement | None:
    try:
        bytes_, number = None if size is None else int(size), float(value or "")
    except ValueError:
        return None
    if not math.isfinite(number):
        return None
    return Measurement(metric.name, bytes_, number, metric.unit, metric.better)
