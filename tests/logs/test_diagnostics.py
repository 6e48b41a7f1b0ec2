"""Diagnostics in converted logs. The samples are model-written, after each tool's wording."""

import tracemalloc
from xml.sax.saxutils import escape

import pytest

from fabci.config.settings import AcceptedDiagnostic, KnownFailure
from fabci.logs.content import known_formats
from fabci.logs.diagnostics import diagnostic_patterns
from fabci.logs.scanner import MOST_REPORTS, DiagnosticScanner, scan_file, scan_text
from fabci.results.rules import apply_known_failure
from tests.lab.logs import DISGUISES, problem, read, verdicts
from tests.lab.samples import (
    FABTESTS_PASSING,
    FABTESTS_TABLE,
    GTEST_PASSING,
    IMB,
    NCCL,
    OSU,
    PERFTEST,
    TRACE,
    fabtests_totals,
)

UBSAN = "cq.c:9:14: runtime error: shift exponent 40 is too large for 32-bit type 'int'\n"
ASAN = """\
==51==ERROR: AddressSanitizer: heap-use-after-free on address 0x602000000010 at pc 0x55 bp 0x7f
READ of size 4 at 0x602000000010 thread T0
    #0 0x55 in cq_read cq.c:30

freed by thread T0 here:
    #0 0x7f in free
    #1 0x56 in cq_close cq.c:12

SUMMARY: AddressSanitizer: heap-use-after-free cq.c:30 in cq_read
"""
TSAN = """\
WARNING: ThreadSanitizer: data race (pid=52)
  Write of size 8 at 0x7b04 by thread T1:
    #0 ep_post ep.c:5 (t+0x12)

SUMMARY: ThreadSanitizer: data race ep.c:5 in ep_post
"""
LSAN = """\
==53==ERROR: LeakSanitizer: detected memory leaks

Direct leak of 64 byte(s) in 1 object(s) allocated from:
    #0 0x7f in malloc
    #1 0x55 in vendor_init vendor.c:3

Direct leak of 8 byte(s) in 1 object(s) allocated from:
    #0 0x7f in malloc
    #1 0x56 in av_open av.c:7

SUMMARY: AddressSanitizer: 72 byte(s) leaked in 2 allocation(s).
"""
VALGRIND = "==54== Invalid read of size 2\n==54==    at 0x10: mr_key (mr.c:4)\n==54== \n"
POSSIBLY_LOST = "==54== 8 bytes in 1 blocks are possibly lost in loss record 1 of 2\n==54== \n"
CHECKERS = {
    "shift exponent": UBSAN,
    "heap-use-after-free": ASAN,
    "data race": TSAN,
    "vendor_init": LSAN,
    "Invalid read": VALGRIND,
    "possibly lost": POSSIBLY_LOST,
    "memory leaks": "==5==ERROR: LeakSanitizer: detected memory leaks\n",
    "uninitialized": "==5==WARNING: MemorySanitizer: use-of-uninitialized-value\n",
    "tag-mismatch": "==5==ERROR: HWAddressSanitizer: tag-mismatch on address 0xef\n",
    "reported 2": "ThreadSanitizer: reported 2 warnings\n",
    "3 errors": "==5== ERROR SUMMARY: 3 errors from 2 contexts (suppressed: 0 from 0)\n",
    "lost: 40": "==5==    definitely lost: 40 bytes in 1 blocks\n",
    "undefined-behavior": "SUMMARY: UndefinedBehaviorSanitizer: undefined-behavior a.c:1:2\n",
}
DEATHS = [
    "mpirun noticed that process rank 2 with PID 0 on node elm exited on signal 9 (Killed).",
    "prterun detected that one or more processes exited with non-zero status,",
    "PRTE has lost communication with a remote daemon.",
    "ORTE was unable to reliably start one or more daemons.",
    "MPI_ABORT was invoked on rank 1 in communicator MPI_COMM_WORLD",
    "BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES",
    "Abort(1615) on node 3 (rank 3 in comm 0): Fatal error in PMPI_Send: Other MPI error",
    "elm.lab: rank 4 exited with code 255",
    "Application 81 exit signals: Killed",
    "One or more process (first noticed rank 6) terminated with signal 11",
    "job.exception type=timeout severity=0 resource allocation expired",
    "srun: error: elm: tasks 0-3: Out Of Memory",
    "*** JOB 17 ON elm CANCELLED AT 2026-01-02T03:04:05 DUE TO TIME LIMIT ***",
    "Detected 2 oom-kill event(s) in StepId=17.0.",
    "PBS: job killed: mem 9gb exceeded limit 8gb",
    "TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.",
    "Caught signal 11 (Segmentation fault: address not mapped to object at address 0x8)",
    "go.sh: line 8: 311 Illegal instruction ./next",
    "Segmentation fault",
]
VERDICTS = [
    "make[1]: *** [Makefile:70: check-local] Error 3",
    "make: *** [Makefile:70: cq.lo] Error 1",
    "make: *** [Makefile:70: all] Terminated",
    "ninja: build stopped: subcommand failed.",
    "script returned exit code 7",
    "Finished: FAILURE",
    "Build timed out (after 30 minutes). Marking the build as aborted.",
    "##[error]The operation was canceled.",
    "##[error]Bash exited with code '134'.",
    "ERROR: Job failed: exit code 1",
    "ERROR: Job failed: execution took longer than 1h0m0s seconds",
    "Error: The command exited with status 2",
    "Errors while running CTest",
    "2 of 9 tests failed",
    "Result: FAIL",
]
HARMLESS = [
    "[proxy:0@elm] cache_put_flush (proxy/pmip_pmi.c:183): assert (s) failed",
    "[1700000000.1] [elm:77 :0]  ucp_context.c:90 UCX  WARN  transport 'ib' is not available",
    "[1700000000.1] [elm:77 :0]   +------------+----------------+",
    "[1700000000.1] [elm:77 :0]   |     0..inf | eager short    |",
    "==77== ERROR SUMMARY: 0 errors from 0 contexts (suppressed: 2 from 2)",
    "==77==    definitely lost: 0 bytes in 0 blocks",
    "==77== 8 bytes in 1 blocks are still reachable in loss record 1 of 1",
    f"{POSSIBLY_LOST}==54== ERROR SUMMARY: 0 errors from 0 contexts (suppressed: 0 from 0)",
    "make: [Makefile:9: tidy] Error 1 (ignored)",
    "libfabric:77:1700000000::core:core:fi_getinfo_():1304<warn> provider failed",
    "[elm:77] 3 more processes have sent help message help-mpi-btl-base.txt / btl:no-nics",
    f"{'-' * 74}\nWARNING: No preset parameters were found\n\n  Local host: elm\n{'-' * 74}",
    "real\t0m1.250s\nuser\t0m2.000s\nsys\t0m0.100s",
    "Running osu_bw on 2 nodes",
    "Test Passed",
    "Connection to elm closed.",
    "Tue Mar  3 09:15:00 UTC 2026",
    "[Pipeline] }\nFinished: SUCCESS",
    "me@elm:~$ ls\nnotes.txt",
]
GOOD = [FABTESTS_PASSING, GTEST_PASSING, "1..1\nok 1\n", OSU, IMB, NCCL, TRACE]


