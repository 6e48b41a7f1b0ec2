"""Runs fabtests against a build or a prefix."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from fabci.builds.builder import Build
from fabci.config.providers import Provider
from fabci.config.references import selected_provider
from fabci.config.settings import Fabtests
from fabci.context.context import Context
from fabci.context.recorder import open_suite
from fabci.execution.files import short_digest
from fabci.model.errors import UsageError, nearest, unknown
from fabci.model.results import WHOLE_SUITE
from fabci.model.values import exactly
from fabci.suites import library_under_test
from fabci.suites.fabtests import pytest_command
from fabci.suites.fabtests.commands import MULTINODE_RANKS, SHARED_MEMORY, SINGLE_SETS
from fabci.suites.fabtests.installation import NEGATIVE, USUAL_SETS, FabtestsInstallation
from fabci.suites.fabtests.selection import (
    FabtestsSelection,
    own_excludes,
    require_a_pass,
    select_tests,
)
from fabci.suites.naming import build_choices, name_suite
from fabci.suites.plan import hosts_needed, preview
from fabci.suites.shards import Shard

if TYPE_CHECKING:
    from fabci.suites.fabtests.upstream import UpstreamRunner


def run_fabtests(context: Context, variant: str | None, *, skip_if_missing: bool) -> None:
    settings, options = context.settings, context.settings.fabtests
    provider = selected_provider(settings)
    _check_usage(context, provider)
    cell, shard = library_under_test.cell_of(settings, provider), Shard.of(settings)
    parts = [*library_under_test.cell_parts(settings, cell), *_variant(options, variant)]
    program = [_differences(options), build_choices(settings)]
    with context.hosts.only_first(_hosts_for_sets(options, provider)):
        name = name_suite(context, "fabtests", [*parts, *context.hosts.name_parts], program, shard)
    suite_name = name.text
    try:
        with library_under_test.preparing(
            context, suite_name, cell | name.properties, may_skip=skip_if_missing
        ):
            device = [] if options.memory == "host" else [options.device]
            library_under_test.require_devices(context, [provider.core, *device])
            if options.runner == "pytest" and not context.dry_run:
                pytest_command.require_packages(options)
            build = library_under_test.libfabric(context)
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
    properties = library_under_test.properties_of(build, cell) | name.properties
    if named := "-".join(_variant(options, variant)):
        properties["variant"] = named
    properties |= {"matching": options.filter} if options.filter else {}
    left_out = [*options.exclude, *options.exclude_files, *[NEGATIVE] * (not options.negative)]
    properties |= {"excluding": " ".join(left_out)} if left_out else {}
    if options.runner == "pytest":
        _run_pytest(context, suite_name, properties, build, shard)
        return
    selection = select_tests(installation, provider, settings, shard, context.hosts.names)
    script = _script(selection) if options.runner == "upstream" else None
    if context.dry_run:
        for skip in selection.skipped:
            context.console.say(preview(skip))
        for test in selection.tests:
            context.console.say(f"# {test.name}" if script else preview(test, context.hosts.names))
        if script and selection.tests:
            context.console.say(
                str(script.command(Path("EXCLUDES"), selection.builder.complex_config))
            )
        return

    with open_suite(
        context, suite_name, properties, len(selection.tests) + len(selection.skipped)
    ) as recorder:
        recorder.plan(
            [t.name for t in selection.tests] + [t.name for t in selection.skipped],
            shard.properties,
        )
        library_under_test.check_provider(context, recorder, build, provider, options.env)
        for skip in selection.skipped:
            recorder.add(skip.case())
        if script:
            due = [test for test in selection.tests if recorder.wants(test.name)]
            script = _script(dataclasses.replace(selection, tests=due))
            script.run(context, recorder, lambda name: _reproduce(context, shard, name))
        else:
            with context.hosts.only_first(hosts_needed(selection.tests)):
                recorder.run_tests(
                    selection.tests, lambda t: _reproduce(context, shard, t.name), options.jobs
                )
        require_a_pass(context, recorder, selection.of_all_workers)


def _hosts_for_sets(options: Fabtests, provider: Provider) -> int:
    """Return how many hosts the test sets use. A filter must not change the suite's name."""
    if provider.core in SHARED_MEMORY or set(options.suite) <= set(SINGLE_SETS):
        return 1
    has_ranks = options.runner == "native" and not {"all", "multinode"}.isdisjoint(options.suite)
    return MULTINODE_RANKS if has_ranks else 2


def _run_pytest(
    context: Context, name: str, properties: Mapping[str, str], build: Build, shard: Shard
) -> None:
    from fabci.suites.fabtests.pytest_runner import PytestRunner  # brings in every log reader

    provider = selected_provider(context.settings)
    tests = PytestRunner(context, FabtestsInstallation(build.prefix), provider, shard)
    if context.dry_run:
        tests.preview()
        return
    with open_suite(context, name, properties) as recorder:
        library_under_test.check_provider(
            context, recorder, build, provider, context.settings.fabtests.env
        )
        with context.hosts.only_first(_hosts_for_sets(context.settings.fabtests, provider)):
            tests.play(recorder, lambda test: _reproduce(context, shard, test))
        require_a_pass(context, recorder, tests.of_all_workers)


def _script(selection: FabtestsSelection) -> "UpstreamRunner":
    from fabci.suites.fabtests.upstream import UpstreamRunner  # brings in every log reader

    return UpstreamRunner(selection)


def _check_usage(context: Context, provider: Provider) -> None:
    """What can be refused before the build."""
    options = context.settings.fabtests
    own_excludes(options)
    if options.runner == "upstream":
        from fabci.suites.fabtests.upstream import check_usage

        check_usage(context)
    if options.runner == "pytest":
        pytest_command.check_usage(context.settings, provider)
    for name in options.suite:  # a newer fabtests may have sets that are not listed here
        if name not in USUAL_SETS and nearest(name, USUAL_SETS, cutoff=0.8):
            raise UsageError(unknown("test set", name, USUAL_SETS))
    if options.complex_config and not Path(options.complex_config).is_file():
        raise UsageError(f"the ubertest configuration {options.complex_config} does not exist")
    library_under_test.check_usage(context, provider)


def _variant(options: Fabtests, given: str | None) -> list[str]:
    sets = [] if options.suite == ["quick"] else ["+".join(options.suite)]
    return [*([given] if given else _differences(options)), *sets]


def _differences(options: Fabtests) -> list[str]:
    parts: list[str] = [] if options.memory == "host" else [options.device, options.memory]
    parts += [] if options.runner == "native" else [options.runner]
    parts += [word for word in ("oob", "strict") if getattr(options, word)]
    parts += [f"{name}={value}" for name, value in sorted(options.env.items())]
    rest = [options.server_interface, options.client_interface, options.complex_config]
    if any(rest := [*rest, *options.server_args, "", *options.client_args]):
        parts.append(short_digest(str(rest)))
    return parts


def _reproduce(context: Context, shard: Shard, name: str) -> str:
    if name.startswith(WHOLE_SUITE):
        return context.reproduce()
    return context.reproduce(filter=exactly(name), **shard.flags_for_all)
