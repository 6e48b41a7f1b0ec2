"""The settings of a pipeline's own steps."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from fabci.config.notations import Count, Duration, FilePath, Location, Names, Text
from fabci.model.errors import UsageError

Below = Annotated[str, Meta(pattern=r"^(?!/)(?!(.*/)?\.\.(/|$))(?![./]*$)[^\n]+$")]
"""A path that is relative, has no `..`, and is not the directory itself."""


class ChangeRules(Struct, frozen=True):
    repo: FilePath | None = None
    target: Text = "main"
    base: Text | None = None
    """A ref of `repo` that stands for the target branch."""
    upstream: Location | None = None
    skip: Names | None = None
    """None leaves it, and `release`, to the kind of project."""
    release: Names | None = None


class Mail(Struct, frozen=True):
    host: Text | None = None
    port: Annotated[int, Meta(ge=1)] | None = None
    security: Literal["starttls", "ssl", "none"] = "starttls"
    ca_file: FilePath | None = None
    user: Text | None = None
    sender: Text | None = None
    to: Names = []
    title: Text | None = None
    attach: bool = True
    timeout: Duration = 60.0


class Summaries(Struct, frozen=True):
    repository: Location | None = None
    branch: Text | None = None
    directory: Below = "summaries"
    attempts: Count = 10


class Workspace(Struct, frozen=True):
    root: FilePath | None = None
    ci_resources: Location | None = None
    parts: list[Below] = []
    keep_report: bool = True


def target_branch(rules: ChangeRules) -> str:
    return plain_ref(rules.target.removeprefix("refs/heads/"))


def plain_ref(ref: str) -> str:
    """Refuses what git would take for an option, a refspec or a range."""
    if ref.startswith(("-", "+")) or ".." in ref or any(c in ":*" or c <= " " for c in ref):
        raise UsageError(f'"{ref}" is not a git ref')
    return ref
