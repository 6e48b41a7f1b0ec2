"""The commands with which autotools, CMake and plain make build one part of a recipe."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

IDLE_MAKEFILE = "GNUmakefile"
"""GNU make reads this in place of a Makefile beside it."""

_Commands = Iterator[tuple[str, list[str], Path]]
"""The name, arguments and directory of each step."""


@dataclass
class Work:
    source: Path
    tree: Path
    prefix: Path
    flags: list[str]
    jobs: int
    script: str = "configure"
    deferred: Sequence[str] = ()
    runs: Sequence[list[str]] = ()
    """The arguments of each run of make, in place of `make` and `make install`."""


def _autotools(work: Work) -> _Commands:
    source, tree, prefix = work.source, work.tree, work.prefix
    if not (source / "configure").exists():
        own = source / "autogen.sh"
        if not source.exists() or os.access(own, os.X_OK):  # a dry run has no source yet
            autogen = ["./autogen.sh"]
        else:
            autogen = ["sh", "autogen.sh"] if own.exists() else ["autoreconf", "--install"]
        yield "autogen", ["env", "NOCONFIGURE=1", *autogen], source
    # A relative path keeps the entry's name out of the objects, so ccache can reuse them.
    configure = os.path.relpath(source / work.script, tree)
    places = [f"--prefix={prefix}", f"--libdir={prefix}/lib"]
    yield "configure", [configure, *places, *work.flags], tree
    if work.deferred:
        idle = f'for d; do mkdir -p "$d" && echo "%: ; @:" > "$d/{IDLE_MAKEFILE}" || exit; done'
        yield "defer", ["sh", "-c", idle, "sh", *work.deferred], tree
    yield from _make_and_install(work)


def _cmake(work: Work) -> _Commands:
    places = [f"-DCMAKE_INSTALL_PREFIX={work.prefix}", "-DCMAKE_INSTALL_LIBDIR=lib"]
    yield "configure", ["cmake", "-S", str(work.source), "-B", ".", *places, *work.flags], work.tree
    if work.runs:
        yield from _make_and_install(work)
    else:
        yield "make", ["cmake", "--build", ".", "--parallel", str(work.jobs)], work.tree
        yield "install", ["cmake", "--install", "."], work.tree


def _make(work: Work) -> _Commands:
    return _make_and_install(work, [f"PREFIX={work.prefix}", f"prefix={work.prefix}", *work.flags])


def _make_and_install(work: Work, variables: Sequence[str] = ()) -> _Commands:
    parallel = ["make", f"-j{work.jobs}"]
    for run in work.runs:
        yield " ".join(["make", *run]), [*parallel, *run, *variables], work.tree
    if not work.runs:
        yield "make", [*parallel, *variables], work.tree
        yield "install", ["make", "install", *variables], work.tree


SYSTEMS: dict[str, Callable[[Work], _Commands]] = {
    "autotools": _autotools,
    "cmake": _cmake,
    "make": _make,
}
