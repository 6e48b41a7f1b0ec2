"""Starts and removes labs, and disconnects and reconnects their hosts."""

import contextlib
import functools
import os
import re
import secrets
import shlex
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from fabci.context.context import Context
from fabci.execution import cleanup
from fabci.execution.files import remove_tree, short_digest
from fabci.execution.ledger import Directory, Ledger, MarkedProcesses
from fabci.execution.locks import reserve_port, wait_for_claim
from fabci.execution.process_tree import process_info
from fabci.lab import guests, loopback, namespaces, slurm, ssh
from fabci.lab.guest_image import GuestImage, provide_image
from fabci.lab.layout import InitStep, Lab, LabSpec, program
from fabci.model import values
from fabci.model.commands import Command
from fabci.model.debug_log import logger
from fabci.model.errors import InfrastructureError, UsageError

_START_LIMIT = 60
_BOOT_LIMIT = 300
"""Seconds for an emulated guest, which may have to share a busy machine with many others."""
_LOG_LINES = 5


def up(context: Context, name: str, shape: LabSpec, lifetime: float) -> Lab:
    """Return the running lab of this name and specification, starting it if there is none."""
    directory = _directory(context, name)
    shape = _supported_spec(context, shape, directory)
    with _lab_lock(context, directory):
        if not (lab := Lab.running_in(directory)):
            _remove(context, name)
            image = None
            if shape.guests:
                guests.check(shape.guests, shape.count)
                image = provide_image(context, shape.guests)
            lab = Lab(str(directory), secrets.token_hex(8), shape, time.time() + lifetime, [])
            _start(context, name, lab, image)
        elif lab.shape != shape:
            raise UsageError(
                f'lab "{name}" is already up, with {shlex.join(lab.shape.flags())}. '
                "Run lab.down first, or choose another --name"
            )
    place = "on loopback" if shape.loopback else "in namespaces"
    if shape.guests:
        place = f"in {'emulated' if shape.guests.is_emulated else 'KVM'} guests with Soft-RoCE"
    context.console.note(f'lab "{name}" is up {place} until {cleanup.local_time(lab.expires)}')
    return lab


def down(context: Context, name: str) -> None:
    """Stop a lab and remove its files. It need not exist."""
    directory = _directory(context, name)
    with _lab_lock(context, directory):
        existed = directory.exists()
        _remove(context, name)
    context.console.note(f'removed lab "{name}"' if existed else f'there is no lab "{name}"')


def set_link(context: Context, name: str, host: str, *, connected: bool) -> None:
    """Disconnect a host from the network, or connect it again."""
    if not (lab := Lab.running_in(_directory(context, name))):
        raise UsageError(f'lab "{name}" is not up. Start it with lab.up')
    kind = guests if lab.shape.guests else loopback if lab.shape.loopback else namespaces
    kind.set_link(lab, lab.host(host), connected=connected)


def exports(lab: Lab) -> list[str]:
    """Return shell code that points fabci at the lab."""
    variables = {
        "FABCI_SSH_CONFIG": str(lab.path(ssh.CONFIG)),
        "FABCI_HOSTS": ",".join(host.name for host in lab.hosts),
        **slurm.environment(lab),
    }
    if lab.shape.guests:
        variables |= {k: os.environ.get(k, v) for k, v in guests.settings_variables().items()}
    lines = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    if lab.shape.slurm and not lab.shape.loopback:
        lines.append(f'export PATH={shlex.quote(str(lab.path("bin")))}:"$PATH"')
    return lines


def _supported_spec(context: Context, shape: LabSpec, directory: Path) -> LabSpec:
    """Return the specification as this machine can provide it, or raise if that will not do."""
    if found := re.search(r'["\\%$:\x00-\x1f]', str(directory)):
        raise UsageError(
            f"a lab cannot be in {directory}, because of the {found[0]!r}. "
            "Set FABCI_STATE to another directory"
        )
    ssh.check(shape.sshd_options)
    if shape.guests:
        return shape
    program("sshd")
    obstacle = None if shape.loopback else namespaces.why_unavailable()
    if shape.private and (shape.loopback or obstacle):
        raise UsageError(f"--private needs namespaces, but {obstacle or '--loopback uses none'}")
    for private in shape.private:
        if Path(private).is_relative_to(directory):
            raise UsageError(f"--private: {private} is the lab's own, and its hosts need it")
    if shape.slurm:
        slurm.check(accounting=shape.accounting)
    if obstacle:
        context.console.note(f"{obstacle}, so the hosts are on loopback")
    return msgspec.structs.replace(shape, loopback=shape.loopback or bool(obstacle))


