"""The stacks that a time-out records, from a real gdb."""

import shutil
from pathlib import Path

import pytest

from fabci.execution.host import LocalHost
from fabci.execution.signals import Signals
from fabci.execution.supervisor import Supervisor
from fabci.model import values
from fabci.model.secrets import Secrets
from tests.lab.workspace import lacking, require

SLOW = pytest.mark.slow


def stacks(ws):
    return [output.get("backtrace", "") for output in ws.only_case()["outputs"]]


def test_every_side_child_and_thread_is_shown(anywhere, steps, pair):
    server, client = (
        steps("thread", "serve", "{port}", "hang"),
        steps("child", "call", "{port}", "hang"),
    )
    printed = anywhere.run(*pair(server, client), "--timeout", "5", code=1).stdout
    of_server, of_client = stacks(anywhere)
    assert "hang_in_main" in of_server and "hang_in_thread" in of_server
    assert "hang_in_main" in of_client and "hang_in_child" in of_client
    assert "hang_in_child" not in of_server and "hang_in_thread" in printed
    assert anywhere.only_case()["reason"].startswith("timed out after 5 s waiting for server")
    assert len(list(anywhere.path.glob("fabci-out/logs/*/*.stacks"))) == 2


@SLOW
@pytest.mark.parametrize(
    ("server", "limit"),
    [(["hang"], "--timeout"), (["serve", "{port}", "hang"], "--linger")],
    ids=["never ready", "lingers"],
)
def test_the_other_limits_give_stacks_too(ws, steps, pair, server, limit):
    ws.run(*pair(steps(*server), steps("call", "{port}")), limit, "3", code=1)
    assert "hang_in_main" in stacks(ws)[0] and not any(stacks(ws)[1:])


@SLOW
@pytest.mark.parametrize("tool", ["strace -f -o /dev/null", "valgrind -q"])
def test_a_program_that_gdb_cannot_simply_attach_to(anywhere, steps, tool):
    require(tool.split()[0])
    if "strace" in tool and Path("/proc/sys/kernel/core_pattern").read_text()[0] in "|@":
        lacking("core files")
    command = steps("thread", "hang")
    tool = f"env --ignore-signal=QUIT {tool}"  # as after `&` in a script
    anywhere.run(
        "run-loopback-app", "--command", command, "--wrapper", tool, "--timeout", "6", code=1
    )
    assert "hang_in_main" in stacks(anywhere)[0] and "hang_in_thread" in stacks(anywhere)[0]
    assert anywhere.only_case()["reason"].partition(";")[0].startswith("timed out after 6 s")
    assert not list(anywhere.path.glob("*core*"))


@SLOW
def test_the_commands_that_a_launcher_starts_on_other_hosts(ws, steps, two_hosts):
    ws.env |= two_hosts.env
    launcher = f"{{ssh}} h2 {steps('hang')}"
    ws.run("run-loopback-app", "--hosts", "h1,h2", "--command", launcher, "--timeout", "4", code=1)
    remote = ws.only_case()["outputs"][-1]
    assert remote["role"] == "remote command on h2" and "hang_in_main" in remote["backtrace"]
    assert "hang_in_main" in ws.log(remote)


def test_without_gdb_the_kernel_says_where_each_thread_waits(ws, steps):
    (tools := ws.tmp / "bin").mkdir()
    for name in ("sh", "sed", "cat", "tr", "grep", "readlink", "timeout"):
        (tools / name).symlink_to(shutil.which(name))
    command = ["--command", steps("thread", "hang"), "--timeout", "3"]
    ws.run("run-loopback-app", *command, env={"PATH": str(tools)}, code=1)
    assert "gdb is not installed" in stacks(ws)[0] and stacks(ws)[0].count(": state S") == 2


@SLOW
def test_a_step_before_the_tests_has_its_stacks_in_its_log(ws, steps):
    with Supervisor(ws.state, Signals(), Secrets()) as supervisor:
        ended = LocalHost(supervisor, "", [0]).run(
            values.command(steps("hang")), ws.path / "log", 0.5
        )
    assert ended.stopped and "hang_in_main" in (ws.path / "log").read_text()
