import json
import os
import pty
import subprocess

import pytest


def app(name, command="true"):
    return ["run-loopback-app", "--name", name, "--command", command]


def test_tasks_add_to_one_report_and_a_rerun_replaces_its_own(ws):
    ws.run(*app("a", "test -e mended"), code=1)
    ws.run(*app("b"))
    assert ws.outcomes() == {"a": "failed", "b": "passed"}
    ws.run("exit-status", code=1)
    assert "FAIL loopback(a)" in ws.run("summarize").stdout
    ws.write("mended", "")
    ws.run(*app("a", "test -e mended"))
    assert ws.junit().get("tests") == "2"
    ws.run("exit-status")


def test_later_tasks_of_a_chain_inherit_out(ws):
    ws.run(*app("a"), "--out", "é dir", *app("b"), "exit-status", program="inv")
    assert list(ws.outcomes(out="é dir")) == ["a", "b"]
    assert not (ws.path / "fabci-out").exists()


def test_an_empty_report_is_no_pass(ws):
    assert "NO TEST PASSED" in ws.run("exit-status", code=1).stdout


def test_a_fresh_report_drops_old_results_but_no_file_of_the_users(ws):
    mine = ws.write("logs/mine.log", "keep")
    ws.run(*app("old"), "--out", ".")
    ws.run("new-report", "--out", ".")
    assert ws.suites(".") == {}
    assert list(mine.parent.iterdir()) == [mine]
    assert not (ws.path / ".gitignore").exists()


def test_a_new_ci_build_starts_afresh(ws):
    ws.run(*app("yesterday"), env={"BUILD_NUMBER": "1"})
    ws.run("exit-status", env={"BUILD_NUMBER": "2"}, code=1)
    ws.run(*app("a"), env={"BUILD_NUMBER": "2"})
    ws.run(*app("b"), env={"BUILD_NUMBER": "2"})
    assert list(ws.outcomes()) == ["a", "b"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"mine": 1}', "not a fabci report"),
        ("", "not a fabci report"),
        (json.dumps({"format": "fabci-results", "version": 99}), "upgrade fabci"),
    ],
)
def test_a_results_file_that_cannot_be_read_is_left_as_it_is(ws, content, message):
    file = ws.write("fabci-out/results.json", content)
    assert message in ws.run(*app("a", "touch ran"), code=2).stderr
    assert file.read_text() == content
    assert not (ws.path / "ran").exists()


def test_an_output_directory_that_cannot_be_made(ws):
    assert "cannot use" in ws.run(*app("a"), "--out", "tasks.py/out", code=2).stderr


def test_a_failure_ends_with_a_command_that_reproduces_it(ws):
    result = ws.run(*app("it's", "sh -c 'echo \"$A\"; exit 3'"), "--env", "A=x y", code=1)
    assert "| x y" in result.stdout
    command = result.stdout.partition("reproduce: ")[2].splitlines()[0]
    again = subprocess.run(["sh", "-c", command], cwd=ws.path, env=ws.env, capture_output=True)
    assert again.returncode == 1
    assert ws.cases(out="fabci-out-rerun")["it's"]["outputs"][0]["excerpt"] == "x y"


def test_secrets_reach_no_log_or_report(ws):
    command = "sh -c 'echo $GH_TOKEN $DB_PASSWORD; exit 1'"
    flags = ["--env", "DB_PASSWORD=it's-hunter22"]
    result = ws.run(
        *app("a", command), *flags, env={"GH_TOKEN": "ghp_abcdef", "A_KEY": "failed"}, code=1
    )
    files = [path.read_text() for path in (ws.path / "fabci-out").rglob("*") if path.is_file()]
    everything = result.text + "".join(files)
    assert "*** ***" in everything
    assert "hunter22" not in everything and "ghp_abcdef" not in everything


def test_the_secrets_of_a_task_that_never_starts_reach_no_report(ws):
    later = app("b", "sh -c 'DB_PASSWORD=hunter22 true'")
    ws.run(*app("a", "false"), *later, "--env", "A_TOKEN=ghp_abcdef", code=1)
    stored = (ws.path / "fabci-out/results.json").read_text()
    assert "DB_PASSWORD=***" in stored and "A_TOKEN=***" in stored


@pytest.mark.parametrize(("ci", "live"), [("", True), ("true", False)])
def test_progress_is_live_only_on_a_terminal_outside_ci(ws, ci, live):
    ours, theirs = pty.openpty()
    ws.run(*app("nap", "sleep 0.6"), stderr=theirs, env={"CI": ci, "TERM": "xterm"})
    shown = os.read(ours, 65536)
    os.close(ours), os.close(theirs)
    assert b"nap" in shown
    assert (b"\x1b[" in shown) == live


def test_a_closed_pipe_costs_neither_the_report_nor_the_exit_code(ws):
    reader, writer = os.pipe()
    os.close(reader)
    ws.run(*app("a"), stdout=writer, stderr=writer)
    os.close(writer)
    assert ws.outcomes() == {"a": "passed"}
