"""The release's ledgers, pipelines, fleets, history, durations and cache entries."""

import contextlib
import json
import signal
import sqlite3
import subprocess

import pytest

from tests.cloud.conftest import aws  # noqa: F401
from tests.lab.workspace import eventually

FLEET_ID = "45ff540a6f958674"


def stand_in(ws, program, code):
    """Puts a shell script on the workspace's PATH."""
    directory = ws.write(f"tools/{program}", f"#!/bin/sh\n{code}\n", 0o755).parent
    ws.env["PATH"] = f"{directory}:{ws.env['PATH']}"


@pytest.fixture
def slurm(ws):
    """A Slurm whose queue is the file `queue`. It takes no new job, and notes what is cancelled."""
    stand_in(ws, "squeue", f"cat {ws.write('queue', '')}")
    stand_in(ws, "scancel", f'echo "$@" >>{ws.path}/cancelled; : >{ws.path}/queue')
    for program in ("sbatch", "scontrol", "sacct"):
        stand_in(ws, program, "exit 1")


def only_ledger(ws):
    (path,) = ws.state.glob("ledgers/*.json")
    return path.stem


@pytest.mark.parametrize("sample", ["ledger-1", "ledger-2"])
def test_cleanup_removes_what_a_ledger_lists(ws, restore, call, sample):
    restore(sample)
    run = only_ledger(ws)
    (scratch := ws.tmp / f"fabci-{run}").mkdir()
    with subprocess.Popen(["sleep", "60"], env={**ws.env, f"FABCI_RUN_{run}": "1"}) as left:
        eventually(ws.processes)  # Its environment is empty until exec has finished.
        call("cleanup")
        assert left.wait() in (-signal.SIGTERM, -signal.SIGKILL)
    assert not scratch.exists() and not list(ws.state.glob("ledgers/*"))


def test_cleanup_removes_what_a_ledger_lists_on_an_ssh_host(ws, restore, call):
    stand_in(ws, "ssh", f'echo "$@" >{ws.path}/ssh-arguments; exec sh')
    restore("ledger-2-ssh")
    (directory := ws.path.parent / f"h1/fabci-{only_ledger(ws)}-ssh").mkdir(parents=True)
    call("cleanup")
    assert "h1" in (ws.path / "ssh-arguments").read_text().split()
    assert not directory.exists() and not list(ws.state.glob("ledgers/*"))


def test_cleanup_cancels_the_batch_jobs_of_a_ledger(ws, slurm, restore, call):
    restore("submitted")
    scripts = ws.path / f"fabci-out/.fabci/jobs-{only_ledger(ws)}"
    ws.write("queue", f"6|RUNNING|None|{scripts}/3.sh|\n7|RUNNING|None|/another/job.sh|\n")
    call("cleanup")
    assert (ws.path / "cancelled").read_text().split() == ["6"]


def assert_pipeline_is_collected(ws):
    assert ws.outcomes("pipeline") == dict.fromkeys(["first", "tests", "last"], "passed")
    unit_tests = dict.fromkeys(["fi_a", "fi_b", "fi_c", "fi_d"], "passed")
    assert ws.outcomes("tests/fabtests(gcc-reg-shm-unit)") == unit_tests
    assert not (ws.path / "ran").exists(), "a job that had ended was run again"


def test_a_detached_pipeline_is_no_pass_until_it_is_collected(ws, slurm, restore, call):
    restore("detached")
    call("exit-status", code=1)
    status = call("pipeline.status").stdout.splitlines()
    assert [line.split()[:2] for line in status] == [["first", "1"], ["tests", "2"], ["last", "3"]]
    call("pipeline.wait")
    assert_pipeline_is_collected(ws)
    call("exit-status")


def test_resume_collects_the_jobs_that_a_dead_controller_submitted(ws, slurm, restore, call):
    restore("submitted")
    call("exit-status", code=1)
    call("run-pipeline", scheduler="slurm", resume=True)
    assert_pipeline_is_collected(ws)
    call("cleanup")  # the dead controller's own directory
    call("exit-status")


@pytest.fixture
def fleet(aws, restore):  # noqa: F811
    """Gives a function that restores the fleet's sample, with its instance and group in moto."""

    def restore_fleet(**placeholders):
        instance = aws.launch(fabci_run=FLEET_ID)
        aws.groups[f"fabci-{FLEET_ID}"] = {"fabci:run": FLEET_ID}
        restore("fleet", INSTANCE=instance, ENDPOINT=aws.server.front, **placeholders)
        return aws

    return restore_fleet


def test_a_fleet_gives_its_hosts_and_is_removed_at_the_end(fleet, call):
    account = fleet()
    assert "10.0.0.4" in call("test-ssh", dry_run=True).stdout
    call("cleanup")
    assert len(account.left()) == 2
    call("on-exit")
    assert account.left() == []


def test_cleanup_removes_a_fleet_that_has_expired(fleet, call):
    account = fleet(EXPIRES=1.0)
    call("cleanup")
    assert account.left() == []


def test_the_history_is_listed_added_to_and_compared_with(ws, restore, call):
    restore("history")
    with contextlib.closing(sqlite3.connect(ws.state / "history.sqlite")) as database:
        database.executescript((ws.state / "history.sql").read_text())
        # Old runs expire, so the sample's are made an hour old.
        age = "strftime('%s') - 3600 - (SELECT max(started) FROM suites)"
        (shift,) = database.execute(f"SELECT {age}").fetchone()
        database.execute("UPDATE suites SET started = started + ?", [shift])
        database.commit()
    assert "fabtests(gcc-reg-tcp-unit): fi_a" in call("history.flaky", branch="main").stdout
    assert "fabtests(gcc-reg-tcp-unit): fi_d" in call("history.slowest").stdout
    log = ws.path / "osu_latency.log"
    log.write_text(log.read_text().replace(" 1.", " 9."))
    assert "warning" not in call("junit-xml", log=[log.name]).text
    findings = call("compare", branch="main", code=1).stdout
    assert "worse" in findings.lower() and "OSU MPI Latency" in findings


def test_durations_balance_shards_and_are_kept_when_more_are_written(ws, restore, call):
    restore("durations")
    before = json.loads((ws.path / "durations.json").read_text())["seconds"]
    shard = {"worker": "0", "nworkers": "2", "durations": "durations.json"}
    share = call("shard.get-my-tasks", tasks="fi_a fi_b fi_c tests", **shard).stdout
    assert share.split() == ["tests"]
    call("run-loopback-app", command="true", name="added")
    call("shard.write-durations", file="durations.json", report=["fabci-out"])
    after = json.loads((ws.path / "durations.json").read_text())["seconds"]
    assert before.items() < after.items() and "added" in after


def test_a_cache_entry_is_listed_kept_and_describes_its_prefix(ws, restore, call):
    restore("cache")
    (prefix,) = ws.cache.glob("builds/*/prefix")
    for program in prefix.glob("bin/*"):
        program.chmod(0o555)
    assert f"build of {ws.path}/libfabric" in call("cache.list").stdout
    call("cache.prune")
    call("run-fabtests", prefix=str(prefix))
    (suite,) = ws.suites().values()
    assert suite["properties"]["compiler"] == "gcc" and suite["properties"]["mode"] == "reg"
    assert [case["outcome"] for case in suite["cases"]] == ["passed"] * 4
