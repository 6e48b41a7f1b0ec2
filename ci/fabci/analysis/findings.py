"""What a comparison can find, and how it is told."""

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from fabci.analysis.baselines import Pair
from fabci.model.results import Case, Outcome, Shift
from fabci.reports.summary import first_line

_MOST_LISTED = 20


class Kind(enum.Enum):
    """Its heading, the start of its case's reason, and that case's outcome."""

    BROKEN = "NEW FAILURES", "new failure", Outcome.FAILED
    LOST = "LOST COVERAGE", "lost coverage", Outcome.FAILED
    WORSE = "WORSE MEASUREMENTS", "worse", Outcome.FAILED
    CUT_BASELINE = "BASELINES THAT A LIMIT HAS CUT", "cut baseline", Outcome.ERROR
    DOUBTFUL = "Possibly worse", "possibly worse", Outcome.SKIPPED
    EXCUSED = "Newly excused", "newly excused", Outcome.SKIPPED
    ACCEPTED = "Accepted", "accepted", Outcome.SKIPPED
    STILL_FAILING = "Still failing", "not new", Outcome.SKIPPED
    DROPPED = "Failed, and no longer run", "no longer run", Outcome.SKIPPED
    FIXED = "Fixed", "fixed", Outcome.PASSED
    NEW = "New tests", "new test", Outcome.PASSED
    BETTER = "Better measurements", "better", Outcome.PASSED
    UNKNOWN = "Not enough data", "not enough data", Outcome.SKIPPED
    NOT_COMPARED = "Not compared", "not compared", Outcome.SKIPPED
    SAME = "", "no change", Outcome.PASSED


@dataclass(slots=True)
class Finding:
    kind: Kind
    suite: str
    test: str
    """Empty for the suite as a whole."""
    detail: str
    cause: Case | None = None
    """The case of this run that says more."""
    shifts: list[Shift] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.suite}: {self.test}" if self.test else self.suite

    def as_case(self, name: str) -> Case:
        _, label, outcome = self.kind.value
        case = Case(name, outcome, f"{label}: {self.detail}", shifts=self.shifts)
        case.infrastructure = self.kind is Kind.CUT_BASELINE
        if self.cause and outcome.bad:
            case.outputs, case.reproduce = self.cause.outputs, self.cause.reproduce
            if self.cause.infrastructure:
                case.outcome, case.infrastructure = Outcome.ERROR, True
        return case


def is_accepted(patterns: Sequence[str], pair: Pair, test: str) -> bool:
    if not patterns:
        return False
    suites = {pair.name, pair.first.identity.key}
    names = [test, *suites, *(f"{suite}: {test}" for suite in suites)]
    return any(name == one or fnmatchcase(name, one) for one in patterns for name in names)


def listing(findings: Sequence[Finding], *, verbose: bool) -> Iterator[str]:
    for kind in Kind:
        heading, found = kind.value[0], [one for one in findings if one.kind is kind]
        if not (heading and found):
            continue
        yield f"\n{heading} ({len(found)})"
        shown = found if verbose else found[:_MOST_LISTED]
        yield from (f"  {one.name}: {first_line(one.detail, 240)}" for one in shown)
        if more := len(found) - len(shown):
            yield f"  ... and {more} more. --verbose lists them all."
