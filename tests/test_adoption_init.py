import json
import re
import shutil
import textwrap

import pytest
from jsonschema import validate

from fabci.config.files import tomllib
from fabci.scaffold import find_checkout
from tests.lab.commits import Libfabric
from tests.lab.projects import HELLO, UNOPTIMISED, commit, git, quick_project, stand_in_libfabric
from tests.lab.workspace import require

WRITTEN = ("fabci.toml", "fabci.schema.json", "tasks.py", "noxfile.py")
COMPILERS = [name for name in ("gcc", "clang") if shutil.which(name)]


@pytest.fixture
def checkout(ws):
    def declaring(name):
        ws.write("configure.ac", f"dnl AC_INIT([ucx])\nAC_INIT([{name}], [1.0])\n")
        return ws

    for name in ("tasks.py", "noxfile.py"):
        (ws.path / name).unlink()
    return declaring


def automake(ws, makefile, options=""):
    require("autoreconf", "automake")
    ws.write("Makefile.am", makefile)
    with (ws.path / "configure.ac").open("a") as script:
        compiler = "AC_PROG_CC\n" * ("PROGRAMS" in makefile)
        script.write(f"AM_INIT_AUTOMAKE([foreign {options}])\n{compiler}")
        script.write("AC_CONFIG_FILES([Makefile])\nAC_OUTPUT\n")


def init(ws, **options):
    said = ws.run("init", **options).stdout
    text = (ws.path / "fabci.toml").read_text()
    schema = ws.path / text.splitlines()[0].removeprefix("#:schema ")
    validate(tomllib.loads(text), json.loads(schema.read_text()))
    return said


def sessions(ws):
    """Those that a bare `nox` runs."""
    return [one["session"] for one in json.loads(ws.run("-l", "--json", program="nox").stdout)]


def test_libfabric(checkout):
    ws = checkout("libfabric")
    shutil.copytree(source := stand_in_libfabric(ws), ws.path, dirs_exist_ok=True)
    shutil.rmtree(source)
    ws.write("fabtests/configure.ac", "AC_INIT([fabtests], [1.0])\n")
    commit(ws.path)
    assert "wrote ../tasks.py" in init(ws, cwd=ws.path / "fabtests")
    assert set(git(ws.path, "status", "-s").split()) == {"??", *WRITTEN}
    ws.run("build", program="inv")
    assert ws.suites()["build(libfabric-gcc-reg)"]["properties"]["source"] == str(ws.path)
    ws.run(program="nox")
    assert len([name for name in ws.suites() if "fabtests" in name]) == 4 * len(COMPILERS)
    ws.run("smoke", program="inv")
    assert list(ws.suites()) == ["build(libfabric-gcc-dbg)", "fabtests(gcc-dbg-tcp-unit)"]
    assert ws.outcomes("fabtests") == {"fi_first": "passed", "fi_second": "passed"}


@pytest.mark.slow
def test_real_libfabric(ws):
    (real := Libfabric(ws)).git("checkout", "-q", real.commits[0])
    ws.run("init", cwd=real.path)
    ws.finish(ws.start("smoke", program="inv", cwd=real.path, env=UNOPTIMISED), timeout=1800)
    out = "libfabric/fabci-out"
    assert ws.suites(out)["build(libfabric-gcc-dbg)"]["properties"]["source"] == str(real.path)
    assert list(ws.outcomes("fabtests(gcc-dbg-tcp-unit)", out).values()).count("passed") > 5
    assert set(real.git("status", "-s").split()) == {"??", *WRITTEN}


@pytest.mark.parametrize(("project", "job"), [("libfabric", "warnings(gcc)"), ("ucx", "distcheck")])
def test_the_projects_pipeline_is_offered(checkout, project, job):
    ws = checkout(project)
    assert f"run-pipeline --use {project}" in init(ws)
    settings = ws.path / "fabci.toml"
    settings.write_text(settings.read_text().replace("# pipeline.use", "pipeline.use"))
    assert f"# {job}" in ws.run("run-pipeline", "--dry-run").stdout


