"""Different programs never share a suite's name, and a second run of one finds its own."""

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
