"""Fresh clones, in the workspace, of the repositories that a pipeline needs besides the change."""

from dataclasses import dataclass
from pathlib import Path

from fabci.builds.git import without_credentials
from fabci.config.settings import Settings
from fabci.config.steps import target_branch
from fabci.context.context import Context
from fabci.execution.files import remove_tree
from fabci.execution.ledger import Directory
from fabci.model.errors import UsageError
from fabci.pipelines.steps.repository import git

_OURS = ".git/fabci-clone"


@dataclass(frozen=True)
class Clone:
    location: str
    branch: str | None
    destination: Path


def upstream(settings: Settings) -> Clone:
    if not settings.change.upstream:
        raise UsageError("no upstream repository: pass --upstream, or set UPSTREAM")
    destination = _destination(settings, f"upstream/{settings.project}")
    return Clone(settings.change.upstream, target_branch(settings.change), destination)


def ci_resources(settings: Settings) -> Clone:
    if not settings.workspace.ci_resources:
        raise UsageError("no repository of CI resources: pass --ci-resources, or set CI_RESOURCES")
    return Clone(settings.workspace.ci_resources, None, _destination(settings, "ci_resources"))


def check_out(context: Context, clone: Clone) -> Path:
    """An earlier clone stays until the new one is whole."""
    (url, env), destination = without_credentials(clone.location), clone.destination
    what = f"{clone.branch} of {url}" if clone.branch else url
    context.console.note(f"{'would clone' if context.dry_run else 'cloning'} {what}")
    if context.dry_run:
        return destination
    destination.parent.mkdir(parents=True, exist_ok=True)
    draft = destination.with_name(f"fabci-{context.supervisor.run_id}-clone")
    branch = [f"--branch={clone.branch}"] if clone.branch else []
    with context.supervisor.ledger.holding(Directory(str(draft))):
        arguments = ("clone", "--quiet", *branch, "--", url, str(draft))
        git(context, f"clone {what}", destination.parent, *arguments, env=env)
        (draft / _OURS).touch()
        remove_tree(destination)
        draft.rename(destination)
    return destination


def _destination(settings: Settings, name: str) -> Path:
    path = Path(settings.workspace.root or Path.cwd()).resolve() / name
    if path.resolve() != path:
        raise UsageError(f"{path} leads through a symbolic link, to {path.resolve()}")
    is_free = not path.exists() or (path.is_dir() and not any(path.iterdir()))
    if not is_free and not (path / _OURS).exists():
        raise UsageError(f"{path} is not a clone that fabci made. Move it away")
    return path
