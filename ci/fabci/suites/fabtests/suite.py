"""Runs fabtests against a build or a prefix."""

import dataclasses
import functools
from pathlib import Path

from fabci.builds import device_memory
from fabci.config.providers import Provider
from fabci.config.references import selected_provider
from fabci.config.suites import Fabtests
from fabci.context.context import Context
from fabci.context.recorder import Recorder
from fabci.execution.files import short_digest
from fabci.model.errors import UsageError, nearest, unknown
from fabci.model.results import WHOLE_SUITE
from fabci.model.values import exactly
from fabci.suites import library_under_test
from fabci.suites.fabtests import pytest_command
from fabci.suites.fabtests.addressing import (
    implied_options,
    warn_of_hidden_servers,
    with_fabric_addresses,
)
from fabci.suites.fabtests.commands import MULTINODE_RANKS, SHARED_MEMORY, SINGLE_SETS
from fabci.suites.fabtests.installation import KNOWN_SETS, NEGATIVE, FabtestsInstallation
from fabci.suites.fabtests.selection import (
    require_a_pass,
    select_tests,
    user_excludes,
)
from fabci.suites.naming import build_choices, name_suite, network_choices
from fabci.suites.plan import (
    SuitePlan,
    run_plan,
)
from fabci.suites.shards import Shard


def run_fabtests(context: Context, variant: str | None, *, skip_if_missing: bool) -> None:
    """Run fabtests with the runner that the settings choose.

    `variant` distinguishes this run in the report. With `skip_if_missing`, a missing device or
    compiler makes the task a skip.
    """
    settings, options = context.settings, context.settings.fabtests
    provider = selected_provider(settings)
    # `options` stays as the user gave it, so that what fabci fills in is in no suite's name.
    context = context.with_settings(fabtests=implied_options(options, provider))
    _check_usage(context, provider)
    if not skip_if_missing:  # otherwise the lack of the device itself comes first, as a skip
        device_memory.check_before_building(settings)
    cell, shard = library_under_test.cell_of(settings, provider), Shard.of(settings)
    parts = [*library_under_test.name_parts_of_cell(settings, cell), *_variant(options, variant)]
    program = [_non_default_options(options), build_choices(settings), *network_choices(settings)]
    with context.hosts.only_first(_hosts_for_sets(options, provider)):
        name = name_suite(context, "fabtests", [*parts, *context.hosts.name_parts], program, shard)
    suite_name = name.text
    try:
        with library_under_test.recording_failure(
            context, suite_name, cell | name.properties, may_skip=skip_if_missing
        ):
            device = [] if options.memory == "host" else [options.device]
            library_under_test.require_devices(context, [provider.core, *device])
            hosts_used = _hosts_for_sets(options, provider)
            with context.hosts.only_first(hosts_used):
                addressed = with_fabric_addresses(context, provider, has_pairs=hosts_used > 1)
                if hosts_used > 1 and options.runner == "native":
                    warn_of_hidden_servers(context, provider)
            context = context.with_settings(fabtests=addressed)
            if options.runner == "pytest" and not context.dry_run:
                pytest_command.require_packages(options)
            build = library_under_test.libfabric(context)
            device_memory.check_prefix(options, build.prefix)
            if options.complex_config and not context.dry_run:
                context.hosts.provide(Path(options.complex_config))
    except library_under_test.CannotRun:
        return

    installation = FabtestsInstallation(build.prefix)
    if context.dry_run and not options.prefix and not installation.script.exists():
        context.console.say(
            f"# {suite_name}: its tests are known once {installation.script} is built"
        )
        return
    properties = library_under_test.suite_properties(build, cell) | name.properties
    if named := "-".join(_variant(options, variant)):
        properties["variant"] = named
    properties |= {"matching": options.filter} if options.filter else {}
    left_out = [*options.exclude, *options.exclude_files, *[NEGATIVE] * (not options.negative)]
    properties |= {"excluding": " ".join(left_out)} if left_out else {}
    plan = SuitePlan(
        suite_name,
        properties=properties,
        jobs=options.jobs,
        reproduce=functools.partial(_reproduce, context, shard),
        set_up=lambda recorder: library_under_test.check_provider(
            context, recorder, build, provider, addressed.env
        ),
    )
    with_tests = _with_pytest_suite if options.runner == "pytest" else _with_listed_tests
    run_plan(context, with_tests(context, plan, installation, shard))


