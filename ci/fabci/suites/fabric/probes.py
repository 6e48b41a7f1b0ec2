"""The test that measures one link in both directions: ib_write_bw on RDMA, and tcp_probe on tcp."""

import functools
import math
import re
from collections.abc import Callable
from pathlib import Path

from fabci.config.suites import Fabric
from fabci.logs.formats.ib_perftest import IB_PERFTEST
from fabci.logs.sections import tables_of
from fabci.model.commands import PORT, SERVER, CaseVerdict, Command, Ready, Side, Test
from fabci.model.fabric import BANDWIDTH_UNIT, FORWARD, LATENCY, REVERSE, link_name
from fabci.model.results import Measurement, Outcome
from fabci.suites.fabric.inspection import PERFTEST, HostState

_TCP_SECONDS, _RDMA_SECONDS = 0.25, 2
_LONGER_AFTER_A_FAILURE = 4
"""On a very slow RDMA link, the usual time can end before any message is acknowledged."""
_START_SECONDS = 30
"""How long both programs may take to start and to end, on a busy host."""
_SOFTWARE_START_SECONDS = 180
"""The same for Soft-RoCE, whose hosts may be emulated guests that share a few cores."""
_TCP_FIGURE = re.compile(r"^(latency|from the server|to the server): ([\d.e+-]+) ", re.MULTILINE)
_TCP_NAMES = {"latency": LATENCY, "from the server": FORWARD, "to the server": REVERSE}
_MB_IN_A_MIB = (1 << 20) / 1e6


def link_test(server: HostState, client: HostState, options: Fabric, *, has_failed: bool) -> Test:
    """Return the test of a link. It passes only with a bandwidth for each direction."""
    is_software = any(host.port and host.port.is_software for host in (server, client))
    to_start = _SOFTWARE_START_SECONDS if is_software else _START_SECONDS
    if server.port:
        seconds: float = math.ceil(options.duration or _RDMA_SECONDS)
        seconds *= _LONGER_AFTER_A_FAILURE if has_failed else 1
        argvs = [_perftest(host, options, seconds, is_software) for host in (server, client)]
        measure, explain = _perftest_figures, _perftest_problem
    else:
        seconds = options.duration or _TCP_SECONDS
        limits = [PORT, f"{seconds:g}", f"{options.timeout:g}"]
        argvs = [[str(server.tcp_probe), "server", *limits]]
        argvs += [[str(client.tcp_probe), "client", *limits]]
        measure, explain = _tcp_figures, _tcp_problem
    return Test(
        link_name(server.name, client.name),
        [
            Side("server", Command(argvs[0]), host=0),
            Side("client", Command([*argvs[1], SERVER]), host=1),
        ],
        timeout=to_start + 3 * seconds + options.timeout,
        ready=Ready(ports=[PORT]),
        failure_grace=0.2,
        measure=measure,
        review=functools.partial(_review, measure, explain),
    )


def _review(
    measure: Callable[[Path], list[Measurement]],
    explain: Callable[[Path], str | None],
    log: Path,
    verdict: CaseVerdict,
) -> CaseVerdict:
    if problem := explain(log):
        return CaseVerdict(Outcome.FAILED, problem)
    if verdict.outcome is Outcome.PASSED and {FORWARD, REVERSE} - {m.name for m in measure(log)}:
        return CaseVerdict(Outcome.FAILED, "the client printed no bandwidth for each direction")
    return verdict


def _tcp_figures(log: Path) -> list[Measurement]:
    return [
        Measurement(LATENCY, None, float(value), "us", "lower")
        if _TCP_NAMES[what] == LATENCY
        else Measurement(_TCP_NAMES[what], None, float(value), BANDWIDTH_UNIT, "higher")
        for what, value in _TCP_FIGURE.findall(log.read_text(errors="replace"))
    ]


def _tcp_problem(log: Path) -> str | None:
    found = re.search(r"(?m)^tcp_probe: (.*)", log.read_text(errors="replace"))
    return found[1] if found else None


def _perftest(host: HostState, options: Fabric, seconds: float, is_software: bool) -> list[str]:
    """Return the arguments with which both sides write for a fixed time, however slow the link."""
    assert host.port
    gid_index = host.port.gid_index if options.gid_index is None else options.gid_index
    # A deep queue of large messages would overrun the socket buffers of a software device.
    size, depth = (8192, 8) if is_software else (65536, 64)
    return [
        *(PERFTEST, "-d", host.port.device, "-i", str(host.port.number)),
        *(() if gid_index is None else ("-x", str(gid_index))),
        *("-p", PORT, "-F", "-b", "--report-both", "-D", str(seconds)),
        # -Q 1 counts every message, so that a single one tells a slow link from a dead one.
        *("-s", str(size), "-t", str(depth), "-Q", "1"),
        # Retransmit after 0.5 s. With the usual 67 ms, a slow link would break the connection.
        *("-u", "17"),
    ]


def _perftest_figures(log: Path) -> list[Measurement]:
    """Read the client's log, in which "remote" is what the server wrote.

    perftest counts in MiB, although older versions print "MB".
    """
    names = {"remote": FORWARD, "local": REVERSE}
    return [
        Measurement(names[side], None, round(m.value * _MB_IN_A_MIB, 3), BANDWIDTH_UNIT, "higher")
        for table in tables_of(log, IB_PERFTEST)
        if (side := table.name.rpartition(", ")[2]) in names
        for m in table.measurements
        if m.name == "BW average"
    ]


def _perftest_problem(log: Path) -> str | None:
    return next((table.reason for table in tables_of(log, IB_PERFTEST) if table.outcome.bad), None)
