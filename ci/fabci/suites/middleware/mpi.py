"""MPI and OpenSHMEM libraries: how each kind is found, made to use libfabric, and launched.

Each launcher is a function from a job to a command. Variables are passed in the launcher's
environment, because a secret would show in its arguments. Other hosts are reached through fabci, so
they need no SSH keys for each other.
"""

import contextlib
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
from fabci.execution.machine.view import Env, Machine, version_in
from fabci.model.commands import SSH, Command
from fabci.model.errors import MissingPart
from fabci.suites.middleware import data_paths

_FIND = 'for name; do command -v "$name"; done; true'


@dataclass(frozen=True)
class MpiKind:
    """What distinguishes one implementation of MPI or OpenSHMEM from the others."""

    title: str
    style: Literal["ompi", "hydra", "intel"]
    """The family of command-line options that its launcher takes."""
    launchers: Sequence[str]
    """The names to look for. Debian adds a suffix to each MPI's programs, so those come first."""
    compilers: Sequence[str]
    version_pattern: str
    """A regular expression that the output of the launcher's --version matches."""
    pmi: str
    """The value for `srun --mpi=`."""
    provider_line: str
    """A regular expression whose group is the provider that the MPI says it chose."""
    fabric_env: Mapping[str, str]
    """Variables that choose the libfabric and the provider, and have the MPI name the provider."""
    paths: type[data_paths.DataPaths]
    """Closes the paths that go around libfabric, such as shared memory."""
    non_fabric_env: Mapping[str, str] = field(default_factory=dict)
    """Variables that keep the MPI off libfabric, for suites in which another library uses it."""
    names_provider_once: bool = False
    """Only rank 0 prints the provider."""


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
        "OMPI_MCA_mtl_ofi_provider_include": "{provider}",
        "OMPI_MCA_btl_ofi_provider_include": "{provider}",
        "OMPI_MCA_opal_common_ofi_verbose": "100",
    },
    data_paths.OpenMpiPaths,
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
        "MPIR_CVAR_CH4_NETMOD": "ofi",  # a build with several, such as conda-forge's, may take UCX
        "MPIR_CVAR_CH4_OFI_ENABLE_ATOMICS": "0",
        "MPIR_CVAR_DEBUG_SUMMARY": "1",
    },
    data_paths.MpichPaths,
    names_provider_once=True,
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
        {"I_MPI_OFI_LIBRARY": "{library}", "I_MPI_DEBUG": "1"},
        data_paths.IntelMpiPaths,
        names_provider_once=True,
    ),
    "sos": replace(
        _MPICH,
        title="Sandia OpenSHMEM",
        compilers=("oshcc",),
        names_provider_once=False,
        provider_line=r"OFI provider: ([\w;]+)",
        fabric_env={"SHMEM_OFI_PROVIDER": "{provider}", "SHMEM_DEBUG": "1"},
        paths=data_paths.SandiaShmemPaths,
    ),
    "oshmem": replace(
        _OPEN_MPI,
        title="Open MPI's OpenSHMEM",
        compilers=("oshcc",),
        paths=data_paths.OpenMpiShmemPaths,
    ),
}


@dataclass(frozen=True)
class MpiInstallation:
    """An MPI that has been found or built, and is available on the hosts."""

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
        """Its entries for LD_LIBRARY_PATH.

        /usr/lib is left out: it is searched anyway, and must not come before any other directory.
        """
        own = [] if self.home == Path("/usr") else [self.home / "lib", self.home / "lib/release"]
        return [*map(str, own), *filter(None, [self.module_env.get("LD_LIBRARY_PATH")])]

    def compiler(self, host: Host) -> Compiler | None:
        """Return the MPI's compiler wrapper, or None if `host` lacks it."""
        paths = [self.home / "bin" / name for name in self.kind.compilers]
        found = (path for path in paths if host.check_output("test", "-x", path) is not None)
        env = {**self.env, **self.options.env}
        cc = next(found, None)
        known = {name: value for name, value in env.items() if value is not None}
        return Compiler(str(cc), env=known) if cc else None

    def build_directories(self, host: Host) -> tuple[Path, Path]:
        """Return the directories of mpi.h and libmpi, for a build that does not use the wrapper.

        The wrapper is asked, because distributions keep them apart from the MPI's programs. Debian
        has Open MPI's below /usr/lib/x86_64-linux-gnu/openmpi.
        """
        wrapper = self.compiler(host)
        shown = wrapper and host.check_output(wrapper.cc, "-show", env=wrapper.env)

        def first(option: str, usual: str) -> Path:
            named = re.findall(rf'(?:^|\s){option}(?:"([^"]+)"|(\S+))', shown or "")
            return Path("".join(named[0])) if named else self.home / usual

        return first("-I", "include"), first("-L", "lib")


