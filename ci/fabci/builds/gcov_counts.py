"""Collects gcov's counts from all hosts when a task ends, and stores them as gcovr's JSON.

The programs write below GCOV_PREFIX. gcov needs the counts beside the compiler's notes, and writes
files of its own, so it works in a copy of the build's directories and never in the cache.
"""

import contextlib
import gzip
import importlib.util
import json
import math
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from fabci.builds.cache import CacheEntry
from fabci.context.context import Context
from fabci.execution.files import remove_tree, replace_atomically, sha256_of
from fabci.execution.git import GIT_ENV
from fabci.execution.instrumented import COUNTS
from fabci.execution.ledger import Directory
from fabci.model.commands import Command
from fabci.model.errors import FabciError, MissingPart
from fabci.model.results import tally_all
from fabci.model.text import excerpt
from fabci.results import coverage_data
from fabci.results.coverage_data import BuildCoverage, CoverageIndex
from fabci.results.report_file import INTERNAL_DIR

MERGE_OPTIONS = ("--merge-mode-functions=merge-use-line-min",)
"""Under #ifdef, a function may start on another line in each cell."""
_TREES = ("source", "build")
_COMPILED_FILE = re.compile(rb"([^/\0-\x1f]+\.(?:c|cc|cpp|cxx|C|cu|[fF](?:90)?))\0")
_MADE_BY_COMPILER = re.compile(r"_GLOBAL__sub_|__static_initialization_and_|__cxx_global_")
"""The functions that construct and destroy C++'s static objects."""
_ODD_HITS = ("negative", "suspicious")
"""A process that is stopped leaves counts that do not add up, and busy loops count billions."""
_STAMP = slice(8, 12)
"""The part of a file of notes, and of its counts, that identifies the compilation."""


def require_module(module: str) -> None:
    if not importlib.util.find_spec(module):
        name = module.replace("_", "-")
        raise MissingPart(f"coverage needs {name}. Run: pip install 'fabci[coverage]'")


def run_module(context: Context, module: str, arguments: Sequence[str | Path], cwd: Path) -> None:
    """Run gcovr or diff-cover, and raise with its output if it fails."""
    with context.supervisor.scratch() as scratch:
        command = Command([sys.executable, "-m", module, *map(str, arguments)], GIT_ENV, cwd)
        if (ended := context.supervisor.run(command, scratch / "log", math.inf)).status:
            name = module.partition(".")[0].replace("_", "-")
            raise FabciError(f"{name} ended with {ended}\n{excerpt(scratch / 'log')}".rstrip())


def collect_when_task_ends(
    context: Context, entry: CacheEntry, properties: Mapping[str, str]
) -> None:
    """Give the task's tests a place for their counts, and add a build to those that count."""
    state, supervisor = context.supervisor.instrumented, context.supervisor
    require_module("gcovr")
    _gcov_for(properties)
    state.counted[entry.path] = properties
    if state.counts:
        return
    # In the output directory, since the nodes on which srun starts ranks may share only that.
    context.report.out.create()
    counts = context.report.out.path.absolute() / INTERNAL_DIR / f"fabci-{supervisor.run_id}-counts"
    supervisor.start_watchdog()
    context.held.enter_context(supervisor.ledger.holding(Directory(str(counts))))
    counts.mkdir(parents=True)
    state.counts = counts
    context.held.callback(_collect, context, counts)


def _gcov_for(properties: Mapping[str, str]) -> str:
    """Return the command of the gcov that reads what a build's compiler writes."""
    version = properties["compiler_version"]
    is_llvm = re.search("clang|oneAPI", version, re.IGNORECASE)
    name = "llvm-cov" if is_llvm else "gcov"
    major = re.findall(r"(?<![\w.])(\d+)\.\d+\.\d+", version)[:1]
    beside = os.path.dirname(shutil.which(properties["compiler"]) or "")  # noqa: PTH120
    for candidate in (*(f"{name}-{one}" for one in major), os.path.join(beside, name), name):  # noqa: PTH118
        if found := shutil.which(candidate):
            return shlex.join([found, "gcov"] if is_llvm else [found])
    raise MissingPart(f"coverage needs {name} for {version}, and it is not on PATH")


