"""Render the summary as Markdown, for GitHub's step summary and for comments."""

import itertools
import re
from collections.abc import Iterator, Sequence

from fabci.model.results import Case, Suite, tally
from fabci.model.text import head_and_tail, printable
from fabci.reports.coverage import coverage_markdown
from fabci.reports.failures import Failure, cases_in, group_failures
from fabci.reports.grid import Grid
from fabci.reports.summary import (
    LABELS,
    changes_without_failure,
    elapsed,
    failure_details,
    first_line,
    flaky_cases,
    format_duration,
    known_failures,
    undecided_notes,
    verdict_line,
)
from fabci.results.verdict import Verdict

# Together these keep the text below the 1 MiB that GitHub takes.
_MOST_FAILURES, _MOST_SUITES, _LONGEST_DETAILS = 25, 200, 3000
_MOST_NAMES, _LONGEST_LISTING, _LARGEST_GRID = 20, 2000, 300
_SIGNS = {"failed": "✕", "error": "!", "skipped": "\N{EN DASH}", "flaky": "↻", "passed": "✓"}


def render_markdown(verdict: Verdict, release: str = "") -> str:
    suites = verdict.suites
    lines = [f"## {verdict_line(verdict)}", "", *([_code(release), ""] if release else [])]
    lines += _grid(Grid(suites))
    lines += _table(suites)
    shown = group_failures(suites)[:_MOST_FAILURES]
    for failure in shown:
        lines += _failure(failure)
    if more := verdict.counts.bad - cases_in(shown):
        lines += ["", f"{more} more cases failed. `report.html` shows them."]
    lines += coverage_markdown(suites)
    lines += _list("Flaky", flaky_cases(suites))
    lines += _list("Known failures", known_failures(suites))
    lines += _list("Measurements that changed", changes_without_failure(suites))
    for suite, note in itertools.islice(undecided_notes(suites), _MOST_FAILURES):
        lines += ["", f"{_code(suite.name)}: {note}."]
    return "\n".join(lines) + "\n"


def _list(title: str, found: Iterator[tuple[Suite, Case, str]]) -> list[str]:
    shown = itertools.islice(found, _MOST_FAILURES)
    lines = [f"- {_code(s.name)} {_code(c.name)}: {_code(note)}" for s, c, note in shown]
    if more := sum(1 for _ in found):
        lines.append(f"- {more} more are in `report.html`.")
    return ["", f"### {title}", "", *lines] if lines else []


def _grid(grid: Grid) -> Iterator[str]:
    """Yield the matrix as a table, unless it has only one cell, or too many to read."""
    if len(grid.cells) < 2 or len(grid.rows) * len(grid.headings) > _LARGEST_GRID:
        return
    yield f"| | {' | '.join(map(_in_table, grid.headings))} |"
    yield "|---" * (len(grid.headings) + 1) + "|"
    for name, cells in grid.rows:
        texts = [_in_table(name) if name else ""]
        for result in (grid.cells[cell] if cell else None for cell in cells):
            if result:
                mark = "**" if result.tone in ("failed", "error") else ""
                texts.append(f"{_SIGNS[result.tone]} {mark}{result.lines[0]}{mark}")
            else:
                texts.append("not run")
        yield f"| {' | '.join(texts)} |"
    yield ""


def _in_table(text: str) -> str:
    return _code(text.replace("|", "\N{BROKEN BAR}"))  # a bar ends a cell even in code


def _table(suites: Sequence[Suite]) -> Iterator[str]:
    if not suites:
        return
    yield "| Suite | Passed | Failed | Errors | Skipped | Time |"
    yield "|---|--:|--:|--:|--:|--:|"
    failing_first = sorted(suites, key=lambda suite: not tally(suite.cases).bad)
    for suite in failing_first[:_MOST_SUITES]:
        counts = tally(suite.cases)
        bad = [f"**{count}**" if count else "0" for count in (counts.failed, counts.errors)]
        name = _in_table(suite.name)
        cells = [name, counts.passed, *bad, counts.skipped, format_duration(elapsed(suite))]
        yield f"| {' | '.join(map(str, cells))} |"
    if len(suites) > _MOST_SUITES:
        yield f"\n{len(suites) - _MOST_SUITES} more suites are in `report.html`."


def _failure(failure: Failure) -> list[str]:
    suite, case = failure.suite, failure.case
    lines = ["", f"### {LABELS[case.outcome]} {_code(case.name)} in {_code(suite.name)}", ""]
    lines.append(_code(case.reason))
    if len(failure.members) > 1:
        listing = printable("\n".join(failure.listing(_MOST_NAMES)))
        listing = head_and_tail(listing, 0, _LONGEST_LISTING, _LONGEST_LISTING)
        lines += ["", f"The same in {failure.extent}.", "", *_block(listing)]
    rest_of_reason = case.reason if first_line(case.reason, 300) != case.reason else ""
    if details := printable(f"{rest_of_reason}\n{failure_details(failure)}").strip():
        details = head_and_tail(details, 0, _LONGEST_DETAILS, _LONGEST_DETAILS)
        lines += ["", "<details><summary>Output</summary>", "", *_block(details)]
        lines += ["", "</details>"]
    return lines


def _block(text: str) -> list[str]:
    fence = "``" + _backticks(text)
    return [f"{fence}text", text, fence]


def _code(text: str) -> str:
    """Format one line as inline code, which alone is safe from markup, mentions and emoji."""
    line = first_line(printable(text), 300)
    return (
        f"{_backticks(line)} {line} {_backticks(line)}" if "`" in line or not line else f"`{line}`"
    )


def _backticks(text: str) -> str:
    """Return a run of backticks that is longer than any in the text."""
    return "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
