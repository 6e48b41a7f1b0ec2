"""`ec2.install` on real SSH hosts, each with its own home directory."""

import json
import shlex
from pathlib import Path

import pytest

from tests.lab.hosts import lab
from tests.lab.installer import Site, toml
from tests.lab.workspace import eventually, require

EQUIP = """import json
from fabci.cloud.install.provisioning import provision
from fabci.runtime.definition import Trait
from fabci.tasks import namespace
from fabci.tasks.flags import HOSTS, OUT
from fabci.tasks.definition import fabci_task

@fabci_task(HOSTS, OUT, traits=Trait.ON_HOSTS)
def layer(call):
    "Print the settings that an installation leads to."
    call.answer = json.dumps(provision(call.context))

namespace.add_task(layer)
"""
BOTH = ("--hosts", "h1,h2")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    require("git", "make")
    made = Site(tmp_path_factory.mktemp("site"))
    made.miniature_libfabric()
    return made


@pytest.fixture(scope="module")
def hosts(site, tmp_path_factory):
    with lab(tmp_path_factory.mktemp("hosts"), 2, *site.lab_flags) as made:
        assert made.ssh("h1", "echo $HOME").stdout.strip() == str(site.home)
        yield made


@pytest.fixture
def configure(ws, site, hosts):
    def configure(tables=None, **changes):
        ws.write("fabci.toml", toml({"install": site.settings(**changes), **(tables or {})}))

    ws.env |= hosts.env
    configure()
    return configure


def layer_of(ws):
    ws.write("tasks.py", EQUIP)
    return json.loads(ws.run("layer", *BOTH, program="inv").stdout.splitlines()[-1])


def use(ws, layer):
    tables = {"fabtests": layer.pop("fabtests")}
    tables |= {f"{kind}.{name}": one for kind in layer for name, one in layer[kind].items()}
    ws.write("fabci.toml", toml(tables))


def test_hosts_are_equipped_at_once_and_suites_use_that(ws, site, hosts, configure):
    gate = shlex.quote(str(ws.path / "gate"))
    meet = f"touch {gate}.$(uname -n); until [ -e {gate}.h1 -a -e {gate}.h2 ]; do sleep 0.02; done"
    tables = {"ec2": {"gdr": True}, **site.nccl_stack()}
    configure(tables, installer_url=site.installer("meeting", meet))
    layer = layer_of(ws)
    ((name, suite),) = ws.suites().items()
    assert (name, suite["kind"]) == ("install(al2023-x86_64-tcp-gdr)", "build")
    assert ws.outcomes() == {"h1": "passed", "h2": "passed"}
    assert len(suite["properties"]["libfabric"]) == 40
    logs = {case["outputs"][0]["log"] for case in suite["cases"]}
    assert ["building fabtests" in ws.log({"log": log}) for log in logs] == [True, True]
    homes = [layer["mpis"]["impi"]["home"], layer["suites"]["nccl"]["home"]]
    programs = "ls {}/bin/mpiexec.hydra {}/bin/all_reduce_perf".format(*homes)
    assert hosts.ssh("h2", programs).returncode == 0 and not list(site.home.iterdir())

    use(ws, layer)
    ws.run("run-fabtests", *BOTH, "--suite", "unit")
    assert set(ws.outcomes("fabtests").values()) == {"passed"}
    require("mpirun")
    nccl = ["run-middleware", "--test", "nccl", "--prefix", site.repository / "files", "--dry-run"]
    plan = ws.run(*nccl).stdout
    assert f"{homes[1]}/bin/all_reduce_perf" in plan and f":{homes[1]}/lib:" in plan
    assert "build(" not in plan


def test_tcp_without_the_module_tests_the_installers_libfabric(ws, site, configure):
    configure(skip_kmod=True, impi=False)
    assert layer_of(ws) == {
        "fabtests": {"prefix": str(site.home / "opt/efa")},
        "mpis": {"ompi": {"home": "/usr", "preload": False}},
    }


def test_hosts_reach_each_other_and_keep_their_own_keys(ws, site, hosts, configure):
    own = "mkdir -p .ssh; printf 'ssh-rsa AAAA mine' >.ssh/authorized_keys; echo id >.ssh/id_rsa"
    config = "printf 'Compression yes\\nHost a\\n Port 5' >dotfile; ln -sf ../dotfile .ssh/config"
    hosts.ssh("h1", f"cd; rm -rf .ssh; {own}; {config}")
    keys = []
    for _ in range(2):
        said = ws.run("ec2.install", *BOTH, "--skip-kmod", "--no-impi").text
        keys.append(hosts.ssh("h1", "cat ~/.ssh/fabci/key").stdout.splitlines()[4])
    assert keys[0] != keys[1]
    files = [path for path in ws.path.parent.rglob("*") if path.is_file()]
    assert keys[1] not in said + "".join(path.read_text(errors="replace") for path in files)

    ssh = "ssh -F ~/.ssh/config -o BatchMode=yes -o GlobalKnownHostsFile=/dev/null"
    for here, there in [("h1", "h2"), ("h2", hosts.address("h1"))]:
        assert hosts.ssh(here, f"{ssh} {there} uname -n").stdout.strip() in {"h1", "h2"} - {here}
    mine, added = hosts.ssh("h1", "cat ~/.ssh/authorized_keys").stdout.splitlines()
    assert mine == "ssh-rsa AAAA mine" and added.startswith("ssh-ed25519 ")
    other = hosts.ssh("h1", f"test -L ~/.ssh/config && {ssh} -G a && cat ~/.ssh/id_rsa").stdout
    assert {"compression yes", "port 5", "id"} <= {*other.splitlines()} and "fabci/" not in other
    assert hosts.ssh("h1", "grep -c IdentityFile ~/dotfile").stdout == "1\n"