def gtest(first="", second="", *, fails=False, before="", after="", set_up=""):
    """Two tests with this output. With `fails`, the second one does."""
    result = "  FAILED  " if fails else "       OK "
    summary = "[  FAILED  ] 1 test, listed below:\n[  FAILED  ] A.two\n" * fails
    return (
        "[==========] Running 2 tests from 1 test suite.\n"
        f"[----------] Global test environment set-up.\n{set_up}[----------] 2 tests from A\n"
        f"[ RUN      ] A.one\n{first}[       OK ] A.one (1 ms)\n"
        f"[ RUN      ] A.two\n{second}[{result}] A.two (1 ms)\n"
        f"[----------] Global test environment tear-down\n{before}"
        "[==========] 2 tests from 1 test suite ran. (2 ms total)\n"
        f"[  PASSED  ] {2 - fails} tests.\n{summary}{after}"
    )


def fabtests(second="", *, fails=False, between=""):
    def test(name, result, output):
        indented = "".join(f"    {line}" for line in output.splitlines(True))
        return (
            f"- name:   {name}\n  result: {result}\n  time:   0\n"
            f"  server_cmd: {name}\n  server_stdout: |\n{indented}"
        )

    tests = test("fi_one", "Pass", "") + between + test("fi_two", ("Pass", "Fail")[fails], second)
    return tests + fabtests_totals(2 - fails, 0, int(fails))


