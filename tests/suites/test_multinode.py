import shlex
import sys

import pytest

from tests.lab.hosts import lab

LISTEN = "import socket, time; s = socket.create_server(('127.0.0.1', 0)); time.sleep(600)"


def stand_in(ws, usage, first, others):
    listen = shlex.join([sys.executable, "-SIc", LISTEN])
    code = f"""#!/bin/sh
[ "$1" != -h ] || {{ printf 'Usage:\\n  {usage} <mode>\\n' >&2; exit 1; }}
printf '%s\\n' "$*"
cd {shlex.quote(str(ws.path))}
if mkdir first 2>/dev/null; then {listen} & until [ -e second ]; do sleep 0.02; done; {first}
else touch second; {others}; fi
"""
    return f"{ws.write('bin/fi_multinode', code, 0o755).parent}/"


@pytest.mark.parametrize("flag", ["-x", "-C"])
def test_the_originals_options_reach_whichever_version_is_there(ws, flag):
    ci = stand_in(ws, flag, "echo 'starting ring... passed'", "true")
    ws.run(
        "run-multinode",
        "-n",
        3,
        "-p",
        "tcp;ofi_rxm",
        "-C",
        "rma",
        "-I",
        5,
        "-z",
        "ring",
        "--ci",
        ci,
    )
    first = (ws.path / "fabci-out/multinode_server_1_3.log").read_text().splitlines()[0]
    assert first == f"-n 3 -s 127.0.0.1 -p tcp;ofi_rxm {flag} rma -z ring -I 5 -T"
    assert [ws.log(one).splitlines()[0] for one in ws.only_case()["outputs"]] == [first] * 3


def test_one_failed_rank_fails_the_run_and_ends_the_rest(ws):
    ci = stand_in(ws, "-x", "sleep 600", "mkdir unlucky 2>/dev/null && exit 7; sleep 600")
    ws.run("run-multinode", "--processes-per-node", 3, "--ci", ci, code=1)
    statuses = sorted(one["status"] for one in ws.only_case()["outputs"])
    assert statuses == ["exit 7", *["stopped by fabci (SIGTERM)"] * 2]


@pytest.mark.parametrize(
    ("said", "reason"), [("starting ring... ", "cut short"), ("", "reported no pattern")]
)
def test_exit_0_without_a_passed_pattern_is_no_pass(ws, said, reason):
    ws.run("run-multinode", "-n", 2, "--ci", stand_in(ws, "-x", f"echo '{said}'", "true"), code=1)
    assert reason in ws.only_case()["reason"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "needs two ranks"),
        (["-n", "2", "-z", "rign"], 'Did you mean "ring"?'),
        (["-n", "0"], "must be at least 1"),
        (["--hosts=-oProxyCommand=true"], "is not a host name"),
    ],
)
def test_bad_usage(ws, flags, message):
    assert message in ws.run("run-multinode", *flags, code=2).stderr


def test_cleanup_runs_no_test(ws):
    ws.run("run-multinode", "-h", "h1,h2", "--cleanup", program="inv")
    assert not (ws.path / "fabci-out").exists()


@pytest.fixture(scope="module")
def hosts(real_cache, tmp_path_factory):
    """They lack the cache, so libfabric is copied to them."""
    with lab(tmp_path_factory.mktemp("hosts"), 2, "--private", real_cache) as up:
        yield up


def test_real_ranks_on_two_hosts(real, hosts):
    real.run("run-multinode", "-h", "h1,h2", "-n", 2, "-z", "gather", env=hosts.env)
    case = real.cases("multinode")["fi_multinode"]
    assert [one["role"][-2:] for one in case["outputs"]] == ["h1", "h1", "h2", "h2"]
    assert any(figure["name"].startswith("gather") for figure in case["measurements"])
    assert "passed" in (real.path / "fabci-out/multinode_server_2_2.log").read_text()


def test_real_fabtests_between_two_hosts(real, hosts):
    chosen = "^fi_(msg|rdm|msg_sockets|cm_data|av_test .*rdm)$"
    real.run("run-fabtests", "--hosts", "h1,h2", "--filter", chosen, env=hosts.env)
    cases = real.cases("fabtests")
    assert [case["outcome"] for case in cases.values()] == ["passed"] * 5
    client = cases["fi_rdm"]["outputs"][1]
    assert client["role"] == "client on h2" and f"-s {hosts.address('h2')}" in client["command"]


@pytest.mark.slow
def test_the_quick_suite_has_the_same_verdicts_on_hosts(real, hosts, main_job):
    real.run("run-fabtests", "--hosts", "h1,h2", env=hosts.env)
    assert real.outcomes("fabtests") == main_job[0].outcomes("fabtests")
