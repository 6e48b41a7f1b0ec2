"""The cache of builds, downloads, git repositories and guest images, shared by concurrent runs."""

import contextlib
import math
import os
import shutil
import stat
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from fabci.context.context import Context
from fabci.execution.files import list_tree, remove_tree, replace_atomically, short_digest
from fabci.execution.locks import FileLock, locked
from fabci.model.secrets import MASK

BUILDS, DOWNLOADS, REPOSITORIES, IMAGES = "builds", "downloads", "git", "images"
WARM_TREES = "warmed"
"""As long as BUILDS, so that an entry's path can replace a warm tree's inside a program."""
_OTHER_KINDS = {
    WARM_TREES: "warm tree",
    DOWNLOADS: "download",
    REPOSITORIES: "git repository",
    IMAGES: "lab image",
}
WARM_STATE = "state.json"
CACHE_TAG = "CACHEDIR.TAG"
_MANIFEST = "entry.json"
_REPLACED = "replaced"
_SIZE = "size-of-builds"
_VERSION = 1


class Manifest(msgspec.Struct):
    """The file that marks a build as finished. A build without one is never used."""

    version: int
    properties: dict[str, str]
    installed: str
    """A digest of the names, sizes and times below the prefix."""


@dataclass(frozen=True)
class CacheEntry:
    """One build: its own copy of the source, its build tree and its prefix."""

    path: Path

    @property
    def source(self) -> Path:
        return self.path / "source"

    @property
    def tree(self) -> Path:
        return self.path / "build"

    @property
    def prefix(self) -> Path:
        return self.path / "prefix"

    def manifest(self) -> Manifest | None:
        try:
            manifest = msgspec.json.decode((self.path / _MANIFEST).read_bytes(), type=Manifest)
        except (OSError, msgspec.DecodeError):
            return None
        return manifest if manifest.version == _VERSION else None

    def is_usable(self) -> bool:
        """Tell whether the build is finished, has not moved, and has an unchanged prefix."""
        if not (manifest := self.manifest()):
            return False
        built_at = manifest.properties.get("prefix", MASK)  # where its programs look for it
        is_moved = MASK not in built_at and Path(built_at).resolve() != self.prefix.resolve()
        return not is_moved and manifest.installed == self._installed()

    def mark_finished(self, properties: dict[str, str]) -> None:
        """Make the files read-only and write the manifest, which marks the build as finished."""
        self.prefix.mkdir(exist_ok=True)  # a project need not install anything
        for name, status in list_tree(self.path).items():
            if stat.S_ISREG(status.st_mode) and status.st_mode & 0o222:
                (self.path / name).chmod(stat.S_IMODE(status.st_mode) & ~0o222)
        manifest = Manifest(_VERSION, properties, self._installed())
        replace_atomically(self.path / _MANIFEST, msgspec.json.encode(manifest), durable=True)

    def mark_replaced(self) -> None:
        """Hand the build out no more, but leave it as it is for the runs that are using it."""
        (self.path / _REPLACED).touch()

    def is_replaced(self) -> bool:
        return (self.path / _REPLACED).exists()

    def stop_sharing(self) -> None:
        """Give the entry its own source and tree, before something runs that may write to them."""
        for root in (self.source, self.tree):
            for name, status in list_tree(root).items():
                if stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
                    Path(shutil.copy2(root / name, self.path / "copy")).replace(root / name)

    def _installed(self) -> str:
        listing = sorted(
            f"{name} {status.st_size} {int(status.st_mtime)}"
            for name, status in list_tree(self.prefix).items()
            if "__pycache__" not in name.split("/") and stat.S_ISREG(status.st_mode)
        )
        return short_digest("\n".join(listing), 32)


@dataclass(frozen=True)
class CacheItem:
    """A build, a download, a git repository or an image, for listing and pruning."""

    path: Path
    sizes: Mapping[int, int]
    """The size of each file, by its inode. Builds share files."""
    idle: float
    """Seconds since it was last used."""
    description: str
    finished: bool


