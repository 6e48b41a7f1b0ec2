"""Runs a suite that a plug-in has defined: gets its builds, and turns its tests into a plan."""

import dataclasses
import functools
import inspect
import logging
import math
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
from fabci.model import values
from fabci.model.commands import CaseVerdict, Command, Expect, Ready, Side, Test
from fabci.model.errors import FabciError, UsageError, explain, unknown
from fabci.model.results import Measurement, Outcome
from fabci.model.text import printable
from fabci.suites.api import Metric, Pair, Program, Skip, SuiteContext
from fabci.suites.apps import app_side, default_readiness, provide_programs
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
    properties = dict(cell)
    try:
        builds = {recipe: build_for_hosts(context, recipe) for recipe in suite.needs}
        prefixes = {recipe: build.prefix for recipe, build in builds.items()}
        items = _items(
            context, suite, SuiteContext(cell, context.hosts.names, prefixes), options, choices
        )
    except FabciError as problem:
        if context.dry_run or isinstance(problem, UsageError):
            raise
        name = name_suite(context, suite.name, parts, program, shard)
        with open_suite(context, name.text, properties | name.properties):
            raise
    if builds:  # the last recipe is the one under test, and the others are what it needs
        properties = {**builds[suite.needs[-1]].properties, **cell}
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
            complete=functools.partial(_with_programs_on_hosts, context),
        )
        run_plan(context, plan)


def _name_parts(options: object, env: Mapping[str, str]) -> list[str]:
    """Runs with different options must not replace each other's results."""
    fields = vars(options) if hasattr(options, "__dict__") else {}
    if dataclasses.is_dataclass(options):
        fields = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
    parts = [f"{key}={value}" for key, value in [*fields.items(), *sorted(env.items())]]
    return parts if len("-".join(parts)) <= _LONGEST_PART else [short_digest(str(parts))]


def _items(
    context: Context, suite: PluginSuite, told: SuiteContext, options: object, choices: RunChoices
) -> list[Item]:
    """Call the plug-in's function. Whatever goes wrong in it becomes one clear error."""
    takes_options = len(inspect.signature(suite.function).parameters) > 1
    try:
        with context.signals.interruptible():
            tests = list(suite.function(told, *[options] * takes_options))
        items = [_item(test, choices) for test in tests]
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
    return items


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
    return dataclasses.replace(
        made,
        timeout=choices.timeout or made.timeout,
        measure=functools.partial(_measurements, test.metrics) if test.metrics else None,
        review=functools.partial(_require_metrics, test.metrics) if test.metrics else None,
    )


def _side(role: str, command: Command, host: int, choices: RunChoices) -> Side:
    if not isinstance(command, Command) or isinstance(command.argv, str) or not command.argv:
        raise TypeError(f'the {role} must be given as Command(["program", "argument", ...])')
    env = {name: None if value is None else str(value) for name, value in command.env.items()}
    plain = dataclasses.replace(command, argv=list(map(str, command.argv)), env=env)
    side = app_side(role, plain, Expect(), dict(choices.env), command.cpus, host)
    placed = dataclasses.replace(side.command, cwd=Path(command.cwd or "").absolute())
    return dataclasses.replace(side, command=placed)


def _measurements(metrics: Sequence[Metric], log: Path) -> list[Measurement]:
    found: dict[tuple[str, int | None], Measurement] = {}
    with log.open(encoding="utf-8", errors="replace") as lines:
        for line in map(printable, lines):
            for metric in metrics:
                if measurement := _measurement(metric, line):
                    found[metric.name, measurement.size] = measurement
    return list(found.values())


def _measurement(metric: Metric, line: str) -> Measurement | None:
    if not (match := re.search(metric.pattern, line)):
        return None
    named = match.re.groupindex
    group = named.get("value") or (2 if named.get("size") == 1 else 1)
    try:
        size, value = int(match["size"]) if "size" in named else None, float(match[group])
    except (TypeError, ValueError):
        return None
    is_a_number = math.isfinite(value)
    return (
        Measurement(metric.name, size, value, metric.unit, metric.better) if is_a_number else None
    )


def _require_metrics(metrics: Sequence[Metric], log: Path, verdict: CaseVerdict) -> CaseVerdict:
    if verdict.outcome is not Outcome.PASSED:
        return verdict
    measured = {one.name for one in _measurements(metrics, log)}
    for metric in (one for one in metrics if one.name not in measured):
        return CaseVerdict(
            Outcome.FAILED, f'it printed no number for "{metric.name}": {metric.pattern}'
        )
    return verdict


def _with_programs_on_hosts(context: Context, plan: SuitePlan, _logs: Path) -> SuitePlan:
    if context.dry_run or not context.hosts.names:
        return plan
    items = [provide_programs(context, one) if isinstance(one, Test) else one for one in plan.items]
    return dataclasses.replace(plan, items=items)


def _reproduce(context: Context, shard: Shard, test: str | None) -> str:
    if test is None:
        return context.reproduce()
    return context.reproduce(filter=values.exactly(test), **shard.flags_for_all)
