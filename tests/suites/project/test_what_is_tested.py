"""A cell's compiler, mode, wrapper and limits reach the project's programs, or fabci says so."""

import pytest

from fabci.config.loading import load_settings
from fabci.suites.project.programs import idle_limits
from tests.lab.hosts import lab
from tests.lab.middleware import compile_c
from tests.lab.workspace import require

RECIPE = 'project = "mine"\n[recipes.mine]\nsystem = "make"\nsource = "mine"\ncheck = "check"\n'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "message"),
    [("--mode=asan", "has AddressSanitizer"), ("--compiler=clang", "was compiled by")],
)
def test_a_build_that_chooses_its_own_compiler_is_no_pass(ws, flag, message):
    require("gcc", "clang")
    ws.write("fabci.toml", RECIPE)
    ws.write("mine/unit.c", "int main(void) { return 0; }\n")
    rules = "unit: unit.c ; %s -o $@ $<\ncheck: ; ./unit\n"
    ws.write("mine/Makefile", rules % "gcc")
    assert message in ws.run("run-tests", flag, code=1).text
    ws.write("mine/Makefile", rules % "$(CC)")
    ws.run("run-tests", flag, "--out", "mended")


@pytest.mark.slow
def test_a_stamp_does_not_stand_in_for_a_run(ws):
    ws.write("fabci.toml", RECIPE)
    rules = "all: ; touch made\ncheck: ok ; echo fine\n"
    rules += "ok: ; cat made && echo >> $$TRACE && touch $@\n"
    ws.write("mine/Makefile", rules)
    ws.env["TRACE"] = str(ws.tmp / "trace")
    ws.run("run-tests", "--repeat", 2)
    ws.run("run-tests")
    assert (ws.tmp / "trace").read_text() == "\n" * 3


CMAKE = """cmake_minimum_required(VERSION 3.22)
project(demo NONE)
enable_testing()
add_test(NAME one COMMAND ${CMAKE_COMMAND} -E env WRAPPED= ${CMAKE_SOURCE_DIR}/unit "a b")
add_test(NAME two COMMAND env WRAPPED= ${CMAKE_SOURCE_DIR}/unit "a b")
set_tests_properties(two PROPERTIES REQUIRED_FILES CMakeCache.txt)
"""
MESON = """project('demo')
test('one', find_program('env'), args: ['WRAPPED=', files('unit'), 'a b'])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "tool", "file", "text"),
    [
        ("run-ctest", "cmake", "CMakeLists.txt", CMAKE),
        ("run-meson-tests", "meson", "meson.build", MESON),
    ],
    ids=["ctest", "meson"],
)
def test_a_wrapper_goes_around_the_program_and_not_its_launcher(ws, task, tool, file, text):
    """The launcher empties the variable, so only a wrapper behind it can set it."""
    require(tool)
    ws.write(f"demo/{file}", text)
    ws.write("demo/unit", '#!/bin/sh\ntest "$WRAPPED $1" = "1 a b"\n').chmod(0o755)
    ws.run(task, "--source=demo", "--wrapper", "env WRAPPED=1")


@pytest.mark.parametrize(
    ("keys", "causes"),
    [
        ('test = "ping*"', []),
        ('test = "latency"', ["its `test` matches no name under [tests]"]),
        ('test = "pingpong"\nprovider = "tcp"', ["the tests under [tests] have no provider"]),
    ],
)
def test_a_limit_that_cannot_apply_is_named(tmp_path, keys, causes):
    test = '[tests.pingpong]\ncommand = "a"\nmetrics = ["latency:us:lower:(.+)"]\n'
    limit = f'[[limits]]\nmeasurement = "latency"\nmax = 1\n{keys}\n'
    (path := tmp_path / "fabci.toml").write_text(RECIPE + test + limit)
    warnings = idle_limits(load_settings(str(path), [], environ={}))
    assert [one.partition(", since ")[2] for one in warnings] == causes


SHARED = """cmake_minimum_required(VERSION 3.14)
project(mine C)
add_library(mine SHARED mine.c)
add_executable(unit unit.c)
target_link_libraries(unit mine)
enable_testing()
add_test(NAME unit COMMAND unit)
"""
MOCKED = """add_library(mock SHARED mock.c)
set_target_properties(mock PROPERTIES OUTPUT_NAME mine LIBRARY_OUTPUT_DIRECTORY a-mock)
add_executable(mocked unit.c)
target_link_libraries(mocked mock)
add_test(NAME mocked COMMAND mocked)
"""


def library(ws, path, result):
    compile_c(f"int f(void) {{ return {result}; }}", ws.path / path, "-shared")


def with_a_shared_library(ws, result, more=""):
    require("cmake", "gcc")
    ws.write("mine/CMakeLists.txt", SHARED + more)
    ws.write("mine/mine.c", f"int f(void) {{ return {result}; }}")
    ws.write("mine/mock.c", "int f(void) { return 0; }")
    ws.write("mine/unit.c", "int f(void); int main(void) { return f(); }")
    ws.write("fabci.toml", 'project = "mine"\n[recipes.mine]\nsystem = "cmake"\nsource = "mine"')


@pytest.mark.slow
def test_an_installed_release_does_not_replace_the_library_under_test(ws):
    with_a_shared_library(ws, 3)
    library(ws, "site/lib/libmine.so", 0)
    site = str(ws.path / "site/lib")
    assert "exit 3" in ws.run("run-tests", env={"LD_LIBRARY_PATH": site}, code=1).text
    assert "exit 3" in ws.run("run-tests", "--env", f"LD_LIBRARY_PATH={site}", code=1).text
    library(ws, "site/lib/libfabric.so", 0)
    ws.write("fabci.toml", (ws.path / "fabci.toml").read_text() + '\nneeds = ["libfabric"]')
    ws.run("run-tests", "--against", "libfabric=./site", "--out", "against", code=1)
    assert ws.outcomes("ctest", "against") == {"unit": "failed"}


@pytest.mark.slow
def test_a_host_with_a_copy_of_the_tree_loads_its_libraries(ws, tmp_path):
    with_a_shared_library(ws, 0)
    ws.cache.mkdir()
    with lab(tmp_path, 1, "--private", ws.cache) as hosts:
        ws.run("run-tests", "--hosts", "h1", env=hosts.env)
    assert ws.cases("ctest")["unit"]["hosts"] == ["h1"]


@pytest.mark.slow
def test_a_mock_does_not_replace_the_library_for_other_tests(ws, tmp_path):
    with_a_shared_library(ws, 3, MOCKED)
    with lab(tmp_path, 1) as hosts:
        ws.run("run-tests", "--hosts", "h1", env=hosts.env, code=1)
    assert ws.outcomes("ctest") == {"unit": "failed", "mocked": "passed"}


@pytest.mark.slow
def test_the_library_of_a_prefix_inside_the_chosen_one_is_refused(ws):
    require("gcc")
    library(ws, "usr/lib/libfabric.so", 1)
    library(ws, "usr/local/lib/libfabric.so", 0)
    inner = ws.path / "usr/local/lib"
    link = f"$(CC) -o $@ $< -L{inner} -lfabric -Wl,--disable-new-dtags,-rpath={inner}"
    ws.write("mine/Makefile", f"unit: unit.c ; {link}\ncheck: ; ./unit\n")
    ws.write("mine/unit.c", "int f(void); int main(void) { return f(); }")
    ws.write("fabci.toml", f'{RECIPE}needs = ["libfabric"]')
    said = ws.run("run-tests", "--against", "libfabric=./usr", code=1).text
    assert f"unit loads {inner}/libfabric.so" in said
