"""perftest's tables, in the layouts of its src/perftest_parameters.h."""

import pytest

from tests.lab.logs import figures, problem, read, verdicts
from tests.lab.samples import FABTESTS_PASSING, IB_BANDWIDTH, IB_LATENCY

RULE = "-" * 87 + "\n"
GBITS = " #bytes     #iterations    BW peak[Gb/sec]    BW average[Gb/sec]   MsgRate[Mpps]"


def table(header, row):
    return f"{RULE}{header}\n{row}\n{RULE}"


def test_bandwidth_at_each_size_with_a_warning_between_rows():
    (case,) = read(IB_BANDWIDTH)
    assert (case.name, case.outcome.value) == ("perftest RDMA_Write Bidirectional BW", "passed")
    assert figures(case)["BW average", 4096] == 11750.75 and len(figures(case)) == 6
    assert {(m.unit, m.better) for m in case.measurements} == {
        ("MiB/s", "higher"),
        ("Mpps", "higher"),
    }


def test_latency_with_percentiles():
    (case,) = read(IB_LATENCY)
    assert case.name == "perftest Send Latency (UD)"
    assert figures(case)["t_typical", 2] == 1.10 and figures(case)["99.9% percentile", 2] == 6.5
    assert {(m.unit, m.better) for m in case.measurements} == {("us", "lower")}


@pytest.mark.parametrize(
    ("header", "row", "expected"),
    [
        (
            f"{GBITS}    CPU_Util[%]",
            " 65536  900100   0.00   94.50\t\t 0.180244\t 12.50",
            [("BW average", 94.5, "Gb/s"), ("MsgRate", 0.180244, "Mpps"), ("CPU_Util", 12.5, "%")],
        ),
        (
            " #bytes        #iterations       t_avg[usec]    tps average    CPU_Util[%]",
            " 2   1200000   1.25   400000.00\t 99.00",
            [("t_avg", 1.25, "us"), ("tps average", 4e5, "transactions/s"), ("CPU_Util", 99, "%")],
        ),
        (
            " #bytes    #sl   #iterations    BW average[MB/sec]   BW Port1[MB/sec]",
            " 64   3   1000   20.50   10.25",
            [("BW average", 20.5, "MB/s"), ("BW Port1", 10.25, "MB/s")],
        ),
    ],
)
def test_columns_come_from_the_header(header, row, expected):
    (case,) = read(table(header, row))
    assert case.outcome.value == "passed"
    assert [(m.name, m.value, m.unit) for m in case.measurements] == expected


def test_report_both_gives_a_case_for_each_side():
    side = table(GBITS, " 64  1000  1.00  0.90  1.757812")
    log = f"{IB_BANDWIDTH}\n Local results: \n{side}\n Remote results: \n{side}"
    assert [name.partition(", ")[2] for name, _ in verdicts(log)] == ["", "local", "remote"]
    assert not problem(log)


def test_a_histogram_repeats_the_header():
    header = IB_LATENCY.splitlines(True)[4]
    log = IB_LATENCY.replace(header, f"{header}#, usec\n1, 1.05\n2, 1.1\n{RULE}{header}")
    assert verdicts(log) == verdicts(IB_LATENCY)


def test_the_server_of_a_read_latency_test_prints_no_table():
    server = f"{RULE}      RDMA_Read Latency Test\n{RULE} remote address: LID 0x06\n{RULE}"
    assert [outcome for _, outcome in verdicts(server + IB_LATENCY)] == ["skipped", "passed"]
    assert "no row" in problem(server.replace("Test\n", "Test\n TX depth : 1\n") + IB_LATENCY)


def test_no_cut_after_the_banner_passes():
    first, last = IB_BANDWIDTH.index(" Dual"), IB_BANDWIDTH.rindex(RULE)
    assert all(problem(FABTESTS_PASSING + IB_BANDWIDTH[:end]) for end in range(first, last, 5))
    assert "cut short" in problem(IB_BANDWIDTH[:last] + IB_LATENCY)


@pytest.mark.parametrize(
    ("log", "reason"),
    [
        (f"{GBITS}\n Completion with error at client\n", "Completion with error"),
        (table(GBITS, " 65536  0  0.00  0.00  0.000000"), "no message"),
        (IB_BANDWIDTH + "Error: BW result is below bw limit\n", "below bw limit"),
        (IB_BANDWIDTH + "VALIDATION: FAILED - 2 error(s)\n", "VALIDATION"),
        ("Couldn't connect to a:18515\nUnable to init the socket connection\n", "socket"),
        (" Did not detect devices \n Unable to find the Infiniband/RoCE device\n", "device"),
    ],
)
def test_failures(log, reason):
    assert reason in problem(FABTESTS_PASSING + log)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (" 2  100  0.00  0.00  0.001200", ""),
        (" 8388608  5  0.03  0.02  0.000000", ""),
        (" 65536  1000  0.00  0.00  0.000000", "no message"),
        (" 65536  1000  0.00  0.00  0.180244", "only one"),
        (" 64  1000  9.00  9.00  0.000000", "only one"),
    ],
)
def test_a_zero_fails_unless_rounding_explains_it(row, reason):
    (case,) = read(table(GBITS, row))
    assert case.outcome.bad == bool(reason) and reason in case.reason


def test_a_latency_of_zero_fails():
    assert "t_typical is zero" in problem(IB_LATENCY.replace("1.10", "0.00"))