def find_mpi(
    context: Context, name: str, libfabric: BuildResult, mode: str | None = None
) -> MpiInstallation:
    """Find an MPI, or build it over the libfabric under test, and get it to the hosts.

    It is the one in the given home, else the module's, else the recipe's, else the one on PATH.
    `mode` is the recipe's mode, if it is not to be that of the libfabric.
    """
    options = context.settings.mpis[name]
    kind = KINDS[options.kind or name]
    env = _load_module(context, options.module) if options.module else {}
    given = context.settings.middleware.mpi_home or options.home
    home = Path(given) if given else None
    if not home and not options.module and options.recipe:
        in_mode = context.with_settings(mode=mode) if mode else context
        home = build_for_hosts(in_mode, options.recipe, {"libfabric": libfabric}).prefix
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
            if re.search(kind.version_pattern, version):
                home = home or launcher.parents[1]
                if home.is_dir() and not context.dry_run:
                    context.hosts.provide(home, exact=False)
                return MpiInstallation(
                    name, kind, home, str(launcher), _title(version), options, env
                )
    where = f"in {home}" if home else "on PATH"
    raise MissingPart(f"no launcher of {kind.title} is {where}. --mpi-home names its directory")


def _load_module(context: Context, name: str) -> modules.Changes:
    """Load the first host's module, or else the controller's, whose MPI is then copied."""
    if context.dry_run or not context.hosts.names:
        return Machine(host=context.hosts.local).load(name)
    try:
        return Machine(host=context.hosts[0]).load(name)
    except MissingPart as on_the_host:
        with contextlib.suppress(MissingPart):
            return modules.load(name)
        raise on_the_host from None


def _candidates(host: Host, kind: MpiKind, home: Path | None, env: Env) -> Iterator[Path]:
    homes: Sequence[str | Path | None] = [home]
    if not home and kind.style == "intel":  # pip puts it beside Python
        homes = [env.get("I_MPI_ROOT") or os.environ.get("I_MPI_ROOT"), sys.prefix]
    yield from (Path(one, "bin", name) for one in homes if one for name in kind.launchers)
    if not home or "oshcc" in kind.compilers:  # Sandia OpenSHMEM brings no launcher
        found = host.check_output("sh", "-c", _FIND, "sh", *kind.launchers, env=env) or ""
        yield from (Path(line) for line in found.splitlines() if line.count("/") > 1)


def _title(version: str) -> str:
    """Return a launcher's version as one line. Hydra does not print it on the first."""
    found = re.search(r"^ +Version: +(\S+)", version, re.MULTILINE)
    return f"Hydra {found[1]}" if found else version.strip().partition("\n")[0]


@dataclass(frozen=True)
class MpiJob:
    """A program to start on several ranks, in terms that do not depend on the launcher."""

    argv: Sequence[str]
    ranks: int
    ppn: int
    """How many consecutive ranks are placed on each host."""
    env: Mapping[str, str | None]
    hosts: Sequence[str] = ()
    """If empty, the launcher uses this machine, or the allocation that it runs in."""
    bind: bool = True
    is_root: bool = False
    time_limit: float | None = None
    scratch: Path | None = None
    """A directory on every host, which is removed when the run ends."""
    arguments: Sequence[str] = ()
    """Extra arguments for the launcher."""
    name: str = ""
    """The name by which the ledger finds what srun has started."""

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
    if job.hosts:  # keep Hydra from having one host start the next
        env["I_MPI_HYDRA_BRANCH_COUNT"] = str(len(job.hosts) + 1)
    return Command(command.argv, {**env, **command.env})


def srun(mpi: MpiInstallation, job: MpiJob) -> Command:
    argv = ["srun", f"--mpi={mpi.kind.pmi}", f"--ntasks={job.ranks}", "--export=ALL"]
    argv += ["--overlap", "--overcommit", "--kill-on-bad-exit=1"]
    if nodes := job.hosts[: math.ceil(job.ranks / job.ppn)]:
        argv += [f"--nodes={len(nodes)}", f"--nodelist={','.join(nodes)}"]
    argv += ["--distribution=cyclic" if job.ppn == 1 else f"--distribution=plane={job.ppn}"]
    argv += [] if job.bind else ["--cpu-bind=none"]
    # Outside an allocation, srun makes its own job, and a limit lets that start sooner.
    if job.time_limit and not os.environ.get("SLURM_JOB_ID"):
        argv += [f"--time={math.ceil(job.time_limit / 60) + 1}"]
    env = {"I_MPI_PMI_LIBRARY": "libpmi2.so.0"} if mpi.kind.style == "intel" else {}
    named = [f"--job-name={job.name}"] if job.name else []  # last, so that it holds
    return Command([*argv, *job.arguments, *named, *job.argv], {**env, **job.env})


LAUNCHERS: Mapping[str, Callable[[MpiInstallation, MpiJob], Command]] = {
    "ompi": open_mpi,
    "hydra": hydra,
    "intel": intel_hydra,
    "srun": srun,
}
