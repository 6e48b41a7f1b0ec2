"""A suite written with `fabci.api` gets all that fabci's own suites have."""

import shutil

import pytest

from tests.lab.hosts import lab
from tests.lab.projects import stand_in_libfabric
from tests.lab.workspace import ROOT

EXAMPLE = ROOT / "examples/plugin"
HEAD = """
from dataclasses import dataclass, field
from fabci.api import *

def sh(text):
    return Command(["sh", "-c", text])
"""
PASSED = {"version": "passed", "latency": "passed"}


@pytest.fixture
def echo(ws):
    shutil.copy(EXAMPLE / "echo", ws.path)
    shutil.copy(EXAMPLE / "fabci_example/suite.py", ws.path / "checks.py")

    def settings(text=""):
        ws.write("fabci.toml", f'plugins = ["checks.py"]\n{text}')

    settings()
    return settings


def plugin(ws, text):
    ws.write("checks.py", HEAD + text)
    ws.write("fabci.toml", 'plugins = ["checks.py"]\n')


def client_log(ws):
    return ws.log(ws.cases()["latency"]["outputs"][-1])


@pytest.mark.parametrize("program", ["fabci", "inv"])
def test_the_example_is_a_task_with_a_flag(ws, echo, program):
    ws.run("run-echo", "--size", "100", program=program, fork=False)
    assert ws.outcomes() == PASSED and "100 bytes from" in client_log(ws)
    (latency,) = ws.cases()["latency"]["measurements"]
    assert (latency["name"], latency["unit"], latency["better"]) == ("latency", "us", "lower")
    assert f"latency {latency['value']}" in client_log(ws)


def test_the_task_is_listed_with_its_help(ws, echo):
    assert "Time an echo." in ws.run("--list").stdout
    assert "--size" in ws.run("run-echo", "--help").stdout


def test_the_flag_beats_the_variable_which_beats_the_table(ws, echo):
    echo("[echo]\nsize = 16\n")
    env = {"FABCI_ECHO_SIZE": "32"}
    for flags, given, size in [([], {}, 16), ([], env, 32), (["--size=64"], env, 64)]:
        ws.run("new-report", "run-echo", *flags, env=given)
        assert client_log(ws).startswith(f"{size} bytes")


def test_a_bad_option_is_refused(ws, echo):
    assert "--size" in ws.run("run-echo", "--size", "big", code=2).stderr
    echo("[echo]\nsise = 16\n")
    assert '"size"' in ws.run("run-echo", code=2).stderr


def test_runs_with_other_options_do_not_replace_each_other(ws, echo):
    ws.run("run-echo", "run-echo", "--size", "9")
    assert list(ws.suites()) == ["echo(size=8)", "echo(size=9)"]


def test_a_limit_fails_it_and_the_reproduce_line_runs_that_test(ws, echo):
    echo('[[limits]]\ntest = "latency"\nmeasurement = "latency"\nmax = 0.001\n')
    ws.run("run-echo", "--size", "24", code=1)
    assert ws.outcomes() == {"version": "passed", "latency": "failed"}
    line = ws.cases()["latency"]["reproduce"]
    echo()
    assert "1 passed" in ws.run("-c", line, program="/bin/sh").stdout
    assert "--size 24" in line.replace("=", " ")


def test_shards_share_the_tests_and_all_of_them_are_needed(ws, echo):
    ws.run("run-echo", "--worker=0", "--nworkers=2")
    assert len(ws.cases()) == 1
    ws.run("run-echo", "--worker=1", "--nworkers=2", "exit-status")
    assert ws.outcomes() == PASSED


def test_it_is_a_job_of_a_pipeline(ws, echo):
    echo('[[job]]\nname = "mine"\ntask = "run-echo --size 12"\n')
    ws.run("run-pipeline")
    assert ws.outcomes("mine/") == PASSED and "12 bytes" in client_log(ws)


def test_a_pair_runs_on_two_hosts(ws, echo, tmp_path):
    with lab(tmp_path) as hosts:
        ws.run("run-echo", "--hosts", ",".join(hosts.names), env=hosts.env)
        assert ws.outcomes() == PASSED
        assert f"from {hosts.address(hosts.names[0])}," in client_log(ws)
        (suite,) = ws.suites().values()
        assert suite["properties"]["hosts"] == ",".join(hosts.names)


FLAKY = """
@suite("mine")
def mine(context):
    yield Program("steady", sh("echo >> steady"))
    yield Program("flaky", sh("test -e tried || { touch tried; exit 1; }"))
    yield Skip("absent", "no device")
"""


