import pytest

from fabci.model.results import Case, Outcome, Suite
from fabci.results.verdict import judge

PASS = Case("p", Outcome.PASSED)
SKIP = Case("s", Outcome.SKIPPED, "why")
FAIL = Case("f", Outcome.FAILED, "why")
ERROR = Case("e", Outcome.ERROR, "why")
OUTAGE = Case("o", Outcome.ERROR, "why", infrastructure=True)


@pytest.mark.parametrize(
    ("cases", "code"),
    [
        ([PASS, SKIP], 0),
        ([FAIL, PASS], 1),
        ([PASS, ERROR], 1),
        ([PASS, OUTAGE], 65),
        ([OUTAGE, FAIL], 1),
        ([SKIP], 1),
        ([], 1),
    ],
)
def test_exit_code(cases, code):
    assert judge([Suite("s", "host", 0, cases)]).exit_code == code


def test_an_empty_suite_passes_only_when_allowed():
    assert judge([]).exit_code == 1
    assert judge([Suite("s", "host", 0, [SKIP], may_be_empty=True)]).exit_code == 0
    assert judge([Suite("s", "host", 0, [FAIL], may_be_empty=True)]).exit_code == 1


def test_a_skip_needs_a_reason():
    with pytest.raises(ValueError, match="without a reason"):
        Case("quiet", Outcome.SKIPPED)
