"""An incremental build gives what a cold one gives, and does no more than it must."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from fabci.execution.locks import FileLock
from tests.lab.projects import commit, git
from tests.lab.workspace import eventually, lacking, require

SOURCES = {
    "word.h": '#define WORD "one"\n',
    "main.c": """#include <stdio.h>
#include "word.h"
const char *library(void);
int main(void) { printf("%s %s %s %s\\n", WORD, library(), EXTRA, PREFIX); return 0; }
""",
    "library.c": '#include "word.h"\nconst char *library(void) { return "lib-" WORD; }\n',
    "hello.1": "The manual.\n",
    "NOTES.txt": "Nothing reads this.\n",
}
BUILD_FILES = {
    "autotools": {
        "configure.ac": """AC_INIT([hello], [1.0])
AM_INIT_AUTOMAKE([foreign])
AC_PROG_CC
LT_INIT([disable-static])
AC_DEFINE([EXTRA], ["plain"])
AC_CONFIG_FILES([Makefile])
AC_OUTPUT
""",
        "Makefile.am": """AM_CPPFLAGS = -DPREFIX='"$(prefix)"'
lib_LTLIBRARIES = libword.la
libword_la_SOURCES = library.c
bin_PROGRAMS = hello
hello_SOURCES = main.c
hello_LDADD = libword.la
man_MANS = hello.1
""",
    },
    "cmake": {
        "CMakeLists.txt": """cmake_minimum_required(VERSION 3.20)
project(hello C)
set(CMAKE_INSTALL_RPATH ${CMAKE_INSTALL_PREFIX}/lib)
add_library(word SHARED library.c)
add_executable(hello main.c)
target_compile_definitions(hello PRIVATE EXTRA="plain" PREFIX="${CMAKE_INSTALL_PREFIX}")
target_link_libraries(hello word)
install(TARGETS hello word)
file(GLOB pages *.1)
install(FILES ${pages} DESTINATION share/man/man1)
"""
    },
    "meson": {
        "meson.build": """project('hello', 'c')
prefix = get_option('prefix')
word = shared_library('word', 'library.c', install: true)
defines = ['-DEXTRA="plain"', '-DPREFIX="' + prefix + '"']
executable('hello', 'main.c', c_args: defines, link_with: word, install: true,
           install_rpath: prefix / 'lib')
install_man('hello.1')
"""
    },
    # Like many that are written by hand, this Makefile does not say what depends on the header.
    "make": {
        "Makefile": """CFLAGS = -g -DEXTRA='"plain"' -DPREFIX='"$(PREFIX)"'
hello: main.o library.o ; $(CC) -o $@ $^
install: ; install -Dt $(PREFIX)/bin hello && install -Dt $(PREFIX)/share/man/man1 *.1
"""
    },
}
slow = pytest.mark.slow
SYSTEMS = [*(pytest.param(one, marks=slow) for one in ("autotools", "cmake", "meson")), "make"]


class Project:
    """A program, a library and a manual page, with a compiler that logs what it compiles."""

    def __init__(self, ws, system, recipe="", **files):
        require("gcc", "make", "git", "libtoolize" if system == "autotools" else system)
        self.ws, self.root, self.log = ws, ws.path / "hello", ws.tmp / "compiled"
        for name, text in (SOURCES | BUILD_FILES[system] | files).items():
            ws.write(f"hello/{name}", text, 0o755 if text.startswith("#!") else 0o644)
        compiler = f"""#!/bin/sh
for word; do case $word in *main.c | *library.c | *user.c)
    echo "${{word##*/}}" >> {self.log}
    while [ -n "$GATE" ] && [ ! -e "$GATE" ]; do sleep 0.05; done
