"""Diagnostics in live runs, from real sanitizers and real valgrind."""

import subprocess

import pytest

from tests.lab.workspace import require

FAULTS = """\
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
static volatile int shared;
static int done;
static void *race(void *unused) {
    shared++;
    __atomic_store_n(&done, 1, __ATOMIC_RELAXED);
    return unused;
}
static void lose(void) { for (int n = 0; n < 9; n++) *(volatile char *)malloc(40) = 1; }
int main(int argc, char **argv) {
    if (!strcmp(argv[1], "overflow")) { shared = INT_MAX; shared += argc; }
    if (!strcmp(argv[1], "overrun")) { char *p = malloc(2); p[argc] = 1; free(p); }
    if (!strcmp(argv[1], "leak")) lose();
    if (!strcmp(argv[1], "race")) {
        pthread_t thread;
        pthread_create(&thread, 0, race, 0);
        /* TSan can miss simultaneous accesses. A relaxed flag is no synchronisation to it. */
        while (!__atomic_load_n(&done, __ATOMIC_RELAXED)) sched_yield();
        shared++;
        pthread_join(thread, 0);
    }
    return 0;
}
"""
UBSAN = "ep.c:3:4: runtime error: division by zero"
LEAK = "==7==ERROR: LeakSanitizer: detected memory leaks"
KNOWN = '[[known_failures]]\ntest = "*"\nreason = "old"\n'


def accepting(pattern, more=""):
    return f"[[accepted_diagnostics]]\npattern = '{pattern}'\nreason = 'bug 5'\n{more}\n"


def compiled(ws, *flags):
    require("gcc")
    source = ws.write("faults.c", FAULTS)
    subprocess.run(["gcc", "-g", "-pthread", *flags, source, "-o", ws.path / "faults"], check=True)


def app(ws, command, *flags, code):
    ws.run("run-loopback-app", "--command", command, "--name", "app", *flags, code=code)
    return ws.only_case()


def test_ubsan_fails_a_program_that_exits_0_unless_its_report_is_accepted(ws):
    compiled(ws, "-fsanitize=undefined")
    case = app(ws, "./faults overflow", code=1)
    assert case["outputs"][0]["status"] == "exit 0"
    assert "Sanitizer: signed integer overflow in " in case["reason"]
    assert "runtime error" in case["outputs"][0]["excerpt"]
    for narrowing in ("test = 'other'", "expires = 2020-01-01", "provider = 'shm'"):
        ws.write("fabci.toml", accepting("overflow", narrowing))
        assert app(ws, "./faults overflow", code=1)["outcome"] == "failed"
    ws.write("fabci.toml", accepting("overflow", "test = 'a*'"))
    assert app(ws, "./faults overflow", code=0)["reason"].startswith("accepted: bug 5")


def test_a_leak_is_no_known_failure_and_an_accepted_one_must_not_set_the_exit_code(ws):
    compiled(ws, "-fsanitize=address")
    ws.write("fabci.toml", KNOWN)
    case = app(ws, "./faults overrun", code=1)  # nothing has passed
    assert case["outcome"] == "skipped" and "heap-buffer-overflow" in case["reason"]
    assert "see accepted_diagnostics" in app(ws, "./faults leak", code=1)["reason"]
    ws.run("new-report")
    ws.write("fabci.toml", accepting("in lose "))
    assert "direct leak" in app(ws, "./faults leak", code=0)["reason"]
    # In a shell, fabci does not see the sanitizer, and leaves its options alone.
    assert "exitcode=0" in app(ws, "sh -c './faults leak'", code=1)["reason"]
    by_hand = "sh -c 'LSAN_OPTIONS=exitcode=0 ./faults leak'"
    assert "direct leak" in app(ws, by_hand, code=0)["reason"]


def test_tsan_fails_a_program_whose_exit_code_is_lost(ws):
    compiled(ws, "-fsanitize=thread")
    command = "TSAN_OPTIONS=exitcode=0 setarch -R ./faults race"
    assert "ThreadSanitizer: data race" in app(ws, command, code=1)["reason"]


def test_valgrind_without_an_error_exit_code(ws):
    require("valgrind")
    compiled(ws)
    reason = app(ws, "valgrind ./faults overrun", code=1)["reason"]
    assert reason == "valgrind: Invalid write of size 1"
    assert app(ws, "valgrind --leak-check=full ./faults none", code=0)["outcome"] == "passed"


@pytest.mark.parametrize(
    ("line", "status", "outcome"),
    [
        ("MPI_ABORT was invoked on rank 0", 0, "failed"),
        ("MPI_ABORT was invoked on rank 0", 3, "passed"),
        ("==1==ERROR: AddressSanitizer: SEGV on unknown address", 1, "passed"),
        (UBSAN, 3, "failed"),
    ],
)
def test_a_negative_test_may_provoke_a_crash_but_no_sanitizer(ws, line, status, outcome):
    ws.write("program", f"#!/bin/sh\necho '{line}'; exit {status}\n", 0o755)
    case = app(ws, "./program", "--expect", status, code=int(outcome == "failed"))
    shown = "division by zero in ep.c:3" if line == UBSAN else line
    assert case["outcome"] == outcome and (shown in case.get("reason", "")) == (outcome == "failed")


@pytest.mark.parametrize(
    ("set_up", "ending", "reason"),
    [
        ("", "exit 1", None),
        ("", f"echo '{LEAK}'; exit 1", "LeakSanitizer"),
        ("", f"echo '{UBSAN}'; exit 1", "division by zero"),
        ("", "exit 66", "exit 66"),
        ("world.cc:4: Failure", "exit 1", "global set-up"),
    ],
)
def test_a_known_failure_in_a_batch_hides_nothing_beside_it(ws, set_up, ending, reason):
    program = f"""#!/bin/sh
case "$*" in *list_tests*) printf 'A.\\n  a\\n  b\\n'; exit ;; esac
cat <<END
[==========] Running 2 tests from 1 test suite.
[----------] Global test environment set-up.
{set_up}
[ RUN      ] A.a
[       OK ] A.a (0 ms)
[ RUN      ] A.b
{UBSAN}
[  FAILED  ] A.b (0 ms)
[==========] 2 tests from 1 test suite ran. (0 ms total)
[  PASSED  ] 1 test.
[  FAILED  ] 1 test, listed below:
END
{ending}
"""
    ws.write("fabci.toml", KNOWN)
    binary = ws.write("tests", program, 0o755)
    ws.run("run-gtest", "--binary", binary, "--jobs", "1", code=int(bool(reason)))
    cases = ws.cases()
    assert cases["A.b"]["outcome"] == "skipped" and "division by zero" in cases["A.b"]["reason"]
    whole = [case["reason"] for name, case in cases.items() if name.startswith("(suite)")]
    assert [reason in one for one in whole] == [True] * bool(reason)


def test_a_retry_does_not_excuse_a_leak(ws):
    ws.write("program", f"#!/bin/sh\n[ -e ran ] || echo '{LEAK}'; touch ran\n", 0o755)
    case = app(ws, "./program", "--retries", "1", code=1)
    assert "LeakSanitizer" in case["reason"] and "earlier" not in case
