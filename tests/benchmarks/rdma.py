"""The start of a lab of RDMA guests, and fabtests' functional set on verbs in it."""

import statistics
from pathlib import Path

from tests.benchmarks.fabtests import ratio, same_verdicts
from tests.benchmarks.measure import Figure, timed
from tests.lab import runfabtests
from tests.lab.hosts import FABRIC, lab
from tests.lab.workspace import BIN

TARGET, MOST_SECONDS = 0.5, 20


def run(ws):
    prefix = Path(ws.run("build", env={"FABCI_PROVIDER": "verbs"}).stdout.strip())
    with lab(ws.tmp, 2, "--rdma", cache=ws.cache) as hosts:
        yield from functional_set(ws, hosts, prefix)
    for count in (2, 4):
        yield start(ws, count)


def start(ws, count):
    seconds = []
    for _ in range(3):
        try:
            seconds.append(timed([BIN / "fabci", "lab.up", "--rdma", f"--count={count}"], ws)[0])
        finally:
            ws.run("lab.down")
    middle = statistics.median(seconds)
    measured = f"{middle:.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"
    return Figure(f"{count} guests", measured, f"{MOST_SECONDS} s", middle <= MOST_SECONDS)


def functional_set(ws, hosts, prefix):
    runfabtests.copy_to_guests(hosts, prefix)
    task = ["run-fabtests", "--prefix", prefix, "--provider", "verbs", "--suite", "functional"]
    argv = [BIN / "inv", "new-report", *task, "--hosts", "h1,h2"]
    ours, _ = timed(argv, ws, env=hosts.env, check=False)
    verdicts = runfabtests.verdicts_of_report(ws, FABRIC[0])

    def upstream(**options):
        sets = ("-t", "functional")
        argv = runfabtests.between_hosts(ws, hosts, prefix, "verbs", FABRIC, *sets, **options)
        return timed(argv, ws, check=False)

    theirs, text = upstream()
    yield same_verdicts("verbs verdicts", runfabtests.verdicts_of(text), verdicts)
    yield ratio("verbs, each with its defaults", ours, theirs, TARGET)
    helped, _ = upstream(ssh_options=runfabtests.shared_connections(ws))
    yield ratio("verbs, upstream with shared connections", ours, helped, None)
