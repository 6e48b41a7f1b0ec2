"""Plain Makefile projects, MPI compiler wrappers, and programs made on demand."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.lab.projects import HELLO, quick_project, stand_in_mpi, with_task_that_makes_programs

MAKEFILE = """hello: ; $(CC) $(EXTRA) -o $@ hello.c
install: hello ; mkdir -p $(PREFIX)/bin && cp hello $(PREFIX)/bin
loud: hello ; mkdir -p out && $(CC) -DLOUD -o 'out/a b_perf' hello.c && cp hello out/c_perf
seen: ; echo "$(CC) $(CXX) $(MPICC) $(I_MPI_ROOT)" > seen
first second: ; $(CC) -o $@ hello.c && echo $@ >> $(TALLY)
broken: ; $(CC) -o $@ -include absent.h hello.c
"""


def listing(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.fixture
def recipe(ws, build):
    ws.write("hello/hello.c", HELLO % "hello")
    ws.write("hello/Makefile", MAKEFILE)

    def recipe(*lines, system="make"):
        start = f'project = "hello"\n[recipes.hello]\nsystem = "{system}"\nsource = "hello"\n'
        ws.write("fabci.toml", start + "\n".join(lines))

    return recipe


def test_a_makefile_is_built_and_installed_in_a_copy(ws, build, recipe):
    recipe('modes = { reg = [], loud = ["EXTRA=-DLOUD"] }')
    assert build.greeting() == "hello"
    assert build.greeting("--mode", "loud") == "HELLO"
    assert build.greeting("--configure-flags", "EXTRA=-DLOUD") == "HELLO"
    assert listing(ws.path / "hello") == ["Makefile", "hello.c"]


def test_named_targets_and_copies_stand_in_for_install(build, recipe):
    recipe('make = ["hello", "loud"]', 'copy.bin = ["out/*_perf"]')
    prefix = build()
    assert listing(prefix / "bin") == ["a b_perf", "c_perf"]
    assert subprocess.check_output([prefix / "bin/a b_perf"], text=True) == "HELLO\n"
    recipe('make = ["hello"]', 'copy.bin = ["out/*_perf"]')
    assert "copy to bin ended with" in build.ws.run("build", code=1).text


def test_a_flag_takes_a_variable_or_its_default_into_the_key(build, recipe):
    recipe('flags = ["EXTRA={env:VOICE=-DQUIET}"]')
    assert build.greeting() == "hello"
    assert build.greeting(env={"VOICE": "-DLOUD"}) == "HELLO"
    assert build("--build-env", "VOICE=-DLOUD") != build()
    recipe('flags = ["EXTRA={env:VOICE}"]')
    assert "needs the variable VOICE" in build.ws.run("build", code=2).text


def test_a_subdirectory_becomes_the_source_less_what_is_removed(ws, build, recipe):
    quick_project(ws, "whole/test/inner")
    ws.write("whole/test/inner/bundled/copy.c", "")
    recipe('subdirectory = "test/inner"', 'remove = ["bundled"]', system="autotools")
    for source in ("whole", "whole/test/inner"):
        entry = build("--source", source).parent
        assert listing(entry / "source") == ["configure", "hello.c"]
        assert listing(entry) == ["build", "entry.json", "packages.json", "prefix", "source"]
    assert (ws.path / "whole/test/inner/bundled").exists()


@pytest.mark.parametrize(
    "line", ['remove = ["/nowhere/at/all"]', 'remove = ["a/../../b"]', 'subdirectory = ".."']
)
def test_a_recipes_paths_stay_inside_the_source(ws, recipe, line):
    recipe(line)
    assert f"recipes.hello.{line.split()[0]}" in ws.run("build", "--dry-run", code=2).text


def test_a_source_without_a_makefile_is_refused(ws, recipe):
    recipe()
    (ws.path / "hello/Makefile").unlink()
    assert "has no Makefile" in ws.run("build", code=2).text


def test_an_mpi_recipe_gets_the_wrappers_siblings_and_follows_upgrades(ws, build, recipe):
    recipe("mpi = true", 'make = ["seen"]', 'copy.share = ["seen"]')
    mpicc = stand_in_mpi(ws, "mpigcc")
    prefix = build("--compiler", mpicc, env={"I_MPI_ROOT": "/another"})
    seen = [mpicc, mpicc.with_name("mpicxx"), mpicc, mpicc.parents[1]]
    assert (prefix / "share/seen").read_text().split() == list(map(str, seen))
    assert build("--compiler", mpicc) == prefix
    os.utime(mpicc, (0, 0))
    assert build("--compiler", mpicc) != prefix


def test_an_mpi_recipe_refuses_a_plain_compiler(ws, recipe):
    recipe("mpi = true")
    assert "pass --compiler PATH/mpicc" in ws.run("build", code=2).text


def test_programs_are_made_once_and_one_that_does_not_compile_spares_the_rest(ws, build, recipe):
    recipe()
    with_task_that_makes_programs(ws)

    def errors(*programs):
        done = ws.run("programs", program="inv", env={"PROGRAMS": " ".join(programs)})
        return json.loads(done.stdout.splitlines()[-1])

    ((name, error),) = errors("broken", "first", "first").items()
    assert name == "broken"
    assert "absent.h" in error
    assert errors("first", "second") == {}
    assert Path(ws.env["TALLY"]).read_text().split() == ["first", "second"]
    assert "No rule to make target" in errors("third")["third"]
