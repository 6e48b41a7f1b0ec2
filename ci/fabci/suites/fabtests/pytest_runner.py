"""Runs fabtests' own pytest suite through runfabtests.py, and reads its JUnit."""

import contextlib
import json
import os
import re
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fabci.config.providers import Provider
from fabci.context.context import Context
from fabci.context.recorder import Recorder
from fabci.execution.host import Host
from fabci.execution.process_tree import GRACE
from fabci.execution.relay import RelayOptions, relay
from fabci.execution.stacks import stacks_output
from fabci.execution.supervisor import Process
from fabci.logs.attribution import suite_cases
from fabci.logs.diagnostics import IN_A_PROGRAM
from fabci.logs.reading import Expectations, LogReading
from fabci.logs.scanner import scan_file
from fabci.model.commands import CLIENT, SERVER, Command, Exit
from fabci.model.errors import FabciError, HostError, Interrupted, UsageError
from fabci.model.results import WHOLE_SUITE, Case, Outcome, Output
from fabci.model.text import excerpt
from fabci.suites.fabtests.commands import (
    SHARED_MEMORY,
    FabtestsTestBuilder,
    run_with_cores_and_ports,
    shared_memory_locks,
)
from fabci.suites.fabtests.installation import FabtestsInstallation
from fabci.suites.fabtests.pytest_command import EXCLUDES, REPORT, Endpoints, PytestCommand
from fabci.suites.fabtests.pytest_plugin import FOUND, PROGRESS, WANTED
from fabci.suites.fabtests.pytest_tree import PytestTree, is_device_marker
from fabci.suites.fabtests.selection import SelectedNames, excludes_for
from fabci.suites.logs import keep_copy
from fabci.suites.shards import Shard
from fabci.suites.wrapper import Wrapper

_NAME = "runfabtests.py"
_COLLECTION_TIMEOUT = 300.0
_LONGEST_OWN_LIMIT = 1800.0
"""The longest time limit, in seconds, that a test sets for itself."""
_ATTEMPTS = 4
"""The script tries a test up to three times. One more time limit allows for the pauses between."""


def _console_diagnostics(
    log: Path, readings: Sequence[LogReading], recorder: Recorder
) -> Iterator[Case]:
    """Yield cases for the diagnostics that pytest's JUnit lacks, such as one printed at exit."""
    found = scan_file(log, recorder.accepted_diagnostics, IN_A_PROGRAM) if log.exists() else []
    new = (one for one in found if not any(r.diagnostics.has_seen(one) for r in readings))
    return suite_cases(new, f"{WHOLE_SUITE} {_NAME}:")


