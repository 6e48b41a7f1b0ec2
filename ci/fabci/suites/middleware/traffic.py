"""Measures how much of a test's data went through the fabric."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fabci.execution.host import Host, on_each
from fabci.execution.machine.rdma import rdma_ports
from fabci.execution.machine.view import Machine
from fabci.model.text import plural
from fabci.suites.middleware.data_paths import nccl_channels
from fabci.suites.middleware.witness import RankReports

TRACEABLE_PROVIDERS = ("tcp", "udp", "shm", "verbs")
"""The core providers on which the trace hook sees every transfer. It misses scalable endpoints."""
COUNTED_PROVIDERS = ("verbs", "efa")
"""The core providers all of whose traffic between hosts shows in the counters of an RDMA port."""


@dataclass(frozen=True)
class Traffic:
    """One measurement of a test's traffic."""

    amount: int
    description: str
    """The amount and its source, such as "5,230 packets sent by the RDMA ports"."""
    counts_only_libfabric: bool = True
    """False if it would also count what went around libfabric."""


@dataclass
class PortCounters:
    """Counts the packets that the RDMA ports of some hosts send during a test.

    The counters are the device's, so reading them does not slow the test, but they include the
    packets of any other process.
    """

    hosts: Sequence[Host]
    _before: list[dict[str, int]] = field(default_factory=list, init=False)

    def start(self) -> None:
        self._before = self._read()

    def traffic(self) -> Traffic | None:
        """Return what was sent since `start`, or None if the counters cannot tell."""
        after = self._read()
        # Some drivers, as of virtual functions, have counters that always read 0.
        if not any(count for ports in after for count in ports.values()):
            return None
        changes = [
            count - before[port]
            for before, ports in zip(self._before, after, strict=True)
            for port, count in ports.items()
            if port in before
        ]
        if not changes or min(changes) < 0:  # a counter was reset
            return None
        sent = sum(changes)
        return Traffic(
            sent, f"{sent:,} packets sent by the RDMA ports", counts_only_libfabric=False
        )

    def _read(self) -> list[dict[str, int]]:
        return [
            {port.name: port.packets_sent for port in ports if port.packets_sent is not None}
            for ports in on_each(self.hosts, lambda host: rdma_ports(Machine(host=host)))
        ]


def measured_traffic(
    reports: RankReports, output: str, counters: PortCounters | None
) -> list[Traffic]:
    """Return every measurement that there is of a test that has ended."""
    found = []
    if reports.traced_bytes:
        moved = sum(reports.traced_bytes)
        found.append(Traffic(moved, f"{moved:,} bytes in libfabric's trace"))
    if channels := nccl_channels(output)[0]:
        found.append(Traffic(channels, f"{plural(channels, 'NCCL connection')} via libfabric"))
    # Traffic within a host need not pass a port.
    if counters and not reports.are_on_one_host and (sent := counters.traffic()):
        found.append(sent)
    return found
