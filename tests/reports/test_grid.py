"""The grid shows each cell's worst result, on any axes."""

import json
import re
import socket

import pytest

from fabci.analysis.history.recent import recent_runs
from fabci.config.loading import load_settings
from fabci.model.results import BUILD, Case, NotRunReason, Outcome, Suite
from fabci.reports.grid import Grid
from fabci.results.store import load_report
from tests.lab.history import Desk, case, suite
from tests.lab.hosts import lab
from tests.lab.pipelines import job, toml
from tests.lab.workspace import BIN, require

GCC = {"compiler": "gcc", "mode": "reg"}
BUILT = suite("build", "build", kind=BUILD, **GCC)


def jobs(*cases):
    return Suite("pipeline", "node", 0, list(cases), of_jobs=True)


def table(suites):
    grid = Grid(suites)
    rows = {name: [cell and grid.cells[cell].tone for cell in row] for name, row in grid.rows}
    return grid.headings, rows


@pytest.mark.parametrize(
    ("other", "tone", "line"),
    [
        (suite("t", "a", case("b", "failed"), **GCC), "failed", "1 test failed, 1 passed"),
        (suite("t", case("a", "error"), **GCC), "error", "1 test in error"),
        (suite("t", case("a", "skipped"), **GCC), "skipped", "1 test skipped"),
        (suite("t", case("a", flaky=True), **GCC), "flaky", "1 test passed, 1 flaky"),
        (suite("t", "a", case("b", "skipped"), **GCC), "passed", "1 test passed, 1 skipped"),
        (jobs(case("j", "failed", axes=GCC)), "failed", "1 job failed"),
        (
            jobs(Case("j", Outcome.SKIPPED, "no", not_run=NotRunReason.PREREQUISITE, axes=GCC)),
            "skipped",
            "1 job not run",
        ),
    ],
)
def test_a_passed_build_does_not_decide_its_cell(other, tone, line):
    (result,) = Grid([BUILT, other]).cells.values()
    assert (result.tone, result.lines) == (tone, [line, "1 build passed"])


def test_a_step_that_compiles_a_test_is_no_passed_test():
    tests = suite("t", "compile", case("a", "skipped"), **GCC)
    tests.build_steps = ["compile"]
    assert table([tests]) == (["reg"], {"gcc": ["skipped"]})


def test_any_axis_can_be_declared():
    suites = [
        suite(f"t{version}", case("a", outcome), **GCC, **{"axis.ucx": version})
        for version, outcome in (("1.18", "failed"), ("1.9", "passed"))
    ]
    assert table(suites) == (["ucx=1.9", "ucx=1.18"], {"gcc reg": ["passed", "failed"]})


def test_a_jobs_own_name_for_the_compiler_joins_the_cell_of_the_build():
    failed = jobs(case("j", "failed", axes={"cc": "gcc", "mode": "reg"}))
    assert table([BUILT, failed]) == (["reg"], {"gcc": ["failed"]})


def test_axes_that_share_values_but_differ_stay_two():
    mixed = jobs(case("j", "failed", axes={"client": "gcc", "server": "clang"}))
    assert Grid([BUILT, suite("c", "a", compiler="clang"), mixed]).matrix.axes == [
        *("compiler", "mode", "client", "server")
    ]


def test_what_is_in_no_cell_is_shown_beside_the_grid():
    grid = Grid([BUILT, jobs(case("in", axes=GCC), case("lint", "failed"))])
    assert {index: result.lines for index, result in grid.outside.items()} == {1: ["1 job failed"]}


def test_the_history_is_that_of_the_same_cell_whatever_its_program_is_called(
    ws, monkeypatch, capsys
):
    def run(name, outcome, mode, program):
        return suite(name, case("a", outcome), program=program, **{"axis.mode": mode})

    desk = Desk(ws, monkeypatch, capsys)
    desk.report(
        run("app(a)", "passed", "reg", "aaaaaa"), run("app(a-bbbbbb)", "failed", "dbg", "bbbbbb")
    )
    now = [
        run("app(a)", "passed", "dbg", "cccccc"),
        run("app(a-dddddd)", "passed", "reg", "dddddd"),
    ]
    desk.report(*now)
    found = recent_runs(load_settings(), now)
    assert {name: [run.cases[0].outcome.value for run in runs] for name, runs in found.items()} == {
        "app(a)": ["failed"],
        "app(a-dddddd)": ["passed"],
    }
    desk.file.write_text("not a database")
    assert recent_runs(load_settings(), now) == {}


