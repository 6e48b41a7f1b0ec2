"""Any program as a test: a server with its client, or one program talking to itself."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from fabci.execution.backtraces import sparing_files
from fabci.execution.files import short_digest
from fabci.machine.cpus import usable_cpus
from fabci.model.commands import PORT, Command, Expect, Ready, Side, Test
from fabci.model.errors import UsageError
from fabci.run import Run
from fabci.suites.preview import preview


def app_side(
    role: str, command: Command, expect: Expect, env: dict[str, str], cpus: Sequence[int]
) -> Side:
    """A side that runs where fabci was started, since its command may name relative paths."""
    if outside := sorted(set(cpus) - os.sched_getaffinity(0)):
        raise UsageError(f"cannot pin the {role} to CPU {outside[0]}: fabci may not run there")
    placed = dataclasses.replace(command, env={**env, **command.env}, cwd=Path.cwd(), cpus=cpus)
    return Side(role, sparing_files(placed), expect)


def nth_cpu(index: int) -> list[int]:
    """The CPU for `--pin`: the last one when there are too few."""
    cpus = usable_cpus()
    return [cpus[min(index, len(cpus) - 1)]]


def default_readiness(server: Command) -> Ready:
    """A server that is told its port must open that one. Any other may open any."""
    return Ready(ports=[PORT]) if _is_told_its_port(server) else Ready(any_socket=True)


def _is_told_its_port(server: Command) -> bool:
    return any(PORT in (text or "") for text in (*server.argv, *server.env.values()))


def default_name(sides: Sequence[Side]) -> str:
    """The program's name and a digest of the commands, so that only a repeat replaces a result."""
    commands = "\n".join(str(Command(side.command.argv, side.command.env)) for side in sides)
    return f"{Path(sides[0].command.argv[0]).name}-{short_digest(commands)}"


def run_app(run: Run, kind: str, test: Test) -> None:
    if PORT in test.ready.ports and not _is_told_its_port(test.sides[0].command):
        raise UsageError(
            f"--ready port waits for {PORT}, which the server is not given. Use port:N"
        )
    for side in test.sides:
        run.supervisor.secrets.learn(side.command.env)
    if run.dry_run:
        run.console.say(preview(test))
        return
    with run.suite(f"{kind}({test.name})", {}) as recorder:
        recorder.run_tests([test], lambda _: run.reproduce(), jobs=1)
