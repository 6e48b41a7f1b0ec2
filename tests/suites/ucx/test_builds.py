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
