import contextlib
import hashlib
import os
import subprocess
from pathlib import Path

import psutil
import pytest
from hypothesis import settings

from fabci.execution.files import remove_tree
from tests import parts
from tests.lab.aws import Server
from tests.lab.schema import validator
from tests.lab.workspace import ROOT, Workspace, from_pypi, is_foreign, lacking, require

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")

_BUILD_TOOLS = ("autoreconf", "automake", "libtoolize", "apt-get")
_BUILD_CODE = ("ci/fabci/builds", "ci/fabci/execution/machine/toolchain.py")
"""The code that makes a build. Recipes and compilers are in fabci's own key for it."""


def pytest_addoption(parser):
    parser.addoption(
        "--part", choices=(parts.FAST, *parts.FULL), help="run only this part (see tests/parts.py)"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Mark the slow tests, keep those of `--part`, and share them out among xdist's workers."""
    chosen, others = [], []
    for item in items:
        part = parts.part_of(item.nodeid, bool(item.get_closest_marker("slow")))
        if part != parts.FAST:
            item.add_marker(pytest.mark.slow)
        if group := _worker_group(item):
            item.add_marker(pytest.mark.xdist_group(group))
        (chosen if config.getoption("part") in (None, part) else others).append(item)
    config.hook.pytest_deselected(items=others)
    # The main job goes first, so that it does the download and the build, as `make run` does.
    items[:] = sorted(chosen, key=lambda item: "main_job" not in item.fixturenames)


def _worker_group(item):
    """A file's tests stay with one worker, and so do all that need the real libfabric.

    The fault campaign is one long file, so its tests go to whichever worker is free.
    """
    if item.path.parent.name == "campaign":
        return None
    if "kept_cache" in item.fixturenames:
        return "libfabric"
    return f"{item.path.parent.name}.{item.path.stem}"


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    for name in filter(is_foreign, list(os.environ)):
        monkeypatch.delenv(name)


def _watched(workspace):
    """Every test also checks that fabci left nothing behind."""
    yield workspace
    left = workspace.leftovers()
    for process in workspace.processes() if left else ():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    assert not left


@pytest.fixture
def ws(tmp_path):
    yield from _watched(Workspace(tmp_path))


@pytest.fixture(scope="session")
def schema(pytestconfig):
    return validator(pytestconfig.cache.mkdir("schema"))


@pytest.fixture(scope="session")
def kept_cache(pytestconfig):
    """The fabci cache that keeps real builds from one run of the tests to the next.

    It is named after a digest of fabci's build code, so a change there is tested by a new build.
    `TEST_FABCI_CACHE` names a directory to use instead, whatever the code.
    """
    if named := os.environ.get("TEST_FABCI_CACHE"):
        return Path(named).absolute()
    digest = hashlib.sha256()
    for place in (ROOT / name for name in _BUILD_CODE):
        for path in sorted(place.rglob("*.py")) or [place]:
            digest.update(path.read_bytes())
    cache = pytestconfig.cache.mkdir("builds") / digest.hexdigest()[:12]
    for outdated in set(cache.parent.iterdir()) - {cache}:
        with contextlib.suppress(OSError):  # another worker is removing it too
            remove_tree(outdated)
    return cache


@pytest.fixture(scope="session")
def real_cache(kept_cache, tmp_path_factory):
    """A cache that holds real libfabric."""
    require(*_BUILD_TOOLS)
    Workspace(tmp_path_factory.mktemp("build"), kept_cache).run("build", fork=False)
    return kept_cache


@pytest.fixture(scope="session")
def main_job(kept_cache, tmp_path_factory):
    """The workspace and the output of what `make run` does, on real libfabric."""
    require(*_BUILD_TOOLS)
    workspace = Workspace(tmp_path_factory.mktemp("main-job"), kept_cache)
    tasks = ("new-report", "run-fabtests")
    return workspace, workspace.run(*tasks, program="inv", fork=False, code=None)


@pytest.fixture(scope="session")
def intel_mpi_home(tmp_path_factory):
    return from_pypi(tmp_path_factory.mktemp("impi"), "impi-rt", "impi-devel", "intel-openmp")


@pytest.fixture(scope="session")
def moto_server(tmp_path_factory):
    """There can be only one: moto keeps its state in the process."""
    server = Server(tmp_path_factory.mktemp("moto"))
    yield server
    server.close()


@pytest.fixture
def real(real_cache, tmp_path):
    """A workspace whose cache holds real libfabric."""
    yield from _watched(Workspace(tmp_path, real_cache))


@pytest.fixture(scope="session")
def binary(tmp_path_factory):
    """The lab's googletest program, alone in its directory."""
    require("g++", "gdb")
    if not Path("/usr/include/gtest/gtest.h").exists():
        lacking("libgtest-dev")
    path = tmp_path_factory.mktemp("gtest") / "my tests"
    source = ROOT / "tests/lab/gtest_program.cc"
    subprocess.run(["g++", "-g", source, "-o", path, "-lgtest", "-pthread"], check=True)
    return path
