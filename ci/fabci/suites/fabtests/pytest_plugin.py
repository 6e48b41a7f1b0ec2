"""A plug-in for the pytest that runfabtests.py starts, whose flags cannot name tests exactly.

It exchanges files with fabci in one directory. pytest loads it by its module name.
"""

from __future__ import annotations

import functools
import json
import os
import signal
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest

DIRECTORY = "FABTESTS_EXCHANGE"
"""The variable that names the directory."""
FOUND = "found.json"
"""From pytest: the marks of each test that it has collected, by name."""
WANTED = "wanted.json"
"""From fabci: the names of the tests to run."""
PROGRESS = "progress"
"""From pytest: a line for each phase of a test, which holds the test's name if it failed."""


def pytest_configure(config: pytest.Config) -> None:
    """Have pytest write its results on SIGTERM, which a scheduler sends to all of a job at once."""
    received = []

    def interrupt_once(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:  # another interruption would cut the writing short
            raise KeyboardInterrupt

    if "PYTEST_XDIST_WORKER" not in os.environ:
        for number in (signal.SIGINT, signal.SIGTERM):
            previous = signal.signal(number, interrupt_once)
            config.add_cleanup(functools.partial(_restore, number, previous))


def _restore(number: int, handler: signal._HANDLER) -> None:
    signal.signal(number, handler)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not config.option.collectonly:
        wanted = set(json.loads(_file(WANTED).read_text()))
        config.hook.pytest_deselected(items=[i for i in items if _name(i.nodeid) not in wanted])
        items[:] = [item for item in items if _name(item.nodeid) in wanted]


def pytest_collection_finish(session: pytest.Session) -> None:
    if session.config.option.collectonly:
        found = {_name(i.nodeid): [mark.name for mark in i.iter_markers()] for i in session.items}
        _file(FOUND).write_text(json.dumps(found))


def pytest_runtest_setup(item: pytest.Item) -> None:
    os.environ["RELAY_CALLER"] = _name(item.nodeid)  # tells fabci's ssh whose command it is


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if "PYTEST_XDIST_WORKER" not in os.environ:  # their reports reach the main process too
        with _file(PROGRESS).open("a", encoding="utf-8") as file:
            print(_name(report.nodeid) if report.failed else "", file=file)


def _file(name: str) -> Path:
    return Path(os.environ[DIRECTORY], name)


def _name(node: str) -> str:
    """Return a test's name as pytest's JUnit has it: the class name, a dot, and its own name."""
    path, bracket, parameters = node.partition("[")
    return path.replace(".py::", ".").replace("::", ".").replace("/", ".") + bracket + parameters
