import json

import pytest

from fabci.model.errors import UsageError
from fabci.model.results import Case, Measurement, Outcome, Report, StoredCases, Suite, tally
from fabci.results.file_format import Spool, decode_report, encode_report

CASES = [
    Case(f'{n}\n]}},\n"cases":[', list(Outcome)[n % 4], "x" * 100, duration=0.5)
    for n in range(20_000)
]
LAST = Case("last", Outcome.PASSED, measurements=[Measurement("t", None, 1.5, "us", "lower")])


@pytest.fixture
def stored(tmp_path):
    spool = Spool(tmp_path)
    cases = [spool.take(CASES).plus([LAST]), spool.take([]), spool.take([]).plus([LAST]), [LAST]]
    suites = [Suite(f"s{n}", "host", 1.0, some) for n, some in enumerate(cases)]
    path = tmp_path / "results.json"
    path.write_bytes(b"".join(encode_report(Report(state={"a": 1}, suites=suites))))
    return path


def contents(report):
    return report.state, [list(suite.cases) for suite in report.suites]


def test_a_large_report_stays_in_its_file_and_is_plain_json(stored):
    report = decode_report(stored)
    assert isinstance(report.suites[0].cases, StoredCases)
    assert tally(report.suites[0].cases) == tally([*CASES, LAST])
    assert len(json.loads(stored.read_text())["suites"][0]["cases"]) == 20_001
    assert b"".join(encode_report(report)) == stored.read_bytes()
    stored.unlink()
    assert contents(report) == ({"a": 1}, [[*CASES, LAST], [], [LAST], [LAST]])


@pytest.mark.parametrize("indent", [None, 1])
def test_another_layout_of_the_same_json_opens_whole(stored, indent):
    expected = contents(decode_report(stored))
    stored.write_text(json.dumps(json.loads(stored.read_text()), indent=indent))
    assert contents(decode_report(stored)) == expected


@pytest.mark.parametrize("damage", [lambda t: t[:-900], lambda t: t.replace("failed", "fine", 1)])
def test_a_damaged_large_report_is_an_error(stored, damage):
    stored.write_text(damage(stored.read_text()))
    with pytest.raises(UsageError, match="not a fabci report"):
        contents(decode_report(stored))


def test_a_suite_in_memory_is_encoded_a_little_at_a_time():
    chunks = list(encode_report(Report(suites=[Suite("s", "host", 1.0, CASES)])))
    assert len(json.loads(b"".join(chunks))["suites"][0]["cases"]) == len(CASES)
    assert max(map(len, chunks)) < sum(map(len, chunks)) / 100
