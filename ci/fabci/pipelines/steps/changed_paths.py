"""What the paths that a change touches say about it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from fabci.config.steps import ChangeRules

_LIBFABRIC_SKIP = ("fabtests/pytest", "man", "prov/efa", "prov/opx")
_LIBFABRIC_RELEASE = ("**/Makefile.am", "**/configure.ac")
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


@dataclass(frozen=True)
class PathRules:
    skip: Sequence[str]
    release: Sequence[str]

    @classmethod
    def of(cls, rules: ChangeRules, project: str) -> "PathRules":
        is_libfabric = project.lower() == "libfabric"
        skip, release = (_LIBFABRIC_SKIP, _LIBFABRIC_RELEASE) if is_libfabric else ((), ())
        return cls(
            skip if rules.skip is None else rules.skip,
            release if rules.release is None else rules.release,
        )

    def reason_to_skip(self, paths: Sequence[str]) -> str:
        """Empty if any path needs testing."""
        if not paths:
            return "nothing has changed"
        if all(map(_any_of(self.skip).fullmatch, paths)):
            return f"every changed file is within {', '.join(self.skip)}"
        return ""

    def is_release(self, paths: Sequence[str]) -> bool:
        return any(map(_any_of(self.release).fullmatch, paths))


def _any_of(globs: Sequence[str]) -> re.Pattern[str]:
    """A glob starts at the repository's root. One that matches a directory takes all below it."""
    either = "|".join(map(_translated, globs)) or "(?!)"
    return re.compile(f"(?:{either})(?:/.*)?", re.DOTALL)


def _translated(glob: str) -> str:
    pieces = re.split(r"(\*\*/?|[*?])", glob.removeprefix("./").strip("/"))
    return "".join(_WILDCARDS.get(piece) or re.escape(piece) for piece in pieces)
