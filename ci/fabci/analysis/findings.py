"""The kinds of finding that `compare` reports, and those that come from the outcomes of tests."""

import enum
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from fabci.analysis.baselines import SuiteBaseline
from fabci.analysis.history.database import HistoryLimit, SuiteRun
from fabci.model.results import TESTS, Case, MetricChange, Outcome
from fabci.model.text import plural
from fabci.reports.summary import first_line
from fabci.results.attempts import is_suite_level, skipped_by_fail_fast
from fabci.results.identity import CaseSelection

_MOST_LISTED = 20


class FindingKind(enum.Enum):
    """Each value holds the heading in the listing, and its cases' reason prefix and outcome."""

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
class ComparisonFinding:
    """One difference from the baseline, for a test or for a whole suite."""

    kind: FindingKind
    suite: str
    test: str
    """Empty for the suite as a whole."""
    detail: str
    cause: Case | None = None
    """The case of this run whose output and reproduce line explain the finding."""
    shifts: list[MetricChange] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.suite}: {self.test}" if self.test else self.suite

    def as_case(self, name: str) -> Case:
        _, label, outcome = self.kind.value
        case = Case(name, outcome, f"{label}: {self.detail}", shifts=self.shifts)
        case.infrastructure = self.kind is FindingKind.CUT_BASELINE
        if self.cause and outcome.bad:
            case.outputs, case.reproduce = self.cause.outputs, self.cause.reproduce
            if self.cause.infrastructure:
                case.outcome, case.infrastructure = Outcome.ERROR, True
        return case


def is_accepted(patterns: Sequence[str], pair: SuiteBaseline, test: str) -> bool:
    """Return whether an --accept pattern matches the test, its suite, or "suite: test"."""
    if not patterns:
        return False
    suites = {pair.name, pair.first.identity.key}
    names = [test, *suites, *(f"{suite}: {test}" for suite in suites)]
    return any(name == one or fnmatchcase(name, one) for one in patterns for name in names)


def format_findings(findings: Sequence[ComparisonFinding], *, verbose: bool) -> Iterator[str]:
    """Yield the lines that list the findings, grouped by kind."""
    for kind in FindingKind:
        heading, found = kind.value[0], [one for one in findings if one.kind is kind]
        if not (heading and found):
            continue
        yield f"\n{heading} ({len(found)})"
        shown = found if verbose else found[:_MOST_LISTED]
        yield from (f"  {one.name}: {first_line(one.detail, 240)}" for one in shown)
        if more := len(found) - len(shown):
            yield f"  ... and {more} more. --verbose lists them all."


_PASSED, _FAILED, _SKIPPED = Outcome.PASSED, Outcome.FAILED, Outcome.SKIPPED
_EXAMPLES = 3


@dataclass
class BaselineOutcomes:
    """The latest outcome that the baseline has for each test of a suite."""

    outcomes: dict[str, Outcome] = field(default_factory=dict)
    """By test. A known failure counts as a failure here."""
    excused: set[str] = field(default_factory=set)
    """The tests that failed as known failures."""
    benchmarks: set[str] = field(default_factory=set)
    """The tests that measured something."""
    suite_failures: set[str] = field(default_factory=set)
    """The starts of the reasons for which the latest run failed as a whole."""
    used: list[SuiteRun] = field(default_factory=list)
    """The runs that were read, latest first."""
    covers_suite: bool = False
    """Whether the runs include a complete one of the suite, or of one of its shards."""


def baseline_outcomes(pair: SuiteBaseline) -> BaselineOutcomes:
    """Read earlier runs, latest first, until every shard has a complete one.

    On the way, a run that was filtered or cut short supplies the outcomes of the tests it has.
    """
    expected, seen = BaselineOutcomes(), set[tuple[int, int]]()
    for run in pair.earlier:
        shard = run.identity.worker, run.identity.nworkers
        if shard in seen:
            continue
        is_narrower = run.selection.excluding not in ("", pair.first.selection.excluding)
        for case in run.cases():
            if is_narrower and case.reason.startswith("excluded by"):
                continue
            if is_suite_level(case):
                if case.outcome.bad and not expected.used:
                    expected.suite_failures.add(_reason_start(case))
            elif not (case.name in expected.outcomes or _is_inconclusive(case)):
                expected.outcomes[case.name] = _FAILED if _is_excused(case) else case.outcome
                if _is_excused(case):
                    expected.excused.add(case.name)
                if case.measurements:
                    expected.benchmarks.add(case.name)
        expected.used.append(run)
        if run.selection in (CaseSelection(), pair.first.selection) and run.is_complete():
            seen.add(shard)
            expected.covers_suite = True
            if _has_every_shard(seen):
                break
    return expected


