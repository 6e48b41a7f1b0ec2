"""The tables of options that suites and schedulers declare, and the modules that ship with some.

Every start of fabci imports this module, so it does not load the schema. `fabci.config.plugins`
adds the declared tables to the settings once they are needed.
"""

import importlib
import os
from collections.abc import Callable
from pathlib import Path

SHIPPED_SUITES = "fabci.suites.shipped"
SHIPPED_SCHEDULERS = "fabci.pipelines.schedulers"

Listener = Callable[[str, type], None]
_declared: list[tuple[str, type]] = []
_listeners: list[Listener] = []


def declare_table(name: str, options: type) -> None:
    """Declare that the fields of the dataclass `options` are the keys of the table `[name]`."""
    for listener in _listeners:
        listener(name, options)
    _declared.append((name, options))


def for_each_table(listener: Listener) -> None:
    """Call `listener` with every table that has been declared, and with each later one."""
    _listeners.append(listener)
    for name, options in _declared:
        listener(name, options)


def modules_of(*packages: str) -> dict[str, str]:
    """Return the full name of each module in these packages by its short name. None is imported."""
    root = Path(__file__).parents[2]
    return {
        file.removesuffix(".py"): f"{package}.{file.removesuffix('.py')}"
        for package in packages
        for file in sorted(os.listdir(root.joinpath(*package.split("."))))  # noqa: PTH208
        if file.endswith(".py") and file[0].isalpha()
    }


def import_shipped(*packages: str) -> None:
    """Import every module of these packages, so that each registers what it defines."""
    for module in modules_of(*packages).values():
        importlib.import_module(module)
