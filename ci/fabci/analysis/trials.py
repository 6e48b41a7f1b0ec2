"""A trial: one commit is built through the cache, and a task runs on it in its own directory."""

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

from fabci.analysis.metrics import in_logs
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
from fabci.model.results import BUILD, TESTS, Case, Outcome, Output, Suite, bad_cases
from fabci.model.values import exactly
from fabci.reports.console import Console
from fabci.reports.directory import OutputDirectory
from fabci.reports.summary import first_line, format_duration, short_path
from fabci.results.attempts import is_whole
from fabci.results.merging import adopt
from fabci.results.store import RESULTS, load_report

Flags = Mapping[str, Any]
PREFIX, TREE = "{prefix}", "{tree}"
_COMMANDS = ("server", "client", "command")
_GTEST_NAME = re.compile(r"[\w/]+\.[^\s\[\]]+")


@dataclass(frozen=True)
class TrialTask:
    name: str
    flags: Flags
    takes: Collection[str]
    """The names of all the flags that it has."""
    call: Callable[[Flags, Path], int]
    """Runs it with these flags, printing to this file, and returns its exit code."""

    def has_placeholder(self, *placeholders: str) -> bool:
        return has_placeholder(self.flags, *placeholders)

    @property
    def is_command(self) -> bool:
        """It runs the user's own programs as one case, and reads no figures from them."""
        return any(name in self.takes for name in _COMMANDS)

    @property
    def has_many_tests(self) -> bool:
        return "filter" in self.takes

    def label(self, tests: str | None) -> str:
        """For a suite's name, so that runs of different things do not replace each other."""
        own = {name: value for name, value in self.flags.items() if name not in ("config", "jobs")}
        return "-".join(
            [tests or self.name, *([short_digest(str([self.name, own]))] if own else [])]
        )

    def command(self, context: Context, revision: Revision, narrowing: Flags) -> str:
        """What a trial comes to, for a dry run."""
        call = dataclasses.replace(
            context.invocation, task=self.name, flags={**self.flags, **narrowing}
        )
        if not self.has_placeholder():
            return call.command(**revision.flags)
        return f"# build {revision.short} of {context.settings.project}\n{call.command()}"

    def filled(self, places: Mapping[str, object]) -> dict[str, Any]:
        def fill(name: str, value: Any) -> Any:
            if isinstance(value, list):
                return [fill(name, item) for item in value]
            for placeholder, place in places.items() if isinstance(value, str) else ():
                text = shlex.quote(str(place)) if name in _COMMANDS else str(place)
                value = value.replace(placeholder, text)
            return value

        return {name: fill(name, value) for name, value in self.flags.items()}

    def only(self, test: str | None) -> Flags:
        """The flags that leave out other tests, as far as the task can."""
        if self.is_command:  # its usual name would change with the prefix
            return {"name": test or self.flags.get("name") or "command"}
        if test is None:
            return {}
        if "only" in self.takes and (self.flags.get("binary") or _GTEST_NAME.fullmatch(test)):
            return {"filter": filter_for([test]), **self._gtest_suites()}
        return self.matching(exactly(test))

    def matching(self, regex: str) -> Flags:
        if self.is_command or self.flags.get("binary"):
            return self.only(None)
        flag = "only" if "only" in self.takes else "filter"
        return {flag: regex} if flag in self.takes else {}

    def _gtest_suites(self) -> Flags:
        """UCX's other suites know nothing of a googletest filter, and would all run."""
        from fabci.suites.ucx.catalogue import BY_TASK

        if self.flags.get("binary") or "only" in self.flags:
            return {}
        names = (one.name for task in BY_TASK.values() for one in task if one.needs_gtest)
        return {"only": "|".join(map(exactly, names))}


def has_placeholder(flags: Flags, *placeholders: str) -> bool:
    """Without arguments, any placeholder. Such a task is handed a build instead of making it."""
    return any(one in str(flags) for one in placeholders or (PREFIX, TREE))


TestKey = tuple[str, str]
"""A test's name, and the suite and cell that it ran in, which are the same at every commit."""
_TRANSCRIPT = "console.log"
_AXES = ("provider", "mpi", "mode")
_NONE_CHOSEN = re.compile("no test (matches|is selected|that can run here matches)")