def _collect(context: Context, local: Path) -> None:
    """Store the coverage of every build that ran. After a signal, `coverage` finds it missing."""
    name, out = context.supervisor.run_id, context.report.out
    if context.signals.received or name not in coverage_data.data_names(context.report.suites):
        return
    place = coverage_data.data_directory(out.path) / name
    place.mkdir(parents=True)
    with context.supervisor.scratch() as scratch, context.console.running("gcovr", announce=True):
        lost: list[str] = []
        directories = [local, *_fetch(context, scratch / "hosts", lost)]
        lost += [one for directory in directories for one in _unsaved(directory)]
        builds, counted = [], context.supervisor.instrumented.counted
        found = _counts_by_build(directories, counted)
        for number, (path, properties) in enumerate(counted.items()):
            if path in found:
                stage, file = scratch.resolve() / str(number), place / f"{number}.json.gz"
                builds.append(
                    _convert(context, CacheEntry(path), properties, found[path], stage, file)
                )
    lost = list(map(context.supervisor.secrets.mask, lost))
    index = CoverageIndex(coverage_data.VERSION, time.time(), builds, lost)
    replace_atomically(place / coverage_data.INDEX, msgspec.json.encode(index))
    in_use = coverage_data.data_names(out.read().suites)
    for outdated in (one for one in place.parent.iterdir() if one.name not in {name, *in_use}):
        remove_tree(outdated)
    if lost:
        more = f" and {len(lost) - 3} more" if len(lost) > 3 else ""
        context.console.warn(f"coverage lacks the counts of {', '.join(lost[:3])}{more}")
    counting = (one for one in context.report.suites if coverage_data.PROPERTY in one.properties)
    if not builds and tally_all(counting).passed:
        raise FabciError("no test wrote any coverage counts, so none ran the build in mode cov")


def _fetch(context: Context, to: Path, lost: list[str]) -> Iterator[Path]:
    """Move each host's counts here. Hosts may share their directory, and must not count twice."""
    if not context.hosts.names:
        return
    from fabci.execution.ssh import copies

    for number, host in enumerate(context.hosts.remote):
        try:
            if host.check_output("test", "-d", host.directory / COUNTS) is not None:
                here = to / str(number)
                copies.fetch(context.supervisor, host, host.directory / COUNTS, ["."], here)
                host.check_output("rm", "-rf", host.directory / COUNTS)
                yield here
        except FabciError:
            lost.append(f"every process on {host.name}")


def _unsaved(directory: Path) -> Iterator[str]:
    """Name the processes whose markers, which save_counts.c writes, are still there."""
    for marker in sorted(directory.glob("*.unsaved")):
        program, _, log = marker.read_text(errors="replace").strip().partition("\n")
        yield f"{program} in {log}"


_Counts = dict[Path, dict[Path, tuple[Path, str]]]
"""By host, and by the notes' path in the entry: the file of counts, and the root compiled in."""


def _counts_by_build(
    directories: Sequence[Path], builds: Mapping[Path, Mapping[str, str]]
) -> dict[Path, _Counts]:
    """Find the notes of each file of counts.

    Its path is that of the object where it was compiled, which may be a warm tree or another host.
    Where that is not known, the stamp that the compiler gives both files decides.
    """
    roots = {str(path): path for path in builds}
    roots |= {known["built_in"]: path for path, known in builds.items() if "built_in" in known}
    found: dict[Path, _Counts] = {}
    for directory in directories:
        for counts in directory.rglob("*.gcda"):
            parts = Path(os.path.normpath(counts.relative_to(directory))).with_suffix(".gcno").parts
            cuts = [at for at, part in enumerate(parts) if part in _TREES]
            places = [(str(Path("/", *parts[:at])), Path(*parts[at:])) for at in cuts]
            named = [(roots[root], root, notes) for root, notes in places if root in roots]
            others = [(path, root, notes) for root, notes in places for path in builds]
            for path, root, notes in named or others:
                if (path / notes).is_file() and _stamp(path / notes) == _stamp(counts):
                    found.setdefault(path, {}).setdefault(directory, {})[notes] = counts, root
                    break
    return found


def _stamp(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_STAMP.stop)[_STAMP]


