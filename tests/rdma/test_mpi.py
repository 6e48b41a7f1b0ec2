"""Real MPIs over verbs-rxm, on Soft-RoCE guests that share no files with this machine."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.lab.hosts import lab
from tests.lab.middleware import RING_BYTES, traced_bytes
from tests.lab.workspace import lacking, require
from tests.rdma.conftest import workspace_on

pytestmark = pytest.mark.slow
USED = "2 ranks on 2 hosts used the libfabric under test through verbs;ofi_rxm; traffic seen: "
PORT_MTU = 4096
PARTS_OF_INTEL_MPI = (
    *("bin/mpiexec.hydra", "bin/hydra_*_proxy", "bin/mpigcc", "bin/IMB-MPI1", "bin/IMB-RMA"),
    *("include/mpi*.h", "lib/libmpi.so", "lib/libmpi.so.12", "opt/mpi/etc/tuning_generic*"),
)


@pytest.fixture(scope="module")
def hosts(kept_cache, tmp_path_factory):
    """Two guests with Debian's Open MPI."""
    require("mpicc.openmpi")
    if not Path("/usr/include/rdma/rdma_cma.h").exists():
        lacking("librdmacm-dev")
    flags = ["--rdma", "--package", "openmpi-bin", "--guest-memory", "1G"]
    with lab(tmp_path_factory.mktemp("mpi"), 2, *flags, cache=kept_cache) as up:
        yield up


@pytest.fixture(scope="module")
def libfabric(hosts, kept_cache, tmp_path_factory):
    """Put the build on the guests once, at its own path, so that no test has to copy it."""
    workspace = workspace_on(hosts, tmp_path_factory.mktemp("build"), kept_cache)
    workspace.run("build", env={"FABCI_PROVIDER": "verbs-rxm"})
    (suite,) = workspace.suites().values()
    install(hosts, Path(suite["properties"]["prefix"]))


@pytest.fixture(scope="module")
def intel_mpi(hosts, intel_mpi_home):
    """The tenth of Intel MPI that these tests use, installed on the guests."""
    install(hosts, *(path for part in PARTS_OF_INTEL_MPI for path in intel_mpi_home.glob(part)))
    return ["--mpi", "impi", "--mpi-home", intel_mpi_home]


def install(hosts, *paths):
    archive = subprocess.run(["tar", "-cPf", "-", *paths], capture_output=True, check=True).stdout
    for name in hosts.names:
        unpack = ["ssh", "-F", hosts.config, name, "tar -xPf -"]
        subprocess.run(unpack, input=archive, check=True, timeout=900)


@pytest.fixture
def run(hosts, libfabric, kept_cache, tmp_path):
    workspace = workspace_on(hosts, tmp_path, kept_cache)
    workspace.env["FABCI_SSH_TIMEOUT"] = "300"  # a rank that polls takes its guest's only core

    def middleware(test, *flags, settings="", code=0):
        workspace.write("fabci.toml", settings)
        common = ["--test", test, "--provider", "verbs-rxm", "--timeout", "10m"]
        workspace.run("run-middleware", *common, *flags, code=code)
        return workspace.cases(f"{test}(")

    yield middleware
    assert not workspace.leftovers()


def packets_sent(case):
    """The packets that a case says its data took, with all other paths closed."""
    reason = case["reason"]
    assert reason.startswith(USED) and reason.endswith("; other paths closed"), reason
    return int(re.search(r"([\d,]+) packets sent by the RDMA ports", reason)[1].replace(",", ""))


def assert_ring_took_the_fabric(case):
    assert 2 * RING_BYTES <= traced_bytes(case) < 2.1 * RING_BYTES
    assert packets_sent(case) > 2 * RING_BYTES / PORT_MTU


def test_the_ring_under_open_mpi(run):
    assert_ring_took_the_fabric(run("ring", "--mpi", "ompi")["ring"])


def test_a_ring_that_goes_over_open_mpis_own_sockets_fails(run):
    """The ranks still load libfabric and name the provider, but the pml ob1 wins."""
    bypass = ["OMPI_MCA_pml=^ucx", "OMPI_MCA_pml_ob1_priority=100", "OMPI_MCA_btl=self,tcp"]
    bypass += ["OMPI_MCA_btl_tcp_if_include=eth0"]
    case = run("ring", "--mpi", "ompi", *(f"--env={one}" for one in bypass), code=1)["ring"]
    assert case["reason"].startswith("the data bypassed libfabric: 0 bytes in libfabric's trace")


def test_the_ring_under_intel_mpi(run, intel_mpi):
    assert_ring_took_the_fabric(run("ring", *intel_mpi)["ring"])


@pytest.mark.parametrize(
    ("program", "benchmarks"), [("MPI1", "PingPong Allreduce"), ("RMA", "Unidir_put Unidir_get")]
)
def test_imb_is_proved_by_the_counters_of_the_ports(run, intel_mpi, program, benchmarks):
    # rxm sends 16 KiB in one message, and has the receiver read 256 KiB.
    command = f"{{home}}/bin/IMB-{program} -msglog 14:18 -iter 2 -time 300 {benchmarks}"
    settings = f'suites.imb.tests.{program}.command = "{command}"'
    case = run("imb", *intel_mpi, "--ranks", "2", "--filter", program, settings=settings)[program]
    largest = [one["name"] for one in case["measurements"] if one["size"] == 1 << 18]
    assert all(any(name in one for one in largest) for name in benchmarks.split())
    assert packets_sent(case) > 2 * 2 * (1 << 18) / PORT_MTU
