"""`lab.up --rdma` itself."""

import os
import shlex
import signal
import socket
import subprocess

import psutil
import pytest

from fabci.lab.guests import has_kvm
from tests.lab.hosts import lab, require_lab
from tests.lab.stranger import as_stranger
from tests.lab.workspace import BIN, Workspace, command_of, eventually
from tests.test_lab import alive, files, machine, whole_lab

SMALL = ("--rdma", "--guest-memory", "512M")


@pytest.fixture(autouse=True)
def _qemu():
    require_lab("--rdma")


@pytest.fixture
def with_image(guests, kept_cache, tmp_path):
    """A workspace without a lab, whose cache holds the guests' image."""
    workspace = Workspace(tmp_path, kept_cache)
    yield workspace
    assert not workspace.leftovers() and not files(workspace)


def pingpong(hosts, server, client):
    """Send a few messages over an RC queue pair."""
    run = "timeout 20 ibv_rc_pingpong -g 1 -n 5"
    listening = "until ss -ltn | grep -q :18515; do sleep 0.1; done"
    script = f"{run} & {listening}; timeout 20 ssh {client} {run} {server} && wait $!"
    return hosts.ssh(server, script, timeout=300)


def qemus(processes):
    return [one for one in processes if "qemu-system" in "".join(command_of(one)[:1])]


@pytest.mark.slow
def test_four_guests_from_up_to_down(tmp_path, kept_cache):
    before = machine()
    with lab(tmp_path, 4, *SMALL, cache=kept_cache) as hosts:
        assert hosts.names == ["h1", "h2", "h3", "h4"]
        for name in hosts.names:
            said = hosts.ssh(name, "hostname; ibv_devinfo").stdout
            assert said.startswith(f"{name}\n") and "rxe0" in said and "PORT_ACTIVE" in said
        assert "5 iters" in pingpong(hosts, "h3", "h4").stdout

        everything = whole_lab(hosts.workspace)
        sockets = [one for process in everything for one in process.net_connections("inet")]
        assert len(qemus(everything)) == 4 and machine() == before
        assert sockets and all(one.laddr.ip.startswith("127.") for one in sockets)
        # QEMU would lead the address of a guest's gateway to this machine's loopback.
        with socket.create_server(("127.0.0.1", 0)) as outside:
            outside.setblocking(False)
            connect = f"timeout 3 bash -c ': </dev/tcp/10.0.2.2/{outside.getsockname()[1]}'"
            assert hosts.ssh("h1", connect).returncode != 0
            with pytest.raises(BlockingIOError):
                outside.accept()
        assert hosts.ssh("h1", "ip route show default").stdout == ""
        assert hosts.ssh("h1", "touch /only-here; ssh h2 test -e /only-here").returncode == 1

        hosts.cut("h2")
        assert hosts.ssh("h2", "true", "-oConnectTimeout=3").returncode == 255
        assert hosts.ssh("h1", "ssh -oConnectTimeout=3 198.19.0.2 true").returncode == 255
        hosts.mend("h2")
        assert "5 iters" in pingpong(hosts, "h2", "h1").stdout
    assert not alive(everything) and not files(hosts.workspace)
    assert machine() == before


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_an_up_that_is_ended_during_the_boot_leaves_nothing(with_image, number):
    up = with_image.start("lab.up", *SMALL)
    eventually(lambda: len(qemus(with_image.processes())) == 2)
    up.send_signal(number)
    with_image.finish(up, code=-number if number == signal.SIGKILL else 128 + number)
    eventually(lambda: not with_image.processes())
    if number == signal.SIGKILL:
        with_image.run("cleanup")


@pytest.mark.slow
def test_cleanup_ends_the_guests_of_a_lab_whose_first_process_was_killed(with_image):
    with_image.run("lab.up", *SMALL, "--count", 1)
    first, *rest = whole_lab(with_image)
    first.kill()
    assert qemus(alive(rest))
    with_image.run("lab.down")
    assert not alive(rest)


