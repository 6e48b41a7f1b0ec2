"""The modes asan, tsan and cov, which every recipe has."""

import pytest

from tests.lab.projects import HELLO, quick_project
from tests.lab.workspace import require

MAKEFILE = """CC = gcc
CFLAGS = -O1 -Werror
hello: ; $(MAKE) CC=$(CC) inner
inner: ; $(CC) $(CFLAGS) $(EXTRA) -c hello.c && $(CC) -o hello hello.o
install: ; mkdir -p $(PREFIX)/bin && cp hello $(PREFIX)/bin
"""
CMAKE = "project(hello C)\nadd_executable(hello hello.c)\ninstall(TARGETS hello)\n"
MARKS = {"asan": b"__asan_init", "tsan": b"__tsan_init", "cov": b"GCOV_FABCI_TEST"}


def recipe(ws, system, flag):
    ws.write("hello/hello.c", HELLO % "hello")
    ws.write("hello/Makefile", MAKEFILE)
    ws.write("hello/CMakeLists.txt", "cmake_minimum_required(VERSION 3.15)\n" + CMAKE)
    ws.write(
        "fabci.toml",
        f'project = "hello"\n[recipes.hello]\nsystem = "{system}"\nsource = "hello"\n'
        f'modes = {{ loud = ["{flag}"], quiet = [] }}\n',
    )


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("mode", MARKS)
@pytest.mark.parametrize(
    ("system", "flag"), [("make", "EXTRA=-DLOUD"), ("cmake", "-DCMAKE_C_FLAGS=-DLOUD")]
)
def test_a_recipe_gets_its_first_mode_and_the_instrumentation(
    ws, build, system, flag, mode, compiler
):
    require(compiler, system)
    recipe(ws, system, flag)
    program = (build("--mode", mode, "--compiler", compiler) / "bin/hello").read_bytes()
    assert MARKS[mode] in program
    assert b"HELLO" in program


def test_a_users_own_asan_mode_reaches_fabtests(ws):
    require("gcc")
    ws.write("fabci.toml", '[recipes.libfabric]\nmodes.asan = ["--enable-lsan"]\n')
    shown = ws.run("build", "--mode", "asan", "--source", quick_project(ws), "--dry-run").stdout
    library, fabtests = (line for line in shown.splitlines() if "--prefix=" in line)
    for line in (library, fabtests):
        assert "-fsanitize=address,undefined" in line
        assert "--enable-lsan" in line
