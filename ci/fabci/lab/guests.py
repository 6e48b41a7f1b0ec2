"""Lab hosts that are QEMU guests, each with a Soft-RoCE device.

A guest has three network cards. `ssh0` takes connections from one loopback port of this machine,
and can make none. `eth0` is an ordinary network, to which the hosts' names lead. `eth1` is the
fabric, which carries the RDMA device `rxe0`. The last two reach only the other guests.
"""

import io
import json
import os
import platform
import re
import socket
import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from fabci.config.files import read_toml
from fabci.execution.machine.cpus import available_memory, usable_cpus
from fabci.execution.short_commands import check_output
from fabci.lab import ssh
from fabci.lab.guest_image import GuestImage
from fabci.lab.layout import (
    GuestSpec,
    InitStep,
    Lab,
    LabHost,
    init_command,
    mac_address,
    program,
    script,
    static_neighbours,
)
from fabci.model import values
from fabci.model.errors import InfrastructureError, MissingPart

_QEMU = "qemu-system-x86_64"
_OLDEST_QEMU = (7, 2)
"""The first version that connects a network card to a Unix socket."""
_LEAST_MEMORY = 256
"""MiB, below which a guest does not boot."""
_NETWORKS = {"eth0": "198.18.0", "eth1": "198.19.0"}
"""198.18.0.0/15 is reserved for network tests."""
_SSH_PEER = "10.0.2.2"
"""The address from which QEMU's forwarded connections come."""
_FABRIC_MTU = 4200
"""This has room for RoCE's largest packet, of 4,096 bytes, and its headers."""
_EMULATED_CPU = "max,-erms,-fsrm,-la57,-smap,-smep,-pku"
"""Without the features that make emulation slow, such as copying memory a byte at a time."""
_KERNEL_ARGUMENTS = (
    *("console=ttyS0", "quiet", "loglevel=1", "panic=-1", "net.ifnames=0", "ipv6.autoconf=0"),
    # A busy machine may hold up a guest for seconds, which the guest must not take for a fault.
    *("no_timer_check", "tsc=reliable", "nosoftlockup"),
    # These halve the time of an emulated boot, or of a test that touches much memory.
    *("cryptomgr.notests", "mitigations=off", "rodata=off", "lsm=capability", "audit=0"),
    *("acpi=noirq", "initcall_blacklist=tracer_init_tracefs"),
    *("init_on_alloc=0", "transparent_hugepage=always"),
    # fabci polls /proc/net, which walks these tables.
    *("thash_entries=512", "uhash_entries=256"),
)
_ARCHIVE = "files.tar"
_READY = b"the guest is ready"
_SOFT_ROCE = Path(__file__).with_name("soft_roce.toml")
_KNOWN_FAILURES = Path(__file__).with_name("known_failures.toml")


def memory_in_mib(text: str) -> int:
    """Check a value of `--guest-memory`."""
    if (mib := values.size(text) >> 20) < _LEAST_MEMORY:
        raise ValueError(f'"{text}" is too little: a guest needs at least {_LEAST_MEMORY}M')
    return mib


def check(spec: GuestSpec, count: int) -> None:
    """Raise unless this machine has what these guests need."""
    if platform.machine() != "x86_64":
        raise MissingPart(f"RDMA guests need an x86-64 machine, and this is {platform.machine()}")
    found = re.search(r"version (\d+)\.(\d+)", check_output(program(_QEMU), "--version") or "")
    if not found or (int(found[1]), int(found[2])) < _OLDEST_QEMU:
        raise MissingPart(
            f"RDMA guests need QEMU {'.'.join(map(str, _OLDEST_QEMU))} or later, "
            f"and {program(_QEMU)} is {found[0] if found else 'not working'}"
        )
    if (needed := count * spec.memory) > (free := available_memory() >> 20):
        raise InfrastructureError(
            f"{count} guests need {needed / 1024:.1f} GiB of memory, and {free / 1024:.1f} GiB is "
            "available. Lower --count or --guest-memory (fabtests' bandwidth tests need 3G)"
        )


