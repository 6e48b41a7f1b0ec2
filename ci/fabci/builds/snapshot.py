"""The source files of a directory: which they are, their digest, and a copy of them."""

import hashlib
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from fabci.builds.cache import CACHE_TAG
from fabci.execution.files import sha256_of
from fabci.execution.git import GitRepository
from fabci.reports.directory import own_files
from fabci.results.report_file import INTERNAL_DIR

_NOT_SOURCE = {".git", ".hg", ".svn", ".nox", "__pycache__", "autom4te.cache", ".deps", ".libs"}
_NOT_SOURCE_IF_IT_HOLDS = (INTERNAL_DIR, CACHE_TAG, "pyvenv.cfg", "CMakeCache.txt")
_CONFIGURE_OUTPUT = {"config.status", "config.log", "libtool", "stamp-h1", ".dirstamp"}
_OBJECTS = {".o", ".lo", ".la", ".a", ".so"}


def source_files(root: Path, ours: Sequence[Path] = ()) -> list[Path]:
    """List the tracked and untracked files, without ignored ones and those that were generated.

    `ours` are fabci's own directories and files, which are left out if they lie inside `root`.
    """
    skipped = {path.resolve() for path in ours}
    if (root / INTERNAL_DIR).is_dir():
        skipped |= own_files(root)
    files, depth = [], len(root.parts)
    pending = list(_files(root, skipped, configured=False))
    while pending:
        path = pending.pop()
        name = Path(*path.parts[depth:])
        # A link to a directory elsewhere brings that directory's files, which can change too.
        if path.is_dir() and _points_outside(name, path) and not _loops(path):
            pending += _files(path, skipped, configured=False)
        else:
            files.append(name)
    return sorted(files, key=lambda name: name.parts)


def digest_of(root: Path, files: Sequence[Path]) -> str:
    """Return a digest of the files' names, contents, link targets and executable bits."""
    digest = hashlib.sha256()
    for name in files:
        path = root / name
        if path.is_symlink() and not _points_outside(name, path):
            content = f"link {path.readlink()}"
        elif path.is_file():
            content = f"{bool(path.stat().st_mode & stat.S_IXUSR)} {sha256_of(path)}"
        else:
            content = f"link {path.resolve()}"
        digest.update(os.fsencode(f"{name}\0{content}\0"))
    return digest.hexdigest()


def copy_files(root: Path, files: Sequence[Path], destination: Path) -> None:
    """Copy the files with their times, so that make does not regenerate what a release ships."""
    destination.mkdir()
    for name in files:
        path, copy = root / name, destination / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink() and not _points_outside(name, path):
            copy.symlink_to(path.readlink())
        elif path.is_file():
            shutil.copy2(path, copy)
            copy.chmod(copy.stat().st_mode | stat.S_IWUSR)
        else:
            copy.symlink_to(path.resolve())


def _loops(link: Path) -> bool:
    """Tell whether a link leads to a directory that contains it."""
    target = link.resolve()
    return any(above.resolve().is_relative_to(target) for above in link.parents)


def _points_outside(name: Path, link: Path) -> bool:
    return os.path.normpath(name.parent / link.readlink()).startswith(("..", "/"))


def _files(directory: Path, skipped: set[Path], configured: bool) -> Iterator[Path]:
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
            yield path


def _git_files(directory: Path, skipped: set[Path]) -> list[Path] | None:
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
    files: list[Path] = []
    for path in (directory / name for name in names):
        if f"{path}/".startswith(inside):
            continue
        if path.is_file() or path.is_symlink():
            files.append(path)
        elif path.is_dir():  # a submodule
            files += _files(path, skipped, configured=False)
    return files


def _is_generated(directory: Path) -> bool:
    """Tell whether this is an output directory, a cache, a virtual environment or a build tree."""
    if (directory / "config.status").exists():
        return not (directory / "configure").exists()
    return any((directory / name).exists() for name in _NOT_SOURCE_IF_IT_HOLDS)
