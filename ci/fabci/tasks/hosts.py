"""`test-ssh` and `run-multinode`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fabci.runtime.definition import Flag, Trait
from fabci.tasks.builds import BUILD_FLAGS, LAST_BUILD, PREFIX, PROVIDER, UTIL, refuse_build_flags
from fabci.tasks.definition import fabci_task, suite_task
from fabci.tasks.flags import DRY_RUN, HOSTS, KEEP_CORES, OUT

if TYPE_CHECKING:
    from fabci.runtime.call import Call


@fabci_task(
    HOSTS,
    Flag("timeout", "How long to keep trying, such as 90 or 30m. Default: 10m."),
    Flag("user", "Log in as this user.", "ssh.user"),
    Flag("identity", "Private key to log in with.", "ssh.identity"),
    Flag(
        "trust_new", "Trust a new host's key, and keep it with the report.", "ssh.trust_new", bool
    ),
    OUT,
    DRY_RUN,
    traits=Trait.ON_HOSTS,
)
def test_ssh(call: Call) -> None:
    """Wait until every host takes commands over SSH. Exit 65 if one never does."""
    from fabci.model import values
    from fabci.suites.reachability import wait_for_hosts

    wait_for_hosts(call.context, call.value("timeout", values.duration, "10m"))


def _option(name: str, help: str, short: str = "", kind: type = str) -> Flag:
    return Flag(name, help, f"multinode.{name}", kind, short=short)


@suite_task(
    HOSTS._replace(short="h"),
    _option("processes_per_node", "Ranks on each host. Default: 1.", "n"),
    PROVIDER._replace(short="p"),
    _option("capability", "How data moves: msg (default) or rma.", "C"),
    _option("iterations", "Iterations of each pattern. Default: 1.", "I"),
    _option("pattern", "full_mesh, ring, gather or broadcast. Default: all.", "z"),
    Flag("ci", "Run the hosts' own fi_multinode, with this before its name: /opt/ofi/bin/."),
    Flag("cleanup", "Only end the ranks that dead runs left, as `cleanup` does.", kind=bool),
    _option("env", "NAME=VALUE for every rank. Can be repeated.", "E", list),
    _option("timeout", "Time limit, such as 90 or 5m. Default: 30m."),
    Flag("variant", "Tells this run from others in the report. Default: its variables."),
    *(UTIL, PREFIX, *BUILD_FLAGS, KEEP_CORES),
    inherits=LAST_BUILD,
)
def run_multinode(call: Call) -> None:
    """Run fi_multinode in performance mode, with ranks on every host."""
    if call.flags.get("cleanup"):
        from fabci.tasks.housekeeping import cleanup

        call.context.report.task.withdraw()  # or it would make up for a run that was killed
        cleanup.body(call)
        return
    from fabci.suites import multinode

    refuse_build_flags(call)
    multinode.run_multinode(call.context, call.flags.get("ci") or None, call.flags.get("variant"))