esac; done
exec gcc "$@"
"""
        cc = ws.write("cc", compiler, 0o755)
        settings = f'project = "hello"\nsource = "hello"\ncompiler = "{cc}"\nbuild.ccache = false\n'
        ws.write("fabci.toml", f'{settings}[recipes.hello]\nsystem = "{system}"\n{recipe}')

    def build(self, *flags, **options):
        self.log.write_text("")
        self.done = self.ws.run("build", *flags, **options)
        return Path(self.done.stdout.strip())

    def says(self, *flags, **options):
        return said_by(self.build(*flags, **options))

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        (self.root / name).write_text(text.replace(old, new))

    @property
    def compiled(self):
        return set(self.log.read_text().split())

    @property
    def was_cold(self):
        return "building cold" in self.done.stderr

    def assert_equals_cold_build(self, prefix):
        incremental = contents(prefix)
        assert self.build("--clean") == prefix and self.compiled == {"main.c", "library.c"}
        assert contents(prefix) == incremental


def said_by(prefix):
    """Return what the program prints, which must end with its own prefix."""
    *words, compiled_in = subprocess.check_output([prefix / "bin/hello"], text=True).split()
    assert compiled_in == str(prefix)
    return " ".join(words)


def contents(prefix):
    return {path: path.read_bytes() for path in prefix.rglob("*") if path.is_file()}


@pytest.mark.parametrize("system", SYSTEMS)
def test_an_edit_compiles_one_file_and_leaves_the_earlier_prefix_alone(ws, system):
    project = Project(ws, system)
    before = contents(first := project.build())
    project.edit("library.c", "lib-", "new-")
    second = project.build()
    assert project.compiled == {"library.c"} and not project.was_cold
    assert (said_by(first), said_by(second)) == ("one lib-one plain", "one new-one plain")
    assert contents(first) == before
    for shared in ("prefix/share/man/man1/hello.1", "source/main.c"):
        assert (first.parent / shared).samefile(second.parent / shared)
    assert not any(b"warmed/" in data for data in contents(second).values())

    project.edit("hello.1", "The", "A")
    project.edit("NOTES.txt", "this", "that")
    ws.write("hello/other.1", "Another page.\n")
    third = project.build()
    assert not project.compiled
    assert (third / "share/man/man1/hello.1").read_text() == "A manual.\n"
    project.assert_equals_cold_build(third)


@pytest.mark.parametrize("system", SYSTEMS)
def test_a_changed_header_reaches_every_file_that_includes_it(ws, system):
    project = Project(ws, system)
    project.build()
    project.edit("word.h", "one", "two")
    project.edit("main.c", "return 0", "return  0")
    prefix = project.build()
    assert said_by(prefix) == "two lib-two plain"
    assert project.was_cold == (system == "make")
    project.assert_equals_cold_build(prefix)


@pytest.mark.parametrize("included", ["-include *.d", pytest.param("", marks=slow)])
def test_dependency_files_count_only_if_make_acts_on_them(ws, included):
    makefile = BUILD_FILES["make"]["Makefile"].replace("-g", "-MD") + f"{included}\n"
    project = Project(ws, "make", Makefile=makefile)
    project.build()
    project.edit("word.h", "one", "two")
    project.edit("main.c", "return 0", "return  0")
    assert project.says() == "two lib-two plain"
    assert project.was_cold == (not included)


@slow
@pytest.mark.parametrize(
    ("system", "file", "old", "new"),
    [
        ("autotools", "configure.ac", "plain", "fancy"),
        ("autotools", "Makefile.am", "AM_CPPFLAGS =", "AM_CPPFLAGS = -UEXTRA -DEXTRA='\"fancy\"'"),
        ("cmake", "CMakeLists.txt", "plain", "fancy"),
        ("meson", "meson.build", "plain", "fancy"),
        ("make", "Makefile", "plain", "fancy"),
    ],
)
def test_changed_build_files_take_effect(ws, system, file, old, new):
    project = Project(ws, system)
    project.build()
    project.edit(file, old, new)
    assert project.says() == "one lib-one fancy"


@slow
@pytest.mark.parametrize(
    ("system", "file", "reading"),
    [
        ("autotools", "configure.ac", "m4_esyscmd_s([cat NOTES.txt | wc -w])"),
        ("make", "Makefile", "$(shell wc -w < NOTES.txt)"),
    ],
)
def test_a_file_that_is_read_but_is_no_declared_dependency_takes_effect(ws, system, file, reading):
    text = (
        BUILD_FILES[system][file].replace('["plain"]', f'["]{reading}["]').replace("plain", reading)
    )
    project = Project(ws, system, **{file: text})
    assert project.says() == "one lib-one 3"
    project.edit("NOTES.txt", "Nothing", "The build")
    assert project.says() == "one lib-one 4"


@slow
def test_a_rule_without_prerequisites_does_not_hide_an_edit(ws):
    makefile = BUILD_FILES["make"]["Makefile"].replace(" main.o library.o ;", " ;")
    project = Project(ws, "make", Makefile=makefile.replace("$^", "$(CFLAGS) main.c library.c"))
    project.build()
    project.edit("library.c", "lib-", "new-")
    assert project.says() == "one new-one plain"
    assert "make did not remake all that depends on library.c" in project.done.stderr


@slow
@pytest.mark.parametrize("system", BUILD_FILES)
def test_a_deleted_file_is_missed_as_in_a_cold_build(ws, system):
    project = Project(ws, system, **{"extra.1": "Extra.\n"})
    project.build()
    (project.root / "extra.1").unlink()
    assert not list(project.build().parent.rglob("extra.1"))
    (project.root / "library.c").unlink()
    project.build(code=1)


@slow
@pytest.mark.parametrize("system", BUILD_FILES)
def test_times_and_sizes_of_the_source_do_not_matter(ws, system):
    project = Project(ws, system)
    project.build()
    file = project.root / "library.c"
    for old, new, times in [("lib-", "bil-", None), ("bil-", "old-", (1, 1))]:
        status = file.stat()
        project.edit("library.c", old, new)
        os.utime(file, ns=times or (status.st_atime_ns, status.st_mtime_ns))
        assert project.says() == f"one {new}one plain" and project.compiled == {"library.c"}


@slow
@pytest.mark.parametrize("system", BUILD_FILES)
def test_commits_are_built_incrementally_in_any_order(ws, system):
    project = Project(ws, system)
    older = commit(project.root)
    project.edit("library.c", "lib-", "new-")
    commit(project.root)
    assert project.says("--ref", "main") == "one new-one plain"
    assert project.says("--ref", older) == "one lib-one plain"
    assert project.compiled == {"library.c"}
    git(project.root, "checkout", "-q", older)
    project.edit("main.c", "%s %s %s", "%s+%s %s")
    assert project.says() == "one+lib-one plain" and project.compiled == {"main.c"}


@pytest.mark.parametrize("system", SYSTEMS)
def test_the_build_after_a_failed_one_is_right_and_still_incremental(ws, system):
    project = Project(ws, system)
    project.build()
    project.edit("library.c", "lib-", "new-")
    project.edit("main.c", "return 0;", "return zero;")
    for _ in range(2):
        project.build(code=1)
        assert re.search(r": main\.c:\d+:\d+: error: .zero", project.done.stderr)
        assert not project.was_cold
    project.edit("library.c", "new-", "lib-")
    project.edit("main.c", "zero", "00")
    assert project.says() == "one lib-one plain" and not project.was_cold


def start_and_hold(project):
    """Start a build of an edit, and return it once its compiler is waiting for the file `gate`."""
    project.log.write_text("")
    project.edit("library.c", "lib-", "new-")
    held = project.ws.start("build", env={"GATE": str(project.ws.path / "gate")})
    eventually(lambda: project.compiled)
    return held


@slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_build_after_a_killed_one_is_cold(ws, number):
    project = Project(ws, "make")
    project.build()
    held = start_and_hold(project)
    held.send_signal(number)
    ws.finish(held, 143 if number == signal.SIGTERM else -9)
    ws.write("gate", "")
    ws.run("cleanup")
    assert project.says() == "one new-one plain"
    assert project.compiled == {"main.c", "library.c"}


@slow
def test_two_builds_at_once_do_not_meet_and_do_not_wait(ws):
    project = Project(ws, "make")
    project.build()
    held = start_and_hold(project)
    project.edit("library.c", "new-", "own-")
    assert project.says("--out", "other") == "one own-one plain"
    ws.write("gate", "")
    ws.finish(held)
    project.edit("library.c", "own-", "new-")
    assert project.says() == "one new-one plain" and not project.compiled


@slow
def test_clean_leaves_a_prefix_that_is_in_use_as_it_is(ws):
    project = Project(ws, "make")
    first = project.build()
    program = (first / "bin/hello").stat()
    with FileLock(first.parents[2] / f"locks/{first.parent.name}.use") as in_use:
        in_use.acquire(shared=True)
        second = project.build("--clean")
    assert second != first and project.compiled == {"main.c", "library.c"}
    assert (first / "bin/hello").stat() == program
    assert project.build() == second


@slow
def test_a_prefix_that_the_compiler_cut_into_pieces_is_built_in_place(ws):
    main = """#include <stdio.h>