def test_ucx(checkout):
    init(ws := checkout("ucx"))
    modes = ("devel", "release")
    assert sessions(ws) == [
        f"ucx({c}-{m}-{i}of2)" for c in COMPILERS for m in modes for i in (0, 1)
    ]
    shown = ws.run("build", "--dry-run", program="inv").stdout
    assert f"copy {ws.path} to" in shown and "contrib/configure-devel" in shown
    # There is nothing here to build, which shows how far the task gets.
    ws.write("configure", "")
    assert "configure-devel" in ws.run("smoke", program="inv", code=1).text
    assert list(ws.suites()) == ["build(ucx-gcc-devel)", "ucx.ucp-hello(gcc)"]


def test_another_project_is_built_and_checked(checkout):
    ws = checkout("GNU Hello")
    automake(ws, "bin_PROGRAMS = hello\nTESTS = greets.sh\n")
    ws.write("hello.c", HELLO % "hello")
    ws.write("greets.sh", '#!/bin/sh\n./hello | grep "${WANTED:-hello}" || ! echo rude\n', 0o755)
    init(ws)
    assert sessions(ws) == [f"tests({c}-{m})" for c in COMPILERS for m in ("reg", "dbg")]
    assert "fabtests" not in ws.run("-l", program="nox").stdout
    prefix = ws.run("build", program="inv").stdout.strip()
    ws.run("-s", "tests(gcc-reg)", program="nox")
    assert ws.outcomes("make-check") == {"make check": "passed", "greets.sh": "passed"}
    # The build comes from the cache, and the tests' verdicts do not.
    ws.run("smoke", program="inv", env={"WANTED": "bye"}, code=1)
    case = ws.cases("make-check(gnu-hello-gcc-reg)")["greets.sh"]
    assert case["outcome"] == "failed" and "rude" in ws.log(case["outputs"][0])
    assert [str(path) for path in ws.cache.glob("builds/*/prefix")] == [prefix]


@pytest.mark.parametrize("harness", ["", pytest.param("serial-tests", marks=pytest.mark.slow)])
def test_make_check_tells_every_result_and_no_test_is_no_pass(checkout, harness):
    ws = checkout("kinds")
    codes = {"good": 0, "bad": 1, "absent": 77, "known": 1, "mended": 0}
    for name, code in codes.items():
        ws.write(name, f"#!/bin/sh\nexit ${{ALL:-{code}}}\n", 0o755)
    automake(ws, f"TESTS = {' '.join(codes)}\nXFAIL_TESTS = known mended\n", harness)
    init(ws)
    assert "check" in ws.run("make-check", "--dry-run").stdout and not ws.cache.exists()
    ws.run("make-check", code=1)
    assert ws.outcomes("make-check") == {
        **dict.fromkeys(["make check", "bad", "mended"], "failed"),
        **dict.fromkeys(["absent", "known"], "skipped"),
        "good": "passed",
    }
    assert "no test that passed" in ws.run("make-check", env={"ALL": "77"}, code=1).text
    ws.run("make-check", "--allow-empty", env={"ALL": "77"})


@pytest.mark.parametrize("harness", ["", pytest.param("serial-tests", marks=pytest.mark.slow)])
def test_make_check_charges_diagnostics_to_their_tests(checkout, harness):
    ws = checkout("reports")
    tests = {"good": "", "overflows": "echo a.c:1:2: runtime error: x", "known": "kill -SEGV $$"}
    for name, text in tests.items():
        ws.write(name, f"#!/bin/sh\n{text}\n", 0o755)
    # The serial harness cannot tell the output of a rule that runs beside it from a test's.
    hook = "" if harness else "check-local: ; @echo ERROR: LeakSanitizer: detected memory leaks\n"
    automake(ws, f"TESTS = {' '.join(tests)}\nXFAIL_TESTS = known\n{hook}", harness)
    init(ws)
    ws.run("make-check", code=1)
    assert ws.outcomes("make-check") == {
        **dict.fromkeys(["make check", "good"], "passed"),
        **dict.fromkeys(["overflows", *["(suite) LeakSanitizer leaks"] * bool(hook)], "failed"),
        "known": "skipped",
    }


