import re

import pytest

from fabci.model.errors import UsageError
from fabci.suites.middleware.testlist import ExpectedResult, ListedTest, judge, read_testlists


@pytest.fixture
def read(tmp_path):
    def read(files, *lists):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return read_testlists([tmp_path / "build", tmp_path / "source"], *lists)

    return read


def names(tests):
    return [test.name for test in tests]


def test_a_line_with_every_option(read):
    line = (
        "ping 4 stray arg=-n=3 arg=x env=A=b=c mpiexecarg=-l timeLimit=600 xfail=one xfail=two "
        "resultTest=TestStatus strict=FALSE mpiversion=3.1 mem=2.5 lock=big colour=red # arg=no"
    )
    assert read({"build/testlist": line}) == [
        ListedTest(
            name="ping 4 -n=3 x A=b=c",
            program="ping",
            ranks=4,
            arguments=("-n=3", "x"),
            env={"A": "b=c"},
            launcher_arguments=("-l",),
            time_limit=600,
            expect=ExpectedResult.FAILURE_STATUS,
            xfail="one, two",
            standard=False,
            memory=2.5,
            lock="big",
        )
    ]


def test_directories_are_followed_through_the_build_tree_and_the_source(read):
    files = {
        "build/testlist": "# all\n\ncoll/ \r\n#perf\n!util:libx.a\n  errors\n",
        "source/testlist": "stale",
        "build/coll/testlist": "bcast\nbcast 2\nbcast 2 timeLimit=5\n../attr/keys 1",
        "source/errors/testlist": "io",
        "source/errors/io/testlist": "open 1",
    }
    assert names(read(files)) == [
        *("coll/bcast 2", "coll/bcast 2 #2", "coll/bcast 2 #3"),
        *("attr/keys 1", "errors/io/open 1"),
    ]


def test_generated_lists_are_read_on_request_and_included_ones_once(read):
    files = {
        "build/testlist": "coll",
        "build/coll/testlist": "include extra\ninclude extra\nplain",
        "source/coll/extra": "included\ninclude testlist",
        "build/coll/testlist.dtp": "typed",
    }
    assert names(read(files)) == ["coll/plain 2", "coll/included 2"]
    lists = ["testlist", "testlist.dtp", "testlist.cvar"]
    assert names(read(files, lists)) == ["coll/plain 2", "coll/typed 2", "coll/included 2"]


@pytest.mark.parametrize(
    ("options", "conditions", "reason"),
    [
        ("", {"strict": True}, None),
        ("xfail=t1", {}, "known to fail: t1"),
        ("xfail=t1", {"strict": True}, None),
        ("strict=false", {}, None),
        ("strict=false", {"strict": True}, "relies on more than the MPI standard"),
        ("mpix=true", {"strict": True}, "relies on more than the MPI standard"),
    ],
)
def test_what_skips_a_test_also_skips_a_directory(read, options, conditions, reason):
    tests = read({"build/testlist": f"a 2 {options}\nd 1 {options}", "build/d/testlist": "b"})
    assert [test.reason_to_skip(**conditions) for test in tests] == [reason, reason]


def test_a_test_that_needs_too_much_memory_is_skipped(read):
    tests = read({"build/testlist": "big 2 mem=8\nvast 2 mem=64"})
    assert [test.reason_to_skip() for test in tests] == [None, "needs 64 GB of memory"]


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("a two", 'testlist:2: "two" is not a number of ranks'),
        ("a 0", '"0" is not a number of ranks'),
        ("a 2 env=A", "env=A is not env=NAME=VALUE"),
        ("a 2 timeLimit=soon", "timeLimit=soon is not a number"),
        ("a 2 resultTest=TestStatu", 'Did you mean "TestStatus"?'),
        ("../a 2", "../a is outside the suite"),
        ("include gone", "has no gone"),
        ("empty", "empty has no testlist"),
        (".", "leads back to ."),
    ],
)
def test_a_bad_list_is_named(read, line, error):
    with pytest.raises(UsageError, match=re.escape(error)):
        read({"build/testlist": f"fine\n{line}", "source/empty/a.c": ""})


