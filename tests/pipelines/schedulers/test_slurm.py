"""What a Slurm without accounting, faults or other clusters cannot show, from stand-ins."""

import os
import signal

import pytest

from fabci.config.pipeline import Job
from fabci.model.commands import Command
from fabci.model.errors import InfrastructureError, UsageError
from fabci.pipelines.schedulers.api import JobState, JobStatus, Submission
from fabci.pipelines.schedulers.recovery import cancel_all
from fabci.pipelines.schedulers.slurm import Slurm, SlurmScheduler
from tests.lab.workspace import eventually

BATCH = ("slurm-batch", "--name", "job", "--command", "true")
NO_ACCOUNTING = "echo 'Slurm accounting storage is disabled' >&2; exit 1"
NO_CONTROLLER = "echo 'slurm_load_jobs error: Unable to contact slurm controller' >&2; exit 1"


def queue(tools, row, *, runs=False, printed="812", cluster="", sacct=NO_ACCOUNTING, first=""):
    """A Slurm with one job, 812. `row` is `STATE|wait status|reason`, or "" if it is forgotten."""
    state = row.partition("|")[0]
    tools.define(
        "sbatch",
        f"""for script; do :; done; echo "$script" >"$D/script"
        echo 'sbatch: using default partition p100' >&2; echo '{printed}'""",
    )
    tools.define("scontrol", '"$(cat "$D/script")" || :' if runs else "")
    is_here = f'[ "$1 $2" = "-M {cluster}" ] || exit 0' if cluster else ""
    tools.define("scancel", f'{is_here}\n: >"$D/cancelled"')
    tools.define(
        "squeue",
        f"""{first}
        {is_here}
        [ -z '{cluster}' ] || echo 'CLUSTER: {cluster}'
        [ -n '{row}' ] && [ -e "$D/script" ] && [ ! -e "$D/cancelled" ] || exit 0
        case $* in
            *Command*) echo "812|{state}|None|$(cat "$D/script")|" ;;
            *) echo '812|{row}|' ;;
        esac""",
    )
    tools.define("sacct", sacct)


def error_of(ws):
    (error,) = ws.junit().iter("error")
    assert ws.only_case()["outcome"] == "error"
    return error.get("message")


def test_a_timeout_with_exit_code_0_is_an_error(ws, tools):
    rows = "812|TIMEOUT|0:0\n812.batch|CANCELLED|0:15\n812.extern|COMPLETED|0:0\n"
    queue(tools, "", runs=True, sacct=tools.reply(rows))
    ws.run(*BATCH, code=1)
    assert error_of(ws) == "it reached the scheduler's time limit (TIMEOUT)"


def test_a_job_that_was_cancelled_in_the_queue_is_an_error(ws, tools):
    queue(tools, "", sacct=tools.reply("812|CANCELLED by 1001|0:0\n"))
    ws.run(*BATCH, code=65)
    assert error_of(ws) == "it was cancelled (CANCELLED by 1001)"


@pytest.mark.parametrize(
    ("printed", "number"),
    [("812;east", signal.SIGINT), ("Submitted batch job 812 on cluster east", signal.SIGTERM)],
)
def test_an_interrupt_cancels_the_job_on_its_own_cluster(ws, tools, printed, number):
    queue(tools, "PENDING|0|Priority", printed=printed, cluster="east")
    process = ws.start(*BATCH)
    eventually(lambda: tools.calls("scontrol"))
    process.send_signal(number)
    ws.finish(process, code=128 + number)
    assert tools.calls("scontrol") == [["scontrol", "-M", "east", "release", "812"]]
    assert tools.calls("scancel") == [["scancel", "-M", "east", "812"]]