def test_a_failed_test_is_retried(ws):
    plugin(ws, FLAKY)
    assert "flaky" in ws.run("run-mine", "--retries", "1").stdout
    assert ws.outcomes() == {"steady": "passed", "flaky": "passed", "absent": "skipped"}


def test_rerun_failed_runs_only_the_failed_test(ws):
    plugin(ws, FLAKY)
    ws.run("run-mine", code=1)
    ws.run("exit-status", code=1)
    ws.run("rerun-failed", "exit-status")
    assert (ws.path / "steady").read_text() == "\n" and ws.outcomes()["flaky"] == "passed"


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("return []", "no test"),
        ("yield Skip('a', 'no device')", "nothing passed"),
        ("yield Program('a', sh('true')); raise KeyError('oops')", "checks.py, line 10"),
        ("yield Program('a', sh('true')); raise SystemExit(0)", "SystemExit"),
        ("yield 'true'", "no Program, Pair or Skip"),
        ("yield Program('a', 'true')", "must be given as Command"),
        ("yield from [Program('a', sh('false')), Program('a', sh('true'))]", '2 tests called "a"'),
        ("yield Program('a', sh('echo t nan'), metrics=[Metric('t', 't (.*)')])", "no number"),
        ("yield Program('a', sh('sleep 100'), timeout=0.2)", "0.2"),
        ("yield Pair('a', sh('echo up; exit 3'), sh('true'), ready='up')", "3"),
        ("yield Program('a', sh('true'), log_format='tap')", "holds no tap result"),
        ("yield Program('a', sh('echo 1..1; echo not ok 1 - b'), log_format='tap')", "b"),
        ("yield Program('a', sh('true'), log_format='perftset')", 'mean "perftest"'),
        ("yield Program('a', sh('true'), sizes=[1])", "MESSAGE_SIZE"),
        ("yield Program('a', Command(['no_b']), package='b')", "no no_b. Install the package b"),
    ],
)
def test_a_suite_that_shows_nothing_good_is_not_green(ws, body, said):
    plugin(ws, f'\n@suite("mine")\ndef mine(context):\n    {body}\n')
    done = ws.run("run-mine", code=None)
    assert done.returncode and said in done.text, done.text
    assert ws.run("exit-status", code=None).returncode


def test_the_runs_at_each_size_make_one_case_that_ends_at_a_failure(ws):
    plugin(
        ws,
        """
@suite("mine")
def mine(context):
    command = sh(f"echo t {MESSAGE_SIZE}.5; test {MESSAGE_SIZE} != 64")
    for name, sizes in {"good": [1, 8], "bad": [8, 64, 512]}.items():
        yield Program(name, command, sizes=sizes, metrics=[Metric("t", "t (.*)")])
""",
    )
    ws.run("run-mine", code=1)
    good, bad = (ws.cases()[name] for name in ("good", "bad"))
    assert good["outcome"] == "passed" and bad["reason"].startswith("at 64 bytes: ")
    assert [(one["size"], one["value"]) for one in good["measurements"]] == [(1, 1.5), (8, 8.5)]
    assert [ws.log(output) for output in bad["outputs"]] == ["t 8.5\n", "t 64.5\n"]


def test_exclusive_tests_take_turns(ws):
    plugin(
        ws,
        """
@suite("mine")
def mine(context):
    for name in "abc":
        yield Program(name, sh("mkdir busy && sleep 0.1 && rmdir busy"), exclusive=True)
""",
    )
    ws.run("run-mine", "--jobs", "3")
    assert list(ws.outcomes().values()) == ["passed"] * 3


def test_a_suite_gets_the_builds_that_it_needs(ws):
    plugin(
        ws,
        """
@suite("mine", needs=["libfabric"])
def mine(context):
    yield Program(context.cell["mode"], Command(["test", "-d", context.builds["libfabric"]]))
""",
    )
    ws.run("run-mine", "--source", stand_in_libfabric(ws), "--mode", "dbg")
    assert ws.outcomes("mine") == {"dbg": "passed"}


def test_a_dry_run_shows_the_commands_and_runs_none(ws):
    plugin(ws, FLAKY)
    assert "echo >> steady" in ws.run("run-mine", "--dry-run").stdout
    assert not (ws.path / "steady").exists()


@pytest.mark.parametrize("program", ["fabci", "inv"])
@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("def (", "SyntaxError"),
        ("@suite('fabtests')\ndef mine(context): pass", "a task run-fabtests already"),
    ],
)
def test_a_plug_in_that_fails_to_load_gives_one_line(ws, program, text, said):
    plugin(ws, text)
    (line,) = ws.run("run-mine", program=program, fork=False, code=2).text.splitlines()
    assert "checks.py" in line and said in line
