"""Makes the case names in a suite unique, because CI servers drop a repeated name."""

from collections.abc import Callable

from fabci.model.text import printable

_LONGEST = 1000
_MOST_REMEMBERED = 300_000


class UniqueNames:
    """Numbers repeated names. The same names in the same order always get the same numbers."""

    def __init__(self) -> None:
        self._uses: dict[int, int] = {}
        """By hash, which bounds the memory. A collision only adds a number to a name."""
        self._position = 0

    def snapshot(self) -> Callable[[str], bool]:
        """Return a function that says whether a name had been given out before this call."""
        known = set(self._uses)
        return lambda name: hash(name) in known

    def of(self, name: str) -> str:
        """Return the name, or `name #2` for its second use.

        Once too many names are remembered, each further one gets its position in the suite.
        """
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
