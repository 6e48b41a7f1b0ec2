"""Checks raw values against the settings schema, with errors that name the key."""

import math
import operator
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from msgspec import inspect as types

from fabci.model import values
from fabci.model.errors import UsageError, unknown

Key = tuple[str | int, ...]

_URL = re.compile(r"[a-z][a-z0-9+.-]*://|[\w.-]+@[\w.-]+:")
_TYPE_NAMES: dict[type, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a decimal number",
    str: "a string",
    list: "a list",
    dict: "a table",
}


def is_url(text: str) -> bool:
    """True for `scheme://...` and for git's `user@host:path`."""
    return bool(_URL.match(text))


def is_plugin_file(name: str) -> bool:
    """Return True if a plug-in is named by its file, and False if it is named as a module."""
    return name.endswith(".py") or "/" in name


def variable_for(key: str) -> str:
    return "FABCI_" + key.upper().replace(".", "_").replace("-", "_")


def plain_keys(table: types.Type, prefix: str = "") -> Iterator[tuple[str, types.Type]]:
    """Yield each dotted key that a flag or a variable can set, with its type."""
    assert isinstance(table, types.StructType)
    for field in table.fields:
        inner, _ = unwrap(field.type)
        element = getattr(inner, "item_type", None) or getattr(inner, "value_type", None)
        if isinstance(inner, types.StructType):
            yield from plain_keys(inner, f"{prefix}{field.name}.")
        elif not isinstance(element, types.StructType):
            yield prefix + field.name, field.type


def key_text(key: Key) -> str:
    return "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in key).lstrip(".")


def unwrap(schema: types.Type) -> tuple[types.Type, str]:
    """A type without `| None` and annotations, and its notation."""
    if isinstance(schema, types.Metadata):
        inner, notation = unwrap(schema.type)
        return inner, notation or (schema.extra or {}).get("notation", "")
    if isinstance(schema, types.UnionType) and len(schema.types) == 2 and schema.includes_none:
        return unwrap(next(one for one in schema.types if not isinstance(one, types.NoneType)))
    return schema, ""


