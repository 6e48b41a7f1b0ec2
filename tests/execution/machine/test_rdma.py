"""Reading RDMA ports from a sysfs that the tests write, and choosing among them."""

import pytest

from fabci.execution.machine.devices import Network
from fabci.execution.machine.rdma import (
    NoActivePort,
    NoFabricAddress,
    SeveralPorts,
    fabric_port,
    rdma_ports,
)
from fabci.execution.machine.view import Machine
from tests.lab.hardware import net_interface, rdma_port, roce_port, write_all


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A machine's /, with an `ip` that prints its file `addresses`, or fails without that."""
    root = tmp_path / "a machine"
    ip = f'#!/bin/sh\nexec /bin/cat "{root}/addresses"\n'
    write_all(root / "bin", {"ip": ip}, 0o755)
    monkeypatch.setenv("PATH", str(root / "bin"))
    return root


def give_addresses(root, **addresses):
    blocks = (f"2: {name}: <UP> state UP\n    inet {one}/24\n" for name, one in addresses.items())
    write_all(root, {"addresses": "".join(blocks)})


def two_port_infiniband(root):
    for number in (1, 2):
        rdma_port(root, "mlx4_0", number, link_layer="InfiniBand", rate="56 Gb/sec (4X FDR)")
        net_interface(root, f"ib{number - 1}", mtu=2044, dev_port=number - 1)
        (root / f"sys/class/infiniband/mlx4_0/device/net/ib{number - 1}").mkdir(parents=True)


def test_roce_needs_no_ip_and_has_the_v2_gid_of_its_address(root):
    counters = {"counters__port_xmit_packets": 7, "counters__port_rcv_packets": 9}
    others = {"counters__symbol_error": "N/A (no PMA)", "hw_counters__lifespan": 10}
    roce_port(root, "mlx5_0", "ens1", "192.0.2.5", **counters, **others)
    (port,) = rdma_ports(Machine(root))
    assert (port.name, port.state, port.link_layer) == ("mlx5_0:1", "ACTIVE", "Ethernet")
    assert (port.interface, port.mtu, port.address, port.gid_index) == (
        "ens1",
        1500,
        "192.0.2.5",
        3,
    )
    assert (port.packets_sent, len(port.counters)) == (7, 2)


def test_a_software_device_has_a_parent_and_only_hw_counters(root):
    rdma_port(root, "rxe0", hw_counters__sent_pkts=3, hw_counters__rcvd_pkts=0)
    write_all(root, {"sys/class/infiniband/rxe0/parent": "eth1\n", "dev/infiniband/rdma_cm": ""})
    net_interface(root, "eth1")
    give_addresses(root, eth0="192.0.2.1", eth1="198.51.100.1")
    port = fabric_port(Machine(root), address="192.0.2.1")
    assert (port.address, port.packets_sent) == ("198.51.100.1", 3)
    assert Network(Machine(root)).rdma_address() == "198.51.100.1"


def test_each_infiniband_port_has_its_own_ipoib_interface(root):
    two_port_infiniband(root)
    give_addresses(root, ib1="192.0.2.7")
    found = [(p.interface, p.address, p.gid_index, p.mtu) for p in rdma_ports(Machine(root))]
    assert found == [("ib0", None, None, 2044), ("ib1", "192.0.2.7", None, 2044)]
    assert fabric_port(Machine(root)).name == "mlx4_0:2"


def test_without_ip_the_routing_tables_give_the_address(root):
    two_port_infiniband(root)
    trie = "Main:\n  |-- 192.0.2.0\n     /24 link UNICAST\n  |-- 192.0.2.7\n     /32 host LOCAL\n"
    routes = (
        "eth0\t00000000\t016433C6\t0003\t0\t0\t0\t00000000\t0\t0\t0\n"
        "ib1\t000200C0\t00000000\t0001\t0\t0\t0\t00FFFFFF\t0\t0\t0\n"
    )
    write_all(root / "proc/net", {"fib_trie": trie, "route": routes})
    assert [port.address for port in rdma_ports(Machine(root))] == [None, "192.0.2.7"]


def test_among_several_ports_the_user_chooses(root):
    roce_port(root, "mlx5_0", "ens1", "192.0.2.5")
    roce_port(root, "mlx5_1", "ens2", "198.51.100.5")
    roce_port(root, "mlx5_2", "ens3", "203.0.113.5", state="1: DOWN")
    choices = r"ens1 \(mlx5_0:1, 192.0.2.5\), ens2 \(mlx5_1:1, 198.51.100.5\)"
    with pytest.raises(SeveralPorts, match=rf"{choices}\. Choose one, as in --interface ens1"):
        fabric_port(Machine(root), address="10.0.0.1")
    assert fabric_port(Machine(root), "ens2").name == "mlx5_1:1"
    assert fabric_port(Machine(root), address="198.51.100.5").name == "mlx5_1:1"
    with pytest.raises(NoActivePort, match=f"ens3 is not .* one of: {choices}"):
        fabric_port(Machine(root), "ens3")


def test_a_vlan_is_a_choice_with_its_own_gid(root):
    roce_port(root, "mlx5_0", "ens1", "192.0.2.5")
    roce_port(root, "mlx5_0", "ens1.7", "198.51.100.5")
    with pytest.raises(SeveralPorts):
        fabric_port(Machine(root))
    port = fabric_port(Machine(root), "ens1.7")
    assert (port.address, port.gid_index) == ("198.51.100.5", 7)


def test_what_keeps_a_machine_from_having_a_fabric_address(root):
    assert rdma_ports(Machine(root)) == []
    with pytest.raises(NoActivePort, match="this machine has no active RDMA port: no device"):
        fabric_port(Machine(root))
    rdma_port(root, "mlx5_0", state="2: INIT", link_layer="InfiniBand")
    with pytest.raises(NoActivePort, match="mlx5_0:1 is INIT"):
        fabric_port(Machine(root))
    rdma_port(root, "efa_0", link_layer="Unknown")
    with pytest.raises(NoFabricAddress, match=r"efa_0:1 \(no interface\)"):
        fabric_port(Machine(root))
