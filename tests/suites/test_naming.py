"""Different programs never share a suite's name, and a second run of one finds its own."""

import pytest

from fabci.config.suites import Middleware, SuiteDefinition, SuiteTest
from fabci.suites.middleware.driver import hosts_for_suite
from tests.lab.projects import stand_in_fabtests


def outcomes(ws):
    return {name: suite["cases"][0]["outcome"] for name, suite in ws.suites().items()}


def test_two_commands_with_one_name(ws):
    ws.run("run-loopback-app", "--name", "x", "--command", "test -e fixed", code=1)
    for _ in range(2):
        ws.run("run-loopback-app", "--name", "x", "--command", "true")
    assert outcomes(ws)["loopback(x)"] == "failed" and len(outcomes(ws)) == 2
    ws.write("fixed", "")
    ws.run("run-loopback-app", "--name", "x", "--command", "test -e fixed")
    assert list(outcomes(ws).values()) == ["passed", "passed"]


def test_one_relative_command_in_two_directories(ws):
    for directory, code in (("bad", 1), ("good", 0)):
        ws.write(f"{directory}/check", f"#!/bin/sh\nexit {code}\n", 0o755)
        flags = ["--command", "./check", "--out", ws.path / "fabci-out"]
        ws.run("run-loopback-app", *flags, cwd=ws.path / directory, code=code)
    assert sorted(outcomes(ws).values()) == ["failed", "passed"]


def test_the_shards_of_one_program_get_one_name_in_any_order(ws):
    prefix = stand_in_fabtests(ws, unit={"a": "true", "b": "true"})
    for worker, value in ((0, "one"), (1, "two"), (0, "two"), (1, "one")):
        flags = ["--variant", "v", "--env", f"X={value}", "--worker", worker, "--nworkers", 2]
        ws.run("run-fabtests", "--prefix", prefix, *flags)
    names = {
        (n.partition("-worker")[0], s["properties"]["program"]) for n, s in ws.suites().items()
    }
    assert len(ws.suites()) == 4 and len(names) == 2


@pytest.mark.parametrize(
    ("suite", "count"),
    [
        (SuiteDefinition("command", tests={"a": SuiteTest("prog")}), 1),
        (SuiteDefinition("command", tests={"a": SuiteTest("prog {second_host}")}), 2),
        (SuiteDefinition("pair", tests={"a": SuiteTest("server", "client")}), 2),
        (
            SuiteDefinition(
                ranks=2, tests={"a": SuiteTest("prog"), "b": SuiteTest(ranks=5, ppn=2)}
            ),
            3,
        ),
        (SuiteDefinition(tests={"a": SuiteTest("prog")}), None),
    ],
)
def test_a_middleware_suite_takes_the_hosts_that_its_tests_use(suite, count):
    assert hosts_for_suite(suite, Middleware(), ["h1", "h2", "h3", "h4"]) == count
