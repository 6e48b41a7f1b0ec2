"""A report passes only if all that was planned has a result, and a test has passed."""

import json
import shutil

import pytest

from tests.lab.pipelines import job, toml
from tests.lab.projects import stand_in_fabtests, stand_in_libfabric
from tests.lab.verdicts import is_green
from tests.lab.workspace import BIN

APP = ("run-loopback-app", "--command", "true")
BUILD_1, BUILD_2 = ({"BUILD_NUMBER": number, "JOB_NAME": "j"} for number in "12")


@pytest.fixture
def shard(ws):
    """The words of a task for one of three workers, which have six unit tests among them."""
    stand_in_fabtests(ws, unit=dict.fromkeys("abcdef", 'exit "${STATUS:-0}"'))
    return lambda worker: f"run-fabtests --prefix ofi --worker {worker} --nworkers 3"


def shard_problem(ws):
    (case,) = ws.cases("shards").values()
    return case["reason"]


def test_a_workers_own_report_passes_and_two_of_three_do_not(ws, shard):
    ws.run(*shard(0).split())
    assert is_green(ws)
    ws.run(*shard(2).split())
    assert not is_green(ws) and "no results of worker 1" in shard_problem(ws)
    ws.run(*shard(1).split())
    assert is_green(ws) and len(ws.cases()) == 6


def test_a_pipeline_needs_every_shard_unless_its_jobs_were_chosen(ws, shard):
    ws.write("fabci.toml", toml(job("t", task=shard("{w}"), matrix={"w": ["0"]}), job("more")))
    assert ws.run("run-pipeline", code=1).stdout.splitlines()[-1].startswith("FAILED")
    assert not is_green(ws) and "worker 1, 2" in shard_problem(ws)
    ws.run("run-pipeline", "--job", "*", code=1)
    ws.run("run-pipeline", "--job", "t*")
    assert is_green(ws)


@pytest.mark.parametrize("other", ["--filter '^[a-e]'", "--durations slow.json"])
def test_shards_that_dealt_different_tests_fail_together(ws, shard, other):
    ws.write("slow.json", '{"a": 1, "f": 100}')
    jobs = [job("0", task=shard(0)), job("1", task=shard(1)), job("2", task=f"{shard(2)} {other}")]
    ws.write("fabci.toml", toml(*jobs))
    ws.run("run-pipeline", code=1)
    assert not is_green(ws) and "listed different tests" in shard_problem(ws)


def test_shards_that_all_skipped_fail_even_beside_another_pass(ws, shard):
    ws.run(*APP)
    for worker in range(3):
        ws.run(*shard(worker).split(), env={"STATUS": "61"})
    assert not is_green(ws) and "nothing passed in any shard" in shard_problem(ws)


def test_workers_junit_files_merge_only_when_all_are_there(ws, shard):
    for worker in range(3):
        ws.run(*shard(worker).split(), "--out", f"w{worker}")
    logs = [f"--log=w{worker}/junit.xml" for worker in range(3)]
    assert "worker 1, 2" in ws.run("junit-xml", logs[0], code=1).stdout
    assert "worker 2" in ws.run("junit-xml", *logs[:2], code=1).stdout
    ws.run("junit-xml", *logs)
    assert is_green(ws)


@pytest.mark.parametrize(
    ("inner", "reason"),
    [
        ("new-report", "no test in its report passed"),
        ("junit-xml --log skipped.tap", "its report has 1 not passed"),
        ("junit-xml --log absent.tap", "its report has 1 not passed"),
        ("run-loopback-app --command true run-gtest --binary absent", "has 1 not passed"),
    ],
)
def test_a_jobs_report_that_is_no_pass_fails_the_job_whatever_its_exit_code(ws, inner, reason):
    ws.write("skipped.tap", "1..1\nok 1 # SKIP no device\n")
    ws.write("fabci.toml", toml(job("j", f"{BIN / 'fabci'} {inner} || true"), job("other")))
    ws.run("run-pipeline", code=1)
    assert not is_green(ws) and reason in ws.cases("pipeline")["j"]["reason"]


