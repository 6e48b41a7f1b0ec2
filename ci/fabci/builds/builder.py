"""Builds a project through the cache, and records the build as a case.

Directories and single programs that a recipe leaves out can be made later, on demand.
"""

import itertools
import os
import re
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from fabci.builds.build_hosts import BuildHost
from fabci.builds.build_runner import BuildRunner
from fabci.builds.cache import BUILDS, Cache, CacheEntry
from fabci.builds.container_builds import local_build_host
from fabci.builds.dev_packages import packages_have_changed
from fabci.builds.device_memory import device_flags
from fabci.builds.not_understood import say_not_understood
from fabci.builds.providers import choose_providers
from fabci.builds.sources import Source, find_source
from fabci.builds.steps import BuildConfiguration, BuildStep, deferred_steps
from fabci.config.instrumentation import INSTRUMENTED, base_mode
from fabci.config.references import compiler_label
from fabci.context.context import Context
from fabci.context.recorder import Reported, open_suite
from fabci.execution.files import file_name
from fabci.execution.machine.cpus import usable_cpus
from fabci.logs.build_log import first_error
from fabci.model.commands import Command
from fabci.model.errors import (
    EXIT_FAILED,
    InfrastructureError,
    Interrupted,
    MissingPart,
    UsageError,
)
from fabci.model.results import BUILD, Case, Outcome
from fabci.model.text import excerpt
from fabci.results.verdict import judge


@dataclass(frozen=True)
class BuildResult:
    """An installation of a project, which fabci built or the user named."""

    prefix: Path
    properties: Mapping[str, str]
    """What reports say about the build. It is empty for a prefix that fabci did not build."""
    entry: CacheEntry | None = None
    configuration: BuildConfiguration | None = None
    by_platform: Mapping[str, Path] = field(default_factory=dict)
    """For each platform among the run's hosts, the prefix that is used in place of this one."""


def build_at(context: Context, prefix: Path) -> BuildResult:
    """Describe a prefix that the user names. If it is in the cache, keep it from being pruned."""
    cache = Cache(Path(context.settings.cache))
    if prefix.parent.parent == cache.root / BUILDS and not context.dry_run:
        cache.use(context, prefix.parent)
    return read_build(prefix)


def read_build(prefix: Path) -> BuildResult:
    """Describe a prefix, with the properties from its manifest if fabci built it."""
    entry = CacheEntry(prefix.parent)
    manifest = entry.manifest() if entry.prefix == prefix else None
    return BuildResult(prefix, manifest.properties, entry) if manifest else BuildResult(prefix, {})


def build_project(
    context: Context,
    project: str,
    build_host: BuildHost | None = None,
    given: Mapping[str, BuildResult] | None = None,
    *,
    known_as: str = "",
) -> BuildResult:
    """Build `project` and what it needs, unless the cache has them or they are `given`.

    A failed build is recorded in the report and raises Reported. `known_as` keeps it apart there
    from another version of the project that the task builds too.
    """
    build_host = build_host or local_build_host(context)
    settings, recipe = context.settings, context.settings.recipes[project]
    label, properties = _identify(context, project, build_host)
    name, mode = f"build({label}{known_as and f' {known_as}'})", properties["mode"]
    if recipe.system == "autotools" and (bad := re.search(r"[^\w/.+@,=-]", settings.cache)):
        raise UsageError(
            f"autotools cannot build below {settings.cache}, which contains {bad[0]!r}. "
            "Set FABCI_CACHE to a plainer path"
        )
    try:
        configuration = _configure(context, project, mode, build_host, given or {})
        source = find_source(context, project)
    except (InfrastructureError, Interrupted, OSError):
        if context.dry_run:
            raise
        with open_suite(context, name, properties, kind=BUILD):
            raise

    cache, entry = Cache(Path(settings.cache)), _entry(context, label, configuration, source)
    # A task may ask for the same build several times.
    is_clean = settings.build.clean and project == settings.project
    is_clean = is_clean and all(suite.name != name for suite in context.report.suites)
    if is_clean and entry.path.exists() and not context.dry_run:
        if entry.manifest() and not cache.remove(entry.path):
            entry.mark_replaced()
        entry = _entry(context, label, configuration, source)
    properties |= {
        "source": source.description,
        **source.properties,
        "build_key": entry.path.name.rpartition("-")[2],
        "compiler_version": configuration.toolchain.version,
        "platform": build_host.facts.platform,
        "prefix": str(entry.prefix),
    }
    if context.dry_run:
        steps = configuration.steps(entry, build_host.jobs, ccache=build_host.uses_ccache)
        _show(context, name, entry, source, steps)
        return BuildResult(entry.prefix, properties, entry, configuration)

    def with_findings() -> dict[str, str]:
        providers = configuration.providers
        found = providers.not_understood(entry.source) if providers else ()
        return say_not_understood(context, found, properties)

    with cache.lock_for_writing(context, entry.path, name) as lock:
        if entry.is_usable():
            properties = with_findings()
            _record_reuse(context, name, properties)
        else:
            with open_suite(context, name, properties, kind=BUILD) as recorder:
                runner = BuildRunner(context, recorder, entry, lock.fd, build_host)
                case = recorder.add(runner.build(source, configuration, properties, clean=is_clean))
                properties = with_findings()
                recorder.suite.properties |= context.supervisor.secrets.mask_all(properties)
            if case.outcome is not Outcome.PASSED:
                raise Reported(f"not run: {name} failed", EXIT_FAILED)
    return BuildResult(entry.prefix, properties, entry, configuration)


