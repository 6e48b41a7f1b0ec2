"""Reads host names from lists, host files and hostlist expressions such as `n[008-011,15]`."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from fabci.model.errors import UsageError
from fabci.model.text import read_text

# A name holds nothing that ssh could take for an option, or a ProxyCommand's shell for code.
_NAME = re.compile(r"(?:\w[\w.-]*@)?(?:\w[\w.-]*|[0-9a-fA-F]*:[0-9a-fA-F:.]*:[\w.%]*)", re.ASCII)
_SLOTS = re.compile(r"^([^:]+):\d+$")
_SETTING = re.compile(r"(?<!\S)[A-Za-z][\w-]*\s*=\s*[^\s=]+")
"""Open MPI's `slots = 4` or `max_slots=8`, or Hydra's `ifhn=node01-ib`."""
_INTEL_SETTINGS = re.compile(r"^([^\s:]+(?::\d+)?):[A-Za-z]\w*=\S*$")
"""Intel MPI's `node01:2:binding=map=0,3`."""
_AFTER_A_HOST = re.compile(r"\d+(?: \S+@\S+(?: \S+)?)?")
"""A number of slots. In Grid Engine's PE_HOSTFILE, a queue and a processor range follow it."""


def read_hosts(given: Iterable[str]) -> list[str]:
    """Expand the setting `hosts`. An item that is an absolute path names a host file."""
    return [
        name
        for text in given
        for name in (_host_file(Path(text)) if text.startswith("/") else _expand(text, "--hosts"))
    ]


def allocated_nodes(environ: Mapping[str, str]) -> list[str]:
    """Return the nodes of the Slurm job that fabci runs in, or an empty list outside one."""
    listed = environ.get("SLURM_JOB_ID") and environ.get("SLURM_JOB_NODELIST")
    return _expand(listed, "SLURM_JOB_NODELIST") if listed else []


def is_host_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def _host_file(path: Path) -> list[str]:
    """Read a launcher's or a scheduler's host file. Slots are ignored, and a host counts once."""
    names = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        names += _hosts_in_line(line.partition("#")[0].strip(), f"{path}, line {number}")
    if not names:
        raise UsageError(f"the host file {path} names no host")
    return list(dict.fromkeys(names))


def _hosts_in_line(line: str, origin: str) -> list[str]:
    """Return the hosts of a line that has one host and its slots, or else nothing but hosts."""
    if not line:
        return []
    words = _SETTING.sub("", _INTEL_SETTINGS.sub(r"\1", line)).split()
    if words and _AFTER_A_HOST.fullmatch(" ".join(words[1:])):
        return _expand(words[0], origin)
    is_a_list = not _SETTING.search(line) and not any(word.isdecimal() for word in words[1:])
    if not words or "=" in "".join(words) or not (len(words) == 1 or is_a_list):
        raise UsageError(
            f'{origin}: cannot tell which host "{line}" names. '
            'Write "HOST", "HOST:SLOTS", "HOST SLOTS" or "HOST slots=SLOTS"'
        )
    return _expand(" ".join(words), origin)


def _expand(text: str, origin: str) -> list[str]:
    try:
        listed = re.sub(r"\s*,\s*|\s+", ",", text.strip())
        names = [_SLOTS.sub(r"\1", name) for name in expand_hostlist(listed)]
    except ValueError as problem:
        raise UsageError(f'{origin}: "{text}" is not a list of hosts: {problem}') from None
    for number in filter(str.isdecimal, _PATTERN.findall(listed)):  # ssh takes it for an address
        raise UsageError(f'{origin}: "{number}" is a number, and not a host name')
    for name in names:
        if not is_host_name(name):
            raise UsageError(f'{origin}: "{name}" is not a host name')
    if text.strip() and not names:
        raise UsageError(f'{origin}: "{text}" names no host')
    return names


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