@dataclass
class Trial:
    revision: Revision
    directory: Path
    started: float
    duration: float = 0.0
    cases: dict[TestKey, Case] = field(default_factory=dict)
    suites: Sequence[Suite] = ()
    untestable: str = ""
    """Why the commit did not get as far as its tests."""
    is_misuse: bool = False
    """The task refused its flags, which at some commits may be the commit's doing."""
    outputs: list[Output] = field(default_factory=list)
    """The task's own output, after that of whatever failed outside the tests."""
    remark: str = ""
    """What a suite said of itself, such as why it ran nothing."""

    @property
    def is_halted(self) -> bool:
        """A suite gave up for some other reason than that none of its tests was chosen."""
        return bool(self.remark) and not _NONE_CHOSEN.search(self.remark)

    def problem_of(self, key: TestKey) -> str:
        """Empty if the test passed. A skip is no pass, and neither is a known failure."""
        if not (case := self.cases.get(key)):
            return self.untestable or f"gone: {self.remark or 'the task did not run it'}"
        if case.outcome is Outcome.PASSED:
            return ""
        return f"{'skipped: ' * is_skip(case)}{case.reason}"

    def outputs_of(self, *keys: TestKey) -> list[Output]:
        own = [one for key in keys if key in self.cases for one in self.cases[key].outputs]
        return [*own, *self.outputs]


