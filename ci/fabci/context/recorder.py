"""Records the cases of one suite in the report."""

import contextlib
import copy
import dataclasses
import itertools
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar, cast

from msgspec.structs import replace

from fabci.config.settings import AcceptedDiagnostic
from fabci.context.context import Context
from fabci.execution.files import disk_is_full
from fabci.execution.host import Host
from fabci.execution.runner import Runner
from fabci.model import values
from fabci.model.commands import SSH, Test
from fabci.model.errors import (
    EXIT_INFRASTRUCTURE,
    FabciError,
    HostError,
    Interrupted,
    UsageError,
    exit_code_for,
    explain,
)
from fabci.model.results import (
    BUILD,
    COMPARE,
    NOTHING_PASSED,
    TESTS,
    WHOLE_SUITE,
    Case,
    NotRunReason,
    Outcome,
    Output,
    PlannedSuite,
    Suite,
    tally,
)
from fabci.results import coverage_data, earlier_runs
from fabci.results.attempts import (
    EARLIER_BUILD,
    AttemptMerger,
    build_id,
    is_suite_level,
    not_run,
    tested_another_build,
)
from fabci.results.earlier_runs import KeptCases
from fabci.results.file_format import CaseFile
from fabci.results.identity import INSTRUMENTED_WITH
from fabci.results.journal import (
    JournalRecord,
    PutCases,
    PutSuite,
    RemoveSuite,
    UpdateSuite,
    finished,
)
from fabci.results.plan import missing_tests
from fabci.results.rules import (
    accepted_diagnostics,
    apply_known_failure,
    apply_limits,
    has_expired,
    known_failure,
)

Masked = TypeVar("Masked", Case, Output)
_QUICK, _FEW = 1.0, 16
"""Saving a case may be put off only if it took under _QUICK seconds and is one of over _FEW."""


def host_names(hosts: Iterable[Host]) -> list[str]:
    """Return the names of hosts for `Case.hosts`: the user's, or this machine's own."""
    return list(dict.fromkeys(host.name or socket.gethostname() for host in hosts))