def junit(second):
    return (
        '<testsuite name="s" tests="2"><testcase name="one"/>'
        f'<testcase name="two"><system-err>{escape(second)}</system-err></testcase></testsuite>'
    )


def failed(log, **expect):
    return [case.name for case in read(log, **expect) if case.outcome.bad]


def despite_known_failures(log, **expect):
    """The reasons of what still fails if every test is a known failure."""
    known, cases = KnownFailure("*", "old"), read(log, **expect)
    cases = [
        case if case.name.startswith("(suite)") else apply_known_failure(case, known)
        for case in cases
    ]
    return " / ".join(case.reason for case in cases if case.outcome.bad)


def accepting(*patterns, test=None):
    return [AcceptedDiagnostic(pattern, "bug 5", test) for pattern in patterns]


@pytest.mark.parametrize("reason", CHECKERS)
def test_a_report_is_charged_to_the_test_that_printed_it(reason):
    report, filler = CHECKERS[reason], "a line of output\n" * 1000
    for text in (report, filler + report + filler):
        logs = {
            "A.two": gtest(second=text),
            "fi_two": fabtests(text),
            "second": f"1..2\nok 1 - first\n{text}ok 2 - second\n",
            "./two": f"+ ./one\n+ ./two\n{text}+ date\n",
        }
        for name, log in (logs | {"s.two": junit(report)}).items():
            (case,) = (case for case in read(log) if case.outcome.bad)
            assert case.name == name and reason in case.reason
            assert any(reason in output.excerpt for output in case.outputs)


@pytest.mark.parametrize("reason", CHECKERS)
def test_a_report_before_or_after_any_results_fails(reason):
    for good in GOOD:
        assert reason in problem(good + CHECKERS[reason])
        assert reason in problem(CHECKERS[reason] + good)


@pytest.mark.parametrize("line", DEATHS + VERDICTS)
def test_a_job_that_died_or_a_step_that_failed_is_no_pass(line):
    for good in GOOD:
        assert line in problem(f"{good}{line}\n")
    assert line in problem(DISGUISES["clock and host"](f"{GTEST_PASSING}{line}\n"))


@pytest.mark.parametrize("disguise", DISGUISES)
def test_reports_are_found_and_accepted_in_every_disguise(disguise):
    log = DISGUISES[disguise](gtest(ASAN, after=f"{LSAN}Bus error\n"))
    assert failed(log) == ["A.one", "(suite) LeakSanitizer leaks", "(suite) shell"]
    assert not failed(log, accepted=accepting("cq_close", "vendor_init", "av_open", "Bus"))


@pytest.mark.parametrize("text", HARMLESS)
def test_harmless_lines_keep_good_runs_green(text):
    for good in (*GOOD, PERFTEST, FABTESTS_TABLE):
        assert not problem(f"{good}{text}\n")


