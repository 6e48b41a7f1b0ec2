import json
import os
import resource
import select
import shlex
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from tests.lab.hosts import lab, require_lab
from tests.lab.stranger import as_stranger
from tests.lab.workspace import BIN, command_of, eventually

MODES = pytest.mark.parametrize("mode", [(), ("--loopback",)], ids=["default", "loopback"])
ESCAPE = "setsid env -i sleep 600 </dev/null >/dev/null 2>&1 &"


@pytest.fixture(autouse=True)
def _openssh():
    require_lab()


def machine():
    files = {path: path.lstat().st_ctime_ns for path in Path("/etc").rglob("*")}
    mounts = Path("/proc/self/mounts").read_text()
    return files, mounts, sorted(psutil.net_if_addrs()), Path("/run/sshd").exists()


def alive(processes):
    same = [one for one in psutil.process_iter(["status"]) if one in processes]
    return [one for one in same if one.info["status"] != psutil.STATUS_ZOMBIE]


def record(ws):
    return json.loads((ws.state / "labs/default/lab.json").read_text())


def whole_lab(ws):
    root = psutil.Process(record(ws)["pid"])
    return [root, *root.children(recursive=True)]


def files(ws):
    return [*ws.state.glob("labs/*"), *ws.state.glob("ledgers/*")]


@MODES
def test_a_lab_from_up_to_down(tmp_path, mode):
    (spaced := tmp_path / "a b").mkdir()
    before = machine()
    with lab(spaced, 3, "--slurm", *mode) as hosts:
        assert hosts.names == ["h1", "h2", "h3"] and not hosts.processes()
        onward = shlex.join(["ssh", "-F", str(hosts.config), "h2", "echo $SSH_CONNECTION"])
        assert hosts.ssh("h1", onward).stdout.split()[2] == hosts.address("h2")

        assert hosts.run("sinfo", "-ho", "%P %N").stdout == "a* h[1-2]\nb h[2-3]\n"
        for mpi, rank in (("pmi2", "PMI_RANK"), ("pmix", "PMIX_RANK")):
            ranks = hosts.run("srun", "-N2", f"--mpi={mpi}", "printenv", rank)
            assert sorted(ranks.stdout.split()) == ["0", "1"], ranks.stderr
        job = "srun printenv SLURMD_NODENAME | sort >nodes.new; mv nodes.new nodes; sleep 600"
        assert hosts.run("sbatch", "-pb", "-N2", "--wrap", job).returncode == 0
        eventually((nodes := hosts.workspace.path / "nodes").exists)
        assert nodes.read_text() == "h2\nh3\n"
        assert hosts.ssh("h1", f"squeue -ho %T; {ESCAPE}").stdout == "RUNNING\n"

        eventually(lambda: [command_of(one)[:1] for one in hosts.processes()].count(["sleep"]) == 2)
        assert machine() == before
        everything, run = whole_lab(hosts.workspace), record(hosts.workspace)["run"]
    assert not alive(everything) and not files(hosts.workspace)
    assert not list(Path("/tmp").glob(f"*{run}*"))
    assert machine() == before


def test_hosts_in_namespaces_share_only_files(tmp_path):
    (tmp_path / "secret").touch()
    with lab(tmp_path, 2, "--private", tmp_path) as hosts:  # which holds the lab's own files
        facts = "hostname; ls /sys/class/net; getent hosts h2; ip route show default; ulimit -Hc"
        hard = resource.getrlimit(resource.RLIMIT_CORE)[1]
        *seen, limit = hosts.ssh("h1", facts).stdout.split()
        assert " ".join(seen) == "h1 eth0 lo 198.18.0.2 h2 default via 198.18.0.254 dev eth0"
        assert (limit == "unlimited") == (hard == resource.RLIM_INFINITY)
        assert (limit == "0") == (hard == 0)

        marks = shlex.join(f"{where}/fabci-mark" for where in (tmp_path, "/dev/shm", "/run"))
        assert hosts.ssh("h1", f"touch {marks}; (true &); {ESCAPE}").returncode == 0
        assert not hosts.ssh("h2", f"ls {marks} {tmp_path}/secret; pgrep sleep").stdout
        assert not (tmp_path / "fabci-mark").exists()
        assert "Z" not in hosts.ssh("h1", "ps -eo state=").stdout


@MODES
def test_a_cut_host_is_silent_until_it_is_mended(tmp_path, mode):
    with lab(tmp_path, 2, *mode) as hosts:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen(["ssh", "-F", hosts.config, "h2", "echo; cat"], **pipes) as session:
            assert session.stdout.readline() == b"\n"
            hosts.cut("h2")
            session.stdin.write(b"held up\n")
            assert "timed out" in hosts.ssh("h2", "true", "-oConnectTimeout=1").stderr
            assert hosts.ssh("h1", "true").returncode == 0
            assert not select.select([session.stdout], [], [], 0)[0]
            hosts.mend("h2")
            assert session.stdout.readline() == b"held up\n"
        # The first of these leaves lab.down a host that is cut.
        failed = hosts.workspace.run("lab.cut", "h1", "lab.mend", "h3", code=2)
        assert 'unknown host "h3"' in failed.stderr