def locate_project(context: Context, project: str, needs: Mapping[str, BuildResult]) -> BuildResult:
    """Work out where `project` is or would be built, without building. This fetches its source."""
    build_host = local_build_host(context)
    label, properties = _identify(context, project, build_host)
    configuration = _configure(context, project, properties["mode"], build_host, needs)
    entry = _entry(context, label, configuration, find_source(context, project))
    return BuildResult(entry.prefix, properties, entry, configuration)


def build_deferred(
    context: Context, build: BuildResult, directory: str, arguments: Sequence[str] = ()
) -> None:
    """Make a directory that the recipe deferred, unless that is done. A failure raises Reported."""
    entry, configuration, options = build.entry, build.configuration, context.settings.build
    recipe = context.settings.recipes.get(build.properties.get("project", ""))
    if not entry or not recipe or directory not in recipe.deferred:
        return
    if (platform := build.properties.get("platform")) != context.hosts.local.facts.platform:
        raise MissingPart(f"{directory} is made on demand, which cannot be done for {platform}")
    done = entry.path / f"made-{file_name(directory)}"
    name = f"build({label_of(entry.path)} {directory})"
    if context.dry_run:
        jobs = options.jobs or len(usable_cpus())
        env = configuration.environment(entry, jobs, ccache=options.ccache) if configuration else {}
        _show_steps(context, deferred_steps(entry.tree / directory, jobs, arguments, env))
        return
    # Under a lock of its own, so that tests of the rest of the build need not wait for it.
    with Cache(Path(context.settings.cache)).lock_for_writing(
        context, entry.path, name, done.name
    ) as lock:
        if done.exists():
            return
        with open_suite(context, name, build.properties, kind=BUILD) as recorder:
            runner = BuildRunner(context, recorder, entry, lock.fd, local_build_host(context))
            case = recorder.add(runner.make_deferred(configuration, directory, arguments))
        if case.outcome is not Outcome.PASSED:
            raise Reported(f"not run: {name} failed", EXIT_FAILED)
        done.touch()


def _identify(context: Context, project: str, build_host: BuildHost) -> tuple[str, dict[str, str]]:
    """Return a build's label, and the properties that the label is made of."""
    settings, recipe = context.settings, context.settings.recipes[project]
    mode = settings.mode if settings.mode in INSTRUMENTED else base_mode(recipe, settings.mode)
    compiler = compiler_label(settings.compiler)
    properties = {"project": project, "compiler": compiler, "mode": mode}
    return f"{project}-{compiler}-{mode}{build_host.label}", properties


def _entry(
    context: Context, label: str, configuration: BuildConfiguration, source: Source
) -> CacheEntry:
    """Return the entry for a build, whether it exists or not.

    Only configure can tell which development packages a build depends on. So one key may have
    several entries, which are numbered, and the first that fits this machine is taken.
    """
    digests = (f"{source.digest}{number or ''}" for number in itertools.count())
    names = (f"{file_name(label)}-{configuration.key(digest)}" for digest in digests)
    entries = (CacheEntry(Path(context.settings.cache, BUILDS, name)) for name in names)
    return next(
        one for one in entries if not (one.is_replaced() or packages_have_changed(one.path))
    )


def label_of(entry_path: Path) -> str:
    """Return the name of a build's directory in the cache, without its key."""
    return entry_path.name.rpartition("-")[0]