@pytest.mark.parametrize(
    "text",
    [
        f'+ grep "{UBSAN.strip()}" out\n',
        f'  12 |   puts("{UBSAN.strip()}");\n',
        "panic: runtime error: index out of range [3]\n",
        "make: *** No rule to make target 'distclean'.  Stop.\n",
        "make[1]: *** [Makefile:2: docs] Error 1\nmake: [Makefile:9: all] Error 2 (ignored)\n",
        "+ make docs\nmake: *** [Makefile:2: docs] Error 1\n+ true\n",
        "checking whether mmap works... Segmentation fault (core dumped)\n",
    ],
)
def test_what_only_looks_like_a_failure(text):
    assert not problem(text + GTEST_PASSING)


@pytest.mark.parametrize("line", [*DEATHS[:7], "Aborted (core dumped)", "1 of 2 tests failed"])
def test_a_test_with_a_verdict_of_its_own_may_provoke_a_crash(line):
    assert not problem(gtest(f"{line}\n")) and not problem(fabtests(f"{line}\n"))


@pytest.mark.parametrize("table", [OSU, FABTESTS_TABLE, PERFTEST])
@pytest.mark.parametrize(
    "text", ["node elm went away", "Running out of memory", "# fatal: no route", "Hangup", "?"]
)
def test_unknown_text_after_a_table_without_a_last_line(table, text):
    log = f"{table}{text}\n"
    assert text in problem(log) and text in problem(f"{log}+ date\n") and text in problem(log + OSU)
    assert not problem(log, status=0) and not problem(f"{log}Fine\n", marker="Fine")
    (case,) = read(log, accepted=accepting("away|memory|route|Hangup|[?]"))
    assert case.outcome.value == "passed" and "accepted: bug 5" in case.reason
    assert not problem(f"{IMB}{text}\n") and not problem(f"{NCCL}{text}\n")


def test_an_error_that_a_benchmark_survives_is_no_failure():
    error = "[1.5] [elm:7:0] sock.c:9 UCX  ERROR refused\n"
    assert not problem(OSU.replace("2048 ", f"{error}2048 "))
    assert problem(OSU + error) == "the benchmark died: UCX ERROR refused"


@pytest.mark.parametrize(
    ("report", "pattern"),
    [(UBSAN, r"cq\.c:9"), (ASAN, "cq_close"), (TSAN, "ep_post"), (VALGRIND, r"mr\.c")],
)
def test_an_accepted_report_is_a_remark_and_hides_no_other(report, pattern):
    one, _ = read(gtest(report), accepted=accepting(pattern))
    assert one.outcome.value == "passed" and one.reason.startswith("accepted: bug 5 (")
    assert not scan_text(one.reason)
    assert not problem(OSU + report, accepted=accepting(pattern))
    for other in {UBSAN, ASAN, TSAN, VALGRIND} - {report}:
        for output in (report + other, other + report):
            assert failed(gtest(output), accepted=accepting(pattern)) == ["A.one"]
    narrowed = accepting(pattern, test="A.o*")
    assert len(failed(gtest(report, report, after=report), accepted=narrowed)) == 2


def test_each_leak_is_accepted_on_its_own():
    log = gtest(after=LSAN)
    assert "direct leak in av_open" in problem(log, accepted=accepting("vendor_init"))
    both = accepting("vendor_init", "av_open")
    assert verdicts(log, accepted=both, status=23)[-1] == ("(suite) LeakSanitizer leaks", "skipped")
    assert "exit 139" in problem(log, accepted=both, status=139)


def test_a_total_counts_only_if_it_is_more_than_the_reports_shown():
    log = gtest(VALGRIND, after="==54== ERROR SUMMARY: 9 errors from N contexts\n")
    assert not problem(log.replace("N con", "1 con"), accepted=accepting("mr_key"))
    assert "9 errors" in problem(log.replace("N con", "2 con"), accepted=accepting("mr_key"))
    lost = CHECKERS["lost: 40"].replace("==5==", "==54==")
    assert "lost: 40" in problem(gtest(VALGRIND, after=lost), accepted=accepting("mr_key"))


