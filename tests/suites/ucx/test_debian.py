"""The suites on Debian's UCX, in a network of their own."""

import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.lab.hardware import cluster_node, write_all
from tests.lab.netns import own_network
from tests.lab.workspace import BIN, lacking


@pytest.fixture
def ucx(ws):
    if not Path("/usr/share/doc/libucx-dev/examples/ucp_hello_world.c").exists():
        lacking("libucx-dev with its examples")
    network = own_network()
    return lambda task, *flags, prefix="/usr", **options: ws.run(
        task, "--prefix", prefix, *flags, within=network, **options
    )


def ran(ws):
    return {name: outcome for name, outcome in ws.outcomes("ucx").items() if outcome != "skipped"}


@pytest.mark.slow
def test_the_eighteen_hello_pairs_on_two_workers(ws, ucx):
    for worker in "01":
        ucx("ucx.run-ucp-hello", env={"worker": worker, "nworkers": "2"})
    cases = [case for suite in ws.suites().values() for case in suite["cases"]]
    pairs = [case for case in cases if case["name"].endswith("host]")]
    assert len({case["name"] for case in pairs}) == len(pairs) == 18
    assert {case["outcome"] for case in pairs} == {"passed"}
    assert ws.cases()["ucp_hello[all -esend host]"]["outputs"][0]["status"] == "SIGKILL"
    assert "NVIDIA" in ws.cases()["ucp_hello[cuda]"]["reason"]


@pytest.mark.slow
def test_a_uct_hello_that_sends_nothing_fails_though_both_sides_exit_0(ws, ucx):
    ucx("ucx.run-hello", "--api", "uct", "--args=-d lo -t tcp -i -s 1000000", code=1)
    (case,) = (case for name, case in ws.cases().items() if name.startswith("uct_hello"))
    assert [output["status"] for output in case["outputs"]] == ["exit 0", "exit 0"]
    assert "UCT TEST SUCCESS" in case["reason"]


@pytest.mark.slow
def test_a_shortened_perftest_does_not_replace_the_results_of_another(ws, ucx):
    for size in ("1K", "8K", "1K"):
        ucx(
            "ucx.run-ucx-perftest",
            "--only",
            "memory uct",
            env={"FABCI_UCX_PERFTEST_MAX_SIZE": size},
        )
    assert len(ws.suites()) == 2


UNTROUBLED = """
import socket, sys
address = ("127.0.0.1", int(sys.argv[-1]))
socket.create_connection(address) if "-n" in sys.argv else socket.create_server(address).accept()
"""


def test_error_emulation_fails_if_nobody_dies(ws, ucx):
    write_all(
        ws.path / "tree", {"examples/ucp_hello_world": f"#!{sys.executable}{UNTROUBLED}"}, 0o755
    )
    ucx("ucx.run-hello", "--tree", "tree", "--args=-w")
    said = ucx("ucx.run-hello", "--tree", "tree", "--args=-e recv", code=1).stdout
    assert "client ended with exit 0, expected SIGKILL" in said


@pytest.mark.parametrize(
    ("task", "passes"),
    [
        ("run-uct-hello", 4),
        ("run-ucp-client-server", 3),
        ("run-client-server", 2),
        ("run-ucx-tl-check", 1),
        ("test-unused-env-var", 1),
        ("test-env-var-aliases", 12),
    ],
)
def test_a_suite_passes(ws, ucx, task, passes):
    ucx(f"ucx.{task}")
    assert Counter(ran(ws).values()) == {"passed": passes}


def test_perftest_gives_measurements(ws, ucx):
    ucx("ucx.run-ucx-perftest", "--only", r"(uct|ucp|loopback)\]")
    assert Counter(ran(ws).values()) == {"passed": 8 + 2 * (1 + 1 + 3 + 3)}
    figures = ws.cases()["ucx_perftest[lab0 ucp]"]["measurements"]
    assert ("tag_bw overall bandwidth", 8192) in {(one["name"], one["size"]) for one in figures}


