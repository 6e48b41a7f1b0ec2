"""Pipelines on the lab's real Slurm. Each test also checks that the queue ends up empty."""

import contextlib
import shutil
import signal
import subprocess

import psutil
import pytest

from tests.lab.hosts import lab
from tests.lab.pipelines import job, toml, until
from tests.lab.projects import stand_in_libfabric
from tests.lab.workspace import BIN, ROOT, command_of, eventually

ON_SLURM = ("run-pipeline", "--scheduler", "slurm")
STUCK = [job("stuck", "touch running; sleep 600"), job("later", needs=["stuck"])]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with lab(tmp_path_factory.mktemp("slurm"), 3, "--slurm") as up:
        yield up


def queue(cluster, *more):
    return cluster.run("squeue", "--noheader", "--format=%j", *more).stdout.split()


@pytest.fixture
def slurm(ws, cluster):
    ws.env |= cluster.env
    yield ws
    assert queue(cluster) == []


def test_libfabric_is_built_in_one_job_and_tested_on_two_nodes_in_another(real, cluster):
    test = job("test", task="run-fabtests --filter '^fi_(msg|rdm)$'", needs=["build"], nodes=2)
    real.write("fabci.toml", toml(job("build", task="build"), {**test, "partition": "b"}))
    real.run(*ON_SLURM, env=cluster.env)
    assert set(real.suites()) == {
        "pipeline",
        "build(libfabric-gcc-reg)",
        "test/fabtests(gcc-reg-tcp-2hosts)",
    }
    server, client = real.cases()["fi_rdm"]["outputs"]
    assert (server["role"], client["role"]) == ("server on h2", "client on h3")
    assert real.cases()["fi_rdm"]["hosts"] == ["h2", "h3"]
    assert (real.path / "fabci-out" / client["log"]).exists() and queue(cluster) == []
    assert "fi_msg" in (real.path / "fabci-out/junit.xml").read_text()


def test_a_failure_before_tee_fails_a_job_and_keeps_its_log(slurm):
    code = "echo first; (echo second; exit 3) | tee /dev/stderr"
    jobs = [job("alone", code), job("off", code, pipefail=False, short=True)]
    slurm.write("fabci.toml", toml(*jobs, job("packed", code, short=True)))
    slurm.run(*ON_SLURM, code=1)
    assert slurm.outcomes() == {"alone": "failed", "off": "passed", "packed": "failed"}
    for case in slurm.cases().values():
        assert slurm.log(case["outputs"][0]).split() == ["first", "second", "second"]


def test_a_failing_build_and_a_time_limit(slurm):
    slurm.write("project/configure", "#!/bin/sh\necho 'error: no compiler'; exit 1", 0o755)
    jobs = [
        job("build", task="build --project mine --source project", cores=1),
        job("test", needs=["build"]),
        job("long", "echo working; sleep 600", timeout=1),
        job("mute", "sleep 600", silence=0.5),
        job("refused", partition="none"),
        job("fine", "test $API_TOKEN = s3cret-1", env={"API_TOKEN": "s3cret-1"}),
    ]
    slurm.write("fabci.toml", toml(*jobs, before="[recipes.mine]"))
    done = slurm.run(*ON_SLURM, code=1)
    cases = slurm.cases("pipeline")
    assert slurm.outcomes("pipeline") == {
        "build": "failed",
        "test": "skipped",
        "fine": "passed",
        "long": "error",
        "mute": "error",
        "refused": "error",
    }
    assert "error: no compiler" in slurm.cases("build(")["build"]["reason"]
    assert cases["long"]["reason"] == "timed out after 1 s" and "long | working" in done.stderr
    assert "printed nothing" in cases["mute"]["reason"]
    assert "invalid partition" in cases["refused"]["reason"].lower()


def test_a_job_that_prints_without_end_is_ended_also_in_a_pack(slurm):
    flood = "trap 'exit 0' TERM; while :; do seq 10000; sleep 0.01; done"
    jobs = [job("alone", flood), job("packed", flood, short=True), job("next", short=True)]
    slurm.write("fabci.toml", toml(*jobs, before='max_log = "100K"\npipeline.stream = false'))
    slurm.run(*ON_SLURM, code=1)
    cases = slurm.cases()
    assert cases["next"]["outcome"] == "passed"
    for case in (cases["alone"], cases["packed"]):
        assert case["reason"] == "ended with too much output"
        assert len(slurm.log(case["outputs"][0])) < 100 << 10