class OutcomeComparison:
    """Compares the outcomes of one suite's tests with those of its baseline."""

    def __init__(
        self, pair: SuiteBaseline, accept: Sequence[str], runs: int, *, partial: bool
    ) -> None:
        """A `partial` run may lack shards that its baseline has."""
        self._pair, self._accept, self._runs, self._partial = pair, accept, runs, partial
        self.expected = baseline_outcomes(pair)
        self.compared = 0
        """How many tests had an outcome in the baseline to compare with. `findings` counts them."""

    def findings(self) -> list[ComparisonFinding]:
        not_seen, found, same = dict(self.expected.outcomes), [], 0
        stopped: Case | None = None
        for case in (case for shard in self._pair.current for case in shard.cases()):
            if skipped_by_fail_fast(case) or (is_suite_level(case) and case.outcome is not _PASSED):
                stopped = case if not stopped or stopped.infrastructure else stopped
                if case.outcome.bad:
                    is_old = _reason_start(case) in self.expected.suite_failures
                    kind = FindingKind.STILL_FAILING if is_old else FindingKind.BROKEN
                    found.append(self._finding(kind, case.name, case.reason, case))
                continue
            not_seen.pop(case.name, None)
            before = self.expected.outcomes.get(case.name)
            self.compared += before is not None
            if change := self._change(before, case):
                found.append(self._finding(change[0], case.name, change[1], case))
            else:
                same += before is not None
        self._note_earlier_failures(found)
        if self._pair.first.kind == TESTS:
            found += self._missing_tests(not_seen, stopped)
        if truncations := list(self._truncation_findings()):
            found += truncations
        elif self._pair.current and not self.expected.covers_suite:
            detail = "the tests that its baseline left out, because it was filtered or cut short"
            found.append(self._finding(FindingKind.NOT_COMPARED, "", detail))
        elif self._pair.current and not (found or same):
            found.append(self._finding(FindingKind.NOT_COMPARED, "", "no test ran on both sides"))
        if same:
            found.append(
                self._finding(FindingKind.SAME, "", f"{plural(same, 'test')} as in the baseline")
            )
        return found

    def _truncation_findings(self) -> Iterator[ComparisonFinding]:
        """Report a baseline that a history limit has cut, since lost tests would not show in it."""
        runs = self.expected.used if self._pair.first.kind == TESTS else []
        limits = {run.cut_by() for run in runs}
        kind = (
            FindingKind.ACCEPTED
            if is_accepted(self._accept, self._pair, "")
            else FindingKind.CUT_BASELINE
        )
        for limit in (limit for limit in HistoryLimit if limit in limits):
            detail = (
                f"{limit.value} has left tests out of the baseline, so their loss would not show. "
                "Raise it and run the baseline's branch again, or give --baseline"
            )
            yield self._finding(kind, "", detail)

    def _change(self, before: Outcome | None, case: Case) -> tuple[FindingKind, str] | None:
        """Return the kind and detail of a test's finding, or None if nothing has changed."""
        failed = before is not None and before.bad
        if case.outcome is _PASSED:
            if failed:
                return (
                    FindingKind.FIXED,
                    "passed only on a retry" if case.flaky else "it passes now",
                )
            if before is _SKIPPED:
                return FindingKind.NEW, "it was skipped, and passes now"
            is_new = before is None and self.expected.covers_suite
            return (FindingKind.NEW, "the baseline does not have it") if is_new else None
        if case.outcome.bad:
            if before is _PASSED or failed:
                return FindingKind.STILL_FAILING if failed else FindingKind.BROKEN, case.reason
            return (
                FindingKind.BROKEN,
                f"({'was skipped' if before else 'not in the baseline'}) {case.reason}",
            )
        if _is_excused(case):
            return (
                None if case.name in self.expected.excused else (FindingKind.EXCUSED, case.reason)
            )
        if before is _PASSED:
            return self._kind_of_loss(case.name), f"it passed, and is now skipped: {case.reason}"
        return (FindingKind.DROPPED, f"now skipped: {case.reason}") if failed else None

    def _missing_tests(
        self, not_seen: dict[str, Outcome], stopped: Case | None
    ) -> Iterator[ComparisonFinding]:
        """Report the baseline's tests that this run lacks. `stopped` is why it ended early."""
        ran = [name for name, outcome in not_seen.items() if outcome is not _SKIPPED]
        missing = self._selected_now(ran)
        if len(missing) < len(ran):
            detail = (
                f"{plural(len(ran) - len(missing), 'test')} outside '{self._pair.first.selection}'"
            )
            yield self._finding(FindingKind.NOT_COMPARED, "", detail)
        if self._pair.current and not stopped and missing and self._may_be_in_other_shards():
            detail = f"{plural(len(missing), 'test')} that may be in shards which this report lacks"
            yield self._finding(FindingKind.NOT_COMPARED, "", detail)
            return
        self.compared += len(missing) if self._pair.current else 0
        if self._pair.current and not stopped:
            for name in missing:
                if not_seen[name] is _PASSED:
                    yield self._finding(
                        self._kind_of_loss(name), name, "it passed, and is now gone"
                    )
                else:
                    yield self._finding(FindingKind.DROPPED, name, "it is gone")
            return
        kinds = {name: self._kind_of_loss(name) for name in missing if not_seen[name] is _PASSED}
        for kind in (FindingKind.LOST, FindingKind.ACCEPTED):
            if names := [name for name, its_kind in kinds.items() if its_kind is kind]:
                why = stopped.reason if stopped else "the suite is gone"
                some = ", ".join(names[:_EXAMPLES]) + (", ..." if names[_EXAMPLES:] else "")
                detail = (
                    f"{plural(len(names), 'test')} that passed did not run: {why}\nThey are: {some}"
                )
                yield self._finding(kind, "", detail, stopped)

    def _selected_now(self, names: list[str]) -> list[str]:
        """Return the tests that this run's filter selects, or that it selected in the baseline."""
        selection = self._pair.first.selection
        if not self._pair.current or not any(selection):
            return names
        alike = (one for one in self.expected.used if one.selection == selection)
        known = {case.name for one in alike for case in one.cases()}
        return [name for name in names if name in known or selection.takes(name)]

    def _may_be_in_other_shards(self) -> bool:
        current, before = _shards(self._pair.current), _shards(self.expected.used)
        lacks_shards = _has_every_shard(before) or before > current
        return not _has_every_shard(current) and (self._partial or not lacks_shards)

    def _note_earlier_failures(self, found: Sequence[ComparisonFinding]) -> None:
        """Add to each new failure how often the test failed before, since it may be flaky."""
        broken = {one.test: one for one in found if one.kind is FindingKind.BROKEN}
        ran, failed = Counter[str](), Counter[str]()
        for run in recent_runs(self._pair, self._runs) if broken else ():
            for case in run.cases_named(broken):
                if not (_is_inconclusive(case) or is_suite_level(case)):
                    ran[case.name] += 1
                    failed[case.name] += case.outcome.bad or case.flaky
        for name, count in (+failed).items():
            past = f"(also failed in {count} of {plural(ran[name], 'baseline run')})"
            broken[name].detail = f"{past} {broken[name].detail}"

    def _kind_of_loss(self, test: str) -> FindingKind:
        return (
            FindingKind.ACCEPTED
            if is_accepted(self._accept, self._pair, test)
            else FindingKind.LOST
        )

    def _finding(
        self, kind: FindingKind, test: str, detail: str, cause: Case | None = None
    ) -> ComparisonFinding:
        return ComparisonFinding(kind, self._pair.name, test, detail, cause)


def recent_runs(pair: SuiteBaseline, runs: int) -> list[SuiteRun]:
    """Return enough of the latest runs to hold each test `runs` times, allowing for shards."""
    return pair.earlier[: runs * max((one.identity.nworkers for one in pair.earlier), default=1)]


def _shards(entries: Iterable[SuiteRun]) -> set[tuple[int, int]]:
    return {(one.identity.worker, one.identity.nworkers) for one in entries}


def _has_every_shard(shards: set[tuple[int, int]]) -> bool:
    return any(count >= of for of, count in Counter(of for _, of in shards).items())


def _is_excused(case: Case) -> bool:
    return bool(case.known_failure) and case.outcome is _SKIPPED


def _is_inconclusive(case: Case) -> bool:
    """Return whether a case says nothing about the code: the machine failed, or it never ran."""
    return case.infrastructure or skipped_by_fail_fast(case)


def _reason_start(case: Case) -> str:
    """Return the start of a case's reason, which is short enough for the history to keep whole."""
    return case.reason[:100].partition("\n")[0]
