"""Implements `run-pipeline`, with its steps before and after the jobs, and the Slurm tasks."""

import contextlib
import functools
import os
import time
from collections.abc import Mapping, Sequence
from typing import Protocol

from msgspec.structs import replace

from fabci.cloud.fleet import fleet_file
from fabci.config.files import settings_file
from fabci.config.instrumentation import modes_of, plain_modes_of
from fabci.config.pipeline import Job, Step
from fabci.config.references import compiler_label
from fabci.context.context import Context
from fabci.context.recorder import Reported, open_suite
from fabci.execution.files import short_digest
from fabci.model import values
from fabci.model.errors import EXIT_USAGE, Interrupted, UsageError, unknown
from fabci.model.invocation import Invocation
from fabci.model.results import WHOLE_SUITE, Case, Outcome, tally_all
from fabci.pipelines import lifecycle
from fabci.pipelines.jobs import selected
from fabci.pipelines.planning import plan
from fabci.pipelines.shell_code import shell_command
from fabci.pipelines.steps.change import Change, examine_change, remember_release
from fabci.pipelines.superseding import superseding
from fabci.reports.ci_systems import ci_change
from fabci.results.attempts import RetryPlan, has_no_verdict
from fabci.suites.naming import PROGRAM

TITLE = "pipeline"
_JOB_SELECTION_FLAGS = ("job", "tag", "use", "weekly", "config")


class PipelineTasks(Protocol):
    """The tasks that a pipeline can name: fabci's own, and those in the user's tasks.py."""

    def check(self, words: Sequence[str]) -> None:
        """Raise UsageError for a task or flag that does not exist."""

    def user_task_command(self, words: Sequence[str], *, on_site: bool = False) -> list[str] | None:
        """Return the command that runs a task from tasks.py, or None for one of fabci's."""

    def planned(self, words: Sequence[str]) -> Invocation | None:
        """Return the call to store in the plan, or None if the task adds no results."""

    def call(self, words: Sequence[str]) -> int:
        """Run the task, and return its exit code."""


def run_pipeline(
    context: Context,
    config: str | None,
    tasks: PipelineTasks,
    *,
    detach: bool,
    is_fresh: bool,
    resume: bool,
) -> None:
    """Run the `before` steps, the selected jobs and the `after` steps.

    `config` is the value of --config. With `is_fresh` the report is replaced, and otherwise it is
    added to.
    """
    options, file = context.settings.pipeline, settings_file(config)
    origin = str(file or options.use or "the settings")
    every_job = plan(context.settings, origin)
    jobs = _with_checked_tasks(
        context, selected(every_job, options.select, options.tags), origin, tasks
    )
    env = {"FABCI_CONFIG": str(file.absolute())} if file else {}
    env |= {"WEEKLY": "true"} if context.settings.middleware.weekly else {}
    env |= {"FABCI_PIPELINE_USE": options.use} if options.use else {}
    chosen = ",".join([*options.select, *options.tags])
    title = TITLE if is_fresh or not chosen else f"{TITLE}({chosen})"
    program = {PROGRAM: short_digest(str([file and file.resolve(), options.use]))}
    if not is_fresh and not context.dry_run and _is_another_pipelines(context, title, program):
        title = f"{TITLE}({'-'.join(filter(None, [chosen, program[PROGRAM]]))})"
    if resume and detach:
        raise UsageError("--resume does not go with --detach")
    if detach and options.before:
        raise UsageError("--detach does not go with pipeline.before, as nothing would undo that")
    if context.dry_run:
        for step in options.before:
            context.console.say(f"# first, {step.when}: fabci {step.task}")
        lifecycle.run_jobs(context, jobs, title, detach=detach, env=env)
        for step in options.after:
            context.console.say(f"# afterwards, {step.when}: fabci {step.task}")
        return
    if resume and lifecycle.is_detached(context):
        lifecycle.wait(context)
        return
    with contextlib.ExitStack() as held:
        if key := ci_change(os.environ) if options.supersede == "auto" else options.supersede:
            held.enter_context(superseding(context, key))
        if is_fresh:
            held.enter_context(lifecycle.pipeline_lock(context, blocking=bool(key)))
        lifecycle.refuse_if_detached(context)
        if resume:
            _prepare_resume(context, title, chosen)
        if is_fresh and not context.report.again:
            context.report.out.reset()
        context.report.task.start()
        change = examine_change(context) if options.examine_change else None
        if not detach:
            held.push(functools.partial(_run_after_steps, context, tasks, change))
        if change and change.skip:
            with open_suite(context, title, {}) as recorder:
                recorder.suite.may_be_empty = True
                recorder.add(Case(WHOLE_SUITE, Outcome.SKIPPED, change.skip, time.time()))
            return
        if change:
            remember_release(context, change)
            env |= {"RELEASE": str(change.is_release).lower(), "RELEASE_NUM": change.version}
        _run_before_steps(context, tasks, change, title)
        # This makes an AWS pipeline's jobs fail without instances, rather than test this machine.
        fleet = fleet_file(context.settings)
        if fleet.exists() or (options.use or "").startswith("aws-"):
            env["FABCI_EC2_FLEET"] = str(fleet.parents[1])
        properties = {"release": change.version} if change and change.is_release else {}
        properties |= program | ({"selected": chosen} if len(jobs) < len(every_job) else {})
        lifecycle.run_jobs(context, jobs, title, detach=detach, env=env, properties=properties)


