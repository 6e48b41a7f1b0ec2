"""The same scenarios for this machine, real Slurm, PBS's commands over it, and a plug-in.

With TEST_FABCI_SCHEDULER=slurm or pbs, they run on the site's own server and nowhere else. The
table of that name in the settings file TEST_FABCI_SITE then gives the queue and account, and
pytest's --basetemp must be a directory that the nodes share.
"""

import contextlib
import itertools
import json
import os
import runpy
import tempfile
import time

import psutil
import pytest

from fabci.config.loading import Override, load_settings
from fabci.config.pipeline import Job
from fabci.execution.host import LocalHost
from fabci.execution.machine.packages import find_program
from fabci.execution.signals import Signals
from fabci.execution.supervisor import Supervisor
from fabci.lab.slurm import has_pbs_clients
from fabci.model.commands import Command
from fabci.model.errors import FabciError
from fabci.model.secrets import Secrets
from fabci.pipelines.schedulers import api
from fabci.pipelines.schedulers.api import JobState, JobStatus, Submission
from fabci.pipelines.schedulers.local import LocalScheduler
from fabci.pipelines.schedulers.recovery import cancel_all
from fabci.pipelines.schedulers.registry import SchedulerSetup, chosen_scheduler
from fabci.pipelines.schedulers.script import ScriptJob, start_marker, write_script
from tests.lab.hosts import lab
from tests.lab.workspace import ROOT, command_of, eventually, lacking

SITE = os.environ.get("TEST_FABCI_SCHEDULER")
_SITE_VARIABLES = {name: value for name, value in os.environ.items() if name.startswith("SLURM_")}


def on(*schedulers):
    return pytest.mark.parametrize("bench", [SITE] if SITE else schedulers, indirect=True)


EVERY = on("local", "slurm", "pbs", "spool")
BATCH = on("slurm", "pbs", "spool")
CLUSTER = on("slurm", "pbs")
LAB_ONLY = pytest.mark.skipif(bool(SITE), reason="it needs the lab's own cluster")
UNKNOWN = "9999999"
SECRET = "s3cret, 'quoted'\r\n$(second) \\line"


class Bench:
    """Submits shell code as the pipeline's dispatcher would."""

    def __init__(self, scheduler, path):
        self.scheduler, self.path = scheduler, path
        self.scripts, self.logs = path / "scripts", path / "logs"
        self.scripts.mkdir(parents=True)
        self.logs.mkdir()
        self.ids, self._serial = [], itertools.count()
        self.is_real_pbs = scheduler.name == "pbs" and scheduler.flavour != "slurm"
        self.tells_codes = scheduler.name != "pbs" or self.is_real_pbs
        """Slurm's qstat says only that a job is over."""

    def submission(self, code, name="job", env=None, after=(), **resources):
        job = Job(name, ["sh", "-ec", code], **({"timeout": 600} if SITE else {}) | resources)
        command = Command(job.argv, env or {}, self.path)
        if self.scheduler.is_batch:
            script = self.scripts / f"{next(self._serial)}.sh"
            part = ScriptJob(command, script.with_suffix(".result"))
            command = write_script(script, [part], [], lambda text: text == SECRET, 1 << 20)
        return Submission(job, command, self.logs, [handle.id for handle in after])

    def hold(self, *arguments, **options):
        handle = self.scheduler.submit(self.submission(*arguments, **options))
        self.ids.append(handle.id)
        return handle

    def release(self, *handles):
        self.scheduler.release([handle.id for handle in handles])

    def start(self, *arguments, **options):
        self.release(handle := self.hold(*arguments, **options))
        return handle

    def status(self, handle):
        return self.scheduler.poll([handle.id])[handle.id]

    def endings(self, *handles):
        ended = {}

        def are_over():
            answer = self.scheduler.poll([one.id for one in handles if one.id not in ended])
            ended.update((one, status) for one, status in answer.items() if status.state.is_over)
            return len(ended) == len(handles)

        eventually(are_over)
        return [ended[handle.id] for handle in handles]


def prints(handle, text):
    return eventually(lambda: handle.log.exists() and text in handle.log.read_text())


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with lab(tmp_path_factory.mktemp("conformance"), 3, "--slurm") as hosts:
        yield hosts


def example_scheduler(monkeypatch, state):
    """Loads the example plug-in so that other tests see neither its name nor its table."""
    monkeypatch.setenv("XDG_STATE_HOME", str(state))
    monkeypatch.setattr(api, "declare_table", lambda name, options: None)
    monkeypatch.setitem(api.REGISTERED, "spool", None)  # so that it is removed afterwards
    del api.REGISTERED["spool"]
    runpy.run_path(str(ROOT / "examples/plugin/fabci_example/scheduler.py"))
    return SchedulerSetup("spool").create()


