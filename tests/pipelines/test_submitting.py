import os
import re
import shlex
import subprocess

import pytest

from fabci.model.errors import UsageError
from fabci.pipelines import shell_code
from tests.lab.easyconfigs import easyconfig, program, use_easybuild
from tests.lab.hosts import lab
from tests.lab.projects import commit, git, quick_project
from tests.lab.workspace import Workspace

RESOLVE, PARALLEL = "pipeline.resolve-dependencies", "pipeline.build-easyconfigs-in-parallel"
ON_SLURM = ("--scheduler", "slurm", "--dry-run")
OPTARCH = "GCC:O3 -mtune=generic;Intel:O3 -xHost"
AWKWARD = 'it\'s "100%" $(touch ran) `touch ran` \\ %(spec)s'
slow = pytest.mark.slow


@pytest.fixture
def eb(ws):
    return use_easybuild(ws)


@pytest.fixture(scope="module")
def unchanged(tmp_path_factory):
    """For dry runs, each of which several tests read."""
    return use_easybuild(Workspace(tmp_path_factory.mktemp("easybuild")))


class Shown:
    """A dry run on Slurm."""

    def __init__(self, ws, *arguments):
        text = ws.run(*arguments, *ON_SLURM).stdout
        self.template = re.search(r"^# template: (.*)", text, re.M)[1]
        self.needs, self.sbatch, self.script = {}, {}, {}
        jobs = re.findall(r"^# (\S+)(?: needs (.*))?\nsbatch (.*)\n# which runs: (.*)", text, re.M)
        for name, needs, sbatch, command in jobs:
            self.needs[name] = needs.split(", ") if needs else []
            self.sbatch[name] = dict(word.partition("=")[::2] for word in shlex.split(sbatch))
            self.script[name] = shlex.split(command)[-1]


@pytest.fixture(scope="module")
def retained(unchanged):
    spec = ("--spec", "ecs/gzip-1.4-GCC-4.6.3.eb")
    return Shown(unchanged, "submit-jobs", *spec, "--retain-all-deps", "--cores", 3)


def test_installed_dependencies_can_be_retained_and_come_first(retained):
    names = list(retained.needs)
    assert set(names[:2]) == {"GCC-4.6.3", "intel-2018a"}
    assert names[2:] == ["toy-0.0-deps", "gzip-1.4-GCC-4.6.3"]
    assert retained.needs["GCC-4.6.3"] == retained.needs["intel-2018a"] == []


def test_each_job_gives_its_easyconfig_to_eb(retained, unchanged):
    for name, script in retained.script.items():
        assert f"eb {unchanged.path}/ecs/{name}.eb " in script


def test_only_a_hidden_module_is_flagged(retained):
    assert [name for name, text in retained.script.items() if " --hidden " in text] == [
        "toy-0.0-deps"
    ]


def test_every_job_gets_the_cores_and_a_day(retained):
    asked = {(sbatch["--ntasks"], sbatch["--time"]) for sbatch in retained.sbatch.values()}
    assert asked == {("3", "1440")}


def test_an_external_module_is_no_dependency(retained):
    assert retained.needs["toy-0.0-deps"] == ["intel-2018a"]


def test_a_job_waits_for_its_hidden_dependency_and_its_toolchain(retained):
    assert retained.needs["gzip-1.4-GCC-4.6.3"] == ["toy-0.0-deps", "GCC-4.6.3"]


def test_a_dry_run_fetches_and_creates_nothing(forwarding, retained, unchanged):
    assert not (unchanged.path / "fabci-out").exists() and not unchanged.leftovers()
    assert [path.name for path in (unchanged.path / "eb").iterdir()] == ["modules"]


