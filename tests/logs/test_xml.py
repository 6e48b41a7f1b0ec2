import pytest

from tests.lab.logs import problem, read, verdicts
from tests.lab.samples import FABTESTS_VERBOSE, GTEST, GTEST_PASSING, JUNIT


def test_cases_keep_their_class_time_and_output():
    push, pop, peek = read(JUNIT)
    assert (push.name, push.class_name, push.duration) == ("pkg.Queue.push", "pkg.Queue", 1200.5)
    assert (pop.outcome.value, pop.reason, peek.outcome.value) == ("failed", "1 != 2", "skipped")
    assert [output.excerpt for output in pop.outputs] == ["at line 9", "popping <1>"]


def test_files_joined_together_or_on_one_long_line():
    assert len(read(JUNIT + "noise & <more\n" + JUNIT)) == 6
    many = "".join(f'<testcase name="t{n}"/>' for n in range(40_000))
    assert len(read(f'<?xml version="1.0"?><testsuite>{many}</testsuite>')) == 40_000


@pytest.mark.parametrize(
    ("log", "reason"),
    [
        (JUNIT[: JUNIT.index('<testcase classname="pkg.Queue" name="pop')], "cut short"),
        ('<testsuite><testcase name="a"/></testcase></testsuite>', "not well formed"),
        ('<testsuite failures="1"><testcase name="a"/></testsuite>', "declares 1 failure"),
        ('<testsuite tests="3"><testcase name="a"/></testsuite>', "3 tests, but holds 1"),
        ('<testsuites tests="3"><testsuite><testcase/></testsuite></testsuites>', "3 tests"),
        ('<testsuite><error message="no fixture"/><testcase name="a"/></testsuite>', "no fixture"),
        (
            "<testsuites><testsuite><testcase/></testsuite><failure>x y</failure></testsuites>",
            "x y",
        ),
        ("<testsuites/>", "holds no test"),
        (
            '<!DOCTYPE x [<!ENTITY e SYSTEM "file:///etc/hostname">]>\n'
            '<testsuite><testcase name="a"><system-out>&e;</system-out></testcase></testsuite>',
            "undefined entity",
        ),
    ],
)
def test_a_bad_file_is_no_pass(log, reason):
    assert reason in problem(log)


def test_characters_that_xml_forbids_lose_no_case():
    log = '<testsuite><testcase name="a\x07"><system-out>&#27;[1m\x01</system-out>'
    assert verdicts(log + "</testcase></testsuite>") == [("a\ufffd", "passed")]


@pytest.mark.parametrize(
    "suite",
    ['tests="3" disabled="2"', 'tests="9" name="pytest"', 'tests="9" hostname="tbd"', 'tests="0"'],
)
def test_producers_count_tests_in_their_own_ways(suite):
    inner = f'<testsuite {suite}><testcase name="a"/></testsuite>'
    assert not problem(inner)
    assert not problem(f"<testsuites {suite.split()[0]}>{inner}</testsuites>")


def ring(content=""):
    return f'<testsuite><testcase classname="Ring" name="wraps">{content}</testcase></testsuite>\n'


def test_a_pass_after_failures_is_flaky_and_keeps_them():
    attempts = (
        '<flakyFailure message="1 != 2"><stackTrace>at line 9</stackTrace>'
        "<system-out>first</system-out></flakyFailure><flakyError>no peer</flakyError>"
    )
    (case,) = read(ring(f"{attempts}<system-out>last</system-out>"))
    assert (case.outcome.value, case.flaky, case.outputs[0].excerpt) == ("passed", True, "last")
    assert [(one.name, one.outcome.value, one.reason) for one in case.earlier] == [
        ("Ring.wraps", "failed", "1 != 2"),
        ("Ring.wraps", "error", "no peer"),
    ]
    assert [output.excerpt for output in case.earlier[0].outputs] == ["at line 9", "first"]


@pytest.mark.parametrize(
    ("content", "outcome", "kept"),
    [
        ("", "passed", 0),
        ('<flakyError type="infrastructure"/>', "passed", 1),
        ("<failure/>" + "<rerunFailure/>" * 50, "failed", 10),
    ],
)
def test_nothing_else_is_flaky(content, outcome, kept):
    (case,) = read(ring(content))
    assert (case.outcome.value, case.flaky, len(case.earlier)) == (outcome, False, kept)


@pytest.mark.parametrize("xml", [ring(), '<testsuite name="none"/>\n'])
def test_text_after_xml_is_read(xml):
    assert verdicts(xml + GTEST)[-3:] == verdicts(GTEST)


def test_xml_after_text_adds_what_is_new():
    assert verdicts(GTEST_PASSING + JUNIT) == verdicts(GTEST_PASSING) + verdicts(JUNIT)
    assert verdicts(GTEST_PASSING + ring()) == verdicts(GTEST_PASSING)
    assert problem(GTEST_PASSING + ring('<failure message="leak"/>')) == "leak"
    copy = '<testsuite><testcase classname="shm/queue" name="peek/0"><failure/></testcase>'
    assert verdicts(f"{GTEST}{copy}</testsuite>") == verdicts(GTEST)


def test_text_and_xml_inside_each_other_are_only_output():
    hosts = "".join(f"{host}: {line}" for line in GTEST.splitlines(True) for host in "ab")
    for text in (GTEST, hosts):
        assert len(read(ring(f"<system-out><![CDATA[\n{text}]]></system-out>"))) == 1
    printed = FABTESTS_VERBOSE.replace("    first\n", "    " + ring("<error/>"))
    assert verdicts(printed + JUNIT) == verdicts(FABTESTS_VERBOSE) + verdicts(JUNIT)


@pytest.mark.parametrize(
    ("element", "reason"),
    [
        ('<testcase time="0.000"/>', "interrupted"),
        ('<testcase name="b" status="run" result="cancelled"/>', "did not finish"),
        (
            '<testcase name="b" classname="b" status="notrun">'
            '<skipped message="Failed to start"/></testcase>',
            "ctest could not run it",
        ),
    ],
)
def test_a_test_that_broke_off_or_could_not_start_is_an_error(element, reason):
    assert reason in problem(f'<testsuite name="s"><testcase name="a"/>{element}</testsuite>')
