"""Lab hosts that need no privileges: each is only an sshd on a loopback address of its own."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from fabci.execution.locks import loopback_for
from fabci.execution.short_commands import check_output
from fabci.lab import ssh
from fabci.lab.layout import (
    RESTORE_LAB_DIRECTORY,
    InitStep,
    Lab,
    LabHost,
    init_command,
    program,
    shell,
)
from fabci.model.errors import InfrastructureError

_PRIVSEP_DIRECTORY = Path("/run/sshd")
"""An sshd that runs as root does not start without this directory."""
_MOUNT_PRIVSEP_DIRECTORY = f"""
    lab=$1; cd "$lab"
    mount -t tmpfs -o mode=755 none /run
    mkdir {_PRIVSEP_DIRECTORY}
    {RESTORE_LAB_DIRECTORY}
"""


def hosts(ports: Sequence[int]) -> list[LabHost]:
    return [LabHost(f"h{n}", loopback_for(port), port) for n, port in enumerate(ports, 1)]


def host_command(lab: Lab, host: LabHost, daemons: Sequence[InitStep]) -> list[str]:
    """Return the command that runs one host's daemons."""
    return init_command(lab.path(host.name), daemons)


def lab_command(lab: Lab, daemons: Sequence[InitStep], note: Callable[[str], None]) -> list[str]:
    """Return the command of the lab's first process."""
    if psutil.Process().uids().effective == 0 and not _PRIVSEP_DIRECTORY.is_dir():
        set_up = shell(_MOUNT_PRIVSEP_DIRECTORY, lab.directory)
        if check_output("unshare", "--mount", *set_up.argv) is not None:
            return [program("unshare"), "--mount", *init_command(lab.path(), [set_up, *daemons])]
        note(f"creating {_PRIVSEP_DIRECTORY}, which sshd needs when root runs it")
        _PRIVSEP_DIRECTORY.mkdir(mode=0o755, exist_ok=True)
    return init_command(lab.path(), daemons)


def set_link(lab: Lab, host: LabHost, *, connected: bool) -> None:
    """Suspend or resume the host's sshd and its connections. Their commands keep running."""
    try:
        listener = psutil.Process(int(ssh.pid_file(lab, host).read_text()))
        if lab.pid not in (parent.pid for parent in listener.parents()):
            raise psutil.NoSuchProcess(listener.pid)
    except (FileNotFoundError, psutil.NoSuchProcess):
        raise InfrastructureError(f"the sshd of {host.name} is no longer running") from None
    change = psutil.Process.resume if connected else psutil.Process.suspend
    change(listener)
    for connection in listener.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            change(connection)
            # sshd serves a connection with a second process, of the same title as the first.
            for child in connection.children():
                with contextlib.suppress(psutil.NoSuchProcess):
                    if child.name() == connection.name():
                        change(child)
