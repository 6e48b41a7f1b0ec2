"""Short commands that only answer a question, such as `git ls-files` or `cc --version`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_TIMEOUT = "60"


def ask(
    *argv: str | Path,
    cwd: Path | None = None,
    env: Mapping[str, str | None] | None = None,
    data: bytes = b"",
) -> str | None:
    """The command's standard output, or None if it is missing or fails."""
    import sh  # slow to import, and most tasks never ask

    changed = {**os.environ, "LC_ALL": "C", **(env or {})}
    environ = {name: value for name, value in changed.items() if value is not None}
    try:
        # sh's own _timeout adds 0.1 s to every call, and ends only the direct child.
        limited = sh.Command("timeout", search_paths=[*os.get_exec_path(), "/usr/bin"])
        result: Any = limited(
            *("-s", "KILL", _TIMEOUT),
            *map(str, argv),
            _cwd=str(cwd) if cwd else None,
            _env=environ,
            _in=data or None,
            _tty_out=False,
            _return_cmd=True,
        )
    except (sh.CommandNotFound, sh.ErrorReturnCode, sh.ForkException):
        return None
    return os.fsdecode(result.stdout)
