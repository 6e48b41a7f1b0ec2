"""What a command prints reaches its log, and what it leaves running is found."""

import contextlib
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from fabci.execution.ledger import LedgerOwner, ProcessSession
from fabci.execution.process_tree import autogroup_of, process_info
from fabci.execution.signals import Signals
from fabci.execution.supervisor import Supervisor
from fabci.model.commands import Command
from fabci.model.errors import InfrastructureError
from fabci.model.secrets import Secrets
from fabci.pipelines.schedulers.script import ScriptJob, write_script
from tests.lab.workspace import eventually

REOPENS = "echo 1; echo 2 >/dev/stderr; echo 3 >/dev/stdout; echo 4 | tee /dev/stderr; echo 5"
WHOLE_LOG = ["1", "2", "3", "4", "4", "5"]
needs_autogroups = pytest.mark.skipif(
    not Path("/proc/self/autogroup").exists(), reason="the kernel has no autogroups"
)


@pytest.fixture
def supervisor(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with Supervisor(tmp_path / "state", Signals(), Secrets()) as started:
        yield started


def shell(code, directory):
    return Command(["sh", "-c", code], cwd=directory)


def is_running(pid):
    info = process_info(int(pid))
    return bool(info and not info.zombie)


def test_opening_dev_stderr_keeps_the_log(supervisor, tmp_path):
    log = tmp_path / "log"
    log.write_text("earlier\n")
    assert supervisor.run(shell(REOPENS, tmp_path), log, 60).status == 0
    assert log.read_text().split() == ["earlier", *WHOLE_LOG]


def test_the_log_is_whole_when_the_exit_is_known(supervisor, tmp_path):
    log = tmp_path / "log"
    with supervisor.start(shell("sleep 600 & seq 100000", tmp_path), log) as process:
        supervisor.wait(lambda: process.exit, 60)
        assert len(log.read_text().split()) == 100000


def test_a_command_whose_output_is_lost_does_not_pass(supervisor, tmp_path):
    with pytest.raises(InfrastructureError, match="output was lost"):
        supervisor.run(shell("echo runtime error", tmp_path), Path("/dev/full"), 60)


def test_an_orphan_is_found_by_its_output(supervisor, tmp_path):
    code = "(env -i setsid sh -c 'echo $$ >pid; exec sleep 600' &); until [ -s pid ]; do :; done"
    supervisor.run(shell(code, tmp_path), tmp_path / "log", 60)
    assert not is_running((tmp_path / "pid").read_text())


@pytest.mark.parametrize("interpreter", [["sh"], ["bash", "--posix"]])
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_batch_script_keeps_the_log_and_the_status(tmp_path, interpreter, is_packed):
    log, result = tmp_path / "log", tmp_path / "result"
    command = shell(f"sleep 600 & {REOPENS}; exit 3", tmp_path)
    part = ScriptJob(command, result, log if is_packed else None)
    script = write_script(tmp_path / "job.sh", [part], [], lambda _: False, 1 << 20)
    with (tmp_path / "other" if is_packed else log).open("wb") as output:
        status = subprocess.call([*interpreter, *script.argv], stdout=output, stderr=output)
    assert (status, result.read_text()) == (3, "3\n")
    assert log.read_text().split() == WHOLE_LOG


def test_output_after_fabci_is_killed_reaches_the_log(ws):
    code = "trap 'echo last words; exit' TERM; touch running; while :; do sleep 0.05; done"
    ws.write("app", f"#!/bin/sh\n{code}\n", 0o755)
    run = ws.start("run-loopback-app", "--command", "./app")
    eventually((ws.path / "running").exists)
    run.kill()
    ws.finish(run, -signal.SIGKILL)
    eventually(lambda: not ws.leftovers())
    (log,) = (ws.path / "fabci-out/logs").rglob("*.log")
    assert "last words" in log.read_text()


@pytest.fixture
def leaderless():
    """A session whose first process has exited, and the unmarked process that is left in it."""
    code = "env -i sleep 600 >/dev/null & echo $!"
    with subprocess.Popen(["sh", "-c", code], stdout=subprocess.PIPE, start_new_session=True) as sh:
        entry = ProcessSession(
            "NO_SUCH=", sh.pid, process_info(sh.pid).started, autogroup_of(sh.pid)
        )
        member = psutil.Process(int(sh.stdout.readline()))
    yield entry, member.pid
    with contextlib.suppress(psutil.NoSuchProcess):
        member.kill()


@needs_autogroups
def test_a_ledger_ends_a_session_that_has_lost_its_leader(leaderless):
    entry, member = leaderless
    entry.release(LedgerOwner.of_this_process())
    assert not is_running(member)


@pytest.mark.parametrize("autogroup", ["/autogroup-0", ""])
def test_a_ledger_spares_a_later_session_with_the_same_number(leaderless, autogroup):
    entry, member = leaderless
    ProcessSession(entry.marker, entry.pid, entry.started, autogroup).release(
        LedgerOwner.of_this_process()
    )
    assert is_running(member)
