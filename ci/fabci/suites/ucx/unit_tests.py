"""The suites that run UCX's googletest program."""

import dataclasses
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from packaging.version import Version

from fabci.execution.machine.view import Env, version_in
from fabci.model.commands import FAILING_CODES, WRAPPER, Expect
from fabci.model.errors import MissingPart
from fabci.suites.gtest.program import VALGRIND, GtestProgram
from fabci.suites.plan import Item
from fabci.suites.ucx import facts
from fabci.suites.ucx.builder import IN_A_COPY, UcxTestBuilder, expecting, output_matches
from fabci.suites.ucx.installation import GTEST
from fabci.suites.ucx.job import UcxJob

BINARY = f"{GTEST}/gtest"
TIMED = "*perf*"
"""A filter for the tests that check their own speed, and so have to run alone."""
_IN_PLACE = "malloc_hook_dlopen.*:test_config.test_config_file*:test_sys.module"
"""The tests that open files of the tree or the source."""
_OLDEST_VALGRIND = Version("3.10.0")
_WATCHDOG_MESSAGE = "^Connection timed out - abort testing$"
# The first two are what `make test` sets.
_DEFAULT_ENV = {
    "UCX_LOG_LEVEL": "warn",
    "UCX_LOG_PRINT_ENABLE": "y",
    "GTEST_UCT_TCP_FASTEST_DEV": "1",
    "GTEST_REPORT_LONGEST_TESTS": "20",
    "OMP_NUM_THREADS": "4",
}


class TurnedOff(MissingPart):
    """The user left a suite out on purpose, so it is a skip even with `--missing error`."""


@dataclass(frozen=True)
class GtestRun:
    """One way to run UCX's gtest: a filter, extra variables, and whether valgrind is used."""

    filter: str | facts.Fact | None = None
    """None means the user's filter, or all tests if there is none."""
    env: Env = field(default_factory=dict)
    valgrind: bool = False

    def checks_performance(self, job: UcxJob) -> bool:
        return job.checks_performance and self.filter is None and not self.valgrind

    def program(self, builder: UcxTestBuilder) -> GtestProgram:
        job, options = builder.job, builder.job.settings.gtest
        retries = (
            ["-p", "10", "-i", "2.0"] if job.checks_performance and self.filter is None else []
        )
        env = {**_DEFAULT_ENV, **job.gpus(1), **self.env, **options.env}
        launcher = ["stdbuf", "-e0", "-o0"]
        searched = _tree_libraries(builder)
        if self.valgrind:
            suppressions = builder.source("contrib/valgrind.supp")
            launcher += [*VALGRIND, *[f"--suppressions={suppressions}"] * builder.has(suppressions)]
            launcher += options.valgrind_args
            if libraries := builder.ucx.configured("VALGRIND_LIBPATH"):  # verbs, built for valgrind
                searched.insert(0, libraries)
        if searched:
            usual = builder.command().env.get("LD_LIBRARY_PATH", job.environ.get("LD_LIBRARY_PATH"))
            env["LD_LIBRARY_PATH"] = ":".join(filter(None, [*searched, usual]))
        own = self.filter
        if isinstance(own, facts.Fact):
            own = ":".join(job.script.words(own))
        return GtestProgram(
            builder.command(
                builder.built(BINARY), "-s", str(job.seed), *retries, *options.args, env=env
            ),
            options.timeout,
            own or options.filter or job.environ.get("GTEST_FILTER"),
            launcher,
            job.seed,
        )


EVERYTHING, UNDER_VALGRIND = GtestRun(), GtestRun(valgrind=True)
RELEASE = GtestRun(facts.RELEASE_FILTER)
NT_BUFFER_TRANSFER = GtestRun(facts.NT_BUFFER_FILTER)
CUDA_USER_CONTEXT = GtestRun("*test_p2p_create_destroy_ctx*", {"GTEST_CLEAR_CUDA_CTX_": "y"})
CUDA_HOOKS = GtestRun("cuda_hooks.*")
CUDA_HOOKS_FAR_JUMP = GtestRun("cuda_hooks.*", {"UCX_MEM_BISTRO_FORCE_FAR_JUMP": "y"})
MEMTRACK = GtestRun("test_memtrack.sanity", {"UCX_MEMTRACK_DEST": "stdout"})
MALLOPT = GtestRun(
    "malloc_hook_cplusplus.mallopt",
    {"UCX_IB_RCACHE": "n", "MALLOC_TRIM_THRESHOLD_": "-1", "MALLOC_MMAP_THRESHOLD_": "-1"},
)
MMAP_PTRS = GtestRun("malloc_hook_cplusplus.mmap_ptrs", {"MALLOC_MMAP_THRESHOLD_": "16384"})


def _tree_libraries(builder: UcxTestBuilder) -> list[str]:
    """Return the build tree's library directories.

    They go before the installed ones, which would not find gtest's own module.
    """
    if not builder.ucx.tree or builder.built(BINARY) in builder.copied:
        return []
    return [str(builder.ucx.tree / f"src/{name}/.libs") for name in ("ucs", "ucm", "uct", "ucp")]


def skips(builder: UcxTestBuilder) -> dict[str, str]:
    """Return a filter for the tests that cannot run from a copy of the tree, with the reason."""
    return {_IN_PLACE: f"it {IN_A_COPY}"} if builder.built(BINARY) in builder.copied else {}


def cuda_hooks(mode: str) -> GtestRun:
    return GtestRun("cuda_hooks.*", {"UCX_MEM_CUDA_HOOK_MODE": mode, "UCX_MEM_LOG_LEVEL": "diag"})


def watchdog(builder: UcxTestBuilder, times: Sequence[int] = (5, 60, 300)) -> Iterator[Item]:
    """Check that gtest's own watchdog ends a sleeping test in time.

    `times` is the watchdog's limit, the sleep and the longest accepted run, in seconds.
    """
    limit, sleep, expected = times
    env = {"WATCHDOG_GTEST_TIMEOUT_": str(limit), "WATCHDOG_GTEST_SLEEP_TIME_": str(sleep)}
    name = "test_watchdog.watchdog_timeout"
    program = GtestRun(name, env).program(builder)
    program = dataclasses.replace(program, seed=None, launcher=[*program.launcher, WRAPPER])
    command = program.run_command([name])
    test = builder.single(
        "watchdog", *command.argv, env=command.env, review=output_matches(_WATCHDOG_MESSAGE)
    )
    aborted = Expect(FAILING_CODES | {-signal.SIGABRT, -signal.SIGTERM})
    yield expecting(dataclasses.replace(test, timeout=expected), test=aborted)


def valgrind(job: UcxJob) -> Env:
    """Return the variables for a valgrind that is new enough, loading its module if need be."""
    if reason := job.why_no_valgrind:
        raise TurnedOff(f"valgrind: {reason}")
    if job.settings.wrapper or job.settings.gdb:
        raise TurnedOff("valgrind: it does not go with --wrapper or --gdb")
    found = version_in(job.machine.check_output("valgrind", "--version") or "")
    if found and found >= _OLDEST_VALGRIND:
        return {}
    try:
        return job.load("valgrind_module")
    except MissingPart as problem:
        state = f"{found} is older than {_OLDEST_VALGRIND}" if found else "is not installed"
        raise MissingPart(f"valgrind {state}, and {problem}") from None