def test_jobs_count_as_passes_only_where_no_test_was_planned(ws):
    ws.write("fabci.toml", toml(job("plain")))
    ws.run("run-pipeline")
    assert is_green(ws)
    skipped = job("cell", task="run-fabtests --compiler gcc-0 --missing skip")
    ws.write("fabci.toml", toml(job("plain"), skipped))
    assert "NO TEST PASSED: 1 test skipped" in ws.run("run-pipeline", code=1).stdout
    assert not is_green(ws)
    ws.write("fabci.toml", toml(job("test", task=" ".join(APP)), skipped))
    ws.run("run-pipeline")
    assert is_green(ws)


def test_a_task_that_passed_nothing_is_not_hidden_by_anothers_pass(ws):
    ws.write("fabci.toml", '[[known_failures]]\ntest = "a"\nreason = "bug 1"')
    known = ("run-loopback-app", "--name", "a", "--command", "test -e fixed")
    assert "NO TEST PASSED" in ws.run(*known, code=1).stdout
    ws.run(*APP)
    assert not is_green(ws)
    ws.write("fixed", "")
    ws.run(*known)
    assert is_green(ws)


@pytest.mark.parametrize("jobs", [1, 2])
def test_nox_fails_when_all_of_its_cells_were_skipped(ws, jobs):
    ws.write("fabci.toml", '[matrix]\ncompilers = "gcc-0"\nmodes = "reg"\nproviders = "tcp,udp"')
    done = ws.run("-j", jobs, program="nox", fork=False, code=1)
    assert "no test passed in any of the selected sessions" in done.text
    assert not is_green(ws)


@pytest.mark.parametrize("jobs", [1, 2])
def test_cells_that_nox_never_reached_are_in_the_plan(ws, jobs):
    ws.write("fabci.toml", '[matrix]\ncompilers = "gcc"\nmodes = "reg"')
    ws.env |= {"FABCI_SOURCE": str(stand_in_libfabric(ws))}
    ws.run("-x", "-j", jobs, program="nox", fork=False, env={"BROKEN": "tcp"}, code=1)
    cells = [task["call"]["flags"]["provider"] for task in ws.report()["plan"]["tasks"]]
    assert sorted(cells) == ["shm", "tcp", "udp"]
    ws.run("rerun-failed")
    assert is_green(ws) and len(ws.suites()) == 4


@pytest.mark.parametrize(
    "words", [("run-gtest", "--binary", "./tests"), ("junit-xml", "--log", "tests")]
)
def test_a_missing_binary_or_log_is_an_error_that_other_passes_do_not_clear(ws, words):
    ws.run(*words, code=2)
    ws.run(*APP, "junit-xml", "--log", ws.write("other.tap", "1..1\nok 1\n"))
    assert not is_green(ws)
    assert "tests" in ws.cases(f"task({words[0]}")["(suite)"]["reason"]


def test_a_missing_log_is_cleared_by_converting_it(ws):
    ws.run("junit-xml", "--log", "late.tap", code=2)
    ws.run("junit-xml", "--log", ws.write("late.tap", "1..1\nok 1\n").name)
    assert is_green(ws)


REFUSED = [
    (("run-loopback-app", "--command", "true", "--timeout", "soon"), ""),
    (("run-loopback-app", "--comand", "true"), ""),
    (("run-loopback-ap",), ""),
    (("summarize", "--format", "pdf"), ""),
    (("run-loopback-app", "--command", "false"), "retries = 'many'"),
]


@pytest.mark.parametrize(("words", "settings"), REFUSED)
@pytest.mark.parametrize("build", [BUILD_1, BUILD_2])
def test_a_refusal_in_a_ci_build_is_an_error_in_its_report(ws, words, settings, build):
    ws.run(*APP, env=BUILD_1)
    file = ws.write("fabci.toml", settings)
    ws.run(*words, env=build, code=2)
    file.unlink()
    assert not is_green(ws, env=build)
    ws.run("run-loopback-app", "--command", "echo", env=build)
    assert not is_green(ws, env=build)


