"""Runs fabtests against a build or a prefix."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

from fabci.builds import device_memory
from fabci.builds.fabtests_only import require_library
from fabci.builds.not_understood import say_not_understood
from fabci.builds.other_versions import prefix_named_by
from fabci.config.providers import Provider
from fabci.config.references import selected_provider
from fabci.config.suites import Fabtests
from fabci.context.context import Context
from fabci.context.recorder import Recorder
from fabci.execution.files import short_digest
from fabci.model.commands import Test
from fabci.model.errors import MissingInput, UsageError, nearest, unknown
from fabci.model.results import WHOLE_SUITE
from fabci.model.values import exactly
from fabci.suites import library_under_test
from fabci.suites.fabtests import pytest_command
from fabci.suites.fabtests.addressing import (
    implied_options,
    warn_of_hidden_servers,
    with_fabric_addresses,
)
from fabci.suites.fabtests.commands import MULTINODE_RANKS, SHARED_MEMORY, FabtestsTestBuilder
from fabci.suites.fabtests.installation import FabtestsInstallation
from fabci.suites.fabtests.libraries import (
    CLIENT_SIDE,
    SERVER_SIDE,
    Combination,
    Libraries,
    OtherSide,
    only_planned,
    prove_library,
)
from fabci.suites.fabtests.lists import KNOWN_SETS, NEGATIVE, SINGLE_SETS
from fabci.suites.fabtests.selection import (
    check_user_excludes,
    require_a_pass,
    select_tests,
    user_excludes,
)
from fabci.suites.naming import SuiteName, build_choices, name_suite, network_choices
from fabci.suites.plan import SuitePlan, run_plan, runnable_tests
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
    libraries, versions = Libraries(context), dict.fromkeys(options.against)
    sides: list[OtherSide | None] = [
        OtherSide(one, role) for one in versions for role in (CLIENT_SIDE, SERVER_SIDE)
    ]
    with contextlib.suppress(library_under_test.CannotRun):
        for other_side in sides or [None]:
            suite = _Suite(options, provider, _variant(options, variant, other_side), other_side)
            _run_suite(context, suite, libraries, skip_if_missing=skip_if_missing)


@dataclasses.dataclass(frozen=True)
class _Suite:
    """One suite of the task. There are two for each version in --against, and otherwise one."""

    options: Fabtests
    """As the user gave them."""
    provider: Provider
    variant: Sequence[str]
    other_side: OtherSide | None

    def name(self, context: Context, cell: Mapping[str, str]) -> SuiteName:
        settings, options = context.settings, self.options
        parts = [*library_under_test.name_parts_of_cell(settings, cell), *self.variant]
        program = [
            _non_default_options(options),
            build_choices(settings),
            *network_choices(settings),
            *filter(None, [options.libfabric]),
        ]
        with context.hosts.only_first(_hosts_for_sets(options, self.provider)):
            parts += context.hosts.name_parts
            return name_suite(context, "fabtests", parts, program, Shard.of(settings))

    @property
    def properties(self) -> dict[str, str]:
        options = self.options
        left_out = [*options.exclude, *options.exclude_files, *[NEGATIVE] * (not options.negative)]
        given = {
            "variant": "-".join(self.variant),
            "matching": options.filter,
            "excluding": " ".join(left_out),
            "against": self.other_side and self.other_side.version,
        }
        return {name: value for name, value in given.items() if value}

    def reproduce(self, context: Context, shard: Shard, test: str | None) -> str:
        against = {"against": [self.other_side.version]} if self.other_side else {}
        if test is None or test.startswith(WHOLE_SUITE):
            return context.reproduce(**against)
        return context.reproduce(filter=exactly(test), **shard.flags_for_all, **against)


def _run_suite(
    context: Context, suite: _Suite, libraries: Libraries, *, skip_if_missing: bool
) -> None:
    options, provider, shard = suite.options, suite.provider, Shard.of(context.settings)
    cell = library_under_test.cell_of(context.settings, provider)
    name = suite.name(context, cell)
    with library_under_test.recording_failure(
        context, name.text, cell | name.properties, may_skip=skip_if_missing
    ):
        context = _with_addresses(context, provider)
        if options.runner == "pytest" and not context.dry_run:
            pytest_command.require_packages()
        used = libraries.combination(suite.other_side)
        installation = used.installation(used.server)
        for prefix in dict.fromkeys(one.prefix for one in used.builds):
            device_memory.check_prefix(options, prefix)
        configs = installation.configs_not_installed(provider)
        configs += [Path(options.complex_config)] if options.complex_config else []
        for config in [] if context.dry_run else configs:
            context.hosts.provide(config)

    if planned := only_planned(used.builds):
        context.console.say(f"# {name.text}: its tests are known once {planned[0]} is built")
        return
    check_user_excludes(context, installation)
    properties = library_under_test.suite_properties(used.build, cell) | used.properties
    properties |= name.properties | suite.properties
    plan = SuitePlan(
        name.text,
        properties=say_not_understood(context, installation.not_understood(provider), properties),
        jobs=options.jobs,
        reproduce=functools.partial(suite.reproduce, context, shard),
    )
    if options.runner == "pytest":
        plan = _with_pytest_suite(context, plan, installation, shard)
    else:
        of_clients = used.installation(used.client) if suite.other_side else None
        plan = _with_listed_tests(context, plan, installation, of_clients, shard)
    set_up = functools.partial(_check_libraries, context, used, runnable_tests(plan.items))
    run_plan(context, dataclasses.replace(plan, set_up=set_up))


def _with_addresses(context: Context, provider: Provider) -> Context:
    """Check the hosts' devices, and return a context that has the addresses on the fabric."""
    options = context.settings.fabtests
    device = [] if options.memory == "host" else [options.device]
    library_under_test.require_devices(context, [provider.core, *device])
    hosts_used = _hosts_for_sets(options, provider)
    with context.hosts.only_first(hosts_used):
        addressed = with_fabric_addresses(context, provider, has_pairs=hosts_used > 1)
        if hosts_used > 1 and options.runner == "native":
            warn_of_hidden_servers(context, provider)
    return context.with_settings(fabtests=addressed)


