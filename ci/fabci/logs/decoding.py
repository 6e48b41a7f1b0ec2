"""Turns the bytes of a log, however it was saved, into clean text without secrets."""

import codecs
import itertools
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from fabci.model.errors import FabciError
from fabci.model.secrets import Secrets
from fabci.model.text import encoding_of, without_marks, without_terminal_codes

BLOCK = 256 << 10
_HELD_BACK = 64 << 10
"""Of a line longer than a block, this much waits for the rest of a secret or a colour code."""
_SAMPLE = 4096
_DECLARED_LATIN = re.compile(rb"""<\?xml[^>]*encoding=["'](?i:iso-8859-1|windows-1252)["']""")
"""An XML file can state its own encoding."""


class DamagedLog(FabciError):
    """The rest of a log cannot be read."""


class _Rejoined:
    """A stream with the bytes that were taken from its start put back. A pipe cannot seek."""

    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self._start, self._rest = start, rest

    def read(self, size: int) -> bytes:
        taken, self._start = self._start[:size], self._start[size:]
        return taken + self._rest.read(size - len(taken))


def unpacked(file: IO[bytes]) -> Iterator[bytes]:
    """The content in blocks, uncompressed if it is gzip, xz or bzip2."""
    start = file.read(10)
    stream: Any = _Rejoined(start, file)
    if not (opener := _opener(start)):
        yield from iter(lambda: stream.read(BLOCK), b"")
        return
    import lzma
    import zlib

    block = b""
    try:
        with opener(stream) as content:
            while piece := content.read1(BLOCK):  # read() would lose what came before an error
                if len(block := block + piece) >= BLOCK:
                    yield block
                    block = b""
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        yield block
        problem = "is cut short" if isinstance(error, EOFError) else f"is damaged: {error}"
        raise DamagedLog(f"the compressed log {problem}") from None
    yield block


def _opener(start: bytes) -> Callable[[Any], Any] | None:
    if start.startswith(b"\x1f\x8b"):
        import gzip

        return gzip.open
    if start.startswith(b"\xfd7zXZ\0"):
        import lzma

        return lzma.open
    if re.match(rb"BZh\d1AY&SY", start):
        import bz2

        return bz2.open
    return None


def encoding_of_log(start: bytes) -> str:
    """Return the encoding of a log from its start, which may end within a UTF-16 code unit."""
    sample = start[: min(_SAMPLE, len(start) // 2 * 2)]
    return "cp1252" if _DECLARED_LATIN.match(sample) else encoding_of(sample)


def clean_text(blocks: Iterator[bytes], secrets: Secrets, encoding: str = "") -> Iterator[str]:
    """Yield a log's text, without NULs, colour codes and secrets.

    Without an `encoding`, the start of the log decides. Give "utf-8" for the output of a program
    that fabci ran, where binary data must not make the rest look like UTF-16.
    Raises `DamagedLog` after it has yielded all that could be read.
    """
    first = next(blocks, b"")
    decoder = codecs.getincrementaldecoder(encoding or encoding_of_log(first))("replace")

    def clean(text: str) -> str:
        return secrets.mask_log(without_terminal_codes(text))

    rest = ""
    try:
        for block in itertools.chain([first], blocks):
            text = rest + without_marks(decoder.decode(block))
            if end := text.rfind("\n") + 1:
                ready, rest = clean(text[:end]), text[end:]
            else:
                returns = "\r" * min(8, len(text) - len(text.rstrip("\r")))
                text = clean(text[: len(text) - len(returns)])
                ready, rest = text[:-_HELD_BACK], text[-_HELD_BACK:] + returns
            yield ready
    except DamagedLog:
        yield clean(rest)
        raise
    yield clean(rest + decoder.decode(b"", final=True))
