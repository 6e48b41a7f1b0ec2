import itertools

import pytest

from tests.lab import samples
from tests.lab.logs import NOISE, problem, read, verdicts

RUNS = [samples.FABTESTS_SHORT, samples.FABTESTS_VERBOSE, samples.GTEST, samples.TAP]
PREFIXES = [
    ("ash: ", "elm: "),
    ("node1: ", "node10: "),
    ("09:15:{n:02} 192.0.2.7 ", "09:15:{n:02} 192.0.2.8 "),
    ("[2026-03-03T09:15:{n:02}.120Z] [shm] ", "[2026-03-03T09:15:{n:02}.120Z] [tcp] "),
    ("[1,0]<stdout>:", "[1,1]<stdout>:"),
    ("[0] ", "[1] "),
    ("#7 {n}.500 ", "#8 {n}.500 "),
]


def mixed(prefixes, *texts):
    streams = [
        [prefix.format(n=n % 60) + line for n, line in enumerate(text.splitlines(True))]
        for prefix, text in zip(prefixes, texts, strict=True)
    ]
    return "".join(itertools.chain(*itertools.zip_longest(*streams, fillvalue="")))


@pytest.mark.parametrize("prefixes", PREFIXES)
def test_interleaved_runs_read_like_one_after_the_other(prefixes):
    for first, second in itertools.product(RUNS, repeat=2):
        assert verdicts(NOISE + mixed(prefixes, first, second)) == verdicts(first + second)


def test_a_failure_names_its_source_and_names_do_not_depend_on_who_was_first():
    log = mixed(("elm: ", "ash: "), samples.GTEST, samples.GTEST.replace("peek", "poke"))
    reasons = [case.reason[-10:] for case in read(log) if case.outcome.bad]
    assert reasons == ["(from ash)", "(from elm)"]


@pytest.mark.parametrize("prefixes", PREFIXES)
def test_a_source_that_only_starts_is_no_pass(prefixes):
    start = samples.GTEST_PASSING.splitlines(True)[0]
    assert problem(mixed(prefixes, samples.GTEST_PASSING, start))
    assert problem(mixed(prefixes, samples.GTEST_PASSING, "") + mixed(prefixes, "", start))


def test_lines_of_no_source_are_read_too():
    log = mixed(PREFIXES[0], samples.GTEST_PASSING, samples.GTEST_PASSING)
    assert len(read(log + samples.OSU)) == 3 and "exit 2" in problem(log + "+ exit 2\n")


@pytest.mark.parametrize("prefixes", PREFIXES)
def test_interleaved_tables_lose_no_failure(prefixes):
    table = "# Size  Latency (us)  Validation\n1  1.50  Pass\n2  1.75  {}\n"
    for words in (("Pass", "Fail"), ("Fail", "Pass")):
        assert problem(mixed(prefixes, *map(table.format, words)))
