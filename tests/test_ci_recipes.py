import json
import re
import signal
import subprocess

import pytest

from fabci.config.loading import Override, load_settings
from fabci.pipelines.jobs import selected
from fabci.pipelines.planning import plan
from tests.lab.checkers import from_conda_forge, schema_checker
from tests.lab.ci_servers import RECIPES, Azure, GitHub, GitLab, Jenkins, Nightly, adopt, recipe
from tests.lab.packaged import edit, packaged_library
from tests.lab.projects import stand_in_fabtests, stand_in_libfabric
from tests.lab.workspace import eventually, require

MATRIX = """
[matrix]
compilers = "gcc"
modes = "reg"
providers = "tcp,udp"

[[matrix.include]]
compiler = "gcc-0"
provider = "tcp"
"""
TCP, UDP, NO_COMPILER = "fabtests_gcc_reg_tcp", "fabtests_gcc_reg_udp", "fabtests_gcc_0_reg_tcp"


@pytest.fixture
def cells(ws):
    """Runs a step of cells.py in a repository that has adopted the recipes."""
    ws.env |= {"FABCI_SOURCE": str(stand_in_libfabric(ws)), "TALLY": str(ws.tmp / "tally")}
    ws.env["CELL"] = TCP
    ws.write("fabci.toml", MATRIX)
    adopt(ws)

    def step(*words, code=0, **env):
        return ws.run(".ci/cells.py", *words, program="python", code=code, env=env)

    return step


@pytest.mark.parametrize(
    "system",
    [GitHub, *(pytest.param(one, marks=pytest.mark.slow) for one in (GitLab, Azure, Jenkins))],
)
def test_a_recipe_passes_fails_or_is_unstable_and_hands_on_what_it_learned(ws, cells, system):
    if system is Jenkins:
        require("groovy", "java")
    del ws.env["CELL"]
    server = system(ws)
    states = server.build(BROKEN="udp")
    assert states == {TCP: "passed", UDP: "failed", NO_COMPILER: "unstable"}, server.logs
    assert 'name="fi_second"' in server.junit[TCP] and "<failure" not in server.junit[TCP]
    assert "<failure" in server.junit[UDP]
    assert 'type="infrastructure"' in server.junit[NO_COMPILER]
    for cell in states:
        assert list(ws.tmp.glob(f"server/**/{cell}/report.html"))
    assert "nothing to clean up" in "".join(server.logs.values())

    # The next build compiles nothing, and has the durations and the history of both outcomes.
    (ws.tmp / "tally").write_text("")
    assert server.build("-t gcc") == {TCP: "passed", UDP: "passed"}
    built = len((ws.tmp / "tally").read_text().splitlines())
    assert built == (1 if system is Azure else 0)  # a failed job saves no cache there
    durations = json.loads((ws.path / "fabci-ci/plan/durations.json").read_text())
    assert set(durations["seconds"]) == {"fi_first", "fi_second"}
    kept = "../tmp/home/.local/state/fabci" if system is Jenkins else f"fabci-ci/plan/state/{UDP}"
    flaky = ws.run("history.flaky", env={"FABCI_STATE": str(ws.path / kept)})
    assert "fabtests(gcc-reg-udp): fi_second" in flaky.stdout


@pytest.mark.slow
def test_only_a_failure_that_the_report_lays_on_the_infrastructure_is_unstable(ws, cells):
    def verdict(nox, cleanup=0, **env):
        for name, code in (("nox", nox), ("cleanup", cleanup)):
            ending = ws.write(f"fabci-ci/endings/{name}", str(code))
            if code is None:
                ending.unlink()
        return cells("verdict", code=None, **env).returncode

    cells("plan", "jenkins")
    assert [verdict(0), verdict(1)] == [1, 1]  # there is no report
    cells("run")
    assert [verdict(0), verdict(1), verdict(-9), verdict(None)] == [0, 1, 1, 1]
    assert [verdict(0, 65), verdict(0, 2), verdict(0, None), verdict(1, 65)] == [65, 1, 1, 1]
    assert verdict(0, BUILD_NUMBER="2") == 1  # the report is another build's
    cells("run", CELL=NO_COMPILER)
    assert [verdict(code, CELL=NO_COMPILER) for code in (1, 2, 143)] == [65, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        'project = "ucx"\nmatrix.ucx_modes = ["devel"]\nmatrix.ucx_shards = 1',
        'project = "mine"\nrecipes.mine = { system = "make", source = ".", check = "test" }',
        'project = "mine"\nrecipes.mine = { system = "make", source = ".", check = "none" }',
    ],
    ids=["ucx", "tests", "build"],
)
def test_a_missing_compiler_makes_any_kind_of_cell_unstable(ws, cells, settings):
    ws.write("fabci.toml", f'{settings}\nmatrix.compilers = ["gcc-0"]')
    ws.env["CELL"] = cells("plan", "jenkins").stdout.strip()
    cells("run")
    cells("cleanup")
    cells("verdict", code=65)


