"""The output directory: results.json, junit.xml and logs/, shared by any number of tasks."""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from fabci.execution.files import discard_drafts, file_name, remove_tree, replace_atomically
from fabci.execution.locks import FileLock, locked
from fabci.model.errors import UsageError, explain
from fabci.model.results import FORMAT, VERSION, Report, Suite
from fabci.reports.junit import render_junit

RESULTS, JUNIT, LOGS, LOCKS = "results.json", "junit.xml", "logs", ".fabci"
_JUNIT_SHARE = 0.02
"""The part of a run's time that keeping junit.xml current may take."""

# The first variable of each row tells the CI system. Together they name one build of it.
_CI_BUILDS = (
    ("GITHUB_RUN_ID", "GITHUB_RUN_ATTEMPT"),
    ("CI_PIPELINE_ID",),
    ("BUILD_BUILDID",),
    ("BUILD_NUMBER", "JOB_NAME"),
)


def ci_build(environ: Mapping[str, str]) -> str:
    for names in _CI_BUILDS:
        if environ.get(names[0]):
            return " ".join(f"{name}={environ[name]}" for name in names if name in environ)
    return ""


class _Header(msgspec.Struct):
    format: str
    version: int


class OutputDirectory:
    """Every change re-reads results.json under a lock, so that concurrent cells merge."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._ci_build = ci_build(os.environ)
        self._junit_due = 0.0
        self._catch_up: threading.Timer | None = None

    def read(self) -> Report:
        """The current report. One from an earlier CI build counts as empty."""
        report = self._load()
        return Report(ci_build=self._ci_build) if self._is_stale(report) else report

    def reset(self) -> None:
        with self._editing(fresh=True):
            pass

    def remember(self, key: str, value: Any) -> None:
        with self._editing() as report:
            report.state[key] = value

    @contextlib.contextmanager
    def claim(self, name: str) -> Iterator[str]:
        """Hold a suite's name. While another task runs a suite of that name, it is `name #2`."""
        self._create()
        for attempt in itertools.count(1):
            candidate = name if attempt == 1 else f"{name} #{attempt}"
            with self._suite_lock(candidate) as lock:
                if lock.acquire(wait=False):
                    yield candidate
                    return

    def logs_of(self, suite_name: str) -> Path:
        return self.path / LOGS / file_name(suite_name)

    def begin(self, suite: Suite) -> None:
        """Replace the results and logs of the suite's last run."""
        with self._editing() as report:
            for name in (RESULTS, JUNIT):
                discard_drafts(self.path / name)
            remove_tree(self.logs_of(suite.name))
            for twin in [s.name for s in report.suites if s.name.startswith(f"{suite.name} #")]:
                with self._suite_lock(twin) as lock:
                    if lock.acquire(wait=False):
                        self._discard(report, twin)
            _put(report, suite)

    def drop(self, name: str) -> None:
        if any(suite.name == name for suite in self.read().suites):
            with self._editing() as report:
                self._discard(report, name)

    def save(self, suite: Suite, *, final: bool) -> None:
        with self._editing(junit_now=final) as report:
            _put(report, suite)

    @contextlib.contextmanager
    def _editing(self, *, fresh: bool = False, junit_now: bool = True) -> Iterator[Report]:
        self._create()
        with locked(self.path / LOCKS / "report"):
            report = self._load()
            if fresh or self._is_stale(report):
                for suite in report.suites:  # only these: logs/ may hold the user's own files
                    remove_tree(self.logs_of(suite.name))
                report = Report(ci_build=self._ci_build)
            yield report
            data = msgspec.json.format(msgspec.json.encode(report), indent=1)
            replace_atomically(self.path / RESULTS, data + b"\n", durable=junit_now)
            self._keep_junit_current(report, junit_now)

    def _keep_junit_current(self, report: Report, now: bool) -> None:
        """Rendering costs far more than results.json, so a burst of cases is rendered once."""
        started = time.monotonic()
        if self._catch_up:
            self._catch_up.cancel()
        if now or started >= self._junit_due:
            replace_atomically(self.path / JUNIT, render_junit(report.suites))
            self._junit_due = started + (time.monotonic() - started) / _JUNIT_SHARE
        else:
            self._catch_up = threading.Timer(self._junit_due - started, self._refresh)
            self._catch_up.start()

    def _refresh(self) -> None:
        # The suite's final save meets the same trouble, and reports it.
        with contextlib.suppress(OSError, UsageError), self._editing():
            pass

    def _suite_lock(self, name: str) -> FileLock:
        return FileLock(self.path / LOCKS / f"suite-{file_name(name)}")

    def _discard(self, report: Report, name: str) -> None:
        remove_tree(self.logs_of(name))
        report.suites = [suite for suite in report.suites if suite.name != name]

    def _is_stale(self, report: Report) -> bool:
        return bool(self._ci_build) and report.ci_build != self._ci_build

    def _create(self) -> None:
        try:
            if not self.path.exists():
                self.path.mkdir(parents=True, exist_ok=True)
                (self.path / ".gitignore").write_text("*\n")
            (self.path / LOCKS).mkdir(exist_ok=True)
            (self.path / LOGS).mkdir(exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot use {self.path} for output: {explain(error)}") from None

    def _load(self) -> Report:
        path = self.path / RESULTS
        advice = "Move it away, or choose another --out"
        try:
            data = path.read_bytes()
            header = msgspec.json.decode(data, type=_Header)
            if header.format != FORMAT:
                raise UsageError(f"{path} was not written by fabci. {advice}")
            if header.version > VERSION:
                raise UsageError(f"{path} has format version {header.version}: upgrade fabci")
            return msgspec.json.decode(data, type=Report)
        except (FileNotFoundError, NotADirectoryError):
            return Report(ci_build=self._ci_build)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise UsageError(f"{path} is not a fabci report ({error}). {advice}") from None


def _put(report: Report, suite: Suite) -> None:
    by_name = {one.name: one for one in report.suites} | {suite.name: suite}
    report.suites = list(by_name.values())
