"""Keeps a report on disk for any number of tasks at once.

results.json is always whole. Changes to a large report go to a journal, which is folded into
results.json when a task starts or ends, and each time that the report has tripled in size.
"""

import contextlib
import functools
import itertools
import os
import socket
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from fabci.execution.files import discard_drafts, file_name, remove_tree, replace_atomically
from fabci.execution.locks import FileLock, locked
from fabci.model.errors import UsageError, explain
from fabci.model.results import (
    WHOLE_SUITE,
    Plan,
    PlannedSuite,
    PlannedTask,
    Report,
    Suite,
    TaskState,
    tally_all,
)
from fabci.results import journal, migration
from fabci.results.disk_ballast import DiskBallast
from fabci.results.file_format import DamagedReport, Spool, decode_report, encode_report
from fabci.results.journal import Contents, Journal, PutSuite, Record, RemoveSuite
from fabci.results.owners import Owners
from fabci.results.plan import no_result, tasks_that_passed_nothing, with_gaps, without_gaps
from fabci.results.verdict import Verdict, judge

RESULTS, LOGS, LOCKS = "results.json", "logs", ".fabci"
_SMALL = 128 << 10
"""A report of up to this many bytes is rewritten at each change, and needs no journal."""
_GROWTH = 2
"""The journal is folded into results.json when it is this many times as large."""
_LONGEST_WAIT = 0.5
"""Seconds for which changes that come in bulk are collected before they are written."""


class _FileVersion(NamedTuple):
    start: bytes
    """The file's first bytes. They hold the journal's id, which changes at each write."""
    modified: int
    size: int


def load_report(path: Path) -> Report:
    """Read another run's results.json, or its directory, with an error for all that is missing."""
    if path.is_dir() or path.name == RESULTS:
        directory = path if path.is_dir() else path.parent
        (directory / RESULTS).stat()  # an absent report is an error here, and not an empty one
        report = ResultStore(directory)._stored()
    else:
        report = _decoded(path)
    shown = with_gaps(report.suites, report.plan)
    # Missing shards are for the reader to judge, as it may merge this report with others.
    failed = [] if tally_all(shown).bad else tasks_that_passed_nothing(report.plan)
    return replace(report, suites=shown + failed)


def _decoded(path: Path) -> Report:
    report = decode_report(path)
    if not report.plan.id:
        migration.add_plan(report)
    report.suites = without_gaps(report.suites, report.plan)
    return report


