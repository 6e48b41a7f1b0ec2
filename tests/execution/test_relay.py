"""The stand-in for ssh, called as a launcher would call it."""

import contextlib
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from fabci.execution.host import LocalHost
from fabci.execution.hosts import Hosts
from fabci.execution.relay import RelayOptions, relay
from fabci.execution.signals import Signals
from fabci.execution.supervisor import Supervisor
from fabci.model.secrets import Secrets
from tests.lab.workspace import eventually

HERE = "127.0.0.1"


@pytest.fixture
def relayed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with Supervisor(tmp_path / "state", Signals(), Secrets()) as supervisor:
        local = LocalHost(supervisor, "here", [0])

        def open_relay(**terms):
            terms = RelayOptions(aliases={"alias": local}, **terms)
            return relay(supervisor, Hosts(supervisor, local), local, tmp_path / "ssh", terms)

        yield open_relay


def call(*argv):
    done = subprocess.run(argv, capture_output=True, timeout=30)
    return done.returncode, done.stdout + done.stderr


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def test_a_command_gets_its_words_and_gives_its_status_and_output(relayed):
    odd = os.fsdecode(b"a  b\n\\n*\xff")
    with relayed(env={"A_TOKEN": "s3cret-value"}) as ssh:
        assert call(ssh, HERE, "true") == (0, b"")
        assert call(ssh, "-n", "-o", "A=b", "me@alias", "-x", "echo", "-n a;", "exit 61") == (
            61,
            b"a",
        )
        assert call(ssh, HERE, f"printf %s '{odd}' >&2") == (0, os.fsencode(odd))
        assert call(ssh, HERE, "kill -KILL $$") == (137, b"")
        assert call(ssh, HERE, "echo $A_TOKEN") == (0, b"************\n")
        assert call(ssh, "stranger", "true") == (
            255,
            b"fabci: stranger is not one of this run's hosts\n",
        )
        assert call(ssh, HERE, "-o") == (255, b"fabci: this ssh needs a host and a command\n")


def test_long_calls_at_once_do_not_mix(relayed):
    texts = [str(number) * 20_000 for number in range(6)]
    with relayed() as ssh, ThreadPoolExecutor(len(texts)) as threads:
        answers = list(threads.map(lambda text: call(ssh, HERE, "printf", "%s", text), texts))
    assert answers == [(0, text.encode()) for text in texts]


def test_a_command_ends_when_its_caller_is_killed(relayed, tmp_path):
    note = tmp_path / "pid"
    with relayed() as ssh:
        with subprocess.Popen([ssh, HERE, f"echo $$ >{note}; exec sleep 600"]) as caller:
            pid = int(eventually(lambda: note.exists() and note.read_text()))
            caller.kill()
        assert eventually(lambda: not is_running(pid))


@pytest.mark.parametrize("daemons", [True, False])
def test_a_daemon_lives_no_longer_than_the_relay(relayed, daemons):
    with relayed(daemons=daemons) as ssh:
        pid = int(call(ssh, HERE, "setsid sleep 600 & echo $!")[1])
        call(ssh, HERE, "true")
        assert is_running(pid) == daemons
    assert not is_running(pid)
