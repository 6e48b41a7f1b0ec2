"""The shipped pipelines. INTEL lists the stages of Intel's Jenkinsfile for libfabric."""

from collections import Counter

import pytest

from fabci.config.loading import Override, load_settings
from fabci.pipelines.jobs import selected
from fabci.pipelines.planning import plan
from fabci.tasks import namespace
from tests.manual.pages import DOCS, code_spans, tables

MODES = ("reg", "dbg", "dl")
BOTH = "squirtle,totodile"
CACHES = ("", "FI_MR_CACHE_MAX_COUNT=0", "FI_MR_CACHE_MONITOR=userfaultfd")
DSA = "FI_LOG_LEVEL=warn FI_SHM_DISABLE_CMA=1 FI_SHM_USE_DSA_SAR=1"
P2P = "FI_HMEM_DISABLE_P2P=1"


def builds(hardware, partition, *more):
    own = [(f"build {mode}", hardware, partition, 1, "") for mode in MODES]
    return own + [(f"build {project}", hardware, where, 1, "") for project, where in more]


def fabtests(provider, hardware, partition, nodes, *envs):
    cells = [(mode, env) for mode in MODES for env in envs or [""]]
    return [(f"{provider} {mode}", hardware, partition, nodes, env) for mode, env in cells]


def each(whats, hardware, partition, nodes=2, env=""):
    return [(what, hardware, partition, nodes, env) for what in whats]


INTEL = {
    "build-water": builds("water", "water", ("mpich", BOTH), ("sos", "water")),
    "build-grass": builds("grass", "grass", ("mpich", "grass"), ("sos", "grass")),
    "build-electric": builds("electric", "electric"),
    "build-ucx": builds("ucx", "totodile"),
    "build-cuda": builds("cyndaquil", "cyndaquil") + builds("quilava", "quilava"),
    "build-iouring": builds("ivysaur", "ivysaur"),
    "build-daos": each(["build"], "daos", "", 1),
    "build-gpu": each(["build"], "gpu", "fabrics-ci", 1),
    "MPI_verbs-rxm_IMB": each([f"imb verbs-rxm impi {n}" for n in "123"], "water", BOTH),
    "MPI_verbs-rxm_OSU": each(["osu verbs-rxm impi", "osu verbs-rxm mpich"], "water", BOTH),
    "MPI_tcp": each(
        [*(f"imb tcp impi {n}" for n in "123"), "osu tcp impi", "osu tcp mpich"],
        "grass",
        "bulbasaur",
    ),
    "tcp": fabtests("tcp", "grass", "bulbasaur", 2),
    "tcp-iouring": fabtests("tcp", "ivysaur", "ivysaur", 2, "FI_TCP_IO_URING=1"),
    "verbs-rxm": fabtests("verbs-rxm", "water", BOTH, 2, *CACHES),
    "verbs-rxd": fabtests("verbs-rxd", "water", "squirtle", 2, *CACHES),
    "udp": fabtests("udp", "grass", "bulbasaur", 2),
    "shm": fabtests("shm", "grass", "bulbasaur", 1, "", "FI_SHM_DISABLE_CMA=1"),
    "sockets": fabtests("sockets", "grass", "bulbasaur", 2),
    "ucx": fabtests("ucx", "ucx", "totodile", 2),
    "psm3": fabtests("psm3", "water", "squirtle", 2, "PSM3_IDENTIFY=1"),
    "mpichtestsuite": each(
        ["mpichtestsuite tcp mpich", "mpichtestsuite verbs-rxm mpich"], "water", BOTH
    ),
    "SHMEM_grass": each(["shmem tcp"], "grass", "grass"),
    "SHMEM_water": each(["shmem verbs-rxm", "shmem sockets"], "water", BOTH),
    "multinode_performance": each(["multinode tcp"], "grass", "bulbasaur"),
    "oneCCL": [
        ("oneccl verbs", "water", BOTH, 2, ""),
        ("oneccl shm", "grass", "bulbasaur", 1, ""),
        ("oneccl psm3", "water", "squirtle", 2, ""),
        ("oneccl tcp", "grass", "bulbasaur", 2, ""),
        ("oneccl shm", "electric", "pikachu", 1, f"CCL_ATL_SHM=1 {DSA}"),
    ],
    "oneCCL-GPU-v3": each(
        [f"onecclgpu {one}" for one in ("tcp", "psm3", "verbs")], "gpu", "fabrics-ci", 2, P2P
    ),
    "daos_tcp": each(["daos tcp-rxm"], "daos", "", 1),
    "daos_verbs": each(["daos verbs-rxm"], "daos", "", 1),
    "DMABUF-Tests": [("dmabuf verbs-rxm", "gpu", "fabrics-ci", nodes, "") for nodes in (1, 2)],
    "cuda-shm-v1": each(["shm h2d cuda", "shm d2d cuda"], "cyndaquil", "cyndaquil", 1),
    "cuda-shm-v2": each(["shm h2d cuda", "shm d2d cuda"], "quilava", "quilava", 1),
    "ze-shm-v3": each(
        [f"shm {way} ze" for way in ("h2d", "d2d", "xd2d")], "gpu", "fabrics-ci", 1, P2P
    ),
    "dsa": fabtests("shm", "electric", "pikachu", 1, DSA),
}
WEEKLY_TOO = each(["mpichtestsuite tcp impi", "mpichtestsuite verbs-rxm impi"], "water", BOTH)
TELLING = ("project", "test", "provider", "mpi", "group", "memory", "device", "mode")


