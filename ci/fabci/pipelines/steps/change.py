"""Compares the checkout with its target branch: does the change need tests, and is it a release?"""

import json
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fabci.builds.git_refs import run_git, without_credentials
from fabci.builds.providers import choose_providers
from fabci.config.pipeline import ChangeRules, plain_ref, target_branch
from fabci.config.providers import HARDWARE, parse_provider
from fabci.config.settings import Settings
from fabci.context.context import Context
from fabci.execution.files import replace_atomically
from fabci.execution.git import GitRepository
from fabci.model.errors import InfrastructureError, UsageError
from fabci.model.text import read_text
from fabci.reports.summary import RELEASE

REMOTES = ("upstream", "origin")
"""The remotes that may have the target branch. A fork calls the main repository `upstream`."""
_CHANGED_FILES, _VERSION_FILE = "commit_id", "release_num.txt"
_BUILD_FILES = ("Makefile.am", "configure.ac")

# With these, a rename shows both of its paths, and the user's git settings cannot hide a path.
_EVERY_PATH = ("-z", "--no-renames", "--ignore-submodules=untracked")

_LIBFABRIC_DOCUMENTS = ("man", "fabtests/man", "docs", "*.md", "AUTHORS", "CONTRIBUTORS")
_OF_ONE_PROVIDER = (
    "prov/{}",
    "fabtests/test_configs/{}",
    "fabtests/pytest/{}/conftest.py",
    "fabtests/pytest/{}/test_*.py",
)
_IN_EVERY_BUILD = ("**/*.m4", "**/Makefile.include")
"""autogen reads these even for a provider that is turned off."""
_LIBFABRIC_RELEASE = ("**/Makefile.am", "**/configure.ac")
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}

_COMMENT = re.compile(r"(?:\bdnl\b|#).*")
_INIT = re.compile(r"^\s*AC_INIT\(([^,)]*)(?:,([^,)]*))?", re.MULTILINE)
_DEFINITION = re.compile(r"\b(?:m4_)?define\(\s*\[?(\w+)\]?\s*,\s*\[?([\w.+~-]*)\]?\s*\)")
_VERSION = re.compile(r"v?\d[\w.+~-]{0,63}", re.ASCII)


class AutoconfPackage(NamedTuple):
    """The name and version that AC_INIT declares."""

    name: str = ""
    version: str = ""
    """Empty if it takes more than plain m4 definitions to work it out."""


@dataclass(frozen=True)
class Change:
    """What `examine_change` found out about the change under test."""

    skip: str
    """The reason why the change needs no tests, or empty if it needs them."""
    is_release: bool
    version: str
    """The package's version, or empty if the checkout declares none."""
    target: str
    """The name of the target branch."""


def examine_change(context: Context) -> Change:
    """Classify the change. If git gives no diff, warn, and treat it as an ordinary change."""
    target, package = target_branch(context.settings.change), package_of(context)
    try:
        diff = find_diff(context)
        paths = diff.paths()
    except InfrastructureError as problem:
        context.console.warn(f"cannot tell what changed, so it is run and is no release: {problem}")
        return Change("", False, package.version, target)
    rules = PathRules.of(context.settings.change, package.name, _unused_providers(context.settings))
    removed = {path for path in paths if not os.path.lexists(diff.checkout.path / path)}
    skip = "" if context.settings.middleware.weekly else rules.reason_to_skip(paths, removed)
    return Change(skip, rules.is_release(paths), package.version, target)


def _unused_providers(settings: Settings) -> list[str]:
    """Return the providers that are neither under test nor built.

    The others are in the library whichever is tested, and some run below or on top of another one.
    Unless the providers under test are named, any may be.
    """
    if not settings.change.providers:
        return []
    try:
        tested = [parse_provider(n, settings.extra_providers) for n in settings.change.providers]
    except ValueError as problem:
        raise UsageError(f"change.providers: {problem}") from None
    left_out = choose_providers(settings, settings.mode, settings.build.configure_flags).disabled
    return [name for name in HARDWARE if name in left_out and all(name != p.core for p in tested)]


def remember_release(context: Context, change: Change) -> None:
    """Store in the report whether this is a release, for the steps that follow."""
    if not context.dry_run:
        context.report.out.remember(
            RELEASE, {"is_release": change.is_release, "version": change.version}
        )


