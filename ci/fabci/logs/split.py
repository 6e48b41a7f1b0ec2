"""Finds the byte at which fabtests' results start in a log."""

import codecs
import re
from pathlib import Path

from fabci.logs import prefixes
from fabci.logs.decoding import BLOCK
from fabci.logs.fabtests import FABTESTS
from fabci.model.text import encoding_of, without_terminal_codes

_START = re.compile(rf"{prefixes.PREFIX}(?:{FABTESTS.start})")
_HINT = re.compile("|".join(map(re.escape, FABTESTS.hints)))
_HOST = re.compile(r"(?<!\S)\[?(\d+(?:\.\d+){3}|[A-Za-z][A-Za-z0-9.-]*)\]?:?\s+(?:\| )?$")
_TRACED_BY = re.compile(r"(\d+(?:\.\d+){3} )\+")


def host_and_start_of_tests(log: Path) -> tuple[str | None, int | None]:
    """The host that the log's lines name, and where the first line of the results starts."""
    with log.open("rb") as file:
        start = file.read(4096)
    # An encoding that maps back to the same bytes, so that positions can be counted.
    encoding = encoding_of(start).replace("utf-8-sig", "utf-8")
    if encoding in ("utf-16", "utf-32"):
        encoding += "-le" if start.startswith(codecs.BOM_UTF16_LE) else "-be"
    errors = "surrogateescape" if encoding == "utf-8" else "replace"
    at, prefix = 0, ""
    with log.open(encoding=encoding, errors=errors, newline="") as lines:
        while line := lines.readline(BLOCK):
            clean = without_terminal_codes(line.replace("\0", "")).lstrip("\ufeff")
            if _HINT.search(clean) and (found := _START.match(clean)):
                return _host(found["prefix"]), at
            if not prefix and (traced := _TRACED_BY.match(clean)):
                prefix = traced[1]
            at += len(line.encode(encoding, errors))
    return _host(prefix), None


def _host(prefix: str) -> str | None:
    return found[1] if (found := _HOST.search(prefix)) else None
