"""The whole default matrix on real libfabric, from an empty cache."""

from collections import Counter

from tests.benchmarks.measure import Figure, timed
from tests.lab.workspace import BIN

SETTINGS = """
[[known_failures]]
test = "fi_rdm g00n13s"
provider = "shm"
reason = "hangs in libfabric 2.1.0"
timeout = "5s"
"""


def run(ws):
    ws.write("fabci.toml", SETTINGS)
    cold = {"FABCI_CACHE": str(ws.tmp / "cold"), "FABCI_BUILD_CCACHE": "no"}
    seconds, output = timed([BIN / "nox", "-j", "2"], ws, env=cold, check=False)
    builds = output.count("   fabtests install\n")
    cells = {name: suite for name, suite in ws.suites().items() if name.startswith("fabtests")}
    for name, suite in cells.items():
        counts = Counter(
            "known" if c.get("known_failure") else c["outcome"] for c in suite["cases"]
        )
        bad = [
            (c["name"], c["reason"]) for c in suite["cases"] if c["outcome"] in ("failed", "error")
        ]
        yield Figure(name, f"{dict(counts)} {bad or ''}")
    ran = sum(any(c["outcome"] == "passed" for c in suite["cases"]) for suite in cells.values())
    measured = f"{ran} cells ran on {builds} builds in {seconds / 60:.1f} min"
    yield Figure("matrix", measured, "18 cells, 6 builds", (ran, builds) == (18, 6))
