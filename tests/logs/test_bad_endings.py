"""Runs that go wrong after their results, and good runs that only look as if they did.

The samples are model-written, after the wording of each tool in public reports.
"""

import pytest

from fabci.logs.scanner import scan_text
from tests.lab.logs import DISGUISES, problem, read
from tests.lab.samples import FABTESTS_PASSING, GTEST_PASSING, IB_BANDWIDTH, NCCL, OSU

RULE = "-" * 74
UBSAN = "cq.c:9:14: runtime error: load of null pointer of type 'int'"
CRASHES = [
    "double free or corruption (!prev)",
    "free(): invalid next size (fast)",
    "corrupted size vs. prev_size",
    "*** stack smashing detected ***: terminated",
    "terminate called without an active exception",
    "Assertion `ep->refs == 0' failed.",
    "Assertion failed in file src/comm.c at line 72: in_use == 0",
    "Fatal Python error: Aborted",
    "zsh: segmentation fault ./ring",
    "Command terminated by signal 11",
    "Program received signal SIGSEGV: Segmentation fault - invalid memory reference.",
    "forrtl: severe (174): SIGSEGV, segmentation fault occurred",
    "Libfabric EFA provider has encountered an internal error:",
    "ERROR: 1 leaked mock object found at program exit.",
    "AddressSanitizer:DEADLYSIGNAL",
    "[error_sighandler] Caught error: Bus error (signal 7)",
    "assert (!closed) failed",
    "PE RANK 3 exit signal Killed",
    "Abort(70) (rank 1 in comm 0): Other MPI error",
    "mpirun: Forwarding signal 15 to job",
    "There are not enough slots available in the system to satisfy the 8",
    "srun: error: Application launch failed: Socket timed out on send/recv operation",
    "pdsh@head: elm: ssh exited with exit code 139",
]
VERDICTS = [
    "ASan runtime does not come first in initial library list",
    "Job 17 has exceeded its time limit and its allocation has been revoked.",
    "Error: The operation was canceled.",
    "Error: The action 'Test' has timed out after 30 minutes.",
    "Agent went offline during the build",
    "Build step 'Publish results' changed build result to UNSTABLE",
    'The command "make check" exited with 2.',
    "Too long with no output (exceeded 10m0s): context deadline exceeded",
    "error: Bad exit status from /var/tmp/rpm-tmp.a (%check)",
    "Command exited with non-zero status 3",
    "FAILED (failures=2, errors=1)",
    "test result: FAILED. 3 passed; 1 failed; 0 ignored",
    "Tests run: 5, Failures: 0, Errors: 1, Skipped: 0",
    "test cases: 5 | 4 passed | 1 failed",
    "2 tests failed out of 40 (total runtime: 30 sec)",
    "FAILED test_rma.py::test_put - assert 0",
    "ImportError while loading conftest '/src/conftest.py'.",
    "Dubious, test returned 1 (wstat 256, 0x100)",
]
LAST_LINES = [
    "Killed",
    "Terminated",
    "./run.sh: line 12: ./next: No such file or directory",
    "./next: error while loading shared libraries: libucp.so.0: cannot open shared object file",
    "Connection to elm closed by remote host.",
    "subprocess.TimeoutExpired: Command 'next' timed out after 60 seconds",
]


def in_the_test(text):
    return GTEST_PASSING.replace("[       OK ]", f"{text}\n[       OK ]")


@pytest.mark.parametrize("line", CRASHES + VERDICTS)
def test_a_failure_after_passing_results(line):
    assert line in problem(f"{GTEST_PASSING}{line}\nlater\n")
    assert line in problem(DISGUISES["Jenkins"](f"{NCCL}{line}\n"))


def test_a_test_may_provoke_a_crash():
    assert not problem(in_the_test("\n".join(CRASHES)))


@pytest.mark.parametrize("line", LAST_LINES)
def test_an_error_counts_where_it_ends_the_log_or_its_trace(line):
    assert line in problem(f"{GTEST_PASSING}{line}\n")
    assert line in problem(f"+ ./next\n{line}\nmore\n")
    assert not problem(f"{line}\n{GTEST_PASSING}")
    assert not problem(f"{GTEST_PASSING}{line}\n", status=0)


@pytest.mark.parametrize("end", ["me@elm:~$ echo $?\n139\nme@elm:~$", "rc=139", "Exit code: 139"])
def test_an_exit_code_that_the_log_shows_at_its_end(end):
    assert "exit 139" in problem(f"{GTEST_PASSING}{end}\n")
    assert not problem(GTEST_PASSING + end.replace("139", "0"))


