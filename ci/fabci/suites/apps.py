"""Runs any program as a test: a server with its client, or a single program."""

import dataclasses
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from fabci.builds.under_test import note_commands
from fabci.context.context import Context
from fabci.execution.backtraces import protect_from_core_dump
from fabci.execution.files import short_digest
from fabci.execution.host import Host
from fabci.model.commands import PORT, Command, Expect, Ready, Side, Test
from fabci.model.errors import UsageError
from fabci.suites.cells import cell_of_program
from fabci.suites.naming import name_suite
from fabci.suites.plan import (
    SuitePlan,
    hosts_needed,
    leave_to_verdict,
    run_plan,
)


def app_side(
    role: str,
    command: Command,
    expect: Expect,
    env: dict[str, str],
    cpus: Sequence[int],
    host: int = 0,
) -> Side:
    """Return one side of a test.

    It runs in the directory where fabci was started, since its command may name relative paths.
    """
    placed = dataclasses.replace(command, env={**env, **command.env}, cwd=Path.cwd(), cpus=cpus)
    return Side(role, protect_from_core_dump(placed), expect, host)


def default_readiness(server: Command) -> Ready:
    """Wait for the server's port if it is given one, and otherwise for any socket of its own."""
    return Ready(ports=[PORT]) if _is_given_port(server) else Ready(any_socket=True)


def _is_given_port(server: Command) -> bool:
    return any(PORT in (text or "") for text in (*server.argv, *server.env.values()))


def default_name(sides: Sequence[Side]) -> str:
    """Return the program's name with a digest of the commands.

    So only a repeat of the same commands replaces an earlier result.
    """
    commands = "\n".join(str(Command(side.command.argv, side.command.env)) for side in sides)
    return f"{Path(sides[0].command.argv[0]).name}-{short_digest(commands)}"


def run_app(
    context: Context, kind: str, test: Test, *, pin: bool = False, each_host: bool = False
) -> None:
    """Run one test, or a copy of it on each host, as a suite that is named `kind(...)`."""
    if PORT in test.ready.ports and not _is_given_port(test.sides[0].command):
        raise UsageError(
            f"--ready port waits for {PORT}, which the server is not given. Use port:N"
        )
    for side in test.sides:
        context.supervisor.secrets.learn(side.command.env)
    note_commands(context, [side.command for side in test.sides])
    if not context.hosts.names:
        test = _pinned(test, [context.hosts.local], pin=pin)
    tests = _on_each_host(context, test) if each_host else [test]

    def on_hosts(plan: SuitePlan, _logs: Path) -> SuitePlan:
        if context.dry_run or not context.hosts.names:
            return plan
        pinned = (_pinned(one, list(context.hosts), pin=pin) for one in tests)
        return dataclasses.replace(plan, items=[provide_programs(context, one) for one in pinned])

    with context.hosts.only_first(hosts_needed(tests)):
        program = [_identity(side.command) for side in test.sides] + [["each host"]] * each_host
        name = name_suite(context, kind, [test.name, *context.hosts.name_parts], program)
        words = [word for side in test.sides for word in side.command.argv]
        plan = SuitePlan(
            name.text,
            tests,
            name.properties | cell_of_program(context, words),
            jobs=len(tests),
            complete=on_hosts,
            require_pass=leave_to_verdict,
        )
        run_plan(context, plan)


def _on_each_host(context: Context, test: Test) -> list[Test]:
    """Return a copy of a test for each host, even for one that is named several times."""
    names = context.hosts.names or [context.hosts.local.facts.hostname]
    return [
        dataclasses.replace(
            test,
            name=f"{test.name} on {name}",
            sides=[dataclasses.replace(test.sides[0], host=names.index(name))],
        )
        for name in dict.fromkeys(names)
    ]


def _identity(command: Command) -> list[object]:
    """Return what distinguishes a command from others that may have the same name.

    The directory is part of it, unless every word is an absolute path: any other word can mean
    something else in another directory.
    """
    program, *arguments = command.argv
    found = program if "/" in program else shutil.which(program) or program
    is_absolute = "/" in program and all(word.startswith("/") for word in arguments)
    directory = None if is_absolute else command.cwd
    return [Path(found).absolute(), arguments, sorted(command.env.items()), directory]


def _pinned(test: Test, hosts: Sequence[Host], *, pin: bool) -> Test:
    """Check the CPUs that the sides ask for.

    With `pin`, side N gets its host's Nth CPU, or the last one if there are too few.
    """
    sides = []
    for index, side in enumerate(test.sides):
        host, cpus = hosts[(side.host or 0) % len(hosts)], side.command.cpus
        allowed = set(host.facts.cpus) if host.name else os.sched_getaffinity(0)
        if outside := sorted(set(cpus) - allowed):
            role = host.label(side.role)
            raise UsageError(f"cannot pin the {role} to CPU {outside[0]}: fabci may not run there")
        if pin and not cpus:
            cpus = [host.facts.cpus[min(index, len(host.facts.cpus) - 1)]]
        sides.append(
            dataclasses.replace(side, command=dataclasses.replace(side.command, cpus=cpus))
        )
    return dataclasses.replace(test, sides=sides)


def provide_programs(context: Context, test: Test) -> Test:
    """Copy each program that is named by its path to the hosts that lack it.

    A side whose host lacks the working directory runs in a scratch directory.
    """
    sides = []
    for side in test.sides:
        (program, *arguments), here = side.command.argv, side.command.cwd or Path.cwd()
        if "/" in program and (path := Path(os.path.abspath(here / program))).is_file():  # noqa: PTH100
            context.hosts.provide(path, exact=not Path(program).is_absolute())
            command = dataclasses.replace(side.command, argv=[str(path), *arguments])
            side = dataclasses.replace(side, command=command)
        if context.hosts[side.host or 0].check_output("test", "-d", here) is None:
            side = dataclasses.replace(side, command=dataclasses.replace(side.command, cwd=None))
        sides.append(side)
    return dataclasses.replace(test, sides=sides)
