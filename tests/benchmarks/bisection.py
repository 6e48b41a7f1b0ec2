"""A bisection over 64 commits of libfabric, with incremental builds and with cold ones."""

from tests.benchmarks.edits import checkout_of, edit
from tests.benchmarks.measure import Figure, timed
from tests.lab.projects import commit, git
from tests.lab.workspace import BIN

COMMITS, CULPRIT = 64, 41


def run(ws):
    source = checkout_of(ws, "libfabric")
    timed([BIN / "fabci", "build", "--source", source], ws)  # fills the warm tree and ccache
    good = git(source, "rev-parse", "HEAD")
    ours = bisect(ws, source, good)
    yield Figure("incremental", f"{ours:.0f} s")
    ws.write("fabci.toml", "recipes.libfabric.incremental = false\n")
    cold = bisect(ws, source, good)
    measured = f"{cold:.0f} s, ratio {ours / cold:.2f}"
    yield Figure("cold, with ccache", measured, "ratio at most 0.25", ours <= cold / 4)


def bisect(ws, source, good):
    """Make new commits that each change one C file, and time the search for the bad one."""
    git(source, "reset", "-q", "--hard", good)
    files = sorted(
        path
        for name in ("tcp", "rxm", "shm", "util")
        for path in (source / "prov" / name / "src").glob("*.c")
    )
    for number in range(COMMITS):
        if number == CULPRIT:
            program = source / "util/strerror.c"
            program.write_text(program.read_text().replace("return EXIT_SUCCESS", "return 3"))
            culprit = commit(source)
        else:
            edit(files[number * 7 % len(files)])
            commit(source)
    search = ["bisect", "--source", source, "--good", good, "--bad", "HEAD"]
    search += ["--task", "run-loopback-app --command '{prefix}/bin/fi_strerror 11'"]
    seconds, printed = timed([BIN / "fabci", *search], ws, check=False)
    assert culprit[:12] in printed, printed
    return seconds
