"""Finds an MPI, or builds it over the libfabric under test, and gets it to the hosts."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.builds.builder import Build
from fabci.builds.delivery import build_for_hosts
from fabci.config.middleware import Mpi
from fabci.config.settings import Compiler
from fabci.context.context import Context
from fabci.execution.host import Host
from fabci.execution.machine import modules
from fabci.execution.machine.view import Env, version_in
from fabci.model.errors import MissingPart
from fabci.suites.mpi.kinds import KINDS, Kind

_FIND = 'for name; do command -v "$name"; done; true'


@dataclass(frozen=True)
class MpiInstallation:
    name: str
    kind: Kind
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
        found = (path for path in paths if host.ask("test", "-x", path) is not None)
        env = {**self.env, **self.options.env}
        cc = next(found, None)
        known = {name: value for name, value in env.items() if value is not None}
        return Compiler(str(cc), env=known) if cc else None


def find_mpi(context: Context, name: str, libfabric: Build) -> MpiInstallation:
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
            version = host.ask(launcher, "--version", env={**root, **env}) or ""
            if re.search(kind.sign, version):
                home = home or launcher.parents[1]
                if home.is_dir() and not context.dry_run:
                    context.hosts.provide(home, exact=False)
                return MpiInstallation(
                    name, kind, home, str(launcher), _title(version), options, env
                )
    where = f"in {home}" if home else "on PATH"
    raise MissingPart(f"no launcher of {kind.title} is {where}. --mpi-home names its directory")


def _candidates(host: Host, kind: Kind, home: Path | None, env: Env) -> Iterator[Path]:
    homes: Sequence[str | Path | None] = [home]
    if not home and kind.style == "intel":  # pip puts it beside Python
        homes = [env.get("I_MPI_ROOT") or os.environ.get("I_MPI_ROOT"), sys.prefix]
    yield from (Path(one, "bin", name) for one in homes if one for name in kind.launchers)
    if not home or "oshcc" in kind.compilers:  # Sandia OpenSHMEM brings no launcher
        found = host.ask("sh", "-c", _FIND, "sh", *kind.launchers, env=env) or ""
        yield from (Path(line) for line in found.splitlines() if line.count("/") > 1)


def _title(version: str) -> str:
    """Hydra has its version on a later line."""
    found = re.search(r"^ +Version: +(\S+)", version, re.MULTILINE)
    return f"Hydra {found[1]}" if found else version.strip().partition("\n")[0]
