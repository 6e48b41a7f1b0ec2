"""UCX 1.13.1, built from source."""

import re
from collections import Counter

import pytest

from tests.lab.netns import own_network
from tests.lab.workspace import Workspace, require

pytestmark = pytest.mark.slow
FILTER = "test_string.*:test_bitops.*:self/test_ucp_tag_match.send_recv_exp/*"
KNOWN = """
[[known_failures]]
test = "memhooks?malloc_hooks*"
reason = "UCX 1.13.1 under Debian's Open MPI"

[[known_failures]]
test = "ucx_perftest?lab0 ucp 2 threads?"
reason = "deadlocks in UCX 1.13.1"
timeout = "40s"
"""


def test_run_tests_builds_each_configuration_once_and_passes(tmp_path, kept_cache):
    require("autoreconf", "valgrind", "strace", "mpirun", "mpicc")
    ws = Workspace(tmp_path, kept_cache)
    ws.write("fabci.toml", KNOWN)
    # This one downloads the source, which the tests cannot do from their own network.
    said = ws.finish(ws.start("ucx.prepare"), timeout=3600).stderr
    process = ws.start("ucx.run-tests", "--filter", FILTER, within=own_network())
    said += ws.finish(process, timeout=7200).stderr
    assert said.count("   configure\n") <= 3 and not ws.leftovers()
    passed = Counter(
        name.partition("(")[0]
        for name, suite in ws.suites().items()
        for case in suite["cases"]
        if case["outcome"] == "passed"
    )
    idle = {name.partition("(")[0] for name in ws.suites()} - passed.keys()
    assert all(re.search("armclang|hook|mallopt", name) for name in idle), idle
    assert passed["ucx.ucp-hello"] == 18 and passed["ucx.gtest"] == passed["ucx.gtest-valgrind"] > 5
