"""`@suite`, and the suites defined with it. Every start of fabci loads it, so it imports little."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from fabci.config.tables import declare_table
from fabci.model.errors import UsageError


class PluginSuite(NamedTuple):
    name: str
    function: Callable[..., Iterable[Any]]
    options: type | None
    """The dataclass of its options."""
    needs: Sequence[str]
    """The recipes that are built for it."""


_suites: list[PluginSuite] = []
_listeners: list[Callable[[PluginSuite], None]] = []


def register(suite: PluginSuite) -> None:
    for listener in _listeners:
        listener(suite)
    _suites.append(suite)


def for_each_suite(listener: Callable[[PluginSuite], None]) -> None:
    """Call `listener` with every suite that has been defined, and with each later one."""
    _listeners.append(listener)
    for suite in _suites:
        listener(suite)


Function = TypeVar("Function", bound=Callable[..., Iterable[Any]])


def suite(
    name: str, *, options: type | None = None, needs: Sequence[str] = ()
) -> Callable[[Function], Function]:
    """Define the task `run-NAME` from a function that yields its tests.

    The function is called as `function(context, options)`, or without `options` if it takes only
    one argument. It must yield the same tests on every worker, and should start no process, since
    it is called for a dry run too. The first line of its docstring is the task's help.

    Each field of the dataclass `options` becomes a flag of the task and a key of the table
    `[NAME]`. `needs` names recipes, such as "libfabric", that are built through the cache first.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise UsageError('write @suite("NAME"), with a name of small letters, digits and "-"')

    def define(function: Function) -> Function:
        recipes = (needs,) if isinstance(needs, str) else tuple(needs)
        register(PluginSuite(name.replace("_", "-"), function, options, recipes))
        if options:
            declare_table(name, options)
        return function

    return define
