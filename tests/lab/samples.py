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

ALL = {name: text for name, text in vars().items() if name.isupper()}

GTEST_PASSING = """\
[==========] Running 1 test from 1 test suite.
[ RUN      ] Ring.wraps
[       OK ] Ring.wraps (3 ms)
[==========] 1 test from 1 test suite ran. (3 ms total)
[  PASSED  ] 1 test.
"""
FABTESTS_PASSING = fabtests_lines(("fi_poll", "Pass")) + fabtests_totals(1, 0, 0)
