"""What fabci costs when there is next to nothing to do."""

import shutil
from statistics import median

from tests.benchmarks.measure import Figure, timed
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


def under_a_second(what, ws, *arguments):
    times = [timed([BIN / "inv", *arguments], ws)[0] for _ in range(RUNS)]
    measured = f"median {median(times):.2f} s, slowest {max(times):.2f} s"
    return Figure(what, measured, "under 1 s", median(times) < 1)
