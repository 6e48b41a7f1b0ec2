"""Listing and pruning the cache."""

from collections.abc import Iterator

from fabci.builds.cache import Cache, Item


def list_cache(cache: Cache) -> Iterator[str]:
    items = cache.items()
    for item in items:
        yield f"{_size(item.size):>9}  {_age(item.idle):>4} idle  {_name(item)}  {item.description}"
    yield f"{_size(sum(item.size for item in items)):>9}  in {len(items)} items at {cache.root}"


def prune_cache(
    cache: Cache, max_idle: float, max_size: int | None, *, dry_run: bool
) -> Iterator[str]:
    """Remove unfinished builds, what has been idle too long, then the oldest until it fits."""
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


def _name(item: Item) -> str:
    return f"{item.path.parent.name}/{item.path.name}"


def _size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def _age(idle: float) -> str:
    unit, length = next(u for u in (("d", 86400), ("h", 3600), ("m", 60), ("s", 0)) if idle >= u[1])
    return f"{idle // (length or 1):.0f}{unit}"
