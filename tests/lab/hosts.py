"""Real SSH hosts for a test, from `lab.up`."""

import contextlib
import json
import os
import subprocess
import tempfile
from pathlib import Path

import psutil

from fabci.execution.machine.packages import find_program
from tests.lab.workspace import Workspace, lacking, require

FABRIC = ("198.19.0.1", "198.19.0.2")
"""The addresses of the first two RDMA guests on their fabric."""
_PROGRAMS = {
    "--slurm": ("munged", "slurmctld", "slurmd", "sinfo"),
    "--accounting": ("slurmdbd", "mariadbd"),
    "--rdma": ("qemu-system-x86_64", "mke2fs", "apt-get"),
}
# Under sshd, only an outermost bash reads ~/.bashrc, which may be slow or print something.
_DEFAULTS = ("--lifetime", "2h", "--sshd-option", "SetEnv SHLVL=1")


class Lab:
    def __init__(self, workspace, exports):
        self.workspace = workspace
        """Runs fabci with the lab's own state directory."""
        show = 'eval "$1"; env -0'
        words = subprocess.check_output(["sh", "-c", show, "sh", exports], text=True)
        values = dict(word.split("=", 1) for word in words.split("\0") if word)
        exported = [line.removeprefix("export ").split("=")[0] for line in exports.splitlines()]
        self.env = {name: values[name] for name in exported}
        """FABCI_SSH_CONFIG. With Slurm also SLURM_CONF and, in namespaces, PATH."""
        self.names = self.env.pop("FABCI_HOSTS").split(",")
        self.config = Path(self.env["FABCI_SSH_CONFIG"])
        self._record = json.loads(self.config.with_name("lab.json").read_text())
        self.in_namespaces = not any(map(self._record["shape"].get, ("loopback", "guests")))
        self._root = psutil.Process(self._record["pid"])
        self._own = set(self._root.children(recursive=True))

    def address(self, name):
        return next(host["address"] for host in self._record["hosts"] if host["name"] == name)

    def ssh(self, name, command, *options, timeout=60):
        return self.run("ssh", "-F", self.config, *options, name, command, timeout=timeout)

    def run(self, *argv, timeout=60):
        """Run a command outside the lab, with the lab's variables."""
        return subprocess.run(
            argv,
            cwd=self.workspace.path,
            env={**os.environ, **self.env},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
        )

    def cut(self, name):
        self.workspace.run("lab.cut", name)

    def mend(self, name):
        self.workspace.run("lab.mend", name)

    def processes(self):
        """What runs on the hosts and did not when they came up. That includes sshd's connections.

        Those end a moment after their client, so wait for the list to empty with `eventually`.
        """
        found = []
        for process in set(self._root.children(recursive=True)) - self._own:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found


def require_lab(*flags):
    """Skip, or in CI fail, without the programs that `lab.up` needs for these flags."""
    require("ssh", "ssh-keygen")
    for name in ["sshd", *(name for flag in flags for name in _PROGRAMS.get(flag, ()))]:
        if not find_program(name):
            lacking(name)


@contextlib.contextmanager
def lab(tmp_path, count=2, *flags, cache=None):
    """`flags` go to `lab.up`. Afterwards, checks that `lab.down` left nothing."""
    require_lab(*flags)
    workspace = Workspace(Path(tempfile.mkdtemp(prefix="lab", dir=tmp_path)), cache)
    try:
        up = workspace.run("lab.up", "--count", count, *_DEFAULTS, *flags, code=None)
        if "--private needs namespaces" in up.stderr:
            lacking("network namespaces")
        assert up.returncode == 0, up.text
        yield Lab(workspace, up.stdout)
    finally:
        workspace.run("lab.down")
    assert not workspace.leftovers()
