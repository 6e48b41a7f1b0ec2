"""runfabtests.py itself, on real libfabric."""

import contextlib
import shlex
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from tests.lab.hosts import lab
from tests.lab.workspace import eventually

PYTEST = ("run-fabtests", "--runner", "pytest")
SLOW = pytest.mark.slow
PAIR = "default.test_rdm.test_rdm[transmit_complete]"
OWN_TESTS = """
import atexit, os, pytest
from common import UnitTest

@pytest.mark.unit
@pytest.mark.parametrize("name", {names!r})
def test_it(cmdline_args, name):
    UnitTest(cmdline_args, name).run()
"""


@pytest.fixture
def built(real):
    return Path(real.run("build", "--out", real.tmp / "build").stdout.strip())


@pytest.fixture
def stand_in(real, built):
    """Gives the flags for upstream's script and helpers, with shell scripts as the only tests."""

    def install(programs, code=""):
        prefix, suite = real.path / "o fi's", Path("share/fabtests/pytest")
        for name, text in programs.items():
            real.write(prefix / "bin" / name, f"#!/bin/sh\n{text}\n", 0o755)
        shutil.copy(built / "bin/runfabtests.py", prefix / "bin")
        shutil.copytree(built / suite, prefix / suite, ignore=shutil.ignore_patterns("test_*"))
        tests = OWN_TESTS.format(names=[*programs]) + code
        real.write(prefix / suite / "default/test_own.py", tests)
        return ["--prefix", prefix]

    return install


def own(name):
    return f"default.test_own.test_it[{name}]"


def test_real_tests_become_cases_and_the_prefix_is_left_alone(real, built):
    before = sorted(built.rglob("*"))
    wanted = r"test_av$|test_dgram$|test_rdm\[transmit"
    real.run(*PYTEST, "--provider", "tcp;ofi_rxm", "--filter", wanted)
    assert real.outcomes("fabtests") == {
        "default.test_av.test_av": "passed",
        "default.test_dgram.test_dgram": "skipped",
        PAIR: "passed",
    }
    assert sorted(built.rglob("*")) == before


def test_values_arrive_as_text_and_a_failure_stops_the_run(real, stand_in):
    value, secret = "a  b;'\"$HOME`x`\\", "it's-a-s3cret"
    programs = {
        "shows": f'printf "%s\\n" "$ODD" "$A_TOKEN" "$2" | tee {real.path}/seen',
        "other_shard": "",
        "fails": "echo broken; exit 3",
        "other_shard_too": "",
        "later": "",
    }
    flags = ["--env", f"ODD={value}", "--env", f"A_TOKEN={secret}", "--provider", "tcp-rxm"]
    flags += ["--fail-fast", "--worker", "0", "--nworkers", "2"]
    said = real.run(*PYTEST, *stand_in(programs), *flags, code=1).text
    assert (real.path / "seen").read_text().splitlines() == [value, secret, "tcp;ofi_rxm"]
    expected = {own("shows"): "passed", own("fails"): "failed", own("later"): "skipped"}
    assert real.outcomes() == expected
    failed = real.cases()[own("fails")]
    assert "returncode 3" in failed["reason"] and "broken" in str(failed["outputs"])
    assert r"^default\.test_own\.test_it\[fails\]$" in shlex.split(failed["reproduce"])
    files = [path for path in (real.path / "fabci-out").rglob("*") if path.is_file()]
    assert "s3cret" not in said + "".join(path.read_text() for path in files)


@pytest.mark.parametrize(
    ("program", "code", "reason"),
    [
        ("", "1 / 0", "could not collect its tests"),
        ("exit 61", "", "nothing passed"),
        pytest.param("", "AT_EXIT(lambda: os._exit(7))", "ended with exit 7", marks=SLOW),
        pytest.param("", "AT_EXIT(lambda: os.remove(JUNIT))", "wrote no JUnit", marks=SLOW),
        ("", "AT_EXIT(lambda: os.truncate(JUNIT, os.path.getsize(JUNIT) - 13))", "cut short"),
    ],
)
def test_a_run_without_a_failed_test_can_still_fail(real, stand_in, program, code, reason):
    helpers = (
        'JUNIT = os.environ["TMPDIR"] + "/junit.xml"\n'
        'AT_EXIT = id if "--collect-only" in os.environ["PYTEST_ADDOPTS"] else atexit.register\n'
    )
    assert reason in real.run(*PYTEST, *stand_in({"a": program}, helpers + code), code=1).text


def test_a_newer_suite_can_use_xdists_hooks_call_ssh_as_it_collects_and_add_markers(real, stand_in):
    marked = """
import subprocess
@pytest.mark.pr_ci
@pytest.mark.parametrize("gpu", subprocess.getoutput("ssh 127.0.0.1 echo gpu0").split())
def test_marked(gpu):
    assert os.environ["FABTESTS_LOG_DIR"].startswith(os.environ["TMPDIR"])
"""
    flags = stand_in({"fails": "exit 1"}, marked)
    with (flags[1] / "share/fabtests/pytest/conftest.py").open("a") as conftest:
        conftest.write("\ndef pytest_configure_node(node): pass\n")
    real.run(*PYTEST, *flags, "--suite", "pr_ci and not unit")
    assert real.outcomes() == {"default.test_own.test_marked[gpu0]": "passed"}


def test_ctrl_c_keeps_what_had_finished(real, stand_in):
    programs = {"passes": "", "hangs": f"touch {real.path}/began; exec sleep 600"}
    process = real.start(*PYTEST, *stand_in(programs))
    eventually((real.path / "began").exists)
    process.send_signal(signal.SIGINT)
    real.finish(process, code=130)
    assert real.outcomes() == {own("passes"): "passed", "(suite)": "error"}


