"""Expands hostlist expressions as Slurm and pdsh write them, such as `login,n[008-011,15]`."""

import itertools
import math
import re

MOST_NAMES = 100_000
"""How many names one pattern may stand for."""

_BRACKETS = r"\[[^\[\]]*\]"
_PATTERN = re.compile(rf"(?:[^\[\],]|{_BRACKETS})+")
_RANGE = re.compile(r"([0-9]+)(?:-([0-9]+))?")


def expand_hostlist(expression: str) -> list[str]:
    """Return the names in their order, with any repeats. Raise ValueError if it is malformed.

    An expression is a list of patterns with commas between them. In a pattern, each pair of
    brackets lists numbers and ranges, and the last pair varies fastest.
    """
    if re.search(r"[\[\]]", re.sub(_BRACKETS, "", expression)):
        raise ValueError("its brackets are unbalanced or nested")
    return [name for pattern in _PATTERN.findall(expression) for name in _expand_pattern(pattern)]


def _expand_pattern(pattern: str) -> list[str]:
    pieces = re.split(f"({_BRACKETS})", pattern)
    texts, brackets = pieces[::2], pieces[1::2]
    ranges = [[_parse_range(item) for item in pair[1:-1].split(",")] for pair in brackets]
    # The names are counted before any is made, since a short pattern can stand for billions.
    counts = (sum(numbers.stop - numbers.start for numbers, _ in listed) for listed in ranges)
    if math.prod(counts) > MOST_NAMES:
        raise ValueError(f'"{pattern}" stands for more than {MOST_NAMES:,} names')
    choices = [
        [f"{number:0{width}}{following}" for numbers, width in listed for number in numbers]
        for listed, following in zip(ranges, texts[1:], strict=True)
    ]
    return [texts[0] + "".join(parts) for parts in itertools.product(*choices)]


def _parse_range(text: str) -> tuple[range, int]:
    """Return the numbers of `8` or `008-011`, and their width, which the first number sets."""
    if not (found := _RANGE.fullmatch(text)):
        raise ValueError(f'"{text}" in brackets is neither a number nor a range such as 01-04')
    first, last = found[1], found[2] or found[1]
    if int(first) > int(last):
        raise ValueError(f'the range "{text}" ends before it starts')
    return range(int(first), int(last) + 1), len(first)
