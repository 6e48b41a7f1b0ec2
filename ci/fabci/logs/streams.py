"""Untangles a log in which the output of several ranks, hosts or CI branches is mixed.

mpirun tags each piece of output that it gets from a rank, whether or not that starts a line, so
`untagged_lines` removes the tags and puts the lines together again. Where several hosts each ran
tests of their own, `split_by_source` gives each host's lines as a log of their own.
"""

import functools
import re
from collections.abc import Callable, Iterator

from fabci.logs import prefixes
from fabci.model.text import head_and_tail

_HYDRA = re.compile(r"(\[\d{1,7}\] )")
_HYDRA_LINE = re.compile(rf"{prefixes.CLOCK_OR_ADDRESS}{{0,2}}\[\d{{1,7}}\] ")
_MAY_BE_HYDRA = re.compile(r"\[\d{1,7}\] ")
_STARTS_A_LINE = re.compile(
    r" ?(?:#[ -]|- name: |  (?:timestamp|result|time): "
    r"|(?:not )?ok \d|1\.\.\d|\++ |Final:|\[thread)"
)
_MOST_WAITING = 4096
LONGEST_LINE = 16 << 10
"""A longer line loses its middle."""
_HALF_LINE = LONGEST_LINE // 2


class Untagger:
    """Removes the rank tags of Open MPI and Hydra, and joins the lines that they cut up."""

    def __init__(self, name_ranks: bool = False) -> None:
        """With `name_ranks`, each line that had a tag starts with its rank in brackets."""
        self._name_ranks = name_ranks
        self._waiting: dict[str, str] = {}
        """The start of a line that another rank's output broke into, by tag."""

    def untag(self, lines: str) -> str:
        if "<std" not in lines and not _MAY_BE_HYDRA.search(lines):
            return lines
        return "".join(map(self._line, lines.split("\n")[:-1]))

    def rest(self) -> str:
        """Return the lines that were still unfinished at the end of the log."""
        return "".join(f"{self._name(tag)}{line}\n" for tag, line in self._waiting.items())

    def _name(self, tag: str) -> str:
        return tag[tag.index("[") : tag.index("]") + 1] + " " if self._name_ranks else ""

    def _line(self, line: str) -> str:
        tag = (
            prefixes.OPEN_MPI_TAG if "<std" in line else _HYDRA if _HYDRA_LINE.match(line) else None
        )
        outer, *tagged = tag.split(line) if tag else [line]
        if not tagged:
            return f"{line}\n"
        if outer.strip() and not outer.endswith((" ", "\t")):  # untagged output with no newline
            return f"{outer}\n{self._line(line[len(outer) :])}"
        done = []
        for rank, piece in zip(tagged[::2], tagged[1::2], strict=True):
            start = self._waiting.pop(rank, "")
            if start and _is_new_line(start, piece):
                done.append((rank, start))
                start = ""
            self._waiting[rank] = start + piece
        done.append((tagged[-2], self._waiting.pop(tagged[-2])))
        if len(self._waiting) > _MOST_WAITING:
            done += self._waiting.items()
            self._waiting.clear()
        return "".join(f"{outer}{self._name(rank)}{one}\n" for rank, one in done)


def _is_new_line(before: str, piece: str) -> bool:
    """Whether a rank's next piece is a line of its own, or a program's next printf."""
    if _STARTS_A_LINE.match(piece) or len(before) > LONGEST_LINE:
        return True
    left, right = _shape(before), _shape(piece)
    is_row = len(right) > 1 and piece.split(None, 1)[0].isdigit() and any(right[1:])
    return is_row and (left == right or not left or not left[0])


def _shape(text: str) -> list[bool]:
    """Say for each word whether it is a number."""
    return [word.lstrip("-")[:1].isdigit() for word in text.split()]


def _whole_lines(blocks: Iterator[str]) -> Iterator[str]:
    rest, left_out = "", 0
    for block in blocks:
        lines, newline, rest = (rest + block).rpartition("\n")
        if newline:
            yield _shortened(lines, left_out)
            left_out = 0
        if len(rest) > 2 * _HALF_LINE + 1:
            left_out += len(rest) - 2 * _HALF_LINE - 1
            rest = rest[: _HALF_LINE + 1] + rest[-_HALF_LINE:]
    if rest:
        yield _shortened(rest, left_out)


def _shortened(lines: str, left_out: int) -> str:
    """Cut the middle out of long lines. The first has lost `left_out` characters already."""
    probes = range(0, len(lines) - _HALF_LINE + 1, _HALF_LINE)
    if all(lines.find("\n", at, at + _HALF_LINE) >= 0 for at in probes):
        return lines + "\n"
    return "".join(
        head_and_tail(line, 0 if number else left_out, _HALF_LINE, _HALF_LINE).replace("\n", " ")
        + "\n"
        for number, line in enumerate(lines.split("\n"))
    )


def untagged_lines(blocks: Iterator[str], *, name_ranks: bool = False) -> Iterator[str]:
    """Yield blocks of whole lines, without rank tags and without very long lines."""
    untagger = Untagger(name_ranks)
    yield from map(untagger.untag, _whole_lines(blocks))
    if rest := untagger.rest():
        yield rest


Blocks = Callable[[], Iterator[str]]
"""A function that returns a text in blocks, from its start each time that it is called."""

_MOST_SOURCES = 64
_OPENS = (
    r"\[==========\] Running \d|# Test +Result *$|- name:   \S"
    r"|TAP version \d+ *$|1\.\.\d+ *$|(?:not )?ok 1\b|Test project /|=+ test session starts"
)
_CONTINUES = (
    r"\[(?: RUN      |       OK |  FAILED  )\] |  result: \w|# Total Pass |fi_\w.*: +(?:Pass|Fail)"
    r"|(?:not )?ok \d| +Start +\d+: |(?:collecting \.\.\. )?collected \d"
)
_HINT = re.compile(
    r"\[[ =][ =R]|# T|- name: |result: |Pass|Fail|TAP v|1\.\.|ok \d|<testsuite"
    r"|Test project|Start |= test session|collected "
)
_UNLABELLED = re.compile(f"{_OPENS}|{_CONTINUES}|.*<testsuite")


def split_by_source(blocks: Blocks) -> list[tuple[str, Blocks]]:
    """Return the name and the lines of each source that has a run of its own.

    All other lines come last, under an empty name.
    """
    sources = _sources(blocks)
    if len(sources) < 2:
        return [("", blocks)]
    streams: list[tuple[str, Blocks]] = [
        (name, functools.partial(_lines_of, blocks, sources[name])) for name in sorted(sources)
    ]
    return [*streams, ("", functools.partial(_other_lines, blocks, list(sources.values())))]


def _sources(blocks: Blocks) -> dict[str, re.Pattern[str]]:
    """Return a pattern for the prefix of each source that has a run of its own.

    There are none if a source prints into a run that it did not open, since one run then spans
    several sources.
    """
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
            if name not in opened and (not found["opens"] or len(opened) >= _MOST_SOURCES):
                return {}
            kind = (found["opens"] or "")[:3]
            if opened.setdefault(name, kind) != kind:  # one line alone may be noise
                running[name] = prefixes.of_same_source(found["prefix"])
                text, end = _without(text[end:], [running[name]]), 0
    return running


@functools.cache
def _prefixed() -> re.Pattern[str]:
    return re.compile(rf"{prefixes.PREFIX}(?:(?P<opens>{_OPENS})|{_CONTINUES})")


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
