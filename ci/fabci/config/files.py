"""Finds the settings file and reads TOML."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fabci.model.debug_log import logger
from fabci.model.errors import UsageError
from fabci.model.text import read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ENTRY_POINT_GROUP = "fabci.plugins"
FILE_NAME = "fabci.toml"
_PACKAGE = Path(__file__).parents[1]


def settings_file(config: str | None = None) -> Path | None:
    """Return the named file, or else the nearest fabci.toml up to the top of the repository."""
    if named := config or os.environ.get("FABCI_CONFIG"):
        return Path(named)
    here = Path.cwd()
    upwards = [here, *here.parents]
    top = next((i for i, directory in enumerate(upwards) if (directory / ".git").exists()), 0)
    for directory in upwards[: top + 1]:
        if (directory / FILE_NAME).exists():
            return Path(os.path.relpath(directory / FILE_NAME))
    return None


def read_toml(path: Path) -> dict[str, Any]:
    logger.info("reading settings from %s", path)
    try:
        is_shipped = _PACKAGE in path.parents  # fabci's own files are known to be UTF-8
        return tomllib.loads(path.read_text("utf-8") if is_shipped else read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path}: not valid TOML: {error}") from None
    except RecursionError:
        raise UsageError(f"{path}: its lists or tables are nested too deeply") from None


def read_one_line(file: Path, key: str) -> str | None:
    """Return the value of `key` in a broken settings file. Only its own line must be valid."""
    with contextlib.suppress(UsageError, tomllib.TOMLDecodeError):
        before_tables = re.split(r"""(?m)^[ \t]*\[+[\w."' -]+\]""", read_text(file))[0]
        line = re.search(rf"""(?m)^[ \t]*(["']?){key}\1[ \t]*=[^\r\n]*""", before_tables)
        if line and isinstance(value := tomllib.loads(line[0])[key], str):
            return value
    return None


def may_have_plugins(config: str | None) -> bool:
    """Look quickly for a sign of plug-ins, so that a start without any need not load the schema."""
    if os.environ.get("FABCI_PLUGINS") or has_entry_points():
        return True
    file = settings_file(config)
    with contextlib.suppress(OSError, UsageError):  # the task reports a file that cannot be read
        # Searching the bytes spares most starts the decoding. UTF-16 has NULs between its letters.
        if file and file.is_file() and b"plugins" in file.read_bytes().replace(b"\0", b""):
            return "plugins" in read_toml(file)
    return False


@functools.cache
def has_entry_points() -> bool:
    """Return True if an installed package may have a plug-in. Asking importlib is much slower."""
    return any(f"[{ENTRY_POINT_GROUP}]".encode() in text for text in _entry_point_files())


def _entry_point_files() -> Iterator[bytes]:
    """Yield the contents of each installed package's entry_points.txt."""
    for directory in sys.path:
        with contextlib.suppress(OSError):
            for name in os.listdir(directory or "."):  # noqa: PTH208
                if name.endswith((".dist-info", ".egg-info")):
                    path = f"{directory or '.'}/{name}/entry_points.txt"
                    with contextlib.suppress(OSError), open(path, "rb", 0) as file:  # noqa: PTH123
                        yield file.read()
