"""What fabci costs when there is next to nothing to do."""

import shutil
from statistics import median

from fabci.config.loading import load_settings
from tests.benchmarks.measure import Figure, timed
from tests.lab.projects import commit, git
from tests.lab.workspace import BIN, ROOT, peer

RUNS = 15


def run(ws):
    shutil.copy(ROOT / "fabci.toml", ws.path)
    empty = ws.write(
        "empty/tasks.py", "from invoke import task\n@task\ndef nothing(c): pass\n"
    ).parent
    ws.write("empty/noxfile.py", "import nox\n@nox.session\ndef nothing(session): pass\n")
    for program, flag in (("inv", "--list"), ("nox", "-l")):
        argv = [BIN / program, flag]
        turns = [(timed(argv, ws)[0], timed(argv, ws, empty)[0]) for _ in range(RUNS)]
        ours, bare = (median(times) for times in zip(*turns, strict=True))
        measured = f"{ours:.3f} s against {bare:.3f} s, ratio {ours / bare:.2f}"
        yield Figure(f"{program} {flag}", measured, "ratio at most 2", ours <= 2 * bare)

    sides = ["--server", peer("serve", "tcp", "{port}"), "--client", peer("call", "tcp", "{port}")]
    yield under_a_second("trivial pair", ws, "run-client-server-app", *sides)

    ws.run("build")
    yield under_a_second("unchanged build, tarball", ws, "build")
    checkout = ws.path / "libfabric"
    checkout.mkdir()
    archive = ws.cache / "downloads" / load_settings().recipes["libfabric"].debian.sha256[:32]
    timed(["tar", "--strip-components=1", "-xf", archive / "archive"], ws, checkout)
    git(checkout, "init", "-q")
    git(checkout, "add", "--force", ".")  # upstream tracks files that its .gitignore matches
    commit(checkout)
    ws.run("build", "--source", checkout)
    yield under_a_second("unchanged build, git checkout", ws, "build", "--source", checkout)


def under_a_second(what, ws, *arguments):
    times = [timed([BIN / "inv", *arguments], ws)[0] for _ in range(RUNS)]
    measured = f"median {median(times):.2f} s, slowest {max(times):.2f} s"
    return Figure(what, measured, "under 1 s", median(times) < 1)
