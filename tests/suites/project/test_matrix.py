"""The cells of a project that is neither libfabric nor UCX, and the versions that it needs."""

import json
import shutil

import pytest

from fabci.config.loading import Override, load_settings
from fabci.config.project_matrix import project_cells
from fabci.model.errors import UsageError
from fabci.pipelines.planning import plan
from tests.lab.projects import commit, git
from tests.lab.workspace import peer, require

MINE = """project = "mine"
[recipes.mine]
system = "make"
source = "mine"
modes = { fast = [], slow = [] }
"""
SERVER, CLIENT = (peer(role, "tcp", "{port}") for role in ("serve", "call"))
NEEDS = 'needs = ["libfabric"]\n'


@pytest.fixture
def load(tmp_path):
    def settings(text, *flags):
        (path := tmp_path / "fabci.toml").write_text(MINE + text)
        return load_settings(str(path), [Override(*one, "a flag") for one in flags], environ={})

    return settings


def test_the_projects_modes_are_the_default_and_suit_limits(load):
    limit = '[[limits]]\ntest = "a"\nmeasurement = "b"\nmax = 1\nmode = "slow"\n'
    names = [job.name for job in plan(load(limit), "")]
    assert names == [f"tests({c}-{m})" for c in ("gcc", "clang") for m in ("fast", "slow")]
    assert load(f'{limit}[matrix]\nmodes = "fast,asan"', ("project", "libfabric")).limits


def test_libfabrics_modes_in_the_matrix_stop_only_the_cells_that_have_them(load):
    matrix = '[matrix]\nmodes = "fast,dbg"'
    assert load(matrix, ("mode", "fast")).matrix.modes == ["fast", "dbg"]
    with pytest.raises(UsageError, match='unknown mode "dbg"'):
        load(matrix, ("mode", "dbg"))


def test_versions_are_an_axis(load):
    settings = load(f"""{NEEDS}[matrix]
        compilers = "gcc"
        against.libfabric = ["v1.22.0", "./libfabric-2.6"]
        exclude = [{{ mode = "slow", against.libfabric = "v1.22.0" }}]
        include = [{{ mode = "asan", against.libfabric = "main" }}]""")
    assert [cell.id for cell in project_cells(settings)] == [
        "gcc-fast-libfabric-v1.22.0",
        "gcc-fast-libfabric-2.6",
        "gcc-slow-libfabric-2.6",
        "gcc-asan-libfabric-main",
    ]
    assert plan(settings, "")[0].axes == {"compiler": "gcc", "mode": "fast", "libfabric": "v1.22.0"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[matrix]\nmodes = "fsat"', 'unknown mode "fsat"'),
        ('[matrix]\nagainst.ucx = ["v1"]', 'does not need "ucx"'),
        (f'{NEEDS}[matrix]\nagainst.libfabric = ["/a/x", "/b/x"]', "two different cells"),
        (f"{NEEDS}[matrix]\nagainst.libfabric = []", "matrix.against"),
        ('[[matrix.include]]\nprovider = "tcp"', "have no provider"),
        ('[tests.a]\ncommand = "a"\nclient = "b"\nranks = 2', "either a pair or"),
        ('[recipes.b]\nsystem = "cmake"\ncheck = "test"', 'takes only "auto"'),
    ],
)
def test_mistakes_are_named(load, text, message):
    with pytest.raises(UsageError, match=message):
        project_cells(load(text))


def test_nox_offers_only_the_projects_cells(ws):
    ws.write("fabci.toml", f'{MINE}[matrix]\ncompilers = "gcc"')
    listed = ws.run("-l", program="nox").stdout
    assert "* tests(gcc-fast)" in listed
    assert not any(kind in listed for kind in ("fabtests(", "ucx(", "ec2("))


