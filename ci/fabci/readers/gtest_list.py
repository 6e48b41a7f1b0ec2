"""What `--gtest_list_tests` prints, and the filters that select from it."""

import re
from collections.abc import Iterable

_SUITE = re.compile(r"([^\s#]+\.)(?:  # .*)?")
_TEST = re.compile(r"  ([^\s#]+)(?:  # .*)?")


def listed_tests(lines: Iterable[str]) -> list[str]:
    """Full names, in the program's order. Whatever else it prints is passed over."""
    names, suite = [], None
    for line in map(str.rstrip, lines):
        if found := _SUITE.fullmatch(line):
            suite = found[1]
        elif suite and (found := _TEST.fullmatch(line)):
            names.append(suite + found[1])
    return list(dict.fromkeys(names))


def is_disabled(name: str) -> bool:
    return bool(re.search(r"(?:^|[./])DISABLED_", name))


def filter_for(names: Iterable[str]) -> str:
    """A filter has no way to escape its own signs, so any character stands in for those."""
    return ":".join(re.sub(r"[-:*]", "?", name) for name in names)


def matches(name: str, gtest_filter: str) -> bool:
    def any_of(patterns: str) -> bool:
        regex = re.escape(patterns).replace(r"\*", ".*").replace(r"\?", ".").replace(":", "|")
        return bool(re.fullmatch(regex, name))

    wanted, _, unwanted = gtest_filter.partition("-")
    return any_of(wanted or "*") and not any_of(unwanted)
