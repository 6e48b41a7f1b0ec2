"""Stand-ins for what `ec2.install` downloads, and for the parts of a host that it changes.

Lab hosts share this machine's files. So all that a script writes is below one home directory,
and `sudo` runs only what stays there.
"""

import json
import os
import re
import shutil
import subprocess
import tarfile

from fabci.config.loading import load_settings
from tests.lab.projects import commit, git

# It has the real one's refusal on SLES, and notes its flags.
_INSTALLER = """#!/bin/sh
exit_sles15_efa_unsupported_module() {
\techo "SLES does not load out of tree kernel modules" >&2
\texit 1
}
echo "efa_installer.sh $*" >>"$HOME/calls"
if grep -qs SLES "$HOME/etc/os-release" && [ "$2" != -k ]; then
\texit_sles15_efa_unsupported_module
fi
%s
mkdir -p "$HOME/etc/profile.d"
echo 'export EFA_PROFILE="read$NOT_SET"' >"$HOME/etc/profile.d/${PROFILE:-zippy_efa.sh}"
"""
_SUDO = """#!/bin/sh
[ "$1" != -n ] || shift
case "$*" in
./efa_installer.sh* | "mkdir -p $HOME"/* | "tee $HOME"/*) exec "$@" ;;
*) echo "sudo $*" >>"$HOME/calls" ;;
esac
"""
# Like a checkout, it has no configure before autogen.sh has run. `make` runs build.sh.
_CONFIGURE = """#!/bin/sh
for word; do case $word in --prefix=*) prefix=${word#*=} ;; esac; done
printf '%%s\\0' "$@" >"$HOME/configure-%s"
echo "all: ; sh build.sh
install: ; mkdir -p $prefix && cp -R files/. $prefix" >Makefile
"""
_CURL = """#!/bin/sh
for file; do :; done
cp "%s/$(sed -n 's,^url = "https://efa-installer.amazonaws.com/\\(.*\\)"$,\\1,p')" "$file"
"""
_INTEL = """echo "intel $*" >>"$(dirname "$0")/../../calls"
for last; do :; done
mkdir -p "$last/mpi/2021.13/bin" && ln -s 2021.13 "$last/mpi/latest"
install /bin/true "$last/mpi/latest/bin/mpiexec.hydra"
"""


def write(path, text, mode=0o755):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def toml(tables):
    """From {table: {key: value}}."""
    lines = (
        f"[{table}]\n" + "".join(f"{k} = {json.dumps(v, default=str)}\n" for k, v in keys.items())
        for table, keys in tables.items()
    )
    return "".join(lines)