def _start(context: Context, name: str, lab: Lab, image: GuestImage | None) -> None:
    # This process owns the ledger until the lab is complete, so `cleanup` removes a lab that
    # was only half started.
    ledger = _ledger(context, name)
    try:
        ledger.add(Directory(lab.directory))
        if lab.shape.slurm or image:
            ledger.add(Directory(str(lab.shortcut)))
        ledger.add(MarkedProcesses(f"{lab.variable}="))
        lab.path().mkdir(mode=0o700, parents=True)
        with booted(context, lab, image):
            context.signals.check()
        ledger.keep(lab.expires)
        lab.save()
    except BaseException:
        _remove(context, name)
        raise


def _remove(context: Context, name: str) -> None:
    for step in list(cleanup.release(_ledger(context, name).path)):
        if step.failed:
            raise InfrastructureError(step.text)
    remove_tree(_directory(context, name))


def _ledger(context: Context, name: str) -> Ledger:
    return Ledger(Path(context.settings.state), f"lab-{name}")


def _directory(context: Context, name: str) -> Path:
    return Path(context.settings.state).resolve() / "labs" / name


def _lab_lock(context: Context, directory: Path) -> socket.socket:
    """Keep other fabci processes off a lab. It is no lock file, as that would outlast the lab."""
    return wait_for_claim(f"lab/{short_digest(str(directory), 32)}", context.signals)


@contextlib.contextmanager
def booted(context: Context, lab: Lab, image: GuestImage | None) -> Iterator[None]:
    """Write a lab's files, start its first process and wait until all of it answers.

    This fills in the hosts and the pid of `lab`. If the block raises, the lab stops itself.
    """
    with contextlib.ExitStack() as held:
        ports = values.port_range(context.settings.ports)

        def free_port() -> int:
            return held.enter_context(reserve_port(ports))

        command = _prepare(context, lab, image, free_port)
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
        logger.info("started the lab as pid %d: %s", init.pid, Command(command))
        assert init.stdin is not None
        held.enter_context(init.stdin)
        info = process_info(init.pid)
        lab.pid, lab.started = init.pid, info.started if info else 0
        enter = namespaces.enter(lab) if lab.shape.in_namespaces else []
        # Written in place: replacing the file would undo what the hosts mount over it.
        lab.path(ssh.CONFIG).write_text(ssh.client_config(lab, enter))
        if lab.shape.slurm and enter:
            slurm.write_clients(lab, enter)

        def wait_for(what: str, condition: Callable[[], bool], console: Path | None = None) -> None:
            limit = _BOOT_LIMIT if console else _START_LIMIT
            if not context.signals.wait_for(
                lambda: _raise_if_ended(lab, init) or condition(), limit, what=what
            ):
                tail = _log_tail(console) if console else ""
                raise InfrastructureError(f"{what} did not start within {limit} s{tail}")

        for host in lab.hosts:
            if image:
                is_ready = functools.partial(guests.is_ready, lab, host)
                wait_for(f"the guest {host.name}", is_ready, guests.console_log(lab, host))
            else:
                wait_for(f"the sshd of {host.name}", ssh.pid_file(lab, host).exists)
        if lab.shape.slurm:
            wait_for("Slurm", lambda: slurm.is_ready(lab, enter))
        yield
        init.stdin.write(b"\n")


def _prepare(
    context: Context, lab: Lab, image: GuestImage | None, free_port: Callable[[], int]
) -> list[str]:
    """Write the lab's keys and configuration, and return the command of its first process."""
    shape = lab.shape
    if shape.in_namespaces:
        lab.hosts = namespaces.hosts(shape.count)
    else:
        lab.hosts = loopback.hosts([free_port() for _ in range(shape.count)])
    ssh.make_keys(lab)
    for host in lab.hosts:
        lab.path(host.name).mkdir()
    if image:
        return guests.lab_command(lab, image)
    host_command = loopback.host_command if shape.loopback else namespaces.host_command
    daemons = []
    if shape.slurm:
        slurm.configure(lab, "127.0.0.1" if shape.loopback else namespaces.GATEWAY, free_port)
        daemons += slurm.controller(lab)
    for host in lab.hosts:
        sshd = ssh.server(lab, host, slurm.environment(lab))
        command = host_command(lab, host, [sshd, slurm.node(lab, host)] if shape.slurm else [sshd])
        daemons.append(InitStep(command, log=str(lab.path(host.name, "init.log"))))
    if shape.loopback:
        return loopback.lab_command(lab, daemons, context.console.note)
    return namespaces.lab_command(lab, daemons)


def _raise_if_ended(lab: Lab, init: subprocess.Popen[bytes]) -> bool:
    """Raise, with the end of its log, if a part of the lab has ended. Otherwise return False."""
    logs = [sign.with_suffix(".log") for sign in lab.path().glob("*/*.ended")]
    if init.poll() is not None:
        logs.append(lab.path("init.log"))
    if logs:
        part = logs[0].relative_to(lab.path()).with_suffix("")
        raise InfrastructureError(f"the lab did not start: {part} ended{_log_tail(logs[0])}")
    return False


def _log_tail(log: Path) -> str:
    lines = log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
    return "".join(f"\n    {line}" for line in lines)
