"""Finds the program in a test such as `mpiexec -n 2 ring`, so that --wrapper goes around it.

valgrind would otherwise check only the launcher, and the test would pass whatever its ranks do.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path

_LAUNCHER = re.compile(r"(?:mpiexec|mpirun|oshrun)(?:\..+)?|srun|env|timeout|numactl|taskset")


def position_of_program(argv: Sequence[str], directory: Path, build: Path) -> int:
    """Return the index of the first program below `build` that a launcher is given, or else 0."""
    name = Path(argv[0]).name if argv else ""
    if not (_LAUNCHER.fullmatch(name) or [name, *argv[1:3]] == ["cmake", "-E", "env"]):
        return 0
    for index, word in enumerate(argv[1:], 1):
        file = directory / word
        if os.access(file, os.X_OK) and file.is_file() and build in file.resolve().parents:
            return index
    return 0
