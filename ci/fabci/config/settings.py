"""`Settings`, and its tables for builds, SSH, the matrix and the judging of results.

The docstrings of classes and fields appear in the JSON Schema and in the settings reference.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from fabci.config.ec2 import Ec2, Ec2Matrix, Install
from fabci.config.notations import (
    Count,
    Day,
    Duration,
    Environment,
    Executable,
    FilePath,
    HostList,
    Location,
    Names,
    Plugins,
    PortRange,
    Regex,
    Sha256,
    Size,
    SpackEnvironment,
    Text,
    Version,
    Words,
)
from fabci.config.pipeline import (
    ChangeRules,
    Container,
    HardwareClass,
    JobSpec,
    Mail,
    Pipeline,
    Site,
    Submit,
    Summaries,
    Workspace,
)
from fabci.config.project import AUTOMATIC, NO_CHECK, ProjectTest
from fabci.config.suites import (
    Fabric,
    Fabtests,
    Gtest,
    Middleware,
    Missing,
    Mpi,
    Multinode,
    SuiteDefinition,
    Ucx,
)

MAX_LOG = "2G"
_FORWARDED = (
    "FI_*",
    "UCX_*",
    "PSM3_*",
    "I_MPI_*",
    "MPIR_*",
    "OMPI_*",
    "CCL_*",
    "NCCL_*",
    "GTEST_*",
)


class Compiler(Struct, frozen=True):
    """A C compiler with its C++ compiler, and the variables that they need."""

    cc: Executable
    cxx: Executable | None = None
    modules: Names = []
    """Environment modules for its builds, and for the tests of what it has built."""
    spack: SpackEnvironment | None = None
    """The Spack environment to activate after the modules."""
    env: Environment = {}


RelativePath = Annotated[str, Meta(pattern=r"^(?!/)(?!(.*/)?\.\.(/|$)).")]
"""A path that is relative and has no `..`."""


class Part(Struct, frozen=True):
    """A further configure, make and install of a recipe. Parts share a prefix and run in order."""

    directory: str = "."
    flags: Words = []
    modes: dict[str, Words] = {}


class DebianSource(Struct, frozen=True):
    """A source tarball on a Debian mirror."""

    path: Text
    """The file's path below the root of the mirror."""
    sha256: Sha256


class Recipe(Struct, frozen=True):
    """How to build a project. Its own `flags` and `modes` make the first part."""

    system: Literal["autotools", "cmake", "meson", "make"] = "autotools"
    source: Location | None = None
    ref: Text | None = None
    sha256: Sha256 | None = None
    debian: DebianSource | None = None
    subdirectory: RelativePath | None = None
    """If the source has this directory, only that is built and the rest is dropped."""
    remove: list[RelativePath] = []
    """Paths to delete from the copy of the source, so that the build cannot fall back on them."""
    needs: Names = []
    flags: Words = []
    modes: dict[str, Words] = field(default_factory=lambda: {"reg": []})
    configure: dict[str, str] = {}
    """For each mode, a script in the source to run in place of `configure`."""
    make: list[Words] = []
    """The arguments of each run of make, in place of `make` and `make install`."""
    copy: dict[RelativePath, list[str]] = {}
    """For each directory below the prefix, globs for the built files to copy there."""
    deferred: list[str] = []
    """Directories that `make` leaves out until a suite needs them."""
    then: list[Part] = []
    env: Environment = {}
    creates: list[str] = []
    check: Annotated[str, Meta(pattern=r"^\w[\w./+-]*$")] = AUTOMATIC
    """The tests of its build system: `auto`, `none`, or a target of make whose exit code counts."""
    incremental: bool = True
    """Build a directory or a git ref in a warm tree. If false, every build is cold."""
    mpi: bool = False
    """The compiler must be an MPI compiler wrapper."""
    providers: bool = False
    """The project is libfabric or a fork: providers can be turned on and off."""

    @property
    def make_target(self) -> str:
        """The target of make that runs the tests."""
        return "check" if self.check in (AUTOMATIC, NO_CHECK) else self.check


class Build(Struct, frozen=True):
    """Options that apply to the build of any recipe."""

    enable: Names = []
    disable: Names = []
    configure_flags: Words = []
    env: Environment = {}
    jobs: Count | None = None
    timeout: Duration = 7200.0
    ccache: bool = True
    clean: bool = False
    cache_size: Size = "20G"
    """Beyond this size, the builds and warm trees that were used least recently are removed."""
    container: Text | None = None
    """The table under `[containers]` in whose image the steps of builds run."""


