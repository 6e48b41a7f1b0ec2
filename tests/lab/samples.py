"""Small logs in each tool's layout, with invented names and figures."""


def fabtests_totals(passed, skipped, failed):
    border = "# " + "-" * 78
    counts = {"Pass": passed, "Notrun/Excluded": skipped, "Fail": failed}
    lines = [f"# {'Total ' + word:<50}{count:>10}" for word, count in counts.items()]
    return "\n".join([border, *lines, border, ""])


def fabtests_lines(*results):
    return "".join(f"{name + ':':<70}{result:>10}\n" for name, result in results)


FABTESTS_SHORT = (
    f"# {'Test':<68}{'Result':>10}\n# {'-' * 78}\n"
    + fabtests_lines(
        ('fi_av_test -g 127.0.0.1 -p "tcp"', "Pass"),
        ('fi_dgram -p "tcp"', "Excluded"),
        ('fi_rdm_atomic -I 5 -o all -p "tcp"', "Notrun"),
        ('fi_msg_bw -I 5 -p "tcp"', "Fail"),
        ("fi_ubertest", "Pass [310/320]"),
    )
    + fabtests_totals(2, 2, 1)
)

FABTESTS_VERBOSE = """\
- name:   fi_msg_pingpong -I 5 -p "tcp"
  timestamp: 20260303-091502+0000
  result: Pass
  time:   2
  server_cmd:  fi_msg_pingpong -I 5 -p "tcp"   -s 127.0.0.1
  server_stdout: |
    bytes   iters   total       time     MB/sec    usec/xfer   Mxfers/sec
    64      5       640         0.00s      1.00      64.00       0.02
  client_cmd:  fi_msg_pingpong -I 5 -p "tcp"   -s 127.0.0.1 127.0.0.1
  client_stdout: |
    bytes   iters   total       time     MB/sec    usec/xfer   Mxfers/sec
    64      5       640         0.00s      2.50      25.60       0.04
    1.5k    5       15k         0.00s     51.20      30.00       0.03
- name:   fi_dgram -p "tcp"
  timestamp: 20260303-091502+0000
  result: Excluded
  time:   0
- name:   fi_rdm -p "tcp"
  timestamp: 20260303-091509+0000
  result: Fail
  time:   7
  server_cmd:  fi_rdm -p "tcp"   -s 127.0.0.1
  server_stdout: |
    - name:   fi_fake -p "tcp"
      result: Pass
    fi_fake -p "tcp":                                                           Pass
    # Total Fail                                                  0
    [       OK ] fake.test (1 ms)
  client_cmd:  fi_rdm -p "tcp"   -s 127.0.0.1 127.0.0.1
  client_stdout: |
    fi_cq_read(): <&> ]]> ret=-5 (Input/output error)
fi_ubertest:                                      Server returns 137, client returns 5
- name:   fi_ubertest
  timestamp: 20260303-091519+0000
  result: Fail [/]
  time:   10
server finished
- name:   fi_multinode -x msg -n 3 -p "tcp"
  timestamp: 20260303-091522+0000
  result: Pass
  time:   3
  server_cmd:  fi_multinode -x msg -n 3 -p "tcp"  -s 127.0.0.1
  server_stdout: |
    starting ring... passed
  client_cmd: fi_multinode -x msg -n 3 -p "tcp"  -s 127.0.0.1
  client_stdout 1: |
    first
  client_stdout 2: |
    second
""" + fabtests_totals(2, 1, 2)

GTEST = """\
[==========] Running 3 tests from 1 test suite.
[----------] 3 tests from shm/queue
[ RUN      ] shm/queue.push/0 <shm/memory>
[       OK ] shm/queue.push/0 (12 ms)
[ RUN      ] shm/queue.pop/0 <shm/memory>
[     SKIP ] (no huge pages)
[       OK ] shm/queue.pop/0 (0 ms)
[ RUN      ] shm/queue.peek/0 <shm/memory>
queue.cc:40: Failure
Value of: empty()
[  FAILED  ] shm/queue.peek/0, where GetParam() = shm/memory (1500 ms)
[----------] 3 tests from shm/queue (1512 ms total)

[==========] 3 tests from 1 test suite ran. (1512 ms total)
[  PASSED  ] 2 tests.
[  FAILED  ] 1 test, listed below:
[  FAILED  ] shm/queue.peek/0, where GetParam() = shm/memory

 1 FAILED TEST
"""

