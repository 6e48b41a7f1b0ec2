"""The quick suite under fabci and under upstream's runfabtests.sh."""

from collections import Counter
from pathlib import Path

from tests.benchmarks.measure import Figure, timed
from tests.lab.runfabtests import differences, isolated, verdicts_of, verdicts_of_report
from tests.lab.workspace import BIN

TARGET = 0.60
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def upstream(ws, prefix, provider, env):
    excludes = prefix / f"share/fabtests/test_configs/{provider}/{provider}.exclude"
    argv = isolated(prefix / "bin/runfabtests.sh", "-p", prefix / "bin", "-f", excludes, provider)
    seconds, text = timed(
        argv, ws, env={"LD_LIBRARY_PATH": str(prefix / "lib"), **env}, check=False
    )
    return seconds, verdicts_of(text)


def fabci(ws, prefix, provider, flags):
    task = ["new-report", "run-fabtests", "--prefix", prefix, "--provider", provider, *flags]
    seconds, _ = timed(isolated(BIN / "inv", *task), ws, check=False)
    return seconds, verdicts_of_report(ws, "127.0.0.1")


def run(ws):
    prefix = Path(ws.run("build").stdout.strip())
    for provider in ("tcp", "udp"):
        theirs, expected = upstream(ws, prefix, provider, {})
        ours, verdicts = fabci(ws, prefix, provider, [])
        yield same_verdicts(f"{provider} verdicts", expected, verdicts)
        yield ratio(f"{provider}, each with its defaults", ours, theirs)
        # fabci turns huge pages on by default. These two show how much of the gain that is.
        helped, _ = upstream(ws, prefix, provider, HUGE_PAGES)
        yield ratio(f"{provider}, both with huge pages", ours, helped)
        plain, _ = fabci(ws, prefix, provider, ["--no-huge-pages"])
        yield ratio(f"{provider}, neither with huge pages", plain, theirs, None)


def same_verdicts(what, expected, verdicts):
    differing = differences(expected, verdicts)
    measured = f"{dict(Counter(verdicts.values()))}, differences: {differing or 'none'}"
    return Figure(what, measured, "as upstream", bool(expected) and not differing)


def ratio(what, ours, theirs, target=TARGET):
    measured = f"{ours:.0f} s against {theirs:.0f} s, ratio {ours / theirs:.2f}"
    if not target:
        return Figure(what, measured)
    return Figure(what, measured, f"ratio at most {target:.2f}", ours / theirs <= target)
