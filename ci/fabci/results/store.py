"""The report of an output directory, as the tasks that share it read and change it.

This module decides whose report it is: a new CI build starts a fresh one, and never one that is in
use. `report_file` keeps it on disk.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from fabci.execution.files import file_name, remove_tree
from fabci.execution.locks import FileLock
from fabci.model.errors import UsageError
from fabci.model.results import (
    Plan,
    PlannedTask,
    Report,
    Suite,
    TaskState,
    tally_all,
)
from fabci.results import journal
from fabci.results.directory_users import DirectoryUsers
from fabci.results.file_format import DamagedReport, Spool
from fabci.results.journal import JournalRecord, LoadedReport, PutSuite, RemoveSuite
from fabci.results.plan import (
    tasks_that_passed_nothing,
    with_missing_results,
)
from fabci.results.report_file import INTERNAL_DIR, LOGS, RESULTS, ReportFile, decode_and_upgrade
from fabci.results.verdict import Verdict, judge

_LONGEST_WAIT = 0.5
"""Seconds for which changes that come in bulk are collected before they are written."""


def load_report(path: Path) -> Report:
    """Read another run's results.json, or its directory, with an error for all that is missing."""
    if path.is_dir() or path.name == RESULTS:
        directory = path if path.is_dir() else path.parent
        (directory / RESULTS).stat()  # an absent report is an error here, and not an empty one
        report = ResultStore(directory)._stored()
    else:
        report = decode_and_upgrade(path)
    shown = with_missing_results(report.suites, report.plan)
    # Missing shards are for the reader to judge, as it may merge this report with others.
    failed = [] if tally_all(shown).bad else tasks_that_passed_nothing(report.plan)
    return replace(report, suites=shown + failed)