SUMMARY = """==== Various sizes and limits ====
sizeof(MPIDI_per_vci_t): 192
Required minimum FI_VERSION: 0, current version: 20001
provider: tcp, score = 4, pref = 0, FI_SOCKADDR_IN6 [28] ::1
==== Capability set configuration ====
libfabric provider: tcp;ofi_rxm - ::1/128
MAXIMUM TAG: 2147483648
======================================
"""
SUMMARY_5 = """==== Various sizes and limits ====
sizeof(MPIDI_per_vci_t): 128
==== collective selection ====
MPIR_CVAR_DEVICE_COLLECTIVES: percoll
MPIR: MPII_coll_generic_json
MPID/shm: MPIDI_POSIX_coll_generic_json
MPID/shm (GPU): MPIDI_POSIX_coll_generic_json
==== OFI dynamic settings ====
num_vcis: 1
======================================
MPICH 5.0.2 -  - Fri Sep 25 20:45:26 UTC 2026
error checking    : enabled
thread level      : MPI_THREAD_SINGLE
threadcomm        : enabled
==== data structure summary ====
sizeof(MPIR_Comm): 1832
================================
"""
MIXED_UP = "".join(sorted(2 * SUMMARY_5.splitlines(keepends=True), reverse=True))
ALLOCATIONS = "  CLASS\t  MAX ALLOCATED\t CURR ALLOCATED\n MPL_MEM_COMM\t  8\t  0\t  8\t  1\n"
PASS = " No Errors\n"


@pytest.mark.parametrize(
    ("kind", "output", "problem"),
    [
        ("", PASS, None),
        ("", f"{SUMMARY}[0] No errors\r\n", None),
        ("", f"[0] MPI startup(): libfabric provider: tcp\n{PASS}", None),
        ("", f"[n1:7] ../mtl_ofi_component.c:337: mtl:ofi:prov: tcp\n[1,0]<stdout>:{PASS}", None),
        ("", f"Global config file: /etc/mpich.conf\n{SUMMARY_5}{PASS}{ALLOCATIONS}", None),
        ("", SUMMARY_5.replace("threadcomm ", "a later one") + PASS, None),
        ("", MIXED_UP + PASS, None),
        ("", f"{SUMMARY_5}rank 1: wrong\n{PASS}", "unexpected output: rank 1: wrong"),
        ("", f"MPI_Send: failed\n{SUMMARY_5}{PASS}", "unexpected output: MPI_Send: failed"),
        ("", "", 'it did not print "No Errors"'),
        ("", SUMMARY, 'it did not print "No Errors"'),
        ("", PASS * 2, "unexpected output: No Errors"),
        ("", " Found 3 errors", "unexpected output: Found 3 errors"),
        ("", f"{SUMMARY}rank 1: wrong\n{PASS}", "unexpected output: rank 1: wrong"),
        ("", f"==== Cut short ====\nbad value\n{PASS}", "unexpected output: bad value"),
        ("TestStatus", "anything", None),
        ("TestErrFatal", "Fatal error in MPI_Send", None),
        ("TestErrFatal", "execvp error on file ./a", "the program did not start"),
        ("TestErrFatal", "a: error while loading shared libraries", "the program did not start"),
        ("TestStatusNoErrors", PASS, None),
        ("TestStatusNoErrors", "", 'it did not print "No Errors"'),
    ],
)
def test_output_is_judged_as_the_list_asks(kind, output, problem):
    assert judge(ListedTest("a 2", "a", expect=ExpectedResult(kind)), output) == problem


def test_a_hang_is_not_the_expected_failure_except_in_the_test_of_the_time_limit():
    def problem(program):
        test = ListedTest(program, program, expect=ExpectedResult.FATAL_ERROR)
        return judge(test, "[mpiexec@n1] APPLICATION TIMED OUT, TIMEOUT = 10s")

    assert problem("errhan/errfatal") == "the launcher's time limit ended it"
    assert problem("init/timeout") is None
