"""Gets the libfabric that a suite tests onto the hosts, and checks that they can run it."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fabci.builds.builder import BuildResult, read_build
from fabci.builds.delivery import build_for_hosts, prefix_for_hosts
from fabci.builds.providers import libfabric_project
from fabci.config.providers import Provider, configure_name
from fabci.config.references import compiler_label
from fabci.config.settings import Settings
from fabci.context.context import Context
from fabci.context.recorder import Recorder, Reported, open_suite
from fabci.execution.files import last_change, short_digest
from fabci.execution.machine.devices import missing_device
from fabci.execution.machine.toolchain import find_toolchain
from fabci.execution.machine.view import Machine
from fabci.model.commands import Command
from fabci.model.errors import (
    FabciError,
    HostError,
    Interrupted,
    MissingInput,
    MissingPart,
    UsageError,
)
from fabci.model.results import WHOLE_SUITE, Case, NotRunReason, Outcome
from fabci.model.text import excerpt
from fabci.suites.fabtests.installation import FabtestsInstallation


class CannotRun(Exception):
    """A suite ended before its tests. The report, or a dry run's output, already says why."""


def check_usage(context: Context, provider: Provider) -> None:
    """Raise for mistakes in the settings that can be found before the build."""
    settings, prefix = context.settings, context.settings.fabtests.prefix
    if prefix and not Path(prefix).is_dir() and not context.hosts.names:
        raise MissingInput(f"the prefix {prefix} is not a directory")
    for disabled in [] if prefix else settings.build.disable:
        if configure_name(disabled, settings.extra_providers) in provider.parts:
            raise UsageError(f"cannot test {provider} with a build that disables {disabled}")


def cell_of(settings: Settings, provider: Provider) -> dict[str, str]:
    """Return this run's compiler, mode and provider, which are the axes of the matrix.

    For a prefix that fabci did not build, only the provider is known.
    """
    built = {"compiler": compiler_label(settings.compiler), "mode": settings.mode}
    if prefix := settings.fabtests.prefix:
        built = {k: v for k, v in read_build(Path(prefix)).properties.items() if k in built}
    return {**built, "provider": provider.label}


def name_parts_of_cell(settings: Settings, cell: Mapping[str, str]) -> list[str]:
    """Return the parts of a suite's name that keep different cells and prefixes apart."""
    prefix = settings.fabtests.prefix
    named = [Path(prefix).name, short_digest(prefix)] if prefix and "mode" not in cell else []
    return [*named, *cell.values()]


@contextlib.contextmanager
def recording_failure(
    context: Context,
    name: str,
    cell: Mapping[str, str],
    *,
    may_skip: bool,
    one_of_many: bool = False,
) -> Iterator[None]:
    """Record a failure to get a suite ready as that suite's only case.

    With `may_skip`, a missing device or tool is a skip, and `CannotRun` is raised. The whole task
    then counts as skipped, unless the suite is `one_of_many`.
    """
    try:
        yield
    except (MissingPart, HostError, Reported, Interrupted) as problem:
        if context.dry_run:
            context.console.say(f"# {name} cannot run here: {problem}")
            raise CannotRun from None
        with open_suite(context, name, cell) as recorder:
            if not (isinstance(problem, MissingPart) and may_skip):
                raise
            skip = Case(WHOLE_SUITE, Outcome.SKIPPED, str(problem), time.time())
            skip.not_run = NotRunReason.MISSING_PART
            recorder.add(skip)
            recorder.suite.may_be_empty = one_of_many
        context.report.skipped = None if one_of_many else str(problem)
        raise CannotRun from None


def require_devices(context: Context, names: Sequence[str]) -> None:
    """Raise MissingPart if a host lacks a device. A dry run only warns, and asks no host."""
    if context.dry_run and context.hosts.names:
        return
    for machine in (
        [Machine(host=host) for host in context.hosts.remote] if context.hosts.names else [None]
    ):
        for problem in filter(None, (missing_device(name, machine) for name in names)):
            if not context.dry_run:
                raise MissingPart(problem)
            context.console.warn(problem)


def libfabric(context: Context) -> BuildResult:
    """Return the given prefix, or else a build of libfabric, available on every host."""
    settings = context.settings
    if prefix := settings.fabtests.prefix:
        return prefix_for_hosts(context, Path(prefix))
    if not (context.hosts.names or settings.build.container):
        find_toolchain(settings.compiler, settings)
    return build_for_hosts(context, libfabric_project(settings))


def suite_properties(build: BuildResult, cell: Mapping[str, str]) -> dict[str, str]:
    """Return the properties that say which build a suite tested.

    An installation that fabci did not build can change under the same path, so its time of
    modification is included.
    """
    files = [] if build.entry else [*build.prefix.glob("bin/*"), *build.prefix.glob("lib*/lib*")]
    modified = {"modified": last_change(files)} if files else {}
    return {"prefix": str(build.prefix), **modified, **build.properties, **cell}


def check_provider(
    context: Context,
    recorder: Recorder,
    build: BuildResult,
    provider: Provider,
    env: Mapping[str, str],
) -> None:
    """Raise unless fi_info finds the provider on every host.

    Without the provider, most tests would be skipped and the negative ones would pass.
    """
    fi_info = build.prefix / "bin" / "fi_info"
    if not fi_info.exists():
        return
    command = Command(
        [str(fi_info), "-p", str(provider)], {**FabtestsInstallation(build.prefix).env(), **env}
    )
    for host in dict.fromkeys(context.hosts):
        log = recorder.logs / ".".join(filter(None, ["fi_info", host.name, "log"]))
        ended = host.run(command, log, max(context.settings.fabtests.timeout, 30))
        if ended.status or ended.stopped:
            where = f"on {host.name}" if host.name else "here"
            raise FabciError(
                f"the libfabric in {build.prefix} does not offer {provider} {where}: "
                f"fi_info ended with {ended}\n{excerpt(log)}"
            )
