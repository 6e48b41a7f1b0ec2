"""Debian's UCX on two SSH hosts that share nothing with the controller or each other."""

from pathlib import Path

import pytest

from tests.lab.hardware import write_all
from tests.lab.hosts import lab
from tests.lab.workspace import lacking

GTEST = """#!/bin/sh
case $* in *list*) exec printf 'a.\\n  b\\nmalloc_hook_dlopen.\\n  rpath\\n' ;; esac
printf '[ RUN      ] a.b\\n[       OK ] a.b (0 ms)\\n'
printf '[==========] 1 test from 1 test suite ran.\\n[  PASSED  ] 1 test.\\n'
"""


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    if not Path("/usr/share/doc/libucx-dev/examples/ucp_hello_world.c").exists():
        lacking("libucx-dev with its examples")
    private = tmp_path_factory.mktemp("private")
    with lab(tmp_path_factory.mktemp("hosts"), 2, "--private", private) as up:
        up.private = private
        yield up


@pytest.fixture
def tmp_path(hosts, request):
    """Puts the workspace where the hosts cannot see it."""
    (path := hosts.private / request.node.name[:20]).mkdir()
    return path


@pytest.fixture
def ucx(ws, hosts):
    ws.write("fabci.toml", f'[ssh]\nscratch = "{hosts.private}"\n')

    def run(task, *flags, names="h1,h2", code=0):
        return ws.run(task, "--prefix", "/usr", "--hosts", names, *flags, env=hosts.env, code=code)

    return run


def places(ws):
    """Where the sides of each case ran."""
    return {
        name: " ".join(output["role"].rpartition(" ")[2] for output in case["outputs"])
        for name, case in ws.cases().items()
        if case["outcome"] != "skipped"
    }


@pytest.mark.slow
def test_examples_are_compiled_on_the_hosts_and_cross_where_they_can(ws, ucx):
    ucx("ucx.run-ucp-hello", "--only", "tcp.* -esend|shm.* -w")
    assert places(ws) == {
        "compile ucp_hello_world": "h1",
        "compile ucp_hello_world for the client": "h2",
        "ucp_hello[tcp,cuda -esend host]": "h1 h2",
        "ucp_hello[shm,cuda -w host]": "h1 h1",
    }
    ((name, suite),) = ws.suites().items()
    assert name.endswith("-2hosts)") and suite["properties"]["hosts"] == "h1,h2"


def test_a_suite_claims_only_the_hosts_that_it_uses(ws, hosts, ucx):
    ucx("ucx.test-unused-env-var")
    ws.run("run-loopback-app", "--command", "true", "--hosts", "h2,h1", env=hosts.env)
    claims = {name[-7:] + suite["properties"]["hosts"] for name, suite in ws.suites().items()}
    assert claims == {"-1host)h1", "-1host)h2"}


def test_addresses_are_those_of_the_first_host(ws, hosts, ucx):
    ucx("ucx.run-ucp-client-server", names="h2,h1")
    assert places(ws)["ucp_client_server[ethernet host]"] == "h2 h1"
    assert places(ws)["ucp_client_server[loopback host]"] == "h2 h2"
    client = ws.cases()["ucp_client_server[ethernet host]"]["outputs"][1]
    assert f"-a {hosts.address('h2')} " in client["command"]


def test_perftest_gets_its_batch_files(ws, ucx):
    ucx("ucx.run-ucx-perftest", "--only", r"(eth0 ucp|memory uct)\]")
    starts = {name: hosts for name, hosts in places(ws).items() if name.startswith("ucx_perftest")}
    assert starts == {"ucx_perftest[memory uct]": "h1 h1", "ucx_perftest[eth0 ucp]": "h1 h2"}
    assert ws.outcomes()["put_bw[eth0 ucp]"] == "passed"
    assert ws.cases()["ucx_perftest[eth0 ucp]"]["measurements"]


def test_what_a_copy_of_the_tree_cannot_do_is_a_skip(ws, ucx):
    programs = {"test/apps/test_ucs_dlopen": "", "test/apps/test_dlopen_cfg_print": ""}
    write_all(ws.path / "tree", {**programs, "test/gtest/gtest": GTEST}, 0o755)
    ucx("run-gtest", "--tree", "tree")
    ucx("ucx.test-ucs-dlopen", "--tree", "tree", "--allow-empty")
    cases = ws.cases()
    assert cases.pop("a.b")["outcome"] == "passed" and len(cases) == 3
    for case in cases.values():
        assert case["outcome"] == "skipped" and "do not share its tree" in case["reason"]


def test_an_unreachable_host_is_named_in_the_report(ws, hosts, ucx):
    ws.write("fabci.toml", "[ssh]\ntimeout = 1\n")
    hosts.cut("h2")
    try:
        ucx("ucx.run-ucx-info", code=65)
    finally:
        hosts.mend("h2")
    assert "cannot reach the host h2" in ws.only_case()["reason"]
