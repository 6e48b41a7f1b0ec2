"""Failures with one cause are shown once, and different causes are never merged."""

from pathlib import Path

import pytest

from fabci.config.settings import AcceptedDiagnostic
from fabci.logs.attribution import remark
from fabci.model.results import BUILD, Case, NotRunReason, Outcome, Output, Suite
from fabci.reports.failures import group_failures
from fabci.reports.junit import render_junit
from fabci.reports.markdown import render_markdown
from fabci.reports.summary import problems, summary, verdict_line
from fabci.results.verdict import judge

CELLS = [(compiler, mode) for compiler in ("gcc", "clang") for mode in ("reg", "dbg")]
EXIT = "program ended with exit 1"
OVERFLOW = "AddressSanitizer: heap-buffer-overflow in copy_iov < send_msg"
ACCEPTED = remark(OVERFLOW, AcceptedDiagnostic("copy_iov", "reported upstream"))


def failed(name, reason=EXIT, text="", trace="", **fields):
    outputs = [Output("program", name, "exit 1", excerpt=text, backtrace=trace)]
    return Case(name, Outcome.FAILED, reason, outputs=outputs, **fields)


def in_cells(*cases):
    """A suite for each list of cases, each in another cell."""
    return [
        Suite(f"unit({cc}-{mode})", "node1", 0, list(own), {"compiler": cc, "mode": mode})
        for (cc, mode), own in zip(CELLS, cases, strict=False)
    ]


def groups(*cases):
    return [[member.test for member in one.members] for one in group_failures(in_cells(*cases))]


def pipeline():
    """Four jobs, in each of which the test `ring` fails in the same way."""
    jobs, suites = [], []
    for number, (cc, mode) in enumerate(CELLS):
        name, axes = f"test({cc}-{mode})", {"compiler": cc, "mode": mode}
        text = f"pid {4000 + number}: /cache/{cc}-{number}/bin/ring ({mode}): token lost"
        cases = [failed("ring", text=text), Case("ping", Outcome.PASSED)]
        jobs.append(failed(name, "ended with exit 1", f"{text}\nits last line", axes=axes))
        built = [Case("mine", Outcome.PASSED)]
        suites.append(Suite(f"build({cc}-{mode})", "node1", 0, built, axes, BUILD, job=name))
        suites.append(Suite(f"{name}/unit", "node1", 0, cases, axes, job=name))
    return [Suite("pipeline", "node1", 0, jobs, of_jobs=True), *suites]


def test_one_broken_test_reads_as_one_failure_before_its_jobs():
    verdict = judge(pipeline())
    cells = "ring in clang dbg, clang reg, gcc dbg, gcc reg"
    for text in ("\n".join(summary(verdict, Path("out"))), render_markdown(verdict)):
        assert text.count("token lost") == 1 and "4 cases: 1 test in 4 cells" in text
        assert text.index(cells) < text.index("its last line")
    (_, title, message, _), (_, wrapper, *_) = problems(verdict)
    assert (title, wrapper) == ("test(gcc-reg)/unit: ring", "pipeline: test(gcc-reg)")
    assert cells in message
    assert verdict_line(verdict) == (
        "FAILED: 4 tests failed, 4 passed; 4 builds passed; 4 jobs failed"
    )


