"""Where the checkout under test is, and which refs track its target branch."""

from pathlib import Path

from fabci.config.pipeline import ChangeRules
from fabci.model.errors import UsageError

REMOTES = ("upstream", "origin")
"""Where the target branch is looked for. A fork calls the project's own repository `upstream`."""


def source_directory(rules: ChangeRules) -> Path:
    directory = Path(rules.repo) if rules.repo else Path.cwd()
    if not directory.is_dir():
        raise UsageError(f"the repository {directory} is not a directory")
    return directory


def tracking_refs(branch: str) -> list[str]:
    """In full, because a tag would win over a branch of the same name."""
    return [f"refs/remotes/{remote}/{branch}" for remote in REMOTES]
