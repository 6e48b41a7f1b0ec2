"""Text files as editors save them, and logs as programs write them."""

import codecs
import re
from pathlib import Path

from fabci.model.errors import UsageError, explain

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_ESCAPE_SEQUENCE = re.compile(
    r"""\x1b(?:
        \[8mha:[^\x1b\n]{0,16384}\x1b\[0m           # a note that Jenkins hides in its raw log
        | \[[0-?]{0,64}[ -/]{0,8}[@-~]
        | \][^\x07\x1b\n]{0,4096}(?:\x07|\x1b\\)
        | \(B
    )""",
    re.VERBOSE,
)
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_PLAIN = bytes([9, 10, *range(32, 127)])
_LARGEST_FILE = 4 << 20
_HEAD, _TAIL = 2 << 10, 8 << 10


def encoding_of(start: bytes) -> str:
    """The encoding of a file that starts with these bytes."""
    for bom, name in _BOMS:
        if start.startswith(bom):
            return name
    even, odd = start[0:4096:2], start[1:4096:2]
    for high, low, name in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if high.count(0) > len(high) * 0.6 and low.count(0) <= len(low) * 0.1:
            return name
    return "utf-8"


def read_text(path: Path) -> str:
    """Read a file that a person wrote, whatever its BOM, encoding and line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise UsageError(f"cannot read {explain(error)}") from None
    if len(data) > _LARGEST_FILE:
        raise UsageError(f"{path} is larger than {_LARGEST_FILE >> 20} MiB. Is it the right file?")
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace")
    return _unix_lines(text.removesuffix("\x1a").replace("\xa0", " "))


def printable(text: str) -> str:
    """Text without colour codes and the characters that terminals and XML cannot take."""
    if text.isascii() and not text.encode().translate(None, _PLAIN):
        return text
    return _UNPRINTABLE.sub("\ufffd", without_terminal_codes(text))


def without_terminal_codes(text: str) -> str:
    return _unix_lines(_ESCAPE_SEQUENCE.sub("", text) if "\x1b" in text else text)


def head_and_tail(text: str, left_out: int = 0, head: int = _HEAD, tail: int = _TAIL) -> str:
    """Shorten a text whose middle may have lost `left_out` characters already."""
    if len(text) <= head + tail:
        return text
    left_out += len(text) - head - tail
    return f"{text[:head]}\n[... {left_out} characters left out ...]\n{text[-tail:]}"


def prefix_lines(text: str, prefix: str) -> str:
    return prefix + text.replace("\n", "\n" + prefix)


def excerpt(log: Path) -> str:
    """The head and tail of a log of any size."""
    try:
        size = log.stat().st_size
        with log.open("rb") as file:
            if size <= _HEAD + _TAIL:
                data = file.read(size)
            else:
                data = file.read(_HEAD) + b"\n[... %d bytes left out ...]\n" % (
                    size - _HEAD - _TAIL
                )
                file.seek(size - _TAIL)
                data += file.read(_TAIL)
    except OSError as error:
        return f"[cannot read the log: {explain(error)}]"
    return printable(data.decode("utf-8", "replace")).rstrip()


def _unix_lines(text: str) -> str:
    if "\r" not in text:
        return text
    if "\r\r\n" in text:  # a terminal adds a CR, and so does each `ssh -t` on the way
        text = re.sub(r"\r{2,8}\n", "\n", text)
    return text.replace("\r\n", "\n").replace("\r", "\n")