def test_a_failed_compile_is_a_failure_of_that_host(ws, site, configure):
    compile_ = "[ $(uname -n) = h1 ] || echo 'int a = ;' | gcc -fsyntax-only -xc -"
    site.add_ref("refs/heads/broken", **{"build.sh": compile_})
    ws.run("ec2.install", *BOTH, "--target-branch", "broken", code=1)
    assert ws.outcomes() == {"h1": "passed", "h2": "failed"}
    assert "while building libfabric: <stdin>:1:9: error: " in ws.cases()["h2"]["reason"]


def test_a_failed_download_is_infrastructure(ws, configure):
    url = "http://me:hunter22@127.0.0.1:9/efa.tar.gz?sig=0a1b2c3d"  # in the hosts' own network
    said = ws.run("ec2.install", *BOTH, "--installer-url", url, code=65).text
    assert all("cannot download http://127.0.0.1:9" in c["reason"] for c in ws.cases().values())
    said += "".join(p.read_text() for p in (ws.path / "fabci-out").rglob("*") if p.is_file())
    said += ws.run("ec2.install", *BOTH, "--installer-url", url, "--dry-run").text
    assert "Attempt 5 of 5" in said and "hunter22" not in said and "0a1b2c3d" not in said


def test_hosts_that_built_different_commits_do_not_pass(ws, site, configure):
    other = site.base / "other"
    moved = f"git clone -q --bare -b v1.9.x {site.repository} {other}-$(uname -n)"
    link = f'ln -sfn {other}-$(uname -n) "$HOME/repo"'
    move = f"[ $(uname -n) = h1 ] || git -C {other}-h2 branch -f v1.9.x v1.8.x"
    url = site.installer("moving", f"{moved}; {link}; {move}")
    configure(installer_url=url, repository=site.home / "repo", target_branch="v1.9.x")
    assert "the hosts must be alike, but libfabric is" in ws.run("ec2.install", *BOTH, code=65).text


def test_a_script_that_hangs_is_ended(ws, site, hosts, configure):
    configure(installer_url=site.installer("hanging", "sleep 1000"))
    ws.run("ec2.install", "--hosts", "h1", "--install-timeout", "1", code=1)
    assert ws.only_case()["reason"].startswith("timed out after 1 s while ")
    eventually(lambda: not hosts.processes())


@pytest.mark.slow
def test_a_lost_host_is_infrastructure(ws, site, hosts, configure):
    there = ws.path / "there"
    hang = f"[ $(uname -n) = h1 ] || {{ touch {there}; sleep 1000; }}"
    configure({"ssh": {"timeout": 4}}, installer_url=site.installer("losing", hang))
    process = ws.start("ec2.install", *BOTH)
    eventually(there.exists)
    hosts.cut("h2")
    try:
        ws.finish(process, 65)
        assert ws.outcomes() == {"h1": "passed", "h2": "error"}
        ws.run("ec2.install", *BOTH, code=65)
        assert ws.outcomes() == {"h1": "skipped", "h2": "error"}
    finally:
        hosts.mend("h2")
    eventually(lambda: ws.run("cleanup", code=None).returncode == 0)


@pytest.mark.parametrize("env", [{}, {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "h[1-2]"}])
def test_nothing_is_installed_without_hosts(ws, configure, env):
    assert "--hosts is required" in ws.run("ec2.install", code=2, env=env).stderr


@pytest.mark.slow
@pytest.mark.parametrize("preinstalled", [True, False])
def test_real_libfabric(real, tmp_path, preinstalled):
    require("mpirun", "mpicc")
    prefix = Path(real.run("build").stdout.splitlines()[-1])
    site = Site(tmp_path / "site")
    site.real_libfabric(real.cache)
    few = [f"--disable-{name}" for name in ("efa", "opx", "psm2", "psm3", "ucx", "usnic", "lpp")]
    few += ["--disable-static", "--disable-dependency-tracking", "CFLAGS=-O0"]  # for speed
    given = {"libfabric_path": prefix} if preinstalled else {"configure_flags": few}
    real.write("fabci.toml", toml({"install": site.settings(impi=False, **given)}))
    with lab(tmp_path, 2, *site.lab_flags) as hosts:
        real.env |= hosts.env
        use(real, layer_of(real))
        real.run("run-fabtests", *BOTH, "--filter", "^fi_(msg|rdm)$")
        real.run(
            "run-mpi-tests", "--project", "libfabric", "--test", "ring", "--mpi", "ompi", *BOTH
        )
    assert list(real.outcomes("fabtests").values()) == ["passed"] * 2
    assert real.outcomes("ring") == {"ring": "passed"}
