"""Finds a scheduler by its name, and stores what another process needs to create the same one."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from fabci.config.plugins import load_named, loaded_plugins, options_of
from fabci.config.settings import Settings
from fabci.config.tables import SHIPPED_SCHEDULERS, modules_of
from fabci.model.errors import UsageError, unknown
from fabci.model.secret_names import is_secret
from fabci.pipelines.schedulers.api import (
    LOCAL,
    REGISTERED,
    JobState,
    JobStatus,
    Registration,
    Scheduler,
)


class SchedulerSetup(msgspec.Struct, frozen=True, omit_defaults=True):
    """Everything that is needed to create a run's scheduler without its settings.

    It is part of pipeline.json, and of the ledger if the scheduler comes from a plug-in.
    """

    name: str
    options: dict[str, Any] = {}
    plugins: list[str] = []
    """The files and modules to load if the name is unknown. Empty for a shipped scheduler."""

    def create(self) -> Scheduler:
        """Create the scheduler, after loading its plug-in if need be. Raises UsageError."""
        cls, options = _find(self.name, self.plugins)
        if not options:
            return cls()
        try:
            return cls(msgspec.convert(self.options, options))
        except msgspec.ValidationError as problem:
            raise UsageError(
                f"the options of this run do not fit [{self.name}]: {problem}"
            ) from None

    def environment(self) -> dict[str, str]:
        """Return the variables with which this process reaches the scheduler, without secrets."""
        names = ["PATH", *_find(self.name, self.plugins).scheduler.variables]
        names += ["PYTHONPATH"] if self.plugins else []
        found = {name: os.environ[name] for name in names if name in os.environ}
        return {name: value for name, value in found.items() if not is_secret(name, value)}


def chosen_scheduler(settings: Settings) -> SchedulerSetup:
    """Return the setup of `pipeline.scheduler`. Raises UsageError for a bad name or bad options."""
    if (name := settings.pipeline.scheduler) == LOCAL:
        return SchedulerSetup(name)
    cls, options_class = _find(name)
    options: dict[str, Any] = {}
    if options_class:
        options = msgspec.to_builtins(options_of(settings, name), enc_hook=str)
    for key, value in options.items():
        if isinstance(value, str) and is_secret(key.upper(), value):
            raise UsageError(
                f"{name}.{key} looks like a secret, and a scheduler's options are stored on disk. "
                "Have the scheduler read it from an environment variable instead"
            )
    return SchedulerSetup(name, options, _plugins_for(cls))


def poll_jobs(scheduler: Scheduler, ids: Iterable[str]) -> dict[str, JobStatus] | None:
    """Return a status for every id, or None if the scheduler does not answer."""
    unique = list(dict.fromkeys(ids))
    if (statuses := scheduler.poll(unique)) is None:
        return None
    return {one: statuses.get(one, JobStatus(JobState.VANISHED)) for one in unique}


def _find(name: str, plugins: Sequence[str] = ()) -> Registration:
    """Look a scheduler up. A shipped one is in the module of this package that has its name."""
    shipped = modules_of(SHIPPED_SCHEDULERS)
    if name in shipped:
        importlib.import_module(shipped[name])
    problem = None
    for plugin in plugins:
        if name not in REGISTERED:
            try:
                load_named([plugin])
            except UsageError as error:  # It may be one that has nothing to do with the scheduler.
                problem = problem or error
    if name in REGISTERED:
        return REGISTERED[name]
    if problem:
        raise problem
    for module in shipped.values():
        with contextlib.suppress(UsageError):  # A plug-in has taken its name.
            importlib.import_module(module)
    raise UsageError(f"pipeline.scheduler: {unknown('scheduler', name, [LOCAL, *REGISTERED])}")


def _plugins_for(cls: type[Scheduler]) -> list[str]:
    """Return the plug-ins of this process, and last the class's own module, such as a tasks.py."""
    module = cls.__module__
    if module.startswith("fabci."):
        return []
    file = None if "." in module else getattr(sys.modules.get(module), "__file__", None)
    return list(dict.fromkeys([*loaded_plugins(), str(Path(file).absolute()) if file else module]))