@dataclass(frozen=True)
class Origin:
    """Where raw values come from: a file, a variable or a flag."""

    name: str
    directory: Path
    """Relative paths start here."""
    is_file: bool = False
    """A file has real numbers and booleans, and more than one key."""

    def error(self, key: Key, problem: object) -> UsageError:
        where = f"{self.name}: {key_text(key)}" if self.is_file and key else self.name
        return UsageError(f"{where}: {problem}")

    def check(self, raw: Any, schema: types.Type, key: Key = ()) -> Any:
        """Return `raw` in the plain form that msgspec converts, or raise UsageError."""
        schema, notation = unwrap(schema)
        try:
            if isinstance(schema, types.StructType):
                return self._table(raw, schema, key)
            if isinstance(schema, types.DictType):
                if notation == "environment":
                    return _environment(raw)
                if notation == "pairs" and not isinstance(raw, dict):
                    listed = values.words(raw) if isinstance(raw, str) else self._items(raw, "")
                    raw = dict(map(values.pair, listed))
                entries = _expect(raw, dict).items()
                for name in raw:
                    self.check(name, schema.key_type, key)
                return {k: self.check(v, schema.value_type, (*key, k)) for k, v in entries}
            if isinstance(schema, types.ListType):
                items = enumerate(self._items(raw, notation))
                return [self.check(item, schema.item_type, (*key, i)) for i, item in items]
            return self._scalar(raw, schema, notation)
        except ValueError as problem:
            raise self.error(key, problem) from None

    def _table(self, raw: Any, schema: types.StructType, key: Key) -> dict[str, Any]:
        fields = {field.name: field for field in schema.fields}
        table = {}
        for written, value in _expect(raw, dict).items():
            name = written.replace("-", "_")
            if name not in fields:
                raise ValueError(_unknown_key(name, schema))
            table[name] = self.check(value, fields[name].type, (*key, name))
        lacking = [name for name, field in fields.items() if field.required and name not in table]
        if lacking and key:
            raise ValueError(f'the key "{lacking[0]}" is required')
        return table

    def _items(self, raw: Any, notation: str) -> list[Any]:
        split = {"commas": values.comma_list, "words": values.words}.get(notation)
        if isinstance(raw, str):
            return split(raw) if split else [raw]
        items = _expect(list(raw) if isinstance(raw, tuple) else raw, list)
        if split and not self.is_file:  # each use of a repeated flag can hold several items
            return [part for item in items for part in split(str(item))]
        return list(items)

    def _scalar(self, raw: Any, schema: types.Type, notation: str) -> Any:
        if notation == "duration":
            return values.duration(raw)
        as_text = isinstance(raw, str) and not self.is_file
        if isinstance(schema, types.BoolType):
            return values.boolean(raw) if as_text else _expect(raw, bool)
        if isinstance(schema, types.IntType):
            number = values.integer(raw) if as_text else _expect(raw, int)
            if schema.ge is not None and number < schema.ge:
                raise ValueError(f"must be at least {schema.ge}, not {number}")
            if schema.le is not None and number > schema.le:
                raise ValueError(f"must be at most {schema.le}, not {number}")
            return number
        if isinstance(schema, types.LiteralType):
            choices = {str(value): value for value in schema.values}
            if type(raw) is int and raw in schema.values:
                return raw
            if (text := raw if type(raw) is int else _expect(raw, str)) not in choices:
                raise ValueError(unknown("value", str(text), choices))
            return choices[text]
        if isinstance(schema, types.DateType):
            return values.day(raw)
        if isinstance(schema, types.FloatType):
            return _decimal(values.decimal(raw) if as_text else raw, schema)
        text = _expect(os.fspath(raw) if isinstance(raw, os.PathLike) else raw, str)
        if "\0" in text:
            raise ValueError("must not contain a NUL character")
        if isinstance(schema, types.StrType):
            if schema.min_length and not text.strip():
                raise ValueError("must not be empty")
            if schema.pattern and not re.search(schema.pattern, text):
                raise ValueError(f'"{text}" does not match {schema.pattern}')
        return self._string(text, notation)

    def _string(self, text: str, notation: str) -> str:
        if (
            notation == "path"
            or (notation == "path or URL" and not is_url(text))
            or (notation == "plug-in" and is_plugin_file(text))
            or (notation == "program" and "/" in text)
            or (notation == "hosts" and ("/" in text or os.path.isfile(self.directory / text)))  # noqa: PTH113
        ):
            return os.path.normpath(self.directory / os.path.expanduser(text))  # noqa: PTH111
        if notation == "path or URL":
            urlsplit(text)  # raises ValueError for one that is malformed
        if notation == "sha256":
            if not re.fullmatch(r"[0-9a-fA-F]{64}", text):
                raise ValueError(f'"{text}" is not a SHA-256 checksum of 64 hexadecimal digits')
            return text.lower()
        if notation == "regex":
            values.regex(text)
        elif notation == "command":
            values.command(text)
        elif notation == "ports":
            values.port_range(text)
        elif notation == "size" and values.size(text) < 1 << 10:
            raise ValueError(f'"{text}" is less than 1K')
        return text


def _expect(raw: Any, kind: type) -> Any:
    if type(raw) is not kind:
        got = _TYPE_NAMES.get(type(raw), f"a {type(raw).__name__}")
        shown = "" if isinstance(raw, list | dict) else f" ({raw!r})"
        raise ValueError(f"expected {_TYPE_NAMES[kind]}, found {got}{shown}")
    return raw


def _decimal(raw: Any, schema: types.FloatType) -> float:
    number = float(raw if type(raw) is int else _expect(raw, float))
    if not math.isfinite(number):
        raise ValueError(f"must be a finite number, not {number}")
    bounds = [
        ("at least", schema.ge, operator.ge),
        ("more than", schema.gt, operator.gt),
        ("at most", schema.le, operator.le),
        ("less than", schema.lt, operator.lt),
    ]
    for words, bound, holds in bounds:
        if bound is not None and not holds(number, bound):
            raise ValueError(f"must be {words} {bound:g}, not {number:g}")
    return number


def _environment(raw: Any) -> dict[str, str]:
    """Variables from a table, from a list of NAME=VALUE, or from one string of them."""
    if isinstance(raw, str):
        raw = values.words(raw)
    if isinstance(raw, list | tuple):
        return dict(values.assignment(str(item)) for item in raw)
    for name, value in _expect(raw, dict).items():
        if type(value) not in (str, int) or "\0" in str(value):
            raise ValueError(f"the value of {name} must be a string or a whole number")
        if values.assignment(f"{name}=")[0] != name:
            raise ValueError(f'"{name}" is not the name of a variable')
    return {name: str(value) for name, value in raw.items()}


def _unknown_key(name: str, schema: types.StructType) -> str:
    for field in schema.fields:
        inner = field.type
        if isinstance(inner, types.StructType) and any(f.name == name for f in inner.fields):
            return f'unknown key "{name}". Did you mean "{name}" under [{field.name}]?'
    return unknown("key", name, (field.name for field in schema.fields))
