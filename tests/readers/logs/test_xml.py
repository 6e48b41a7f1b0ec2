import pytest

from tests.lab.logs import problem, read, verdicts
from tests.lab.samples import JUNIT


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
