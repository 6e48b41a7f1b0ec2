"""Makes the JSON Schema of fabci.toml, for editors.

msgspec generates it from the settings' types. This module adds the keys' docstrings, and the other
spellings that `fabci.config.schema` accepts.
"""

import ast
import functools
import inspect
import itertools
import json
import sys
from pathlib import Path
from typing import Any

import msgspec

from fabci.config.plugins import declared_as, load_shipped_tables, settings_class
from fabci.config.schema import value_type

SHIPPED = Path(__file__).with_name("fabci.schema.json")
"""The output of `schema_text` without plug-ins. A test keeps it up to date."""

Schema = dict[str, Any]


def schema_text() -> str:
    return json.dumps(settings_schema(), indent=1)


def settings_schema() -> Schema:
    """Return the schema in draft 7, which editors support best."""
    load_shipped_tables()
    generated = msgspec.json.schema(settings_class())["$defs"]
    tables: dict[str, Schema] = {}

    def adapt(node: Schema, annotation: Any) -> Schema:
        """Rewrite what msgspec generated for a type. Its tables are put into `tables`."""
        kind, arguments, notation, fields = value_type(annotation)
        node = {**node, **node.get("anyOf", [{}])[0]}  # TOML has no null, the other choice.
        written: Schema = node.get("written", {})
        node = {key: node[key] for key in node if key not in ("anyOf", "written", "default")}
        if fields is not None:
            name = node["$ref"].rpartition("/")[2]
            tables[name] = adapt_table(generated[name], kind, f"#/definitions/{name}")
            return {"allOf": [{"$ref": f"#/definitions/{name}"}]}
        if kind is dict:
            node["additionalProperties"] = adapt(node["additionalProperties"], arguments[1])
        if kind is list:
            item = node["items"] = adapt(node["items"], arguments[0])
            if "enum" in item or "string" in item.get("type", ""):
                # One string is split into the items, or is the only item.
                text = ({} if notation.split else item) | {"type": "string"}
                return {"description": node.pop("description", ""), "anyOf": [node, text]}
        return node | written

    def adapt_table(table: Schema, struct: type[msgspec.Struct], address: str) -> Schema:
        properties, dashed = {}, {}
        for field in msgspec.structs.fields(struct):
            node = properties[field.name] = adapt(table["properties"][field.name], field.type)
            notes = [field_docstrings(struct).get(field.name), node.pop("description", "")]
            node |= {"description": " ".join(filter(None, notes))} if any(notes) else {}
            default = default_of(field)
            if isinstance(default, int | float) or (default and isinstance(default, str | list)):
                node["default"] = default
            if "_" in field.name:  # As a property, editors would offer the key twice.
                dashed[_dashed(field.name)] = {"$ref": f"{address}/properties/{field.name}"}
        table = table | {"properties": properties, "patternProperties": dashed}
        return {**{key: one for key, one in table.items() if one}, "additionalProperties": False}

    top = adapt_table(generated["Settings"], settings_class(), "#")
    del top["required"]  # These are the directories, whose defaults depend on the machine.
    head = {"$schema": "http://json-schema.org/draft-07/schema#"}
    return {**head, **top, "title": "fabci.toml", "definitions": dict(sorted(tables.items()))}


def default_of(field: msgspec.structs.FieldInfo) -> Any:
    return field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()


def _dashed(name: str) -> str:
    """Return a pattern for the spellings of a key that have a dash."""
    every = itertools.product(*("-_" if letter == "_" else letter for letter in name))
    return f"^({'|'.join(one for one in map(''.join, every) if one != name)})$"


@functools.cache
def field_docstrings(struct: type) -> dict[str, str]:
    """Read the docstring below each field from the source, since Python does not keep them."""
    struct, found = declared_as(struct), {}
    for node in _classes(struct.__module__):
        for pair in itertools.pairwise(node.body if node.name == struct.__name__ else []):
            match pair:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    found[name] = " ".join(text.split())
    return found


@functools.cache
def _classes(module: str) -> list[ast.ClassDef]:
    try:
        nodes = ast.parse(inspect.getsource(sys.modules[module])).body
    except (KeyError, OSError, TypeError):  # A plug-in may come without its source.
        return []
    return [node for node in nodes if isinstance(node, ast.ClassDef)]
