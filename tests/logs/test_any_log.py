import gzip
import tracemalloc
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabci.model.results import Suite
from fabci.reports.junit import render_junit
from fabci.results.verdict import judge
from tests.lab import samples
from tests.lab.logs import DISGUISES, NOISE, problem, read, verdicts


def essence(log):
    return [
        (c.name, c.outcome, c.reason, c.duration, c.measurements, [o.excerpt for o in c.outputs])
        for c in read(log)
    ]


@pytest.mark.parametrize("sample", samples.ALL)
def test_a_log_as_people_have_it_reads_like_a_clean_one(sample):
    text = samples.ALL[sample]
    clean = essence(text)
    assert not any(name.startswith("(suite)") for name, *_ in clean)
    # The noise holds a trace, and an indented `+` is a bullet.
    unfit = ("noise", "all at once", "indented", "clock and indented") if sample == "TRACE" else ()
    for name in sorted(DISGUISES.keys() - unfit):
        assert essence(DISGUISES[name](text)) == clean, name


@pytest.mark.parametrize(
    ("log", "reason"),
    [
        ("", "empty"),
        ("\n \n", "empty"),
        (gzip.compress(b"", mtime=0), "empty"),
        ("hello\nworld\n", "unrecognised"),
        (NOISE.replace("\nok\n+ ", "\n"), "unrecognised"),
        (bytes(range(256)) * 9, "unrecognised"),
        (gzip.compress(samples.OSU.encode(), mtime=0)[:-6], "compressed log is cut short"),
    ],
)
def test_a_log_without_results_is_an_error_that_says_so(log, reason):
    assert reason in problem(log, allow_empty=True)


def test_a_format_that_is_given_overrides_detection():
    log = samples.TRACE + samples.GTEST
    assert len(verdicts(log)) == 3 and len(verdicts(log, format="trace")) == 4
    assert "holds no tap results" in problem(log, format="tap")


def test_every_section_of_a_mixed_log_is_read():
    parts = [samples.TAP, samples.GTEST, samples.OSU, samples.FABTESTS_SHORT, samples.TAP]
    assert len(read("".join(parts))) == sum(len(read(part)) for part in parts)


@pytest.mark.parametrize("sample", ["FABTESTS_SHORT", "FABTESTS_VERBOSE", "GTEST", "TAP", "JUNIT"])
def test_no_cut_turns_a_failing_log_into_a_pass(sample):
    text = samples.ALL[sample]
    assert all(problem(text[:end]) for end in range(0, len(text), 7))


def test_results_far_apart_and_across_blocks():
    filler = "    " + "x" * 95 + "\n"
    for lines in range(2612, 2622):  # brings the next test's lines to the end of the first block
        log = samples.FABTESTS_VERBOSE.replace("0.03\n", "0.03\n" + filler * lines)
        assert verdicts(log) == verdicts(samples.FABTESTS_VERBOSE)


def test_passing_output_runs_out_and_failing_output_does_not():
    tests = samples.FABTESTS_VERBOSE.partition("# ---")[0].replace("first", "x" * 8000)
    *_, failed, _, passed = cases = read(tests * 600 + samples.fabtests_totals(1200, 600, 1200))
    assert len(cases[4].outputs) == 3 and "fi_cq_read" in failed.outputs[1].excerpt
    assert [(output.excerpt, output.log) for output in passed.outputs] == [("", "log")]


def test_a_huge_line_takes_little_memory_and_keeps_its_ends():
    log = samples.GTEST.replace("empty()\n", "empty() " + "x" * 30_000_000 + " end").encode()
    tracemalloc.start()
    try:
        *_, failed = read(log)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert failed.outcome.value == "failed" and failed.outputs[0].excerpt.endswith("x end")
    assert peak < 10_000_000


LINES = sorted({line for text in samples.ALL.values() for line in text.encode().splitlines(True)})
PIECES = st.one_of(
    st.sampled_from(LINES),
    st.builds(lambda line, end: line[:end], st.sampled_from(LINES), st.integers(0, 80)),
    st.sampled_from([b"\r", b"\x1b[", b"\xff\xfe", b"[1,0]<stdout>:", b"[3] ", b"9" * 40, b"nan "]),
    st.binary(max_size=12),
)


@settings(max_examples=400)
@given(st.one_of(st.binary(), st.lists(PIECES, max_size=25).map(b"".join)))
def test_any_bytes_give_valid_junit_with_a_pass_or_a_reason(schema, data):
    cases = read(data)
    suites = [Suite("log", "host", 0, cases)]
    (pieces,) = render_junit(judge(suites))
    schema(b"".join(pieces))
    root = ElementTree.fromstring(b"".join(pieces))
    names = [(case.get("classname"), case.get("name")) for case in root.iter("testcase")]
    assert len(set(names)) == len(cases) == int(root.get("tests")) > 0
    assert bool(judge(suites).exit_code) == (
        root.get("failures") != "0" or root.get("errors") != "0"
    )
