"""`lab.*`: private SSH hosts and a Slurm cluster on this machine."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fabci.runtime.definition import Flag
from fabci.tasks.definition import collection, fabci_task

if TYPE_CHECKING:
    from fabci.runtime.call import Call

_NAME = Flag("name", 'Name of the lab. Default: "default".')
_HOST = Flag("host", "One of the lab's hosts, such as h2.", positional=True)


def _name(call: Call) -> str:
    from fabci.lab.layout import lab_name

    return call.value("name", lab_name, "default")


@fabci_task(
    _NAME,
    Flag("count", "Number of hosts. Default: 2, or 3 with --slurm."),
    Flag("slurm", "Also start a Slurm cluster, with a node on each host.", kind=bool),
    Flag("loopback", "Put the hosts on loopback addresses, even as root.", kind=bool),
    Flag("private", "Directory that each host has an empty one of. Repeatable.", kind=list),
    Flag("sshd_option", "Setting for every sshd, such as 'MaxSessions 2'. Repeatable.", kind=list),
    Flag("lifetime", "Time after which the lab ends by itself. Default: 8h."),
)
def up(call: Call) -> None:
    """Start private SSH hosts, and print the variables that lead to them, for eval."""
    from fabci.lab import control, layout, namespaces, ssh
    from fabci.model import values

    slurm = bool(call.flags.get("slurm"))
    shape = layout.LabSpec(
        count=call.value("count", layout.host_count, "3" if slurm else "2"),
        loopback=bool(call.flags.get("loopback")),
        slurm=slurm,
        private=sorted(set(call.values("private", namespaces.private_directory))),
        sshd_options=call.values("sshd_option", ssh.sshd_option),
    )
    lab = control.up(
        call.context, _name(call), shape, call.value("lifetime", values.duration, "8h")
    )
    call.print_answers(control.exports(lab))


@fabci_task(_NAME)
def down(call: Call) -> None:
    """Remove a lab, with all that was started on its hosts."""
    from fabci.lab import control

    control.down(call.context, _name(call))


@fabci_task(_HOST, _NAME)
def cut(call: Call) -> None:
    """Make a host of the lab fall silent, as if its cable were pulled."""
    from fabci.lab import control

    control.set_link(call.context, _name(call), call.value("host", str), connected=False)


@fabci_task(_HOST, _NAME)
def mend(call: Call) -> None:
    """Undo lab.cut."""
    from fabci.lab import control

    control.set_link(call.context, _name(call), call.value("host", str), connected=True)


tasks = collection("lab", up, down, cut, mend)
