"""The types of settings' values, each with the notation in which a user may write it."""

import os
import re
from collections.abc import Callable
from datetime import date
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from urllib.parse import urlsplit

from msgspec import Meta

from fabci.model import values
from fabci.model.metrics import NOTATION, parse_metric

NOT_BLANK = r"\S"
_URL = re.compile(r"[a-z][a-z0-9+.-]*://|[\w.-]+@[\w.-]+:")


class Notation(NamedTuple):
    """How a value is read, beyond its type. The functions raise ValueError for a bad value."""

    name: str = ""
    read: Callable[[Any], Any] | None = None
    """Turns what the user wrote into a value of the type, such as "10m" into 600.0."""
    check: Callable[[str], object] | None = None
    """Checks a string that is kept as it is."""
    split: Callable[[str], list[str]] | None = None
    """Splits one string into the items of a list."""
    is_path: Callable[[str, Path], bool] | None = None
    """Says whether a string is a path, given the directory in which relative paths start."""


def _notation(name: str, help: str, schema: dict[str, Any] | None = None, **how: Any) -> Meta:
    """Return a type's annotation. `schema` holds the JSON Schema keywords for what is written."""
    return Meta(
        description=help or None,
        extra={"notation": Notation(name, **how)},
        extra_json_schema={"written": schema} if schema else None,
    )


def is_url(text: str) -> bool:
    """Return True for `scheme://...` and for git's `user@host:path`."""
    return bool(_URL.match(text))


def is_prefix(version: str) -> bool:
    """Tell a path from a git ref, none of which starts with a slash, a dot or a tilde."""
    return version.startswith(("/", ".", "~"))


def is_plugin_file(name: str) -> bool:
    """Return True if a plug-in is named by its file, and False if it is named as a module."""
    return name.endswith(".py") or "/" in name


def _checksum(raw: Any) -> str:
    if not (isinstance(raw, str) and re.fullmatch(r"[0-9a-fA-F]{64}", raw)):
        raise ValueError(f'"{raw}" is not a SHA-256 checksum of 64 hexadecimal digits')
    return raw.lower()


def _metric_text(raw: Any) -> Any:
    if not isinstance(raw, dict):
        return raw
    keys = {"name": None, "unit": "", "better": "lower", "pattern": None}
    if raw.keys() - keys.keys() or None in (given := keys | raw).values():
        raise ValueError("a metric has a name and a pattern, and may have a unit and `better`")
    return ":".join(map(str, given.values()))


def _check_size(text: str) -> None:
    if values.size(text) < 1 << 10:
        raise ValueError(f'"{text}" is less than 1K')


def _check_message_size(text: str) -> None:
    if values.size(text) < 8:
        raise ValueError(f'"{text}" is less than the smallest message, of 8 bytes')


def _pairs(raw: Any, parse: Callable[[str], tuple[str, str]] = values.pair) -> Any:
    """Make a table of a list of NAME=VALUE, or of one string of them."""
    items = values.words(raw) if isinstance(raw, str) else raw
    return dict(parse(str(item)) for item in items) if isinstance(items, list) else raw


def _environment(raw: Any) -> Any:
    if not isinstance(raw, dict):
        return _pairs(raw, values.assignment)
    for name, value in raw.items():
        if type(value) not in (str, int) or "\0" in str(value):
            raise ValueError(f"the value of {name} must be a string or a whole number")
        if not (name.isascii() and name.isidentifier()):
            raise ValueError(f'"{name}" is not the name of a variable')
    return {name: str(value) for name, value in raw.items()}


def _pairs_schema(name: str, **keywords: Any) -> dict[str, Any]:
    item = {"type": "string", "pattern": f"{name}="}
    return {"type": ["object", "array", "string"], "items": item, "pattern": r"^\s*$|=", **keywords}


