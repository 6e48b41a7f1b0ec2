import pytest

from tests.lab.logs import problem, verdicts
from tests.lab.samples import (
    FABTESTS_PASSING,
    FABTESTS_SHORT,
    FABTESTS_VERBOSE,
    GTEST,
    GTEST_PASSING,
    IMB,
    NCCL,
    OSU,
    PERFTEST,
    TAP,
    TRACE,
)

GOOD = [FABTESTS_PASSING, GTEST_PASSING, "1..1\nok 1\n", OSU, IMB, NCCL, PERFTEST]


@pytest.mark.parametrize("good", [TRACE, *GOOD])
@pytest.mark.parametrize("failing", [GTEST, FABTESTS_SHORT, TAP])
def test_results_behind_an_unknown_prefix_are_not_hidden_by_others(good, failing):
    unknown = "".join(f"(job 5) => {line}" for line in failing.splitlines(True))
    assert "unrecognised layout" in problem(good + unknown)
    assert "unrecognised layout" in problem(unknown + good)


def test_a_failure_of_another_run_in_the_middle_of_fabtests():
    log = FABTESTS_PASSING.replace("\n", "\n(job 5) => # Total Fail    2\n", 1)
    assert "another run's failure" in problem(log)


@pytest.mark.parametrize(
    "quote",
    [
        '  31 |   puts("[  FAILED  ] 1 test, listed below:");',
        "t.cc:3:1: note: expected [ RUN      ] Ring.wraps",
        "+ grep -c # Total Fail 1",
        "grep 'mpirun noticed' out",
        "./configure: line 90:  412 Segmentation fault      ./conftest",
        "3fa9c01 Fix a Segmentation fault",
    ],
)
def test_a_quotation_changes_nothing(quote):
    for good in (FABTESTS_PASSING, GTEST_PASSING, IMB):
        assert verdicts(f"{quote}\n{good}{quote}\n") == verdicts(good)


@pytest.mark.parametrize("good", GOOD)
@pytest.mark.parametrize(
    "crash", ["prterun noticed that process rank 3 exited", "Bus error (core dumped)"]
)
def test_a_crash_after_good_results_fails(good, crash):
    assert crash in problem(f"{good}+ ./next\n{crash}\n+ date\n")


def test_a_crash_counts_beside_a_failure_and_is_only_output_inside_a_test():
    crash = "Segmentation fault (core dumped)\n+ exit 1\n"
    assert verdicts(GTEST + crash) == [*verdicts(GTEST), ("(suite) shell", "failed")]
    assert not problem(GTEST_PASSING.replace("[       OK", crash + "[       OK"))


def test_an_error_of_ucx_counts_after_its_benchmark_only():
    error = "+ ./next\n[1.5] [n1:7:0] sock.c:9 UCX  ERROR refused\n"
    assert "refused" in problem(PERFTEST + error) and not problem(error + PERFTEST)


def test_indentation_ends_with_the_lines_that_have_it():
    indented = "".join(f"    {line}" for line in GTEST.splitlines(True))
    assert verdicts(indented + FABTESTS_VERBOSE) == verdicts(GTEST + FABTESTS_VERBOSE)
