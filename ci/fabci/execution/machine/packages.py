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
JOBS = ("venv", "run", "rdma", "test", "full")
"""The targets of `make`. Each needs the packages of those before it too."""


@dataclass(frozen=True)
class DebianPackage:
    """A Debian package, and how to tell on any distribution whether its content is installed."""

    package: str
    sign: str
    """What shows that it is installed: a program on PATH, an absolute path, or `module:NAME`."""
    purpose: str
    job: str = "run"
    is_for_users: bool = False
    """`make run` does without it, but a feature uses it, so `doctor` shows it by default."""

    @property
    def is_installed(self) -> bool:
        if self.sign.startswith("module:"):
            return importlib.util.find_spec(self.sign.removeprefix("module:")) is not None
        if self.sign.startswith("/"):
            return Path(self.sign).exists()
        return find_program(self.sign) is not None


PACKAGES = (
    DebianPackage("python3-venv", "module:ensurepip", "the virtual environment", "venv"),
    DebianPackage("make", "make", "builds"),
    DebianPackage("gcc", "gcc", "builds"),
    DebianPackage("libc6-dev", "/usr/include/stdio.h", "builds"),
    DebianPackage("autoconf", "autoreconf", "builds from git and Debian sources"),
    DebianPackage("automake", "automake", "builds from git and Debian sources"),
    DebianPackage("libtool", "libtoolize", "builds from git and Debian sources"),
    DebianPackage("xz-utils", "xz", "unpacking Debian's sources"),
    DebianPackage("util-linux", "taskset", "CPU pinning"),
    DebianPackage("netbase", "/etc/services", "fabtests, which look ports up by name"),
    DebianPackage("git", "git", "git refs as sources", "test", is_for_users=True),
    DebianPackage("gdb", "gdb", "backtraces of crashed tests", "test", is_for_users=True),
    DebianPackage("cmake", "cmake", "CMake recipes", "test", is_for_users=True),
    DebianPackage("ccache", "ccache", "faster rebuilds", "test", is_for_users=True),
    DebianPackage("clang", "clang", "the clang cells of the matrix", "test"),
    DebianPackage("iproute2", "ip", "tests of runfabtests.sh", "test"),
    DebianPackage("procps", "ps", "runfabtests.sh", "test", is_for_users=True),
    DebianPackage("g++", "g++", "tests of the googletest reader", "test"),
    DebianPackage(
        "libgtest-dev", "/usr/include/gtest/gtest.h", "tests of the googletest reader", "test"
    ),
    DebianPackage("ucx-utils", "ucx_perftest", "tests of the ucx_perftest reader", "test"),
    DebianPackage("meson", "meson", "Meson recipes", "test", is_for_users=True),
    DebianPackage("perl", "prove", "tests of TAP", "test"),
    DebianPackage("chromium", "chromium", "tests of report.html", "test"),
    DebianPackage("chromium-driver", "chromedriver", "tests of report.html", "test"),
    DebianPackage(
        "fonts-dejavu-core", "/usr/share/fonts/truetype/dejavu", "tests of report.html", "test"
    ),
    DebianPackage("libucx-dev", "/usr/include/ucp/api/ucp.h", "tests of the UCX suites", "test"),
    DebianPackage(
        "valgrind",
        "valgrind",
        "gtest under valgrind, and UCX's devel build",
        "test",
        is_for_users=True,
    ),
    DebianPackage("tcl", "tclsh", "tests of environment modules", "test"),
    DebianPackage(
        "environment-modules", "/usr/share/modules/init", "tests of environment modules", "test"
    ),
    DebianPackage("openssh-client", "ssh", "SSH hosts", "rdma", is_for_users=True),
    DebianPackage("openssh-server", "sshd", "the lab's hosts", "test"),
    *(
        DebianPackage(package, sign, purpose, "rdma", is_for_users=True)
        for package, sign, purpose in (
            ("qemu-system-x86", "qemu-system-x86_64", "the lab's RDMA hosts"),
            ("e2fsprogs", "mke2fs", "the image of the lab's RDMA hosts"),
            ("zstd", "zstd", "the modules of Ubuntu's kernel, for the lab's RDMA hosts"),
            ("libibverbs-dev", "/usr/include/infiniband/verbs.h", "builds with verbs"),
            ("librdmacm-dev", "/usr/include/rdma/rdma_cma.h", "builds with verbs"),
        )
    ),
    DebianPackage("munge", "munged", "the lab's Slurm", "test"),
    DebianPackage("slurmctld", "slurmctld", "the lab's Slurm", "test"),
    DebianPackage("slurmd", "slurmd", "the lab's Slurm", "test"),
    DebianPackage("slurm-client", "sinfo", "the lab's Slurm", "test"),
    DebianPackage("slurm-wlm-torque", "generate_pbs_nodefile", "qsub and qstat in the lab", "test"),
    DebianPackage(
        "libpmix-dev", "/usr/share/doc/libpmix-dev", "srun --mpi=pmix in the lab", "test"
    ),
    DebianPackage("openmpi-bin", "orterun", "tests under Open MPI", "test"),
    DebianPackage(
        "libopenmpi-dev", "/usr/share/doc/libopenmpi-dev", "tests under Open MPI", "test"
    ),
    DebianPackage("shellcheck", "shellcheck", "tests of the scripts for EC2", "test"),
    DebianPackage("strace", "strace", "tests of --wrapper, and UCX's ucs_load test", "test"),
    DebianPackage("openssl", "openssl", "tests of mail over TLS", "test"),
    DebianPackage("curl", "curl", "tests of the scripts for EC2", "test"),
    DebianPackage("wget", "wget", "tests of the scripts for EC2", "test"),
    DebianPackage("gpg", "gpg", "tests of the scripts for EC2", "test"),
    DebianPackage("gpg-agent", "gpg-agent", "tests of the scripts for EC2", "test"),
    *(
        DebianPackage(package, sign, f"check-build --check {check}", "full", is_for_users=True)
        for package, sign, check in (
            ("bzip2", "bzip2", "distcheck, for libfabric"),
            ("rpm", "rpmbuild", "rpm"),
            ("dpkg-dev", "dpkg-buildpackage", "deb"),
            ("debhelper", "dh", "deb"),
            ("fakeroot", "fakeroot", "deb"),
            ("abigail-tools", "abidiff", "abi"),
            ("binutils", "readelf", "abi"),
        )
    ),
    *(
        DebianPackage(package, f"/usr/share/doc/{package}", "the pipeline libfabric", "full")
        for package in ("libclang-rt-dev", "libcmocka-dev", "liblttng-ust-dev", "uuid-dev")
    ),
    DebianPackage("lua5.3", "lua5.3", "tests of Lmod", "full"),
    *(
        DebianPackage(f"lua-{name}", f"/usr/share/doc/lua-{name}", "tests of Lmod", "full")
        for name in ("filesystem", "json", "posix", "term")
    ),
    DebianPackage("zsh", "zsh", "tests of shell completion", "full"),
    DebianPackage("groovy", "groovy", "tests of the Jenkinsfile", "full"),
    DebianPackage("slurmdbd", "slurmdbd", "accounting in the lab's Slurm", "full"),
    DebianPackage("mariadb-server", "mariadbd", "accounting in the lab's Slurm", "full"),
    DebianPackage("podman", "podman", "tests of jobs in containers", "full"),
    DebianPackage("runc", "runc", "tests of jobs in containers", "full"),
    DebianPackage("buildah", "buildah", "tests of the container image", "full"),
    DebianPackage("mmdebstrap", "mmdebstrap", "tests of the container image", "full"),
    DebianPackage("libnuma-dev", "/usr/include/numa.h", "UCX builds", "full"),
    DebianPackage("mpich", "mpiexec.mpich", "tests of an MPI that does not use libfabric", "full"),
    DebianPackage("libmpich-dev", "/usr/share/doc/libmpich-dev", "tests of that MPI", "full"),
    DebianPackage("libpmi2-0", "/usr/share/doc/libpmi2-0", "Intel MPI under srun", "full"),
    DebianPackage("ruby", "ruby", "the benchmark against upstream's converter", "full"),
)


