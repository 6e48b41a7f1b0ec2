import signal

import pytest

from tests.lab.commits import Libfabric, Miniature, benchmark
from tests.lab.workspace import eventually


@pytest.fixture
def repo(ws):
    return Miniature(ws)


def ab(ws, base, *more, rounds=4, **options):
    return ws.run("ab", "--base", base, "--rounds", rounds, *more, **options)


def verdicts(case):
    return {(one["name"], one["size"]): one["verdict"] for one in case["shifts"]}


def test_a_slower_working_tree_fails_at_the_size_that_is_slower(ws, repo):
    note = 'echo "{} ${{0##*/}}" >> "$TMPDIR/order"\n'
    base = repo.commit(note.format("A") + benchmark())
    repo.behave(note.format("B") + benchmark(large=1300))
    before = repo.state()
    result = ab(ws, base, code=1)
    assert ws.outcomes() == {"fi_probe": "failed", "fi_twin": "failed"}
    case = ws.cases()["fi_probe"]
    assert verdicts(case) == {
        (name, size): verdict
        for name in ("latency", "bandwidth", "message rate")
        for size, verdict in ((64, "same"), (4096, "worse"))
    }
    (shift,) = (one for one in case["shifts"] if (one["name"], one["size"]) == ("latency", 4096))
    assert len(shift["before"]) == len(shift["after"]) == 4
    assert 0.1 < shift["low"] < 0.3 < shift["high"] < 0.5
    assert "latency at 4 KiB" in result.stdout and "--test fi_probe" in case["reproduce"]
    order = [line.split() for line in (ws.tmp / "order").read_text().splitlines()]
    assert "".join(side for side, test in order if test == "fi_probe") == "AB" + "ABBA" * 2
    assert repo.builds == 2 and repo.state() == before
    (suite,) = ws.suites().values()
    assert (suite["kind"], suite["properties"]["before"]) == ("comparison", base[:12])
    assert not (ws.state / "history.sqlite").exists()


@pytest.mark.slow
def test_only_a_change_for_the_worse_beyond_the_tolerance_fails(ws, repo):
    base, head = repo.commit(benchmark()), repo.commit(benchmark(small=120, large=500))
    result = ab(ws, base, "--head", head, "--test", "fi_probe", "--tolerance", "30%")
    assert verdicts(ws.only_case())["latency", 4096] == "better"
    assert "3 better, 3 the same" in result.stdout
    ws.run("exit-status")


def test_only_the_comparison_reaches_the_ci_system(ws, repo):
    page = ws.write("step-summary.md", "")
    env = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(page)}
    task = ["--task", "run-loopback-app --command {prefix}/bin/fi_probe"]
    result = ab(ws, repo.commit("false"), *task, env=env, code=1)
    assert page.read_text().count("<!-- fabci") == result.stdout.count("::error") == 1


def test_not_enough_data_is_no_pass(ws, repo):
    base = repo.commit(benchmark())
    repo.commit()
    ws.run("run-loopback-app", "--command", "true")
    assert "Raise --rounds" in ab(ws, base, "--test", "fi_probe", rounds=1, code=1).stdout
    case = ws.cases()["fi_probe"]
    assert case["outcome"] == "skipped" and "not enough data" in case["reason"]
    ws.run("exit-status", code=1)


def test_a_large_slowdown_that_is_undecided_is_no_pass(ws, repo):
    base = repo.commit(benchmark(noise=0))
    repo.behave(benchmark(large="(1130 + 40 * ROLLS)", noise=0).replace("seed=", "ROLLS="))
    ab(ws, base, "--test", "fi_probe", "--measurement", "latency", rounds=2, code=1)
    case = ws.cases()["fi_probe"]
    assert verdicts(case) == {("latency", 64): "same", ("latency", 4096): "unknown"}
    assert case["outcome"] == "skipped" and case["reason"].startswith("latency at 4 KiB")


def test_an_undecided_last_digit_is_no_slowdown(ws, repo):
    base = repo.commit(benchmark(small=0.034, noise=0))
    repo.behave(benchmark(small=0.036, noise=0))
    ab(ws, base, "--test", "fi_probe", "--measurement", "latency", rounds=2)
    assert verdicts(ws.only_case()) == {("latency", 64): "unknown", ("latency", 4096): "same"}


