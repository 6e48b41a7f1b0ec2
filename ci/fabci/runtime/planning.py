"""Describes a call of a task, and the tasks that are to follow it, for the stored plan."""

import dataclasses
import operator
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fabci.config.settings import Settings
from fabci.context.task_record import TaskRecord, planned_task
from fabci.execution.files import file_name
from fabci.model.invocation import Invocation
from fabci.model.secrets import Secrets
from fabci.reports.directory import OutputDirectory
from fabci.reports.summary import short_path
from fabci.runtime.definition import TaskDefinition, Trait
from fabci.runtime.task_settings import given_flags

LaterTask = tuple[TaskDefinition, dict[str, Any]]
"""A task with its flags."""
_CELL = ("compiler", "mode", "ec2.label", "ec2.arch", "provider", "util", "worker")
"""The settings that tell the cells of a matrix apart."""
_MAY_BE_SIGNED = ("installer_url", "impi_url")


class TaskGroup(NamedTuple):
    """A chain of tasks, or a Nox run."""

    id: str = ""
    later: Sequence[LaterTask] = ()
    """Its other tasks that are still to run, which go into the stored plan."""
    records_refusals: bool = False
    """Bad usage is an error in the report, as it always is in a CI build."""


def task_record(
    name: str,
    flags: Mapping[str, Any],
    invocation: Invocation,
    group: TaskGroup,
    out: OutputDirectory,
    secrets: Secrets,
) -> TaskRecord:
    """Return the task's entry in the plan.

    This also adds the secrets in its flags, and in those of later tasks, to `secrets`.
    """

    def call_of(name: str, flags: Mapping[str, Any]) -> Invocation:
        kept = {flag: value for flag, value in given_flags(flags).items() if flag != "out"}
        return dataclasses.replace(invocation, task=name, flags=kept)

    due = [
        (task, its)
        for task, its in group.later
        if task.has(Trait.ADDS_RESULTS) and not its.get("dry_run")
    ]
    later = [call_of(task.typed_name, its) for task, its in due]
    for stored in (invocation, *later):
        secrets.learn_from_words(stored.words())
        for key, value in {**stored.variables, **stored.flags}.items():
            if key.lower().endswith(_MAY_BE_SIGNED):
                secrets.learn_from_download(str(value))
    return TaskRecord(
        out,
        planned_task(invocation.masked(secrets), group.id, can_rerun=False),
        call_of(name, flags).masked(secrets),
        [planned_task(call.masked(secrets), group.id, can_rerun=True) for call in later],
    )


def cell_of(task: TaskDefinition, settings: Settings) -> str:
    """The task's name with the values that tell its cells apart, as in `build-gcc-reg`."""
    its_settings = {flag.setting for flag in task.flags.values()}
    axes = (operator.attrgetter(key)(settings) for key in _CELL if key in its_settings)
    return file_name("-".join([task.typed_name, *(str(axis) for axis in axes if axis)]))


def program_name() -> str:
    """Return the command that runs this fabci, which is a path if PATH does not lead to it.

    That happens under `make`, which does not activate the virtual environment.
    """
    beside_python = Path(sys.executable).with_name("fabci")
    on_path = shutil.which("fabci")
    if beside_python.exists() and (not on_path or not beside_python.samefile(on_path)):
        return short_path(beside_python)
    return "fabci"
