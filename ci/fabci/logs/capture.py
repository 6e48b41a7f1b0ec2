"""Collects the output of one case."""

from fabci.model.text import head_and_tail

_KEPT = 256 << 10


class Capture:
    """Keeps the start and the end of any amount of text. Each piece starts with a newline."""

    __slots__ = ("_pieces", "_size", "left_out")

    def __init__(self, first: str = "") -> None:
        self._pieces = [first]
        self._size = len(first)
        self.left_out = 0

    def add(self, piece: str) -> None:
        self._pieces.append(piece)
        self._size += len(piece)
        if self._size > 4 * _KEPT:
            text = "".join(self._pieces)
            self._pieces = [text[:_KEPT], text[-_KEPT:]]
            self.left_out += self._size - 2 * _KEPT
            self._size = 2 * _KEPT

    def add_line(self, line: str) -> None:
        self.add("\n" + line)

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def excerpt(self) -> str:
        return head_and_tail(self.text.lstrip("\n").rstrip(), self.left_out)

    def keep(self, size: int) -> None:
        """Forget all but the start of `text`."""
        self._pieces, self._size = [self.text[:size]], size
