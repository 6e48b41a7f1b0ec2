"""A failure leaves the report only when that case passes later, or the user starts afresh."""

import pytest

from tests.lab.pipelines import job, toml, until
from tests.lab.projects import commit, stand_in_fabtests
from tests.lab.verdicts import is_green
from tests.lab.workspace import BIN, eventually

APP = ("run-loopback-app", "--command", "true")
BUILD_1, BUILD_2 = ({"BUILD_NUMBER": number, "JOB_NAME": "j"} for number in "12")


@pytest.fixture
def fabtests(ws):
    """Tests a, b and c. A file `NAME.status` holds the exit code of one."""
    code = f'echo "$SAY"; exit $(cat {ws.path}/$(basename $0).status 2>/dev/null || echo 0)'
    stand_in_fabtests(ws, unit=dict.fromkeys("abc", code))
    return lambda *flags, **options: ws.run("run-fabtests", "--prefix", "ofi", *flags, **options)


@pytest.fixture
def live(ws):
    """Starts a task that runs until `go` exists."""

    def start(**options):
        script = f"touch up; {until('go')}"
        process = ws.start("run-loopback-app", "--command", f"sh -c '{script}'", **options)
        eventually((ws.path / "up").exists)
        return process

    return start


def test_a_filtered_run_replaces_only_its_own_cases_and_their_logs(ws, fabtests):
    status = ws.write("a.status", "1")
    fabtests(env={"SAY": "first"}, code=1)
    for say in ("second", "third"):
        assert (
            "1 of an earlier run's failures" in fabtests("--filter", "b", env={"SAY": say}).stderr
        )
    assert ws.outcomes() == {"a": "failed", "b": "passed", "c": "passed"} and not is_green(ws)
    logs = {name: ws.log(*case["outputs"]) for name, case in ws.cases().items()}
    assert logs == {"a": "first\n", "b": "third\n", "c": "first\n"}
    status.unlink()
    fabtests("--filter", "a")
    assert is_green(ws) and len(ws.cases()) == 3
    fabtests()
    assert not list(ws.path.rglob("earlier-*"))


@pytest.mark.parametrize(("flags", "status"), [(("--exclude", "^a"), "1"), ((), "61")])
def test_a_skip_in_a_later_run_does_not_clear_a_failure(ws, fabtests, flags, status):
    ws.write("a.status", "1")
    fabtests(code=1)
    ws.write("a.status", status)
    fabtests(*flags)
    assert not is_green(ws) and "skipped when run again" in ws.cases()["a"]["reason"]


def test_retries_keep_what_an_earlier_run_left(ws, fabtests):
    ws.write("a.status", "1"), ws.write("b.status", "1")
    fabtests("--filter", "a", code=1)
    fabtests("--filter", "b|c", "--retries", 1, code=1)
    assert ws.outcomes() == {"a": "failed", "b": "failed", "c": "passed"}


def test_rerun_failed_makes_the_call_of_each_kept_failure(ws, fabtests):
    files = [ws.write(f"{name}.status", "1") for name in "ab"]
    fabtests("--filter", "a", code=1)
    fabtests("--filter", "b", code=1)
    files[0].unlink()
    ws.run("rerun-failed", code=1)
    assert ws.outcomes() == {"a": "passed", "b": "failed"}
    files[1].unlink()
    ws.run("rerun-failed")
    assert is_green(ws)


def test_a_suite_level_failure_outlasts_a_run_of_other_tests(ws, binary):
    run = ("run-gtest", "--binary", binary)
    ws.env["TESTS"] = "A.atexit B.pass"
    ws.run(*run, code=1)
    ws.run(*run, "--filter", "B.*")
    assert not is_green(ws)
    ws.run("rerun-failed", code=1)
    ws.run(*run, env={"TESTS": "B.pass"})
    assert not is_green(ws)


def test_a_suite_that_ran_beside_another_of_its_name_is_not_discarded(ws):
    gate = f'[ -z "$WAIT" ] || {{ touch {ws.path}/up; {until(ws.path / "go")}; }}'
    stand_in_fabtests(ws, unit={"a": gate, "b": "false"})
    run = ("run-fabtests", "--prefix", "ofi", "--jobs", 1, "--filter")
    first = ws.start(*run, "a", env={"WAIT": "1"})
    eventually((ws.path / "up").exists)
    ws.run(*run, "b", code=1)
    ws.write("go", "")
    ws.finish(first)
    ws.run(*run, "a")
    assert len(ws.suites()) == 1 and ws.outcomes() == {"a": "passed", "b": "failed"}
    assert ws.log(*ws.cases()["b"]["outputs"]) == ""


