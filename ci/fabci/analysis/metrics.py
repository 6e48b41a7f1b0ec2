"""Pick the measurements of a trial's cases, under keys that match from one trial to the next."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fabci.model.errors import UsageError, unknown
from fabci.model.results import Better, Case, Measurement

DURATION = "duration"
"""The name under which --measurement selects a test's own running time."""


class MetricKey(NamedTuple):
    """Identifies one measured value of a test across runs."""

    name: str
    size: int | None
    unit: str
    better: Better
    repeat: int
    """Numbers the values that are otherwise alike, as a benchmark may print a table twice."""

    def __str__(self) -> str:
        return self.name if self.size is None else f"{self.name} at {self.size} bytes"


@dataclass(frozen=True)
class MetricFilter:
    """The measurements that --measurement and --size select. None selects all."""

    name: str | None = None
    size: int | None = None

    def of(self, case: Case) -> dict[MetricKey, float]:
        """Return the selected values of a case."""
        timed = [Measurement(DURATION, None, case.duration, "s", "lower")]
        seen: Counter[object] = Counter()
        found = {}
        for one in timed if self.name == DURATION else case.measurements:
            if self.name in (None, one.name) and self.size in (None, one.size):
                heading = one.name, one.size, one.unit, one.better
                found[MetricKey(*heading, seen[heading])] = one.value
                seen[heading] += 1
        return found

    def check(self, cases: Iterable[Case]) -> None:
        """Raise UsageError if the cases have measurements, but none that is selected."""
        measured = [one for case in cases for one in case.measurements]
        if self.name == DURATION and self.size is not None:
            raise UsageError(f"--size: {DURATION} has no sizes")
        if not measured or self.name == DURATION:
            return
        if not (named := [one for one in measured if self.name in (None, one.name)]):
            names = [DURATION, *(one.name for one in measured)]
            raise UsageError(f"--measurement: {unknown('measurement', self.name or '', names)}")
        sizes = sorted({one.size for one in named if one.size is not None})
        if self.size not in (None, *sizes):
            choices = ", ".join(map(str, sizes)) or "none"
            raise UsageError(f"--size: nothing was measured at {self.size}. Sizes: {choices}")


def measurements_in_logs(out: Path, case: Case) -> list[Measurement]:
    """Read measurements from a case's logs, in any benchmark table format that fabci knows.

    The last output that has a table is used, which for a pair is normally the client's.
    """
    from fabci.logs.content import known_formats  # slow: it loads every log reader
    from fabci.logs.sections import measurements_of, tables_of

    for output in (output for output in reversed(case.outputs) if output.log):
        for format_ in (one for one in known_formats().values() if one.is_table):
            if tables := tables_of(out / output.log, format_):
                return measurements_of(tables, tables[0].name if len(tables) == 1 else "")
    return []
