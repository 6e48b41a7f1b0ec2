"""Recording a suite in the history, and comparing with it, as the suite grows."""

import os
import subprocess
import sys
import time

from fabci.analysis.history.recording import record
from fabci.model.results import Case, Outcome, Suite
from fabci.runtime.execute import execute
from fabci.tasks.definition import fabci_task
from tests.benchmarks.measure import Figure
from tests.lab.workspace import BIN, ROOT

RUNS = 20
MOST_MEGABYTES = 250


def suite_of(count):
    """Its names are as long as those of UCX's googletest program."""
    name = "dcx/test_ucp_tag_match_rndv_{}.exp_huge_multi_rail/{} <dc_x,cuda_copy/rndv_am>"
    cases = [Case(name.format(*divmod(n, 50)), Outcome.PASSED, duration=0.01) for n in range(count)]
    return Suite("gtest(ucx)", "node", time.time(), cases)


@fabci_task()
def prepare(call):
    """Record the baseline's runs, print the CPU seconds of each, and report one failure."""
    suite = suite_of(int(sys.argv[1]))
    call.context.report.suites.append(suite)
    start = time.process_time()
    for _ in range(RUNS):
        suite.started = time.time()
        record(call.context)
    print((time.process_time() - start) / RUNS)
    call.context.report.suites.clear()
    suite.started, suite.cases[0] = time.time(), Case(suite.cases[0].name, Outcome.FAILED, "why")
    call.context.report.out.reset()
    call.context.report.out.save(suite)


def run(ws):
    for count in (10_000, 100_000):
        env = {**ws.env, "FABCI_STATE": str(ws.state / str(count)), "PYTHONPATH": str(ROOT)}
        said = subprocess.check_output(
            [sys.executable, "-m", __name__, str(count)],
            cwd=ws.path,
            env={**env, "FABCI_HISTORY_BRANCH": "main"},
        )
        each = 1000 * float(said) / count
        yield Figure(f"recording {count} cases", f"{each:.3f} ms each", "0.03 ms", each <= 0.03)
        argv = [BIN / "fabci", "compare", "--dry-run"]
        child = subprocess.Popen(argv, cwd=ws.path, env=env, stdout=subprocess.PIPE, text=True)
        assert f"Compared {count:,} tests" in child.stdout.read()
        _, child.returncode, usage = os.wait4(child.pid, 0)
        megabytes = usage.ru_maxrss // 1024
        figure = f"{usage.ru_utime + usage.ru_stime:.1f} CPU-s, {megabytes} MB"
        met = megabytes <= MOST_MEGABYTES
        yield Figure(f"comparing {count} cases", figure, f"{MOST_MEGABYTES} MB", met)


if __name__ == "__main__":
    sys.exit(execute(prepare, {}).code)
