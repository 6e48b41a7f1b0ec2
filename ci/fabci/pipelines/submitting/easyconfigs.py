"""Asks EasyBuild which easyconfigs have to be built, and makes the `eb` command for their jobs."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from fabci.config.pipeline import Submit
from fabci.context.context import Context
from fabci.execution.files import short_digest
from fabci.model.commands import Command
from fabci.model.errors import InfrastructureError, UsageError
from fabci.model.text import excerpt
from fabci.pipelines.shell_code import always_quoted, escape_template
from fabci.pipelines.submitting.easybuild_query import (
    EasybuildOption,
    EasybuildReply,
    EasybuildRequest,
)
from fabci.pipelines.submitting.packages import PackageBuild, Resolution, unused_name
from fabci.results.report_file import INTERNAL_DIR

# These options have already decided which jobs to run. Passed on to a job, they would make it
# submit more jobs, or change one of its dependencies.
_NOT_FOR_JOBS = re.compile(r"--(enable-|disable-)?(job|robot|try)(-.*)?|--hidden|--easystack")
_BAD_OPTION = 2


def resolve(context: Context, specs: Sequence[str], *, prepare: bool, for_jobs: bool) -> Resolution:
    """Return what has to be built for these easyconfigs.

    `prepare` downloads the sources. `for_jobs` stores the easyconfigs that EasyBuild generated, so
    that jobs can read them.
    """
    reply = _run_query(context, specs, prepare=prepare)
    submit = _with_job_options(context.settings.submit, reply)
    generated = {Path(one.path).name: one.text for one in reply.easyconfigs if one.text}
    generated_directory = (
        context.report.out.path.absolute()
        / INTERNAL_DIR
        / f"easyconfigs-{short_digest(str(generated), 12)}"
    )
    if generated and for_jobs:
        with context.report.out.claim(generated_directory.name):
            generated_directory.mkdir(exist_ok=True)
            for name, text in generated.items():
                (generated_directory / name).write_text(text, "utf-8")
    packages: dict[str, PackageBuild] = {}
    for one in reply.easyconfigs:
        packages[one.module] = PackageBuild(
            unused_name(one.name, [other.name for other in packages.values()]),
            str(generated_directory / Path(one.path).name) if one.text else one.path,
            [packages[need].name for need in dict.fromkeys(one.needs) if need in packages],
            ["--hidden"] * one.hidden,
        )
    options = " ".join(_forwarded(reply.options, submit))
    directory, eb = shlex.quote(str(Path.cwd())), submit.command or _eb()
    template = (
        f"cd {escape_template(directory)} && {escape_template(eb)} "
        f"%(spec)s {escape_template(options)} %(add_opts)s --testoutput=%(output_dir)s"
    )
    # A job resolves no dependencies, but still has to find its toolchain's easyconfig.
    env = {
        "EASYBUILD_ROBOT_PATHS": os.pathsep.join(
            [str(generated_directory)] * bool(generated) + reply.robot
        )
    }
    env |= {} if submit.command else {"EB_PYTHON": sys.executable}
    return Resolution(
        list(packages.values()),
        reply.installed,
        replace(context.settings, submit=submit),
        options,
        template,
        env,
        log_variable="" if reply.has_log_directory else "EASYBUILD_TMP_LOGDIR",
    )


def _run_query(context: Context, specs: Sequence[str], *, prepare: bool) -> EasybuildReply:
    """Run `easybuild_query` in a process of its own, and raise any problem that it reports."""
    submit, limit = context.settings.submit, context.settings.build.timeout
    for path in (path for path in submit.robot if not Path(path).is_dir()):
        raise UsageError(f"--robot: {path} is not a directory")
    request = EasybuildRequest(
        list(specs),
        submit.options,
        submit.robot,
        submit.force,
        submit.retain_all_deps,
        prepare,
        submit.pre_create_installdir,
    )
    with context.supervisor.scratch() as scratch:
        request_file, reply_file, log = (
            scratch.resolve() / name for name in ("request", "reply", "log")
        )
        request_file.write_bytes(msgspec.json.encode(request))
        argv = [
            sys.executable,
            "-m",
            f"{__package__}.easybuild_query",
            str(request_file),
            str(reply_file),
        ]
        env = {"TMPDIR": str(request_file.parent), "FANCYLOGGER_IGNORE_MPI4PY": "1"}
        ended = context.supervisor.run(Command(argv, env, Path.cwd()), log, limit)
        if ended.stopped:
            raise InfrastructureError(f"EasyBuild took over {limit:g} s. Raise build.timeout")
        if not reply_file.exists():
            output = excerpt(log).strip()
            if ended.status == _BAD_OPTION:
                raise UsageError(f"--options: EasyBuild: {output.rpartition('error: ')[2]}")
            raise InfrastructureError(f"EasyBuild ended with {ended} and no answer:\n{output}")
        reply = msgspec.json.decode(reply_file.read_bytes(), type=EasybuildReply)
    if reply.problem:
        raise (UsageError if reply.is_usage else InfrastructureError)(reply.problem)
    return reply


def _with_job_options(submit: Submit, reply: EasybuildReply) -> Submit:
    """Fill in what `[submit]` leaves unset from the site's EasyBuild configuration."""
    return replace(
        submit,
        cores=submit.cores or reply.cores,
        walltime=submit.walltime or (reply.hours and 3600.0 * reply.hours) or None,
        command=submit.command or reply.command,
        output_dir=submit.output_dir or reply.output_dir,
    )


def _forwarded(options: Sequence[EasybuildOption], submit: Submit) -> Iterator[str]:
    """Yield the options for each job's `eb`, quoted for the shell."""
    for name, value in options:
        if not _NOT_FOR_JOBS.fullmatch(name):
            yield name if value is None else f"{name}={always_quoted(value)}"
    if submit.force:
        yield "--rebuild"
    yield "--disable-job"  # EasyBuild's configuration may turn it on


def _eb() -> str:
    """Return the `eb` of the EasyBuild that was queried, whose environment may not be active."""
    beside, on_path = Path(sys.executable).with_name("eb"), shutil.which("eb")
    if beside.exists() and not (on_path and beside.samefile(on_path)):
        return shlex.quote(str(beside))
    return "eb"
