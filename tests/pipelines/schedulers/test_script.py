"""A job's script, signalled as schedulers signal it."""

import os
import signal
import subprocess
import time

import pytest

from fabci.model.commands import Command
from fabci.pipelines.schedulers.script import ScriptJob, no_result_marker, write_script
from tests.lab.workspace import eventually

DAEMON = "setsid sleep 600 & touch running; sleep 600"


def start(ws, code, needed=()):
    part = ScriptJob(Command(["sh", "-c", code], cwd=ws.path), ws.path / "result")
    script = write_script(ws.path / "job.sh", [part], needed, lambda _: False, 1 << 20)
    with (ws.path / "log").open("w") as log:
        return subprocess.Popen(script.argv, env=ws.env, stdout=log, start_new_session=True)


def test_term_to_the_script_alone_ends_the_job(ws):
    """Slurm signals the processes that it has found, and a starting job has more by then."""
    script = start(ws, DAEMON)
    eventually((ws.path / "running").exists)
    script.terminate()
    assert script.wait(60) == 143 and no_result_marker(ws.path / "result").exists()
    eventually(lambda: not ws.processes(), 10)


@pytest.mark.slow
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_term_ends_the_job_at_any_moment_of_its_start(ws, send):
    for step in range(30):
        script = start(ws, DAEMON)
        time.sleep(step / 1000)
        send(script.pid, signal.SIGTERM)
        assert script.wait(60) in (143, -signal.SIGTERM)
        eventually(lambda: not ws.processes(), 10)


def test_the_job_ends_when_only_the_scripts_process_group_is_killed(ws):
    """That is all that OpenPBS does to a job of root, whose processes it does not track."""
    script = start(ws, DAEMON)
    eventually((ws.path / "running").exists)
    os.killpg(script.pid, signal.SIGKILL)
    script.wait()
    eventually(lambda: not ws.processes(), 60)


def test_the_job_can_be_interrupted_like_any_command(ws):
    assert start(ws, "kill -INT $$; echo ignored").wait() == 130
    assert (ws.path / "result").read_text() == "130\n"
    eventually(lambda: not ws.processes(), 60)


def test_a_job_whose_parent_did_not_pass_says_that_no_result_will_come(ws):
    assert start(ws, "touch ran", [ws.write("parent", "1\n")]).wait() == 1
    assert no_result_marker(ws.path / "result").exists() and not (ws.path / "ran").exists()
