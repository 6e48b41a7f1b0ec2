"""Turns bytes into text, and cleans and shortens text for reports."""

import re
from collections.abc import Sequence
from pathlib import Path

from fabci.model.errors import UsageError, explain

_UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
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
_PRINTABLE_ASCII = bytes([9, 10, *range(32, 127)])
_LARGEST_FILE = 4 << 20
_HEAD, _TAIL = 2 << 10, 8 << 10


def encoding_of(data: bytes, *more_encodings: str) -> str:
    """Return the Unicode encoding, or the one of `more_encodings`, in which `data` is clean text.

    In doubt it is UTF-8, in which invalid bytes spoil nothing around them.
    """
    from charset_normalizer import from_bytes

    best = from_bytes(
        data, cp_isolation=[*_UNICODE, *more_encodings], threshold=0.05, preemptive_behaviour=False
    ).best()
    return best.encoding if best else "utf_8"


def decode(data: bytes) -> str:
    """Return the text of a whole file."""
    return without_marks(data.decode(encoding_of(data, "cp1252"), "replace"))


def without_marks(text: str) -> str:
    """Remove byte order marks and NULs."""
    return text.replace("\0", "").replace("\ufeff", "")


def read_text(path: Path) -> str:
    """Read a file that a person wrote, whatever its byte order mark, encoding and line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise UsageError(f"cannot read {explain(error)}") from None
    if len(data) > _LARGEST_FILE:
        raise UsageError(f"{path} is larger than {_LARGEST_FILE >> 20} MiB. Is it the right file?")
    # DOS editors end a file with Ctrl-Z, and text copied from a web page has no-break spaces.
    return _unix_lines(decode(data).removesuffix("\x1a").replace("\xa0", " "))


def printable(text: str) -> str:
    """Remove colour codes, and replace the characters that terminals and XML cannot take."""
    if text.isascii() and not text.encode().translate(None, _PRINTABLE_ASCII):
        return text
    return _UNPRINTABLE.sub("\ufffd", without_terminal_codes(text))


def without_terminal_codes(text: str) -> str:
    """Remove escape sequences, and turn every kind of line end into a newline."""
    return _unix_lines(_ESCAPE_SEQUENCE.sub("", text) if "\x1b" in text else text)


def head_and_tail(text: str, left_out: int = 0, head: int = _HEAD, tail: int = _TAIL) -> str:
    """Cut the middle out of a long text. `left_out` characters were cut from it earlier."""
    if len(text) <= head + tail:
        return text
    left_out += len(text) - head - tail
    return f"{text[:head]}\n[... {left_out} characters left out ...]\n{text[-tail:]}"


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 test" or "2,000 tests"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(names: Sequence[str], most: int) -> str:
    """Return up to `most` of the names and count the rest, as in "a, b and 3 more"."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def prefix_lines(text: str, prefix: str) -> str:
    return prefix + text.replace("\n", "\n" + prefix)


def excerpt(log: Path) -> str:
    """Return the start and the end of a log, without reading the rest of it."""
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
    if "\r\r\n" in text:  # A terminal adds a CR, and so does each `ssh -t` on the way.
        text = re.sub(r"\r{2,8}\n", "\n", text)
    return text.replace("\r\n", "\n").replace("\r", "\n")
