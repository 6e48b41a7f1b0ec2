"""Turns the value of `--against`, a prefix or a git ref, into another version of a project."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from fabci.builds.builder import BuildResult
from fabci.builds.delivery import build_for_hosts, prefix_for_hosts
from fabci.builds.sources import checkout_around, find_source
from fabci.config.notations import is_prefix, is_url
from fabci.config.settings import Settings
from fabci.context.context import Context
from fabci.execution.files import sha256_of, short_digest
from fabci.execution.git import GitRepository
from fabci.model.errors import UsageError


def prefix_named_by(version: str) -> Path | None:
    """Return the prefix that `version` names, or None if it is a git ref.

    No ref starts with a slash, a dot or a tilde. Any other text is a prefix only if it is a
    directory with libraries in it, so that a directory such as `main` does not hide a branch.
    """
    path = Path(version).expanduser()
    has_libraries = (path / "lib").is_dir() or (path / "lib64").is_dir()
    return path.resolve() if is_prefix(version) or has_libraries else None


def version_label(version: str) -> str:
    """Return a short name for a suite's name. Prefixes that end alike get different ones."""
    prefix = prefix_named_by(version)
    return f"{prefix.name}.{short_digest(str(prefix))}" if prefix else version


def other_version(context: Context, project: str, version: str) -> BuildResult:
    """Return the installation that `version` names, and make it available on the hosts.

    A git ref is built through the cache, with the compiler, mode and flags of the run's own build.
    """
    if prefix := prefix_named_by(version):
        return prefix_for_hosts(context, prefix, is_under_test=False)
    return build_for_hosts(at_ref(context, project, version), project, known_as=version)


def is_same_commit(context: Context, project: str, version: str, own: Mapping[str, str]) -> bool:
    """Tell whether `version` is a ref of the source that has the properties `own`, unedited."""
    if prefix_named_by(version) or own.get("uncommitted_changes") != "no":
        return False
    other = find_source(at_ref(context, project, version), project).properties
    return "commit" in other and other["commit"] == own.get("commit")


def refuse_same_commit(
    context: Context, project: str, version: str, own: Mapping[str, str]
) -> None:
    """Raise before a ref is built whose tests would show only that a version talks to itself."""
    if is_same_commit(context, project, version, own):
        raise UsageError(f"--against {version} is the commit under test. Give two versions")


def refuse_same_libraries(version: str, own: Iterable[Path], other: Iterable[Path]) -> None:
    """Raise if the libraries of `version` are those under test, or copies of them."""
    ours, theirs = ({sha256_of(file) for file in files} for files in (own, other))
    if ours and ours == theirs:
        raise UsageError(f"--against {version} has the libraries under test. Give two versions")


def at_ref(context: Context, project: str, ref: str) -> Context:
    """Return a context in which `project` is built from a ref of its repository."""
    source = _repository(context.settings, project, ref)
    return context.with_settings(project=project, source=source, ref=ref, sha256=None)


def _repository(settings: Settings, project: str, ref: str) -> str:
    """Return the repository of the source under test. A tarball has none, so upstream's is used."""
    recipe, is_main_project = settings.recipes[project], project == settings.project
    own = settings.source if is_main_project else None
    own = own or checkout_around(project, any_name=is_main_project and not recipe.source)
    if own and _is_repository(own, has_ref=is_main_project and bool(settings.ref)):
        return own
    if recipe.source and _is_repository(recipe.source, has_ref=bool(recipe.ref)):
        return recipe.source
    raise UsageError(
        f'"{ref}" is no prefix, and {project} has no git repository in which it could be a ref. '
        "Name one with --source"
    )


def _is_repository(location: str, *, has_ref: bool) -> bool:
    if has_ref or location.rstrip("/").endswith(".git"):
        return True
    if is_url(location):
        return not location.startswith(("http://", "https://", "ftp://", "file://"))
    # A release that was unpacked inside some other checkout does not have that one's refs.
    checkout = GitRepository.around(Path(location))
    return checkout is not None and checkout.path == Path(location).resolve()
