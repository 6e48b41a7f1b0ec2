"""What git says of a checkout, so that a report can tell which code it tested."""

import contextlib
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

_OF_A_HOOK = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY")


class Checkout(NamedTuple):
    commit: str
    branch: str
    """Empty if HEAD is detached."""
    is_modified: bool
    has_untracked_files: bool
    moved: float
    """When HEAD last changed."""

    @property
    def properties(self) -> dict[str, str]:
        """Those of a suite that tested it."""
        has_changes = self.is_modified or self.has_untracked_files
        return {"commit": self.commit, "uncommitted_changes": "yes" if has_changes else "no"}


class Checkouts:
    """Asks git about each checkout once."""

    def __init__(self) -> None:
        self._known: dict[Path, Checkout | None] = {}

    def around(self, directory: Path) -> Checkout | None:
        if not (top := top_of(directory)):
            return None
        if top not in self._known:
            self._known[top] = _examine(top)
        return self._known[top]


def top_of(directory: Path) -> Path | None:
    """The top directory of the checkout that holds `directory`."""
    lineage = (directory, *directory.parents)
    return next((one for one in lineage if os.path.lexists(one / ".git")), None)


def _examine(top: Path) -> Checkout | None:
    """This does not use `probes.ask`, whose import would slow down the start of every task."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-unormal"]
    env = {name: value for name, value in os.environ.items() if name not in _OF_A_HOOK}
    try:
        output = subprocess.run(
            [*command, "--no-ahead-behind"],
            cwd=top,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=30,
            check=True,
        ).stdout.decode(errors="replace")
    except (OSError, subprocess.SubprocessError):
        return None
    said = dict(re.findall(r"(?m)^# branch\.(oid|head) (.*)$", output))
    if said.get("oid", "(initial)") == "(initial)":
        return None
    branch = "" if said["head"] == "(detached)" else said["head"]
    kinds = {line[0] for line in output.splitlines() if line}
    return Checkout(said["oid"], branch, bool(kinds - {"#", "?"}), "?" in kinds, _last_move(top))


def _last_move(top: Path) -> float:
    directory = top / ".git"
    with contextlib.suppress(OSError):
        if directory.is_file():  # a worktree or a submodule
            directory = top / os.fsdecode(directory.read_bytes()).removeprefix("gitdir:").strip()
        return (directory / "logs/HEAD").stat().st_mtime
    return 0.0
