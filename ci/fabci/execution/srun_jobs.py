"""Keeps the jobs and steps that srun makes for a run's tests in the ledger.

They outlive an srun that is killed. All carry one name, and `python -m MODULE NAME` cancels those
that are left.
"""

import os
import sys
import time

from fabci.execution.ledger import CleanupCommand
from fabci.execution.short_commands import run_command
from fabci.model.errors import InfrastructureError

_MODULE = "fabci.execution.srun_jobs"
_VARIABLES = ("PATH", "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS")
_EXIT_TIMEOUT = 90.0


def job_name(run_id: str) -> str:
    return f"fabci-{run_id}"


def ledger_entry(run_id: str) -> CleanupCommand:
    env = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    return CleanupCommand("srun's jobs", _MODULE, (job_name(run_id),), env)


def _cancel_all(name: str) -> None:
    """Cancel this user's jobs and steps of this name, and wait until they are gone."""
    unfiltered = {one: None for one in os.environ if one.startswith(("SQUEUE_", "SCANCEL_"))}

    def listed(*flags: str) -> list[str]:
        query = ["squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%i %j", *flags]
        if (answer := run_command(query, env=unfiltered)).status:
            raise InfrastructureError(f"squeue failed: {answer.stderr.strip()}")
        rows = (line.partition(" ") for line in answer.stdout.splitlines())
        return [number for number, _, title in rows if title == name]

    deadline, pause = time.monotonic() + _EXIT_TIMEOUT, 0.05
    while left := listed() or listed("--steps"):
        if time.monotonic() > deadline:
            raise InfrastructureError(f"{', '.join(left)} did not end in {_EXIT_TIMEOUT:g} s")
        run_command(["scancel", *left], env=unfiltered)
        time.sleep(pause := min(2 * pause, 2.0))


if __name__ == "__main__":
    try:
        _cancel_all(sys.argv[1])
    except InfrastructureError as _problem:
        sys.exit(str(_problem))
