"""Shows what the task `coverage` has recorded: on the terminal, in summary.md and in HTML."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path

from fabci.model.results import COMPARISON, Case, Suite
from fabci.model.text import printable
from fabci.results.coverage_data import SUITE

COBERTURA = "coverage.xml"
WRITTEN_BY_FABCI = b"\n<!-- written by fabci -->\n"
"""The end of coverage.xml. Other tools use that name too."""
_MOST_LINES_IN_MARKDOWN = 100


def _cases(suites: Sequence[Suite]) -> list[Case]:
    ours = (s for s in suites if s.kind == COMPARISON and s.name.rpartition("/")[2] == SUITE)
    return [case for suite in ours for case in suite.cases]


def _parts(cases: Iterable[Case]) -> Iterator[tuple[str, str, list[str]]]:
    """Yield the title, the finding and the listing of each case."""
    for case in cases:
        listing = printable("\n".join(output.excerpt for output in case.outputs))
        yield case.name.capitalize(), printable(case.reason), listing.splitlines()


def coverage_text(cases: Iterable[Case]) -> Iterator[str]:
    """Yield the cases that have not failed. A task's summary shows the others."""
    for title, finding, listing in _parts(case for case in cases if not case.outcome.bad):
        yield f"{title}: {finding}"
        yield from (f"    {line}" for line in listing)


def coverage_markdown(suites: Sequence[Suite]) -> list[str]:
    """Return a section for summary.md. It is all one block of code, in which text stays text."""
    lines = []
    for title, finding, listing in _parts(_cases(suites)):
        lines += [
            f"{title}: {finding}",
            *(f"    {one}" for one in listing[:_MOST_LINES_IN_MARKDOWN]),
        ]
        lines += ["    report.html has more."] if listing[_MOST_LINES_IN_MARKDOWN:] else []
    fence = "```" + max(re.findall("`+", "\n".join(lines)), key=len, default="")
    return ["", "### Coverage", "", f"{fence}text", *lines, fence] if lines else []


def coverage_html(suites: Sequence[Suite]) -> str:
    """Return a section for report.html, which needs no script."""
    parts = []
    for title, finding, listing in _parts(_cases(suites)):
        parts.append(f"<p><strong>{escape(title)}:</strong> {escape(finding)}</p>")
        parts += ["<pre>" + escape("\n".join(listing)) + "</pre>"] if listing else []
    return f'<section id="coverage"><h2>Coverage</h2>{"".join(parts)}</section>' if parts else ""


def remove_outdated_cobertura(directory: Path, suites: Sequence[Suite]) -> None:
    """Remove fabci's coverage.xml once the report no longer holds the coverage that it shows."""
    path = directory / COBERTURA
    if path.is_file() and path.stat().st_size > len(WRITTEN_BY_FABCI) and not _cases(suites):
        with path.open("rb") as file:
            file.seek(-len(WRITTEN_BY_FABCI), os.SEEK_END)
            if file.read() == WRITTEN_BY_FABCI:
                path.unlink()
