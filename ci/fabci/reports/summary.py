"""The text that ends a task: the failures in full, then the totals."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from fabci.model.results import Case, Outcome, Suite, Tally, bad_cases, tally
from fabci.model.text import prefix_lines
from fabci.reports.ci_systems import MOST_ANNOTATIONS, Level
from fabci.reports.details import NOW_PASSES, case_details, remarks, short_path
from fabci.reports.metric_changes import other_changes, undecided
from fabci.results.verdict import Status, Verdict

LABELS = {
    Outcome.PASSED: "PASS",
    Outcome.FAILED: "FAIL",
    Outcome.ERROR: "ERROR",
    Outcome.SKIPPED: "SKIP",
}
_VERDICTS = {
    Status.PASSED: "PASSED",
    Status.NOTHING_TO_RUN: "NOTHING TO RUN",
    Status.NO_TEST_PASSED: "NO TEST PASSED",
    Status.FAILED: "FAILED",
    Status.INFRASTRUCTURE_ERROR: "FAILED",
}
FLAKY = "FLAKY"
_MOST_FAILURES = 100


def summary(verdict: Verdict, out: Path, *, verbose: bool = False) -> Iterator[str]:
    """`verbose` lists every case, and shows every failure however many there are."""
    suites = verdict.suites
    for suite in suites if verbose else ():
        yield f"== {suite.name}"
        yield from map(case_line, suite.cases)
    for suite, case in itertools.islice(bad_cases(suites), None if verbose else _MOST_FAILURES):
        yield f"\n{LABELS[case.outcome]} {suite.name}: {case.name}"
        yield prefix_lines(f"{case.reason}\n{case_details(case, out)}".rstrip(), "  ")
    if not verbose and (more := verdict.counts.bad - _MOST_FAILURES) > 0:
        yield f"\n... and {more} more. `summarize --verbose` shows them all."
    yield ""
    for label, found in (
        ("", known_failures(suites)),
        (f"{FLAKY} ", flaky_cases(suites)),
        ("", other_changes(suites)),
    ):
        for suite, case, note in itertools.islice(found, None if verbose else _MOST_FAILURES):
            yield f"{label}{suite.name}: {case.name}: {note}"
        if more := sum(1 for _ in found):
            yield f"... and {more} more. `summarize --verbose` shows them all."
    yield from (f"{suite.name}: {note}" for suite, note in undecided(suites))
    width = max((len(suite.name) for suite in suites), default=0)
    for suite in suites:
        yield f"{suite.name:<{width}}  {seconds(elapsed(suite)):>7}  {totals(tally(suite.cases))}"
    yield f"Report: {short_path(out)}/ (report.html, junit.xml, results.json, logs/)"
    yield verdict_line(verdict)


def case_line(case: Case) -> str:
    passed = case.outcome is Outcome.PASSED
    label = FLAKY if case.flaky and passed else LABELS[case.outcome]
    line = f"{label:<5} {seconds(case.duration):>6}  {case.name}"
    notes = remarks(case) if passed else [case.reason]
    return f"{line}: {'; '.join(map(first_line, notes))}" if notes else line


def first_line(text: str, longest: int = 160) -> str:
    return text.partition("\n")[0][:longest]


def problems(verdict: Verdict) -> Iterator[tuple[Level, str, str]]:
    """What deserves an annotation: its level, title and message."""
    suites, bad = verdict.suites, verdict.counts.bad
    shown = bad if bad <= MOST_ANNOTATIONS else MOST_ANNOTATIONS - 1
    for suite, case in itertools.islice(bad_cases(suites), shown):
        again = f"\nreproduce: {case.reproduce}" if case.reproduce else ""
        yield "error", f"{suite.name}: {case.name}", case.reason + again
    if bad > shown:
        yield "error", "fabci", f"{bad - shown} more cases failed"
    elif verdict.status is Status.NO_TEST_PASSED:
        yield "error", "fabci", verdict_line(verdict)
    warnings = itertools.chain(
        ((s, c, f"flaky: {note}") for s, c, note in flaky_cases(suites) if not c.outcome.bad),
        known_failures(suites),
    )
    for suite, case, note in itertools.islice(warnings, MOST_ANNOTATIONS):
        yield "warning", f"{suite.name}: {case.name}", note


def known_failures(suites: Sequence[Suite]) -> Iterator[tuple[Suite, Case, str]]:
    """Those that now pass come first, since they are news and lists are cut short."""
    listed = [suite for suite in suites if tally(suite.cases).known_failures]
    for passed, suite in itertools.product((True, False), listed):
        for case in (case for case in suite.cases if case.known_failure):
            if (case.outcome is Outcome.PASSED) == passed:
                yield suite, case, NOW_PASSES if passed else case.reason


def flaky_cases(suites: Sequence[Suite]) -> Iterator[tuple[Suite, Case, str]]:
    for suite in (suite for suite in suites if tally(suite.cases).flaky):
        for case in (case for case in suite.cases if case.flaky):
            reasons = dict.fromkeys(first_line(one.reason) for one in case.earlier if one.reason)
            note = f"passed on attempt {len(case.earlier) + 1}, after: {'; '.join(reasons)}"
            yield suite, case, note if reasons else first_line(case.reason) or "failed, then passed"


def verdict_line(verdict: Verdict) -> str:
    return f"{_VERDICTS[verdict.status]}: {totals(verdict.counts)}"


def totals(counts: Tally) -> str:
    parts = [f"{counts.passed} passed", f"{counts.failed} failed"]
    if counts.flaky and not counts.failed:
        parts[0] += f" ({counts.flaky} flaky)"
    if counts.errors:
        parts.append(f"{counts.errors} error{'s' if counts.errors > 1 else ''}")
    if counts.skipped:
        parts.append(f"{counts.skipped} skipped")
    # With failures, the settings may have counted flaky cases as either.
    return ", ".join(parts) + (f"; {counts.flaky} flaky" if counts.flaky and counts.failed else "")


def elapsed(suite: Suite) -> float:
    """Wall time where the cases say when they ran, otherwise the sum of their durations."""
    counts = tally(suite.cases)
    return counts.ended - suite.started if counts.ended > suite.started else counts.seconds


def seconds(duration: float) -> str:
    if duration < 100:
        return f"{duration:.1f}s"
    minutes, rest = divmod(round(duration), 60)
    return f"{minutes}m{rest:02}s"
