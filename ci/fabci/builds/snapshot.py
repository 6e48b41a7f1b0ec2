"""The source files of a directory: which they are, their digest, and a copy of them."""

# For thousands of files, pathlib would take longer than hashing them.
# ruff: noqa: PTH112, PTH113, PTH114, PTH115, PTH116, PTH118, PTH119

import hashlib
import os
import shutil
import stat
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.builds.cache import CACHE_TAG
from fabci.execution.files import list_tree, sha256_of
from fabci.execution.git import GitRepository
from fabci.model.errors import FabciError
from fabci.reports.directory import own_files
from fabci.results.report_file import INTERNAL_DIR

_NOT_SOURCE = {".git", ".hg", ".svn", ".nox", "__pycache__", "autom4te.cache", ".deps", ".libs"}
_NOT_SOURCE_IF_IT_HOLDS = (INTERNAL_DIR, CACHE_TAG, "pyvenv.cfg", "CMakeCache.txt")
_CONFIGURE_OUTPUT = {"config.status", "config.log", "libtool", "stamp-h1", ".dirstamp"}
_OBJECTS = {".o", ".lo", ".la", ".a", ".so"}
_LINK = "link "
_EMACS_LOCK = ".#"
"""Starts the name of a link that exists while a file has unsaved edits."""


@dataclass(frozen=True)
class SourceFiles:
    """The files of a source directory, as they were when they were listed."""

    root: Path
    digests: Mapping[str, str]
    """For each file, a text that changes with its content, executable bit or link target."""

    @property
    def digest(self) -> str:
        listing = "".join(f"{name}\0{content}\0" for name, content in self.digests.items())
        return hashlib.sha256(os.fsencode(listing)).hexdigest()

    def copy(self, names: Collection[str], destination: Path, *, keep_times: bool = True) -> None:
        """Copy some of the files, and raise if one of them has changed since it was listed."""
        copy_files(self.root, names, destination, keep_times=keep_times)
        if digests(destination, names) != {name: self.digests[name] for name in names}:
            raise FabciError(f"{self.root} changed while it was being copied. Run the build again")


def source_files(root: Path, ours: Sequence[Path] = ()) -> list[str]:
    """List the tracked and untracked files, without ignored ones and those that were generated.

    `ours` are fabci's own directories and files, which are left out if they lie inside `root`.
    """
    skipped = {path.resolve() for path in ours}
    if (root / INTERNAL_DIR).is_dir():
        skipped |= own_files(root)
    files, start = [], len(os.path.join(root, ""))
    pending = list(_files(root, skipped, configured=False))
    while pending:
        path = pending.pop()
        name = path[start:]
        # A link to a directory elsewhere brings that directory's files, which can change too.
        if os.path.isdir(path) and _points_outside(name, path) and not _loops(Path(path)):
            pending += _files(Path(path), skipped, configured=False)
        elif not (os.path.basename(name).startswith(_EMACS_LOCK) and os.path.islink(path)):
            files.append(name)
    return sorted(files, key=lambda name: name.split("/"))


def digests(root: Path, names: Iterable[str] | None = None) -> dict[str, str]:
    """Return `SourceFiles.digests` for the named files, or else for all that are below `root`."""
    if names is None:
        names = [name for name, one in list_tree(root).items() if not stat.S_ISDIR(one.st_mode)]
    found = {}
    for name in names:
        if (target := _link_target(name, path := f"{root}/{name}")) is not None:
            found[name] = f"{_LINK}{target}"
        else:
            found[name] = f"{bool(os.stat(path).st_mode & stat.S_IXUSR)} {sha256_of(path)}"
    return found


def submodule_digests(commits: Mapping[str, str]) -> dict[str, str]:
    """Return digests for submodules that are still to be fetched. Each is a link to a commit."""
    return {path: f"{_LINK}{commit}" for path, commit in commits.items()}


def is_link(digest: str) -> bool:
    return digest.startswith(_LINK)


def copy_files(
    root: Path, names: Iterable[str], destination: Path, *, keep_times: bool = True
) -> None:
    """Copy the files. With their times, make does not regenerate what a release ships."""
    destination.mkdir(exist_ok=True)
    for name in names:
        path, copy = f"{root}/{name}", destination / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        if (target := _link_target(name, path)) is not None:
            copy.symlink_to(target)
        else:
            (shutil.copy2 if keep_times else shutil.copy)(path, copy)
            copy.chmod(copy.stat().st_mode | stat.S_IWUSR)


def _link_target(name: str, path: str) -> Path | None:
    """Return where the copy of a file must link to. A file elsewhere is copied instead."""
    if os.path.islink(path) and not _points_outside(name, path):
        return Path(path).readlink()
    return None if os.path.isfile(path) else Path(path).resolve()


def _loops(link: Path) -> bool:
    """Tell whether a link leads to a directory that contains it."""
    target = link.resolve()
    return any(above.resolve().is_relative_to(target) for above in link.parents)


def _points_outside(name: str, link: str) -> bool:
    return os.path.normpath(Path(name).parent / os.readlink(link)).startswith(("..", "/"))


def _files(directory: Path, skipped: set[Path], configured: bool) -> Iterator[str]:
    if (directory / ".git").exists() and (listed := _git_files(directory, skipped)) is not None:
        yield from listed
        return
    paths = list(directory.iterdir())
    names = {path.name for path in paths}
    # After ./configure in the source tree, make would take its old objects as up to date.
    configured = configured or "config.status" in names
    for path in paths:
        if path in skipped or path.name in _NOT_SOURCE:
            continue
        if path.is_dir() and not path.is_symlink():
            if not _is_generated(path):
                yield from _files(path, skipped, configured)
        elif configured and (
            path.name in _CONFIGURE_OUTPUT or path.suffix in _OBJECTS or f"{path.name}.in" in names
        ):
            continue
        elif path.is_symlink() or path.is_file():
            yield str(path)


def _git_files(directory: Path, skipped: set[Path]) -> list[str] | None:
    repository = GitRepository(directory)
    tracked = repository.check_output("ls-files", "-z")
    others = ["ls-files", "-z", "--others", "--exclude-standard"]
    if tracked is None or (untracked := repository.check_output(*others)) is None:
        return None
    names = set(tracked.split("\0")[:-1])
    new = [Path(name) for name in untracked.split("\0")[:-1]]
    parents = {parent for path in new for parent in path.parents if parent != Path()}
    generated = {p for p in parents if p.name in _NOT_SOURCE or _is_generated(directory / p)}
    names |= {str(path) for path in new if generated.isdisjoint(path.parents)}
    inside = tuple(f"{path}/" for path in skipped if directory in path.parents)
    files: list[str] = []
    for path in (os.path.join(directory, name.rstrip("/")) for name in names):
        if f"{path}/".startswith(inside):
            continue
        if os.path.isfile(path) or os.path.islink(path):
            files.append(path)
        elif os.path.isdir(path):  # a submodule
            files += _files(Path(path), skipped, configured=False)
    return files


def _is_generated(directory: Path) -> bool:
    """Tell whether this is an output directory, a cache, a virtual environment or a build tree."""
    if (directory / "config.status").exists():
        return not (directory / "configure").exists()
    return any((directory / name).exists() for name in _NOT_SOURCE_IF_IT_HOLDS)
