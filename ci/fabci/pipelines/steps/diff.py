"""What a checkout has changed since it left the target branch."""

from dataclasses import dataclass
from pathlib import Path

from fabci.builds.git import without_credentials
from fabci.config.steps import plain_ref, target_branch
from fabci.context.context import Context
from fabci.model.errors import InfrastructureError
from fabci.pipelines.steps.repository import (
    Repository,
    git,
    source_directory,
    tracking_refs,
)

# A rename is then a removal and an addition, and no setting of the user's hides a path.
_EVERY_PATH = ("-z", "--no-renames", "--ignore-submodules=untracked")


@dataclass(frozen=True)
class Diff:
    checkout: Repository
    base: str
    """The merge base, which the checkout has, being an ancestor of its HEAD."""

    def paths(self) -> list[str]:
        """From the repository's root. Edits to tracked files count before they are committed."""
        read = self.checkout.read
        committed = read("diff-tree", "-r", "--name-only", *_EVERY_PATH, self.base, "HEAD")
        status = read("status", "--porcelain", "--untracked-files=no", *_EVERY_PATH)
        edited = (entry[len("XY ") :] for entry in status.split("\0"))
        return sorted({*committed.split("\0"), *edited} - {""})

    def patch(self, path: str) -> str:
        return self.checkout.read("diff-index", "-p", self.base, "--", path)


def find_diff(context: Context) -> Diff:
    """Raises InfrastructureError, with the cause, if there is nothing sure to compare with."""
    rules = context.settings.change
    directory, branch = source_directory(rules), target_branch(rules)
    base = rules.base and plain_ref(rules.base)
    if not (checkout := Repository.around(directory)):
        raise InfrastructureError(f"{directory} is not a git checkout that git will read")
    if checkout.ask("rev-parse", "--is-shallow-repository") == "true":
        raise InfrastructureError(
            f"{checkout.path} is a shallow clone (`git fetch --unshallow` completes it)"
        )
    if not (head := checkout.commit("HEAD")):
        raise InfrastructureError(f"{checkout.path} has no commit")
    if rules.upstream and not base:
        merge_base = _merge_base_with(context, checkout, head, rules.upstream, branch)
    else:
        refs = [base] if base else [*tracking_refs(branch), f"refs/heads/{branch}"]
        if not (tip := checkout.commit(*refs)):
            raise InfrastructureError(f'{checkout.path} has no ref "{base or branch}"')
        merge_base = checkout.ask("merge-base", tip, head)
    if not merge_base:
        raise InfrastructureError(f"{checkout.path} shares no history with {base or branch}")
    return Diff(checkout, merge_base)


def _merge_base_with(
    context: Context, checkout: Repository, head: str, upstream: str, branch: str
) -> str:
    """Fetches into a repository that borrows the checkout's objects, so only news travels."""
    url, env = without_credentials(upstream)
    purpose = f"fetch {branch} from {url}"
    objects = checkout.path / checkout.ask("rev-parse", "--git-path", "objects")
    with context.supervisor.scratch() as scratch:
        git(context, purpose, scratch, "init", "--quiet", "--bare")
        Path(scratch, "objects/info/alternates").write_bytes(bytes(objects) + b"\n")
        refspec = f"refs/heads/{branch}:refs/heads/target"
        fetch = ("--git-dir=.", "fetch", "--quiet", "--no-tags", "--", url, refspec)
        git(context, purpose, scratch, *fetch, env=env)
        return Repository(scratch).ask("--git-dir=.", "merge-base", "refs/heads/target", head)