#include <string.h>
int main(void) { char path[300]; strcpy(path, PREFIX); return puts(path) < 0; }
"""
    makefile = BUILD_FILES["make"]["Makefile"].replace("-g", "-O0")
    project = Project(ws, "make", Makefile=makefile, **{"main.c": main})
    assert project.says() == "" and "holds its prefix in pieces" in project.done.stderr
    project.edit("main.c", "300", "400")
    assert project.says() == "" and project.log.read_text().count("main.c") == 1


TWO_PARTS = {
    "configure": """#!/bin/sh
for word; do case $word in --prefix=*) p=${word#*=} ;; esac; done
cat > Makefile <<END
VPATH = $(dirname "$0")
libword.so: library.c word.h ; $CC -MD -shared -fPIC -o \\$@ \\$<
install: word.h ; install -Dt $p/lib libword.so && install -Dt $p/include \\$^
END
""",
    "user/configure": """#!/bin/sh
for word; do case $word in --prefix=*) p=${word#*=} ;; esac; done
cat > Makefile <<END
VPATH = $(dirname "$0")
hello: user.c
\t$CC -I$p/include -DEXTRA='"user"' -DPREFIX='"$p"' -o \\$@ \\$< -L$p/lib -lword -Wl,-rpath=$p/lib
install: ; install -Dt $p/bin hello
END
""",
    "user/user.c": SOURCES["main.c"],
}


@slow
def test_a_later_part_is_built_again_only_if_what_it_is_built_against_changes(ws):
    project = Project(ws, "autotools", 'then = [{ directory = "user" }]', **TWO_PARTS)
    project.build()
    project.edit("library.c", "lib-", "new-")
    assert project.says() == "one new-one user" and project.compiled == {"library.c"}
    project.edit("word.h", "one", "two")
    assert project.says() == "two new-two user" and not project.was_cold
    project.edit("library.c", "library(", "renamed(")
    project.build(code=1)
    assert "library" in project.done.stderr and "user.c" in project.compiled
    project.edit("library.c", "renamed(", "library(/* again */")
    assert project.says() == "two new-two user"


@pytest.mark.parametrize(
    "system", [pytest.param("autotools", marks=slow), pytest.param("cmake", marks=slow)]
)
def test_the_key_sees_the_development_packages_that_configure_looks_for(ws, system):
    file, probe = {
        "autotools": ("configure.ac", "AC_CHECK_HEADER([frob.h], [AC_DEFINE([FROB], [1])])\n"),
        "cmake": (
            "CMakeLists.txt",
            "find_path(FROB frob.h)\nif(FROB)\nadd_definitions(-DFROB)\nendif()\n",
        ),
    }[system]
    place = "AC_CONFIG_FILES" if system == "autotools" else "add_library"
    files = {file: BUILD_FILES[system][file].replace(place, probe + place)}
    files["word.h"] = '#ifdef FROB\n#define WORD "with"\n#else\n#define WORD "without"\n#endif\n'
    project, installed = Project(ws, system, **files), ws.path / "packages"
    ws.env |= {"CPPFLAGS": f"-I{installed}/include", "CMAKE_PREFIX_PATH": str(installed)}
    without = project.build()
    ws.write("packages/include/unrelated_thing.h", "")
    assert project.build() == without and not project.compiled
    header = ws.write("packages/include/frob.h", "")
    assert project.says() == "with lib-with plain"
    assert said_by(without) == "without lib-without plain"
    header.unlink()
    assert project.build() == without and not project.compiled


@slow
def test_the_cache_bounds_its_own_size(ws):
    project = Project(ws, "make")
    ws.env["FABCI_BUILD_CACHE_SIZE"] = "1M"
    prefixes = []
    for number in range(6):
        ws.write("hello/NOTES.txt", f"{number}" * 200_000)
        prefixes.append(project.build())
    assert not prefixes[0].exists() and said_by(prefixes[-1]) and not project.compiled
    files = [path.stat() for path in prefixes[0].parents[2].rglob("*") if path.is_file()]
    assert sum({one.st_ino: one.st_size for one in files}.values()) <= 2**20


@slow
def test_a_check_that_writes_to_its_tree_changes_no_other_entry(ws):
    check = 'check: ; chmod u+w NOTES.txt && echo more >> NOTES.txt && echo "PASS: notes"\n'
    project = Project(ws, "make", Makefile=BUILD_FILES["make"]["Makefile"] + check)
    first = project.build()
    project.edit("library.c", "lib-", "new-")
    ws.run("make-check")
    assert (first.parent / "source/NOTES.txt").read_text() == SOURCES["NOTES.txt"]


@slow
def test_without_access_times_only_what_the_compiler_lists_is_incremental(ws):
    if os.geteuid():
        lacking("root, to mount a file system")
    makefile = BUILD_FILES["make"]["Makefile"].replace("-g", "-MD") + "-include *.d\n"
    makefile = makefile.replace("plain", "$(shell wc -w < NOTES.txt)")
    project = Project(ws, "make", Makefile=makefile)
    ws.cache.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "noatime", "none", ws.cache], check=True)
    try:
        project.build()
        project.edit("library.c", "lib-", "new-")
        project.edit("hello.1", "The", "A")
        assert project.says() == "one new-one 3" and project.compiled == {"library.c"}
        project.edit("NOTES.txt", "Nothing", "The build")
        assert project.says() == "one new-one 4"
    finally:
        subprocess.run(["umount", ws.cache], check=True)


DEFERRED = {
    "configure": """#!/bin/sh
for word; do case $word in --prefix=*) p=${word#*=} ;; esac; done
cat > Makefile <<END
VPATH = $(dirname "$0")
all: library.o ; make -C unit all
install: ; mkdir -p $p
END
mkdir unit && cat > unit/Makefile <<END
VPATH = ../$(dirname "$0")
CFLAGS = -DEXTRA='"unit"' -DPREFIX='"$p"'
test: main.o ../library.o ; $CC -o \\$@ \\$^
END
"""
}
MAKES_DEFERRED = '''from fabci.builds.builder import build_deferred, build_project
from fabci.tasks.builds import OUT, fabci_task

@fabci_task(OUT)
def unit(call):
    """Make the unit test."""
    build = build_project(call.context, "hello")
    build_deferred(call.context, build, "unit")
    call.answer = str(build.entry.tree / "unit/test")
'''


@slow
def test_a_directory_that_is_made_on_demand_is_incremental_too(ws):
    project = Project(ws, "autotools", 'deferred = ["unit"]', **DEFERRED)
    ws.write("tasks.py", MAKES_DEFERRED)

    def unit_test_says():
        program = Path(ws.run("unit", program="inv").stdout.strip())
        *words, prefix = subprocess.check_output([program], text=True).split()
        assert Path(prefix).parent == program.parents[2]
        return " ".join(words)

    assert unit_test_says() == "one lib-one unit"
    project.edit("library.c", "lib-", "new-")
    assert not (project.build().parent / "build/unit/test").exists()
    assert unit_test_says() == "one new-one unit" and project.compiled == {"library.c"}

    # An entry that the warm tree has moved on from makes the directory itself.
    for old, new in [("new-", "odd-"), ("odd-", "end-")]:
        project.edit("library.c", old, new)
        project.build()
    project.edit("library.c", "end-", "odd-")
    assert unit_test_says() == "one odd-one unit"