def test_a_build_that_has_lost_the_directory_to_another_is_refused(ws):
    ws.run("run-loopback-app", "--command", "false", env=BUILD_1, code=1)
    ws.run(*APP, env=BUILD_2)
    assert "have been replaced by those of BUILD_NUMBER=2" in ws.run(*APP, env=BUILD_1, code=2).text
    assert "another build has taken over" in ws.run("exit-status", env=BUILD_1, code=1).stderr
    assert is_green(ws, env=BUILD_2)
    ws.run("new-report", *APP, "exit-status", env=BUILD_1)


@pytest.mark.parametrize(
    ("words", "env"), [(("new-report",), {}), (("run-pipeline",), {}), (APP, BUILD_2)]
)
def test_a_fresh_report_is_refused_while_another_task_runs(ws, live, words, env):
    ws.run("run-loopback-app", "--name", "a", "--command", "false", env=BUILD_1, code=1)
    process = live(env=BUILD_1)
    assert "still running" in ws.run(*words, env=env, code=2).stderr
    ws.write("go", "")
    ws.finish(process)
    assert sorted(ws.outcomes().values()) == ["failed", "passed"]


@pytest.mark.parametrize("command", ["rm -r fabci-out", "rm fabci-out/results.json"])
def test_a_report_that_is_deleted_during_a_run_is_reported(ws, command):
    ws.run("run-loopback-app", "--name", "a", "--command", "false", code=1)
    done = ws.run("run-loopback-app", "--command", command, code=65)
    assert "was deleted or replaced during the run" in done.stdout
    assert not is_green(ws) and ws.outcomes()["a"] == "failed"


@pytest.mark.parametrize("damage", [lambda text: "", lambda text: text[:200], lambda _: "\0" * 99])
def test_a_damaged_report_gives_way_to_a_fresh_one_and_to_nothing_else(ws, damage):
    file = ws.path / "fabci-out/results.json"

    def spoil():
        file.write_text(spoilt := damage(file.read_text()))
        return spoilt

    ws.run(*APP, env=BUILD_1)
    spoil()
    assert "new-report" in ws.run(*APP, env=BUILD_1, code=2).stderr
    ws.run(*APP, "exit-status", env=BUILD_2)
    spoilt = spoil()
    ws.run("new-report", *APP, "exit-status")
    aside = file.with_name("results.json.damaged")
    assert (aside.read_text() if aside.exists() else "") == spoilt


@pytest.mark.parametrize("other", ["ok 1 - b", "ok 1 - a # SKIP no device"])
def test_a_suite_level_failure_is_cleared_only_when_its_tests_run_again(ws, other):
    def convert(line, *flags, code=0):
        log = ws.write("run.tap", f"1..2\n{line}\nok 2 - c\n")
        ws.run("junit-xml", "--log", log, *flags, code=code)

    convert("ok 1 - a", "--status", 139, code=1)
    for _ in range(2):
        convert(other)
        assert not is_green(ws)
    ws.run("junit-xml", "--log", ws.write("run.tap", "1..3\nok - a\nok - b\nok - c\n"))
    assert is_green(ws)


@pytest.mark.parametrize("again", [["rerun-failed"], ["run-pipeline", "--keep-report"]])
def test_a_test_that_failed_in_a_job_has_to_pass_when_the_job_runs_again(ws, fabtests, again):
    ws.write("fabci.toml", toml(job("t", f"{BIN / 'fabci'} run-fabtests --prefix ofi")))
    ws.write("a.status", "1")
    ws.run("run-pipeline", code=1)
    ws.write("a.status", "61")
    ws.run(*again, code=1)
    assert not is_green(ws) and "did not run again" in ws.cases()["t"]["reason"]
    ws.write("a.status", "0")
    ws.run(*again)
    assert is_green(ws)


def test_a_retry_of_a_job_that_leaves_its_failed_test_out_does_not_pass(ws):
    once = f"[ -e stamp ] || {{ touch stamp; {BIN / 'fabci'} run-loopback-app --command false; }}"
    ws.write("fabci.toml", toml(job("t", once, retries=1)))
    ws.run("run-pipeline", code=1)
    assert list(ws.outcomes("t/").values()) == ["failed"]


def test_another_pipelines_job_of_the_same_name_clears_nothing(ws):
    for name, code in (("false", 1), ("true", 0)):
        file = ws.write(f"{name}.toml", toml(job("test", name)))
        ws.run("run-pipeline", "--config", file, "--keep-report", code=code)
    assert not is_green(ws)


def test_a_rerun_on_another_commit_says_which_results_are_older(ws):
    ws.write("fabci.toml", toml(job("a"), job("b", "test -e fixed")))
    first = commit(ws.path)
    ws.run("run-pipeline", code=1)
    ws.write("fixed", "")
    commit(ws.path)
    assert "with an earlier build" in ws.run("rerun-failed").stderr
    assert ws.suites()["pipeline"]["properties"]["earlier_build"] == first