class Ssh(Struct, frozen=True):
    """How fabci reaches the hosts that tests run on."""

    config: FilePath | None = None
    user: Annotated[str, Meta(pattern=r"^\w[\w.@\\-]*$")] | None = None
    identity: FilePath | None = None
    options: list[Annotated[str, Meta(pattern=r"^[A-Za-z]\w*[= ].")]] = []
    trust_new: bool = False
    disposable: bool = False
    """The hosts are destroyed after their work, so `cleanup` never contacts them."""
    through: Literal["auto", "ssh", "srun"] = "auto"
    timeout: Duration = 30.0
    interface: Text | None = None
    addresses: dict[str, Text] = {}
    scratch: Annotated[str, Meta(pattern=r"^/[\w/.+@-]*$")] = "/tmp"
    forward: Names = field(default_factory=lambda: list(_FORWARDED))


class Exclusion(Struct, frozen=True):
    """Removes the cells that match every axis it names."""

    compiler: Text | None = None
    mode: Text | None = None
    provider: Text | None = None
    against: dict[str, Version] = {}
    """The version of a needed project, as in `matrix.against`."""


class Inclusion(Struct, frozen=True):
    """Adds cells. An axis it leaves out takes every value that the matrix has for it."""

    compiler: Executable | None = None
    mode: Text | None = None
    provider: Text | None = None
    against: dict[str, Version] = {}
    """The version of a needed project, as in `matrix.against`."""
    variant: Annotated[str, Meta(pattern=r"^\w[\w.-]*$")] | None = None
    env: Environment = {}
    args: Words = []
    tags: Names = []


class Matrix(Struct, frozen=True):
    """The combinations of compiler, mode and provider that Nox and pipelines run."""

    compilers: Names = field(default_factory=lambda: ["gcc", "clang"])
    modes: Names = field(default_factory=lambda: ["reg", "dbg", "dl"])
    providers: Names = field(default_factory=lambda: ["tcp", "udp", "shm"])
    against: dict[str, list[Version]] = {}
    """For each project that yours needs, the git refs and prefixes to test it against."""
    exclude: list[Exclusion] = []
    include: list[Inclusion] = []
    missing: Missing = "skip"
    ucx_modes: Names = field(default_factory=lambda: ["devel", "release"])
    ucx_shards: Annotated[int, Meta(ge=1, le=1000)] = 2


class KnownFailure(Struct, frozen=True):
    """A test that is expected to fail, so that its failure does not fail the run."""

    test: Text
    reason: Text
    compiler: Text | None = None
    mode: Text | None = None
    provider: Text | None = None
    against: dict[str, Version] = {}
    """It fails only against this version of a needed project."""
    timeout: Duration | None = None
    """A shorter time limit, so that a known hang does not cost the full one."""
    expires: Day | None = None
    """The last day on which it is excused."""


class AcceptedDiagnostic(Struct, frozen=True):
    """A report of a sanitizer, valgrind, a launcher or another tool that fails nothing."""

    pattern: Regex
    """Searched for in each line of the report, stack frames included."""
    reason: Text
    test: Text | None = None
    """The name of a case, or a glob. Without it, reports outside any test are accepted too."""
    compiler: Text | None = None
    mode: Text | None = None
    provider: Text | None = None
    expires: Day | None = None
    """The last day on which it is accepted."""


class Limit(Struct, frozen=True):
    """Fixed bounds for a measurement, in the measurement's own unit."""

    test: Text
    measurement: Text
    size: Annotated[int, Meta(ge=0)] | None = None
    min: float | None = None
    max: float | None = None
    compiler: Text | None = None
    mode: Text | None = None
    provider: Text | None = None
    against: dict[str, Version] = {}
    """It holds only against this version of a needed project."""


class History(Struct, frozen=True):
    """What is recorded of each run, and how much of it is kept and compared with."""

    record: bool = True
    """Record each run. A pipeline turns this off for its jobs, and records them itself."""
    project: Text | None = None
    """The project under test, if fabci cannot work it out."""
    branch: Text | None = None
    """The branch under test, if fabci cannot work it out."""
    commit: Text | None = None
    """The commit under test, if fabci cannot work it out."""
    keep: Duration = 90 * 86400.0
    megabytes: Count = 256
    """Beyond this size, the oldest runs are removed."""
    most_cases: Count = 250_000
    """How many cases of one suite are recorded. A larger suite is an incomplete baseline."""
    wait: Duration = 10.0
    """How long to wait for another process to unlock the history."""
    runs: Count = 20
    """How many runs of the baseline are used to estimate a measurement's noise."""
    accept: list[Text] = []
    """Patterns for the tests and suites that were removed or made slower on purpose."""


