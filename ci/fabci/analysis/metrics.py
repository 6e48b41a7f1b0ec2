"""The measurements of a trial's cases, under names that match from one trial to the next."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fabci.model.errors import UsageError, unknown
from fabci.model.results import Better, Case, Measurement

DURATION = "duration"


class MetricKey(NamedTuple):
    name: str
    size: int | None
    unit: str
    better: Better
    repeat: int
    """A benchmark may print several tables with the same headings."""

    def __str__(self) -> str:
        return self.name if self.size is None else f"{self.name} at {self.size} bytes"


@dataclass(frozen=True)
class MetricFilter:
    name: str | None = None
    size: int | None = None

    def of(self, case: Case) -> dict[MetricKey, float]:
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
        """Raises where these cases measure something, but not what was asked for."""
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


def in_logs(out: Path, case: Case) -> list[Measurement]:
    """From the tables of any benchmark that fabci knows. The last side that has any counts."""
    from fabci.logs.content import known_formats  # brings in every log reader
    from fabci.logs.sections import figures_of, tables_of

    for output in (output for output in reversed(case.outputs) if output.log):
        for format_ in (one for one in known_formats().values() if one.is_table):
            if tables := tables_of(out / output.log, format_):
                return figures_of(tables, tables[0].name if len(tables) == 1 else "")
    return []