@pytest.mark.parametrize(
    "log",
    [
        f"{GTEST_PASSING}+ pkill -9 server\n./run.sh: line 4:  41 Killed   ./server\n",
        "+ ./ring\n+ kill 41\nTerminated\n",
        f"{GTEST_PASSING}[1]+  Terminated   ./server\n",
        f"{GTEST_PASSING}as expected, exit code 1\n",
        "1..1\nok 1 - exit code 3\n",
        f"HEAD is now at 1a2b3c4 Fix Fatal error in MPI_Init\n{GTEST_PASSING}",
        f"pdsh@head: elm: ssh exited with exit code 1\n{GTEST_PASSING}",
        f"{GTEST_PASSING}test cases: 5 | 4 passed | 1 failed as expected\n",
        in_the_test("caught runtime error: the queue is full"),
    ],
)
def test_what_only_looks_like_a_bad_ending(log):
    assert not problem(log)


@pytest.mark.parametrize("before", ['sending "', "opening 'dev ", "x" * 40_000 + " "], ids=len)
def test_unfinished_output_does_not_hide_a_report(before):
    for after in ("", " " + "x" * 40_000):
        assert "load of null" in problem(in_the_test(before + UBSAN + after))
    assert scan_text([before, UBSAN, "x" * 40_000, "x" * 40_000])
    assert not scan_text(f"expected '{UBSAN}'\nexpected \"{UBSAN}\"")


def test_a_perftest_client_that_cannot_connect():
    refused = (
        "Couldn't connect to 192.0.2.1:18515\nUnable to open file descriptor for socket "
        "connection Unable to init the socket connection\n"
    )
    for good in (FABTESTS_PASSING, IB_BANDWIDTH):
        assert "Unable to init the socket" in problem(good + refused)


@pytest.mark.parametrize(
    "text",
    [
        "WARNING: rank 3 stopped responding",
        "Test done with 3 mismatches",
        "Test completed unsuccessfully",
        "Cleaning up after failure",
        "[1.1] [elm:1:0] ib.c:1 UCX  DIAG  Transport retry count exceeded on mlx5_0:1/IB",
        f"{RULE}\nWARNING: Open MPI failed to TCP connect to a peer MPI process.\n{RULE}",
        f"{RULE}\nWARNING: a box that never closes",
    ],
)
def test_alarming_text_after_a_table(text):
    assert "unknown text follows" in problem(f"{OSU}{text}\n")


@pytest.mark.parametrize(
    "text",
    [
        f"{RULE}\nBy default, for Open MPI 4.0 and later, ports\nare not used.\n{RULE}",
        "[elm:77] mca: base: close: component tcp closed",
        "[1.5] [elm:7:0] ucc_lib.c:9 UCC  WARN  tl is not available",
        "libibverbs: Warning: couldn't load driver 'hfi1'",
        "Application 81 resources: utime ~1s, stime ~2s",
        "salloc: Job allocation 17 has been revoked.\nlogout",
        '\tCommand being timed: "osu_bw"\n\tMajor (requiring I/O) page faults: 0\n\tExit status: 0',
        "bash-5.1$ ls\nnotes",
        "elm:~/osu # ls\nnotes",
        "Job ID: 17\nCluster: lab",
        "All tests passed, 0 failures\nErrors: 0",
        "Results saved to osu.csv\nEnd time: noon\nTook 12 seconds",
    ],
)
def test_harmless_text_after_a_table(text):
    assert not problem(f"{OSU}{text}\n")


def test_many_debug_lines_hide_no_row_and_no_error():
    debug = "[1.5] [elm:7 :0]  ucp_ep.c:9  UCX  DEBUG ep 0x7f: destroy\n" * 100
    (case,) = read(OSU.replace("2048 ", f"{debug}2048 ") + debug)
    assert not case.outcome.bad and len(case.measurements) == 6
    assert "node lost" in problem(f"{OSU}{debug}node lost\n{debug}")
    assert "load of null" in problem(OSU + debug + debug.replace("destroy\n", f"{UBSAN}\n", 1))


FAILING = "1..1\nnot ok 1 - ring\n"


@pytest.mark.parametrize(
    "verdict", ["make: *** [Makefile:3: ring] Error 1", "script returned exit code 1"]
)
def test_a_failed_test_explains_only_the_verdicts_after_it(verdict):
    assert problem(f"{GTEST_PASSING}{FAILING}{verdict}\n") == "not ok"
    assert verdict in problem(f"{verdict}\n{FAILING}")
    assert verdict in problem(f"{GTEST_PASSING}{verdict}\n{FAILING}")


def test_a_failed_test_does_not_explain_a_failed_installation():
    assert "install] Error 1" in problem(f"{FAILING}make: *** [Makefile:9: install] Error 1\n")


def test_a_pytest_may_provoke_a_crash_but_no_sanitizers_report():
    log = "=== test session starts ===\nt.py::test_abort \n{}\nPASSED\n=== 1 passed in 0.50s ===\n"
    assert not problem(log.format(CRASHES[0]))
    assert "load of null" in problem(log.format(UBSAN))


def test_the_defects_that_an_old_ctest_only_counts():
    log = (
        "Memory check project /b\n1/1 MemCheck #1: ring ....   Passed    0.10 sec\n\n"
        "100% tests passed, 0 tests failed out of 1\nMemory checking results:\n"
    )
    assert not problem(log) and "Memory Leak - 2" in problem(f"{log}Memory Leak - 2\n")