@pytest.mark.slow
def test_results_logs_and_reports_are_seen_despite_a_cache_of_missing_files(slurm):
    library, source = slurm.tmp / "cache.so", ROOT / "tests/lab/negative_cache.c"
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", library], check=True)
    task = job("task", task="run-loopback-app --command true", cores=1)
    jobs = [job("run", "sleep 0.5; echo said"), task]
    slurm.write("fabci.toml", toml(*({**one, "env": {"LD_PRELOAD": ""}} for one in jobs)))
    cached = {"LD_PRELOAD": str(library), "NEGATIVE_CACHE": str(slurm.path / "fabci-out")}
    env = {**cached, "FABCI_PIPELINE_RESULT_DELAY": "1"}
    assert "run | said" in slurm.run(*ON_SLURM, env=env, fork=False).stderr
    assert list(slurm.outcomes("task/").values()) == ["passed"]


def test_a_job_that_is_cancelled_from_outside(slurm, cluster):
    slurm.write("fabci.toml", toml(*STUCK))
    running = slurm.start(*ON_SLURM)
    eventually((slurm.path / "running").exists)
    cluster.run("scancel", "--name=stuck")
    slurm.finish(running, 65)
    assert slurm.cases()["stuck"]["reason"].startswith("it was cancelled")
    assert slurm.outcomes()["later"] == "skipped"


@pytest.mark.slow
def test_slurms_own_time_limit(slurm, cluster):
    slurm.write("fabci.toml", toml(*STUCK))
    running = slurm.start(*ON_SLURM)
    eventually((slurm.path / "running").exists)
    (number,) = cluster.run("squeue", "-h", "-o%i", "--name=stuck").stdout.split()
    cluster.run("scontrol", "update", f"job={number}", "EndTime=now+1")
    slurm.finish(running, 1)
    assert "time limit" in slurm.cases()["stuck"]["reason"]


def test_a_submission_is_tried_again_when_the_controller_is_down(slurm, cluster):
    real = shutil.which("sbatch", path=slurm.env["PATH"])
    once = "mkdir down 2>/dev/null && { echo 'Unable to contact slurm controller' >&2; exit 1; }"
    shim = slurm.write("bin/sbatch", f'#!/bin/sh\n{once}\nexec {real} "$@"', 0o755)
    slurm.run(
        "slurm-batch", "--command", "true", env={"PATH": f"{shim.parent}:{slurm.env['PATH']}"}
    )
    assert (slurm.path / "down").exists() and slurm.only_case()["outcome"] == "passed"


def test_ctrl_c(slurm):
    slurm.write("fabci.toml", toml(*STUCK))
    running = slurm.start(*ON_SLURM)
    eventually((slurm.path / "running").exists)
    running.send_signal(signal.SIGINT)
    slurm.finish(running, 130)
    assert slurm.cases()["(suite)"]["reason"].startswith("interrupted by SIGINT")


def test_cleanup_after_sigkill_spares_other_jobs(slurm, cluster):
    cluster.run("sbatch", "--hold", "--job-name=theirs", "--wrap=true")
    slurm.write("fabci.toml", toml(*STUCK))
    running = slurm.start(*ON_SLURM)
    eventually((slurm.path / "running").exists)
    (watchdog,) = [one for one in slurm.processes() if "fabci-watchdog" in command_of(one)]
    watchdog.kill()
    running.kill()
    slurm.finish(running, -9)
    assert sorted(queue(cluster)) == ["later", "stuck", "theirs"]
    slurm.run("exit-status", code=1)
    assert "removed slurm jobs" in slurm.run("cleanup").stdout
    assert queue(cluster) == ["theirs"]
    cluster.run("scancel", "--name=theirs")


def test_short_jobs_share_an_allocation_and_the_queue_is_capped(slurm):
    tell = "squeue -h -t PD,R | wc -l >> queued; test {n} != 2"
    numbers = {"n": list("12345")}
    jobs = [
        job("tiny", tell, matrix=numbers, short=True),
        job("next", matrix={"n": ["1", "2"]}, needs=["tiny"]),
    ]
    slurm.write("fabci.toml", toml(*jobs, before="pipeline.pack = 3"))
    slurm.run(*ON_SLURM, "--jobs", 1, code=1)
    cases = slurm.cases()
    assert len({cases[f"tiny({n})"]["outputs"][0]["role"] for n in numbers["n"]}) == 2
    assert set((slurm.path / "queued").read_text().split()) == {"1"}
    bad = {name: case["outcome"] for name, case in cases.items() if case["outcome"] != "passed"}
    assert bad == {"tiny(2)": "failed", "next(2)": "skipped"}


def test_a_retry_takes_the_dependents_with_it(slurm):
    flaky = job("flaky", "mkdir once && exit 1; touch made", retries=1)
    slurm.write("fabci.toml", toml(flaky, job("next", "test -e made", needs=["flaky"])))
    slurm.run(*ON_SLURM)
    assert slurm.outcomes() == {"flaky": "passed", "next": "passed"}


