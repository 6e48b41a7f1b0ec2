"""Cancels a run's batch jobs and waits until they are gone. Ledgers run it as a module."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from fabci.config.pipeline import Pbs, Slurm
from fabci.config.settings import Settings
from fabci.model.errors import FabciError, InfrastructureError
from fabci.pipelines.schedulers.api import Scheduler
from fabci.pipelines.schedulers.pbs import PbsScheduler
from fabci.pipelines.schedulers.slurm import SlurmScheduler

IDS = "ids"
"""In a run's directory: the id of each job, written as it is submitted."""
_TO_GO = 90.0
"""Slurm sends KILL 30 s after TERM."""
_TO_ANSWER = 5.0


class BatchScheduler(Scheduler, Protocol):
    def unfinished_below(self, directory: Path, ids: Sequence[str]) -> list[str] | None:
        """The jobs that run a script in `directory` and have not ended. None if it cannot tell."""


def batch_scheduler(name: str, settings: Settings | None = None) -> BatchScheduler:
    if name == "pbs":
        return PbsScheduler(settings.pbs if settings else Pbs())
    if name != "slurm":
        raise InfrastructureError(f"there is no scheduler {name}")
    return SlurmScheduler(settings.slurm if settings else Slurm())


def cancel_all(scheduler: BatchScheduler, directory: Path) -> None:
    ids = (directory / IDS).read_text().split() if (directory / IDS).exists() else []
    start = answered = time.monotonic()
    pause = 0.05
    while (left := scheduler.unfinished_below(directory, ids)) != []:
        now = time.monotonic()
        if left is None:
            if now - answered > _TO_ANSWER:
                raise InfrastructureError(f"{scheduler.name} does not answer")
        elif now - start > _TO_GO:
            raise InfrastructureError(f"jobs {', '.join(left)} are still there after {_TO_GO:g} s")
        else:
            scheduler.cancel(left)
        time.sleep(pause := min(2 * pause, 2.0))
        answered = answered if left is None else time.monotonic()


if __name__ == "__main__":
    try:
        cancel_all(batch_scheduler(sys.argv[1]), Path(sys.argv[2]))
    except (FabciError, OSError) as _problem:
        sys.exit(str(_problem))
