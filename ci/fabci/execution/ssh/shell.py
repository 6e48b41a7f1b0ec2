"""The one place where text is quoted for a remote shell."""

import functools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

TOKEN = "fabci-ssh:"
"""Starts each line that the remote side writes to fabci."""
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def quote(word: object) -> str:
    """On one line, whatever it holds, as requests are read a line at a time."""
    return "'" + str(word).replace("'", "'\\''").replace("\n", "'\"$_nl\"'") + "'"


def join(words: Iterable[object]) -> str:
    return " ".join(map(quote, words))


def exports(env: Mapping[str, str | None]) -> str:
    """A shell cannot set a variable whose name is not an identifier, so those are left out."""
    return "".join(
        f"unset {name}; " if value is None else f"export {name}={quote(value)}; "
        for name, value in env.items()
        if _NAME.fullmatch(name)
    )


def script(body: str, **variables: object) -> bytes:
    """One compound command: a script that arrives only in part does nothing."""
    values = {"token": TOKEN, "leader": "", "own": "", "since": 0, **variables}
    assignments = " ".join(f"_{name}={quote(value)}" for name, value in values.items())
    return os.fsencode(f"{{\n_nl='\n'\n{functions()}\n{assignments}\n{body}\nexit\n}}\n")


@functools.cache
def functions() -> str:
    """Those of remote.sh. Batch scripts use them too."""
    lines = Path(__file__).with_name("remote.sh").read_text().splitlines()
    return "\n".join(line for line in lines if line and not line.startswith("#"))
