"""The text that ends a task: every failure in full, then the totals."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from textwrap import indent

from fabci.model.results import Case, Outcome, Suite, cases_of, nothing_passed, tally
from fabci.reports.details import case_details, short_path

LABELS = {
    Outcome.PASSED: "PASS",
    Outcome.FAILED: "FAIL",
    Outcome.ERROR: "ERROR",
    Outcome.SKIPPED: "SKIP",
}


def summary(suites: Sequence[Suite], out: Path) -> Iterator[str]:
    for suite in suites:
        for case in suite.cases:
            if case.outcome.bad:
                yield f"\n{LABELS[case.outcome]} {suite.name}: {case.name}"
                yield indent(f"{case.reason}\n{case_details(case, out)}".rstrip(), "  ")
    yield ""
    for suite in suites:
        yield from filter(None, (_known_failure_note(suite, case) for case in suite.cases))
    width = max((len(suite.name) for suite in suites), default=0)
    for suite in suites:
        end = max((case.started + case.duration for case in suite.cases), default=0.0)
        elapsed = seconds(max(0.0, end - suite.started))
        yield f"{suite.name:<{width}}  {elapsed:>7}  {totals(suite.cases)}"
    yield f"Report: {short_path(out)}/ (junit.xml, results.json, logs/)"
    yield verdict_line(suites)


def verdict_line(suites: Sequence[Suite]) -> str:
    cases = cases_of(suites)
    if any(case.outcome.bad for case in cases):
        verdict = "FAILED"
    elif nothing_passed(suites):
        verdict = "NO TEST PASSED"
    else:
        verdict = "PASSED" if tally(cases)[Outcome.PASSED] else "NOTHING TO RUN"
    return f"{verdict}: {totals(cases)}"


def totals(cases: Sequence[Case]) -> str:
    counts = tally(cases)
    parts = [f"{counts[Outcome.PASSED]} passed", f"{counts[Outcome.FAILED]} failed"]
    if errors := counts[Outcome.ERROR]:
        parts.append(f"{errors} error{'s' if errors > 1 else ''}")
    if skipped := counts[Outcome.SKIPPED]:
        parts.append(f"{skipped} skipped")
    return ", ".join(parts)


def seconds(duration: float) -> str:
    if duration < 100:
        return f"{duration:.1f}s"
    minutes, rest = divmod(round(duration), 60)
    return f"{minutes}m{rest:02}s"


def _known_failure_note(suite: Suite, case: Case) -> str | None:
    if not case.known_failure:
        return None
    if case.outcome is Outcome.PASSED:
        return f"{suite.name}: {case.name}: passed, but is listed as a known failure"
    return f"{suite.name}: {case.name}: {case.reason}"
