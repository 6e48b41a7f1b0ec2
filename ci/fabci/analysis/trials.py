"""Run trials for `ab` and `bisect`.

In a trial, one commit is built through the cache, and a task such as run-fabtests tests that build.
Each trial has an output directory of its own.
"""

import contextlib
import dataclasses
import itertools
import re
import shlex
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fabci.analysis.metrics import measurements_in_logs
from fabci.analysis.revisions import Revision
from fabci.builds.delivery import build_for_hosts
from fabci.context.context import Context
from fabci.execution.files import short_digest
from fabci.execution.short_commands import check_output
from fabci.logs.gtest_list import UnreadableListing, filter_for, listed_tests
from fabci.model.errors import (
    EXIT_INFRASTRUCTURE,
    EXIT_USAGE,
    FabciError,
    InfrastructureError,
    UsageError,
    nearest,
)
from fabci.model.results import (
    BUILD,
    NOTHING_PASSED,
    TESTS,
    Case,
    Outcome,
    Output,
    Suite,
    bad_cases,
)
from fabci.model.values import exactly
from fabci.reports.console import Console
from fabci.reports.directory import OutputDirectory
from fabci.reports.summary import first_line, format_duration, short_path
from fabci.results.attempts import is_suite_level
from fabci.results.merging import import_suites
from fabci.results.report_file import RESULTS
from fabci.results.store import load_report

Flags = Mapping[str, Any]
PREFIX, TREE = "{prefix}", "{tree}"
"""Placeholders in the flags of --task, for the commit's installation and its build tree."""
_COMMAND_FLAGS = ("server", "client", "command")
_GTEST_NAME = re.compile(r"[\w/]+\.[^\s\[\]]+")


@dataclass(frozen=True)
class TrialTask:
    """The task that each trial runs, with the flags that the user gave it in --task."""

    name: str
    flags: Flags
    flag_names: Collection[str]
    """The names of all flags that the task accepts."""
    call: Callable[[Flags, Path], int]
    """Runs the task with the given flags, prints to the given file, and returns the exit code."""

    def has_placeholder(self, *placeholders: str) -> bool:
        return has_placeholder(self.flags, *placeholders)

    @property
    def runs_user_command(self) -> bool:
        """Whether the task runs the user's own programs as one case, and reads no measurements."""
        return any(name in self.flag_names for name in _COMMAND_FLAGS)

    @property
    def has_many_tests(self) -> bool:
        return "filter" in self.flag_names

    def label(self, tests: str | None) -> str:
        """Return a label for the suite's name, which keeps different comparisons apart."""
        own = {name: value for name, value in self.flags.items() if name not in ("config", "jobs")}
        return "-".join(
            [tests or self.name, *([short_digest(str([self.name, own]))] if own else [])]
        )

    def command(self, context: Context, revision: Revision, selection_flags: Flags) -> str:
        """Return the command line that is equivalent to a trial, for a dry run to print."""
        call = dataclasses.replace(
            context.invocation, task=self.name, flags={**self.flags, **selection_flags}
        )
        if not self.has_placeholder():
            return call.command(**revision.flags)
        return f"# build {revision.short} of {context.settings.project}\n{call.command()}"

    def flags_with_paths(self, paths: Mapping[str, object]) -> dict[str, Any]:
        """Return the flags with each placeholder replaced. In a command, paths are quoted."""

        def fill(name: str, value: Any) -> Any:
            if isinstance(value, list):
                return [fill(name, item) for item in value]
            for placeholder, path in paths.items() if isinstance(value, str) else ():
                text = shlex.quote(str(path)) if name in _COMMAND_FLAGS else str(path)
                value = value.replace(placeholder, text)
            return value

        return {name: fill(name, value) for name, value in self.flags.items()}

    def flags_for_test(self, test: str | None) -> Flags:
        """Return the flags that run only this test, as far as the task can select tests."""
        # The case's default name contains the prefix, and so would differ between commits.
        if self.runs_user_command:
            return {"name": test or self.flags.get("name") or "command"}
        if test is None:
            return {}
        if "only" in self.flag_names and (self.flags.get("binary") or _GTEST_NAME.fullmatch(test)):
            return {"filter": filter_for([test]), **self._gtest_suites()}
        return self.flags_for_regex(exactly(test))

    def flags_for_regex(self, regex: str) -> Flags:
        """Return the flags that run only matching tests, as far as the task can select tests."""
        if self.runs_user_command or self.flags.get("binary"):
            return self.flags_for_test(None)
        flag = "only" if "only" in self.flag_names else "filter"
        return {flag: regex} if flag in self.flag_names else {}

    def _gtest_suites(self) -> Flags:
        """Select only UCX's googletest suites: the others would ignore the filter, and all run."""
        from fabci.suites.ucx.catalogue import BY_TASK

        if self.flags.get("binary") or "only" in self.flags:
            return {}
        names = (one.name for task in BY_TASK.values() for one in task if one.needs_gtest)
        return {"only": "|".join(map(exactly, names))}


