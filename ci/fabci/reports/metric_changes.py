"""Changes of measurements, in words."""

from collections.abc import Iterator, Sequence
from statistics import median

from fabci.model.results import COMPARISON, Case, Shift, Suite

NOT_ENOUGH = "not enough data"


def _bytes(size: int) -> str:
    for unit, factor in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= factor and not size * 4 % factor:
            return f"{size / factor:g} {unit}"
    return f"{size} B"


def _typical(values: Sequence[float]) -> str:
    if not values:
        return "nothing"
    value = median(values)
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _percent(share: float) -> str:
    return f"{share:+.1%}" if abs(share) < 0.0995 else f"{share:+.0%}"


def describe(shift: Shift) -> str:
    """As in "latency at 4 KiB: 1.2 -> 1.5 us, +25% (+18% to +33%)"."""
    where = "" if shift.size is None else f" at {_bytes(shift.size)}"
    text = f"{shift.name}{where}: {_typical(shift.before)} -> {_typical(shift.after)} {shift.unit}"
    text = text.rstrip()
    if shift.change is not None:
        text += f", {_percent(shift.change)}"
    if shift.low is not None and shift.high is not None:
        text += f" ({_percent(shift.low)} to {_percent(shift.high)})"
    return f"{text}, {NOT_ENOUGH}" if shift.verdict == "unknown" else text


def changes(case: Case) -> list[str]:
    """A line for each measurement that is worse, then for each that is better."""
    return [
        f"{verdict}: {describe(shift)}"
        for verdict in ("worse", "better")
        for shift in case.shifts
        if shift.verdict == verdict
    ]


def other_changes(suites: Sequence[Suite]) -> Iterator[tuple[Suite, Case, str]]:
    """Those of cases that did not fail, which no list of failures has."""
    for suite in (suite for suite in suites if suite.kind == COMPARISON):
        for case in (case for case in suite.cases if not case.outcome.bad):
            yield from ((suite, case, line) for line in changes(case))


def undecided(suites: Sequence[Suite]) -> Iterator[tuple[Suite, str]]:
    for suite in (suite for suite in suites if suite.kind == COMPARISON):
        verdicts = [shift.verdict for case in suite.cases for shift in case.shifts]
        if unknown := verdicts.count("unknown"):
            yield suite, f"{NOT_ENOUGH} for {unknown} of {len(verdicts)} measurements"