def test_perftest_fails_the_tests_of_a_broken_function_and_retries_their_batch(ws, ucx):
    source = ws.write("broken.c", "int ucp_rkey_pack(void) { return -3; }")
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", ws.path / "broken.so"], check=True)
    flags = ["--only", r"put_bw\[memory ucp\]", "--env", f"LD_PRELOAD={ws.path}/broken.so"]
    ucx("ucx.run-ucx-perftest", *flags, "--retries", "1", code=1)
    assert [name for name, one in ran(ws).items() if one != "passed"] == ["put_bw[memory ucp]"]
    failed = ws.cases()["put_bw[memory ucp]"]
    assert "ucp_rkey_pack() failed" in failed["reason"] and len(failed["earlier"]) == 1
    ws.write("fabci.toml", '[[known_failures]]\ntest = "put_bw?memory ucp?"\nreason = "bug 1"\n')
    assert "PASSED" in ucx("ucx.run-ucx-perftest", *flags, "--out", "known").stdout


def test_a_failure_hides_no_later_suite_and_says_how_to_reproduce_it(ws, ucx):
    write_all(ws.path / "fake", {"bin/ucx_info": "#!/bin/sh\necho 'component: ib'\n"}, 0o755)
    ucx("ucx.run-tests", prefix="fake", env={"WORKSPACE": "/job"}, code=1)
    bad = [name for name, outcome in ran(ws).items() if outcome != "passed"]
    assert bad == ["unused variable", "modules by variable"]
    command = shlex.split(ws.cases()["modules by variable"]["reproduce"])
    assert "WORKSPACE=/job" in command
    again = command[command.index("ucx.test-ucp-dlopen") :]
    assert "IB module was loaded" in ws.run(*again, code=1).stdout
    ws.run("new-report")
    ucx("ucx.run-tests", "--fail-fast", prefix="fake", code=1)
    assert "modules by variable" not in ws.cases()


def test_each_suite_of_run_tests_goes_to_one_worker_and_one_mode(ws):
    def suites(*flags):
        lines = ws.run("ucx.run-tests", "--dry-run", *flags).stdout.splitlines()
        return [line[2:].partition("(")[0] for line in lines if line.startswith("# ucx.")]

    everything = suites()
    shares = [
        suites("--mode", mode, "--worker", worker, "--nworkers", "3")
        for mode in ("devel", "release")
        for worker in "012"
    ]
    counts = Counter(name for share in shares for name in share)
    shared = {name for name in counts if counts[name] > 1}
    assert counts.keys() == set(everything) and all(shares) and not ws.cache.exists()
    assert shared == {f"ucx.{a}gtest{b}" for a in ("", "armclang-") for b in ("", "-valgrind")}


def test_a_ci_build_that_asks_for_no_tests_says_so(ws):
    result = ws.run("ucx.run-tests", env={"BUILD_NUMBER": "3"}, code=1)
    assert "RUN_TESTS" in ws.cases()["(suite)"]["reason"] and "FAILED" in result.stdout
    result = ws.run("ucx.run-tests", "--allow-empty", env={"BUILD_NUMBER": "3"})
    assert "RUN_TESTS" in result.stderr and "NOTHING TO RUN" in result.stdout
    asked = {"BUILD_NUMBER": "3", "RUN_TESTS": "yes", "JENKINS_NO_VALGRIND": "1"}
    shown = ws.run("ucx.run-tests", "--dry-run", env=asked).stdout
    assert "ucp_hello_world -w" in shown and "JENKINS_NO_VALGRIND is set" in shown


def test_any_value_of_run_tests_runs_the_tests_as_in_the_first_release(ws):
    result = ws.run("ucx.run-tests", "--dry-run", env={"BUILD_NUMBER": "3", "RUN_TESTS": "no"})
    assert "ucp_hello_world -w" in result.stdout and "RUN_TESTS=no does not" in result.stderr


def test_the_workspace_is_the_source(ws):
    write_all(ws.tmp / "job", {"configure.ac": "AC_INIT([ucx])", "contrib/configure-devel": ""})
    shown = ws.run("ucx.prepare", "--dry-run", env={"WORKSPACE": str(ws.tmp / "job")}).stdout
    assert f"copy {ws.tmp}/job" in shown and "contrib/configure-devel --prefix" in shown


