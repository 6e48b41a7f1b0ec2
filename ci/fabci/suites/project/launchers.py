"""Finds the program in a test such as `mpiexec -n 2 ring`.

--wrapper has to go around that program, or valgrind would check only the launcher. And if the
program is missing, the launcher's failure must not count as the one that a test expects.
"""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

_LAUNCHER = re.compile(r"(?:mpiexec|mpirun|oshrun)(?:\..+)?|srun|env|timeout|numactl|taskset")
_PROGRAMS_IN_A_FILE = ("--app", "-app", "-configfile", "--multi-prog")


def position_of_program(argv: Sequence[str], directory: Path, build: Path) -> int:
    """Return the index of the first program below `build` that a launcher is given, or else 0."""
    if not _launcher_words(argv):
        return 0
    for index, word in enumerate(argv[1:], 1):
        file = directory / word
        if os.access(file, os.X_OK) and file.is_file() and build in file.resolve().parents:
            return index
    return 0


def launches_nothing(argv: Sequence[str], directory: Path, search_path: str | None) -> bool:
    """Tell whether this is a launcher none of whose arguments is a program that exists."""
    words = _launcher_words(argv)
    return bool(words) and not any(
        word in _PROGRAMS_IN_A_FILE
        or shutil.which(directory / word)
        or shutil.which(word, path=search_path)
        for word in argv[words:]
    )


def _launcher_words(argv: Sequence[str]) -> int:
    """Return how many words at the start of `argv` name a launcher, which may be none."""
    name = Path(argv[0]).name if argv else ""
    if [name, *argv[1:3]] == ["cmake", "-E", "env"]:
        return 3
    return 1 if _LAUNCHER.fullmatch(name) else 0
