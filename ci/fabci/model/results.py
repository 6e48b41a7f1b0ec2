"""The result model, which is also the format of results.json."""

import enum
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from fabci.model.errors import EXIT_FAILED, EXIT_INFRASTRUCTURE

FORMAT = "fabci-results"
VERSION = 1
TESTS, BUILD = "tests", "build"
WHOLE_SUITE = "(suite)"
"""The name of a case that speaks for its suite as a whole."""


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


class Output(Struct, omit_defaults=True):
    """What one process of a case did."""

    role: str
    command: str
    status: str
    log: str = ""
    """The full log, relative to the output directory."""
    excerpt: str = ""
    """The head and tail of the log, kept for cases that did not pass."""
    backtrace: str = ""


class Case(Struct, omit_defaults=True):
    name: str
    outcome: Outcome
    reason: str = ""
    started: float = 0.0
    duration: float = 0.0
    outputs: list[Output] = []
    reproduce: str = ""
    infrastructure: bool = False
    """The machine is to blame, not the code under test."""
    known_failure: str = ""
    """Why the settings expect this case to fail."""

    def __post_init__(self) -> None:
        if self.outcome is not Outcome.PASSED and not self.reason:
            raise ValueError(f'case "{self.name}" is {self.outcome.value} without a reason')


class Suite(Struct, omit_defaults=True):
    """The cases of one build or one run of a test suite, unique by name within a report."""

    name: str
    host: str
    started: float
    cases: list[Case]
    properties: dict[str, str] = {}
    kind: str = TESTS
    may_be_empty: bool = False
    """It is fine that nothing passed here, as in an empty shard."""


class Report(Struct):
    format: str = FORMAT
    version: int = VERSION
    ci_build: str = ""
    """Identifies the CI build that wrote the report. Another build starts a fresh one."""
    state: dict[str, Any] = {}
    """What tasks leave for later tasks that share the directory."""
    suites: list[Suite] = []


def cases_of(suites: Iterable[Suite]) -> list[Case]:
    return [case for suite in suites for case in suite.cases]


def tally(cases: Iterable[Case]) -> Counter[Outcome]:
    return Counter(case.outcome for case in cases)


def nothing_passed(suites: Sequence[Suite]) -> bool:
    """True when no case passed and no allowance was made for that.

    Builds count only where there is nothing else.
    """
    suites = [suite for suite in suites if suite.kind != BUILD] or suites
    if suites and all(suite.may_be_empty for suite in suites):
        return False
    return not tally(cases_of(suites))[Outcome.PASSED]


def exit_code(suites: Sequence[Suite]) -> int:
    """0 only when something passed and nothing failed. A real failure outranks infrastructure."""
    bad = [case for case in cases_of(suites) if case.outcome.bad]
    if bad:
        return EXIT_INFRASTRUCTURE if all(case.infrastructure for case in bad) else EXIT_FAILED
    return EXIT_FAILED if nothing_passed(suites) else 0