class ResultStore:
    """The report in an output directory. Each change is made under a lock, on the latest state."""

    def __init__(self, path: Path, ci_build: str = "") -> None:
        self.path, self.ci_build = path, ci_build
        self.lost: Suite | None = None
        """The error that was recorded if the report was deleted under a running task."""
        self.asking: set[str] = set()
        """The ids of the calling task and its group, which `read` and `verdict` do not wait for."""
        self._owners = Owners(path / LOCKS)
        self._lock, self._lock_depth = threading.RLock(), 0
        self._contents: Contents | None = None
        self._file: _FileVersion | None = None
        """The results.json that `_contents` is based on."""
        self._journal = Journal(path / LOCKS, "")
        self._is_unwritten = False
        """True if the next change has to rewrite results.json, and cannot go to the journal."""
        self._waiting: list[Record] = []
        self._timer: threading.Timer | None = None
        self._running: set[str] = set()
        self._ballast: DiskBallast | None = None

    @property
    def exists(self) -> bool:
        return (self.path / RESULTS).exists()

    @property
    def is_of_another_build(self) -> bool:
        with self._lock:
            return self.exists and self._is_stale(self._current().head)

    @property
    def is_left_from_an_earlier_build(self) -> bool:
        """True if this CI build is new here, and finds a damaged report or an ended build's."""
        if not self._is_new_build() or not self.exists:
            return False
        with self._locked(), contextlib.suppress(DamagedReport):
            return self.is_of_another_build and not self._owners.others_are_running()
        return True

    @property
    def has_journal(self) -> bool:
        """True if the journal has changes that results.json lacks, as in a live or killed run."""
        with self._lock:
            self._stored()
            return bool(self._journal.size) and not self.is_of_another_build

    @functools.cached_property
    def spool(self) -> Spool:
        self.create()
        return Spool(self.path / LOCKS)

    def logs_of(self, suite_name: str) -> Path:
        return self.path / LOGS / file_name(suite_name)

    def create(self) -> None:
        try:
            if not self.path.exists():
                self.path.mkdir(parents=True, exist_ok=True)
                (self.path / ".gitignore").write_text("*\n")
            (self.path / LOCKS).mkdir(exist_ok=True)
            (self.path / LOGS).mkdir(exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot use {self.path} for output: {explain(error)}") from None

    def read(self, *, of_any_build: bool = False) -> Report:
        """Return the report, with an error for everything that was planned and has no result.

        Another CI build's report is read as empty, unless `of_any_build` is set.
        """
        report = self._stored(of_any_build=of_any_build)
        return replace(report, suites=with_gaps(report.suites, report.plan, self.asking))

    def verdict(self) -> Verdict:
        report = self._stored()
        return judge(report.suites, report.plan, ignoring=self.asking)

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
            contents = self._current()
            twins = [one for one in contents.suites if one.startswith(f"{name} #")]
            names = [name, *(one for one in twins if not self.is_running(one))]
            suites = [contents.suites[one] for one in names if one in contents.suites]
            planned = contents.head.plan.suites
            plan = Plan(suites={s.name: planned[s.name] for s in suites if s.name in planned})
            return with_gaps(suites, plan)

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
        with self._locked():
            self._refuse_if_in_use("another fabci")

    def is_running(self, suite_name: str) -> bool:
        with self._suite_lock(suite_name) as lock:
            return not lock.acquire(wait=False)

    def record(self, *records: Record, may_wait: bool = False) -> None:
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
        changes: list[Record] = list(map(RemoveSuite, in_place_of))
        task = next(iter(self._running), "")
        changes += [PutSuite(suite, journal.finished(suite, task)) for suite in suites]
        self.record(*changes, may_wait=may_wait)

    def remove(self, names: Collection[str]) -> None:
        """Take suites out of the report. Their logs stay."""
        self.save(in_place_of=[one.name for one in self._stored().suites if one.name in names])

    def remember(self, key: str, value: Any) -> None:
        with self.editing() as report:
            report.state[key] = value

    def reset(self) -> None:
        """Start a fresh report."""
        with self._locked():
            self._start_afresh()
            self._write_results()

    def remove_if_unused(self, *, whole: bool) -> bool:
        """Remove the report if it is empty, and its directory if `whole`. Return True if it was."""
        with self._locked():
            report = self._stored()
            if report.suites or report.state or report.plan.tasks:
                return False
            self._report_is_outdated()
            (self.path / RESULTS).unlink()
            if whole:
                remove_tree(self.path)
            return True

    def carry_over(self) -> None:
        """Let this CI build continue the report, even if another build wrote it."""
        with self._locked():
            if self._is_stale(head := self._current().head):
                self._refuse_if_in_use(f"the build {head.ci_build or 'of a user'}")
                self._owners.hand_over(head.ci_build, self.ci_build)
                head.ci_build = self.ci_build
                self._write_results(of_any_build=True)

    @contextlib.contextmanager
    def editing(self) -> Iterator[Report]:
        """Yield the report so that its state or plan can be changed, then rewrite results.json."""
        with self._locked():
            self.flush()
            contents = self._current_of_this_build()
            paths = self._take_unstored_tasks(contents.head.plan)
            yield contents.head
            self._write_results()
            for path in paths:
                path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def starting(self, task: PlannedTask) -> Iterator[Plan]:
        """Edit the plan to add a task, which then counts as running here until `leave`."""
        try:
            with self.editing() as report:
                self._owners.enter(task.id)
                self._running.add(task.id)
                yield report.plan
        except OSError:
            self.leave(task)
            self._contents = None  # it holds the task, which results.json does not
            self._owners.mark_unstored(task, self.ci_build)
            with contextlib.suppress(OSError):
                self._report_is_outdated()
            raise
        self._ballast = self._ballast or DiskBallast(self.path / LOCKS)

    def leave(self, task: PlannedTask) -> None:
        self._running.discard(task.id)
        self._owners.leave(task.id)

    def flush(self) -> None:
        """Write the changes that were allowed to wait."""
        with self._lock:
            if not self._waiting:
                return
            if self._timer:
                self._timer.cancel()
            self._timer = None
            with self._locked():
                contents = self._current_of_this_build()
                records, self._waiting = self._waiting, []
                for record in records:
                    contents.apply(record)
                self._write_changes(records)
                self._changes_were_written(is_small=bool(self._file and self._file.size <= _SMALL))

    def _changes_were_written(self, *, is_small: bool) -> None:
        """Let a subclass update the reports that it renders from results.json."""

    def _report_is_outdated(self) -> None:
        """A hook that is called before a fresh report replaces the last one."""

    def _flush_later(self) -> None:
        # The task's next change meets the same trouble, and can report it.
        with contextlib.suppress(OSError, UsageError):
            self.flush()

    def _write_changes(self, records: Sequence[Record]) -> None:
        encoded = list(map(journal.encode, records))
        size = self._file.size if self._file else 0
        changed = self._journal.size + sum(length for _, length in encoded)
        if self._is_unwritten or size + changed <= _SMALL or changed >= _GROWTH * size:
            self._write_results()
            return
        self._is_unwritten = True
        with self._surviving_a_full_disk():
            self._journal.append(line for lines, _ in encoded for line in lines)
        self._is_unwritten = False

    def _write_results(self, *, of_any_build: bool = False) -> None:
        assert self._contents
        self._is_unwritten, head = True, self._contents.head
        paths = self._take_unstored_tasks(head.plan, of_any_build=True) if of_any_build else []
        head.plan.id, head.journal = head.plan.id or os.urandom(8).hex(), os.urandom(8).hex()
        for name, planned in head.plan.suites.items():
            if not planned.finished and name in self._contents.suites:
                planned.recorded = len(self._contents.suites[name].cases)
        verdict = judge(list(self._contents.suites.values()), head.plan)
        report = replace(head, suites=list(verdict.suites), verdict=verdict.status.value)
        discard_drafts(self.path / RESULTS)
        with self._surviving_a_full_disk():
            replace_atomically(self.path / RESULTS, encode_report(report), durable=True)
        self._file, self._is_unwritten = self._identify_file(), False
        self._journal = Journal(self.path / LOCKS, head.journal)
        self._journal.remove_all()
        for path in paths:
            path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _surviving_a_full_disk(self) -> Iterator[None]:
        """On a full disk, free the ballast and save the report. The error still ends the run."""
        try:
            yield
        except OSError as error:
            if self._ballast and self._ballast.give_up_for(error):
                self._write_results()
            raise

    def _stored(self, *, of_any_build: bool = False) -> Report:
        with self._lock:
            self.flush()
            try:
                report = self._current().report()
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
        found = self._owners.unstored_tasks("" if of_any_build else self.ci_build)
        known = {task.id for task in plan.tasks}
        plan.tasks += [task for task in found.values() if task and task.id not in known]
        return list(found)

    def _current(self) -> Contents:
        """Bring the report in memory up to date with what other processes have written."""
        while True:
            file = self._identify_file()
            if self._contents is None or file != self._file:
                report = _decoded(self.path / RESULTS) if file else Report(ci_build=self.ci_build)
                before, self._contents, self._file = self._contents, Contents(report), file
                self._journal = Journal(self.path / LOCKS, report.journal)
                self._is_unwritten = not report.journal
                if before and self._running and before.head.plan.id != report.plan.id:
                    self._recover_from_loss(before, self._contents)
            for record in self._journal.read_on():
                self._contents.apply(record)
            # Without the lock, another process may have folded the journal in meanwhile.
            if self._lock_depth or self._identify_file() == file:
                return self._contents

    def _recover_from_loss(self, before: Contents, now: Contents) -> None:
        """Put back what the running task knew of a report that someone has deleted."""
        for name, suite in before.suites.items():
            planned = before.head.plan.suites.get(name, PlannedSuite(finished=True))
            if name not in now.suites or planned.task in self._running:
                now.apply(PutSuite(suite, planned))
        now.head.plan.tasks += [t for t in before.head.plan.tasks if t.id in self._running]
        reason = f"{self.path} was deleted or replaced during the run, so results may be lost"
        case = replace(no_result(WHOLE_SUITE, reason, time.time()), infrastructure=True)
        self.lost = Suite("output-directory", socket.gethostname(), time.time(), [case])
        now.apply(PutSuite(self.lost, PlannedSuite(finished=True)))
        now.head.plan.id, self._is_unwritten = now.head.plan.id or before.head.plan.id, True

    def _current_of_this_build(self) -> Contents:
        """Return the report to change, which is a fresh one if this CI build is new here.

        Raise UsageError if another build has replaced this build's report.
        """
        try:
            if not self._is_stale((contents := self._current()).head) or self._running:
                if self.ci_build and not self._file:
                    self._owners.hand_over("", self.ci_build)
                return contents
        except DamagedReport:
            if not self._is_new_build():
                raise
        else:
            if self._owners.has_had(self.ci_build):
                raise UsageError(
                    f"the results of this build in {self.path} have been replaced by those of "
                    f"{contents.head.ci_build or 'another run'}. Give each build its own --out, "
                    "or start again with `new-report`"
                )
        return self._start_afresh()

    def _start_afresh(self) -> Contents:
        try:
            old = self._current()
        except DamagedReport:
            old = Contents(Report())
        self._refuse_if_in_use(old.head.ci_build or "another fabci")
        self._report_is_outdated()
        if self._contents is not old and self.exists and (self.path / RESULTS).stat().st_size:
            (self.path / RESULTS).replace(self.path / f"{RESULTS}.damaged")
        (self.path / RESULTS).unlink(missing_ok=True)  # even if there is no room for a new one
        for name in old.suites:  # only these, since logs/ may hold the user's own files
            remove_tree(self.logs_of(name))
        for path in self._owners.unstored_tasks(""):
            path.unlink(missing_ok=True)
        own = [task for task in old.head.plan.tasks if task.id in self._owners.own_tasks]
        own = [task for task in own if task.state is TaskState.RUNNING]
        plan = Plan(old.head.plan.id if self._owners.own_tasks else "", own)
        self._contents, self._file = Contents(Report(ci_build=self.ci_build, plan=plan)), None
        self._is_unwritten = True
        self._owners.hand_over(old.head.ci_build, self.ci_build)
        return self._contents

    def _refuse_if_in_use(self, by: str) -> None:
        if self._owners.others_are_running():
            raise UsageError(
                f"{self.path} is in use by {by}, which is still running. "
                "Wait for it, or choose another --out"
            )

    def _is_stale(self, report: Report) -> bool:
        return bool(self.ci_build) and report.ci_build != self.ci_build

    def _is_new_build(self) -> bool:
        return bool(self.ci_build) and not self._owners.has_had(self.ci_build)

    def _identify_file(self) -> _FileVersion | None:
        try:
            with (self.path / RESULTS).open("rb") as file:  # unlike stat, this bypasses NFS's cache
                found = os.fstat(file.fileno())
                return _FileVersion(file.read(100), found.st_mtime_ns, found.st_size)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _suite_lock(self, name: str) -> FileLock:
        return FileLock(self.path / LOCKS / f"suite-{file_name(name)}")

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock, contextlib.ExitStack() as held:
            if not self._lock_depth:
                self.create()
                held.enter_context(locked(self.path / LOCKS / "report"))
                self.create()  # again, as the last holder may have removed the directory
            self._lock_depth += 1
            try:
                yield
            finally:
                self._lock_depth -= 1
