"""One call of a task: flags become settings, and errors become messages and exit codes."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from fabci.config.hosts import allocated_nodes, read_hosts
from fabci.config.loading import Override, variables_in_effect
from fabci.config.settings import Settings
from fabci.context.context import Context, OpenReport
from fabci.context.recorder import Reported
from fabci.execution.host import LocalHost
from fabci.execution.hosts import Hosts
from fabci.execution.machine.cpus import usable_cpus
from fabci.execution.machine.modules import SoftwareEnvironment
from fabci.execution.machine.toolchain import describe_platform
from fabci.execution.signals import Signals
from fabci.execution.supervisor import Supervisor
from fabci.model.errors import FabciError, Interrupted
from fabci.model.invocation import Invocation
from fabci.model.secrets import Secrets
from fabci.reports.console import Console
from fabci.reports.directory import OutputDirectory
from fabci.results.verdict import judge
from fabci.runtime import diagnosis
from fabci.runtime.call import Call
from fabci.runtime.chain import Chain
from fabci.runtime.conclusion import complain, conclude, recent_runs
from fabci.runtime.definition import Trait
from fabci.runtime.planning import TaskGroup, cell_of, program_name, task_record
from fabci.runtime.refusals import record_refusal
from fabci.runtime.retries import go_on_from_report, retry
from fabci.runtime.task_settings import given_flags, overrides_of, usable_settings

if TYPE_CHECKING:
    from fabci.runtime.definition import TaskDefinition

_NOT_OF_THE_CALL = ("FABCI_OUT", "FABCI_RERUN", "FABCI_HISTORY_RECORD")


class TaskExit(NamedTuple):
    """How a call of a task has ended."""

    code: int
    skipped: str | None = None
    """Why the task was skipped as a whole."""
    fleet: str | None = None
    """The output directory that records the EC2 resources which the task has created, if any."""
    result: object = None
    """What the task returns when it is called from Python."""


def execute_in_chain(task: TaskDefinition, chain: Chain, flags: Mapping[str, Any]) -> TaskExit:
    given = chain.begin(task, given_flags(flags))
    group = TaskGroup(chain.id, chain.later)
    ending = execute(task, given, under=chain.settings_for(task), group=group)
    chain.end(task, ending.code, ending.fleet)
    return ending


def execute(
    task: TaskDefinition,
    flags: Mapping[str, Any],
    *,
    inherit: bool = True,
    under: Sequence[Override] = (),
    group: TaskGroup | None = None,
    transcript: Path | None = None,
) -> TaskExit:
    """Run a task.

    `under` holds settings from the calling task, which this task's own flags override. With
    `inherit`, it may take flags that an earlier task stored in the report. With a `transcript`, it
    prints to that file and tells the CI system nothing.
    """
    secrets = Secrets()
    secrets.learn(os.environ)
    console = Console(secrets, transcript)
    call, code, named, group = None, 0, task, group or TaskGroup()
    problem: BaseException | None = None
    with Signals() as signals, contextlib.ExitStack() as until_the_end:
        try:
            with contextlib.ExitStack() as held:
                task = task.chosen_by(given_flags(flags))
                settings, given = usable_settings(task, given_flags(flags), inherit, under, console)
                for env in settings.environments():
                    secrets.learn(env)
                supervisor = held.enter_context(
                    Supervisor(Path(settings.state), signals, secrets, settings.max_log)
                )
                variables = _variables(task, settings)
                here = str(Path.cwd())
                invocation = Invocation(program_name(), task.typed_name, given, variables, here)
                out = OutputDirectory(Path(settings.out), functools.partial(recent_runs, settings))
                dry_run = bool(given.get("dry_run"))
                hosts = held.enter_context(_hosts(task, settings, supervisor))
                record = task_record(named.typed_name, flags, invocation, group, out, secrets)
                record.task.cell, record.task.can_rerun = (
                    cell_of(task, settings),
                    task.has(Trait.ADDS_RESULTS),
                )
                until_the_end.callback(record.leave)
                report = OpenReport(out, record)
                context = Context(
                    settings, invocation, supervisor, console, hosts, dry_run, held, report
                )
                call = Call(context, given, [*under, *overrides_of(task, given)])
                signals.check()
                _perform(task, call)
            signals.check()
        except Reported as error:
            # The report's verdict decides, in which a real failure outranks infrastructure.
            code = (
                judge(call.context.report.suites).exit_code
                if call and call.context.report.suites
                else 0
            )
            code, problem = code or error.exit_code, error
        except (FabciError, Interrupted, OSError) as error:
            code, problem = complain(console, error), error
        if call:
            code = conclude(call, code, problem, records_refusals=group.records_refusals)
        elif problem and not flags.get("dry_run"):
            record_refusal(named.typed_name, given_flags(flags), problem, group, secrets)
        if lost := console.lost_output(has_report=bool(call and call.context.report.suites)):
            code = max(code, complain(console, lost))
        if signals.received:
            code = Interrupted(signals.received).exit_code
    return (
        TaskExit(code, call.context.report.skipped, call.fleet, call.result)
        if call
        else TaskExit(code)
    )


def _perform(task: TaskDefinition, call: Call) -> None:
    runs_tests = any(flag.setting == "until_fail" for flag in task.flags.values())
    context = call.context = diagnosis.checked(call.context, runs_tests=runs_tests)
    context.report.can_rerun = task.has(Trait.CAN_RERUN)
    if allowance := task.flags.get("allow_empty"):
        setting = allowance.setting and operator.attrgetter(allowance.setting)(context.settings)
        context.report.allow_empty = bool(setting or call.flags.get("allow_empty"))
    if (
        not context.dry_run
        and task.has(Trait.ADDS_RESULTS)
        and not task.has(Trait.STORES_PLAN_ITSELF)
    ):
        context.report.task.start()
    elif not context.dry_run:
        with contextlib.suppress(FabciError, OSError):  # this task may have no use for the report
            if context.report.out.is_left_from_an_earlier_build:
                context.report.out.unpublish()
    if task.has(Trait.KEEPS_PASSES) and context.settings.rerun and not context.dry_run:
        go_on_from_report(call)
    try:
        task.body(call)
        if task.has(Trait.RETRIES_TESTS) and context.settings.retries and not context.dry_run:
            retry(call, task.body)
    except SystemExit as error:  # its code could be 0, and fabci's own tasks never raise it
        raise FabciError(f"a plug-in called sys.exit({error.code!r})") from None


def _hosts(task: TaskDefinition, settings: Settings, supervisor: Supervisor) -> Hosts:
    local = LocalHost(supervisor, describe_platform(), usable_cpus())
    names, options = [], settings.ssh
    if task.has(Trait.ON_HOSTS):
        nodes = allocated_nodes(os.environ)
        is_elsewhere = len(nodes) > 1 or not os.environ.get("SLURMD_NODENAME")
        names = read_hosts(settings.hosts) if settings.hosts else nodes * is_elsewhere
        if options.through == "auto" and names and set(names) <= set(nodes):
            options = msgspec.structs.replace(options, through="srun")
    hosts = Hosts(supervisor, local, names, options, Path(settings.out, "known_hosts"))
    if task.has(Trait.ON_HOSTS):  # What a compiler has built may need its libraries.
        hosts.use(SoftwareEnvironment.of(settings.compilers.get(settings.compiler), settings))
    return hosts


def _variables(task: TaskDefinition, settings: Settings) -> dict[str, str]:
    variables = variables_in_effect(on_ec2=task.has(Trait.ON_EC2))
    variables |= {"FABCI_EC2_FLEET": settings.ec2.fleet} if settings.ec2.fleet else {}
    return {name: value for name, value in variables.items() if name not in _NOT_OF_THE_CALL}