def sites_scheduler(monkeypatch):
    for name, value in _SITE_VARIABLES.items():
        monkeypatch.setenv(name, value)
    chosen = Override("pipeline.scheduler", SITE, "TEST_FABCI_SCHEDULER")
    settings = load_settings(os.environ.get("TEST_FABCI_SITE", os.devnull), [chosen])
    return chosen_scheduler(settings).create()


@pytest.fixture
def bench(request, tmp_path, monkeypatch):
    with contextlib.ExitStack() as held:
        if SITE:
            scheduler = sites_scheduler(monkeypatch)
        elif request.param == "local":
            monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
            supervisor = held.enter_context(Supervisor(tmp_path / "state", Signals(), Secrets()))
            scheduler = LocalScheduler(LocalHost(supervisor, "", [0]), jobs=4)
        elif request.param == "spool":
            scheduler = example_scheduler(monkeypatch, tmp_path / "spool")
        else:
            if request.param == "pbs" and not has_pbs_clients():
                lacking("slurm-wlm-torque")
            for name, value in request.getfixturevalue("cluster").env.items():
                monkeypatch.setenv(name, value)
            scheduler = SchedulerSetup(request.param).create()
        yield (bench := Bench(scheduler, tmp_path / "it's 100%j $HOME"))
        scheduler.cancel(bench.ids)
        if request.param == "spool":
            cancel_all(scheduler, bench.scripts)


@EVERY
def test_jobs_get_their_environment_and_end_with_their_own_code_and_log(bench, monkeypatch):
    monkeypatch.setenv("INHERITED", "from fabci")
    good = bench.hold('echo "$INHERITED"; printf %s "$GIVEN" >given', env={"GIVEN": SECRET})
    bad = bench.hold("echo complaint >&2; exit 3", name="1 odd(name; $(touch x))")
    bench.release(good, bad)
    endings = [(status.state, status.code) for status in bench.endings(good, bad)]
    codes = (0, 3) if bench.tells_codes else (None, None)
    assert endings == [(JobState.ENDED, code) for code in codes]
    assert (good.log.read_text(), bad.log.read_text()) == ("from fabci\n", "complaint\n")
    assert (bench.path / "given").read_bytes() == SECRET.encode()
    files = [path for path in bench.path.rglob("*") if path.is_file()]
    assert [path.name for path in files if "s3cret" in path.read_text()] == ["given"]
    assert not list(bench.path.rglob("x"))


@EVERY
def test_output_shows_while_a_job_runs_and_cancelling_ends_it(bench):
    handle = bench.start("echo begun; exec sleep 600")
    prints(handle, "begun\n")
    assert bench.status(handle).state is JobState.RUNNING
    bench.scheduler.cancel([handle.id])
    (ending,) = bench.endings(handle)
    assert (
        ending.state is JobState.CANCELLED
        if bench.tells_codes
        else ending == JobStatus(JobState.ENDED)
    )
    bench.scheduler.cancel([handle.id])
    assert bench.status(handle).state.is_over


@BATCH
def test_a_job_waits_for_its_release_and_for_its_parents_to_succeed(bench):
    held = bench.hold("touch held")
    parent, failing = bench.hold("sleep 0.3; echo made >made"), bench.hold("exit 1")
    nodes = 1 if bench.scheduler.name == "spool" else 2
    child = bench.hold("cat made", after=[parent], nodes=nodes, cores=2, timeout=90)
    orphan = bench.hold("touch orphan", after=[parent, failing])
    bench.release(child, orphan, parent, failing)
    bench.endings(child, failing)
    assert child.log.read_text() == "made\n"
    assert bench.status(held).state is JobState.PENDING
    stuck = {JobState.NEVER if bench.tells_codes else JobState.PENDING}
    stuck |= {JobState.CANCELLED, JobState.VANISHED} if SITE else set()  # a server may delete it
    eventually(lambda: bench.status(orphan).state in stuck)
    assert not (bench.path / "held").exists() and not (bench.path / "orphan").exists()


