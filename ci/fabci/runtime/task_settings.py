"""A task's settings: from its flags, and from what earlier tasks left in its directory."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fabci.config.hosts import read_hosts
from fabci.config.loading import DEFAULT_OUT, Override, load_settings, salvage_path
from fabci.config.settings import Settings
from fabci.model.errors import UsageError
from fabci.model.secrets import MASK
from fabci.reports.console import Console
from fabci.reports.directory import FLEET, OutputDirectory
from fabci.runtime.definition import Trait

if TYPE_CHECKING:
    from fabci.runtime.definition import TaskDefinition


def settings_of(task: TaskDefinition, flags: Mapping[str, Any]) -> Settings:
    """Return the settings that another task would run with."""
    return _settings(task, given_flags(flags), inherit=False)[0]


def usual_out(config: str | None) -> str:
    """The output directory of a task whose own flags or settings could not be read."""
    found = salvage_path("out", config)
    return str(found[0].value) if found else DEFAULT_OUT


def usable_settings(
    task: TaskDefinition,
    given: dict[str, Any],
    inherit: bool,
    under: Sequence[Override],
    console: Console,
) -> tuple[Settings, dict[str, Any]]:
    """Return the settings and flags. Broken settings are only a warning for clean-up tasks."""
    try:
        return _settings(task, given, inherit, under)
    except UsageError as problem:
        if task.has(Trait.NEEDS_ONLY_STATE):
            flags = [
                *salvage_path("state", given.get("config")),
                *under,
                *overrides_of(task, given),
            ]
            settings = load_settings(os.devnull, flags, environ={}, plugins=False)
            console.warn(f"{problem}. Going on with only the flags and the state {settings.state}")
            return settings, given
        if not task.has(Trait.ALWAYS_RUNS):
            raise
        under = [*salvage_path("state", given.get("config")), *under]
        without = _settings(task, {**given, "config": os.devnull}, inherit, under, plugins=False)
        console.warn(f"{problem}. Going on without that file")
        return without


def _settings(
    task: TaskDefinition,
    given: dict[str, Any],
    inherit: bool,
    under: Sequence[Override] = (),
    *,
    plugins: bool = True,
) -> tuple[Settings, dict[str, Any]]:
    """Return the settings, and the given flags together with those inherited from the report."""

    def load(flags: Mapping[str, Any]) -> Settings:
        return load_settings(
            os.devnull if task.has(Trait.IGNORES_SETTINGS_FILE) else flags.get("config"),
            [*fleet.overrides, *under, *overrides_of(task, flags)],
            task.project,
            suites=task.has(Trait.USES_MIDDLEWARE),
            on_ec2=task.has(Trait.ON_EC2),
            stored=fleet.left,
            plugins=plugins and not task.has(Trait.IGNORES_SETTINGS_FILE),
        )

    fleet = _Fleet()
    settings = load(given)
    if task.has(Trait.ON_HOSTS) and (settings.ec2.fleet or Path(settings.out, FLEET).exists()):
        fleet = _Fleet.of(task, settings, given)
        settings = load(given)
    # A rerun inherits nothing, as its stored flags include those that it inherited the first time.
    if inherit and task.inherits and not settings.rerun and not settings.fabtests.prefix:
        left = OutputDirectory(Path(settings.out)).read().state.get(task.inherits, {})
        if "source" in given:
            left = {name: value for name, value in left.items() if name not in ("ref", "sha256")}
        if left := {k: v for k, v in left.items() if k in task.flags and k not in given}:
            for name in (name for name, value in left.items() if MASK in str(value)):
                raise UsageError(
                    f"{task.flags[name].option} of the last `{task.inherits}` held a secret, "
                    "which was not stored. Give the flag again, or pass --prefix"
                )
            given = {**left, **given}
            settings = load(given)
    return settings, given


@dataclass
class _Fleet:
    """The settings that come from the EC2 instances recorded in an output directory."""

    overrides: Sequence[Override] = ()
    left: Mapping[Path, dict[str, Any]] | None = None

    @classmethod
    def of(cls, task: TaskDefinition, settings: Settings, given: Mapping[str, Any]) -> _Fleet:
        from fabci.cloud.fleet import fleet_file, host_settings

        path = fleet_file(settings)
        named = read_hosts(settings.hosts) if "hosts" in given else None
        if not (found := host_settings(path, named, is_required=bool(settings.ec2.fleet))):
            return cls()
        hosts, layer = found
        if any(task.flags[name].chooses_build for name in given if name != "project"):
            # Build flags ask for another libfabric than the installed one.
            layer.pop("fabtests", None)
        chosen = {"hosts": hosts, "ec2.fleet": path.parents[1]}
        return cls([Override(*one, str(path)) for one in chosen.items()], {path: layer})


def overrides_of(task: TaskDefinition, flags: Mapping[str, Any]) -> list[Override]:
    return [
        Override(flag.setting, not flags[name] if flag.turns_off else flags[name], flag.option)
        for name, flag in task.flags.items()
        if flag.setting and name in flags
    ]


def given_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None and value != []}
