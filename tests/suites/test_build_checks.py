"""`check-build`, with the real compilers, autotools, rpmbuild, debhelper and abidiff."""

import shutil
import subprocess
from pathlib import Path

import pytest

from fabci.model.results import SourceLocation
from fabci.reports.ci_systems import annotations
from tests.lab.packaged import edit, packaged_library
from tests.lab.projects import commit, git
from tests.lab.workspace import require

# Written by hand, because a generated configure takes seconds.
CONFIGURE = """#!/bin/sh
top=$(cd "$(dirname "$0")" && pwd); mkdir -p sub
printf 'all: ; $(MAKE) -C sub\\ninstall: ;\\n' > Makefile
printf 'all: a.o b.o\\n%%.o: ../../source/sub/%%.c ; %s -c $<\\n' "$CC $CFLAGS" > sub/Makefile
echo "Makefile:1: warning: only make says this" >&2
"""
UNUSED = "static inline int f(void) {\n    int unused;\n    return 0;\n}\n"


@pytest.fixture
def tiny(ws):
    ws.write("tiny/configure", CONFIGURE, 0o755)
    ws.write("tiny/sub/both.h", UNUSED)
    ws.write("tiny/sub/a.c", '#include "both.h"\n')
    ws.write("tiny/sub/b.c", '#include "both.h"\nint g(void) { }\n')
    ws.write("fabci.toml", 'project = "tiny"\n[recipes.tiny]\nsource = "tiny"\n')
    return ws.path / "tiny"


def bad(ws, kind=""):
    cases = ws.cases(kind).items()
    return {name: case for name, case in cases if case["outcome"] in ("failed", "error")}


def known_failure(ws, test):
    with (ws.path / "fabci.toml").open("a") as settings:
        settings.write(f'[[known_failures]]\ntest = "{test}"\nreason = "on purpose"\n')


@pytest.mark.parametrize("compiler", ["gcc", pytest.param("clang", marks=pytest.mark.slow)])
def test_each_warning_is_one_case_at_its_line_until_it_is_fixed(ws, tiny, compiler):
    require(compiler)
    check = ("check-build", "--check", "warnings", "--compiler", compiler)
    said = ws.run(*check, code=1, env={"GITHUB_ACTIONS": "true"}).stdout
    found = bad(ws, f"warnings(tiny-{compiler}-reg)")
    assert sorted(found) == ["sub/b.c:2 -Wreturn-type", "sub/both.h:2 -Wunused-variable"]
    case = found["sub/both.h:2 -Wunused-variable"]
    assert case["location"] == {"file": "sub/both.h", "line": 2}
    assert "unused variable" in case["reason"] and "int unused;" in case["outputs"][0]["excerpt"]
    assert "::error file=sub/both.h,line=2,title=warnings(" in said

    edit(tiny / "sub/both.h", "int unused;", "")
    ws.run("rerun-failed", code=1)  # ccache has the other file, and repeats its warning
    assert list(bad(ws)) == ["sub/b.c:2 -Wreturn-type"]
    assert not ws.cases()["sub/both.h:2 -Wunused-variable"].get("flaky")
    edit(tiny / "sub/b.c", "{ }", "{ return 0; }")
    ws.run(*check, "exit-status")
    assert not list(ws.cache.glob("builds/tiny*"))


def test_a_projects_own_werror_hides_no_finding_and_cannot_be_excused_by_one(ws, tiny):
    known_failure(ws, "sub/*")
    ws.run("check-build", "--check", "warnings")
    ws.run("new-report", "check-build", "--check=warnings", "--build-env=CFLAGS=-Werror", code=1)
    assert list(bad(ws)) == ["make"]
    assert {"sub/b.c:2 -Wreturn-type", "sub/both.h:2 -Wunused-variable"} <= ws.cases().keys()