@pytest.mark.slow
def test_programs_and_pairs_with_a_missing_compiler_and_no_install_target(ws):
    ws.write("mine/Makefile", "all: ; echo made > product\n")
    tests = {
        "built": 'command = "cat {build}/product"\npasses = ["^made"]',
        "silent": 'command = "true"\npasses = ["^made"]',
        "rude": 'command = "echo oops"\nfails = ["oops"]',
        "absent": 'command = "{prefix}/bin/absent"',
        "pair": f"command = {json.dumps(SERVER)}\nclient = {json.dumps(CLIENT)}",
    }
    tables = "".join(f"[tests.{name}]\n{text}\n" for name, text in tests.items())
    matrix = '[matrix]\ncompilers = "gcc,gcc-0"\nmodes = "fast"\n'
    ws.write("fabci.toml", f'{MINE}check = "none"\n{matrix}{tables}')
    assert "gcc-0 is not installed" in ws.run(program="nox", code=1).stderr
    assert ws.outcomes("tests(mine-gcc-fast)") == {
        **dict.fromkeys(["built", "pair"], "passed"),
        **dict.fromkeys(["silent", "rude"], "failed"),
        "absent": "error",
    }
    assert [path.name.split("-")[0] for path in ws.cache.glob("builds/*-*")] == ["mine"]
    ws.write("fabci.toml", f'{MINE}[tests.a]\ncommand = "{{biuld}}/a"')
    assert 'Did you mean "build"' in ws.run("run-tests", code=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["install: absent", "install: ; $(MAKE) -f /dev/null install"])
def test_an_install_target_that_fails_is_not_taken_for_a_missing_one(ws, rule):
    ws.write("mine/Makefile", f"all: ; true\n{rule}\n")
    ws.write("fabci.toml", MINE)
    assert "install ended with exit 2" in ws.run("build", code=1).text


@pytest.mark.slow
def test_a_target_that_does_nothing_is_no_pass(ws):
    ws.write("mine/Makefile", "all: ; true\n.PHONY: check\n")
    ws.write("fabci.toml", MINE)
    assert "make had nothing to do for check" in ws.run("run-tests", code=1).text


LIBRARY = """libfabric.so: ; echo 'int version(void) { return %d; }' | $(CC) -shared -o $@ -xc -
install: ; install -Dt $(PREFIX)/lib libfabric.so
"""
USER = """user: user.c ; $(CC) -o $@ $< -L$(OFI)/lib -lfabric $(MORE)
check: ; ./user
"""


@pytest.mark.slow
def test_each_version_is_built_against_and_loaded(ws):
    """A library of one function stands in for libfabric, whose builds take minutes."""
    require("gcc", "git")
    for version in (1, 2):
        commit(ws.write("ofi/Makefile", LIBRARY % version).parent)
        git(ws.path / "ofi", "tag", f"v{version}")
    ws.write("mine/Makefile", USER)
    ws.write("mine/user.c", "int version(void);\nint main(void) { return version() != 2; }\n")
    settings = f"""{MINE}{NEEDS}flags = ["OFI={{libfabric}}"]\ncheck = "check"
        [recipes.libfabric]
        system = "make"
        providers = false
        source = "ofi"
        then = []
        creates = []
        [matrix]
        compilers = "gcc"
        modes = "fast"
        against.libfabric = ["v1", "v2"]
        """
    ws.write("fabci.toml", settings)
    ws.run(program="nox", code=1)
    for version, outcome in [("v1", "failed"), ("v2", "passed")]:
        name = f"make-check(mine-gcc-fast-libfabric-{version})"
        assert ws.outcomes(name) == {"make check": outcome}
        assert ws.suites()[name]["properties"]["axis.libfabric"] == version

    known = '[[known_failures]]\ntest = "make*"\nreason = "old"\nagainst.libfabric = "%s"\n'
    old = ws.suites()["build(libfabric-gcc-reg libfabric-v1)"]["properties"]["prefix"]
    shutil.copytree(old, ws.path / "old")
    for version, outcome in [("v2", "failed"), ("./old", "skipped")]:
        ws.write("fabci.toml", settings + known % version)
        ws.run("run-tests", "--against", "libfabric=./old", "--out", outcome, code=None)
        assert ws.outcomes("make-check", outcome) == {"make check": outcome}

    stray = f"--configure-flags=MORE=-Wl,--disable-new-dtags,-rpath={ws.path}/old/lib"
    said = ws.run("run-tests", "--against", "libfabric=v2", stray, code=1).text
    assert f"user loads {ws.path}/old/lib/libfabric.so" in said
    assert "has no libfabric.so" in ws.run("run-tests", "--against=libfabric=./mine", code=2).text
    assert 'does not need "ucx"' in ws.run("run-tests", "--against=ucx=v1", code=2).text
