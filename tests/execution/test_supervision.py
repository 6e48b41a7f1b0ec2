import json
import signal
import subprocess

import psutil
import pytest

from tests.lab.projects import stand_in_fabtests
from tests.lab.workspace import command_of, eventually

# One child leaves the session and is orphaned; another loses its environment.
ESCAPERS = """
(setsid sh -c 'echo $$ > "$0/away"; exec sleep 600' "$HERE" &)
env -i sh -c 'echo $$ > "$0/bare"; exec sleep 600' "$HERE" &
until [ -s "$HERE/away" ] && [ -s "$HERE/bare" ]; do sleep 0.02; done
touch "$HERE/running"
"""


def escapers_alive(ws):
    def alive(name):
        try:
            return psutil.Process(int((ws.path / name).read_text())).status() != "zombie"
        except psutil.NoSuchProcess:
            return False

    return [name for name in ("away", "bare") if alive(name)]


@pytest.fixture
def start_suite(ws):
    """Starts a run whose first test has passed, whose second hangs, and whose third is to come."""

    def start(program="fabci"):
        tests = {"fi_done": "true", "fi_hangs": ESCAPERS + "sleep 600", "fi_later": "true"}
        arguments = ["--prefix", stand_in_fabtests(ws, unit=tests), "--jobs", "1"]
        run = ws.start("run-fabtests", *arguments, program=program, env={"HERE": str(ws.path)})
        eventually((ws.path / "running").exists)
        return run

    return start


def test_a_pass_leaves_no_descendant_and_spares_a_namesake(ws):
    ws.write("app", "#!/bin/sh" + ESCAPERS, 0o755)
    with subprocess.Popen(["sleep", "600"]) as namesake:
        ws.run("run-loopback-app", "--command", "./app", "--env", f"HERE={ws.path}")
        spared = namesake.poll() is None
        namesake.kill()
    assert spared
    assert not escapers_alive(ws)


def test_the_time_limit_sends_term_then_kill(ws):
    command = "sh -c 'trap \"echo got TERM\" TERM; while :; do sleep 0.05; done'"
    ws.run("run-loopback-app", "--command", command, "--timeout", "1", code=1)
    assert "got TERM" in ws.only_case()["outputs"][0]["excerpt"]


def test_exiting_0_on_term_does_not_turn_a_time_out_into_a_pass(ws):
    command = "sh -c 'trap \"exit 0\" TERM; sleep 600 & wait'"
    ws.run("run-loopback-app", "--command", command, "--timeout", "0.5", code=1)
    assert "timed out" in ws.only_case()["reason"]


@pytest.mark.parametrize("program", ["fabci", "inv"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_everything_and_writes_the_reports(ws, start_suite, number, program):
    run = start_suite(program)
    run.send_signal(number)
    ws.finish(run, 128 + number)
    assert not escapers_alive(ws)
    assert ws.outcomes() == {"fi_done": "passed", "fi_hangs": "error", "(suite)": "error"}
    assert ws.cases()["(suite)"]["reason"] == f"interrupted by {number.name}; 1 never started"
    assert ws.junit().get("errors") == "2"


def test_after_sigkill_processes_end_and_finished_cases_stay_but_are_no_pass(ws, start_suite):
    run = start_suite()
    ws.await_junit(tests="2")
    run.kill()
    ws.finish(run, -9)
    eventually(lambda: not ws.leftovers())
    assert not escapers_alive(ws)
    assert ws.outcomes() == {"fi_done": "passed", "(suite)": "error"}
    assert ws.junit().get("errors") == "1"
    ws.run("exit-status", code=1)


def test_cleanup_spares_a_live_run_and_clears_one_that_died_with_its_watchdog(ws, start_suite):
    run = start_suite()
    assert "still running" in ws.run("cleanup").stdout
    for child in psutil.Process(run.pid).children():
        if "fabci-watchdog" in command_of(child):
            child.kill()
    run.kill()
    ws.finish(run, -9)
    assert "would remove" in ws.run("cleanup", "--dry-run").stdout
    assert escapers_alive(ws) == ["away", "bare"]
    assert "removed process group" in ws.run("cleanup").stdout
    assert not escapers_alive(ws)
    assert ws.run("cleanup").stdout == "nothing to clean up\n"


def test_cleanup_trusts_neither_a_reused_pid_nor_another_hosts_ledger(ws, start_suite):
    run = start_suite()
    (ledger,) = ws.state.glob("ledgers/*.json")
    record = json.loads(ledger.read_text())
    run.terminate()
    ws.finish(run, 143)
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as innocent:
        for resource in record["resources"]:
            if resource["type"] == "session":
                resource["pid"] = innocent.pid
        ledger.write_text(json.dumps(record))
        ws.run("cleanup")
        spared = innocent.poll() is None
        innocent.kill()
    assert spared and not ledger.exists()

    record["lease"] |= {"host": "elsewhere", "boot": "another"}
    ledger.write_text(json.dumps(record))
    assert "belongs to host elsewhere" in ws.run("cleanup").stdout
    ledger.write_text("{")
    assert "damaged ledger" in ws.run("cleanup", code=65).stdout
    ledger.unlink()
