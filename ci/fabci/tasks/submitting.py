"""`submit-jobs`, and the two `pipeline.*` tasks that are its halves."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from fabci.runtime.definition import RUNS_JOBS
from fabci.tasks.builds import build
from fabci.tasks.definition import fabci_task
from fabci.tasks.flags import table_flag
from fabci.tasks.pipeline import SCHEDULER, SCHEDULING_FLAGS

if TYPE_CHECKING:
    from collections.abc import Sequence

    from fabci.config.settings import Settings
    from fabci.runtime.call import Call


_option = partial(table_flag, "submit")


_WHAT = (
    _option("spec", "A recipe or an easyconfig. Can be repeated. Default: project.", list, "specs"),
    _option("robot", "Directory with easyconfigs of dependencies. Can be repeated.", list),
    _option("options", "Options for `build`, or for `eb`.", list),
    _option("force", "Keep what --spec names even if it is installed.", bool),
    _option("retain_all_deps", "Keep everything, installed or not.", bool),
)
_HOW = (
    _option("cores", "Cores for each job."),
    _option("walltime", "Time limit for each job, such as 5h. Default for easyconfigs: 24h."),
    _option("output_dir", "Directory for the jobs' output. Default: in the report's logs."),
    _option("no_prepare", "Do not fetch sources or create install directories first.", bool),
    _option("no_pre_create_installdir", "Fetch sources, but create no directory.", bool),
    SCHEDULER,
    *SCHEDULING_FLAGS,
)
_SET_FOR_EACH_JOB = ("project", "needed_by", "out", "config", "dry_run")


@fabci_task(
    *_WHAT,
    _option("command", "Shell text to run in place of `eb` or `build`."),
    *_HOW,
    traits=RUNS_JOBS,
)
def submit_jobs(call: Call) -> None:
    """Build recipes or easyconfigs and what they need, each in a job of its own."""
    _submit(call, None)


@fabci_task(*_WHAT)
def resolve_dependencies(call: Call) -> None:
    """List what submit-jobs would build, in order."""
    from fabci.pipelines.submitting import jobs

    call.print_answers(jobs.listing(call.context, partial(_build_settings, call)))


@fabci_task(
    *_WHAT,
    _option("template", "Shell command with %(spec)s, %(add_opts)s, %(output_dir)s, %(options)s."),
    *_HOW,
    traits=RUNS_JOBS,
)
def build_easyconfigs_in_parallel(call: Call) -> None:
    """As submit-jobs, but each job runs your own command template."""
    from fabci.model.errors import UsageError

    if not (template := call.context.settings.submit.template):
        raise UsageError("--template is required. submit-jobs has one of its own")
    _submit(call, template)


def _submit(call: Call, template: str | None) -> None:
    from fabci.pipelines.submitting import jobs

    detach = bool(call.flags.get("detach"))
    jobs.submit(call.context, partial(_build_settings, call), template, detach=detach)


def _build_settings(call: Call, project: str, options: Sequence[str]) -> Settings:
    from fabci.model.errors import UsageError
    from fabci.runtime.task_settings import settings_of

    try:
        given = build.parse(options)
        for name in (name for name in _SET_FOR_EACH_JOB if name in given):
            raise UsageError(f"{build.flags[name].option} cannot be passed on to the jobs")
        return settings_of(build, {**given, "project": project, "config": call.flags.get("config")})
    except UsageError as problem:
        raise UsageError(f"--options: {problem}") from None


TASKS = (resolve_dependencies, build_easyconfigs_in_parallel)
