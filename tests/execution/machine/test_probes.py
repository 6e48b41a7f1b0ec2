import os
import shutil
import subprocess
from pathlib import Path

import pytest
from packaging.version import Version

from fabci.execution.machine.cpus import executor_cpus, usable_cpus
from fabci.execution.machine.devices import Network, find_cuda
from fabci.execution.machine.view import Machine, may_ptrace, version_in
from tests.lab.hardware import cluster_node, write_all
from tests.lab.netns import ADDRESS, INTERFACE, own_network
from tests.lab.workspace import BIN, lacking, require


def test_the_tasks_on_a_node_with_infiniband(ws, tmp_path):
    def answer(*arguments, code=0, **env):
        env["PATH"] = cluster_node(tmp_path / "node")
        return ws.run(*arguments, env=env, code=code).text.split()

    assert answer("machine.get-active-ib-devices") == ["mlx5_0:1", "mlx4_0:1"]
    assert answer("machine.get-ib-devices", "PORT_DOWN") == ["mlx4_0:2"]
    assert answer("machine.get-active-ip-ifaces") == ["eno1", "ib1"]
    assert answer("machine.get-ifaddr", "eno1") == ["198.51.100.7", "198.51.100.8"]
    assert answer("machine.get-non-rdma-ip-addr") == ["198.51.100.7"]
    assert answer("machine.check-machine") == []
    assert "mlx4_0:2" in answer("machine.check-machine", code=65, SECOND="INIT")
    answer("machine.get-ifaddr", "eth9", code=2)
    assert answer("machine.get-ifaddr", "ib1", FABCI_HOSTS="h1") == ["203.0.113.7"]
    assert "--host:" in answer("machine.check-machine", "--host", "h1,h2", code=2)