TAP = """\
TAP version 13
ok 1 - ./pt2pt/ring 2 # time=0.50
not ok 2 - ./pt2pt/ring 4 # time=2.25
  ---
  message: "rank 3 got 7"
  output: |
    ok 3 - not a result
  ...
ok 3 - ./rma/fence 2 # SKIP no windows
1..3
"""

JUNIT = """\
<?xml version="1.0" encoding="UTF-8"?>
<testsuites>
  <testsuite name="unit" hostname="node9" tests="3" failures="1">
    <properties><property name="provider" value="tcp"/></properties>
    <testcase classname="pkg.Queue" name="push" time="1,200.5"/>
    <testcase classname="pkg.Queue" name="pop">
      <failure message="1 != 2">at line 9</failure>
      <system-out>popping &lt;1&gt;</system-out>
    </testcase>
    <testcase classname="pkg.Queue" name="peek"><skipped/></testcase>
  </testsuite>
</testsuites>
"""

TRACE = """\
+ cd /tmp
++ nproc
+ echo 'a: "b" <c>'
a: "b" <c>
+ cd /tmp
"""

OSU = """\
# OSU MPI Broadcast Latency Test v7.2
# Datatype: MPI_CHAR.
# Size       Avg Latency(us)   Min Latency(us)  Iterations
512                     1.50              1.25        1000
1024                    2.75              2.00        1000
2048                    4.00              3.50        1000
"""

IMB = """\
#----------------------------------------------------------------
#    Intel(R) MPI Benchmarks 2021.7, MPI-1 part
#----------------------------------------------------------------
# Benchmarking PingPong
# #processes = 2
#----------------------------------------------------------------
       #bytes #repetitions      t[usec]   Mbytes/sec
            0         1000         0.40         0.00
         4096         1000         2.00      2048.00

#----------------------------------------------------------------
# Benchmarking Barrier
# #processes = 4
#----------------------------------------------------------------
 #repetitions  t_min[usec]  t_max[usec]  t_avg[usec]
         1000         1.10         1.30         1.20


# All processes entering MPI_Finalize
"""

NCCL = """\
# nThread 1 nGpus 1 minBytes 1024 maxBytes 2048 step: 2(factor) warmup iters: 5 iters: 20
#                                              out-of-place                       in-place
#  size    count   type   redop   root   time  algbw  busbw #wrong   time  algbw  busbw #wrong
#   (B) (elements)                       (us) (GB/s) (GB/s)          (us) (GB/s) (GB/s)
   1024      256  float     sum     -1  20.10   0.05   0.09      0  19.90   0.05   0.09    N/A
   2048      512  float     sum     -1   2500   0.10   0.18      0  20.00   0.10   0.19    N/A
# Out of bounds values : 0 OK
# Avg bus bandwidth    : 0.1375
"""

PERFTEST = """\
+------------+--------------+----------------------------+-------------------+-------------------+
|            |              |       latency (usec)       | bandwidth (MB/s)  | message rate (msg/s)
+------------+--------------+---------+---------+--------+---------+---------+---------+---------+
|   Stage    | # iterations | typical | average | overall| average | overall | average | overall |
+------------+--------------+---------+---------+--------+---------+---------+---------+---------+
[thread 0]           400000     1.100     1.200    1.200      6.36      6.36    833333    833333
Final:             1,000,000    1.000     1.150    1.175      6.63      6.49   869,565   851,064
"""

FABTESTS_TABLE = """\
name                    bytes   iters   total       time     MB/sec    usec/xfer   Mxfers/sec
4k_lat                  4k      10k     78m         0.20s    409.60      10.00       0.10
1m_lat                  1m      100     200m        0.02s1048576.00     100.00       0.01
"""

