"""Real verbs devices: Soft-RoCE in the guests of `lab.up --rdma`."""

from pathlib import Path

import pytest

from tests.lab.hosts import lab
from tests.lab.workspace import Workspace, lacking


@pytest.fixture(scope="session")
def guests(kept_cache, tmp_path_factory):
    """The hosts h1 and h2."""
    with lab(tmp_path_factory.mktemp("guests"), 2, "--rdma", cache=kept_cache) as hosts:
        yield hosts


def workspace_on(hosts, tmp_path, cache):
    """Return a workspace in the state after `eval "$(fabci lab.up --rdma)"`."""
    workspace = Workspace(tmp_path, cache)
    workspace.env |= {**hosts.env, "FABCI_HOSTS": ",".join(hosts.names)}
    return workspace


@pytest.fixture
def on_guests(guests, kept_cache, tmp_path):
    """A workspace whose hosts are the guests. It builds into the cache that the tests keep."""
    if not Path("/usr/include/rdma/rdma_cma.h").exists():
        lacking("librdmacm-dev")
    workspace = workspace_on(guests, tmp_path, kept_cache)
    yield workspace
    assert not workspace.leftovers()
