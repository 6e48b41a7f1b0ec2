"""Figures that users take from their own programs' output by regular expressions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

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