@pytest.mark.parametrize(
    ("files", "check"),
    [
        ({"configure.ac": "", "Makefile.am": "check-local: ; true\n"}, "check"),
        ({"configure.ac": "", "Makefile.in": "test check: all\n"}, "check"),
        ({"configure.ac": "", "GNUmakefile.am": "TESTS = one\n"}, "auto"),
        ({"configure.ac": "", "Makefile.am": "x = 1", "Makefile.in": "check: all\n"}, "none"),
        ({"configure": "", "Makefile.in": "all:\n"}, "none"),
        ({"Makefile": "check := 1\ntest: all\n"}, "test"),
        ({"CMakeLists.txt": "include(CTest)", "Makefile": "check:"}, "auto"),
        ({"CMakeLists.txt": "# enable_testing()"}, "none"),
        ({"meson.build": "subdir('t')", "t/meson.build": "test('a', a)"}, "auto"),
    ],
)
def test_the_projects_tests_are_found(ws, files, check):
    for name, text in files.items():
        ws.write(name, text)
    recipe = tomllib.loads(find_checkout(ws.path, []).settings())["recipes"]["work"]
    assert recipe.get("check", "auto") == check


SAYS_COMPILER = """#include <stdio.h>
int main(void) { return puts("built by " __VERSION__) < 0; }
"""
PROJECTS = {
    "empty": {},
    "make": {"Makefile": "CC = gcc\nall: says\ntest: says ; ./says\n"},
    "cmake": {
        "CMakeLists.txt": "cmake_minimum_required(VERSION 3.14)\nproject(Says C)\n"
        "enable_testing()\nadd_executable(says says.c)\nadd_test(NAME says COMMAND says)\n"
    },
    "meson": {"meson.build": "project('says', 'c')\ntest('says', executable('says', 'says.c'))\n"},
    "without-tests": {"Makefile": "all: says\n"},
}


@pytest.mark.parametrize(
    "kind",
    [one if one == "empty" else pytest.param(one, marks=pytest.mark.slow) for one in PROJECTS],
)
def test_nox_builds_and_tests_any_project_with_no_edit(checkout, ws, kind):
    require("git", *[kind] * (kind in ("cmake", "meson")))
    git(ws.path, "init", "-q")
    for name, text in (PROJECTS[kind] and PROJECTS[kind] | {"says.c": SAYS_COMPILER}).items():
        ws.write(name, text)
    (ws.path / "below").mkdir()
    init(ws, cwd=ws.path / "below")
    session = "build" if kind == "without-tests" else "tests"
    assert {name.partition("-")[0] for name in sessions(ws)} == {
        f"{session}({c}" for c in COMPILERS
    }
    assert "invoke >" not in ws.run(*["-k", "reg"] * (kind == "empty"), program="nox").stderr
    ws.run("exit-status")
    built = [suite for name, suite in ws.suites().items() if name.startswith("build(")]
    tested = [suite for suite in ws.suites().values() if suite not in built]
    assert len(built) >= len(COMPILERS) and len(tested) == len(built) * (session == "tests")
    assert not list(ws.cache.glob("builds/libfabric*"))
    for suite in tested if PROJECTS[kind] else ():
        said = ws.log(suite["cases"][0]["outputs"][0]).partition("built by ")[2].splitlines()[0]
        assert ("Clang" in said) == (suite["properties"]["compiler"] == "clang")
    assert "smoke" in ws.run("--list", program="inv").stdout


