import pytest

from tests.lab.logs import figures, problem, read, verdicts
from tests.lab.samples import FABTESTS_SHORT, FABTESTS_VERBOSE, fabtests_lines, fabtests_totals


def test_the_one_line_form():
    assert verdicts(FABTESTS_SHORT) == [
        ('fi_av_test -g 127.0.0.1 -p "tcp"', "passed"),
        ('fi_dgram -p "tcp"', "skipped"),
        ('fi_rdm_atomic -I 5 -o all -p "tcp"', "skipped"),
        ('fi_msg_bw -I 5 -p "tcp"', "failed"),
        ("fi_ubertest", "passed"),
    ]


def test_the_verbose_form_and_output_that_looks_like_results():
    pingpong, dgram, rdm, ubertest, multinode = cases = read(FABTESTS_VERBOSE)
    assert [c.outcome.value for c in cases] == ["passed", "skipped", "failed", "failed", "passed"]
    assert (dgram.reason, rdm.duration, rdm.started - pingpong.started) == ("Excluded", 7, 2)
    server, client = rdm.outputs
    assert server.excerpt.startswith('- name:   fi_fake -p "tcp"\n  result: Pass\n')
    assert client.command == 'fi_rdm -p "tcp"   -s 127.0.0.1 127.0.0.1'
    assert client.excerpt == "fi_cq_read(): <&> ]]> ret=-5 (Input/output error)"
    assert "Server returns 137, client returns 5" in ubertest.reason
    assert [(o.role, o.excerpt) for o in multinode.outputs[1:]] == [
        ("client 1", "first"),
        ("client 2", "second"),
    ]
    assert figures(pingpong)["latency", 64] == 25.6
    assert figures(pingpong)["bandwidth", 1536] == 51.2


def test_a_fraction_that_touches_a_long_name_is_still_a_failure():
    name = "fi_ubertest " + "x" * 70
    log = fabtests_lines((name, "Fail [12/3200]")) + fabtests_totals(0, 0, 1)
    (case,) = read(log)
    assert (case.name, case.outcome.value) == (name, "failed") and "[12/3200]" in case.reason


def test_an_old_version_without_fi_in_its_names():
    log = FABTESTS_SHORT.replace("fi_av_test", "   av_test".strip() + "   ").replace(
        "/Excluded", ""
    )
    assert len(read(log)) == 5


def test_several_providers_and_repeated_names():
    log = FABTESTS_SHORT + FABTESTS_SHORT.replace("tcp", "udp")
    names = [name for name, _ in verdicts(log)]
    assert len(set(names)) == 10 and names[-1] == "fi_ubertest #2"


def test_output_without_a_final_newline_swallows_no_test():
    log = FABTESTS_VERBOSE.replace("0.03\n", "0.03").replace("(1 ms)\n", "(1 ms)")
    assert verdicts(log) == verdicts(FABTESTS_VERBOSE)
    assert read(log)[2].outputs == read(FABTESTS_VERBOSE)[2].outputs


def test_a_failure_behind_an_address_with_no_totals():
    lines = ['- name:   fi_rdm -I 2 -p "udp"', "  result: Fail", "  time:   4"]
    lines += ["  server_stdout: |", "  client_stdout: |", "    eq_readerr : Success"]
    failure, cut = read("".join(f"198.51.100.4 {line}\n" for line in lines))
    assert (failure.name, failure.outcome.value) == ('fi_rdm -I 2 -p "udp"', "failed")
    assert [o.excerpt for o in failure.outputs] == ["", "eq_readerr : Success"]
    assert cut.outcome.value == "error" and "totals are missing" in cut.reason


def test_nothing_but_notrun_fails_unless_allowed():
    log = fabtests_lines(("fi_a", "Notrun"), ("fi_b", "Notrun")) + fabtests_totals(0, 2, 0)
    assert "nothing passed" in problem(log)
    assert verdicts(log, allow_empty=True) == [("fi_a", "skipped"), ("fi_b", "skipped")]


@pytest.mark.parametrize("second", [FABTESTS_SHORT, ""])
def test_a_run_that_was_cut_short_is_an_error_whatever_follows(second):
    first = FABTESTS_SHORT[: FABTESTS_SHORT.index("fi_msg_bw")]
    assert "cut short" in problem(first + second)


def test_a_log_that_lost_its_start_does_not_match_its_totals():
    log = FABTESTS_VERBOSE[FABTESTS_VERBOSE.index("server finished") :]
    assert "its totals are 2 Pass, 1 Notrun, 2 Fail" in problem(log)
