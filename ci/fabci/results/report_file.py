"""Keeps a report on disk, for any number of processes at once.

results.json is always whole. Changes to a large report go to a journal, which is folded into
results.json when a task starts or ends, and each time that the report has tripled in size.
"""

import contextlib
import errno
import os
import socket
import tempfile
import threading
import time
import weakref
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from fabci.execution.files import discard_drafts, replace_atomically
from fabci.execution.locks import locked
from fabci.model.errors import UsageError, explain
from fabci.model.results import (
    WHOLE_SUITE,
    PlannedSuite,
    Report,
    Suite,
)
from fabci.results import journal, migration
from fabci.results.file_format import decode_report, encode_report
from fabci.results.journal import Journal, JournalRecord, LoadedReport, PutSuite
from fabci.results.plan import (
    no_result,
    without_missing_results,
)
from fabci.results.verdict import judge

RESULTS, LOGS = "results.json", "logs"
INTERNAL_DIR = ".fabci"
"""The part of an output directory that holds fabci's locks, journal and other state."""
_SMALL = 128 << 10
"""A report of up to this many bytes is rewritten at each change, and needs no journal."""
_GROWTH = 2
"""The journal is folded into results.json when it is this many times as large."""
_BALLAST = 4 << 20
"""Bytes that are set aside, so that the report can still be saved when the disk fills up."""


class _FileVersion(NamedTuple):
    start: bytes
    """The file's first bytes. They hold the journal's id, which changes at each write."""
    modified: int
    size: int


class _DiskBallast:
    """Reserves disk space in an unnamed file, which the kernel frees when the process ends."""

    def __init__(self, directory: Path) -> None:
        self._close: weakref.finalize[[], _DiskBallast] | None = None
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            file = held.enter_context(tempfile.TemporaryFile(dir=directory))
            os.posix_fallocate(file.fileno(), 0, _BALLAST)
            self._close = weakref.finalize(self, held.pop_all().close)

    def release_if_disk_full(self, error: OSError) -> bool:
        """Free the reserved space if `error` is a full disk or quota. Return True if it did."""
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self._close:
            return False
        self._close()
        self._close = None
        return True


def decode_and_upgrade(path: Path) -> Report:
    """Read a results.json of any version, without the errors that were derived from its plan."""
    report = decode_report(path)
    if not report.plan.id:
        migration.add_plan(report)
    report.suites = without_missing_results(report.suites, report.plan)
    return report