@pytest.mark.parametrize(
    ("declaration", "project"),
    [
        ("AC_INIT(\n [Libfabric], 2)", "libfabric"),
        ("AC_INIT(src/main.c)", "my-work"),
        ("AC_INIT(m4_esyscmd([name]), 1)", "my-work"),
        ("AC_INIT", "my-work"),
        ('AC_INIT([a.b "c" {d}], 1)', "a-b-c-d"),
        ("AC_INIT([ring], 1)", "ring-checkout"),
    ],
)
def test_the_recipes_name(tmp_path, declaration, project):
    (root := tmp_path / "My work").mkdir()
    (root / "configure.ac").write_text(declaration)
    assert find_checkout(root, ["libfabric", "ring"]).project == project


def test_the_new_files_are_no_cause_to_build_again(checkout):
    ws = checkout("hello")
    quick_project(ws, ".")
    ws.write("fabci.toml", 'project = "hello"\n[recipes.hello]\n')
    before = ws.run("build").stdout
    (ws.path / "fabci.toml").unlink()
    init(ws)
    assert ws.run("build").stdout == before
    ws.write("tasks.py", "# the project's own")
    assert ws.run("build").stdout != before


def test_nothing_is_overwritten(checkout):
    ws = checkout("hello")
    theirs = {name: ws.write(name, "not even valid") for name in WRITTEN}
    said = ws.run("init").stdout
    assert {path.read_text() for path in theirs.values()} == {"not even valid"}
    for advice in ("[recipes.hello]", "import namespace", "register()", "fabci schema >"):
        assert advice in said
    for path in theirs.values():
        path.unlink()
    init(ws)
    assert [f"kept {name}" for name in WRITTEN] == ws.run("init").stdout.splitlines()[1:-1]


@pytest.mark.parametrize(
    ("text", "is_set_up"),
    [
        ("[matrix]\nucx_shards = 2\n", False),
        ('# project = "ucx"\n', False),
        ("\ufeffproject='ucx'\r\n", True),
    ],
)
def test_only_settings_that_choose_the_project_are_set_up(checkout, text, is_set_up):
    (ws := checkout("ucx")).write("fabci.toml", text)
    assert ("kept fabci.toml" in ws.run("init").stdout.splitlines()) == is_set_up


def test_the_advice_works(checkout):
    ws = checkout("hello")
    theirs = {
        "fabci.toml": "",
        "tasks.py": "import invoke\n@invoke.task\ndef YOUR_TASK(c): pass\n",
        "noxfile.py": "import nox\n@nox.session\ndef docs(session): pass\n",
    }
    for name, text in theirs.items():
        ws.write(name, text)
    for name, block in re.findall(
        r"kept (.+)\. Add to it.*:\n((?:\n|    .*)+)", ws.run("init").stdout
    ):
        ws.write(name, theirs[name] + textwrap.dedent(block))
    assert {"YOUR-TASK", "build"} <= set(ws.run("--complete", program="inv").stdout.split())
    listed = ws.run("-l", program="nox").stdout
    assert "* docs" in listed and "build(gcc-reg)" in listed


def test_links_directories_and_a_package_of_tasks_count_as_existing(checkout):
    ws = checkout("libfabric")
    (ws.path / "noxfile.py").symlink_to("elsewhere")
    (ws.path / "fabci.toml").mkdir()
    ws.write("tasks/__init__.py", "")
    said = ws.run("init").stdout
    assert "noxfile.py, which is a link to nothing" in said and "toml, which is not a file" in said
    assert "kept tasks/__init__.py. Add to it" in said
    assert not (ws.path / "elsewhere").exists() and not (ws.path / "tasks.py").exists()


def test_a_dry_run_and_a_wrong_directory_write_nothing(checkout):
    ws = checkout("hello")
    shown = ws.run("init", "--dry-run").stdout
    assert "would write tasks.py" in shown and "[recipes.hello]" in shown
    (ws.path / "configure.ac").rename(ws.path / "notes")
    assert "has no configure.ac" in ws.run("init", code=2).stderr
    assert [path.name for path in ws.path.iterdir()] == ["notes"]