def test_an_installed_toolchain_gets_no_job_and_the_template_is_filled(eb):
    spec = eb.path / "ecs/gzip-1.5-foss-2018a.eb"
    eb.run(PARALLEL, "--spec", spec, "--template", "echo '%(spec)s'", "--no-prepare")
    case = eb.only_case()
    assert case["name"] == "gzip-1.5-foss-2018a" and eb.log(case["outputs"][0]) == f"{spec}\n"
    assert not (eb.path / "eb/software").exists()


@pytest.fixture(scope="module")
def forced(unchanged):
    specs = ("--spec", "ecs/gzip-1.5-foss-2018a.eb", "--spec", "ecs/foss-2018a.eb", "--force")
    limits = ("--cores", 3, "--walltime", "5h", "--output-dir", "there")
    return Shown(unchanged, PARALLEL, *specs, *limits, "--template", "echo '%(spec)s'")


def test_what_is_forced_gets_a_job_though_it_is_installed(forced):
    names = [sbatch["--job-name"] for sbatch in forced.sbatch.values()]
    assert names == ["foss-2018a", "gzip-1.5-foss-2018a"]


def test_what_slurm_is_asked_for(forced, unchanged):
    name = "gzip-1.5-foss-2018a"
    expected = {
        "--dependency": "afterok:<foss-2018a>",
        "--hold": "",
        "--job-name": name,
        "--nodes": "1",
        "--ntasks": "3",
        "--output": f"{unchanged.path}/there/{name}-%j.out",
        "--time": "300",
    }
    assert expected.items() <= forced.sbatch[name].items()
    assert forced.script[name] == f"echo '{unchanged.path}/ecs/{name}.eb'"


@pytest.fixture(scope="module")
def forwarding(unchanged):
    options = f'--debug --tmpdir /tmp --optarch="{OPTARCH}" --parallel=2'
    options += f" --try-toolchain=GCC,4.6.3 --robot {unchanged.tmp} --job --job-cores=3"
    return Shown(unchanged, "submit-jobs", "--spec", "ecs/toy-0.0.eb", f"--options={options}")


@pytest.mark.parametrize(
    "part",
    [
        *(" --debug ", " --tmpdir='/tmp' ", " --parallel='2' ", f" --optarch='{OPTARCH}' "),
        *("eb %(spec)s ", " %(add_opts)s ", " --testoutput=%(output_dir)s", " --disable-job "),
    ],
)
def test_the_usual_template_has(forwarding, part):
    assert part in forwarding.template


@pytest.mark.parametrize("part", ["--job", "--job-cores", "--try-toolchain", "--robot", "{path}"])
def test_job_robot_and_try_options_are_not_forwarded(forwarding, unchanged, part):
    for text in (forwarding.template, *forwarding.script.values()):
        assert part.format(path=unchanged.tmp) not in text


def test_they_have_their_effect_before_the_jobs(forwarding):
    assert forwarding.sbatch["toy-0.0-GCC-4.6.3"]["--ntasks"] == "3"


@slow
def test_a_custom_command_stands_in_for_eb(eb):
    command = ("--command", "/just/testing/bin/eb --debug")
    shown = Shown(eb, "submit-jobs", "--spec", "ecs/toy-0.0.eb", *command)
    assert " && /just/testing/bin/eb --debug %(spec)s " in shown.template


def test_sources_and_the_install_directory_come_first_and_options_arrive_exactly(eb):
    check = "test -d eb/software/toy/0.0 -a -f eb/sources/t/toy/toy-0.0.c && printf '%s\\n'"
    options = shlex.join(["-df", "--test-report-env-f=A", "--optarch", AWKWARD, "--parallel=2"])
    eb.run("submit-jobs", "--spec", "ecs/toy-0.0.eb", "--command", check, f"--options={options}")
    assert eb.log(eb.only_case()["outputs"][0]).splitlines() == [
        f"{eb.path}/ecs/toy-0.0.eb",
        *("--debug", "--force", "--test-report-env-filter=A", f"--optarch={AWKWARD}"),
        *("--parallel=2", "--disable-job", f"--testoutput={eb.path}/fabci-out/logs/builds/toy-0.0"),
    ]


