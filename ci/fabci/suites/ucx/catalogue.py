"""The list of UCX's suites: the build that each runs on, what else it needs, and its tests."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from fabci.builds.other_versions import version_label
from fabci.execution.machine.view import Env
from fabci.model.errors import MissingPart
from fabci.suites.plan import Item
from fabci.suites.ucx import (
    checks,
    configure_tests,
    examples,
    facts,
    mpi,
    namespaces,
    offload,
    perftest,
    unit_tests,
    wire_compat,
)
from fabci.suites.ucx.builder import UcxTestBuilder
from fabci.suites.ucx.installation import UcxBuildConfig
from fabci.suites.ucx.job import UcxJob
from fabci.suites.ucx.unit_tests import GtestRun

DEVEL, RELEASE = "devel", "release"


def _devel(job: UcxJob) -> UcxBuildConfig:
    """Return the development build, with the Java bindings if the site has modules for them."""
    env = job.cuda.env
    with contextlib.suppress(MissingPart):
        for name in job.settings.ucx.java_modules:
            env = job.machine.load(name, env)
        if job.settings.ucx.java_modules:
            return UcxBuildConfig("java", {**env, "maven_repo": job.maven_repository})
    return UcxBuildConfig(DEVEL, job.cuda.env)


def _io_demo(job: UcxJob) -> UcxBuildConfig:
    return _devel(job) if job.cuda.missing else _with_cuda(job)


def _with_cuda(job: UcxJob) -> UcxBuildConfig:
    has_doca = job.machine.glob(offload.DOCA) and job.script.has(facts.CUDA_DEVICE)
    flags = [f"--with-doca-gpunetio=/{offload.DOCA}"] if has_doca else []
    return UcxBuildConfig("cuda", job.cuda.env, flags=flags)


def _release(job: UcxJob) -> UcxBuildConfig:
    return UcxBuildConfig(RELEASE, job.cuda.env)


def _with_mpi(job: UcxJob) -> UcxBuildConfig:
    """Return the build that the script makes for MPI, which has threads from UCX 1.20 on."""
    env = {**job.cuda.env, **mpi.open_mpi(job)}
    kind, *flags = job.script.words(facts.MPI_BUILD)
    script = "" if kind == RELEASE else f"contrib/configure-{kind}"
    return UcxBuildConfig("mpi", env, flags=flags, script=script)


def _optimized(job: UcxJob) -> UcxBuildConfig:
    return UcxBuildConfig("opt", job.cuda.env)


def _with_assertions(job: UcxJob) -> UcxBuildConfig:
    return UcxBuildConfig("compat", job.cuda.env)


def _armclang(job: UcxJob) -> UcxBuildConfig:
    env: Env = job.cuda.env
    with contextlib.suppress(MissingPart):
        env = job.load("armclang_module")
    if job.machine.check_output("armclang", "--version", env=env) is None:
        raise job.missing_tool("armclang", "armclang_module")
    return UcxBuildConfig("armclang", env, "armclang")


def _cuda(job: UcxJob) -> Env:
    if job.cuda.missing:
        raise MissingPart(job.cuda.missing)
    return {}


@dataclass(frozen=True)
class UcxSuite:
    """One suite, which corresponds to a function of test_jenkins.sh."""

    name: str
    tests: Callable[[UcxTestBuilder], Iterable[Item]] | GtestRun
    family: str = DEVEL
    """Which of the two Nox modes runs it."""
    build: Callable[[UcxJob], UcxBuildConfig] | None = None
    """Chooses a build in place of the family's. It may raise MissingPart."""
    needs: Callable[[UcxJob], Env] | None = None
    """Checks for other requirements, and returns their variables. It may raise MissingPart."""
    only_if: facts.Fact | None = None
    """What the script must have for the suite to exist. None means that every version has it."""
    against: str = ""
    """A prefix or a git ref of another UCX that its tests need too."""
    needs_build: bool = True
    """False if it needs only the source."""
    is_one_gtest: bool = False
    """Its test starts the gtest program directly, so that program has to be built."""
    runs_perftest: bool = False
    hosts: int | None = 1
    """How many of the run's hosts its tests can use. None means all."""
    arguments: Sequence[object] = ()
    """What the user has changed about its commands, which keeps the results apart in the report."""

    def configuration(self, job: UcxJob, mode: str | None = None) -> UcxBuildConfig:
        """Return the build to run on.

        `mode` is one that the user asks for in place of the usual.
        """
        if mode:
            special = {"mpi": _with_mpi, "armclang": _armclang, "cuda": _with_cuda}.get(mode)
            return special(job) if special else UcxBuildConfig(mode, job.cuda.env)
        return (self.build or (_devel if self.family == DEVEL else _release))(job)

    def exists_in(self, job: UcxJob) -> bool:
        return not self.only_if or job.script.has(self.only_if)

    @property
    def has_its_own_build(self) -> bool:
        """Whether it tests a compiler or an option that no development build has."""
        return (
            self.build in (_with_mpi, _armclang, _optimized, _with_assertions)
            or not self.needs_build
        )

    @property
    def needs_gtest(self) -> bool:
        return self.is_one_gtest or isinstance(self.tests, GtestRun)

    @property
    def is_shared(self) -> bool:
        """Whether its tests are divided among all workers.

        Any other suite goes to one as a whole.
        """
        return isinstance(self.tests, GtestRun) and self.tests.filter is None


