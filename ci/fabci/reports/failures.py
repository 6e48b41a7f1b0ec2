"""Groups the failures that have the same cause, and puts causes before what follows from them.

To merge two causes would hide one, so failures are grouped only on evidence, and stay apart where
that is in doubt. They are one group if

- their reasons hold the same sanitizer signature, whatever else the tests printed; or
- their reasons, outputs and stacks are the same but for addresses, times, hosts and the like, and
  they are one test in several cells, or name a line of source code, or were never run.
"""

import enum
import itertools
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fabci.model.results import Case, NotRunReason, Suite, tally
from fabci.model.text import first_few, plural
from fabci.reports.counts import role_of
from fabci.results.attempts import is_suite_level
from fabci.results.axes import ReportAxes, label
from fabci.results.identity import identify

_MOST_CASES, _LEAST_PER_SUITE = 10_000, 100
"""How many failures are grouped. A converted log may hold millions, and the rest is counted."""
_MOST_TEXT = 4_000_000
"""After this many characters, texts are compared as they are, which is faster and merges less."""

_SOURCE_LINE = r"\.(?:c|cc|cpp|cxx|cu|h|hpp|inl|f|f90|F90|py|rs|go|sh):\d+"
_NAMES_SOURCE_LINE = re.compile(_SOURCE_LINE)
_ADDRESS = r"\b0x[0-9a-f]{8,}"
_VARYING = "|".join(
    (
        r"(?<![\w.+-])/(?:[\w.+@=~-]+/)+",  # the directory of an absolute path
        _ADDRESS,
        r"\b\d+(?:[.:]\d+){2,}|\b\d+\.\d+",  # times of day, IP addresses and measured values
        r"\b\d{4,}\b|(?<=pid[ =])\d+|(?<===)\d+(?===)|\b\d+(?= ?[mun]?s\b)",  # pids, ports, times
    )
)
_SANITIZER_REPORT = re.compile(r"\b\w+Sanitizer\b.*")
_TESTS_OF_A_BATCH = re.compile(r" \(its \d+ tests: .*\)$")
_PLAIN_EXIT = re.compile(r".* ended with exit \d+( before it was ready)?")
_FRAME = re.compile(r"(?m)^#\d+ +(?:0x[0-9a-f]+ in )?(\S+)")


class Rank(enum.IntEnum):
    """The order in which failures are shown."""

    CAUSE = enum.auto()
    MACHINE = enum.auto()
    JOB = enum.auto()
    """A job whose report, if it has one, does not explain its failure."""
    CONSEQUENCE = enum.auto()
    """It could not run after another failure, or ran the tests that failed, as `make check`."""
    WRAPPER = enum.auto()
    """A job whose own report has failures. Its output repeats those."""


class Member(NamedTuple):
    """One of the cases of a group."""

    suite: int
    """The index of its suite."""
    nth: int
    """Its position among the failures of that suite."""
    test: str
    """Its name. For a job, that lacks the cell."""
    cell: str
    suite_name: str
    reason: str

    @property
    def place(self) -> str:
        return self.cell or self.suite_name


@dataclass
class Failure:
    """The cases that failed for one cause. The first of them stands for all."""

    suite: Suite
    case: Case
    rank: Rank
    members: list[Member] = field(default_factory=list)

    @property
    def extent(self) -> str:
        """Text such as "8 cases: 2 tests in 4 cells"."""
        tests, places = {m.test for m in self.members}, {m.place for m in self.members}
        noun = role_of(self.suite, self.case).value
        kind = "cells" if all(one.cell for one in self.members) else "suites"
        where = f" in {len(places):,} {kind}" if len(places) > 1 else ""
        return f"{plural(len(self.members), 'case')}: {plural(len(tests), noun)}{where}"

    def listing(self, most: int) -> list[str]:
        """Return lines that name the tests and their cells, with at most `most` of each.

        Tests that failed in the same cells share a line. Members whose reasons differ, as by an
        exit code beside the same sanitizer report, are listed under their own.
        """
        places: dict[str, dict[str, list[str]]] = {}
        for one in self.members:
            places.setdefault(one.reason, {}).setdefault(one.test, []).append(one.place)
        lines = []
        for number, (reason, by_test) in enumerate(places.items()):
            tests: dict[tuple[str, ...], list[str]] = {}
            for test, where in by_test.items():
                tests.setdefault(tuple(sorted(set(where))), []).append(test)
            lines += [f"with the reason: {reason}"] if number else []
            lines += [f"{first_few(t, most)} in {first_few(p, most)}" for p, t in tests.items()]
        return lines if len(lines) <= most else [*lines[:most], "and more"]


