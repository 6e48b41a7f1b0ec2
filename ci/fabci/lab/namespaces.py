"""Lab hosts in Linux namespaces of their own, joined by a bridge in the lab's namespace."""

import os
from collections.abc import Sequence
from pathlib import Path

from fabci.execution.machine.packages import find_program
from fabci.execution.short_commands import check_output, run_command
from fabci.lab import ssh
from fabci.lab.layout import (
    RESTORE_LAB_DIRECTORY,
    InitStep,
    Lab,
    LabHost,
    init_command,
    mac_address,
    program,
    shell,
    static_neighbours,
)
from fabci.model.errors import InfrastructureError

GATEWAY = "198.18.0.254"
"""The address of the bridge. 198.18.0.0/15 is reserved for network tests."""
_UNSHARE = ("--mount", "--pid", "--fork", "--mount-proc", "--kill-child")

_PROBE = "ip link add name lab type bridge; ip link add name h1 type veth; mount -t sysfs none /sys"
_SET_UP_LAB = f"""
    lab=$1 run=$2; shift 2; cd "$lab"
    mount -t tmpfs -o mode=755 none /run
    {RESTORE_LAB_DIRECTORY}
    touch "/run/$run"; mount --bind /proc/self/ns/net "/run/$run"
    mount --bind "$lab/hosts" /etc/hosts
    # No name server can be reached, and asking one would take until the time-out.
    [ ! -e /etc/resolv.conf ] || mount --bind "$lab/resolv.conf" /etc/resolv.conf
    ip -batch links
    for host; do ip -netns "$host" -batch "$host/links"; done
    for host; do
        until ip link show dev "$host" | grep -q 'state UP'; do sleep 0.01; done
        until ip -netns "$host" link show dev eth0 | grep -q 'state UP'; do sleep 0.01; done
    done
    until ip link show dev lab | grep -q 'state UP'; do sleep 0.01; done
"""
_SET_UP_HOST = f"""
    lab=$1 shortcut=$2 name=$3; shift 3; cd "$lab"
    echo "$name" > /proc/sys/kernel/hostname
    mount -t sysfs none /sys
    mount -t tmpfs -o mode=755 none /run
    mount -t tmpfs none /dev/shm
    for private; do mkdir -p "$private"; mount -t tmpfs none "$private"; done
    {RESTORE_LAB_DIRECTORY}
    mkdir -p /run/sshd
    mount --bind "$lab/{ssh.DIRECT_CONFIG}" "$lab/{ssh.CONFIG}"
    if [ -e "$lab/slurm.conf" ]; then
        [ -L "$shortcut" ] || ln -s "$lab" "$shortcut"
        # Jobs inherit a PATH with the wrappers that lead into the lab, and are there already.
        mount -t tmpfs none "$lab/bin"
    fi
"""


def why_unavailable() -> str | None:
    """Say why this process cannot make hosts in namespaces, or return None if it can."""
    if os.geteuid() != 0:
        return "namespaces need root"
    if missing := [name for name in ("unshare", "nsenter", "ip") if not find_program(name)]:
        return f"namespaces need {' and '.join(missing)}"
    trial = [program("unshare"), "--net", "--uts", "--ipc", *_UNSHARE, *shell(_PROBE).argv]
    result = run_command(trial)
    return f"namespaces cannot be made ({result.stderr.strip()})" if result.status else None


def private_directory(text: str) -> str:
    """Check a value of `--private`, a directory that each host gets an empty copy of."""
    path = Path(text).resolve()
    if not text or not path.is_dir():
        raise ValueError(f'"{text}" is not a directory')
    for needed in map(Path, ("/bin", "/dev", "/etc", "/lib", "/proc", "/sbin", "/sys")):
        if needed.resolve().is_relative_to(path):
            raise ValueError(f"{path} cannot be empty, because the hosts need {needed}")
    return str(path)


def hosts(count: int) -> list[LabHost]:
    return [LabHost(f"h{n}", f"198.18.0.{n}", 22) for n in range(1, count + 1)]


def host_command(lab: Lab, host: LabHost, daemons: Sequence[InitStep]) -> list[str]:
    """Return the command that creates one host's namespaces and runs its daemons in them."""
    set_up = shell(_SET_UP_HOST, lab.directory, lab.shortcut, host.name, *lab.shape.private)
    return [
        *(program("nsenter"), f"--net=/run/netns/{host.name}"),
        *(program("unshare"), "--uts", "--ipc", *_UNSHARE),
        *init_command(lab.path(host.name), [set_up, *daemons]),
    ]


def lab_command(lab: Lab, daemons: Sequence[InitStep]) -> list[str]:
    """Write the network's configuration, and return the command of the lab's first process."""
    _write_network(lab)
    lab.path(ssh.DIRECT_CONFIG).write_text(ssh.client_config(lab))
    lab.path(ssh.CONFIG).touch()
    set_up = shell(_SET_UP_LAB, lab.directory, lab.run, *(host.name for host in lab.hosts))
    return [program("unshare"), "--net", *_UNSHARE, *init_command(lab.path(), [set_up, *daemons])]


def enter(lab: Lab) -> list[str]:
    """Return the prefix that runs a command in the lab's network, as one of the lab's processes.

    The path that it names exists only in this lab, so it is safe even if the pid has been reused.
    """
    network = f"/proc/{lab.pid}/root/run/{lab.run}"
    return [program("env"), f"{lab.variable}=client", program("nsenter"), f"--net={network}"]


def set_link(lab: Lab, host: LabHost, *, connected: bool) -> None:
    """Take a host off the bridge, or put it back."""
    # Off the bridge, the link keeps its carrier, so neither side is told.
    change = ["master", "lab"] if connected else ["nomaster"]
    if check_output(*enter(lab), program("ip"), "link", "set", "dev", host.name, *change) is None:
        raise InfrastructureError(f"ip could not change the link of {host.name}")


def _write_network(lab: Lab) -> None:
    names = ["127.0.0.1 localhost", "::1 ip6-localhost", f"{GATEWAY} gateway {os.uname().nodename}"]
    names[2:2] = [f"{host.address} {host.name}" for host in lab.hosts]
    lab.path("hosts").write_text("\n".join([*names, ""]))
    lab.path("resolv.conf").write_text("nameserver 127.0.0.1\n")
    links = [f"link add name lab address {mac_address(GATEWAY)} type bridge"]
    for host in lab.hosts:
        peer = f"name eth0 address {mac_address(host.address)} netns {host.name}"
        links += [
            f"netns add {host.name}",
            f"link add name {host.name} type veth peer {peer}",
            f"link set dev {host.name} master lab up",
        ]
        own = [*_interface(lab, "eth0", host.address), f"route add default via {GATEWAY}", ""]
        lab.path(host.name, "links").write_text("\n".join(own))
    lab.path("links").write_text("\n".join([*links, *_interface(lab, "lab", GATEWAY), ""]))


def _interface(lab: Lab, device: str, address: str) -> list[str]:
    others = sorted({GATEWAY, *(host.address for host in lab.hosts)} - {address})
    return [
        "link set dev lo up",
        f"address add {address}/24 broadcast + dev {device}",
        f"link set dev {device} up",
        *static_neighbours(device, others),
    ]
