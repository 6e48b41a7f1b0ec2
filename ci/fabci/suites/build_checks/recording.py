"""Runs the commands of a build check, and records them and their findings as cases."""

import shlex
import shutil
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.builds.steps import BuildStep
from fabci.context.context import Context
from fabci.context.recorder import Recorder, open_suite
from fabci.execution.files import mask_file
from fabci.execution.machine.packages import PACKAGES, install_hint
from fabci.logs.build_log import first_error
from fabci.logs.names import UniqueNames
from fabci.model.commands import CaseVerdict, Side, Test
from fabci.model.errors import FabciError, InfrastructureError, MissingPart
from fabci.model.results import Case, Outcome, Output, SourceLocation, tally
from fabci.model.text import excerpt, head_and_tail
from fabci.results.attempts import is_suite_level


@dataclass(frozen=True)
class BuildFinding:
    """One problem that a tool has reported."""

    name: str
    message: str
    location: SourceLocation | None = None
    details: str = ""
    """The lines of the tool's output that belong to it."""


FindingReader = Callable[[Path], Iterable[BuildFinding]]
"""A function that yields the findings in the log of a command."""


class _CannotGoOn(Exception):
    """Ends a check after a command has failed that the rest of it needs."""


class CheckRecorder:
    """Runs and records the commands of one check. In a dry run it only prints them."""

    def __init__(self, context: Context, recorder: Recorder | None) -> None:
        self._context, self._recorder = context, recorder
        self._names = UniqueNames()
        self._found: set[tuple[str, str]] = set()
        self._recorded: set[str] = set()
        self._has_failed_command = False

    def prepare(
        self, step: BuildStep, read: FindingReader | None = None, *, reads_a_pass: bool = False
    ) -> None:
        """Run a command that only leads up to the check. Its pass proves nothing."""
        if self._recorder and step.name not in self._recorder.suite.build_steps:
            self._recorder.suite.build_steps.append(step.name)
        self.require(step, read, reads_a_pass=reads_a_pass)

    def require(
        self, step: BuildStep, read: FindingReader | None = None, *, reads_a_pass: bool = False
    ) -> None:
        """Run a command, and end the check if it fails."""
        if not self.run(step, read, reads_a_pass=reads_a_pass):
            raise _CannotGoOn(step.name)

    def run(
        self,
        step: BuildStep,
        read: FindingReader | None = None,
        *,
        reads_a_pass: bool = False,
        reports_all: Callable[[Path], bool] | None = None,
        runs_tests: bool = False,
    ) -> bool:
        """Run a command, and return whether it passed.

        What `read` finds in the log is recorded if the command fails, or with `reads_a_pass`.
        Some tools exit with an error whenever they find something. For those, `reports_all` tells
        from the log whether the findings account for that, in which case only they fail.
        With `runs_tests`, a sanitizer's report or a crash in the output fails the command.
        """
        context, recorder, logs = self._context, self._recorder, list[Path]()
        if not recorder:
            context.console.say(f"cd {shlex.quote(str(step.command.cwd))} && {step.command}")
            return True
        assert step.command.cwd
        step.command.cwd.mkdir(parents=True, exist_ok=True)

        def review(log: Path, verdict: CaseVerdict) -> CaseVerdict:
            if reads_a_pass or verdict.outcome is not Outcome.PASSED:
                logs.append(log)
            if verdict.outcome is Outcome.PASSED:
                problem = step.check and step.check()
                return CaseVerdict(Outcome.FAILED, problem) if problem else verdict
            if reports_all and reports_all(log):
                return CaseVerdict(Outcome.PASSED, "its findings are cases of their own")
            return self._explained(step, log, verdict)

        side, limit = Side(step.name, step.command), context.settings.build.timeout
        test = Test(step.name, [side], limit, review=review, scan_output=runs_tests)
        passed = recorder.run_tests([test], lambda _: context.reproduce(), 1, as_steps=True)
        self._recorded.add(step.name)
        self._has_failed_command |= not passed
        if read and logs and (findings := list(read(logs[0]))):
            self.add_findings(findings, step.name, logs[0])
            if step.name not in recorder.suite.runners:  # reports then show the findings first
                recorder.suite.runners.append(step.name)
        return passed

    def _explained(self, step: BuildStep, log: Path, verdict: CaseVerdict) -> CaseVerdict:
        """Add the first error to a failure's reason, or raise if the machine is to blame."""
        assert step.command.cwd
        if "No space left on device" in excerpt(log):
            raise InfrastructureError(
                f"{step.name} ran out of disk space in {step.command.cwd}. "
                "Set TMPDIR to a larger file system"
            )
        if step.name.endswith("autogen"):
            require_tools(self._context, "autogen", "autoconf", "automake", "libtool")
        if step.name.endswith("configure") and (own := step.command.cwd / "config.log").is_file():
            copy = Path(shutil.copyfile(own, log.with_name("config.log")))
            mask_file(copy, self._context.supervisor.secrets)
        error = first_error(log)
        return CaseVerdict(verdict.outcome, f"{verdict.reason}: {error.line}") if error else verdict

    def add_findings(
        self, findings: Iterable[BuildFinding], role: str = "", log: Path | None = None
    ) -> None:
        """Fail a case for each finding. One that comes again, as from a header, counts once."""
        kept = str(log.relative_to(self._context.report.out.path)) if log else ""
        for one in findings:
            if (one.name, one.message) not in self._found:
                self._found.add((one.name, one.message))
                name = self._names.of(one.name)
                case = Case(name, Outcome.FAILED, one.message, location=one.location)
                if log:
                    case.outputs = [Output(role, log=kept, excerpt=head_and_tail(one.details))]
                self.add(case)

    def add(self, case: Case) -> None:
        if self._recorder:
            case.started = time.time()
            case.reproduce = self._context.reproduce() if case.outcome.bad else ""
            self._recorded.add(self._recorder.add(case, one_of_many=True).name)

    def keep(self, files: Iterable[Path]) -> None:
        """Copy files that the check has made to the directory of its logs."""
        if self._recorder:
            for file in files:
                shutil.copyfile(file, self._recorder.logs / file.name)

    def pass_fixed_findings(self, earlier_failures: Sequence[str]) -> None:
        """Pass the findings of an earlier run that are gone, as they would stay in the report.

        A command that failed may have stopped before it got to them, so they stay then.
        """
        for name in () if self._has_failed_command else earlier_failures:
            if name not in self._recorded:
                self.add(Case(name, Outcome.PASSED, "it is no longer found"))


