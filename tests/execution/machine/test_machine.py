import os
import shutil
import subprocess
import sys

import pytest

from fabci.execution.machine.cpus import usable_cpus
from fabci.execution.machine.devices import missing_device
from fabci.execution.machine.packages import PACKAGES
from fabci.execution.machine.view import Machine
from tests.lab.workspace import ROOT


def test_a_cgroup_quota_limits_the_cpus(tmp_path):
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert len(usable_cpus(tmp_path)) == 1
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert set(usable_cpus(tmp_path)) == os.sched_getaffinity(0)


def test_devices(tmp_path):
    assert missing_device("tcp", Machine(tmp_path)) is None
    assert "needs an RDMA device" in missing_device("verbs", Machine(tmp_path))
    (tmp_path / "sys/class/infiniband/mlx5_0").mkdir(parents=True)
    assert missing_device("verbs", Machine(tmp_path)) is None


def test_doctor_names_what_each_missing_part_needs(ws):
    ws.write("fabci.toml", '[matrix]\ncompilers = ["gcc-0"]')
    shown = " ".join(ws.run("doctor", env={"PATH": str(ws.tmp)}).stdout.split())
    assert "missing gcc-0 the compiler gcc-0 is not installed" in shown
    assert "missing gdb for backtraces of crashed tests: install the Debian package gdb" in shown
    assert "apt-get install -y --no-install-recommends make gcc" in shown


def test_doctor_shows_fabcis_own_test_tools_only_on_request(ws):
    def tools(*flags):
        shown = ws.run("doctor", *flags, env={"PATH": str(ws.tmp)}).stdout
        lines = shown.partition("Tools\n")[2].partition("Compilers\n")[0].splitlines()
        return {line.split()[1] for line in lines}, shown

    for_users, shown = tools()
    assert {"make", "gcc", "git", "gdb", "openssh-client"} <= for_users
    assert "chromium" not in shown and "tests of" not in shown and "make test" not in shown
    everything, shown = tools("--all")
    assert everything == {need.package for need in PACKAGES} and "make test-full" in shown


@pytest.fixture
def bootstrap(ws):
    """Runs the Makefile's package step where libtool is missing, with a stand-in for apt-get."""
    for name in (need.sign for need in PACKAGES if need.sign.isidentifier()):
        if name != "libtoolize":
            ws.write(f"bin/{name}", "", 0o755)
    (ws.path / "bin/env").symlink_to(shutil.which("env"))
    ws.write("bin/sudo", '#!/bin/sh\nshift; exec "$@"\n', 0o755)
    install = '[ "$1" = install ] && /bin/ln -s make bin/libtoolize'
    ws.write("bin/apt-get", f'#!/bin/sh\necho "$*" >> calls\n{install}\n', 0o755)

    def run(**env):
        env |= {"PATH": str(ws.path / "bin"), "PYTHONPATH": str(ROOT / "ci")}
        # -S leaves site-packages out, as before there is a virtual environment.
        argv = [sys.executable, "-S", "-m", "fabci.execution.machine.packages", "run"]
        return subprocess.run(argv, cwd=ws.path, env=env, capture_output=True, text=True)

    return run


def test_missing_packages_are_named_then_installed(ws, bootstrap):
    result = bootstrap()
    assert result.returncode == 0, result
    assert result.stdout.startswith("Missing Debian packages: libtool\n")
    assert "install -y --no-install-recommends libtool" in (ws.path / "calls").read_text()
    assert bootstrap().stdout == ""


def test_the_opt_out_prints_the_command_instead(ws, bootstrap):
    result = bootstrap(FABCI_NO_INSTALL="1")
    assert result.returncode == 65
    assert "apt-get install -y --no-install-recommends libtool\n" in result.stdout
    assert not (ws.path / "calls").exists()
