"""Mode cov and the task `coverage`, with real compilers, gcovr and diff-cover."""

import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.lab.hosts import lab
from tests.lab.planted import LIBRARY, line_of, planted_project
from tests.lab.projects import commit
from tests.lab.workspace import require

pytestmark = pytest.mark.slow
SIDES = [line_of(f"return {10 + side};") for side in range(3)]


def hits(ws, file="lib/demo.c", out="fabci-out"):
    """By line, from coverage.xml."""
    root = ElementTree.parse(ws.path / out / "coverage.xml").getroot()
    lines = root.findall(f".//class[@filename='{file}']/lines/line")
    return {int(line.get("number")): int(line.get("hits")) for line in lines}


def sides(ws, **options):
    return [hits(ws, **options)[line] for line in SIDES]


def run_sides(ws, pattern, *flags, **options):
    return ws.run("run-demo", "--mode", "cov", "--filter", f"side [{pattern}]", *flags, **options)


def built(ws, *flags):
    return Path(ws.run("build", "--mode", "cov", *flags).stdout.split()[-1]) / "bin/demo"


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("system", ["make", "cmake", "autotools"])
def test_counts_need_no_build_later_and_stay_out_of_the_cache(ws, system, compiler):
    require(compiler)
    planted_project(ws, system)
    run_sides(ws, "02", "--compiler", compiler)
    by_hand = ws.finish(ws.start("side", program=built(ws, "--compiler", compiler)))
    assert by_hand.text == "ready 11\n"
    assert not list(ws.cache.rglob("*.gc[do][av]"))
    shutil.rmtree(ws.cache)
    assert "Total: tests ran 25% of 8 functions" in ws.run("coverage").stdout
    assert sides(ws) == [1, 0, 1]
    assert hits(ws, "main.c")


UNLOAD = """
import _ctypes, ctypes, sys
_ctypes.dlclose(ctypes.CDLL(sys.argv[1])._handle)
print("unloaded", file=sys.stderr)
"""


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_a_program_keeps_its_standard_error_after_it_has_unloaded_a_library(ws, compiler):
    require(compiler)
    planted_project(ws, "autotools")
    library = built(ws, "--compiler", compiler).parents[1] / "lib/libdemo.so"
    assert ws.finish(ws.start("-c", UNLOAD, library, program=sys.executable)).text == "unloaded\n"


def test_code_that_is_never_loaded_counts_until_it_is_deleted(ws):
    source = planted_project(ws)
    makefile = (source / "Makefile").read_text()
    ws.write("demo/Makefile", f"all: demo $(patsubst %.c,%.o,$(wildcard idle.c))\n{makefile}")
    idle = ws.write("demo/idle.c", "int idle(void) { return 0; }\n")
    run_sides(ws, "0")
    ws.run("coverage")
    assert hits(ws, "idle.c") == {1: 0}
    idle.unlink()
    ws.write("demo/lib/demo.c", f"\n{LIBRARY}")
    ws.run("new-report")
    run_sides(ws, "0")
    ws.run("coverage")
    assert not hits(ws, "idle.c")
    assert [hits(ws)[line + 1] for line in SIDES] == [1, 0, 0]


def test_cells_shards_and_other_reports_add_up_and_a_repeat_does_not(ws):
    require("clang")
    planted_project(ws)
    for worker in (0, 1, 1):
        run_sides(ws, "01", "--worker", worker, "--nworkers", 2)
    run_sides(ws, "1", "--compiler", "clang")
    run_sides(ws, "2", "--out", "other")
    ws.run("coverage", "--merge", "other")
    assert sides(ws) == [1, 2, 1]
    ws.run("new-report")
    assert "has no coverage" in ws.run("coverage", code=2).text
    assert not (ws.path / "fabci-out/coverage.xml").exists()


def test_the_jobs_of_a_pipeline_add_up(ws):
    job = '[[job]]\nname = "side"\ntask = "run-demo --mode cov --filter side.{n}"\n'
    planted_project(ws, settings=job + 'matrix.n = ["0", "2"]\n')
    ws.run("run-pipeline")
    ws.run("coverage")
    assert sides(ws) == [1, 0, 1]
    shutil.rmtree(next((ws.path / "fabci-out").rglob("@coverage/*")))
    assert "left no coverage data" in ws.run("coverage", code=1).stdout


