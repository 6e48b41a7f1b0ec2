"""Git refs as sources. The user's repository is only ever read."""

import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.builds.cache import REPOSITORIES, Cache
from fabci.builds.downloads import split_credentials
from fabci.config.notations import is_url
from fabci.context.context import Context
from fabci.execution.files import remove_tree, short_digest
from fabci.execution.git import GIT_ENV, GitRepository, git_command
from fabci.model.errors import InfrastructureError, MissingPart, UsageError

_HASH = re.compile("[0-9a-f]{40}")
_GITLINK_MODE = "160000"
_GITLINK = re.compile(rf"(?:^|\0){_GITLINK_MODE} (\w+) 0\t([^\0]+)")
_REQUEST = re.compile(r"(?:(?P<github>#|pr[/-]|pull/)|!|mr[/-])(?P<number>\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Commit:
    """A commit, and the local git directory that has it."""

    repository: Path
    sha: str
    tree: str
    origin: str
    """The URL that relative submodule URLs are resolved against."""


def find_commit(
    context: Context, location: str, ref: str, *, immutable: bool = False
) -> Commit | None:
    """Resolve a ref, fetching what is needed. Return None if a dry run would have to fetch.

    An `immutable` ref, such as a release tag, is not fetched again once it is in the cache.
    """
    if not shutil.which("git"):
        raise InfrastructureError("git is not installed, and a git ref as source needs it")
    if ref.startswith(("-", "+")) or ":" in ref:
        raise UsageError(f'"{ref}" is not a git ref')
    if request := _REQUEST.fullmatch(ref):
        ref = f"refs/{'pull' if request['github'] else 'merge-requests'}/{request['number']}/head"
    if not is_url(location):
        top = GitRepository(Path(location)).query("rev-parse", "--absolute-git-dir")
        if not top:
            raise UsageError(f"{location} is not a git repository, so it has no ref {ref}")
        origin = GitRepository(Path(top)).query("remote", "get-url", "origin")
        if commit := _resolve(Path(top), ref, origin or location):
            return commit
        if not origin:
            raise UsageError(f'{location} has no ref "{ref}", and no origin to fetch it from')
        location = origin if is_url(origin) else os.path.normpath(Path(location, origin))
    return _from_remote(context, location, ref, immutable or bool(_HASH.fullmatch(ref)))


def check_out(context: Context, commit: Commit, destination: Path) -> None:
    """Create `destination` as a shallow checkout of a commit, with the submodules in reach."""

    def git(*arguments: str) -> None:
        run_git(context, f"check out {commit.sha[:12]}", destination, *arguments)

    destination.mkdir()
    git("init", "--quiet")
    git("-c", "protocol.version=2", "fetch", "-q", "--depth=1", str(commit.repository), commit.sha)
    git("checkout", "--quiet", "--detach", commit.sha)
    _fetch_submodules(context, destination, commit.origin)


def absent_submodules(checkout: Path) -> dict[str, str]:
    """Return the commit of each submodule that a checkout has not fetched, by its path."""
    if not ((checkout / ".gitmodules").exists() and (checkout / ".git").exists()):
        return {}
    index = GitRepository(checkout).check_output("ls-files", "--stage", "-z") or ""
    return {
        path: sha for sha, path in _GITLINK.findall(index) if not any((checkout / path).glob("*"))
    }


def add_submodules(context: Context, checkout: Path, absent: Mapping[str, str], copy: Path) -> None:
    """Fetch a checkout's `absent_submodules` into a copy of its files, which has no repository."""
    if not absent:
        return
    run_git(context, "fetch submodules", copy, "init", "--quiet")
    for path, sha in absent.items():
        entry = ("--add", "--cacheinfo", f"{_GITLINK_MODE},{sha},{path}")
        run_git(context, "fetch submodules", copy, "update-index", *entry)
    origin = GitRepository(checkout).query("remote", "get-url", "origin")
    _fetch_submodules(context, copy, origin or str(checkout))
    remove_tree(copy / ".git")
    for link in [file for path in absent for file in (copy / path).rglob(".git")]:
        link.unlink()


def _fetch_submodules(context: Context, checkout: Path, origin: str) -> None:
    """Fetch each absent submodule, and only warn of one that is out of reach.

    UCX's autogen.sh does the same, because configure leaves out the part that needs it.
    """
    if not (absent := absent_submodules(checkout)):
        return
    url, env = without_credentials(origin)
    run_git(context, "fetch submodules", checkout, "remote", "add", "origin", url)
    for path in absent:
        update = ("--literal-pathspecs", "submodule", "update", "--init", "--recursive", "--", path)
        try:
            run_git(context, f"fetch the submodule {path}", checkout, *update, env=env)
        except InfrastructureError as error:
            context.console.warn(f"{error}\nBuilding without {path}.")


def with_history(context: Context, commits: Sequence[Commit]) -> Path:
    """Return a git directory that has all these commits, with all the history that is available."""
    cache = Cache(Path(context.settings.cache))
    fetched = [one for one in commits if one.repository.parent == cache.root / REPOSITORIES]
    if not fetched:
        return commits[0].repository
    mirror, location = fetched[0].repository, fetched[0].origin
    url, _ = without_credentials(location)
    with cache.lock_for_writing(context, mirror, url):
        context.console.note(f"fetching the history of {url}")
        _fetch_branches(_mirror_git(context, mirror, location, "the history"), mirror, url)
    for commit in (one for one in commits if not _resolve(mirror, one.sha, location)):
        raise UsageError(
            f"{commit.sha[:12]} is only in {commit.repository}, and {fetched[0].sha[:12]} is only "
            f"in {url}. Fetch it first"
        )
    return mirror


def run_git(
    context: Context,
    purpose: str,
    cwd: Path | None,
    *arguments: str,
    env: Mapping[str, str | None] = GIT_ENV,
) -> None:
    """Run a git command that writes, under supervision. Its error starts "cannot `purpose`"."""
    if not shutil.which("git"):
        raise MissingPart(f"cannot {purpose}: git is not installed")
    command = git_command(cwd, *arguments, env=env)
    context.supervisor.check_call(command, purpose, context.settings.build.timeout)


def _mirror_git(context: Context, mirror: Path, location: str, what: str) -> Callable[..., None]:
    """Return a function that runs git in a cached mirror. The caller must hold its lock."""
    url, env = without_credentials(location)
    for stale in mirror.rglob("*.lock"):  # left by a fetch that was killed
        stale.unlink()

    def git(*arguments: str) -> None:
        run_git(
            context, f"fetch {what} from {url}", None, f"--git-dir={mirror}", *arguments, env=env
        )

    return git


def _fetch_branches(git: Callable[..., None], mirror: Path, url: str) -> None:
    whole = ["--unshallow"] if (mirror / "shallow").exists() else []
    git("fetch", "--quiet", *whole, "--", url, "+refs/heads/*:refs/heads/*")


def _from_remote(context: Context, location: str, ref: str, immutable: bool) -> Commit | None:
    url, _ = without_credentials(location)
    cache = Cache(Path(context.settings.cache))
    mirror = cache.root / REPOSITORIES / short_digest(url, 32)
    local_ref = f"refs/fabci/{short_digest(ref, 32)}"

    def known() -> Commit | None:
        """Look in the mirror. A commit that was fetched for another ref may lack its files."""
        is_complete = _HASH.fullmatch(ref) and GitRepository(mirror, is_git_dir=True).query(
            "rev-list", "-1", "--objects", ref
        )
        return _resolve(mirror, ref if is_complete else local_ref, location) if immutable else None

    if context.dry_run:
        return known()
    with cache.lock_for_writing(context, mirror, url):
        if commit := known():
            return commit
        context.console.note(f"fetching {ref} from {url}")
        git = _mirror_git(context, mirror, location, ref)
        git("init", "--quiet", "--bare")
        try:
            git("fetch", "--quiet", "--no-tags", "--depth=1", "--", url, f"+{ref}:{local_ref}")
            commit = _resolve(mirror, local_ref, location)
        except InfrastructureError as error:
            if not re.search("couldn't find remote ref|not our ref|invalid refspec", str(error)):
                raise
            commit = None
            if re.fullmatch("[0-9a-f]{7,40}", ref):  # a short hash needs the history
                _fetch_branches(git, mirror, url)
                commit = _resolve(mirror, ref, location)
    if not commit:
        raise UsageError(f'{url} has no ref "{ref}"')
    return commit


def without_credentials(location: str) -> tuple[str, dict[str, str | None]]:
    """Return a URL that is safe on a command line, and an environment with its credentials."""
    url, authorization = split_credentials(location)
    if not authorization:
        return url, GIT_ENV
    index = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
    site = "/".join(url.split("/")[:3])
    return url, {
        **GIT_ENV,
        "GIT_CONFIG_COUNT": str(index + 1),
        f"GIT_CONFIG_KEY_{index}": f"http.{site}/.extraHeader",
        f"GIT_CONFIG_VALUE_{index}": f"Authorization: {authorization}",
    }


def _resolve(git_dir: Path, ref: str, origin: str) -> Commit | None:
    repository = GitRepository(git_dir, is_git_dir=True)
    sha = repository.commit(ref)
    tree = sha and repository.query("rev-parse", f"{sha}^{{tree}}")
    return Commit(git_dir, sha, tree, origin) if sha and tree else None
