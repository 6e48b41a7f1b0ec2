"""Flaky cases and comparisons in report.html."""

import math

import pytest

from fabci.model.results import Case, MetricChange, Outcome, Output, Suite, TrendPoint
from fabci.reports.html import render_html
from fabci.results.verdict import judge
from tests.lab.compared import START, benchmark, comparison, flaky, retried
from tests.lab.workspace import eventually
from tests.reports.test_html import embedded, show  # noqa: F401

# ruff: noqa: F811

NAMES = ".case .name"


def test_a_flaky_case_stands_out_and_shows_every_attempt(show):
    page = show([retried(flaky())])
    assert page.texts("#verdict") == ["Passed"] and "1 flaky" in page.find("#totals").text
    assert page.texts(".cell.flaky > *") == ["3 tests passed", "1 flaky"]
    assert page.texts(NAMES) == ["fi_poll", "fi_rdm", "fi_msg"]
    page.choose("#outcome", "Known failure that passed")
    assert page.texts(".name, .badge") == ["fi_poll", "listed as a known failure"]
    page.choose("#outcome", "Flaky")
    assert page.texts(".name, .badge") == ["fi_rdm", "flaky", "3 attempts"]
    assert page.texts(".attempt :is(.signed, .reason, .excerpt)") == [
        *("Attempt 1: Failed", "timed out", "output 1"),
        *("Attempt 2: Error", "no port", "output 2"),
        "Attempt 3: Passed",
    ]
    assert page.each("a.log", "e.getAttribute('href')") == [f"logs/s/{n}.log" for n in (1, 2, 3)]
    page.click("#clear")
    page.fill("#search", '"output 2" "no port"')
    assert page.texts(NAMES) == ["fi_rdm"]


def test_a_flaky_case_that_fails_the_run_is_red(show):
    page = show([retried(flaky(Outcome.FAILED))])
    assert page.texts(".cell.failed > *") == ["1 test failed", "2 passed, 1 flaky"]
    assert page.texts(".case.failed .badge")[0] == "flaky"
    assert page.texts(".attempt .signed")[-1] == "Attempt 3: Passed"


def test_a_comparison_plots_both_sides_and_the_change(show):
    page = show([comparison()])
    assert page.texts(".badge") == ["4 worse", "3 better", "not enough data for 6 of 6"]
    assert page.texts(".sides .legend button") == ["main", "topic"]
    before, after = page.each(".sides .chart .line", "[...e.points].map(p => p.y)")
    assert [a < b for a, b in zip(after, before, strict=True)] == [True] * 4 + [False] * 2
    spreads = page.each(".sides .chart .range", "[e.y2.baseVal.value, e.y1.baseVal.value]")
    assert all(top <= y <= bottom for (top, bottom), y in zip(spreads, before, strict=True))

    (zero,) = page.each(".change .zero", "e.y1.baseVal.value")
    ends = "[e.y2.baseVal.value, e.y1.baseVal.value]"
    worse, same = (page.each(f".change .{tone} .range", ends) for tone in ("failed", "skipped"))
    assert len(worse) == 4 and all(top < bottom < zero for top, bottom in worse)
    assert len(same) == 2 and all(top < zero < bottom for top, bottom in same)
    assert page.texts(".verdicts thead th")[1:3] == ["main", "topic"]
    row = page.texts(".verdicts tbody tr:nth-child(4) > *")
    assert row[:5] == ["4K", "11 us", "13.75 us", "8 and 1", "+25%"] and row[6] == "worse"
    page.choose("#outcome", "Measurement changed")
    assert page.texts(NAMES) == ["slower", "faster"]


def test_the_trend_names_commits_and_starts_with_the_largest_change(show):
    page = show([comparison(benchmark("slower", (1.2, 1.2, 1.2, 1.5, 1, 1)))])
    tips = page.texts(".trend .chart title")
    assert tips[1] == "222222222222, 2026-12-26 10:00:00 UTC: 11.11 us"
    assert len(tips) == 9 and tips[-1] == "topic: 16.5 us"
    page.choose(".trend select", "at 65,536 bytes")
    assert page.texts(".trend .chart title")[-1] == "topic: 26 us"


def test_one_run_against_one_is_not_enough_data(show):
    page = show([comparison(benchmark("new", (1.5,) * 6, runs=1))])
    assert page.texts(".undecided") == ["Not enough data to tell a change from noise."]
    assert page.texts(".verdicts td.signed") == ["not enough data"] * 6
    assert page.texts(".range") == []


@pytest.mark.parametrize("text", ["</script><img src=x>", "__proto__"])
def test_odd_shifts_stay_text_and_draw_without_complaint(show, text):
    trend = [TrendPoint(0, text, 1.0), TrendPoint(START, "", math.nan)]
    odd = [
        MetricChange(text, 0, text, "lower", "worse", [0, 0], [5], trend=trend),
        MetricChange(text, 1, text, "lower", "unknown", [], [math.inf], math.nan),
        MetricChange(text, 2, text, "lower", "unknown", [-1, 1e-9], [1e12], 3.0, -1.0, 1e21),
        MetricChange("barrier", None, "us", "lower", "same", [1, 1], [1], 0.0, -0.01, 0.01, trend),
    ]
    suite = comparison(Case("a", Outcome.FAILED, "why", shifts=odd))
    suite.properties = {"before": text, "after": text}
    page = show([suite], width=360)
    page.click(".metric-changes:nth-of-type(2) > summary")
    eventually(lambda: len(page.texts(".trend")) == 2, limit=10)
    assert page.texts(".sides .legend button") == [text] * 2 and page.texts("img") == []
    assert "NaN" not in page.each("#list", "e.innerHTML")[0]
    assert page.each("html", "e.scrollWidth - e.clientWidth") == [0]


def test_shifts_keep_to_the_budget_and_failures_keep_theirs(show):
    steady, slower = benchmark("steady", (1,) * 6), benchmark("slower", (1.3,) * 6)
    suite = comparison(*[steady] * 2500, slower)
    rows = embedded(html := b"".join(render_html(judge([suite]))))
    assert len(html) < 3_400_000 and rows[0][3] and rows[-1][3] is None
    page = show([suite])
    assert "the measurements of" in page.find("#omissions").text and page.visible(".trend")


def test_attempts_keep_to_the_budget():
    failure = Case("a", Outcome.FAILED, "why", outputs=[Output("client", excerpt="x" * 30_000)])
    case = Case("a", Outcome.PASSED, earlier=[failure] * 3, flaky=True)
    plain = [Case("b", Outcome.PASSED)] * 50_000
    rows = embedded(
        html := b"".join(render_html(judge([Suite("s", "h", 0, plain + [case] * 400)])))
    )
    assert len(html) < 15_000_000 and sum(row[0][2] == "a" for row in rows) == 400
