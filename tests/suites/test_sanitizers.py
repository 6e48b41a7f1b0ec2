"""Tests in the modes asan and tsan, with real compilers and planted bugs."""

import sqlite3
import subprocess
from pathlib import Path

import pytest

from fabci.config.loading import load_settings
from fabci.config.matrix import cells
from tests.lab.hosts import lab
from tests.lab.middleware import compile_c
from tests.lab.planted import line_of, planted_project
from tests.lab.projects import stand_in_fabtests
from tests.lab.workspace import ROOT, lacking, require

SLOW = pytest.mark.slow
OVERFLOW = f"heap-buffer-overflow in fill (demo.c:{line_of('memset(to')}) < overflow"
LEAK = f"LeakSanitizer: direct leak in leak (demo.c:{line_of('memset(malloc')})"
UNDEFINED = f"signed integer overflow in undefined (demo.c:{line_of('most + size')})"
RACE = f"in count (demo.c:{line_of('shared++')}) and race (demo.c:{line_of('shared +=')})"
ACCEPTED = '[[accepted_diagnostics]]\nmode = "asan"\npattern = "in leak "\nreason = "planted"\n'


def failures(ws, kind="demo"):
    return {name: c["reason"] for name, c in ws.cases(kind).items() if c["outcome"] != "passed"}


@pytest.mark.parametrize("compiler", ["gcc", pytest.param("clang", marks=SLOW)])
def test_each_planted_bug_fails_its_tests_and_is_shown_once(ws, compiler):
    require(compiler)
    planted_project(ws)
    text = ws.run("run-demo", "--mode", "asan", "--compiler", compiler, code=1).stdout
    overflow = f"program ended with exit 1; AddressSanitizer: {OVERFLOW}"
    assert failures(ws) == {
        **dict.fromkeys(["overflow 3", "overflow 40"], overflow),
        **dict.fromkeys(["leak 3", "leak 40"], f"program ended with exit 1; {LEAK}"),
        **dict.fromkeys(["undefined 1", "undefined 2"], f"UndefinedBehaviorSanitizer: {UNDEFINED}"),
    }
    assert text.count("reproduce:") == 3
    assert (ws.path / "fabci-out/summary.md").read_text().count("### FAIL") == 3


@SLOW
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_a_planted_race_fails_its_test(ws, compiler):
    require(compiler)
    planted_project(ws)
    ws.run("run-demo", "--mode", "tsan", "--compiler", compiler, code=1)
    assert failures(ws) == {
        "race 1": f"program ended with exit 66; ThreadSanitizer: data race {RACE}"
    }


@SLOW
def test_an_accepted_leak_passes_and_excuses_nothing_else(ws):
    planted_project(ws, settings=ACCEPTED)
    ws.run("run-demo", "--mode", "asan", "--filter", "leak|overflow 3", code=1)
    assert list(failures(ws)) == ["overflow 3"]
    assert "SIGABRT" in failures(ws)["overflow 3"]
    assert "accepted: planted" in ws.cases("demo")["leak 3"]["reason"]


@SLOW
def test_the_trees_suppressions_and_the_users_options_reach_a_host_without_the_cache(ws, tmp_path):
    planted_project(ws)
    ws.write("demo/contrib/lsan.supp", "leak:^leak$\n")
    ws.cache.mkdir()
    with lab(tmp_path, 1, "--private", ws.cache) as up:
        flags = ["--mode", "asan", "--hosts", "h1", "--filter", "leak 3|overflow 3"]
        ws.run("run-demo", *flags, env={**up.env, "ASAN_OPTIONS": "exitcode=7"}, code=1)
    assert failures(ws) == {
        "overflow 3": f"program on h1 ended with exit 7; AddressSanitizer: {OVERFLOW}"
    }
    assert "Suppressions used" in ws.log(ws.cases("demo")["leak 3"]["outputs"][0])


@pytest.mark.parametrize("mode", ["asan", "cov"])
def test_a_plain_prefix_never_passes_in_an_instrumented_mode(ws, mode):
    prefix = stand_in_fabtests(ws, unit={"fi_first": "true"})
    compile_c("int main(void) { return 0; }", prefix / "bin/fi_info")
    flags = ["run-fabtests", "--prefix", prefix, "--suite", "unit"]
    text = ws.run(*flags, env={"FABCI_MODE": mode}, code=2).text
    assert f"the mode is {mode}, but the prefix {prefix}" in text
    ws.run(*flags, "--mode", mode, code=2)


@SLOW
def test_a_plain_program_in_an_instrumented_mode_is_called_plain(ws):
    done = ws.run("run-loopback-app", "--command", "true", env={"FABCI_MODE": "asan"})
    assert "names no program or build that has AddressSanitizer" in done.text


@SLOW
def test_make_check_looks_for_leaks_although_the_build_does_not(ws):
    makefile = planted_project(ws) / "Makefile"
    run = "LD_LIBRARY_PATH=lib ./demo"
    check = f"check: ; @for t in side leak; do {run} $$t; echo PASS: $$t; done\n"
    makefile.write_text(f"all: demo ; {run} leak\n{makefile.read_text()}{check}")
    ws.run("make-check", "--mode", "asan", code=1)
    assert failures(ws, "make-check") == {"leak": LEAK}


