"""Small real projects to build, and a stand-in for an installed fabtests."""

import subprocess

UNOPTIMISED = {
    "FABCI_BUILD_ENV": "CFLAGS=-O0",
    "FABCI_BUILD_CONFIGURE_FLAGS": "--disable-static --disable-dependency-tracking",
}
"""Variables that shorten a real build, for tests that cannot use the one in the shared cache."""

HELLO = """#include <stdio.h>
int main(void) {
#ifdef LOUD
    puts("HELLO");
#else
    puts("%s");
#endif
    return 0;
}
"""

# Written by hand, because a generated configure takes seconds and most tests are about the cache.
# It logs each run to $TALLY, and waits for $GATE to exist if that is set.
QUICK_CONFIGURE = """#!/bin/sh
for word; do case $word in --prefix=*) prefix=${word#*=} ;; esac; done
echo "$*" >> "${TALLY:-/dev/null}"
while [ -n "$GATE" ] && [ ! -e "$GATE" ]; do sleep 0.05; done
cat > Makefile <<END
hello: ; $CC $CFLAGS -o hello $(dirname "$0")/hello.c
install: ; mkdir -p \\$(DESTDIR)$prefix/bin && cp hello \\$(DESTDIR)$prefix/bin/
END
"""


def quick_project(ws, name="hello", greeting="hello"):
    ws.write(f"{name}/hello.c", HELLO % greeting)
    return ws.write(f"{name}/configure", QUICK_CONFIGURE, 0o755).parent


def autotools_project(ws):
    ws.write("hello/hello.c", HELLO % "hello")
    ws.write("hello/Makefile.am", "bin_PROGRAMS = hello\n")
    lines = "AC_INIT([hello], [1.0])\nAM_INIT_AUTOMAKE([foreign])\nAC_PROG_CC\n"
    return ws.write("hello/configure.ac", lines + "AC_CONFIG_FILES([Makefile])\nAC_OUTPUT\n").parent


def git(repository, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    done = subprocess.run(
        ["git", *identity, *arguments], cwd=repository, capture_output=True, text=True, check=True
    )
    return done.stdout.strip()


def commit(repository):
    git(repository, "init", "-q", "-b", "main")
    git(repository, "add", "-A")
    git(repository, "commit", "-q", "-m", "change")
    return git(repository, "rev-parse", "HEAD")


def stand_in_fabtests(ws, prefix="ofi", **sets):
    """An installation whose tests are shell scripts, which can be made to end in any way.

    Each keyword is a test set, given as {program: shell code}.
    """
    script = ""
    for name, tests in sets.items():
        script += f"{name}_tests=(\n" + "".join(f'\t"{test}"\n' for test in tests) + ")\n"
        for test, code in tests.items():
            ws.write(f"{prefix}/bin/{test}", f"#!/bin/sh\n{code}\n", 0o755)
    return ws.write(f"{prefix}/bin/runfabtests.sh", script).parents[1]


def stand_in_libfabric(ws):
    """A source tree that builds in a moment, for tests of the matrix. It has tcp, udp and shm."""
    ws.write(
        "libfabric/configure",
        """#!/bin/sh
for word; do case $word in --prefix=*) prefix=${word#*=} ;; esac; done
echo "$CC $*" >> "${TALLY:-/dev/null}"
for name in TCP UDP SHM SOCKETS RXM RXD; do
    printf '#define HAVE_%s 1\\n#define HAVE_%s_DL 1\\n' $name $name
done > config.h
echo "all: ; true
install: ; mkdir -p $prefix && cp -r $(dirname "$0")/bin $prefix" > Makefile
""",
        0o755,
    )
    ws.write("libfabric/fabtests/configure", "#!/bin/sh\necho 'all install: ;' > Makefile\n", 0o755)
    nap = '[ -z "$NAP" ] || { touch "$TMPDIR/napping"; sleep "$NAP"; }'
    unit = {"fi_first": "true", "fi_second": nap + '; [ "$2" != "$BROKEN" ]'}
    stand_in_fabtests(ws, "libfabric", unit=unit)
    return ws.write("libfabric/bin/fi_info", "#!/bin/sh\n", 0o755).parents[1]


def stand_in_mpi(ws, *more_wrappers):
    """Compiler wrappers that know an empty mpi.h. Returns the mpicc."""
    include = ws.write("mpi/include/mpi.h", "").parent
    for name in ("mpicc", "mpicxx", *more_wrappers):
        ws.write(f"mpi/bin/{name}", f'#!/bin/sh\nexec gcc -I"{include}" "$@"\n', 0o755)
    return ws.path / "mpi/bin/mpicc"


def with_task_that_makes_programs(ws):
    """`inv programs` builds the project, makes $PROGRAMS, and prints their errors as JSON."""
    ws.write(
        "tasks.py",
        '''import json, os
from fabci.builds.builder import build_project
from fabci.builds.builder import make_programs
from fabci.tasks.builds import BUILD_FLAGS, OUT, fabci_task

@fabci_task(*BUILD_FLAGS, OUT)
def programs(call):
    """Make programs."""
    run = call.context
    build, logs = build_project(run, run.settings.project), run.report.out.path / "logs"
    call.answer = json.dumps(make_programs(run, build, os.environ["PROGRAMS"].split(), logs))
''',
    )
