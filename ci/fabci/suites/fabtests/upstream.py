"""Runs runfabtests.sh itself on a selection of tests, and reads its output."""

import math
import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.context.context import Context
from fabci.context.recorder import Recorder
from fabci.execution import stacks
from fabci.execution.short_commands import check_output
from fabci.logs.reading import Expectations, LogReading
from fabci.model.commands import Command, Exit
from fabci.model.errors import FabciError, Interrupted, UsageError
from fabci.model.results import WHOLE_SUITE, Case
from fabci.suites.fabtests.commands import (
    MULTINODE_RANKS,
    FabtestsTestBuilder,
    check_addresses,
    run_with_cores_and_ports,
)
from fabci.suites.fabtests.lists import NEGATIVE, NIC_AFFINITY, Kind
from fabci.suites.fabtests.selection import FabtestsSelection
from fabci.suites.logs import keep_copy
from fabci.suites.plan import preview

_NAME = "runfabtests.sh"
_UNSHARE_FLAGS = ("--pid", "--fork", "--kill-child", "--mount-proc")
_KILL_WARNING = "runfabtests.sh kills every process named fi_* that it can see"
_OVERHEAD_PER_TEST = 5
"""Seconds that the script may add to a test."""


def check_usage(context: Context) -> None:
    """Refuse the options that runfabtests.sh cannot honour."""
    settings, options = context.settings, context.settings.fabtests
    if context.hosts.names:
        raise UsageError(
            f"{_KILL_WARNING}, so fabci does not send it to --hosts. Use --runner native"
        )
    if settings.fail_fast or (options.jobs or 1) > 1:
        raise UsageError(
            "runfabtests.sh runs every test, one at a time: drop --fail-fast and --jobs"
        )
    if settings.wrapper or settings.gdb:
        raise UsageError("runfabtests.sh takes no --wrapper or --gdb. Use --runner native")
    check_addresses(_NAME, options)


