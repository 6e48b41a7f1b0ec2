"""A report does not pass when a task, or a chain, ends where no suite is running."""

import errno
import signal

import pytest

from fabci.context.task_record import TaskRecord, planned_task
from fabci.model.invocation import Invocation
from fabci.model.results import Case, Outcome, Suite
from fabci.reports.directory import OutputDirectory
from fabci.results import report_file
from tests.lab.projects import stand_in_libfabric
from tests.lab.workspace import eventually

UNIT = ("run-fabtests", "--source", "libfabric", "--suite", "unit")
TASK = "task(run-fabtests-gcc-reg-tcp)"
APP = ("run-loopback-app", "--command", "true")


def started(directory, task="a", cell="a"):
    planned = planned_task(Invocation("fabci", task, {}, {}), "", can_rerun=True, cell=cell)
    (record := TaskRecord(OutputDirectory(directory), planned)).start()
    return record


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_task_that_is_ended_while_it_waits_for_a_build(ws, number):
    stand_in_libfabric(ws)
    ws.run(*UNIT, "--provider", "udp")
    # A task that waits for another's build has no suite yet.
    ws.write("libfabric/fabtests/configure", "#!/bin/sh\ntouch $TMPDIR/building; sleep 600", 0o755)
    other = ws.start(*UNIT, "--out", "other")
    eventually((ws.tmp / "building").exists)
    waiting = ws.start(*UNIT)
    assert "waiting for another fabci" in waiting.stderr.readline()
    assert "still running" in ws.run("exit-status", code=1).stdout
    waiting.send_signal(number)
    ws.finish(waiting, code=None)
    other.terminate()
    ws.finish(other, code=None)
    blamed = TASK if number == signal.SIGKILL else "fabtests(gcc-reg-tcp-unit)"
    assert blamed in ws.run("summarize", "exit-status", code=1).stdout
    assert ws.junit().get("errors") == "1"
    stand_in_libfabric(ws)
    ws.run(*UNIT, "--provider", "shm", "exit-status", code=1)
    ws.run("rerun-failed", "exit-status")
    assert TASK not in ws.suites()


def test_cleaning_up_after_multinode_does_not_make_up_for_it(ws):
    cleanup = ("run-multinode", "--cleanup")
    ws.run(*APP, *cleanup, "exit-status")
    started(ws.path / "fabci-out", "run-multinode", "run-multinode-gcc-reg-tcp").leave()
    assert "1 error" in ws.run(*cleanup, "exit-status", code=1).stdout


def test_bad_usage_that_shows_only_after_the_build(ws):
    stand_in_libfabric(ws)
    ws.run("run-fabtests", "--source", "libfabric", "--suite", "nonsense", code=2)
    assert "nonsense" in ws.run("summarize", "exit-status", code=1).stdout
    ws.run(*UNIT, "exit-status")


def test_a_chain_whose_later_task_never_starts(ws):
    later = ("run-gtest", "--binary", "/bin/true", "--jobs", "many")
    ws.run(*APP, "exit-status", *later, code=2)
    assert "run-gtest" in ws.junit().find(".//error/..").get("name")
    assert "never started" in ws.run("exit-status", code=1).stdout
    assert "never started" in ws.run("summarize").stdout
    ws.run("new-report", *APP, "exit-status")


def test_a_killed_task_of_an_earlier_ci_build_does_not_count(tmp_path, monkeypatch):
    monkeypatch.setenv("BUILD_NUMBER", "1")
    record = started(tmp_path)
    assert not record.out.read().suites
    record.leave()
    assert [suite.name for suite in OutputDirectory(tmp_path).read().suites] == ["task(a)"]
    monkeypatch.setenv("BUILD_NUMBER", "2")
    assert not OutputDirectory(tmp_path).read().suites


def test_junit_does_not_pass_before_its_task_has_ended(tmp_path):
    (record := started(tmp_path)).out.save(Suite("s", "h", 1.0, [Case("a", Outcome.PASSED)]))
    record.out.write_junit()
    record.leave()
    assert "<error" in (tmp_path / "junit.xml").read_text()


def fill_the_disk_once(monkeypatch):
    write = report_file.replace_atomically

    def full_once(*_, **__):
        monkeypatch.setattr(report_file, "replace_atomically", write)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(report_file, "replace_atomically", full_once)


def test_a_full_disk_ends_the_run_with_the_last_case_saved(tmp_path, monkeypatch):
    record = started(tmp_path)
    fill_the_disk_once(monkeypatch)
    with pytest.raises(OSError, match="No space"):
        record.out.save(Suite("s", "h", 1.0, [Case("last", Outcome.PASSED)]))
    record.leave()
    assert [case.name for case in OutputDirectory(tmp_path).read().suites[0].cases] == ["last"]


def test_a_task_that_has_no_room_for_its_plan_keeps_an_earlier_pass_from_counting(
    tmp_path, monkeypatch
):
    OutputDirectory(tmp_path).save(Suite("s", "h", 1.0, [Case("a", Outcome.PASSED)]))
    fill_the_disk_once(monkeypatch)
    with pytest.raises(OSError, match="No space"):
        started(tmp_path)
    assert OutputDirectory(tmp_path).verdict().exit_code == 1
    (again := started(tmp_path)).finish()
    again.leave()
    assert OutputDirectory(tmp_path).verdict().exit_code == 0