@pytest.mark.parametrize(
    "summary",
    [
        "=== 3 failed, 4 passed in 1.25s ===",
        "50% tests passed, 1 tests failed out of 2",
        "# FAIL:  1",
        "Fail:               2",
        "Completion with error at server",
    ],
)
def test_another_runners_summary_counts_where_its_reader_is_not_asked(summary):
    assert summary.split()[1] in problem(f"{FABTESTS_PASSING}{summary}\n", format="fabtests")


FAILING = [gtest(fails=True), fabtests(fails=True), "1..2\nok 1\nnot ok 2\n"]


@pytest.mark.parametrize("log", FAILING)
def test_a_known_failure_excuses_its_own_consequences(log):
    consequences = (
        "make[1]: *** [Makefile:7: check-local] Error 1\nmake: *** [Makefile:3: check] Error 2\n"
        "script returned exit code 2\nFinished: FAILURE\n"
    )
    assert not despite_known_failures(log, status=1)
    assert not despite_known_failures(log + consequences, status=2)


@pytest.mark.parametrize("log", FAILING)
def test_a_known_failure_excuses_nothing_beside_it(log):
    for status in (2, 23, 66, 134, 139):
        assert f"exit {status}" in despite_known_failures(log, status=status)
    assert "exit 139" in despite_known_failures(f"{log}+ exit 139\n")
    for reason, report in CHECKERS.items():
        assert reason in despite_known_failures(log + report)
    for line in (*DEATHS, *VERDICTS[:3], VERDICTS[4], *VERDICTS[6:9], "Errors while running CTest"):
        assert line in despite_known_failures(f"{log}{line}\n")


def test_a_known_failure_excuses_a_report_in_its_test_but_never_a_leak():
    for make in (gtest, fabtests):
        assert not despite_known_failures(make(second=ASAN, fails=True), status=1)
        assert "accepted_diagnostics" in despite_known_failures(make(second=ASAN + LSAN))
    assert "outside any test" in despite_known_failures(gtest(second=UBSAN, after=UBSAN))
    assert not despite_known_failures(gtest(second=TSAN), status=66)


def test_the_shells_word_on_a_crashed_fabtest_is_that_tests():
    said = "/opt/bin/runfabtests.sh: line 500: 81 Segmentation fault timeout 120 fi_two\n"
    assert not despite_known_failures(fabtests(fails=True, between=said))
    assert "Segmentation fault" in problem(fabtests(between=said))


@pytest.mark.parametrize(("where", "phase"), [("set_up", "set-up"), ("before", "tear-down")])
def test_a_known_failure_does_not_excuse_the_global_environment(where, phase):
    log = gtest(fails=True, **{where: "world.cc:4: Failure\nno device\n"})
    assert f"global {phase}: world.cc:4: Failure: no device" in despite_known_failures(log)


def test_many_reports_take_bounded_memory_and_hide_none():
    many = "".join(UBSAN.replace("cq.c:9", f"cq.c:{n}") for n in range(3 * MOST_REPORTS))
    tracemalloc.start()
    try:
        found = scan_text(many)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(found) == MOST_REPORTS + 1 and peak < 6_000_000
    assert sum(one.times for one in found) == 3 * MOST_REPORTS
    assert "data race" in problem(gtest(after=many + TSAN), accepted=accepting(r"cq\.c"))


def test_the_pieces_of_a_log_may_end_anywhere(tmp_path):
    text = ASAN + LSAN + VALGRIND + UBSAN.rstrip()
    scanner = DiagnosticScanner()
    for character in text:
        scanner.add(character)
    (tmp_path / "log").write_text(text.replace("ERROR", "\x1b[31mERROR\x1b[0m"))
    assert scanner.finish() == scan_text(text) == scan_file(tmp_path / "log")
    assert len(scan_text(text)) == 5


def test_every_runners_summary_names_a_format():
    runners = [rule for rule in diagnostic_patterns().rule if rule.kind.value == "runner"]
    assert {rule.format for rule in runners if rule.format} <= known_formats().keys()