@dataclass(frozen=True)
class UpstreamRunner:
    """Runs a selection of tests through runfabtests.sh, and records a case for each."""

    selection: FabtestsSelection

    @property
    def builder(self) -> FabtestsTestBuilder:
        return self.selection.builder

    def preview(self) -> Iterator[str]:
        yield from map(preview, self.selection.skipped)
        yield from (f"# {test.name}" for test in self.selection.tests)
        if self.selection.tests:
            yield str(self.command(Path("EXCLUDES"), self.builder.complex_config))

    def command(self, excludes: Path, config: Path | None) -> Command:
        options, sets = self.builder.options, self._sets
        general = [name for name in sets if name != NEGATIVE and not name.startswith("prov_")]
        # It has no set of the negative tests alone, and runs `quick` unless it is given a set.
        if "unit" not in general and (NEGATIVE in sets or not general):
            general.insert(0, "unit")
        server_args, client_args = map(shlex.join, self.builder.side_args())
        valued = {
            "-t": ",".join(general),
            "-T": str(math.ceil(options.timeout)),
            "-f": str(excludes),
            "-s": options.server_interface,
            "-c": options.client_interface or options.server_interface,
            "-g": options.good_address,
            "-u": config and str(config),
            "-L": server_args,
            "-C": client_args,
        }
        switches = {
            "-N": NEGATIVE not in sets,
            "-P": any(name.startswith("prov_") for name in sets),
            "-S": options.strict,
            "-b": options.oob,
            "-k": options.fork,
        }
        argv = ["bash", str(self.builder.installation.script), "-vvv"]
        argv += [word for flag, value in valued.items() if value for word in (flag, value)]
        argv += [flag for flag, given in switches.items() if given]
        argv += options.runner_args
        # Its -p goes through eval, so a path with a space in it has to come by way of PATH.
        path = f"{self.builder.installation.script.parent}:{os.environ.get('PATH', os.defpath)}"
        return Command([*argv, str(self.builder.provider)], {"PATH": path, **self.builder.env()})

    def run(self, context: Context, recorder: Recorder, reproduce: Callable[[str], str]) -> None:
        if not self.selection.tests:
            return
        log = recorder.logs / "runfabtests.log"
        with context.supervisor.scratch() as scratch:
            ended = self._execute(context, self._prepare_command(context, scratch), log)
        if not log.exists():
            context.signals.check()
        with log.open("rb") as raw:
            log.unlink()
            keep_copy(context, raw, log)
        status = ended.shell_status if ended and not ended.stopped else None
        expect = Expectations("fabtests", status=status, allow_empty=True)
        reading = LogReading(log, str(log.relative_to(context.report.out.path)), expect)
        our_names = {self._printed_name(test.name): test.name for test in self.selection.tests}
        reading.accepted = recorder.accepted_diagnostics
        reading.test_name = lambda printed: our_names.get(printed, printed)
        cases = list(self._with_native_names(reading.cases()))
        for case in cases:
            case.reproduce = reproduce(case.name) if case.outcome.bad else ""
            recorder.add(case)
        context.signals.check()
        if ended and ended.stopped:
            raise FabciError(f"{_NAME} ran out of time")
        self._check_complete(cases)

    def _check_complete(self, cases: Sequence[Case]) -> None:
        """Raise if there are fewer results than tests.

        They are counted, and not matched by name, since another version may print a name
        differently.
        """
        tests, names = self.selection.tests, {case.name for case in cases}
        cases = [case for case in cases if not case.name.startswith(WHOLE_SUITE)]
        if len(cases) < len(tests) and WHOLE_SUITE not in names:
            lost = next(test.name for test in tests if test.name not in names)
            raise FabciError(
                f"{_NAME} gave no result for {len(tests) - len(cases)} of its {len(tests)} tests, "
                f"such as {lost}"
            )

    @property
    def _sets(self) -> list[str]:
        return list(dict.fromkeys(self.selection.sets[test.name] for test in self.selection.tests))

    def _prepare_command(self, context: Context, scratch: Path) -> Command:
        """Return the script's command. The filter, shard and excludes become one exclude file."""
        wanted = {test.name for test in self.selection.tests}
        lists = self.builder.installation.test_lists().sets.values()
        unwanted = {line for lines in lists for line in lines} - wanted
        patterns = sorted(f"^{re.sub(r'[^A-Za-z0-9 _-]', '.', line)}$" for line in unwanted)
        (scratch / "excludes").write_text("".join(f"{one}\n" for one in ["^$", *patterns]))
        config = self.builder.complex_config and Path("complex.test")
        if config and self.builder.complex_config:
            (scratch / config).symlink_to(self.builder.complex_config.resolve())
        command = self.command(Path("excludes"), config)
        if unshare := _pid_namespace_command():
            context.console.warn(
                f"{_KILL_WARNING}. It runs in a PID namespace, where it sees only its own"
            )
        else:
            context.console.warn(
                f"{_KILL_WARNING}, other runs' too. No PID namespace is available here"
            )
        env = {**command.env, **stacks.stand_in_for_timeout(scratch, command.env["PATH"] or "")}
        return Command([*unshare, *command.argv], env, scratch)

    def _execute(self, context: Context, command: Command, log: Path) -> Exit | None:
        """Return how the script ended, or None if fabci received a signal."""
        limit = (self.builder.options.timeout + _OVERHEAD_PER_TEST) * (
            len(self.selection.tests) + 1
        )
        tests = self.selection.tests
        try:
            return run_with_cores_and_ports(
                context,
                _NAME,
                self.builder,
                lambda: context.hosts.local.run(command, log, limit),
                cores_per_side=max(test.cores_per_side for test in tests),
            )
        except Interrupted:
            return None

    def _with_native_names(self, cases: Iterator[Case]) -> Iterator[Case]:
        """Name the cases as the native runner does, so that known failures and history match."""
        waiting = {self._printed_name(test.name): test.name for test in self.selection.tests}
        printed = set(waiting)
        for case in cases:
            name = re.sub(r" #\d+$", "", case.name)
            if name in waiting:
                case.name = waiting.pop(name)
            elif case.reason == "Excluded" or (name in printed and not case.outcome.bad):
                continue
            elif name.startswith(NIC_AFFINITY) and name not in printed:
                continue  # the script runs all of these, whatever is excluded
            yield case

    def _printed_name(self, line: str) -> str:
        """Return the name that runfabtests.sh prints for a line of its lists."""
        kind = self.selection.kinds[line]
        if kind in (Kind.UBERTEST, Kind.NIC_AFFINITY):
            return line
        for placeholder, address in self.builder.addresses().items():
            line = line.replace(placeholder, address)
        ranks = f" -n {MULTINODE_RANKS}" if kind is Kind.MULTINODE else ""
        return f'{line}{ranks} -p "{self.builder.provider}"'


def _pid_namespace_command() -> list[str]:
    """Return the words that start a command in a new PID namespace, or none if that fails here."""
    for as_user in ([], ["--map-current-user"]):
        command = ["unshare", *as_user, *_UNSHARE_FLAGS]
        if check_output(*command, "true") is not None:
            return command
    return []