def test_a_nox_that_fails_after_a_green_run_fails_the_cell(ws, cells):
    with (ws.path / "noxfile.py").open("a") as noxfile:
        noxfile.write("import atexit, os\nif os.environ.get('DIE'): atexit.register(os._exit, 1)")
    cells("plan", "jenkins")
    cells("run", DIE="1")
    cells("cleanup")
    assert "nox 1, fabci exit-status 0" in cells("verdict", code=1).stdout


def test_a_ucx_cell_runs_its_tests_on_jenkins_and_checks_no_timings(ws, cells):
    ws.write("ucx/bin/ucx_info", '#!/bin/sh\necho "perf=$JENKINS_TEST_PERF"; exit 1\n', 0o755)
    matrix = 'matrix = { compilers = ["gcc"], ucx_modes = ["devel"], ucx_shards = 1 }'
    ws.write("fabci.toml", f'project = "ucx"\n{matrix}\n[ucx]\nprefix = "ucx"\nonly = "_info"')
    ws.env |= {"BUILD_NUMBER": "3", "CELL": cells("plan", "jenkins").stdout.strip()}
    said = cells("run").stdout
    cells("cleanup")
    cells("verdict", code=1)
    assert "perf=0" in said


@pytest.mark.parametrize("signalled", [True, False])
def test_a_cancelled_run_ends_whether_or_not_the_signal_reaches_it(ws, cells, signalled):
    cells("plan", "jenkins")
    run = ws.start(".ci/cells.py", "run", program="python", env={"NAP": "600"})
    eventually((ws.tmp / "napping").exists)
    if signalled:
        run.send_signal(signal.SIGINT)
        run.wait()
    cells("cleanup")
    ws.finish(run)
    eventually(lambda: not ws.processes())
    assert not list(ws.path.glob("fabci-ci/state/ledgers/*"))
    assert ws.outcomes("fabtests", f"fabci-ci/results/{TCP}")["fi_second"] == "error"
    cells("verdict", code=1)


def test_session_names_are_text_and_no_two_share_a_cell(ws, cells):
    names = ["a-b", "a_b", "A-b", "$(touch pwned); `touch pwned` \"'${{ x }}", "é" * 200]
    ws.write(
        "noxfile.py",
        f"""import nox, pathlib
@nox.session(python=False)
@nox.parametrize("name", [nox.param(name, id=name) for name in {names!r}])
def odd(session, name):
    pathlib.Path("ran").write_text(name)
""",
    )
    planned = list(json.loads(cells("plan", "azure").stdout))
    assert len(planned) == len(names)
    for cell, name in zip(planned, names, strict=True):
        assert re.fullmatch(r"[a-z][a-z0-9_]{,99}", cell)
        cells("run", CELL=cell)
        assert (ws.path / "ran").read_text() == name
    assert not (ws.path / "pwned").exists()


def test_instances_are_planned_only_for_a_selection_that_says_ec2(cells):
    assert cells("plan", "jenkins", CELLS="-k tcp").stdout.split() == [TCP, NO_COMPILER]
    assert cells("plan", "jenkins", CELLS="-t ec2-tcp").stdout.startswith("ec2_")


def test_a_build_is_not_taken_to_a_checkout_in_another_place(ws, cells):
    cells("plan", "jenkins")
    cells("run")
    moved = ws.path.rename(ws.path.with_name("moved"))
    moved.with_name("work").symlink_to(moved)
    cells("run")
    assert len((ws.tmp / "tally").read_text().splitlines()) == 2
    assert len(list(moved.glob("fabci-ci/cache/fabci-*"))) == 1


def test_the_last_attempt_of_a_job_is_the_one_that_is_kept(ws, cells):
    cells("plan", "azure")
    assert "No cell has left a report" in cells("keep").stdout
    for attempt in (9, 10):
        ws.write(
            f"fabci-ci/results/results_{TCP}_{attempt}/{TCP}/state/history.sqlite", f"{attempt}"
        )
        ws.run(
            "new-report",
            "--out",
            f"fabci-ci/results/results_{TCP}_{attempt}/{TCP}",
            env={"FABCI_STATE": str(ws.state)},
        )
    cells("keep")
    assert (ws.path / f"fabci-ci/plan/state/{TCP}/history.sqlite").read_text() == "10"


def test_mistakes_are_named(ws, cells):
    assert "needs the files of the step `plan`" in cells("run", code=2).stderr
    assert "selects no session" in cells("plan", "github", CELLS="-k verbs", code=2).stderr
    assert "No closing quotation" in cells("plan", "github", CELLS="-k 'tcp", code=2).stderr
    assert "give plan azure|" in cells("plan", "travis", code=2).stderr
    assert "fabci is not on PATH" in cells("keep", PATH=str(ws.tmp), code=2).stderr
    cells("plan", "github")
    assert "CELL is '../x'" in cells("run", CELL="../x", code=2).stderr
    ws.write("fabci.toml", '[matrix]\nproviders = ["tpc"]')
    assert 'unknown provider "tpc"' in cells("plan", "github", code=2).stderr