@pytest.mark.parametrize(
    ("reason", "flags", "said"),
    [
        ("Resources", ["--queue-timeout", "0.2"], "still in the queue after 0.2 s (Resources)"),
        ("DependencyNeverSatisfied", [], "it can never start (DependencyNeverSatisfied)"),
    ],
)
def test_a_job_that_does_not_start_is_cancelled_by_its_id(ws, tools, reason, flags, said):
    queue(tools, f"PENDING|0|{reason}")
    ws.run(*BATCH, *flags, code=65)
    assert error_of(ws) == said and tools.calls("scancel") == [["scancel", "812"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "code", "said"),
    [
        ("NODE_FAIL|0|NodeDown", 65, "its node failed (NODE_FAIL)"),
        ("OUT_OF_MEMORY|253|OutOfMemory", 1, "it ran out of memory (OUT_OF_MEMORY)"),
        ("FAILED|0|JobLaunchFailure", 65, "it wrote exit 0, but the scheduler says exit 1"),
    ],
)
def test_the_scheduler_overrules_a_result_of_0(ws, tools, row, code, said):
    queue(tools, row, runs=True)
    ws.run(*BATCH, code=code)
    assert error_of(ws) == said


def test_a_vanished_job_is_judged_by_its_result(ws, tools):
    queue(tools, "", runs=True)
    ws.write("fabci.toml", '[[job]]\nname = "job"\nrun = "exit 3"')
    ws.run("run-pipeline", "--scheduler", "slurm", code=1)
    assert ws.only_case()["reason"] == "ended with exit 3"


@pytest.mark.slow
def test_a_vanished_job_without_a_result_is_an_error(ws, tools):
    queue(tools, "")
    ws.run(*BATCH, env={"FABCI_PIPELINE_RESULT_DELAY": "0.2"}, code=65)
    assert error_of(ws) == "it vanished from the scheduler without a result"


@pytest.mark.slow
def test_an_outage_is_ridden_out_in_the_run_and_in_its_cleanup(ws, tools):
    twice = f"""case $* in *Command*) kind=cleanup ;; *) kind=poll ;; esac
        echo >>"$D/$kind"; [ "$(wc -l <"$D/$kind")" -gt 2 ] || {{ {NO_CONTROLLER}; }}"""
    queue(tools, "COMPLETED|0|None", runs=True, first=twice)
    ws.run(*BATCH)
    assert ws.outcomes() == {"job": "passed"} and len(tools.calls("squeue")) == 6
    assert not tools.calls("sacct", "scancel")


@pytest.mark.slow
def test_after_an_outage_that_lasts_cleanup_cancels_the_job(ws, tools):
    queue(tools, "PENDING|0|None", first=NO_CONTROLLER)
    tools.define("scancel", NO_CONTROLLER)
    result = ws.run(*BATCH, env={"FABCI_PIPELINE_OUTAGE": "0.3"}, code=65)
    assert "slurm jobs may be left: slurm does not answer" in result.stderr
    eventually(lambda: not ws.processes())
    queue(tools, "PENDING|0|None")
    ws.run("cleanup")
    assert (tools.path / "cancelled").exists()


def test_inherited_variables_reach_no_command(tools, tmp_path, monkeypatch):
    scrubbed = ("SLURM_CPU_BIND", "SLURM_JOB_ID", "SQUEUE_STATES", "SCANCEL_PARTITION")
    for name in (*scrubbed, "SACCT_FORMAT", "SBATCH_WAIT", "SLURM_CONF", "SBATCH_QOS"):
        monkeypatch.setenv(name, "inherited")
    names = ("sbatch", "scontrol", "squeue", "scancel", "sacct")
    for name in names:
        tools.define(name, f'env | grep =inherited | sort >"$D/{name}.env"; echo 812')
    slurm = SlurmScheduler(Slurm())
    ids = [slurm.submit(Submission(Job("job", []), Command(["job.sh"]), tmp_path)).id]
    slurm.release(ids), slurm.poll(ids), slurm.cancel(ids)
    seen = {(tools.path / f"{name}.env").read_text() for name in names}
    assert seen == {"SBATCH_QOS=inherited\nSLURM_CONF=inherited\n"}