MULTINODE = """\
starting full_mesh... Iteration     Min Send (ns)    Max Send (ns) Pattern Time(ns) Average Send(ns)
0                      1000             3000             9000         2000.000
Average            1000.000         3000.000         9000.000         2000.000
passed
"""

RCCL = """\
# nThread 1 nGpus 2 minBytes 1024 maxBytes 2048 step: 2(factor) warmup iters: 5 iters: 20
#                                               in-place
#  size  count  type redop root  time  algbw  busbw #wrong algo  proto nchannels          timestamp
#   (B) (elements)               (us) (GB/s) (GB/s)                                %Y-%m-%d %H:%M:%S
   1024    256 float   sum   -1 20.10   0.05   0.09      0 TREE     LL    4      2026-03-03 09:15:01
   2048    512 float   sum   -1 21.00   0.10   0.18      0 RING SIMPLE   16      2026-03-03 09:15:02
# Out of bounds values : 0 OK
# Avg bus bandwidth    : 0.135
"""

_rule = "-" * 87
IB_BANDWIDTH = f"""\
{_rule}
                    RDMA_Write Bidirectional BW Test
 Dual-port       : OFF\t\tDevice         : mlx5_0
 Connection type : RC\t\tUsing SRQ      : OFF
 TX depth        : 128
{_rule}
 local address: LID 0x05 QPN 0x0107 PSN 0x3f1a20
 remote address: LID 0x06 QPN 0x0108 PSN 0x91c2d4
{_rule}
 #bytes     #iterations    BW peak[MiB/sec]    BW average[MiB/sec]   MsgRate[Mpps]
 2048       5000             9100.50            9000.25\t\t     4.608128
Conflicting CPU frequency values detected: 1200.000000 != 2900.000000. CPU Frequency is not max.
 4096       5000             11800.00            11750.75\t\t     3.008192
{_rule}
"""

IB_LATENCY = f"""\
{_rule}
                    Send Latency Test
 Connection type : UD\t\tUsing SRQ      : OFF
{_rule}
 #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]\
    t_stdev[usec]   99% percentile[usec]   99.9% percentile[usec]
 2       1000          1.05           6.50         1.10     \t 1.15   \t0.20   \t\t1.90 \t\t6.50
{_rule}
"""

FABTESTS_UNIT = """\
Testing AVs on fabric 192.0.2.0/24

Testing with type = FI_AV_MAP
Running av_open [Open an AV]...PASS!
Running av_null [Insert without an address]...skipped because: not for this type

Testing with type = FI_AV_TABLE
Running av_open [Open an AV]...libfabric:77:tcp:av:open():12<warn> no room
FAIL: fi_av_open=-12, Cannot allocate memory
Running av_null [Insert without an address]...requires unsupported feature: FI_SYNC_ERR

Summary: 1 tests failed
"""

CTEST = """\
Test project /build
    Start 1: ring
    Start 2: ring, four ranks
1/4 Test #2: ring, four ranks .................***Failed    1.50 sec
1: rank 1 got 7

    Start 3: rdma
2/4 Test #3: rdma .............................***Skipped   0.01 sec
    Start 4: later
3/4 Test #4: later ............................***Not Run (Disabled)   0.00 sec
4/4 Test #1: ring .............................   Passed    2.25 sec

67% tests passed, 1 tests failed out of 3

Total Test time (real) =   2.26 sec

The following tests FAILED:
\t  2 - ring, four ranks (Failed)
Errors while running CTest
"""

CTEST_VERBOSE = """\
Test project /build
test 1
    Start 1: queue

1: Test command: /build/queue
test 2
    Start 2: stack

2: Test command: /build/stack
1: [==========] Running 1 test from 1 test suite.
2: [==========] Running 1 test from 1 test suite.
2: [ RUN      ] Stack.pop
1: [ RUN      ] Queue.pop
2: [       OK ] Stack.pop (2 ms)
1: [       OK ] Queue.pop (1 ms)
1: [==========] 1 test from 1 test suite ran. (1 ms total)
2: [==========] 1 test from 1 test suite ran. (2 ms total)
2: [  PASSED  ] 1 test.
1: [  PASSED  ] 1 test.
1/2 Test #1: queue ............................   Passed    0.02 sec
2/2 Test #2: stack ............................   Passed    0.03 sec

100% tests passed, 0 tests failed out of 2
"""


