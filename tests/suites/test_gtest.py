"""run-gtest on a real googletest program."""

import json
import signal
from collections import Counter
from pathlib import Path

import pytest

from tests.lab.workspace import eventually, require


@pytest.fixture
def gtest(ws, binary):
    def run(tests, *flags, code=0, **env):
        (ws.path / "journal").write_text("")
        env |= {"TESTS": tests, "JOURNAL": str(ws.path / "journal")}
        return ws.run("run-gtest", "--binary", binary, *flags, env=env, code=code)

    return run


def started(ws):
    """Names and processes, in order."""
    lines = (ws.path / "journal").read_text().splitlines()
    return [tuple(line.split()[1:]) for line in lines if line.startswith("start")]


def numbered(count, kind="pass"):
    return " ".join(f"S{n % 3}.{kind}{n}" for n in range(count))


def test_outcomes_and_output_that_looks_like_results(ws, gtest):
    tests = "A.pass A.fail A.skip A.DISABLED_x B.mimic B.mimic_fail B.death B.orphan B.with-dash"
    result = gtest(tests, "--jobs", "1", code=1, GTEST_REPEAT="2", GTEST_TOTAL_SHARDS="9")
    outcomes = ws.outcomes()
    assert [name for name in outcomes if outcomes[name] == "failed"] == ["A.fail", "B.mimic_fail"]
    assert Counter(outcomes.values()) == {"passed": 5, "failed": 2, "skipped": 2}
    assert len(started(ws)) == 8 and len({pid for _, pid in started(ws)}) == 1
    assert "as told" in result.stdout and "--filter A.fail" in ws.cases()["A.fail"]["reproduce"]
    assert not list(ws.path.glob("core*"))
    assert "GTEST_REPEAT is ignored" in result.stderr and "Use --nworkers" in result.stderr


@pytest.mark.parametrize("why", ["no device", pytest.param("", marks=pytest.mark.slow)])
def test_a_skip_in_the_global_set_up_skips_every_test(ws, gtest, why):
    gtest("A.a B.b", "--jobs", "1", "--allow-empty", NO_WORLD=why)
    reason = f"skipped in the global set-up: {why}".removesuffix(": ")
    assert [(one["outcome"], one["reason"]) for one in ws.cases().values()] == [
        ("skipped", reason)
    ] * 2
    (log,) = ws.path.glob("fabci-out/logs/*/batch-1.log")
    ws.run("junit-xml", "--log", log, "--out", "converted", code=1)
    assert ws.outcomes(out="converted")["(2 tests skipped)"] == "skipped"
    assert "tear-down" in gtest("A.a", "--allow-empty", code=1, NO_WORLD=why, BAD_WORLD="1").stdout


def test_a_crash_a_hang_and_an_exit_are_charged_to_their_own_tests(ws, gtest):
    gtest("A.pass1 A.crash A.pass2 A.hang A.exit0 A.pass3", "--jobs", "1", "--timeout", "3", code=1)
    cases = ws.cases()
    assert [name for name, case in cases.items() if case["outcome"] == "passed"] == [
        "A.pass1",
        "A.pass2",
        "A.pass3",
    ]
    assert len(cases) == len(started(ws)) == 6
    assert "SIGSEGV" in cases["A.crash"]["reason"] and "exit 0" in cases["A.exit0"]["reason"]
    assert cases["A.hang"]["reason"] == "timed out after 3 s"
    assert "spin_for_ever" in cases["A.hang"]["outputs"][0]["backtrace"]
    if not Path("/proc/sys/kernel/core_pattern").read_text().startswith("|"):
        assert "touch_null" in cases["A.crash"]["outputs"][0]["backtrace"]


def test_a_crash_carries_its_last_words_and_no_count_of_tests_that_run_later(ws):
    program = """#!/bin/sh
case "$*" in *list_tests*) printf 'A.\\n  a\\n  b\\n'; exit ;; esac
echo '[==========] Running 2 tests from 1 test suite.'
case "$*" in *A.a*) echo '[ RUN      ] A.a' ;; *) echo '[ RUN      ] A.b' ;; esac
echo 'Fatal: no memory'; exit 3
"""
    ws.run("run-gtest", "--binary", ws.write("tests", program, 0o755), "--jobs", "1", code=1)
    reasons = [case["reason"] for case in ws.cases().values()]
    assert reasons == ["crashed: the process ended with exit 3: Fatal: no memory"] * 2


def test_the_limit_is_per_test_not_per_batch(gtest):
    assert "14 passed" in gtest(numbered(14, "slow"), "--jobs", "1", "--timeout", "3").stdout


