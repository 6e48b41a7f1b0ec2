"""Jobs and builds in real Apptainer and Podman containers, from images that are made here.

An image has its own /etc and borrows this machine's /usr, so it has a compiler and weighs nothing.
"""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.lab.hosts import lab
from tests.lab.pipelines import job, toml
from tests.lab.projects import quick_project
from tests.lab.workspace import eventually, from_conda_forge, require

STUCK = "env -i setsid sh -c 'while :; do echo >>beats; sleep 0.05; done' & sleep 600"


class Images:
    """Makes images, and the `[containers]` tables for them."""

    def __init__(self, ws, runtime):
        self.ws, self.runtime, self.tables = ws, runtime, {}

    def make(self, name, version="1"):
        root = self.ws.path.parent / f"root-{name}-{version}"
        for directory in ("usr", "etc/alternatives", "tmp", "var/tmp", "proc", "sys", "dev"):
            (root / directory).mkdir(parents=True)
        for link in ("bin", "sbin", "lib", "lib64"):
            (root / link).symlink_to(f"usr/{link}")
        (root / "etc/os-release").write_text(f"ID={name}\nVERSION_ID={version}\n")
        if self.runtime == "podman":
            archive = shutil.make_archive(root, "tar", root)
            self.run("podman", "import", archive, image := f"localhost/{name}")
            options = []
        else:
            self.run("mksquashfs", root, squashed := f"{root}.squashfs", "-all-root")
            (image := self.ws.path.parent / f"{name}.sif").unlink(missing_ok=True)
            self.run("apptainer", "sif", "new", image)
            kind = ("--datatype=4", "--parttype=2", "--partfs=1", "--partarch=2")
            self.run("apptainer", "sif", "add", *kind, image, squashed)
            options = ["--userns"]  # as for any user, even if the tests run as root
        mounts = '["/usr", "/etc/alternatives"]'
        self.tables[name] = f'{self.runtime} = "{image}"\nmounts = {mounts}\noptions = {options}'

    def settings(self, *jobs):
        tables = "".join(f"[containers.{name}]\n{text}\n" for name, text in self.tables.items())
        self.ws.write("fabci.toml", toml(*jobs, before=f"{tables}[recipes.hello]"))

    def run(self, *argv):
        return subprocess.check_output(argv, env=self.ws.env, text=True)

    def stored_containers(self):
        return self.run("podman", "ps", "--all", "--quiet") if self.runtime == "podman" else ""

    def is_quiet(self):
        (beats := self.ws.path / "beats").write_text("")
        subprocess.run(["sleep", "0.5"])
        return not beats.read_text()


@pytest.fixture(scope="session")
def apptainer_bin(tmp_path_factory):
    if found := shutil.which("apptainer"):
        return Path(found).parent
    return from_conda_forge(tmp_path_factory.mktemp("conda") / "apptainer", "apptainer") / "bin"


@pytest.fixture(params=["apptainer", "podman"])
def images(request, ws, tmp_path_factory):
    if request.param == "podman":
        require("podman", "runc")
        store = tmp_path_factory.mktemp("store")
        run = Path(f"/tmp/fabci-test-{os.getpid()}")  # Podman allows 50 characters.
        request.addfinalizer(lambda: shutil.rmtree(run, ignore_errors=True))
        storage = f'[storage]\ndriver = "vfs"\ngraphroot = "{store}"\nrunroot = "{run}"\n'
        engine = f'[engine]\nruntime = "runc"\ntmp_dir = "{run}/tmp"\nevents_logger = "none"\n'
        ws.env["CONTAINERS_STORAGE_CONF"] = str(ws.write("../storage.conf", storage))
        ws.env["CONTAINERS_CONF"] = str(ws.write("../containers.conf", engine))
    else:
        ws.env["PATH"] += f":{request.getfixturevalue('apptainer_bin')}"
        ws.env["APPTAINER_CONFIGDIR"] = str(tmp_path_factory.mktemp("apptainer"))
    (made := Images(ws, request.param)).make("alpha")
    yield made
    assert not made.stored_containers()