def test_each_row_of_the_nightly_recipe_selects_jobs_that_test_something(tmp_path):
    (empty := tmp_path / "fabci.toml").touch()
    rows = recipe("upstream.yml")["jobs"]["upstream"]["strategy"]["matrix"]["include"]
    assert {row["project"] for row in rows} == {"libfabric", "ucx"}
    for row in rows:
        settings = load_settings(str(empty), [Override("pipeline.use", row["project"], "")])
        tasks = {job.argv[0] for job in selected(plan(settings, ""), [row["job"]], [])}
        assert tasks - {"build", "ucx.prepare"}, row


@pytest.mark.slow
def test_the_nightly_recipe_passes_or_fails_with_the_tree_that_it_has_checked_out(ws):
    adopt(ws)
    upstream = packaged_library(ws).rename(ws.path / "upstream")
    configure = '#!/bin/sh\nexec "$(dirname "$0")/../configure" "$@"\n'
    ws.write("upstream/contrib/configure-release", configure, 0o755)
    ws.write("fabci.toml", 'project = "libfabric"')  # the row's project counts, not the user's
    server = Nightly(ws, "distcheck")
    assert server.build() == {"distcheck": "passed"}, server.logs
    edit(upstream / "src/Makefile.am", "noinst_HEADERS = private.h\n", "")
    assert server.build() == {"distcheck": "failed"}
    assert "::error file=src/shape.c,line=2," in server.logs["distcheck"]
    assert "private.h" in (server.artifacts["results-ucx-distcheck"] / "junit.xml").read_text()


@pytest.mark.slow
def test_the_nightly_recipe_fails_for_what_fabci_does_not_understand(ws):
    steps = recipe("upstream.yml")["jobs"]["upstream"]["steps"]
    (script,) = (step["run"] for step in steps if "understand" in step.get("name", ""))

    def complaint(*task, **options):
        ws.run("new-report", *task, "--allow-empty", **options)
        done = subprocess.run(["bash", "-ec", script], cwd=ws.path, capture_output=True, text=True)
        assert bool(done.returncode) == bool(done.stderr)
        return done.stderr

    prefix = stand_in_fabtests(ws, unit={"fi_script": "true"})
    assert not complaint("run-fabtests", "--prefix", prefix)
    with (prefix / "bin/runfabtests.sh").open("a") as runner:
        runner.write("\nnovelties=(a b)\n")
    assert "has novelties=" in complaint("run-fabtests", "--prefix", prefix)

    ws.write("ucx/bin/ucx_info", "#!/bin/sh\n", 0o755)
    ws.write("tree/Makefile", f"abs_top_srcdir = {ws.path}\n")
    task = ["ucx.run-tests", "--prefix", "ucx", "--tree", "tree", "--no-valgrind"]
    for function, is_new in (("run_ucx_perftest_fault_tolerance", False), ("test_new", True)):
        ws.write("contrib/test_jenkins.sh", f"{function}() {{\n:\n}}\n")
        said = complaint(*task, env={"VALGRIND_CHECK": "yes"})
        assert function in said if is_new else not said


def test_cleanup_does_not_wait_for_success():
    for steps, condition in (
        (recipe("github.yml")["jobs"]["cell"]["steps"], "if"),
        (recipe("upstream.yml")["jobs"]["upstream"]["steps"], "if"),
        (recipe("azure.yml")["jobs"][1]["steps"], "condition"),
    ):
        (cleanup,) = [step for step in steps if " cleanup" in str(step)]
        assert cleanup[condition] == "always()"
    assert "cells.py cleanup" in str(recipe("gitlab-cells.yml")[".cell"]["after_script"])


@pytest.mark.slow
def test_actionlint_finds_nothing(tmp_path):
    require("shellcheck")
    actionlint = from_conda_forge(tmp_path / "tools", "actionlint=1.7.12") / "actionlint"
    workflows = [RECIPES / "github.yml", RECIPES / "upstream.yml"]
    done = subprocess.run([actionlint, *workflows], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_the_recipes_fit_the_published_schemas(ws, cells):
    faults = schema_checker(ws.tmp / "tools")
    generated = ws.write("cells.yml", cells("plan", "gitlab").stdout)
    gitlab = ("--data-transform", "gitlab-ci")
    azure = ("--data-transform", "azure-pipelines", "--regex-variant", "nonunicode")
    for schema, path, flags in (
        ("github-workflows", RECIPES / "github.yml", ()),
        ("github-workflows", RECIPES / "upstream.yml", ()),
        ("azure-pipelines", RECIPES / "azure.yml", azure),
        ("gitlab-ci", RECIPES / "gitlab.yml", gitlab),
        ("gitlab-ci", RECIPES / "gitlab-cells.yml", gitlab),
        ("gitlab-ci", generated, gitlab),
    ):
        assert faults(schema, path, *flags) == ""
        misspelt = re.sub(r"\b(steps|script|extends)\b", "stepz", path.read_text())
        assert "stepz" in faults(schema, ws.write("misspelt.yml", misspelt), *flags)
