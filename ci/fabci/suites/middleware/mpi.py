"""Finds an MPI, or builds it over the libfabric under test, and gets it to the hosts."""

import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from fabci.builds.builder import BuildResult
from fabci.builds.delivery import build_for_hosts
from fabci.config.settings import Compiler
from fabci.config.suites import Mpi
from fabci.context.context import Context
from fabci.execution.host import Host
from fabci.execution.machine import modules
from fabci.execution.machine.view import Env, version_in
from fabci.model.commands import SSH, Command
from fabci.model.errors import MissingPart

CHATTER = re.compile(
    r"""^(?:
        ====\ .*\ ====\n(?:[\w ()]+:\ [^:\n]*\n)*(?:={10,}\n)?
        | (?:provider:\ \S+,\ score\ =|Required\ minimum\ FI_VERSION:).*\n
        | \[\S+\]\ \S*_ofi_component\.c:\d+:\ (?:[bm]tl:ofi:provider_|fi_getinfo\(\):\ Suc).*\n
    )""",
    re.VERBOSE | re.MULTILINE,
)
"""What MPIs print besides the provider when they are asked for that."""

_FIND = 'for name; do command -v "$name"; done; true'


@dataclass(frozen=True)
class MpiKind:
    title: str
    style: Literal["ompi", "hydra", "intel"]
    """Whose options its launcher takes."""
    launchers: Sequence[str]
    """Debian gives each MPI's programs a suffix, and the plain name to one of them."""
    compilers: Sequence[str]
    sign: str
    """What the launcher's --version says."""
    pmi: str
    """What `srun --mpi=` takes."""
    provider_line: str
    on_fabric: Mapping[str, str]
    """Sends all traffic through libfabric, that within a host too, and names the provider."""
    off_fabric: Mapping[str, str] = field(default_factory=dict)
    caveat: str = ""
    says_it_once: bool = False


_OPEN_MPI = MpiKind(
    "Open MPI",
    "ompi",
    ("mpirun.openmpi", "mpirun"),
    ("mpicc.openmpi", "mpicc"),
    r"Open MPI|OpenRTE",
    "pmix",
    # Open MPI 4 says `prov`, and its `provider` is the domain when the mtl is verbose.
    r"mtl:ofi:prov(?:ider)?: ([\w;]+)",
    {
        "OMPI_MCA_pml": "cm",
        "OMPI_MCA_mtl": "ofi",
        "OMPI_MCA_mtl_ofi_provider_include": "{provider}",
        "OMPI_MCA_btl_ofi_provider_include": "{provider}",
        "OMPI_MCA_osc": "^ucx",
        "OMPI_MCA_opal_common_ofi_verbose": "100",
    },
    {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "tcp,self"},
)
_MPICH = MpiKind(
    "MPICH",
    "hydra",
    ("mpiexec.mpich", "mpiexec.hydra", "mpiexec"),
    ("mpicc.mpich", "mpicc"),
    r"HYDRA build details",
    "pmi2",
    r"libfabric provider: ([\w;]+)",
    {
        "MPIR_CVAR_NOLOCAL": "1",
        "MPIR_CVAR_CH4_OFI_ENABLE_ATOMICS": "0",
        "MPIR_CVAR_DEBUG_SUMMARY": "1",
    },
    says_it_once=True,
)
KINDS = {
    "ompi": _OPEN_MPI,
    "mpich": _MPICH,
    "impi": MpiKind(
        "Intel MPI",
        "intel",
        ("mpiexec.hydra", "mpiexec"),
        ("mpigcc", "mpicc"),
        r"Intel\(R\) MPI",
        "pmi2",
        r"libfabric provider: ([\w;]+)",
        {
            "I_MPI_FABRICS": "ofi",
            "I_MPI_OFI_LIBRARY": "{library}",
            "I_MPI_DEBUG": "1",
        },
        says_it_once=True,
    ),
    "sos": replace(
        _MPICH,
        title="Sandia OpenSHMEM",
        compilers=("oshcc",),
        says_it_once=False,
        provider_line=r"OFI provider: ([\w;]+)",
        on_fabric={"SHMEM_OFI_PROVIDER": "{provider}", "SHMEM_DEBUG": "1"},
    ),
    "oshmem": replace(
        _OPEN_MPI,
        title="Open MPI's OpenSHMEM",
        compilers=("oshcc",),
        caveat="only for its MPI layer: Open MPI's OpenSHMEM moves data with UCX",
    ),
}