def _with_listed_tests(
    context: Context, plan: SuitePlan, installation: FabtestsInstallation, shard: Shard
) -> SuitePlan:
    """Add the tests of runfabtests.sh's lists to a plan, for fabci or that script to run."""
    settings, provider = context.settings, selected_provider(context.settings)
    selection = select_tests(installation, provider, settings, shard, context.hosts.names)
    plan = dataclasses.replace(
        plan,
        items=[*selection.skipped, *selection.tests],
        shard_properties=shard.properties,
        require_pass=lambda recorder: require_a_pass(context, recorder, selection.of_all_workers),
    )
    if settings.fabtests.runner != "upstream":
        return plan
    from fabci.suites.fabtests.upstream import UpstreamRunner  # imports every log reader

    def execute(recorder: Recorder) -> None:
        due = [test for test in selection.tests if recorder.wants(test.name)]
        runner = UpstreamRunner(dataclasses.replace(selection, tests=due))
        runner.run(context, recorder, functools.partial(_reproduce, context, shard))

    return dataclasses.replace(
        plan, preview=lambda _: UpstreamRunner(selection).preview(), execute=execute
    )


def _with_pytest_suite(
    context: Context, plan: SuitePlan, installation: FabtestsInstallation, shard: Shard
) -> SuitePlan:
    """Make a plan run runfabtests.py, whose tests are known only once pytest has collected them."""
    from fabci.suites.fabtests.pytest_runner import PytestRunner  # imports every log reader

    provider = selected_provider(context.settings)
    runner = PytestRunner(context, installation, provider, shard)

    def execute(recorder: Recorder) -> None:
        with context.hosts.only_first(_hosts_for_sets(context.settings.fabtests, provider)):
            runner.run(recorder, functools.partial(_reproduce, context, shard))

    return dataclasses.replace(
        plan,
        uses_all_hosts=True,
        preview=lambda _: runner.preview(),
        execute=execute,
        require_pass=lambda recorder: require_a_pass(context, recorder, runner.of_all_workers),
    )


def _hosts_for_sets(options: Fabtests, provider: Provider) -> int:
    """Return how many hosts the test sets use. A filter must not change the suite's name."""
    if provider.core in SHARED_MEMORY or set(options.suite) <= set(SINGLE_SETS):
        return 1
    has_ranks = options.runner == "native" and not {"all", "multinode"}.isdisjoint(options.suite)
    return MULTINODE_RANKS if has_ranks else 2


def _check_usage(context: Context, provider: Provider) -> None:
    """Raise for mistakes in the settings that can be found before the build."""
    options = context.settings.fabtests
    user_excludes(options)
    if options.runner == "upstream":
        from fabci.suites.fabtests.upstream import check_usage

        check_usage(context)
    if options.runner == "pytest":
        pytest_command.check_usage(context.settings, provider)
    for name in options.suite:  # a newer fabtests may have sets that are not listed here
        if name not in KNOWN_SETS and nearest(name, KNOWN_SETS, cutoff=0.8):
            raise UsageError(unknown("test set", name, KNOWN_SETS))
    if options.complex_config and not Path(options.complex_config).is_file():
        raise UsageError(f"the ubertest configuration {options.complex_config} does not exist")
    library_under_test.check_usage(context, provider)


def _variant(options: Fabtests, given: str | None) -> list[str]:
    """Return the parts of the suite's name that keep this run apart from a default one."""
    sets = [] if options.suite == ["quick"] else ["+".join(options.suite)]
    return [*([given] if given else _non_default_options(options)), *sets]


def _non_default_options(options: Fabtests) -> list[str]:
    parts: list[str] = [] if options.memory == "host" else [options.device, options.memory]
    parts += [] if options.runner == "native" else [options.runner]
    parts += [word for word in ("oob", "strict") if getattr(options, word)]
    parts += [f"{name}={value}" for name, value in sorted(options.env.items())]
    rest = [options.server_interface, options.client_interface, options.complex_config]
    if any(rest := [*rest, *options.server_args, "", *options.client_args]):
        parts.append(short_digest(str(rest)))
    return parts


def _reproduce(context: Context, shard: Shard, name: str | None) -> str:
    if name is None or name.startswith(WHOLE_SUITE):
        return context.reproduce()
    return context.reproduce(filter=exactly(name), **shard.flags_for_all)
