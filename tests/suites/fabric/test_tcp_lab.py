"""`check-fabric` over tcp, on the lab's hosts with real faults."""

import os
import signal

import pytest

from tests.lab.fabric import bad_cases, fault, healthy_hosts
from tests.lab.hosts import lab
from tests.lab.workspace import BIN, eventually, lacking, require

pytestmark = pytest.mark.slow
# The hosts share this machine's cores with other tests, so only a large difference counts as slow.
QUICK = {"FABCI_FABRIC_TIMEOUT": "3", "FABCI_FABRIC_SLOW": "0.05", "FABCI_FABRIC_DURATION": "0.1"}
SHORT_SSH_TIMEOUT = {"FABCI_SSH_TIMEOUT": "8"}
TBF = "tc qdisc add dev eth0 root tbf rate 4mbit burst 16k latency 50ms"
NO_QDISC = "tc qdisc del dev eth0 root"


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    require("gcc", "make")
    with lab(tmp_path_factory.mktemp("fabric"), 4) as up:
        if not up.in_namespaces:
            lacking("network namespaces")
        yield up


def blocked(hosts, name, *others):
    routes = [f"ip route {{0}} blackhole {hosts.address(other)}" for other in others]
    return fault(hosts, name, *(" && ".join(routes).format(verb) for verb in ("add", "del")))


def check(ws, hosts, *flags, code=65, env=None):
    env = {**hosts.env, **QUICK, **(env or {})}
    return ws.run("check-fabric", "--hosts", "h[1-4]", *flags, env=env, code=code)


def test_a_healthy_cluster_has_every_host_and_pair_measured(ws, hosts):
    done = check(ws, hosts, code=0)
    cases = ws.cases("fabric")
    assert [case["outcome"] for case in cases.values()] == ["passed"] * 10
    assert "eth0 with MTU 1500, locked memory" in cases["h2"]["reason"]
    figures = {one["name"]: one["value"] for one in cases["h2 <-> h4"]["measurements"]}
    assert figures.keys() == {"bandwidth forward", "bandwidth reverse", "latency"}
    assert min(figures.values()) > 0 and healthy_hosts(ws) == hosts.names
    assert "round 3 of 3: 2 at once" in done.stderr and "The median is" in done.stdout


def test_a_cut_host_is_named_and_the_others_are_measured(ws, hosts):
    hosts.cut("h3")
    try:
        done = check(ws, hosts, env=SHORT_SSH_TIMEOUT)
    finally:
        hosts.mend("h3")
    assert list(bad_cases(ws)) == ["h3"] and "Bad hosts: h3" in done.stdout
    assert ws.outcomes()["h1 <-> h4"] == "passed" and ws.outcomes()["h1 <-> h3"] == "skipped"
    assert healthy_hosts(ws) == ["h1", "h2", "h4"]
    ws.run("exit-status", code=65)
    ws.run("rerun-failed", "exit-status", env=hosts.env)
    assert healthy_hosts(ws) == hosts.names


def test_a_host_that_is_cut_during_the_check_is_the_only_fault(ws, hosts):
    env = {**hosts.env, **QUICK, **SHORT_SSH_TIMEOUT, "FABCI_FABRIC_DURATION": "1"}
    process = ws.start("check-fabric", "--hosts", "h[1-4]", env=env)
    eventually(lambda: list(ws.path.glob("fabci-out/logs/fabric*/*/*h2*.client.log")))
    hosts.cut("h2")
    try:
        ws.finish(process, code=65)
    finally:
        hosts.mend("h2")
    assert list(bad_cases(ws)) == ["h2"] and healthy_hosts(ws) == ["h1", "h3", "h4"]
    eventually(lambda: not ws.run("cleanup", env=hosts.env, code=None).returncode)


def test_a_blocked_link_is_dead(ws, hosts):
    with blocked(hosts, "h1", "h3"):
        done = check(ws, hosts)
    assert list(bad_cases(ws)) == ["h1 <-> h3"] and bad_cases(ws)["h1 <-> h3"].startswith(
        "dead: cannot conn"
    )
    assert "Bad links: h1 <-> h3" in done.stdout and healthy_hosts(ws) == ["h1", "h2", "h4"]


def test_a_host_that_only_ssh_reaches_is_one_bad_host(ws, hosts):
    with blocked(hosts, "h4", "h1", "h2", "h3"):
        check(ws, hosts)
    assert list(bad_cases(ws)) == ["h4"] and bad_cases(ws)["h4"].startswith(
        "dead: all 3 of its links"
    )


