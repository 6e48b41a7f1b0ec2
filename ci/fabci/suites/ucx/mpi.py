"""The suites that run UCX under Open MPI: perftest, and the memory hooks."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from fabci.execution.machine.view import Env
from fabci.model.commands import CLIENT, SERVER, SSH, WRAPPER, Test
from fabci.model.errors import MissingPart
from fabci.suites.plan import Item, NotRun
from fabci.suites.ucx import facts, perftest
from fabci.suites.ucx.builder import UcxTestBuilder
from fabci.suites.ucx.job import UcxJob

_MPIRUN = ("mpirun", "--bind-to", "none", "-x", "UCX_ERROR_SIGNALS", "-x", "UCX_HANDLE_ERRORS")
# MPI itself keeps off UCX and off the fabric, so that only the program under test uses them.
_WITHOUT_UCX = (
    *("-mca", "pml", "ob1", "-mca", "osc", "^ucx", "-mca", "btl", "tcp,self"),
    *("-mca", "orte_allowed_exit_without_sync", "1", "-mca", "coll", "^hcoll,ml,ucc"),
)
_ON_ONE_HOST = ("-mca", "btl_tcp_if_include", "lo")
_ON_TWO_HOSTS = (
    *("--host", f"{SERVER},{CLIENT}", "--map-by", "node"),
    *("-mca", "plm_rsh_agent", SSH, "-mca", "plm_rsh_no_tree_spawn", "1"),
    "--leave-session-attached",  # a daemon that detaches is ended with its command
)
_WITH_CUDA: Sequence[tuple[facts.Fact, Env]] = (
    (facts.MPI_CUDA, {}),
    (facts.MPI_CUDA, {"UCX_TLS": "^cuda_ipc"}),
    (facts.MPI_CUDA, {"UCX_RNDV_SCHEME": "put_ppln"}),
    (facts.RMA_CUDA, {}),
    (facts.RKEY_DESTROY, {"UCX_MEMTYPE_CACHE": "n"}),  # a cache would keep the memory in use
)


def open_mpi(job: UcxJob) -> Env:
    """Return the variables for Open MPI: its module's, or none if it is already on PATH."""
    env: Env = {}
    with contextlib.suppress(MissingPart):
        env = job.load("mpi_module")
    version = job.machine.check_output("mpirun", "--version", env=env) or ""
    has_compiler = job.machine.has_program("mpicc", env)
    if not has_compiler or not any(name in version for name in ("Open MPI", "OpenRTE")):
        raise job.missing_tool("Open MPI's mpirun and mpicc", "mpi_module")
    return env


def mpi_tests(builder: UcxTestBuilder) -> Iterator[Item]:
    if builder.ucx.tree and builder.built("Makefile") in builder.copied:
        yield NotRun("installcheck", "make needs the build tree, which the hosts do not share")
    elif builder.ucx.tree:
        check = builder.single("installcheck", "make", "-C", str(builder.ucx.tree), "installcheck")
        yield dataclasses.replace(check, exclusive=["ucx installcheck"])
    else:
        yield NotRun("installcheck", "needs a build tree: give --tree")
    yield from _perftest(builder)
    yield from malloc_hooks(builder)
    yield from _cuda(builder)


def _cuda(builder: UcxTestBuilder) -> Iterator[Item]:
    """Yield the tests of device memory, in which MPI itself may use UCX."""
    for fact, env in (one for one in _WITH_CUDA if builder.job.script.has(one[0])):
        program = fact.pattern
        name = "".join([program, *(f"[{key}={value}]" for key, value in env.items())])
        if missing := builder.job.cuda.missing:
            yield NotRun(name, missing)
        else:
            argv = [builder.built(f"test/mpi/{program}")]
            yield _launch(builder, name, 2, argv, env, place=(), components=())


def _perftest(builder: UcxTestBuilder) -> Iterator[Item]:
    ucp = perftest.ucp_command(builder)
    usage = builder.output_of(ucp[0], "-h")
    if "Usage" in usage and "MPI mode" not in usage:  # each rank would become a server
        yield NotRun("ucx_perftest[mpi]", "this ucx_perftest is built without MPI")
        return
    for device in perftest.devices(builder):
        name = f"ucx_perftest[{device.label} ucp mpi"
        place = _place(builder, device)
        yield perftest.measured(builder, _launch(builder, f"{name}]", 2, ucp, device.env, place))
        yield perftest.measured(
            builder, _launch(builder, f"{name} loopback]", 1, [*ucp, "-l"], device.env)
        )


def _place(builder: UcxTestBuilder, device: perftest.PerftestDevice) -> Sequence[str]:
    """Return mpirun's arguments that place two ranks.

    A rank on another host inherits none of mpirun's environment, so each variable is exported.
    """
    if not builder.job.can_use_second_host(device.env["UCX_TLS"], device.name):
        return _ON_ONE_HOST
    names = [name for name, value in builder.command().env.items() if value is not None]
    return [*_ON_TWO_HOSTS, *(word for name in names for word in ("-x", name))]


def malloc_hooks(builder: UcxTestBuilder) -> Iterator[Item]:
    program = builder.in_place("test/mpi/test_memhooks")
    preload = {"LD_PRELOAD": builder.built("src/ucm/.libs/libucm.so")}
    for mode in builder.job.script.words(facts.HOOK_MODES):
        for name in builder.job.script.words(facts.HOOK_TESTS):
            yield _launch(
                builder, f"memhooks[{name} {mode}]", 1, [program, "-t", name, "-m", mode], {}
            )
        name = f"memhooks[malloc_hooks {mode} LD_PRELOAD]"
        if builder.has(preload["LD_PRELOAD"]):
            yield _launch(builder, name, 1, [program, "-t", "malloc_hooks", "-m", mode], preload)
        else:  # the loader would only warn of it
            yield builder.single(name, preload["LD_PRELOAD"])


def _launch(
    builder: UcxTestBuilder,
    name: str,
    ranks: int,
    argv: Sequence[str],
    exported: Env,
    place: Sequence[str] = _ON_ONE_HOST,
    components: Sequence[str] = _WITHOUT_UCX,
) -> Test:
    exports = [word for key, value in exported.items() for word in ("-x", f"{key}={value}")]
    as_root = ["--allow-run-as-root"] if builder.job.machine.is_root else []
    launcher = [*_MPIRUN, *components, *place, *as_root, "--oversubscribe", "-np", str(ranks)]
    return dataclasses.replace(
        builder.single(name, *launcher, *exports, WRAPPER, *argv), cores_per_side=ranks
    )