def group_failures(suites: Sequence[Suite]) -> list[Failure]:
    """Return the report's failures and errors in groups, the causes first."""
    failing = [(index, suite) for index, suite in enumerate(suites) if tally(suite.cases).bad]
    if not failing:
        return []
    matrix = ReportAxes(suites)
    evidence = _Evidence(suites, matrix)
    explained = {suite.job for _, suite in failing}
    share = max(_LEAST_PER_SUITE, _MOST_CASES // len(failing))
    groups: dict[Hashable, Failure] = {}
    reasons: dict[Hashable, str] = {}
    for index, suite in failing:
        identity = identify(suite.name, suite.properties)
        family = identity.key.partition("(")[0]
        bad = (case for case in suite.cases if case.outcome.bad)
        for nth, case in enumerate(itertools.islice(bad, min(share, tally(suite.cases).bad))):
            rank, cell = _rank(suite, case, explained), matrix.cell_of(suite, case)
            test = case.name.partition("(")[0] if case.axes else case.name
            test = f"{family} {test}" if is_suite_level(case) else test
            reason = evidence.stable(case.reason)
            key = rank, suite.kind, evidence.cause(case, rank, reason, (family, test))
            group = groups.setdefault(key, Failure(suite, case, rank))
            wording = reasons.setdefault((key, reason), case.reason.partition("\n")[0][:300])
            group.members.append(Member(index, nth, test, label(cell), suite.name, wording))
    return sorted(groups.values(), key=lambda group: group.rank)


def _rank(suite: Suite, case: Case, explained_jobs: set[str]) -> Rank:
    if suite.of_jobs and case.name in explained_jobs:
        return Rank.WRAPPER
    if case.not_run is NotRunReason.PREREQUISITE or case.name in suite.runners:
        return Rank.CONSEQUENCE
    if case.infrastructure:
        return Rank.MACHINE
    return Rank.JOB if suite.of_jobs else Rank.CAUSE


class _Evidence:
    """Reduces a failure to the parts that stay the same in other cells, hosts and runs."""

    def __init__(self, suites: Sequence[Suite], matrix: ReportAxes) -> None:
        hosts = {h for s in suites for h in (s.host, *s.properties.get("hosts", "").split(","))}
        # A value such as the shard "1" cannot be told from any other 1 in the output.
        words = sorted((w for w in hosts | matrix.values if w and not w.isdigit()), key=len)
        names = "".join(rf"|(?<![\w/]){re.escape(w)}(?![\w/(])" for w in reversed(words[:500]))
        # Without the \b, the search would take quadratic time in a long word.
        self._varying = re.compile(rf"(\b\w+{_SOURCE_LINE})|{_VARYING}{names}")
        self._left = _MOST_TEXT

    def stable(self, text: str) -> str:
        """Blank out what differs between runs and cells. Lines of source code stay."""
        self._left -= len(text)
        return self._varying.sub(lambda found: found[1] or "#", text) if self._left > 0 else text

    def cause(self, case: Case, rank: Rank, reason: str, test: Hashable) -> Hashable:
        """Return a value that is equal for failures with one cause. `reason` is the stable one."""
        if rank is Rank.WRAPPER:
            last_lines = (output.excerpt.rpartition("\n")[2] for output in case.outputs)
            return case.outcome, reason, *map(self.stable, last_lines)
        if signature := self._signature(case):
            return signature
        shown = [reason, *self._outputs(case)]
        is_specific = case.not_run or any(map(_NAMES_SOURCE_LINE.search, shown))
        return case.outcome, hash(tuple(shown)), None if is_specific else test

    def _outputs(self, case: Case) -> Iterator[str]:
        for attempt in (*case.earlier, case) if case.flaky else (case,):
            for output in attempt.outputs:
                yield output.status
                yield self.stable(output.excerpt)
                yield " ".join(_FRAME.findall(output.backtrace)) or self.stable(output.backtrace)

    def _signature(self, case: Case) -> frozenset[str]:
        """Return the sanitizer signatures in a reason, with whatever else went wrong in the test.

        Exit codes are left out: the sanitizer ends one side, and the other then fails in any way.
        """
        reason = _TESTS_OF_A_BATCH.sub("", case.reason)
        clauses = [one for one in reason.split("; ") if not _PLAIN_EXIT.fullmatch(one)]
        signatures = {one: text for one in clauses if (text := _signature_in(one))}
        if not signatures:
            return frozenset()
        parts = {signatures.get(one) or self.stable(one) for one in clauses}
        if any(text.endswith(" more)") for text in signatures.values()):
            # The reason only counts the further reports, and those may differ.
            parts.update(*(self._reports_in(output.excerpt) for output in case.outputs))
        return frozenset(parts)

    def _reports_in(self, excerpt: str) -> list[str]:
        from fabci.logs.scanner import scan_text  # slow to import, and seldom needed

        self._left -= len(excerpt)
        return [one.reason for one in scan_text(excerpt)] if self._left > 0 else [excerpt]


def _signature_in(clause: str) -> str:
    """Return a sanitizer's report if it says where it happened, in terms that hold in any run."""
    text = found[0] if (found := _SANITIZER_REPORT.search(clause)) else ""
    says_where = " in " in text or _NAMES_SOURCE_LINE.search(text)
    is_accepted = text.endswith("`)")  # a remark quotes it, and it is not why the test failed
    return text if says_where and not is_accepted and not re.search(_ADDRESS, text) else ""


def causes(failures: Sequence[Failure]) -> int:
    """Count the groups that do not just follow from others."""
    return sum(one.rank < Rank.CONSEQUENCE for one in failures)


def cases_in(failures: Sequence[Failure]) -> int:
    return sum(len(one.members) for one in failures)
