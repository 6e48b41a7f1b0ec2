"""Converting large logs: against upstream's Ruby converter, and as they grow."""

import os
import shutil
import statistics
import subprocess
import time
from pathlib import Path

from tests.benchmarks.fabtests import HUGE_PAGES, isolated
from tests.benchmarks.measure import Figure, timed
from tests.lab import samples
from tests.lab.workspace import BIN

MB = 1_000_000
MOST_MEMORY = 200 * MB
RUNS = 5


def real_log(ws, prefix):
    """The tests of a quick run on tcp with -vvv, and how many passed, were skipped and failed."""
    excludes = prefix / "share/fabtests/test_configs/tcp/tcp.exclude"
    script = [prefix / "bin/runfabtests.sh", "-vvv", "-p", prefix / "bin", "-f", excludes, "tcp"]
    env = {"LD_LIBRARY_PATH": str(prefix / "lib"), **HUGE_PAGES}
    _, text = timed(isolated(*script), ws, env=env, check=False)
    tests, _, totals = text.partition("# " + "-" * 78)
    return tests, [int(line.split()[-1]) for line in totals.splitlines() if "Total" in line]


def repeated(path, tests, counts, size):
    times = -(-size // len(tests))
    with path.open("w") as file:
        for _ in range(times):
            file.write(tests)
        file.write(samples.fabtests_totals(*(count * times for count in counts)))
    return sum(counts) * times


def one_line(path, size):
    before, after = samples.FABTESTS_VERBOSE.split("    first")
    with path.open("w") as file:
        file.writelines([before, "    ", *["x" * MB] * (size // MB), after])
    return 5


def measured(argv, ws, stdin=os.devnull):
    """Seconds, peak memory in bytes, and what it printed."""
    out = ws.tmp / "stdout"
    with Path(stdin).open() as source, out.open("w") as sink:
        start = time.perf_counter()
        child = subprocess.Popen(
            argv, cwd=ws.path, env=ws.env, stdin=source, stdout=sink, stderr=subprocess.DEVNULL
        )
        _, child.returncode, usage = os.wait4(child.pid, 0)
    return time.perf_counter() - start, usage.ru_maxrss * 1024, out


def convert(ws, log, cases):
    shutil.rmtree(ws.path / "fabci-out", ignore_errors=True)
    seconds, memory, out = measured([BIN / "fabci", "junit-xml", "--log", log], ws)
    verdict = out.read_text().splitlines()[-1]
    assert sum(int(word) for word in verdict.split() if word.isdigit()) == cases, verdict
    return seconds, memory


def against_ruby(ws, converter, what, log, cases):
    ours, theirs = [], []
    for _ in range(RUNS):
        ours.append(convert(ws, log, cases)[0])
        seconds, _, out = measured(["ruby", converter], ws, stdin=log)
        with out.open() as xml:
            assert f'tests="{cases}"' in xml.readline(), "the Ruby converter failed"
        theirs.append(seconds)
    mine, peer = statistics.median(ours), statistics.median(theirs)
    figure = f"{mine:.2f} s against Ruby's {peer:.2f} s, ratio {mine / peer:.2f} ({cases} cases)"
    return Figure(f"15 MB, {what}", figure, "below 1", mine < peer)


def growth(ws, what, write):
    log = ws.tmp / "large.log"
    (small, _), (large, memory) = (convert(ws, log, write(log, n * MB)) for n in (15, 150))
    figure = f"{large:.1f} s, {large / small:.1f} times that of 15 MB; {memory / MB:.0f} MB"
    met = large / small <= 12 and memory <= MOST_MEMORY
    return Figure(f"150 MB, {what}", figure, "about 10 times or less, 200 MB", met)


def run(ws):
    prefix = Path(ws.run("build").stdout.strip())
    converter, log = prefix / "bin/rft_yaml_to_junit_xml", ws.tmp / "15.log"
    verbose, counts = real_log(ws, prefix)
    keys = ("- name:", "  timestamp:", "  result:", "  time:")
    terse = "".join(line for line in verbose.splitlines(True) if line.startswith(keys))
    for what, tests in (("-vvv", verbose), ("-v", terse)):
        yield against_ruby(ws, converter, what, log, repeated(log, tests, counts, 15 * MB))
    for what, tests in (("-vvv", verbose), ("-v", terse)):
        yield growth(ws, what, lambda path, size, t=tests: repeated(path, t, counts, size))
    yield growth(ws, "one line", one_line)
