"""For the tests of `check-fabric`: faults on lab hosts, and results for its heat map."""

import contextlib

from fabci.model.fabric import FORWARD, MEDIAN, REVERSE, SLOW_BELOW, link_name
from fabci.model.results import Case, Measurement, NotRunReason, Outcome, Suite


def link(first, second, *bandwidths, outcome=Outcome.PASSED, **fields):
    figures = zip((FORWARD, REVERSE), bandwidths, strict=False)
    measured = [Measurement(name, None, value, "MB/s", "higher") for name, value in figures]
    return Case(link_name(first, second), outcome, "why", measurements=measured, **fields)


def checked_fabric(hosts, *cases):
    properties = {"hosts": ",".join(hosts), "transport": "tcp", MEDIAN: "1000", SLOW_BELOW: "500"}
    return Suite("fabric", "node1", 1.0, list(cases), properties)


def faulty_fabric():
    """h4 is unreachable, h1 <-> h3 is dead, and h2 sends slowly to h3."""
    skipped = {"outcome": Outcome.SKIPPED, "not_run": NotRunReason.PREREQUISITE}
    return checked_fabric(
        ["h1", "h2", "h3", "h4"],
        Case("h4", Outcome.ERROR, "cannot reach the host h4"),
        link("h1", "h2", 1000, 600),
        link("h1", "h3", outcome=Outcome.FAILED),
        link("h2", "h3", 2.5, 990, outcome=Outcome.FAILED),
        *(link(host, "h4", **skipped) for host in ("h1", "h2", "h3")),
    )


@contextlib.contextmanager
def fault(hosts, name, cause, remedy):
    """Run the command `cause` on a host, and `remedy` after the block."""

    def run(command):
        done = hosts.ssh(name, f"PATH=$PATH:/usr/sbin; {command}")
        assert done.returncode == 0, done.stderr

    run(cause)
    try:
        yield
    finally:
        run(remedy)


def bad_cases(ws):
    cases = ws.cases("fabric").items()
    return {name: case["reason"] for name, case in cases if case["outcome"] in ("failed", "error")}


def healthy_hosts(ws):
    return (ws.path / "fabci-out/healthy-hosts.txt").read_text().split()
