"""`ucx.*`, `run-gtest` and `run-mpi-tests`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fabci.runtime.definition import Flag
from fabci.tasks.builds import BUILD_FLAGS
from fabci.tasks.definition import FabciTask, collection, fabci_task, suite_task
from fabci.tasks.flags import (
    DRY_RUN,
    FAIL_FAST,
    KEEP_CORES,
    OUT,
    SHARD_FLAGS,
    TAP,
)

if TYPE_CHECKING:
    from fabci.runtime.call import Call
    from fabci.suites.ucx.catalogue import UcxSuite

_BUILD = [flag for flag in BUILD_FLAGS if flag.name not in ("project", "mode", "enable", "disable")]
_MODE = Flag(
    "mode",
    "Build to use, such as devel, release, mpi or asan. Default: the suite's own.",
    "mode",
)
_ALLOW_EMPTY = Flag("allow_empty", "Succeed even if no test passed.", kind=bool)
_FLAGS = (
    Flag(
        "prefix",
        "Test this installation of UCX. Default: build it through the cache.",
        "ucx.prefix",
    ),
    Flag("tree", "Build tree of that installation, for the programs that it has.", "ucx.tree"),
    Flag(
        "only",
        "Take only the cases that match this regular expression. A run of gtest goes by its suite.",
        "ucx.only",
    ),
    Flag("filter", "Take only the gtests that match this googletest filter.", "gtest.filter"),
    Flag("alone", "Filter for gtests that must run with nothing beside them.", "gtest.alone", list),
    Flag("jobs", "Gtest processes at once on each host. Default: one per free core.", "gtest.jobs"),
    Flag("timeout", "Time limit per test. Default: 15m for a gtest, 30m for the others."),
    Flag("seed", "Shuffle with this seed, from 1 to 99999, to repeat an order.", "seed"),
    Flag("env", "NAME=VALUE for every test. Can be repeated.", kind=list),
    Flag(
        "missing", "What a suite is that cannot run here: skip (default) or error.", "ucx.missing"
    ),
    Flag("freeze", "Let a crashed program of UCX wait for a debugger.", "ucx.freeze", bool),
    Flag("no_valgrind", "Leave out UCX's valgrind run.", "ucx.valgrind", bool, True),
    Flag("variant", "Tells this run from others in the report."),
    _ALLOW_EMPTY,
    FAIL_FAST,
    *SHARD_FLAGS,
    *_BUILD,
    KEEP_CORES,
)
_PLAIN = {
    "run-ucx-info": "Run ucx_info with all of its reports.",
    "run-ucx-tl-check": "Check which transports UCX selects, and that it takes many lanes.",
    "run-ucp-hello": "Run ucp_hello_world for each transport, mode and kind of memory.",
    "run-uct-hello": "Run uct_hello_world on each device with each send function.",
    "run-ucp-client-server": "Run ucp_client_server on the RDMA, Ethernet and loopback addresses.",
    "run-ucx-perftest": "Run ucx_perftest on each device: UCT, UCP, two threads, loopback, CUDA.",
    "test-malloc-hooks-mpi": "Test the memory hooks under MPI.",
    "build-ucx-profiling": "Compile the profiling example against the release build.",
    "test-profiling": "Record a profile with the release build, and read it.",
    "test-ucs-load": "Check with strace that loading libucs opens no socket.",
    "test-ucs-dlopen": "Load and unload UCS and UCT with dlopen.",
    "test-ucp-dlopen": "Load UCP with dlopen, and check the list of allowed modules.",
    "test-init-mt": "Initialise UCP from many threads, ten times.",
    "test-memtrack": "Run the gtest of memory tracking.",
    "test-memtrack-limit": "Allocate below and above UCX_MEMTRACK_LIMIT.",
    "test-unused-env-var": "Check that UCX warns of an unused variable, and suggests another.",
    "test-env-var-aliases": "Check that the mlx5 variables can be set through their aliases.",
    "test-malloc-hook": "Test the memory hooks with tcmalloc and CUDA.",
    "test-ucm-hooks": "Install the memory hooks while other threads call mmap, 30 times.",
    "test-no-cuda-context": "Check that UCX works in a process that has no CUDA context.",
    "test-namespace": "Run ucx_perftest over shared memory across user and PID namespaces.",
    "run-configure-tests": "Check which modules configure chooses with and without verbs.",
    "run-nt-buffer-transfer-tests": "Run the gtests of memory copying on the optimised build.",
    "run-ucx-perftest-with-daemon": "Run ucx_perftest through its daemons on each BlueField port.",
    "run-ucx-perftest-cuda-device": "Run ucx_perftest from CUDA kernels.",
    "run-gtest-default": "Run gtest, and its watchdog, mallopt, mmap_ptrs and valgrind runs.",
    "run-gtest-armclang": "Do what run-gtest-default does, on a build by armclang.",
    "run-gtest-release": "Run the gtests of object sizes and rendezvous on the release build.",
}


def _run(call: Call, *suites: UcxSuite) -> None:
    from fabci.suites.ucx.driver import UcxDriver

    _spread_flags(call)
    variant, mode = call.flags.get("variant"), call.flags.get("mode")
    UcxDriver(call.context, variant, mode, allow_empty=_allows_empty(call)).run_all(suites)


def _allows_empty(call: Call) -> bool:
    return bool(call.flags.get("allow_empty"))


def _spread_flags(call: Call) -> None:
    """--timeout and --env each stand for a setting of gtest and one of the other suites."""
    from msgspec.structs import replace

    from fabci.model import values
    from fabci.model.errors import UsageError

    settings, env = call.context.settings, dict(call.values("env", values.assignment))
    for flag in (flag for flag in _BUILD if flag.name in call.flags and flag.name != "compiler"):
        if settings.ucx.prefix and (flag.name == "ref" or "against" not in call.flags):
            raise UsageError(f"{flag.option} asks for a build, but a prefix is set too")
    gtest = replace(settings.gtest, env={**settings.gtest.env, **env})
    ucx = replace(settings.ucx, env={**settings.ucx.env, **env})
    for limit in call.values("timeout", values.duration):
        gtest, ucx = replace(gtest, timeout=limit), replace(ucx, timeout=limit)
    call.context = call.context.with_settings(gtest=gtest, ucx=ucx)


def _plain(name: str, description: str) -> FabciTask:
    def body(call: Call) -> None:
        from fabci.suites.ucx.catalogue import BY_TASK

        _run(call, *BY_TASK[name])

    body.__doc__, body.__name__ = description, name.replace("-", "_")
    return suite_task(_MODE, *_FLAGS, project="ucx")(body)


@suite_task(
    Flag(
        "mode", "Run only the suites of devel or release, or those of devel on asan, tsan or cov."
    ),
    *_FLAGS,
    project="ucx",
)
def run_tests(call: Call) -> None:
    """Run all of UCX's suites, building what they need."""
    from fabci.config.instrumentation import INSTRUMENTED
    from fabci.model import values
    from fabci.suites.ucx import driver

    mode = next(iter(call.values("mode", values.one_of("devel", "release", *INSTRUMENTED))), None)
    _spread_flags(call)
    driver.run_tests(
        call.context,
        mode,
        call.flags.get("variant"),
        allow_empty=_allows_empty(call),
        may_skip=call.flags.get("missing") == "skip",
    )


