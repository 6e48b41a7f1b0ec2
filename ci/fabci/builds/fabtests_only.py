"""Builds fabtests alone, against a libfabric that is installed already.

The build gets copies of the library and its headers, kept in the cache under a digest of their
content. So a library that is upgraded in place gets new fabtests, and one that only the hosts have,
or that was installed without its development files, can be built against like any other.
"""

import os
import shutil
from pathlib import Path

from msgspec.structs import replace

from fabci.builds.builder import BuildResult
from fabci.builds.cache import BUILDS, Cache, CacheEntry
from fabci.builds.delivery import build_for_hosts
from fabci.builds.device_memory import device_flags
from fabci.builds.providers import choose_providers, libfabric_project
from fabci.builds.sources import Source, checkout_around, find_source
from fabci.config.settings import Part, Recipe
from fabci.context.context import Context
from fabci.execution.files import remove_tree, sha256_of, short_digest
from fabci.model.errors import UsageError

FABTESTS = "fabtests"
SONAME = "libfabric.so.1"
_LIBRARY_DIRECTORIES = ("lib", "lib64", "lib/*-linux-*")
_HEADERS_IN_A_PREFIX = ("include/rdma/fabric.h", "include/rdma/fi_*.h")
_HEADERS_IN_A_SOURCE = (*_HEADERS_IN_A_PREFIX, "prov/*/*/fi_ext_*.h")


def find_library(prefix: Path) -> Path | None:
    """Return the libfabric below a prefix, by the name under which programs load it."""
    found = (path for place in _LIBRARY_DIRECTORIES for path in prefix.glob(f"{place}/{SONAME}"))
    return next(found, None)


def require_library(prefix: Path) -> Path:
    if not (library := find_library(prefix)):
        raise UsageError(f"{prefix} has no libfabric: there is no {SONAME} in its lib or lib64")
    return library


def build_fabtests(context: Context, libfabric: Path, *, known_as: str = "") -> BuildResult:
    """Build the fabtests of the source under test against the libfabric in a prefix."""
    settings, project = context.settings, libfabric_project(context.settings)
    whole, is_main_project = settings.recipes[project], project == settings.project
    part = next((one for one in whole.then if one.directory == FABTESTS), Part(FABTESTS))
    flags = settings.build.configure_flags
    needed = _copy_for_linking(context, libfabric, project)
    recipe = Recipe(
        source=whole.source,
        ref=whole.ref,
        sha256=whole.sha256,
        debian=whole.debian,
        subdirectory=FABTESTS,
        needs=["libfabric"],
        flags=[
            *choose_providers(settings, settings.mode, flags).fabtests_flags(),
            *(flag.replace("{prefix}", "{libfabric}") for flag in part.flags),
            *device_flags(settings.fabtests, flags),
        ],
        modes={mode: part.modes.get(mode, []) for mode in whole.modes},
        env=whole.env,
        creates=["bin/runfabtests.sh"],
    )
    # The libraries that libfabric needs are not beside its copy.
    ldflags = {**os.environ, **whole.env, **settings.build.env}.get("LDFLAGS", "")
    env = {**settings.build.env, "LDFLAGS": f"{ldflags} -Wl,--allow-shlib-undefined".strip()}
    of_fabtests = context.with_settings(
        project=FABTESTS,
        recipes={**settings.recipes, FABTESTS: recipe},
        source=(settings.source if is_main_project else None)
        or checkout_around(project, any_name=False),
        ref=settings.ref if is_main_project else None,
        sha256=settings.sha256 if is_main_project else None,
        build=replace(settings.build, env=env),
    )
    given = {"libfabric": BuildResult(needed, {})}
    return build_for_hosts(of_fabtests, FABTESTS, given, known_as=known_as)


def _copy_for_linking(context: Context, prefix: Path, project: str) -> Path:
    """Return a prefix in the cache that holds only the library and its headers."""
    library, source = require_library(prefix), None
    if not (headers := _headers(prefix, _HEADERS_IN_A_PREFIX)):
        source = find_source(context, project)
        context.console.warn(
            f"{prefix} has no include/rdma/fabric.h, so fabtests get the headers of "
            f"{source.description}. With --ref, name the library's own release"
        )
    digests = [*map(sha256_of, [library, *headers]), source.digest if source else ""]
    cache = Cache(Path(context.settings.cache))
    entry = CacheEntry(cache.root / BUILDS / f"libfabric-copy-{short_digest(str(digests), 16)}")
    if not context.dry_run:
        with cache.lock_for_writing(context, entry.path, f"a copy of {library}"):
            if not entry.is_usable():
                _fill(entry, library, headers, source)
    return entry.prefix


def _fill(entry: CacheEntry, library: Path, headers: list[Path], source: Source | None) -> None:
    remove_tree(entry.path)
    include, lib = entry.prefix / "include/rdma", entry.prefix / "lib"
    include.mkdir(parents=True)
    lib.mkdir()
    if source:
        source.unpack(entry.source)
        if not (headers := _headers(entry.source, _HEADERS_IN_A_SOURCE)):
            raise UsageError(
                f"{source.description} has no include/rdma/fabric.h either. Install libfabric's "
                "development files, or give the whole of libfabric as --source"
            )
    for header in headers:
        shutil.copyfile(header, include / header.name)
    remove_tree(entry.source)
    shutil.copyfile(library, lib / SONAME)
    (lib / "libfabric.so").symlink_to(SONAME)
    entry.mark_finished({"source": str(library), "prefix": str(entry.prefix)})


def _headers(root: Path, patterns: tuple[str, ...]) -> list[Path]:
    """Return libfabric's headers. Other projects keep theirs in include/rdma too."""
    if not (root / patterns[0]).is_file():
        return []
    return sorted(path for pattern in patterns for path in root.glob(pattern))