@pytest.mark.slow
def test_neither_a_compiler_among_the_flags_nor_a_missing_column_hides_a_warning(ws, tiny):
    edit(
        tiny / "configure",
        "top=",
        "for word; do case $word in CC=*) CC=${word#*=}; esac; done\ntop=",
    )
    ws.write("tiny/sub/b.c", "#define TWICE 1\n#define TWICE 2\n")
    ws.run("check-build", "--check", "warnings", "--configure-flags=CC=gcc", code=1)
    assert sorted(bad(ws)) == ["sub/b.c:2 warning", "sub/both.h:2 -Wunused-variable"]


@pytest.mark.slow
def test_a_configure_that_chooses_the_compiler_hides_no_warning(ws, tiny):
    edit(tiny / "configure", "$CC $CFLAGS", "gcc $CPPFLAGS $CFLAGS")
    ws.run("check-build", "--check", "warnings", code=1)
    assert "sub/both.h:2 -Wunused-variable" in bad(ws)


@pytest.mark.slow
def test_an_option_that_clang_does_not_know_is_a_warning(ws, tiny):
    require("clang")
    flags = ("--compiler", "clang", "--build-env=CFLAGS=-Wno-maybe-uninitialized")
    ws.run("check-build", "--check", "warnings", *flags, code=1)
    assert "compiler -Wunknown-warning-option" in bad(ws)


@pytest.mark.slow
def test_an_option_of_the_user_that_configure_ignores_is_a_finding(ws):
    require("autoconf")
    ws.write("p/configure.ac", "AC_INIT([p], [1])\nAC_ARG_ENABLE([known])\nAC_OUTPUT\n")
    subprocess.run(["autoconf"], cwd=ws.path / "p", check=True)
    ws.write("fabci.toml", 'project = "p"\n[recipes.p]\nsource = "p"\nflags = ["--enable-later"]\n')
    ws.run("check-build", "--check", "configure", "--configure-flags=--enable-known")
    checks = ("configure", "warnings", "distcheck")
    flags = "--configure-flags=--enable-known --with-ty-po=1"
    ws.run("new-report", "check-build", "--check", ",".join(checks), flags, code=1)
    for check in checks:
        assert [name for name in bad(ws, check) if " --" in name] == ["unrecognized --with-ty-po"]


def test_a_check_that_could_find_nothing_does_not_pass(ws, tiny):
    edit(tiny / "configure", "all: a.o b.o", "all: ;")
    assert "compiled nothing" in ws.run("check-build", "--check", "warnings", code=1).stdout
    ws.run("check-build", "--check", "configure", "--out", "other")
    ws.write("tiny/configure", "#!/bin/sh\necho cause > config.log; exit 1\n")
    ws.run("check-build", "--check", "configure", "--out", "other", code=1)
    known_failure(ws, "configure")
    assert "could not go on" in ws.run("check-build", "--check", "warnings", code=1).stdout
    assert [path.read_text() for path in ws.path.glob("fabci-out/logs/*/config.log")] == ["cause\n"]


@pytest.mark.slow
def test_missing_packaging_fails_and_a_missing_tool_is_the_machines_fault(ws, tiny):
    require("rpmbuild", "dpkg-buildpackage", "fakeroot")
    ws.run("check-build", "--check", "rpm,deb", code=1)
    assert "no RPM packaging" in ws.cases("rpm")["(suite)"]["reason"]
    assert "no Debian packaging" in ws.cases("deb")["(suite)"]["reason"]

    (tools := ws.tmp / "bin").mkdir()
    for program in Path(shutil.which("gcc")).parent.iterdir():
        if program.name not in ("rpmbuild", "dpkg-buildpackage", "abidiff"):
            (tools / program.name).symlink_to(program)
    check = ("check-build", "--check", "rpm,deb,abi", "--against", "main")
    ws.run("new-report", *check, code=65, env={"PATH": str(tools)})
    for kind, tool in (("rpm", "rpmbuild"), ("deb", "dpkg-buildpackage"), ("abi", "abidiff")):
        assert f"needs {tool}" in ws.cases(kind)["(suite)"]["reason"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--check warning", 'Did you mean "warnings"?'),
        ("--check ,", "unknown check"),
        ("--against main", "--against is for the check abi"),
        ("--check abi", "Give --against REF"),
        ("--check abi --suppressions none", "none is not a file"),
        ("--project imb", "imb is built by make"),
    ],
)
def test_mistakes_are_named(ws, tiny, flags, message):
    assert message in ws.run("check-build", *flags.split(), code=2).stderr