def test_a_detached_pipeline_runs_by_itself_and_is_collected_later(slurm, cluster):
    slurm.write("fabci.toml", toml(job("a", until("go")), job("b", "touch done", needs=["a"])))
    slurm.run(*ON_SLURM, "--detach")
    assert "kept until" in slurm.run("cleanup").stdout
    assert "pending" in slurm.run("pipeline.status").stdout.splitlines()[1]
    slurm.run("exit-status", code=1)
    assert "has a detached pipeline" in slurm.run(*ON_SLURM, code=2).stderr
    slurm.write("go", "")
    eventually(lambda: not queue(cluster))
    slurm.run("pipeline.wait")
    assert slurm.outcomes() == {"a": "passed", "b": "passed"}


def test_without_fabci_a_job_keeps_its_time_and_its_report_stops_its_dependents(slurm, cluster):
    hidden = f"{BIN}/fabci run-loopback-app --command false || true"
    jobs = [
        job("long", "trap '' TERM; setsid sleep 600 & sleep 600", timeout=1),
        job("hides", hidden),
        job("deploy", "touch deployed", needs=["hides"]),
        job("again", "echo >> tries; test ! -e fabci.toml", retries=1),
    ]
    slurm.write("fabci.toml", toml(*jobs))
    slurm.run(*ON_SLURM, "--detach")
    eventually(lambda: set(queue(cluster)) <= {"deploy"})
    slurm.run("pipeline.wait", "--out", slurm.path / "fabci-out", cwd=slurm.tmp, code=1)
    cases = slurm.cases("pipeline")
    assert cases["long"]["reason"] == "timed out after 1 s"
    assert "run-pipeline --scheduler slurm" in cases["long"]["reproduce"]
    assert (slurm.path / "tries").read_text() == "\n\n" and not (slurm.path / "deployed").exists()


def test_slurm_batch_and_cancel(slurm):
    slurm.run("slurm-batch", "--command", "echo $SLURM_JOB_NUM_NODES", "--nodes", 2, "--name", "n")
    output = slurm.only_case()["outputs"][0]
    assert slurm.log(output) == "2\n" and output["log"].endswith(f"/n-{output['role'][4:]}.out")
    slurm.run("slurm-batch", "--command", "touch running; sleep 600", "--name", "n", "--detach")
    eventually((slurm.path / "running").exists)
    slurm.run("pipeline.cancel", code=65)
    assert slurm.only_case()["reason"].startswith("it was cancelled")


def test_slurm_build_makes_a_job_of_each_mode(slurm):
    slurm.env |= {"TALLY": str(slurm.tmp / "tally")}
    build = ("pipeline.slurm-build", "--source", stand_in_libfabric(slurm), "--hardware", "ib")
    assert 'Did you mean "dbg"' in slurm.run(*build, "--modes", "debug", code=2).stderr
    slurm.run(*build, "--modes", "reg,dbg", "--partition", "b")
    jobs = {f"libfabric-gcc-ib-{mode}": "passed" for mode in ("reg", "dbg")}
    assert slurm.outcomes("slurm-build") == jobs
    assert "from the cache" in slurm.run("build", *build[1:], "--mode", "dbg").stderr


@pytest.mark.parametrize("with_watchdog", [False, True])
def test_resume_submits_no_job_twice(slurm, cluster, with_watchdog):
    jobs = [
        job("first", "echo first >>runs"),
        job("stuck", f"echo stuck >>runs; touch running; {until('go')}", needs=["first"]),
        job("later", "echo later >>runs", needs=["stuck"]),
    ]
    slurm.write("fabci.toml", toml(*jobs))
    process = slurm.start(*ON_SLURM)
    eventually((slurm.path / "running").exists)
    before = set(queue(cluster, "--format=%i"))
    # A controller's machine that goes down takes its watchdog with it.
    for one in [] if with_watchdog else psutil.Process(process.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            one.kill()
    process.kill()
    slurm.finish(process, code=-9)
    if with_watchdog:
        eventually(lambda: not queue(cluster))
    process = slurm.start(*ON_SLURM, "--resume")
    if not with_watchdog:
        eventually(lambda: "following" in process.stderr.readline())
        slurm.run("cleanup")
        assert set(queue(cluster, "--format=%i")) == before
    slurm.write("go", "")
    slurm.finish(process)
    assert (slurm.path / "runs").read_text().split() == [
        "first",
        *["stuck"] * (1 + with_watchdog),
        "later",
    ]
    assert set(slurm.outcomes().values()) == {"passed"}