@dataclass(frozen=True)
class MpiInstallation:
    name: str
    kind: MpiKind
    home: Path
    launcher: str
    version: str
    options: Mpi
    module_env: Env

    @property
    def major(self) -> int:
        version = version_in(self.version)
        return version.major if version else 0

    @property
    def env(self) -> dict[str, str | None]:
        root = {"I_MPI_ROOT": str(self.home)} if self.kind.style == "intel" else {}
        return {**self.module_env, **root}

    @property
    def libraries(self) -> list[str]:
        """The system's directory is searched anyway, and must not come before anything."""
        own = [] if self.home == Path("/usr") else [self.home / "lib", self.home / "lib/release"]
        return [*map(str, own), *filter(None, [self.module_env.get("LD_LIBRARY_PATH")])]

    def compiler(self, host: Host) -> Compiler | None:
        """Its wrapper, if `host` has it."""
        paths = [self.home / "bin" / name for name in self.kind.compilers]
        found = (path for path in paths if host.check_output("test", "-x", path) is not None)
        env = {**self.env, **self.options.env}
        cc = next(found, None)
        known = {name: value for name, value in env.items() if value is not None}
        return Compiler(str(cc), env=known) if cc else None


def find_mpi(context: Context, name: str, libfabric: BuildResult) -> MpiInstallation:
    """The home that is given, else the module's, else the recipe's, else the one on PATH."""
    options = context.settings.mpis[name]
    kind = KINDS[options.kind or name]
    env = modules.load(options.module) if options.module else {}
    given = context.settings.middleware.mpi_home or options.home
    home = Path(given) if given else None
    if not home and not options.module and options.recipe:
        home = build_for_hosts(context, options.recipe, {"libfabric": libfabric}).prefix
        if context.dry_run and not home.exists():
            unbuilt = str(home / "bin/mpiexec.hydra")
            return MpiInstallation(name, kind, home, unbuilt, "", options, env)
    hosts = (
        [context.hosts.local]
        if context.dry_run
        else dict.fromkeys([context.hosts[0], context.hosts.local])
    )
    for host in hosts:
        for launcher in _candidates(host, kind, home, env):
            root = {"I_MPI_ROOT": str(launcher.parents[1])}
            version = host.check_output(launcher, "--version", env={**root, **env}) or ""
            if re.search(kind.sign, version):
                home = home or launcher.parents[1]
                if home.is_dir() and not context.dry_run:
                    context.hosts.provide(home, exact=False)
                return MpiInstallation(
                    name, kind, home, str(launcher), _title(version), options, env
                )
    where = f"in {home}" if home else "on PATH"
    raise MissingPart(f"no launcher of {kind.title} is {where}. --mpi-home names its directory")


def _candidates(host: Host, kind: MpiKind, home: Path | None, env: Env) -> Iterator[Path]:
    homes: Sequence[str | Path | None] = [home]
    if not home and kind.style == "intel":  # pip puts it beside Python
        homes = [env.get("I_MPI_ROOT") or os.environ.get("I_MPI_ROOT"), sys.prefix]
    yield from (Path(one, "bin", name) for one in homes if one for name in kind.launchers)
    if not home or "oshcc" in kind.compilers:  # Sandia OpenSHMEM brings no launcher
        found = host.check_output("sh", "-c", _FIND, "sh", *kind.launchers, env=env) or ""
        yield from (Path(line) for line in found.splitlines() if line.count("/") > 1)


def _title(version: str) -> str:
    """Hydra has its version on a later line."""
    found = re.search(r"^ +Version: +(\S+)", version, re.MULTILINE)
    return f"Hydra {found[1]}" if found else version.strip().partition("\n")[0]


@dataclass(frozen=True)
class MpiJob:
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


def open_mpi(mpi: MpiInstallation, job: MpiJob) -> Command:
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


def hydra(mpi: MpiInstallation, job: MpiJob) -> Command:
    argv = [mpi.launcher, "-n", str(job.ranks), "-ppn", str(job.ppn)]
    if job.hosts:
        argv += ["-hosts", ",".join(job.hosts), "-localhost", job.hosts[0]]
        argv += ["-launcher", "ssh", "-launcher-exec", SSH]
    return Command([*argv, *job.arguments, *job.argv], job.env)


def intel_hydra(mpi: MpiInstallation, job: MpiJob) -> Command:
    command = hydra(mpi, job)
    env = {"I_MPI_JOB_RESPECT_PROCESS_PLACEMENT": "0"} | ({} if job.bind else {"I_MPI_PIN": "0"})
    if job.hosts:  # or it would have other hosts start the rest
        env["I_MPI_HYDRA_BRANCH_COUNT"] = str(len(job.hosts) + 1)
    return Command(command.argv, {**env, **command.env})


def srun(mpi: MpiInstallation, job: MpiJob) -> Command:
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


LAUNCHERS: Mapping[str, Callable[[MpiInstallation, MpiJob], Command]] = {
    "ompi": open_mpi,
    "hydra": hydra,
    "intel": intel_hydra,
    "srun": srun,
}
