"""A limit that cuts the history is named, and never lets `compare` pass for a lost test."""

import pytest

from fabci.model.results import Measurement
from tests.lab.history import case, suite

CUT, LOST = "cut baseline", "lost coverage"
TWO_CASES, ONE_MEGABYTE = {"FABCI_HISTORY_MOST_CASES": 2}, {"FABCI_HISTORY_MEGABYTES": 1}
HOST_LOST = case("b", "error", "host lost", infrastructure=True)


def long_names(count):
    """Each takes about a quarter of a kilobyte in the history."""
    return [f"{number:0200}" for number in range(count)]


@pytest.mark.slow
def test_the_last_of_100000_tests_is_found_lost_by_default(desk):
    names = [f"Suite.test/{number}" for number in range(100_000)]
    assert "warning" not in desk.main(suite("s", *names))
    desk.report(suite("s", *names[:-1]), FABCI_HISTORY_RECORD="false")
    said = desk.run("compare", "--dry-run", code=1)
    assert "Compared 100,000 tests" in said and f"LOST COVERAGE (1)\n  s: {names[-1]}:" in said


@pytest.mark.parametrize("second", ["b", HOST_LOST], ids=["whole", "also interrupted"])
def test_a_baseline_beyond_most_cases_fails_compare(desk, second):
    assert "history.most_cases" in desk.main(suite("s", "a", second, "c"), **TWO_CASES)
    desk.report(suite("s", "a", "b"))
    assert desk.findings("--allow-no-baseline", code=65) == {"s": CUT}
    assert "history.most_cases" in desk.ws.cases("compare")["s"]["reason"]
    desk.run("exit-status", code=65)
    assert desk.findings("--accept", "s") == {"s": "accepted"}
    for task in ("history.flaky", "history.slowest"):
        assert "history.most_cases has left out cases of 1" in desk.run(task)


def test_an_older_whole_run_does_not_make_up_for_a_cut_one_but_a_later_one_does(desk):
    desk.main(suite("s", "a", "b"))
    desk.main(suite("s", "a", "b", "c"), **TWO_CASES)
    desk.report(suite("s", "a", "b"))
    assert desk.findings(code=65) == {"s": CUT}
    desk.main(suite("s", "a", "b", "c"))
    assert desk.findings(code=1) == {"s: c": LOST}


def test_a_suite_of_exactly_most_cases_is_not_cut(desk):
    assert "warning" not in desk.main(suite("s", "a", HOST_LOST), **TWO_CASES)
    desk.report(suite("s", "a", "b"))
    assert desk.findings() == {"s": "not compared"}


@pytest.mark.parametrize(
    ("cases", "code", "finding"),
    [(["a", "b", "c"], 65, CUT), (["a", HOST_LOST], 0, "not compared")],
)
def test_a_cut_that_an_earlier_fabci_made_is_recognised(desk, cases, code, finding):
    desk.main(suite("s", *cases), **TWO_CASES)
    desk.sql("UPDATE suites SET properties = '{}'")
    desk.report(suite("s", "a", "b"))
    assert desk.findings(code=code) == {"s": finding}


def test_a_baseline_that_the_size_limit_removed_fails_compare(desk):
    names = long_names(5000)
    said = desk.main(suite("large", *names), suite("small", "a"), **ONE_MEGABYTE)
    assert "history.megabytes has removed the baseline of large on main from" in said
    desk.report(suite("large", *names[1:]), suite("small", "a"), **ONE_MEGABYTE)
    assert desk.findings(code=65) == {"large": CUT}
    assert "history.megabytes" in desk.ws.cases("compare")["large"]["reason"]


def test_the_size_limit_spares_the_whole_run_behind_a_filtered_one(desk):
    desk.main(suite("s", "a", "b"))
    desk.main(suite("s", "a", filter="a"))
    for _ in range(3):
        assert "warning" not in desk.main(suite("other", *long_names(2000)), **ONE_MEGABYTE)
    desk.report(suite("s", "a"))
    assert desk.findings(code=1) == {"s: b": LOST}


def test_the_age_limit_is_named_when_it_removes_a_baseline(desk):
    old = [suite(name, "a", days_ago=91) for name in ("stale", "renewed")]
    desk.main(*old, FABCI_HISTORY_KEEP="100d")
    said = desk.main(suite("renewed", "a"))
    assert "history.keep has removed the baseline of stale on main from" in said
    desk.report(suite("stale", "a"), suite("renewed", "a"))
    assert "stale: the baseline has no other run of it within history.keep" in desk.run("compare")


def test_filtered_runs_that_fill_history_runs_hide_no_lost_measurement(desk):
    latency = [Measurement("latency", 8, 1.5, "us", "lower")]
    desk.main(suite("s", "a", *(case(name, measurements=latency) for name in ("kept", "lost"))))
    for _ in range(2):
        desk.main(suite("s", "a", filter="a"))
    desk.report(suite("s", "a", case("kept", measurements=latency), "lost"))
    assert desk.findings("--runs", "2", code=1) == {"s: lost": LOST, "s: kept": "not enough data"}
    assert "history.runs" in desk.ws.cases("compare")["s: kept"]["reason"]
