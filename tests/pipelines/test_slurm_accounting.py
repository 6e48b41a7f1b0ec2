"""The lab's Slurm with a real slurmdbd: sacct, limits on submitted jobs, and srun's own jobs."""

import shutil

import pytest

from fabci.pipelines.schedulers.api import JobState, JobStatus
from fabci.pipelines.schedulers.slurm import Slurm, SlurmScheduler
from tests.lab.hosts import lab
from tests.lab.middleware import stand_in_site
from tests.lab.pipelines import job, toml
from tests.lab.workspace import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with lab(tmp_path_factory.mktemp("accounting"), 2, "--slurm", "--accounting") as up:
        yield up


def queue(cluster, *more):
    return cluster.run("squeue", "--noheader", "--format=%j", *more).stdout.split()


def test_sacct_tells_how_jobs_ended_that_the_controller_has_forgotten(cluster, monkeypatch):
    def submit(*words):
        return cluster.run("sbatch", "--parsable", *words).stdout.strip()

    conf = cluster.config.with_name("slurm.conf")
    conf.write_text(f"{conf.read_text()}MinJobAge=2\n")
    assert cluster.run("scontrol", "reconfigure").returncode == 0
    ids = [submit(f"--wrap={code}") for code in ("true", "exit 3", "kill -SEGV $$")]
    cluster.run("scancel", cancelled := submit("--hold", "--wrap=true"))
    eventually(lambda: not queue(cluster, "--states=all"))
    for name, value in cluster.env.items():
        monkeypatch.setenv(name, value)
    answer = SlurmScheduler(Slurm()).poll([*ids, cancelled, "9999"])
    assert [(answer[one].state, answer[one].code) for one in ids] == [
        (JobState.ENDED, code) for code in (0, 3, -11)
    ]
    assert answer[cancelled].state is JobState.CANCELLED
    assert answer[cancelled].detail.startswith("CANCELLED by ")
    assert answer["9999"] == JobStatus(JobState.VANISHED)


@pytest.mark.parametrize("detach", [False, True])
def test_jobs_wait_for_room_under_a_limit(ws, cluster, detach):
    def limit(count):
        change = cluster.run(
            "sacctmgr", "-i", "modify", "qos", "normal", "set", f"MaxSubmit={count}"
        )
        assert change.returncode == 0, change.stderr

    jobs = [job("first", matrix={"n": list("123")}), job("last", needs=["first"])]
    ws.write("fabci.toml", toml(*jobs))
    ws.env |= cluster.env
    limit(2)
    try:
        done = ws.run("run-pipeline", "--scheduler", "slurm", *["--detach"] * detach)
        if detach:
            ws.run("pipeline.wait")
    finally:
        limit(-1)
    assert "waiting for room in the queue" in done.stderr and "MaxSubmitJob" in done.stderr
    assert list(ws.outcomes().values()) == ["passed"] * 4


def test_cleanup_cancels_the_job_of_an_srun_that_was_killed(ws, cluster, tmp_path):
    site = stand_in_site(tmp_path / "site")
    ws.write(
        "fabci.toml",
        f"""
        mpis.mpich.home = "{site}/mpich"
        [suites.stuck]
        witness = false
        ranks = 1
        tests.one.command = "{shutil.which("sleep")} 600"
        """,
    )
    ws.env |= cluster.env
    cluster.run("sbatch", "--hold", "--job-name=theirs", "--wrap=true")
    cluster.run("scontrol", "update", "partition=a", "state=down")  # so that srun's job waits
    flags = ("--test", "stuck", "--mpi", "mpich", "--launcher", "srun", "--prefix", site / "ofi")
    running = ws.start("run-middleware", *flags)
    try:
        eventually(lambda: len(queue(cluster)) == 2 or running.poll() is not None)
        ws.kill_everything()
        ws.finish(running, -9)
        assert len(queue(cluster)) == 2
        assert "removed srun's jobs" in ws.run("cleanup").stdout
        assert queue(cluster) == ["theirs"]
    finally:
        cluster.run("scancel", "--name=theirs")
        cluster.run("scontrol", "update", "partition=a", "state=up")