class Site:
    """Files below `base` that every host reads, and the home directory that each has its own of."""

    def __init__(self, base):
        self.base, self.home = base, base / "home"
        self.home.mkdir(parents=True)
        self.bin = write(base / "bin/sudo", _SUDO).parent
        self.installer_url = self.installer()
        self.impi_url = write(base / "intel.sh", _INTEL).as_uri()
        self.repository = base / "libfabric"

    @property
    def env(self):
        return {"HOME": str(self.home), "PATH": f"{self.bin}:/usr/bin:/bin"}

    @property
    def lab_flags(self):
        """For `lab`. The hosts also accept the keys that are added in their home directory."""
        options = [
            "SetEnv " + " ".join(f"{name}={value}" for name, value in self.env.items()),
            f"AuthorizedKeysCommand /usr/bin/cat {self.home}/.ssh/authorized_keys",
            "AuthorizedKeysCommandUser root",
        ]
        return ["--private", self.home, *(w for one in options for w in ("--sshd-option", one))]

    def settings(self, **changes):
        """The keys of [install]. With them, nothing comes from the network."""
        return {
            "installer_url": self.installer_url,
            "repository": self.repository.as_uri(),
            "impi_url": self.impi_url,
            "etc_path": self.home / "etc",
            "efa_path": self.home / "opt/efa",
            "ompi_path": "/usr",
            "cuda_path": self.base / "cuda",
            "pause": 0.01,
            **changes,
        }

    def installer(self, name="efa", more=""):
        """The URL of an EFA installer that also runs the shell code `more`."""
        script = write(self.base / name / "efa_installer.sh", _INSTALLER % more)
        with tarfile.open(archive := self.base / f"{name}.tar.gz", "w:gz") as tar:
            tar.add(script.parent, "aws-efa-installer")
        return archive.as_uri()

    def aws_server(self):
        """Stands in for AWS's server, with a curl that only copies from the directory returned.

        That has the latest installer, its signature and the key. Also returns the fingerprint.
        """
        served, home = self.base / "served", self.base / "gnupg"
        write(self.bin / "curl", _CURL % served)
        served.mkdir()
        home.mkdir(0o700)
        archive = shutil.copy(self.base / "efa.tar.gz", served / "aws-efa-installer-latest.tar.gz")

        def gpg(*arguments):
            command = ["gpg", "--batch", "--homedir", home, "--passphrase=", *arguments]
            return subprocess.run(command, check=True, capture_output=True, text=True).stdout

        try:
            gpg("--quick-generate-key", "EFA", "ed25519")
            gpg("--detach-sign", archive)
        finally:
            subprocess.run(["gpgconf", "--homedir", home, "--kill", "gpg-agent"], check=True)
        write(served / "aws-efa-installer.key", gpg("--armor", "--export"))
        return served, re.search(r"fpr:+(\w+)", gpg("--with-colons", "--fingerprint"))[1]

    def real_libfabric(self, cache):
        """Makes the repository from the tarball in fabci's cache. It has main and v2.1.x."""
        checksum = load_settings(os.devnull).recipes["libfabric"].debian.sha256
        archive = cache / "downloads" / checksum[:32] / "archive"
        self.repository.mkdir()
        untar = ["tar", "--no-same-owner", "--strip-components=1", "-xf", archive]
        subprocess.run(untar, cwd=self.repository, check=True)
        git(self.repository, "init", "-q", "-b", "main")
        git(self.repository, "add", "-Af")
        git(self.repository, "branch", "v2.1.x", commit(self.repository))

    def miniature_libfabric(self):
        """Makes a repository that builds in a moment. What it installs names the branch."""
        root = self.repository
        _project(root, "libfabric")
        _project(root / "fabtests", "fabtests")
        write(root / "files/bin/fi_info", "#!/bin/sh\necho 'libfabric api: 2.1'\n")
        write(root / "files/include/rdma/fabric.h", "")
        write(root / "files/lib/libfabric.so.1.2", "a library")
        (root / "files/lib/libfabric.so.1").symlink_to("libfabric.so.1.2")
        write(root / "fabtests/files/bin/runfabtests.sh", 'unit_tests=(\n\t"fi_unit"\n)\n')
        write(root / "fabtests/files/bin/fi_unit", "#!/bin/sh\n")
        write(root / "fabtests/files/ref", "main")
        commit(root)
        for ref in ("heads/v1.8.x", "heads/v1.9.x", "heads/v2.1.x", "pull/7/head", "pull/7/merge"):
            self.add_ref(f"refs/{ref}")

    def add_ref(self, ref, **files):
        """A commit on top of main, with these files at the top of the tree."""
        git(self.repository, "checkout", "-q", "--detach", "main")
        for name, text in {"fabtests/files/ref": ref, **files}.items():
            write(self.repository / name, text)
        git(self.repository, "update-ref", ref, made := commit(self.repository))
        return made

    def nccl_stack(self):
        """Makes a CUDA and three repositories. Returns the tables of settings for those."""
        write(self.base / "cuda/bin/nvcc", "")
        write(self.bin / "nvidia-smi", "#!/bin/sh\necho 8.0\n")
        write(
            self.base / "nccl/Makefile",
            'src.build: ; echo "$(NVCC_GENCODE)" >libnccl.so\n'
            "src.install: ; install -D libnccl.so $(PREFIX)/lib/libnccl.so\n",
        )
        _project(self.base / "aws-ofi-nccl", "aws-ofi-nccl")
        write(self.base / "aws-ofi-nccl/files/lib/libnccl-net.so", "")
        write(
            self.base / "nccl-tests/Makefile",
            "src.build: ; test -f $(NCCL_HOME)/lib/libnccl.so -a -d $(MPI_HOME) && "
            "install -D /bin/true build/all_reduce_perf\n",
        )
        names = ("nccl", "aws-ofi-nccl", "nccl-tests")
        for name in names:
            git(self.base / name, "tag", "-am", "a release", "v1", commit(self.base / name))
        return {f"recipes.{n}": {"source": (self.base / n).as_uri(), "ref": "v1"} for n in names}


def _project(root, name):
    write(root / "autogen.sh", "#!/bin/sh\ncp configure.in configure\n")
    write(root / "configure.in", _CONFIGURE % name)
    write(root / "build.sh", '[ "$EFA_PROFILE" = read ]\n')