@pytest.mark.parametrize(("words", "settings"), REFUSED)
def test_a_refusal_at_a_terminal_changes_nothing(ws, words, settings):
    file = ws.write("fabci.toml", settings)
    ws.run(*words, code=2)
    assert not (ws.path / "fabci-out").exists()
    file.rename(aside := ws.path / "aside")
    ws.run(*APP, "--tap")
    aside.rename(file)
    ws.run(*words, code=2)
    file.unlink()
    assert is_green(ws) and (ws.path / "fabci-out/results.tap").exists()


@pytest.mark.parametrize("task", ["exit-status", "summarize", "cache.list"])
def test_no_task_of_a_new_ci_build_leaves_the_last_builds_green_files(ws, task):
    ws.run(*APP, env=BUILD_1)
    ws.run(task, env=BUILD_2, code=None)
    out = ws.path / "fabci-out"
    pages = [out / name for name in ("junit.xml", "report.html", "summary.md")]
    assert all("no test passed" in page.read_text().lower() for page in pages if page.exists())
    assert ws.report()["ci_build"].startswith("BUILD_NUMBER=1")  # for `rerun-failed`


def test_a_refused_rerun_in_a_later_build_keeps_the_report_that_it_was_for(ws):
    ws.run("run-loopback-app", "--name", "a", "--command", "false", env=BUILD_1, code=1)
    ws.run("rerun-failed", "--retries", "many", env=BUILD_2, code=2)
    assert ws.outcomes("loopback") == {"a": "failed"}


@pytest.mark.parametrize("step", ["run-loopback-app --command false", "split-files --dir absent"])
def test_an_after_step_that_fails_shows_in_the_last_line_and_the_report(ws, step):
    ws.write("fabci.toml", toml(job("a"), before=f'[pipeline]\nafter = [{{task = "{step}"}}]'))
    done = ws.run("run-pipeline", code=None)
    assert done.returncode and "PASSED" not in done.stdout
    assert not is_green(ws)


def test_an_after_step_sees_the_pipeline_as_ended(ws):
    ws.write("fabci.toml", toml(job("a"), before='[pipeline]\nafter = [{task = "exit-status"}]'))
    ws.run("run-pipeline")
    assert is_green(ws)


def test_a_chain_that_ends_in_a_task_without_results_leaves_its_tests_waiting(ws):
    ws.run(*APP)
    ws.run(
        "shard.should-do-task", "--task=1", "--ntasks=2", "--nworkers=2", *APP[:2], "echo", code=1
    )
    assert not is_green(ws)


def test_the_plan_is_in_results_json_before_the_first_test_runs(ws):
    stand_in_fabtests(
        ws, unit={"a": f"cp {ws.path}/fabci-out/results.json {ws.path}/seen", "b": ""}
    )
    ws.run("run-fabtests", "--prefix", "ofi", "--jobs", 1, *APP)
    seen = json.loads((ws.path / "seen").read_text())
    assert [one["tests"] for one in seen["plan"]["suites"].values()] == [["a", "b"]]
    assert [task["state"] for task in seen["plan"]["tasks"]] == ["running", "waiting"]
    assert seen["verdict"] == "failed"
    shutil.copy(ws.path / "seen", ws.path / "fabci-out/results.json")
    assert "2 of 2 planned have no result" in ws.run("summarize").stdout


def test_why_a_case_did_not_run_is_a_field(ws):
    jobs = [job("a", "false"), job("b", needs=["a"]), job("c")]
    ws.write("fabci.toml", toml(*jobs))
    ws.run("run-pipeline", "--jobs", 1, "--fail-fast", code=1)
    reasons = {name: case.get("not_run") for name, case in ws.cases().items()}
    assert reasons == {"a": None, "b": "prerequisite", "c": "fail-fast"}


