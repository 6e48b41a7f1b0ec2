"""Real MPIs on one host, where each would use its own shared memory by default."""

import subprocess

import pytest

from tests.lab.middleware import RING_BYTES, traced_bytes
from tests.lab.workspace import ROOT, from_conda_forge, require

pytestmark = pytest.mark.slow
WINDOW_BYTES = 1 << 20
"""What the program reads from its window."""


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    require("mpirun.openmpi", "mpicc.openmpi")
    home = tmp_path_factory.mktemp("one-sided")
    for name, flags in {"lazy": ["-Wl,-z,lazy"], "shared": ["-DSHARED"]}.items():
        source = ROOT / "tests/lab/one_sided.c"
        subprocess.run(["mpicc.openmpi", *flags, "-o", home / name, source], check=True)
    return home


@pytest.fixture
def run(real, programs):
    def one_sided(command, *flags, settings="", code=0):
        real.write(
            "fabci.toml",
            f'[suites.window]\nhome = "{programs}"\npasses = ["{{ranks}} ranks are done"]\n'
            f'tests.get.command = "{command}"\n{settings}',
        )
        real.run("run-middleware", "--test", "window", "--timeout", "2m", *flags, code=code)
        return real.cases("window(")["get"]

    return one_sided


@pytest.mark.parametrize("window", ["allocate", "create"])
def test_the_data_of_a_window_goes_through_libfabric(run, window):
    case = run(f"{{home}}/lazy {window}", settings="trace = true")
    assert traced_bytes(case) >= WINDOW_BYTES and case["reason"].endswith("other paths closed")


@pytest.mark.parametrize(
    ("wrapper", "flags"),
    [
        ("", ["--env", "OMPI_MCA_osc=sm"]),
        ("", ["--launcher-args", "-x OMPI_MCA_osc=^ucx"]),
        ("env OMPI_MCA_osc=sm", []),
    ],
)
def test_a_bypass_through_the_osc_sm_fails(run, wrapper, flags):
    case = run(f"{wrapper} {{home}}/lazy allocate", *flags, code=1)
    assert case["outcome"] == "failed" and "bypassed libfabric: with OMPI_MCA_osc" in case["reason"]


def test_that_bypass_is_real(run):
    settings = 'trace = true\ntraffic = "optional"'
    case = run("{home}/lazy allocate", "--env", "OMPI_MCA_osc=sm", settings=settings)
    assert traced_bytes(case) < WINDOW_BYTES / 100 and "in shared memory" in case["reason"]


def test_a_bypass_through_the_pml_ob1_fails_a_test_that_requires_traffic(run):
    bypass = ["pml=^ucx", "pml_ob1_priority=100", "btl=self,vader"]
    flags = [f"--env=OMPI_MCA_{one}" for one in bypass]
    case = run("{home}/lazy none", *flags, settings='traffic = "required"', code=1)
    assert case["reason"].startswith("nothing shows that the data went through libfabric")
    assert "OMPI_MCA_pml=^ucx leaves the pml ob1 open" in case["reason"]


def test_a_shared_window_still_works_and_claims_less(run):
    case = run("env {home}/shared shared")
    assert "only loaded: the windows of MPI_Win_allocate_shared" in case["reason"]


@pytest.mark.parametrize(
    ("window", "settings"), [("none", ""), ("allocate", 'ranks = 1\ntraffic = "required"')]
)
def test_a_program_that_has_nothing_to_send_passes(run, window, settings):
    case = run(f"{{home}}/lazy {window}", settings=f"trace = true\n{settings}")
    assert case["outcome"] == "passed" and "other paths closed" in case["reason"]


def test_a_program_that_must_send_fails_if_it_does_not(run):
    case = run("{home}/lazy none", settings='trace = true\ntraffic = "required"', code=1)
    assert case["reason"] == "the data bypassed libfabric: 0 bytes in libfabric's trace"


def test_open_mpi_5_skips_a_window_that_cannot_use_tcp(run, open_mpi_5_home):
    settings = f"""libraries = ["{open_mpi_5_home}/lib"]
trace = true
tests.messages.command = "{{home}}/lazy none"
[mpis.ompi]
home = "{open_mpi_5_home}"
preload = true
"""
    case = run("{home}/lazy create", settings=settings)
    assert case["outcome"] == "skipped"
    assert "Open MPI 5 has no path for windows through tcp" in case["reason"]
    settings = f'traffic = "optional"\n{settings}'
    assert traced_bytes(run("{home}/lazy create", settings=settings)) < WINDOW_BYTES / 100


@pytest.fixture
def ring(real):
    def run_ring(settings, *flags, code=0):
        real.write("fabci.toml", settings)
        real.run("new-report", "run-middleware", "--test", "ring", *flags, code=code)
        return real.cases("ring(")["ring"]

    return run_ring


def test_a_bypass_through_intel_mpis_shared_memory_fails(ring, intel_mpi_home):
    settings, mpi = f'mpis.impi.home = "{intel_mpi_home}"\n', ["--mpi", "impi"]
    assert traced_bytes(ring(settings, *mpi)) >= 2 * RING_BYTES
    bypass = [*mpi, "--env", "I_MPI_FABRICS=shm:ofi"]
    reason = ring(settings, *bypass, code=1)["reason"]
    assert reason.startswith("the data bypassed libfabric: I_MPI_FABRICS=shm:ofi leaves")
    allowed = ring(f'{settings}suites.ring.traffic = "optional"', *bypass)
    assert traced_bytes(allowed) < RING_BYTES / 100


def test_a_bypass_through_mpichs_shared_memory_fails(ring, tmp_path):
    """fabci builds MPICH without shared memory, so this takes conda-forge's, which has it."""
    home = from_conda_forge(tmp_path / "mpich", "mpich=5")
    settings = f"""[mpis.mpich]
home = "{home}"
preload = true
env = {{ MPICH_CC = "gcc", MPIR_CVAR_CH4_NETMOD = "ofi" }}
"""
    assert traced_bytes(ring(settings, "--mpi", "mpich")) >= 2 * RING_BYTES
    case = ring(settings, "--mpi", "mpich", "--env", "MPIR_CVAR_NOLOCAL=0", code=1)
    assert case["reason"].startswith("the data bypassed libfabric: 0 bytes in libfabric's trace")


def test_the_nccl_suite_builds_against_debians_open_mpi(real):
    """The Makefile finds MPI as that of nccl-tests does, without the compiler wrapper."""
    require("mpirun.openmpi", "mpicc.openmpi")
    real.write("source/program.c", (ROOT / "tests/lab/one_sided.c").read_text())
    real.write(
        "source/Makefile",
        "src.build:\n\tmkdir -p build\n\t$(CC) -I$(MPI_HOME)/include program.c"
        " -o build/all_reduce_perf -L$(MPI_HOME)/lib -L$(MPI_HOME)/lib64 -lmpi\n",
    )
    real.write(
        "fabci.toml",
        """recipes.plain = { system = "make", source = "source", make = ["src.build"], \
flags = ["MPI_HOME={env:MPI_HOME}"], copy.bin = ["build/*_perf"] }
[suites.nccl]
recipe = "plain"
needs = []
devices = []
witness = false
reader = "none"
ppn = 2
passes = ["2 ranks are done"]
tests.all_reduce_perf.command = "{home}/bin/all_reduce_perf none"
""",
    )
    real.run("run-middleware", "--test", "nccl")
    assert real.outcomes("nccl(") == {"all_reduce_perf": "passed"}
