"""What `run-pipeline` does around the jobs."""

import contextlib
import os
from collections.abc import Callable

from msgspec.structs import replace

from fabci.execution.files import short_digest
from fabci.model.errors import UsageError
from fabci.model.pipeline import Job
from fabci.pipelines import lifecycle
from fabci.pipelines.planning import plan
from fabci.pipelines.superseding import superseding
from fabci.plan.graph import selected
from fabci.readers.settings import settings_file
from fabci.reports.ci_systems import ci_change
from fabci.run import Run

TITLE = "pipeline"


def run_pipeline(
    run: Run, config: str | None, check_task: Callable[[Job], None], *, detach: bool, is_fresh: bool
) -> None:
    options, file = run.settings.pipeline, settings_file(config)
    origin = str(file or options.use or "the settings")
    jobs = selected(plan(run.settings, origin), options.select, options.tags)
    if not jobs:
        raise UsageError(f"{origin}: no job is part of this run")
    for job in (job for job in jobs if job.is_task):
        check_task(job)
    env = {"FABCI_CONFIG": str(file.absolute())} if file else {}
    env |= {"WEEKLY": "true"} if run.settings.middleware.weekly else {}
    env |= {"FABCI_PIPELINE_USE": options.use} if options.use else {}
    with contextlib.ExitStack() as held:
        if not run.dry_run:
            if key := ci_change(os.environ) if options.supersede == "auto" else options.supersede:
                held.enter_context(superseding(run, key))
            lifecycle.refuse_if_detached(run)
            if is_fresh:
                run.out.reset()
        chosen = ",".join([*options.select, *options.tags])
        title = TITLE if is_fresh or not chosen else f"{TITLE}({chosen})"
        lifecycle.run_jobs(run, jobs, title, detach=detach, env=env)


def resume(run: Run, *, cancel: bool) -> None:
    lifecycle.wait(run, cancel=cancel)


def slurm_batch(
    run: Run, command: str, name: str | None, nodes: int, cores: int, *, detach: bool
) -> None:
    options = replace(run.settings.pipeline, scheduler="slurm")
    job = Job(
        name or f"batch-{short_digest(command)}",
        ["sh", "-ec", command],
        nodes=nodes,
        cores=cores,
        timeout=options.timeout,
        silence=options.silence,
        retries=options.retries,
    )
    lifecycle.run_jobs(
        run.with_settings(pipeline=options), [job], f"slurm({job.name})", detach=detach
    )