class Reported(FabciError):
    """Ends a task over a failure that is already in the report."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Recorder:
    """Saves each case as it ends. Until `finish`, the stored plan has the suite as unfinished."""

    def __init__(
        self, context: Context, name: str, properties: Mapping[str, str], kind: str
    ) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._mask = context.supervisor.secrets.mask_all
        self._mask_name = context.supervisor.secrets.mask_name
        properties = {key: self._mask_name(value) for key, value in properties.items()}
        self.suite = Suite(name, socket.gethostname(), time.time(), [], properties, kind)
        """This run's cases. The report may also hold some that it kept from earlier runs."""
        self.suite.allow_empty = bool(context.report.allow_empty)
        if context.report.can_rerun and (kind != BUILD or context.invocation.task == "build"):
            self.suite.invocation = context.stored_invocation
        self.logs = context.report.out.logs_of(name)
        self._attempts, self._goes_on = AttemptMerger(), False
        self._planned: dict[str, None] = {}
        self._kept = KeptCases()
        self._converted: CaseFile | None = None
        self._divert: Callable[[Case], None] | None = None
        self._began = self.suite.started
        self._is_one_of_many = len(context.report.suites) > _FEW
        if context.report.again and (earlier := context.report.again.suites.get(name)):
            self._go_on_from(earlier, context.report.again.wants)
        self.suite.cases = self._attempts.cases

    def _go_on_from(self, earlier: Suite, wants: Callable[[str, Case], bool]) -> None:
        suite, is_rebuilt = self.suite, tested_another_build(earlier, self.suite)
        cases, is_due = earlier_runs.cases_for_call(earlier, suite.invocation)
        self._attempts = AttemptMerger(
            cases, lambda case: is_due(case) and wants(suite.name, case), is_rebuilt=is_rebuilt
        )
        suite.host, suite.started, self._goes_on = earlier.host, earlier.started, True
        suite.properties = earlier.properties | suite.properties
        fresh = (self.logs / f"attempt-{number}" for number in itertools.count(2))
        self.logs = next(path for path in fresh if not path.exists())
        if is_rebuilt:
            suite.properties.setdefault(EARLIER_BUILD, build_id(earlier))
            self._context.console.warn(
                f"{suite.name}: what has passed did so with an earlier build"
            )

    @property
    def accepted_diagnostics(self) -> list[AcceptedDiagnostic]:
        """The entries of the settings that are in force for this suite."""
        return accepted_diagnostics(self._context.settings, self.suite.properties)

    def wants(self, name: str) -> bool:
        """Return False for a test whose result from an earlier attempt at the suite stands."""
        return not self._goes_on or self._attempts.wants(self._mask_name(name))

    def forget(self, name: str) -> None:
        """Discard the earlier result of a test whose command has changed."""
        if (place := self._attempts.forget(self._mask_name(name))) is not None:
            self._context.report.out.record(
                PutCases(self.suite.name, place, [self._attempts.cases[place]])
            )

    def expect_again(self, name: str) -> None:
        self._attempts.expect_again(self._mask_name(name))

    def for_repetition(self, logs: Path, take: Callable[[Case], None]) -> "Recorder":
        """Return a recorder for one run of the tests, which gives its cases to `take` alone."""
        other = copy.copy(self)
        other.suite, other.logs, other._divert = replace(self.suite, cases=[]), logs, take
        return other

    def begin(self, *, resume: bool) -> None:
        """Store the suite. With `resume` its logs stay, and the caller adds the earlier cases."""
        out, suite = self._context.report.out, self.suite
        earlier = [] if resume else out.earlier_runs(suite.name)
        changes: list[JournalRecord] = []
        if self._goes_on and (again := self._context.report.again):
            stored = (one.cases for one in earlier if one.name == suite.name)
            self._kept = earlier_runs.kept_during_retry(
                next(stored, ()), again.suites[suite.name].cases
            )
        elif not resume:
            self._kept = earlier_runs.keep_earlier_cases(earlier, suite, out.path, out.logs_of)
            changes += [RemoveSuite(one.name) for one in earlier if one.name != suite.name]
        if suite.kind == TESTS and not (resume or self._goes_on):
            # An earlier comparison without findings does not hold for the new results.
            found = [*out.earlier_runs(COMPARE), *out.earlier_runs(coverage_data.SUITE)]
            found = [one for one in found if not tally(one.cases).bad]
            changes += [RemoveSuite(one.name) for one in found]
        planned = PlannedSuite(self._context.report.task.task.id, kept=self._kept.cases)
        changes.append(PutSuite(replace(suite, cases=list(suite.cases)), planned))
        out.record(*changes, may_wait=self._is_one_of_many)

    def plan(self, names: Iterable[str], shard: Mapping[str, str] | None = None) -> None:
        """Store the names of tests that are about to run. Each has to get a result.

        `shard` holds the properties of the shard that they make up.
        """
        new = [name for name in map(self._mask_name, names) if name not in self._planned]
        self._planned |= dict.fromkeys(new)
        self.suite.properties |= shard or {}
        if new or shard:
            update = UpdateSuite(replace(self.suite, cases=[]), new)
            self._context.report.out.record(update, may_wait=self._is_one_of_many)

    def nothing_passed(self, cause: str, reproduce: str, *, is_a_shard: bool = False) -> None:
        """Fail a suite that did not exercise what it was asked to test.

        A shard may hold only skips by chance, so its merged report decides instead.
        """
        if is_a_shard:
            self.suite.may_be_empty, self.suite.unproved = True, self._mask(cause)
            return
        reason = f"{NOTHING_PASSED}: {cause}"
        reason += "" if self._context.report.allow_empty is None else ". --allow-empty accepts that"
        self.add(Case(WHOLE_SUITE, Outcome.FAILED, reason, time.time(), reproduce=reproduce))

    def add(
        self,
        case: Case,
        *,
        one_of_many: bool = False,
        may_excuse: bool = True,
        is_rebuilt: bool = False,
    ) -> Case:
        """Record a case. Quick cases that come in thousands are saved in batches.

        Known failures are for tests. To excuse a job would hide all that depends on it.
        """
        if case.outcome is Outcome.FAILED and disk_is_full(self._context.report.out.path):
            reason = f"{case.reason}, while the disk of its log was full"
            case = replace(case, outcome=Outcome.ERROR, reason=reason, infrastructure=True)
        if case.outcome is Outcome.ERROR and self._context.signals.received and not case.not_run:
            case = replace(case, not_run=NotRunReason.INTERRUPTED)
        if case.outputs and not case.hosts and self._runs_tests_itself:
            case.hosts = self._all_hosts()
        case = self._masked(self._excused(case) if may_excuse else case)
        if self._divert:
            cast("list[Case]", self.suite.cases).append(case)
            self._divert(case)
            return case
        with self._lock:
            if (place := self._attempts.put(case, self._judged, is_rebuilt=is_rebuilt)) is None:
                return case
            case = self._attempts.cases[place]
            may_wait = one_of_many and case.duration < _QUICK and len(self.suite.cases) > _FEW
            try:
                self._context.report.out.record(
                    PutCases(self.suite.name, place, [case]), may_wait=may_wait
                )
            finally:
                self._context.console.finished(case, may_wait=may_wait)
        return case

    def add_converted(self, cases: Iterable[Case]) -> None:
        """Record all the cases of a log that is masked already. There may be millions."""
        if self._context.settings.known_failures or self._context.settings.limits:
            cases = map(self._excused, cases)
        if self._context.settings.flaky == "fail":
            cases = map(self._judged, cases)
        self._converted = self._context.report.out.spool.take(cases)
        self.suite.cases = self._converted.plus(self._attempts.cases)

    def add_error(self, error: BaseException) -> Reported:
        code = exit_code_for(error)
        reason = explain(error)
        case = Case(WHOLE_SUITE, Outcome.ERROR, reason, time.time())
        case.infrastructure = code == EXIT_INFRASTRUCTURE
        case.reproduce = (
            "" if isinstance(error, Interrupted | Reported) else self._context.reproduce()
        )
        case.not_run = NotRunReason.PREREQUISITE if isinstance(error, Reported) else None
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
        """Run the tests, and return True if all passed. Steps run again in every attempt."""
        context, settings, outcomes = self._context, self._context.settings, set()
        if self._goes_on and not as_steps:
            context.console.expect(len(tests := [test for test in tests if self.wants(test.name)]))
        ports = values.port_range(settings.ports)
        runner = Runner(
            context.supervisor,
            context.hosts,
            Path(settings.out),
            self.logs,
            ports,
            settings.keep_cores,
            self.accepted_diagnostics,
        )
        self.note_hosts()
        self.plan(test.name for test in tests)

        def play(test: Test, cpus: Sequence[int]) -> bool:
            entry = known_failure(settings, test.name, self.suite.properties)
            if entry and entry.timeout and not has_expired(entry):
                test = dataclasses.replace(test, timeout=entry.timeout)
            with context.console.running(test.name):
                case = runner.run(test, cpus)
            case.hosts = self._hosts_of(test)
            has_failed = case.outcome.bad or self._excused(case).outcome.bad  # as by a limit
            if has_failed and context.signals.received is None:
                case.reproduce = reproduce(test)
            outcomes.add(case.outcome)
            stored = self.add(case)
            is_fatal = case.infrastructure or (settings.fail_fast and not stored.flaky)
            return not (stored.outcome.bad and is_fatal)

        not_started = context.pool(jobs, cpus).run(tests, play)
        self.account_for([test.name for test in not_started])
        return outcomes <= {Outcome.PASSED}

    @property
    def _runs_tests_itself(self) -> bool:
        """False for builds, jobs and converted logs, whose cases ran on other hosts than these."""
        return self.suite.kind == TESTS and not self.suite.of_jobs and self._converted is None

    def _all_hosts(self) -> list[str]:
        hosts = self._context.hosts
        return list(dict.fromkeys(hosts.names)) or host_names([hosts.local])

    def _hosts_of(self, test: Test) -> list[str]:
        """Return the hosts of a test's sides. A launcher may start processes on any of them."""
        if test.uses(SSH) or test.sides[0].role == "launcher":
            return self._all_hosts()
        names, local = self._context.hosts.names, socket.gethostname()
        places = (side.host for side in test.sides)
        used = (local if at is None or not names else names[at % len(names)] for at in places)
        return list(dict.fromkeys(used))

    def note_hosts(self) -> None:
        if names := self._context.hosts.names:
            self.suite.properties["hosts"] = ",".join(names)

    def account_for(self, not_started: Sequence[str]) -> None:
        """Report the tests that a signal, a lost host or --fail-fast kept from starting."""
        detail = f"; {len(not_started)} never started" if not_started else ""
        if number := self._context.signals.received:
            raise Interrupted(number, detail)
        try:
            if not_started:
                self._context.hosts.check()
            if not_started and not self._context.settings.fail_fast:
                raise HostError("the hosts failed")
        except HostError as lost:
            raise HostError(f"{lost}{detail}") from None
        if not_started and not tally(self.suite.cases).bad:
            raise FabciError(f"it stopped although nothing has failed{detail}")
        for name in not_started:
            skip = not_run(
                name, Outcome.SKIPPED, NotRunReason.FAIL_FAST, "--fail-fast", time.time()
            )
            self.add(skip, one_of_many=True)

    def finish(self) -> None:
        context, suite, planned = self._context, self.suite, list(self._planned)
        was_cut_short = context.signals.received or any(
            is_suite_level(case) and case.outcome.bad and case.started >= self._began
            for case in self._attempts.cases
        )
        for case in [] if was_cut_short else missing_tests(suite.cases, planned):
            self.add(case, one_of_many=True)
        for case in [] if was_cut_short else self._attempts.cleared_suite_failures():
            self.add(case)
        if self._goes_on and not was_cut_short and (gone := self._attempts.not_found()):
            context.console.warn(
                f"{suite.name}: {', '.join(gone[:5])} could not be run again. "
                "If that is gone for good, `new-report` clears it"
            )
        if self._converted is not None:
            suite.cases = self._converted.plus(self._attempts.cases)
        if self._kept.cases or self._converted is not None:
            stored = replace(suite, cases=self._with_kept_cases())
            end: JournalRecord = PutSuite(
                stored, finished(stored, context.report.task.task.id, planned)
            )
        else:
            end = UpdateSuite(replace(suite, cases=[]), finished=True)
        context.report.out.record(end, may_wait=self._is_one_of_many)

    def _with_kept_cases(self) -> Collection[Case]:
        own, out = self.suite.cases, self._context.report.out
        if not self._kept.cases:
            return own
        merged = self._kept.after(own)
        cases = list(merged) if self._converted is None else out.spool.take(merged)
        earlier_runs.remove_unused_logs(cases, out.logs_of(self.suite.name))
        if left := tally(cases).bad - tally(own).bad:
            self._context.console.warn(
                f"{self.suite.name}: {left} of an earlier run's failures did not run again, and "
                "stay in the report until they pass, or until `new-report`"
            )
        return cases

    def _excused(self, case: Case) -> Case:
        settings, cell = self._context.settings, self.suite.properties
        if not (settings.known_failures or settings.limits):
            return case
        if self.suite.kind != TESTS or is_suite_level(case) or case.infrastructure:
            return case
        case = apply_limits(case, settings, cell)
        entry = known_failure(settings, case.name, cell)
        return apply_known_failure(case, entry) if entry else case

    def _judged(self, case: Case) -> Case:
        if case.flaky and case.outcome is Outcome.PASSED and self._context.settings.flaky == "fail":
            first = case.earlier[0]
            reason = case.reason or f"passed only after: {first.reason}"
            return replace(case, outcome=Outcome.FAILED, reason=reason, reproduce=first.reproduce)
        return case

    def _masked(self, case: Case) -> Case:
        def clean(item: Masked, *names: str) -> Masked:
            texts = {name: self._mask(text) for name in names if (text := getattr(item, name))}
            return replace(item, **texts)

        case = clean(case, "reason", "reproduce", "known_failure")
        case.name = self._mask_name(case.name)
        case.axes = self._mask(case.axes) if case.axes else case.axes
        if any([one.command or one.excerpt or one.backtrace for one in case.outputs]):  # noqa: C419
            case.outputs = [clean(one, "command", "excerpt", "backtrace") for one in case.outputs]
        return case


