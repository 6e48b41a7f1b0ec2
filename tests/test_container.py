import json
import os
import runpy
import shlex
import shutil
import subprocess

import pytest
import yaml

from fabci.execution.machine.packages import PACKAGES
from tests.lab.checkers import from_conda_forge, schema_checker
from tests.lab.containers import Image, checked
from tests.lab.projects import autotools_project
from tests.lab.workspace import ROOT, require

DOCKER = ROOT / "docker"
LEFT_OUT = runpy.run_path(str(DOCKER / "packages.py"))["LEFT_OUT"]
SERVICES = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]


def cluster(home, role, code=0, **env):
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "CLUSTER_NODES": "a,b", **env}
    done = subprocess.run([DOCKER / "cluster.sh", role], env=env, capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done.stderr


def test_only_packages_that_fabci_names_are_left_out_and_none_that_a_run_needs():
    assert LEFT_OUT.issubset(need.package for need in PACKAGES if need.job in ("test", "full"))


def test_the_compose_file_lists_each_of_its_nodes():
    nodes = [one["hostname"] for one in SERVICES.values() if one["command"][-1] == "node"]
    assert {one["environment"]["CLUSTER_NODES"] for one in SERVICES.values()} == {",".join(nodes)}


def test_the_entry_point_passes_shellcheck():
    require("shellcheck")
    checked("shellcheck", DOCKER / "cluster.sh")


def test_each_cluster_has_private_keys_of_its_own_and_keeps_them(tmp_path):
    def keys(home, **env):
        cluster(home, "setup", **env)
        paths = [home / ".cluster" / name for name in ("host_key", "user_key", "munge.key")]
        assert not any(path.stat().st_mode & 0o077 for path in paths)
        return {path.read_bytes() for path in paths}

    require("ssh-keygen")
    first = keys(tmp_path / "one")
    assert len(first | keys(tmp_path / "two")) == 6
    (tmp_path / "one/.ssh/config").write_text("mine")
    assert keys(tmp_path / "one", CLUSTER_NODES="a,b,c") == first
    assert "NodeName=a,b,c " in (tmp_path / "one/.cluster/slurm.conf").read_text()
    assert (tmp_path / "one/.ssh/config").read_text() == "mine"


def test_the_entry_point_names_mistakes(tmp_path):
    assert "CLUSTER_NODES must" in cluster(tmp_path, "setup", 2, CLUSTER_NODES="a b")
    assert "CLUSTER_CPUS must" in cluster(tmp_path, "setup", 2, CLUSTER_CPUS="0")
    assert "the role must be" in cluster(tmp_path, "tail", 2)
    assert "run fabci-cluster setup first" in cluster(tmp_path, "node", 2)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_compose_file_fits_its_schema_and_compose_reads_it(tmp_path):
    path, faults = DOCKER / "compose.yaml", schema_checker(tmp_path / "pypi")
    assert faults("compose-spec", path) == ""
    (tmp_path / "misspelt.yaml").write_text(path.read_text().replace("hostname", "hostnme"))
    assert "hostnme" in faults("compose-spec", tmp_path / "misspelt.yaml")
    tools = from_conda_forge(tmp_path / "conda", "docker-compose=5.5.1").parent
    compose = next(found for found in tools.rglob("docker-compose") if found.is_file())
    read = json.loads(checked(compose, "-f", path, "config", "--format=json", env={"BASE": "mine"}))
    build = read["services"]["setup"]["build"]
    assert (build["context"], build["args"]) == (str(ROOT), {"BASE": "mine"})


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    image = Image(tmp_path_factory.mktemp("image"))
    try:
        image.import_base()
        image.build()
        yield image
    finally:
        shutil.rmtree(image.base)  # some gigabytes


@pytest.mark.slow
def test_the_image_has_its_packages_and_no_keys_and_is_not_root(image):
    assert image.run("id", "-u").strip() == "1000"
    shown = image.run("fabci", "doctor", "--all")
    tools = shown.partition("Tools\n")[2].partition("Compilers\n")[0]
    states = {line.split()[1]: line.split()[0] for line in tools.splitlines()}
    assert set(states) == {need.package for need in PACKAGES}
    assert {name for name, state in states.items() if state != "ok"} <= LEFT_OUT
    root = image.root
    assert not [*root.glob("etc/ssh/*key*"), *root.glob("etc/munge/*"), *root.glob("home/*/.ssh")]


@pytest.mark.slow
def test_a_user_builds_and_tests_in_the_image(ws, image):
    def inside(*words):
        return image.run(*words, flags=["-v", f"{ws.path}:/work", "--workingdir", "/work"])

    autotools_project(ws)
    ws.write("fabci.toml", 'project = "hello"\nrecipes.hello.source = "hello"')
    checked("chown", "-R", "1000:1000", ws.path)
    for compiler in ("gcc", "clang"):
        prefix = inside("fabci", "build", "--compiler", compiler).splitlines()[-1]
        inside("fabci", "run-loopback-app", "--command", f"{prefix}/bin/hello", "--name", compiler)
    shutil.copy(ROOT / "ci/fabci/config/programs/ring/ring.c", ws.path)
    for mpi, flags in (("openmpi", "--oversubscribe"), ("mpich", "")):
        inside(f"mpicc.{mpi}", "-o", mpi, "ring.c")
        ring = f"mpiexec.{mpi} {flags} -n 2 /work/{mpi}"
        inside("fabci", "run-loopback-app", "--command", ring, "--name", mpi)
    inside("fabci", "exit-status")
    outcomes = ws.outcomes()
    assert {outcomes[name] for name in ("gcc", "clang", "openmpi", "mpich")} == {"passed"}


PIPELINE = """
[[job]]
name = "both"
nodes = 2
run = "srun hostname > ran"
"""


@pytest.mark.slow
def test_the_services_make_a_cluster_with_ssh_and_slurm(ws, image):
    def inside(name, *words):
        variables = {**SERVICES[name]["environment"], "CLUSTER_CPUS": 4}
        return shlex.join(["become", name, *(f"{k}={v}" for k, v in variables.items()), *words])

    addresses = {name: f"10.77.0.{number}" for number, name in enumerate(SERVICES, 1)}
    daemons = [name for name in SERVICES if name != "setup"]
    hosts = [f"{addresses[name]} {SERVICES[name]['hostname']}\n" for name in daemons]
    ws.write("hosts", "".join(["127.0.0.1 localhost\n", *hosts]))
    ws.write("home/fabci.toml", PIPELINE)
    checked("chown", "-R", "1000:1000", ws.path / "home")
    ready = inside("head", *SERVICES["head"]["healthcheck"]["test"][1:])
    hello = "ucx_perftest -p {port}"
    pair = ["--server", hello, "--client", hello + " {server} -t tag_lat -n 10 -w 1"]
    script = [
        f". {shlex.quote(str(ROOT / 'tests/lab/compose.sh'))}",
        *(f"connect {name} {address}" for name, address in addresses.items()),
        f"({inside('setup', *SERVICES['setup']['command'])})",
        *(f"{inside(name, *SERVICES[name]['command'])} & {name}=$!" for name in daemons),
        f"until ({ready}); do kill -0 $head $node1 $node2; ((SECONDS < 300)); sleep 1; done",
        f"({inside('head', 'fabci', 'run-pipeline', '--scheduler', 'slurm')})",
        f"({inside('head', 'fabci', 'run-client-server-app', '--hosts=node1,node2', *pair)})",
        # A service stops on TERM, and fails when one of its daemons ends.
        "kill $node2; wait $node2",
        f"if ({ready}); then exit 1; fi",
        'kill "$(< "$BASE/tmp-node1/cluster/munge.pid")"; wait $node1 || echo "node1: $?"',
    ]
    namespaces = ["unshare", "-nmpf", "--mount-proc", "--kill-child"]
    env = {"PATH": os.environ["PATH"], "ROOT": str(image.root), "BASE": str(ws.path)}
    assert "node1: 65" in checked(*namespaces, "bash", "-c", "\n".join(script), env=env)
    assert sorted((ws.path / "home/ran").read_text().split()) == ["node1", "node2"]
    assert set(ws.outcomes(out="home/fabci-out").values()) == {"passed"}
