"""The public interface of the release. Additions pass; removals and changes fail."""

import json
import signal
from pathlib import Path

import pytest

from tests.lab.projects import stand_in_libfabric
from tests.lab.workspace import ROOT, eventually
from tests.release import surface

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "interface.json").read_text())
DOCUMENTED_EXAMPLE = """
from invoke import task

from fabci.sessions import register  # in noxfile.py: register()
from fabci.tasks import build, namespace, run_fabtests


@task
def smoke(c):
    build(c, mode="dbg", out="smoke")
    run_fabtests(c, provider="udp", suite="unit")


namespace.add_task(smoke)
"""


def lost(part, present):
    """What the release had in that part of its interface, and `present` lacks."""
    released = RELEASED[part]
    names = [name for name in released if name not in present]
    return names + [
        f"{name}: {fact}"
        for name in released
        if name in present
        for fact in released[name]
        if fact not in present[name]
    ]


def positional_flags(tasks):
    return {name: [f for f in tasks[name] if ": positional" in f] for name in RELEASED["tasks"]}


def test_every_task_keeps_its_flags():
    present = surface.tasks()
    assert lost("tasks", present) == []
    # A positional flag is required, so a new one would break existing command lines.
    assert positional_flags(present) == positional_flags(RELEASED["tasks"])


def test_every_setting_keeps_its_type_default_and_variables():
    """The reference is generated from the code, and the manual's tests keep it current."""
    present = surface.settings((ROOT / "docs/settings-reference.md").read_text())
    # history.most_cases is a limit that was raised, which only records more. The defaults for EC2
    # have moved to systems that AWS still supports, and the old labels keep their meaning.
    # The choice of schedulers has become open, since plug-ins add to it.
    choices = ("choice: local", "choice: pbs", "choice: slurm", "type: choice")
    assert lost("settings", present) == [
        '[ec2] label: default: "alinux"',
        '[ec2_matrix] labels: default: ["alinux", "rhel", "ubuntu"]',
        "[history] most_cases: default: 50000",
        *(f"[pipeline] scheduler: {choice}" for choice in choices),
    ]
    assert "default: 250000" in present["[history] most_cases"]
    old_tables = {key.rpartition(" ")[0] for key in RELEASED["settings"]}
    added = present.keys() - RELEASED["settings"].keys()
    required = [key for key in added if "default: required" in present[key]]
    assert [key for key in required if key.rpartition(" ")[0] in old_tables] == []


def test_python_names_are_still_exported():
    assert lost("exports", surface.exports()) == []


@pytest.mark.parametrize(
    ("part", "settings"),
    [("default sessions", "/dev/null"), ("matrix sessions", HERE / "samples/project/matrix.toml")],
    ids=["default", "matrix"],
)
def test_nox_sessions_keep_their_names_and_tags(ws, part, settings):
    everything = ("-l", "--json", "-k", "fabtests or ucx or ec2 or job")
    listing = ws.run(*everything, program="nox", env={"FABCI_CONFIG": str(settings)}).stdout
    assert lost(part, {one["session"]: one["tags"] for one in json.loads(listing)}) == []


def test_the_documented_python_example_works(ws):
    ws.write("tasks.py", DOCUMENTED_EXAMPLE)
    env = {"FABCI_SOURCE": str(stand_in_libfabric(ws)), "FABCI_FABTESTS_JOBS": "2"}
    ws.run("smoke", program="inv", env=env)
    outcomes = ws.outcomes("fabtests(gcc-dbg-udp", "smoke")
    assert outcomes == {"fi_first": "passed", "fi_second": "passed"}


@pytest.mark.parametrize(
    ("command", "code", "outcome"), [("true", 0, "passed"), ("false", 1, "failed")]
)
def test_a_pass_exits_0_and_a_failure_1(ws, call, command, code, outcome):
    call("run-loopback-app", command=command, name="app", code=code)
    assert ws.outcomes() == {"app": outcome}
    call("exit-status", code=code)


def test_bad_usage_and_bad_settings_exit_2(ws, call):
    assert "--no-such-flag" in ws.run("build", "--no-such-flag", code=2).stderr
    ws.write("fabci.toml", "no_such_key = 1\n")
    assert "no_such_key" in call("build", code=2).text


def test_the_infrastructure_exits_65_unless_a_test_failed_too(call, restore):
    assert "no-such-cc" in call("build", compiler="./no-such-cc", code=65).text
    call("exit-status", code=65)
    call("run-loopback-app", command="false", code=1)
    call("exit-status", code=1)


def test_a_signal_exits_128_plus_its_number(ws, restore):
    arguments = ("run-loopback-app", "--command", "./step app", "--name", "app")
    process = ws.start(*arguments, env={"SAMPLE_HANGS": "app"})
    eventually((ws.path / "hanging").exists)
    process.send_signal(signal.SIGTERM)
    ws.finish(process, code=128 + signal.SIGTERM)
    assert ws.outcomes()["app"] == "error"
