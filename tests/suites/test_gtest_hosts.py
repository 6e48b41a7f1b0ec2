"""run-gtest on SSH hosts that do not have the program."""

from collections import Counter

import pytest

from tests.lab.hosts import lab
from tests.lab.workspace import eventually


@pytest.fixture(scope="module")
def hosts(tmp_path_factory, binary):
    with lab(tmp_path_factory.mktemp("hosts"), 2, "--private", binary.parent) as up:
        yield up


@pytest.fixture
def start(ws, hosts, binary):
    def run(tests, *flags, **options):
        env = [f"--env=TESTS={tests}", f"--env=JOURNAL={ws.path}/journal"]
        arguments = ["--binary", binary, "--jobs", "1", "--out", ws.path / "fabci-out", *env]
        return ws.start("run-gtest", *arguments, *flags, env=hosts.env, **options)

    return run


NOISY = """#!/bin/sh
case $1 in --gtest_output=json:*)
    mkdir -p "$(dirname "${1#*:}")"
    echo '{"testsuites": [{"name": "A", "testsuite": [{"name": "a"}]}]}' > "${1#*:}"
    printf 'banner A.\\n  a\\n'; exit
esac
printf '%s\\n' '[ RUN      ] A.a' '[       OK ] A.a (0 ms)' \\
    '[==========] 1 test from 1 test suite ran.' '[  PASSED  ] 1 test.'
"""


def test_the_json_listing_is_fetched_and_an_idle_host_is_not_claimed(ws, hosts):
    program = ws.write("noisy", NOISY, 0o755)
    ws.run("run-gtest", "--binary", program, "--hosts", "h1,h2", env=hosts.env)
    (suite,) = ws.suites().values()
    assert ws.outcomes() == {"A.a": "passed"} and suite["properties"]["hosts"] in ("h1", "h2")


def test_batches_are_spread_over_the_hosts(ws, start):
    ws.finish(start("A.pass1 A.pass2 B.death B.pass3 B.fail", "--hosts", "h[1-2]"), code=1)
    ((name, suite),) = ws.suites().items()
    assert name.endswith("-2hosts)") and suite["properties"]["hosts"] == "h1,h2"
    assert Counter(ws.outcomes().values()) == {"passed": 4, "failed": 1}
    roles = {case["outputs"][0]["role"] for case in suite["cases"]}
    assert roles == {"test on h1", "test on h2"}
    assert all(c["hosts"] == [c["outputs"][0]["role"][-2:]] for c in suite["cases"])
    assert "--hosts" in ws.cases()["B.fail"]["reproduce"] and not list(ws.path.glob("core*"))


def test_a_crash_and_a_hang_have_stacks_where_the_directory_is_not_shared(ws, start, binary):
    (directory := binary.parent / "unshared").mkdir()
    flags = ["--hosts", "h1,h2", "--timeout", "2"]
    ws.finish(start("A.crash A.hang B.pass1 B.pass2", *flags, cwd=directory), code=1)
    cases = ws.cases()
    assert Counter(ws.outcomes().values()) == {"passed": 2, "error": 1, "failed": 1}
    assert "touch_null" in cases["A.crash"]["outputs"][0]["backtrace"]
    assert "spin_for_ever" in cases["A.hang"]["outputs"][0]["backtrace"]


def test_a_backtrace_is_of_the_program_behind_a_launcher(ws, hosts, binary):
    (program := ws.path / "program").write_bytes(binary.read_bytes())
    program.chmod(0o755)
    script = ws.write("script", f'#!/bin/sh\nexec {program} "$@"\n', 0o755)
    flags = ["--binary", script, "--hosts", "h1", "--env", "TESTS=A.crash"]
    ws.run("run-gtest", *flags, env=hosts.env, code=1)
    assert "touch_null" in ws.only_case()["outputs"][0]["backtrace"]


def test_a_lost_host_fails_no_test(ws, hosts, start):
    ws.write("fabci.toml", "[ssh]\ntimeout = 2\n")
    journal = ws.write("journal", "")
    process = start("A.pass B.hang C.pass", "--hosts", "h2")
    eventually(lambda: "start B.hang" in journal.read_text() and "A.pass" in ws.cases())
    hosts.cut("h2")
    try:
        ws.finish(process, code=65)
    finally:
        hosts.mend("h2")
        eventually(lambda: ws.run("cleanup", code=None) and not list(ws.state.glob("ledgers/*")))
    cases = ws.cases()
    assert ws.outcomes() == {"A.pass": "passed", "B.hang": "error", "(suite)": "error"}
    assert cases["B.hang"]["infrastructure"] and "lost the host h2" in cases["B.hang"]["reason"]
    assert "1 never started" in cases["(suite)"]["reason"]