@pytest.mark.slow
def test_images_are_an_axis_of_the_matrix(images):
    ws = images.ws
    images.make("beta")
    shown = "$ID|$GIVEN|$LD_LIBRARY_PATH|${CPATH-unset}"
    code = f'. /etc/os-release; echo "{shown}" >{{os}}; test $ID = alpha'
    env = {"GIVEN": "a $(b) 'c'", "LD_LIBRARY_PATH": "/own"}
    matrix = {"matrix": {"os": ["alpha", "beta"]}, "container": "{os}"}
    build = f"build --project hello --source {quick_project(ws)}"
    images.settings(job("run", code, env=env, **matrix), job("build", task=build, **matrix))
    ws.run("run-pipeline", env={"CPATH": "/of/the/controller"}, code=1)
    outcomes = ws.outcomes("pipeline")
    assert outcomes.pop("run(beta)") == "failed" and set(outcomes.values()) == {"passed"}
    assert (ws.path / "beta").read_text().startswith("beta|a $(b) 'c'|/own")
    assert (ws.path / "beta").read_text().endswith("|unset\n")
    builds = [ws.suites()[f"build(hello-gcc-reg-{name})"] for name in ("alpha", "beta")]
    assert [one["properties"]["platform"].split()[1] for one in builds] == ["alpha", "beta"]


@pytest.mark.slow
def test_a_build_is_kept_until_its_image_changes(images):
    ws = images.ws
    source = quick_project(ws)
    script = (source / "configure").read_text()
    (source / "configure").write_text(f"{script}\ncat /etc/os-release\n")
    images.settings()
    build = ("build", "--project", "hello", "--source", source, "--container", "alpha")
    first = ws.run(*build).stdout.splitlines()[-1]
    assert "ID=alpha" in ws.log(ws.only_case()["outputs"][0])
    assert images.run(f"{first}/bin/hello") == "hello\n"
    assert "from the cache" in ws.run(*build).stderr
    images.make("alpha", version="2")
    assert ws.run(*build).stdout.splitlines()[-1] != first


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["interrupt", "kill everything"])
def test_a_container_ends_with_its_run(images, ending):
    ws = images.ws
    images.settings(job("stuck", STUCK, container="alpha"))
    running = ws.start("run-pipeline")
    eventually(lambda: (ws.path / "beats").exists() or running.poll() is not None)
    if ending == "interrupt":
        running.send_signal(signal.SIGINT)
        ws.finish(running, 130)
        assert images.is_quiet()
        eventually(lambda: not ws.leftovers(), 60)  # Podman may take longer than TERM allows.
        return
    ours = os.readlink("/proc/self/ns/pid")  # noqa: PTH115

    def in_the_container():
        return [p for p in ws.processes() if os.readlink(f"/proc/{p.pid}/ns/pid") != ours]  # noqa: PTH115

    spared = in_the_container()
    ws.kill_everything(spare=lambda: spared)
    ws.finish(running, -9)
    eventually(images.is_quiet, 30)
    removed = ws.run("cleanup").stdout
    assert images.runtime != "podman" or "removed container fabci-" in removed


@pytest.mark.slow
@pytest.mark.parametrize("images", ["apptainer"], indirect=True)
def test_a_batch_job_runs_in_a_container_on_its_node(images, tmp_path):
    code = '. /etc/os-release; echo "$ID on $(uname -n)"; sleep 600'
    images.settings(job("late", code, container="alpha", timeout=15))
    with lab(tmp_path, 2, "--slurm") as cluster:
        path = f"{cluster.env['PATH']}:{images.ws.env['PATH']}"
        env = {**cluster.env, "PATH": path}
        said = images.ws.run("run-pipeline", "--scheduler", "slurm", env=env, code=1).stderr
        assert "late | alpha on " in said
    assert images.ws.only_case()["reason"] == "timed out after 15 s"


@pytest.mark.parametrize(
    ("table", "more", "said"),
    [
        ("", {}, "needs either `apptainer`"),
        ('podman = "x"', {"container": "alpah"}, 'Did you mean "alpha"'),
        ('podman = "x"', {"nodes": 2}, "runs on one node"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(ws, table, more, said):
    jobs = toml(job("a", **{"container": "alpha", **more}), before=f"[containers.alpha]\n{table}")
    ws.write("fabci.toml", jobs)
    assert said in ws.run("run-pipeline", code=2).stderr
