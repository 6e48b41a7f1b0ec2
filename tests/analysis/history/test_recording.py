import contextlib
import sqlite3
from pathlib import Path

import pytest

from fabci.model.results import Measurement, Outcome
from tests.lab.history import case, suite

TRUE = ("run-loopback-app", "--command", "true", "--name", "app")


def test_a_case_keeps_what_later_questions_need(desk):
    odd = "'); DROP TABLE cases; --"
    latency = Measurement("latency", 8, 1.5, "us", "lower")
    desk.main(
        suite(
            "job/s",
            case(odd, duration=2.5, measurements=[latency]),
            case("b", "skipped", "ENODATA\nmore", known_failure="bug 1"),
            case("c", flaky=True, earlier=[case("c", "failed")]),
            project="ucx",
        ),
        suite("compare", "x", kind="comparison"),
    )
    assert desk.sql("SELECT name, key, job, project, branch FROM suites") == [
        ("job/s", "s", "job", "ucx", "main")
    ]
    columns = "name, outcome, reason, duration, flaky, attempts, known_failure"
    assert desk.sql(f"SELECT {columns} FROM cases") == [
        (odd, "passed", "", 2.5, 0, 1, ""),
        ("b", "skipped", "ENODATA", 0, 0, 1, "bug 1"),
        ("c", "passed", "", 0, 1, 2, ""),
    ]
    assert desk.sql("SELECT measurements ->> '$[0].value' FROM cases LIMIT 1") == [(1.5,)]
    assert desk.sql("PRAGMA journal_mode") == [("delete",)]


def test_the_same_suite_again_renews_its_cases_unless_the_code_is_another(desk):
    again = suite("s", case("a", "failed"))
    desk.main(again)
    again.cases = [case("a", flaky=True)]
    desk.main(again)
    assert desk.sql("SELECT outcome, flaky FROM cases") == [("passed", 1)]
    again.cases[0].outcome, again.cases[0].reason = Outcome.FAILED, "broken on the side"
    desk.report(again, branch="side")
    assert desk.sql("SELECT branch, outcome FROM suites, cases") == [("main", "passed")]


def test_nothing_is_recorded_in_a_dry_run_or_when_it_is_off(desk):
    desk.run(*TRUE, "--dry-run")
    desk.run(*TRUE, FABCI_HISTORY_RECORD="false")
    assert "no such results" in desk.run("history.flaky")
    desk.run("history.prune", "--all")
    assert not desk.file.exists()


def test_secrets_stay_out(desk):
    desk.run(*TRUE, MY_TOKEN="hunter2hunter2", FABCI_HISTORY_BRANCH="x-hunter2hunter2")
    assert desk.sql("SELECT count(*) FROM suites") == [(1,)]
    assert b"hunter2" not in desk.file.read_bytes()


def test_concurrent_writers_lose_nothing(desk):
    ws, patient = desk.ws, {"FABCI_HISTORY_WAIT": "5m"}
    meet = "touch $0; until [ $(ls | grep -c ^here) = 6 ]; do sleep 0.02; done"
    writers = [
        ws.start(*TRUE[:2], f"sh -c '{meet}' here{n}", "--out", f"o{n}", env=patient)
        for n in range(6)
    ]
    assert ["warning" in ws.finish(one).text for one in writers] == [False] * 6
    assert desk.sql("SELECT count(*) FROM suites JOIN cases ON suite = id") == [(6,)]


def _set(desk, at, data):
    with desk.file.open("r+b") as file:
        file.seek(at)
        file.write(data)


TROUBLES = {
    "garbage": (lambda desk: desk.file.write_text("junk" * 999), "history.prune --all"),
    "scribbled": (lambda desk: _set(desk, 4096, b"\xff" * 20000), "history.prune --all"),
    "cut": (lambda desk: desk.file.write_bytes(desk.file.read_bytes()[:5000]), "damaged"),
    "foreign": (lambda desk: desk.sql("PRAGMA application_id = 7"), "not a history"),
    "a table is gone": (lambda desk: desk.sql("DROP TABLE cases"), "damaged"),
    "newer": (lambda desk: desk.sql("PRAGMA user_version = 2"), "upgrade fabci"),
}


