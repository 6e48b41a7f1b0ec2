"""The libfabric that a suite tests: whether the hosts can run it, and how it gets there."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fabci.builds.builder import BuildResult, read_build
from fabci.builds.delivery import build_for_hosts, prefix_for_hosts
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
    """A suite did not get to its tests. The report, or a dry run's output, says why."""


def check_usage(context: Context, provider: Provider) -> None:
    """What can be refused before the build."""
    settings, prefix = context.settings, context.settings.fabtests.prefix
    if prefix and not Path(prefix).is_dir() and not context.hosts.names:
        raise MissingInput(f"the prefix {prefix} is not a directory")
    for disabled in [] if prefix else settings.build.disable:
        if configure_name(disabled, settings.extra_providers) in provider.parts:
            raise UsageError(f"cannot test {provider} with a build that disables {disabled}")


def cell_of(settings: Settings, provider: Provider) -> dict[str, str]:
    """The axes of the matrix. A prefix that fabci did not build has only the provider."""
    built = {"compiler": compiler_label(settings.compiler), "mode": settings.mode}
    if prefix := settings.fabtests.prefix:
        built = {k: v for k, v in read_build(Path(prefix)).properties.items() if k in built}
    return {**built, "provider": provider.label}


def cell_parts(settings: Settings, cell: Mapping[str, str]) -> list[str]:
    """For a suite's name, so that runs that test different things do not replace each other."""
    prefix = settings.fabtests.prefix
    named = [Path(prefix).name, short_digest(prefix)] if prefix and "mode" not in cell else []
    return [*named, *cell.values()]


@contextlib.contextmanager
def preparing(
    context: Context,
    name: str,
    cell: Mapping[str, str],
    *,
    may_skip: bool,
    one_of_many: bool = False,
) -> Iterator[None]:
    """What keeps the block from getting a suite ready becomes that suite's case.

    A skip is the whole task's, unless the suite is `one_of_many`.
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
    settings = context.settings
    if prefix := settings.fabtests.prefix:
        return prefix_for_hosts(context, Path(prefix))
    if not context.hosts.names:
        find_toolchain(settings.compiler, settings)
    is_a_fork = settings.recipes[settings.project].providers
    return build_for_hosts(context, settings.project if is_a_fork else "libfabric")


def properties_of(build: BuildResult, cell: Mapping[str, str]) -> dict[str, str]:
    """An installation that fabci did not build can change and keep its path."""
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
    """Without the provider, most tests would be skips and the negative ones would pass."""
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