def test_asan_check_refuses_a_plain_build(ws, ucx):
    said = ucx("ucx.test-unused-env-var", env={"ASAN_CHECK": "yes"}, code=2).text
    assert "has no AddressSanitizer" in said


@pytest.mark.slow
def test_asan_check_takes_a_sanitized_prefix_but_no_plain_tree_beside_it(ws, ucx):
    (program := ws.path / "asan/bin/ucx_info").parent.mkdir(parents=True)
    source = ws.write("info.c", "int main(void) { return 0; }")
    subprocess.run(["gcc", "-fsanitize=address", source, "-o", program], check=True)
    task, options = ["ucx.run-ucx-info", "--tree", "tree"], {"env": {"ASAN_CHECK": "yes"}}
    ws.write("tree/Makefile", "BASE_CXXFLAGS = -O3\n")
    assert "without --enable-asan" in ucx(*task, prefix="asan", code=2, **options).text
    ws.write("tree/Makefile", "BASE_CXXFLAGS = -O3 -fsanitize=address\n")
    ucx(*task, prefix="asan", **options)
    assert ran(ws) == {"ucx_info": "passed"}


def test_a_port_in_init_stops_the_run(ws, tmp_path):
    env = {"PATH": cluster_node(tmp_path / "node"), "SECOND": "INIT"}
    assert "PORT_INIT" in ws.run("ucx.run-tests", env=env, code=65).stdout
    assert not ws.cache.exists()


def test_what_is_missing_is_a_skip_or_on_request_an_error(ws, ucx):
    assert "no test can run here" in ws.run("ucx.run-gtest-armclang", code=1).stdout
    assert "armclang" in ws.run("ucx.run-gtest-armclang", "--allow-empty").stderr
    assert set(ws.outcomes().values()) == {"skipped"}
    ws.run("ucx.run-gtest-armclang", "--missing", "error", code=65)
    ws.run("run-gtest", "--valgrind", "--no-valgrind", "--missing", "error", "--allow-empty")
    shard = ["--worker", "1", "--nworkers", "2"]
    assert 'matches "zz"' in ucx("ucx.run-ucp-hello", "--only", "zz", *shard, code=1).stdout
    assert 'matches "zz"' in ucx("ucx.run-tests", "--only", "zz", code=1).stdout


def test_a_task_with_nothing_to_run_fails_but_an_empty_share_does_not(ws, ucx):
    shard = ["--worker", "1", "--nworkers", "2"]
    assert "can run here" in ucx("ucx.run-ucp-hello", "--only", r"\[cuda", *shard, code=1).stdout
    assert 'no suite matches "zz"' in ucx("run-gtest", "--only", "zz", code=1).stdout
    assert "NOTHING TO RUN" in ucx("ucx.test-unused-env-var", *shard, "--out", "share").stdout
    assert "NOTHING TO RUN" in ucx("ucx.run-tests", "--only", "zz", *shard, "--out", "all").stdout


def test_a_cell_without_its_compiler_is_skipped_only_on_request(ws):
    task = ["ucx.run-tests", "--compiler", "gcc-999"]
    assert "gcc-999" in ws.run(*task, "--missing", "skip").text
    assert list(ws.outcomes("ucx").values()) == ["skipped"]
    assert "is not installed" in ws.run(*task, "--mode", "release", code=65).stdout


def test_nox_has_a_session_for_each_compiler_mode_and_shard(ws):
    ws.write("fabci.toml", '[matrix]\ncompilers = ["gcc"]\nucx_shards = 3\n')
    listed = subprocess.check_output([BIN / "nox", "-l"], cwd=ws.path, env=ws.env, text=True)
    assert listed.count("- ucx(gcc-") == 6
    shown = ws.run("-s", "ucx(gcc-release-2of3)", "--", "--dry-run", program="nox").text
    assert "configure-release" in shown and "configure-devel" not in shown
