"""The journal: what it costs, and that it loses nothing."""

import json
from pathlib import Path

import pytest

from fabci.model.results import Case, Outcome, PlannedSuite, Suite
from fabci.results.journal import PutCases, PutSuite, UpdateSuite
from fabci.results.store import ResultStore, load_report


def case(number):
    return Case(f"transport/test_tag_match.send_recv/{number}", Outcome.PASSED, "x" * 200)


def bytes_written():
    return int(Path("/proc/thread-self/io").read_text().split("wchar:")[1].split()[0])


def add(store, name, start, count):
    for first in range(start, start + count, 100):
        store.record(PutCases(name, first, [case(n) for n in range(first, first + 100)]))


def begin(store, name):
    store.record(PutSuite(suite := Suite(name, "host", 1.0, []), PlannedSuite()))
    return suite


def names(report, suite=0):
    return [case.name for case in report.suites[suite].cases]


@pytest.mark.parametrize("count", [5_000, 12_000, 30_000])
def test_a_large_report_is_written_only_a_few_times_and_is_always_whole(tmp_path, count):
    store, before = ResultStore(tmp_path), bytes_written()
    suite = begin(store, "s")
    add(store, "s", 0, count)
    assert json.loads((tmp_path / "results.json").read_text())["verdict"] == "failed"
    assert names(load_report(tmp_path)) == [*(case(n).name for n in range(count)), "(suite)"]
    store.record(UpdateSuite(suite, finished=True))
    store.remember("done", True)
    assert bytes_written() - before < 4 * (tmp_path / "results.json").stat().st_size
    assert not list(tmp_path.glob(".fabci/journal*"))
    assert len(json.loads((tmp_path / "results.json").read_text())["suites"][0]["cases"]) == count


def test_two_tasks_share_the_journal(tmp_path):
    stores = {name: ResultStore(tmp_path) for name in "ab"}
    for name, store in stores.items():
        begin(store, name)
    for start in range(0, 3000, 300):
        for name, store in stores.items():
            add(store, name, start, 300)
    report = load_report(tmp_path)
    assert names(report, 0) == names(report, 1) and len(names(report)) == 3001


def test_a_line_that_a_killed_writer_cut_short_costs_only_itself(tmp_path):
    begin(killed := ResultStore(tmp_path), "a")
    add(killed, "a", 0, 1000)
    (journal,) = tmp_path.glob(".fabci/journal*")
    journal.write_bytes(journal.read_bytes()[:-50])
    ResultStore(tmp_path).save(Suite("b", "host", 2.0, [case(0)]))
    report = load_report(tmp_path)
    assert (len(names(report, 0)), len(names(report, 1))) == (901, 1)


def test_exit_status_brings_the_files_of_a_killed_run_up_to_date(ws):
    begin(killed := ResultStore(ws.path / "fabci-out"), "a")
    add(killed, "a", 0, 1000)
    assert len(ws.cases()) < 1000
    assert "1000 passed, 0 failed, 1 error" in ws.run("exit-status", code=1).stdout
    assert len(ws.cases()) == 1001 and ws.junit().get("tests") == "1001"
