"""The program steps.c, which hangs, crashes and makes shared memory as it is told."""

import shlex
import subprocess

import pytest

from tests.lab.hosts import lab
from tests.lab.workspace import ROOT, eventually, require

ON_HOSTS = pytest.param("on hosts", marks=pytest.mark.slow)


@pytest.fixture(scope="session")
def steps(tmp_path_factory):
    """Returns the command line that takes some steps."""
    require("gcc", "gdb")
    path = tmp_path_factory.mktemp("steps") / "steps"
    subprocess.run(["gcc", "-g", ROOT / "tests/lab/steps.c", "-o", path, "-pthread"], check=True)
    return lambda *words: shlex.join([str(path), *map(str, words)])


@pytest.fixture(scope="module")
def two_hosts(tmp_path_factory):
    with lab(tmp_path_factory.mktemp("hosts")) as up:
        yield up


@pytest.fixture(params=["here", ON_HOSTS])
def anywhere(request, ws):
    """A workspace whose tests run on this machine, and then one whose tests run on an SSH host.

    Its `shell` goes before shell code that is to run in the same place.
    """
    if request.param == "here":
        ws.shell = ["sh", "-c"]
        yield ws
        return
    hosts = request.getfixturevalue("two_hosts")
    ws.env |= {**hosts.env, "FABCI_HOSTS": "h1"}
    ws.shell = ["ssh", "-n", "-F", hosts.config, "h1"]
    yield ws
    eventually(lambda: not hosts.processes())


@pytest.fixture
def pair():
    return lambda server, client: ["run-client-server-app", "--server", server, "--client", client]
