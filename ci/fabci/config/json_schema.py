"""The JSON Schema of fabci.toml. It mirrors what `fabci.config.schema` accepts from a file."""

import ast
import functools
import inspect
import itertools
import json
import sys
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect as types

from fabci.config.plugins import settings_class
from fabci.config.schema import unwrap
from fabci.config.settings import Settings

SHIPPED = Path(__file__).with_name("fabci.schema.json")
"""What `schema_text` gave when the settings last changed."""

Schema = dict[str, Any]

_NUMBER = r"(\d+(\.\d*)?|\.\d+)\s*"
_VARIABLE = "^[A-Za-z_][A-Za-z0-9_]*"
_BY_NOTATION: dict[str, Schema] = {
    "duration": {
        "type": ["number", "string"],
        "exclusiveMinimum": 0,
        "pattern": rf"^\s*(({_NUMBER}(ms|[smhd])\s*)+|{_NUMBER})$",
    },
    "environment": {
        "type": ["object", "array", "string"],
        "propertyNames": {"pattern": f"{_VARIABLE}$"},
        "additionalProperties": {"type": ["string", "integer"]},
        "items": {"type": "string", "pattern": f"{_VARIABLE}="},
        "pattern": r"^\s*$|=",
    },
    "pairs": {
        "type": ["object", "array", "string"],
        "additionalProperties": {"type": "string"},
        "items": {"type": "string", "pattern": "^[^=]+="},
        "pattern": r"^\s*$|=",
    },
    "sha256": {"type": "string", "pattern": "^[0-9a-fA-F]{64}$"},
    "ports": {"type": "string", "pattern": r"^\s*\d+\s*-\s*\d+\s*$"},
    "size": {"type": "string", "pattern": r"^\s*\d+(\.\d+)?\s*[KMGTkmgt]?([iI]?[bB])?\s*$"},
}
_HINTS = {
    "duration": 'Seconds, or text such as "10m" or "1h30m".',
    "environment": "Variables: a table, a list of NAME=VALUE, or one string of them.",
    "pairs": "A table, a list of NAME=VALUE, or one string of them.",
    "sha256": "A SHA-256 checksum.",
    "ports": 'A range of ports, such as "20000-29999".',
    "size": 'A size, such as "500M" or "10G".',
    "path": "A path, relative to this file.",
    "path or URL": "A URL, or a path relative to this file.",
    "program": "A program's name, or its path relative to this file.",
    "regex": "A regular expression.",
    "command": "A command, which is run without a shell.",
    "commas": "A list, or one string with commas.",
    "words": "A list, or one string that is split as a shell would.",
}
_KEYWORDS = {
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
    "min_length": "minLength",
    "pattern": "pattern",
}


def schema_text() -> str:
    return json.dumps(settings_schema(), indent=1)


def settings_schema() -> Schema:
    """In draft 7, which editors know best."""
    tables: dict[str, Schema] = {}
    _schema(types.type_info(settings_class()), tables)
    top = tables.pop(Settings.__name__)
    del top["required"]  # the directories, whose defaults depend on the machine
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "fabci.toml"}
    return {**head, **top, "definitions": dict(sorted(tables.items()))}


def _schema(annotated: types.Type, tables: dict[str, Schema]) -> Schema:
    """Each table goes into `tables` once, and is referred to."""
    kind, notation = unwrap(annotated)
    if notation in _BY_NOTATION:
        return dict(_BY_NOTATION[notation])
    if isinstance(kind, types.StructType):
        if (name := kind.cls.__name__) not in tables:
            tables[name] = _table(kind, tables)
        return {"$ref": f"#/definitions/{name}"}
    if isinstance(kind, types.DictType):
        keys = _bounds(unwrap(kind.key_type)[0])
        entries = {"type": "object", "additionalProperties": _schema(kind.value_type, tables)}
        return entries | ({"propertyNames": keys} if keys else {})
    if isinstance(kind, types.ListType):
        return _list(_schema(kind.item_type, tables))
    if isinstance(kind, types.LiteralType):
        return {"enum": list(kind.values)}
    if isinstance(kind, types.DateType):
        return {"type": "string", "pattern": r"^\d{4}-\d\d-\d\d$"}
    plain = {
        types.BoolType: "boolean",
        types.IntType: "integer",
        types.FloatType: "number",
        types.StrType: "string",
    }
    return {"type": plain[type(kind)], **_bounds(kind)}


def _bounds(kind: types.Type) -> Schema:
    given = {keyword: getattr(kind, name, None) for name, keyword in _KEYWORDS.items()}
    return {keyword: value for keyword, value in given.items() if value is not None}


def _list(item: Schema) -> Schema:
    """A string stands for a list of one, or is split."""
    if "enum" in item:
        return {"anyOf": [item, {"type": "array", "items": item}]}
    if "string" not in item.get("type", ""):
        return {"type": "array", "items": item}
    of_strings: Schema = {key: item[key] for key in ("minLength", "pattern") if key in item}
    return {"type": ["array", "string"], "items": item, **of_strings}


def _table(kind: types.StructType, tables: dict[str, Schema]) -> Schema:
    name = kind.cls.__name__
    notes = _docstrings(kind.cls.__module__).get(name, {})
    base = "#" if kind.cls is settings_class() else f"#/definitions/{name}"
    table = {
        "description": notes.get(""),
        "type": "object",
        "properties": {one.name: _key(one, notes.get(one.name), tables) for one in kind.fields},
        # Not among the properties, or editors would offer each key twice.
        "patternProperties": {
            _dashed(one.name): {"$ref": f"{base}/properties/{one.name}"}
            for one in kind.fields
            if "_" in one.name
        },
        "required": [one.name for one in kind.fields if one.required],
    }
    return {**{key: value for key, value in table.items() if value}, "additionalProperties": False}


def _key(field: types.Field, note: str | None, tables: dict[str, Schema]) -> Schema:
    schema = _schema(field.type, tables)
    if description := " ".join(filter(None, [note, _HINTS.get(unwrap(field.type)[1])])):
        # Draft 7 ignores what stands beside a reference.
        schema = {"allOf": [schema]} if "$ref" in schema else schema
        schema["description"] = description
    made = field.default_factory
    default = field.default if made is msgspec.NODEFAULT else made()
    if isinstance(default, int | float) or (default and isinstance(default, str | list)):
        schema["default"] = default
    return schema


def _dashed(name: str) -> str:
    """A pattern for the spellings of a key that have a dash."""
    every = itertools.product(*("-_" if letter == "_" else letter for letter in name))
    return f"^({'|'.join(one for one in map(''.join, every) if one != name)})$"


@functools.cache
def _docstrings(module: str) -> dict[str, dict[str, str]]:
    """By class and attribute, the class's own under "". Python does not keep the attributes'."""
    classes = {}
    for node in ast.parse(inspect.getsource(sys.modules[module])).body:
        if isinstance(node, ast.ClassDef):
            notes = {"": ast.get_docstring(node) or ""}
            for pair in itertools.pairwise(node.body):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        notes[name] = text
            classes[node.name] = {name: " ".join(text.split()) for name, text in notes.items()}
    return classes