def test_a_program_that_was_built_elsewhere_is_in_a_cell_only_if_the_user_says_so(ws):
    ws.run("run-loopback-app", "--command", "true", "--name", "a")
    ws.run("run-loopback-app", "--command", "true", "--name", "b", env={"FABCI_MODE": "dbg"})
    grid = Grid(load_report(ws.path / "fabci-out").suites)
    assert (list(grid.cells), list(grid.outside)) == ([(("mode", "dbg"),)], [0])
    assert ws.cases()["a"]["hosts"] == [socket.gethostname()]


CMAKE = """cmake_minimum_required(VERSION 3.16)
project(mine C)
add_executable(ring ring.c)
install(TARGETS ring)
"""
RING = """#include <stdio.h>
#include <unistd.h>
int main(int n, char **words) { printf("pid %d at %p: token lost\\n", getpid(), &n); return 1; }
"""
RECIPE = """project = "mine"
[recipes.mine]
system = "cmake"
source = "mine"
modes = { reg = ["-DCMAKE_BUILD_TYPE=Release"], dbg = ["-DCMAKE_BUILD_TYPE=Debug"] }
"""
NOXFILE = """import nox

@nox.session(python=False)
@nox.parametrize("mode", ["reg", "dbg"])
@nox.parametrize("cc", ["gcc", "clang"])
def test(session, cc, mode):
    built = session.run("fabci", "build", "--compiler", cc, "--mode", mode, silent=True)
    ring = f"{built.split()[-1]}/bin/ring"
    session.run("fabci", "run-loopback-app", "--name", "ring", "--command", ring)
"""


@pytest.mark.slow
def test_a_cmake_project_whose_test_fails_is_red_in_a_pipeline_and_under_nox(ws):
    require("cmake", "clang")
    ws.write("mine/CMakeLists.txt", CMAKE)
    ws.write("mine/ring.c", RING)
    ws.write("noxfile.py", NOXFILE)
    ws.env["PATH"] = f"{BIN}:{ws.env['PATH']}"
    code = "p=$(fabci build --compiler {cc} --mode {mode} | tail -1)\n"
    code += 'fabci run-loopback-app --name ring --command "$p/bin/ring"'
    matrix = {"cc": ["gcc", "clang"], "mode": ["reg", "dbg"]}
    ws.write("fabci.toml", toml(job("test", code, matrix=matrix), before=RECIPE))
    red = (["dbg", "reg"], {"clang": ["failed"] * 2, "gcc": ["failed"] * 2})

    printed = ws.run("run-pipeline", code=1).stdout
    assert printed.count("token lost") == 1 and printed.count("\nFAIL ") == 2
    assert printed.endswith("FAILED: 4 tests failed; 4 builds passed; 4 jobs failed\n")
    assert table(load_report(ws.path / "fabci-out").suites) == red
    assert ws.junit().get("failures") == "8"

    ws.run("new-report")
    ws.run(program="nox", code=1)
    assert table(load_report(ws.path / "fabci-out").suites) == red
    assert ws.run("summarize").stdout.count("\nFAIL ") == 1

    ws.run("new-report")
    ws.run(program="nox", code=1)
    page = (ws.path / "fabci-out/report.html").read_text()
    history = json.loads(re.search(r'application/json">(.*?)</script>', page)[1])["history"]
    earlier = [results for _, _, cases in history for name, results, _ in cases if name == "ring"]
    assert [[outcome for _, outcome, *_ in results] for results in earlier] == [["failed"]] * 4


@pytest.mark.slow
def test_a_pair_and_a_batch_job_name_the_hosts_that_they_ran_on(ws, tmp_path):
    with lab(tmp_path, 3, "--slurm") as cluster:
        pair = ["--server", "sh -c 'echo up'", "--client", "true", "--ready", "log:up"]
        ws.run("run-client-server-app", *pair, "--hosts", "h3,h1,h2", env=cluster.env)
        assert ws.only_case()["hosts"] == ["h3", "h1"]
        ws.write("fabci.toml", toml(job("where", "uname -n", partition="b")))
        ws.run("run-pipeline", "--scheduler", "slurm", env=cluster.env)
        assert ws.only_case()["hosts"] == ws.log(ws.only_case()["outputs"][0]).split() != []
