"""Flaky cases and comparisons in the reports that are text."""

import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from fabci.model.results import Case, MetricChange, Outcome, Output, Suite
from fabci.model.secrets import Secrets
from fabci.reports.console import Console
from fabci.reports.junit import LARGEST_FILE, render_junit
from fabci.reports.markdown import render_markdown
from fabci.reports.summary import describe_change, problems, summary
from fabci.reports.tap import render_tap
from fabci.results.verdict import judge
from tests.lab.compared import attempt, comparison, flaky, retried
from tests.lab.logs import verdicts
from tests.lab.workspace import require

NOW_PASSES = "passed, but is listed as a known failure"
AFTER = "passed on attempt 3, after: timed out; no port"


def terminal(*suites, verbose=False):
    return "\n".join(summary(judge(suites), Path("out"), verbose=verbose))


def junit(*suites):
    (pieces,) = render_junit(judge(suites))
    return b"".join(pieces)


def hopeless():
    case = attempt(2, Outcome.FAILED, "crashed")
    case.earlier = [attempt(1, Outcome.FAILED, "timed out")]
    return case


def test_the_console_tells_a_flaky_pass_from_a_plain_one(capsys):
    console = Console(Secrets())
    for case in (*retried(flaky()).cases, flaky(Outcome.FAILED)):
        console.finished(case)
    assert capsys.readouterr().err.splitlines() == [
        "PASS    0.0s  fi_msg",
        f"PASS    0.0s  fi_poll: {NOW_PASSES}",
        "FLAKY   0.0s  fi_rdm: flaky: failed twice",
        "FAIL    0.0s  fi_rdm: flaky: failed twice",
    ]


def test_the_summary_lists_and_counts_flaky_cases():
    text = terminal(retried(flaky()))
    assert f"FLAKY tcp: fi_rdm: {AFTER}" in text and f"tcp: fi_poll: {NOW_PASSES}" in text
    assert text.endswith("PASSED: 3 passed (1 flaky), 0 failed")


def test_a_flaky_case_that_fails_the_run_shows_the_output_of_its_failures():
    text = terminal(retried(flaky(Outcome.FAILED)))
    assert "attempt 1 of 3: failed: timed out" in text and "| output 2" in text
    assert "attempt 3 of 3: passed" in text
    assert text.endswith("FAILED: 2 passed, 1 failed; 1 flaky")


def test_a_case_that_fails_every_time_shows_its_last_output_and_every_log():
    text = terminal(retried(hopeless()))
    assert "out/logs/s/1.log" in text and "output 2" in text
    assert "output 1" not in text and "flaky" not in text.lower()


def test_long_lists_say_how_much_is_missing():
    suite = retried(*[flaky()] * 103)
    assert terminal(suite).count("FLAKY") == 100 and "and 3 more" in terminal(suite)
    assert terminal(suite, verbose=True).count(AFTER) == 103
    assert "78 more are in" in render_markdown(judge([suite]))


def test_news_is_annotated_before_known_failures_that_still_fail():
    known = [Case(f"k{n}", Outcome.SKIPPED, "known", known_failure="k") for n in range(20)]
    found = list(problems(judge([Suite("first", "h", 0, known), retried(flaky())])))
    assert len(found) == 10
    assert found[:2] == [
        ("warning", "tcp: fi_rdm", f"flaky: {AFTER}", None),
        ("warning", "tcp: fi_poll", NOW_PASSES, None),
    ]
    levels = [level for level, *_ in problems(judge([retried(flaky(Outcome.FAILED))]))]
    assert levels == ["error", "warning"]


def test_markdown_lists_flaky_cases_as_text():
    case = flaky()
    case.earlier[0].reason = "`<img src=x>`"
    html = MarkdownIt().render(render_markdown(judge([retried(case)])))
    assert "3 passed (1 flaky)" in html and "<h3>Flaky</h3>" in html and NOW_PASSES in html
    assert "&lt;img src=x&gt;" in html and "<img" not in html


