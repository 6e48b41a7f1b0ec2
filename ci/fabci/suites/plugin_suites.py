"""Runs a suite that a plug-in has defined: gets its builds, and turns its tests into a plan."""

import dataclasses
import functools
import inspect
import logging
import re
import traceback
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.builds.delivery import build_for_hosts
from fabci.config.plugins import options_of
from fabci.config.references import compiler_label
from fabci.context.context import Context
from fabci.context.recorder import open_suite
from fabci.execution.files import short_digest
from fabci.execution.host import Host
from fabci.execution.machine.rdma import RdmaPort, rdma_ports, verbs_port
from fabci.execution.machine.view import Machine
from fabci.model import values
from fabci.model.commands import MESSAGE_SIZE, Command, Expect, Ready, Side, Test
from fabci.model.errors import FabciError, MissingPart, UsageError, explain, unknown
from fabci.suites.api import Pair, Program, Skip, SuiteContext
from fabci.suites.apps import app_side, default_readiness, provide_programs
from fabci.suites.figures import with_figures
from fabci.suites.naming import build_choices, name_suite
from fabci.suites.plan import Item, NotRun, SuitePlan, hosts_needed, run_plan, runnable_tests
from fabci.suites.registry import PluginSuite
from fabci.suites.shards import Shard

_log = logging.getLogger(__name__)
_LINGER = 10.0
"""Seconds for which a server may outlive its client."""
_LONGEST_PART = 40
"""A suite's name holds a digest of its options if they take more characters."""


@dataclass(frozen=True)
class RunChoices:
    """The flags that every plug-in's suite has, and that are no settings."""

    filter: re.Pattern[str] | None
    timeout: float | None
    env: Mapping[str, str]
    jobs: int | None


def run_plugin_suite(context: Context, suite: PluginSuite, choices: RunChoices) -> None:
    settings, shard = context.settings, Shard.of(context.settings)
    options = options_of(settings, suite.name) if suite.options else None
    for recipe in (name for name in suite.needs if name not in settings.recipes):
        raise UsageError(
            f"the suite {suite.name} needs an {unknown('recipe', recipe, settings.recipes)}"
        )
    context.supervisor.secrets.learn(choices.env)
    cell = {
        "compiler": compiler_label(settings.compiler),
        "mode": settings.mode,
        "provider": settings.provider,
    }
    parts = [*(cell.values() if suite.needs else ()), *_name_parts(options, choices.env)]
    program = [
        repr(options),
        sorted(choices.env.items()),
        build_choices(settings) * bool(suite.needs),
    ]
    properties, ports = dict(cell), _PortFinder(context)
    try:
        builds = {recipe: build_for_hosts(context, recipe) for recipe in suite.needs}
        prefixes = {recipe: build.prefix for recipe, build in builds.items()}
        suite_context = SuiteContext(cell, context.hosts.names, prefixes, ports.find)
        items, packages = _items(context, suite, suite_context, options, choices)
    except FabciError as problem:
        # A missing port is an error of the task and not of a suite, so the next run clears it.
        if context.dry_run or isinstance(problem, UsageError) or problem is ports.problem:
            raise
        name = name_suite(context, suite.name, parts, program, shard)
        with open_suite(context, name.text, properties | name.properties):
            raise
    if builds:  # the last recipe is the one under test, and the others are what it needs
        properties = {**builds[suite.needs[-1]].properties, **cell}
    if ports.found:  # without a build, such a suite has no compiler, mode or provider
        properties = (properties if builds else {}) | {"rdma_ports": ",".join(ports.found)}
        program.append(ports.found)  # a pass on one rail must not replace a failure on another
    with context.hosts.only_first(hosts_needed(runnable_tests(items))):
        name = name_suite(context, suite.name, [*parts, *context.hosts.name_parts], program, shard)
        if choices.filter:
            properties["matching"] = choices.filter.pattern
            items = [item for item in items if choices.filter.search(item.name)]
        mine = shard.take(items, lambda item: item.name)
        plan = SuitePlan(
            name.text,
            mine,
            properties | name.properties,
            shard.properties,
            jobs=choices.jobs,
            allow_empty=bool(context.report.allow_empty),
            reproduce=functools.partial(_reproduce, context, shard),
            complete=functools.partial(_with_programs_on_hosts, context, packages),
        )
        run_plan(context, plan)


@dataclass
class _PortFinder:
    """Answers `SuiteContext.rdma_port`."""

    context: Context
    found: list[str] = dataclasses.field(default_factory=list)
    """The names of the ports that the suite was given."""
    problem: FabciError | None = None

    def find(self, index: int, device: str | None, number: int | None) -> RdmaPort | None:
        if self.context.dry_run:
            return None
        try:
            host = self.context.hosts[index]
            port = verbs_port(
                rdma_ports(_machine(host)),
                host.name or "this machine",
                device=device,
                number=number,
                interface=self.context.settings.ssh.interface,
                address=host.address,
            )
        except FabciError as problem:
            self.problem = problem
            raise
        self.found.append(port.name)
        return port


def _machine(host: Host) -> Machine:
    return Machine(host=host if host.name else None)


