"""Turns --task into something that `ab` and `bisect` can call at any commit."""

from pathlib import Path
from typing import Any

from fabci.analysis.revisions import TrialRepository
from fabci.analysis.trials import PREFIX, Flags, TrialTask, has_placeholder
from fabci.config.loading import Override
from fabci.model import values
from fabci.model.errors import UsageError, unknown
from fabci.runtime.call import Call
from fabci.runtime.definition import TASKS, TEST_SUITE, TaskDefinition
from fabci.runtime.execute import execute
from fabci.runtime.task_settings import settings_of
from fabci.tasks.builds import BUILD_FLAGS
from fabci.tasks.flags import HOST_FLAGS

_OWN = ("source", "hosts", "config", "out", "dry_run")
_NEVER = ("ref", "sha256", "worker", "nworkers", "cleanup")
_OF_A_TRIAL = {
    "history.record": False,
    "worker": 0,
    "nworkers": 1,
    "fail_fast": False,
    "retries": 0,
    "rerun": False,
}


def prepare(call: Call, *, one_at_a_time: bool = False) -> tuple[TrialRepository, TrialTask]:
    name, *words = call.value("task", values.words, "run-fabtests") or [""]
    try:
        task, flags = _parse(call, name, words)
    except UsageError as problem:
        raise UsageError(f"--task: {problem}") from None
    is_handed_a_build = has_placeholder(flags)
    flags = {**_passed_on(call, task, builds=not is_handed_a_build), **flags}
    if one_at_a_time and "jobs" in task.flags:
        flags["jobs"] = "1"
    under = [Override(key, value, "a trial") for key, value in _OF_A_TRIAL.items()]
    if fleet := call.context.settings.ec2.fleet:  # a trial's own directory has no instances
        under.append(Override("ec2.fleet", fleet, "a trial"))

    def run(given: Flags, transcript: Path) -> int:
        return execute(task, given, inherit=False, under=under, transcript=transcript).code

    settings = call.context.settings if is_handed_a_build else settings_of(task, flags)
    if not is_handed_a_build and ("source" not in task.flags or "binary" in flags):
        raise UsageError(f"--task: {name} would not use the build. Put {PREFIX} in its command")
    repository = TrialRepository(
        call.context, call.context.settings.source if "source" in call.flags else settings.source
    )
    return repository, TrialTask(name, flags, task.flags, run)


def _parse(call: Call, name: str, words: list[str]) -> tuple[TaskDefinition, dict[str, Any]]:
    suites = [one for one, task in TASKS.items() if TEST_SUITE in task.traits]
    if name not in suites:
        raise UsageError(f"{name} is no suite" if name in TASKS else unknown("task", name, suites))
    task = TASKS[name]
    flags = task.parse(words)
    for flag in (task.flags[one] for one in flags):
        if flag.name in _OWN:
            raise UsageError(f"give {flag.option} to {call.context.invocation.task} itself")
        if flag.name == "retries":
            raise UsageError("--retries would hide the failures that a trial is there to count")
        if flag.name in _NEVER or (flag.name in ("prefix", "ci") and not has_placeholder(flags)):
            raise UsageError(f"with {flag.option} it would not test each commit")
    project = {"project": call.flags["project"]} if "project" in call.flags else {}
    return task.chosen_by({**project, **flags}), flags


def _passed_on(call: Call, task: TaskDefinition, *, builds: bool) -> dict[str, Any]:
    given = {"config": call.flags["config"]} if "config" in call.flags else {}
    for flag in (*HOST_FLAGS, *(BUILD_FLAGS if builds else ())):
        if flag.name not in call.flags or flag.name == "source":
            continue
        if flag.name in task.flags:
            given[flag.name] = call.flags[flag.name]
        elif (flag.name, call.flags[flag.name]) != (
            "project",
            task.project,
        ) and "source" in task.flags:
            raise UsageError(f"{flag.option} does not go with {task.typed_name}")
    return given
