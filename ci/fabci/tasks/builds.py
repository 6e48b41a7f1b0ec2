"""`build` and `cache.*`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from fabci.runtime.definition import REPEATABLE, Flag
from fabci.tasks.definition import fabci_task
from fabci.tasks.flags import DRY_RUN, OUT

if TYPE_CHECKING:
    from fabci.runtime.call import Call

LAST_BUILD = "build"
"""The state that holds the flags of the last libfabric build in an output directory."""
_USUAL_PROJECT = ("project", "libfabric")

_BUILD_FLAGS = (
    Flag("project", "Recipe to build. Default: libfabric.", "project"),
    Flag(
        "source",
        "Directory, tarball, URL or git repository. "
        "Default: this checkout, else Debian's tarball, else upstream's release.",
        "source",
    ),
    Flag("ref", "Git branch, tag, commit, or pull request as pr/123.", "ref"),
    Flag("sha256", "Checksum of the tarball.", "sha256"),
    Flag("compiler", "gcc (default), clang, a name under [compilers], or a path.", "compiler"),
    Flag("mode", "For libfabric: reg (default), dbg or dl. For all: asan, tsan or cov.", "mode"),
    Flag("enable", "Providers that must be built, separated by commas.", "build.enable", list),
    Flag("disable", "Providers to leave out, separated by commas.", "build.disable", list),
    Flag(
        "configure_flags", "More arguments for configure or cmake.", "build.configure_flags", list
    ),
    Flag("build_env", "NAME=VALUE for the build. Can be repeated.", "build.env", list),
    Flag("hardware", "Hardware class. Builds for different classes are kept apart.", "hardware"),
    Flag("container", "Build in this image, a name under [containers].", "build.container"),
    Flag("no_ccache", "Do not use ccache even if it is installed.", "build.ccache", bool, True),
)
BUILD_FLAGS = tuple(flag._replace(chooses_build=True) for flag in _BUILD_FLAGS)
PREFIX = Flag(
    "prefix",
    "Test this installation. Default: build libfabric through the cache.",
    "fabtests.prefix",
)
PROVIDER = Flag("provider", "tcp (default), udp, shm, verbs-rxm, 'verbs;ofi_rxd', ...", "provider")
UTIL = Flag("util", "Utility provider on top of --provider: rxm or rxd.", "util")


def refuse_build_flags(call: Call) -> None:
    """Refuse build flags beside an existing installation, where they would do nothing."""
    from fabci.model.errors import UsageError

    if prefix := call.context.settings.fabtests.prefix:
        given = {name for name, value in call.flags.items() if (name, value) != _USUAL_PROJECT}
        for flag in (flag for flag in BUILD_FLAGS if flag.name in given):
            raise UsageError(f"{flag.option} asks for a build, but the prefix {prefix} is set too")


@fabci_task(
    *BUILD_FLAGS,
    # After --project, so that the settings are those of this one.
    Flag(
        "needed_by", "Build --project as it is built for this project, which needs it.", "project"
    ),
    Flag("clean", "Build cold, whatever the cache holds.", "build.clean", bool),
    Flag("jobs", "Parallel make jobs. Default: the usable cores.", "build.jobs"),
    Flag("timeout", "Time limit for the build, such as 30m. Default: 2h.", "build.timeout"),
    OUT,
    DRY_RUN,
    traits=REPEATABLE,
)
def build(call: Call) -> None:
    """Build a project through the cache. The last line printed is its install prefix."""
    from fabci.builds.builder import build_project

    context = call.context
    project = _needed(call) if "needed_by" in call.flags else context.settings.project
    try:
        call.result = build_project(context, project).prefix
        call.answer = str(call.result)
    finally:
        # After a failed build too: the tests that follow must not fall back to an older one.
        if context.report.suites and context.settings.recipes[context.settings.project].providers:
            call.remember(LAST_BUILD, BUILD_FLAGS)


def _needed(call: Call) -> str:
    from fabci.model.errors import UsageError

    settings, project = call.context.settings, call.value("project", str)
    if project not in settings.all_needs():
        raise UsageError(f"--needed-by: {settings.project} does not need {project}")
    return project


@fabci_task(name="list")
def cache_list(call: Call) -> None:
    """List the builds, downloads and git repositories in the cache."""
    from fabci.builds.cache import Cache, list_cache

    call.say(list_cache(Cache(Path(call.context.settings.cache))))


@fabci_task(
    Flag("older_than", "Remove what has not been used for this long. Default: 30d."),
    Flag("max_size", "Also remove the least recently used until the cache fits, such as 10G."),
    Flag("all", "Remove everything that is not in use.", kind=bool),
    DRY_RUN,
    name="prune",
)
def cache_prune(call: Call) -> None:
    """Remove unfinished and old items from the cache. Items in use stay."""
    from fabci.builds.cache import Cache, prune
    from fabci.model import values

    max_idle = 0.0 if call.flags.get("all") else call.value("older_than", values.duration, "30d")
    max_size = min(call.values("max_size", values.size), default=None)
    cache = Cache(Path(call.context.settings.cache))
    call.say(prune(cache, cache.items(), max_idle, max_size, dry_run=call.context.dry_run))
