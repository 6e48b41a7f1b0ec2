"""The part of the settings that describes MPIs and middleware suites."""

from typing import Literal

from msgspec import Struct

from fabci.config.notations import (
    CommandLine,
    Count,
    Duration,
    Environment,
    FilePath,
    Names,
    Regex,
    Text,
    Words,
)

MpiKind = Literal["ompi", "mpich", "impi", "sos", "oshmem"]
Reader = Literal["none", "imb", "osu", "nccl", "perftest", "ucx-perftest", "gtest", "tap"]
ANY_PROVIDER = "any"


class Middleware(Struct, frozen=True):
    """What one run takes, and what it changes of the suites' own values."""

    test: Names = []
    providers: Names = []
    mpi: Names = []
    mpi_home: FilePath | None = None
    launcher: Literal["native", "srun"] = "native"
    launcher_args: Words = []
    home: FilePath | None = None
    paths: Environment = {}
    group: Names = []
    weekly: bool = False
    filter: Regex | None = None
    exclude: list[Regex] = []
    default_excludes: bool = True
    ranks: Count | None = None
    ppn: Count | None = None
    args: Words = []
    env: Environment = {}
    timeout: Duration | None = None
    missing: Literal["skip", "error"] = "error"


class Mpi(Struct, frozen=True):
    """An installation of MPI or OpenSHMEM."""

    kind: MpiKind | None = None
    """By default, its name."""
    home: FilePath | None = None
    recipe: Text | None = None
    module: Text | None = None
    preload: bool = False
    args: Words = []
    env: Environment = {}


class SuiteTest(Struct, frozen=True):
    """What it leaves out is the suite's."""

    command: CommandLine | None = None
    client: CommandLine | None = None
    files: Text | None = None
    """A directory. Each program below it is a test."""
    each: dict[str, list[Text]] = {}
    groups: list[Text] = []
    cadence: Literal["always", "weekly", "change", "never"] = "always"
    hosts: Count = 1
    """The fewest that it can run on."""
    ranks: Count | None = None
    ppn: Count | None = None
    env: Environment = {}
    timeout: Duration | None = None
    reader: Reader | None = None
    passes: list[Regex] = []
    fails: list[Regex] = []


class SuiteDefinition(Struct, frozen=True):
    runner: Literal["mpi", "testlist", "pair", "command", "multinode"] = "mpi"
    mpis: Names = []
    home: FilePath | None = None
    recipe: Text | None = None
    bundled: bool = False
    """The MPI's own copy of the programs is used if it has them."""
    wrapper: bool = True
    """The recipe is built with the MPI's compiler wrapper."""
    build_env: Environment = {}
    needs: Names = []
    site_paths: Names = []
    """Placeholders for directories that only a site knows."""
    paths: dict[str, FilePath] = {}
    devices: Names = []
    prepare: list[CommandLine] = []
    directory: Text | None = None
    libraries: list[Text] = []
    env: Environment = {}
    provider_env: dict[str, Environment] = {}
    ranks: Count | None = None
    ppn: Count = 1
    timeout: Duration = 1800.0
    each: dict[str, list[Text]] = {}
    exclude: dict[str, list[Regex]] = {}
    lists: list[Text] = []
    weekly_lists: list[Text] = []
    reader: Reader = "none"
    passes: list[Regex] = []
    provider_passes: dict[str, list[Regex]] = {}
    fails: list[Regex] = []
    witness: bool = True
    provider_line: Regex | None = None
    mpi_uses_fabric: bool = True
    tests: dict[str, SuiteTest] = {}

    @property
    def uses_mpi(self) -> bool:
        return self.runner in ("mpi", "testlist")