@slow
def test_the_install_directory_can_be_left_to_the_job(eb):
    eb.run(
        "submit-jobs", "--spec", "ecs/toy-0.0.eb", "--command=true", "--no-pre-create-installdir"
    )
    assert eb.outcomes() == {"toy-0.0": "passed"}
    assert (eb.path / "eb/sources/t/toy/toy-0.0.c").exists()
    assert not (eb.path / "eb/software/toy").exists()


def test_without_easybuild_the_error_says_how_to_get_it(ws):
    ws.write("easybuild/__init__.py", "")  # in the working directory, it hides the real one
    said = ws.run(RESOLVE, "--spec", "toy-0.0.eb", code=65).stderr
    assert "pip install 'fabci[easybuild]'" in said


def built(eb, name, version):
    assert (eb.path / f"eb/modules/all/{name}/{version}").exists()
    return subprocess.check_output(
        [eb.path / f"eb/software/{name}/{version}/bin/{name}"], text=True
    )


@slow
def test_easybuild_builds_a_program_and_its_dependency_once(eb):
    eb.run("submit-jobs", "--spec", "ecs/game-1.0.eb")
    assert eb.outcomes() == {"toy-0.0": "passed", "game-1.0": "passed"}
    assert built(eb, "toy", "0.0") == "toy 0.0\n" and built(eb, "game", "1.0") == "game 1.0\n"
    eb.run("submit-jobs", "--spec", "ecs/game-1.0.eb")
    assert eb.only_case()["reason"] == "installed already"
    eb.run("submit-jobs", "--spec", "ecs/game-1.0.eb", "--force")
    assert "building and installing game/1.0" in eb.log(eb.only_case()["outputs"][0])


@slow
def test_easybuild_on_slurm(eb, tmp_path):
    with lab(tmp_path, 3, "--slurm") as cluster:
        flags = ("--scheduler", "slurm", "--output-dir", "jobs", "--walltime", "10m")
        eb.run("submit-jobs", "--spec", "ecs/game-1.0.eb", *flags, env=cluster.env)
        assert cluster.run("squeue", "--noheader").stdout == ""
    assert eb.outcomes() == {"toy-0.0": "passed", "game-1.0": "passed"}
    assert built(eb, "game", "1.0") == "game 1.0\n"
    logs = sorted(re.sub(r"\d+\.out", "N.out", log.name) for log in eb.path.glob("jobs/*.out"))
    assert logs == ["game-1.0-N.out", "toy-0.0-N.out"]


@slow
def test_a_job_builds_the_easyconfig_as_a_try_option_changed_it(eb):
    eb.write("upstream/toy-0.1.c", "int main(void) { return 0; }\n")
    eb.run("submit-jobs", "--spec", "ecs/toy-0.0.eb", "--options=--try-software-version=0.1")
    assert eb.outcomes() == {"toy-0.1": "passed"} and built(eb, "toy", "0.1") == ""


@slow
def test_a_hidden_dependency_is_installed_hidden(eb):
    hidden = "[('toy', '0.0')]"
    body = f"easyblock = 'Bundle'\nhiddendependencies = {hidden}\n"
    spec = easyconfig(eb, "box", "1", body, needs=hidden)
    assert eb.run(RESOLVE, "--spec", spec).stdout.splitlines() == [
        f"toy-0.0 {eb.path}/ecs/toy-0.0.eb --hidden",
        f"box-1 {spec} needs toy-0.0",
    ]
    eb.run("submit-jobs", "--spec", spec)
    assert [path.name for path in eb.path.glob("eb/modules/all/toy/*")] == [".0.0"]


