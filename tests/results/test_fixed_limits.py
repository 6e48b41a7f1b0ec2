import pytest

from fabci.config.settings import Limit
from fabci.model.results import Case, Measurement, Outcome, Suite
from fabci.results.rules import mistyped_limits

FIGURE = Measurement("latency", 8, 1.0, "us", "lower")
CASES = [
    Case("fi_rdm_pingpong -I 5", Outcome.PASSED, measurements=[FIGURE]),
    Case("pt2pt osu_bibw", Outcome.PASSED, measurements=[FIGURE]),
    Case("osu_bcast", Outcome.PASSED, measurements=[FIGURE]),
    Case("osu_ibcast", Outcome.SKIPPED, "excluded"),
]


@pytest.mark.parametrize(
    ("test", "hint"),
    [
        ("fi_rdm_pingpong", 'It must match a whole name, such as "fi_rdm_pingpong -I 5"'),
        ("osu_bibw", 'It must match a whole name, such as "pt2pt osu_bibw"'),
        ("fi_rdm_pinpong*", 'Did you mean "fi_rdm_pingpong"?'),
        ("fi_rdm_pingpong*", None),
        ("fi_rdm_pingpong -I 5 -v", None),
        ("osu_bw", None),
        ("osu_ibcast", None),
    ],
)
def test_only_a_likely_mistake_is_warned_of(test, hint):
    warnings = mistyped_limits([Limit(test, "*", max=1)], [Suite("s", "host", 0, CASES)])
    assert [one.partition("no test. ")[2] for one in warnings] == ([hint] if hint else [])
