import os
import resource
import socket
import subprocess
from pathlib import Path

import pytest

from fabci.execution.locks import reserve_port
from fabci.model.errors import InfrastructureError
from tests.lab.workspace import lacking, peer, require


def pair(server="0", client="0", protocol="tcp", delay="0"):
    return [
        "run-client-server-app",
        *("--server", peer("serve", protocol, "{port}", server, delay)),
        *("--client", peer("call", protocol, "{port}", client)),
    ]


def commands(server, client, *flags):
    return ["run-client-server-app", "--server", server, "--client", client, *flags]


@pytest.mark.parametrize("protocol", ["tcp", "udp"])
def test_the_client_waits_for_a_slow_server_whose_one_accept_is_not_used_up(ws, protocol):
    ws.run(*pair(protocol=protocol, delay="0.5"), "--timeout", "20")
    server, client = ws.only_case()["outputs"]
    assert ws.log(server).split()[-1] == ws.log(client).split()[-1]


def test_the_socket_may_belong_to_a_child_of_the_server(ws):
    ws.write("wrap", f"#!/bin/sh\n{peer('serve', 'tcp')} $1\nexit $?\n", 0o755)
    ws.run(*commands("./wrap {port}", peer("call", "tcp", "{port}")))
    assert ws.only_case()["outcome"] == "passed"


def test_someone_elses_socket_is_not_the_servers(ws):
    with socket.create_server(("127.0.0.1", 0)) as other:
        ready = f"port:{other.getsockname()[1]}"
        ws.run(*commands("sleep 60", "touch ran", "--ready", ready, "--timeout", "0.5"), code=1)
    assert "server was not ready" in ws.only_case()["reason"]
    assert not (ws.path / "ran").exists()


@pytest.mark.parametrize("ready", ["log:^up on \\d+$", "file:flag", "delay:2s"])
def test_other_signs_of_readiness(ws, ready):
    ws.write("flag", "left by an earlier run")
    server = "sh -c 'echo starting; sleep 0.3; touch started flag; echo up on 7; sleep 60'"
    ws.run(*commands(server, "test -e started", "--ready", ready, "--stop-server"))
    assert ws.only_case()["outputs"][0]["status"] == "stopped by fabci (SIGTERM)"


@pytest.mark.parametrize("code", [0, 4])
def test_a_server_that_dies_before_it_is_ready(ws, code):
    ws.run(*commands(f"sh -c 'echo no device; exit {code}'", "touch ran"), code=1)
    case = ws.only_case()
    assert case["reason"] == f"server ended with exit {code} before it was ready"
    assert case["outputs"][0]["excerpt"] == "no device"
    assert not (ws.path / "ran").exists()


@pytest.mark.parametrize(
    ("server", "client", "flags", "reason"),
    [
        ("3", "0", [], "server ended with exit 3"),
        ("0", "5", [], "client ended with exit 5"),
        ("hang", "5", [], "client ended with exit 5"),
        ("3", "hang", [], "server ended with exit 3"),
        ("hang", "0", ["--linger", "0.3"], "server was still running"),
        ("0", "hang", ["--timeout", "2"], "timed out after 2 s waiting for client"),
        ("0", "hang", ["--timeout", "2", "--expect-client", "SIGTERM"], "timed out"),
        ("0", "0", ["--expect-server", "SIGKILL"], "exit 0, expected SIGKILL"),
        ("SIGKILL", "SIGUSR1", ["--expect-server", "KILL", "--expect-client", "any"], "SIGUSR1"),
        ("SIGKILL", "7", ["--expect-server", "SIGKILL", "--expect-client", "any"], None),
        ("3", "4", ["--expect-server", "0,3", "--expect-client", "4"], None),
        ("hang", "0", ["--stop-server"], None),
        ("hang", "0", ["--stop-server", "--expect-server", "0"], "(SIGTERM), expected exit 0"),
        ("hang", "1", ["--stop-server"], "client ended with exit 1"),
    ],
)
def test_both_sides_are_judged(ws, server, client, flags, reason):
    ws.run(*pair(server, client), *flags, code=1 if reason else 0)
    case = ws.only_case()
    assert case["outcome"] == ("failed" if reason else "passed")
    assert (reason or "") in case.get("reason", "")
    assert len(ws.junit().findall("*/testcase/failure")) == bool(reason)