def has_kvm(device: Path = Path("/dev/kvm"), cpuinfo: Path = Path("/proc/cpuinfo")) -> bool:
    """Tell whether KVM can run an ordinary kernel here.

    Some clouds offer a /dev/kvm without hardware virtualization, on which such a kernel hangs.
    """
    flags = cpuinfo.read_text().split()
    return os.access(device, os.R_OK | os.W_OK) and ("vmx" in flags or "svm" in flags)


def settings_variables() -> Mapping[str, str]:
    """Return the variables that set fabci up for Soft-RoCE."""
    return {"FABCI_KNOWN_FAILURES_FILE": str(_KNOWN_FAILURES), **_soft_roce("settings")}


def lab_command(lab: Lab, image: GuestImage) -> list[str]:
    """Write the guests' files, and return the command of the lab's first process."""
    _write_archive(lab)
    lab.shortcut.symlink_to(lab.directory)
    steps = []
    for card in _NETWORKS:
        lab.path(card).mkdir()
        switch = str(lab.shortcut / card / "switch")
        steps.append(
            InitStep([*script("switch.py"), switch], str(lab.path(card, "switch.log")), switch)
        )
    for number, host in enumerate(lab.hosts, 1):
        steps.append(InitStep(_qemu(lab, image, host, number), str(console_log(lab, host))))
    return init_command(lab.path(), steps)


def is_ready(lab: Lab, host: LabHost) -> bool:
    """Tell whether a guest's sshd listens and its RDMA port is active."""
    return (console := console_log(lab, host)).exists() and _READY in console.read_bytes()


def console_log(lab: Lab, host: LabHost) -> Path:
    return lab.path(host.name, "console.log")


def set_link(lab: Lab, host: LabHost, *, connected: bool) -> None:
    """Pull all of a guest's cables, or plug them in again."""
    requests = [
        {"execute": "qmp_capabilities"},
        *(
            {"execute": "set_link", "arguments": {"name": card, "up": connected}}
            for card in ("ssh0", *_NETWORKS)
        ),
    ]
    try:
        with socket.socket(socket.AF_UNIX) as monitor, monitor.makefile("r") as lines:
            monitor.settimeout(30)
            monitor.connect(str(lab.shortcut / host.name / "monitor"))
            replies = (one for one in map(json.loads, lines) if one.keys() & {"return", "error"})
            for request in requests:
                monitor.sendall(json.dumps(request).encode())
                if "return" not in (reply := next(replies, None) or "it did not answer"):
                    raise OSError(reply)
    except OSError as problem:
        raise InfrastructureError(f"QEMU did not change {host.name}'s links: {problem}") from None


def _soft_roce(table: str) -> dict[str, str]:
    return msgspec.convert(read_toml(_SOFT_ROCE)[table], dict[str, str])


def _address(card: str, number: int) -> str:
    return f"{_NETWORKS[card]}.{number}"


