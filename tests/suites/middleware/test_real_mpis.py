"""Real MPIs over real libfabric, on hosts that lack the cache."""

import re

import pytest

from tests.lab.hosts import lab
from tests.lab.middleware import RING_BYTES, traced_bytes
from tests.lab.workspace import eventually, from_pypi, require

pytestmark = pytest.mark.slow
USED = "2 ranks on 2 hosts used the libfabric under test through tcp"
CLOSED = f"{USED}; other paths closed; traffic not measured"


@pytest.fixture(scope="module")
def hosts(real_cache, tmp_path_factory):
    require("mpirun.openmpi", "mpicc.openmpi", "g++")
    with lab(tmp_path_factory.mktemp("hosts"), 2, "--private", real_cache) as up:
        yield up


@pytest.fixture
def run(real, hosts, intel_mpi_home):
    real.write("fabci.toml", f'hosts = "h1,h2"\nmpis.impi.home = "{intel_mpi_home}"\n')
    real.env |= hosts.env

    def middleware(test, *flags, code=0):
        real.run("run-middleware", "--test", test, "--timeout", "5m", *flags, code=code)
        return real.cases(f"{test}(")

    yield middleware
    eventually(lambda: not hosts.processes())


def assert_ring_was_proved(case, used=USED):
    assert re.fullmatch(f"{used}; traffic seen: .*; other paths closed", case["reason"])
    assert 2 * RING_BYTES <= traced_bytes(case) < 2.1 * RING_BYTES


@pytest.mark.parametrize("mpi", ["ompi", "mpich", "impi"])
@pytest.mark.parametrize("util", ["", "rxm"])
def test_ring(run, mpi, util):
    cases = run("ring", "--mpi", mpi, *(["--util", util] if util else []))
    assert_ring_was_proved(cases["ring"], USED + (util and f";ofi_{util}"))


def test_intel_mpis_own_libfabric_is_caught(run, intel_mpi_home):
    bundled = intel_mpi_home / "lib/libfabric.so.1"
    env = ["--env", f"I_MPI_OFI_LIBRARY={bundled}", "--env", f"FI_PROVIDER_PATH={bundled.parent}"]
    cases = run("ring", "--mpi", "impi", *env, code=1)
    assert f"used another library: {bundled}" in cases["ring"]["reason"]


def test_an_mpi_that_does_without_libfabric_is_caught(run):
    require("mpiexec.mpich", "mpicc.mpich")
    cases = run("ring", "--mpi", "mpich", "--mpi-home", "/usr", code=1)
    assert "used no shared libfabric" in cases["ring"]["reason"]


def test_another_provider_is_caught(run):
    env = ["--env", "FI_PROVIDER=tcp,sockets", "--env", "OMPI_MCA_mtl_ofi_provider_include=sockets"]
    cases = run("ring", "--mpi", "ompi", *env, code=1)
    assert "used the provider sockets, not tcp" in cases["ring"]["reason"]


def test_imb_under_intel_mpi(run):
    run("imb", "--group", "1,3", "--ranks", "2", "--args=-msglog 0:3", "--exclude", "MT")
    cases = run("imb", "--ranks", "2", "--filter", "MT", "--args=-count 4 -repeat 5")
    for name in ("MPI1", "P2P", "NBC", "RMA", "MT"):
        assert cases[name]["reason"].startswith(CLOSED) and cases[name]["measurements"]


@pytest.mark.parametrize("mpi", ["mpich", "impi", "mpich5"])
def test_a_slice_of_mpichs_suite(run, real, request, mpi):
    if mpi == "mpich5":  # it also has UCX, which it prefers, and an RPATH to its own libfabric
        home = request.getfixturevalue("mpich_5_home")
        with (real.path / "fabci.toml").open("a") as settings:
            print(f'[mpis.mpich5]\nkind = "mpich"\nhome = "{home}"', file=settings)
            print('preload = true\nenv.MPICH_CC = "gcc"', file=settings)
    chosen = r"^(pt2pt/(sendrecv2|probenull)|init/(exitst1|initstat)|coll/allred2 4|rma/win_info )"
    cases = run("mpichtestsuite", "--mpi", mpi, "--filter", chosen)
    outcomes = {name.split()[0]: case["outcome"] for name, case in cases.items()}
    assert outcomes.pop("rma/win_info") == "skipped"
    assert list(outcomes.values()) == ["passed"] * 5


