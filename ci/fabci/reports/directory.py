"""The output directory: the stored results, and the reports that are rendered from them."""

import os
from pathlib import Path

from fabci.model.results import Report
from fabci.reports import rendered
from fabci.reports.ci_systems import ci_build, put_step_summary
from fabci.reports.throttle import Throttle
from fabci.results.store import LOCKS, LOGS, RESULTS, ResultStore
from fabci.results.verdict import Verdict, judge

SPLIT = "split"
DETACHED = f"{LOCKS}/pipeline.json"
"""The state of a pipeline whose jobs were left to run."""
FLEET = f"{LOCKS}/fleet.json"
"""Apart from results.json, because instances outlast a fresh report."""


def own_files(directory: Path) -> set[Path]:
    """What fabci writes into an output directory."""
    names = (RESULTS, LOGS, SPLIT, LOCKS, rendered.JUNIT, *rendered.PAGES)
    return {*(directory / name for name in names), *rendered.later_junit_files(directory)}


class OutputDirectory(ResultStore):
    """While a task runs, the only rendered file is a junit.xml that says it has not finished."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, ci_build(os.environ))
        self._rendering = Throttle(self._lock)

    def unpublish(self) -> None:
        """Remove the rendered files, so that none of them says "passed" if fabci is now killed."""
        rendered.remove_all(self.path)

    def write_junit(self) -> None:
        self._rendering.now(self._write_junit)

    def publish(self, *, tap: bool = False, to_ci: bool = True) -> None:
        """Render every report."""
        with self._locked():
            self._rendering.cancel()
            if self.has_journal:
                with self.editing():
                    pass
            report, verdict = self._judged()
            rendered.write_junit(self.path, verdict)
            rendered.write_pages(self.path, report, verdict, tap=tap)
            if to_ci:
                put_step_summary(os.environ, self.path / rendered.MARKDOWN)

    def _judged(self) -> tuple[Report, Verdict]:
        """Unlike `verdict`, this counts the task that asks: the files may outlast it."""
        report = self._stored()
        return report, judge(report.suites, report.plan)

    def _write_junit(self) -> None:
        with self._locked():
            rendered.write_junit(self.path, self._judged()[1])

    def _changes_were_written(self, *, is_small: bool) -> None:
        if is_small:
            self._rendering.soon(self._write_junit)

    def _report_is_outdated(self) -> None:
        self.unpublish()
