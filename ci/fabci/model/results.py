"""The result model, which is also the format of results.json."""

import abc
import enum
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct, field

from fabci.model.invocation import Invocation

FORMAT = "fabci-results"
VERSION = 1
TESTS, BUILD, COMPARISON = "tests", "build", "comparison"
COMPARE = "compare"
"""The name of the suite that compares the others with a baseline."""
WHOLE_SUITE = "(suite)"
"""The name of a case that reports on its suite as a whole, and not on one test."""
WRAPPED = "wrapper"
"""The property of a suite that ran under --wrapper or --gdb, whose times say nothing."""
NOTHING_PASSED = "nothing passed"
"""The start of the reason with which a suite fails if none of its tests passed."""


class Outcome(enum.Enum):
    """How a case ended."""

    PASSED = "passed"
    FAILED = "failed"
    """It ran and did the wrong thing."""
    ERROR = "error"
    """It could not be run or judged."""
    SKIPPED = "skipped"

    @property
    def bad(self) -> bool:
        return self in (Outcome.FAILED, Outcome.ERROR)


class NotRunReason(enum.Enum):
    """Why a case has no result of its own, and so says nothing about the code under test."""

    FAIL_FAST = "fail-fast"
    PREREQUISITE = "prerequisite"
    """A build, a step or a job that it needs has failed."""
    CHANGED = "changed"
    """Its command has changed since it last ran."""
    INTERRUPTED = "interrupted"
    """A signal ended it."""
    NO_RESULT = "no-result"
    """It was planned, and its result never came."""
    MISSING_PART = "missing-part"
    """The machine lacks a compiler or a device, and the settings allow a skip for that."""


NEVER_STARTED = (NotRunReason.FAIL_FAST, NotRunReason.PREREQUISITE, NotRunReason.CHANGED)
# Looking up an enum's member would be the slowest step of a loop over many cases.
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


class TrendPoint(Struct, gc=False):
    """The value of a measurement in one earlier run."""

    started: float
    commit: str
    value: float


class MetricChange(Struct, omit_defaults=True, gc=False):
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
    """The change as a fraction of the baseline: 0.1 is 10% higher, whichever way is better."""
    low: float | None = None
    high: float | None = None
    """`low` and `high` are the ends of the confidence interval of `change`."""
    trend: list[TrendPoint] = []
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


class SourceLocation(Struct, frozen=True, gc=False):
    """A line in the source under test."""

    file: str
    """The path from the top of the source."""
    line: int


class Case(Struct, omit_defaults=True, gc=False):
    """The result of one test, build step or job."""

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
    """The attempts before this one, the oldest first."""
    flaky: bool = False
    """It failed and then passed. Where the settings do not accept that, its outcome is failed."""
    shifts: list[MetricChange] = []
    """How its measurements compare with the baseline."""
    leaked: bool = False
    """Its output holds a leak report, which a known failure does not excuse."""
    not_run: NotRunReason | None = None
    invocation: Invocation | None = None
    """The call that runs this failure again, if that differs from its suite's."""
    repetitions: int = 0
    """Under --repeat or --until-fail, how often it passed or failed."""
    failed_repetitions: int = 0
    hosts: list[str] = []
    """The hosts that it ran on. Empty if it did not run, or if that is not known, as for a log."""
    axes: dict[str, str] = {}
    """For a job, its cell of the job's matrix."""
    location: SourceLocation | None = None
    """The line that a tool's finding is about."""

    def __post_init__(self) -> None:
        if not self.reason and self.outcome is not _PASSED:
            raise ValueError(f'case "{self.name}" is {self.outcome.value} without a reason')


