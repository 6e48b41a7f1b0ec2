import pytest

from fabci.model.secrets import Secrets
from tests.lab.logs import verdicts
from tests.lab.samples import fabtests_lines, fabtests_totals


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("DB_PASSWORD={}\nHOME=/root", "x&y;z<w)horse"),
        ("+ DB_PASSWORD={}; make", "horses"),
        ("+ DB_PASSWORD={} make", r"x\&y\ horse"),
        ("+ DB_PASSWORD='{}' make", r"don'\''t tell"),
        ("+ export 'DB_PASSWORD={}' A=b", r"don'\''t tell"),
        ("+ DB_PASSWORD=$'{}' make", r"a\tb\'c horse"),
        ('declare -x DB_PASSWORD="{}"', r"a\"b c horse"),
        ('<error message="A_TOKEN=&quot;{}&quot; is bad"/>', "a horse"),
        ('<error message="A_TOKEN={}" type="x"/>', "a&amp;horse"),
        ("<error message=\"A_TOKEN='{}\" type='x'/>", "a horse"),
        ("<a><![CDATA[A_TOKEN={}]]></a>", "horses"),
        ('<a><![CDATA[A_TOKEN="{}]]></a>', "horses"),
        ("<a>A_TOKEN={}</a>", "horses"),
        ('<property name="A_TOKEN" value="{}"/>', "a horse"),
        ("<property value='{}'\n name='db.password'/>", "a > horse"),
        ("GET https://example.org/a?access_token={}&page=123456", "horses"),
        ("<a>/b?page=123456&amp;api-key={}</a>", "horses"),
        ("A_KEY={}[  FAILED  ] Ring.wraps", "horses"),
    ],
)
def test_a_value_is_masked_whole_and_nothing_around_it(template, secret):
    text = template.format(secret)
    assert Secrets().mask_log(text) == template.format("***")
    assert Secrets().mask_bytes(text.encode()).decode() == template.format("*" * len(secret))


@pytest.mark.parametrize(
    "text",
    [
        '<testcase name="sets KEY=" classname="settings"/>',
        '<failure message="no KEY=">expected "a value"</failure>',
        '<property name="key.file" value="/etc/a.pem"/>',
        "https://example.org/?monkey=capuchin",
    ],
)
def test_what_is_no_secret_stays(text):
    assert Secrets().mask_log(text) == text


def test_a_value_before_another_command_is_masked_wherever_it_occurs():
    assert "horse1234" not in Secrets().mask_log("A_TOKEN=horse1234;make\nsent horse1234\n")


def test_a_masked_name_keeps_its_result():
    log = fabtests_lines(("fi_mr A_KEY=horses", "Fail")) + fabtests_totals(0, 0, 1)
    assert verdicts(log) == [("fi_mr A_KEY=***", "failed")]


def test_two_tests_that_differ_only_in_a_secret_keep_their_own_results():
    rows = ("fi_mr --token=first1", "Fail"), ("fi_mr --token=second2", "Pass")
    names, outcomes = zip(*verdicts(fabtests_lines(*rows) + fabtests_totals(1, 0, 1)), strict=True)
    assert outcomes == ("failed", "passed")
    assert len(set(names)) == 2 and all(name.startswith("fi_mr --token=***") for name in names)
