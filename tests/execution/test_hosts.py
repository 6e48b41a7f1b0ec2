"""Commands on real sshds."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

from tests.lab.hosts import lab
from tests.lab.projects import stand_in_fabtests
from tests.lab.workspace import eventually, lacking

CALL = "import socket, sys; socket.create_connection(sys.argv[1:]).send(b'hello')"
LISTEN = "import socket, sys; print(socket.create_server(('', int(sys.argv[1]))).accept()[1][0])"


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with lab(tmp_path_factory.mktemp("hosts")) as up:
        yield up


@pytest.fixture
def remote(ws, hosts):
    """A workspace that reaches the lab, and must leave nothing on it."""
    ws.env |= hosts.env
    yield ws
    eventually(lambda: not hosts.processes())


def python(code, *arguments):
    return shlex.join([sys.executable, "-SIc", code, *arguments])


def shell(code):
    return shlex.join(["sh", "-c", code])


def sleepers(hosts):
    found = []
    for process in hosts.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * (process.cmdline()[-2:] == ["sleep", "600"])
    return found


def test_opening_dev_stderr_on_a_host_keeps_the_log(remote):
    command = shell("echo 1; echo 2 >/dev/stderr; echo 3 >/dev/stdout; echo 4")
    remote.run("run-loopback-app", "--hosts", "h1", "--command", command)
    assert remote.log(remote.only_case()["outputs"][0]).split() == ["1", "2", "3", "4"]


def test_a_client_meets_its_server_on_another_host(remote, hosts):
    remote.write("nodes", "h1 slots=2\nh2\n")
    slow_server = python(f"import time; time.sleep(0.5); {LISTEN}", "{port}")
    pair = ["--server", slow_server, "--client", python(CALL, "{server}", "{port}")]
    remote.run("run-client-server-app", "--hosts", "nodes", *pair)
    server, client = remote.only_case()["outputs"]
    assert (server["role"], client["role"]) == ("server on h1", "client on h2")
    assert hosts.address("h1") in client["command"]
    if hosts.in_namespaces:
        assert remote.log(server).strip() == hosts.address("h2")


@pytest.mark.parametrize("ready", ["log:^up$", "file:sign", "socket"])
def test_signs_of_readiness_are_seen_on_the_host(remote, ready):
    bound = python(
        "import socket, time; s = socket.socket(type=2); s.bind(('', 0)); time.sleep(600)"
    )
    server = shell(f"sleep 0.3; touch first sign; echo up; exec {bound}")
    pair = ["--server", server, "--client", "test -e first", "--stop-server"]
    remote.run("run-client-server-app", "--hosts", "h[1-2]", "--ready", ready, *pair)


def test_arguments_and_variables_arrive_byte_for_byte(remote):
    odd = ["tcp;ofi_rxm", "", "a  b", "'\"\\$(x)`y`*~!#", "two\nlines\n", "-n", "é\udc81\udcff"]
    words = "*sys.argv[1:], os.environ['ODD'], os.environ['FI_X']"
    code = f"import os, sys; print([os.fsencode(word) for word in ({words})])"
    flags = ["--command", python(code, *odd), "--env", f"ODD={''.join(odd)}"]
    flags += ["--env", "IFS=1", "--env", "_setsid=true", "--env", "_token=x"]
    remote.run("run-loopback-app", "--hosts", "h1", *flags, env={"FI_X": "a;b"})
    expected = [os.fsencode(word) for word in (*odd, "".join(odd), "a;b")]
    assert remote.log(remote.only_case()["outputs"][0]).strip() == str(expected)


@pytest.mark.parametrize(
    ("code", "status"),
    [("exit 255", "exit 255"), ("exit 137", "exit 137"), ("kill -KILL 0", "SIGKILL")],
)
def test_a_commands_own_ending_is_a_failure_and_no_fault_of_the_host(remote, code, status):
    remote.run("run-loopback-app", "--hosts", "h1", "--command", shell(code), code=1)
    assert remote.only_case()["reason"] == f"app on h1 ended with {status}"


def test_a_crash_has_a_backtrace_and_leaves_no_core(remote):
    remote.run("run-loopback-app", "--hosts", "h1", "--command", shell("kill -SEGV $$"), code=1)
    trace = remote.only_case()["outputs"][0]["backtrace"]
    assert "#0 " in trace or "no core file on h1" in trace
    assert not list(remote.path.glob("core*"))


def test_a_missing_program_names_the_host(remote):
    remote.run("run-loopback-app", "--hosts", "h2", "--command", "no-such-program", code=1)
    assert (
        remote.only_case()["reason"] == "cannot run no-such-program on h2: No such executable file"
    )


def test_a_secret_reaches_no_log_and_no_argument_list(remote):
    arguments = "cat /proc/[0-9]*/cmdline 2>/dev/null"  # some processes end before they are read
    code = f'echo "$API_TOKEN"; {arguments} | grep -ac "$(echo s3cr)[e]t"; true'
    done = remote.run(
        *("run-loopback-app", "--hosts", "h1", "--command", shell(code)),
        env={"FI_API_TOKEN": "x", "API_TOKEN": "s3cret-value", "FABCI_SSH_FORWARD": "API_*"},
    )
    assert remote.log(remote.only_case()["outputs"][0]).split() == ["*" * 12, "0"]
    assert "s3cret-value" not in done.text


def test_a_command_that_prints_without_end_is_ended_on_its_host(remote):
    flood = ["--hosts", "h1", "--command", shell("trap 'exit 0' TERM; yes & wait")]
    remote.run("run-loopback-app", *flood, env={"FABCI_MAX_LOG": "1M"}, code=1)
    assert remote.only_case()["reason"].endswith("ended with too much output")
    assert len(remote.log(remote.only_case()["outputs"][0])) < 1 << 20


def test_an_unreachable_host_is_65_and_named(remote, hosts):
    config = f"Host gone\n  ProxyCommand false\nHost *\n{hosts.config.read_text()}"
    env = {"FABCI_SSH_CONFIG": str(remote.write("config", config))}
    remote.run("run-loopback-app", "--hosts", "h1,gone", "--command", "true", env=env, code=65)
    assert "cannot reach the host gone: " in remote.only_case()["reason"]
    remote.run(
        "test-ssh", "--hosts", "gone,h1,h2", "--timeout", "1", "--out", "o", env=env, code=65
    )
    assert remote.outcomes(out="o") == {"gone": "error", "h1": "passed", "h2": "passed"}


def test_test_ssh_waits_for_a_host_that_comes_up_late(remote, hosts):
    hosts.cut("h2")
    try:
        waiting = remote.start("test-ssh", "--hosts", "h2,h1", env={"FABCI_SSH_TIMEOUT": "1"})
        eventually(
            lambda: (remote.path / "fabci-out/results.json").exists() and "h1" in remote.cases()
        )
        assert "h2" not in remote.cases()
    finally:
        hosts.mend("h2")
    remote.finish(waiting)
    assert remote.outcomes() == {"h1": "passed", "h2": "passed"}


def test_an_unknown_key_is_refused_at_once_or_trusted_for_this_report(remote, hosts):
    lines = [line for line in hosts.config.read_text().splitlines() if "KnownHosts" not in line]
    config = "\n".join(["UserKnownHostsFile /dev/null", *lines, ""])
    env = {"FABCI_SSH_CONFIG": str(remote.write("config", config))}
    assert "Host key" in remote.run("test-ssh", "--hosts", "h1", env=env, code=65).text
    remote.run("test-ssh", "--hosts", "h1", "--trust-new", env=env)
    assert "ssh-ed25519" in (remote.path / "fabci-out/known_hosts").read_text()


@pytest.mark.parametrize("ending", ["timeout", signal.SIGINT, signal.SIGKILL])
def test_remote_processes_end_and_their_namesake_survives(remote, hosts, ending):
    stranger = subprocess.Popen(
        ["ssh", "-tt", "-F", hosts.config, "h1", "exec sleep 600"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
    )
    try:
        (namesake,) = eventually(lambda: sleepers(hosts))
        family = shell("(setsid sleep 600 &); (env -i sleep 600 &); trap '' HUP; sleep 600")
        flags = [
            "--hosts",
            "h1",
            "--command",
            family,
            "--timeout",
            "2" if ending == "timeout" else "60",
        ]
        running = remote.start("run-loopback-app", *flags)
        eventually(lambda: len(sleepers(hosts)) == 4)
        if ending != "timeout":
            running.send_signal(ending)
        remote.finish(running, {"timeout": 1, signal.SIGINT: 130, signal.SIGKILL: -9}[ending])
        if ending == signal.SIGKILL:
            eventually(lambda: not remote.leftovers())
        assert sleepers(hosts) == [namesake]
    finally:
        stranger.kill()
        stranger.wait()


def test_a_host_cut_off_is_65_keeps_earlier_results_and_ends_its_own_processes(remote, hosts):
    if not hosts.in_namespaces:
        lacking("network namespaces")
    side = 'case "$*" in *-B*) exec {} ;; esac; '.format(
        python(LISTEN, "PORT").replace("PORT", '"$6"')
    )
    meet = python(CALL, "HOST", "PORT").replace("HOST", '"$7"').replace("PORT", '"$6"')
    tests = {"fi_first": side + meet, "fi_second": f"{side}exec sleep 600", "fi_third": "exit 1"}
    prefix = stand_in_fabtests(remote, functional=tests)
    flags = ["--prefix", prefix, "--suite", "functional", "--hosts", "h1,h2", "--jobs", "1"]
    running = remote.start("run-fabtests", *flags, env={"FABCI_SSH_TIMEOUT": "2"})
    eventually(lambda: sleepers(hosts))
    hosts.cut("h2")
    try:
        remote.finish(running, 65)
        eventually(lambda: not sleepers(hosts))
        assert "h2" in remote.run("cleanup", code=65).text
    finally:
        hosts.mend("h2")
    cases = remote.cases()
    assert cases["fi_first"]["outcome"] == "passed" and "fi_third" not in cases
    assert cases["fi_second"]["reason"].startswith("lost the host h2: ")
    assert cases["(suite)"]["reason"].endswith("1 never started")
    assert "processes and files on h2" in remote.run("cleanup").text


def test_what_a_login_prints_is_no_part_of_a_commands_output(ws, tmp_path):
    chatty = 'ForceCommand printf ready; printf hello >&2; eval "$SSH_ORIGINAL_COMMAND"'
    with lab(tmp_path, 1, "--sshd-option", chatty) as noisy:
        ws.run("run-loopback-app", "--hosts", "h1", "--command", "{ssh} h1 echo own", env=noisy.env)
    assert ws.log(ws.only_case()["outputs"][0]) == "own\n"


def test_the_path_of_ssh_is_a_program_on_hosts_that_share_no_files(ws, tmp_path):
    """Open MPI's daemons look for it."""
    (scratch := tmp_path / "scratch").mkdir()
    with lab(tmp_path, 2, "--private", scratch) as apart:
        flags = ["--hosts", "h1,h2", "--command", "{ssh} h2 {ssh} h1 true"]
        env = {**apart.env, "FABCI_SSH_SCRATCH": str(scratch)}
        ws.run("run-loopback-app", *flags, env=env, code=1)
    assert "works only on the host where the test started" in ws.log(ws.only_case()["outputs"][0])


def test_more_ranks_than_sshd_takes_sessions_or_logins(ws, tmp_path):
    limits = ["--sshd-option", "MaxSessions 3", "--sshd-option", "MaxStartups 1"]
    listen = python("import socket, time; s = socket.create_server(('', 0)); time.sleep(600)")
    rank = f"""#!/bin/sh
[ "$1" != -h ] || {{ echo Usage:; exit 1; }}
cd {shlex.quote(str(ws.path))}
mkdir first 2>/dev/null && {{ {listen} & }}
mktemp here.XXXXXX >/dev/null
until [ "$(ls here.* | wc -l)" = "$2" ]; do sleep 0.2; done
echo 'starting ring... passed'
"""
    program = ws.write("bin/fi_multinode", rank, 0o755)
    with lab(tmp_path, 1, *limits) as small:
        flags = ["-h", "h1", "-n", "14", "--ci", program.parent, "--timeout", "60"]
        ws.run("run-multinode", *flags, env=small.env)
    assert [one["status"] for one in ws.only_case()["outputs"]] == ["exit 0"] * 14
