"""The checkout under test, which is only ever read, and git for the clones that steps make."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fabci.builds.downloads import run_tool
from fabci.builds.git_refs import GIT_ENV
from fabci.config.steps import ChangeRules
from fabci.context.context import Context
from fabci.execution.short_commands import ask
from fabci.model.commands import Command
from fabci.model.errors import InfrastructureError, MissingPart, UsageError

REMOTES = ("upstream", "origin")
"""Where the target branch is looked for. A fork calls the project's own repository `upstream`."""
_READ_ONLY = {**GIT_ENV, "GIT_OPTIONAL_LOCKS": "0"}


@dataclass(frozen=True)
class Repository:
    path: Path

    @classmethod
    def around(cls, directory: Path) -> "Repository | None":
        top = cls(directory).ask("rev-parse", "--show-toplevel")
        return cls(Path(top)) if top else None

    def ask(self, *arguments: str) -> str:
        """One line. Empty if git fails."""
        return (self._output(*arguments) or "").removesuffix("\n")

    def read(self, *arguments: str) -> str:
        """All the output of a command for which no output is an answer too."""
        if (output := self._output(*arguments)) is None:
            raise InfrastructureError(f"git {arguments[0]} failed in {self.path}")
        return output

    def commit(self, *refs: str) -> str:
        """That of the first ref that exists, or nothing."""
        found = (self.ask("rev-parse", "--verify", "--quiet", f"{ref}^{{commit}}") for ref in refs)
        return next(filter(None, found), "")

    def _output(self, *arguments: str) -> str | None:
        return ask("git", "-C", self.path, *arguments, env=_READ_ONLY)


def source_directory(rules: ChangeRules) -> Path:
    directory = Path(rules.repo) if rules.repo else Path.cwd()
    if not directory.is_dir():
        raise UsageError(f"the repository {directory} is not a directory")
    return directory


def tracking_refs(branch: str) -> list[str]:
    """In full, because a tag would win over a branch of the same name."""
    return [f"refs/remotes/{remote}/{branch}" for remote in REMOTES]


def git(
    context: Context,
    purpose: str,
    cwd: Path,
    *arguments: str,
    env: Mapping[str, str | None] = GIT_ENV,
) -> None:
    if not shutil.which("git"):
        raise MissingPart(f"cannot {purpose}: git is not installed")
    run_tool(context, purpose, Command(["git", "-c", "gc.auto=0", *arguments], env, cwd))