def _is_another_pipelines(context: Context, title: str, program: Mapping[str, str]) -> bool:
    """Return True if the report has a suite of this title from other settings."""
    suites = [suite for suite in context.report.out.read().suites if suite.name == title]
    return any(s.properties.get(PROGRAM, program[PROGRAM]) != program[PROGRAM] for s in suites)


def _prepare_resume(context: Context, title: str, chosen: str) -> None:
    """Check that the report is from this pipeline, and plan to run its unfinished jobs.

    A job that has ended keeps its case, whether it passed or not.
    """
    found = {suite.name: suite for suite in context.report.out.read(of_any_build=True).suites}
    if title not in found:
        raise UsageError(f"--resume: {context.report.out.path} has no run of this pipeline")
    first, now = found[title].invocation, context.stored_invocation
    differ = [n for n in _JOB_SELECTION_FLAGS if first and first.flags.get(n) != now.flags.get(n)]
    if first and (differ or found[title].properties.get("selected", chosen) != chosen):
        raise UsageError(f"--resume: that run had other jobs. It was: {first.command(resume=None)}")
    context.report.out.continue_in_this_build()
    context.report.again = RetryPlan(found, lambda _, case: has_no_verdict(case))


def _with_checked_tasks(
    context: Context, jobs: list[Job], origin: str, tasks: PipelineTasks
) -> list[Job]:
    """Check every task and flag now, rather than hours later on a node.

    Returns the jobs, with `has_report` set on those whose task must write one.
    """
    options = context.settings.pipeline
    if not jobs:
        raise UsageError(f"{origin}: no job is part of this run")
    calls = [(f'job "{job.name}"', job.argv) for job in jobs if job.is_task]
    calls += [("pipeline.before", values.words(step.task)) for step in options.before]
    calls += [("pipeline.after", values.words(step.task)) for step in options.after]
    for owner, words in calls:
        try:
            tasks.check(words)
        except UsageError as problem:
            raise UsageError(f"{origin}: {owner}: {problem}") from None
    return [_with_task_details(job, tasks) if job.is_task else job for job in jobs]


def _with_task_details(job: Job, tasks: PipelineTasks) -> Job:
    if command := tasks.user_task_command(job.argv, on_site=bool(job.site)):
        return replace(job, argv=command, is_task=False)
    return replace(job, has_report=bool(tasks.planned(job.argv)))


def _run_before_steps(
    context: Context, tasks: PipelineTasks, change: Change | None, title: str
) -> None:
    """Run the `before` steps. The first that fails ends the pipeline."""
    for words in _steps_to_run(context, context.settings.pipeline.before, change):
        if code := tasks.call(words):
            problem = f"not run: `{words[0]}` ended with exit {code}"
            with open_suite(context, title, {}):
                if code > 128:
                    raise Interrupted(code - 128, "; no job was run")
                raise UsageError(problem) if code == EXIT_USAGE else Reported(problem, code)


def _run_after_steps(
    context: Context,
    tasks: PipelineTasks,
    change: Change | None,
    _: object,
    error: object,
    __: object,
) -> None:
    """Run the `after` steps, even if the pipeline or one of them fails."""
    steps = _steps_to_run(context, context.settings.pipeline.after, change)
    try:
        if steps and (not error or tally_all(context.report.suites).bad):
            # The steps archive and mail the report, so it must show the pipeline as finished.
            context.report.task.plan_steps(list(filter(None, map(tasks.planned, steps))))
            context.report.task.finish()
    finally:
        for words in steps:
            tasks.call(words)


def _steps_to_run(
    context: Context, steps: Sequence[Step], change: Change | None
) -> list[list[str]]:
    """Return the command line of each step whose `when` applies to this run."""
    applies = {
        "always": True,
        "weekly": context.settings.middleware.weekly,
        "release": change and change.is_release and not change.skip,
    }
    return [values.words(step.task) for step in steps if applies[step.when]]


def slurm_batch(
    context: Context, command: str, name: str | None, nodes: int, cores: int, *, detach: bool
) -> None:
    """Run shell code as one Slurm job, and report it."""
    name = name or f"batch-{short_digest(command)}"
    argv = shell_command(command, pipefail=context.settings.pipeline.pipefail)
    job = Job(name, argv, nodes=nodes, cores=cores)
    _run_on_slurm(context, [job], f"slurm({name})", detach=detach)


def slurm_build(
    context: Context, modes: Sequence[str], flags: Mapping[str, object], *, detach: bool
) -> None:
    """Run `build` with these flags in each mode, as a Slurm job for each."""
    settings, jobs = context.settings, []
    recipe = settings.recipes[settings.project]
    known, plain = modes_of(recipe), plain_modes_of(recipe)
    default_modes = settings.matrix.modes if settings.project == "libfabric" else plain
    label = "-".join(
        filter(None, [settings.project, compiler_label(settings.compiler), settings.hardware])
    )
    for mode in dict.fromkeys(modes or default_modes):
        if mode not in known:
            raise UsageError(f"--modes: {unknown('mode', mode, known)}")
        words = Invocation("", "build", flags, {}).words(mode=mode)
        jobs.append(Job(f"{label}-{mode}", words, is_task=True, has_report=True))
    _run_on_slurm(context, jobs, f"slurm-build({label})", detach=detach)


def _run_on_slurm(context: Context, jobs: Sequence[Job], title: str, *, detach: bool) -> None:
    options = replace(context.settings.pipeline, scheduler="slurm")
    limits = {name: getattr(options, name) for name in ("timeout", "silence", "retries")}
    jobs = [replace(job, **limits) for job in jobs]
    lifecycle.run_jobs(context.with_settings(pipeline=options), jobs, title, detach=detach)
