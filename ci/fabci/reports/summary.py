"""Results as plain text: the summary that ends a task, and the pieces that other reports share.

Those pieces are the lines for cases and totals, the details of a case, the changes of its
measurements, and the title of a release.
"""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

from msgspec.structs import replace

from fabci.model.results import (
    COMPARISON,
    Case,
    MetricChange,
    Outcome,
    Report,
    SourceLocation,
    Suite,
    Tally,
    bad_cases,
    tally,
)
from fabci.model.text import prefix_lines
from fabci.reports.ci_systems import MOST_ANNOTATIONS, Level
from fabci.reports.counts import count_by_role, describe
from fabci.reports.failures import Failure, Rank, cases_in, group_failures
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
_MOST_FAILURES, _MOST_NAMES = 100, 20


def summary(verdict: Verdict, out: Path, *, verbose: bool = False) -> Iterator[str]:
    """Yield the lines that end a task: each different failure in full, and then the totals.

    `verbose` lists every case, and shows every failed one in full, however many there are.
    """
    suites = verdict.suites
    for suite in suites if verbose else ():
        yield f"== {suite.name}"
        yield from map(case_line, suite.cases)
    if verbose:
        for suite, case in bad_cases(sorted(suites, key=lambda suite: suite.of_jobs)):
            yield _heading(suite, case)
            yield prefix_lines(f"{case.reason}\n{case_details(case, out)}".rstrip(), "  ")
    else:
        shown = group_failures(suites)[:_MOST_FAILURES]
        for failure in shown:
            yield _heading(failure.suite, failure.case)
            yield prefix_lines(f"{failure.case.reason}\n{_details(failure, out)}".rstrip(), "  ")
        if more := verdict.counts.bad - cases_in(shown):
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


def _heading(suite: Suite, case: Case) -> str:
    return f"\n{LABELS[case.outcome]} {suite.name}: {case.name}"


def _details(failure: Failure, out: Path) -> str:
    return "\n".join(filter(None, [same_failure(failure), failure_details(failure, out)]))


def same_failure(failure: Failure, most: int = _MOST_NAMES) -> str:
    """Return lines that name the tests and cells of a group, or "" if it has just one case."""
    if len(failure.members) == 1:
        return ""
    return "\n  ".join([f"the same in {failure.extent}", *failure.listing(most)])


def failure_details(failure: Failure, out: Path | None = None) -> str:
    """Return the details of a group's first case, with only the end of a wrapper's output."""
    case = failure.case
    if failure.rank is Rank.WRAPPER:
        ends = [replace(one, excerpt=one.excerpt.rpartition("\n")[2]) for one in case.outputs]
        case = replace(case, outputs=ends)
    return case_details(case, out)


def case_line(case: Case) -> str:
    passed = case.outcome is Outcome.PASSED
    label = FLAKY if case.flaky and passed else LABELS[case.outcome]
    line = f"{label:<5} {format_duration(case.duration):>6}  {case.name}"
    notes = remarks(case) if passed else [case.reason]
    return f"{line}: {'; '.join(map(first_line, notes))}" if notes else line


def first_line(text: str, longest: int = 160) -> str:
    return text.partition("\n")[0][:longest]