def _qemu(lab: Lab, image: GuestImage, host: LabHost, number: int) -> list[str]:
    spec = lab.shape.guests
    assert spec

    def quoted(path: Path) -> str:
        return str(path).replace(",", ",,")

    forward = f"tcp:{host.address}:{host.port}-{_address('eth0', number)}:22"
    cards = ["-netdev", f"user,id=ssh0,restrict=on,ipv6=off,hostfwd={forward}"]
    cards += ["-device", "virtio-net-pci,netdev=ssh0,romfile="]
    for card in _NETWORKS:
        switch, mac = lab.shortcut / card / "switch", mac_address(_address(card, number))
        cards += ["-netdev", f"stream,id={card},server=off,addr.type=unix,addr.path={switch}"]
        cards += ["-device", f"virtio-net-pci,netdev={card},mac={mac},romfile="]
    kvm = ["-accel", "kvm", "-accel", "tcg", "-cpu", "max"]  # QEMU takes the first that works
    return [
        # What a guest writes to its disk goes to a file without a name in TMPDIR.
        *(program("env"), f"TMPDIR={lab.path(host.name)}", program(_QEMU)),
        *("-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio"),
        *(["-accel", "tcg", "-cpu", _EMULATED_CPU] if spec.is_emulated else kvm),
        *("-smp", str(spec.cpus or min(4, max(1, len(usable_cpus()) // len(lab.hosts))))),
        *("-m", str(spec.memory)),
        *("-kernel", str(image.kernel), "-initrd", str(image.initramfs)),
        *("-append", " ".join([*_KERNEL_ARGUMENTS, f"number={number}"])),
        *("-drive", f"file={quoted(image.disk)},format=raw,if=none,id=disk,snapshot=on"),
        *("-device", "virtio-blk-pci,drive=disk"),
        *("-drive", f"file={quoted(lab.path(_ARCHIVE))},format=raw,if=none,id=files,readonly=on"),
        *("-device", "virtio-blk-pci,drive=files"),
        *cards,
        *("-qmp", f"unix:{lab.shortcut / host.name / 'monitor'},server=on,wait=off"),
    ]


def _write_archive(lab: Lab) -> None:
    """Write the archive that each guest unpacks at boot: its users, names, keys and network."""
    names = [f"{_address('eth0', n)} {host.name}" for n, host in enumerate(lab.hosts, 1)]
    files = {
        "etc/passwd": "root:*:0:0::/root:/bin/sh\nsshd:*:100:65534::/run/sshd:/bin/false\n",
        "etc/group": "root:*:0:\nnogroup:*:65534:\n",
        "etc/nsswitch.conf": "hosts: files\n",
        "etc/hosts": _lines(["127.0.0.1 localhost", *names]),
        "etc/fabci/host_key": lab.path("host_key").read_text(),
        "etc/fabci/user_key.pub": lab.path("user_key.pub").read_text(),
        "root/.ssh/id_ed25519": lab.path("user_key").read_text(),
        "root/.ssh/known_hosts": f"* {lab.path('host_key.pub').read_text()}",
    }
    for number, host in enumerate(lab.hosts, 1):
        files[f"etc/fabci/{host.name}.links"] = _lines(_network_commands(number, len(lab.hosts)))
        files[f"etc/fabci/{host.name}.sshd_config"] = ssh.server_config(
            lab, "0.0.0.0:22", Path("/etc/fabci"), Path("/run/sshd.pid"), _soft_roce("guests")
        )
    with tarfile.open(lab.path(_ARCHIVE), "w") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text.encode())
            member.mode = 0o600 if "PRIVATE KEY" in text else 0o644
            archive.addfile(member, io.BytesIO(text.encode()))


def _network_commands(number: int, count: int) -> list[str]:
    """Return the `ip` commands that set up a guest's network."""
    # ssh0 gets no address, or MPI and UCX would try to reach the other guests through it.
    lines = [
        "link set dev eth0 name ssh0",
        "link set dev eth1 name eth0",
        "link set dev eth2 name eth1",
        "link set dev ssh0 addrgenmode none",
        f"link set dev eth1 mtu {_FABRIC_MTU}",
        *(f"link set dev {card} up" for card in ("lo", "ssh0", *_NETWORKS)),
    ]
    for card in _NETWORKS:
        lines.append(f"address add {_address(card, number)}/24 broadcast + dev {card}")
        others = (_address(card, other) for other in range(1, count + 1) if other != number)
        lines += static_neighbours(card, others)
    return [*lines, f"route add {_SSH_PEER} dev ssh0 src {_address('eth0', number)}"]


def _lines(lines: Sequence[str]) -> str:
    return "".join(f"{line}\n" for line in lines)
