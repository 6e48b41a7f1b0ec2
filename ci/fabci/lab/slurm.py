"""A lab's Slurm cluster: munged and slurmctld beside the hosts, and a slurmd on each."""

import os
import secrets
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from fabci.execution.machine.packages import find_program
from fabci.execution.short_commands import check_output
from fabci.lab.layout import InitStep, Lab, LabHost, program, shell, user

_CLIENTS = (
    *("sacct", "sacctmgr", "salloc", "sattach", "sbatch", "sbcast", "scancel", "scontrol", "sdiag"),
    *("sinfo", "sprio", "squeue", "srun", "sstat", "strigger"),
)
_PBS_CLIENTS = ("qsub", "qstat", "qrls", "qdel")
_CPUS = 4
"""The CPUs of each node, however many the machine has."""
_REGISTER = """
    until "$1" -i add cluster lab >/dev/null 2>&1; do sleep 0.1; done
    [ "$2" = root ] || "$1" -i add user "$2" account=root adminlevel=admin >/dev/null
"""


def check(*, accounting: bool) -> None:
    """Raise MissingPart unless Slurm and MUNGE, and what accounting needs, are installed."""
    for name in ("munged", "slurmctld", "slurmd", "sinfo", *["slurmdbd", "mariadbd"] * accounting):
        program(name)


def environment(lab: Lab) -> dict[str, str]:
    return {"SLURM_CONF": str(lab.path("slurm.conf"))} if lab.shape.slurm else {}


def configure(lab: Lab, address: str, next_port: Callable[[], int]) -> None:
    """Write the files of a cluster whose controller is at `address`."""
    lab.shortcut.symlink_to(lab.directory)
    own = lab.shortcut / "slurm"
    (own / "state").mkdir(parents=True)
    lab.path("bin").mkdir()
    (own / "munge.key").touch(mode=0o600)
    (own / "munge.key").write_bytes(secrets.token_bytes(128))
    lines = [
        "ClusterName=lab",
        f"SlurmctldHost=localhost({address})",
        f"SlurmctldPort={next_port()}",
        f"SlurmUser={user()}",
        f"SlurmdUser={user()}",
        f"AuthInfo=socket={own}/munge",
        f"StateSaveLocation={own}/state",
        f"SlurmctldPidFile={own}/slurmctld.pid",
        f"SlurmdPidFile={lab.shortcut}/%n/slurmd.pid",
        f"SlurmdLogFile={lab.shortcut}/%n/steps.log",
        f"SlurmdSpoolDir={lab.shortcut}/%n/spool",
        f"TmpFS={lab.shortcut}/%n/tmp",
        "MailProg=/bin/true",
        "ProctrackType=proctrack/linuxproc",
        "TaskPlugin=task/none",
        "SelectType=select/cons_tres",
        "SelectTypeParameters=CR_CPU",
        "SlurmdParameters=config_overrides",
        "SchedulerParameters=batch_sched_delay=0",
        "ReturnToService=2",
    ]
    if lab.shape.accounting:
        lines += _configure_accounting(lab, address, next_port())
    for host in lab.hosts:
        for name in ("spool", "tmp"):
            lab.path(host.name, name).mkdir()
        where = f"NodeHostname={host.name} NodeAddr={host.address} Port={next_port()}"
        lines.append(f"NodeName={host.name} {where} CPUs={_CPUS}")
    names = [host.name for host in lab.hosts]
    lines += [
        f"PartitionName=a Nodes={','.join(names[:-1] or names)} Default=YES",
        f"PartitionName=b Nodes={','.join(names[1:] or names)}",
    ]
    lab.path("slurm.conf").write_text("\n".join([*lines, ""]))
    # slurmd loads a cgroup plug-in though nothing uses it. This one leaves the machine alone,
    # while that for version 2 has systemd make a scope.
    lab.path("cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")


def _configure_accounting(lab: Lab, address: str, port: int) -> list[str]:
    """Write slurmdbd.conf, and return the lines for slurm.conf."""
    own = lab.shortcut / "slurm"
    (own / "database").mkdir(mode=0o700)
    lines = [
        f"AuthInfo=socket={own}/munge",
        "DbdHost=localhost",
        f"DbdPort={port}",
        f"SlurmUser={user()}",
        f"PidFile={own}/slurmdbd.pid",
        "StorageType=accounting_storage/mysql",
        "StorageHost=localhost",  # which means the socket in MYSQL_UNIX_PORT
    ]
    lab.path("slurmdbd.conf").touch(mode=0o600)
    lab.path("slurmdbd.conf").write_text("\n".join([*lines, ""]))
    return [
        "AccountingStorageType=accounting_storage/slurmdbd",
        f"AccountingStorageHost={address}",
        f"AccountingStoragePort={port}",
        f"AccountingStoragePass={own}/munge",
        "AccountingStorageEnforce=limits",
    ]