@SLOW
def test_a_job_whose_processes_all_get_sigterm_keeps_what_had_finished(real, stand_in):
    programs = {"passes": "", "hangs": f"touch {real.path}/began; exec sleep 600"}
    process = real.start(*PYTEST, *stand_in(programs))
    eventually((real.path / "began").exists)
    for one in (task := psutil.Process(process.pid), *task.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            one.terminate()
    real.finish(process, code=143)
    assert real.outcomes() == {own("passes"): "passed", "(suite)": "error"}


def test_a_pair_runs_on_two_hosts_that_get_a_copy_of_the_build(real, tmp_path):
    with lab(tmp_path, 2, "--private", real.cache) as hosts:
        flags = ["--hosts", ",".join(hosts.names), "--filter", r"test_rdm\[transmit"]
        real.run(*PYTEST, *flags, env=hosts.env)
    assert real.outcomes("fabtests") == {PAIR: "passed"}
    logs = real.path.glob("fabci-out/logs/*/ssh.*.log")
    assert {log.name.split(".")[1] for log in logs} == set(hosts.names)


@SLOW
def test_a_lost_host_is_named_and_is_no_failure_of_a_test(real, stand_in, tmp_path):
    programs = {"passes": "", "hangs": f"touch {real.path}/began; exec sleep 600"}
    real.write("fabci.toml", "[ssh]\ntimeout = 3\n")
    with lab(tmp_path, 1) as hosts:
        (name,) = hosts.names
        flags = [*stand_in(programs), "--hosts", name, "--timeout", "2"]
        process = real.start(*PYTEST, *flags, env=hosts.env)
        eventually((real.path / "began").exists)
        hosts.cut(name)
        said = real.finish(process, code=65).text
        hosts.mend(name)
        real.run("cleanup", env=hosts.env)
    assert f"lost the host {name}" in said
    assert real.outcomes()[own("passes")] == "passed"


@SLOW
def test_nothing_outlives_a_sigkill_on_a_host(real, stand_in, tmp_path):
    programs = {"hangs": f"touch {real.path}/began; exec sleep 600"}
    with lab(tmp_path, 1) as hosts:
        process = real.start(*PYTEST, *stand_in(programs), "--hosts", *hosts.names, env=hosts.env)
        eventually((real.path / "began").exists)
        process.kill()
        real.finish(process, code=-signal.SIGKILL)
        assert eventually(lambda: not hosts.processes() and not real.leftovers())


@SLOW
def test_the_parts_of_a_parallel_run_are_merged(real):
    flags = ["--provider", "shm", "--oob", "--jobs", "2", "--filter", r"test_cq$|test_rdm\["]
    real.run(*PYTEST, *flags)
    assert list(real.outcomes("fabtests").values()) == ["passed"] * 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--jobs", "2"], "only on efa and shm"),
        (["--suite", "regression"], 'unknown test set "regression"'),
        (["--fork"], "nothing like --fork"),
        (["--good-address", "a;b"], "for shell code"),
    ],
)
def test_what_it_cannot_honour_is_refused_before_the_build(ws, flags, message):
    assert message in ws.run(*PYTEST, *flags, code=2).stderr
    assert not list(ws.cache.glob("builds/*"))


def test_a_missing_package_is_named_with_its_pip_command(ws):
    ws.write("hide/sitecustomize.py", "import sys\nsys.modules['retrying'] = None\n")
    path = ":".join(filter(None, [str(ws.path / "hide"), ws.env.get("PYTHONPATH")]))
    assert "-m pip install retrying" in ws.run(*PYTEST, env={"PYTHONPATH": path}, code=65).text


def test_a_diagnostic_fails_its_test_or_the_suite(real, stand_in):
    programs = {"clean": "", "overflows": "echo 'a.c:1:2: runtime error: overflow' >&2"}
    leak = "==7==ERROR: LeakSanitizer: detected memory leaks"
    real.run(*PYTEST, *stand_in(programs, f"atexit.register(print, {leak!r})"), code=1)
    bad = {name: case["reason"] for name, case in real.cases().items() if "reason" in case}
    assert "UndefinedBehaviorSanitizer" in bad.pop(own("overflows"))
    assert ["LeakSanitizer" in reason for reason in bad.values()] == [True]


@SLOW
def test_a_time_out_has_stacks_and_programs_are_wrapped_and_repeated(real, stand_in):
    pair = (
        "from common import ClientServerTest\n"
        "@pytest.mark.unit\n"
        "def test_pair(cmdline_args):\n"
        "    ClientServerTest(cmdline_args, 'hangs').run()\n"
    )
    flags = stand_in({"hangs": "exec sleep 600", "wrapped": '[ "$WRAPPED" = "a b" ]'}, pair)
    task = [*PYTEST, *flags, "--suite", "unit", "--jobs", "1"]
    real.run(*task, "--filter", "wrapped", "--wrapper", "env WRAPPED='a b'", "--repeat", "2")
    assert real.cases("fabtests")[own("wrapped")]["repetitions"] == 2
    real.run(*task, "--filter", "hangs|pair", "--timeout", "4", code=1)
    for name, sides in {own("hangs"): 1, "default.test_own.test_pair": 2}.items():
        outputs = real.cases("fabtests")[name]["outputs"]
        assert sum("nanosleep" in one.get("backtrace", "") for one in outputs) == sides