@slow
def test_a_missing_source_fails_its_job_or_with_preparation_starts_none(eb):
    spec = program(eb, "toy", "1.2.3")
    (eb.path / "upstream/toy-1.2.3.c").unlink()
    said = eb.run("submit-jobs", "--spec", spec, "--no-prepare", code=1).stderr
    assert "1 jobs failed: toy-1.2.3" in said
    assert list(eb.path.glob("fabci-out/logs/builds/toy-1.2.3/*.log"))
    eb.run("new-report", "submit-jobs", "--spec", spec, code=65)
    assert "cannot prepare toy-1.2.3" in eb.only_case()["reason"]


@slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--spec", "none.eb"], "none.eb"),
        (["--spec", "upstream"], "there is no easyconfig in upstream"),
        (["--spec", "ecs/lost-1.eb"], "nowhere/2"),
        (["--spec", "ecs", "--options=--nope"], "no such option: --nope"),
        (["--spec", "ecs", "--options=-D"], "would pass and build nothing"),
        (["--spec", "ecs", "--options", "toy.eb"], '"toy.eb" is not an option'),
    ],
)
def test_what_easybuild_cannot_take_exits_2(eb, arguments, message):
    easyconfig(eb, "lost", "1", needs="[('nowhere', '2')]")
    assert message in eb.run("submit-jobs", *arguments, code=2).stderr


@pytest.fixture
def recipes(ws):
    """app needs mid, which needs lib and has no mode dbg."""
    text, modes = "", 'modes = { reg = [], dbg = ["--debug"] }'
    for name, more in {"lib": modes, "mid": 'needs = ["lib"]', "app": modes}.items():
        quick_project(ws, name)
        text += f'[recipes.{name}]\nsource = "{name}"\n{more}\n'
    ws.write("fabci.toml", f'{text}needs = ["mid"]\n')
    ws.env["TALLY"] = str(ws.path / "tally")
    return ws


def listed(ws, *arguments):
    return ws.run(RESOLVE, *arguments).stdout.splitlines()


def test_each_recipe_is_built_once_by_its_own_job_and_then_left_out(recipes):
    asked = ("--spec", "mid", "--options=--configure-flags=--mine --no-ccache")
    recipes.run("submit-jobs", *asked, "--cores", 1)
    assert list(recipes.outcomes("builds")) == ["lib-gcc-reg", "mid-gcc-reg"]
    assert {"build(lib-gcc-reg)", "build(mid-gcc-reg)"} < set(recipes.suites())
    configured = (recipes.path / "tally").read_text().splitlines()
    assert ["--mine" in line for line in configured] == [False, True]
    assert listed(recipes, *asked) == []


@slow
def test_cached_recipes_can_be_kept_and_a_lost_one_is_waited_for(recipes):
    asked = ("--spec", "app", "--options=--mode dbg --no-ccache")
    recipes.run("submit-jobs", *asked)
    assert list(recipes.outcomes("builds")) == ["lib-gcc-dbg", "mid-gcc-reg", "app-gcc-dbg"]
    assert len((recipes.path / "tally").read_text().splitlines()) == 3
    assert listed(recipes, *asked, "--force") == ["app-gcc-dbg app"]
    assert len(listed(recipes, *asked, "--retain-all-deps")) == 3

    (manifest,) = recipes.cache.glob("builds/lib-*/entry.json")
    manifest.unlink()
    assert listed(recipes, *asked, "--force") == [
        "lib-gcc-dbg lib --needed-by app",
        "app-gcc-dbg app needs lib-gcc-dbg",
    ]


@slow
def test_a_recipe_has_a_job_for_each_configuration(recipes):
    both = ("--spec", "lib", "--spec", "mid")
    assert listed(recipes, *both) == ["lib-gcc-reg lib", "mid-gcc-reg mid needs lib-gcc-reg"]
    assert listed(recipes, *both, "--options=--configure-flags=--mine") == [
        "lib-gcc-reg lib",
        "lib-gcc-reg+2 lib --needed-by mid",
        "mid-gcc-reg mid needs lib-gcc-reg+2",
    ]