def source_directory(rules: ChangeRules) -> Path:
    """Return the directory of the checkout under test, which fabci only ever reads."""
    directory = Path(rules.repo) if rules.repo else Path.cwd()
    if not directory.is_dir():
        raise UsageError(f"the repository {directory} is not a directory")
    return directory


def tracking_refs(branch: str) -> list[str]:
    """Return the full names of a branch's remote-tracking refs. A short name could mean a tag."""
    return [f"refs/remotes/{remote}/{branch}" for remote in REMOTES]


def package_of(context: Context) -> AutoconfPackage:
    """Return the name and version that the checkout declares."""
    path = _configure_ac(context)
    return declared_package(read_text(path)) if path.is_file() else AutoconfPackage()


def list_changes(context: Context, to: Path | None) -> list[str]:
    """Return a line for each changed path, and write the lines to a file in `to` if it is given."""
    _remove_stale(context, to, _CHANGED_FILES)
    try:
        paths = find_diff(context).paths()
    except InfrastructureError as problem:
        raise InfrastructureError(f"cannot tell what changed: {problem}") from None
    lines = [path if path.isprintable() else json.dumps(path) for path in paths]
    _write(context, to, _CHANGED_FILES, "".join(f"{line}\n" for line in lines))
    return lines


def release_number(context: Context, to: Path | None) -> str:
    """Return the package's version. With `to`, write it there, with the build files' diffs."""
    if not (version := package_of(context).version):
        raise UsageError(f"found no AC_INIT with a plain version in {_configure_ac(context)}")
    if to:
        _write(context, to, _VERSION_FILE, f"{version}\n")
        _remove_stale(context, to, *(f"{name}.diff" for name in _BUILD_FILES))
        try:
            diff = find_diff(context)
            for name in _BUILD_FILES:
                _write(context, to, f"{name}.diff", diff.patch(name))
        except InfrastructureError as problem:
            context.console.warn(f"the changes to the build files are left out: {problem}")
    return version


def _configure_ac(context: Context) -> Path:
    directory = source_directory(context.settings.change)
    checkout = GitRepository.around(directory)
    return (checkout.path if checkout else directory) / "configure.ac"


def _remove_stale(context: Context, directory: Path | None, *names: str) -> None:
    """Remove an earlier run's files, so that they cannot be mistaken for this run's."""
    if directory and not context.dry_run:
        for name in names:
            (directory / name).unlink(missing_ok=True)


def _write(context: Context, directory: Path | None, name: str, text: str) -> None:
    if directory and context.dry_run:
        context.console.note(f"would write {directory / name}")
    elif directory:
        directory.mkdir(parents=True, exist_ok=True)
        replace_atomically(directory / name, os.fsencode(text))


@dataclass(frozen=True)
class Diff:
    """What a checkout has changed since it branched off the target branch."""

    checkout: GitRepository
    base: str
    """The merge base. It is an ancestor of HEAD, so the checkout has it."""

    def paths(self) -> list[str]:
        """Return the changed paths from the repository's root, uncommitted edits included."""
        read = self.checkout.read
        committed = read("diff-tree", "-r", "--name-only", *_EVERY_PATH, self.base, "HEAD")
        status = read("status", "--porcelain", "--untracked-files=no", *_EVERY_PATH)
        edited = (entry[len("XY ") :] for entry in status.split("\0"))
        return sorted({*committed.split("\0"), *edited} - {""})

    def patch(self, path: str) -> str:
        return self.checkout.read("diff-index", "-p", self.base, "--", path)


def find_diff(context: Context) -> Diff:
    """Find the merge base. Raises InfrastructureError if it cannot be known for certain."""
    rules = context.settings.change
    directory, branch = source_directory(rules), target_branch(rules)
    base = rules.base and plain_ref(rules.base)
    if not (checkout := GitRepository.around(directory)):
        raise InfrastructureError(f"{directory} is not a git checkout that git will read")
    if checkout.query("rev-parse", "--is-shallow-repository") == "true":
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
        merge_base = checkout.query("merge-base", tip, head)
    if not merge_base:
        raise InfrastructureError(f"{checkout.path} shares no history with {base or branch}")
    return Diff(checkout, merge_base)