def _check_libraries(
    context: Context, used: Combination, tests: Sequence[Test], recorder: Recorder
) -> None:
    """Raise unless each side's programs load its libfabric, and that offers the provider."""
    options, provider = context.settings.fabtests, selected_provider(context.settings)
    sides = {SERVER_SIDE: used.server}
    sides |= {CLIENT_SIDE: used.client} if used.client.prefix != used.server.prefix else {}
    for role, build in sides.items():
        if used.is_mixed or options.libfabric:
            installation, library = used.installation(build), require_library(build.prefix)
            env = FabtestsTestBuilder(installation, provider, options, None).env()
            programs = installation.programs(test.name for test in tests)
            with context.hosts.only_first(_hosts_for_sets(options, provider)):
                for host in dict.fromkeys(context.hosts):
                    prove_library(host, programs, library, env, recorder.logs / f"ldd-{role}")
            who = f"the {role}s" if len(sides) > 1 else "the tests"
            context.console.note(f"   {who} load {library}")
        library_under_test.check_provider(context, recorder, build, provider, options.env)


def _with_listed_tests(
    context: Context,
    plan: SuitePlan,
    installation: FabtestsInstallation,
    of_clients: FabtestsInstallation | None,
    shard: Shard,
) -> SuitePlan:
    """Add the tests of runfabtests.sh's lists to a plan, for fabci or that script to run."""
    settings, provider = context.settings, selected_provider(context.settings)
    selection = select_tests(
        installation, provider, settings, shard, context.hosts.names, of_clients
    )
    plan = dataclasses.replace(
        plan,
        properties=say_not_understood(context, selection.not_understood, plan.properties),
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
        assert plan.reproduce
        runner.run(context, recorder, plan.reproduce)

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
        assert plan.reproduce
        with context.hosts.only_first(_hosts_for_sets(context.settings.fabtests, provider)):
            runner.run(recorder, plan.reproduce)

    return dataclasses.replace(
        plan,
        properties=say_not_understood(context, runner.tree.not_understood(), plan.properties),
        uses_all_hosts=True,
        wraps_itself=True,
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
    if options.runner_args and options.runner == "native":
        raise UsageError("--runner-args is for upstream's scripts: add --runner upstream or pytest")
    _check_other_libraries(context)
    for name in options.suite:  # a newer fabtests may have sets that are not listed here
        if name not in KNOWN_SETS and nearest(name, KNOWN_SETS, cutoff=0.8):
            raise UsageError(unknown("test set", name, KNOWN_SETS))
    if options.complex_config and not Path(options.complex_config).is_file():
        raise UsageError(f"the ubertest configuration {options.complex_config} does not exist")
    library_under_test.check_usage(context, provider)


def _check_other_libraries(context: Context) -> None:
    options = context.settings.fabtests
    if options.against and options.runner != "native":
        raise UsageError(
            "upstream's scripts give both sides of a test one environment, so --against needs "
            "--runner native"
        )
    if options.against and set(options.suite) <= set(SINGLE_SETS):
        raise UsageError("--against needs tests that have a server and a client: change --suite")
    prefixes = [Path(options.libfabric)] if options.libfabric else []
    for prefix in [*prefixes, *filter(None, map(prefix_named_by, options.against))]:
        if prefix.is_dir():
            require_library(prefix)
        elif not context.hosts.names:
            raise MissingInput(f"the prefix {prefix} is not a directory")


def _variant(options: Fabtests, given: str | None, other_side: OtherSide | None) -> list[str]:
    """Return the parts of the suite's name that keep this run apart from a default one."""
    sets = [] if options.suite == ["quick"] else ["+".join(options.suite)]
    library = ["with", Path(options.libfabric).name] if options.libfabric else []
    other = other_side.name_parts if other_side else []
    return [*library, *([given] if given else _non_default_options(options)), *sets, *other]


def _non_default_options(options: Fabtests) -> list[str]:
    parts: list[str] = [] if options.memory == "host" else [options.device, options.memory]
    parts += [] if options.runner == "native" else [options.runner]
    parts += [word for word in ("oob", "strict") if getattr(options, word)]
    parts += [f"{name}={value}" for name, value in sorted(options.env.items())]
    rest = [options.server_interface, options.client_interface, options.complex_config]
    if any(rest := [*rest, *options.server_args, "", *options.client_args, *options.runner_args]):
        parts.append(short_digest(str(rest)))
    return parts