@pytest.mark.parametrize("name", TROUBLES)
def test_a_bad_history_is_a_warning_and_is_left_as_it_is(desk, name):
    spoil, message = TROUBLES[name]
    desk.run(*TRUE, FABCI_HISTORY_BRANCH="main")
    spoil(desk)
    before = desk.file.read_bytes()
    assert message in desk.run("run-loopback-app", "--command", "false", "--out", "o", code=1)
    for words in (TRUE, ["history.flaky"], ["history.slowest"], ["compare"]):
        text = desk.run(*words)
        assert "warning: " in text and message in text
    assert "nothing was compared" in text and "PASSED" not in text
    desk.run("exit-status")
    desk.run("history.prune", "--all", "--dry-run")
    assert desk.file.read_bytes() == before
    desk.run("history.prune", "--all")
    assert ("warning" in desk.run(*TRUE)) == (name == "newer")


def test_a_locked_history_is_not_waited_for_without_end(desk):
    desk.run(*TRUE)
    with contextlib.closing(sqlite3.connect(desk.file)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        for words in (TRUE, ["compare"], ["history.prune", "--all"]):
            assert "still locked after 0.05s" in desk.run(*words, FABCI_HISTORY_WAIT="50ms")
    assert desk.sql("SELECT count(*) FROM suites") == [(1,)]


def test_a_history_that_cannot_be_written_or_grow_is_a_warning(desk):
    desk.main(suite("s", *(f"test {n}" * 20 for n in range(5000))))
    desk.ws.write("a.tap", "1..300\n" + "".join(f"ok - test {n}\n" for n in range(300)))
    full = ["prlimit", f"--fsize={desk.file.stat().st_size}"]
    said = desk.ws.run("junit-xml", "--log", "a.tap", within=full).stderr
    assert "not in the history" in said and "damaged" not in said
    assert desk.sql("SELECT count(*) FROM suites") == [(1,)]
    _set(desk, 18, b"\3")  # makes it read-only, for root too
    assert "readonly" in desk.run(*TRUE)


def test_a_vast_suite_is_cut_and_is_then_no_whole_baseline(desk):
    desk.ws.write("a.tap", "1..30\n" + "".join(f"ok - test {n}\n" for n in range(30)))
    assert "only the first 10" in desk.run(
        "junit-xml", "--log", "a.tap", FABCI_HISTORY_MOST_CASES=10
    )
    assert desk.sql("SELECT count(*), whole FROM suites, cases") == [(10, 0)]


def test_it_stays_within_its_age_and_size_and_keeps_the_baseline(desk):
    desk.main(suite("ancient", "a", days_ago=91), suite("s", "a", days_ago=5))
    assert desk.sql("SELECT name FROM suites") == [("s",)]
    for number in range(12):
        names = (f"{n:0200}" for n in range(1000))
        desk.report(suite(f"big{number}", *names), FABCI_HISTORY_MEGABYTES=1)
    names = {name for (name,) in desk.sql("SELECT name FROM suites")}
    assert {"s", "big11"} <= names and "big0" not in names
    assert desk.file.stat().st_size < 1.5 * 2**20


def test_prune(desk):
    desk.main(suite("old", *(f"{n:0200}" for n in range(500)), days_ago=8), suite("new", "a"))
    size = desk.file.stat().st_size
    assert "would remove 1 of 2" in desk.run("history.prune", "--older-than", "7d", "--dry-run")
    assert "removed 1 of 2" in desk.run("history.prune", "--older-than", "7d")
    assert desk.sql("SELECT name FROM cases") == [("a",)] and desk.file.stat().st_size < size
    assert "--older-than:" in desk.run("history.prune", "--older-than", "soon", code=2)
    desk.run("history.prune", "--all", "--older-than", "1d", code=2)
    assert "removed 1 of 1" in desk.run("history.prune", "--all")


def test_a_history_of_version_1_is_read_and_added_to(desk):
    desk.ws.state.mkdir()
    with contextlib.closing(sqlite3.connect(desk.file)) as db:
        db.executescript(Path(__file__).with_name("version-1.sql").read_text())
        db.executescript("UPDATE suites SET started = strftime('%s') - 100 + id")
    latency = Measurement("latency", 8, 1.5, "us", "lower")
    now = suite("s", case("bench", measurements=[latency]), case("wobbly", "skipped"))
    assert "warning" not in desk.report(now)
    assert desk.findings(code=1) == {"s: wobbly": "lost coverage", "s: bench": "not enough data"}
    assert "s: wobbly" in desk.run("history.flaky")
    assert "2.5s" in desk.run("history.slowest")
