"""Takes the settings from the target branch, for a change whose own settings are not trusted."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from fabci.builds import git_refs
from fabci.config.files import FILE_NAME, read_toml
from fabci.config.loading import Override, load_settings
from fabci.config.notations import Notation, is_url
from fabci.config.pipeline import ChangeRules, plain_ref, target_branch
from fabci.config.schema import value_type
from fabci.config.settings import Settings
from fabci.context.context import Context
from fabci.execution.files import remove_tree, replace_atomically
from fabci.execution.git import GitRepository
from fabci.execution.locks import locked
from fabci.model.errors import InfrastructureError, UsageError
from fabci.pipelines.steps.change import REMOTES, source_directory, tracking_refs
from fabci.reports.directory import OutputDirectory
from fabci.results.report_file import INTERNAL_DIR

_TRUSTED, TRUSTED_COPY = "trusted", "fabci-trusted.toml"
_FLAGS = {"out": "out", **{n: f"change.{n}" for n in ("repo", "base", "target", "upstream")}}

_WORK_PATH_KEYS = {
    *("source", "repo", "prefix", "libfabric", "tree", "binary", "home", "mpi_home", "paths"),
    *("directory", "root", "out", "output_dir", "cache", "state", "against"),
}
"""The keys whose paths name the code under test, or a place that a run writes to."""


def trusted_settings(context: Context) -> Path:
    """Write the target branch's settings file below the output directory, and return its path.

    Nothing here uses `context.settings`, which may come from the change's own file. A dry run
    writes the file too, to a directory that lasts until the task ends.
    """
    settings = _settings_without_file(context)
    context = dataclasses.replace(context, settings=settings).writing_to(Path(settings.out))
    directory = source_directory(settings.change)
    if not (checkout := GitRepository.around(directory)):
        raise UsageError(f"{directory} is not a git checkout, so it has no target branch")
    trusted_directory = context.report.out.path / INTERNAL_DIR / _TRUSTED
    names = _candidates(checkout, directory)
    if named := context.invocation.flags.get("config") or os.environ.get("FABCI_CONFIG"):
        file = Path(os.path.abspath(str(named)))  # noqa: PTH100
        inside = _path_in_checkout(checkout, file)
        if not inside or (file.name == TRUSTED_COPY and file.is_relative_to(trusted_directory)):
            return file
        names = [inside]
    if context.dry_run:
        trusted_directory = context.held.enter_context(context.supervisor.scratch())
        context = dataclasses.replace(
            context.with_settings(cache=str(trusted_directory / "cache")), dry_run=False
        )
    else:
        _create_trusted_directory(context.report.out, checkout, trusted_directory)
    commit = _target_commit(context, checkout, settings.change)
    tree = trusted_directory / commit.sha
    with locked(trusted_directory / "lock"):
        _check_out_once(context, commit, tree)
        name = next((name for name in names if (tree / name).is_file()), None)
        if named and not name:
            raise UsageError(f"the target branch has no {names[0]}")
        text = _relocated(tree, name, checkout.path) if name else ""
        copy = (tree / (name or FILE_NAME)).with_name(TRUSTED_COPY)
        replace_atomically(copy, text.encode())
    source = f"{name} of" if name else f"the defaults, as there is no {FILE_NAME} in"
    context.console.note(f"settings: {source} the target branch, at {commit.sha[:12]}")
    return copy


def _settings_without_file(context: Context) -> Settings:
    """Return the settings that the flags and variables alone give."""
    given = context.invocation.flags
    flags = [Override(key, given[n], f"--{n}") for n, key in _FLAGS.items() if n in given]
    return load_settings(os.devnull, flags, plugins=False)


def _candidates(checkout: GitRepository, directory: Path) -> list[Path]:
    """Return the places where the settings file could be, nearest first.

    The caller looks for them in the target branch's tree, so the change cannot pick one.
    """
    here = (_path_in_checkout(checkout, directory / FILE_NAME) or Path(FILE_NAME)).parent
    return [place / FILE_NAME for place in (here, *here.parents)]


def _path_in_checkout(checkout: GitRepository, file: Path) -> Path | None:
    """Return a file's path relative to the checkout, or None if it is outside.

    Symbolic links within the checkout belong to the change, so they are not followed.
    """
    for parent in reversed(file.parents):
        if parent.resolve().is_relative_to(checkout.path):
            return parent.resolve().relative_to(checkout.path) / file.relative_to(parent)
    real = file.resolve()
    return real.relative_to(checkout.path) if real.is_relative_to(checkout.path) else None


def _create_trusted_directory(
    out: OutputDirectory, checkout: GitRepository, trusted_directory: Path
) -> None:
    """Create the directory for the trusted copy, unless the change has files at that path.

    A change could otherwise plant its own copy there, or a link that redirects the real one.
    """
    if inside := _path_in_checkout(checkout, trusted_directory):
        ways = {str(path) for path in (inside, *inside.parents)}
        for path in checkout.read("ls-files", "-z").split("\0"):
            if path in ways or path.startswith(f"{inside}/"):
                raise UsageError(f"the change holds {path}, where the trusted settings go")
    out.create()
    trusted_directory.mkdir(exist_ok=True)


def _target_commit(
    context: Context, checkout: GitRepository, rules: ChangeRules
) -> git_refs.Commit:
    """Find the commit to take the settings from.

    A local branch is used only if `base` names it, because a fork's change may be called `main`
    too.
    """
    branch = target_branch(rules)
    location, ref = rules.upstream, f"refs/heads/{branch}"
    if rules.base:
        location, ref = str(checkout.path), checkout.commit(plain_ref(rules.base))
        if not ref:
            raise UsageError(f'{checkout.path} has no ref "{rules.base}" to take settings from')
    elif not location and (known := checkout.commit(*tracking_refs(branch))):
        location, ref = str(checkout.path), known
    elif not location:
        urls = (checkout.query("remote", "get-url", remote) for remote in REMOTES)
        if not (url := next(filter(None, urls), None)):
            raise UsageError(
                f"{checkout.path} has no remote to take {branch}'s settings from: "
                "pass --upstream or --base"
            )
        location = url if is_url(url) else str(checkout.path / url)
    if not (commit := git_refs.find_commit(context, location, ref)):
        raise InfrastructureError(f"cannot find the target branch {branch}")
    return commit


def _check_out_once(context: Context, commit: git_refs.Commit, tree: Path) -> None:
    """Check the commit out unless that is done already, since running jobs may be reading it."""
    if not tree.exists():
        draft = tree.with_name("draft")
        remove_tree(draft)
        git_refs.check_out(context, commit, draft)
        draft.rename(tree)


def _relocated(copy: Path, name: Path, checkout: Path) -> str:
    """Return the TOML of the settings file `copy / name`, adapted to test `checkout`.

    Paths to the code under test and to a run's output are made to lead into `checkout`, as are
    paths that leave the repository. The others stay relative, and so name the trusted files of
    `copy` as long as the result is stored beside the original.
    """

    def moved(text: str, key: str, notation: Notation) -> str:
        is_path = notation.is_path and notation.is_path(text, copy / name.parent)
        if not is_path or not text.strip() or text.startswith(("/", "~")):
            return text
        from_root = Path(os.path.normpath(name.parent / text))
        if key.replace("-", "_") in _WORK_PATH_KEYS or from_root.parts[:1] == ("..",):
            return os.path.normpath(checkout / from_root)
        return text

    def walk(raw: Any, annotation: Any, key: str) -> Any:
        """Rewrite the paths in a value. Invalid values stay, to be refused when they are loaded."""
        kind, arguments, notation, fields = value_type(annotation)
        if fields and isinstance(raw, dict):
            return {k: walk(v, fields.get(k.replace("-", "_")), k) for k, v in raw.items()}
        if kind is dict and isinstance(raw, dict):
            return {k: walk(v, arguments[1], key) for k, v in raw.items()}
        if kind is list and isinstance(raw, list):
            return [walk(item, arguments[0], key) for item in raw]
        if kind is list:
            return walk(raw, arguments[0], key)
        return moved(raw, key, notation) if isinstance(raw, str) else raw

    table = walk(read_toml(copy / name), Settings, "")
    return "".join(f"{_toml(key)} = {_toml(value)}\n" for key, value in table.items())


def _toml(value: object) -> str:
    """Format a value as inline TOML."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(k)} = {_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, str | bool):
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    return str(value)
