"""The build steps, on a miniature with UCX's layout and real autotools."""

import pytest

from tests.lab.hardware import write_all
from tests.lab.workspace import require

CONFIGURE = '#!/bin/sh\necho "$0" >> "$TALLY"; exec "$(dirname "$0")/../configure" "$@"\n'
GTEST = """#!/bin/sh
case $* in *list*) exec printf 'test_memtrack.\\n  sanity\\n' ;; esac
printf '[ RUN      ] test_memtrack.sanity\\n[       OK ] test_memtrack.sanity (0 ms)\\n'
printf '[==========] 1 test from 1 test suite ran.\\n[  PASSED  ] 1 test.\\n'
"""
FILES = {
    "configure.ac": "AC_INIT([ucx], [1.0])\nAM_INIT_AUTOMAKE([foreign])\n"
    "AC_CONFIG_FILES([Makefile test/gtest/Makefile])\nAC_OUTPUT\n",
    "autogen.sh": "#!/bin/sh\nexec autoreconf --install\n",
    "Makefile.am": "SUBDIRS = test/gtest\ndist_bin_SCRIPTS = ucx_info\n",
    "ucx_info": "#!/bin/sh\n",
    "contrib/configure-devel": CONFIGURE,
    "contrib/configure-release": CONFIGURE,
    "test/gtest/gtest.sh": GTEST,
    "test/gtest/Makefile.am": "noinst_SCRIPTS = gtest\nCLEANFILES = gtest\nEXTRA_DIST = gtest.sh\n"
    'gtest: gtest.sh\n\techo gtest >> "$$TALLY"; test -z "$$BROKEN" && cp $< $@\n',
}


@pytest.fixture
def tally(ws):
    require("autoreconf", "automake")
    write_all(ws.path, FILES, 0o755)
    ws.env["TALLY"] = str(path := ws.tmp / "tally")
    return lambda: [line.rpartition("/")[2] for line in path.read_text().split()]


def test_a_configuration_is_built_once_and_its_gtest_only_when_needed(ws, tally):
    prefix = ws.run("ucx.prepare").stdout.strip()
    ws.run("ucx.run-ucx-info")
    assert tally() == ["configure-devel"]
    ws.run("ucx.run-gtest-default", "--no-valgrind", env={"BROKEN": "1"}, code=1)
    assert tally() == ["configure-devel", "gtest"]
    assert "test/gtest) failed" in ws.cases("ucx.gtest(")["(suite)"]["reason"]
    ws.run("ucx.test-memtrack", "--prefix", prefix)
    ws.run("ucx.test-memtrack")
    assert tally() == ["configure-devel", "gtest", "gtest"]
    assert "no such build" in ws.run("ucx.make-clean", "--mode", "release").stdout
    assert "removed" in ws.run("ucx.make-clean").stdout and not list(ws.cache.glob("builds/ucx*"))


@pytest.mark.slow
def test_an_old_releases_gtest_is_compiled_with_the_users_flags_too(ws, tally):
    declared = FILES["configure.ac"].replace("AC_OUTPUT", "AC_SUBST([CXXFLAGS])\nAC_OUTPUT")
    ws.write("configure.ac", declared)
    ws.write("ucp_version.h", "#define UCP_API_MAJOR 1\n#define UCP_API_MINOR 13\n")
    header = "apidir = $(includedir)/ucp/api\napi_DATA = ucp_version.h\n"
    ws.write("Makefile.am", FILES["Makefile.am"] + header)
    rules = FILES["test/gtest/Makefile.am"].replace("echo gtest", "echo $(CXXFLAGS)")
    ws.write("test/gtest/Makefile.am", rules)
    ws.run("ucx.test-memtrack", "--build-env", "CXXFLAGS=-O1 -DMINE")
    assert tally() == ["configure-devel", "-O1", "-DMINE", "-Wno-error"]


@pytest.mark.slow
def test_distcheck_fails_for_a_file_that_is_not_distributed(ws, tally):
    ws.run("ucx.check-make-distcheck")
    assert tally() == ["configure-release", "gtest"]
    makefile = ws.path / "test/gtest/Makefile.am"
    makefile.write_text(makefile.read_text().replace("EXTRA_DIST = gtest.sh\n", ""))
    ws.run("ucx.check-make-distcheck", code=1)
    assert ws.outcomes()["distcheck"] == "failed"


@pytest.mark.slow
def test_only_the_builds_that_the_selection_needs_are_made(ws, tally):
    ws.run("ucx.run-tests", "--only", "^ucx_info$")
    assert tally() == ["configure-devel"] and list(ws.outcomes("ucx")) == ["ucx_info"]
    ws.write("contrib/ucx_perftest_config/test_types_uct", "special -t put_bw\n")
    ws.write("contrib/ucx_perftest_config/msg_pow2", "8 -s 8\n")
    shown = ws.run("ucx.run-tests", "--only", "^special", "--dry-run").stdout
    assert "# ucx_perftest[memory uct]" in shown and "configure-release" not in shown


@pytest.mark.slow
def test_gtest_is_not_made_for_a_tree_of_the_users_or_missed_in_a_dry_run(ws, tally):
    prefix = ws.run("ucx.prepare").stdout.strip()
    write_all(ws.tmp / "mine", {"test/gtest/gtest": GTEST}, 0o755)
    ws.run("run-gtest", "--prefix", prefix, "--tree", ws.tmp / "mine")
    assert "renamed" not in ws.run("ucx.run-gtest-default", "--dry-run").text
    assert tally() == ["configure-devel"]


def test_asan_check_takes_the_asan_build_or_refuses(ws, tally):
    env = {"ASAN_CHECK": "yes"}
    shown = ws.run("ucx.run-tests", "--dry-run", env=env).stdout
    assert shown.count("contrib/configure-") == shown.count("--enable-asan") == 1
    assert "ucx_info" not in shown and "ucx.watchdog(gcc-asan)" in shown
    assert "ASAN_CHECK" in ws.run("run-mpi-tests", "--project", "ucx", env=env, code=2).text
    assert "ASAN_CHECK" in ws.run("ucx.prepare", "--mode", "release", env=env, code=2).text


CONFIGURE_TESTS = """run_configure_tests() {
	../contrib/configure-release --with-fast
	if ! grep -qwE '^build_modules=.*:fast' config.log; then exit 1; fi
	../contrib/configure-release --without-fast
	if grep -wE '^build_modules=.*:(fast|faster)' config.log; then exit 1; fi
}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("modules", "outcomes"),
    [
        ("$(test $with_fast = no || echo :fast)", ["passed", "passed"]),
        (":fast", ["passed", "failed"]),
        (":fastest", ["failed", "passed"]),
    ],
)
def test_the_configure_tests_are_the_scripts_and_build_nothing(ws, tally, modules, outcomes):
    chosen = f'AC_ARG_WITH([fast])\nAC_SUBST([build_modules], [":cma{modules}"])\nAC_OUTPUT'
    ws.write("configure.ac", FILES["configure.ac"].replace("AC_OUTPUT", chosen))
    ws.write("contrib/test_jenkins.sh", CONFIGURE_TESTS)
    ws.run("ucx.run-configure-tests", code=int("failed" in outcomes))
    assert [ws.outcomes()[f"configure[--{one}-fast]"] for one in ("with", "without")] == outcomes
    assert not list(ws.cache.glob("builds/ucx*")) and not (ws.path / "configure").exists()
