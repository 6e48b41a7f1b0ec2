"""A cell's compiler, mode, wrapper and limits reach the project's programs, or fabci says so."""

import pytest

from fabci.config.loading import load_settings
from fabci.model.metrics import parse_metric, read_metrics
from fabci.suites.project.programs import idle_limits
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


def test_a_size_without_a_number_leaves_the_metric_missing(tmp_path):
    metric, log = parse_metric(r"latency:us:lower:(?P<size>\S+) (?P<value>\S+)"), tmp_path / "log"
    log.write_text("bytes time\n1 2.5\n2 3.5\n")
    assert [one.value for one in read_metrics([metric], log)] == [2.5, 3.5]
    log.write_text("bytes time\n1 2.5\n2 -nan\n")
    assert not read_metrics([metric], log)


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
