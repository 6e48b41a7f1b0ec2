"""fabci as its users get it: installed in an environment of its own, away from this checkout."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.lab.projects import commit, git, stand_in_libfabric
from tests.lab.workspace import ROOT, require

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """What the package is made of, with the edits that are not committed."""
    require("git")
    copy = tmp_path_factory.mktemp("repository")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    shutil.copytree(ROOT / "ci", copy / "ci", ignore=shutil.ignore_patterns("__pycache__"))
    commit(copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    place = tmp_path_factory.mktemp("wheel")
    subprocess.run([*PIP, "wheel", *OFFLINE, "-w", place, repository], check=True)
    return next(place.glob("fabci-*.whl"))


@pytest.fixture(params=["wheel", "git"])
def package(request, repository):
    is_wheel = request.param == "wheel"
    return request.getfixturevalue("wheel") if is_wheel else f"git+{repository.as_uri()}"


def install(ws, package, *, offline):
    """Returns the environment's bin. Offline, it borrows the dependencies of this one."""
    ws.env.pop("PYTHONPATH", None)
    home = ws.path.parent / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    (site,) = home.glob("lib/*/site-packages")
    if offline:  # Python reads no .pth file there, so an editable fabci stays out
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = [*OFFLINE, "--ignore-installed"] if offline else ["-c", ROOT / "constraints.txt"]
    command = [*PIP, "--python", home / "bin/python", "install", "--no-compile", *options, package]
    subprocess.run(command, check=True, env=ws.env)
    where = ws.run("-c", "import fabci; print(fabci.__file__)", program=home / "bin/python")
    assert where.stdout.strip() == str(site / "fabci/__init__.py")
    return home / "bin"


def assert_whole_page(ws):
    page = (ws.path / "fabci-out/report.html").read_text()
    for asset in ("main.js", "page.css"):
        assert (
            max((ROOT / "ci/fabci/reports/html/assets" / asset).read_text().split(), key=len)
            in page
        )


def test_the_wheel_holds_every_file_of_the_package(repository, wheel):
    tracked = {name.removeprefix("ci/") for name in git(repository, "ls-files", "ci").splitlines()}
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert held == tracked
    assert {"fabci/config/programs/ring/Makefile", "fabci/execution/ssh/remote.sh"} <= held


def test_the_installed_copy_runs_a_job_a_pipeline_and_init(ws, package):
    fabci = install(ws, package, offline=True) / "fabci"
    source = stand_in_libfabric(ws)
    ws.run("new-report", "run-fabtests", "--source", source, program=fabci)
    assert set(ws.outcomes("fabtests").values()) == {"passed"}
    assert_whole_page(ws)
    ws.write("libfabric/configure.ac", "AC_INIT([libfabric], [2.1.0])\n")
    ws.run("init", program=fabci, cwd=source)
    ws.run("run-pipeline", "--job", "fabtests(gcc-dbg-udp)", program=fabci, cwd=source)
    assert set(ws.outcomes("fabtests(gcc-dbg-udp)/", "libfabric/fabci-out").values()) == {"passed"}


def test_the_installed_copy_finds_its_pipelines_and_programs(ws, package):
    fabci = install(ws, package, offline=True) / "fabci"
    aws = {"FABCI_EC2_REGION": "us-west-2"}
    for path in (ROOT / "ci/fabci/pipelines").glob("*.toml"):
        shown = ws.run("run-pipeline", "--use", path.stem, "--dry-run", program=fabci, env=aws)
        assert str(fabci.parent) in shown.stdout and str(ROOT / "ci") not in shown.stdout
    assert "_fabci_bash" in ws.run("--print-completion-script", "bash", program=fabci).stdout


def test_only_this_repository_has_sessions_for_its_pythons(ws):
    assert "pythons" not in ws.run("-l", program="nox").stdout
    listed = ws.run("-l", program="nox", cwd=ROOT).stdout
    assert "- pythons-3.10 " in listed and listed.count("- pythons-") == 2


@pytest.mark.slow
def test_the_main_job_runs_with_only_the_declared_dependencies(real, main_job, package):
    programs = install(real, package, offline=False)
    real.run("new-report", "run-fabtests", program=programs / "fabci")
    assert real.outcomes("fabtests") == main_job[0].outcomes("fabtests")
    assert_whole_page(real)
    assert "run-fabtests" in real.run("--list", program=programs / "inv").stdout
    assert "fabtests(gcc-reg-tcp)" in real.run("-l", program=programs / "nox").stdout


def test_an_installed_plug_in_needs_no_settings(ws, wheel, tmp_path):
    example = shutil.copytree(ROOT / "examples/plugin", tmp_path / "example")
    shutil.copy(example / "echo", ws.path)
    home = install(ws, wheel, offline=True)
    subprocess.run([*PIP, "--python", home / "python", "install", *OFFLINE, example], check=True)
    shutil.rmtree(example)
    ws.write("fabci.toml", '[[job]]\nname = "mine"\ntask = "run-echo --size 12"\n')
    spool = {"FABCI_SPOOL_DIRECTORY": str(tmp_path / "spool")}
    ws.run("run-pipeline", "--scheduler", "spool", program=home / "fabci", env=spool)
    assert ws.outcomes("mine/") == {"version": "passed", "latency": "passed"}
    log = ws.write("tally.log", "== tally ==\nconnect: bad, no answer\n== end ==\n")
    ws.run("new-report", "junit-xml", "--log", log, program=home / "fabci", code=1)
    assert ws.outcomes() == {"connect": "failed"}


@pytest.mark.slow
def test_the_example_project_runs_from_the_wheel(ws, wheel):
    require("cmake", "clang", "mpicc", "mpiexec")
    shutil.copytree(ROOT / "examples/project", ws.path, dirs_exist_ok=True)
    home = install(ws, wheel, offline=True)
    ws.run("-m", "nox", program=home / "python")
    tests = {"ctest": ["intact", "damaged"], "tests": ["pingpong", "ring"]}
    cells = [f"frames-{c}-{m}" for c in ("gcc", "clang") for m in ("release", "debug")]
    for cell in cells:
        for kind, names in tests.items():
            assert ws.outcomes(f"{kind}({cell})") == dict.fromkeys(names, "passed")
    assert sorted(path.name[:-17] for path in ws.cache.glob("builds/*-*")) == sorted(cells)
    ws.run("run-pipeline", program=home / "fabci")
    assert list(ws.outcomes("pipeline").values()) == ["passed"] * 5
    assert ws.outcomes("sanitize/ctest") == dict.fromkeys(tests["ctest"], "passed")

    # No round trip takes no time, so this breaks the limit, which is only for one mode.
    settings = ws.path / "fabci.toml"
    settings.write_text(settings.read_text().replace("50_000", "0"))
    for mode, code in (("debug", 0), ("release", 1)):
        flags = ["--filter", "pingpong", "--mode", mode]
        said = ws.run("new-report", "run-tests", *flags, program=home / "fabci", code=code).text
    assert "over the limit of 0" in said