@suite_task(
    Flag("api", "Which example: ucp (default) or uct."),
    Flag("args", "Arguments for both sides, such as --args='-esend -m host'."),
    *(_MODE, *_FLAGS),
    project="ucx",
)
def run_hello(call: Call) -> None:
    """Run one hello world example as a server and a client."""
    from fabci.model import values
    from fabci.suites.ucx import examples
    from fabci.suites.ucx.catalogue import UcxSuite

    api, words = (
        call.value("api", values.one_of("ucp", "uct"), "ucp"),
        call.value("args", values.words, ""),
    )
    name = "".join([f"hello-{api}", *words])
    _run(
        call,
        UcxSuite(
            name, lambda builder: [examples.hello(builder, api, words)], hosts=2, arguments=words
        ),
    )


@suite_task(
    Flag("address", "The server's address. Default: 127.0.0.1, or the first host's."),
    _MODE,
    *_FLAGS,
    project="ucx",
)
def run_client_server(call: Call) -> None:
    """Run ucp_client_server on one address, with each kind of memory."""
    from fabci.model import values
    from fabci.model.commands import SERVER
    from fabci.suites.ucx import examples
    from fabci.suites.ucx.builder import LOOPBACK_ADDRESS
    from fabci.suites.ucx.catalogue import UcxSuite

    address = label = call.value("address", values.host_name, "127.0.0.1")
    if call.context.hosts.names and "address" not in call.flags:
        address, label = SERVER, "server"
    hosts = 1 if LOOPBACK_ADDRESS.fullmatch(address) else 2
    _run(
        call,
        UcxSuite(
            f"client-server-{label}",
            lambda builder: examples.client_server(builder, address, label),
            hosts=hosts,
        ),
    )


@suite_task(
    Flag("against", "The other UCX: a prefix or a git ref. Can be repeated.", kind=list),
    *(_MODE, *_FLAGS),
    project="ucx",
)
def wire_compat(call: Call) -> None:
    """Connect clients and servers of two versions of UCX, in both directions."""
    from fabci.model.errors import UsageError
    from fabci.suites.ucx import catalogue, installation

    versions = list(dict.fromkeys(call.values("against", str)))
    if not versions or "" in versions:
        raise UsageError("--against is needed: the prefix or the git ref of the other UCX")
    for version in versions:
        installation.check_against(call.context, version)
    _run(call, *map(catalogue.wire_compat_with, versions))


