"""How fabtests are addressed on RDMA providers, with stand-ins and a sysfs that the tests write."""

import re
import struct
import uuid

import pytest

from tests.lab.hardware import rdma_port, roce_port, with_sysfs
from tests.lab.projects import stand_in_fabtests

SHOW = 'echo "$*"; env | grep ^FI_; true'
SLOW = pytest.mark.slow


@pytest.fixture
def node(ws):
    """The root of a machine with one active RoCE port, whose address is on loopback."""
    roce_port(ws.path / "node", "mlx5_0", "ens1", "127.0.0.5")
    return ws.path / "node"


def run(ws, node, *flags, code=0, **sets):
    prefix = stand_in_fabtests(ws, **(sets or {"functional": {"fi_x": SHOW}}))
    return ws.run("run-fabtests", "--prefix", prefix, *flags, within=with_sysfs(node), code=code)


def dry_run(ws, *flags, **sets):
    prefix = stand_in_fabtests(ws, **sets)
    return ws.run("run-fabtests", "--prefix", prefix, "--dry-run", *flags).stdout


def test_verbs_takes_the_address_of_the_active_port(ws, node):
    roce_port(node, "mlx5_1", "ens2", "127.0.0.6", state="1: DOWN")
    sets = {"unit": {"fi_u": SHOW}, "functional": {"fi_x": SHOW}}
    prefix = stand_in_fabtests(ws, **sets)
    script = prefix / "bin/runfabtests.sh"
    script.write_text(script.read_text().replace('"fi_u"', '"fi_u -g GOOD_ADDR SERVER_ADDR"'))
    flags = ["--prefix", prefix, "--provider", "verbs", "--dry-run"]
    shown = ws.run("run-fabtests", *flags, within=with_sysfs(node)).stdout
    assert "fi_u -g 127.0.0.5 127.0.0.5 -p verbs" in shown
    assert "fi_x -p verbs -s 127.0.0.5 -B" in shown
    assert "fi_x -p verbs -s 127.0.0.5 -P '{port}' 127.0.0.5" in shown


@SLOW
def test_with_several_ports_the_user_chooses_and_the_name_of_the_suite_stays(ws, node):
    unit = {"unit": {"fi_u": SHOW}}
    run(ws, node, "--provider", "verbs", "--out", "one", **unit)
    roce_port(node, "mlx5_1", "ens2", "127.0.0.6")
    refused = run(ws, node, "--provider", "verbs", code=2, **unit).text
    assert "ens1 (mlx5_0:1, 127.0.0.5), ens2 (mlx5_1:1, 127.0.0.6)" in refused
    assert "--interface" in refused
    run(ws, node, "--provider", "verbs", "--interface", "ens2", **unit)
    assert "FI_VERBS_IFACE=ens2" in ws.log(ws.cases()["fi_u"]["outputs"][0])
    assert ws.suites().keys() == ws.suites("one").keys()


@SLOW
@pytest.mark.parametrize(
    ("flags", "address"),
    [
        (["--provider", "verbs", "--interface", "ens2"], "127.0.0.6"),
        (["--provider", "verbs", "--env", "FI_VERBS_IFACE=ens2"], "127.0.0.6"),
        (["--provider", "verbs", "--server-interface", "127.0.0.9"], "127.0.0.9"),
        (["--provider", "verbs", "--interface", "ens2", "--runner", "upstream"], "127.0.0.6"),
        (["--provider", "psm3", "--interface", "ens2"], "127.0.0.6"),
        (["--provider", "psm3"], "127.0.0.1"),
        (["--provider", "tcp"], "127.0.0.1"),
    ],
)
def test_the_address_on_a_host_with_two_ports(ws, node, flags, address):
    roce_port(node, "mlx5_1", "ens2", "127.0.0.6")
    shown = run(ws, node, *flags, "--dry-run")
    assert set(re.findall(r"127\.0\.0\.\d+", shown.text)) == {address}


@SLOW
@pytest.mark.parametrize("flags", [[], ["--oob", "--server-interface", "127.0.0.9"]])
def test_the_interface_chooses_the_device_of_datagram_endpoints_too(ws, node, flags):
    """The provider applies FI_VERBS_IFACE only to connected endpoints."""
    roce_port(node, "mlx5_1", "ens2", "127.0.0.6")
    shown = run(ws, node, "--provider", "verbs-rxd", "--interface", "ens2", "--dry-run", *flags)
    assert "FI_VERBS_DEVICE_NAME=mlx5_1" in shown.text and "FI_VERBS_IFACE=ens2" in shown.text


@SLOW
def test_a_pass_on_one_interface_does_not_replace_a_failure_on_another(ws, node):
    roce_port(node, "mlx5_1", "ens2", "127.0.0.6")
    unit = {"unit": {"fi_u": '[ "$FI_VERBS_IFACE" = ens2 ]'}}
    run(ws, node, "--provider", "verbs", "--interface", "ens1", code=1, **unit)
    run(ws, node, "--provider", "verbs", "--interface", "ens2", **unit)
    ws.run("exit-status", code=1)