@pytest.mark.parametrize(
    ("behaviour", "reason"),
    [
        (f"[ $ROLLS -lt 4 ] || exit 3; {benchmark()}", "head: test ended with"),
        ("exit 61", "head: skipped:"),
        ("true", "head: it measured nothing"),
        (f"{benchmark()} | head -1", "head: it did not measure bandwidth at 4096 bytes and 2 more"),
    ],
    ids=["failure", "skip", "silence", "lost size"],
)
def test_a_run_that_fails_or_measures_less_is_an_error(ws, repo, behaviour, reason):
    base = repo.commit(benchmark())
    repo.behave(behaviour)
    ab(ws, base, "--filter", "probe", code=1)
    case = ws.only_case()
    assert case["outcome"] == "error" and case["reason"].startswith(reason)


@pytest.mark.slow
def test_a_benchmark_that_only_the_head_runs_is_a_skip(ws, repo):
    base = repo.commit(f'[ "${{0##*/}}" = fi_probe ] || exit 61; {benchmark()}')
    repo.behave(benchmark())
    ab(ws, base)
    assert ws.outcomes() == {"fi_probe": "passed", "fi_twin": "skipped"}


@pytest.mark.slow
def test_bad_input_is_named(ws, repo):
    base = repo.commit(benchmark())
    assert 'mean "fi_twin"?' in ab(ws, base, "--test", "fi_twim", code=2).stderr
    assert 'no test matches "zz"' in ab(ws, base, "--filter", "zz", code=2).stderr
    assert 'mean "latency"?' in ab(ws, base, "--measurement", "latenzy", code=2).stderr
    assert "do not go together" in ab(ws, base, "--test", "a", "--filter", "b", code=2).stderr
    assert "--head is required" in ab(ws, base, env={"FABCI_REF": "main"}, code=2).stderr
    head = repo.commit(builds=False)
    assert ab(ws, base, "--head", head, "--dry-run").stdout.count("run-fabtests --jobs 1") == 2
    assert f"--head {head[:12]}: does not build" in ab(ws, base, "--head", head, code=1).stdout
    assert "Error 1" in ws.log(ws.cases()[f"head: {head[:12]} Change 2"]["outputs"][0])


def test_a_working_tree_that_is_edited_meanwhile_is_refused(ws, repo):
    base = repo.commit(benchmark())
    repo.behave(f"echo >> {repo.path}/notes; {benchmark()}")
    assert "changed between two runs" in ab(ws, base, "--test", "fi_probe", code=1).stdout


@pytest.mark.slow
def test_the_tables_of_a_users_command_are_read(ws, repo):
    base = repo.commit(benchmark())
    repo.behave(benchmark(small=200))
    task = ["--task", "run-loopback-app --command {prefix}/bin/fi_probe"]
    ab(ws, base, *task, "--measurement", "latency", code=1)
    assert verdicts(ws.only_case()) == {("latency", 64): "worse", ("latency", 4096): "same"}


@pytest.mark.slow
def test_every_test_has_a_duration(ws, repo):
    base = repo.commit()
    ab(ws, base, "--test", "fi_plain", "--measurement", "duration", rounds=1, code=1)
    (shift,) = ws.cases()["fi_plain"]["shifts"]
    assert (shift["name"], shift["unit"], len(shift["after"])) == ("duration", "s", 1)


def test_a_signal_keeps_the_rounds_so_far(ws, repo):
    hang = '[ $ROLLS -lt 7 ] || { touch "$TMPDIR/napping"; sleep 600; }'
    process = ws.start("ab", "--base", repo.commit(f"{hang}; {benchmark()}"), "--test", "fi_probe")
    eventually((ws.tmp / "napping").exists)
    process.send_signal(signal.SIGINT)
    ws.finish(process, 128 + signal.SIGINT)
    assert {len(one["after"]) for one in ws.cases()["fi_probe"]["shifts"]} == {2}
    ws.run("exit-status", code=1)


@pytest.mark.slow
def test_in_real_libfabric(ws):
    real = Libfabric(ws)
    task = "run-fabtests --server-args '-S 64 -I 2000' --client-args '-S 64 -I 2000'"
    common = ["--source", real.path, *real.QUICK_BUILD, "--task", task]
    common += ["--test", "fi_msg_pingpong -I 5"]
    print(ab(ws, real.commits[0], "--head", "delay", *common, rounds=20, code=1).text)
    assert verdicts(ws.only_case())["latency", 64] == "worse"
    # A busy machine may leave it undecided, which is no alarm.
    print(ab(ws, real.commits[0], "--head", real.commits[1], *common, rounds=40, code=None).text)
    case = ws.cases()["fi_msg_pingpong -I 5"]
    assert case["shifts"] and "worse" not in verdicts(case).values()
