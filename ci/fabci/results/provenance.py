"""Reads a git checkout's commit and state, so that a report can tell which code it tested."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from fabci.execution.git import GitRepository


class Checkout(NamedTuple):
    """The state of a git checkout."""

    commit: str
    branch: str
    """Empty if HEAD is detached."""
    is_modified: bool
    has_untracked_files: bool
    moved: float
    """When HEAD last changed."""

    @property
    def properties(self) -> dict[str, str]:
        """The properties to record on a suite that tested this checkout."""
        has_changes = self.is_modified or self.has_untracked_files
        return {"commit": self.commit, "uncommitted_changes": "yes" if has_changes else "no"}


class CheckoutCache:
    """Asks git about each checkout once."""

    def __init__(self) -> None:
        self._known: dict[Path, Checkout | None] = {}

    def around(self, directory: Path) -> Checkout | None:
        """Return the checkout that holds `directory`, or None if there is none with a commit."""
        if not (top := checkout_root(directory)):
            return None
        if top not in self._known:
            self._known[top] = _examine(top)
        return self._known[top]


def checkout_root(directory: Path) -> Path | None:
    """Return the top directory of the checkout that holds `directory`."""
    lineage = (directory, *directory.parents)
    return next((one for one in lineage if os.path.lexists(one / ".git")), None)


def _examine(top: Path) -> Checkout | None:
    status = ("status", "--porcelain=v2", "--branch", "-unormal", "--no-ahead-behind")
    if (printed := GitRepository(top).check_output(*status, low_overhead=True)) is None:
        return None
    output = os.fsencode(printed).decode(errors="replace")  # a branch's name goes into JSON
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
