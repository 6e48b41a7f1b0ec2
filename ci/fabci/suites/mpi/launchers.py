"""Each launcher is a function from a job to a command.

Variables travel in the launcher's environment and not as its arguments, where a secret would
show. Other hosts are reached through fabci, so they need no keys to each other.
"""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.model.commands import SSH, Command
from fabci.suites.mpi.installation import MpiInstallation


@dataclass(frozen=True)
class Job:
    argv: Sequence[str]
    ranks: int
    ppn: int
    """Ranks that a host gets before the next host's turn."""
    env: Mapping[str, str | None]
    hosts: Sequence[str] = ()
    """Without any, the launcher takes this machine, or the allocation that it runs in."""
    bind: bool = True
    is_root: bool = False
    time_limit: float | None = None
    scratch: Path | None = None
    """A directory on every host, which goes when the run ends."""
    arguments: Sequence[str] = ()
    """More for the launcher."""

    @property
    def per_host(self) -> int:
        return max(self.ppn, math.ceil(self.ranks / (len(self.hosts) or 1)))


def open_mpi(mpi: MpiInstallation, job: Job) -> Command:
    is_new = mpi.major >= 5
    argv = [mpi.launcher, *(["--allow-run-as-root"] if job.is_root else []), "-np", str(job.ranks)]
    placement = "node" if job.ppn == 1 else f"ppr:{job.per_host}:node"
    argv += ["--map-by", f"{placement}:OVERSUBSCRIBE"]
    argv += [] if job.bind else ["--bind-to", "none"]
    mca, plm, runtime = ("--prtemca", "ssh", "prte") if is_new else ("--mca", "rsh", "orte")
    if job.hosts:
        argv += ["--host", ",".join(f"{host}:{job.per_host}" for host in job.hosts)]
        argv += [mca, "plm", plm, mca, f"plm_{plm}_agent", SSH]
        # A daemon that detaches itself would be ended as something that its command left behind.
        argv += [mca, f"plm_{plm}_no_tree_spawn", "1", "--leave-session-attached"]
    argv += [mca, f"{runtime}_tmpdir_base", str(job.scratch)] if job.scratch else []
    argv += [word for name, value in job.env.items() if value is not None for word in ("-x", name)]
    return Command([*argv, *job.arguments, *job.argv], job.env)


def hydra(mpi: MpiInstallation, job: Job) -> Command:
    argv = [mpi.launcher, "-n", str(job.ranks), "-ppn", str(job.ppn)]
    if job.hosts:
        argv += ["-hosts", ",".join(job.hosts), "-localhost", job.hosts[0]]
        argv += ["-launcher", "ssh", "-launcher-exec", SSH]
    return Command([*argv, *job.arguments, *job.argv], job.env)


def intel_hydra(mpi: MpiInstallation, job: Job) -> Command:
    command = hydra(mpi, job)
    env = {"I_MPI_JOB_RESPECT_PROCESS_PLACEMENT": "0"} | ({} if job.bind else {"I_MPI_PIN": "0"})
    if job.hosts:  # or it would have other hosts start the rest
        env["I_MPI_HYDRA_BRANCH_COUNT"] = str(len(job.hosts) + 1)
    return Command(command.argv, {**env, **command.env})


def srun(mpi: MpiInstallation, job: Job) -> Command:
    argv = ["srun", f"--mpi={mpi.kind.pmi}", f"--ntasks={job.ranks}", "--export=ALL"]
    argv += ["--overlap", "--overcommit", "--kill-on-bad-exit=1"]
    if nodes := job.hosts[: math.ceil(job.ranks / job.ppn)]:
        argv += [f"--nodes={len(nodes)}", f"--nodelist={','.join(nodes)}"]
    argv += ["--distribution=cyclic" if job.ppn == 1 else f"--distribution=plane={job.ppn}"]
    argv += [] if job.bind else ["--cpu-bind=none"]
    # A step is ended by its job's limit. A job of srun's own needs one, should fabci die with it.
    if job.time_limit and not os.environ.get("SLURM_JOB_ID"):
        argv += [f"--time={math.ceil(job.time_limit / 60) + 1}"]
    env = {"I_MPI_PMI_LIBRARY": "libpmi2.so.0"} if mpi.kind.style == "intel" else {}
    return Command([*argv, *job.arguments, *job.argv], {**env, **job.env})


LAUNCHERS: Mapping[str, Callable[[MpiInstallation, Job], Command]] = {
    "ompi": open_mpi,
    "hydra": hydra,
    "intel": intel_hydra,
    "srun": srun,
}
