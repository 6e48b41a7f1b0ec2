"""Resolves the recipes or easyconfigs that were asked for, and runs a build job for each."""

import shlex
import time
from collections.abc import Iterator
from pathlib import Path

from fabci.config.pipeline import Job
from fabci.context.context import Context
from fabci.context.recorder import open_suite
from fabci.execution.files import file_name
from fabci.model.errors import InfrastructureError, Interrupted, UsageError, explain, unknown
from fabci.model.results import Case, Outcome
from fabci.pipelines import lifecycle, shell_code
from fabci.pipelines.schedulers.registry import chosen_scheduler
from fabci.pipelines.shell_code import shell_command
from fabci.pipelines.submitting import easyconfigs, recipes
from fabci.pipelines.submitting.packages import PackageBuild, Resolution
from fabci.pipelines.submitting.recipes import BuildSettings

TITLE = "builds"


def listing(context: Context, build_settings: BuildSettings) -> Iterator[str]:
    """Yield a line about each job that `submit` would run, in order."""
    resolution = _resolve(context, build_settings, for_jobs=False)
    for one in resolution.packages:
        needs = ["needs", ",".join(one.needs)] if one.needs else []
        yield " ".join([one.name, shlex.join([one.spec, *one.add_opts]), *needs])


def submit(
    context: Context, build_settings: BuildSettings, template: str | None, *, detach: bool
) -> None:
    """Run a job for each package that is missing.

    Each job runs the shell code of `template`, or by default `fabci build` or `eb`.
    """
    chosen_scheduler(context.settings)  # A wrong name is refused before sources are fetched.
    if template:
        shell_code.check(template)
    if not context.dry_run:
        lifecycle.refuse_if_detached(context)
    try:
        resolution = _resolve(context, build_settings, for_jobs=not context.dry_run)
    except (InfrastructureError, Interrupted, OSError):
        if context.dry_run:
            raise
        with open_suite(context, TITLE, {}):  # so that the report does not keep an earlier pass
            raise
    if not resolution.packages:
        _record_installed(context, resolution)
        return
    chosen = resolution.settings.submit.output_dir
    logs = Path(chosen).absolute() if chosen else None
    jobs = [
        _job(resolution, one, template, logs or context.report.out.logs_of(TITLE))
        for one in resolution.packages
    ]
    if context.dry_run:
        context.console.say(f"# template: {template or resolution.template}")
    elif logs:
        _create(logs)
    cases = lifecycle.run_jobs(context, jobs, TITLE, detach=detach, logs=logs, env=resolution.env)
    if failed := [case.name for case in cases if case.outcome.bad]:
        context.console.note(f"fabci: {len(failed)} jobs failed: {', '.join(failed)}")


def _resolve(context: Context, build_settings: BuildSettings, *, for_jobs: bool) -> Resolution:
    settings = context.settings
    specs = list(dict.fromkeys(settings.submit.specs or [settings.project]))
    files = [spec for spec in specs if spec not in settings.recipes]
    for spec in (one for one in files if not one.endswith(".eb") and not Path(one).is_dir()):
        problem = unknown("recipe", spec, settings.recipes)
        raise UsageError(f"--spec: {problem} The name of an easyconfig ends with .eb")
    prepare = for_jobs and settings.submit.prepare
    if not files:
        resolution = recipes.resolve(context, specs, build_settings, prepare=prepare)
    elif files == specs:
        resolution = easyconfigs.resolve(context, specs, prepare=prepare, for_jobs=for_jobs)
    else:
        raise UsageError(
            "--spec: recipes and easyconfigs take different options. Submit them separately"
        )
    for name in resolution.installed:
        context.console.note(f"{name} is installed already")
    return resolution


def _job(resolution: Resolution, package: PackageBuild, template: str | None, logs: Path) -> Job:
    submit, pipeline = resolution.settings.submit, resolution.settings.pipeline
    output_dir = str(logs.absolute() / file_name(package.name))
    values = {
        "spec": package.spec,
        "options": resolution.options,
        "add_opts": shlex.join(package.add_opts),
        "output_dir": output_dir,
    }
    is_task = bool(package.task) and not template and not submit.command
    script = shell_code.fill(template or resolution.template, values)
    return Job(
        package.name,
        list(package.task) if is_task else shell_command(script, pipefail=pipeline.pipefail),
        list(package.needs),
        env={resolution.log_variable: output_dir} if resolution.log_variable else {},
        is_task=is_task,
        cores=submit.cores or 0,
        timeout=submit.walltime or pipeline.timeout,
        silence=pipeline.silence,
        retries=pipeline.retries,
    )


def _create(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as problem:
        raise UsageError(f"--output-dir: cannot create {explain(problem)}") from None


def _record_installed(context: Context, resolution: Resolution) -> None:
    """Record a pass for each package, when all of them are installed already."""
    if context.dry_run:
        context.console.say("# nothing is left to build")
        return
    with open_suite(context, TITLE, {}, len(resolution.installed)) as recorder:
        for name in resolution.installed:
            recorder.add(Case(name, Outcome.PASSED, "installed already", time.time()))