@pytest.mark.slow
def test_guests_end_with_their_lifetime(with_image):
    failed = with_image.run("lab.up", *SMALL, "--lifetime", "1s", code=65)
    assert "the lab has expired" in failed.stderr


@pytest.mark.slow
def test_another_user_than_root_gets_guests(with_image, kept_cache, tmp_path):
    subprocess.run(["cp", "-r", "--parents", "images", tmp_path], cwd=kept_cache, check=True)
    fabci = shlex.quote(str(BIN / "fabci"))
    script = f"""
        trap "{fabci} lab.down" EXIT
        eval "$({fabci} lab.up {shlex.join(SMALL)} --count 1)"
        id -u; ssh -F "$FABCI_SSH_CONFIG" h1 rdma link
    """
    env = {"HOME": tmp_path, "FABCI_CACHE": tmp_path}
    result = with_image.run("-ec", script, program="/bin/sh", within=as_stranger(tmp_path), env=env)
    uid, link = result.stdout.splitlines()
    assert uid != "0" and "rxe0/1 state ACTIVE" in link


@pytest.mark.slow
def test_the_kernel_can_be_named_and_the_image_lists_its_packages(ws):
    try:
        ws.run("lab.up", *SMALL, "--count", 1, "--kernel", "linux-image-rt-amd64")
        ssh = ["ssh", "-nF", ws.state / "labs/default/ssh_config", "h1", "uname -r; rdma link"]
        release, link = subprocess.check_output(ssh, text=True).splitlines()
    finally:
        ws.run("lab.down")
    assert release.endswith("-rt-amd64") and "ACTIVE" in link
    (checksums,) = ws.cache.glob("images/*/SHA256SUMS")
    assert f"  linux-image-{release}_" in checksums.read_text()

    failed = ws.run("lab.up", *SMALL, "--kernel", "linux-image-of-nobody", code=65)
    assert "linux-image-of-nobody" in failed.stderr
    assert list(ws.cache.glob("images/*/")) == [checksums.parent] and not files(ws)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--kernel", "linux-image-amd64"], "--kernel goes only with --rdma"),
        (["--rdma", "--slurm"], "--slurm does not go with --rdma"),
        (["--rdma", "--guest-memory", "64M"], "a guest needs at least 256M"),
        (["--rdma", "--kernel", "./vmlinuz"], "there is no file ./vmlinuz"),
        (["--rdma", "--package", "gdb; ls"], '"gdb; ls" is not the name of a package'),
    ],
)
def test_bad_usage_starts_nothing(ws, arguments, message):
    assert message in ws.run("lab.up", *arguments, code=2).stderr
    assert not ws.state.exists()


def test_too_little_memory_is_refused_before_anything_is_built(ws):
    each = f"{psutil.virtual_memory().total >> 20}M"
    failed = ws.run("lab.up", "--rdma", "--guest-memory", each, code=65)
    assert "GiB is available. Lower --count or --guest-memory" in failed.stderr
    assert not ws.cache.exists() and not files(ws)


def test_an_old_qemu_is_named(ws):
    qemu = ws.write("bin/qemu-system-x86_64", "#!/bin/sh\necho QEMU version 6.2.0\n", 0o755)
    env = {"PATH": f"{qemu.parent}:{os.environ['PATH']}"}
    failed = ws.run("lab.up", "--rdma", env=env, code=65)
    assert f"need QEMU 7.2 or later, and {qemu} is version 6.2" in failed.stderr


@pytest.mark.parametrize(("flags", "is_usable"), [("vmx", True), ("svm", True), ("", False)])
def test_kvm_counts_only_with_hardware_virtualization(tmp_path, flags, is_usable):
    (cpuinfo := tmp_path / "cpuinfo").write_text(f"flags\t\t: fpu {flags} hypervisor\n")
    assert not has_kvm(tmp_path / "kvm", cpuinfo)
    (tmp_path / "kvm").touch()
    assert has_kvm(tmp_path / "kvm", cpuinfo) == is_usable
