"""A forked `inv` must look the same as one that was started for real, from inside and outside."""

import json
import signal

import pytest

from tests.lab.fork_server import MAX_REQUEST

TASKS = """
import atexit, json, os, signal, sys, tempfile
import psutil
from invoke import task

WAS_IMPORTED = "fabci.tasks" in sys.modules

@task
def describe(context, word):
    me = psutil.Process()
    print(json.dumps({
        "forked": WAS_IMPORTED,
        "argv": [sys.argv, list(filter(None, me.cmdline()))[1:]],
        "env": [dict(os.environ), me.environ()],
        "directories": [os.getcwd(), tempfile.gettempdir(), sys.path],
        "signals": [str(signal.getsignal(number)) for number in sorted(signal.valid_signals())],
        "descriptors": sorted(os.listdir("/proc/self/fd")),
        "streams": [[s.encoding, s.errors, s.line_buffering] for s in (sys.stdout, sys.stderr)],
        "input": sys.stdin.read(),
    }))
    atexit.register(print, "größe", file=sys.stderr)
    sys.exit(7)

@task
def die(context):
    os.kill(os.getpid(), signal.SIGTERM)
"""


@pytest.fixture
def inv(ws, monkeypatch):
    monkeypatch.delenv("TEST_FABCI_FORK", raising=False)
    ws.write("else where/tasks.py", TASKS)
    return lambda *words, **options: ws.run(
        *words, program="inv", cwd=ws.path / "else where", **options
    )


def test_a_fork_is_like_a_real_start(inv):
    results = [
        inv("describe", "a b", env={"NOTE": "é"}, code=7, fork=fork) for fork in (True, False)
    ]
    forked, real = (json.loads(result.stdout) for result in results)
    assert (forked.pop("forked"), real.pop("forked")) == (True, False)
    assert forked == real
    assert [result.stderr for result in results] == ["größe\n"] * 2


def test_death_by_a_signal_is_reported(inv):
    result = inv("die", code=None)
    assert (result.returncode, result.text) == (-signal.SIGTERM, "")


@pytest.mark.parametrize(
    "env", [{"PYTHONPATH": "x"}, {"PSUTIL_DEBUG": ""}, {"BIG": "x" * MAX_REQUEST}]
)
def test_an_environment_that_a_fork_cannot_take_on_gets_a_real_start(inv, env):
    assert not json.loads(inv("describe", "x", env=env, code=7).stdout)["forked"]
