"""`check-fabric` over RDMA, on four Soft-RoCE guests with real faults."""

import pytest

from tests.lab.fabric import bad_cases, fault, healthy_hosts
from tests.lab.hosts import lab
from tests.rdma.conftest import workspace_on

pytestmark = pytest.mark.slow
# The guests share this machine's cores, so only a large difference counts as slow, and only a long
# silence as a lost host.
TOLERANT = {"FABCI_FABRIC_SLOW": "0.1", "FABCI_SSH_TIMEOUT": "300"}


@pytest.fixture(scope="module")
def hosts(kept_cache, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fabric")
    with lab(directory, 4, "--rdma", "--guest-memory", "512M", cache=kept_cache) as up:
        yield up


@pytest.fixture
def ws(hosts, kept_cache, tmp_path):
    workspace = workspace_on(hosts, tmp_path, kept_cache)
    workspace.env |= TOLERANT
    yield workspace
    assert not workspace.leftovers()


def impaired(hosts, name, target, netem):
    """Impair only what `name` sends to the fabric address of the host number `target`."""
    cause = (
        "tc qdisc add dev eth1 root handle 1: prio bands 4 && "
        f"tc qdisc add dev eth1 parent 1:4 netem {netem} && "
        f"tc filter add dev eth1 parent 1: u32 match ip dst 198.19.0.{target} flowid 1:4"
    )
    return fault(hosts, name, cause, "tc qdisc del dev eth1 root")


def test_a_healthy_fabric_has_every_host_and_pair_measured(ws, hosts):
    done = ws.run("check-fabric")
    cases = ws.cases()
    assert [case["outcome"] for case in cases.values()] == ["passed"] * 10
    for fact in ("rxe0:1 is ACTIVE", "port MTU 4096", "locked memory unlimited"):
        assert fact in cases["h3"]["reason"]
    link = cases["h2 <-> h4"]
    assert "ib_write_bw -d rxe0" in link["outputs"][0]["command"]
    assert len([one for one in link["measurements"] if one["value"] > 0]) == 2
    assert "MB/s over rdma" in done.stdout and healthy_hosts(ws) == hosts.names


def test_a_cut_host_is_named_and_the_others_are_measured(ws, hosts):
    hosts.cut("h3")
    try:
        done = ws.run("check-fabric", env={"FABCI_SSH_TIMEOUT": "45"}, code=65)
    finally:
        hosts.mend("h3")
    assert list(bad_cases(ws)) == ["h3"] and "Bad hosts: h3" in done.stdout
    assert ws.outcomes()["h1 <-> h4"] == "passed" and healthy_hosts(ws) == ["h1", "h2", "h4"]


def test_a_blocked_link_is_dead_and_a_slowed_one_is_slow(ws, hosts):
    with impaired(hosts, "h1", 3, "loss 100%"), impaired(hosts, "h2", 4, "rate 400kbit"):
        done = ws.run("check-fabric", code=65)
    found = bad_cases(ws)
    assert sorted(found) == ["h1 <-> h3", "h2 <-> h4"]
    assert found["h1 <-> h3"].startswith("dead: ") and found["h2 <-> h4"].startswith("slow: ")
    assert " -D 8 " in ws.cases()["h1 <-> h3"]["outputs"][0]["command"]
    assert "Bad hosts" not in done.stdout and healthy_hosts(ws) == ["h1", "h2"]


def test_a_host_whose_fabric_drops_everything_is_one_dead_host(ws, hosts):
    cause = "tc qdisc add dev eth1 root netem loss 100%"
    with fault(hosts, "h2", cause, "tc qdisc del dev eth1 root"):
        ws.run("check-fabric", code=65)
    ((name, reason),) = bad_cases(ws).items()
    assert name == "h2" and reason.startswith("dead: all 3 of its links")


@pytest.mark.parametrize(
    ("cause", "remedy", "said"),
    [
        ("ip link set eth1 mtu 1500", "ip link set eth1 mtu 4200", "is 1500 on h4, but 4200 on h1"),
        ("mv /usr/bin/ib_write_bw /", "mv /ib_write_bw /usr/bin", "h4 has no ib_write_bw"),
        ("rdma link del rxe0", "rdma link add rxe0 type rxe netdev eth1", "has no RDMA device"),
        # Last, since the interface then loses its static neighbours.
        ("ip link set eth1 down", "ip link set eth1 up", "rxe0:1 is DOWN"),
    ],
    ids=["mtu", "perftest", "device", "port"],
)
def test_a_fault_of_a_host_is_found_by_looking_at_it(ws, hosts, cause, remedy, said):
    with fault(hosts, "h4", cause, remedy):
        ws.run("check-fabric", "--hosts", "h1,h4", code=65)
    ((name, reason),) = bad_cases(ws).items()
    assert name == "h4" and said in reason and healthy_hosts(ws) == ["h1"]