class TrialRunner:
    """Trouble with the machine raises InfrastructureError: it says nothing about a commit."""

    def __init__(self, context: Context, task: TrialTask, logs: Path) -> None:
        self._context, self.task, self._logs = context, task, logs
        self._numbers = itertools.count(1)
        self._places: dict[Revision, Mapping[str, object]] = {}
        self._prefixes: dict[Revision, set[str]] = {}
        self._tried: set[Revision] = set()

    def run(self, revision: Revision, narrowing: Flags) -> Trial:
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
                code, complaint = self._play(revision, narrowing, directory), ""
            except FabciError as error:
                code, complaint = error.exit_code, str(error)
        if code > 128:  # the task had the signal's handler at the time
            context.signals.received = context.signals.received or code - 128
        context.signals.check()
        trial.duration = round(time.monotonic() - clock, 3)
        self._read(trial, code, complaint)
        return trial

    def tell(self, trial: Trial, what: str) -> None:
        number, took = trial.directory.name.partition("-")[0], format_duration(trial.duration)
        self._context.console.note(
            f"   {number} {trial.revision.short} {took:>6}  {first_line(what)}"
        )

    def no_such_test(self, trial: Trial, name: str) -> UsageError:
        problem = f'{self.task.name} has no test "{name}" at {trial.revision.short}.'
        names = [*(key[0] for key in trial.cases), *self._known_tests(trial)]
        longer = min((one for one in names if one.startswith(f"{name} ")), key=len, default=None)
        guess = longer or nearest(name, names)
        return UsageError(f'{problem} Did you mean "{guess}"?' if guess else problem)

    def _known_tests(self, trial: Trial) -> Iterator[str]:
        """From listings, because running them all could take hours."""
        for binary in filter(None, (suite.properties.get("binary") for suite in trial.suites)):
            with contextlib.suppress(UnreadableListing):
                yield from listed_tests(
                    (check_output(binary, "--gtest_list_tests") or "").splitlines(True)
                )
        listing = trial.directory / "tests.log"
        self.task.call({**self._flags(trial.revision, trial.directory), "dry_run": True}, listing)
        for found in re.finditer(r"^# (.+?)(?:: .*)?$", listing.read_text("utf-8"), re.MULTILINE):
            yield found[1]

    def _play(self, revision: Revision, narrowing: Flags, directory: Path) -> int:
        if self.task.has_placeholder() and revision not in self._places:
            self._places[revision] = self._build(revision, directory)
        flags = {**self._flags(revision, directory), **narrowing}
        return self.task.call(flags, directory / _TRANSCRIPT)

    def _flags(self, revision: Revision, directory: Path) -> Flags:
        if self.task.has_placeholder():
            return {**self.task.filled(self._places[revision]), "out": str(directory)}
        return {**self.task.flags, **revision.flags, "out": str(directory)}

    def _build(self, revision: Revision, directory: Path) -> Mapping[str, object]:
        """For a task that is handed a build. It stays on the hosts for all of its trials."""
        context = self._context.with_settings(**revision.flags, sha256=None)
        console = Console(context.supervisor.secrets, directory / _TRANSCRIPT)
        context = dataclasses.replace(context, console=console).writing_to(directory)
        build = build_for_hosts(context, context.settings.project)
        assert build.entry and build.configuration
        places = {PREFIX: build.prefix, TREE: build.configuration.tree(build.entry)}
        if not context.hosts.names:
            return places
        if self.task.has_placeholder(TREE):
            context.hosts.provide(places[TREE])
        return {
            name: context.hosts.remote[0].path_map.get(path, path) for name, path in places.items()
        }

    def _read(self, trial: Trial, code: int, complaint: str) -> None:
        out, transcript = self._context.report.out, trial.directory / _TRANSCRIPT
        if (trial.directory / RESULTS).exists():
            trial.suites = adopt(out, load_report(trial.directory), trial.directory, "")
        complaint = complaint or _complaint_in(transcript)
        failed = list(bad_cases(trial.suites))
        lost = next((case for _, case in failed if case.infrastructure), None)
        if lost or code == EXIT_INFRASTRUCTURE:
            reason = lost.reason if lost else complaint
            raise InfrastructureError(f"{reason}\nlog: {short_path(transcript)}")
        for suite in (suite for suite in trial.suites if suite.kind == TESTS):
            self._take(trial, suite)
        unbuilt = next((case for suite, case in failed if suite.kind == BUILD), None)
        if unbuilt and not trial.cases:
            trial.untestable, trial.outputs = f"does not build: {unbuilt.reason}", unbuilt.outputs
        elif code == EXIT_USAGE or not trial.suites:
            trial.untestable = complaint or f"{self.task.name} reported nothing"
            trial.is_misuse = code == EXIT_USAGE
        elif not self.task.has_placeholder():
            self._check_build(trial)
        log = str(transcript.relative_to(out.path))
        trial.outputs = [*trial.outputs, Output(self.task.name, status=f"exit {code}", log=log)]

    def _take(self, trial: Trial, suite: Suite) -> None:
        axes = (suite.properties.get(axis) for axis in _AXES)
        cell = " ".join(filter(None, [suite.name.lstrip("/").partition("(")[0], *axes]))
        for case in suite.cases:
            if is_whole(case):
                trial.remark = trial.remark or case.reason
                continue
            if self.task.is_command and case.outcome is Outcome.PASSED:
                case.measurements = case.measurements or in_logs(
                    self._context.report.out.path, case
                )
            trial.cases[case.name, cell] = case

    def _check_build(self, trial: Trial) -> None:
        """Settings can send a task to some other build, and a working tree can be edited."""
        revision = trial.revision
        mark = f"({revision.short})" if revision.sha else str(Path(revision.location).resolve())
        builds = (suite.properties for suite in trial.suites if suite.kind == BUILD)
        own = {one["prefix"] for one in builds if one.get("source", "").endswith(mark)}
        if not own and not trial.cases:
            raise InfrastructureError(f"{self.task.name} cannot run here: {trial.remark}")
        if not own:
            raise UsageError(f"{self.task.name} does not test a build of {revision.short}")
        if not own <= self._prefixes.setdefault(revision, own) and not revision.sha:
            raise FabciError(f"{revision.location} changed between two runs. Commit it, or wait")


def is_skip(case: Case) -> bool:
    return case.outcome is Outcome.SKIPPED and not case.known_failure


def require_tests(trial: Trial, option: str) -> None:
    """For a commit that the user named, which cannot be skipped."""
    if trial.untestable:
        error = UsageError if trial.is_misuse else FabciError
        raise error(f"{option} {trial.revision.short}: {trial.untestable}")


def _complaint_in(transcript: Path) -> str:
    text = transcript.read_text("utf-8", "replace") if transcript.exists() else ""
    return "".join(re.findall(r"^fabci: (.*)", text, re.MULTILINE)[-1:])
