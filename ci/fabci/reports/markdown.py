"""Render the summary as Markdown, for GitHub's step summary and for comments."""

import itertools
import re
from collections.abc import Iterator, Sequence

from fabci.model.results import Case, Suite, bad_cases, tally
from fabci.model.text import head_and_tail, printable
from fabci.reports.summary import (
    LABELS,
    case_details,
    changes_without_failure,
    elapsed,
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


def render_markdown(verdict: Verdict, release: str = "") -> str:
    suites = verdict.suites
    lines = [f"## {verdict_line(verdict)}", "", *([_code(release), ""] if release else [])]
    lines += _table(suites)
    for suite, case in itertools.islice(bad_cases(suites), _MOST_FAILURES):
        lines += _failure(suite, case)
    if (more := verdict.counts.bad - _MOST_FAILURES) > 0:
        lines += ["", f"{more} more cases failed. `report.html` shows them."]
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


def _table(suites: Sequence[Suite]) -> Iterator[str]:
    if not suites:
        return
    yield "| Suite | Passed | Failed | Errors | Skipped | Time |"
    yield "|---|--:|--:|--:|--:|--:|"
    failing_first = sorted(suites, key=lambda suite: not tally(suite.cases).bad)
    for suite in failing_first[:_MOST_SUITES]:
        counts = tally(suite.cases)
        bad = [f"**{count}**" if count else "0" for count in (counts.failed, counts.errors)]
        name = _code(suite.name.replace("|", "\N{BROKEN BAR}"))  # a bar ends a cell even in code
        cells = [name, counts.passed, *bad, counts.skipped, format_duration(elapsed(suite))]
        yield f"| {' | '.join(map(str, cells))} |"
    if len(suites) > _MOST_SUITES:
        yield f"\n{len(suites) - _MOST_SUITES} more suites are in `report.html`."


def _failure(suite: Suite, case: Case) -> list[str]:
    lines = ["", f"### {LABELS[case.outcome]} {_code(case.name)} in {_code(suite.name)}", ""]
    lines.append(_code(case.reason))
    rest_of_reason = case.reason if first_line(case.reason, 300) != case.reason else ""
    if details := printable(f"{rest_of_reason}\n{case_details(case)}").strip():
        details = head_and_tail(details, 0, _LONGEST_DETAILS, _LONGEST_DETAILS)
        fence = "``" + _backticks(details)
        lines += ["", "<details><summary>Output</summary>", "", f"{fence}text", details, fence]
        lines += ["", "</details>"]
    return lines


def _code(text: str) -> str:
    """Format one line as inline code, which alone is safe from markup, mentions and emoji."""
    line = first_line(printable(text), 300)
    return (
        f"{_backticks(line)} {line} {_backticks(line)}" if "`" in line or not line else f"`{line}`"
    )


def _backticks(text: str) -> str:
    """Return a run of backticks that is longer than any in the text."""
    return "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