class ReportFile:
    """An output directory's results.json and journal, with a copy of the report in memory.

    Hold `thread_lock` to read the report, and `locked` to change it.
    """

    def __init__(self, path: Path, ci_build: str, running: Collection[str]) -> None:
        """`running` is the caller's set of the ids of its running tasks, and may change."""
        self.path, self._ci_build, self._running = path, ci_build, running
        self.lost: Suite | None = None
        """The error that was recorded if the report was deleted under a running task."""
        self.thread_lock, self._lock_depth = threading.RLock(), 0
        self._loaded: LoadedReport | None = None
        self._version: _FileVersion | None = None
        """The results.json that `_loaded` is based on."""
        self._journal = Journal(path / INTERNAL_DIR, "")
        self._needs_rewrite = False
        """True if the next change has to rewrite results.json, and cannot go to the journal."""
        self._ballast: _DiskBallast | None = None

    @property
    def is_on_disk(self) -> bool:
        """Whether results.json existed when the report was last read or written."""
        return self._version is not None

    @property
    def is_small(self) -> bool:
        return self._version is not None and self._version.size <= _SMALL

    @property
    def has_journal(self) -> bool:
        return bool(self._journal.size)

    def create_directory(self) -> None:
        try:
            if not self.path.exists():
                self.path.mkdir(parents=True, exist_ok=True)
                (self.path / ".gitignore").write_text("*\n")
            (self.path / INTERNAL_DIR).mkdir(exist_ok=True)
            (self.path / LOGS).mkdir(exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot use {self.path} for output: {explain(error)}") from None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the lock for changing the report, against threads and processes. It may nest."""
        with self.thread_lock, contextlib.ExitStack() as held:
            if not self._lock_depth:
                self.create_directory()
                held.enter_context(locked(self.path / INTERNAL_DIR / "report"))
                self.create_directory()  # again, as the last holder may have removed the directory
            self._lock_depth += 1
            try:
                yield
            finally:
                self._lock_depth -= 1

    def current(self) -> LoadedReport:
        """Bring the report in memory up to date with what other processes have written."""
        while True:
            file = self._identify_file()
            if self._loaded is None or file != self._version:
                report = (
                    decode_and_upgrade(self.path / RESULTS)
                    if file
                    else Report(ci_build=self._ci_build)
                )
                before, self._loaded, self._version = self._loaded, LoadedReport(report), file
                self._journal = Journal(self.path / INTERNAL_DIR, report.journal)
                self._needs_rewrite = not report.journal
                if before and self._running and before.head.plan.id != report.plan.id:
                    self._recover_from_loss(before, self._loaded)
            for record in self._journal.read_new():
                self._loaded.apply(record)
            # Without the lock, another process may have folded the journal in meanwhile.
            if self._lock_depth or self._identify_file() == file:
                return self._loaded

    def start_with(self, report: Report) -> LoadedReport:
        """Take `report` in place of a results.json that the caller has removed."""
        self._loaded, self._version, self._needs_rewrite = LoadedReport(report), None, True
        return self._loaded

    def discard_loaded(self) -> None:
        """Drop any changes that were not written, so that `current` reads the disk again."""
        self._loaded = None

    def reserve_disk_space(self) -> None:
        self._ballast = self._ballast or _DiskBallast(self.path / INTERNAL_DIR)

    def write_changes(self, records: Sequence[JournalRecord]) -> None:
        """Store records that the caller has already applied to the `current` report."""
        encoded = list(map(journal.encode, records))
        size = self._version.size if self._version else 0
        changed = self._journal.size + sum(length for _, length in encoded)
        if self._needs_rewrite or size + changed <= _SMALL or changed >= _GROWTH * size:
            self.rewrite()
            return
        self._needs_rewrite = True
        with self._saving_on_full_disk():
            self._journal.append(line for lines, _ in encoded for line in lines)
        self._needs_rewrite = False

    def rewrite(self) -> None:
        """Write the whole report to results.json with its verdict, and remove the journal."""
        assert self._loaded
        self._needs_rewrite, head = True, self._loaded.head
        head.plan.id, head.journal = head.plan.id or os.urandom(8).hex(), os.urandom(8).hex()
        for name, planned in head.plan.suites.items():
            if not planned.finished and name in self._loaded.suites:
                planned.recorded = len(self._loaded.suites[name].cases)
        verdict = judge(list(self._loaded.suites.values()), head.plan)
        report = replace(head, suites=list(verdict.suites), verdict=verdict.status.value)
        discard_drafts(self.path / RESULTS)
        with self._saving_on_full_disk():
            replace_atomically(self.path / RESULTS, encode_report(report), durable=True)
        self._version, self._needs_rewrite = self._identify_file(), False
        self._journal = Journal(self.path / INTERNAL_DIR, head.journal)
        self._journal.remove_all()

    @contextlib.contextmanager
    def _saving_on_full_disk(self) -> Iterator[None]:
        """On a full disk, free the ballast and save the report. The error still ends the run."""
        try:
            yield
        except OSError as error:
            if self._ballast and self._ballast.release_if_disk_full(error):
                self.rewrite()
            raise

    def _recover_from_loss(self, before: LoadedReport, now: LoadedReport) -> None:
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
        now.head.plan.id, self._needs_rewrite = now.head.plan.id or before.head.plan.id, True

    def _identify_file(self) -> _FileVersion | None:
        try:
            with (self.path / RESULTS).open("rb") as file:  # unlike stat, this bypasses NFS's cache
                found = os.fstat(file.fileno())
                return _FileVersion(file.read(100), found.st_mtime_ns, found.st_size)
        except (FileNotFoundError, NotADirectoryError):
            return None
