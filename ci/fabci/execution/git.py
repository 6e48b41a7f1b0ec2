"""The one place that builds git's command lines and environment."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fabci.execution.short_commands import run_command
from fabci.model.commands import Command
from fabci.model.errors import InfrastructureError

# git sets these for its hooks. Left in place, they would point every command at the user's
# repository when fabci runs from a hook.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY")
GIT_ENV: dict[str, str | None] = {
    **dict.fromkeys(_HOOK_VARIABLES),
    "GIT_TERMINAL_PROMPT": "0",
    "LC_ALL": "C",
}
_READ_ONLY_ENV = {**GIT_ENV, "GIT_OPTIONAL_LOCKS": "0"}


@dataclass(frozen=True)
class GitRepository:
    """Runs git commands that only read a repository."""

    path: Path
    is_git_dir: bool = False
    """The path is a bare repository or a `.git` directory, and not in a working tree."""

    @classmethod
    def around(cls, directory: Path) -> "GitRepository | None":
        """Return the checkout that contains a directory, if there is one that git will read."""
        top = cls(directory).query("rev-parse", "--show-toplevel")
        return cls(Path(top)) if top else None

    def check_output(self, *arguments: str, low_overhead: bool = False) -> str | None:
        """Return all that git prints, or None if it is missing or fails."""
        place = ["-C", "/", f"--git-dir={self.path}"] if self.is_git_dir else ["-C", str(self.path)]
        argv = ["git", *place, *arguments]
        result = run_command(argv, env=_READ_ONLY_ENV, low_overhead=low_overhead)
        return None if result.status else result.stdout

    def query(self, *arguments: str) -> str:
        """Return git's output without its last newline, or an empty string if git fails."""
        return (self.check_output(*arguments) or "").removesuffix("\n")

    def read(self, *arguments: str) -> str:
        """Return all that git prints. A failure raises, as empty output is a valid answer."""
        if (output := self.check_output(*arguments)) is None:
            raise InfrastructureError(f"git {arguments[0]} failed in {self.path}")
        return output

    def commit(self, *refs: str) -> str:
        """Return the hash of the first ref that exists, or an empty string if none does."""
        verify = ("rev-parse", "--verify", "--quiet")
        return next(filter(None, (self.query(*verify, f"{ref}^{{commit}}") for ref in refs)), "")


def git_command(cwd: Path | None, *arguments: str, env: Mapping[str, str | None]) -> Command:
    """Return a git command that writes, such as a fetch, for the supervisor to run.

    Automatic garbage collection is off, because git would leave it running in the background.
    """
    return Command(["git", "-c", "gc.auto=0", *arguments], env, cwd)