@dataclass
class PytestRunner:
    """Has pytest collect its tests, runs this worker's in one process, and records the results."""

    context: Context
    installation: FabtestsInstallation
    provider: Provider
    shard: Shard
    of_all_workers: SelectedNames = field(default_factory=lambda: SelectedNames([], []))
    _early_end: BaseException | None = None
    """The error or signal that ended runfabtests.py early."""
    _confirmed_failures: set[str] = field(default_factory=set)
    """Tests after whose failure every host still answered, so a lost host is not the cause."""
    _names_in_shard: list[str] | None = None
    """Collected once, however often the tests are repeated."""
    _stacks: dict[str, list[Output]] = field(default_factory=dict)
    """For each test that has timed out, the stacks of its commands."""

    def __post_init__(self) -> None:
        context, options = self.context, self.context.settings.fabtests
        names = context.hosts.names
        self._uses_two_hosts = len(set(names[:2])) > 1 and self.provider.core not in SHARED_MEMORY
        builder = FabtestsTestBuilder(self.installation, self.provider, options, None)
        # pytest would also stop at a failure that is known.
        stops = context.settings.fail_fast and not context.settings.known_failures
        self._command = PytestCommand(builder, self._endpoints(), stops)
        if not self._command.script.is_file():
            raise UsageError(
                f"this fabtests has no pytest suite: {self._command.script} does not exist"
            )
        self.tree = PytestTree(self.installation.prefix)
        self.tree.check_sets(options.suite)
        self._excludes = excludes_for(self.installation, self.provider, options)
        context.supervisor.secrets.learn(options.env)
        context.supervisor.secrets.learn(self._command.env_on_hosts)

    def preview(self) -> list[str]:
        if wrapper := Wrapper.of(self.context.settings):
            self._command = replace(self._command, wrapper=wrapper.shell_code(Path("LOGS")))
        forwarded = Command([], self._command.env_on_hosts)
        command = self._command.run_command(Path("SCRATCH"), "RELAY:PATH")
        return [f"# on the hosts: {str(forwarded).strip()}", str(command)]

    def run(self, recorder: Recorder, reproduce: Callable[[str], str]) -> None:
        recorder.note_hosts()
        with self.context.supervisor.scratch() as scratch, self._wrapped(recorder.logs):
            if self._names_in_shard is None:
                self._names_in_shard = self._select(scratch, recorder.logs / "collection.log")
            recorder.plan(self._names_in_shard, self.shard.properties)
            if not (wanted := list(filter(recorder.wants, self._names_in_shard))):
                return
            (scratch / WANTED).write_text(json.dumps(wanted))
            (scratch / EXCLUDES).write_text("".join(self._exclude_lines()), encoding="utf-8")
            log = recorder.logs / "runfabtests.log"
            ended = self._run_with_cores_and_ports(lambda: self._execute(scratch, log))
            reports = sorted(scratch.glob(f"{REPORT}*"))
            if scratch / REPORT in reports:  # the others are the parts of a parallel run
                reports = [scratch / REPORT]
            elif not self._early_end:
                self._early_end = FabciError(f"{_NAME} wrote no JUnit ({ended})\n{excerpt(log)}")
            readings = [self._reading(report, recorder, ended) for report in reports]
            cases = [case for reading in readings for case in reading.cases()]
        for case in (case for case in cases if case.outcome is Outcome.PASSED):
            case.outputs = [Output(one.role, log=one.log) for one in case.outputs]
        for case in cases:
            case.outputs = [*case.outputs, *self._stacks.pop(case.name, ())]
        cases += _console_diagnostics(log, readings, recorder)
        self._record(recorder, cases, wanted, reproduce)

    @contextlib.contextmanager
    def _wrapped(self, logs: Path) -> Iterator[None]:
        """Have the commands of the block use the wrapper, if there is one."""
        with contextlib.ExitStack() as held:
            if wrapper := Wrapper.of(self.context.settings):
                directory = held.enter_context(wrapper.directory(self.context, logs))
                self._command = replace(self._command, wrapper=wrapper.shell_code(directory))
            yield

    def _note_timeout(self, test: str, host: Host, log: Path, stacks: str) -> None:
        output = stacks_output(host.label("command"), log, stacks, self.context.report.out.path)
        self._stacks.setdefault(test, []).append(output)

    def _endpoints(self) -> Endpoints:
        options, hosts = self.context.settings.fabtests, self.context.hosts
        unknown = self.context.dry_run and hosts.names
        server = options.server_interface or (SERVER if unknown else hosts[0].address)
        if not self._uses_two_hosts:
            return Endpoints(server, server, options.client_interface or server)
        address = options.client_interface or (CLIENT if unknown else hosts[1].address)
        return Endpoints(server, "fabci-client", address)

    def _exclude_lines(self) -> Iterator[str]:
        """Yield the lines of the script's exclude file.

        It strips each line and treats a leading # as a comment, so patterns are padded with empty
        groups.
        """
        for text in (one.pattern.pattern.replace("\n", r"\n") for one in self._excludes):
            yield f"{'(?:)' if text[0].isspace() or text[0] == '#' else ''}{text}(?:)\n"

    def _select(self, scratch: Path, log: Path) -> list[str]:
        """Collect the tests, and return the names of this worker's."""
        options = self.context.settings.fabtests
        with self._path_with_ssh(log.with_name("collection-ssh")) as path:  # it looks for GPUs
            command = self._command.collect_command(scratch, path)
            with self.context.supervisor.start(command, log) as process:
                self._wait_unless_lost(lambda: process.exit, _COLLECTION_TIMEOUT)
        ended = process.exit
        nothing_collected = 5
        is_complete = ended and not ended.stopped and ended.status in (0, nothing_collected)
        if not is_complete or not (scratch / FOUND).exists():
            raise FabciError(f"{_NAME} could not collect its tests ({ended})\n{excerpt(log)}")
        (scratch / REPORT).unlink(missing_ok=True)
        names = {
            name: marks
            for name, marks in json.loads((scratch / FOUND).read_text()).items()
            if re.search(options.filter or "", name)
            and (options.memory == "host" or not any(map(is_device_marker, marks)))
        }
        self.of_all_workers = SelectedNames(names, [n for n in names if "unit" not in names[n]])
        return self.shard.take(list(names), str)

    def _run_with_cores_and_ports(self, work: Callable[[], Exit]) -> Exit | None:
        """Return how the script ended, or None if an error or a signal cut it short."""
        builder, endpoints = self._command.builder, self._command.endpoints
        named = shared_memory_locks({endpoints.server, endpoints.client_address})
        try:
            return run_with_cores_and_ports(
                self.context, _NAME, builder, work, self._uses_two_hosts, named
            )
        except (FabciError, Interrupted) as problem:
            self._early_end = problem
            return None

    @contextlib.contextmanager
    def _path_with_ssh(self, logs: Path) -> Iterator[str]:
        """Give a PATH on which `ssh` is fabci's relay to the hosts, during the block."""
        context, endpoints, hosts = self.context, self._command.endpoints, self.context.hosts
        aliases = {endpoints.client: hosts[self._uses_two_hosts], endpoints.server: hosts[0]}
        relay_options = RelayOptions(
            self._command.env_on_hosts, aliases, daemons=False, on_timeout=self._note_timeout
        )
        with relay(context.supervisor, hosts, hosts.local, logs, relay_options) as agent:
            yield f"{agent.parent}:{os.environ.get('PATH', os.defpath)}"

    def _wait_unless_lost(self, condition: Callable[[], object], limit: float) -> bool:
        """The relay never answers a call to a host that is lost, so that has to end the wait."""

        def unless_lost() -> object:
            self.context.hosts.check()
            return condition()

        return self.context.supervisor.wait(unless_lost, limit)

    def _execute(self, scratch: Path, log: Path) -> Exit:
        with self._path_with_ssh(log.with_name("ssh")) as path:
            (scratch / PROGRESS).touch()
            command = self._command.run_command(scratch, path)
            with self.context.supervisor.start(command, log) as process:
                try:
                    return self._follow(process, scratch / PROGRESS)
                finally:
                    self._interrupt_for_report(process, scratch)

    def _follow(self, process: Process, progress: Path) -> Exit:
        """Wait for the script to exit, for as long as it keeps finishing tests."""
        context = self.context
        limit = _ATTEMPTS * max(context.settings.fabtests.timeout, _LONGEST_OWN_LIMIT)
        with progress.open("rb") as file:

            def has_progress() -> object:
                return process.exit or progress.stat().st_size > file.tell()

            while self._wait_unless_lost(has_progress, limit):
                ended = process.exit
                if failed := set(filter(None, file.read().decode().splitlines())):
                    context.hosts.ping()  # a test often notices the loss of a host before ssh does
                    self._confirmed_failures |= failed
                if ended:
                    return ended
        raise FabciError(f"{_NAME} timed out: it finished no test in {limit:g} s")

    def _interrupt_for_report(self, process: Process, scratch: Path) -> None:
        """Send SIGINT, on which pytest writes the results that it has so far."""

        def is_written() -> bool:
            with contextlib.suppress(OSError):  # then it would go on to the serial tests
                return (scratch / f"{REPORT}.parallel").read_bytes().endswith(b"</testsuites>")
            return False

        in_serial_part, signals = is_written(), self.context.signals
        process.send(signal.SIGINT)
        self.context.supervisor.wait_despite_signals(
            lambda: process.exit or signals.repeated or (is_written() and not in_serial_part), GRACE
        )

    def _reading(self, report: Path, recorder: Recorder, ended: Exit | None) -> LogReading:
        copy = recorder.logs / report.name
        status = ended.shell_status if ended else None
        expect = Expectations("junit", marker="", status=status, allow_empty=True)
        reading = LogReading(copy, str(copy.relative_to(self.context.report.out.path)), expect)
        with report.open("rb") as raw:
            reading.problem = keep_copy(self.context, raw, copy)
        reading.accepted = recorder.accepted_diagnostics
        return reading

    def _record(
        self,
        recorder: Recorder,
        cases: Sequence[Case],
        wanted: Sequence[str],
        reproduce: Callable[[str], str],
    ) -> None:
        waiting, trouble = dict.fromkeys(wanted), self._early_end
        for case in cases:
            is_test = case.name in waiting
            # A test that pytest is interrupted in gets an element with no name and no failure.
            if not is_test and (trouble or not case.outcome.bad):
                continue
            waiting.pop(case.name, None)
            if case.outcome.bad:
                case.reproduce = reproduce(case.name if is_test else WHOLE_SUITE)
                if isinstance(trouble, HostError) and case.name not in self._confirmed_failures:
                    case.outcome, case.reason = Outcome.ERROR, str(trouble)
                    case.infrastructure = True
            case.started = case.started or time.time()
            recorder.add(case, one_of_many=True)
        if trouble:
            raise trouble
        if waiting and not (self.context.settings.fail_fast and any(c.outcome.bad for c in cases)):
            raise FabciError(
                f"{_NAME} gave no result for {len(waiting)} of its {len(wanted)} tests, "
                f"such as {next(iter(waiting))}"
            )
        recorder.account_for(list(waiting))