def test_the_rdma_address_needs_a_real_guid(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", cluster_node(tmp_path))
    assert Network(Machine(tmp_path)).rdma_address() == "203.0.113.7"
    write_all(tmp_path, {"sys/class/infiniband/mlx5_0/node_guid": "0000:0000:0000:0000\n"})
    assert Network(Machine(tmp_path)).rdma_address() is None


def test_without_the_tools_sysfs_is_read(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    states = {"a/ports/1/state": "4: ACTIVE\n", "a/ports/2/state": "2: INIT\n"}
    write_all(tmp_path / "sys/class/infiniband", states)
    assert (Network(Machine(tmp_path)).ib_ports(), Network(Machine(tmp_path)).ib_ports("INIT")) == (
        ["a:1"],
        ["a:2"],
    )


@pytest.mark.parametrize("has_ip", [True, False])
def test_a_real_network(ws, has_ip):
    within = [*own_network(), *([] if has_ip else ["env", f"PATH={ws.tmp}"])]
    tasks = ["machine.get-active-ip-ifaces", "machine.get-non-rdma-ip-addr"]
    result = ws.run(*tasks, "machine.get-rdma-device-ip-addr", within=within)
    assert result.stdout.split() == [INTERFACE, ADDRESS]


def test_cuda(tmp_path, monkeypatch):
    assert "driver" in find_cuda("a", "b", Machine(tmp_path)).missing
    monkeypatch.setenv("PATH", cluster_node(tmp_path))
    cuda = find_cuda("no/such", "no/such", Machine(tmp_path))
    assert (cuda.missing, cuda.gpus, cuda.has_peer_memory, cuda.has_gdrcopy) == ("", 3, True, False)


def test_cpu_lists_and_affinity(ws):
    assert ws.run("machine.expand-cpulist", "0-2,17").stdout.split() == ["0", "1", "2", "17"]
    last = max(os.sched_getaffinity(0))
    assert ws.run("machine.slice-affinity", "9999").stdout == f"{last}\n"
    assert ws.run("machine.parallel-jobs", within=["taskset", "-c", str(last)]).stdout == "1\n"
    bad = ws.run("machine.slice-affinity", "0", env={"EXECUTOR_NUMBER": "x"}, code=2)
    assert "EXECUTOR_NUMBER" in bad.stderr


def test_each_executor_has_its_pair_of_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    jenkins = {"JENKINS_RUN_TESTS": "yes"}
    assert [executor_cpus({**jenkins, "EXECUTOR_NUMBER": n}) for n in "35"] == [[6, 7], [2, 3]]
    assert executor_cpus({"EXECUTOR_NUMBER": "3", "BUILD_NUMBER": "1"}) == []


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/ci/job\n", {"ci/cpu.max": "250000 100000", "ci/job/cpu.max": "max 100000"}),
        (
            "4:cpu,cpuacct:/job\n3:memory:/job\n",
            {"cpu,cpuacct/job/cpu.cfs_quota_us": "300", "cpu,cpuacct/job/cpu.cfs_period_us": "100"},
        ),
    ],
)
def test_the_quota_of_any_enclosing_cgroup_counts(tmp_path, monkeypatch, membership, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    write_all(tmp_path, {**files, "self": membership})
    assert usable_cpus(tmp_path, tmp_path / "self") == [0, 1, 2]


def test_ptrace_and_versions(tmp_path):
    for name, mask in {"all": "000001ffffffffff", "docker": "00000000a80425fb"}.items():
        write_all(tmp_path / name, {"proc/self/status": f"CapBnd:\t{mask}\n"})
    assert may_ptrace(Machine(tmp_path / "all")) and not may_ptrace(Machine(tmp_path / "docker"))
    assert version_in("gcc (Ubuntu 9.4.0-1ubuntu1~20.04) 10.2.1 20210110\n") == Version("10.2.1")
    assert version_in("valgrind-3.9.0") < Version("3.10")


@pytest.fixture(scope="module")
def lmod(tmp_path_factory):
    """Debian cannot install it beside Environment Modules, so it is only unpacked."""
    require("lua5.3", "tclsh", "apt-get")
    directory = tmp_path_factory.mktemp("lmod")
    fetch = "apt-get download lmod && dpkg -x lmod*.deb ."
    if subprocess.run(fetch, shell=True, cwd=directory, capture_output=True).returncode:
        lacking("Lmod")
    return directory / "usr/share/lmod/lmod/libexec/lmod"


@pytest.fixture(params=["Environment Modules", "Lmod"])
def shell(request, ws):
    """Runs a script that has fabci and these modules."""
    modules = {
        "dev/tool/1.0": "prepend-path PATH /opt/tool/bin\nsetenv TOOL {a b'c $(d)}",
        "dev/tool/.version": 'set ModulesVersion "1.0"',
        "dev/.modulerc": "module-alias dev/latest-tool dev/tool/1.0",
        "dev/broken/1": "module load dev/tool\nerror oops",
    }
    write_all(ws.path / "modules", {name: f"#%Module\n{text}\n" for name, text in modules.items()})
    env = {**ws.env, "MODULEPATH": str(ws.path / "modules"), "HOME": str(ws.path)}
    env["PATH"] = f"{BIN}:{env['PATH']}"
    if request.param == "Lmod":
        env["LMOD_CMD"] = str(request.getfixturevalue("lmod"))
    else:
        require("modulecmd")
    return lambda script: subprocess.run(
        [shutil.which("sh"), "-c", script], env=env, cwd=ws.path, capture_output=True, text=True
    ).stdout.splitlines()


@pytest.mark.parametrize("name", ["dev/tool", "dev/tool/1.0", "dev/latest-tool"])
def test_a_real_module_loads_and_unloads(shell, name):
    show = 'echo "${PATH%%:*} ${TOOL-unset}"'
    load, unload = f"fabci machine.module-load {name}", "fabci machine.module-unload dev/tool"
    assert shell(f'eval "$({load})"; {show}; eval "$({unload})"; {show}') == [
        "/opt/tool/bin a b'c $(d)",
        f"{Path(BIN)} unset",
    ]


@pytest.mark.parametrize("name", ["dev/too", "dev/tool/2.0", "dev/broken"])
@pytest.mark.slow
def test_a_module_that_does_not_load_is_said_not_to(shell, name):
    script = (
        f"fabci machine.module-load {name}; echo $?; fabci machine.module-unload {name}; echo $?"
    )
    assert shell(script) == ["65", "0"]