def test_a_check_that_would_run_outside_the_container_is_refused(ws, tiny):
    with (ws.path / "fabci.toml").open("a") as settings:
        settings.write('\n[containers.old]\npodman = "old"\n')
    result = ws.run("check-build", "--container", "old", code=2)
    assert "would not use the container old" in result.stderr


def without_the_tools_of_the_checks(ws):
    (programs := ws.path / "programs").mkdir()
    for program in Path("/usr/bin").iterdir():
        if program.name not in ("rpmbuild", "dpkg-buildpackage", "abidiff"):
            (programs / program.name).symlink_to(program)
    ws.env["PATH"] = str(programs)


def test_a_missing_tool_is_named_before_anything_is_built(ws, tiny):
    commit(tiny)
    without_the_tools_of_the_checks(ws)
    for check, tool in (("rpm", "rpmbuild"), ("deb", "dpkg-buildpackage"), ("abi", "abidiff")):
        assert f"needs {tool}" in ws.run("check-build", "--check", check, code=65).text
    assert not list(ws.cache.glob("builds/*"))


def test_a_dry_run_prints_every_check_and_builds_nothing(ws, tiny):
    commit(tiny)
    without_the_tools_of_the_checks(ws)
    checks = "warnings,distcheck,rpm,deb,abi"
    said = ws.run(
        "check-build", "--check", checks, "--configure-flags=A='$b c'", "--dry-run"
    ).stdout
    for words in ("gcc -Wall", "$$b c", "rpmbuild -ba", "dpkg-buildpackage -b", "abidiff --no-"):
        assert words in said
    assert not (ws.path / "fabci-out").exists() and not ws.cache.exists()


def test_a_files_name_stays_text_in_an_annotation():
    both = {"GITHUB_ACTIONS": "true", "TF_BUILD": "True"}
    assert annotations(both, "error", "t", "m", SourceLocation("a,b:c;d]%\n.c", 3)) == [
        "::error file=a%2Cb%3Ac;d]%25%0A.c,line=3,title=t::m",
        "##vso[task.logissue type=error;sourcepath=a,b:c%3Bd%5D%AZP25%0A.c;linenumber=3]t: m",
    ]


@pytest.fixture
def shape(ws):
    """The library, with its configure made once and not by each check."""
    source = packaged_library(ws)
    subprocess.run(["autoreconf", "--install"], cwd=source, check=True, capture_output=True)
    return source


@pytest.mark.slow
def test_a_sound_project_passes_the_checks_and_its_packages_are_kept(ws):
    require("rpmbuild", "dpkg-buildpackage", "dh", "fakeroot", "apt-get")
    source, home = packaged_library(ws), ws.tmp / "home"
    home.mkdir()
    edit(source / "Makefile.am", " debian", "")  # many projects keep that out of their tarball
    before = sorted(source.rglob("*"))
    ws.run("check-build", "--check", "warnings,distcheck,rpm,deb", env={"HOME": str(home)})
    assert ws.outcomes("warnings")["make"] == ws.outcomes("distcheck")["distcheck"] == "passed"
    assert ws.outcomes("rpm")["rpmbuild"] == ws.outcomes("deb")["install test"] == "passed"
    kept = [path.name for path in ws.path.glob("fabci-out/logs/*/shape[-_]1.0*")]
    assert sorted(name.rpartition(".")[2] for name in kept) == ["deb", "rpm", "rpm"]
    assert sorted(source.rglob("*")) == before and not list(home.iterdir())


