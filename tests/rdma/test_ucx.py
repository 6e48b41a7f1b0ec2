"""UCX 1.13.1 with verbs and rdmacm, and the InfiniBand probes, on Soft-RoCE."""

import re

import pytest

from tests.lab.workspace import require
from tests.rdma.test_perftest import packets_received
from tests.suites.ucx.test_from_source import BUILD

pytestmark = pytest.mark.slow
TRANSPORTS = ("rc_verbs", "ud_verbs")
GTESTS = [
    *(f"rc_verbs/uct_p2p_rma_test.{name}/0" for name in ("put_short", "get_bcopy")),
    "rc_verbs/test_rc.tx_cq_moderation/0",
    *(f"ud_verbs/test_ud.{name}/0" for name in ("basic_tx", "duplex_tx", "crep_drop1")),
    *(f"{name}/test_ucp_tag_match.send_recv_exp_medium/0" for name in ("rc", "ud")),
]


@pytest.fixture
def ucx(on_guests, guests):
    """Runs a task that has to pass, and that has to send packets to rxe0 on each of `hosts`."""
    require("autoreconf", "valgrind")
    on_guests.write("fabci.toml", BUILD)

    def run(*arguments, hosts=("h1", "h2"), env=None):
        before = {name: packets_received(guests, name) for name in hosts}
        on_guests.finish(on_guests.start(*arguments, env=env), timeout=3600)
        assert all(packets_received(guests, name) > count for name, count in before.items())
        return on_guests.cases("ucx.")

    return run


def crossed(case):
    """Whether a pair passed with its server on one guest and its client on the other."""
    roles = [output["role"] for output in case["outputs"]]
    return case["outcome"] == "passed" and roles == ["server on h1", "client on h2"]


def lanes(workspace, case):
    """The TRANSPORT/DEVICE pairs that UCP says it has chosen for sending data."""
    logs = "".join(map(workspace.log, case["outputs"]))
    return set(re.findall(r"\w+/[\w:]+", " ".join(re.findall(r"\b(?:tag|stream)\((.*?)\)", logs))))


def test_the_probes_agree_with_ibv_devinfo(on_guests, guests):
    def probe(name, *arguments):
        return on_guests.run(f"machine.{name}", *arguments, "--host", "h2").stdout.split()

    assert re.search(r"hca_id:\s+rxe0.*PORT_ACTIVE", guests.ssh("h2", "ibv_devinfo").stdout, re.S)
    assert probe("get-active-ib-devices") == ["rxe0:1"]
    assert probe("get-ib-devices", "PORT_DOWN") == probe("check-machine") == []
    assert probe("get-active-ip-ifaces") == ["eth0", "eth1"]
    assert probe("get-rdma-device-ip-addr") == probe("get-ifaddr", "eth1") == ["198.19.0.2"]
    guests.ssh("h2", "ip link set eth1 down").check_returncode()
    try:
        assert "PORT_DOWN" in guests.ssh("h2", "ibv_devinfo").stdout
        assert probe("get-ib-devices", "PORT_DOWN") == ["rxe0:1"]
        assert probe("get-active-ib-devices") == probe("get-rdma-device-ip-addr") == []
    finally:
        # Taking a link down removes the neighbours that the lab has set.
        neighbours = "grep '^neighbour.* eth1 ' /etc/fabci/h2.links | ip -batch -"
        guests.ssh("h2", f"ip link set eth1 up && {neighbours}").check_returncode()


def test_uct_hello_sends_in_each_way(on_guests, ucx):
    cases = ucx("ucx.run-uct-hello", "--only", "rxe0")
    assert len(cases) == 6
    for transport in TRANSPORTS:
        for send in ("-i", "-b", "-z"):
            case = cases[f"uct_hello[-d rxe0:1 -t {transport} {send} -m host]"]
            assert crossed(case)
            assert all(f"Using {transport}/rxe0:1" in on_guests.log(o) for o in case["outputs"])


def test_ucp_hello_waits_in_each_way_and_notices_a_dead_peer(on_guests, ucx):
    cases = ucx("ucx.run-ucp-hello", "--only", "_verbs")
    assert len(cases) == 12 and all(map(crossed, cases.values()))
    for transport in TRANSPORTS:
        for mode in ("-w", "-f", "-b"):
            case = cases[f"ucp_hello[{transport} {mode} host]"]
            assert lanes(on_guests, case) == {f"{transport}/rxe0:1"}


def test_client_and_server_connect_through_rdma_cm(on_guests, ucx):
    cases = ucx("ucx.run-ucp-client-server", "--only", "rdmacm", "--env", "UCX_LOG_LEVEL=info")
    for transport in TRANSPORTS:
        case = cases[f"ucp_client_server[rdmacm {transport} host]"]
        assert crossed(case) and "-a 198.19.0.1 " in case["outputs"][1]["command"]
        assert lanes(on_guests, case) == {f"{transport}/rxe0:1"}


def test_perftest_measures_uct_and_ucp(ucx):
    brief = {"FABCI_UCX_PERFTEST_MAX_SIZE": "8"}
    cases = ucx("ucx.run-ucx-perftest", "--only", r"_verbs uc[tp]\]", env=brief)
    for transport in TRANSPORTS:
        for api, test in (("uct", "am_bcopy_bw"), ("ucp", "ucp_contig_tag_lat")):
            batch = cases[f"ucx_perftest[rxe0:1 {transport} {api}]"]
            assert crossed(batch) and batch["measurements"]
            assert cases[f"{test}[rxe0:1 {transport} {api}]"]["outcome"] == "passed"
    # UD has no RDMA write, so this also shows that each batch ran on the transport in its name.
    written = [cases[f"put_bcopy_bw[rxe0:1 {one} uct]"]["outcome"] for one in TRANSPORTS]
    assert written == ["passed", "skipped"]


def test_a_slice_of_gtest_passes_on_rc_and_ud(ucx):
    # A gtest has both ends in one process, and one guest saves copying the program twice.
    cases = ucx("run-gtest", "--hosts", "h1", "--filter", ":".join(GTESTS), hosts=["h1"])
    assert {name: case["outcome"] for name, case in cases.items()} == dict.fromkeys(
        GTESTS, "passed"
    )
