"""The suites on conda-forge's UCX 1.18 and 1.22, in a network of their own."""

import shlex
import sys
from collections import Counter

import pytest

from fabci.suites.ucx import shell
from tests.lab.hardware import write_all
from tests.lab.netns import own_network
from tests.lab.workspace import from_conda_forge

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return from_conda_forge(tmp_path_factory.mktemp("conda") / "old", "ucx=1.18")


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return from_conda_forge(tmp_path_factory.mktemp("conda") / "new", "ucx=1.22")


@pytest.fixture
def ucx(ws, new):
    network = own_network()
    return lambda task, *flags, **options: ws.run(
        f"ucx.{task}", "--prefix", new, *flags, within=network, **options
    )


def test_two_versions_talk_in_both_directions(ws, ucx, old, new):
    ucx("wire-compat", "--against", old)
    pairs = {name: case for name, case in ws.cases().items() if " other " in name}
    assert len(pairs) == 8 and set(ws.outcomes().values()) == {"passed"}
    for name, case in pairs.items():
        prefixes = (old, new) if "other server" in name else (new, old)
        for output, prefix in zip(case["outputs"], prefixes, strict=True):
            assert f"loaded from {prefix}/lib/libucp" in ws.log(output)
    assert ws.outcomes()["transport estimates"] == "passed"


def test_a_changed_estimate_fails_and_can_be_reproduced(ws, ucx, old):
    edit = "sed '/bandwidth:/s/: .*/: 1 MB\\/sec/'"
    write_all(ws.path / "other", {"bin/ucx_info": f'#!/bin/sh\n{old}/bin/ucx_info "$@" | {edit}'})
    (ws.path / "other/bin/ucx_info").chmod(0o755)
    (ws.path / "other/lib").symlink_to(old / "lib")
    ucx("wire-compat", "--against", "./other", "--against", old, "--only", "estimates", code=1)
    (failed,) = (c for s in ws.suites().values() for c in s["cases"] if c["outcome"] == "failed")
    assert "the bandwidth of tcp/lab0 was" in failed["reason"] and "1 MB/sec" in failed["reason"]
    assert shlex.split(failed["reproduce"]).count("--against") == 1


def test_a_side_that_would_load_another_ucx_is_not_run(ws, ucx):
    ws.write("no-libraries/bin/ucx_info", "#!/bin/sh\n", 0o755)
    ucx("wire-compat", "--against", "./no-libraries", "--only", "hello.*all", code=1)
    assert ws.outcomes()["ucp_hello_world loads the newer UCX"] == "failed"
    assert ws.outcomes()["ucp_hello_world[all other server]"] == "error"


def test_against_must_be_another_ucx(ws, ucx, new):
    ws.write("alias/bin/ucx_info", "#!/bin/sh\n", 0o755)
    (ws.path / "alias/lib").symlink_to(new / "lib")
    assert "has the libraries under test" in ucx("wire-compat", "--against", "./alias", code=2).text
    assert "--against is needed" in ucx("wire-compat", code=2).text
    assert "Give two versions" in ucx("wire-compat", "--against", new, code=2).text
    assert "has no UCX" in ucx("wire-compat", "--against", "./nothing", code=2).text


def test_zero_copy_that_tcp_does_not_support_is_a_skip_but_a_wrong_device_fails(ws, ucx):
    ucx("run-uct-hello", "--only", "lab0")
    outcomes = [ws.outcomes()[f"uct_hello[-d lab0 -t tcp {send}]"] for send in ("-i", "-b", "-z")]
    assert outcomes == ["passed", "passed", "skipped"]
    ucx("run-hello", "--api", "uct", "--args=-d nothing -t tcp -z", code=1)


def test_namespaces(ws, ucx):
    ucx("test-namespace")
    assert Counter(ws.outcomes().values()) == {"passed": 7, "skipped": 1}
    # Without SysV to fall back on, CMA cannot cross PID namespaces.
    ucx("test-namespace", "--only", r"pid cma\]", "--env", "UCX_TLS=cma", code=1)


def test_an_old_version_lacks_a_suite_and_says_so(ws, old):
    said = ws.run("ucx.run-configure-tests", "--prefix", old, code=1).stdout
    assert "run_configure_tests needs UCX 1.19 or later" in said


CONNECT = """
import socket, sys
for port in sys.argv[1:]:
    socket.create_connection(("127.0.0.1", int(port)))
"""


def test_both_daemons_listen_before_the_server_starts_and_end_with_it(ws, new):
    def run(daemon, **options):
        command = ["sh", "-c", shell.WITH_TWO_DAEMONS, "sh", str(daemon), "7001", "7002"]
        command += [sys.executable, "-c", CONNECT, "7001", "7002"]
        line = shlex.join(command)
        return ws.run("run-loopback-app", "--command", line, within=own_network(), **options)

    run(new / "bin/ucx_perftest_daemon")
    assert "a daemon ended before it was ready" in run("false", code=1).stdout
