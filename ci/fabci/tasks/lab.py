"""`lab.*`: private SSH hosts, a Slurm cluster or hosts with RDMA devices on this machine."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fabci.model.errors import UsageError
from fabci.runtime.definition import Flag
from fabci.tasks.definition import collection, fabci_task

if TYPE_CHECKING:
    from fabci.lab.layout import GuestSpec
    from fabci.runtime.call import Call

_NAME = Flag("name", 'Name of the lab. Default: "default".')
_HOST = Flag("host", "One of the lab's hosts, such as h2.", positional=True)
_GUEST_FLAGS = (
    Flag("guest_memory", "Memory of each RDMA host. Default: 3G."),
    Flag("guest_cpus", "CPUs of each RDMA host. Default: its share of this machine's, up to 4."),
    Flag("kernel", "Kernel of the RDMA hosts: a package's name, a .deb or a /boot/vmlinuz-* file."),
    Flag("package", "Package to add to the RDMA hosts, such as gdb. Repeatable.", kind=list),
    Flag("emulate", "Emulate the RDMA hosts' CPUs, even if this machine has KVM.", kind=bool),
)


def _name(call: Call) -> str:
    from fabci.lab.layout import lab_name

    return call.value("name", lab_name, "default")


def _guests(call: Call) -> GuestSpec | None:
    from fabci.lab import guest_image, guests, layout
    from fabci.model import values

    if not call.flags.get("rdma"):
        for flag in (flag for flag in _GUEST_FLAGS if call.flags.get(flag.name)):
            raise UsageError(f"{flag.option} goes only with --rdma")
        return None
    for name in filter(call.flags.get, ("slurm", "loopback", "private")):
        raise UsageError(f"--{name} does not go with --rdma, whose hosts are virtual machines")
    return layout.GuestSpec(
        memory=call.value("guest_memory", guests.memory_in_mib, "3G"),
        cpus=next(iter(call.values("guest_cpus", values.positive_number)), None),
        kernel=next(iter(call.values("kernel", guest_image.kernel_choice)), None),
        packages=sorted(set(call.values("package", guest_image.package_name))),
        is_emulated=bool(call.flags.get("emulate")) or not guests.has_kvm(),
    )


@fabci_task(
    _NAME,
    Flag("count", "Number of hosts. Default: 2, or 3 with --slurm."),
    Flag("slurm", "Also start a Slurm cluster, with a node on each host.", kind=bool),
    Flag("accounting", "Give Slurm a slurmdbd and its database, for sacct and limits.", kind=bool),
    Flag("rdma", "Give each host an RDMA device. The hosts are then QEMU guests.", kind=bool),
    *_GUEST_FLAGS,
    Flag("loopback", "Put the hosts on loopback addresses, even as root.", kind=bool),
    Flag("private", "Directory that is separate and empty on each host. Repeatable.", kind=list),
    Flag("sshd_option", "Setting for every sshd, such as 'MaxSessions 2'. Repeatable.", kind=list),
    Flag("lifetime", "Time after which the lab ends by itself. Default: 8h."),
)
def up(call: Call) -> None:
    """Start private SSH hosts, and print the variables that lead to them, for eval."""
    from fabci.lab import control, layout, namespaces, ssh
    from fabci.model import values

    slurm = bool(call.flags.get("slurm"))
    if (accounting := bool(call.flags.get("accounting"))) and not slurm:
        raise UsageError("--accounting goes only with --slurm")
    shape = layout.LabSpec(
        count=call.value("count", layout.host_count, "3" if slurm else "2"),
        loopback=bool(call.flags.get("loopback")),
        slurm=slurm,
        private=sorted(set(call.values("private", namespaces.private_directory))),
        sshd_options=call.values("sshd_option", ssh.sshd_option),
        guests=_guests(call),
        accounting=accounting,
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