def _merge_base_with(
    context: Context, checkout: GitRepository, head: str, upstream: str, branch: str
) -> str:
    """Return the merge base with a branch of `upstream`, without changing the checkout.

    The branch is fetched into a scratch repository that borrows the checkout's objects, so only the
    new ones are transferred.
    """
    url, env = without_credentials(upstream)
    purpose = f"fetch {branch} from {url}"
    objects = checkout.path / checkout.query("rev-parse", "--git-path", "objects")
    with context.supervisor.scratch() as scratch:
        run_git(context, purpose, scratch, "init", "--quiet", "--bare")
        Path(scratch, "objects/info/alternates").write_bytes(bytes(objects) + b"\n")
        refspec = f"refs/heads/{branch}:refs/heads/target"
        fetch = ("--git-dir=.", "fetch", "--quiet", "--no-tags", "--", url, refspec)
        run_git(context, purpose, scratch, *fetch, env=env)
        return GitRepository(scratch).query("--git-dir=.", "merge-base", "refs/heads/target", head)


@dataclass(frozen=True)
class PathRules:
    """The globs for paths that need no tests, and for paths that mark a release."""

    skip: Sequence[str]
    release: Sequence[str]
    unused_providers: Sequence[str] = ()
    """The providers of libfabric whose own files need no tests either."""
    skips_removals: bool = True
    """False for libfabric's documents, since its Makefile.am and spec file name many of them."""

    @classmethod
    def of(
        cls, rules: ChangeRules, project: str, unused_providers: Sequence[str] = ()
    ) -> "PathRules":
        """Return the configured globs. libfabric has defaults for those that are not set."""
        is_libfabric = project.lower() == "libfabric"
        skip, release = (_LIBFABRIC_DOCUMENTS, _LIBFABRIC_RELEASE) if is_libfabric else ((), ())
        return cls(
            skip if rules.skip is None else rules.skip,
            release if rules.release is None else rules.release,
            unused_providers if is_libfabric else (),
            skips_removals=rules.skip is not None,
        )

    def reason_to_skip(self, paths: Sequence[str], removed: Collection[str] = ()) -> str:
        """Return why these paths need no tests, or an empty string if any of them does."""
        if not paths:
            return "nothing has changed"
        skipped, shared = _any_of(self.skip), _any_of(_IN_EVERY_BUILD)
        needed = () if self.skips_removals else removed
        rest = [path for path in paths if path in needed or not skipped.fullmatch(path)]
        reasons = [f"is within {', '.join(self.skip)}"] if len(rest) < len(paths) else []
        for name in self.unused_providers:
            own = _any_of([glob.format(name) for glob in _OF_ONE_PROVIDER])
            # fabtests' Makefile.am lists the files of every provider, and so fails without one.
            others = [
                p for p in rest if p in removed or shared.fullmatch(p) or not own.fullmatch(p)
            ]
            if len(others) < len(rest):
                reasons.append(f"belongs to {name}, which is not under test")
            rest = others
        return "" if rest else f"every changed file {', or '.join(reasons)}"

    def is_release(self, paths: Sequence[str]) -> bool:
        return any(map(_any_of(self.release).fullmatch, paths))


def _any_of(globs: Sequence[str]) -> re.Pattern[str]:
    """Compile globs that start at the repository's root. A directory matches all that it holds."""
    either = "|".join(map(_glob_to_regex, globs)) or "(?!)"
    return re.compile(f"(?:{either})(?:/.*)?", re.DOTALL)


def _glob_to_regex(glob: str) -> str:
    pieces = re.split(r"(\*\*/?|[*?])", glob.removeprefix("./").strip("/"))
    return "".join(_WILDCARDS.get(piece) or re.escape(piece) for piece in pieces)


def declared_package(configure_ac: str) -> AutoconfPackage:
    """Parse the text of a configure.ac, without running m4."""
    text = _COMMENT.sub("", configure_ac)
    if not (found := _INIT.search(text)):
        return AutoconfPackage()
    name, version = (re.sub(r"[][]", "", part or "").strip() for part in found.group(1, 2))
    macros = dict(_DEFINITION.findall(text))
    version = re.sub(r"\w+", lambda word: macros.get(word[0], word[0]), version)
    return AutoconfPackage(name, version if _VERSION.fullmatch(version) else "")
