"""The output directory: the stored results, and the files that are rendered from them."""

import os
import re
import threading
import time
from collections.abc import Callable
from pathlib import Path

from fabci.execution.files import discard_drafts, replace_atomically
from fabci.model.results import Report
from fabci.reports.ci_systems import ci_build, put_step_summary
from fabci.reports.coverage import COBERTURA, remove_outdated_cobertura
from fabci.reports.junit import DECLARATION, render_junit
from fabci.reports.markdown import render_markdown
from fabci.reports.recent_runs import RecentRuns, RecentRunsReader
from fabci.reports.summary import release_title
from fabci.reports.tap import render_tap
from fabci.results.report_file import INTERNAL_DIR, LOGS, RESULTS
from fabci.results.store import ResultStore
from fabci.results.verdict import Verdict, judge

JUNIT, HTML, MARKDOWN, TAP = "junit.xml", "report.html", "summary.md", "results.tap"
PAGES = (HTML, MARKDOWN, TAP)
"""The files that are rendered only once, when a task ends."""
_LATER_JUNIT = re.compile(r"junit-(\d+)\.xml")
SPLIT = "split"
"""The directory for the parts of logs that have been split."""
DETACHED = f"{INTERNAL_DIR}/pipeline.json"
"""The state of a pipeline whose jobs were left to run."""
FLEET = f"{INTERNAL_DIR}/fleet.json"
"""The EC2 instances. They are not in results.json, because they outlast a fresh report."""


def own_files(directory: Path) -> set[Path]:
    """Return the paths that fabci writes in an output directory."""
    names = (RESULTS, LOGS, SPLIT, INTERNAL_DIR, JUNIT, COBERTURA, *PAGES)
    return {*(directory / name for name in names), *_later_junit_files(directory)}


class OutputDirectory(ResultStore):
    """A result store that also keeps the rendered reports in step with its results.

    While a task runs, the only rendered file is a junit.xml that says it has not finished.
    """

    def __init__(self, path: Path, recent_runs: RecentRunsReader = lambda _: {}) -> None:
        """`recent_runs` gives the earlier runs that report.html shows."""
        super().__init__(path, ci_build(os.environ))
        self._recent_runs = recent_runs
        self._rendering = Throttle(self._lock)

    def unpublish(self) -> None:
        """Remove the rendered files, so that none of them says "passed" if fabci is now killed."""
        _remove_rendered_files(self.path)

    def write_junit(self) -> None:
        self._rendering.now(self._write_junit)

    def publish(self, *, tap: bool = False, to_ci: bool = True) -> None:
        """Render every report."""
        with self._file.locked():
            self._rendering.cancel()
            if self.has_journal:
                with self.editing():
                    pass
            report, verdict = self._report_and_verdict()
            _write_junit_files(self.path, verdict)
            remove_outdated_cobertura(self.path, verdict.suites)
            _write_pages(self.path, report, verdict, self._recent_runs(verdict.suites), tap=tap)
            if to_ci:
                put_step_summary(os.environ, self.path / MARKDOWN)

    def _report_and_verdict(self) -> tuple[Report, Verdict]:
        """Return the report, and a verdict in which the calling task counts as unfinished.

        `verdict` ignores that task, but the files must not show a pass if it is then killed.
        """
        report = self._stored()
        return report, judge(report.suites, report.plan)

    def _write_junit(self) -> None:
        with self._file.locked():
            _write_junit_files(self.path, self._report_and_verdict()[1])

    def _changes_were_written(self, *, is_small: bool) -> None:
        if is_small:
            self._rendering.soon(self._write_junit)

    def _report_is_outdated(self) -> None:
        self.unpublish()


def _write_junit_files(directory: Path, verdict: Verdict) -> None:
    """Write junit.xml, junit-2.xml and so on, and remove those that are no longer needed."""
    files = 0
    for pieces in render_junit(verdict):
        files += 1
        replace_atomically(directory / (JUNIT if files == 1 else f"junit-{files}.xml"), pieces)
        pieces.clear()  # so that only one file at a time is in memory
    for path, number in _later_junit_files(directory).items():
        if number > files:
            _remove_if_ours(path)


def _later_junit_files(directory: Path) -> dict[Path, int]:
    """Return the JUnit files that follow junit.xml, each with its number."""
    named = ((path, _LATER_JUNIT.fullmatch(path.name)) for path in directory.glob("junit-*.xml"))
    return {path: int(found[1]) for path, found in named if found}


def _write_pages(
    directory: Path, report: Report, verdict: Verdict, recent: RecentRuns, *, tap: bool
) -> None:
    """Write report.html, summary.md and, with `tap`, results.tap."""
    from fabci.reports.html import render_html

    release = release_title(report)
    replace_atomically(directory / HTML, render_html(verdict, report.ci_build, release, recent))
    replace_atomically(directory / MARKDOWN, render_markdown(verdict, release).encode())
    if tap:
        replace_atomically(directory / TAP, (line.encode() for line in render_tap(verdict)))


def _remove_rendered_files(directory: Path) -> None:
    """Remove every rendered file, and any temporary file left from writing one."""
    for name in (JUNIT, *PAGES):
        (directory / name).unlink(missing_ok=True)
    for path in _later_junit_files(directory):
        _remove_if_ours(path)
    for pattern in ("junit*.xml", *PAGES):
        discard_drafts(directory / pattern)


def _remove_if_ours(path: Path) -> None:
    """Remove a JUnit file only if fabci wrote it, as the user's tools may use such a name."""
    with path.open("rb") as file:
        if file.read(len(DECLARATION)) == DECLARATION:
            path.unlink()


_TIME_FRACTION = 0.02
"""The largest fraction of a run's time that throttled work may take."""


class Throttle:
    """Limits how often a file is rewritten, so that keeping it current does not slow a run."""

    def __init__(self, lock: threading.RLock) -> None:
        self._lock = lock
        self._cost = 0.0
        self._due = 0.0
        self._timer: threading.Timer | None = None

    def soon(self, work: Callable[[], None]) -> None:
        """Do the work now, or later if it was recently costly. It replaces any waiting work."""
        with self._lock:
            if (wait := self._due - time.monotonic()) <= 0:
                self.now(work)
                return
            self.cancel()
            self._timer = threading.Timer(wait, self._run_postponed, [work])
            self._timer.daemon = True
            self._timer.start()

    def now(self, work: Callable[[], None]) -> None:
        with self._lock:
            self.cancel()
            started = time.monotonic()
            work()
            self._cost = time.monotonic() - started
            self._due = started + self._cost / _TIME_FRACTION

    def cancel(self) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            self._timer = None

    def _run_postponed(self, work: Callable[[], None]) -> None:
        with self._lock:
            if self._timer is not threading.current_thread():
                return  # replaced while it waited for the lock
            try:
                self.now(work)
            except Exception:
                self._due = 0.0  # the next caller gets the same error, and can report it
