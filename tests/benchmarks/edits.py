"""From an edit to an installation: `fabci build` beside `make && make install` in a kept tree."""

import os
import time
from pathlib import Path
from statistics import median

from fabci.builds.cache import CacheEntry
from fabci.builds.relocation import Relocation
from fabci.config.loading import load_settings
from fabci.execution.files import list_tree, remove_tree
from tests.benchmarks.measure import Figure, timed
from tests.lab.projects import commit, git
from tests.lab.workspace import BIN

RUNS = 5
EDITS = {
    "libfabric": ("prov/tcp/src/xnet_progress.c", "man/fi_tcp.7.md"),
    "ucx": ("src/uct/tcp/tcp_ep.c", "docs/source/faq.md"),
}


def run(ws):
    for project, (code, page) in EDITS.items():
        source = checkout_of(ws, project)
        build = [BIN / "fabci", "build", "--project", project, "--source", source]
        kept = kept_tree(Path(timed(build, ws)[1].strip()).parent)
        make = ["sh", "-c", f"make -j{len(os.sched_getaffinity(0))} && make install"]
        try:
            turns = []
            for _ in range(RUNS):
                for tree in (source, kept / "source"):
                    edit(tree / code)
                turns.append((timed(build, ws)[0], timed(make, ws, kept / "build")[0]))
        finally:
            remove_tree(kept.parent)
        ours, theirs = (median(times) for times in zip(*turns, strict=True))
        measured = f"{ours:.2f} s against {theirs:.2f} s, ratio {ours / theirs:.2f}"
        target = "1.5 times, plus 1 s"
        yield Figure(f"{project}, one line", measured, target, ours <= 1.5 * theirs + 1)

        before = Path(timed(build, ws)[1].strip()).parent
        edit(source / page)
        seconds, printed = timed(build, ws)
        after = Path(printed.strip()).parent
        files, earlier = list_tree(after), list_tree(before)
        compiled = sum(
            name.endswith(".o") and status.st_mtime_ns != earlier[name].st_mtime_ns
            for name, status in files.items()
        )
        shared = {one.st_ino for one in earlier.values()}
        own = {one.st_ino: one.st_size for one in files.values() if one.st_ino not in shared}
        added = sum(own.values()) / 1e6
        measured = f"{seconds:.2f} s, {compiled} files compiled, {added:.0f} MB more in the cache"
        yield Figure(f"{project}, a page of the manual", measured, "none compiled", not compiled)

        seconds = median(timed(build, ws)[0] for _ in range(15))
        yield Figure(f"{project}, unchanged", f"{seconds:.2f} s", "under 1 s", seconds < 1)


def checkout_of(ws, project):
    """Return a git checkout of the recipe's release, without a configure script."""
    ws.run("pipeline.resolve-dependencies", "--spec", project)  # downloads it
    archive = ws.cache / "downloads" / load_settings().recipes[project].debian.sha256[:32]
    checkout = ws.path / project
    checkout.mkdir()
    timed(["tar", "--strip-components=1", "-xf", archive / "archive"], ws, checkout)
    if (checkout / "debian.upstream").exists():
        (checkout / "debian.upstream").rename(checkout / "debian")
    git(checkout, "init", "-q")
    git(checkout, "add", "--force", ".")  # upstream tracks files that its .gitignore matches
    commit(checkout)
    return checkout


def edit(file):
    """Add a line that no compiler cache has seen."""
    with file.open("a") as text:
        text.write(f"static const long edit_{time.time_ns()} __attribute__((used)) = 1;\n")


def kept_tree(entry):
    """Return a writable copy of a finished build, so that both sides have one configuration."""
    kept = entry.parents[1] / "peered" / f"{entry.name[:-16]}{'k' * 16}"
    kept.mkdir(parents=True)
    Relocation(entry, kept).copy(list_tree(entry))
    for path in kept.rglob("*"):
        if not path.is_symlink():
            path.chmod(path.stat().st_mode | 0o200)
    CacheEntry(kept).stop_sharing()
    return kept
