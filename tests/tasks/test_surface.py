import subprocess
import sys

import pytest
from invoke import Collection, Program

from fabci import tasks
from fabci.config.plugins import load_shipped_tables, setting_types

TASKS = {name: tasks.namespace[name] for name in tasks.namespace.task_names}


@pytest.mark.parametrize("name", TASKS)
def test_every_flag_has_help_and_a_real_setting(capsys, monkeypatch, name):
    load_shipped_tables()
    monkeypatch.setattr(sys, "argv", ["fabci", "task", "--help"])
    Program(namespace=Collection(task=TASKS[name])).run(exit=False)
    shown = " ".join(capsys.readouterr().out.split())
    for flag in TASKS[name].flags.values():
        assert flag.option in shown and flag.help.endswith(".")
        assert flag.setting is None or flag.setting in setting_types()


def test_listing_tasks_imports_nothing_heavy():
    code = "import sys, fabci.tasks; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"boto3", "msgspec", "nox", "psutil", "rich", "sh"} & set(loaded)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["biuld"], 'unknown task "biuld". Did you mean "build"?'),
        (["build", "--mdoe", "dbg"], 'unknown flag "--mdoe". Did you mean "--mode"?'),
        (["build", "--mode", "debug"], '--mode: unknown mode "debug". Did you mean "dbg"?'),
        (["build", "--jobs", "two"], '--jobs: "two" is not a whole number'),
        (["build", "--mode", "reg", "--mode", "dbg"], "--mode is given twice"),
        (["build", "--mode=reg", "--mode=dbg"], "--mode is given twice"),
        (["build", "--dry-run=no"], "--dry-run takes no value"),
        (["build", "--", "--mode", "dbg"], 'the words after "--" would be ignored'),
        (["build", "--mode"], "--mode needs a value"),
        (["run-multinode", "-z", "ring", "--pattern", "ring"], "--pattern is given twice"),
        (["run-multinode", "--pattern=ring", "-z", "gather"], "--pattern is given twice"),
        (["run-gtest", "--env", "A=1", "A_TOKEN=hunter22"], 'unknown task "A_TOKEN=...".'),
        (["build", "--source", "http://[bad"], "--source:"),
        (["run-fabtests", "--suite", "quik"], 'Did you mean "quick"?'),
        (["build", "--config", "none.toml"], "cannot read none.toml"),
        (["build", "--enable", "udp", "--disable", "udp"], "both enabled and disabled"),
        (["run-fabtests", "--env", "NOVALUE"], "--env: a variable must be written NAME=VALUE"),
        (["run-client-server-app", "--server", "true"], "--client is required"),
        (["run-loopback-app", "--command", "true", "--timeout", "-1"], "--timeout:"),
    ],
)
def test_bad_usage_exits_2_before_anything_starts(ws, arguments, message):
    assert message in ws.run(*arguments, code=2).stderr
    assert not (ws.path / "fabci-out").exists() and not ws.cache.exists()


def test_a_users_task_can_call_fabcis(ws):
    ws.write(
        "tasks.py",
        "from invoke import task\nfrom fabci.tasks import namespace, run_loopback_app\n"
        "@task\ndef mine(c):\n"
        "    run_loopback_app(c, command='printenv A', env={'A': 1}, name='a', out='o')\n"
        "    run_loopback_app(c, command='false', name='b')\n"
        "    print('not reached')\n"
        "namespace.add_task(mine)\n",
    )
    assert "not reached" not in ws.run("mine", program="inv", code=1).stdout
    assert ws.outcomes(out="o") == {"a": "passed", "b": "failed"}