def has_placeholder(flags: Flags, *placeholders: str) -> bool:
    """Return whether the flags hold one of these placeholders, or by default either of the two.

    A task with a placeholder is given a finished build. Any other task builds the commit itself.
    """
    return any(one in str(flags) for one in placeholders or (PREFIX, TREE))


TestKey = tuple[str, str]
"""A test's name, and the suite and cell that it ran in. Both are the same at every commit."""
_TRANSCRIPT = "console.log"
_AXES = ("provider", "mpi", "mode")
_NO_TEST_SELECTED = re.compile("no test (matches|is selected|that can run here matches)")


@dataclass
class Trial:
    """The results of one run of the task at one commit."""

    revision: Revision
    directory: Path
    started: float
    duration: float = 0.0
    cases: dict[TestKey, Case] = field(default_factory=dict)
    suites: Sequence[Suite] = ()
    untestable: str = ""
    """Why the commit did not get as far as its tests. Empty if it did."""
    is_usage_error: bool = False
    """Whether the task rejected its flags. That can depend on the commit, too."""
    outputs: list[Output] = field(default_factory=list)
    """The output of whatever failed outside the tests, followed by the task's own output."""
    suite_reason: str = ""
    """The reason of the first suite-level case, such as why the suite ran nothing."""

    @property
    def stopped_early(self) -> bool:
        """Whether a suite gave up, for a reason other than that none of its tests was selected."""
        return bool(self.suite_reason) and not _NO_TEST_SELECTED.search(self.suite_reason)

    def problem_of(self, key: TestKey) -> str:
        """Return why a test did not pass, or "". Skips and known failures are not passes."""
        if not (case := self.cases.get(key)):
            return self.untestable or f"gone: {self.suite_reason or 'the task did not run it'}"
        if case.outcome is Outcome.PASSED:
            return ""
        return f"{'skipped: ' * is_plain_skip(case)}{case.reason}"

    def outputs_of(self, *keys: TestKey) -> list[Output]:
        own = [one for key in keys if key in self.cases for one in self.cases[key].outputs]
        return [*own, *self.outputs]


