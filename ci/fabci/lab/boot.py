"""Writes a lab's files, starts its first process and waits until all of it answers."""

import contextlib
import os
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from fabci.context.context import Context
from fabci.execution.ports import reserve_port
from fabci.execution.process_tree import process_info
from fabci.lab import loopback, namespaces, slurm, ssh
from fabci.lab.layout import Lab
from fabci.lab.plans import Step
from fabci.model import values
from fabci.model.errors import InfrastructureError

_START_LIMIT = 60
_LOG_LINES = 5


@contextlib.contextmanager
def booted(context: Context, lab: Lab) -> Iterator[None]:
    """Fill in `lab` and start it. It stays only if the block ends well."""
    with contextlib.ExitStack() as held:
        ports = values.port_range(context.settings.ports)

        def free_port() -> int:
            return held.enter_context(reserve_port(ports))

        command = _prepare(context, lab, free_port)
        with lab.path("init.log").open("ab") as log:
            init = subprocess.Popen(
                [*command, repr(lab.expires)],
                cwd="/",
                env={**os.environ, **slurm.environment(lab), lab.variable: "init"},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                start_new_session=True,
            )
        assert init.stdin is not None
        held.enter_context(init.stdin)
        info = process_info(init.pid)
        lab.pid, lab.started = init.pid, info.started if info else 0
        enter = [] if lab.shape.loopback else namespaces.enter(lab)
        # Written in place: replacing the file would undo what the hosts mount over it.
        lab.path(ssh.CONFIG).write_text(ssh.client_config(lab, enter))
        if lab.shape.slurm and enter:
            slurm.write_clients(lab, enter)

        def wait_for(what: str, condition: Callable[[], bool]) -> None:
            if not context.signals.wait_for(lambda: _check(lab, init) or condition(), _START_LIMIT):
                raise InfrastructureError(f"{what} did not start within {_START_LIMIT} s")

        for host in lab.hosts:
            wait_for(f"the sshd of {host.name}", ssh.pid_file(lab, host).exists)
        if lab.shape.slurm:
            wait_for("Slurm", lambda: slurm.is_ready(lab, enter))
        yield
        init.stdin.write(b"\n")


def _prepare(context: Context, lab: Lab, free_port: Callable[[], int]) -> list[str]:
    shape = lab.shape
    if shape.loopback:
        lab.hosts = loopback.hosts([free_port() for _ in range(shape.count)])
    else:
        lab.hosts = namespaces.hosts(shape.count)
    ssh.make_keys(lab)
    host_command = loopback.host_command if shape.loopback else namespaces.host_command
    for host in lab.hosts:
        lab.path(host.name).mkdir()
    daemons = []
    if shape.slurm:
        slurm.configure(lab, "127.0.0.1" if shape.loopback else namespaces.GATEWAY, free_port)
        daemons += slurm.controller(lab)
    for host in lab.hosts:
        sshd = ssh.server(lab, host, slurm.environment(lab))
        command = host_command(lab, host, [sshd, slurm.node(lab, host)] if shape.slurm else [sshd])
        daemons.append(Step(command, log=str(lab.path(host.name, "init.log"))))
    if shape.loopback:
        return loopback.lab_command(lab, daemons, context.console.note)
    return namespaces.lab_command(lab, daemons)


def _check(lab: Lab, init: subprocess.Popen[bytes]) -> bool:
    """Raise, with its last words, if a part of the lab has ended. Otherwise false."""
    logs = [sign.with_suffix(".log") for sign in lab.path().glob("*/*.ended")]
    if init.poll() is not None:
        logs.append(lab.path("init.log"))
    if logs:
        part = logs[0].relative_to(lab.path()).with_suffix("")
        raise InfrastructureError(f"the lab did not start: {part} ended{_last_words(logs[0])}")
    return False


def _last_words(log: Path) -> str:
    lines = log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
    return "".join(f"\n    {line}" for line in lines)
