"""Brings labs up and down, and cuts their hosts off."""

import contextlib
import re
import secrets
import shlex
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from fabci.context.context import Context
from fabci.execution import cleanup
from fabci.execution.files import remove_tree, short_digest
from fabci.execution.ledger import Directory, Ledger, Processes
from fabci.execution.locks import claim
from fabci.lab import loopback, namespaces, slurm, ssh
from fabci.lab.boot import booted
from fabci.lab.layout import Lab, Shape
from fabci.model.errors import InfrastructureError, UsageError


def up(context: Context, name: str, shape: Shape, lifetime: float) -> Lab:
    """The running lab of this name and shape, started first if there is none."""
    directory = _directory(context, name)
    shape = _possible(context, shape, directory)
    with _turn(context, directory):
        if not (lab := Lab.running_in(directory)):
            _remove(context, name)
            lab = Lab(str(directory), secrets.token_hex(8), shape, time.time() + lifetime, [])
            _start(context, name, lab)
        elif lab.shape != shape:
            raise UsageError(
                f'lab "{name}" is already up, with {shlex.join(lab.shape.flags())}. '
                "Run lab.down first, or choose another --name"
            )
    place = "on loopback" if shape.loopback else "in namespaces"
    context.console.note(f'lab "{name}" is up {place} until {cleanup.local_time(lab.expires)}')
    return lab


def down(context: Context, name: str) -> None:
    directory = _directory(context, name)
    with _turn(context, directory):
        existed = directory.exists()
        _remove(context, name)
    context.console.note(f'removed lab "{name}"' if existed else f'there is no lab "{name}"')


def set_link(context: Context, name: str, host: str, *, connected: bool) -> None:
    if not (lab := Lab.running_in(_directory(context, name))):
        raise UsageError(f'lab "{name}" is not up. Start it with lab.up')
    change = loopback.set_link if lab.shape.loopback else namespaces.set_link
    change(lab, lab.host(host), connected=connected)


def exports(lab: Lab) -> list[str]:
    """Shell code that points fabci at the lab."""
    variables = {
        "FABCI_SSH_CONFIG": str(lab.path(ssh.CONFIG)),
        "FABCI_HOSTS": ",".join(host.name for host in lab.hosts),
        **slurm.environment(lab),
    }
    lines = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    if lab.shape.slurm and not lab.shape.loopback:
        lines.append(f'export PATH={shlex.quote(str(lab.path("bin")))}:"$PATH"')
    return lines


def _possible(context: Context, shape: Shape, directory: Path) -> Shape:
    """The shape that this machine can give. Raises if that would not do."""
    if found := re.search(r'["\\%$:\x00-\x1f]', str(directory)):
        raise UsageError(
            f"a lab cannot be in {directory}, because of the {found[0]!r}. "
            "Set FABCI_STATE to another directory"
        )
    obstacle = None if shape.loopback else namespaces.obstacle()
    if shape.private and (shape.loopback or obstacle):
        raise UsageError(f"--private needs namespaces, but {obstacle or '--loopback uses none'}")
    for private in shape.private:
        if Path(private).is_relative_to(directory):
            raise UsageError(f"--private: {private} is the lab's own, and its hosts need it")
    ssh.check(shape.sshd_options)
    if shape.slurm:
        slurm.check()
    if obstacle:
        context.console.note(f"{obstacle}, so the hosts are on loopback")
    return msgspec.structs.replace(shape, loopback=shape.loopback or bool(obstacle))


def _start(context: Context, name: str, lab: Lab) -> None:
    # The ledger is leased to this process until the lab is whole, so `cleanup` takes half a lab
    # for the remains of a dead run.
    ledger = _ledger(context, name)
    try:
        ledger.add(Directory(lab.directory))
        if lab.shape.slurm:
            ledger.add(Directory(str(lab.shortcut)))
        ledger.add(Processes(f"{lab.variable}="))
        lab.path().mkdir(mode=0o700, parents=True)
        with booted(context, lab):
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


@contextlib.contextmanager
def _turn(context: Context, directory: Path) -> Iterator[None]:
    """Keep other fabci processes off a lab. A lock file would outlast it."""
    name = f"lab/{short_digest(str(directory), 32)}"
    with contextlib.ExitStack() as held:
        context.signals.wait_for(lambda: (holder := claim(name)) and held.enter_context(holder))
        yield