def shipped(name, tmp_path):
    (tmp_path / "empty.toml").touch()
    return plan(
        load_settings(str(tmp_path / "empty.toml"), [Override("pipeline.use", name, "")]), ""
    )


def summary(job):
    flags = namespace[job.argv[0]].parse(job.argv[1:])
    words = ["build"] * (job.argv[0] == "build") + [
        "".join(flags[n]) for n in TELLING if n in flags
    ]
    env = " ".join(f"{k}={v}" for k, v in sorted(job.env.items()) if not k.startswith("FABCI_"))
    return " ".join(words), job.env["FABCI_HARDWARE"], job.partition, job.nodes, env


@pytest.mark.parametrize("weekly", [False, True])
def test_intels_pipeline_has_every_stage(tmp_path, monkeypatch, weekly):
    monkeypatch.setenv("WEEKLY", str(weekly).lower())
    jobs, found = shipped("intel", tmp_path), {stage: [] for stage in INTEL}
    for job in jobs:
        found[max((stage for stage in INTEL if job.name.startswith(stage)), key=len)].append(job)
    for stage, cells in INTEL.items():
        more = WEEKLY_TOO if weekly and stage == "mpichtestsuite" else []
        assert Counter(map(summary, found[stage])) == Counter(cells + more), stage
    assert {job.timeout for job in jobs} == {21600 if weekly else 7200}
    sites = {job.env["FABCI_HARDWARE"]: job.site for job in jobs if job.site}
    assert sites == {"daos": "daos", "gpu": "ze"}


def test_intels_fabtests_run_strict(tmp_path):
    fabtests = [job.argv for job in shipped("intel", tmp_path) if job.argv[0] == "run-fabtests"]
    assert fabtests and all(namespace[task].parse(flags)["strict"] for task, *flags in fabtests)


def test_each_of_intels_tests_waits_for_its_own_build_only(tmp_path):
    jobs = {job.name: job for job in shipped("intel", tmp_path)}
    for job in (job for job in jobs.values() if job.argv[0] != "build"):
        (build,) = (jobs[name] for name in job.needs)
        assert build.env["FABCI_HARDWARE"] == job.env["FABCI_HARDWARE"]
        modes = [
            namespace[one.argv[0]].parse(one.argv[1:]).get("mode", "reg") for one in (job, build)
        ]
        assert modes[0] == modes[1]


def test_a_site_renames_partitions_and_adds_jobs(ws):
    ws.write("fabci.toml", 'pipeline.partitions.squirtle = "ib"\n[[job]]\nname = "ours"\nrun = "x"')
    shown = ws.run(
        "run-pipeline", "--use", "intel", "--job", "verbs-rxm(dl-c*", "--job", "ours", "--dry-run"
    )
    assert shown.stdout.count("sbatch ") == 3 and "--partition=ib,totodile" in shown.stdout
    assert "'--dependency=afterok:<build-water(dl)>'" in shown.stdout


def test_what_could_be_named_in_ucxs_pipeline_still_selects_the_same_jobs(tmp_path):
    jobs = shipped("ucx", tmp_path)

    def chosen(*names, tags=()):
        return {job.name: job.needs for job in selected(jobs, names, tags)}

    builds = {f"build({mode})": [] for mode in ("devel", "release")}
    tests = {f"tests({name[6:-1]}-{n})": [name] for name in builds for n in range(4)}
    assert chosen("build") == chosen(tags=["build"]) == builds
    assert chosen("tests") == chosen(tags=["test"]) == builds | tests
    assert chosen("distcheck") == {"distcheck": []} and "distcheck" in chosen(tags=["check"])
    for mode in ("devel", "release"):
        assert chosen(tags=[mode]).keys() == {name for name in builds | tests if mode in name}


@pytest.mark.parametrize("name", ["libfabric", "ucx"])
def test_every_job_of_a_pull_request_has_a_real_task_flags_and_settings(tmp_path, name):
    for job in shipped(name, tmp_path):
        task = namespace[job.argv[0]]
        given = task.parse(job.argv[1:])
        overrides = [
            Override(key, value, job.name)
            for flag, value in given.items()
            if (key := task.flags[flag].setting)
        ]
        load_settings(
            str(tmp_path / "empty.toml"), [Override("pipeline.use", name, ""), *overrides]
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["libfabric", "ucx"])
def test_every_job_of_a_pull_request_can_be_run_dry(ws, name):
    for job in shipped(name, ws.tmp):
        env = {**job.env, "FABCI_PIPELINE_USE": name}
        assert ws.run(*job.argv, "--dry-run", env=env).text, job.name


@pytest.mark.parametrize("name", ["libfabric", "ucx"])
def test_the_table_of_upstreams_jobs_names_exactly_the_pipelines_jobs(tmp_path, name):
    section = (DOCS / "migration.md").read_text().lower().partition(f"## {name}'s jobs")[2]
    cells = [row["pipeline's job"] for row in tables(section)[0]]
    named = {span.partition("(")[0] for cell in cells for span in code_spans(cell)}
    assert named == {job.name.partition("(")[0] for job in shipped(name, tmp_path)}
