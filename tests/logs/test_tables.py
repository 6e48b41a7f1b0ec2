import pytest

from tests.lab.logs import figures, problem, read, verdicts
from tests.lab.samples import FABTESTS_TABLE, IMB, MULTINODE, NCCL, OSU, PERFTEST, RCCL


def described(case):
    return {(one.name, one.unit, one.better) for one in case.measurements}


def test_osu():
    (case,) = read(OSU)
    assert (case.name, case.outcome.value) == ("OSU MPI Broadcast Latency (MPI_CHAR)", "passed")
    assert described(case) == {("avg latency", "us", "lower"), ("min latency", "us", "lower")}
    assert figures(case)["min latency", 2048] == 3.5 and len(case.measurements) == 6


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("# Size          Latency (us)\n0   1.50\n", {("latency", "us", "lower")}),
        ("# Size      Bandwidth (MB/s)\n1   1.50\n", {("bandwidth", "MB/s", "higher")}),
        ("# Avg Latency(us)\n     1.50\n", {("avg latency", "us", "lower")}),
        (
            "# [ pairs: 4 ] [ window size: 64 ]\n# Size    MB/s    Messages/s\n1  1.50  15.00\n",
            {("bandwidth", "MB/s", "higher"), ("message rate", "msg/s", "higher")},
        ),
        (
            "# Size  Pure Comm.(us)  Overlap(%)\n1  1.50  15.00\n",
            {("pure comm", "us", "lower"), ("overlap", "%", "higher")},
        ),
    ],
)
def test_an_osu_header_is_enough(table, expected):
    (case,) = read(table)
    assert case.outcome.value == "passed" and described(case) == expected


def test_osu_validation_fails_and_keeps_its_rows():
    (case,) = read("# Size  Avg Latency(us)  Validation\n16  2.00  Pass\n32  2.10  Fail\n")
    assert case.outcome.value == "failed" and "at size 32" in case.reason
    assert figures(case) == {("avg latency", 16): 2.0, ("avg latency", 32): 2.1}


def test_a_share_of_no_time_may_be_nan():
    (case,) = read("# Size  Overall(us)  Overlap(%)\n1  1.50  -nan\n")
    assert case.outcome.value == "passed" and figures(case) == {("overall", 1): 1.5}


def test_imb_tables_are_told_apart_by_benchmark_and_processes():
    pingpong, barrier = read(IMB)
    assert (pingpong.name, barrier.name) == (
        "IMB PingPong, 2 processes",
        "IMB Barrier, 4 processes",
    )
    assert figures(pingpong)["bandwidth", 4096] == 2048
    assert figures(barrier) == {("t_min", None): 1.1, ("t_max", None): 1.3, ("t_avg", None): 1.2}


def test_imb_corruption_fails_though_its_defects_are_zero():
    header = "  #bytes #repetitions  t[usec]  defects\n"
    (case,) = read(
        header + "  0  10  0.30  0.00\n2: Error Bcast,size = 4,sample #1\n  4  10  0.50  0.00\n"
    )
    assert case.outcome.value == "failed" and figures(case) == {("t", 0): 0.3, ("t", 4): 0.5}
    assert "defects is 1.00" in problem(header + "  0  10  0.30  1.00\n")


def test_a_size_that_imb_gave_up_on_is_unmeasured():
    log = IMB.replace("2048.00\n", "2048.00\n  8192 out-of-mem.; needed X=  2.0 GB; use flag\n")
    assert ("IMB PingPong, 2 processes, 8192 bytes", "skipped") in verdicts(log)
    assert not problem(log)


def test_nccl_keeps_its_two_halves_apart():
    (case,) = read(NCCL)
    assert case.outcome.value == "passed" and len(case.measurements) == 12
    assert figures(case)["out-of-place time", 2048] == 2500
    assert figures(case)["in-place busbw", 2048] == 0.19


def test_the_error_column_of_old_nccl_tests_is_no_count():
    log = "# size count type redop time algbw busbw error time algbw busbw error\n"
    log += "n1:5:5 [0] NCCL INFO ready\n 64 16 float sum 9.0 0.01 0.02 1e-07 8.0 0.01 0.03 1e-07\n"
    (case,) = read(log + "# Out of bounds values : 0 OK\n")
    assert case.outcome.value == "passed" and figures(case)["in-place busbw", 64] == 0.03


