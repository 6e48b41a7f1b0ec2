"""The one line that stands for a sanitizer's report."""

import pytest

from fabci.logs.attribution import describe
from fabci.logs.scanner import scan_text

USE_AFTER_FREE = """=={pid}==ERROR: AddressSanitizer: heap-use-after-free on address 0x{pid}
READ of size {pid} at 0x60{pid} thread T0
    #0 0x55{pid} in __asan_memcpy (/cache/{pid}/bin/t+0xa{pid}) (BuildId: 0a{pid})
    #1 0x55{pid} in cq_copy.constprop.0 /cache/{pid}/source/cq.c:30:7
    #2 0x55{pid} in (anonymous namespace)::Queue::pop(int, char*) const ../source/queue.cc:{pid}
    #3 0x55{pid} in test_{pid}_Test::TestBody() test.cc:{pid}

freed by thread T0 here:
    #0 0x7f in __interceptor_free ../../src/libsanitizer/asan/asan_malloc_linux.cpp:52
    #1 0x56 in cq_close cq.c:12
SUMMARY: AddressSanitizer: heap-use-after-free cq.c:30 in cq_copy
"""
WITHOUT_SYMBOLS = """Direct leak of {pid} byte(s) in 2 object(s) allocated from:
    #0 0x7f{pid}  (/lib/libasan.so.8+0xb89cf)
    #1 0x7f{pid}  (/cache/{pid}/lib/libfabric.so.1+0x1a2b)
"""
MISALIGNED = "[1,0] av.c:7:3: runtime error: load of misaligned address 0x{pid}1 for type 'long'\n"
RACE = """WARNING: ThreadSanitizer: data race (pid=5)
  Write of size 4 at 0x55 by thread T1:
    #0 {0} ep.c:5 (t+0x12)

  Previous read of size 4 at 0x55 by main thread:
    #0 memcpy <null> (t+0x3)
    #1 {1} ep.c:5 (t+0x34)
SUMMARY: ThreadSanitizer: data race ep.c:5
"""


@pytest.mark.parametrize(
    ("report", "signature"),
    [
        (USE_AFTER_FREE, "AddressSanitizer: heap-use-after-free in cq_copy (cq.c:30) < Queue::pop"),
        (WITHOUT_SYMBOLS, "LeakSanitizer: direct leak in libfabric.so.1+0x1a2b"),
        (
            MISALIGNED,
            "UndefinedBehaviorSanitizer: load of misaligned address N for type 'long' in av.c:7",
        ),
    ],
)
def test_it_is_the_same_in_every_process_and_counts_once(report, signature):
    one, other = report.format(pid=1234), report.format(pid=77)
    assert [describe(scan_text(text)) for text in (one, other, one + other)] == [signature] * 3


def test_a_race_is_the_same_whichever_access_came_first():
    found = {describe(scan_text(RACE.format(*order))) for order in ("ab", "ba")}
    assert found == {"ThreadSanitizer: data race in a (ep.c:5) and b (ep.c:5)"}


def test_the_first_bug_does_not_hide_the_next_ones():
    text = "".join(f"{name}.c:1:1: runtime error: division by zero\n" for name in "abcd")
    reason = describe(scan_text(text))
    assert reason.count("division by zero") == 3 and reason.endswith("in c.c:1 (and 1 more)")


def test_indirect_leaks_are_named_only_without_a_direct_one():
    direct = WITHOUT_SYMBOLS.format(pid=1)
    indirect = direct.replace("Direct", "Indirect").replace("1a2b", "3c4d")
    assert describe(scan_text(direct + indirect)) == describe(scan_text(direct))
    assert "indirect leak in libfabric.so.1+0x3c4d" in describe(scan_text(indirect))