def _instrumentation(context: Context, name: str, properties: Mapping[str, str]) -> dict[str, str]:
    """Return the properties that name a suite's instrumentation and its coverage data."""
    state = context.supervisor.instrumented
    found = {INSTRUMENTED_WITH: "+".join(sorted(state.modes))} if state.modes else {}
    if state.counts:
        earlier = context.report.out.earlier_runs(name)
        kept = coverage_data.names_to_keep(earlier, properties, is_retry=bool(context.report.again))
        names = [*kept, context.supervisor.run_id]
        found[coverage_data.PROPERTY] = " ".join(dict.fromkeys(names))
    return found


@contextlib.contextmanager
def open_suite(
    context: Context,
    name: str,
    properties: Mapping[str, str],
    total: int = 1,
    kind: str = TESTS,
    *,
    resume: bool = False,
) -> Iterator[Recorder]:
    """Add a suite of `total` cases to the report. An error that escapes becomes one of its cases.

    To `resume` a suite keeps its logs.
    """
    report = context.report
    if context.settings.hardware:
        properties = {**properties, "hardware": context.settings.hardware}
    properties = {**context.provenance(has_source="source" in properties), **properties}
    properties |= _instrumentation(context, name, properties) if kind == TESTS else {}
    report.task.start()
    with report.out.claim(context.supervisor.secrets.mask_name(name)) as claimed:
        recorder = Recorder(context, claimed, properties, kind)
        recorder.begin(resume=resume)
        report.suites.append(recorder.suite)
        variables = context.supervisor.instrumented.in_suite(
            is_of_tests=kind == TESTS, accepts_reports=bool(recorder.accepted_diagnostics)
        )
        with context.console.suite(claimed, total), variables:
            try:
                yield recorder
            except BaseException as error:
                reported = recorder.add_error(error)
                recorder.finish()
                if isinstance(error, FabciError | OSError) and not isinstance(error, UsageError):
                    raise reported from error
                raise
            recorder.finish()
