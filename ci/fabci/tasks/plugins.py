"""Makes the task `run-NAME` of each plug-in's suite, and loads the plug-ins in time."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import sys
import typing
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fabci.config.files import may_have_plugins
from fabci.model.errors import EXIT_USAGE, UsageError
from fabci.runtime.definition import CONFIG, TASKS, Flag, Trait
from fabci.suites.registry import PluginSuite
from fabci.tasks.builds import BUILD_FLAGS, PROVIDER
from fabci.tasks.definition import FabciTask, suite_task
from fabci.tasks.flags import (
    FAIL_FAST,
    KEEP_CORES,
    SHARD_FLAGS,
    SUITE_FLAGS,
)

if TYPE_CHECKING:
    from fabci.runtime.call import Call

_RESERVED = (
    Flag("filter", "Run only the tests whose names match this regular expression."),
    Flag("allow_empty", "Pass even if no test runs.", kind=bool),
    *(*SHARD_FLAGS, FAIL_FAST, KEEP_CORES),
)
_REPLACEABLE = (
    Flag("timeout", "Time limit of each test, such as 90 or 5m. Default: the test's own."),
    Flag("env", "NAME=VALUE for every process. Can be repeated.", kind=list),
    Flag("jobs", "Most tests that run at once. Default: as many as there are cores for."),
    PROVIDER,
)
"""An option of the same name takes the place of one of these."""
_WITHOUT_PLUGINS = Trait.IGNORES_SETTINGS_FILE | Trait.ALWAYS_RUNS | Trait.NEEDS_ONLY_STATE


def load_plugins_for(argv: Sequence[str]) -> None:
    """Load the plug-ins before Invoke parses `argv`, so that it knows their tasks.

    Nothing is loaded if the first task does not trust the settings, or runs despite broken ones.
    """
    names = (word.replace("_", "-") for word in argv[1:])
    if (first := next(filter(None, map(TASKS.get, names)), None)) and first.has(_WITHOUT_PLUGINS):
        return
    words = [part for word in argv for part in word.split("=", 1)]
    configs = [value for option, value in itertools.pairwise(words) if option == CONFIG.option]
    for config in filter(may_have_plugins, configs) if configs else [None] * may_have_plugins(None):
        from fabci.config.plugins import load_plugins

        try:
            load_plugins(config)
        except UsageError as problem:
            from fabci.runtime.refusals import record_unparsed_command

            print(f"fabci: {problem}", file=sys.stderr)
            record_unparsed_command(str(problem))
            raise SystemExit(EXIT_USAGE) from None


def task_of(suite: PluginSuite) -> FabciTask:
    if (name := f"run-{suite.name}") in TASKS:
        raise UsageError(f"there is a task {name} already. Give the suite another name")
    own = _option_flags(suite)
    common = {flag.name: flag for flag in (*_REPLACEABLE, *(BUILD_FLAGS if suite.needs else ()))}
    common = {key: flag for key, flag in common.items() if key not in own}

    def body(call: Call) -> None:
        from fabci.model import values
        from fabci.suites.plugin_suites import RunChoices, run_plugin_suite

        flags = {key: value for key, value in call.flags.items() if key not in own}
        given = dataclasses.replace(call, flags=flags)
        choices = RunChoices(
            next(iter(given.values("filter", values.regex)), None),
            next(iter(given.values("timeout", values.duration)), None),
            dict(given.values("env", values.assignment)),
            next(iter(given.values("jobs", values.positive_number)), None),
        )
        run_plugin_suite(call.context, suite, choices)

    body.__doc__ = inspect.getdoc(suite.function) or f"Run the suite {suite.name}."
    return suite_task(*own.values(), *common.values(), *_RESERVED, name=name)(body)


def _option_flags(suite: PluginSuite) -> dict[str, Flag]:
    if suite.options is None:
        return {}
    if not (isinstance(suite.options, type) and dataclasses.is_dataclass(suite.options)):
        raise UsageError(f"the options of the suite {suite.name} must be a dataclass")
    hints, flags = typing.get_type_hints(suite.options), {}
    for field in (field for field in dataclasses.fields(suite.options) if field.init):
        if field.name in ("help", *(flag.name for flag in (*_RESERVED, *SUITE_FLAGS, CONFIG))):
            raise UsageError(f'the option "{field.name}" has the name of a flag of every suite')
        hint, setting = hints[field.name], f"{suite.name.replace('-', '_')}.{field.name}"
        forms = {typing.get_origin(one) or one for one in (hint, *typing.get_args(hint))}
        kind = list if list in forms else bool if bool in forms else str
        is_on = kind is bool and field.default is True
        has_default = field.default not in (dataclasses.MISSING, None) and kind is not bool
        help = field.metadata.get("help") or f"Turns off {setting}." * is_on or f"Sets {setting}."
        help += f" Default: {field.default}." * has_default
        name = f"no_{field.name}" if is_on else field.name
        flags[name] = Flag(name, help, setting, kind, turns_off=is_on)
    return flags