PLACES = """#include <mpi.h>
#include <stdio.h>
int main(void) {
    char host[MPI_MAX_PROCESSOR_NAME];
    int rank, length;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Get_processor_name(host, &length);
    printf("rank %d is on %s\\n", rank, host);
    return MPI_Finalize();
}
"""


@pytest.mark.parametrize("mpi", ["ompi", "impi"])
def test_ranks_follow_the_hosts_names_where_a_test_needs_it(run, real, mpi):
    real.write("places/places.c", PLACES)
    real.write("places/Makefile", "places: places.c\n")
    with (real.path / "fabci.toml").open("a") as settings:
        settings.write("""
            recipes.places = { system = "make", source = "places", mpi = true, \
make = ["places"], copy.bin = ["places"] }
            [suites.places]
            recipe = "places"
            ppn = 2
            passes = ["rank 0 is on h1", "rank 1 is on h1", "rank 2 is on h2", "rank 3 is on h2"]
            tests.sorted = { command = "{home}/bin/places", hosts_by_name = true }
        """)
    assert run("places", "--mpi", mpi, "--hosts", "h2,h1")["sorted"]["outcome"] == "passed"


def test_an_openshmem_program(run):
    require("oshcc")
    cases = run("shmem", "--mpi", "oshmem", "--filter", "ring")
    assert cases["ring"]["reason"].startswith("4 ranks on 2 hosts")
    assert cases["ring"]["reason"].endswith("only loaded: Open MPI's OpenSHMEM moves data with UCX")


def test_oneccl(run, tmp_path):
    ccl = from_pypi(tmp_path / "ccl", "oneccl", "oneccl-devel")
    case = run("oneccl", "--path", f"ccl={ccl}")["allreduce"]
    assert case["reason"].startswith(USED) and traced_bytes(case) > 0


def test_oneccl_on_shm(real, intel_mpi_home, tmp_path):
    ccl = from_pypi(tmp_path / "ccl", "oneccl", "oneccl-devel")
    flags = ["--provider", "shm", "--path", f"ccl={ccl}", "--mpi-home", intel_mpi_home]
    real.run("run-middleware", "--test", "oneccl", "--timeout", "5m", *flags)
    case = real.cases("oneccl(")["allreduce"]
    assert "through shm; traffic seen" in case["reason"] and traced_bytes(case) > 0


def test_open_mpi_5_with_an_rpath_to_its_own_libfabric(run, real, open_mpi_5_home):
    flags = ["--mpi-home", open_mpi_5_home]
    with (real.path / "fabci.toml").open("a") as settings:
        print('mpis.ompi.env.OMPI_CC = "gcc"', file=settings, flush=True)
        assert "used another library" in run("ring", *flags, code=1)["ring"]["reason"]
        print("mpis.ompi.preload = true", file=settings, flush=True)
    assert_ring_was_proved(run("ring", *flags)["ring"])


def test_srun(real, tmp_path, intel_mpi_home):
    real.write("fabci.toml", f'mpis.impi.home = "{intel_mpi_home}"\n')
    with lab(tmp_path, 3, "--slurm") as cluster:
        flags = ["--test", "ring", "--mpi", "ompi,mpich,impi", "--launcher", "srun"]
        real.run("run-middleware", *flags, "--hosts", "h[1-2]", env=cluster.env)
        real.run(
            "run-middleware", *flags, "--hosts", "h1,h9", "--out", "o", env=cluster.env, code=65
        )
        assert cluster.run("squeue", "-h", "-t", "PD,R").stdout == ""
    suites = [suite for name, suite in real.suites().items() if name.startswith("ring(")]
    assert len(suites) == 3
    for suite in suites:
        assert_ring_was_proved(suite["cases"][0])
