"""Collects the output of one case."""

from fabci.readers.text import head_and_tail

_KEPT = 256 << 10


class Capture:
    """Keeps the start and the end of any amount of text. Each piece starts with a newline."""

    __slots__ = ("_left_out", "_pieces", "_size")

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._size = 0
        self._left_out = 0

    def add(self, piece: str) -> None:
        self._pieces.append(piece)
        self._size += len(piece)
        if self._size > 4 * _KEPT:
            text = "".join(self._pieces)
            self._pieces = [text[:_KEPT], text[-_KEPT:]]
            self._left_out += self._size - 2 * _KEPT
            self._size = 2 * _KEPT

    def add_line(self, line: str) -> None:
        self.add("\n" + line)

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def excerpt(self, text: str | None = None) -> str:
        """The head and tail of what was kept, or of `text` if that was made from it."""
        kept = self.text if text is None else text
        return head_and_tail(kept.lstrip("\n").rstrip(), self._left_out)

    def keep(self, size: int) -> None:
        """Forget all but the start of `text`."""
        self._pieces, self._size = [self.text[:size]], size
