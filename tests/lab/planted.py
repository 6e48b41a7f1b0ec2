"""A small library with a program, whose first argument chooses a bug or a piece of code to run."""

from tests.lab.workspace import require

LIBRARY = """#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include "demo.h"

static int shared, counted;

static void fill(char *to, int size) {
    memset(to, 1, size);
}

int overflow(int size) {
    char *bytes = malloc(size);
    fill(bytes, size + 1);
    free(bytes);
    return 0;
}

int leak(int size) {
    for (int i = 0; i < 8; i++) /* a stale pointer on the stack may hide one */
        memset(malloc(size), 0, size);
    return 0;
}

int undefined(int size) {
    volatile int most = INT_MAX;
    return most + size == 0;
}

static void *count(void *unused) {
    shared++;
    __atomic_store_n(&counted, 1, __ATOMIC_RELAXED);
    return unused;
}

int race(int size) {
    pthread_t other;
    pthread_create(&other, NULL, count, NULL);
    /* TSan can miss simultaneous accesses. A relaxed flag is no synchronisation to it. */
    while (!__atomic_load_n(&counted, __ATOMIC_RELAXED)) sched_yield();
    shared += size;
    return pthread_join(other, NULL);
}

int side(int which) {
    if (which == 0)
        return 10;
    if (which == 1)
        return 11;
    return 12;
}
"""
PROGRAM = """#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include "lib/demo.h"

int main(int argc, char **argv) {
    int number = argc > 2 ? atoi(argv[2]) : 1;
    if (!strcmp(argv[1], "overflow")) return overflow(number);
    if (!strcmp(argv[1], "leak")) return leak(number);
    if (!strcmp(argv[1], "undefined")) return undefined(number);
    if (!strcmp(argv[1], "race")) return race(number);
    if (!strcmp(argv[1], "stubborn")) signal(SIGTERM, SIG_IGN);
    printf("ready %d\\n", side(number));
    fflush(stdout);
    while (strcmp(argv[1], "side")) pause();
    return 0;
}
"""
MAKEFILE = """CC = gcc
LINK = -Llib -ldemo -Wl,-rpath,'$$ORIGIN/../lib'
demo: main.o lib/libdemo.so ; $(CC) -o $@ main.o $(LINK)
lib/libdemo.so: lib/demo.c ; cd lib && $(CC) -fPIC -c demo.c && $(CC) -shared -o ../$@ demo.o
install: ; install -D demo $(PREFIX)/bin/demo && install -Dt $(PREFIX)/lib lib/libdemo.so
"""
CMAKE = """cmake_minimum_required(VERSION 3.15)
project(demo C)
set(CMAKE_INSTALL_RPATH "$ORIGIN/../lib")
add_library(library SHARED lib/demo.c)
add_executable(demo main.c)
target_link_libraries(demo library)
install(TARGETS demo library)
"""
AUTOMAKE = """AUTOMAKE_OPTIONS = foreign subdir-objects
lib_LTLIBRARIES = libdemo.la
libdemo_la_SOURCES = lib/demo.c
bin_PROGRAMS = demo
demo_SOURCES = main.c
demo_LDADD = libdemo.la
"""
AUTOCONF = """AC_INIT([demo], [1])
AM_INIT_AUTOMAKE
: ${CFLAGS=-O0}
AC_PROG_CC
LT_INIT
AC_CONFIG_FILES([Makefile])
AC_OUTPUT
"""
PLUGIN = '''from fabci.api import Command, Program, suite


@suite("demo", needs=["demo"])
def demo(context):
    """Run each bug, and each side."""
    program = context.builds["demo"] / "bin/demo"
    for name in ("side 0", "side 1", "side 2", "race 1", "undefined 1", "undefined 2"):
        yield Program(name, Command([str(program), *name.split()]))
    for name in ("overflow 3", "overflow 40", "leak 3", "leak 40"):
        yield Program(name, Command([str(program), *name.split()]))
'''


def line_of(text):
    """Return the number of the library's line that holds a text."""
    return LIBRARY[: LIBRARY.index(text)].count("\n") + 1


def planted_project(ws, system="make", settings=""):
    """Write the project `demo`, with the task `run-demo`, and return its directory."""
    require(
        "gcc", "make", "git", *{"cmake": ["cmake"], "autotools": ["libtoolize"]}.get(system, [])
    )
    functions = ("overflow", "leak", "undefined", "race", "side")
    files = {
        "make": {"Makefile": MAKEFILE},
        "cmake": {"CMakeLists.txt": CMAKE},
        "autotools": {"Makefile.am": AUTOMAKE, "configure.ac": AUTOCONF},
    }[system]
    files |= {"lib/demo.h": "".join(f"int {name}(int);\n" for name in functions)}
    for name, text in {**files, "lib/demo.c": LIBRARY, "main.c": PROGRAM}.items():
        ws.write(f"demo/{name}", text)
    ws.write("checks.py", PLUGIN)
    recipe = f'[recipes.demo]\nsystem = "{system}"\nsource = "demo"\ncreates = ["bin/demo"]\n'
    ws.write("fabci.toml", f'project = "demo"\nplugins = ["checks.py"]\n{settings}\n{recipe}')
    return ws.path / "demo"