def wire_compat_with(version: str) -> UcxSuite:
    name = f"wire-compat-{version_label(version)}"
    return UcxSuite(
        name, wire_compat.wire_compat, RELEASE, _with_assertions, against=version, hosts=2
    )


WATCHDOG = UcxSuite("watchdog", unit_tests.watchdog, is_one_gtest=True)
GTEST = UcxSuite("gtest", unit_tests.EVERYTHING, hosts=None)
VALGRIND = UcxSuite(
    "gtest-valgrind", unit_tests.UNDER_VALGRIND, needs=unit_tests.valgrind, hosts=None
)
IO_DEMO = UcxSuite("io-demo", examples.io_demo, build=_io_demo, hosts=2)
_GTEST_RUNS = (
    WATCHDOG,
    GTEST,
    UcxSuite("gtest-mallopt", unit_tests.MALLOPT),
    UcxSuite("gtest-mmap-ptrs", unit_tests.MMAP_PTRS),
    *(
        UcxSuite(name, run, needs=_cuda, only_if=fact)
        for name, run, fact in (
            ("cuda-user-context", unit_tests.CUDA_USER_CONTEXT, facts.CUDA_USER_CONTEXT),
            ("gtest-cuda-hooks", unit_tests.CUDA_HOOKS, facts.CUDA_HOOKS),
            ("gtest-cuda-hooks-far-jump", unit_tests.CUDA_HOOKS_FAR_JUMP, facts.CUDA_HOOKS),
        )
    ),
    VALGRIND,
)
# By task, in the order in which `run-tests` takes them.
IN_RUN_TESTS = {
    "run-mpi-tests": [
        UcxSuite("mpi", mpi.mpi_tests, RELEASE, _with_mpi, runs_perftest=True, hosts=2)
    ],
    "run-configure-tests": [
        UcxSuite(
            "configure",
            configure_tests.configure_tests,
            RELEASE,
            only_if=facts.CONFIGURE_TESTS,
            needs_build=False,
        )
    ],
    "run-ucx-info": [UcxSuite("ucx-info", checks.ucx_info)],
    "run-ucx-tl-check": [UcxSuite("tl-check", checks.tl_check)],
    "run-ucp-hello": [UcxSuite("ucp-hello", examples.ucp_hello, hosts=2)],
    "run-uct-hello": [UcxSuite("uct-hello", examples.uct_hello, hosts=2)],
    "run-ucp-client-server": [UcxSuite("client-server", examples.ucp_client_server, hosts=2)],
    "run-ucx-perftest": [UcxSuite("perftest", perftest.perftest, runs_perftest=True, hosts=2)],
    "run-ucx-perftest-with-daemon": [
        UcxSuite(
            "perftest-daemon",
            offload.with_daemons,
            needs=offload.bluefield,
            only_if=facts.PERFTEST_DAEMON,
        )
    ],
    "run-ucx-perftest-cuda-device": [
        UcxSuite(
            "perftest-cuda-device",
            offload.from_cuda_kernels,
            build=_with_cuda,
            needs=offload.doca,
            only_if=facts.CUDA_DEVICE,
            hosts=2,
        )
    ],
    "run-io-demo": [IO_DEMO],
    "test-profiling": [UcxSuite("profiling", checks.profiling, RELEASE)],
    "test-ucs-dlopen": [UcxSuite("ucs-dlopen", checks.ucs_dlopen)],
    "test-ucs-load": [UcxSuite("ucs-load", checks.ucs_load, RELEASE)],
    "test-memtrack": [UcxSuite("memtrack", unit_tests.MEMTRACK)],
    "test-memtrack-limit": [UcxSuite("memtrack-limit", checks.memtrack_limit)],
    "test-unused-env-var": [UcxSuite("unused-env-var", checks.unused_env_var)],
    "test-env-var-aliases": [UcxSuite("env-var-aliases", checks.env_var_aliases)],
    "test-malloc-hook": [
        UcxSuite("malloc-hook", checks.malloc_hook),
        *(
            UcxSuite(f"cuda-hooks-{m}", unit_tests.cuda_hooks(m), needs=_cuda)
            for m in ("reloc", "bistro")
        ),
    ],
    "test-ucp-dlopen": [UcxSuite("ucp-dlopen", checks.ucp_dlopen, RELEASE)],
    "test-init-mt": [UcxSuite("init-mt", checks.init_mt)],
    "test-no-cuda-context": [
        UcxSuite(
            "no-cuda-context", checks.no_cuda_context, needs=_cuda, only_if=facts.NO_CUDA_CONTEXT
        )
    ],
    "run-gtest-default": list(_GTEST_RUNS),
    "run-gtest-armclang": [
        dataclasses.replace(one, name=f"armclang-{one.name}", build=_armclang)
        for one in _GTEST_RUNS
    ],
    "run-gtest-release": [UcxSuite("gtest-release", unit_tests.RELEASE, RELEASE, hosts=None)],
    "test-ucm-hooks": [UcxSuite("ucm-hooks", checks.ucm_hooks, RELEASE, only_if=facts.UCM_HOOKS)],
    "run-nt-buffer-transfer-tests": [
        UcxSuite(
            "nt-buffer-transfer",
            unit_tests.NT_BUFFER_TRANSFER,
            RELEASE,
            _optimized,
            only_if=facts.NT_BUFFER_TRANSFER,
        )
    ],
}
RUN_GTEST = [
    suite
    for task in ("run-gtest-default", "test-memtrack", "test-memtrack-limit")
    for suite in IN_RUN_TESTS[task]
    if suite is not VALGRIND
]
"""What the script's run_gtest runs, and so all that ASAN_CHECK does."""
BY_TASK = {
    **IN_RUN_TESTS,
    "test-malloc-hooks-mpi": [UcxSuite("memhooks", mpi.malloc_hooks, RELEASE, _with_mpi)],
    "test-namespace": [
        UcxSuite(
            "namespace",
            namespaces.namespaces,
            RELEASE,
            needs=namespaces.user_namespaces,
            only_if=facts.NAMESPACES,
        )
    ],
    "build-ucx-profiling": [UcxSuite("profiling-example", checks.build_profiling, RELEASE)],
}
