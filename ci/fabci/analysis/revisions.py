"""The commits that `ab` and `bisect` build.

Each ref is resolved to a commit once, so a branch that moves during the run has no effect.
"""

from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from fabci.builds import git_refs
from fabci.builds.downloads import split_credentials
from fabci.config.notations import is_url
from fabci.context.context import Context
from fabci.execution.git import GitRepository
from fabci.model.errors import UsageError


@dataclass(frozen=True)
class Revision:
    """A commit, or the working tree, of the repository at `location`."""

    location: str
    sha: str = ""
    """Empty for the working tree, with any uncommitted changes."""
    author: str = ""
    subject: str = ""

    @property
    def short(self) -> str:
        return self.sha[:12] or "working tree"

    @property
    def flags(self) -> dict[str, str | None]:
        return {"source": self.location, "ref": self.sha or None}

    def __str__(self) -> str:
        return f"{self.short} {self.subject}".rstrip()


@dataclass(frozen=True)
class CommitRange:
    """The commits that `bad` contains and `good` does not, as in git's `good..bad`."""

    good: str
    bad: str
    parents: dict[str, list[str]]
    """The parents of each commit in the range. A commit comes after its own parents."""
    after_good: frozenset[str]
    """The commits that descend from `good`. The others are on branches that forked earlier."""


class TrialRepository:
    """The git repository, local or remote, whose commits are tested."""

    def __init__(self, context: Context, source: str | None) -> None:
        if source and source.startswith("file://"):
            source = unquote(urlsplit(source).path)
        if source and not is_url(source) and not Path(source).exists():
            raise UsageError(f"the source {source} does not exist")
        checkout = None if source else GitRepository.around(Path.cwd())
        self._context, self.location = context, source or (str(checkout.path) if checkout else "")
        self._commits: dict[str, git_refs.Commit] = {}
        self._revisions: dict[str, Revision] = {}
        self._history = Path()
        if not self.location:
            raise UsageError(f"{Path.cwd()} is not in a git checkout. Name one with --source")

    def __str__(self) -> str:
        return split_credentials(self.location)[0]

    def resolve(self, ref: str) -> Revision | None:
        """Return the commit that `ref` names, or None if a dry run would have to fetch it."""
        if not (commit := git_refs.find_commit(self._context, self.location, ref)):
            return None
        self._commits[commit.sha] = commit
        return self.revision(commit.sha)

    def revision(self, sha: str) -> Revision:
        """Describe a commit that was resolved, is in the range, or is a parent of one in it."""
        if sha not in self._revisions:
            where = self._commits[sha].repository if sha in self._commits else self._history
            shown = GitRepository(where, is_git_dir=True).query(
                "rev-list", "-1", "--format=%an <%ae>%n%s", sha, "--"
            )
            _, author, subject = [*shown.split("\n"), "", ""][:3]
            self._revisions[sha] = Revision(self.location, sha, author, subject)
        return self._revisions[sha]

    def working_tree(self) -> Revision:
        if is_url(self.location) or not GitRepository.around(Path(self.location)):
            raise UsageError(f"--head is required: {self} has no working tree")
        return Revision(self.location)

    def between(self, good: Revision, bad: Revision, *, first_parent: bool) -> CommitRange:
        """Return the range to bisect, or raise UsageError if the two commits make none."""
        if good.sha == bad.sha:
            raise UsageError(f"--good and --bad are the same commit, {good}")
        ends = [self._commits[good.sha], self._commits[bad.sha]]
        self._history = (
            ends[0].repository
            if self._context.dry_run
            else git_refs.with_history(self._context, ends)
        )
        span = f"{good.sha}..{bad.sha}"
        after_good = frozenset(self._list("--ancestry-path", span))
        lines = self._list(
            "--topo-order", "--reverse", "--parents", span, first_parent=first_parent
        )
        parents = {sha: rest[:1] if first_parent else rest for sha, *rest in map(str.split, lines)}
        shallow = self._history / "shallow"
        if shallow.exists() and parents.keys() & set(shallow.read_text().split()):
            raise UsageError(
                f"{self} is a shallow clone, and lacks history before {bad.short}. "
                "Run `git fetch --unshallow`"
            )
        if not after_good:
            raise UsageError(self._no_ancestor(good, bad))
        return CommitRange(good.sha, bad.sha, parents, after_good)

    def _list(self, *arguments: str, first_parent: bool = False) -> list[str]:
        only = ["--first-parent"] * first_parent
        return (
            GitRepository(self._history, is_git_dir=True)
            .query("rev-list", *only, *arguments, "--")
            .splitlines()
        )

    def _no_ancestor(self, good: Revision, bad: Revision) -> str:
        problem = f"--good {good.short} is not an ancestor of --bad {bad.short}"
        base = GitRepository(self._history, is_git_dir=True).query("merge-base", good.sha, bad.sha)
        if base == bad.sha:
            return f"{problem}, but comes after it. Are they swapped?"
        return (
            f"{problem}. Their merge base is {base[:12]}: try that as --good" if base else problem
        )
