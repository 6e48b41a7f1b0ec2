"""The suites that plug-ins have defined. It imports nothing, as every start of fabci loads it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple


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