def test_the_output_directory_may_exist_below_a_read_only_one(recipes):
    kept = recipes.write("locked/jobs/foo", "bar")
    (recipes.path / "locked").chmod(0o555)
    as_a_user = ["setpriv", "--bounding-set=-dac_override"] * (os.getuid() == 0)
    flags = ("--spec", "lib", "--template", "echo %(spec)s", "--output-dir")
    recipes.run(PARALLEL, *flags, "locked/jobs", within=as_a_user)
    assert kept.read_text() == "bar" and kept.with_name("lib-gcc-reg.out").read_text() == "lib\n"
    said = recipes.run(PARALLEL, *flags, "locked/new", within=as_a_user, code=2).stderr
    assert "--output-dir: cannot create" in said
    (recipes.path / "locked").chmod(0o755)


def test_a_failed_job_is_named_and_skips_those_that_need_it(recipes):
    flags = ("--spec", "app", "--template", "test %(spec)s = lib || sleep 60", "--walltime", 0.5)
    assert "fabci: 1 jobs failed: mid-gcc-reg\n" in recipes.run(PARALLEL, *flags, code=1).stderr
    assert list(recipes.outcomes().values()) == ["passed", "error", "skipped"]


@slow
@pytest.mark.parametrize("prepares", [True, False])
def test_a_recipes_source_is_fetched_before_its_job(ws, prepares):
    commit(upstream := quick_project(ws))
    git(ws.path, "init", "-q", "clone")
    git(ws.path / "clone", "remote", "add", "origin", upstream)
    ws.write("fabci.toml", '[recipes.hello]\nsource = "clone"\nref = "main"\n')
    ws.run(
        "submit-jobs", "--spec", "hello", "--command", "true", *["--no-prepare"] * (not prepares)
    )
    assert bool(list(ws.cache.glob("git/*/HEAD"))) == (ws.cache / "builds").exists() == prepares


@slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["submit-jobs", "--spec", "mpihc"], 'unknown recipe "mpihc". Did you mean "mpich"?'),
        (["submit-jobs", "--spec", "ucx", "--spec", "a.eb"], "Submit them separately"),
        (["submit-jobs", "--spec", "a.eb", "--robot", "none"], "none is not a directory"),
        (["submit-jobs", "--options=--mdoe dbg"], '--options: unknown flag "--mdoe"'),
        (["submit-jobs", "--options=--out there"], "--out cannot be passed on"),
        ([PARALLEL], "--template is required"),
        ([PARALLEL, "--template", "eb %(spce)s"], 'Did you mean "spec"?'),
        (["build", "--project", "ucx", "--needed-by", "mpich"], "mpich does not need ucx"),
    ],
)
def test_bad_usage_exits_2_before_anything_starts(ws, arguments, message):
    assert message in ws.run(*arguments, code=2).stderr
    assert not (ws.path / "fabci-out").exists() and not ws.cache.exists()


@pytest.mark.parametrize(
    "place",
    [
        *("%(spec)s", "'%(spec)s'", '"%(spec)s"', "''\"\"%(spec)s"),
        *('"$(printf %%s %(spec)s)"', "\"$(: \\'; printf %s '%(spec)s')\""),
        '"$(: "\'" \'\\\'; (:))%(spec)s"',
    ],
)
def test_a_value_stays_text_wherever_its_placeholder_is(tmp_path, place):
    script = shell_code.fill(f"printf %s {place}", {"spec": AWKWARD})
    assert subprocess.check_output(["sh", "-c", script], cwd=tmp_path, text=True) == AWKWARD


def test_a_malformed_placeholder_is_refused():
    with pytest.raises(UsageError, match=r"write %\(spec\)s"):
        shell_code.check("eb %(spec) -f")
    with pytest.raises(UsageError, match="backslash"):
        shell_code.fill("eb \\%(spec)s", {"spec": "a b"})