def _name_parts(options: object, env: Mapping[str, str]) -> list[str]:
    """Runs with different options must not replace each other's results.

    If the name would be too long, it has only the options that are not at their defaults.
    """
    fields = dataclasses.fields(options) if dataclasses.is_dataclass(options) else ()
    changed = [one for one in fields if getattr(options, one.name) != _default_of(one)]
    for named in (fields, changed):
        pairs = [(one.name, getattr(options, one.name)) for one in named] + sorted(env.items())
        parts = [f"{k}={','.join(map(str, v)) if isinstance(v, list) else v}" for k, v in pairs]
        if len("-".join(parts)) <= _LONGEST_PART:
            return parts
    return [short_digest(str(parts))]


def _default_of(field: dataclasses.Field[object]) -> object:
    factory = field.default_factory
    return field.default if factory is dataclasses.MISSING else factory()


def _items(
    context: Context,
    suite: PluginSuite,
    suite_context: SuiteContext,
    options: object,
    choices: RunChoices,
) -> tuple[list[Item], dict[str, str]]:
    """Call the plug-in's function. Whatever goes wrong in it becomes one clear error.

    Return the tests, and the package of each test that names one.
    """
    takes_options = len(inspect.signature(suite.function).parameters) > 1
    try:
        with context.signals.interruptible():
            tests = list(suite.function(suite_context, *[options] * takes_options))
        items = [_item(test, choices) for test in tests]
    except FabciError:  # `suite_context` raised it, with a message for the user
        raise
    except (Exception, SystemExit) as error:
        _log.debug("the suite %s failed", suite.name, exc_info=True)
        file = inspect.getsourcefile(suite.function)
        frames = [one for one in traceback.extract_tb(error.__traceback__) if one.filename == file]
        place = f" ({file}, line {frames[-1].lineno})" if frames else ""
        cause = f"{type(error).__name__}: {explain(error)}"
        raise FabciError(
            f"the suite {suite.name} could not list its tests{place}: {cause}"
        ) from None
    for name, count in Counter(item.name for item in items).items():
        if count > 1:
            raise FabciError(f'the suite {suite.name} has {count} tests called "{name}"')
    for side in (side for test in runnable_tests(items) for side in test.sides):
        context.supervisor.secrets.learn(side.command.env)
        context.supervisor.secrets.learn_from_words(side.command.argv)
    return items, {one.name: one.package for one in tests if getattr(one, "package", None)}


def _item(test: object, choices: RunChoices) -> Item:
    if not isinstance(test, Program | Pair | Skip):
        raise TypeError(f"it yielded {test!r}, which is no Program, Pair or Skip")
    if not isinstance(test.name, str) or not test.name or test.name.startswith("("):
        raise ValueError(f"{test.name!r} cannot be the name of a test")
    if isinstance(test, Skip):
        return NotRun(test.name, test.reason or "skipped")
    if isinstance(test, Program):
        made = Test(test.name, [_side("program", test.command, 0, choices)], test.timeout)
    else:
        server = _side("server", test.server, 0, choices)
        ready = Ready(log=test.ready) if test.ready else default_readiness(server.command)
        sides = [server, _side("client", test.client, 1, choices)]
        made = Test(
            test.name, sides, test.timeout, ready, stop_server=test.stop_server, linger=_LINGER
        )
    if bool(test.sizes) != made.uses(MESSAGE_SIZE):
        raise ValueError(f'"{test.name}" must have both `sizes` and MESSAGE_SIZE, or neither')
    if not all(isinstance(size, int) and size >= 0 for size in test.sizes):
        raise ValueError(f'the `sizes` of "{test.name}" must be numbers of bytes')
    return dataclasses.replace(
        with_figures(made, test.metrics, test.log_format),
        timeout=choices.timeout or made.timeout,
        sizes=list(dict.fromkeys(test.sizes)),
        exclusive=["benchmark"] if test.exclusive else [],
    )


def _side(role: str, command: Command, host: int, choices: RunChoices) -> Side:
    if not isinstance(command, Command) or isinstance(command.argv, str) or not command.argv:
        raise TypeError(f'the {role} must be given as Command(["program", "argument", ...])')
    env = {name: None if value is None else str(value) for name, value in command.env.items()}
    plain = dataclasses.replace(command, argv=list(map(str, command.argv)), env=env)
    side = app_side(role, plain, Expect(), dict(choices.env), command.cpus, host)
    placed = dataclasses.replace(side.command, cwd=Path(command.cwd or "").absolute())
    return dataclasses.replace(side, command=placed)


def _with_programs_on_hosts(
    context: Context, packages: Mapping[str, str], plan: SuitePlan, _logs: Path
) -> SuitePlan:
    if context.dry_run:
        return plan
    _require_packages(context, runnable_tests(plan.items), packages)
    if not context.hosts.names:
        return plan
    items = [provide_programs(context, one) if isinstance(one, Test) else one for one in plan.items]
    return dataclasses.replace(plan, items=items)


def _require_packages(context: Context, tests: Sequence[Test], packages: Mapping[str, str]) -> None:
    needed = {
        (context.hosts[side.host or 0], side.command.argv[0], side.command.env.get("PATH")): package
        for test in tests
        if (package := packages.get(test.name))
        for side in test.sides
    }
    for (host, program, path), package in needed.items():
        if not _machine(host).has_program(program, {"PATH": path} if path else None):
            where = host.name or "this machine"
            raise MissingPart(f"{where} has no {program}. Install the package {package} there")


def _reproduce(context: Context, shard: Shard, test: str | None) -> str:
    if test is None:
        return context.reproduce()
    return context.reproduce(filter=values.exactly(test), **shard.flags_for_all)
