"""Divides work among the workers of a CI job."""

from collections.abc import Sequence
from typing import TypeVar

Item = TypeVar("Item")


def share_of(items: Sequence[Item], worker: int, nworkers: int) -> list[Item]:
    """Deal items like cards: each goes to one worker, and shares differ by one at most."""
    return list(items[worker::nworkers])