def test_the_modes_are_cells_only_on_request(tmp_path):
    (file := tmp_path / "fabci.toml").write_text("")
    assert {cell.mode for cell in cells(load_settings(str(file)))} == {"reg", "dbg", "dl"}
    file.write_text(
        'matrix = { modes = ["asan", "tsan", "cov"], ucx_modes = ["asan"] }\n'
        'known_failures = [{ test = "a", reason = "b", mode = "tsan" }]\n'
        'limits = [{ test = "a", measurement = "b", max = 1, mode = "cov" }]\n'
    )
    assert {"gcc-asan-tcp", "clang-cov-shm"} < {cell.id for cell in cells(load_settings(str(file)))}


@SLOW
def test_a_recipe_that_drops_the_flags_fails(ws):
    planted_project(ws)
    ws.write("fabci.toml", (ws.path / "fabci.toml").read_text() + 'flags = ["CC=gcc"]\n')
    text = ws.run("run-demo", "--mode", "asan", "--filter", "side", code=1).text
    assert "bin/demo has no AddressSanitizer, although it was built in mode asan" in text


@SLOW
@pytest.mark.parametrize("mode", ["asan", "tsan"])
def test_a_recipe_that_only_links_with_the_flags_fails(ws, mode):
    planted_project(ws)
    build = "demo: ; gcc -c main.c lib/demo.c && $(CC) -o $@ main.o demo.o"
    ws.write("demo/Makefile", f"{build}\ninstall: ; install -D demo $(PREFIX)/bin/demo\n")
    text = ws.run("run-demo", "--mode", mode, "--filter", "side", code=1).text
    assert f"although it was built in mode {mode}" in text


@SLOW
def test_a_runtime_that_cannot_start_is_the_machines_fault(ws):
    planted_project(ws)
    prefix = Path(ws.run("build", "--mode", "asan").stdout.split()[-1])
    flags = ["run-loopback-app", "--command", f"{prefix}/bin/demo side"]
    ws.run(*flags)
    name = subprocess.check_output(["ldd", prefix / "bin/demo"], text=True).split("libasan.")[1]
    ws.write(f"broken/libasan.{name.split()[0]}", "not a library")
    text = ws.run(*flags, env={"LD_LIBRARY_PATH": str(ws.path / "broken")}, code=65).text
    assert "AddressSanitizer does not start in" in text


def test_a_program_built_elsewhere_has_a_history_of_its_own(ws):
    for flags in ([], ["-fsanitize=address"]):
        compile_c("int main(void) { return 0; }", ws.path / "app", *flags)
        ws.run("run-loopback-app", "--command", "env ./app", "--name", "app")
    with sqlite3.connect(ws.state / "history.sqlite") as history:
        keys = [key for (key,) in history.execute("SELECT key FROM suites ORDER BY id")]
    assert keys == ["loopback(app)", "loopback(app) with asan"]


GTEST = """#include <gtest/gtest.h>
TEST(planted, fine) {}
TEST(planted, overflow) { char *volatile p = new char[3]; p[3] = 1; delete[] p; }
TEST(planted, undefined) { volatile int most = 2147483647; most = most + 1; }
TEST(planted, leak) { for (int i = 0; i < 8; i++) { char *volatile p = new char[9]; (void)p; } }
TEST(planted, also_fine) {}
"""


@SLOW
def test_gtest_starts_under_stdbuf_and_blames_the_right_tests(ws):
    require("g++", "stdbuf")
    if not Path("/usr/include/gtest/gtest.h").exists():
        lacking("libgtest-dev")
    ws.write("unit/unit.cc", GTEST)
    ws.write("unit/Makefile", "unit: ; $(CXX) -o $@ unit.cc -lgtest_main -lgtest -pthread\n")
    recipe = 'system = "make"\nsource = "unit"\nmake = ["unit"]\ncopy.bin = ["unit"]\n'
    ws.write("fabci.toml", f'project = "unit"\n[recipes.unit]\n{recipe}')
    binary = f"{ws.run('build', '--mode', 'asan').stdout.split()[-1]}/bin/unit"
    ws.run("run-loopback-app", "--command", f"stdbuf -o0 {binary} --gtest_filter=*fine")
    ws.run("run-gtest", "--binary", binary, "--jobs", "1", code=1)
    found = failures(ws, "gtest")
    assert "heap-buffer-overflow in planted_overflow_Test::TestBody" in found.pop(
        "planted.overflow"
    )
    assert "signed integer overflow" in found.pop("planted.undefined")
    leak = "LeakSanitizer: direct leak in planted_leak_Test::TestBody (unit.cc:5)"
    assert found == {"planted.leak": leak}
    ws.run("run-gtest", "--binary", binary, "--filter", "*leak", "--retries", "1", code=1)
    assert failures(ws, "gtest")["planted.leak"].startswith(leak)
    accepted = 'pattern = "direct leak"\ntest = "planted.leak"\nreason = "planted"\n'
    ws.write("fabci.toml", f"[[accepted_diagnostics]]\n{accepted}")
    ws.run("run-gtest", "--binary", binary, "--filter", "*leak:*fine", "--out", "accepted")


@SLOW
def test_libfabric_passes_quick_on_tcp_with_the_examples_diagnostics(real):
    example = ROOT / "examples/libfabric-asan.toml"
    real.run("run-fabtests", "--mode", "asan", "--config", example)
    cases = real.cases("fabtests(gcc-asan-tcp")
    assert sum(case["outcome"] == "passed" for case in cases.values()) > 70
    assert any("accepted: " in case.get("reason", "") for case in cases.values())
