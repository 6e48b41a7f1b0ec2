"""Judges the change under test: whether it needs a run, and whether it is a release."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from fabci.execution.files import replace_atomically
from fabci.model.errors import InfrastructureError, UsageError
from fabci.plan.changes import PathRules
from fabci.readers.autoconf import Package, declared_package
from fabci.readers.text import read_text
from fabci.reports.release import RELEASE
from fabci.run import Run
from fabci.steps.diff import find_diff
from fabci.steps.repository import Repository, source_directory, target_branch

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


def examine(run: Run) -> Change:
    """When in doubt it warns, and the change is to be run and is no release."""
    target, package = target_branch(run.settings.change), package_of(run)
    try:
        paths = find_diff(run).paths()
    except InfrastructureError as doubt:
        run.console.warn(f"cannot tell what changed, so it is run and is no release: {doubt}")
        return Change("", False, package.version, target)
    rules = PathRules.of(run.settings.change, package.name)
    skip = "" if run.settings.middleware.weekly else rules.reason_to_skip(paths)
    return Change(skip, rules.is_release(paths), package.version, target)


def remember_release(run: Run, change: Change) -> None:
    if not run.dry_run:
        run.out.remember(RELEASE, {"is_release": change.is_release, "version": change.version})


def package_of(run: Run) -> Package:
    path = _configure_ac(run)
    return declared_package(read_text(path)) if path.is_file() else Package()


def list_changes(run: Run, to: Path | None) -> list[str]:
    """One line for each path. They are also written to a file in `to`."""
    _discard(run, to, _CHANGED_FILES)
    try:
        paths = find_diff(run).paths()
    except InfrastructureError as doubt:
        raise InfrastructureError(f"cannot tell what changed: {doubt}") from None
    lines = [path if path.isprintable() else json.dumps(path) for path in paths]
    _write(run, to, _CHANGED_FILES, "".join(f"{line}\n" for line in lines))
    return lines


def release_number(run: Run, to: Path | None) -> str:
    """It is also written to a file in `to`, beside the changes to the build files."""
    if not (version := package_of(run).version):
        raise UsageError(f"found no AC_INIT with a plain version in {_configure_ac(run)}")
    if to:
        _write(run, to, _VERSION_FILE, f"{version}\n")
        _discard(run, to, *(f"{name}.diff" for name in _BUILD_FILES))
        try:
            diff = find_diff(run)
            for name in _BUILD_FILES:
                _write(run, to, f"{name}.diff", diff.patch(name))
        except InfrastructureError as doubt:
            run.console.warn(f"the changes to the build files are left out: {doubt}")
    return version


def _configure_ac(run: Run) -> Path:
    directory = source_directory(run.settings.change)
    checkout = Repository.around(directory)
    return (checkout.path if checkout else directory) / "configure.ac"


def _discard(run: Run, directory: Path | None, *names: str) -> None:
    """An earlier run's answer must not pass for this one's."""
    if directory and not run.dry_run:
        for name in names:
            (directory / name).unlink(missing_ok=True)


def _write(run: Run, directory: Path | None, name: str, text: str) -> None:
    if directory and run.dry_run:
        run.console.note(f"would write {directory / name}")
    elif directory:
        directory.mkdir(parents=True, exist_ok=True)
        replace_atomically(directory / name, os.fsencode(text))