def test_junit_and_the_verbose_summary_keep_every_case():
    verdict = judge(pipeline())
    assert b"".join(next(render_junit(verdict))).count(b"<failure") == 8
    assert "\n".join(summary(verdict, Path("out"), verbose=True)).count("token lost") == 8


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("==71==at 0x7ffc12345678 (3 ms)", "==802==at 0x55d0aaaa0010 (12 ms)"),
        ("[10:02:11] 10.0.0.1:40001 took 1.25", "[10:02:59] 10.0.0.2:40517 took 0.5"),
        ("/c/gcc-1a/src/a.c:7: built by gcc", "/c/clang-2b/src/a.c:7: built by dbg"),
    ],
)
def test_what_differs_between_runs_does_not_split_a_failure(one, other):
    assert groups([failed("a", text=one)], [failed("a", text=other)]) == [["a", "a"]]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (failed("a"), failed("b")),
        (failed("a", text="FAILED"), failed("b", text="FAILED")),
        (failed("a", text="ret=-61"), failed("a", text="ret=-22")),
        (failed("a", text="status 0x12"), failed("a", text="status 0x15")),
        (failed("a", text="/s/a.c:1030: no"), failed("a", text="/s/a.c:2995: no")),
        (failed("a", text="/s/a.c:7: no"), failed("a", text="/s/b.c:7: no")),
        (failed("a"), failed("a", "program ended with exit 2")),
        (failed("a", trace="#0 0x1 in poll ()"), failed("a", trace="#0 0x1 in send ()")),
        (failed("a", OVERFLOW), failed("a", OVERFLOW.replace("copy_iov", "recv"))),
        (failed("a", f"{EXIT}; {ACCEPTED}", "one"), failed("b", f"{EXIT}; {ACCEPTED}", "other")),
        (failed("a", OVERFLOW), failed("b", f"a.cc:3: Failure; {OVERFLOW}")),
        (failed("a", OVERFLOW), failed("b", f"timed out after 5 s; {OVERFLOW}")),
        (
            failed("a", f"{OVERFLOW} (and 1 more)", "a.c:3:5: runtime error: division by zero"),
            failed("b", f"{OVERFLOW} (and 1 more)", "b.c:9:5: runtime error: division by zero"),
        ),
        (
            failed("a", "LeakSanitizer: detected memory leaks", "#1 in open_cq"),
            failed("b", "LeakSanitizer: detected memory leaks", "#1 in open_av"),
        ),
    ],
)
def test_different_causes_stay_apart(one, other):
    assert len(groups([one], [other])) == 2


def test_tests_that_fail_at_the_same_line_in_the_same_way_are_one_failure():
    text = "fi_getinfo(): common/shared.c:1030, ret=-61"
    assert groups([failed("a", text=text), failed("b", text=text)]) == [["a", "b"]]


def test_one_sanitizer_report_in_70_tests_reads_as_one_and_hides_no_exit_code():
    cases = [failed(f"t{n}", f"{EXIT}; {OVERFLOW}", f"output of t{n}") for n in range(69)]
    pair = f"server ended with exit 1; client ended with exit 104; server: {OVERFLOW}"
    text = "\n".join(summary(judge(in_cells([*cases, failed("pair", pair)])), Path("out")))
    assert text.count("\nFAIL ") == 1 and "the same in 70 cases: 70 tests" in text
    assert "t19 and 49 more in gcc reg" in text
    assert f"with the reason: {pair}\n    pair in gcc reg" in text


def test_a_rare_cause_is_not_crowded_out_by_a_common_one():
    common = [failed(f"t{n}", OVERFLOW) for n in range(300)]
    verdict = judge(in_cells([*common, failed("rare", "timed out")]))
    assert [title for _, title, *_ in problems(verdict)] == [
        *("unit(gcc-reg): t0", "unit(gcc-reg): rare")
    ]
    assert "timed out" in render_markdown(verdict)


def test_causes_come_before_what_follows_from_them():
    blocked = Case("blocked", Outcome.ERROR, "no build", not_run=NotRunReason.PREREQUISITE)
    cases = [failed("make check"), blocked, failed("lost", infrastructure=True), failed("unit")]
    suites = [
        Suite("pipeline", "node1", 0, [failed("check"), failed("lint")], of_jobs=True),
        Suite("check/make-check", "node1", 0, cases, job="check", runners=["make check"]),
    ]
    assert [one.case.name for one in group_failures(suites)] == [
        *("unit", "lost", "lint", "make check", "blocked", "check")
    ]


def test_failures_outside_a_matrix_are_listed_by_their_suites():
    (one,) = group_failures([Suite(name, "node1", 0, [failed("a", OVERFLOW)]) for name in "st"])
    assert (one.extent, one.listing(5)) == ("2 cases: 1 test in 2 suites", ["a in s, t"])
