"""Trivial jobs against ReFrame, and a large plan."""

import statistics
import subprocess
import sys

from tests.benchmarks.measure import Figure, timed
from tests.lab.workspace import BIN

CHECKS = """import reframe as rfm
import reframe.utility.sanity as sn

@rfm.simple_test
class Trivial(rfm.RunOnlyRegressionTest):
    number = parameter(range(200))
    valid_systems = valid_prog_environs = ["*"]
    executable = "true"
    sanity_patterns = sn.assert_true(1)
"""


def run(ws):
    few, many = (jobs(ws, count) for count in (200, 2000))
    theirs = reframe(ws)
    measured = f"{few:.2f} s against ReFrame's {theirs:.1f} s, 1/{theirs / few:.1f}"
    yield Figure("200 jobs", measured, "at most 1/20", few <= theirs / 20)
    measured = f"{many:.2f} s, {many / few:.1f} times 200"
    yield Figure("2,000 jobs", measured, "at most 12 times", many <= 12 * few)
    hundred = [str(number) for number in range(100)]
    matrix = f'[[job]]\nname = "build"\nrun = "true"\nmatrix.a = {hundred}\n'
    matrix += f'[[job]]\nname = "test"\nrun = "true"\nneeds = ["build"]\nmatrix.a = {hundred}\n'
    yield plan(ws, "from a matrix", f"{matrix}matrix.b = {hundred[1:]}\n")
    chain = (
        f'[[job]]\nname = "j{n}"\nrun = "true"\nneeds = ["j{n - 1}"]\n' for n in range(1, 10_000)
    )
    yield plan(ws, "written out", '[[job]]\nname = "j0"\nrun = "true"\n' + "".join(chain))


def jobs(ws, count):
    ws.write("fabci.toml", "".join(f'[[job]]\nname = "j{n}"\nrun = "true"\n' for n in range(count)))
    seconds = [timed([BIN / "fabci", "run-pipeline"], ws)[0] for _ in range(3)]
    assert list(ws.outcomes().values()) == ["passed"] * count
    return statistics.median(seconds)


def reframe(ws):
    subprocess.run([sys.executable, "-m", "venv", ws.path / "reframe"], check=True)
    install = [ws.path / "reframe/bin/pip", "install", "-q", "reframe-hpc"]
    subprocess.run(install, check=True, capture_output=True)
    argv = [ws.path / "reframe/bin/reframe", "-c", ws.write("checks.py", CHECKS), "-r"]
    seconds, text = timed([*argv, "--report-junit", "reframe.xml"], ws, env={"HOME": str(ws.tmp)})
    assert "Ran 200/200" in text
    return seconds


def plan(ws, what, text):
    ws.write("fabci.toml", text)
    runs = [timed([BIN / "fabci", "run-pipeline", "--dry-run"], ws) for _ in range(3)]
    assert runs[0][1].count("\n") == 20_000
    seconds = statistics.median(seconds for seconds, _ in runs)
    return Figure(f"10,000-job plan {what}", f"{seconds:.2f} s", "under 2 s", seconds < 2)
