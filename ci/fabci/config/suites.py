"""The settings for the test suites, and for the MPI installations that some of them run on."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from fabci.config.notations import (
    CommandLine,
    Count,
    Duration,
    Environment,
    Executable,
    FilePath,
    MessageSize,
    MetricText,
    Names,
    Regex,
    Size,
    SpackEnvironment,
    Text,
    Words,
)

Missing = Literal["skip", "error"]
MpiKind = Literal["ompi", "mpich", "impi", "sos", "oshmem"]
Reader = Literal["none", "imb", "osu", "nccl", "perftest", "ucx-perftest", "gtest", "tap"]
TrafficRule = Literal["auto", "required", "optional"]
ANY_PROVIDER = "any"


class Fabtests(Struct, frozen=True):
    """Which of libfabric's fabtests run, and how."""

    prefix: FilePath | None = None
    libfabric: FilePath | None = None
    against: list[Text] = []
    suite: Names = field(default_factory=lambda: ["quick"])
    runner: Literal["native", "upstream", "pytest"] = "native"
    runner_args: Words = []
    filter: Regex | None = None
    exclude: list[str] = []
    exclude_files: list[FilePath] = []
    default_excludes: bool = True
    negative: bool = True
    strict: bool = False
    oob: bool = False
    server_interface: Text | None = None
    client_interface: Text | None = None
    good_address: Text | None = None
    server_args: Words = []
    client_args: Words = []
    complex_config: FilePath | None = None
    fork: bool = False
    memory: Literal["host", "h2d", "d2d", "xd2d"] = "host"
    device: Literal["cuda", "ze", "neuron", "synapseai", "rocr"] = "cuda"
    env: Environment = {}
    timeout: Duration = 120.0
    jobs: Count | None = None
    cores_per_side: Count | None = None
    pin: bool = True
    huge_pages: bool = True
    allow_empty: bool = False


class Multinode(Struct, frozen=True):
    """The options of `fi_multinode`."""

    processes_per_node: Count = 1
    capability: Literal["msg", "rma"] = "msg"
    iterations: Count = 1
    pattern: Literal["full_mesh", "ring", "gather", "broadcast"] | None = None
    env: Environment = {}
    timeout: Duration = 1800.0


class Fabric(Struct, frozen=True):
    """What `check-fabric` measures, and what it counts as a fault."""

    transport: Literal["auto", "rdma", "tcp"] = "auto"
    device: Text | None = None
    port: Count | None = None
    gid_index: Annotated[int, Meta(ge=0, le=255)] | None = None
    rounds: Count | None = None
    duration: Duration | None = None
    timeout: Duration = 5.0
    slow: Annotated[float, Meta(ge=0, le=1)] = 0.5
    min_bandwidth: Annotated[float, Meta(ge=0)] = 0.0
    min_locked_memory: Size | None = None
    healthy: FilePath | None = None
    jobs: Count = 256


class Gtest(Struct, frozen=True):
    """Which tests of a googletest program run, and how."""

    binary: Executable | None = None
    filter: Text | None = None
    alone: list[Text] = []
    args: Words = []
    env: Environment = {}
    """Variables for the program."""
    timeout: Duration = 900.0
    """The time limit of each test."""
    jobs: Count | None = None
    shuffle: bool = False
    valgrind: bool = False
    valgrind_args: Words = []


class Ucx(Struct, frozen=True):
    """Which of UCX's tests run, and the environment modules that provide their tools."""

    prefix: FilePath | None = None
    tree: FilePath | None = None
    only: Regex | None = None
    env: Environment = {}
    timeout: Duration = 1800.0
    missing: Missing = "skip"
    freeze: bool = False
    valgrind: bool = True
    ib_transports: Names = []
    """Transports, such as `rc_verbs` and `ud_verbs`, to test one by one on the RDMA ports."""
    perftest_iterations: Count = 100
    """How many messages of each size `ucx_perftest` sends from host memory."""
    perftest_max_size: MessageSize | None = None
    """`ucx_perftest` leaves out larger messages."""
    cuda_module: str = "dev/cuda11.4"
    gdrcopy_module: str = "dev/gdrcopy2.3_cuda11.4"
    mpi_module: str = "hpcx-gcc"
    java_modules: Names = field(default_factory=lambda: ["dev/jdk", "dev/mvn"])
    armclang_module: str = "arm-compiler/arm-hpc-compiler"
    valgrind_module: str = "tools/valgrind-3.12.0"


class Middleware(Struct, frozen=True):
    """Which MPI and middleware suites run, and values that override those of the suites."""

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
    """The implementation. By default it is the name of this table."""
    home: FilePath | None = None
    recipe: Text | None = None
    provider_mode: dict[str, Text] = {}
    """The mode in which the recipe is built for a provider, or for `any`."""
    module: Text | None = None
    preload: bool = False
    args: Words = []
    env: Environment = {}


class SuiteTest(Struct, frozen=True):
    """One test of a suite. A key that it leaves out takes the suite's value."""

    command: CommandLine | None = None
    client: CommandLine | None = None
    files: Text | None = None
    """A directory. Each program below it is a test."""
    each: dict[str, list[Text]] = {}
    groups: list[Text] = []
    cadence: Literal["always", "weekly", "change", "never"] = "always"
    hosts: Count = 1
    """The smallest number of hosts that it can run on."""
    hosts_by_name: bool = False
    """The hosts get their ranks in the order of their names, which must differ."""
    optional: bool = False
    """It is a skip if its program is missing, as in an older version of the suite."""
    ranks: Count | None = None
    ppn: Count | None = None
    env: Environment = {}
    timeout: Duration | None = None
    reader: Reader | None = None
    metrics: list[MetricText] = []
    passes: list[Regex] = []
    fails: list[Regex] = []
    traffic: TrafficRule | None = None
    trace: bool | None = None


class SuiteDefinition(Struct, frozen=True):
    """An MPI or middleware suite: where its programs are, how they run, and what a pass is."""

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
    """The names of placeholders for directories that each site must give itself."""
    paths: dict[str, FilePath] = {}
    devices: Names = []
    modules: Names = []
    """Environment modules for its tests on each host, and for the build of its recipe."""
    spack: SpackEnvironment | None = None
    """The Spack environment to activate after the modules."""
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
    metrics: list[MetricText] = []
    passes: list[Regex] = []
    provider_passes: dict[str, list[Regex]] = {}
    provider_passes_hosts: Count = 1
    """`provider_passes` applies only if the ranks are on at least this many hosts."""
    fails: list[Regex] = []
    witness: bool = True
    provider_line: Regex | None = None
    mpi_uses_fabric: bool = True
    collectives: Literal["nccl", "oneccl"] | None = None
    """The library that the programs use beside the MPI, whose other paths are closed too."""
    traffic: TrafficRule = "auto"
    """`auto` fails a known bypass of libfabric, `required` also a likely one, `optional` none."""
    trace: bool = False
    """Count each transfer with libfabric's trace hook, which slows the programs."""
    tests: dict[str, SuiteTest] = {}

    @property
    def uses_mpi(self) -> bool:
        return self.runner in ("mpi", "testlist")