@suite_task(Flag("args", "More arguments for both sides."), _MODE, *_FLAGS, project="ucx")
def run_io_demo(call: Call) -> None:
    """Run io_demo on the RDMA, Ethernet and loopback addresses."""
    import dataclasses

    from fabci.model import values
    from fabci.suites.ucx import catalogue, examples

    words = call.value("args", values.words, "")
    _run(
        call,
        dataclasses.replace(
            catalogue.IO_DEMO,
            tests=lambda builder: examples.io_demo(builder, words),
            arguments=words,
        ),
    )


@suite_task(
    Flag("watchdog_timeout", "Seconds after which the watchdog must act. Default: 5."),
    Flag("sleep_time", "Seconds that the test sleeps. Default: 60."),
    Flag("expected_runtime", "Seconds within which it must be over. Default: 300."),
    *(_MODE, *_FLAGS),
    project="ucx",
)
def run_gtest_watchdog_test(call: Call) -> None:
    """Check that gtest's watchdog ends a test that hangs."""
    import dataclasses
    import math

    from fabci.model import values
    from fabci.suites.ucx import catalogue, unit_tests

    defaults = {"watchdog_timeout": "5", "sleep_time": "60", "expected_runtime": "300"}
    times = [math.ceil(call.value(name, values.duration, one)) for name, one in defaults.items()]
    _run(
        call,
        dataclasses.replace(
            catalogue.WATCHDOG,
            tests=lambda builder: unit_tests.watchdog(builder, times),
            arguments=times if defaults.keys() & call.flags.keys() else (),
        ),
    )


@fabci_task(_MODE, *_BUILD, OUT, DRY_RUN, project="ucx")
def prepare(call: Call) -> None:
    """Build UCX as most suites need it. The last line printed is its install prefix."""
    from fabci.suites.ucx import build_tasks

    call.answer = str(build_tasks.prepare(call.context, call.flags.get("mode")))


@fabci_task(Flag("mode", "Remove only the builds of this mode.", "mode"), DRY_RUN, project="ucx")
def make_clean(call: Call) -> None:
    """Remove UCX's builds from the cache."""
    from fabci.suites.ucx import build_tasks

    call.say(build_tasks.make_clean(call.context, call.flags.get("mode")))


@fabci_task(*_BUILD, _ALLOW_EMPTY, *SHARD_FLAGS, TAP, OUT, DRY_RUN, project="ucx")
def check_make_distcheck(call: Call) -> None:
    """Run `make distcheck` on the release configuration, with gtest."""
    from fabci.suites.ucx import build_tasks

    build_tasks.distcheck(call.context, allow_empty=_allows_empty(call))


@suite_task(
    Flag(
        "binary", "Any googletest program. Default: UCX's, built through the cache.", "gtest.binary"
    ),
    Flag("args", "More arguments for the program.", "gtest.args", list),
    Flag(
        "shuffle",
        "Shuffle the tests, and record the seed. UCX's always are.",
        "gtest.shuffle",
        bool,
    ),
    Flag("valgrind", "Run the tests under valgrind.", "gtest.valgrind", bool),
    Flag("valgrind_args", "More arguments for valgrind.", "gtest.valgrind_args", list),
    *(_MODE, *_FLAGS),
    project="ucx",
)
def run_gtest(call: Call) -> None:
    """Run a googletest program's tests in parallel batches."""
    options = call.context.settings.gtest
    if options.binary:
        from fabci.model.errors import UsageError
        from fabci.suites.gtest.suite import run_binary

        for flag in (flag for flag in (_MODE, *_FLAGS) if flag.name in call.flags):
            if flag in (_MODE, *_BUILD) or (flag.setting or "").startswith("ucx."):
                raise UsageError(f"{flag.option} is for UCX's gtest, but a binary is given")
        _spread_flags(call)
        run_binary(call.context, call.flags.get("variant"), allow_empty=_allows_empty(call))
    else:
        from fabci.suites.ucx import catalogue

        _run(call, catalogue.VALGRIND if options.valgrind else catalogue.GTEST)


@suite_task(Flag("project", "Whose tests: ucx."), _MODE, *_FLAGS, project="ucx")
def run_mpi_tests(call: Call) -> None:
    """Run UCX's perftest and memory hook tests under Open MPI."""
    from fabci.model import values
    from fabci.suites.ucx.catalogue import BY_TASK

    call.value("project", values.one_of("ucx"))
    _run(call, *BY_TASK["run-mpi-tests"])


tasks = collection(
    "ucx",
    *(run_tests, run_hello, run_client_server, run_io_demo, run_gtest_watchdog_test, wire_compat),
    *(prepare, make_clean, check_make_distcheck),
    *(_plain(name, description) for name, description in _PLAIN.items()),
)