@pytest.mark.parametrize(
    ("tests", "env", "errors", "reason"),
    [
        ("A.pass A.atexit", {}, 1, "exit 3 outside any test"),
        ("A.pass BadSetUp.a BadSetUp.b C.pass", {}, 2, "while setting up BadSetUp"),
        ("A.a A.b B.c", {"DIE_EARLY": "1"}, 3, "before any test"),
    ],
)
def test_a_process_that_fails_outside_its_tests(ws, gtest, tests, env, errors, reason):
    gtest(tests, "--jobs", "1", code=1, **env)
    bad = [case for case in ws.cases().values() if case["outcome"] != "passed"]
    assert len(bad) == errors and all(reason in case["reason"] for case in bad)
    assert set(tests.split()) <= ws.cases().keys()


def test_a_known_failure_hides_nothing_else_behind_its_exit_code(ws, gtest):
    ws.write("fabci.toml", '[[known_failures]]\ntest = "A.fail"\nreason = "old"\n')
    gtest("A.pass A.fail", "--jobs", "1")
    assert "tear-down" in gtest("A.pass A.fail", "--jobs", "1", code=1, BAD_WORLD="1").stdout


def test_nothing_to_run_is_no_pass(ws, gtest):
    assert 'no test matches "B.*"' in gtest("A.pass", "--filter", "B.*", code=1).stdout
    assert "every test was skipped" in gtest("A.skip", code=1).stdout
    gtest("A.skip", "--allow-empty")
    assert "lists no test" in ws.run("run-gtest", "--binary", "true", code=1).stdout
    assert "listing the tests" in ws.run("run-gtest", "--binary", "false", code=1).stdout
    assert "not an executable" in ws.run("run-gtest", "--binary", "tasks.py", code=2).stderr
    assert "is for UCX" in gtest("A.a", "--only", "a", code=2).stderr
    assert "cannot pass on" in gtest("A.a", "--args=--gtest_repeat=2", code=2).stderr


def test_a_filter_selects(ws, gtest):
    gtest("A.x A.y B.x", "--filter", "*.x-B.*")
    assert list(ws.outcomes()) == ["A.x"]


@pytest.mark.slow
def test_twelve_thousand_tests_with_long_names(ws, gtest):
    gtest("", MANY="12000")
    assert Counter(ws.outcomes().values()) == {"passed": 12000}
    assert len(list(ws.path.glob("fabci-out/logs/*/batch-*.log"))) < 60


def test_earlier_durations_give_a_long_test_a_worker_of_its_own(ws, gtest):
    tests = numbered(30) + " Z.slow"
    for _ in range(2):
        gtest(tests, "--jobs", "2")
    processes = Counter(pid for _, pid in started(ws))
    assert len(processes) == 2 and processes[dict(started(ws))["Z.slow"]] == 1


def test_a_test_that_must_run_alone_does(ws, gtest):
    gtest("A.slow1 A.slow2 B.slow3 B.slow4 A.slow5", "--jobs", "4", "--alone", "B.*")
    events = [line.split()[:2] for line in (ws.path / "journal").read_text().splitlines()]
    assert events[-4:] == [[what, f"B.slow{n}"] for n in (3, 4) for what in ("start", "end")]


def test_a_recorded_seed_repeats_the_order(ws, gtest):
    def order(*flags):
        gtest(numbered(30), "--jobs", "1", *flags)
        return [name for name, _ in started(ws)]

    first = order("--shuffle")
    (suite,) = ws.suites().values()
    assert order("--seed", suite["properties"]["seed"]) == first != order()


@pytest.mark.parametrize("balanced", [False, True])
def test_each_test_runs_on_one_worker_whatever_their_histories(ws, gtest, balanced):
    tests = numbered(20) + " Z.slow"
    gtest(tests)
    ws.run("shard.write-durations", "d.json")
    flags = ["--nworkers", "3", *(["--durations", "d.json"] if balanced else [])]
    shares = []
    for worker in range(3):
        state = {"FABCI_STATE": str(ws.tmp / "fresh")} if worker else {}
        gtest(tests, "--worker", worker, *flags, **state)
        shares.append([name for name, _ in started(ws)])
    assert sorted(name for share in shares for name in share) == sorted(tests.split())
    assert sorted(map(len, shares)) == ([1, 10, 10] if balanced else [7, 7, 7])
    assert json.loads((ws.path / "d.json").read_text())["version"] == 1


def test_valgrind_charges_an_error_to_its_test_and_fails_on_a_leak(ws, gtest):
    require("valgrind")
    gtest("A.pass A.overrun", "--valgrind", "--jobs", "1", code=1)
    assert ws.outcomes() == {"A.pass": "passed", "A.overrun": "failed"}
    assert ws.cases()["A.overrun"]["reason"] == "valgrind: Invalid write of size 1"
    assert "leaks" in gtest("A.leak", "--valgrind", code=1).stdout