@SLOW
def test_runfabtests_py_gets_the_address_too(ws, node):
    ws.write("ofi/bin/runfabtests.py", "")
    shown = run(ws, node, "--provider", "verbs", "--runner", "pytest", "--dry-run").stdout
    assert "--client-interface=127.0.0.5 verbs 127.0.0.5 127.0.0.5" in shown


@SLOW
def test_a_port_that_is_down_or_has_no_address_is_found_before_any_test(ws):
    node = ws.path / "node"
    rdma_port(node, "mlx5_0", state="2: INIT", link_layer="InfiniBand")
    assert "mlx5_0:1 is INIT" in run(ws, node, "--provider", "verbs", code=65).text
    rdma_port(node, "mlx5_0", link_layer="InfiniBand")
    assert "needs IPoIB" in run(ws, node, "--provider", "verbs", code=65).text
    for needs_none in (["verbs-rxd"], ["verbs", "--oob"]):
        assert "IPoIB" not in run(ws, node, "--provider", *needs_none, "--dry-run").text


@SLOW
def test_multinode_meets_on_the_fabric(ws, node):
    def multinode(*flags, code=0):
        given = ["-p", "verbs", "-n", 2, "--ci", f"{ws.path}/bin/", *flags]
        return ws.run("run-multinode", *given, within=with_sysfs(node), code=code).text

    assert "fi_multinode -n 2 -s 127.0.0.5 -p verbs" in multinode("--dry-run")
    roce_port(node, "mlx5_1", "ens2", "127.0.0.6")
    assert "several active RDMA ports" in multinode(code=2)
    assert re.search(
        r"FI_VERBS_IFACE=ens2 .* -s 127\.0\.0\.6 ", multinode("--interface", "ens2", "--dry-run")
    )


def test_efa_is_addressed_out_of_band_and_leaves_out_dgram_pingpong(ws):
    sets = {"short": {"fi_rdm_pingpong": "", "fi_dgram_pingpong": ""}}
    shown = dry_run(ws, "--provider", "efa", "--exclude", "other", **sets)
    assert "fi_rdm_pingpong -p efa '-E={port}' 127.0.0.1" in shown and " -s " not in shown
    assert '# fi_dgram_pingpong: excluded by "dgram_pingpong" (it waits for every packet' in shown
    assert "excluded" not in dry_run(ws, "--provider", "efa", "--no-default-excludes", **sets)


@SLOW
def test_upstreams_runners_are_out_of_band_on_efa_too(ws):
    sets = {"short": {"fi_rdm_pingpong": "", "fi_dgram_pingpong": ""}}
    shown = dry_run(ws, "--provider", "efa", "--runner", "upstream", **sets)
    assert " -b efa" in shown and "fi_dgram_pingpong: excluded" in shown
    ws.write("ofi/bin/runfabtests.py", "")
    shown = dry_run(ws, "--provider", "efa", "--runner", "pytest", "--jobs", 4, **sets)
    assert "--oob-address-exchange" in shown


def test_each_psm3_test_has_its_own_uuid_and_name_server_port(ws):
    # A server that exits "not supported" has its client started at once.
    pairs = dict.fromkeys(("fi_a", "fi_b"), 'echo "$FI_PSM3_UUID"; exit 61')
    flags = ["--prefix", stand_in_fabtests(ws, functional=pairs), "--provider", "psm3"]

    def uuids(*more):
        ws.run("run-fabtests", *flags, "--allow-empty", *more, env={"FABCI_PORTS": "20000-20099"})
        return [{ws.log(one).strip() for one in ws.cases()[name]["outputs"]} for name in pairs]

    (first,), (second,) = uuids()
    assert first != second
    for text in (first, second):
        assert 20000 <= sum(struct.unpack("<8H", uuid.UUID(text).bytes)) % 2**16 <= 20099
    assert uuids("--env", "FI_PSM3_UUID=mine") == [{"mine"}, {"mine"}]


@SLOW
def test_a_host_that_does_not_show_its_rdma_listeners_is_named(ws, node):
    rdma = ws.write("bin/rdma", "#!/bin/sh\nexit 1\n", 0o755)
    ws.env["PATH"] = f"{rdma.parent}:{ws.env['PATH']}"
    slow_server = {"functional": {"fi_x": 'case "$*" in *" -P "*) ;; *) sleep 3 ;; esac'}}
    result = run(ws, node, "--provider", "verbs", **slow_server)
    assert "this machine cannot run `rdma resource show`" in result.stderr


def test_msg_sockets_keeps_its_own_port_on_verbs(ws):
    """The provider binds a port that -B names, and the test then cannot."""
    shown = {
        provider: dry_run(ws, "--provider", provider, functional={"fi_msg_sockets": SHOW})
        for provider in ("verbs", "tcp")
    }
    assert "{spare_port}" in shown["tcp"] and "{spare_port}" not in shown["verbs"]