_NUMBER = r"(\d+(\.\d*)?|\.\d+)\s*"
_VARIABLE = "^[A-Za-z_][A-Za-z0-9_]*"
_DURATION_SCHEMA = {
    "type": ["number", "string"],
    "exclusiveMinimum": 0,
    "pattern": rf"^\s*(({_NUMBER}(ms|[smhd])\s*)+|{_NUMBER})$",
}
_ENVIRONMENT_SCHEMA = _pairs_schema(
    _VARIABLE,
    propertyNames={"pattern": f"{_VARIABLE}$"},
    additionalProperties={"type": ["string", "integer"]},
)
_SIZE_SCHEMA = {"pattern": r"^\s*\d+(\.\d+)?\s*[KMGTkmgt]?([iI]?[bB])?\s*$"}
_PORTS_SCHEMA = {"pattern": r"^\s*\d+\s*-\s*\d+\s*$"}
_PAIRS_HELP = "A table, a list of NAME=VALUE, or one string of them."
COMMAS = _notation("commas", "A list, or one string with commas.", split=values.comma_list)

Text = Annotated[str, Meta(pattern=NOT_BLANK)]
Count = Annotated[int, Meta(ge=1)]
Day = Annotated[date, _notation("date", "", {"pattern": r"^\d{4}-\d\d-\d\d$"}, read=values.day)]
Duration = Annotated[
    float,
    _notation(
        "duration", 'Seconds, or text such as "10m".', _DURATION_SCHEMA, read=values.duration
    ),
]
Size = Annotated[str, _notation("size", 'A size, such as "500M".', _SIZE_SCHEMA, check=_check_size)]
MessageSize = Annotated[
    str, _notation("size", 'A size, such as "64K".', _SIZE_SCHEMA, check=_check_message_size)
]
PortRange = Annotated[
    str,
    _notation("ports", 'A range such as "20000-29999".', _PORTS_SCHEMA, check=values.port_range),
]
Sha256 = Annotated[
    str,
    _notation("sha256", "A SHA-256 checksum.", {"pattern": "^[0-9a-fA-F]{64}$"}, read=_checksum),
]
Regex = Annotated[str, _notation("regex", "A regular expression.", check=values.regex)]
MetricText = Annotated[
    str,
    _notation(
        "metric",
        f"{NOTATION}, or a table of name, pattern, unit and better.",
        {"type": ["string", "object"]},
        read=_metric_text,
        check=parse_metric,
    ),
]
CommandLine = Annotated[
    str, _notation("command", "A command, which is run without a shell.", check=values.command)
]

FilePath = Annotated[
    Text, _notation("path", "A path, relative to this file.", is_path=lambda text, _: True)
]
Location = Annotated[
    Text,
    _notation(
        "path or URL",
        "A URL, or a path relative to this file.",
        is_path=lambda text, _: not is_url(text),
        check=urlsplit,
    ),
]
Executable = Annotated[
    Text,
    _notation(
        "program",
        "A program's name, or its path relative to this file.",
        is_path=lambda text, _: "/" in text,
    ),
]
SpackEnvironment = Annotated[
    Text,
    _notation(
        "name or path",
        "A Spack environment's name, or its directory relative to this file.",
        is_path=lambda text, _: "/" in text,
    ),
]
Version = Annotated[
    Text,
    _notation(
        "version",
        "A git ref, or a prefix that starts with a slash, a dot or a tilde.",
        is_path=lambda text, _: is_prefix(text),
    ),
]
HostList = Annotated[
    str,
    _notation("hosts", "", is_path=lambda text, at: "/" in text or os.path.isfile(at / text)),  # noqa: PTH113
]
Plugin = Annotated[Text, _notation("plug-in", "", is_path=lambda text, _: is_plugin_file(text))]

Names = Annotated[list[str], COMMAS]
Plugins = Annotated[list[Plugin], COMMAS]
Words = Annotated[
    list[str],
    _notation("words", "A list, or one string that is split as a shell would.", split=values.words),
]
Pairs = Annotated[
    dict[str, str], _notation("pairs", _PAIRS_HELP, _pairs_schema("^[^=]+"), read=_pairs)
]
Environment = Annotated[
    dict[str, str], _notation("environment", _PAIRS_HELP, _ENVIRONMENT_SCHEMA, read=_environment)
]
