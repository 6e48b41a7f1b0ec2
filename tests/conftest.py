import collections
import contextlib
import gc
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from hypothesis import settings

from fabci.execution.files import remove_tree
from tests import parts
from tests.lab.aws import Server
from tests.lab.browser import Browser
from tests.lab.schema import validator
from tests.lab.workspace import ROOT, Workspace, from_pypi, is_foreign, lacking, require

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")

_BUILD_TOOLS = ("autoreconf", "automake", "libtoolize", "apt-get")
_BUILD_CODE = ("ci/fabci/builds", "ci/fabci/execution/machine/toolchain.py")
"""The code that makes a build. Recipes and compilers are in fabci's own key for it."""
_ONCE_FOR_ALL_WORKERS = ("kept_cache", "browser", "moto_server")
_WEIGHTS = {"kept_cache": 1000, "cluster": 5, "hosts": 3, "browser": 3, "ws": 1, "tmp_path": 0.2}
"""Roughly how much time each fixture adds to a test. Only the order of the groups depends on it."""
_QUICKER_BUILD = {
    "enable_static": "no",
    "enable_dependency_tracking": "no",
    "FABCI_BUILD_CCACHE": "false",
}
"""These halve the time of a first build, and leave its shared library and programs as they are.

configure takes its options from such variables too. Flags would change the build's key.
"""


def pytest_addoption(parser):
    parser.addoption(
        "--part", choices=(parts.FAST, *parts.FULL), help="run only this part (see tests/parts.py)"
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Make collection cheap, since every worker repeats it.

    Most of it is rewriting assertions, so the byte code is kept whatever PYTHONDONTWRITEBYTECODE
    says. What is collected stays to the end, so the garbage collector need not search it.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", False)
        gc.disable()
        try:
            return (yield)
        finally:
            gc.freeze()
            gc.set_threshold(50_000)  # as in fabci itself
            gc.enable()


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
    items[:] = _longest_first(chosen)


def _longest_first(items):
    """Order the groups of tests so that the last ones are short, and the workers end together.

    Real libfabric goes first, as it may have to be built. The main job is the first of all, so
    that it does the download and the build, as `make run` does.
    """
    weights = collections.Counter()
    for item in items:
        weights[_worker_group(item)] += sum(_WEIGHTS.get(name, 0) for name in item.fixturenames)

    def place(item):
        group = _worker_group(item)
        return "main_job" not in item.fixturenames, -weights[group], group or ""

    return sorted(items, key=place)


def _worker_group(item):
    """A file's tests stay with one worker, and so do all that share a costly session fixture.

    The fault campaign is one long file, so its tests go to whichever worker is free.
    """
    if item.path.parent.name == "campaign":
        return None
    shared = (name for name in _ONCE_FOR_ALL_WORKERS if name in item.fixturenames)
    return next(shared, f"{item.path.parent.name}.{item.path.stem}")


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
    Workspace(tmp_path_factory.mktemp("build"), kept_cache).run("build", env=_QUICKER_BUILD)
    return kept_cache


@pytest.fixture(scope="session")
def main_job(kept_cache, tmp_path_factory):
    """The workspace and the output of what `make run` does, on real libfabric."""
    require(*_BUILD_TOOLS)
    workspace = Workspace(tmp_path_factory.mktemp("main-job"), kept_cache)
    tasks = ("new-report", "run-fabtests")
    return workspace, workspace.run(
        *tasks, program="inv", fork=False, env=_QUICKER_BUILD, code=None
    )


@pytest.fixture(scope="session")
def intel_mpi_home(tmp_path_factory):
    return from_pypi(tmp_path_factory.mktemp("impi"), "impi-rt", "impi-devel", "intel-openmp")


@pytest.fixture(scope="session")
def moto_server(tmp_path_factory):
    """There can be only one: moto keeps its state in the process."""
    server = Server(tmp_path_factory.mktemp("moto"))
    yield server
    server.close()


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    chromium = Browser(tmp_path_factory.mktemp("chromium"))
    yield chromium
    chromium.close()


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
