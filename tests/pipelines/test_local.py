import signal

from tests.lab.hosts import lab
from tests.lab.pipelines import job, toml, until
from tests.lab.projects import commit, git, stand_in_libfabric
from tests.lab.workspace import BIN, eventually


def test_a_job_starts_when_its_own_needs_are_met_and_a_failure_skips_only_its_dependents(ws):
    jobs = [
        job("slow", until("went-on")),
        job("quick"),
        job("next", "touch went-on", needs=["quick"]),
        job("broken", "echo '<why>'; false; echo not reached", needs=["next"]),
        job("child", needs=["broken", "slow"]),
        job("grandchild", needs=["child"]),
    ]
    ws.write("fabci.toml", toml(*jobs, before='known_failures = [{test = "bro*", reason = "x"}]'))
    ws.run("run-loopback-app", "--command", "false", code=1)
    done = ws.run("run-pipeline", "--jobs", 2, code=1)
    cases = ws.cases()
    assert list(ws.suites()) == ["pipeline"] and "broken | <why>" in done.stderr
    assert [cases[name]["outcome"] for name in ("slow", "next")] == ["passed"] * 2
    assert cases["broken"]["outputs"][0]["excerpt"].strip() == "<why>"
    assert cases["grandchild"]["reason"] == 'not run: it depends on "broken", which failed'
    assert "--job broken" in cases["broken"]["reproduce"]


def test_the_pool_is_limited_by_cores(ws):
    alone = "mkdir busy; sleep 0.2; rmdir busy"
    ws.write("fabci.toml", toml(job("wide", alone, cores=4096, matrix={"n": ["1", "2", "3"]})))
    ws.run("run-pipeline")
    assert len(ws.cases()) == 3


def test_reports_of_jobs_are_merged_and_outrank_their_exit_codes(ws):
    swallowed = f"{BIN}/fabci run-loopback-app --command false --name two || true"
    jobs = [job("a", task="run-loopback-app --command 'echo hi' --name one"), job("b", swallowed)]
    ws.write("fabci.toml", toml(*jobs))
    ws.run("run-pipeline", code=1)
    assert ws.outcomes() == {"a": "passed", "one": "passed", "b": "failed", "two": "failed"}
    assert ws.log(ws.cases("a/")["one"]["outputs"][0]) == "hi\n"


def test_limits_retries_and_secrets(ws):
    jobs = [
        job("long", "while echo; do sleep 0.1; done", timeout=1, silence=30, retries=0),
        job("mute", "echo hi; sleep 600", silence=0.5, retries=0),
        job("flaky", "echo $API_TOKEN; test -e once || { touch once; exit 3; }"),
        job("after", needs=["flaky"]),
    ]
    ws.write("fabci.toml", toml(*jobs))
    done = ws.run(
        "run-pipeline", "--retries", 1, "--jobs", 3, env={"API_TOKEN": "s3cret-1"}, code=1
    )
    cases = ws.cases()
    assert cases["long"]["reason"] == "timed out after 1 s"
    assert cases["mute"]["reason"] == "timed out: it printed nothing for 0.5 s"
    assert cases["flaky"]["reason"].startswith("flaky: passed on attempt 2")
    attempts = [*cases["flaky"]["earlier"], cases["flaky"]]
    assert [ws.log(*one["outputs"]) for one in attempts] == ["********\n"] * 2
    assert cases["after"]["outcome"] == "passed" and "s3cret" not in done.text


def test_a_secret_in_a_jobs_own_command_reaches_no_report(ws):
    task = "run-loopback-app --command false --env B_TOKEN=s3cret-2"
    shell = job("a", "export A_TOKEN=s3cret-1; echo $A_TOKEN; exit 1")
    ws.write("fabci.toml", f'{toml(shell)}\n[[job]]\nname = "b"\ntask = "{task}"\n')
    said = ws.run("run-pipeline", code=1).text
    files = [path.read_text() for path in (ws.path / "fabci-out").rglob("*") if path.is_file()]
    assert "A_TOKEN=***; echo" in said and "s3cret" not in said + "".join(files)