UBSAN = "echo 'ring.c:4:9: runtime error: signed integer overflow: 1 + 2147483647'"


def test_a_job_that_exits_0_fails_for_a_sanitizers_report_unless_that_is_accepted(ws):
    ws.write("fabci.toml", toml(job("a", UBSAN), job("b", needs=["a"])))
    ws.run("run-pipeline", code=1)
    assert (
        "UndefinedBehaviorSanitizer" in ws.cases()["a"]["reason"]
        and ws.outcomes()["b"] == "skipped"
    )
    accepted = '[[accepted_diagnostics]]\npattern = "ring.c:4"\nreason = "bug 1"'
    ws.write("fabci.toml", toml(job("a", UBSAN), before=accepted))
    ws.run("run-pipeline")
    assert is_green(ws) and "accepted: bug 1" in ws.cases()["a"]["reason"]


def test_a_job_is_not_charged_again_for_what_its_own_fabci_excused(ws):
    stand_in_fabtests(ws, unit={"known": UBSAN, "good": "true"})
    known = '[[known_failures]]\ntest = "known"\nreason = "bug 1"'
    inner = job("a", f"{BIN / 'fabci'} run-fabtests --prefix ofi")
    ws.write("fabci.toml", toml(inner, before=known))
    ws.run("run-pipeline")
    assert is_green(ws)


def test_an_empty_shards_junit_file_merges(ws, shard):
    for worker in range(3):
        ws.run(*shard(worker).split(), "--filter", "a", "--out", f"w{worker}")
    ws.run("junit-xml", *(f"--log=w{worker}/junit.xml" for worker in range(3)))
    assert is_green(ws) and len(ws.cases()) == 1


def test_tests_that_fail_fast_held_back_still_have_to_run(ws):
    stand_in_fabtests(ws, unit={"a": f"test -e {ws.path}/fixed", "b": "true"})
    run = ("run-fabtests", "--prefix", "ofi", "--jobs", 1)
    ws.run(*run, "--fail-fast", code=1)
    ws.write("fixed", "")
    ws.run(*run, "--filter", "a")
    assert not is_green(ws) and "1 of its cases never ran" in ws.run("summarize").stdout
    ws.run("rerun-failed")
    assert is_green(ws)


def test_a_missing_log_is_not_cleared_by_one_of_the_same_name_elsewhere(ws):
    ws.write("b/t.tap", "1..1\nok 1\n")
    ws.run("junit-xml", "--log", "t.tap", code=2)
    ws.run("junit-xml", "--log", "t.tap", "--out", "../fabci-out", cwd=ws.path / "b")
    assert not is_green(ws)


def test_jobs_that_nox_runs_side_by_side_make_a_green_report(ws):
    meet = "touch {}; until [ -e a ] && [ -e b ]; do sleep 0.05; done"
    ws.write("fabci.toml", toml(*(job(name, meet.format(name)) for name in "ab")))
    ws.run("-s", "job", "-j", 2, program="nox", fork=False)
    assert is_green(ws)


@pytest.mark.parametrize(
    ("program", "words", "settings"),
    [
        ("inv", ["run-gtest", "--bniary", "x"], ""),
        ("inv", ["--echo", "run-gtets"], ""),
        ("nox", [], "tiemout = 3"),
        ("fabci", APP, "[broken"),
    ],
)
def test_every_program_records_its_refusal_in_a_ci_build(ws, program, words, settings):
    ws.write("fabci.toml", 'out = "rep"\n')
    ws.run(*APP, env=BUILD_1)
    ws.run("--list", program="inv", env=BUILD_1, fork=False)
    ws.run(*APP, "--help", program="inv", env=BUILD_1, fork=False)
    assert is_green(ws, "rep", env=BUILD_1)
    file = ws.write("fabci.toml", f'out = "rep"\n{settings}')
    assert ws.run(*words, program=program, env=BUILD_1, fork=False, code=None).returncode
    file.unlink()
    assert not is_green(ws, "rep", env=BUILD_1)
