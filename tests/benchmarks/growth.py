"""fabci's own processor time, memory and writing, for many googletest cases and many jobs."""

import json
import subprocess
import sys

from tests.benchmarks.measure import Figure
from tests.lab.pipelines import job, toml

# Real googletest, with as many empty tests as $MANY says, named as UCX's are.
PROGRAM = r"""
#include <gtest/gtest.h>
struct Empty : testing::Test { void TestBody() override {} };
int main(int argc, char **argv) {
    testing::InitGoogleTest(&argc, argv);
    for (int n = 0; n < atoi(getenv("MANY")); n++) {
        std::string suite = "rc_mlx5/test_ucp_tag_match_" + std::to_string(n / 500);
        std::string name = "send_recv_unexpected/" + std::to_string(n);
        testing::RegisterTest(suite.c_str(), name.c_str(), nullptr, nullptr, __FILE__, __LINE__,
                              []() -> Empty * { return new Empty; });
    }
    return RUN_ALL_TESTS();
}
"""
# The kernel adds what a child wrote to its parent's count, so fabci's own is summed by thread.
MEASURED = """
import atexit, json, os, resource, sys, threading
written = [0]
def count():
    written[0] += int(open("/proc/thread-self/io").read().split("wchar:")[1].split()[0])
start = threading.Thread._bootstrap_inner
threading.Thread._bootstrap_inner = lambda self: (start(self), count())
def tell():
    count()
    used = resource.getrusage(resource.RUSAGE_SELF)
    json.dump([used.ru_utime + used.ru_stime, used.ru_maxrss, written[0]], open("used", "w"))
atexit.register(tell)
from fabci.__main__ import main
main()
"""
REPORT = ("results.json", "junit*.xml", "report.html", "summary.md")


def run(ws):
    compile_ = ["g++", "-O1", ws.write("many.cc", PROGRAM), "-o", "many", "-lgtest", "-pthread"]
    subprocess.run(compile_, cwd=ws.path, check=True)
    for count in (10_000, 100_000):
        words = ["run-gtest", "--binary", "./many", "--env", f"MANY={count}"]
        seconds, megabytes, writing = measure(ws, f"gtests-{count}", words)
        assert len(ws.cases(out=f"gtests-{count}")) == count
        each = seconds / count * 1000
        what = f"{count:,} gtests"
        yield Figure(what, f"{each:.3f} CPU-ms a case", "at most 0.2", each <= 0.2)
        yield Figure(what, f"{megabytes:.0f} MB", "at most 250", megabytes <= 250)
        yield Figure(what, *writing)
    cases = [{"name": f"rc_mlx5/test_ucp_tag.send/{n}", "outcome": "passed"} for n in range(1500)]
    suite = {"name": "g", "host": "h", "started": 1.0, "cases": cases}
    ws.write("r.json", json.dumps({"format": "fabci-results", "version": 1, "suites": [suite]}))
    copy = "mkdir -p $FABCI_OUT; cp r.json $FABCI_OUT/results.json"
    ws.write("fabci.toml", toml(*(job(f"j{n}", copy) for n in range(300))))
    yield Figure("300 jobs of 1,500 cases", *measure(ws, "jobs", ["run-pipeline"])[2])


def measure(ws, out, words):
    argv = [sys.executable, "-c", MEASURED, *words, "--out", out]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.run(argv, cwd=ws.path, env=ws.env, check=True, **quiet)
    seconds, kilobytes, written = json.loads((ws.path / "used").read_text())
    size = sum(path.stat().st_size for name in REPORT for path in (ws.path / out).glob(name))
    said = (
        f"{written / 1e6:.1f} MB written, {written / size:.1f} times the {size / 1e6:.1f} MB report"
    )
    return seconds, kilobytes / 1000, (said, "under 5 times", written < 5 * size)
