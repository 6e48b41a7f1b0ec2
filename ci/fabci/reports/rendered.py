"""The files that are rendered from results.json."""

import re
from pathlib import Path

from fabci.execution.files import discard_drafts, replace_atomically
from fabci.model.results import Report
from fabci.reports.junit import DECLARATION, render_junit
from fabci.reports.markdown import render_markdown
from fabci.reports.summary import release_title
from fabci.reports.tap import render_tap
from fabci.results.verdict import Verdict

JUNIT, HTML, MARKDOWN, TAP = "junit.xml", "report.html", "summary.md", "results.tap"
PAGES = (HTML, MARKDOWN, TAP)
_LATER_JUNIT = re.compile(r"junit-(\d+)\.xml")


def write_junit(directory: Path, verdict: Verdict) -> None:
    files = 0
    for pieces in render_junit(verdict):
        files += 1
        replace_atomically(directory / (JUNIT if files == 1 else f"junit-{files}.xml"), pieces)
        pieces.clear()  # or two files' worth would be in memory
    for path, number in later_junit_files(directory).items():
        if number > files:
            _remove_if_ours(path)


def later_junit_files(directory: Path) -> dict[Path, int]:
    named = ((path, _LATER_JUNIT.fullmatch(path.name)) for path in directory.glob("junit-*.xml"))
    return {path: int(found[1]) for path, found in named if found}


def write_pages(directory: Path, report: Report, verdict: Verdict, *, tap: bool) -> None:
    """What is rendered once, when a task ends."""
    from fabci.reports.html import render_html

    release = release_title(report)
    replace_atomically(directory / HTML, render_html(verdict, report.ci_build, release))
    replace_atomically(directory / MARKDOWN, render_markdown(verdict, release).encode())
    if tap:
        replace_atomically(directory / TAP, (line.encode() for line in render_tap(verdict)))


def remove_all(directory: Path) -> None:
    """So that a task that is killed leaves no file that says an earlier run passed."""
    for name in (JUNIT, *PAGES):
        (directory / name).unlink(missing_ok=True)
    for path in later_junit_files(directory):
        _remove_if_ours(path)
    for pattern in ("junit*.xml", *PAGES):
        discard_drafts(directory / pattern)


def _remove_if_ours(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(DECLARATION)) == DECLARATION:
            path.unlink()