def test_a_dead_server_is_reaped_while_the_client_runs(ws):
    server = "sh -c 'echo $$ > pid; echo up'"
    client = "sh -c 'while test -e /proc/$(cat pid); do sleep 0.02; done'"
    ws.run(*commands(server, client, "--ready", "log:up", "--timeout", "20"))
    assert ws.only_case()["outcome"] == "passed"


@pytest.mark.parametrize("flags", [[], ["--pin"]])
def test_a_program_that_does_not_exist_is_an_error(ws, flags):
    ws.run("run-loopback-app", "--command", "./nothing", "--expect", "any", *flags, code=1)
    case = ws.only_case()
    assert (case["outcome"], case["reason"][:20]) == ("error", "cannot run ./nothing")


def test_pinning(ws):
    first, last = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
    show = "grep Cpus_allowed_list /proc/self/status"
    ws.run(*commands(show, show, "--ready", "log:Cpus", "--pin", "--client-cpus", last))
    assert [int(ws.log(o).split()[1]) for o in ws.only_case()["outputs"]] == [first, last]
    result = ws.run("run-loopback-app", "--command", "true", "--cpus", "60000", code=2)
    assert "CPU 60000" in result.stderr


@pytest.mark.parametrize("command", ["./crash", "sh -c './crash; exit 1'"])
def test_a_crash_comes_with_its_backtrace(ws, command):
    require("gdb", "gcc")
    piped = Path("/proc/sys/kernel/core_pattern").read_text().startswith(("|", "@"))
    if piped or not resource.getrlimit(resource.RLIMIT_CORE)[1]:
        lacking("core files")
    ws.write(
        "crash.c", "void doomed(void) { *(volatile int *)0 = 1; }\nint main(void) { doomed(); }"
    )
    subprocess.run(["gcc", "-g", "-o", "crash", "crash.c"], cwd=ws.path, check=True)
    bystander = ws.write("core.c", "not a core")
    ws.run("run-loopback-app", "--command", command, code=1)
    assert "doomed () at crash.c:1" in ws.junit().find("*/testcase/failure").text
    assert list(ws.path.glob("core*")) == [bystander]


def test_separate_runs_never_share_a_port(ws):
    # All six are held at once, in a range that has no room for luck, before any is bound.
    script = "touch at.$1; until [ $(ls at.* | wc -l) = 6 ]; do sleep 0.05; done"
    ws.write("hold", f"#!/bin/sh\n{script}\n", 0o755)
    arguments = ["run-loopback-app", "--command", "./hold {port}", "--timeout", "60"]
    for run in [ws.start(*arguments, env={"FABCI_PORTS": "19300-19307"}) for _ in range(6)]:
        ws.finish(run)
    assert len(ws.suites()) == 6


def test_a_port_in_use_is_passed_over():
    with reserve_port(range(19400, 19500)) as port:
        pass
    with socket.socket(type=socket.SOCK_DGRAM) as taken:
        taken.bind(("127.0.0.1", port))
        with pytest.raises(InfrastructureError, match="no free port"), reserve_port([port]):
            pass


def test_a_dry_run_prints_the_commands_and_touches_nothing(ws):
    result = ws.run(*commands("touch 'a b' {port}", "call {server}", "--dry-run"))
    assert (
        "touch 'a b' '{port}' &\n# wait for a socket on port {port}\ncall 127.0.0.1"
        in result.stdout
    )
    assert sorted(path.name for path in ws.path.iterdir()) == ["noxfile.py", "tasks.py"]


def test_a_crash_does_not_overwrite_a_file_named_core(ws):
    mine = ws.write("core", "mine")
    ws.run("run-loopback-app", "--command", "sh -c 'kill -SEGV $$'", code=1)
    assert mine.read_text() == "mine"