def test_fail_fast_accounts_for_the_rest(ws, gtest):
    gtest("A.fail A.slow1 A.slow2 A.slow3", "--jobs", "1", "--fail-fast", code=1)
    assert Counter(ws.outcomes().values()) == {"failed": 1, "skipped": 3}


def test_a_signal_keeps_the_finished_tests(ws, binary):
    env = {"TESTS": "A.pass A.hang"}
    process = ws.start("run-gtest", "--binary", binary, "--jobs", "1", env=env)
    eventually(lambda: (ws.path / "fabci-out/results.json").exists() and "A.pass" in ws.cases())
    process.send_signal(signal.SIGINT)
    ws.finish(process, code=130)
    assert ws.outcomes() == {"A.pass": "passed", "(suite)": "error"}


def wrapped(ws, binary, before="", flags=""):
    return ws.write("wrapper", f'#!/bin/sh\n{before}\nexec "{binary}" "$@" {flags}\n', 0o755)


def test_a_remembered_listing_is_only_a_guess(ws, binary):
    slow = wrapped(ws, binary, 'case "$*" in *list_tests*-C.*) echo >>listings; sleep 0.1; esac')

    def run(tests, code=0):
        """Return the tests that were started, and whether they were listed."""
        journal, listings = ws.write("journal", ""), ws.write("listings", "")
        task = ["run-gtest", "--binary", slow, "--jobs", "2", "--filter", "*-C.*"]
        ws.run("new-report", *task, env={"TESTS": tests, "JOURNAL": str(journal)}, code=code)
        assert set(ws.cases()) == set(tests.split()) - {"C.c"}
        return " ".join(sorted(name for name, _ in started(ws))), bool(listings.read_text())

    assert run("A.a A.b B.a B.DISABLED_b C.c") == ("A.a A.b B.a", True)
    assert run("A.a A.b B.a B.DISABLED_b C.c") == ("A.a A.b B.a", False)
    assert run("A.a A.fail B.a C.c", code=1) == ("A.a A.fail B.a", True)
    assert run("A.crash A.new A.a A.fail B.a", code=1) == ("A.a A.crash A.fail A.new B.a", True)


def test_output_that_runs_into_the_listing_hides_no_test(ws, binary):
    banner, env = "printf 'init devices... '", {"TESTS": "A.fail B.pass B.grün"}
    ws.run("run-gtest", "--binary", wrapped(ws, binary, banner), env=env, code=1)
    assert ws.outcomes() == {"A.fail": "failed", "B.pass": "passed", "B.grün": "passed"}
    without_json = wrapped(ws, binary, banner, "--gtest_output= | grep -v INFO")
    said = ws.run("run-gtest", "--binary", without_json, "--allow-empty", env=env, code=1).stdout
    assert "cannot tell which tests" in said and "init devices... A." in said


def test_googletests_own_fail_fast_skips_no_test(ws, gtest, binary):
    ws.write("fabci.toml", '[[known_failures]]\ntest = "A.fail"\nreason = "old"\n')
    tests = "A.fail A.pass B.fail B.skip"
    assert "Use --fail-fast" in gtest(tests, "--args=--gtest_fail_fast", code=2).stderr
    hidden = wrapped(ws, binary, flags="--gtest_fail_fast")
    ws.run("run-gtest", "--binary", hidden, "--jobs", "1", env={"TESTS": tests}, code=1)
    outcomes = ws.outcomes()
    assert [outcomes[name] for name in tests.split()] == ["skipped", "passed", "failed", "skipped"]


def test_variables_neither_narrow_the_run_nor_go_unheeded(ws, gtest):
    env = {"TESTBRIDGE_TEST_ONLY": "A.*", "GTEST_ALSO_RUN_DISABLED_TESTS": "1"}
    env |= {"GTEST_COLOR": "yes", "GTEST_PRINT_TIME": "0"}
    gtest("A.pass B.fail B.DISABLED_pass", code=1, **env)
    assert ws.outcomes() == {"A.pass": "passed", "B.fail": "failed", "B.DISABLED_pass": "passed"}


def test_programs_of_one_name_and_variant_keep_their_own_results(ws, binary):
    def run(directory, tests, code):
        script = f'#!/bin/sh\nTESTS={tests} exec "{binary}" "$@"\n'
        program = ws.write(f"{directory}/tests", script, 0o755)
        ws.run("run-gtest", "--binary", program, "--variant", "v", code=code)
        return {name: suite["cases"][0]["name"] for name, suite in ws.suites().items()}

    run("one", "A.fail", 1)
    both = run("two", "A.pass", 0)
    assert both["gtest(tests-v)"] == "A.fail" and len(both) == 2
    assert run("two", "A.pass", 0) == both
