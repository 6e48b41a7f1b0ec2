"""`make run-rdma` and `make matrix-rdma` remove their lab, and pass only if all of it went well."""

import os
import signal
import subprocess

import pytest

from tests.lab.workspace import ROOT, eventually

# Stands in for inv and nox. It notes each call, and runs the shell code in a variable for it.
# Like fabci, it reacts to signals that its parent ignores.
PROGRAM = """#!/usr/bin/env -S --default-signal sh
echo "$1 $FABCI_HOSTS" >>"$HERE/calls"
case "${0##*/} $*" in
*lab.up*) echo "export FABCI_HOSTS=h1,h2"; eval "$UP" ;;
*lab.down*) eval "$DOWN"; touch "$HERE/removed" ;;
*run-fabtests* | nox*) eval "$RUN" ;;
esac
"""
WAIT = 'touch "$HERE/waiting"; read -r line'


@pytest.fixture
def make(ws):
    for name in ("inv", "nox"):
        ws.write(f"venv/bin/{name}", PROGRAM, 0o755)
    venv = ws.path / "venv"
    # nohup, or `&` in a script, would have make ignore these signals.
    argv = ["env", "--default-signal=INT,QUIT,HUP", "make", "-C", ROOT]
    argv += [f"VENV={venv}", "-o", "packages-rdma", "-o", f"{venv}/.run"]

    def start(*arguments, **code):
        env = {**ws.env, "HERE": str(ws.path), **code}
        return subprocess.Popen(
            [*argv, *arguments], env=env, stdin=subprocess.PIPE, start_new_session=True
        )

    return start


@pytest.mark.parametrize("target", ["run-rdma", "matrix-rdma"])
@pytest.mark.parametrize("failing", [None, "UP", "RUN", "DOWN"])
def test_any_step_that_fails_fails_the_target(ws, make, target, failing):
    with make(target, **({failing: "exit 1"} if failing else {})) as process:
        assert bool(process.wait()) == bool(failing)
    calls = (ws.path / "calls").read_text().splitlines()
    assert calls[-1].startswith("lab.down") and ("new-report h1,h2" in calls) == (failing != "UP")


@pytest.mark.parametrize("step", ["RUN", "DOWN"])
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"])
def test_no_signal_leaves_the_lab_up(ws, make, step, name):
    with make("run-rdma", **{step: f"ulimit -c 0; {WAIT}"}) as process:
        eventually((ws.path / "waiting").exists)
        os.killpg(process.pid, signal.Signals[name])
    assert process.returncode
    eventually((ws.path / "removed").exists, limit=30)


@pytest.mark.parametrize("target", ["run-rdma", "matrix-rdma"])
def test_a_dry_run_of_make_starts_no_lab(ws, make, target):
    with make("-n", target) as process:
        assert process.wait() == 0
    assert not (ws.path / "calls").exists()