def run_check(
    context: Context,
    name: str,
    properties: Mapping[str, str],
    check: Callable[[CheckRecorder], None],
) -> None:
    """Add a check to the report as the suite `name`. An error is recorded, and raises Reported."""
    if context.dry_run:
        context.console.say(f"# {name}")
        check(CheckRecorder(context, None))
        return
    earlier = [case for suite in context.report.out.earlier_runs(name) for case in suite.cases]
    failures = [case for case in earlier if case.outcome.bad]
    with open_suite(context, name, properties) as recorder:
        if earlier and not failures and not any(recorder.wants(case.name) for case in earlier):
            return  # only failures are being repeated, and this check has none
        commands = CheckRecorder(context, recorder)
        try:
            check(commands)
        except _CannotGoOn as step:
            if not tally(recorder.suite.cases).bad:  # a known failure excuses only that command
                raise FabciError(f"the check could not go on after {step} had failed") from None
        commands.pass_fixed_findings([case.name for case in failures if not is_suite_level(case)])


def require_tools(context: Context, purpose: str, *packages: str) -> None:
    """Raise MissingPart if a program of these Debian packages is missing, except in a dry run."""
    lacking = [one for one in PACKAGES if one.package in packages and not one.is_installed]
    if lacking and not context.dry_run:
        programs = " and ".join(one.sign for one in lacking)
        raise MissingPart(f"{purpose} needs {programs}. On Debian, run: {install_hint(lacking)}")
