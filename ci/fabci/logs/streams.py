"""Separates the runs of several hosts, branches or ranks whose lines are mixed in one log."""

import functools
import re
from collections.abc import Callable, Iterator

from fabci.logs import prefixes
from fabci.logs.cursor import untagged_lines

Blocks = Callable[[], Iterator[str]]
"""Gives a text from its start, each time that it is called."""

_MOST = 64
_OPENS = (
    r"\[==========\] Running \d|# Test +Result *$|- name:   \S"
    r"|TAP version \d+ *$|1\.\.\d+ *$|(?:not )?ok 1\b|Test project /|=+ test session starts"
)
_GOES_ON = (
    r"\[(?: RUN      |       OK |  FAILED  )\] |  result: \w|# Total Pass |fi_\w.*: +(?:Pass|Fail)"
    r"|(?:not )?ok \d| +Start +\d+: |(?:collecting \.\.\. )?collected \d"
)
_HINT = re.compile(
    r"\[[ =][ =R]|# T|- name: |result: |Pass|Fail|TAP v|1\.\.|ok \d|<testsuite"
    r"|Test project|Start |= test session|collected "
)
_UNLABELLED = re.compile(f"{_OPENS}|{_GOES_ON}|.*<testsuite")


def separated(blocks: Blocks) -> list[tuple[str, Blocks]]:
    """Each source that has a run of its own with its lines, and last all other lines."""
    sources = _sources(blocks)
    if len(sources) < 2:
        return [("", blocks)]
    streams: list[tuple[str, Blocks]] = [
        (name, functools.partial(_lines_of, blocks, sources[name])) for name in sorted(sources)
    ]
    return [*streams, ("", functools.partial(_other_lines, blocks, list(sources.values())))]


def _sources(blocks: Blocks) -> dict[str, re.Pattern[str]]:
    """Nothing if a source joins a run that it did not open: then one run has several."""
    opened: dict[str, str] = {}
    running: dict[str, re.Pattern[str]] = {}
    for block in _labelled(blocks):
        text, end = _without(block, list(running.values())), 0
        while hint := _HINT.search(text, end):
            start, end = text.rfind("\n", 0, hint.start()) + 1, text.find("\n", hint.end())
            if _UNLABELLED.match(line := text[start:end]):
                return running  # what looks like a source from here on may be a test's output
            if not (found := _prefixed().match(line)):
                continue
            if not (name := prefixes.source(found["prefix"])):
                return running
            if name not in opened and (not found["opens"] or len(opened) >= _MOST):
                return {}
            kind = (found["opens"] or "")[:3]
            if opened.setdefault(name, kind) != kind:  # one line alone may be noise
                running[name] = prefixes.of_same_source(found["prefix"])
                text, end = _without(text[end:], [running[name]]), 0
    return running


@functools.cache
def _prefixed() -> re.Pattern[str]:
    return re.compile(rf"{prefixes.PREFIX}(?:(?P<opens>{_OPENS})|{_GOES_ON})")


def _labelled(blocks: Blocks) -> Iterator[str]:
    return (f"\n{block}" for block in untagged_lines(blocks(), name_ranks=True))


def _without(text: str, sources: list[re.Pattern[str]]) -> str:
    for source in sources:
        text = re.sub(f"{source.pattern}.*", "", text)
    return text


def _lines_of(blocks: Blocks, source: re.Pattern[str]) -> Iterator[str]:
    line = re.compile(f"{source.pattern}(.*)")
    for block in _labelled(blocks):
        yield "".join([f"{one}\n" for one in line.findall(block)])


def _other_lines(blocks: Blocks, sources: list[re.Pattern[str]]) -> Iterator[str]:
    return (_without(block, sources)[1:] for block in _labelled(blocks))