@pytest.mark.slow
@BATCH
def test_jobs_that_are_cancelled_as_they_start_leave_no_process(bench):
    beat = 'while :; do echo >>"$0"; sleep 0.05; done'
    for number in range(8):
        handle = bench.start(f"setsid sh -c '{beat}' beats & sleep 600", name=f"job{number}")
        began = start_marker(bench.scripts / f"{number}.result")
        eventually(lambda: began.name in os.listdir(bench.scripts))  # noqa: B023, PTH208
        bench.scheduler.cancel([handle.id])
        bench.endings(handle)
        # Only a script that got TERM and saw the end of its processes writes one of these.
        # The qstat that comes with Slurm shows a job as over while it is still being ended.
        written = {f"{number}.result", f"{number}.result.none"}
        eventually(lambda: bench.is_real_pbs or written & set(os.listdir(bench.scripts)))  # noqa: B023, PTH208

    def is_quiet():
        (beats := bench.path / "beats").write_text("")
        time.sleep(0.5)
        return not beats.read_text()

    eventually(is_quiet, 30)


@LAB_ONLY
@CLUSTER
def test_a_job_gets_the_nodes_cores_queue_and_time_that_it_asks_for(bench, cluster):
    handle = bench.hold("true", "sized", nodes=2, cores=3, partition="b", timeout=61)
    shown = cluster.run("squeue", "-hj", handle.id, "-o", "%j %D %C %P %l")
    assert shown.stdout == "sized 2 6 b 2:00\n"


@BATCH
def test_jobs_that_are_gone_trouble_no_other(bench):
    cancelled, kept = bench.hold("true"), bench.hold("true")
    gone = [cancelled.id] if SITE else [cancelled.id, UNKNOWN]  # there it may be someone's job
    bench.scheduler.cancel(gone)
    bench.scheduler.release(gone)
    bench.endings(cancelled)
    answer = bench.scheduler.poll([cancelled.id, UNKNOWN, kept.id])
    assert answer[cancelled.id].state.is_over and answer[cancelled.id].code != 0
    assert (answer[UNKNOWN].state, answer[kept.id].state) == (JobState.VANISHED, JobState.PENDING)
    assert bench.scheduler.poll([UNKNOWN]) == {UNKNOWN: JobStatus(JobState.VANISHED)}


@pytest.mark.slow
@CLUSTER
def test_a_refusal_gives_the_cause(bench):
    cause = "(queue|destination)" if bench.is_real_pbs else "invalid partition specified: no;touch"
    with pytest.raises(FabciError, match=f"did not take it.*{cause}"):
        bench.hold("true", partition="no;touch x")
    assert not list(bench.path.rglob("x"))


@BATCH
def test_recovery_cancels_the_jobs_of_one_run(bench, tmp_path):
    other = Bench(bench.scheduler, tmp_path / "other")
    ours, theirs = bench.hold("true"), other.hold("true")
    bench.ids.append(theirs.id)
    (bench.scripts / "ids").write_text(f"{ours.id}\n{'' if SITE else UNKNOWN}\n")
    cancel_all(SchedulerSetup(bench.scheduler.name).create(), bench.scripts)
    assert bench.status(ours).state.is_over and bench.status(theirs).state is JobState.PENDING


@EVERY
def test_describing_a_job_submits_nothing(bench):
    submission = bench.submission("touch ran")
    expected = {"local": "sh -ec", "slurm": "sbatch ", "pbs": "qsub ", "spool": "# submit to spool"}
    assert bench.scheduler.describe(submission).startswith(expected[bench.scheduler.name])
    assert not list(bench.logs.iterdir()) and not (bench.path / "ran").exists()


@pytest.mark.slow
@LAB_ONLY
@CLUSTER
def test_a_controller_that_hangs_gives_no_answer_until_it_is_back(bench, cluster):
    handle = bench.hold("true")
    root = psutil.Process(json.loads(cluster.config.with_name("lab.json").read_text())["pid"])
    daemon = [find_program("slurmctld"), "-D", "-c"]
    (controller,) = (one for one in root.children(recursive=True) if command_of(one) == daemon)
    controller.suspend()
    try:
        assert bench.scheduler.poll([handle.id]) is None
    finally:
        controller.resume()
    assert bench.status(handle).state is JobState.PENDING


@pytest.mark.slow
@LAB_ONLY
@on("pbs")
def test_a_pipeline_runs_through_qsub(bench, cluster, ws):
    ws.write(
        "fabci.toml",
        """
        job = [
            {name = "build", run = "echo with $A_TOKEN", env = {A_TOKEN = "hush-hush"}},
            {name = "test", run = "exit 3", needs = ["build"], nodes = 2},
            {name = "publish", run = "true", needs = ["test"]},
        ]
        """,
    )
    result = ws.run("run-pipeline", "--scheduler", "pbs", env=cluster.env, code=1)
    assert ws.outcomes() == {"build": "passed", "test": "failed", "publish": "skipped"}
    assert "build | with ***" in result.text
    assert not cluster.run("squeue", "-h").stdout
