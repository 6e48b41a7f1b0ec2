"""`run-pipeline`, `slurm-batch`, and the tasks on a detached pipeline."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from fabci.runtime.definition import RUNS_JOBS, Flag, Trait
from fabci.tasks.builds import BUILD_FLAGS
from fabci.tasks.definition import fabci_task
from fabci.tasks.flags import DRY_RUN, FAIL_FAST, OUT, TAP, table_flag

if TYPE_CHECKING:
    from fabci.runtime.call import Call


_option = functools.partial(table_flag, "pipeline")

SCHEDULER = _option(
    "scheduler", "local (default), slurm, pbs, or the name of a plug-in's scheduler."
)
DETACH = Flag("detach", "Submit the jobs and return. pipeline.wait collects them.", kind=bool)
_NO_STREAM = _option("no_stream", "Do not print the jobs' output as it comes.", bool)
SCHEDULING_FLAGS = (
    _option("jobs", "Most jobs that run, or are queued, at once. Default: by cores, or all."),
    _option("retries", "How often a job that fails is tried again. Default: 0."),
    _option("queue_timeout", "How long a job may wait in the queue. Default: 24h."),
    *(DETACH, _NO_STREAM, FAIL_FAST, TAP, OUT, DRY_RUN),
)


@fabci_task(
    _option(
        "use",
        "A pipeline that fabci ships: libfabric, ucx, intel, aws-multi-node or aws-single-node.",
    ),
    _option(
        "job", "Run this job, and what it needs. Takes globs. Can be repeated.", list, "select"
    ),
    _option("tag", "Run the jobs with any of these tags, and what they need.", list, "tags"),
    Flag(
        "weekly",
        "Run the weekly jobs in place of those for each change.",
        "middleware.weekly",
        bool,
    ),
    _option("supersede", "End the last run that had this key, such as the change's number."),
    Flag("keep_report", "Add to the report, where a run would start a fresh one.", kind=bool),
    Flag("resume", "Go on with the run in --out that was cut short.", kind=bool),
    SCHEDULER,
    *SCHEDULING_FLAGS,
    traits=RUNS_JOBS | Trait.STORES_PLAN_ITSELF,
)
def run_pipeline(call: Call) -> None:
    """Run the settings' jobs as a graph, and merge what they report into a fresh report."""
    from fabci.pipelines import running
    from fabci.runtime.inner_tasks import InnerTasks

    running.run_pipeline(
        call.context,
        call.flags.get("config"),
        InnerTasks(call),
        detach=_detaches(call),
        is_fresh=not call.flags.get("keep_report"),
        resume=bool(call.flags.get("resume")),
    )


def _detaches(call: Call) -> bool:
    return bool(call.flags.get("detach"))


_SLURM_FLAGS = (
    Flag("partition", "Partitions, separated by commas.", "slurm.partition"),
    Flag("account", "Account to charge.", "slurm.account"),
    Flag("options", "More arguments for sbatch.", "slurm.options", list),
)
_TIME_LIMITS = (
    _option("timeout", "Time limit once it runs, such as 2h. Default: the partition's."),
    _option("silence", "Time for which it may print nothing. Default: no limit."),
)
_FOR_EACH_BUILD = [flag for flag in BUILD_FLAGS if flag.name != "mode"]


@fabci_task(
    Flag("command", "Shell command to run."),
    Flag("name", "Name of the job. Default: a digest of the command."),
    *_SLURM_FLAGS,
    Flag("nodes", "Number of nodes. Default: 1."),
    Flag("cores", "Cores on each. Default: 1."),
    *_TIME_LIMITS,
    *SCHEDULING_FLAGS[1:],
    traits=RUNS_JOBS,
)
def slurm_batch(call: Call) -> None:
    """Run one command as a Slurm job, and report it."""
    from fabci.model import values
    from fabci.pipelines import running

    def count(name: str) -> int:
        return call.value(name, values.positive_number, "1")

    command, name = call.value("command", str), call.flags.get("name")
    running.slurm_batch(
        call.context, command, name, count("nodes"), count("cores"), detach=_detaches(call)
    )


@fabci_task(
    Flag(
        "modes", "Modes, separated by commas. Default: the matrix's, or the project's.", kind=list
    ),
    *(*_FOR_EACH_BUILD, *_SLURM_FLAGS, *_TIME_LIMITS, *SCHEDULING_FLAGS),
    traits=RUNS_JOBS,
)
def slurm_build(call: Call) -> None:
    """Build in several modes through the cache, each in a Slurm job of its own."""
    from fabci.model import values
    from fabci.pipelines import running

    modes = [mode for given in call.values("modes", values.comma_list) for mode in given]
    flags = {f.name: call.flags[f.name] for f in _FOR_EACH_BUILD if f.name in call.flags}
    config = call.flags.get("config")
    running.slurm_build(call.context, modes, {**flags, "config": config}, detach=_detaches(call))


@fabci_task(OUT)
def status(call: Call) -> None:
    """Show the state of each job of a detached pipeline."""
    from fabci.pipelines import lifecycle

    call.say(lifecycle.status(call.context))


@fabci_task(_NO_STREAM, TAP, OUT)
def wait(call: Call) -> None:
    """Wait for a detached pipeline, and report it. A signal leaves its jobs running."""
    from fabci.pipelines import lifecycle

    lifecycle.wait(call.context)


@fabci_task(TAP, OUT)
def cancel(call: Call) -> None:
    """Cancel what is left of a detached pipeline, and report it."""
    from fabci.pipelines import lifecycle

    lifecycle.wait(call.context, cancel=True)


TASKS = (slurm_build, status, wait, cancel)
