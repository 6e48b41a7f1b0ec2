"""Cancels the batch jobs of a run, and waits until they are gone.

A ledger entry runs this module as `python -m MODULE SCHEDULER SCRIPTS [PLUGIN]`, at the end of a
run, from the watchdog or from `cleanup`. PLUGIN is JSON, and is given for a plug-in's scheduler.
"""

import contextlib
import os
import sys
import time
from pathlib import Path

import msgspec

from fabci.execution.ledger import CleanupCommand
from fabci.model.errors import FabciError, InfrastructureError
from fabci.pipelines.schedulers.api import Scheduler
from fabci.pipelines.schedulers.registry import SchedulerSetup

_NAME_IN_LEDGERS = "fabci.schedulers.recovery"
"""This module's name in the ledger's format. The ledger translates it to the present one."""
_IDS_FILE = "ids"
_EXIT_TIMEOUT = 90.0
"""Seconds that cancelled jobs get to end. Slurm sends SIGKILL 30 seconds after SIGTERM."""
_ANSWER_TIMEOUT = 5.0


class _PluginArgument(msgspec.Struct):
    setup: SchedulerSetup
    directory: str
    """The run's working directory, in case an option or a variable is a relative path."""


def ledger_entry(setup: SchedulerSetup, scripts: str) -> CleanupCommand:
    """Return the entry that cancels the jobs whose scripts are in the directory `scripts`."""
    arguments = [setup.name, scripts]
    if setup.plugins:
        arguments.append(msgspec.json.encode(_PluginArgument(setup, str(Path.cwd()))).decode())
    return CleanupCommand(
        f"{setup.name} jobs", _NAME_IN_LEDGERS, tuple(arguments), setup.environment()
    )


def record_id(scripts: Path, job_id: str) -> None:
    """Add a job that has just been submitted to the list that is kept beside its script."""
    with (scripts / _IDS_FILE).open("a") as file:
        print(job_id, file=file)


def recorded_ids(scripts: Path) -> list[str]:
    path = scripts / _IDS_FILE
    return path.read_text().split() if path.exists() else []


def cancel_all(scheduler: Scheduler, scripts: Path) -> None:
    """Cancel every job whose script is in this directory. Raise if any may still be there."""
    ids = recorded_ids(scripts)
    start = answered = time.monotonic()
    pause = 0.05
    while (left := scheduler.unfinished_jobs(scripts, ids)) is None or left:
        now = time.monotonic()
        if left is None:
            if now - answered > _ANSWER_TIMEOUT:
                raise InfrastructureError(f"{scheduler.name} does not answer")
        elif now - start > _EXIT_TIMEOUT:
            raise InfrastructureError(
                f"jobs {', '.join(left)} are still there after {_EXIT_TIMEOUT:g} s"
            )
        else:
            scheduler.cancel(left)
        time.sleep(pause := min(2 * pause, 2.0))
        answered = answered if left is None else time.monotonic()


def _main(name: str, scripts: str, plugin: str = "") -> None:
    setup = SchedulerSetup(name)
    if plugin:
        argument = msgspec.json.decode(plugin, type=_PluginArgument)
        setup = argument.setup
        with contextlib.suppress(OSError):  # The workspace may have been removed since.
            os.chdir(argument.directory)
    cancel_all(setup.create(), Path(scripts))


if __name__ == "__main__":
    try:
        _main(*sys.argv[1:])
    except (FabciError, OSError) as _problem:
        sys.exit(str(_problem))