def test_changed_lines_that_no_test_ran_are_listed_and_can_fail(ws):
    source = planted_project(ws)
    commit(ws.path)  # the project is a directory of the checkout
    ws.write(".gitignore", "fabci-out\n")
    ws.write("demo/lib/demo.c", LIBRARY.replace("10;", "10 /* <b> */;").replace("11;", "'<' - 49;"))
    run_sides(ws, "0")
    wanted = f"lib/demo.c:{SIDES[1]}: return '<' - 49;"
    text = ws.run("coverage", "--base", "main", "--min-changed", "50").stdout
    assert "tests ran 50% of 2 lines of code that changed since main" in text
    assert wanted in text
    assert wanted in (ws.path / "fabci-out/summary.md").read_text()
    assert "return &#x27;&lt;&#x27; - 49;</pre>" in (ws.path / "fabci-out/report.html").read_text()
    assert wanted in ws.run("coverage", "--base", "main", "--min-changed", "51", code=1).stdout
    ws.run("exit-status", code=1)
    ws.run("coverage", "--min-total", "99", code=1)
    ws.run("coverage", "--min-total", "50", "--exclude", "lib/")
    assert not hits(ws)

    ws.write("demo/new.c", "int unused(void) { return 1; }\n")
    flags = ["coverage", "--base", "main", "--min-changed", "50"]
    assert "changed and not compiled: new.c" in ws.run(*flags, code=1).stdout
    ws.run(*flags, "--exclude", "new.c")
    (source / "lib/demo.c").write_text(f"\n{LIBRARY}")
    assert "is not the file that was tested" in ws.run(*flags, code=1).stdout
    run_sides(ws, "1")
    assert "tested another version of the source" in ws.run("coverage").stdout
    assert [hits(ws)[line + 1] for line in SIDES] == [0, 1, 0]
    assert 'has no "absent"' in ws.run("coverage", "--base", "absent", code=2).text


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_a_stopped_server_keeps_its_counts_and_a_killed_one_is_named(ws, compiler):
    require(compiler)
    planted_project(ws)
    demo = built(ws, "--compiler", compiler)
    flags = ["--client", f"{demo} side 1", "--ready", "log:ready", "--stop-server"]
    ws.run("run-client-server-app", "--server", f"{demo} serve 0", *flags)
    assert "Lost counts" not in ws.run("coverage").stdout
    assert sides(ws) == [1, 1, 0]
    killed = ws.run(
        "run-client-server-app", "--server", f"{demo} stubborn 2", *flags, "--name", "x"
    )
    assert "coverage lacks the counts of demo in client-server" in killed.text
    assert "x.server ended without writing counts" in ws.run("coverage").stdout
    assert sides(ws) == [1, 2, 0]


RANKS = """#include <mpi.h>
#include <stdio.h>
int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0)
        puts("first");
    if (rank == 1)
        puts("second");
    if (rank == 2)
        puts("third");
    return MPI_Finalize();
}
"""
MPI_SUITE = """[recipes.ranks]
system = "make"
source = "ranks"
mpi = true
make = ["ranks"]
copy.bin = ["ranks"]
[suites.ranks]
recipe = "ranks"
witness = false
mpi_uses_fabric = false
ranks = 2
ppn = 1
tests.ranks.command = "{home}/bin/ranks"
"""


@pytest.mark.parametrize("private", [True, False])
def test_both_hosts_count_once(ws, tmp_path, private):
    planted_project(ws)
    demo, scratch = built(ws), tmp_path / "scratch"
    scratch.mkdir()
    hidden = ["--private", ws.cache, "--private", scratch] if private else []
    with lab(tmp_path, 2, *hidden) as up:
        flags = [
            "--server",
            f"{demo} serve 0",
            "--client",
            f"{demo} side 1",
            "--ready",
            "log:ready",
        ]
        env = {**up.env, "FABCI_SSH_SCRATCH": str(scratch)}
        ws.run("run-client-server-app", *flags, "--stop-server", "--hosts", "h1,h2", env=env)
    ws.run("coverage")
    assert sides(ws) == [1, 1, 0]


@pytest.mark.parametrize("mpi", ["ompi", "mpich"])
def test_every_rank_counts(ws, tmp_path, mpi):
    require(*{"ompi": ["mpirun.openmpi", "mpicc.openmpi"], "mpich": ["mpicc.mpich"]}[mpi])
    ws.write("ranks/ranks.c", RANKS)
    ws.write("ranks/Makefile", "ranks: ; $(CC) -o $@ ranks.c\n")
    # The ranks do not use libfabric, so the planted project stands in for it.
    planted_project(ws, settings=MPI_SUITE)
    prefix = built(ws).parents[1]
    flags = ["--test", "ranks", "--mpi", mpi, "--mpi-home", "/usr", "--prefix", prefix]
    with lab(tmp_path, 2, "--private", ws.cache) as up:
        env = {**up.env, "FABCI_MODE": "cov"}
        ws.run("run-middleware", *flags, "--hosts", "h1,h2", env=env)
    ws.run("coverage", "--project", "ranks")
    assert [hits(ws, "ranks.c")[line] for line in (5, 8, 10, 12)] == [2, 1, 1, 0]


def test_a_missed_threshold_holds_until_another_is_given(ws):
    planted_project(ws)
    commit(ws.path)
    ws.write(".gitignore", "fabci-out\n")
    ws.write("demo/lib/demo.c", f"{LIBRARY}int __helper(int n) {{\n    return n * 2;\n}}\n")
    run_sides(ws, "0")
    said = ws.run("coverage", "--base=main", "--min-changed=100", "--min-total=99", code=1).stdout
    assert "return n * 2;" in said  # although its function's name starts with __
    assert "below the 99%" in ws.run("coverage", code=1).stdout
    said = ws.run("coverage", "--min-total=1", code=1).stdout
    assert "below the 100%" in said and "below the 99%" not in said
    ws.run("coverage", "--base=main", "--min-changed=0", "exit-status")


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_the_code_that_a_compiler_adds_for_static_objects_is_not_counted(ws, compiler):
    require(compiler, "g++")
    planted_project(ws)
    ws.write("demo/main.cc", "struct A { A() {} } a;\nint main() {\n    return 0;\n}\n")
    install = "install: ; install -D demo $(PREFIX)/bin/demo"
    ws.write("demo/Makefile", f"demo: ; $(CXX) -o $@ main.cc\n{install}\n")
    ws.run("run-demo", "--mode", "cov", "--compiler", compiler, "--filter", "side 0")
    assert "100% of 2 functions" in ws.run("coverage").stdout
