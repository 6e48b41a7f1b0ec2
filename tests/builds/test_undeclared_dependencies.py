"""An incremental build is right where a Makefile does not declare all that it depends on."""

import pytest

from tests.builds.test_incremental import SOURCES, Project

pytestmark = pytest.mark.slow

FLAGS = """CFLAGS = -DEXTRA='"plain"' -DPREFIX='"$(PREFIX)"'\n"""
INSTALL = "install: ; install -Dt $(PREFIX)/bin hello\n"


def project_with(ws, rules, **files):
    project = Project(ws, "make", Makefile=FLAGS + rules + INSTALL, **files)
    project.build()
    return project


@pytest.mark.parametrize(("declared", "stripped"), [("libword.a", ""), ("", ""), ("", "-s")])
def test_a_program_gets_the_new_static_library(ws, declared, stripped):
    rules = f""".NOTPARALLEL:
all: libword.a hello other
libword.a: library.o ; $(AR) rcs $@ $^
hello: main.o {declared} ; $(CC) {stripped} -o $@ main.o -L. -lword
"""
    project = project_with(ws, rules, **{"other.c": "int main(void) { return 0; }\n"})
    project.edit("library.c", "lib-", "new-")
    assert project.says() == "one new-one plain"
    assert project.was_cold == (not declared)


@pytest.mark.parametrize("declared", ["library.c", ""])
def test_a_c_file_that_another_includes_reaches_it(ws, declared):
    rules = f"all: library.o hello\nhello: main.o ; $(CC) -o $@ $^\nmain.o: {declared}\n"
    project = project_with(ws, rules, **{"main.c": '#include "library.c"\n' + SOURCES["main.c"]})
    project.edit("library.c", "lib-", "new-")
    assert project.says() == "one new-one plain"
    assert project.was_cold == (not declared)


def test_a_header_reaches_a_file_that_is_compiled_without_a_dependency_file(ws):
    rules = "hello: main.o library.o ; $(CC) -o $@ $^\nlibrary.o: CFLAGS += -MMD\n-include *.d\n"
    files = {"main.c": SOURCES["main.c"].replace("word.h", "all.h"), "all.h": '#include "word.h"\n'}
    project = project_with(ws, rules, **files)
    project.edit("word.h", "one", "two")
    assert project.says() == "two lib-two plain"


@pytest.mark.parametrize(
    ("rule", "is_declared"),
    [("", False), ("CFLAGS += -MMD", False), ("CFLAGS += -MMD\n-include *.d", True)],
)
def test_a_generated_header_reaches_the_files_that_include_it(ws, rule, is_declared):
    rules = f""".NOTPARALLEL:
all: made.h hello
made.h: generator ; ./generator > $@
hello: main.o library.o ; $(CC) -o $@ $^
{rule}
"""
    generator = '#include <stdio.h>\nint main(void) { puts("#define WORD \\"made\\""); }\n'
    files = {"generator.c": generator, "main.c": SOURCES["main.c"].replace("word.h", "made.h")}
    project = project_with(ws, rules, **files)
    project.edit("generator.c", "made", "anew")
    assert project.says() == "anew lib-one plain"
    assert project.was_cold == (not is_declared)


@pytest.mark.parametrize(
    "word", ["$(shell cat VERSION)", "$(shell cat *SION)", "$(if $(wildcard VERSION),two)"]
)
def test_a_new_file_that_the_makefile_looks_for_takes_effect(ws, word):
    rules = f"""WORD := {word}
CFLAGS += -UEXTRA -DEXTRA='"$(WORD)"'
hello: main.o library.o ; $(CC) -o $@ $^
"""
    project = project_with(ws, rules)
    version = ws.write("hello/VERSION", "two\n")
    assert project.says() == "one lib-one two"
    version.unlink()
    project.edit("library.c", "lib-", "new-")
    assert project.says() == "one new-one"


def test_an_edit_of_a_file_that_the_build_patches_is_patched_too(ws):
    rules = """hello: main.o library.o ; $(CC) -o $@ $^
library.o: patched
patched: ; sed -i s/lib-/patched-/ library.c && cat library.c > $@
"""
    project = project_with(ws, rules)
    project.edit("library.c", "return", "return ")
    assert project.says() == "one patched-one plain"


def test_an_installed_file_may_change_and_keep_its_size_and_time(ws):
    rules = """hello: main.o library.o ; $(CC) -o $@ $^
install: notes
notes: ; install -Dt $(PREFIX) NOTES.txt && touch -d 2020-01-01 $(PREFIX)/NOTES.txt
"""
    project = project_with(ws, rules)
    project.edit("NOTES.txt", "this", "that")
    assert (project.build() / "NOTES.txt").read_text() == "Nothing reads that.\n"


def test_the_lock_of_a_file_that_is_open_in_emacs_is_no_change(ws):
    project = project_with(ws, "hello: main.o library.o ; $(CC) -o $@ $^\n")
    (project.root / ".#main.c").symlink_to("user@host.1234:5678")
    project.build()
    assert not project.compiled