def test_perftest_takes_the_final_row():
    (case,) = read(PERFTEST)
    assert len(case.measurements) == 7
    assert figures(case)["typical latency", None] == 1.0
    assert figures(case)["overall message rate", None] == 851064


def test_perftest_csv_that_is_narrower_than_its_header():
    log = "sizes,iterations,typical_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr\n"
    (case,) = read(log + "128,Final:     900,0.250,488.28,4000000\n")
    assert figures(case) == {
        ("overall latency (threads)", 128): 0.25,
        ("overall bandwidth (threads)", 128): 488.28,
        ("overall message rate (threads)", 128): 4000000,
    }


def test_perftest_keeps_one_thread_and_several_of_the_same_test_apart():
    log = "types,sizes,iterations,typical_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr"
    log += ",overall_mr\nlat,8,900,0.5,0.5,0.500,9.0,9.0,2000000,2000000\n"
    log += "lat,16,900,0.5,0.5,0.500,9.0,9.0,2000000,2000000\nlat,8,900,0.750,8.00,2666666\n"
    (case,) = read(log)
    assert figures(case)["overall latency", 8] == 0.5
    assert figures(case)["overall latency (threads)", 8] == 0.75


def test_the_tables_of_fabtests():
    assert figures(read(FABTESTS_TABLE)[0])["bandwidth", 1 << 20] == 1048576
    assert figures(read(MULTINODE)[0])["pattern time", None] == 9000


@pytest.mark.parametrize(
    ("log", "reason"),
    [
        (OSU[: OSU.index("# Size")], "no row"),
        (OSU[: OSU.index("512")], "no row"),
        (OSU[: OSU.index("3.50")], "cut short"),
        (OSU + "40", "cut short"),
        (OSU.replace("3.50", "-nan"), "min latency is -nan at size 2048"),
        ("# Size  Latency (us)\n1  1.50\n2  NaN\n4  1.60\n", "latency is NaN at size 2"),
        (IMB.replace("2048.00", "nan"), "bandwidth is nan at size 4096"),
        (NCCL.replace("2500", "nan"), "time is nan at size 2048"),
        ("# Size  Latency (us)\n1  1.50\n2  1.6", "cut short"),
        (OSU + "mpirun noticed that process rank 1 exited on signal 11\n", "died"),
        (IMB[: IMB.index("# Benchmarking Barrier")], "never reached MPI_Finalize"),
        (NCCL[: NCCL.index("# Out of")], "cut short"),
        (NCCL.replace("0.18      0", "0.18      3"), "#wrong is 3"),
        (NCCL.replace("0 OK", "2 FAILED"), "2 FAILED"),
        (NCCL.replace("0.1375", "0.1375 FAILED"), "too low"),
        (NCCL.replace("-1   2500   0.10", "-1n1:5:5 [0] NCCL INFO x\n"), "cut short"),
        (IMB.replace("\n# All", "!!!!  2 BENCHMARKS FAILED !!!!\n# All"), "2 BENCHMARKS"),
        (OSU + "Killed\n", "died"),
        (OSU + "job.sh: line 3:  77 Terminated              mpirun osu_bcast\n", "died"),
        (OSU + "osu_bcast: ep.c:9: post: Assertion `ep' failed.\n", "died"),
        (OSU + "a warning\n4096   8.0", "cut short"),
        (PERFTEST[:-3], "cut short"),
        (
            PERFTEST + "| Test: put latency |\n[1.5] [n1:7:0] ep.c:9 UCX  ERROR no route\n",
            "no route",
        ),
        (PERFTEST[: PERFTEST.index("Final")], "cut short"),
        (PERFTEST.replace("1.175      6.63", "1.17566666.63"), "fused"),
        (FABTESTS_TABLE[:-20], "cut short"),
        (MULTINODE[: MULTINODE.index("Average  ")], "cut short"),
        (MULTINODE.replace("passed", "failed"), "failed"),
    ],
)
def test_a_broken_table_fails(log, reason):
    (case,) = (case for case in read(log) if case.outcome.bad)
    assert case.outcome.value == "failed" and reason in case.reason


