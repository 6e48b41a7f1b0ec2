"""run-fabtests against stand-in programs, which can be made to end in any way."""

import pytest

from tests.lab.projects import stand_in_fabtests, stand_in_libfabric


def run(ws, *flags, code=0, **sets):
    return ws.run("run-fabtests", "--prefix", stand_in_fabtests(ws, **sets), *flags, code=code)


def sides(server, client):
    return f'case "$*" in *-B*) exit {server} ;; *) exit {client} ;; esac'


def test_not_supported_is_a_skip_only_when_both_sides_say_so_and_strict_is_off(ws):
    sets = {
        "unit": {"ok": "true", "nodata": "exit 61", "nosys": "exit 38"},
        "neg_unit": {"refuses": "exit 61", "accepts": "true"},
        "functional": {"both": sides(61, 61), "one": sides(61, 1), "mixed": sides(61, 38)},
    }
    failures = {"accepts": "failed", "one": "failed", "mixed": "failed"}
    passes = {"ok": "passed", "refuses": "passed"}
    run(ws, code=1, **sets)
    assert ws.outcomes() == failures | passes | dict.fromkeys(
        ["nodata", "nosys", "both"], "skipped"
    )
    run(ws, "--strict", "--out", "strict", code=1, **sets)
    assert {name for name, o in ws.outcomes(out="strict").items() if o != "failed"} == {*passes}


def test_nothing_passing_fails_unless_allowed_and_negative_tests_do_not_count(ws):
    sets = {"unit": {"a": "exit 61"}, "neg_unit": {"b": "exit 61"}}
    assert "nothing passed" in run(ws, code=1, **sets).stdout
    assert 'no test matches "zzz"' in run(ws, "--filter", "zzz", code=1, **sets).stdout
    run(ws, "--suite", "negative", "--out", "negative", **sets)
    run(ws, "--allow-empty", "--no-negative", **sets)
    ws.run("exit-status")


def test_shards_cover_every_test_once_and_an_empty_one_is_fine(ws):
    for worker in range(4):
        run(ws, "--worker", worker, "--nworkers", 4, unit=dict.fromkeys("abc", "true"))
    shares = [[case["name"] for case in suite["cases"]] for suite in ws.suites().values()]
    assert shares == [["a"], ["b"], ["c"], []]


def test_the_providers_excludes_apply_unless_the_user_gives_others(ws):
    ws.write("ofi/share/fabtests/test_configs/tcp/tcp.exclude", "a\n")
    ws.write("ofi/share/fabtests/test_configs/ofi_rxm/ofi_rxm.exclude", "b\n")
    ws.write("mine.exclude", "c\n")

    def skipped(*flags):
        ws.run("new-report")
        run(ws, *flags, unit=dict.fromkeys("abcd", "true"))
        return "".join(name for name, outcome in ws.outcomes().items() if outcome == "skipped")

    assert skipped() == "a"
    assert skipped("--util", "rxm") == "b"
    ws.write("ofi/share/fabtests/test_configs/tcp/io_uring.exclude", "d\n")
    assert skipped("--env", "FI_TCP_IO_URING=1") == "d"
    assert skipped("--exclude", "b,d", "--exclude-file", "mine.exclude") == "bcd"
    assert skipped("--no-default-excludes") == ""


def test_one_failure_hides_no_later_test_unless_asked(ws):
    tests = {"bad": "false", "good": "true"}
    run(ws, "--jobs", "1", code=1, unit=tests)
    assert ws.outcomes()["good"] == "passed"
    run(ws, "--jobs", "1", "--fail-fast", code=1, unit=tests)
    assert ws.cases()["good"]["reason"] == "not run: --fail-fast"


def test_known_failures(ws):
    entry = '[[known_failures]]\ntest = "{}"\nreason = "bug"\nprovider = "tcp"\ntimeout = "0.5s"\n'
    ws.write("fabci.toml", entry.format("hang*") + entry.format("fixed"))
    result = run(ws, unit={"hangs": "sleep 600", "fixed": "true"})
    assert ws.outcomes() == {"hangs": "skipped", "fixed": "passed"}
    assert "hangs: known failure: bug (timed out after 0.5 s" in result.stdout
    assert "fixed: passed, but is listed as a known failure" in result.stdout
    run(ws, "--provider", "udp", code=1, unit={"hangs": "false", "fixed": "true"})


def test_runs_that_differ_in_environment_keep_separate_results_and_logs(ws):
    for value in ("1", "2"):
        run(ws, "--env", f"FI_X={value}", unit={"show": 'echo "$FI_X"; touch litter'})
    logs = [ws.log(suite["cases"][0]["outputs"][0]) for suite in ws.suites().values()]
    assert logs == ["1\n", "2\n"]
    assert not list(ws.path.rglob("litter"))


