"""`shard.*`: lets a script divide its own work as fabci's suites do."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fabci.runtime.definition import Flag
from fabci.tasks.definition import collection, fabci_task
from fabci.tasks.flags import DIAGNOSIS_FLAGS, DRY_RUN, OUT, SHARD_FLAGS, TAP

if TYPE_CHECKING:
    from fabci.runtime.call import Call

_WHICH = (
    Flag("task", "Number of the task, counting from 0.", positional=True),
    Flag("ntasks", "How many tasks there are.", positional=True),
    *SHARD_FLAGS[:2],
)


def _is_mine(call: Call) -> bool:
    from fabci.model import values
    from fabci.model.errors import UsageError

    task, count = (call.value(name, values.whole_number) for name in ("task", "ntasks"))
    if task >= count:
        raise UsageError(f"tasks count from 0, so among {count} there is no task {task}")
    return task % call.context.settings.nworkers == call.context.settings.worker


@fabci_task(*_WHICH)
def should_do_task(call: Call) -> None:
    """Print yes and exit 0 if a task is this worker's. Otherwise print no and exit 1."""
    mine = _is_mine(call)
    call.print_answers(["yes" if mine else "no"])
    call.exit_code = int(not mine)


@fabci_task(
    *_WHICH,
    Flag("command", "The command line, which is run without a shell.", positional=True),
    Flag("timeout", "Time limit, such as 90 or 5m. Default: 4h."),
    *(*DIAGNOSIS_FLAGS, TAP, OUT, DRY_RUN),
)
def do_distributed_task(call: Call) -> None:
    """Run a command as a test if its task is this worker's."""
    from fabci.model import values
    from fabci.model.commands import Expect, Test
    from fabci.suites import apps

    command, limit = (
        call.value("command", values.command),
        call.value("timeout", values.duration, "4h"),
    )
    if not _is_mine(call):
        call.context.console.note(f"task {call.flags['task']} falls to another worker")
        return
    sides = [apps.app_side("task", command, Expect(), {}, ())]
    apps.run_app(
        call.context, "task", Test(f"{call.flags['task']}-{apps.default_name(sides)}", sides, limit)
    )


@fabci_task(Flag("tasks", "Names, separated by spaces or commas.", positional=True), *SHARD_FLAGS)
def get_my_tasks(call: Call) -> None:
    """Print those of some names that are this worker's."""
    from fabci.suites.shards import Shard

    names = call.value("tasks", lambda text: text.replace(",", " ").split())
    call.print_answers(Shard.of(call.context.settings).take(names, str))


@fabci_task(
    Flag("file", "The file to write.", positional=True),
    Flag("report", "Output directory of a run. Can be repeated. Default: --out.", kind=list),
    OUT,
)
def write_durations(call: Call) -> None:
    """Write how long each test took, for --durations."""
    from pathlib import Path

    from fabci.suites.shards import write_durations

    reports = call.values("report", Path) or [call.context.report.out.path]
    count = write_durations(call.value("file", Path), reports)
    call.say([f"wrote the durations of {count} tests"])


tasks = collection("shard", should_do_task, do_distributed_task, get_my_tasks, write_durations)
