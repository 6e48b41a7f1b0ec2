"""Judges the change under test: whether it needs a run, and whether it is a release."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from fabci.config.steps import target_branch
from fabci.context.context import Context
from fabci.execution.files import replace_atomically
from fabci.model.errors import InfrastructureError, UsageError
from fabci.model.text import read_text
from fabci.pipelines.steps.autoconf import Package, declared_package
from fabci.pipelines.steps.changed_paths import PathRules
from fabci.pipelines.steps.diff import find_diff
from fabci.pipelines.steps.repository import Repository, source_directory
from fabci.reports.release import RELEASE

_CHANGED_FILES, _VERSION_FILE = "commit_id", "release_num.txt"
_BUILD_FILES = ("Makefile.am", "configure.ac")


@dataclass(frozen=True)
class Change:
    skip: str
    """The reason to skip it, or nothing."""
    is_release: bool
    version: str
    """Empty if the checkout declares none."""
    target: str


def examine(context: Context) -> Change:
    """When in doubt it warns, and the change is to be run and is no release."""
    target, package = target_branch(context.settings.change), package_of(context)
    try:
        paths = find_diff(context).paths()
    except InfrastructureError as doubt:
        context.console.warn(f"cannot tell what changed, so it is run and is no release: {doubt}")
        return Change("", False, package.version, target)
    rules = PathRules.of(context.settings.change, package.name)
    skip = "" if context.settings.middleware.weekly else rules.reason_to_skip(paths)
    return Change(skip, rules.is_release(paths), package.version, target)


def remember_release(context: Context, change: Change) -> None:
    if not context.dry_run:
        context.report.out.remember(
            RELEASE, {"is_release": change.is_release, "version": change.version}
        )


def package_of(context: Context) -> Package:
    path = _configure_ac(context)
    return declared_package(read_text(path)) if path.is_file() else Package()


def list_changes(context: Context, to: Path | None) -> list[str]:
    """One line for each path. They are also written to a file in `to`."""
    _discard(context, to, _CHANGED_FILES)
    try:
        paths = find_diff(context).paths()
    except InfrastructureError as doubt:
        raise InfrastructureError(f"cannot tell what changed: {doubt}") from None
    lines = [path if path.isprintable() else json.dumps(path) for path in paths]
    _write(context, to, _CHANGED_FILES, "".join(f"{line}\n" for line in lines))
    return lines


def release_number(context: Context, to: Path | None) -> str:
    """It is also written to a file in `to`, beside the changes to the build files."""
    if not (version := package_of(context).version):
        raise UsageError(f"found no AC_INIT with a plain version in {_configure_ac(context)}")
    if to:
        _write(context, to, _VERSION_FILE, f"{version}\n")
        _discard(context, to, *(f"{name}.diff" for name in _BUILD_FILES))
        try:
            diff = find_diff(context)
            for name in _BUILD_FILES:
                _write(context, to, f"{name}.diff", diff.patch(name))
        except InfrastructureError as doubt:
            context.console.warn(f"the changes to the build files are left out: {doubt}")
    return version


def _configure_ac(context: Context) -> Path:
    directory = source_directory(context.settings.change)
    checkout = Repository.around(directory)
    return (checkout.path if checkout else directory) / "configure.ac"


def _discard(context: Context, directory: Path | None, *names: str) -> None:
    """An earlier run's answer must not pass for this one's."""
    if directory and not context.dry_run:
        for name in names:
            (directory / name).unlink(missing_ok=True)


def _write(context: Context, directory: Path | None, name: str, text: str) -> None:
    if directory and context.dry_run:
        context.console.note(f"would write {directory / name}")
    elif directory:
        directory.mkdir(parents=True, exist_ok=True)
        replace_atomically(directory / name, os.fsencode(text))
