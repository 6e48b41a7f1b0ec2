"""Finds the cell of the matrix for a suite that runs a user's program, and builds nothing."""

import os
from collections.abc import Iterable
from pathlib import Path

from fabci.config.references import compiler_label
from fabci.context.context import Context
from fabci.results.axes import as_properties, axes_of


def cell_of_program(context: Context, words: Iterable[str]) -> dict[str, str]:
    """Return the properties that declare the axes of a suite whose commands have these words.

    The axes are those of the first build in the cache that a word lies in. For a program that was
    built elsewhere, FABCI_COMPILER and FABCI_MODE give them. The settings' defaults do not, since
    they say nothing about such a program.
    """
    settings = context.settings
    stated = {"compiler": compiler_label(settings.compiler), "mode": settings.mode}
    axes = {k: v for k, v in stated.items() if f"FABCI_{k.upper()}" in context.invocation.variables}
    cache = Path(settings.cache).resolve()
    paths = (Path(os.path.realpath(word)) for word in words if "/" in word)
    for path in (path for path in paths if path.is_relative_to(cache)):
        from fabci.builds.cache import CacheEntry  # A task that builds nothing need not load this.

        for directory in (one for one in (path, *path.parents) if cache in one.parents):
            if manifest := CacheEntry(directory).manifest():
                return as_properties(axes | axes_of(manifest.properties))
    return as_properties(axes)
