import contextlib
import os
from pathlib import Path

import psutil
import pytest
from hypothesis import settings

from tests.lab.aws import Server
from tests.lab.schema import validator
from tests.lab.workspace import Workspace, from_pypi, is_foreign, require

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")

REAL_CACHE = os.environ.get("TEST_FABCI_CACHE")
"""A cache to keep the real libfabric in between test runs. By default it is built each time."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests stay with one worker, and so do all that need the one real libfabric."""
    for item in items:
        group = "libfabric" if "main_job" in item.fixturenames else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=lambda item: "main_job" not in item.fixturenames)  # the longest goes first


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    for name in filter(is_foreign, list(os.environ)):
        monkeypatch.delenv(name)


def _watched(workspace):
    """Every test also checks that fabci left nothing behind."""
    yield workspace
    left = workspace.leftovers()
    for process in workspace.processes():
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
def main_job(tmp_path_factory):
    """The workspace and the output of what `make run` does, on real libfabric."""
    require("autoreconf", "automake", "libtoolize", "apt-get")
    workspace = Workspace(tmp_path_factory.mktemp("main-job"), REAL_CACHE and Path(REAL_CACHE))
    tasks = ("new-report", "run-fabtests")
    return workspace, workspace.run(*tasks, program="inv", fork=False, code=None)


@pytest.fixture(scope="session")
def real_cache(request, tmp_path_factory):
    """A cache that holds real libfabric."""
    if not REAL_CACHE:
        return request.getfixturevalue("main_job")[0].cache
    Workspace(tmp_path_factory.mktemp("build"), Path(REAL_CACHE)).run("build")
    return Path(REAL_CACHE)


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
def real(main_job, tmp_path):
    """A workspace whose cache holds real libfabric."""
    yield from _watched(Workspace(tmp_path, main_job[0].cache))
