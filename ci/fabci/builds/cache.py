"""The cache of builds, downloads, git repositories and guest images, shared by concurrent runs."""

import contextlib
import os
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from fabci.context.context import Context
from fabci.execution.files import remove_tree, replace_atomically, short_digest
from fabci.execution.locks import FileLock
from fabci.model.secrets import MASK

BUILDS, DOWNLOADS, REPOSITORIES, IMAGES = "builds", "downloads", "git", "images"
_OTHER_KINDS = {DOWNLOADS: "download", REPOSITORIES: "git repository", IMAGES: "lab image"}
CACHE_TAG = "CACHEDIR.TAG"
_MANIFEST = "entry.json"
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
        for path, status in _files(self.path):
            if stat.S_ISREG(status.st_mode):
                path.chmod(stat.S_IMODE(status.st_mode) & ~0o222)
        manifest = Manifest(_VERSION, properties, self._installed())
        replace_atomically(self.path / _MANIFEST, msgspec.json.encode(manifest), durable=True)

    def _installed(self) -> str:
        listing = sorted(
            f"{path.relative_to(self.prefix)} {status.st_size} {int(status.st_mtime)}"
            for path, status in _files(self.prefix)
            if "__pycache__" not in path.parts and not stat.S_ISLNK(status.st_mode)
        )
        return short_digest("\n".join(listing), 32)


@dataclass(frozen=True)
class CacheItem:
    """A build, a download, a git repository or an image, for listing and pruning."""

    path: Path
    size: int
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
        path.parent.mkdir(parents=True, exist_ok=True)
        if not (tag := self.root / path.parent.name / CACHE_TAG).exists():
            tag.write_text("Signature: 8a477f597d28d172789f06886806bc55\n")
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

    def items(self) -> list[CacheItem]:
        """Return all that is in the cache, the most recently used first."""
        items = []
        for kind in (BUILDS, *_OTHER_KINDS):
            for path in (self.root / kind).glob("*"):
                with contextlib.suppress(FileNotFoundError):  # pruned meanwhile
                    if path.is_dir():
                        items.append(_item(kind, path))
        return sorted(items, key=lambda item: item.idle)

    def remove(self, item: CacheItem, *, dry_run: bool = False) -> bool:
        """Remove an item. Return False, and keep it, if a run is using it."""
        with self._lock(item.path, "use") as lock:
            if not lock.acquire(wait=False):
                return False
            if not dry_run:
                (item.path / _MANIFEST).unlink(missing_ok=True)  # first, in case we are killed
                remove_tree(item.path)
            return True

    def _lock(self, path: Path, purpose: str) -> FileLock:
        return FileLock(self.root / "locks" / f"{path.name}.{purpose}")


def _item(kind: str, path: Path) -> CacheItem:
    # An image's disk is a sparse file.
    size = sum(one.st_blocks * 512 if kind == IMAGES else one.st_size for _, one in _files(path))
    idle = max(0.0, time.time() - path.stat().st_mtime)
    if kind != BUILDS:
        return CacheItem(path, size, idle, _OTHER_KINDS[kind], True)
    if manifest := CacheEntry(path).manifest():
        return CacheItem(path, size, idle, f"build of {manifest.properties['source']}", True)
    return CacheItem(path, size, idle, "unfinished build", False)


def _files(root: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for directory, _, names in os.walk(root):
        for path in (Path(directory, name) for name in names):
            with contextlib.suppress(FileNotFoundError):
                yield path, path.lstat()


def list_cache(cache: Cache) -> Iterator[str]:
    """Yield a line for each item in the cache, and one with the total."""
    items = cache.items()
    for item in items:
        yield f"{_size(item.size):>9}  {_age(item.idle):>4} idle  {_name(item)}  {item.description}"
    yield f"{_size(sum(item.size for item in items)):>9}  in {len(items)} items at {cache.root}"


def prune_cache(
    cache: Cache, max_idle: float, max_size: int | None, *, dry_run: bool
) -> Iterator[str]:
    """Remove unfinished builds, what has been idle too long, then the oldest until the rest fits.

    Yield a line for each item, and one with the total.
    """
    items = sorted(cache.items(), key=lambda item: (item.finished, -item.idle))
    before = left = sum(item.size for item in items)
    for item in items:
        if item.finished and item.idle < max_idle and (max_size is None or left <= max_size):
            continue
        if cache.remove(item, dry_run=dry_run):
            left -= item.size
            yield f"{'would remove' if dry_run else 'removed'} {_name(item)} ({_size(item.size)})"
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
