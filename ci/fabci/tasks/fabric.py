"""`check-fabric`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fabci.runtime.definition import REPEATABLE, Flag, Trait
from fabci.tasks.definition import fabci_task
from fabci.tasks.flags import DRY_RUN, HOSTS, INTERFACE, OUT, TAP, table_flag

if TYPE_CHECKING:
    from fabci.runtime.call import Call


def _option(name: str, help: str) -> Flag:
    return table_flag("fabric", name, help)


@fabci_task(
    HOSTS._replace(help="The SSH hosts to check: a,b or node[01-04] or a host file."),
    INTERFACE,
    _option("transport", "rdma or tcp. Default: rdma if any host has InfiniBand or RoCE."),
    _option("device", "RDMA device of every host, such as mlx5_0. Default: its active one."),
    _option("port", "Port of the RDMA device. Default: its active one."),
    _option("gid_index", "GID index. Default: on RoCE, the RoCE v2 GID of the port's address."),
    _option("rounds", "Rounds of disjoint pairs. Default: all, or 16 with more than 128 hosts."),
    _option("duration", "How long each measurement takes. Default: 250ms on tcp, 2s on RDMA."),
    _option("timeout", "The silence after which a link is dead, on tcp. Default: 5s."),
    _option("slow", "A link is slow below this share of the median. Default: 0.5. 0 turns it off."),
    _option("min_bandwidth", "A link is also slow below this many MB/s."),
    _option("min_locked_memory", "The `ulimit -l` that each host needs. Default: 1G on RDMA."),
    _option("healthy", "Host file to write. Default: healthy-hosts.txt beside the report."),
    _option("jobs", "Most pairs that are measured at once. Default: 256."),
    *(TAP, OUT, DRY_RUN),
    traits=REPEATABLE | Trait.ON_HOSTS,
)
def check_fabric(call: Call) -> None:
    """Check every host and every link between two of them. Name any that are bad, and exit 65."""
    from fabci.suites.fabric import check

    check.check_fabric(call.context)
