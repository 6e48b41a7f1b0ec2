"""Whole pipelines on a scheduler that a plug-in adds: the example's `spool`."""

import json
import shutil

import pytest

from fabci.api import JobHandle, Scheduler, SchedulerError, scheduler
from fabci.model.errors import UsageError
from tests.lab.pipelines import job, toml, until
from tests.lab.workspace import ROOT, command_of, eventually

EXAMPLE = ROOT / "examples/plugin/fabci_example/scheduler.py"
LONG = [job("long", f"echo long >>runs; {until('go')}"), job("last", "true", needs=["long"])]
MINIMAL = """
import subprocess
from fabci.api import JobHandle, Scheduler, scheduler

@scheduler("minimal")
class Minimal(Scheduler):
    def submit(self, submission):
        with open(log := submission.directory / submission.job.name, "w") as output:
            subprocess.run(submission.command.argv, stdout=output)
        return JobHandle(submission.job.name, log)

    def poll(self, ids):
        return {}

    def cancel(self, ids):
        pass
"""


def configure(ws, *jobs, table=True):
    """The spool is named by the table, or else by a variable that only the run is given."""
    shutil.copy(EXAMPLE, ws.path / "spool.py")
    before = 'plugins = ["spool.py"]\npipeline.scheduler = "spool"\n'
    before += f'spool.directory = "{ws.path}/queue"\n' if table else ""
    ws.write("fabci.toml", toml(*jobs, before=before))


def start_long_job(ws, **env):
    process = ws.start("run-pipeline", env=env)
    eventually((ws.path / "runs").exists)
    return process


def test_a_pipeline_runs_with_the_options_of_the_schedulers_table(ws):
    configure(
        ws,
        job("build", "echo with $A_TOKEN", env={"A_TOKEN": "hush-hush"}),
        job("test", "exit 3", needs=["build"]),
        job("publish", "true", needs=["test"]),
        job("wide", "true", nodes=2),
    )
    result = ws.run("run-pipeline", code=1)
    outcomes = {"build": "passed", "test": "failed", "publish": "skipped", "wide": "error"}
    assert ws.outcomes() == outcomes
    assert "spool has one node" in ws.cases()["wide"]["reason"]
    assert "build | with ***" in result.text
    assert len(list(ws.path.glob("queue/*/started"))) == 2 and not ws.leftovers()


@pytest.mark.parametrize("task", ["pipeline.wait", "pipeline.cancel"])
def test_a_detached_pipeline_is_followed_without_the_settings(ws, task):
    configure(ws, *LONG)
    ws.run("run-pipeline", "--detach")
    (ws.path / "fabci.toml").unlink()
    eventually((ws.path / "runs").exists)
    status = [line.split()[::2] for line in ws.run("pipeline.status").stdout.splitlines()]
    assert status == [["long", "running"], ["last", "pending"]]
    if task == "pipeline.wait":
        ws.write("go", "")
        ws.run(task)
        assert ws.outcomes() == {"long": "passed", "last": "passed"}
    else:
        assert ws.run(task, code=None).returncode
        assert ws.outcomes() == {"long": "error", "last": "skipped"}
    assert not ws.leftovers()


def test_the_watchdog_cancels_the_jobs_after_sigkill(ws):
    configure(ws, *LONG)
    process = start_long_job(ws)
    process.kill()
    ws.finish(process, code=None)
    eventually(lambda: not ws.leftovers())
    assert len(list(ws.path.glob("queue/*/cancelled"))) >= 1
    assert not list(ws.path.glob("queue/*/exit"))


def crash(ws, **env):
    """Kills a run and its watchdog, and leaves its jobs running."""
    process = start_long_job(ws, **env)
    (ledger,) = ws.state.glob("ledgers/*.json")
    (watchdog,) = (one for one in ws.processes() if str(ledger) in command_of(one))
    watchdog.kill()
    process.kill()
    ws.finish(process, code=None)
    return ledger


def test_cleanup_finds_the_plug_in_and_its_variables_in_the_ledger(ws):
    configure(ws, *LONG, table=False)
    ledger = crash(ws, XDG_STATE_HOME=str(ws.path / "state"))
    (ws.path / "fabci.toml").unlink()
    (ws.path / "spool.py").rename(ws.path / "away")
    assert "spool.py" in ws.run("cleanup", code=None).text
    assert [one["what"] for one in json.loads(ledger.read_text())["resources"]] == ["spool jobs"]
    assert ws.processes()
    (ws.path / "away").rename(ws.path / "spool.py")
    assert "removed spool jobs" in ws.run("cleanup", cwd=ws.tmp).text
    assert not ws.leftovers()


def test_resume_follows_the_jobs_of_a_run_that_died(ws):
    configure(ws, *LONG)
    crash(ws)
    ws.write("go", "")
    assert "following 2 jobs" in ws.run("run-pipeline", "--resume").text
    assert ws.outcomes() == {"long": "passed", "last": "passed"}
    assert (ws.path / "runs").read_text() == "long\n"
    ws.run("cleanup")


def test_a_scheduler_that_exits_with_0_fails_the_run(ws):
    ws.write("minimal.py", MINIMAL.replace("return JobHandle(", "raise SystemExit(0)  # "))
    ws.write("fabci.toml", toml(job("a", "true"), before='plugins = ["minimal.py"]\n'))
    assert "called sys.exit(0)" in ws.run("run-pipeline", "--scheduler", "minimal", code=1).text
    ws.run("exit-status", code=1)


def test_three_methods_in_tasks_py_are_enough(ws):
    ws.write("tasks.py", (ws.path / "tasks.py").read_text() + MINIMAL)
    ws.write("fabci.toml", toml(job("good", "true"), job("bad", "false")))
    ws.run("run-pipeline", "--scheduler", "minimal", program="inv", code=1)
    assert ws.outcomes() == {"good": "passed", "bad": "failed"} and not ws.leftovers()


@pytest.mark.parametrize(("given", "meant"), [("spol", "spool"), ("slrum", "slurm")])
def test_an_unknown_name_is_refused_before_anything_runs(ws, given, meant):
    configure(ws, *LONG)
    result = ws.run("run-pipeline", "--scheduler", given, code=2)
    assert f'"{given}"' in result.stderr and f'Did you mean "{meant}"?' in result.stderr
    assert not (ws.path / "queue").exists()


def test_a_secret_option_is_refused_and_not_stored(ws):
    ws.write("spool.py", EXAMPLE.read_text().replace('directory: str = ""', 'token: str = ""'))
    before = 'plugins = ["spool.py"]\nspool.token = "hush-hush-1234"\n'
    ws.write("fabci.toml", toml(*LONG, before=before))
    result = ws.run("run-pipeline", "--scheduler", "spool", code=2)
    assert "spool.token looks like a secret" in result.stderr and "hush" not in result.text


def test_mistakes_in_a_scheduler_are_named():
    class Incomplete(Scheduler):
        def submit(self, submission): ...

    class Complete(Incomplete):
        poll = cancel = Incomplete.submit

    for name, cls, message in [
        ("x", Incomplete, "must define cancel, poll"),
        ("x", object, "must be a subclass"),
        ("local", Complete, "two schedulers are named"),
        ("a b", Complete, "needs a name"),
    ]:
        with pytest.raises(UsageError, match=message):
            scheduler(name)(cls)
    with pytest.raises(SchedulerError, match="must be a string"):
        JobHandle(17, EXAMPLE)