def _accounting(lab: Lab) -> list[InitStep]:
    """Return the steps that start MariaDB and slurmdbd, and register the cluster and its user.

    The database has no accounts and no TCP port. Only the lab's user can reach its socket.
    """
    own = lab.shortcut / "slurm"
    socket = f"{own}/database/socket"
    database = ["--no-defaults", f"--user={user()}", f"--datadir={own}/database"]
    database += ["--innodb-log-file-size=8M", "--innodb-flush-log-at-trx-commit=0"]
    private = ["--skip-grant-tables", "--skip-networking", f"--socket={socket}"]
    slurmdbd = [program("env"), f"MYSQL_UNIX_PORT={socket}", program("slurmdbd"), "-D"]
    return [
        # slurmdbd keeps stored procedures in the system's tables.
        InitStep([program("mariadb-install-db"), *database, "--skip-test-db", "--force"]),
        InitStep(
            [program("mariadbd"), *database, *private], log=f"{own}/mariadbd.log", until=socket
        ),
        InitStep(slurmdbd, log=f"{own}/slurmdbd.log", until=f"{own}/slurmdbd.pid"),
        shell(_REGISTER, _installed("sacctmgr") or "sacctmgr", user()),
    ]


def controller(lab: Lab) -> list[InitStep]:
    """Return the steps that start munged, any accounting, and slurmctld."""
    own = lab.shortcut / "slurm"
    munged = [
        *(program("munged"), "--foreground", "--force", f"--socket={own}/munge"),
        *(f"--{kind}-file={own}/munge.{kind}" for kind in ("key", "pid", "seed")),
    ]
    return [
        InitStep(munged, log=f"{own}/munged.log", until=f"{own}/munge.pid"),
        *(_accounting(lab) if lab.shape.accounting else []),
        # A slurmd that comes before its controller waits a second to try again.
        InitStep(
            [program("slurmctld"), "-D", "-c"],
            log=f"{own}/slurmctld.log",
            until=f"{own}/state/clustername",
        ),
    ]


def node(lab: Lab, host: LabHost) -> InitStep:
    """Return the step that starts a host's slurmd."""
    argv = [program("slurmd"), "-D", "-N", host.name]
    return InitStep(argv, log=str(lab.path(host.name, "slurmd.log")))


def write_clients(lab: Lab, enter: Sequence[str]) -> None:
    """Write wrappers that run Slurm's commands behind `enter`, in the controller's network."""
    conf = f"export SLURM_CONF={shlex.quote(environment(lab)['SLURM_CONF'])}"
    for name in (*_CLIENTS, *(_PBS_CLIENTS if has_pbs_clients() else ())):
        if installed := _installed(name):
            command = shlex.join([*enter, installed])
            lab.path("bin", name).touch(mode=0o700)
            lab.path("bin", name).write_text(f'#!/bin/sh\n{conf}\nexec {command} "$@"\n')


def has_pbs_clients() -> bool:
    """Tell whether the qsub on PATH is slurm-wlm-torque's, and not that of a real PBS."""
    qsub = _installed("qsub")
    return qsub is not None and Path(qsub).with_name("generate_pbs_nodefile").exists()


def _installed(name: str) -> str | None:
    """Find Slurm's own program, skipping the wrapper of any lab that is already on PATH."""
    for directory in map(Path, os.get_exec_path()):
        found = find_program(str(directory.absolute() / name))
        if found and not (directory.parent / "plan.json").exists():
            return found
    return None


def is_ready(lab: Lab, enter: Sequence[str]) -> bool:
    """Tell whether every node has registered with the controller."""
    if not all(lab.path(host.name, "slurmd.pid").exists() for host in lab.hosts):
        return False
    sinfo = [*enter, _installed("sinfo") or "sinfo", "--all", "--noheader", "--format=%T"]
    return set((check_output(*sinfo, env=environment(lab)) or "").split()) == {"idle"}
