"""The verdicts of the tests in a batch of ucx_perftest."""

import pytest

from fabci.model.results import Case, Outcome, Output
from fabci.suites.ucx.perftest import BatchTest, batch_cases, error_outside_tests, steps_of

ROW = "Final:          100      0.022     0.031     0.031      246.15     246.15    32586    32586"
OLD_ROW = ROW.removeprefix("Final:")
PROGRESS = f"[thread 0]{OLD_ROW}"
ERROR = "[1700000000.000001] [node1:7 :0]   libperf.c:519  UCX  ERROR "
TOO_LARGE = f"{ERROR}Message size (64) is larger than max supported (32)"
NO_SUCH = f"{ERROR}tcp/lo does not support operation put short"
BROKEN = f"{ERROR}ucp_rkey_pack() failed: Input/output error"


def printed(steps):
    return "".join(f"+{name:-<29}+----------+---------+\n{text}\n" for name, text in steps)


def verdicts(tmp_path, steps, outcome=Outcome.PASSED, tests=("put", "get")):
    (tmp_path / "log").write_text(printed(steps))
    test = BatchTest("whole", [], 1, steps=steps_of("lo", [tests, ["8 -s 8", " 64 -s 64"]]))
    whole = Case("whole", outcome, "timed out", outputs=[Output("client", log="log")])
    return [f"{c.name} {c.outcome.value} {c.reason}" for c in batch_cases(test, whole, tmp_path)]


@pytest.mark.parametrize(
    ("small", "large", "verdict"),
    [
        (f"{PROGRESS}\n{ROW}", OLD_ROW, "passed"),
        (ROW, TOO_LARGE, "passed"),
        (NO_SUCH, NO_SUCH, "skipped not supported: tcp/lo does not support operation put short"),
        (ROW, BROKEN, "failed put/64: ucp_rkey_pack() failed"),
        (f"{ROW}\n{BROKEN}", TOO_LARGE, "failed put/8: ucp_rkey_pack() failed"),
        (ROW, "", "failed put/64 printed no result"),
        (PROGRESS, ROW, "failed put/8 printed no result"),
    ],
)
def test_each_test_has_its_own_verdict(tmp_path, small, large, verdict):
    put, get = verdicts(
        tmp_path, [("put/8", small), ("put/64", large), ("get/8", ROW), ("get/64", ROW)]
    )
    assert put.startswith(f"put[lo] {verdict}") and get == "get[lo] passed "


def test_a_hang_is_charged_to_one_test_and_a_known_one_to_none(tmp_path):
    assert verdicts(tmp_path, [("put/8", ROW)], Outcome.FAILED) == [
        "put[lo] failed put/64 printed no result: timed out",
        "get[lo] error not run: whole ended before it had a result",
    ]
    assert all(" skipped " in one for one in verdicts(tmp_path, [("put/8", ROW)], Outcome.SKIPPED))


def test_a_name_that_the_batch_has_twice_needs_both_results(tmp_path):
    once = [("put/8", ROW), ("put/64", ROW)]
    assert verdicts(tmp_path, once * 2, tests=["put", "put -T 2"]) == ["put[lo] passed "]
    assert "failed" in verdicts(tmp_path, once, tests=["put", "put -T 2"])[0]


@pytest.mark.parametrize(
    ("before", "on_server", "is_error"),
    [("", NO_SUCH, False), (BROKEN, "", True), ("", BROKEN, True)],
)
def test_errors_that_belong_to_no_test(tmp_path, before, on_server, is_error):
    (client := tmp_path / "client").write_text(f"{before}\n{printed([('put/8', ROW)])}")
    (server := tmp_path / "server").write_text(on_server)
    assert ("ucp_rkey_pack" in (error_outside_tests(client, server) or "")) == is_error