class ShardScope(enum.Enum):
    """Which of the other shards of a suite belong in the same report."""

    OWN = "own"
    """No other shard is required, until the report holds results of a second worker."""
    ALL = "all"
    """The report merges the work of several workers."""
    SELECTED = "selected"
    """The user chose some of a pipeline's jobs, so the others may be missing."""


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
    build_steps: list[str] = []
    """The names of its cases that only compile a test program, and so do not count as tests."""
    of_jobs: bool = False
    """Its cases are the jobs of a pipeline, which do not count as tests."""
    allow_empty: bool = False
    """The user accepts that no test passes, so that holds in a merged report too."""
    shard_scope: ShardScope = ShardScope.OWN
    unproved: str = ""
    """Why no test passed in this shard. The suite fails if that is so in every shard."""
    runners: list[str] = []
    """The names of its cases that run the others, as `make check` does, and so fail with them."""


class TaskState(enum.Enum):
    """How far a task in the stored plan has come."""

    WAITING = "waiting"
    """It is a later task of a chain, or a later cell of Nox."""
    RUNNING = "running"
    """It has started. If its process is gone, it was killed."""
    FINISHED = "finished"
    PASSED_NOTHING = "passed-nothing"
    """It finished, and failed because none of its tests passed."""
    BROKE_OFF = "broke-off"
    """An error or a signal ended it before its work was done, or it was refused."""

    @property
    def has_ended(self) -> bool:
        """True if the task did all of its work, so that its suites hold its whole result."""
        return self in (TaskState.FINISHED, TaskState.PASSED_NOTHING)


class PlannedTask(Struct, omit_defaults=True):
    """A task that has to end before the report can pass."""

    id: str
    state: TaskState
    call: Invocation | None
    """How the task was called. None if the disk had no room to store that."""
    cell: str = ""
    """The task's name with its compiler, mode and so on, once its settings are known."""
    group: str = ""
    """Identifies the chain or the Nox run that planned it."""
    host: str = ""
    started: float = 0.0
    reason: str = ""
    """Why it ended before its work was done."""
    infrastructure: bool = False
    any_flags: bool = False
    """A later call in the same cell replaces this one, whatever its other flags are."""
    can_rerun: bool = False
    """`rerun-failed` may call it."""


class PlannedSuite(Struct, omit_defaults=True):
    """A suite that has been started, with the tests that have to get a result."""

    task: str = ""
    """The id of the task that runs it."""
    finished: bool = False
    tests: list[str] = []
    """The names of the tests or jobs that have to get a result."""
    kept: list[Case] = []
    """The cases of earlier runs, held while the suite runs. They stay unless they run again."""
    recorded: int = 0
    """How many real cases it has. results.json adds errors for the missing ones after those."""


class Plan(Struct):
    """What has to have a result before the report can pass. It is stored before the work starts."""

    id: str = ""
    """Changes when a fresh report is started."""
    tasks: list[PlannedTask] = []
    suites: dict[str, PlannedSuite] = {}


class Report(Struct):
    """The content of results.json."""

    format: str = FORMAT
    version: int = VERSION
    journal: str = ""
    """Names the journal that holds the changes since results.json was written."""
    verdict: str = ""
    """The verdict, for other programs to read. fabci itself always computes it again."""
    ci_build: str = ""
    """Identifies the CI build that wrote the report. Another build starts a fresh one."""
    state: dict[str, Any] = {}
    """What tasks leave for later tasks that share the directory."""
    suites: list[Suite] = []
    plan: Plan = field(default_factory=Plan)


@dataclass
class Tally:
    """The number of cases with each outcome, and the time that they took."""

    passed: int = 0
    failed: int = 0
    errors: int = 0
    skipped: int = 0
    infrastructure: int = 0
    """How many of the failures and errors were caused by the machine."""
    never_ran: int = 0
    """How many of the skipped cases were never started, as after --fail-fast."""
    known_failures: int = 0
    flaky: int = 0
    seconds: float = 0.0
    """The sum of the durations."""
    ended: float = 0.0
    """The time at which the last case ended."""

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
                self.never_ran += case.not_run in NEVER_STARTED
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
    """Yield each case that failed or had an error, with its suite."""
    for suite in suites:
        if tally(suite.cases).bad:
            yield from ((suite, case) for case in suite.cases if case.outcome.bad)