@pytest.mark.parametrize("tag", ["[1,0]<stdout>:", "[0] "])
@pytest.mark.parametrize(
    "damage",
    [
        lambda text, tag: text.replace(f"1000\n{tag}1024", f"1000{tag}1024"),
        lambda text, tag: text.replace(f"Iterations\n{tag}", f"Iterations{tag}"),
        lambda text, tag: text.replace("2.75", f"2.75{tag}"),
        lambda text, tag: text.replace("2.75", f"2.7{tag.replace('0', '1')}warning\n{tag}5"),
    ],
    ids=["rows joined", "header joined", "row in two writes", "another rank in mid-number"],
)
def test_rank_tags_in_mid_line(tag, damage):
    tagged = "".join(tag + line for line in OSU.splitlines(keepends=True))
    (case,) = read(damage(tagged, tag))
    assert case.outcome.value == "passed" and figures(case) == figures(read(OSU)[0])


def test_the_tables_of_several_tools_in_one_log():
    log = OSU + NCCL + IMB + PERFTEST + OSU + FABTESTS_TABLE + MULTINODE
    assert [outcome for _, outcome in verdicts(log)] == ["passed"] * 8


@pytest.mark.parametrize(
    "noise", ["Fetching\n9000 12k 0 --:--\n", "Disk:\n8000 3\n", "5000 interfaces\n", "CPUs:\n4\n"]
)
def test_numbers_in_later_output_are_no_rows(noise):
    table = "# Size  Latency (us)\n1024  1.50\n2048  1.75\n"
    (case,) = read(table + noise, status=0)
    assert case.outcome.value == "passed" and len(case.measurements) == 2


def test_a_server_that_is_killed_later_or_only_prints_its_banner_is_no_failure():
    assert not problem(OSU + "tidying\n" * 5 + "Terminated\n", status=0)
    assert not problem(PERFTEST + "| Test: put latency |\n| Message size: 8 |\n")


@pytest.mark.parametrize("piece", ["sum     -1", "2500   0.10   0.18      0", "0.19    N/A"])
def test_nccl_may_print_in_the_middle_of_a_row(piece):
    info = "gpu-7:31:31 [0] NCCL INFO 2 rings\n"
    (case,) = read(NCCL.replace(piece, piece + info + info))
    assert case.outcome.value == "passed" and figures(case) == figures(read(NCCL)[0])


def test_imb_mt_has_no_last_line():
    log = (
        "#    Intel(R) MPI Benchmarks 2021.11, MT part\n# Benchmarking ReduceMT\n"
        "# #processes = 2 (threads: 1)\n #bytes #repetitions t_avg[usec]\n 16 5 11.05\n"
    )
    assert [case.outcome.value for case in read(log)] == ["passed"]


def test_rccl_with_only_in_place_figures_extra_columns_and_timestamps():
    (case,) = read(RCCL)
    assert case.outcome.value == "passed" and len(case.measurements) == 6
    assert figures(case)["in-place busbw", 2048] == 0.18
    assert "#wrong is 3" in problem(RCCL.replace("0 RING", "3 RING"))
    assert read(RCCL.replace("(us)", "(ms)"))[0].measurements[0].unit == "ms"


def test_nccl_with_figures_for_each_iteration():
    log = (
        "# size count type redop root time algbw busbw #wrong i_min i_max i_p99 i_cv%\n"
        "  8 2 float sum -1 9.50 0.01 0.02 0 9.00 11.00 10.90 4.20\n# Out of bounds values : 0 OK\n"
    )
    last = read(log)[0].measurements[-1]
    assert (last.name, last.value, last.better) == ("out-of-place i_cv%", 4.2, "lower")


@pytest.mark.parametrize(
    "log",
    [
        "# OSU MPI Latency Test\n# Size  Partitions  Latency (us)  Buffer\n8  4  1.50  host\n",
        "# Benchmarking PingPong\n #bytes #repetitions t[usec] memory\n 8 1000 1.50 device\n",
        "bytes iters total time usec/xfer window iface\n8  5  80  0.00s  1.50  64  cuda\n",
    ],
)
def test_a_column_that_is_not_known_may_hold_anything(log):
    (case,) = read(log)
    assert case.outcome.value == "passed"
    assert [(one.size, one.value) for one in case.measurements] == [(8, 1.5)]
