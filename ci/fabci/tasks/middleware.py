"""`run-middleware` and `run-mpi-tests`."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from fabci.runtime.definition import Flag, Trait
from fabci.tasks import ucx
from fabci.tasks.builds import BUILD_FLAGS, LAST_BUILD, PREFIX, PROVIDER, UTIL, refuse_build_flags
from fabci.tasks.definition import Switch, suite_task
from fabci.tasks.flags import (
    FAIL_FAST,
    SHARD_FLAGS,
    table_flag,
)

if TYPE_CHECKING:
    from fabci.runtime.call import Call


_option = functools.partial(table_flag, "middleware")


_FLAGS = (
    _option("mpi", "ompi, mpich, impi or names under [mpis]. Default: the suite's own.", list),
    _option("mpi_home", "Directory of that MPI. Default: MPICH is built, and others are on PATH."),
    _option("launcher", "native (default), or srun."),
    _option("launcher_args", "More arguments for the launcher.", list),
    *(PREFIX, PROVIDER, UTIL),
    _option("providers", "Several providers, separated by commas: tcp,verbs-rxm.", list),
    _option("home", "Directory of the suite's programs. Default: build them through the cache."),
    _option("filter", "Take only the tests whose name matches this regular expression."),
    _option("exclude", "Skip the tests whose name matches this. Can be repeated.", list),
    _option("no_default_excludes", "Also run what the suite leaves out on this provider.", bool),
    _option("ranks", "Ranks of each test. Default: the suite's."),
    _option("ppn", "Ranks that a host gets before the next one's turn. Default: the suite's."),
    _option("args", "More arguments for every program.", list),
    _option("env", "NAME=VALUE for every rank. Can be repeated.", list),
    _option("timeout", "Time limit per test, such as 90 or 5m. Default: the suite's."),
    _option("missing", "What a missing MPI, program or device is: error (default) or skip."),
    Flag("variant", "Tells this run from others in the report. Default: the options that differ."),
    *(FAIL_FAST, *SHARD_FLAGS, *BUILD_FLAGS),
)


@suite_task(
    _option(
        "test",
        "Suites, separated by commas: imb, osu, mpichtestsuite, shmem, multinode, oneccl, "
        "onecclgpu, nccl, daos, dmabuf, ring, or names under [suites].",
        list,
    ),
    _option("group", "Take only these groups of tests. IMB has 1, 2 and 3.", list),
    _option("weekly", "Take the weekly tests in place of those for each change.", bool),
    _option("path", "NAME=DIR of something that only the site has, such as ccl.", list, "paths"),
    *_FLAGS,
    inherits=LAST_BUILD,
    traits=Trait.USES_MIDDLEWARE,
)
def run_middleware(call: Call) -> None:
    """Run middleware suites over the libfabric under test, on each provider under each MPI."""
    from fabci.suites.middleware import driver

    refuse_build_flags(call)
    driver.run_middleware(call.context, call.flags.get("variant"))


@suite_task(
    Flag("test", "ring, osu-short, or both (default).", "middleware.test", list),
    *_FLAGS,
    name="run_mpi_tests",
    inherits=LAST_BUILD,
    traits=Trait.USES_MIDDLEWARE,
)
def _over_libfabric(call: Call) -> None:
    from msgspec.structs import replace

    settings = call.context.settings
    if "test" not in call.flags:
        chosen = replace(settings.middleware, test=["ring", "osu-short"])
        call.context = call.context.with_settings(middleware=chosen)
    run_middleware.body(call)


run_mpi_tests = Switch(
    "Run a ring and OSU over libfabric, or UCX's perftest and memory hooks, under MPI.",
    Flag("project", "Whose tests: libfabric or ucx. Some flags are for one of them only."),
    {"libfabric": _over_libfabric, "ucx": ucx.run_mpi_tests},
)
