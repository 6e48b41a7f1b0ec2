"""Removes mpirun's rank tags, and puts the lines that they cut up or joined back in order.

mpirun tags each piece of output that it gets from a rank, whether or not that starts a line.
"""

import re

from fabci.logs.prefixes import UNMISTAKABLE

_OPEN_MPI = re.compile(
    r"(?:(?:[A-Z][a-z]{2} ){2}[ \d]\d [\d:]{8} \d{4}|\[\w{3} \w{3} [ \d:]{16}\])?"
    r"(\[(?:[\w.-]{1,80}@)?\d+,\d+\](?:\[[\w.-]{1,80}:\d+\])?<std(?:out|err|diag)>:)"
)
_HYDRA = re.compile(r"(\[\d{1,7}\] )")
_HYDRA_LINE = re.compile(rf"{UNMISTAKABLE}{{0,2}}\[\d{{1,7}}\] ")
_MAY_BE_HYDRA = re.compile(r"\[\d{1,7}\] ")
_STARTS_A_LINE = re.compile(
    r" ?(?:#[ -]|- name: |  (?:timestamp|result|time): "
    r"|(?:not )?ok \d|1\.\.\d|\++ |Final:|\[thread)"
)
_MOST_WAITING = 4096
_LONGEST = 16 << 10


class Untagger:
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
        return "".join(f"{self._name(tag)}{line}\n" for tag, line in self._waiting.items())

    def _name(self, tag: str) -> str:
        return tag[tag.index("[") : tag.index("]") + 1] + " " if self._name_ranks else ""

    def _line(self, line: str) -> str:
        tag = _OPEN_MPI if "<std" in line else _HYDRA if _HYDRA_LINE.match(line) else None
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
    if _STARTS_A_LINE.match(piece) or len(before) > _LONGEST:
        return True
    left, right = _shape(before), _shape(piece)
    is_row = len(right) > 1 and piece.split(None, 1)[0].isdigit() and any(right[1:])
    return is_row and (left == right or not left or not left[0])


def _shape(text: str) -> list[bool]:
    """Which words are numbers."""
    return [word.lstrip("-")[:1].isdigit() for word in text.split()]
