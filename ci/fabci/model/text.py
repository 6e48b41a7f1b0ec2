"""Turns bytes into text, and cleans and shortens text for reports."""

import codecs
import re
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


def encoding_of(start: bytes) -> str:
    """Return the Unicode encoding of a log that starts with these bytes.

    In doubt it is UTF-8, in which a few invalid bytes spoil nothing around them.
    """
    # The sample holds whole code units, even if the log was cut short within one.
    return _detect(start[: min(4096, len(start) // 4 * 4)], _UNICODE, most_noise=0.05)


def _detect(data: bytes, candidates: list[str], most_noise: float) -> str:
    """Choose an encoding. One in which the text looks noisier than `most_noise` is ruled out."""
    if data.isascii() and b"\0" not in data:
        return "utf-8"  # There is nothing to choose, and the import would slow every start.
    from charset_normalizer import from_bytes

    best = from_bytes(
        data, cp_isolation=candidates, threshold=most_noise, preemptive_behaviour=False
    ).best()
    return codecs.lookup(best.encoding).name if best and best.encoding != "utf_8" else "utf-8-sig"


def read_text(path: Path) -> str:
    """Read a file that a person wrote, whatever its byte order mark, encoding and line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise UsageError(f"cannot read {explain(error)}") from None
    if len(data) > _LARGEST_FILE:
        raise UsageError(f"{path} is larger than {_LARGEST_FILE >> 20} MiB. Is it the right file?")
    text = data.decode(_detect(data, [*_UNICODE, "cp1252"], most_noise=100), "replace")
    # DOS editors end a file with Ctrl-Z, and text copied from a web page has no-break spaces.
    return _unix_lines(text.removesuffix("\x1a").replace("\xa0", " "))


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
    """Return a count with its noun, as in "1 test" or "2 tests"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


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