@dataclass(frozen=True)
class Cache:
    """The cache directory, with the locks that let concurrent runs share it."""

    root: Path

    def use(self, context: Context, path: Path) -> None:
        """Keep `path` from being pruned until the task ends."""
        self._create(path.parent)
        lock = context.held.enter_context(self._lock(path, "use"))
        context.signals.wait_for(
            lambda: lock.acquire(shared=True, wait=False), what=f"the pruning of {path}"
        )
        with contextlib.suppress(OSError):
            os.utime(path)

    @contextlib.contextmanager
    def lock_for_writing(
        self, context: Context, path: Path, what: str, part: str = "fill"
    ) -> Iterator[FileLock]:
        """Lock `path`, or one part of it, so that only one process checks for it and creates it."""
        self.use(context, path)
        with self._lock(path, part) as lock:
            if not context.signals.wait_for(lambda: lock.acquire(wait=False), timeout=1):
                context.console.note(f"waiting for another fabci that is working on {what}")
                context.signals.wait_for(
                    lambda: lock.acquire(wait=False), what=f"the lock of {path}"
                )
            yield lock

    @contextlib.contextmanager
    def lock_if_free(self, path: Path) -> Iterator[FileLock | None]:
        """Lock `path` against all other use and against pruning, or yield None if it is in use."""
        self._create(path.parent)
        with self._lock(path, "use") as lock:
            yield lock if lock.acquire(wait=False) else None

    def grow(self, added: int, most: int) -> list[str]:
        """Note that builds take `added` more bytes. Beyond `most`, remove the least recently used.

        Measuring the cache is slow, so that is done only when the running total is too large.
        """
        record, removed = self.root / _SIZE, []
        with locked(self.root / "locks" / _SIZE):
            try:
                total = int(record.read_text()) + added
            except (FileNotFoundError, ValueError):
                total = None
            if total is None or total > most:
                kinds = (BUILDS, WARM_TREES)
                if (total := _total(items := self.items(kinds))) > most:
                    # Leave some room, or else every build would measure the cache.
                    removed = list(prune(self, items, math.inf, most * 4 // 5, dry_run=False))
                    total = _total(self.items(kinds))
            replace_atomically(record, f"{total}\n".encode())
        return removed

    def items(self, kinds: Iterable[str] = (BUILDS, *_OTHER_KINDS)) -> list[CacheItem]:
        """Return what is in the cache, the most recently used first."""
        items = []
        for kind in kinds:
            for path in (self.root / kind).glob("*"):
                with contextlib.suppress(FileNotFoundError):  # pruned meanwhile
                    if path.is_dir():
                        items.append(_item(kind, path))
        return sorted(items, key=lambda item: item.idle)

    def remove(self, path: Path, *, dry_run: bool = False) -> bool:
        """Remove an item. Return False, and keep it, if a run is using it."""
        with self._lock(path, "use") as lock:
            if not lock.acquire(wait=False):
                return False
            if not dry_run:
                for mark in (_MANIFEST, WARM_STATE):  # first, in case we are killed
                    (path / mark).unlink(missing_ok=True)
                remove_tree(path)
            return True

    def _create(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        if not (tag := directory / CACHE_TAG).exists():
            tag.write_text("Signature: 8a477f597d28d172789f06886806bc55\n")

    def _lock(self, path: Path, purpose: str) -> FileLock:
        return FileLock(self.root / "locks" / f"{path.name}.{purpose}")


def _item(kind: str, path: Path) -> CacheItem:
    sizes = {
        one.st_ino: one.st_blocks * 512 if kind == IMAGES else one.st_size  # a disk is sparse
        for one in list_tree(path).values()
        if not stat.S_ISDIR(one.st_mode)
    }
    idle = max(0.0, time.time() - path.stat().st_mtime)
    if kind != BUILDS:
        return CacheItem(path, sizes, idle, _OTHER_KINDS[kind], True)
    if manifest := CacheEntry(path).manifest():
        return CacheItem(path, sizes, idle, f"build of {manifest.properties['source']}", True)
    return CacheItem(path, sizes, idle, "unfinished build", False)


def size_of(path: Path) -> int:
    return sum(status.st_size for status in list_tree(path).values())


def _total(items: Iterable[CacheItem]) -> int:
    return sum({inode: size for item in items for inode, size in item.sizes.items()}.values())


def list_cache(cache: Cache) -> Iterator[str]:
    """Yield a line for each item in the cache, and one with the total."""
    items = cache.items()
    for item in items:
        size = _size(_total([item]))
        yield f"{size:>9}  {_age(item.idle):>4} idle  {_name(item)}  {item.description}"
    yield f"{_size(_total(items)):>9}  in {len(items)} items at {cache.root}"


def prune(
    cache: Cache, items: list[CacheItem], max_idle: float, max_size: int | None, *, dry_run: bool
) -> Iterator[str]:
    """Remove unfinished builds, what has been idle too long, then the oldest until the rest fits.

    Yield a line for each item, and one with the total.
    """
    holders = Counter(inode for item in items for inode in item.sizes)
    before = left = _total(items)
    for item in sorted(items, key=lambda item: (item.finished, -item.idle)):
        if item.finished and item.idle < max_idle and (max_size is None or left <= max_size):
            continue
        if cache.remove(item.path, dry_run=dry_run):
            holders.subtract(item.sizes.keys())
            left -= (freed := sum(size for inode, size in item.sizes.items() if not holders[inode]))
            yield f"{'would remove' if dry_run else 'removed'} {_name(item)} ({_size(freed)})"
        else:
            yield f"kept {_name(item)}: in use"
    yield f"{_size(before - left)} {'to free' if dry_run else 'freed'}, {_size(left)} left"


def _name(item: CacheItem) -> str:
    return f"{item.path.parent.name}/{item.path.name}"


def _size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def _age(idle: float) -> str:
    unit, length = next(u for u in (("d", 86400), ("h", 3600), ("m", 60), ("s", 0)) if idle >= u[1])
    return f"{idle // (length or 1):.0f}{unit}"
