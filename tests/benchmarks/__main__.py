"""Usage: python -m tests.benchmarks [NAME]..."""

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
missed = False
for name in sys.argv[1:] or BENCHMARKS:
    with tempfile.TemporaryDirectory(prefix="bench-") as base:
        for figure in BENCHMARKS[name].run(
            Workspace(Path(base), platformdirs.user_cache_path("fabci"))
        ):
            print(figure, flush=True)
            missed |= not figure.met
sys.exit(missed)