@pytest.mark.slow
def test_distcheck_names_what_is_wrong_with_the_tarball(ws, shape):
    def findings(*flags):
        ws.run("new-report", "check-build", "--check", "distcheck", *flags, code=1)
        return {name: case for name, case in bad(ws).items() if name != "distcheck"}

    assert list(findings("--configure-flags=--enable-broken")) == ["make check: area"]
    with (shape / "src/Makefile.am").open("a") as makefile:
        makefile.write("all-local: ; touch litter\n")
    assert list(findings()) == ["left after distclean: src/litter"]
    edit(shape / "src/Makefile.am", "noinst_HEADERS = private.h\n", "")
    case = findings()["src/shape.c:2 error"]
    assert "private.h" in case["reason"] and case["location"]["file"] == "src/shape.c"
    edit(shape / "Makefile.am", "shape.spec", "shape.spec NOTES")
    assert list(findings()) == ["missing NOTES"]


@pytest.mark.slow
def test_rpm_names_what_is_wrong_with_the_spec_file(ws, shape):
    require("rpmbuild")

    def findings(*flags):
        ws.run("new-report", "check-build", "--check", "rpm", *flags, code=1)
        return {name: case for name, case in bad(ws).items() if name != "rpmbuild"}

    moved = findings("--rpmbuild-args=--define 'options --includedir=/opt'")
    assert list(moved) == ["missing /usr/include/shape.h"]
    edit(shape / "shape.spec.in", "%{_includedir}/shape.h\n", "")
    assert list(findings()) == ["unpackaged /usr/include/shape.h"]
    edit(shape / "shape.spec.in", "Summary:", "Summery:")
    assert findings()["shape.spec.in:4"]["location"] == {"file": "shape.spec.in", "line": 4}


@pytest.mark.slow
def test_deb_names_what_is_wrong_with_the_packaging(ws, shape):
    require("dpkg-buildpackage", "dh", "fakeroot", "apt-get")

    def findings(code=1):
        ws.run("new-report", "check-build", "--check", "deb", code=code)
        return {name: case for name, case in bad(ws).items() if name != "dpkg-buildpackage"}

    edit(shape / "debian/control", "libc6", "no-such-package")
    assert list(findings()) == ["install test"]
    edit(shape / "debian/shape.install", "shape.h", "other.h")
    assert list(findings()) == ["missing usr/include/other.h"]
    edit(shape / "debian/shape.install", "usr/include/other.h\n", "")
    assert list(findings()) == ["unpackaged usr/include/shape.h"]
    edit(shape / "debian/control", "(= 13)", "(= 13), no-such-tool")
    assert "no-such-tool" in findings(65)["(suite)"]["reason"]
    edit(shape / "debian/control", "Architecture: any", "Architecture any")
    assert findings()["debian/control:6"]["location"] == {"file": "debian/control", "line": 6}


