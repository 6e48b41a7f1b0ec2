"""Puts all that a cell's tests need on the hosts, and makes the commands that use it."""

import dataclasses
import functools
import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from fabci.builds.builder import BuildResult
from fabci.builds.delivery import build_for_hosts
from fabci.config.references import compiler_for
from fabci.config.suites import TrafficRule
from fabci.context.context import Context
from fabci.execution import srun_jobs
from fabci.execution.machine.modules import SoftwareEnvironment
from fabci.execution.machine.view import Env
from fabci.model.commands import WRAPPER, Command
from fabci.model.errors import MissingPart
from fabci.suites import library_under_test
from fabci.suites.fabtests.installation import FabtestsInstallation
from fabci.suites.middleware.data_paths import COLLECTIVES, DataPaths
from fabci.suites.middleware.mpi import LAUNCHERS, MpiInstallation, MpiJob, find_mpi
from fabci.suites.middleware.review import LibfabricProof
from fabci.suites.middleware.selection import MPI_DIRECTORIES, PLACEHOLDER, MiddlewareCell
from fabci.suites.middleware.traffic import COUNTED_PROVIDERS, TRACEABLE_PROVIDERS, PortCounters
from fabci.suites.middleware.witness import WITNESS, witness_env, witnessed

_PROVIDERS_WITH_INTERFACE = ("tcp", "udp", "sockets", "verbs")
_FIND_SHARED_WINDOWS = """
    while IFS= read -r word; do
        program=$(command -v -- "$word") && [ -f "$program" ] &&
            grep -qsi mpi_win_allocate_shared "$program" && printf '%s\\n' "$word"
    done
    true
"""