def test_a_newer_run_supersedes_the_older(ws):
    ws.write(
        "fabci.toml", toml(job("a", "mkdir first || exit 0; sleep 600"), job("b", needs=["a"]))
    )
    older = ws.start("run-pipeline", "--supersede", "pr/7", "--out", "older")
    eventually((ws.path / "first").exists)
    ws.run("run-pipeline", "--supersede", "pr/8", "--out", "other")
    assert "another fabci is running" in ws.run("run-pipeline", "--out", "older", code=2).stderr
    ws.run("run-pipeline", "--supersede", "pr/7")
    ws.finish(older, 128 + signal.SIGTERM)
    assert ws.cases(out="older")["(suite)"]["reason"] == "interrupted by SIGTERM; 1 never started"


def test_a_change_is_skipped_or_known_as_a_release_and_the_finalizers_run(ws):
    steps = [("always", "touch always"), ("release", "touch saved"), ("weekly", "touch mailed")]
    after = (
        f"""[[pipeline.after]]\nwhen = "{when}"\ntask = "run-loopback-app --command '{run}'"\n"""
        for when, run in steps
    )
    before = "pipeline.examine_change = true\n" + "".join(after)
    ws.write("fabci.toml", toml(job("a", "echo $RELEASE $RELEASE_NUM; false"), before=before))
    ws.write(".gitignore", "always\nsaved\n")
    commit(ws.write("configure.ac", "AC_INIT([libfabric], [2.1.0])\n").parent)
    git(ws.path, "checkout", "-qb", "change")
    commit(ws.write("man/fi.7", "new").parents[1])
    env = {"FABCI_CHANGE_BASE": "main"}
    ws.run("run-pipeline", env=env)
    assert ws.outcomes("pipeline") == {"(suite)": "skipped"}
    assert (ws.path / "always").exists() and not (ws.path / "saved").exists()
    commit(ws.write("configure.ac", "AC_INIT([libfabric], [2.2.0])\n").parent)
    assert "a | true 2.2.0" in ws.run("run-pipeline", env=env, code=1).stderr
    assert (ws.path / "saved").exists() and not (ws.path / "mailed").exists()


def test_a_bad_task_is_refused_before_anything_starts(ws):
    ws.write("fabci.toml", toml(job("a", "touch ran"), job("b", task="build --mdoe dbg")))
    assert 'job "b": unknown flag "--mdoe"' in ws.run("run-pipeline", code=2).stderr
    assert not (ws.path / "ran").exists() and not (ws.path / "fabci-out").exists()


def test_without_jobs_the_plan_is_the_matrix_that_nox_lists(ws):
    source = stand_in_libfabric(ws)
    matrix = 'matrix = { compilers = ["gcc"], modes = ["reg"], providers = ["tcp", "udp"] }'
    ws.write("fabci.toml", f'source = "{source}"\nfabtests.suite = ["unit"]\n{matrix}')
    listed = ws.run("-l", program="nox").stdout
    ws.run("run-pipeline", env={"TALLY": str(ws.tmp / "tally")})
    build, *cells = ws.cases("pipeline")
    assert build == "build(gcc-reg)" and len((ws.tmp / "tally").read_text().splitlines()) == 1
    assert len(cells) == 2 and all(f"* {cell} " in listed for cell in cells)


def test_nox_lists_and_runs_the_jobs(ws):
    ws.write("fabci.toml", toml(job("a", "touch a"), job("b", "test -e a", needs=["a"]), job("c")))
    ws.run("-s", "job(b)", "job(c)", program="nox")
    assert ws.outcomes() == dict.fromkeys("abc", "passed")


def test_a_site_tests_this_checkout_and_one_that_is_down_is_65(ws, tmp_path):
    sites = f'sites.up = {{ host = "h1", fabci = "{BIN}/fabci" }}\nsites.down = {{}}'
    there = job(
        "there",
        task="run-loopback-app --command 'cat change' --name cat",
        site="up",
        directory="sub",
    )
    jobs = [there, job("gone", site="down"), job("here", needs=["there"])]
    jobs.append(job("piped", "if false | cat; then exit 1; fi", site="up"))
    ws.write("fabci.toml", toml(*jobs, before=sites))
    commit(ws.write("sub/change", "mine").parents[1])
    with lab(tmp_path, 1) as hosts:
        ws.run(
            "run-pipeline",
            env={**hosts.env, "FABCI_SSH_FORWARD": "FABCI_STATE,PYTHONPATH"},
            code=65,
        )
        eventually(lambda: not hosts.processes())
    assert ws.outcomes() == {
        **dict.fromkeys(["there", "cat", "here", "piped"], "passed"),
        "gone": "error",
    }
    assert ws.log(ws.cases()["cat"]["outputs"][0]) == "mine"
