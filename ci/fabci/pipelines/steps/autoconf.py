"""The name and version that a configure.ac declares."""

import re
from typing import NamedTuple

_COMMENT = re.compile(r"(?:\bdnl\b|#).*")
_INIT = re.compile(r"^\s*AC_INIT\(([^,)]*)(?:,([^,)]*))?", re.MULTILINE)
_DEFINITION = re.compile(r"\b(?:m4_)?define\(\s*\[?(\w+)\]?\s*,\s*\[?([\w.+~-]*)\]?\s*\)")
_VERSION = re.compile(r"v?\d[\w.+~-]{0,63}", re.ASCII)


class Package(NamedTuple):
    name: str = ""
    version: str = ""
    """Empty if it takes more than plain m4 definitions to work out."""


def declared_package(configure_ac: str) -> Package:
    text = _COMMENT.sub("", configure_ac)
    if not (found := _INIT.search(text)):
        return Package()
    name, version = (re.sub(r"[][]", "", part or "").strip() for part in found.group(1, 2))
    macros = dict(_DEFINITION.findall(text))
    version = re.sub(r"\w+", lambda word: macros.get(word[0], word[0]), version)
    return Package(name, version if _VERSION.fullmatch(version) else "")
