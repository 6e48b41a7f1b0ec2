"""`run-perftest`, without a device. tests/rdma runs it on real ones."""

import dataclasses
import os
import shlex
import subprocess

import pytest

from fabci.api import Skip, SuiteContext
from fabci.execution.machine.rdma import (
    NoActivePort,
    PortInterface,
    RdmaPort,
    SeveralPorts,
    verbs_port,
)
from fabci.suites.shipped.perftest import PerftestOptions, perftest
from tests.lab.hardware import roce_port
from tests.lab.samples import IB_BANDWIDTH
from tests.lab.workspace import lacking, require


def roce(device, interface, address, gid_index):
    link = PortInterface(interface, True, 9000, [address], {address: gid_index})
    return RdmaPort(device, 1, "ACTIVE", "Ethernet", interfaces=[link])


ROCE = [roce("mlx5_0", "eth2", "198.19.0.1", 3), roce("mlx5_1", "eth3", "198.19.0.2", 5)]
SOFT = [dataclasses.replace(port, is_software=True) for port in ROCE]
INFINIBAND = [RdmaPort("mlx4_0", number, "ACTIVE", "InfiniBand") for number in (1, 2)]


def planned(ports, **options):
    context = SuiteContext({}, ["a", "b"], {}, lambda host, *_: ports[host])
    return {test.name: test for test in perftest(context, PerftestOptions(**options))}


def lines(ports, **options):
    test = planned(ports, **options)["ib_send_bw"]
    return " ".join(test.server.argv), " ".join(test.client.argv), test.sizes


def test_each_side_gets_its_own_device_and_roce_v2_gid():
    assert list(planned(ROCE)) == [
        f"ib_{verb}_{kind}" for kind in ("bw", "lat") for verb in ("write", "read", "send")
    ]
    assert lines(ROCE) == (
        "ib_send_bw -d mlx5_0 -i 1 -x 3 -p {port} -F -c RC -n 1000 -a",
        "ib_send_bw -d mlx5_1 -i 1 -x 5 -p {port} -F -c RC -n 1000 -a {server}",
        [],
    )


@pytest.mark.parametrize(
    ("ports", "options", "has", "lacks", "sizes"),
    [
        (INFINIBAND, {}, "-d mlx4_0 -i 2", "-x", []),
        (ROCE, {"gid_index": 0}, "-x 0", "-x 5", []),
        (ROCE, {"rdma_cm": True}, "-R 198.19.0.1", "-x", []),
        (ROCE, {"sizes": ["1M", "64", "4k", "64"]}, "-s {message_size}", "-a", [64, 4096, 1 << 20]),
        (ROCE, {"iterations": 7, "args": "-q 2"}, "-n 7 -a -q 2 {server}", "1000", []),
        (ROCE, {"args": "-D 5"}, "-D 5", "-a", []),
        (SOFT, {}, "-n 100 -s {message_size}", "-a", [64, 4096, 65536]),
        (SOFT, {"connection": "UD"}, "-c UD", "-a", [64, 1024]),
        (SOFT, {"sizes": ["all"]}, "-a", "-s", []),
        (SOFT, {"args": "--size=9"}, "--size=9", "{message_size}", []),
    ],
)
def test_options_become_arguments(ports, options, has, lacks, sizes):
    _, client, chosen = lines(ports, **options)
    assert has in client and lacks not in client and chosen == sizes


def test_a_verb_that_the_connection_type_lacks_is_a_skip():
    tests = planned(ROCE, connection="UC").values()
    assert [test.name for test in tests if isinstance(test, Skip)] == ["ib_read_bw", "ib_read_lat"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"sizes": ["4X"]}, "4X"),
        ({"sizes": ["0"]}, "not a size"),
        ({"sizes": ["2048M"]}, "below 2048M"),
        ({"sizes": ["all", "8"]}, "either"),
        ({"iterations": 4}, "from 5"),
        ({"gid_index": -1}, "--gid-index"),
        ({"args": "'"}, "--args"),
        ({"rdma_cm": True, "connection": "XRC"}, "XRC"),
        ({"rdma_cm": True, "gid_index": 1}, "--gid-index"),
    ],
)
def test_bad_options_are_refused(options, said):
    with pytest.raises(ValueError, match=said):
        PerftestOptions(**options)


