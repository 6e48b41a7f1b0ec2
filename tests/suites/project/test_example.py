"""examples/project on SSH hosts that do not share the cache."""

import shutil

import pytest

from tests.lab.hosts import lab
from tests.lab.workspace import ROOT, require


@pytest.mark.slow
def test_the_example_runs_on_two_hosts(ws, tmp_path):
    require("cmake", "mpicc", "mpiexec")
    shutil.copytree(ROOT / "examples/project", ws.path, dirs_exist_ok=True)
    ws.cache.mkdir()
    with lab(tmp_path, 2, "--private", ws.cache) as hosts:
        ws.run("run-tests", "--hosts", "h1,h2", env=hosts.env)
    ran_on = {name: case["hosts"] for name, case in (ws.cases("ctest") | ws.cases("tests")).items()}
    both = ["h1", "h2"]
    assert ran_on == {"intact": ["h1"], "damaged": ["h1"], "pingpong": both, "ring": both}
