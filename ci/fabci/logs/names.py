"""Makes the names in a suite unique, the same way each time: CI servers drop a repeated one."""

from collections.abc import Callable

from fabci.model.text import printable

_LONGEST = 1000
_MOST_REMEMBERED = 300_000


class UniqueNames:
    def __init__(self) -> None:
        self._uses: dict[int, int] = {}
        """By hash, which bounds the memory. A collision only adds a number to a name."""
        self._position = 0

    def so_far(self) -> Callable[[str], bool]:
        """Tells whether a name is among those given out up to now."""
        known = set(self._uses)
        return lambda name: hash(name) in known

    def of(self, name: str) -> str:
        """The second of a name is `name #2`. In a vast suite, late ones get their position."""
        self._position += 1
        if not name.isprintable():
            name = " ".join(printable(name).split())
        name = name[:_LONGEST].strip() or "(no name)"
        if len(self._uses) >= _MOST_REMEMBERED:
            while hash(unique := f"{name} #{self._position}") in self._uses:
                name = unique
            return unique
        uses, unique = self._uses, name
        key = free = hash(name)
        while free in uses:
            count = uses[key] = uses[key] + 1
            free = hash(unique := f"{name} #{count}")
        uses[free] = 1
        return unique
