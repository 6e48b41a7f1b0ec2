"""Wrappers and stacks for the ranks of a real Open MPI, on two hosts."""

import pytest

from tests.lab.workspace import require

pytestmark = pytest.mark.slow
RING = ("run-middleware", "--test", "ring", "--mpi", "ompi", "--hosts", "h1,h2")


@pytest.fixture
def mpi(real, two_hosts):
    require("mpirun.openmpi", "mpicc.openmpi", "strace", "gdb")
    real.env |= two_hosts.env
    return real


def test_each_rank_is_wrapped_and_still_proves_its_libfabric(mpi):
    mpi.run(*RING, "--wrapper", "strace -ff -e trace=execve -o {log}")
    assert "used the libfabric under test" in mpi.cases("ring(")["ring"]["reason"]
    for host in ("h1", "h2"):
        traces = "".join(one.read_text() for one in mpi.path.glob(f"fabci-out/logs/*/{host}/*"))
        assert '/ring"' in traces and "mpirun" not in traces


def test_a_time_out_shows_the_ranks_on_both_hosts(mpi, steps):
    command = steps("hang")
    mpi.write("fabci.toml", f'[suites.hung]\ntests.hang.command = "{command}"\n')
    mpi.run(*RING[:2], "hung", *RING[3:], "--timeout", "10", code=1)
    outputs = mpi.cases("hung(")["hang"]["outputs"]
    shown = {one["role"] for one in outputs if "hang_in_main" in one.get("backtrace", "")}
    assert shown == {"launcher on h1", "remote command on h2"}
