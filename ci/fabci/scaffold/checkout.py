"""Which project a checkout holds, and how it is tested."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from fabci.builds.snapshot import source_files
from fabci.model.errors import UsageError
from fabci.pipelines.steps.autoconf import declared_package

KNOWN = ("libfabric", "ucx")
"""The projects whose own suites fabci runs."""
_CONFIGURE = "configure.ac"
_NO_NAME = re.compile(r"[/(]|\.(c|cc|cpp|h|in|am)$|^m4_")
"""Old scripts give AC_INIT a source file, and some compute the name."""
_TESTS = re.compile(r"^\s*TESTS\s*\+?=", re.MULTILINE)
_CHECK = re.compile(r"^(?:[\w-]+[ \t]+)*check(?:[ \t]+[\w-]+)*[ \t]*:", re.MULTILINE)


@dataclass(frozen=True)
class Checkout:
    root: Path
    project: str
    """The name of its recipe."""

    def lists_tests(self) -> bool:
        """Automake's harness has tests to run."""
        fragments = (name for name in source_files(self.root) if name.suffix in (".am", ".mk"))
        return any(_TESTS.search(_text(self.root / name)) for name in fragments)

    def has_check(self) -> bool:
        return any(
            (self.root / f"{name}.am").exists() or _CHECK.search(_text(self.root / f"{name}.in"))
            for name in ("Makefile", "makefile", "GNUmakefile")
        )


def find_checkout(here: Path, recipes: Collection[str]) -> Checkout:
    """The nearest up to the top of the repository. But fabtests is a part of libfabric."""
    lineage = [here, *here.parents]
    top = next((i for i, directory in enumerate(lineage) if (directory / ".git").exists()), 0)
    roots = [directory for directory in lineage[: top + 1] if (directory / _CONFIGURE).is_file()]
    if not roots:
        raise UsageError(
            f"{here} has no {_CONFIGURE}. Run init in a checkout of libfabric, UCX or another "
            "autotools project. Any other project needs a recipe in a fabci.toml of your own"
        )
    for root in roots:
        if (name := _name(root)) in KNOWN:
            return Checkout(root, name)
    name = _name(roots[0]) or _plain(roots[0].name) or "project"
    # Under the name of a shipped recipe, it would get that one's flags and needs.
    return Checkout(roots[0], f"{name}-checkout" if name in recipes else name)


def _name(root: Path) -> str:
    declared = declared_package(_text(root / _CONFIGURE)).name
    return "" if _NO_NAME.search(declared) else _plain(declared)


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-_")


def _text(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.is_file() else ""