def automake_summary(**counts):
    words = ("PASS", "SKIP", "XFAIL", "FAIL", "XPASS", "ERROR")
    lines = [f"# {word + ':':<6} {counts.get(word, 0)}" for word in words]
    rule, total = "=" * 76, f"# TOTAL: {sum(counts.values())}"
    return "\n".join([rule, "Testsuite summary for ring 1.0", rule, total, *lines, rule, ""])


AUTOMAKE = f"""\
Making check in unit
make[1]: Entering directory '/build/unit'
make  check-TESTS
PASS: put
XFAIL: get
ERROR: fence
PASS: atomics.sh 1 - add
SKIP: atomics.sh 2 - swap # SKIP no device
{automake_summary(PASS=2, SKIP=1, XFAIL=1, ERROR=1)}\
make[1]: Leaving directory '/build/unit'
Making check in apps
make[1]: Entering directory '/build/apps'
make  check-TESTS
ERROR: rank 1 got 7
FAIL: put
PASS: ring
===================
1 of 2 tests failed
===================
"""

MESON = f"""\
1/4 ring:unit / put OK              0.25s
2/4 ring / get      FAIL            1.50s   exit status 3
>>> MALLOC_PERTURB_=7 /build/get
{"―" * 37} ✀  {"―" * 37}
rank 1 got 7
{"―" * 78}

3/4 ring / rdma     SKIP            0.01s   exit status 77
4/4 ring / fence    TIMEOUT        30.01s   killed by signal 15 SIGTERM

Summary of Failures:

2/4 ring / get      FAIL            1.50s   exit status 3
4/4 ring / fence    TIMEOUT        30.01s   killed by signal 15 SIGTERM

Ok:                 1
Fail:               1
Skipped:            1
Timeout:            1

Full log written to /build/meson-logs/testlog.txt
"""

MESON_OLD = """\
1/3 put                                     OK       0.25 s
2/3 get                                     FAIL     1.50 s (exit status 3)
3/3 fence                                   TIMEOUT 30.01 s

Ok:                    1
Expected Fail:         0
Fail:                  2
Unexpected Pass:       0
Skipped:               0
Timeout:               1


The output from the failed tests:

2/3 get                                     FAIL     1.50 s (exit status 3)

--- command ---
/build/get
--- stdout ---
rank 1 got 7
-------

Full log written to /build/meson-logs/testlog.txt
"""

PYTEST = """\
============================= test session starts ==============================
platform linux -- Python 3.12.3, pytest-8.3.2, pluggy-1.5.0
collected 5 items / 1 deselected / 4 selected

test_msg.py .s                                                           [ 50%]
test_rma.py F.                                                           [100%]

=================================== FAILURES ===================================
______________________________ TestRma.test_put[tcp] _____________________________
E   AssertionError: rank 1 got 7
=========================== short test summary info ============================
FAILED test_rma.py::TestRma::test_put[tcp] - AssertionError: rank 1 got 7
============= 1 failed, 2 passed, 1 skipped, 1 deselected in 1.50s =============
"""

PYTEST_VERBOSE = """\
============================= test session starts ==============================
collecting ... collected 3 items

test_msg.py::test_send[a b] PASSED                                       [ 33%]
test_msg.py::test_inject SKIPPED (no device)                             [ 66%]
test_msg.py::test_cancel XFAIL (not yet)                                 [100%]

=================== 1 passed, 1 skipped, 1 xfailed in 0.50s ====================
"""

ALL = {name: text for name, text in vars().items() if name.isupper()}

GTEST_PASSING = """\
[==========] Running 1 test from 1 test suite.
[ RUN      ] Ring.wraps
[       OK ] Ring.wraps (3 ms)
[==========] 1 test from 1 test suite ran. (3 ms total)
[  PASSED  ] 1 test.
"""
FABTESTS_PASSING = fabtests_lines(("fi_poll", "Pass")) + fabtests_totals(1, 0, 0)
