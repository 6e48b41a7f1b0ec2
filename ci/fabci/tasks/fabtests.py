"""`run-fabtests`."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from fabci.runtime.definition import Flag
from fabci.tasks.builds import BUILD_FLAGS, LAST_BUILD, PREFIX, PROVIDER, UTIL, refuse_build_flags
from fabci.tasks.definition import suite_task
from fabci.tasks.flags import (
    FAIL_FAST,
    KEEP_CORES,
    SHARD_FLAGS,
    table_flag,
)

if TYPE_CHECKING:
    from fabci.runtime.call import Call


_option = functools.partial(table_flag, "fabtests")


@suite_task(
    PREFIX,
    _option(
        "libfabric", "Test the library in this prefix. Only fabtests are built, against it."
    )._replace(chooses_build=True),
    _option(
        "against",
        "Run each pair with one side on this libfabric, both ways: a prefix or a git ref. "
        "Can be repeated.",
        list,
    ),
    *(PROVIDER, UTIL),
    _option(
        "suite",
        "Test sets, separated by commas: quick (default), all, unit, negative, regression, "
        "functional, short, standard, complex, verify, multinode, threaded, provider. "
        "With --runner pytest, also markers such as pr_ci, and expressions of them.",
        list,
    ),
    _option(
        "runner", "native (default), upstream for runfabtests.sh, or pytest for runfabtests.py."
    ),
    _option("runner_args", "More arguments for runfabtests.sh or runfabtests.py.", list),
    _option("filter", "Take only the tests whose command line matches this regular expression."),
    _option("exclude", "Patterns of tests to skip, in place of the provider's own.", list),
    _option("exclude_file", "File of such patterns. Can be repeated.", list, "exclude_files"),
    _option("no_default_excludes", "Do not read the provider's exclude file.", bool),
    _option("no_negative", "Leave out the negative unit tests.", bool),
    _option("strict", "Count ENODATA and ENOSYS as failures instead of skips.", bool),
    _option("oob", "Exchange addresses out of band.", bool),
    _option("server_interface", "Address or name that servers use. Default: their host's."),
    _option("client_interface", "Address or name that clients use. Default: their host's."),
    _option("good_address", "Reachable address for the unit tests. Default: the server's."),
    _option("server_args", "More arguments for every server.", list),
    _option("client_args", "More arguments for every client.", list),
    _option("complex_config", "Configuration for the complex set. Default: the provider's."),
    _option("fork", "Run each of the complex set's tests in a child process.", bool),
    _option("memory", "Where buffers live: host (default), h2d, d2d or xd2d."),
    _option("device", "Kind of device memory: cuda (default), ze, rocr, neuron or synapseai."),
    _option("env", "NAME=VALUE for every test. Can be repeated.", list),
    _option("timeout", "Time limit per test, such as 90 or 5m. Default: 120."),
    _option("jobs", "Run exactly this many tests at once. Default: as many as free cores allow."),
    _option("cores_per_side", "Cores for each process of a test. Default: 1, for sockets 2."),
    _option("no_pin", "Do not pin the sides of a test to their cores.", bool),
    _option("no_huge_pages", "Do not let malloc use transparent huge pages.", bool),
    _option("allow_empty", "Succeed even if no test, or no client/server test, passed.", bool),
    FAIL_FAST,
    *SHARD_FLAGS,
    Flag("missing", "What a missing compiler or device is: error (default) or skip."),
    Flag("variant", "Tells this run from others in the report. Default: the options that differ."),
    *BUILD_FLAGS,
    KEEP_CORES,
    inherits=LAST_BUILD,
)
def run_fabtests(call: Call) -> None:
    """Run fabtests on one provider, building libfabric first unless --prefix is given."""
    from fabci.model import values
    from fabci.model.errors import UsageError
    from fabci.suites.fabtests import selection, suite

    if not call.context.settings.fabtests.against:  # the other version may need a build
        refuse_build_flags(call)
    device, memory = call.flags.get("device"), call.flags.get("memory")
    if device and not (memory or selection.device_memory_in_use(call.context)):
        raise UsageError(f"--device {device} would test host memory. Add --memory h2d or d2d")
    missing = call.value("missing", values.one_of("error", "skip"), "error")
    suite.run_fabtests(call.context, call.flags.get("variant"), skip_if_missing=missing == "skip")
