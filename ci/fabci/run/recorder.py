"""Takes the cases of one suite into the report."""

import dataclasses
import itertools
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec

from fabci.execution.runner import Runner
from fabci.model import values
from fabci.model.commands import Test
from fabci.model.errors import (
    EXIT_INFRASTRUCTURE,
    FabciError,
    HostError,
    Interrupted,
    exit_code_for,
    explain,
)
from fabci.model.results import (
    BUILD,
    COMPARE,
    TESTS,
    UNFINISHED,
    WHOLE_SUITE,
    Case,
    Outcome,
    Output,
    Report,
    Suite,
    tally,
)
from fabci.model.settings import AcceptedDiagnostic
from fabci.reports.reserve import is_full
from fabci.reports.store import CaseFile
from fabci.results.attempts import NOT_RUN, REBUILT, Sequel, is_whole
from fabci.results.known_failures import accepted_diagnostics, excuse, has_expired, known_failure
from fabci.results.limits import held_to_limits

if TYPE_CHECKING:
    from fabci.run.run import Run

Masked = TypeVar("Masked", Case, Output)
_QUICK, _FEW = 1.0, 16
"""Seconds and cases. A case that is slower, or one of so few, is never saved later."""


class Reported(FabciError):
    """Ends a task over a failure that is already in the report."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def marker(started: float) -> Case:
    return Case(WHOLE_SUITE, Outcome.ERROR, UNFINISHED, started)


class Recorder:
    """Saves each case as it ends.

    Until `finish`, the saved suite also holds an error that says it is unfinished. So a run
    that is killed outright keeps its cases and can never be read as a pass.
    """

    def __init__(self, run: "Run", name: str, properties: Mapping[str, str], kind: str) -> None:
        self._run = run
        self._lock = threading.Lock()
        self._mask = run.supervisor.secrets.mask_all
        self._mask_name = run.supervisor.secrets.mask_name
        properties = {key: self._mask_name(value) for key, value in properties.items()}
        self.suite = Suite(name, socket.gethostname(), time.time(), [], properties, kind)
        if run.can_rerun and (kind != BUILD or run.invocation.task == "build"):
            self.suite.invocation = run.stored_invocation
        self._converted: CaseFile | None = None
        self.logs = run.out.logs_of(name)
        self._sequel, self._goes_on = Sequel(), False
        if run.again and (earlier := run.again.suites.get(name)):
            self._go_on_from(earlier, run.again.sequel(earlier, self.suite.properties))

    def _go_on_from(self, earlier: Suite, sequel: Sequel) -> None:
        suite, self._sequel, self._goes_on = self.suite, sequel, True
        suite.host, suite.started, suite.cases = earlier.host, earlier.started, self._cases()
        suite.properties = earlier.properties | suite.properties
        fresh = (self.logs / f"attempt-{number}" for number in itertools.count(2))
        self.logs = next(path for path in fresh if not path.exists())
        if sequel.is_rebuilt:
            first = earlier.properties
            suite.properties.setdefault(REBUILT, first.get("modified") or first["prefix"])
            self._run.console.warn(f"{suite.name}: what has passed did so with an earlier build")

    @property
    def accepted_diagnostics(self) -> list[AcceptedDiagnostic]:
        """The entries of the settings that are in force for this suite."""
        return accepted_diagnostics(self._run.settings, self.suite.properties)

    def wants(self, name: str) -> bool:
        """False for a test whose result from an earlier attempt at the suite stands."""
        return not self._goes_on or self._sequel.wants(self._mask_name(name))

    def forget(self, name: str) -> None:
        """Such a result, as it is not the same test any more."""
        self._sequel.forget(self._mask_name(name))

    def expect_again(self, name: str) -> None:
        self._sequel.expect_again(self._mask_name(name))

    def begin(self, *, resume: bool) -> None:
        if resume or self._goes_on:
            self._run.out.save(self._unfinished(), final=True)
        else:
            self._run.out.begin(self._unfinished(), self._note_beginning)

    def _note_beginning(self, report: Report) -> None:
        self._run.note_agenda(report)
        if self.suite.kind == TESTS:  # a comparison that found nothing says nothing of these
            report.suites = [s for s in report.suites if s.name != COMPARE or tally(s.cases).bad]

    def add(
        self,
        case: Case,
        *,
        one_of_many: bool = False,
        may_excuse: bool = True,
        is_rebuilt: bool = False,
    ) -> Case:
        """Quick cases that come in thousands are saved a moment later, together.

        Known failures are for tests. To excuse a job would hide all that depends on it.
        """
        if case.outcome is Outcome.FAILED and is_full(self._run.out.path):
            reason = f"{case.reason}, while the disk of its log was full"
            case = msgspec.structs.replace(
                case, outcome=Outcome.ERROR, reason=reason, infrastructure=True
            )
        case = self._masked(self._excused(case) if may_excuse else case)
        with self._lock:
            if not (news := self._sequel.put(case, self._judged, is_rebuilt=is_rebuilt)):
                return case
            case = news
            self.suite.cases = self._cases()
            may_wait = one_of_many and case.duration < _QUICK and len(self.suite.cases) > _FEW
            try:
                self._run.out.save(self._unfinished(), final=False, may_wait=may_wait)
            finally:
                self._run.console.finished(case)
        return case

    def add_converted(self, cases: Iterable[Case]) -> None:
        """Take all the cases of a log that is masked already. There may be millions."""
        if self._run.settings.known_failures or self._run.settings.limits:
            cases = map(self._excused, cases)
        if self._run.settings.flaky == "fail":
            cases = map(self._judged, cases)
        self._converted = self._run.out.spool.take(cases)
        self.suite.cases = self._cases()

    def add_error(self, error: BaseException) -> Reported:
        code = exit_code_for(error)
        reason = explain(error)
        case = Case(WHOLE_SUITE, Outcome.ERROR, reason, time.time())
        case.infrastructure = code == EXIT_INFRASTRUCTURE
        case.reproduce = "" if isinstance(error, Interrupted | Reported) else self._run.reproduce()
        self.add(case)
        return Reported(reason, code)

    def run_tests(
        self,
        tests: Sequence[Test],
        reproduce: Callable[[Test], str],
        jobs: int | None = None,
        cpus: Sequence[int] = (),
        *,
        as_steps: bool = False,
    ) -> bool:
        """True if all that ran passed. Steps run even if they have before: others need them."""
        run, settings, outcomes = self._run, self._run.settings, set()
        if self._goes_on and not as_steps:
            run.console.expect(len(tests := [test for test in tests if self.wants(test.name)]))
        ports = values.port_range(settings.ports)
        runner = Runner(
            run.supervisor,
            run.hosts,
            Path(settings.out),
            self.logs,
            ports,
            settings.keep_cores,
            self.accepted_diagnostics,
        )
        self.note_hosts()

        def play(test: Test, cpus: Sequence[int]) -> bool:
            entry = known_failure(settings, test.name, self.suite.properties)
            if entry and entry.timeout and not has_expired(entry):
                test = dataclasses.replace(test, timeout=entry.timeout)
            with run.console.running(test.name):
                case = runner.run(test, cpus)
            if case.outcome.bad and run.signals.received is None:
                case.reproduce = reproduce(test)
            outcomes.add(case.outcome)
            stored = self.add(case)
            is_fatal = case.infrastructure or (settings.fail_fast and not stored.flaky)
            return not (stored.outcome.bad and is_fatal)

        not_started = run.pool(jobs, cpus).run(tests, play)
        self.account_for([test.name for test in not_started])
        return outcomes <= {Outcome.PASSED}

    def note_hosts(self) -> None:
        if names := self._run.hosts.names:
            self.suite.properties["hosts"] = ",".join(names)

    def account_for(self, not_started: Sequence[str]) -> None:
        """After a signal, the loss of a host, or a failure under --fail-fast."""
        detail = f"; {len(not_started)} never started" if not_started else ""
        if number := self._run.signals.received:
            raise Interrupted(number, detail)
        try:
            if not_started:
                self._run.hosts.check()
            if not_started and not self._run.settings.fail_fast:
                raise HostError("the hosts failed")
        except HostError as lost:
            raise HostError(f"{lost}{detail}") from None
        if not_started and not tally(self.suite.cases).bad:
            raise FabciError(f"it stopped although nothing has failed{detail}")
        for name in not_started:
            skip = Case(name, Outcome.SKIPPED, f"{NOT_RUN} --fail-fast", time.time())
            self.add(skip, one_of_many=True)

    def finish(self) -> None:
        for case in self._sequel.last_words():
            self.add(case)
        is_whole_run = not self._run.signals.received and not any(map(is_whole, self.suite.cases))
        if self._goes_on and is_whole_run and (gone := self._sequel.not_found()):
            self._run.console.warn(
                f"{self.suite.name}: {', '.join(gone[:5])} could not be run again. "
                "If that is gone for good, it takes a fresh run to clear it"
            )
        self._run.out.save(self.suite, final=True)

    def _excused(self, case: Case) -> Case:
        settings, cell = self._run.settings, self.suite.properties
        if self.suite.kind != TESTS or is_whole(case) or case.infrastructure:
            return case
        case = held_to_limits(case, settings, cell)
        entry = known_failure(settings, case.name, cell)
        return excuse(case, entry) if entry else case

    def _judged(self, case: Case) -> Case:
        if case.flaky and case.outcome is Outcome.PASSED and self._run.settings.flaky == "fail":
            first = case.earlier[0]
            reason = case.reason or f"passed only after: {first.reason}"
            return msgspec.structs.replace(
                case, outcome=Outcome.FAILED, reason=reason, reproduce=first.reproduce
            )
        return case

    def _masked(self, case: Case) -> Case:
        def clean(item: Masked, *names: str) -> Masked:
            return msgspec.structs.replace(item, **{n: self._mask(getattr(item, n)) for n in names})

        case = clean(case, "reason", "reproduce", "known_failure")
        case.name = self._mask_name(case.name)
        case.outputs = [clean(one, "command", "excerpt", "backtrace") for one in case.outputs]
        return case

    def _unfinished(self) -> Suite:
        doubted = self._sequel.doubted
        marks = (
            doubted.values()
            if WHOLE_SUITE in doubted
            else [*doubted.values(), marker(self.suite.started)]
        )
        return msgspec.structs.replace(self.suite, cases=self._cases(*marks))

    def _cases(self, *more: Case) -> Collection[Case]:
        added = [*self._sequel.cases, *more]
        return added if self._converted is None else self._converted.plus(added)
