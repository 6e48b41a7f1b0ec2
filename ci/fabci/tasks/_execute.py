"""One call of a task: flags become settings, and errors become messages and exit codes."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
from invoke.context import Context
from invoke.exceptions import Exit

from fabci.execution.host import LocalHost
from fabci.execution.hosts import Hosts
from fabci.execution.signals import Signals
from fabci.execution.supervisor import Supervisor
from fabci.machine.cpus import usable_cpus
from fabci.machine.toolchain import describe_platform
from fabci.model import errors
from fabci.model.errors import FabciError, Interrupted
from fabci.model.invocation import Invocation
from fabci.model.results import exit_code
from fabci.model.secrets import Secrets
from fabci.model.settings import Settings
from fabci.readers.hosts import allocated_nodes, read_hosts
from fabci.readers.settings import Override, variables_in_effect
from fabci.reports.agenda import Agenda
from fabci.reports.console import Console
from fabci.reports.details import short_path
from fabci.reports.directory import OutputDirectory
from fabci.run import Reported, Run
from fabci.tasks._call import Call
from fabci.tasks._chain import Planned, chain_of
from fabci.tasks._settings import given_flags, overrides_of, usable_settings

if TYPE_CHECKING:
    from fabci.tasks._flags import FabciTask

_AXES = ("compiler", "mode", "label", "arch", "provider", "util", "worker")
_MAY_BE_SIGNED = ("installer_url", "impi_url")
_NOT_OF_THE_CALL = ("FABCI_OUT", "FABCI_RERUN", "FABCI_HISTORY_RECORD")


class Ending(NamedTuple):
    code: int
    skipped: str | None = None
    """Why the task was skipped as a whole."""
    fleet: str | None = None


def call_task(task: FabciTask, context: Context, flags: Mapping[str, Any]) -> None:
    chain = chain_of(context)
    given = chain.begin(task, given_flags(flags))
    ending = execute(task, given, under=chain.settings_for(task), later=chain.later)
    chain.end(task, ending.code, ending.fleet)
    if ending.code:
        raise Exit(code=ending.code)


def execute(
    task: FabciTask,
    flags: Mapping[str, Any],
    *,
    inherit: bool = True,
    under: Sequence[Override] = (),
    later: Sequence[Planned] = (),
    transcript: Path | None = None,
) -> Ending:
    """Run a task.

    `later` are the tasks that are to follow it, for `rerun-failed` to know if they never do.
    `under` are the settings of a task that calls this one, which only its own flags beat.
    With a `transcript` it prints to that file, and tells the CI system nothing.
    """
    secrets = Secrets()
    secrets.learn(os.environ)
    console = Console(secrets, transcript)
    call, code = None, 0
    problem: BaseException | None = None
    with Signals() as signals:
        try:
            with contextlib.ExitStack() as held:
                named, task = task, task.chosen_by(given_flags(flags))
                settings, given = usable_settings(task, given_flags(flags), inherit, under, console)
                for env in settings.environments():
                    secrets.learn(env)
                supervisor = held.enter_context(
                    Supervisor(Path(settings.state), signals, secrets, settings.max_log)
                )
                variables = _variables(task, settings)
                invocation = Invocation(_program(), task.typed_name, given, variables, os.getcwd())  # noqa: PTH109
                out = OutputDirectory(Path(settings.out))
                dry_run = bool(given.get("dry_run"))
                hosts = held.enter_context(_hosts(task, settings, supervisor))
                pledge = out.pledge(_cell_of(task, settings))
                run = Run(
                    settings, invocation, supervisor, console, out, dry_run, held, hosts, pledge
                )
                call = Call(run, given, [*under, *overrides_of(task, given)])
                _plan(run, named, flags, later)
                signals.check()
                _perform(task, call)
            signals.check()
        except Reported as error:
            # The report's verdict decides, in which a real failure outranks infrastructure.
            code = (exit_code(call.run.suites) if call else 0) or error.exit_code
            problem = error
        except (FabciError, Interrupted, OSError) as error:
            code, problem = _complain(console, error), error
        if call:
            code = _conclude(call, code, problem)
        if lost := console.lost_output(has_report=bool(call and call.run.suites)):
            code = max(code, _complain(console, lost))
        if signals.received:
            code = Interrupted(signals.received).exit_code
    return Ending(code, call.run.skipped, call.fleet) if call else Ending(code)


def _plan(run: Run, task: FabciTask, flags: Mapping[str, Any], later: Sequence[Planned]) -> None:
    def call_of(task: FabciTask, flags: Mapping[str, Any]) -> Invocation:
        kept = {name: value for name, value in given_flags(flags).items() if name != "out"}
        return dataclasses.replace(run.invocation, task=task.typed_name, flags=kept)

    due = [call_of(*one) for one in later if one[0].can_rerun and not one[1].get("dry_run")]
    run.agenda = Agenda(call_of(task, flags), due)
    for stored in (run.invocation, *due):
        run.supervisor.secrets.learn_from_words(stored.words())
        for name, value in {**stored.variables, **stored.flags}.items():
            if name.lower().endswith(_MAY_BE_SIGNED):
                run.supervisor.secrets.learn_from_download(str(value))


def _perform(task: FabciTask, call: Call) -> None:
    run, retries = call.run, task.flags.get("retries")
    run.can_rerun = task.can_rerun
    if task.can_rerun and not run.dry_run:
        run.pledge.call = run.stored_invocation
        run.pledge.make()
    if not retries or run.dry_run or not (run.settings.rerun or run.settings.retries):
        task.body(call)
        return
    from fabci.tasks import _again

    if run.settings.rerun:
        _again.go_on_from_report(run)
    task.body(call)
    if retries.setting == "retries":  # a pipeline has its own, for jobs
        _again.retry(run, lambda: task.body(call))


def _cell_of(task: FabciTask, settings: Settings) -> str:
    """The task, and what tells its cells apart."""
    keys = (task.flags[name].setting for name in _AXES if name in task.flags)
    axes = (operator.attrgetter(key)(settings) for key in keys if key)
    return "-".join([task.typed_name, *(str(axis) for axis in axes if axis)])


def _hosts(task: FabciTask, settings: Settings, supervisor: Supervisor) -> Hosts:
    local = LocalHost(supervisor, describe_platform(), usable_cpus())
    names, options = [], settings.ssh
    if "hosts" in task.flags:
        nodes = allocated_nodes(os.environ)
        is_elsewhere = len(nodes) > 1 or not os.environ.get("SLURMD_NODENAME")
        names = read_hosts(settings.hosts) if settings.hosts else nodes * is_elsewhere
        if options.through == "auto" and names and set(names) <= set(nodes):
            options = msgspec.structs.replace(options, through="srun")
    return Hosts(supervisor, local, names, options, Path(settings.out, "known_hosts"))


def _complain(console: Console, error: BaseException) -> int:
    console.note(f"fabci: {errors.explain(error)}")
    console.annotate("error", "fabci", errors.explain(error))
    return errors.exit_code_for(error)


def _conclude(call: Call, code: int, problem: BaseException | None) -> int:
    run = call.run
    verdict = exit_code(run.suites) if run.suites and not run.skipped else 0
    code = code or verdict or call.exit_code
    try:
        if run.settle_pledge(problem) or run.suites:
            run.out.publish(run.suites, tap=run.settings.tap, to_ci=not run.console.transcript)
    except (FabciError, OSError) as error:
        trouble = _complain(run.console, error)
        code = code or trouble
    if run.suites and run.settings.history.record and not run.dry_run:
        from fabci.history.recording import record

        record(run)
    if call.answer is not None and not code:
        run.console.answer(call.answer)
    elif run.suites and code != errors.EXIT_USAGE:
        call.summarize(run.suites)
    return code


def _variables(task: FabciTask, settings: Settings) -> dict[str, str]:
    variables = variables_in_effect(on_ec2=task.is_on_ec2)
    variables |= {"FABCI_EC2_FLEET": settings.ec2.fleet} if settings.ec2.fleet else {}
    return {name: value for name, value in variables.items() if name not in _NOT_OF_THE_CALL}


def _program() -> str:
    """How the user can type this fabci: under `make`, its virtual environment is not active."""
    beside_python = Path(sys.executable).with_name("fabci")
    on_path = shutil.which("fabci")
    if beside_python.exists() and (not on_path or not beside_python.samefile(on_path)):
        return short_path(beside_python)
    return "fabci"
