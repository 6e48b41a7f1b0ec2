"""Reads the figures of users' metrics from a test's output."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from fabci.model import values
from fabci.model.metrics import Metric
from fabci.model.results import Measurement
from fabci.model.text import printable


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
