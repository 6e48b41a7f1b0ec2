"""The quick suite under fabci and under upstream's runfabtests.sh."""

import os
import re
from collections import Counter
from pathlib import Path

from tests.benchmarks.measure import Figure, timed
from tests.lab.workspace import BIN

TARGET = 0.60
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_ROW = re.compile(r'^(fi_.*) -p "\w+": *(Pass|Fail|Notrun|Excluded)$', re.MULTILINE)
_OUTCOMES = {"Pass": "passed", "Fail": "failed", "Notrun": "skipped", "Excluded": "skipped"}


def isolated(*argv):
    """runfabtests.sh kills every fi_* process it can see, so it sees only its own."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    enter = ["unshare", *as_root, "--pid", "--net", "--fork", "--mount-proc", "--kill-child"]
    return [*enter, "sh", "-c", 'PATH=$PATH:/usr/sbin ip link set lo up && "$@"', "sh", *argv]


def upstream(ws, prefix, provider, env):
    excludes = prefix / f"share/fabtests/test_configs/{provider}/{provider}.exclude"
    argv = isolated(prefix / "bin/runfabtests.sh", "-p", prefix / "bin", "-f", excludes, provider)
    seconds, text = timed(
        argv, ws, env={"LD_LIBRARY_PATH": str(prefix / "lib"), **env}, check=False
    )
    return seconds, verdicts_of(text)


def verdicts_of(text):
    return {name: _OUTCOMES[result] for name, result in _ROW.findall(text)}


def fabci(ws, prefix, provider, flags):
    task = ["new-report", "run-fabtests", "--prefix", prefix, "--provider", provider, *flags]
    seconds, _ = timed(isolated(BIN / "inv", *task), ws, check=False)
    outcomes = ws.outcomes().items()
    return seconds, {re.sub(r"(GOOD|SERVER)_ADDR", "127.0.0.1", n): o for n, o in outcomes}


def run(ws):
    prefix = Path(ws.run("build").stdout.strip())
    for provider in ("tcp", "udp"):
        theirs, expected = upstream(ws, prefix, provider, {})
        ours, verdicts = fabci(ws, prefix, provider, [])
        differing = sorted(expected.items() ^ verdicts.items())
        measured = f"{dict(Counter(verdicts.values()))}, differences: {differing or 'none'}"
        yield Figure(
            f"{provider} verdicts", measured, "as upstream", bool(expected) and not differing
        )
        yield ratio(f"{provider}, each with its defaults", ours, theirs)
        # fabci turns huge pages on by default. These two show how much of the gain that is.
        helped, _ = upstream(ws, prefix, provider, HUGE_PAGES)
        yield ratio(f"{provider}, both with huge pages", ours, helped)
        plain, _ = fabci(ws, prefix, provider, ["--no-huge-pages"])
        yield ratio(f"{provider}, neither with huge pages", plain, theirs, judged=False)


def ratio(what, ours, theirs, judged=True):
    measured = f"{ours:.0f} s against {theirs:.0f} s, ratio {ours / theirs:.2f}"
    if not judged:
        return Figure(what, measured)
    return Figure(what, measured, f"ratio at most {TARGET:.2f}", ours / theirs <= TARGET)
