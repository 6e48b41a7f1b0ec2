"""Log formats that plug-ins add with @log_format."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from fabci.logs import api, registry
from fabci.logs.api import Case, Measurement, Outcome, log_format
from fabci.model.errors import UsageError
from tests.lab.logs import DISGUISES, figures, problem, read, verdicts

EXAMPLE = Path(__file__).parents[2] / "examples/plugin/fabci_example/log_format.py"
TALLY = (
    "== tally ==\nconnect: good\nround trip: good, 2.5 us\nread: skipped, no device\n== end ==\n"
)
VERDICTS = [("connect", "passed"), ("round trip", "passed"), ("read", "skipped")]
TAP = "1..2\nok 1 - up\nnot ok 2 - down\n"
TAP_VERDICTS = [("up", "passed"), ("down", "failed")]
OVERFLOW = "ring.c:9:5: runtime error: signed integer overflow\n"
WORDS = "== words ==\nPASS: one\nPASS: two\n"


@pytest.fixture(autouse=True)
def example(monkeypatch):
    monkeypatch.setattr(registry, "_FROM_PLUGINS", {})
    monkeypatch.setattr(api, "_defined_by", {})
    runpy.run_path(str(EXAMPLE))


def words(lines):
    for line in lines:
        word, _, name = line.partition(": ")
        if word in ("PASS", "FAIL"):
            yield Case(name, Outcome.PASSED if word == "PASS" else Outcome.FAILED, word)


def test_a_format_is_read_by_content_and_by_name():
    assert verdicts(TALLY) == verdicts(TAP + TALLY, format="tally") == VERDICTS
    assert figures(read(TALLY)[1]) == {("latency", None): 2.5}
    assert "holds no tally results" in problem(TAP, format="tally")


def test_a_format_is_read_behind_every_prefix_and_encoding():
    for name, dress in DISGUISES.items():
        assert verdicts(dress(TALLY)) == VERDICTS, name


def test_an_unknown_prefix_does_not_hide_a_section():
    hidden = "".join(f"<a b c d> {line}\n" for line in TALLY.splitlines())
    assert "unrecognised layout" in problem("1..1\nok 1\n" + hidden)


def test_a_format_is_read_beside_inside_and_around_others():
    assert verdicts(TAP + TALLY) == TAP_VERDICTS + VERDICTS
    assert verdicts(TALLY + TAP) == VERDICTS + TAP_VERDICTS
    assert verdicts(TALLY.replace("== end", TAP + "== end")) == VERDICTS + TAP_VERDICTS
    ctest = (
        "Test project /b\n    Start 1: t\n"
        + "".join(f"1: {line}\n" for line in TALLY.splitlines())
        + "1/1 Test #1: t ....   Passed    0.10 sec\n\n100% tests passed, 0 tests failed out of 1\n"
    )
    assert verdicts(ctest) == [*VERDICTS, ("t", "passed")]


def test_a_section_without_its_last_line_is_an_error():
    cut = TALLY.replace("== end ==\n", "")
    for log in (cut, cut + TALLY, cut + "1..1\nok 1\n"):
        assert "its tally section has no last line" in problem(log)


def test_a_section_without_results_is_an_error():
    assert "found no result" in problem(TALLY + "== tally ==\n== end ==\n", allow_empty=True)


def test_without_ends_a_section_goes_on_to_the_next():
    log_format("words", starts="== words")(words)
    two = [("one", "passed"), ("two", "passed")]
    assert verdicts(WORDS + TAP + TALLY) == two + TAP_VERDICTS + VERDICTS
    assert verdicts(WORDS + "FAIL: three\n") == [*two, ("three", "failed")]
    assert "it ends with: Killed" in problem(WORDS + "Killed\n")


def test_a_report_is_charged_to_the_case_that_follows_it():
    cases = read(TALLY.replace("round", OVERFLOW + "round"))
    assert [(case.name, "overflow" in case.reason) for case in cases if case.outcome.bad] == [
        ("round trip", True)
    ]
    assert "outside any test" in problem(TALLY.replace("== end", OVERFLOW + "== end"))


def test_a_function_that_reads_everything_first_has_no_case_charged():
    log_format("words", starts="== words")(lambda lines: list(words(lines)))
    assert verdicts(WORDS + OVERFLOW) == [
        ("one", "passed"),
        ("two", "passed"),
        ("(suite) UBSan", "failed"),
    ]


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (lambda: int("x"), r"ValueError: invalid literal .* \(test_api.py, line \d+\)"),
        (lambda: sys.exit(0), "SystemExit"),
        (lambda: "two", "has to yield Case objects, not 'two'"),
        (lambda: Case("two", Outcome.FAILED), "failed without a reason"),
        (lambda: Case("two", "fine", "why"), 'its case "two" is not valid'),
        (
            lambda: Case("two", Outcome.PASSED, measurements=[Measurement("t", 1, "2", "s", "up")]),
            'its case "two" is not valid',
        ),
    ],
)
def test_a_fault_of_the_function_is_one_error(second, cause):
    @log_format("words", starts="== words")
    def faulty(lines):
        yield Case("one", Outcome.PASSED)
        yield second()

    first, error, *rest = read("== words ==\n" + TALLY)
    assert (first.name, error.outcome, len(rest)) == ("one", Outcome.ERROR, len(VERDICTS))
    assert re.match(f'the log format "words" failed: .*{cause}', error.reason)


@pytest.mark.parametrize(
    "starts",
    [
        r"^never|^== (?P<prefix>words) ==$",
        r"(?i)\A== WORDS ==\Z",
        re.compile(r"^ ==[ ]([^^\]]+)  # a comment", re.VERBOSE),
        r"\s*== words",
    ],
)
def test_starts_may_be_any_usual_expression(starts):
    log_format("words", starts=starts)(words)
    assert verdicts(DISGUISES["Jenkins"](WORDS)) == [("one", "passed"), ("two", "passed")]


@pytest.mark.parametrize(
    ("name", "starts", "message"),
    [
        ("two words", "x", "needs a name"),
        ("words", "(", "not a regular expression"),
        ("words", "x*", "matches an empty line"),
        ("words", r"(=)\1", "refers back to a group"),
        ("tally", "x", "defined twice"),
        ("gtest", "x", "fabci has one of that name"),
    ],
)
def test_a_wrong_definition_is_refused(name, starts, message):
    with pytest.raises(UsageError, match=message):
        log_format(name, starts=starts)(words)
        read(TALLY)