@dataclass
class Deployment:
    """The libfabric, the MPI and the programs of one cell, as the hosts have them."""

    context: Context
    cell: MiddlewareCell
    nodes: Sequence[str]
    """Slurm's nodes, if srun starts the ranks. SSH is not used then."""
    libfabric: BuildResult
    mpi: MpiInstallation | None
    values: dict[str, str] = field(default_factory=dict)
    """The values of the placeholders. A site path that the user has not given has no entry."""
    build: BuildResult | None = None
    work: Path = Path("SCRATCH")
    _with_shared_windows: set[str] = field(default_factory=set)

    @classmethod
    def set_up(cls, context: Context, cell: MiddlewareCell, nodes: Sequence[str]) -> "Deployment":
        """Get libfabric, the MPI and the suite's dependencies ready.

        The suite's own programs depend on the tests that are chosen, and are left to `find_home`.
        """
        if context.settings.middleware.launcher != "srun":  # a login node has no devices
            library_under_test.require_devices(context, [cell.provider.core, *cell.suite.devices])
        libfabric = library_under_test.libfabric(context)
        mpi = find_mpi(context, cell.mpi, libfabric, cell.mpi_mode) if cell.mpi else None
        deployment = cls(context, cell, nodes, libfabric, mpi)
        deployment._define_placeholders()
        return deployment

    @property
    def host_count(self) -> int:
        return len(self.nodes or self.context.hosts.names) or 1

    @property
    def host_names(self) -> Sequence[str]:
        """What each host calls itself. A dry run and srun know only the names that were given."""
        if self.nodes or self.context.dry_run:
            return self.nodes or self.context.hosts.names
        return [host.facts.hostname for host in self.context.hosts]

    def fill(self, text: str, more: Mapping[str, str] | None = None) -> str:
        values = {**self.values, **(more or {})}
        return PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), text)

    def missing_site_path(self, texts: Iterable[str | None]) -> str | None:
        """Return the reason if these texts use a site path that the user has not given."""
        for name in PLACEHOLDER.findall(" ".join(filter(None, texts))):
            if name in self.cell.suite.site_paths and name not in self.values:
                return f"needs the directory {name}: give --path {name}=DIR"
        return None

    def find_home(self, programs: Sequence[str]) -> None:
        """Find the directory of the suite's programs, and make it the value of {home}.

        It is the one that the user gives, else the MPI's if that has `programs`, else the build of
        the suite's recipe.
        """
        suite = self.cell.suite
        if given := self.context.settings.middleware.home or suite.home:
            self.values["home"] = self._provide(Path(given))
        elif (
            suite.bundled
            and self.mpi
            and not self.missing_programs(programs, {"home": str(self.mpi.home)})
        ):
            self.values["home"] = str(self.mpi.home)
        elif suite.recipe:
            self.build = self._build(suite.recipe, with_wrapper=suite.wrapper)
            self.values["home"] = str(self.build.prefix)
        elif any("{home}" in text for text in [*programs, suite.directory or ""]):
            raise MissingPart(f"fabci cannot build {self.cell.name}. Give its directory as --home")

    def missing_programs(
        self, programs: Sequence[str], more: Mapping[str, str] | None = None
    ) -> set[str]:
        """Return the programs that the first host lacks. A dry run asks no SSH host."""
        if self.context.dry_run and self.context.hosts.names:
            return set()
        script = 'for one; do if [ -x "$one" ]; then echo yes; else echo no; fi; done'
        paths = [self.fill(program, more) for program in programs]
        answers = (
            self.context.hosts[0].check_output("sh", "-c", script, "sh", *paths) or ""
        ).split()
        return {one for one, word in zip(programs, answers, strict=False) if word == "no"}

    def find_shared_windows(self, words: Iterable[str]) -> None:
        """Note which words of the tests' commands are programs with MPI_Win_allocate_shared.

        Open MPI 4 cannot run those unless its shared memory is left open.
        """
        context, mpi = self.context, self.mpi
        if not (mpi and mpi.kind.style == "ompi" and mpi.major < 5):
            return
        host = context.hosts.local if context.dry_run else context.hosts[0]
        listed = os.fsencode("".join(f"{word}\n" for word in set(words)))
        found = host.check_output("sh", "-c", _FIND_SHARED_WINDOWS, data=listed or b"\n")
        self._with_shared_windows = set((found or "").splitlines())

    def data_paths(self, argv: Sequence[str], ranks: int, ppn: int) -> list[DataPaths]:
        """Return the paths of the libraries that can move a test's data."""
        suite, mpi = self.cell.suite, self.mpi
        kinds = [mpi.kind.paths] if mpi and suite.mpi_uses_fabric else []
        kinds += [COLLECTIVES[suite.collectives]] if suite.collectives else []
        return [
            kind(
                self.cell.provider,
                mpi.major if mpi else 0,
                one_rank_per_host=ppn == 1 and ranks <= self.host_count,
                needs_shared_windows=not self._with_shared_windows.isdisjoint(argv),
            )
            for kind in kinds
        ]

    def port_counters(self, ranks: int) -> PortCounters | None:
        """Return counters for a test that has its hosts to itself, if they can show its traffic."""
        context, suite = self.context, self.cell.suite
        has_a_peer = ranks > 1 or suite.runner == "pair"
        if context.dry_run or not has_a_peer or self.cell.provider.core not in COUNTED_PROVIDERS:
            return None
        hosts = list(dict.fromkeys(context.hosts))
        return PortCounters(hosts) if len(hosts) > 1 and suite.witness else None

    def with_environment(
        self, command: Command, own: Env, paths: Sequence[DataPaths], *, trace: bool = False
    ) -> Command:
        """Add the suite's variables and directory to a command. The user's variables win.

        The variables close the other `paths`. With `trace`, libfabric logs each transfer.
        """
        suite, options = self.cell.suite, self.context.settings.middleware
        by_provider = [suite.provider_env.get(key, {}) for key in self.cell.provider_keys]
        switches = {name: value for one in paths for name, value in one.switches.items()}
        closing = {name: value for name, value in switches.items() if value}
        layers: list[Env] = [*self._mpi_env(closing), suite.env, *by_provider, own]
        if suite.witness:
            is_traceable = self.cell.provider.core in TRACEABLE_PROVIDERS
            layers.append(witness_env(switches, trace=trace and is_traceable))
        filled = {k: v and self.fill(v) for layer in layers for k, v in layer.items()}
        env = {**self._fabric_env(), **filled, **command.env, **options.env}
        directory = Path(self.fill(suite.directory)) if suite.directory else self.work
        argv = [WRAPPER, *command.argv]
        argv = witnessed(self.libfabric.prefix, argv) if suite.witness else argv
        return Command(argv, env, command.cwd or directory)

    def under_launcher(
        self,
        command: Command,
        ranks: int,
        ppn: int,
        limit: float,
        *,
        alone: bool,
        more: Sequence[str] = (),
        by_name: bool = False,
    ) -> Command:
        """Return the command that starts `ranks` copies of `command`, with `ppn` on each host.

        Ranks are bound to cores only if the test runs `alone` and there are cores for all. With
        `by_name`, the hosts get their ranks in the order of their names.
        """
        assert self.mpi
        context, options = self.context, self.context.settings.middleware
        is_srun, is_real = options.launcher == "srun", not context.dry_run
        hosts = [h.address for h in context.hosts.remote] if is_real and context.hosts.names else []
        hosts = list(self.nodes or hosts or context.hosts.names)
        if by_name and hosts:
            hosts = [host for _, host in sorted(zip(self.host_names, hosts, strict=True))]
        job = MpiJob(
            command.argv,
            ranks,
            ppn,
            command.env,
            hosts,
            bind=alone and (is_srun or self._has_cores_for(ranks)),
            time_limit=limit,
            scratch=self.work,
            is_root=(context.hosts[0] if is_real else context.hosts.local).facts.is_root,
            arguments=[*([] if is_srun else self.mpi.options.args), *options.launcher_args, *more],
            name=srun_jobs.job_name(context.supervisor.run_id) if is_real else "",
        )
        launcher = LAUNCHERS["srun" if is_srun else self.mpi.kind.style]
        return dataclasses.replace(launcher(self.mpi, job), cwd=command.cwd)

    def proof(
        self,
        ranks: int,
        paths: Sequence[DataPaths],
        rule: TrafficRule,
        counters: PortCounters | None = None,
    ) -> LibfabricProof | None:
        """Return what a test's output has to show, or None if the suite turns that check off."""
        suite = self.cell.suite
        if not suite.witness:
            return None
        line, is_named_once = suite.provider_line, False
        if self.mpi and not line:
            is_one_job = suite.runner == "mpi"  # MPICH's tests spawn more
            line = self.mpi.kind.provider_line
            is_named_once = self.mpi.kind.names_provider_once and is_one_job
        return LibfabricProof(self.cell.provider, line, ranks, is_named_once, paths, rule, counters)

    def _define_placeholders(self) -> None:
        context, suite, prefix = self.context, self.cell.suite, self.libfabric.prefix
        hosts = self.nodes or context.hosts.names or [context.hosts.local.facts.hostname]
        hosts = [host.rpartition("@")[2] for host in hosts]
        libraries = [*prefix.glob("lib*/libfabric.so.1"), *prefix.glob("lib/*/libfabric.so.1")]
        self.values |= {
            "libfabric": str(prefix),
            "library": str(next(iter(libraries), prefix / "lib/libfabric.so.1")),
            "provider": str(self.cell.provider),
            "core": self.cell.provider.core,
            "interface": context.settings.ssh.interface or "",
            "first_host": hosts[0],
            "second_host": hosts[1 % len(hosts)],
            **({"mpi": str(self.mpi.home)} if self.mpi else {}),
        }
        if self.mpi and any(f"{{{name}}}" in str(suite) for name in MPI_DIRECTORIES):
            is_here = context.dry_run or self.mpi.compiler(context.hosts.local)
            found = self.mpi.build_directories(context.hosts.local if is_here else context.hosts[0])
            self.values |= dict(zip(MPI_DIRECTORIES, map(str, found), strict=True))
        usual = {name: os.environ.get(f"{name.upper()}_ROOT") for name in suite.site_paths}
        for name, path in {**usual, **suite.paths, **context.settings.middleware.paths}.items():
            if path:
                self.values[name] = self._provide(Path(path).expanduser().absolute())
        if reason := self.missing_site_path([*suite.env.values(), *suite.build_env.values()]):
            raise MissingPart(f"{self.cell.name} {reason}")
        for need in suite.needs:
            self.values[need] = str(self._build(need, with_wrapper=False).prefix)
        self._provide(WITNESS)

    def _provide(self, path: Path) -> str:
        if self.context.dry_run:
            return str(path)
        if path.exists():
            self.context.hosts.provide(path)
        elif (
            not self.context.hosts.names
            or self.context.hosts[0].check_output("test", "-e", path) is None
        ):
            raise MissingPart(f"{path} does not exist")
        return str(path)

    def _build(self, recipe: str, *, with_wrapper: bool) -> BuildResult:
        context, given = self.context, {"libfabric": self.libfabric}
        recipes = dict(context.settings.recipes)
        if recipe == self.cell.suite.recipe:
            env = {name: self.fill(value) for name, value in self.cell.suite.build_env.items()}
            recipes[recipe] = replace(recipes[recipe], env={**env, **recipes[recipe].env})
        context = context.with_settings(recipes=recipes)
        name, compilers = context.settings.compiler, context.settings.compilers
        usual = compiler_for(name, compilers)
        software = SoftwareEnvironment.of(usual, self.cell.suite)
        loading = functools.partial(replace, modules=list(software.modules), spack=software.spack)
        if not (with_wrapper and self.mpi):
            context = context.with_settings(compilers={**compilers, name: loading(usual)})
            return build_for_hosts(context, recipe, given)
        here = self.mpi.compiler(context.hosts.local)
        if not here and context.dry_run:
            return BuildResult(Path(recipe.upper()), {})
        if not (compiler := here or self.mpi.compiler(context.hosts[0])):
            wanted = self.mpi.home / "bin" / self.mpi.kind.compilers[-1]
            raise MissingPart(f"{recipe} is built with {wanted}, which does not exist")
        compilers = {**compilers, self.mpi.name: loading(compiler)}
        context = context.with_settings(compiler=self.mpi.name, compilers=compilers)
        return build_for_hosts(context, recipe, given, on_hosts=not here)

    def _mpi_env(self, closing: Env) -> list[Env]:
        """Return the MPI's variables. `closing` beats those of its module, but not the user's."""
        if not (mpi := self.mpi):
            return [closing]
        usage = mpi.kind.fabric_env if self.cell.suite.mpi_uses_fabric else mpi.kind.non_fabric_env
        preload = {"LD_PRELOAD": "{library}"} if mpi.options.preload else {}
        own = {name: value for name, value in mpi.env.items() if name != "LD_LIBRARY_PATH"}
        return [own, usage, closing, preload, mpi.options.env]

    def _fabric_env(self) -> dict[str, str | None]:
        suite, core = self.cell.suite, self.cell.provider.core
        env = FabtestsInstallation(self.libfabric.prefix).env()
        first, _, inherited = (env["LD_LIBRARY_PATH"] or "").partition(":")
        search = [
            first,
            *(f"{self.values[need]}/lib" for need in suite.needs),
            *map(self.fill, suite.libraries),
            *(self.mpi.libraries if self.mpi else []),
            inherited,
        ]
        env |= {
            "LD_LIBRARY_PATH": ":".join(filter(None, search)),
            # Left unset, libfabric takes any provider on the library path, such as Intel MPI's.
            "FI_PROVIDER_PATH": str(Path(self.values["library"]).with_name("libfabric")),
            "FI_PROVIDER": str(self.cell.provider),
            "FABCI_WITNESS_DIR": str(self.work),
        }
        if (interface := self.context.settings.ssh.interface) and core in _PROVIDERS_WITH_INTERFACE:
            env[f"FI_{core.upper()}_IFACE"] = interface
        return env

    def _has_cores_for(self, ranks: int) -> bool:
        """Return whether each rank can have a core of its own.

        That is not so on hosts that share a kernel, since each would bind its first rank to the
        same core.
        """
        hosts = [self.context.hosts.local] if self.context.dry_run else list(self.context.hosts)
        is_shared = max(Counter(host.facts.boot for host in hosts).values()) > 1
        each = math.ceil(ranks / self.host_count)
        return not is_shared and all(len(host.facts.cpus) >= each for host in hosts)
