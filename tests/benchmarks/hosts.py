"""Commands, ranks and fabtests on lab hosts."""

import statistics
import time
from pathlib import Path

from fabci.config.settings import Ssh
from fabci.execution.host import LocalHost
from fabci.execution.hosts import Hosts
from fabci.execution.signals import Signals
from fabci.execution.supervisor import Supervisor
from fabci.model.commands import Command
from fabci.model.secrets import Secrets
from tests.benchmarks.fabtests import HUGE_PAGES, ratio, same_verdicts
from tests.benchmarks.measure import Figure, timed
from tests.lab import runfabtests
from tests.lab.hosts import lab
from tests.lab.middleware import compile_c
from tests.lab.workspace import BIN

TARGET, MOST_EXTRA_MS, MOST_SECONDS = 0.55, 30, 5
# Rank 0 is the one that can bind the address. It stays until every other has called.
RANK = """#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
int main(int argc, char **argv) {
    if (argc < 5) return puts("Usage:"), 1;
    struct sockaddr_in at = {AF_INET, htons(9248), {inet_addr(argv[4])}};
    int own = socket(AF_INET, SOCK_STREAM, 0), yes = 1;
    setsockopt(own, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
    if (bind(own, (void *)&at, sizeof at)) return connect(own, (void *)&at, sizeof at);
    listen(own, 128);
    for (int rank = 1; rank < atoi(argv[2]); rank++) accept(own, 0, 0);
    return puts("starting ring... passed") < 0;
}
"""


def run(ws):
    with lab(ws.tmp, 8) as hosts:
        yield warm_command(ws, hosts)
        yield many_ranks(ws, hosts)
    with lab(ws.tmp, 2) as hosts:
        yield from quick_suite(ws, hosts)


def warm_command(ws, hosts):
    """From the start of `true` until all that it could have left is known to be gone."""
    with Signals() as signals, Supervisor(ws.state, signals, Secrets()) as supervisor:
        local = LocalHost(supervisor, "", [0])
        with Hosts(supervisor, local, ["h1"], Ssh(config=str(hosts.config))) as remote:
            times = {local: [], remote[0]: []}
            for _ in range(200):
                for host, taken in times.items():
                    start = time.perf_counter()
                    assert host.run(Command(["true"]), ws.path / "log", 10).status == 0
                    taken.append(1000 * (time.perf_counter() - start))
    here, there = map(statistics.median, times.values())
    measured = f"{there:.1f} ms against {here:.1f} ms locally, {there - here:.1f} ms more"
    return Figure(
        "warm command", measured, f"at most {MOST_EXTRA_MS} ms more", there - here <= MOST_EXTRA_MS
    )


def many_ranks(ws, hosts):
    program = compile_c(RANK, ws.path / "bin/fi_multinode")
    argv = [BIN / "fabci", "run-multinode", "-h", "h[1-8]", "-n", "8", "--ci", program.parent]
    seconds = [timed(argv, ws, env=hosts.env)[0] for _ in range(5)]
    assert [one["status"] for one in ws.only_case()["outputs"]] == ["exit 0"] * 64
    middle = statistics.median(seconds)
    measured = f"{middle:.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"
    return Figure("64 ranks on 8 hosts", measured, f"under {MOST_SECONDS} s", middle < MOST_SECONDS)


def quick_suite(ws, hosts):
    # runfabtests.sh kills every fi_* process on its hosts, so they must see only their own.
    assert hosts.in_namespaces, "this benchmark needs root"
    prefix = Path(ws.run("build").stdout.strip())
    task = ["new-report", "run-fabtests", "--prefix", prefix, "--hosts", "h1,h2"]
    ours, _ = timed([BIN / "inv", *task], ws, env=hosts.env, check=False)
    addresses = hosts.address("h1"), hosts.address("h2")
    verdicts = runfabtests.verdicts_of_report(ws, addresses[0])

    def upstream(**options):
        argv = runfabtests.between_hosts(ws, hosts, prefix, "tcp", addresses, **options)
        return timed(argv, ws, check=False)

    theirs, text = upstream()
    yield same_verdicts("tcp verdicts over SSH", runfabtests.verdicts_of(text), verdicts)
    yield ratio("tcp over SSH, each with its defaults", ours, theirs, TARGET)
    helped, _ = upstream(ssh_options=runfabtests.shared_connections(ws), env=HUGE_PAGES)
    yield ratio("tcp over SSH, upstream with shared connections and huge pages", ours, helped, None)