def test_a_host_that_sends_slowly_is_slow(ws, hosts):
    with fault(hosts, "h2", TBF, NO_QDISC):
        check(ws, hosts)
    assert list(bad_cases(ws)) == ["h2"] and bad_cases(ws)["h2"].startswith(
        "slow: all 3 of its links"
    )
    assert "from h2 to" in bad_cases(ws)["h2"] and healthy_hosts(ws) == ["h1", "h3", "h4"]


def test_a_slowed_link_is_slow(ws, hosts):
    slow_to_h4 = (
        "tc qdisc add dev eth0 root handle 1: htb && "
        "tc class add dev eth0 parent 1: classid 1:1 htb rate 4mbit && "
        f"tc filter add dev eth0 parent 1: u32 match ip dst {hosts.address('h4')} flowid 1:1"
    )
    with fault(hosts, "h3", slow_to_h4, NO_QDISC):
        check(ws, hosts)
    ((name, reason),) = bad_cases(ws).items()
    assert name == "h3 <-> h4" and reason.startswith("slow: ") and "from h3 to h4" in reason


def test_a_host_with_another_mtu_is_bad(ws, hosts):
    with fault(hosts, "h1", "ip link set eth0 mtu 1400", "ip link set eth0 mtu 1500"):
        check(ws, hosts)
    assert bad_cases(ws) == {"h1": "the MTU of eth0 is 1400 on h1, but 1500 on h2, h3, h4"}


def test_rdma_that_is_asked_for_is_not_replaced_by_tcp(ws, hosts):
    check(ws, hosts, "--transport", "rdma")
    assert all(
        "has no RDMA device" in bad_cases(ws)[name] for name in hosts.names
    ) and not healthy_hosts(ws)


def test_an_interrupted_check_is_not_green_and_leaves_no_host_file(ws, hosts):
    ws.write("fabci-out/healthy-hosts.txt", "h1\n")
    process = ws.start("check-fabric", "--hosts", "h[1-4]", "--duration", "1m", env=hosts.env)
    eventually(lambda: list(ws.path.glob("fabci-out/logs/fabric*/*/*.client.log")))
    os.kill(process.pid, signal.SIGTERM)
    ws.finish(process, code=143)
    assert ws.run("exit-status", code=None).returncode
    assert not (ws.path / "fabci-out/healthy-hosts.txt").exists()
    eventually(lambda: not [one for one in hosts.processes() if one.name() == "tcp_probe"])


PIPELINE = """
[[job]]
name = "fabric"
{check}

[[job]]
name = "test"
needs = ["fabric"]
task = "run-loopback-app --hosts ./healthy.txt --name where --command hostname"
"""
STRICT = 'task = "check-fabric --hosts h[1-4] --healthy healthy.txt"'
TOLERANT = """run = '''
fabci check-fabric --hosts 'h[1-4]' --healthy healthy.txt --out fabric || test $? = 65
test "$(wc -l < healthy.txt)" -ge 2
'''"""


def run_pipeline(ws, hosts, first_job, code):
    ws.write("fabci.toml", PIPELINE.format(check=first_job))
    path = f"{BIN}:{os.environ['PATH']}"
    ws.run("run-pipeline", env={**hosts.env, **QUICK, "PATH": path}, code=code)


def test_a_pipeline_runs_its_tests_only_after_the_check_has_passed(ws, hosts):
    run_pipeline(ws, hosts, STRICT, 0)
    assert ws.log(ws.cases("test/")["where"]["outputs"][0]) == "h1\n"
    with blocked(hosts, "h1", "h2", "h3", "h4"):
        run_pipeline(ws, hosts, STRICT, 65)
    assert list(bad_cases(ws)) == ["h1"] and not ws.cases("test/")


def test_a_pipeline_can_go_on_with_the_healthy_hosts(ws, hosts):
    with blocked(hosts, "h1", "h2", "h3", "h4"):
        run_pipeline(ws, hosts, TOLERANT, 0)
    assert ws.log(ws.cases("test/")["where"]["outputs"][0]) == "h2\n"


def test_a_failed_check_ends_a_chain_of_tasks(ws, hosts):
    chain = ["check-fabric", "run-loopback-app", "--name", "where", "--command", "hostname"]
    with blocked(hosts, "h1", "h2"):
        ws.run(*chain, env={**hosts.env, **QUICK, "FABCI_HOSTS": "h1,h2"}, code=65)
    assert ws.outcomes().get("where") != "passed"