def _convert(
    context: Context,
    entry: CacheEntry,
    properties: Mapping[str, str],
    counts: _Counts,
    stage: Path,
    file: Path,
) -> BuildCoverage:
    """Write gcovr's JSON for one build to `file`, with paths that are relative to its source."""
    with _short_name(entry.path) as alias:
        _stage(entry, counts, alias, stage)
        roots = (entry.path, entry.path.resolve(), alias, *stage.iterdir())
        sources = [root / "source" for root in roots]
        # gcovr looks for the compiler's directory by running gcov in its root and in all parents.
        inside = f"case $(pwd -P) in {shlex.quote(str(stage))}*) ;; *) exit 1 ;; esac"
        (stage / "gcov").write_text(f'{inside}\nexec {_gcov_for(properties)} "$@"\n')
        arguments = [
            *("--root", "/", "--gcov-executable", shlex.join(["sh", str(stage / "gcov")])),
            *(f"--gcov-ignore-parse-errors={one}_hits.warn_once_per_file" for one in _ODD_HITS),
            *(f"--filter={re.escape(str(source))}/" for source in sources),
            "--include-internal-functions",  # or gcovr drops all whose names start with __
            *("--exclude-throw-branches", *MERGE_OPTIONS, "--json", "gcovr.json", str(stage)),
        ]
        run_module(context, "gcovr", arguments, stage)
    data = json.loads((stage / "gcovr.json").read_bytes())
    for one in data["files"]:
        path = Path(os.path.normpath(Path("/", one["file"])))
        one["file"] = str(next(path.relative_to(s) for s in sources if path.is_relative_to(s)))
        for part, key in (("lines", "function_name"), ("functions", "name")):
            one[part] = [x for x in one[part] if not _MADE_BY_COMPILER.search(x.get(key, ""))]
    file.write_bytes(gzip.compress(json.dumps(data).encode(), 3))
    digests = {one["file"]: sha256_of(entry.source / one["file"]) for one in data["files"]}
    return BuildCoverage(properties["project"], properties["source"], file.name, digests)


@contextlib.contextmanager
def _short_name(directory: Path) -> Iterator[Path]:
    """Give a path of the directory that is shorter than that of any place where builds run."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        yield Path(f"/proc/{os.getpid()}/fd/{descriptor}")
    finally:
        os.close(descriptor)


def _stage(entry: CacheEntry, counts: _Counts, alias: Path, stage: Path) -> None:
    """Make a copy of the entry for each host, with the notes and that host's counts."""
    roots = {os.fsencode(root) for of_host in counts.values() for _, root in of_host.values()}
    # Code that no test has loaded has notes and no counts. It belongs in the totals.
    files = [path.relative_to(entry.path) for t in _TREES for path in (entry.path / t).rglob("*")]
    names = {os.fsencode(path.name) for path in files}
    unused = [
        notes
        for notes in {path for path in files if path.suffix == ".gcno"}.difference(*counts.values())
        # configure's tests, and files that were deleted after an earlier build, leave notes too.
        if not names.isdisjoint(_COMPILED_FILE.findall((entry.path / notes).read_bytes()))
    ]
    for number, of_host in enumerate(counts.values()):
        copy = stage / str(number)
        _link_sources(entry, copy)
        for notes in (*of_host, *(unused if number == 0 else ())):
            data = (entry.path / notes).read_bytes()
            # The sources that the notes name may have changed or gone. Slashes keep the length.
            for root in roots:
                data = data.replace(root, os.fsencode(alias).ljust(len(root), b"/"))
            (copy / notes).write_bytes(data)
        for notes, (its, _) in of_host.items():
            shutil.copyfile(its, (copy / notes).with_suffix(".gcda"))


def _link_sources(entry: CacheEntry, copy: Path) -> None:
    """Copy the entry's directories, with links to its files, so that relative paths hold."""
    products = shutil.ignore_patterns("*.gcno", "*.gcda", "*.gcov", "*.o", "*.lo", ".deps")
    for tree in (name for name in _TREES if (entry.path / name).is_dir()):
        shutil.copytree(
            entry.path / tree, copy / tree, symlinks=True, ignore=products, copy_function=os.symlink
        )
