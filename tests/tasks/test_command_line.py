"""Invoke's own flags, output that cannot be written, and `cleanup` with broken settings."""

import os
from pathlib import Path

import pytest

from fabci.model.errors import UsageError
from fabci.tasks import namespace

TOUCH = ("run-loopback-app", "--command", "touch ran")


@pytest.mark.parametrize(
    ("program", "words"),
    [("fabci", ["--dry", *TOUCH]), ("inv", ["-R", *TOUCH]), ("fabci", [*TOUCH, "--dry"])],
)
def test_dry_is_the_tasks_dry_run(ws, program, words):
    assert "touch ran" in ws.run(*words, program=program).stdout
    assert not (ws.path / "ran").exists()


def test_dry_refuses_a_task_without_a_dry_run(ws):
    done = ws.run("--dry", "shard.write-durations", "file", code=2)
    assert "shard.write-durations has no dry run" in done.stderr
    assert not (ws.path / "file").exists()


def test_dry_does_not_leave_on_exit_to_run_for_real(ws):
    done = ws.run("--dry", "run-loopback-app", "--command", "a && b", "on-exit", code=2)
    assert len(done.text.splitlines()) == 1
    assert not (ws.path / "fabci-out").exists()


@pytest.mark.parametrize(
    ("words", "said"), [(["-T", "5"], "would limit nothing"), (["-f", "a.toml"], "after the task")]
)
def test_a_core_flag_that_would_be_ignored_is_refused(ws, words, said):
    assert said in ws.run(*words, *TOUCH, code=2).stderr
    assert not (ws.path / "ran").exists()


def test_inv_warns_of_the_core_flags_that_only_the_users_tasks_obey(ws):
    said = ws.run("-T", "5", "-w", "shard.get-my-tasks", "a", program="inv").stderr
    assert "--command-timeout does not limit" in said and "--warn-only does not apply" in said


@pytest.mark.parametrize(
    "words", [["shard.get-my-tasks", "a b"], ["--dry", *TOUCH], ["--version"], ["--list"]]
)
def test_an_answer_to_a_full_disk_is_an_error(ws, words):
    with Path("/dev/full").open("w") as full:
        assert "No space left" in ws.run(*words, stdout=full, code=65).stderr


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        (["--list"], 141, ""),
        (["--dry", *TOUCH], 0, ""),
        (["shard.get-my-tasks", "a"], 65, "fabci: cannot write to standard output: Broken pipe\n"),
    ],
)
def test_a_reader_that_has_left_causes_no_traceback(ws, words, code, said):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        assert ws.run(*words, stdout=pipe, code=code).stderr == said


@pytest.mark.parametrize(
    ("rest", "env"),
    [
        ("[[job]\n", {}),
        ("no_such_key = 1\n", {}),
        ("", {"FABCI_NWORKERS": "many"}),
        ("", {"FABCI_NWORKER": "2"}),
    ],
)
def test_cleanup_finds_the_ledgers_despite_broken_settings(ws, rest, env):
    ws.write("ci/fabci.toml", f'state = "kept" # beside this file\n{rest}')
    ws.write("ci/kept/ledgers/run.json", "{")
    env = {**env, "FABCI_STATE": ""}
    done = ws.run("cleanup", "--config", "ci/fabci.toml", env=env, code=65)
    assert "Going on with only the flags" in done.stderr
    assert "ci/kept/ledgers/run.json: damaged ledger" in done.stdout


def test_streamed_output_says_how_much_it_leaves_out(ws):
    ws.write("big", "".join(f"{number:0999}\n" for number in range(8000)))
    ws.write("fabci.toml", '[[job]]\nname = "a"\nrun = "cat big"\n')
    lines = [line[4:] for line in ws.run("run-pipeline").stderr.splitlines() if line[:4] == "a | "]
    gaps = [int(line.split()[1]) for line in lines if "bytes left out here: see fabci-out/" in line]
    assert sum(gaps) + 1000 * (len(lines) - len(gaps)) == 8_000_000
    assert lines[-1].endswith("7999")


def test_the_last_words_of_a_job_that_runs_out_of_time_are_streamed(ws):
    code = "trap 'printf goodbye; exit' TERM; sleep 600 & wait"
    ws.write("fabci.toml", f'[[job]]\nname = "a"\ntimeout = 3\nrun = "{code}"\n')
    assert "a | goodbye" in ws.run("run-pipeline", code=1).stderr


@pytest.mark.parametrize("arguments", [[], ["--help"], ["-h"]])
def test_the_first_help_fits_on_a_screen_and_names_only_real_tasks(ws, arguments):
    shown, listed = ws.run(*arguments).stdout, ws.run("--list").stdout
    tasks = [line.split()[0] for line in shown.splitlines() if line.startswith("  ")]
    assert len(shown.splitlines()) <= 30 and "run-fabtests" in tasks and "--list" in shown
    assert all(f"  {task} " in listed for task in tasks if task != "fabci")


def test_the_flags_of_a_job_override_earlier_ones_and_its_lists_grow():
    words = "-z ring --pattern=gather --env A=1 --dry-run --env=B=--mode --out -x --variant="
    assert namespace["run-multinode"].parse(words.split()) == {
        "pattern": "gather",
        "env": ["A=1", "B=--mode"],
        "dry_run": True,
        "out": "-x",
        "variant": "",
    }


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--mode dbg --mode", "--mode needs a value"),
        ("--mode dbg --mode --dry-run", "--mode needs a value"),
        ("--dry-run=no", "--dry-run takes no value"),
        ("--mode dbg -- --mode reg", 'unknown flag "--"'),
        ("--mode dbg A_TOKEN=hunter22", 'unknown flag "A_TOKEN".'),
    ],
)
def test_the_flags_of_a_job_are_refused_with_the_cause(words, said):
    with pytest.raises(UsageError) as refusal:
        namespace["build"].parse(words.split())
    assert str(refusal.value).startswith(said)
