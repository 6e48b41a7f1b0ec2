"""Finds which of fabci's own recipes have to be built, because the cache lacks them."""

import dataclasses
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from fabci.builds.builder import BuildResult, locate_project
from fabci.builds.cache import Cache
from fabci.config.files import settings_file
from fabci.config.settings import Settings
from fabci.context.context import Context
from fabci.pipelines.shell_code import escape_template
from fabci.pipelines.submitting.packages import PackageBuild, Resolution, unused_name

BuildSettings = Callable[[str, Sequence[str]], Settings]
"""Returns the settings of `build` for a project and more flags. Raises UsageError."""


def resolve(
    context: Context, specs: Sequence[str], build_settings: BuildSettings, *, prepare: bool
) -> Resolution:
    """Return what has to be built for these recipes and those that they need.

    Sources are fetched only with `prepare`. Without it, a missing source counts as not yet built.
    """
    submit = context.settings.submit
    options = ["--jobs", str(submit.cores)] if submit.cores else []
    options = [*submit.options, *options * (not _names_jobs(submit.options))]
    graph, installed = _BuildGraph(options, retain_all=submit.retain_all_deps), []
    contexts = {
        spec: dataclasses.replace(
            context, settings=build_settings(spec, options), dry_run=not prepare
        )
        for spec in specs
    }
    located = {spec: _locate(one, spec, {}) for spec, one in contexts.items()}
    if submit.force:
        graph.forced = {builds[spec].prefix for spec, builds in located.items()}
    for spec, builds in located.items():
        graph.add(context.settings, spec, spec, builds)
        if builds[spec].prefix not in graph.packages:
            installed.append(_label(builds[spec]))
    if prepare and submit.pre_create_installdir:
        for prefix in graph.packages:
            Cache(Path(context.settings.cache)).use(context, prefix.parent)
    config = settings_file(str(context.invocation.flags.get("config", "")))
    command = submit.command or shlex.join([sys.executable, "-m", "fabci", "build"])
    after = ["--project %(spec)s", escape_template(shlex.join(options)), "%(add_opts)s"]
    return Resolution(
        list(graph.packages.values()),
        installed,
        context.settings,
        shlex.join(options),
        template=" ".join(filter(None, [escape_template(command), *after])),
        env={"FABCI_CONFIG": str(config.absolute())} if config else {},
    )


def _names_jobs(options: Sequence[str]) -> bool:
    return any(word.partition("=")[0] == "--jobs" for word in options)


def _locate(
    context: Context, project: str, builds: dict[str, BuildResult]
) -> dict[str, BuildResult]:
    """Add the cache locations of a project and all that it needs to `builds`, and return it."""
    if project not in builds:
        for need in context.settings.recipes[project].needs:
            _locate(context, need, builds)
        builds[project] = locate_project(context, project, builds)
    return builds


def _label(build: BuildResult) -> str:
    return "-".join(build.properties[name] for name in ("project", "compiler", "mode"))


class _BuildGraph:
    """Collects the builds that need a job, with the dependencies between the jobs."""

    def __init__(self, options: Sequence[str], *, retain_all: bool) -> None:
        self._options, self._retain_all = options, retain_all
        self.forced: set[Path] = set()
        self.packages: dict[Path, PackageBuild] = {}
        """By prefix, because one project can be needed in several configurations."""
        self._waits: dict[Path, list[str]] = {}

    def add(
        self, settings: Settings, spec: str, name: str, builds: dict[str, BuildResult]
    ) -> list[str]:
        """Add a build and those that it needs, and return the jobs that a dependent must wait for.

        That is the build's own job, or the jobs of its dependencies if it is installed.
        """
        build = builds[name]
        if build.prefix in self._waits:
            return self._waits[build.prefix]
        below = (self.add(settings, spec, need, builds) for need in settings.recipes[name].needs)
        waits = list(dict.fromkeys(job for jobs in below for job in jobs))
        is_wanted = self._retain_all or build.prefix in self.forced
        if is_wanted or not (build.entry and build.entry.is_usable()):
            job = unused_name(_label(build), [one.name for one in self.packages.values()])
            own = [] if name == spec else ["--needed-by", spec]
            task = ["build", "--project", name, *self._options, *own]
            self.packages[build.prefix] = PackageBuild(job, name, waits, own, task)
            waits = [job]
        self._waits[build.prefix] = waits
        return waits
