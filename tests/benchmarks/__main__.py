"""Usage: python -m tests.benchmarks [NAME]..."""

import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs

from tests.benchmarks import (
    bisection,
    edits,
    fabtests,
    growth,
    history,
    hosts,
    logs,
    matrix,
    pipelines,
    rdma,
    startup,
    ucx,
)
from tests.lab.workspace import Workspace

BENCHMARKS = {
    "startup": startup,
    "edits": edits,
    "bisection": bisection,
    "fabtests": fabtests,
    "hosts": hosts,
    "rdma": rdma,
    "logs": logs,
    "history": history,
    "growth": growth,
    "ucx": ucx,
    "matrix": matrix,
    "pipelines": pipelines,
}

if set(sys.argv[1:]) - BENCHMARKS.keys():
    sys.exit(f"{__doc__}\nThe names are: {', '.join(BENCHMARKS)}")
name, *others = names = sys.argv[1:] or BENCHMARKS
if others:
    # A child inherits its parent's peak memory, so one benchmark would raise another's figures.
    codes = [subprocess.call([sys.executable, "-m", __package__, name]) for name in names]
    sys.exit(any(codes))
missed = False
with tempfile.TemporaryDirectory(prefix="bench-") as base:
    ws = Workspace(Path(base), platformdirs.user_cache_path("fabci"))
    for figure in BENCHMARKS[name].run(ws):
        print(figure, flush=True)
        missed |= not figure.met
sys.exit(missed)
