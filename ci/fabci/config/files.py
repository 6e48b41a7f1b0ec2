"""Finds the settings file and reads TOML."""

import contextlib
import os
import re
import sys
from pathlib import Path
from typing import Any

from fabci.model.debug_log import logger
from fabci.model.errors import UsageError
from fabci.model.text import read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FILE_NAME = "fabci.toml"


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
        return tomllib.loads(read_text(path))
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
