"""UCX 1.13.1, built from source."""

import re
from collections import Counter

import pytest

from tests.lab.netns import own_network
from tests.lab.workspace import Workspace, require

pytestmark = pytest.mark.slow
FILTER = "test_string.*:test_bitops.*"
# UCX's own -O3 takes four times as long to compile, and static libraries compile each file again.
# The tests on RDMA guests use the same build, and copy gtest, which is far smaller without -g.
BUILD = """
[build]
configure_flags = ["--enable-compiler-opt=0", "--disable-static", "CXXFLAGS=-g0"]
ccache = false
"""
KNOWN_FAILURES = """
[[known_failures]]
test = "memhooks?malloc_hooks*"
reason = "UCX 1.13.1 under Debian's Open MPI"

[[known_failures]]
test = "ucx_perftest?lab0 ucp 2 threads?"
reason = "deadlocks in UCX 1.13.1"
timeout = "40s"
"""


def run_tests(tmp_path, cache, mode, configurations):
    """Run the suites of one mode, and return how many tests passed in each."""
    require("autoreconf", "valgrind", "strace", "mpirun", "mpicc")
    ws = Workspace(tmp_path, cache)
    ws.write("fabci.toml", BUILD + KNOWN_FAILURES)
    # This one downloads the source, which the tests cannot do from their own network.
    said = ws.finish(ws.start("ucx.prepare", "--mode", mode), timeout=3600).stderr
    process = ws.start("ucx.run-tests", "--mode", mode, "--filter", FILTER, within=own_network())
    said += ws.finish(process, timeout=7200).stderr
    assert said.count("   configure\n") <= configurations and not ws.leftovers()
    passed = Counter(
        name.partition("(")[0]
        for name, suite in ws.suites().items()
        for case in suite["cases"]
        if case["outcome"] == "passed"
    )
    idle = {name.partition("(")[0] for name in ws.suites()} - passed.keys()
    assert all(re.search("armclang|hook|mallopt", name) for name in idle), idle
    return passed


def test_the_devel_suites_share_one_build_and_pass(tmp_path, kept_cache):
    passed = run_tests(tmp_path, kept_cache, "devel", configurations=1)
    assert passed["ucx.ucp-hello"] == 21 and passed["ucx.gtest"] == passed["ucx.gtest-valgrind"] > 5


def test_the_release_suites_share_two_builds_and_pass(tmp_path, kept_cache):
    passed = run_tests(tmp_path, kept_cache, "release", configurations=2)
    assert passed["ucx.gtest-release"] and passed["ucx.mpi"]