def test_up_again_prints_the_same_lines_unless_the_shape_differs(ws):
    flags = ["--count", "1", "--sshd-option", "ForceCommand echo 'forced; $HOME'"]
    try:
        both = [ws.start("lab.up", *flags) for _ in range(2)]
        config = ws.state / "labs/default/ssh_config"
        lines = f"export FABCI_SSH_CONFIG={config}\nexport FABCI_HOSTS=h1\n"
        assert [ws.finish(one).stdout for one in both] == [lines, lines]
        assert "already up, with --count 1" in ws.run("lab.up", code=2).stderr
        assert "kept until" in ws.run("cleanup").stdout
        ws.run("lab.up", "--name", "other", "lab.down", "--name", "other")
        said = subprocess.check_output(["ssh", "-nF", config, "h1", "true"], text=True)
        assert said.endswith("forced; $HOME\n")
    finally:
        ws.run("lab.down")
    assert 'there is no lab "default"' in ws.run("lab.down").stderr
    assert not files(ws)


def test_a_lab_ends_at_its_expiry_and_cleanup_removes_its_files(ws):
    ws.run("lab.up", "--loopback", "--count", "1", "--lifetime", "8s")
    everything = whole_lab(ws)
    eventually(lambda: not alive(everything))
    assert time.time() >= record(ws)["expires"]
    assert "removed directory" in ws.run("cleanup").stdout
    assert not files(ws)


def test_cleanup_ends_an_expired_lab_that_did_not_end_itself(ws):
    ws.run("lab.up", "--count", "1", "--lifetime", "5m")
    everything, ledger = whole_lab(ws), ws.state / "ledgers/lab-default.json"
    ledger.write_text(json.dumps({**json.loads(ledger.read_text()), "kept_until": time.time()}))
    ws.run("cleanup")
    assert not alive(everything) and not files(ws)


def test_cleanup_reads_a_version_1_ledger(ws):
    (left := ws.path / "left").mkdir()
    (ws.state / "ledgers").mkdir(parents=True)
    lease = {"host": os.uname().nodename, "boot": "", "pid_namespace": "", "pid": 1, "started": 0}
    resources = [{"type": "directory", "path": str(left)}]
    old = {"version": 1, "run": "old", "lease": lease, "resources": resources}
    (ws.state / "ledgers/old.json").write_text(json.dumps(old))
    ws.run("cleanup")
    assert not left.exists()


def stand_in_sshd(ws, code):
    sshd = ws.write("bin/sshd", f"#!/bin/sh\n{code}\n", 0o755)
    return {"PATH": f"{sshd.parent}:{os.environ['PATH']}"}


@pytest.mark.parametrize(
    ("number", "mode"),
    [(signal.SIGKILL, ()), (signal.SIGKILL, ("--loopback",)), (signal.SIGINT, ())],
)
def test_an_up_that_is_ended_half_way_leaves_nothing(ws, number, mode):
    started = ws.path / "started"
    up = ws.start("lab.up", *mode, env=stand_in_sshd(ws, f"touch {started}; exec sleep 600"))
    eventually(started.exists)
    up.send_signal(number)
    assert not ws.finish(up, code=-number if number == signal.SIGKILL else 128 + number).stdout
    eventually(lambda: not ws.processes())
    if number == signal.SIGKILL:
        ws.run("cleanup")
    assert not files(ws)


def test_an_up_that_fails_says_why_and_leaves_nothing(ws):
    failed = ws.run("lab.up", env=stand_in_sshd(ws, "echo out of order; exit 1"), code=65)
    assert "sshd ended\n    out of order" in failed.stderr
    assert not failed.stdout and not files(ws)


def test_another_user_than_root_gets_hosts_on_loopback(ws):
    require_lab("--slurm")
    fabci = shlex.quote(str(BIN / "fabci"))
    script = f"""
        trap "{fabci} lab.down" EXIT
        eval "$({fabci} lab.up --slurm --count 1)"
        id -u; ssh -F "$FABCI_SSH_CONFIG" h1 'id -u; {ESCAPE}'; srun id -u
    """
    home = ws.path.parent
    result = ws.run("-ec", script, program="/bin/sh", within=as_stranger(home), env={"HOME": home})
    assert "namespaces need root, so the hosts are on loopback" in result.stderr
    uid, *others = result.stdout.split()
    assert uid != "0" and others == [uid, uid] and not files(ws)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lab.up", "--count", "0"], "--count: a lab has 1 to 64 hosts"),
        (["lab.down", "--name", ".."], '--name: ".." is not a name'),
        (["lab.up", "--private", "nowhere"], '"nowhere" is not a directory'),
        (["lab.up", "--private", "/"], "the hosts need /bin"),
        (["lab.up", "--loopback", "--private", "."], "--private needs namespaces"),
        (["lab.up", "--sshd-option", "MaxSesions 2"], "Bad configuration option: MaxSesions"),
        (["lab.up", "--sshd-option", "Port 22"], "the lab sets Port itself"),
        (["lab.cut", "h1"], 'lab "default" is not up'),
    ],
)
def test_bad_usage_starts_nothing(ws, arguments, message):
    assert message in ws.run(*arguments, code=2).stderr
    assert not ws.state.exists()