class Performance(Struct, frozen=True):
    """When a measurement counts as worse than its baseline."""

    tolerance: Annotated[float, Meta(ge=0, le=100)] = 0.05
    """A change that is smaller than this fraction of the baseline is ignored."""
    confidence: Annotated[float, Meta(ge=0.5, le=0.9999)] = 0.95
    """The confidence level for all the measurements of one comparison together."""


class Settings(Struct, frozen=True):
    """All of fabci's settings."""

    cache: FilePath
    state: FilePath
    out: FilePath
    project: Text = "libfabric"
    source: Location | None = None
    ref: Text | None = None
    sha256: Sha256 | None = None
    compiler: Executable = "gcc"
    mode: Text = "reg"
    provider: Text = "tcp"
    util: Text | None = None
    hardware: str = ""
    hosts: list[HostList] = []
    modules: Names = []
    """Environment modules that each host loads for the tests."""
    spack: SpackEnvironment | None = None
    """The Spack environment to activate after the modules."""
    worker: Annotated[int, Meta(ge=0)] = 0
    nworkers: Count = 1
    durations: FilePath | None = None
    seed: Annotated[int, Meta(ge=1, le=99999)] | None = None
    fail_fast: bool = False
    retries: Annotated[int, Meta(ge=0)] = 0
    flaky: Literal["pass", "fail"] = "pass"
    rerun: bool = False
    """A task keeps what its report has passed, and runs only the other tests."""
    ports: PortRange = "20000-29999"
    keep_cores: bool = False
    wrapper: Text | None = None
    gdb: Text | None = None
    repeat: Count | None = None
    until_fail: bool = False
    max_log: Size = MAX_LOG
    """A command that prints more is ended, and a larger log is not converted."""
    tap: bool = False
    extra_providers: Names = []
    plugins: Plugins = []
    """Python files, relative to this file, and modules that add suites, formats or schedulers."""
    build: Build = Build()
    ssh: Ssh = Ssh()
    fabtests: Fabtests = Fabtests()
    multinode: Multinode = Multinode()
    fabric: Fabric = Fabric()
    middleware: Middleware = Middleware()
    gtest: Gtest = Gtest()
    ucx: Ucx = Ucx()
    ec2: Ec2 = Ec2()
    ec2_matrix: Ec2Matrix = Ec2Matrix()
    install: Install = Install()
    history: History = History()
    performance: Performance = Performance()
    submit: Submit = Submit()
    change: ChangeRules = ChangeRules()
    mail: Mail = Mail()
    summaries: Summaries = Summaries()
    workspace: Workspace = Workspace()
    matrix: Matrix = Matrix()
    pipeline: Pipeline = Pipeline()
    job: list[JobSpec] = []
    classes: dict[str, HardwareClass] = {}
    sites: dict[str, Site] = {}
    containers: dict[str, Container] = {}
    known_failures: list[KnownFailure] = []
    known_failures_file: FilePath | None = None
    """A file of more `[[known_failures]]`, such as those of one cluster."""
    accepted_diagnostics: list[AcceptedDiagnostic] = []
    limits: list[Limit] = []
    compilers: dict[str, Compiler] = {}
    recipes: dict[str, Recipe] = {}
    mpis: dict[str, Mpi] = {}
    suites: dict[str, SuiteDefinition] = {}
    tests: dict[str, ProjectTest] = {}

    @property
    def has_own_project(self) -> bool:
        """True if the project is not UCX, libfabric or a fork of it, whose suites fabci ships."""
        return self.project != "ucx" and not self.recipes[self.project].providers

    def all_needs(self) -> list[str]:
        """Return the projects that the project needs, directly or through others."""
        needs = list(self.recipes[self.project].needs)
        for need in needs:
            needs += [more for more in self.recipes[need].needs if more not in needs]
        return needs

    def environments(self) -> list[dict[str, str]]:
        """Return the tables of environment variables, any of which may hold a secret."""
        owners: list[Compiler | Recipe] = [*self.compilers.values(), *self.recipes.values()]
        tests = [mpi.env for mpi in self.mpis.values()] + [one.env for one in self.tests.values()]
        tests += [
            self.middleware.env,
            self.fabtests.env,
            self.multinode.env,
            self.gtest.env,
            self.ucx.env,
        ]
        return [self.build.env, *tests, *(owner.env for owner in owners)]
