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
_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\(B)")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_LARGEST_FILE = 4 << 20
_HEAD, _TAIL = 2 << 10, 8 << 10


def read_text(path: Path) -> str:
    """Read a file that a person wrote, whatever its BOM, encoding and line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise UsageError(f"cannot read {explain(error)}") from None
    if len(data) > _LARGEST_FILE:
        raise UsageError(f"{path} is larger than {_LARGEST_FILE >> 20} MiB. Is it the right file?")
    encoding = next((name for bom, name in _BOMS if data.startswith(bom)), "utf-8")
    if encoding == "utf-8" and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace")
    return _unix_lines(text.removesuffix("\x1a").replace("\xa0", " "))


def printable(text: str) -> str:
    """Text without colour codes and the characters that terminals and XML cannot take."""
    return _UNPRINTABLE.sub("\ufffd", _unix_lines(_ESCAPE_SEQUENCE.sub("", text)))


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
    return re.sub(r"\r+\n|\r", "\n", text)