class ResultStore:
    """The report in an output directory. Each change is made under a lock, on the latest state.

    `ci_build` identifies the CI build that this process belongs to. It is empty outside CI.
    """

    def __init__(self, path: Path, ci_build: str = "") -> None:
        self.path, self.ci_build = path, ci_build
        self.ignored_tasks: set[str] = set()
        """The ids of the calling task and its group. Their results do not count as missing."""
        self._users = DirectoryUsers(path / INTERNAL_DIR)
        self._running: set[str] = set()
        """The ids of the tasks that were started through this object, and have not ended."""
        self._file = ReportFile(path, ci_build, self._running)
        self._lock = self._file.thread_lock
        self._waiting: list[JournalRecord] = []
        self._timer: threading.Timer | None = None

    @property
    def lost(self) -> Suite | None:
        """The error that was recorded if the report was deleted under a running task."""
        return self._file.lost

    @property
    def exists(self) -> bool:
        return (self.path / RESULTS).exists()

    @property
    def is_of_another_build(self) -> bool:
        with self._lock:
            return self.exists and self._is_stale(self._file.current().head)

    @property
    def is_left_from_an_earlier_build(self) -> bool:
        """True if this CI build is new here, and the report is damaged or a finished build's."""
        if not self._is_new_build() or not self.exists:
            return False
        with self._file.locked(), contextlib.suppress(DamagedReport):
            return self.is_of_another_build and not self._users.others_are_running()
        return True

    @property
    def has_journal(self) -> bool:
        """True if the journal has changes that results.json lacks, as in a live or killed run."""
        with self._lock:
            self._stored()
            return self._file.has_journal and not self.is_of_another_build

    @functools.cached_property
    def spool(self) -> Spool:
        self.create()
        return Spool(self.path / INTERNAL_DIR)

    def logs_of(self, suite_name: str) -> Path:
        return self.path / LOGS / file_name(suite_name)

    def create(self) -> None:
        """Create the output directory, unless it exists."""
        self._file.create_directory()

    def read(self, *, of_any_build: bool = False) -> Report:
        """Return the report, with an error for everything that was planned and has no result.

        Another CI build's report is read as empty, unless `of_any_build` is set.
        """
        report = self._stored(of_any_build=of_any_build)
        return replace(
            report, suites=with_missing_results(report.suites, report.plan, self.ignored_tasks)
        )

    def verdict(self) -> Verdict:
        report = self._stored()
        return judge(report.suites, report.plan, ignoring=self.ignored_tasks)

    def has_planned(self, group: str) -> bool:
        """Return True if the plan holds a task of this chain or Nox run."""
        try:
            return any(task.group == group for task in self._stored().plan.tasks)
        except UsageError:  # the task that tries to start will say what is wrong with the report
            return False

    def earlier_runs(self, name: str) -> list[Suite]:
        """Return the stored suite of this name, and any `name #2` and so on that is not running."""
        with self._lock:
            if any(journal.suite_of(record).startswith(name) for record in self._waiting):
                self.flush()
            contents = self._file.current()
            numbered = [one for one in contents.suites if one.startswith(f"{name} #")]
            names = [name, *(one for one in numbered if not self.is_running(one))]
            suites = [contents.suites[one] for one in names if one in contents.suites]
            planned = contents.head.plan.suites
            plan = Plan(suites={s.name: planned[s.name] for s in suites if s.name in planned})
            return with_missing_results(suites, plan)

    @contextlib.contextmanager
    def claim(self, name: str) -> Iterator[str]:
        """Lock a suite's name and yield it. If another task holds it, yield `name #2` and so on."""
        self.create()
        for attempt in itertools.count(1):
            candidate = name if attempt == 1 else f"{name} #{attempt}"
            with self._suite_lock(candidate) as lock:
                if lock.acquire(wait=False):
                    yield candidate
                    return

    def refuse_if_in_use(self) -> None:
        with self._file.locked():
            self._refuse_if_in_use("another fabci")

    def is_running(self, suite_name: str) -> bool:
        with self._suite_lock(suite_name) as lock:
            return not lock.acquire(wait=False)

    def record(self, *records: JournalRecord, may_wait: bool = False) -> None:
        """Store changes. With `may_wait`, they are written a moment later, in one batch."""
        with self._lock:
            for record in records:
                if not (self._waiting and journal.extend(self._waiting[-1], record)):
                    self._waiting.append(record)
            if not may_wait:
                self.flush()
            elif not self._timer:
                self._timer = threading.Timer(_LONGEST_WAIT, self._flush_later)
                self._timer.daemon = True
                self._timer.start()

    def save(
        self, *suites: Suite, in_place_of: Collection[str] = (), may_wait: bool = False
    ) -> None:
        """Store suites that have ended, in the place of any of the same name, in one step."""
        changes: list[JournalRecord] = list(map(RemoveSuite, in_place_of))
        task = next(iter(self._running), "")
        changes += [PutSuite(suite, journal.finished(suite, task)) for suite in suites]
        self.record(*changes, may_wait=may_wait)

    def remove(self, names: Collection[str]) -> None:
        """Take suites out of the report. Their logs stay."""
        self.save(in_place_of=[one.name for one in self._stored().suites if one.name in names])

    def remember(self, key: str, value: Any) -> None:
        """Store a value in the report's state, for later tasks to read."""
        with self.editing() as report:
            report.state[key] = value

    def reset(self) -> None:
        """Start a fresh report."""
        with self._file.locked():
            self._start_afresh()
            self._file.rewrite()

    def remove_if_unused(self, *, whole: bool) -> bool:
        """Remove the report if it is empty, and its directory if `whole`. Return True if it was."""
        with self._file.locked():
            report = self._stored()
            if report.suites or report.state or report.plan.tasks:
                return False
            self._report_is_outdated()
            (self.path / RESULTS).unlink()
            if whole:
                remove_tree(self.path)
            return True

    def continue_in_this_build(self) -> None:
        """Let this CI build continue the report, even if another build wrote it."""
        with self._file.locked():
            if self._is_stale(head := self._file.current().head):
                self._refuse_if_in_use(f"the build {head.ci_build or 'of a user'}")
                self._users.record_handover(head.ci_build, self.ci_build)
                head.ci_build = self.ci_build
                paths = self._take_unstored_tasks(head.plan, of_any_build=True)
                self._file.rewrite()
                for path in paths:
                    path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def editing(self) -> Iterator[Report]:
        """Yield the report so that its state or plan can be changed, then rewrite results.json."""
        with self._file.locked():
            self.flush()
            contents = self._report_to_change()
            paths = self._take_unstored_tasks(contents.head.plan)
            yield contents.head
            self._file.rewrite()
            for path in paths:
                path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def starting(self, task: PlannedTask) -> Iterator[Plan]:
        """Edit the plan to add a task, which then counts as running here until `leave`."""
        try:
            with self.editing() as report:
                self._users.enter(task.id)
                self._running.add(task.id)
                yield report.plan
        except OSError:
            self.leave(task)
            self._file.discard_loaded()  # it holds the task, which results.json does not
            self._users.mark_unstored(task, self.ci_build)
            with contextlib.suppress(OSError):
                self._report_is_outdated()
            raise
        self._file.reserve_disk_space()

    def leave(self, task: PlannedTask) -> None:
        self._running.discard(task.id)
        self._users.leave(task.id)

    def flush(self) -> None:
        """Write the changes that were allowed to wait."""
        with self._lock:
            if not self._waiting:
                return
            if self._timer:
                self._timer.cancel()
            self._timer = None
            with self._file.locked():
                contents = self._report_to_change()
                records, self._waiting = self._waiting, []
                for record in records:
                    contents.apply(record)
                self._file.write_changes(records)
                self._changes_were_written(is_small=self._file.is_small)

    def _changes_were_written(self, *, is_small: bool) -> None:
        """Let a subclass update the reports that it renders from results.json."""

    def _report_is_outdated(self) -> None:
        """Let a subclass remove its rendered reports, which no longer show the results."""

    def _flush_later(self) -> None:
        # The task's next change gets the same error, and can report it.
        with contextlib.suppress(OSError, UsageError):
            self.flush()

    def _stored(self, *, of_any_build: bool = False) -> Report:
        """Return the report as it is stored, without errors for the results that are missing."""
        with self._lock:
            self.flush()
            try:
                report = self._file.current().report()
            except DamagedReport:
                if of_any_build or not self._is_new_build():
                    raise
                report = Report()
            if self._is_stale(report) and not of_any_build:
                report = Report(ci_build=self.ci_build)
            report.plan = replace(report.plan, tasks=list(report.plan.tasks))
            self._take_unstored_tasks(report.plan, of_any_build=of_any_build)
            return report

    def _take_unstored_tasks(self, plan: Plan, *, of_any_build: bool = False) -> list[Path]:
        """Add the tasks that exist only as marker files to `plan`, and return those files."""
        found = self._users.unstored_tasks("" if of_any_build else self.ci_build)
        known = {task.id for task in plan.tasks}
        plan.tasks += [task for task in found.values() if task and task.id not in known]
        return list(found)

    def _report_to_change(self) -> LoadedReport:
        """Return the report to change, which is a fresh one if this CI build is new here.

        Raise UsageError if another build has replaced this build's report.
        """
        try:
            if not self._is_stale((contents := self._file.current()).head) or self._running:
                if self.ci_build and not self._file.is_on_disk:
                    self._users.record_handover("", self.ci_build)
                return contents
        except DamagedReport:
            if not self._is_new_build():
                raise
        else:
            if self._users.was_used_by(self.ci_build):
                raise UsageError(
                    f"the results of this build in {self.path} have been replaced by those of "
                    f"{contents.head.ci_build or 'another run'}. Give each build its own --out, "
                    "or start again with `new-report`"
                )
        return self._start_afresh()

    def _start_afresh(self) -> LoadedReport:
        """Remove the report and its logs, and return an empty one. A damaged file is set aside."""
        try:
            old, is_damaged = self._file.current(), False
        except DamagedReport:
            old, is_damaged = LoadedReport(Report()), True
        self._refuse_if_in_use(old.head.ci_build or "another fabci")
        self._report_is_outdated()
        if is_damaged and self.exists and (self.path / RESULTS).stat().st_size:
            (self.path / RESULTS).replace(self.path / f"{RESULTS}.damaged")
        (self.path / RESULTS).unlink(missing_ok=True)  # even if there is no room for a new one
        for name in old.suites:  # only these, since logs/ may hold the user's own files
            remove_tree(self.logs_of(name))
        for path in self._users.unstored_tasks(""):
            path.unlink(missing_ok=True)
        own = [task for task in old.head.plan.tasks if task.id in self._users.own_tasks]
        own = [task for task in own if task.state is TaskState.RUNNING]
        plan = Plan(old.head.plan.id if self._users.own_tasks else "", own)
        fresh = self._file.start_with(Report(ci_build=self.ci_build, plan=plan))
        self._users.record_handover(old.head.ci_build, self.ci_build)
        return fresh

    def _refuse_if_in_use(self, by: str) -> None:
        if self._users.others_are_running():
            raise UsageError(
                f"{self.path} is in use by {by}, which is still running. "
                "Wait for it, or choose another --out"
            )

    def _is_stale(self, report: Report) -> bool:
        """Return True if this is a CI build, and it did not write the report."""
        return bool(self.ci_build) and report.ci_build != self.ci_build

    def _is_new_build(self) -> bool:
        return bool(self.ci_build) and not self._users.was_used_by(self.ci_build)

    def _suite_lock(self, name: str) -> FileLock:
        return FileLock(self.path / INTERNAL_DIR / f"suite-{file_name(name)}")