class TrialRunner:
    """Runs the trials of one `ab` or `bisect`, each in a numbered directory under `logs`."""

    def __init__(self, context: Context, task: TrialTask, logs: Path) -> None:
        self._context, self.task, self._logs = context, task, logs
        self._numbers = itertools.count(1)
        self._paths: dict[Revision, Mapping[str, object]] = {}
        self._prefixes: dict[Revision, set[str]] = {}
        self._tried: set[Revision] = set()

    def run(self, revision: Revision, selection_flags: Flags) -> Trial:
        """Run the task once at a commit.

        A fault of the machine raises InfrastructureError, because it says nothing about the commit.
        """
        context = self._context
        context.signals.check()
        directory = self._logs / f"{next(self._numbers):03}-{revision.sha[:12] or 'tree'}"
        trial, clock = Trial(revision, directory, time.time()), time.monotonic()
        OutputDirectory(directory).create()
        is_new = revision not in self._tried
        self._tried.add(revision)
        with context.console.running(
            f"{'building' if is_new else 'at'} {revision}", announce=is_new
        ):
            try:
                code, error_text = self._run_task(revision, selection_flags, directory), ""
            except FabciError as error:
                code, error_text = error.exit_code, str(error)
        # The trial's task received the signal, as its handler was installed at the time.
        if code > 128:
            context.signals.received = context.signals.received or code - 128
        context.signals.check()
        trial.duration = round(time.monotonic() - clock, 3)
        self._read_results(trial, code, error_text)
        return trial

    def log_progress(self, trial: Trial, what: str) -> None:
        number, took = trial.directory.name.partition("-")[0], format_duration(trial.duration)
        self._context.console.note(
            f"   {number} {trial.revision.short} {took:>6}  {first_line(what)}"
        )

    def no_such_test(self, trial: Trial, name: str) -> UsageError:
        """Return the error for a test name that does not exist, with the likely correction."""
        problem = f'{self.task.name} has no test "{name}" at {trial.revision.short}.'
        names = [*(key[0] for key in trial.cases), *self._known_tests(trial)]
        longer = min((one for one in names if one.startswith(f"{name} ")), key=len, default=None)
        guess = longer or nearest(name, names)
        return UsageError(f'{problem} Did you mean "{guess}"?' if guess else problem)

    def _known_tests(self, trial: Trial) -> Iterator[str]:
        """Yield test names from listings and a dry run, as running all tests could take hours."""
        for binary in filter(None, (suite.properties.get("binary") for suite in trial.suites)):
            with contextlib.suppress(UnreadableListing):
                yield from listed_tests(
                    (check_output(binary, "--gtest_list_tests") or "").splitlines(True)
                )
        listing = trial.directory / "tests.log"
        self.task.call({**self._flags(trial.revision, trial.directory), "dry_run": True}, listing)
        for found in re.finditer(r"^# (.+?)(?:: .*)?$", listing.read_text("utf-8"), re.MULTILINE):
            yield found[1]

    def _run_task(self, revision: Revision, selection_flags: Flags, directory: Path) -> int:
        if self.task.has_placeholder() and revision not in self._paths:
            self._paths[revision] = self._build(revision, directory)
        flags = {**self._flags(revision, directory), **selection_flags}
        return self.task.call(flags, directory / _TRANSCRIPT)

    def _flags(self, revision: Revision, directory: Path) -> Flags:
        if self.task.has_placeholder():
            return {**self.task.flags_with_paths(self._paths[revision]), "out": str(directory)}
        return {**self.task.flags, **revision.flags, "out": str(directory)}

    def _build(self, revision: Revision, directory: Path) -> Mapping[str, object]:
        """Build a commit for a task with placeholders, and return the path for each placeholder.

        The build stays on the hosts for all trials of the commit.
        """
        context = self._context.with_settings(**revision.flags, sha256=None)
        console = Console(context.supervisor.secrets, directory / _TRANSCRIPT)
        context = dataclasses.replace(context, console=console).writing_to(directory)
        build = build_for_hosts(context, context.settings.project)
        assert build.entry and build.configuration
        paths = {PREFIX: build.prefix, TREE: build.configuration.tree(build.entry)}
        if not context.hosts.names:
            return paths
        if self.task.has_placeholder(TREE):
            context.hosts.provide(paths[TREE])
        return {
            name: context.hosts.remote[0].path_map.get(path, path) for name, path in paths.items()
        }

    def _read_results(self, trial: Trial, code: int, error_text: str) -> None:
        """Fill in the trial from the report that its task wrote."""
        out, transcript = self._context.report.out, trial.directory / _TRANSCRIPT
        if (trial.directory / RESULTS).exists():
            trial.suites = import_suites(out, load_report(trial.directory), trial.directory, "")
        error_text = error_text or _last_error_in(transcript)
        failed = list(bad_cases(trial.suites))
        lost = next((case for _, case in failed if case.infrastructure), None)
        if lost or code == EXIT_INFRASTRUCTURE:
            reason = lost.reason if lost else error_text
            raise InfrastructureError(f"{reason}\nlog: {short_path(transcript)}")
        for suite in (suite for suite in trial.suites if suite.kind == TESTS):
            self._add_cases(trial, suite)
        failed_build = next((case for suite, case in failed if suite.kind == BUILD), None)
        if failed_build and not trial.cases:
            trial.untestable = f"does not build: {failed_build.reason}"
            trial.outputs = failed_build.outputs
        elif code == EXIT_USAGE or not trial.suites:
            trial.untestable = error_text or f"{self.task.name} reported nothing"
            trial.is_usage_error = code == EXIT_USAGE
        elif not self.task.has_placeholder():
            self._check_build(trial)
        log = str(transcript.relative_to(out.path))
        trial.outputs = [*trial.outputs, Output(self.task.name, status=f"exit {code}", log=log)]

    def _add_cases(self, trial: Trial, suite: Suite) -> None:
        axes = (suite.properties.get(axis) for axis in _AXES)
        cell = " ".join(filter(None, [suite.name.lstrip("/").partition("(")[0], *axes]))
        for case in suite.cases:
            if is_suite_level(case):
                trial.suite_reason = trial.suite_reason or case.reason
                continue
            if self.task.runs_user_command and case.outcome is Outcome.PASSED:
                case.measurements = case.measurements or measurements_in_logs(
                    self._context.report.out.path, case
                )
            trial.cases[case.name, cell] = case

    def _check_build(self, trial: Trial) -> None:
        """Raise unless the task tested a build of the trial's revision.

        Settings can point a task at some other build, and a working tree can be edited between two
        trials.
        """
        revision = trial.revision
        mark = f"({revision.short})" if revision.sha else str(Path(revision.location).resolve())
        builds = (suite.properties for suite in trial.suites if suite.kind == BUILD)
        own = {one["prefix"] for one in builds if one.get("source", "").endswith(mark)}
        if not own and not trial.cases:
            if trial.suite_reason.startswith(NOTHING_PASSED):
                return  # UCX's tasks build nothing for a name that matches no test.
            raise InfrastructureError(f"{self.task.name} cannot run here: {trial.suite_reason}")
        if not own:
            raise UsageError(f"{self.task.name} does not test a build of {revision.short}")
        if not own <= self._prefixes.setdefault(revision, own) and not revision.sha:
            raise FabciError(
                f"{revision.location} changed between two runs. "
                "Commit your changes, or do not edit them during the run"
            )


def is_plain_skip(case: Case) -> bool:
    """Return whether a case was really skipped, as opposed to being a known failure."""
    return case.outcome is Outcome.SKIPPED and not case.known_failure


def require_testable(trial: Trial, option: str) -> None:
    """Raise if a commit that the user named in `option` could not be tested."""
    if trial.untestable:
        error = UsageError if trial.is_usage_error else FabciError
        raise error(f"{option} {trial.revision.short}: {trial.untestable}")


def _last_error_in(transcript: Path) -> str:
    text = transcript.read_text("utf-8", "replace") if transcript.exists() else ""
    return "".join(re.findall(r"^fabci: (.*)", text, re.MULTILINE)[-1:])
