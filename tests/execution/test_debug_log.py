"""FABCI_LOG prints what fabci does, without secrets."""

import re
import signal

import pytest

from tests.lab.projects import git
from tests.lab.workspace import eventually

LINE = re.compile(r"(?m)^[\d:.]+ fabci\[\d+\] (DEBUG|INFO|WARNING) ")
TRUE = ("run-loopback-app", "--command", "true")


@pytest.mark.parametrize("program", ["fabci", "inv"])
def test_debug_shows_settings_commands_and_the_ledger(ws, program):
    ws.write("fabci.toml", "")
    git(ws.path, "init")
    command = ("run-loopback-app", "--command", "sh -c 'exit 3'")
    result = ws.run(*command, program=program, env={"FABCI_LOG": "debug"}, code=1)
    assert "INFO reading settings from fabci.toml" in result.stderr
    assert re.search(r"DEBUG running in .*: git .* status", result.stderr)
    assert "DEBUG git ended with exit 0" in result.stderr
    pid = re.search(rf"started pid (\d+) in {ws.path}, .*sh -c 'exit 3'", result.stderr)[1]
    assert f"pid {pid} ended: exit 3" in result.stderr
    assert f"adding process group {pid}" in result.stderr
    assert f"removing process group {pid}" in result.stderr
    assert not LINE.search(result.stdout)


@pytest.mark.parametrize(("level", "shown"), [("info", {"INFO"}), ("warning", set()), ("", set())])
def test_a_higher_level_shows_less(ws, level, shown):
    assert set(LINE.findall(ws.run(*TRUE, env={"FABCI_LOG": level}).stderr)) == shown


def test_a_wait_is_shown(ws):
    pair = ("--server", "sleep 600", "--client", "true", "--ready", "log:never", "--timeout", "2")
    result = ws.run("run-client-server-app", *pair, env={"FABCI_LOG": "debug"}, code=1)
    assert re.search(r"waiting for the server of \S+ to be ready", result.stderr)


def test_secrets_are_masked(ws):
    command = "env DB_PASSWORD=inline9secret true outer7secret --token option8secret"
    env = {"FABCI_LOG": "debug", "API_TOKEN": "outer7secret"}
    result = ws.run("run-loopback-app", "--command", command, env=env)
    assert re.search(r"started pid .*DB_PASSWORD=\*\*\* true \*\*\* --token \*\*\*", result.stderr)
    assert not re.search(r"\dsecret", result.text)


@pytest.mark.parametrize("level", ["debug", ""])
def test_nox_shows_the_log_once_and_only_on_request(ws, level):
    ws.write("fabci.toml", "")
    result = ws.run("--list", program="nox", env={"FABCI_LOG": level})
    assert result.text.count("reading settings from fabci.toml") == bool(level)


def test_the_watchdog_shows_what_it_releases(ws):
    command = ("run-loopback-app", "--command", "sh -c 'touch running; exec sleep 600'")
    run = ws.start(*command, env={"FABCI_LOG": "info"})
    eventually((ws.path / "running").exists)
    run.kill()
    result = ws.finish(run, -signal.SIGKILL)
    assert "WARNING fabci was killed, so its watchdog replays" in result.stderr
    assert "releasing processes marked FABCI_RUN_" in result.stderr
    eventually(lambda: not ws.leftovers())


@pytest.mark.parametrize("program", ["fabci", "inv", "nox"])
def test_a_bad_level_is_refused(ws, program):
    words = ["--list"] if program == "nox" else TRUE
    result = ws.run(*words, program=program, env={"FABCI_LOG": "loud"}, code=2)
    assert 'FABCI_LOG: "loud" is not a log level. Use debug, info or warning' in result.stderr
