"""Rewrites a settings file that is read in one copy of a repository and governs another."""

import json
import os
from pathlib import Path
from typing import Any

from msgspec import inspect as types

from fabci.config.loading import read_toml
from fabci.config.schema import is_url, unwrap
from fabci.config.settings import Settings

_OF_THE_WORK = {
    *("source", "repo", "prefix", "tree", "binary", "home", "mpi_home", "paths"),
    *("directory", "root", "out", "output_dir", "cache", "state"),
}
"""Keys that name what is tested, or where the work is done."""


def relocated(copy: Path, name: Path, checkout: Path) -> str:
    """The TOML of `copy / name`, to be kept beside it.

    Paths to the code under test and to what a run makes lead into `checkout`, as do those that
    leave the repository. The others stay relative, and so name the files of `copy`.
    """

    def moved(text: str, key: str, notation: str) -> str:
        is_path = (
            notation == "path"
            or (notation == "path or URL" and not is_url(text))
            or (notation in ("program", "hosts") and "/" in text)
        )
        if not is_path or not text.strip() or text.startswith(("/", "~")):
            return text
        from_root = Path(os.path.normpath(name.parent / text))
        if key.replace("-", "_") in _OF_THE_WORK or from_root.parts[:1] == ("..",):
            return os.path.normpath(checkout / from_root)
        return text

    def walk(raw: Any, schema: types.Type | None, key: str) -> Any:
        """What does not fit the schema is left for the reader of the result to refuse."""
        kind, notation = unwrap(schema) if schema else (None, "")
        if isinstance(kind, types.StructType) and isinstance(raw, dict):
            fields = {field.name: field.type for field in kind.fields}
            return {k: walk(v, fields.get(k.replace("-", "_")), k) for k, v in raw.items()}
        if isinstance(kind, types.DictType) and isinstance(raw, dict):
            return {k: walk(v, kind.value_type, key) for k, v in raw.items()}
        if isinstance(kind, types.ListType) and isinstance(raw, list):
            return [walk(item, kind.item_type, key) for item in raw]
        if isinstance(kind, types.ListType):
            return walk(raw, kind.item_type, key)
        return moved(raw, key, notation) if isinstance(raw, str) else raw

    table = walk(read_toml(copy / name), types.type_info(Settings), "")
    return "".join(f"{_toml(key)} = {_toml(value)}\n" for key, value in table.items())


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(k)} = {_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, str | bool):
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    return str(value)
