"""The shipped recipes for MPI, OpenSHMEM and NCCL."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from fabci.suites.middleware.testlist import ExpectedResult, judge, read_testlists
from tests.lab.projects import stand_in_mpi, with_task_that_makes_programs
from tests.lab.workspace import require

PLACES = "--prefix=<{0}> --libdir=<{0}>/lib"
AUTOGEN, MAKE_AND_INSTALL = "./autogen.sh", ["make -j3", "make install"]
IMB = ("MPI1", "NBC", "RMA", "EXT", "IO", "MT", "P2P")
NCCL = "PREFIX=<nccl> prefix=<nccl> CUDA_HOME=/opt/cuda"
COMMANDS = {
    "osu": [AUTOGEN, f"../source/configure {PLACES.format('osu')}", *MAKE_AND_INSTALL],
    "imb": [
        *(f"make -j3 IMB-{name} PREFIX=<imb> prefix=<imb>" for name in IMB),
        "copy <imb>/bin IMB-*",
    ],
    "sos": [
        AUTOGEN,
        f"../source/configure {PLACES.format('sos')} --with-ofi=<libfabric> --enable-pmi-simple "
        "--enable-hard-polling --enable-manual-progress --disable-fortran",
        *MAKE_AND_INSTALL,
    ],
    "nccl": [f"make -j3 src.build {NCCL}", f"make -j3 src.install {NCCL}"],
    "aws-ofi-nccl": [
        AUTOGEN,
        f"../source/configure {PLACES.format('aws-ofi-nccl')} --with-libfabric=<libfabric> "
        "--with-nccl=<nccl> --with-cuda=/opt/cuda --disable-tests --disable-werror",
        *MAKE_AND_INSTALL,
    ],
    "nccl-tests": [
        "make -j3 src.build PREFIX=<nccl-tests> prefix=<nccl-tests> MPI=1 MPI_HOME=/opt/mpi "
        "NCCL_HOME=<nccl> CUDA_HOME=/opt/cuda",
        "copy <nccl-tests>/bin build/*_perf",
    ],
}


def commands(ws, project, *flags):
    """The last project's commands without their environment, and with <NAME> for prefixes."""
    env = {"CUDA_HOME": "/opt/cuda", "MPI_HOME": "/opt/mpi"}
    shown = ws.run("build", "--project", project, "--jobs", 3, "--dry-run", *flags, env=env).stdout
    for line in shown.rpartition("# build(")[2].splitlines()[1:-1]:
        words = shlex.split(line)
        start = next(i for i, word in enumerate(words) if re.fullmatch(r"make|sh|rm|\..*", word))
        words = ["copy", *words[start + 4 :]] if words[start] == "sh" else words[start:]
        yield re.sub(
            r"/[^ =]*/builds/([\w-]+)-(gcc|mpicc)-reg-\w+/prefix", r"<\1>", " ".join(words)
        )


@pytest.mark.parametrize("project", COMMANDS)
def test_the_exact_commands(ws, project):
    flags = ["--compiler", stand_in_mpi(ws)] if project in ("osu", "imb") else []
    assert list(commands(ws, project, *flags)) == COMMANDS[project]


def test_mpich_cannot_fall_back_on_its_own_libfabric(ws):
    remove, _, configure, *_ = commands(ws, "mpich")
    assert "modules/libfabric" in remove.split()
    assert {"--with-device=ch4:ofi", "--with-libfabric=<libfabric>"} <= set(configure.split())


def test_nccl_tests_ask_for_the_mpi(ws):
    done = ws.run("build", "--project", "nccl-tests", "--dry-run", env={"MPI_HOME": ""}, code=2)
    assert "needs the variable MPI_HOME" in done.text


@pytest.mark.slow
def test_mpichs_own_tests_pass_on_mpich_over_the_libfabric_under_test(real):
    require("g++", "unshare", "ip")
    built = real.finish(real.start("build", "--project", "mpich"), timeout=7200)
    mpich = Path(built.stdout.strip())
    flags = ["--project", "mpich-tests", "--compiler", mpich / "bin/mpicc"]
    entry = Path(real.run("build", *flags).stdout.strip()).parent
    lists = ["testlist", "testlist.dtp", "testlist.cvar"]
    listed = read_testlists([entry / "build", entry / "source"], lists)
    assert len(listed) > 2000
    names = ("pt2pt/sendrecv2 2", "threads/init/initth 1", "init/exitst1 2")
    tests = [test for test in listed if test.name in names]
    assert len(tests) == len(names)

    with_task_that_makes_programs(real)
    programs = {"PROGRAMS": " ".join(test.program for test in tests)}
    assert real.run("programs", *flags, program="inv", env=programs).stdout.strip() == "{}"
    assert not (entry / "build/pt2pt/sendrecv3").exists()
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    env = {"FI_PROVIDER": "tcp", "MPIR_CVAR_DEBUG_SUMMARY": "1", "MPIEXEC_TIMEOUT": "180"}
    for test in tests:
        launch = [mpich / "bin/mpiexec", "-n", str(test.ranks), entry / "build" / test.program]
        done = subprocess.run(
            [*isolated, *launch], env=real.env | env, capture_output=True, text=True, check=False
        )
        assert (done.returncode == 0) == (test.expect is ExpectedResult.NO_ERRORS)
        assert judge(test, done.stdout + done.stderr) is None
        assert "libfabric provider: tcp" in done.stdout
        assert "current version: 20001" in done.stdout