def test_a_tap_harness_passes_a_flaky_case_and_names_the_known_failure_that_passed(tmp_path):
    require("prove")
    case = flaky()
    case.earlier[0].reason += "\nnot ok 7\rnot ok 8"
    tap = "".join(render_tap(judge([retried(case)])))
    assert "ok 3 - tcp: fi_rdm\n# flaky: failed twice\n# attempt 1 of 3: failed: timed out" in tap
    (tmp_path / "t.tap").write_text(tap)
    argv = ["prove", "--exec", "cat", tmp_path / "t.tap"]
    said = subprocess.run(argv, capture_output=True, text=True).stdout
    assert "Result: PASS" in said and "TODO passed:   2" in said
    assert [outcome for _, outcome in verdicts(tap)] == ["passed"] * 3
    assert "  flaky: true\n" in "".join(render_tap(judge([retried(flaky(Outcome.FAILED))])))


@pytest.mark.parametrize(
    ("case", "tags", "failures"),
    [
        (flaky(), ["flakyFailure", "flakyError", "system-out"], 0),
        (flaky(Outcome.FAILED), ["failure", "rerunFailure", "rerunError"], 1),
        (hopeless(), ["failure", "rerunFailure"], 1),
    ],
)
def test_junit_keeps_every_attempt_without_changing_the_verdict(schema, case, tags, failures):
    xml = junit(retried(case))
    schema(xml)
    root = ElementTree.fromstring(xml)
    _, known, element = root.iter("testcase")
    assert [child.tag for child in element] == tags
    assert (root.get("failures"), root.get("errors")) == (str(failures), "0")
    first = element[failures]
    assert first.get("message") == "timed out" and "output 1" in first.findtext("stackTrace")
    assert known.findtext("system-out") == NOW_PASSES
    assert [outcome for _, outcome in verdicts(xml.decode())][-1] == case.outcome.value


def test_many_long_attempts_still_fit_a_junit_file():
    text = "'\x00" + "&" * 60_000
    earlier = [Case("a", Outcome.FAILED, text, outputs=[Output("client", excerpt=text)])] * 12
    case = Case("a", Outcome.FAILED, text, outputs=earlier[0].outputs, earlier=earlier)
    (pieces,) = render_junit(judge([Suite("s", "h", 0, [case])]))
    assert 32 * sum(map(len, pieces)) < LARGEST_FILE  # a batch cannot be split


@pytest.mark.parametrize(
    ("shift", "line"),
    [
        (
            MetricChange(
                "latency", 4096, "us", "lower", "worse", [1.1, 1.2, 9], [1.5], 0.25, 0.18, 0.33
            ),
            "latency at 4 KiB: 1.2 -> 1.5 us, +25% (+18% to +33%)",
        ),
        (
            MetricChange("rate", 1536, "MB/s", "higher", "unknown", [12345.6], [12000], -0.028),
            "rate at 1.5 KiB: 12346 -> 12000 MB/s, -2.8%, not enough data",
        ),
        (MetricChange("drops", None, "", "lower", "worse", [0, 0], [7]), "drops: 0 -> 7"),
        (
            MetricChange("t", 4100, "s", "lower", "unknown", [], [1]),
            "t at 4100 B: nothing -> 1 s, not enough data",
        ),
    ],
)
def test_a_shift_in_one_line(shift, line):
    assert describe_change(shift) == line


@pytest.mark.parametrize(
    "render",
    [
        terminal,
        lambda suite: render_markdown(judge([suite])),
        lambda suite: "".join(render_tap(judge([suite]))),
        lambda suite: "".join(ElementTree.fromstring(junit(suite)).itertext()),
    ],
)
def test_what_is_worse_or_better_is_listed(render):
    text = render(comparison())
    assert text.count("worse: latency at") == 4 and text.count("better: latency at") == 3
    assert "worse: latency at 4 KiB: 11 -> 13.75 us, +25% (" in text


def test_a_shift_that_the_reason_tells_is_not_told_again():
    suite = comparison()
    case = suite.cases[0]
    case.reason = describe_change(case.shifts[0])
    assert terminal(suite).count(case.reason) == 1


def test_too_little_data_is_said_plainly():
    for text in (terminal(comparison()), render_markdown(judge([comparison()]))):
        assert "not enough data for 6 of 18 measurements" in text
