"""UCP's hello pairs against the original's way, and run-gtest against its floor and its peers."""

import shlex
import statistics
from pathlib import Path

from tests.benchmarks.measure import Figure, timed
from tests.lab.netns import own_network
from tests.lab.workspace import BIN

SLEEP = 15
HELLO_TARGET, GTEST_TARGET = 0.10, 1.15
SUITES = """
    algorithm arbiter array bitops callbackq class config conn_match datatype math mpool pgtable.
    strided string sys time type ucs_bitmap
"""
FILTER = ":".join(f"test_{suite}*" for suite in SUITES.split())
RUNS = 7


def hello(ws, network):
    seconds, _ = timed([*network, BIN / "fabci", "ucx.run-ucp-hello"], ws)
    pairs = [case for case in ws.cases("ucx.ucp-hello").values() if case["outcome"] == "passed"]
    running = sum(case["duration"] for case in pairs)
    original = SLEEP * len(pairs) + running
    figure = f"{seconds:.1f} s against {original:.0f} s, ratio {seconds / original:.3f}"
    met = len(pairs) == 21 and seconds / original <= HELLO_TARGET
    return Figure(f"{len(pairs)} hello pairs", figure, f"at most {HELLO_TARGET}", met)


def gtest(ws, network, binary):
    def in_network(script):
        """Seconds, less those that setting the network up takes."""
        clocked = (
            f"s=$(date +%s.%N); {{ {script}\n}} >/dev/null 2>&1 || exit; echo $s $(date +%s.%N)"
        )
        start, end = timed([*network, "sh", "-c", clocked], ws)[1].split()
        return float(end) - float(start)

    ours = [BIN / "fabci", "run-gtest", "--binary", binary, "--filter", FILTER, "--jobs", "2"]
    ours, program = shlex.join(map(str, ours)), shlex.quote(str(binary))
    in_network(f"{BIN}/fabci new-report; {ours}")  # which also teaches it the durations
    ws.write("names", "\n".join(sorted(cases := ws.cases(), key=lambda n: -cases[n]["duration"])))
    shard = f"GTEST_TOTAL_SHARDS=2 GTEST_SHARD_INDEX=%d {program} --gtest_filter='{FILTER}'"
    scripts = {
        "fabci": ours,
        "start-up": f"{program} --gtest_filter=none",
        "round-robin shards": f"{shard % 0} & {shard % 1} && wait $!",
        "a process per test": f"xargs -P2 -I@ {program} --gtest_filter=@ < names",
    }
    times, floors = {name: [] for name in scripts}, []
    for _ in range(RUNS):
        for name, script in scripts.items():
            times[name].append(in_network(script))
        durations = [case["duration"] for case in ws.cases().values()]
        floors.append(max(*durations, sum(durations) / 2) + times["start-up"][-1])
    median = {name: statistics.median(seconds) for name, seconds in times.items()}
    floor = statistics.median(floors)
    yield Figure(
        f"{len(durations)} gtests",
        f"longest {max(durations):.2f} s, sum {sum(durations):.2f} s, "
        f"start-up {median.pop('start-up'):.2f} s, floor {floor:.2f} s",
    )
    for name, seconds in median.items():
        target = f"at most {GTEST_TARGET}" if name == "fabci" else ""
        figure = f"{seconds:.2f} s, {seconds / floor:.2f} times the floor"
        yield Figure(name, figure, target, not target or seconds / floor <= GTEST_TARGET)


def run(ws):
    network = own_network()
    prefix = Path(timed([BIN / "fabci", "ucx.prepare"], ws)[1].strip())
    timed([*network, BIN / "fabci", "ucx.test-memtrack"], ws)  # builds gtest
    yield hello(ws, network)
    yield from gtest(ws, network, prefix.parent / "build/test/gtest/gtest")