def find_program(name: str) -> str | None:
    """Find a program on PATH or in the sbin directories, which Debian leaves off a user's PATH."""
    return shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")


def missing_packages(job: str) -> list[DebianPackage]:
    jobs = JOBS[: JOBS.index(job) + 1]
    return [need for need in PACKAGES if need.job in jobs and not need.is_installed]


def apt_commands(needs: Iterable[DebianPackage]) -> list[list[str]]:
    packages = [need.package for need in needs]
    return [
        ["apt-get", "update"],
        ["apt-get", "install", "-y", "--no-install-recommends", *packages],
    ]


def install_hint(needs: Iterable[DebianPackage]) -> str:
    """Return the command line with which the user can install these packages."""
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    return " && ".join(shlex.join([*sudo, *command]) for command in apt_commands(needs))


def install(job: str) -> int:
    """Install the packages that a job lacks, or print how to. Return the exit code."""
    needs = missing_packages(job)
    if not needs:
        return 0
    print("Missing Debian packages:", " ".join(need.package for need in needs), flush=True)
    if obstacle := _reason_not_to_install():
        print(f"Not installing them, because {obstacle}. Run:\n\n    {install_hint(needs)}\n")
        return EXIT_INFRASTRUCTURE
    print(f"Installing them ({OPT_OUT}=1 prints the command instead).", flush=True)
    sudo = [] if os.geteuid() == 0 else ["sudo", "-n"]
    for command in apt_commands(needs):
        # A failed update is no reason to stop: one broken third-party source fails it.
        quiet = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", *command, "-qq"]
        quiet += ["-o", "DPkg::Lock::Timeout=600"]  # as when a new machine is updating itself
        subprocess.run(quiet, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=False)
    importlib.invalidate_caches()
    if needs := missing_packages(job):
        print(f"Some are still missing. To see why, run:\n\n    {install_hint(needs)}\n")
        return EXIT_INFRASTRUCTURE
    return 0


def _reason_not_to_install() -> str | None:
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