@pytest.mark.parametrize(
    ("flags", "server", "client"),
    [
        ([], "-p tcp -s 127.0.0.1 -B {port}", "-p tcp -s 127.0.0.1 -P {port} 127.0.0.1"),
        (["--oob"], "-p tcp -E={port}", "-p tcp -E={port} 127.0.0.1"),
        (["--provider", "udp-rxd"], "-p udp;ofi_rxd -s", "-p udp;ofi_rxd -s"),
        (
            ["--server-interface", "s-ib0", "--client-interface", "c-ib0"],
            "-s s-ib0 -B",
            "-s c-ib0 -P {port} s-ib0",
        ),
        (["--memory", "h2d"], "tcp -D cuda -s", "tcp -H -s"),
        (["--memory", "d2d", "--device", "ze"], "tcp -D ze -s", "tcp -D ze -s"),
        (["--memory", "xd2d"], "tcp -D cuda -i 1 -s", "tcp -D cuda -s"),
        (["--server-args", "-a 1", "--client-args", "-b 2"], "tcp -a 1 -s", "tcp -b 2 -s"),
    ],
)
def test_the_arguments_of_a_pair(ws, flags, server, client):
    shown = run(ws, "--dry-run", *flags, functional={"fi_x": ""}).stdout.replace("'", "")
    first, second = (line for line in shown.splitlines() if "/fi_x " in line)
    assert server in first and client in second


def test_a_provider_specific_set(ws):
    shown = run(
        ws, "--provider", "efa", "--suite", "provider", "--dry-run", prov_efa={"fi_rnr": ""}
    )
    assert "/fi_rnr -p efa '-E=" in shown.stdout


def test_bad_usage_loses_no_earlier_result(ws):
    run(ws, unit={"a": "true"})
    for flags in (
        ["--suite", "quik"],
        ["--exclude-file", "none"],
        ["--filter", "("],
        ["--prefix", "."],
    ):
        run(ws, *flags, code=2, unit={"a": "true"})
    assert ws.outcomes() == {"a": "passed"}


def test_the_build_of_an_earlier_task_is_the_one_tested_and_is_never_stale(ws):
    source = stand_in_libfabric(ws)
    ws.run("build", "--source", source, "--mode", "dbg")
    ws.run("run-fabtests")
    assert list(ws.suites()) == ["build(libfabric-gcc-dbg)", "fabtests(gcc-dbg-tcp)"]
    (source / "configure").write_text("#!/bin/sh\nexit 1")
    ws.run("run-fabtests", code=1)
    assert ws.outcomes("fabtests") == {"(suite)": "error"}


def test_a_passing_build_does_not_stand_in_for_tests_that_were_skipped(ws):
    ws.run("build", "--source", stand_in_libfabric(ws))
    ws.run("run-fabtests", "--provider", "lpp", "--missing", "skip")
    ws.run("exit-status", code=1)


def test_a_failed_build_is_never_a_known_failure(ws):
    ws.write("fabci.toml", '[[known_failures]]\ntest = "*"\nreason = "anything"')
    ws.run("build", "--source", stand_in_libfabric(ws), "--enable", "sm2", code=1)
    assert ws.outcomes() == {"build": "failed"}


def test_two_prefixes_with_one_name_keep_separate_results(ws):
    for parent, code in (("a", 1), ("b", 0)):
        prefix = stand_in_fabtests(ws, f"{parent}/install", unit={"t": f"exit {code}"})
        ws.run("run-fabtests", "--prefix", prefix, code=code)
    ws.run("exit-status", code=1)


def test_a_prefix_does_not_silently_beat_build_flags(ws):
    assert "--mode asks for a build" in run(ws, "--mode", "dbg", code=2, unit={"a": "true"}).stderr


UNSUPPORTED_PAIRS = {
    "unit": {"av": "true", "cq": "true"},
    "functional": {"rdm": sides(38, 38), "msg": sides(38, 38), "dgram": sides(61, 61)},
}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "(2 of 3: not supported (ENOSYS)). --allow-empty"),
        (["--client-args=-D cuda"], "built without CUDA"),
        (["--provider", "psm3"], "with --interface"),
    ],
)
def test_unit_tests_do_not_stand_in_for_pairs(ws, flags, cause):
    run(ws, *flags, code=1, **UNSUPPORTED_PAIRS)
    assert ws.outcomes()["av"] == "passed" and cause in ws.cases()["(suite)"]["reason"]


@pytest.mark.parametrize(
    "flags", [["--allow-empty"], ["--suite", "unit"], ["--exclude", "rdm,msg,dgram"]]
)
def test_pairs_that_are_not_wanted_need_not_pass(ws, flags):
    run(ws, *flags, **UNSUPPORTED_PAIRS)
    assert ws.outcomes()["av"] == "passed" and "(suite)" not in ws.cases()


def test_a_known_failure_is_no_pair_that_passed(ws):
    ws.write("fabci.toml", '[[known_failures]]\ntest = "rdm"\nreason = "bug 1"\n')
    said = run(ws, code=1, unit={"av": "true"}, functional={"rdm": sides(1, 1)}).stdout
    assert "1 of 1: a known failure" in said


def test_a_shard_leaves_the_question_of_pairs_to_the_merged_report(ws):
    run(ws, "--worker", 0, "--nworkers", 2, **UNSUPPORTED_PAIRS)
    (suite,) = ws.suites().values()
    assert suite["may_be_empty"] and "ENOSYS" in suite["unproved"]
