"""The result model, which is also the format of results.json."""

import abc
import enum
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

from fabci.model.errors import EXIT_FAILED, EXIT_INFRASTRUCTURE
from fabci.model.invocation import Invocation

FORMAT = "fabci-results"
VERSION = 1
TESTS, BUILD, COMPARISON = "tests", "build", "comparison"
COMPARE = "compare"
"""The name of the suite that compares the others with a baseline."""
WHOLE_SUITE = "(suite)"
"""The name of a case that speaks for its suite as a whole."""
UNFINISHED = "did not finish: fabci was killed, or is still running"


class Outcome(enum.Enum):
    PASSED = "passed"
    FAILED = "failed"
    """It ran and did the wrong thing."""
    ERROR = "error"
    """It could not be run or judged."""
    SKIPPED = "skipped"

    @property
    def bad(self) -> bool:
        return self in (Outcome.FAILED, Outcome.ERROR)


# Looking a member up costs more than all else that is done to a case in passing.
_PASSED, _SKIPPED = Outcome.PASSED, Outcome.SKIPPED
Better = Literal["lower", "higher"]


class Measurement(Struct, gc=False):
    """One figure of a benchmark."""

    name: str
    size: int | None
    """The message size in bytes, if the benchmark has one."""
    value: float
    unit: str
    better: Better


Change = Literal["worse", "better", "same", "unknown"]


class Point(Struct, gc=False):
    """What a measurement came to in one run."""

    started: float
    commit: str
    value: float


class Shift(Struct, omit_defaults=True, gc=False):
    """How one measurement compares with its baseline."""

    name: str
    size: int | None
    unit: str
    better: Better
    verdict: Change
    """`unknown` means that there is not enough data."""
    before: list[float] = []
    after: list[float] = []
    change: float | None = None
    """Of the value, as a share of the baseline: 0.1 is 10% higher, whichever way is better."""
    low: float | None = None
    high: float | None = None
    """The ends of the interval of `change`."""
    trend: list[Point] = []
    """Earlier runs, the oldest first."""


class Output(Struct, omit_defaults=True, gc=False):
    """What one process of a case did."""

    role: str
    command: str = ""
    status: str = ""
    log: str = ""
    """The full log, relative to the output directory."""
    excerpt: str = ""
    """The head and tail of the log. A process that fabci ran has one unless its case passed."""
    backtrace: str = ""


class Case(Struct, omit_defaults=True, gc=False):
    name: str
    outcome: Outcome
    reason: str = ""
    started: float = 0.0
    """0 when a converted log does not say."""
    duration: float = 0.0
    outputs: list[Output] = []
    reproduce: str = ""
    infrastructure: bool = False
    """The machine is to blame, not the code under test."""
    known_failure: str = ""
    """Why the settings expect this case to fail."""
    measurements: list[Measurement] = []
    class_name: str = ""
    """The class that a merged JUnit file gave it. `name` starts with this and a dot."""
    earlier: "list[Case]" = []
    """The attempts before this one, the first first."""
    flaky: bool = False
    """It failed and then passed. Where the settings do not accept that, its outcome is failed."""
    shifts: list[Shift] = []
    leaked: bool = False
    """Its output holds a leak report, which a known failure does not excuse."""

    def __post_init__(self) -> None:
        if not self.reason and self.outcome is not _PASSED:
            raise ValueError(f'case "{self.name}" is {self.outcome.value} without a reason')


class Suite(Struct, omit_defaults=True):
    """The cases of one build or one run of a test suite, unique by name within a report."""

    name: str
    host: str
    started: float
    cases: Collection[Case]
    properties: dict[str, str] = {}
    kind: str = TESTS
    may_be_empty: bool = False
    """It is fine that nothing passed here, as in an empty shard."""
    invocation: Invocation | None = None
    """The task that `rerun-failed` calls for it."""
    job: str = ""
    """The job of a pipeline that it came from."""
    supporting: list[str] = []
    """The names of cases whose passes do not show that the suite tested what it was asked to, such
    as the unit tests of a fabtests run that selected client/server pairs."""


class Report(Struct):
    format: str = FORMAT
    version: int = VERSION
    ci_build: str = ""
    """Identifies the CI build that wrote the report. Another build starts a fresh one."""
    state: dict[str, Any] = {}
    """What tasks leave for later tasks that share the directory."""
    suites: list[Suite] = []


@dataclass
class Tally:
    """What one pass over some cases shows."""

    passed: int = 0
    failed: int = 0
    errors: int = 0
    skipped: int = 0
    infrastructure: int = 0
    """Those of the failures and errors for which the machine is to blame."""
    known_failures: int = 0
    flaky: int = 0
    seconds: float = 0.0
    """The sum of the durations."""
    ended: float = 0.0

    @property
    def bad(self) -> int:
        return self.failed + self.errors

    @property
    def total(self) -> int:
        return self.passed + self.bad + self.skipped

    def count(self, cases: Iterable[Case]) -> "Tally":
        for case in cases:
            if case.outcome is _PASSED:
                self.passed += 1
            elif case.outcome is _SKIPPED:
                self.skipped += 1
            else:
                self.failed += case.outcome is Outcome.FAILED
                self.errors += case.outcome is Outcome.ERROR
                self.infrastructure += case.infrastructure
            if case.known_failure:
                self.known_failures += 1
            if case.flaky:
                self.flaky += 1
            self.seconds += case.duration
            if case.started and case.started + case.duration > self.ended:
                self.ended = case.started + case.duration
        return self

    def __add__(self, other: "Tally") -> "Tally":
        sums = {name: value + getattr(other, name) for name, value in vars(self).items()}
        return Tally(**{**sums, "ended": max(self.ended, other.ended)})


class StoredCases(Collection[Case]):
    """Cases that stay in a file, because a converted log can hold millions."""

    @property
    @abc.abstractmethod
    def tally(self) -> Tally: ...

    def __len__(self) -> int:
        return self.tally.total

    def __contains__(self, wanted: object) -> bool:
        return any(case == wanted for case in self)


def tally(cases: Iterable[Case]) -> Tally:
    return cases.tally if isinstance(cases, StoredCases) else Tally().count(cases)


def tally_all(suites: Iterable[Suite]) -> Tally:
    return sum((tally(suite.cases) for suite in suites), Tally())


def bad_cases(suites: Iterable[Suite]) -> Iterator[tuple[Suite, Case]]:
    for suite in suites:
        if tally(suite.cases).bad:
            yield from ((suite, case) for case in suite.cases if case.outcome.bad)


def deciding(suites: Sequence[Suite]) -> Sequence[Suite]:
    """Those whose passes make a report pass: its tests, else its comparisons, else its builds."""
    others = [suite for suite in suites if suite.kind != BUILD]
    return [suite for suite in others if suite.kind != COMPARISON] or others or suites


def nothing_passed(suites: Sequence[Suite]) -> bool:
    """True when no case passed and no allowance was made for that."""
    suites = deciding(suites)
    if suites and all(suite.may_be_empty for suite in suites):
        return False
    return not tally_all(suites).passed


def exit_code(suites: Sequence[Suite]) -> int:
    """0 only when something passed and nothing failed. A real failure outranks infrastructure."""
    counts = tally_all(suites)
    if counts.bad:
        return EXIT_INFRASTRUCTURE if counts.infrastructure == counts.bad else EXIT_FAILED
    return EXIT_FAILED if nothing_passed(suites) else 0