@pytest.mark.slow
def test_abi_fails_for_what_breaks_programs_and_for_nothing_else(ws):
    require("abidiff", "readelf", "git")
    shape = packaged_library(ws)
    edit(shape / "configure.ac", "AC_PROG_CC", ": ${CFLAGS=-O2}\nAC_PROG_CC")  # no -g
    commit(shape)
    git(shape, "branch", "change")
    with (shape / "src/shape.c").open("a") as source:
        source.write("int only_on_main(void) { return 7; }\n")
    commit(shape)
    git(shape, "checkout", "-q", "change")

    ws.run("check-build", "--check", "abi", code=1)
    assert "is the commit under test" in ws.cases("abi")["(suite)"]["reason"]
    edit(shape / "src/private.h", "int width;", "long height; int width;")
    edit(shape / "src/shape.c", "int rotate", "int added(void) { return 1; }\nint rotate")
    ws.run("check-build", "--check", "abi")
    assert ws.outcomes("abi(shape-gcc-reg)") == {"libshape.so": "passed"}
    ws.run("check-build", "--check", "abi", "--against", "main", "--out", "tip", code=1)
    assert ws.outcomes("abi", "tip")["libshape.so: function int only_on_main()"] == "failed"

    edit(shape / "src/shape.h", "struct point { int x; int y;", "\nstruct point { int y; int x;")
    for name in ("shape.h", "shape.c"):
        edit(shape / "src" / name, "scale(int factor", "scale(int factor, int more")
        edit(shape / "src" / name, "int rotate(void)", "int turn(void)")
    ws.run("check-build", "--check", "abi", code=1)
    assert {name: case.get("location") for name, case in bad(ws).items()} == {
        "libshape.so: function int rotate()": None,
        "libshape.so: function int scale(int)": {"file": "src/shape.c", "line": 5},
        "libshape.so: struct point": {"file": "src/shape.h", "line": 2},
    }
    assert "parameter 2" in bad(ws)["libshape.so: function int scale(int)"]["reason"]

    known_failure(ws, "libshape.so: function *")
    ws.write("abi.ini", "[suppress_type]\n  name = point\n")
    ws.run("check-build", "--check", "abi", "--suppressions", "abi.ini", "exit-status")


@pytest.mark.slow
def test_abi_fails_for_a_library_that_is_gone_renamed_or_cannot_be_compared(ws, shape):
    require("abidiff", "readelf")
    for name, flags in (("shape", "-g -Wl,-soname,libshape.so.7"), ("gone", "-g")):
        (ws.path / "old/lib").mkdir(parents=True, exist_ok=True)
        command = f"gcc -shared -fPIC shape/src/shape.c -o old/lib/lib{name}.so {flags}"
        subprocess.run(command.split(), cwd=ws.path, check=True)
    ws.run("check-build", "--check", "abi", "--against", "./old", code=1)
    assert sorted(bad(ws)) == ["libgone.so: the library", "libshape.so: SONAME"]
    subprocess.run(["strip", "old/lib/libshape.so"], cwd=ws.path, check=True)
    ws.run("check-build", "--check", "abi", "--against", "./old", code=1)
    assert "no debug information" in bad(ws)["libshape.so"]["reason"]


INSTALLS_HEADERS = """#!/bin/sh
top=$(cd "$(dirname "$0")" && pwd); prefix=${1#--prefix=}
cat > Makefile <<END
all: ; $CC $CPPFLAGS -shared -fPIC -o libp.so $top/f.c
install:
\tinstall -Dt $prefix/lib libp.so
\tinstall -Dt $prefix/include $top/api.h $top/types.hh
END
"""


@pytest.mark.slow
def test_abi_takes_a_header_with_any_suffix_for_public(ws):
    require("abidiff", "readelf", "git")
    ws.write("p/configure", INSTALLS_HEADERS, 0o755)
    ws.write("p/api.h", '#include "types.hh"\nint f(struct s *);\n')
    ws.write("p/f.c", '#include "api.h"\n#include "own.h"\nint f(struct s *p) { return p->o->a; }')
    ws.write("p/own.h", "struct own { int a; };\n")
    commit(ws.write("p/types.hh", "struct s { struct own *o; };\n").parent)
    git(ws.path / "p", "tag", "v1")
    ws.write("p/own.h", "struct own { long first; int a; };\n")
    ws.write("p/types.hh", "struct s { long first; struct own *o; };\n")
    ws.write("fabci.toml", 'project = "p"\n[recipes.p]\nsource = "p"\nincremental = false\n')
    ws.run("check-build", "--check", "abi", "--against", "v1", code=1)
    assert list(bad(ws)) == ["libp.so: struct s"]
