"""`run-perftest` with the real benchmarks, on Soft-RoCE."""

import pytest

from tests.lab.workspace import eventually

pytestmark = pytest.mark.slow
BENCHMARKS = [f"ib_{verb}_{kind}" for kind in ("bw", "lat") for verb in ("write", "read", "send")]
BRIEF = ("--sizes", "64", "--iterations", "20")


def figures(case, name):
    return {one["size"]: one["value"] for one in case["measurements"] if one["name"] == name}


def packets_received(hosts, name):
    counter = "/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts"
    return int(hosts.ssh(name, f"cat {counter}").stdout)


def test_all_six_benchmarks_run_without_flags_and_measure_each_size(on_guests, guests):
    before = packets_received(guests, "h1")
    on_guests.run("run-perftest")
    cases = on_guests.cases()
    assert on_guests.outcomes() == dict.fromkeys(BENCHMARKS, "passed")
    for name, case in cases.items():
        measured = figures(case, "BW average" if name.endswith("_bw") else "t_typical")
        assert list(measured) == [64, 4096, 65536] and measured[65536] > 0
    assert packets_received(guests, "h1") - before > 6 * 3 * 100


def test_a_limit_fails_the_benchmark(on_guests):
    limit = 'test = "ib_write_bw"\nmeasurement = "BW average"\nsize = 64\nmin = 11000'
    on_guests.write("fabci.toml", f"[[limits]]\n{limit}\n")
    on_guests.run("run-perftest", "--filter", "write_bw", *BRIEF, code=1)
    assert "under the limit of 11000" in on_guests.only_case()["reason"]


def test_all_sizes_come_from_one_run(on_guests):
    on_guests.run("run-perftest", "--filter", "write_bw", "--sizes", "all", "--iterations", "5")
    case = on_guests.only_case()
    assert list(figures(case, "BW average")) == [1 << power for power in range(1, 24)]
    assert len(case["outputs"]) == 2


@pytest.mark.parametrize(("connection", "verbs"), [("UC", ["write", "send"]), ("UD", ["send"])])
def test_other_connection_types_run_the_verbs_that_they_have(on_guests, connection, verbs):
    on_guests.run("run-perftest", "--connection", connection, *BRIEF)
    assert on_guests.outcomes() == {
        name: "passed" if name.split("_")[1] in verbs else "skipped" for name in BENCHMARKS
    }


def test_rdma_cm_connects_through_the_address_of_the_port(on_guests):
    on_guests.run("run-perftest", "--rdma-cm", "--filter", "write_bw|send_lat", *BRIEF)
    assert list(on_guests.outcomes().values()) == ["passed"] * 2
    assert on_guests.cases()["ib_write_bw"]["outputs"][1]["command"].endswith("-R 198.19.0.1")


def test_a_benchmark_that_cannot_connect_fails_and_leaves_no_server(on_guests, guests):
    on_guests.run("run-perftest", "--filter", "read_bw", "--gid-index", "99", *BRIEF, code=1)
    assert on_guests.only_case()["reason"].startswith("at 64 bytes: ")
    eventually(lambda: guests.ssh("h1", "pgrep ib_read_bw").returncode == 1)


def test_a_device_that_is_not_there_is_the_fault_of_the_host(on_guests):
    done = on_guests.run("run-perftest", "--device", "mlx5_0", code=65)
    assert "h1 has no RDMA device mlx5_0. Its ports are rxe0:1" in done.stderr
