"""Both ways of starting a short command give the same results."""

import functools
import os

import pytest

from fabci.execution.process_tree import process_info
from fabci.execution.short_commands import CommandResult, check_output, run_command
from tests.lab.workspace import eventually


@pytest.fixture(params=[False, True], ids=["sh", "subprocess"])
def run(request):
    return functools.partial(run_command, low_overhead=request.param)


def test_the_status_and_both_streams_are_kept_apart(run, tmp_path):
    code = 'pwd; echo "$ONE ${HOME-unset}" >&2; exit 3'
    result = run(["sh", "-c", code], cwd=tmp_path, env={"ONE": "1", "HOME": None})
    assert result == CommandResult(3, f"{tmp_path}\n", "1 unset\n")


def test_bytes_that_are_not_utf_8_pass_through(run):
    word = os.fsdecode(b"\xff\xc3\xa9")
    result = run(["sh", "-c", 'test -f /dev/stdin && cat && printf %s "$0"', word], data=b"\xfe")
    assert os.fsencode(result.stdout) == b"\xfe\xff\xc3\xa9"


def test_a_time_out_ends_the_children_too(run):
    result = run(["sh", "-c", "sleep 600 & echo $!; wait"], timeout=3)
    assert result.timed_out
    eventually(lambda: not (info := process_info(int(result.stdout))) or info.zombie)


def test_a_command_that_cannot_start_fails_with_the_cause(run, tmp_path):
    assert "no-such-program" in run(["no-such-program"]).stderr
    result = run(["true"], cwd=tmp_path / "gone")
    assert result.status == 126 and "gone" in result.stderr


def test_check_output_gives_none_for_a_failure():
    assert check_output("echo", "text") == "text\n"
    assert check_output("sh", "-c", "echo text; exit 1") is None
    assert check_output("no-such-program") is None