def _configure(
    context: Context,
    project: str,
    mode: str,
    build_host: BuildHost,
    given: Mapping[str, BuildResult],
) -> BuildConfiguration:
    def prefix_of(need: str) -> Path:
        build = given.get(need) or build_project(context, need, build_host, given)
        return build.by_platform.get(build_host.facts.platform, build.prefix)

    settings, recipe = context.settings, context.settings.recipes[project]
    is_main_project = project == settings.project
    flags = settings.build.configure_flags if is_main_project else []
    flags = [*flags, *(device_flags(settings.fabtests, flags) if recipe.providers else [])]
    return BuildConfiguration(
        recipe=recipe,
        mode=mode,
        flags=flags,
        env=settings.build.env if is_main_project else {},
        providers=choose_providers(settings, mode, flags) if recipe.providers else None,
        toolchain=build_host.toolchain(),
        needs={need: prefix_of(need) for need in recipe.needs},
        hardware=settings.hardware,
    )


def _show(
    context: Context, name: str, entry: CacheEntry, source: Source, steps: Iterator[BuildStep]
) -> None:
    if entry.is_usable():
        context.console.say(f"# {name} is in the cache. It was built like this:")
    context.console.say(f"# {name}: copy {source.description} to {entry.source}")
    _show_steps(context, steps)


def _show_steps(context: Context, steps: Iterator[BuildStep]) -> None:
    for step in steps:
        context.console.say(f"cd {shlex.quote(str(step.command.cwd))} && {step.command}")


def _record_reuse(context: Context, name: str, properties: dict[str, str]) -> None:
    """Record a cache hit, unless the report still has the case and the logs of the real build."""
    for suite in context.report.out.read().suites:
        same = suite.name == name and properties.items() <= suite.properties.items()
        if same and judge([suite]).exit_code == 0:
            context.console.note(f"== {name}: {properties['source']}, from the cache")
            if suite not in context.report.suites:
                context.report.suites.append(suite)
            return
    with open_suite(context, name, properties, kind=BUILD) as recorder:
        context.console.note(f"   {properties['source']}, from the cache")
        recorder.add(Case("build", Outcome.PASSED, "from the cache", time.time()))


def make_programs(
    context: Context, build: BuildResult, programs: Iterable[str], logs: Path
) -> dict[str, str]:
    """Make those of the programs, given as paths below the build tree, that are missing.

    This is for suites that are too large to compile up front. It returns the error of each program
    that does not compile, and makes the others all the same.
    """
    entry, configuration, options = build.entry, build.configuration, context.settings.build
    if not entry or not configuration:
        raise UsageError(f"cannot make programs in {build.prefix}, which this run did not build")
    if not configuration.toolchain.is_local:
        raise MissingPart("programs are made on demand, which a host cannot do. Give --home")
    tree, jobs = configuration.tree(entry), options.jobs or len(usable_cpus())
    env = configuration.environment(entry, jobs, ccache=options.ccache)
    wanted = _missing(tree, programs)
    if context.dry_run:
        for directory, names in wanted.items():
            command = Command(["make", "-k", f"-j{jobs}", *names], env)
            context.console.say(f"cd {tree / directory} && {command}")
    if context.dry_run or not wanted:
        return {}

    logs.mkdir(parents=True, exist_ok=True)
    errors = {}
    cache = Cache(Path(context.settings.cache))
    with cache.lock_for_writing(
        context, entry.path, f"the programs of {entry.path.name}", "programs"
    ) as lock:
        deadline = time.monotonic() + options.timeout

        def make(directory: PurePosixPath, names: list[str], label: PurePosixPath) -> Path:
            log = logs / f"make-{file_name(str(label))}.log"
            command = Command(["make", "-k", f"-j{jobs}", *names], env, tree / directory)
            with context.console.running(f"make {label}"):
                left = deadline - time.monotonic()
                ended = context.supervisor.run(command, log, left, keep_fds=[lock.fd])
            if ended.stopped:
                raise InfrastructureError(f"make {label} timed out after {options.timeout:g} s")
            if ended.status and "No space left on device" in excerpt(log):
                raise InfrastructureError(f"make {label} ran out of disk space in {tree}")
            return log

        for directory, names in wanted.items():
            make(directory, names, directory)
            for name in names:
                if not os.access(tree / directory / name, os.X_OK):
                    # Make it again on its own, since the shared log mixes all errors.
                    log = make(directory, [name], directory / name)
                    if not os.access(tree / directory / name, os.X_OK):
                        error = first_error(log)
                        errors[str(directory / name)] = error.line if error else excerpt(log)
    return errors


def _missing(tree: Path, programs: Iterable[str]) -> dict[PurePosixPath, list[str]]:
    """Group the programs that are still to be made by their directory.

    The linker makes a file executable last, so an executable file is complete.
    """
    missing: dict[PurePosixPath, list[str]] = {}
    for program in map(PurePosixPath, dict.fromkeys(programs)):
        if not os.access(tree / program, os.X_OK):
            missing.setdefault(program.parent, []).append(program.name)
    return missing
