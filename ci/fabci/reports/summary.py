"""The text that ends a task: the failures in full, then the totals."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

from fabci.model.results import (
    COMPARISON,
    Case,
    Outcome,
    Report,
    Shift,
    Suite,
    Tally,
    bad_cases,
    tally,
)
from fabci.model.text import prefix_lines
from fabci.reports.ci_systems import MOST_ANNOTATIONS, Level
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
        ("", changes_without_failure(suites)),
    ):
        for suite, case, note in itertools.islice(found, None if verbose else _MOST_FAILURES):
            yield f"{label}{suite.name}: {case.name}: {note}"
        if more := sum(1 for _ in found):
            yield f"... and {more} more. `summarize --verbose` shows them all."
    yield from (f"{suite.name}: {note}" for suite, note in undecided_notes(suites))
    width = max((len(suite.name) for suite in suites), default=0)
    for suite in suites:
        took = format_duration(elapsed(suite))
        yield f"{suite.name:<{width}}  {took:>7}  {totals(tally(suite.cases))}"
    yield f"Report: {short_path(out)}/ (report.html, junit.xml, results.json, logs/)"
    yield verdict_line(verdict)


def case_line(case: Case) -> str:
    passed = case.outcome is Outcome.PASSED
    label = FLAKY if case.flaky and passed else LABELS[case.outcome]
    line = f"{label:<5} {format_duration(case.duration):>6}  {case.name}"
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


def format_duration(duration: float) -> str:
    if duration < 100:
        return f"{duration:.1f}s"
    minutes, rest = divmod(round(duration), 60)
    return f"{minutes}m{rest:02}s"


NOW_PASSES = "passed, but is listed as a known failure"


def remarks(case: Case) -> list[str]:
    """What keeps a pass from being plain good news."""
    if case.outcome is not Outcome.PASSED:
        return []
    flaky = [case.reason or "flaky"] if case.flaky else []
    return flaky + ([NOW_PASSES] if case.known_failure else [])


def case_details(case: Case, out: Path | None = None, *, brief_attempts: bool = False) -> str:
    """With `out`, log paths lead there from the working directory.

    A flaky case's failures are in its earlier attempts, so their output is shown too.
    """
    lines = [line for line in change_lines(case) if line.partition(": ")[2] not in case.reason]
    attempts = len(case.earlier) + 1
    for number, attempt in enumerate(case.earlier, 1):
        heading = f"attempt {number} of {attempts}: {attempt.outcome.value}: {attempt.reason}"
        lines.append(heading.removesuffix(": "))
        if case.flaky and not brief_attempts:
            lines += [prefix_lines(line, "  ") for line in _outputs(attempt, out)]
        else:
            logs = dict.fromkeys(output.log for output in attempt.outputs if output.log)
            lines += [f"  log: {_log_path(log, out)}" for log in logs]
    if case.earlier:
        last = Outcome.PASSED if case.flaky else case.outcome
        lines.append(f"attempt {attempts} of {attempts}: {last.value}")
    lines += [prefix_lines(line, "  " if case.earlier else "") for line in _outputs(case, out)]
    if case.reproduce:
        lines.append(f"reproduce: {case.reproduce}")
    return "\n".join(lines)


def _log_path(log: str, out: Path | None) -> str:
    return short_path(out / log) if out else log


def _outputs(case: Case, out: Path | None) -> list[str]:
    lines = []
    for number, output in enumerate(case.outputs, 1):
        if output.role:
            lines.append(f"{output.role}: {output.status}".rstrip())
        if output.command:
            lines.append(f"  $ {output.command}")
        if output.excerpt:
            lines.append(prefix_lines(output.excerpt, "  | "))
        if output.backtrace:
            lines += ["  backtrace:", prefix_lines(output.backtrace, "  | ")]
        next_has_it = number < len(case.outputs) and case.outputs[number].log == output.log
        if output.log and not next_has_it:
            lines.append(f"{'  ' if output.role else ''}log: {_log_path(output.log, out)}")
    return lines


def short_path(path: Path) -> str:
    """Relative to the working directory when it lies below it."""
    relative = os.path.relpath(path)
    return str(path) if relative.startswith("..") else relative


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


def describe_change(shift: Shift) -> str:
    """As in "latency at 4 KiB: 1.2 -> 1.5 us, +25% (+18% to +33%)"."""
    where = "" if shift.size is None else f" at {_bytes(shift.size)}"
    text = f"{shift.name}{where}: {_typical(shift.before)} -> {_typical(shift.after)} {shift.unit}"
    text = text.rstrip()
    if shift.change is not None:
        text += f", {_percent(shift.change)}"
    if shift.low is not None and shift.high is not None:
        text += f" ({_percent(shift.low)} to {_percent(shift.high)})"
    return f"{text}, {NOT_ENOUGH}" if shift.verdict == "unknown" else text


def change_lines(case: Case) -> list[str]:
    """A line for each measurement that is worse, then for each that is better."""
    return [
        f"{verdict}: {describe_change(shift)}"
        for verdict in ("worse", "better")
        for shift in case.shifts
        if shift.verdict == verdict
    ]


def changes_without_failure(suites: Sequence[Suite]) -> Iterator[tuple[Suite, Case, str]]:
    """Those of cases that did not fail, which no list of failures has."""
    for suite in (suite for suite in suites if suite.kind == COMPARISON):
        for case in (case for case in suite.cases if not case.outcome.bad):
            yield from ((suite, case, line) for line in change_lines(case))


def undecided_notes(suites: Sequence[Suite]) -> Iterator[tuple[Suite, str]]:
    for suite in (suite for suite in suites if suite.kind == COMPARISON):
        verdicts = [shift.verdict for case in suite.cases for shift in case.shifts]
        if unknown := verdicts.count("unknown"):
            yield suite, f"{NOT_ENOUGH} for {unknown} of {len(verdicts)} measurements"


RELEASE = "release"
"""The key in a report's state."""


def noted_version(report: Report) -> str:
    return str(report.state.get(RELEASE, {}).get("version", ""))


def release_title(report: Report) -> str:
    """Such as `Release 2.1.0`. Empty unless the report is that of a release."""
    return (
        title_for(noted_version(report)) if report.state.get(RELEASE, {}).get("is_release") else ""
    )


def title_for(version: str) -> str:
    return f"Release {version}".strip()