@pytest.mark.parametrize("count", [2, 200])
def test_a_poll_takes_two_queries_however_many_jobs_there_are(tools, count):
    ids = [str(number) for number in range(1, count + 1)]
    tools.define("squeue", tools.reply("".join(f"{one}|RUNNING|0|None|\n" for one in ids[::2])))
    tools.define("sacct", tools.reply("".join(f"{one}|FAILED|0:9\n" for one in ids[1::2])))
    answer = SlurmScheduler(Slurm()).poll(ids)
    pair = [JobStatus(JobState.RUNNING), JobStatus(JobState.ENDED, -9, "FAILED")]
    assert [answer[one] for one in ids] == pair * (count // 2)
    assert [argv[0] for argv in tools.calls()] == ["squeue", "sacct"]


@pytest.mark.parametrize(
    ("row", "status"),
    [
        ("FAILED|768|NonZeroExitCode", JobStatus(JobState.ENDED, 3, "FAILED")),
        ("FAILED|3:0|NonZeroExitCode", JobStatus(JobState.ENDED, 3, "FAILED")),
        ("COMPLETING|0|None", JobStatus(JobState.RUNNING)),
        ("SPECIAL_EXIT|0|JobHeldUser", JobStatus(JobState.PENDING, None, "JobHeldUser")),
        ("PREEMPTED|0|None", JobStatus(JobState.PREEMPTED, None, "PREEMPTED")),
        ("DEADLINE|0|DeadLine", JobStatus(JobState.TIMEOUT, None, "DEADLINE")),
        ("OUT_OF_MEMORY|253|OutOfMemory", JobStatus(JobState.OUT_OF_MEMORY, None, "OUT_OF_MEMORY")),
        ("NODE_FAIL|0|NodeDown", JobStatus(JobState.NODE_FAIL, None, "NODE_FAIL")),
        ("BOOT_FAIL|0|None", JobStatus(JobState.NODE_FAIL, None, "BOOT_FAIL")),
    ],
)
def test_states(tools, row, status):
    tools.define("squeue", tools.reply(f"812|{row}|\n"))
    assert SlurmScheduler(Slurm()).poll(["812"]) == {"812": status}


def test_a_finished_job_hides_no_other_failure_of_a_release(tools):
    said = "Job has already finished for job 1\nAccess/permission denied for job 2\n"
    tools.define("scontrol", tools.reply(err=said, code=1))
    with pytest.raises(InfrastructureError, match=r"failed: Access/permission denied for job 2$"):
        SlurmScheduler(Slurm()).release(["1", "2"])


def test_recovery_finds_a_job_whose_id_was_never_written_down(tools, tmp_path):
    queue(tools, "PENDING|0|JobHeldUser")
    (tools.path / "script").write_text(f"{tmp_path}/run/1.sh")
    cancel_all(SlurmScheduler(Slurm()), tmp_path / "ru")
    assert not tools.calls("scancel")
    cancel_all(SlurmScheduler(Slurm()), tmp_path / "run")
    assert tools.calls("scancel") == [["scancel", "812"]]


def test_a_log_directory_that_sbatch_would_alter_is_refused(tmp_path):
    with pytest.raises(UsageError, match="because of the backslash"):
        SlurmScheduler(Slurm()).describe(Submission(Job("a", []), Command([]), tmp_path / "a\\b"))


@pytest.mark.slow
@pytest.mark.parametrize(("scheduler", "program"), [("slurm", "squeue"), ("pbs", "qstat")])
def test_a_scheduler_that_is_not_installed_is_named_and_leaves_no_ledger(ws, scheduler, program):
    ws.write("fabci.toml", '[[job]]\nname = "job"\nrun = "true"')
    result = ws.run("run-pipeline", "--scheduler", scheduler, env={"PATH": os.devnull}, code=65)
    assert f"{program} is not installed" in result.stderr and not ws.leftovers()
