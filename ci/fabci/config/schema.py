"""Reads the values in a file, variable or flag by the types of the settings.

msgspec checks each value's type, bounds, pattern and choices. It is given one value at a time,
because its own errors do not name the keys of tables such as `[recipes.NAME]`.
"""

import ast
import functools
import math
import os
import re
import types
import typing
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from fabci.config.notations import NOT_BLANK, Notation
from fabci.model import values
from fabci.model.errors import UsageError, nearest, unknown

Key = tuple[str | int, ...]
"""The way to a value in the settings, such as ("known_failures", 0, "test")."""

_FROM_TEXT: dict[Any, Any] = {bool: values.boolean, int: values.integer, float: values.decimal}
_BOUNDS = {">=": "at least", ">": "more than", "<=": "at most", "<": "less than"}
_TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a decimal number",
    str: "a string",
    list: "a list",
    dict: "a table",
}


class ValueType(NamedTuple):
    """The parts of a setting's type annotation."""

    kind: Any
    """A plain type such as `int` or `list`, `Literal`, or the Struct of a table."""
    arguments: tuple[Any, ...]
    """The type of a list's items, those of a dict's keys and values, or a Literal's choices."""
    notation: Notation
    fields: dict[str, Any] | None
    """The annotation of each key of a Struct, and None for other kinds."""


@functools.cache
def value_type(annotation: Any) -> ValueType:
    """Take an annotation apart. `| None` is dropped, since a user can only leave a key out."""
    kind, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind is Annotated:
        inner = value_type(arguments[0])
        extras = [getattr(meta, "extra", None) or {} for meta in arguments[1:]]
        notations = [extra["notation"] for extra in extras if "notation" in extra]
        return inner._replace(notation=notations[0]) if notations else inner
    given = [one for one in arguments if one is not types.NoneType]
    if kind in (typing.Union, types.UnionType) and len(given) == 1:
        return value_type(given[0])
    is_table = isinstance(kind, type) and issubclass(kind, msgspec.Struct)
    fields = {one.name: one.type for one in msgspec.structs.fields(kind)} if is_table else None
    return ValueType(kind, arguments, Notation(), fields)


def fields_of(annotation: Any) -> dict[str, Any]:
    return value_type(annotation).fields or {}


def plain_keys(table: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key that a flag or a variable can set, with its annotation."""
    for name, annotation in fields_of(table).items():
        kind, arguments, _, fields = value_type(annotation)
        if fields is not None:
            yield from plain_keys(annotation, f"{prefix}{name}.")
        elif not (kind in (list, dict) and value_type(arguments[-1]).fields):
            yield prefix + name, annotation


def variable_for(key: str) -> str:
    return "FABCI_" + key.upper().replace(".", "_").replace("-", "_")


class Origin(NamedTuple):
    """A file, variable or flag that gives values."""

    name: str
    directory: Path
    """Relative paths start here."""
    is_file: bool = False
    """A file has many keys, and real numbers and booleans. The others give only text."""
    top_keys: Collection[str] = ()
    """The keys of the file's top level, which in TOML easily end up under the table above them."""

    def error(self, key: Key, problem: object) -> UsageError:
        path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in key).lstrip(".")
        where = f"{self.name}: {path}" if self.is_file and key else self.name
        return UsageError(f"{where}: {problem}")

    def check(self, raw: Any, annotation: Any, key: Key = ()) -> Any:
        """Return `raw` with its notations resolved, ready to be merged, or raise UsageError."""
        try:
            return self._read(list(raw) if isinstance(raw, tuple) else raw, annotation, key)
        except ValueError as problem:
            raise self.error(key, problem) from None

    def _read(self, raw: Any, annotation: Any, key: Key) -> Any:
        kind, arguments, notation, fields = value_type(annotation)
        if notation.read:
            raw = notation.read(raw)
        if fields is not None and isinstance(raw, dict):
            return self._table(raw, kind, key)
        if kind is dict and isinstance(raw, dict):
            names = [self.check(name, arguments[0], key) for name in raw]
            return {name: self.check(raw[name], arguments[1], (*key, name)) for name in names}
        if kind is list and isinstance(raw, str | list):
            items = [raw] if isinstance(raw, str) else raw
            # Each use of a repeated flag can hold several items.
            if notation.split and (isinstance(raw, str) or not self.is_file):
                items = [part for item in items for part in notation.split(str(item))]
            return [self.check(item, arguments[0], (*key, i)) for i, item in enumerate(items)]
        if isinstance(raw, str) and not self.is_file:
            if kind is Literal:
                raw = {str(choice): choice for choice in arguments}.get(raw, raw)
            raw = _FROM_TEXT[kind](raw) if kind in _FROM_TEXT else raw
        value = _convert(os.fspath(raw) if isinstance(raw, os.PathLike) else raw, annotation)
        if notation.is_path and notation.is_path(value, self.directory):
            return os.path.normpath(self.directory / os.path.expanduser(value))  # noqa: PTH111
        if notation.check:
            notation.check(value)
        return value

    def _table(self, raw: dict[str, Any], struct: type[msgspec.Struct], key: Key) -> dict[str, Any]:
        fields, table = fields_of(struct), {}
        for written, value in raw.items():
            if (name := written.replace("-", "_")) not in fields:
                raise ValueError(self._unknown_key(name, value, fields, key))
            table[name] = self.check(value, fields[name], (*key, name))
        # Fields without a default come first. Those of the top level are given by the loader.
        required = struct.__struct_fields__[: len(fields) - len(struct.__struct_defaults__)]
        for name in (name for name in required if key and name not in table):
            raise ValueError(f'the key "{name}" is required')
        return table

    def _unknown_key(self, name: str, value: object, fields: dict[str, Any], key: Key) -> str:
        """Name the key that was probably meant, which may belong to another table."""
        is_table = isinstance(value, dict)
        for section in (one for one in fields if name in fields_of(fields[one])):
            if not (is_table and nearest(name, fields)):
                return f'unknown key "{name}". Did you mean "{name}" under [{section}]?'
        problem = unknown("key", name, fields)
        if key and name in self.top_keys:
            problem += f' There is a "{name}" at the top level, outside any table.'
        return problem


def _convert(raw: Any, annotation: Any) -> Any:
    """Let msgspec check one value, and put its error into the words of a settings file."""
    if isinstance(raw, str) and "\0" in raw:
        raise ValueError("must not contain a NUL character")
    kind, choices, _, fields = value_type(annotation)
    try:
        value = msgspec.convert(raw, annotation)
    except msgspec.ValidationError as error:
        if kind is Literal:
            problem = unknown("value", str(raw), map(str, choices))
        elif "` matching regex " in str(error):
            pattern = ast.literal_eval(str(error).partition(" regex ")[2])
            problem = f'"{raw}" does not match {pattern}'
            problem = "must not be empty" if pattern == NOT_BLANK else problem
        elif bound := re.search(r"` ([<>]=?) (\S+?)(\.0)?$", str(error)):
            problem = f"must be {_BOUNDS[bound[1]]} {bound[2]}, not {raw}"
        elif ", got `" in str(error):
            found = _TYPE_NAMES.get(type(raw), f"a {type(raw).__name__}")
            shown = "" if isinstance(raw, list | dict) else f" ({raw!r})"
            problem = (
                f"expected {_TYPE_NAMES[kind if fields is None else dict]}, found {found}{shown}"
            )
        else:
            problem = str(error)
        raise ValueError(problem) from None
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"must be a finite number, not {value}")
    return value