def test_a_port_is_chosen_by_device_number_or_interface_and_needs_no_address():
    assert verbs_port(ROCE, "a", device="mlx5_1").gid_index == 5
    assert verbs_port(ROCE, "a", interface="eth2").device == "mlx5_0"
    assert verbs_port(INFINIBAND, "a", number=2).name == "mlx4_0:2"
    for ports in (ROCE, INFINIBAND):
        with pytest.raises(SeveralPorts, match="--device"):
            verbs_port(ports, "a")
    with pytest.raises(NoActivePort, match=r"a has no RDMA device mlx5_9\. Its ports are mlx5_0:1"):
        verbs_port(ROCE, "a", device="mlx5_9")
    with pytest.raises(NoActivePort, match="mlx4_0:1 is DOWN"):
        verbs_port([dataclasses.replace(INFINIBAND[0], state="DOWN")], "a")


def test_a_dry_run_needs_no_device_and_takes_the_table_and_flags(ws):
    ws.write("fabci.toml", '[perftest]\ndevice = "mlx5_2"\nsizes = "8,1K"\n')
    flags = ["--filter", "read_lat", "--args", "-I 0", "--hosts", "a,b", "--dry-run"]
    shown = ws.run("run-perftest", *flags).stdout
    assert shown.count("ib_read_lat -d mlx5_2") == 4 and "-s 1024 -I 0" in shown
    assert "ib_write" not in shown


@pytest.fixture
def with_sysfs(ws):
    """Runs `run-perftest` where /sys/class is a directory of the workspace."""
    require("unshare")
    if subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode:
        lacking("mount namespaces")
    (ws.path / "sys/class").mkdir(parents=True)
    within = ["unshare", "-m", "sh", "-c", 'mount --bind sys/class /sys/class && exec "$@"', "sh"]

    def run(*flags, code, path=os.environ["PATH"]):
        env = {"PATH": f"{ws.path}/bin:{path}"}
        return ws.run("run-perftest", *flags, code=code, within=within, env=env)

    return run


def stand_in(ws, output):
    """A program whose server listens, and whose client prints `output` and ends the server."""
    roce_port(ws.path, "mlx5_0", "eth9", "198.19.0.1")
    script = f"""#!/bin/sh
        port=$(echo "$*" | sed 's/.*-p \\([0-9]*\\).*/\\1/')
        case "$*" in
        *127.0.0.1) printf %s {shlex.quote(output)}; touch done ;;
        *) exec perl -MIO::Socket::INET -e '$s = IO::Socket::INET->new(
            LocalAddr => "127.0.0.1:$ARGV[0]", Listen => 1);
            select undef, undef, undef, 0.02 until unlink "done"' "$port" ;;
        esac"""
    ws.write("bin/ib_write_bw", script, 0o755)


@pytest.mark.slow
def test_without_a_device_the_machine_is_to_blame(ws, with_sysfs):
    assert "this machine has no active RDMA port: no device" in with_sysfs(code=65).stderr
    ws.run("exit-status", code=65)


@pytest.mark.slow
def test_a_table_gives_measurements_that_limits_apply_to(ws, with_sysfs):
    stand_in(ws, IB_BANDWIDTH)
    with_sysfs("--filter", "write_bw", code=0)
    (suite,) = ws.suites().values()
    assert (suite["name"], suite["properties"]["rdma_ports"]) == ("perftest()", "mlx5_0:1,mlx5_0:1")
    figures = {(one["name"], one["size"]): one["value"] for one in ws.only_case()["measurements"]}
    assert figures["BW average", 4096] == 11750.75
    limit = 'test = "ib_write_bw"\nmeasurement = "BW average"\nsize = 2048\nmin = 10000'
    ws.write("fabci.toml", f"[[limits]]\n{limit}\n")
    assert "under the limit of 10000" in with_sysfs("--filter", "write_bw", code=1).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("output", "said"),
    [
        ("", "holds no perftest result"),
        (IB_BANDWIDTH.partition(" 2048")[0], "no row"),
        (IB_BANDWIDTH.partition(" 4096")[0], "cut short"),
        (IB_BANDWIDTH.replace("9000.25", "0.00").replace("4.608128", "0.000000"), "no message"),
    ],
    ids=["empty", "no rows", "cut", "zero"],
)
def test_a_bad_table_fails_although_both_sides_exit_0(ws, with_sysfs, output, said):
    stand_in(ws, output)
    with_sysfs("--filter", "write_bw", code=1)
    assert said in ws.only_case()["reason"]
