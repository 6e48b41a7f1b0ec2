"""The Debian packages that fabci's jobs need, and the step of `make` that installs them.

The Makefile runs this module before there is a virtual environment, so it imports only the
standard library.
"""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fabci.model.errors import EXIT_INFRASTRUCTURE

OPT_OUT = "FABCI_NO_INSTALL"
JOBS = ("venv", "run", "test", "full")
"""Each job needs the packages of those before it too."""


@dataclass(frozen=True)
class Need:
    package: str
    sign: str
    """A program on PATH, an absolute path, or `module:NAME`."""
    purpose: str
    job: str = "run"
    is_for_users: bool = False
    """`make run` does without it, but a feature uses it, so `doctor` shows it by default."""

    @property
    def met(self) -> bool:
        if self.sign.startswith("module:"):
            return importlib.util.find_spec(self.sign.removeprefix("module:")) is not None
        if self.sign.startswith("/"):
            return Path(self.sign).exists()
        return find_program(self.sign) is not None


NEEDS = (
    Need("python3-venv", "module:ensurepip", "the virtual environment", "venv"),
    Need("make", "make", "builds"),
    Need("gcc", "gcc", "builds"),
    Need("libc6-dev", "/usr/include/stdio.h", "builds"),
    Need("autoconf", "autoreconf", "builds from git and Debian sources"),
    Need("automake", "automake", "builds from git and Debian sources"),
    Need("libtool", "libtoolize", "builds from git and Debian sources"),
    Need("xz-utils", "xz", "unpacking Debian's sources"),
    Need("util-linux", "taskset", "CPU pinning"),
    Need("netbase", "/etc/services", "fabtests, which look ports up by name"),
    Need("git", "git", "git refs as sources", "test", is_for_users=True),
    Need("gdb", "gdb", "backtraces of crashed tests", "test", is_for_users=True),
    Need("cmake", "cmake", "CMake recipes", "test", is_for_users=True),
    Need("ccache", "ccache", "faster rebuilds", "test", is_for_users=True),
    Need("clang", "clang", "the clang cells of the matrix", "test"),
    Need("iproute2", "ip", "tests of runfabtests.sh", "test"),
    Need("procps", "ps", "runfabtests.sh", "test", is_for_users=True),
    Need("g++", "g++", "tests of the googletest reader", "test"),
    Need("libgtest-dev", "/usr/include/gtest/gtest.h", "tests of the googletest reader", "test"),
    Need("ucx-utils", "ucx_perftest", "tests of the ucx_perftest reader", "test"),
    Need("meson", "meson", "tests of the meson reader", "test"),
    Need("perl", "prove", "tests of TAP", "test"),
    Need("chromium", "chromium", "tests of report.html", "test"),
    Need("chromium-driver", "chromedriver", "tests of report.html", "test"),
    Need("fonts-dejavu-core", "/usr/share/fonts/truetype/dejavu", "tests of report.html", "test"),
    Need("libucx-dev", "/usr/include/ucp/api/ucp.h", "tests of the UCX suites", "test"),
    Need(
        "valgrind",
        "valgrind",
        "gtest under valgrind, and UCX's devel build",
        "test",
        is_for_users=True,
    ),
    Need("tcl", "tclsh", "tests of environment modules", "test"),
    Need("environment-modules", "/usr/share/modules/init", "tests of environment modules", "test"),
    Need("openssh-client", "ssh", "SSH hosts", "test", is_for_users=True),
    Need("openssh-server", "sshd", "the lab's hosts", "test"),
    Need("munge", "munged", "the lab's Slurm", "test"),
    Need("slurmctld", "slurmctld", "the lab's Slurm", "test"),
    Need("slurmd", "slurmd", "the lab's Slurm", "test"),
    Need("slurm-client", "sinfo", "the lab's Slurm", "test"),
    Need("slurm-wlm-torque", "generate_pbs_nodefile", "qsub and qstat in the lab", "test"),
    Need("libpmix-dev", "/usr/share/doc/libpmix-dev", "srun --mpi=pmix in the lab", "test"),
    Need("openmpi-bin", "orterun", "tests under Open MPI", "test"),
    Need("libopenmpi-dev", "/usr/share/doc/libopenmpi-dev", "tests under Open MPI", "test"),
    Need("shellcheck", "shellcheck", "tests of the scripts for EC2", "test"),
    Need("lua5.3", "lua5.3", "tests of Lmod", "full"),
    *(
        Need(f"lua-{name}", f"/usr/share/doc/lua-{name}", "tests of Lmod", "full")
        for name in ("filesystem", "json", "posix", "term")
    ),
    Need("zsh", "zsh", "tests of shell completion", "full"),
    Need("groovy", "groovy", "tests of the Jenkinsfile", "full"),
    Need("buildah", "buildah", "tests of the container image", "full"),
    Need("mmdebstrap", "mmdebstrap", "tests of the container image", "full"),
    Need("libnuma-dev", "/usr/include/numa.h", "UCX builds", "full"),
    Need("strace", "strace", "UCX's ucs_load test", "full"),
    Need("mpich", "mpiexec.mpich", "tests of an MPI that does not use libfabric", "full"),
    Need("libmpich-dev", "/usr/share/doc/libmpich-dev", "tests of that MPI", "full"),
    Need("libpmi2-0", "/usr/share/doc/libpmi2-0", "Intel MPI under srun", "full"),
    Need("ruby", "ruby", "the benchmark against upstream's converter", "full"),
)


def find_program(name: str) -> str | None:
    """Also looks in the sbin directories, which Debian leaves off a user's PATH."""
    return shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")


def unmet(job: str) -> list[Need]:
    jobs = JOBS[: JOBS.index(job) + 1]
    return [need for need in NEEDS if need.job in jobs and not need.met]


def apt_commands(needs: Iterable[Need]) -> list[list[str]]:
    packages = [need.package for need in needs]
    return [
        ["apt-get", "update"],
        ["apt-get", "install", "-y", "--no-install-recommends", *packages],
    ]


def install_hint(needs: Iterable[Need]) -> str:
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    return " && ".join(shlex.join([*sudo, *command]) for command in apt_commands(needs))


def install(job: str) -> int:
    needs = unmet(job)
    if not needs:
        return 0
    print("Missing Debian packages:", " ".join(need.package for need in needs), flush=True)
    if obstacle := _obstacle():
        print(f"Not installing them, because {obstacle}. Run:\n\n    {install_hint(needs)}\n")
        return EXIT_INFRASTRUCTURE
    print(f"Installing them ({OPT_OUT}=1 prints the command instead).", flush=True)
    sudo = [] if os.geteuid() == 0 else ["sudo", "-n"]
    for command in apt_commands(needs):
        # A failed update is no reason to stop: one broken third-party source fails it.
        quiet = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", *command, "-qq"]
        subprocess.run(quiet, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=False)
    importlib.invalidate_caches()
    if needs := unmet(job):
        print(f"Some are still missing. To see why, run:\n\n    {install_hint(needs)}\n")
        return EXIT_INFRASTRUCTURE
    return 0


def _obstacle() -> str | None:
    if os.environ.get(OPT_OUT, "0") not in ("", "0"):
        return f"{OPT_OUT} is set"
    if not shutil.which("apt-get"):
        return "this machine has no apt-get (the names below are Debian's)"
    if os.geteuid() != 0 and (
        not shutil.which("sudo")
        or subprocess.run(["sudo", "-n", "true"], capture_output=True, check=False).returncode
    ):
        return "that needs root or passwordless sudo"
    return None


if __name__ == "__main__":
    sys.exit(install(sys.argv[1]))
