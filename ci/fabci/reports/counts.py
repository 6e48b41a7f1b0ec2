"""Counts tests apart from builds, jobs and comparisons, and words the counts."""

import enum
from collections.abc import Iterable, Iterator, Mapping

from fabci.model.results import BUILD, COMPARISON, Case, Suite, Tally, tally
from fabci.model.text import plural


class Role(enum.Enum):
    """What a case stands for. The members are in the order in which reports count them."""

    TEST = "test"
    COMPARISON = "comparison"
    BUILD = "build"
    JOB = "job"


Counts = Mapping[Role, Tally]
"""The tally of each role that has a case."""


def role_of(suite: Suite, case: Case | None = None) -> Role:
    """Return the role of a case or, without one, that of most of the suite's cases."""
    if suite.of_jobs:
        return Role.JOB
    if suite.kind == BUILD or (case and case.name in suite.build_steps):
        return Role.BUILD
    return Role.COMPARISON if suite.kind == COMPARISON else Role.TEST


def tallies_of(suite: Suite) -> Iterator[tuple[Role, Tally]]:
    """Yield parts that add up to the suite. A suite of one role need not be read for that."""
    if suite.build_steps:
        yield from ((role_of(suite, case), tally([case])) for case in suite.cases)
    else:
        yield role_of(suite), tally(suite.cases)


def added_up(parts: Iterable[tuple[Role, Tally]]) -> Counts:
    sums = {role: Tally() for role in Role}
    for role, counts in parts:
        sums[role] += counts
    return {role: counts for role, counts in sums.items() if counts.total}


def count_by_role(suites: Iterable[Suite]) -> Counts:
    return added_up(part for suite in suites for part in tallies_of(suite))


def describe(role: Role, counts: Tally) -> str:
    """Return text such as "2 tests failed, 5 passed", which starts with the worst outcome."""
    figures = {
        "failed": counts.failed,
        "in error": counts.errors,
        "not run": counts.never_ran,
        "passed": counts.passed,
        "skipped": counts.skipped - counts.never_ran,
        "flaky": counts.flaky,
    }
    (outcome, number), *rest = ((word, n) for word, n in figures.items() if n)
    return ", ".join([f"{plural(number, role.value)} {outcome}", *(f"{n:,} {w}" for w, n in rest)])