def problems(verdict: Verdict) -> Iterator[tuple[Level, str, str, SourceLocation | None]]:
    """Yield the level, title, message and line of each annotation for the CI system."""
    suites, bad = verdict.suites, verdict.counts.bad
    failures = group_failures(suites)
    if len(failures) > MOST_ANNOTATIONS or cases_in(failures) < bad:
        del failures[MOST_ANNOTATIONS - 1 :]
    for failure in failures:
        case = failure.case
        lines = [case.reason, same_failure(failure, _MOST_NAMES // 2)]
        lines += [f"reproduce: {case.reproduce}"] if case.reproduce else []
        message = "\n".join(filter(None, lines))
        yield "error", f"{failure.suite.name}: {case.name}", message, case.location
    if more := bad - cases_in(failures):
        yield "error", "fabci", f"{more} more cases failed", None
    elif verdict.status is Status.NO_TEST_PASSED:
        yield "error", "fabci", verdict_line(verdict), None
    warnings = itertools.chain(
        ((s, c, f"flaky: {note}") for s, c, note in flaky_cases(suites) if not c.outcome.bad),
        known_failures(suites),
    )
    for suite, case, note in itertools.islice(warnings, MOST_ANNOTATIONS):
        yield "warning", f"{suite.name}: {case.name}", note, case.location


def known_failures(suites: Sequence[Suite]) -> Iterator[tuple[Suite, Case, str]]:
    """Yield the known failures with a note. Passes come first, since long lists are cut."""
    listed = [suite for suite in suites if tally(suite.cases).known_failures]
    for passed, suite in itertools.product((True, False), listed):
        for case in (case for case in suite.cases if case.known_failure):
            if (case.outcome is Outcome.PASSED) == passed:
                yield suite, case, NOW_PASSES if passed else case.reason


def flaky_cases(suites: Sequence[Suite]) -> Iterator[tuple[Suite, Case, str]]:
    """Yield the flaky cases, each with a note on how its earlier attempts failed."""
    for suite in (suite for suite in suites if tally(suite.cases).flaky):
        for case in (case for case in suite.cases if case.flaky):
            reasons = dict.fromkeys(first_line(one.reason) for one in case.earlier if one.reason)
            note = f"passed on attempt {len(case.earlier) + 1}, after: {'; '.join(reasons)}"
            yield suite, case, note if reasons else first_line(case.reason) or "failed, then passed"


def verdict_line(verdict: Verdict) -> str:
    """Return the verdict and the totals. Those of tests, builds and jobs are given apart."""
    by_role = count_by_role(verdict.suites)
    if len(by_role) < 2:
        return f"{_VERDICTS[verdict.status]}: {totals(verdict.counts)}"
    return f"{_VERDICTS[verdict.status]}: {'; '.join(itertools.starmap(describe, by_role.items()))}"


def totals(counts: Tally) -> str:
    parts = [f"{counts.passed} passed", f"{counts.failed} failed"]
    if counts.flaky and not counts.failed:
        parts[0] += f" ({counts.flaky} flaky)"
    if counts.errors:
        parts.append(f"{counts.errors} error{'s' if counts.errors > 1 else ''}")
    if counts.skipped:
        parts.append(f"{counts.skipped} skipped")
    # The settings can count flaky cases as failures, so with failures they are listed apart.
    return ", ".join(parts) + (f"; {counts.flaky} flaky" if counts.flaky and counts.failed else "")


def elapsed(suite: Suite) -> float:
    """Return a suite's wall time, or the sum of its durations if its cases have no times."""
    counts = tally(suite.cases)
    return counts.ended - suite.started if counts.ended > suite.started else counts.seconds


def format_duration(duration: float) -> str:
    if duration < 100:
        return f"{duration:.1f}s"
    minutes, rest = divmod(round(duration), 60)
    return f"{minutes}m{rest:02}s"


NOW_PASSES = "passed, but is listed as a known failure"


def remarks(case: Case) -> list[str]:
    """Return the notes on a pass that needs attention: it is flaky, or a known failure."""
    if case.outcome is not Outcome.PASSED:
        return []
    flaky = [case.reason or "flaky"] if case.flaky else []
    return flaky + ([NOW_PASSES] if case.known_failure else [])


def case_details(case: Case, out: Path | None = None, *, brief_attempts: bool = False) -> str:
    """Return a case's attempts, commands, output and reproduce line, as text reports show them.

    With `out`, log paths are relative to the working directory and not to the output directory. A
    flaky case's failures are in its earlier attempts, so their output is shown too, unless
    `brief_attempts` is set.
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
    if case.hosts and case.outcome.bad:
        lines.append(f"ran on: {', '.join(case.hosts)}")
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
    """Return a path relative to the working directory if it lies below that, else as it is."""
    relative = os.path.relpath(path)
    return str(path) if relative.startswith("..") else relative


NOT_ENOUGH = "not enough data"


def _format_size(size: int) -> str:
    for unit, factor in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= factor and not size * 4 % factor:
            return f"{size / factor:g} {unit}"
    return f"{size} B"


def _format_median(values: Sequence[float]) -> str:
    if not values:
        return "nothing"
    value = median(values)
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _format_percent(share: float) -> str:
    return f"{share:+.1%}" if abs(share) < 0.0995 else f"{share:+.0%}"


def describe_change(change: MetricChange) -> str:
    """Return text such as "latency at 4 KiB: 1.2 -> 1.5 us, +25% (+18% to +33%)"."""
    where = "" if change.size is None else f" at {_format_size(change.size)}"
    before, after = _format_median(change.before), _format_median(change.after)
    text = f"{change.name}{where}: {before} -> {after} {change.unit}".rstrip()
    if change.change is not None:
        text += f", {_format_percent(change.change)}"
    if change.low is not None and change.high is not None:
        text += f" ({_format_percent(change.low)} to {_format_percent(change.high)})"
    return f"{text}, {NOT_ENOUGH}" if change.verdict == "unknown" else text


def change_lines(case: Case) -> list[str]:
    """Return a line for each measurement that is worse, and then for each that is better."""
    return [
        f"{verdict}: {describe_change(change)}"
        for verdict in ("worse", "better")
        for change in case.shifts
        if change.verdict == verdict
    ]


def changes_without_failure(suites: Sequence[Suite]) -> Iterator[tuple[Suite, Case, str]]:
    """Yield the changed measurements of the cases that did not fail, and so are not listed."""
    for suite in (suite for suite in suites if suite.kind == COMPARISON):
        for case in (case for case in suite.cases if not case.outcome.bad):
            yield from ((suite, case, line) for line in change_lines(case))


def undecided_notes(suites: Sequence[Suite]) -> Iterator[tuple[Suite, str]]:
    """Yield a note for each comparison that has too little data for some of its measurements."""
    for suite in (suite for suite in suites if suite.kind == COMPARISON):
        verdicts = [change.verdict for case in suite.cases for change in case.shifts]
        if unknown := verdicts.count("unknown"):
            yield suite, f"{NOT_ENOUGH} for {unknown} of {len(verdicts)} measurements"


RELEASE = "release"
"""The key under which a pipeline step notes the version in a report's state."""


def stored_version(report: Report) -> str:
    return str(report.state.get(RELEASE, {}).get("version", ""))


def release_title(report: Report) -> str:
    """Return a title such as `Release 2.1.0`, or "" unless the report is that of a release."""
    return (
        release_title_for(stored_version(report))
        if report.state.get(RELEASE, {}).get("is_release")
        else ""
    )


def release_title_for(version: str) -> str:
    return f"Release {version}".strip()
