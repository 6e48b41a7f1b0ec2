"""Which easyconfigs are to be built, and with what command. EasyBuild is asked."""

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
from fabci.pipelines.shell_code import always_quoted, literal
from fabci.pipelines.submitting.easybuild_query import (
    EasybuildOption,
    EasybuildReply,
    EasybuildRequest,
)
from fabci.pipelines.submitting.packages import PackageBuild, Resolution, unused_name
from fabci.results.store import LOCKS

# These chose the jobs. In a job, they would submit more, or change a dependency.
_NOT_FOR_JOBS = re.compile(r"--(enable-|disable-)?(job|robot|try)(-.*)?|--hidden|--easystack")
_BAD_OPTION = 2


def resolve(context: Context, specs: Sequence[str], *, prepare: bool, for_jobs: bool) -> Resolution:
    answer = _ask(context, specs, prepare=prepare)
    submit = _with_job_options(context.settings.submit, answer)
    made = {Path(one.path).name: one.text for one in answer.easyconfigs if one.text}
    kept = context.report.out.path.absolute() / LOCKS / f"easyconfigs-{short_digest(str(made), 12)}"
    if made and for_jobs:
        with context.report.out.claim(kept.name):
            kept.mkdir(exist_ok=True)
            for name, text in made.items():
                (kept / name).write_text(text, "utf-8")
    packages: dict[str, PackageBuild] = {}
    for one in answer.easyconfigs:
        packages[one.module] = PackageBuild(
            unused_name(one.name, [other.name for other in packages.values()]),
            str(kept / Path(one.path).name) if one.text else one.path,
            [packages[need].name for need in dict.fromkeys(one.needs) if need in packages],
            ["--hidden"] * one.hidden,
        )
    options = " ".join(_forwarded(answer.options, submit))
    template = (
        f"cd {literal(shlex.quote(str(Path.cwd())))} && {literal(submit.command or _eb())} "
        f"%(spec)s {literal(options)} %(add_opts)s --testoutput=%(output_dir)s"
    )
    # Without resolving anything, a job still reads its toolchain's easyconfig.
    env = {"EASYBUILD_ROBOT_PATHS": os.pathsep.join([str(kept)] * bool(made) + answer.robot)}
    env |= {} if submit.command else {"EB_PYTHON": sys.executable}
    return Resolution(
        list(packages.values()),
        answer.installed,
        replace(context.settings, submit=submit),
        options,
        template,
        env,
        log_variable="" if answer.has_log_directory else "EASYBUILD_TMP_LOGDIR",
    )


def _ask(context: Context, specs: Sequence[str], *, prepare: bool) -> EasybuildReply:
    submit, limit = context.settings.submit, context.settings.build.timeout
    for path in (path for path in submit.robot if not Path(path).is_dir()):
        raise UsageError(f"--robot: {path} is not a directory")
    question = EasybuildRequest(
        list(specs),
        submit.options,
        submit.robot,
        submit.force,
        submit.retain_all_deps,
        prepare,
        submit.pre_create_installdir,
    )
    with context.supervisor.scratch() as scratch:
        asked, answered, log = (scratch.resolve() / name for name in ("question", "answer", "log"))
        asked.write_bytes(msgspec.json.encode(question))
        argv = [sys.executable, "-m", f"{__package__}.easybuild_query", str(asked), str(answered)]
        env = {"TMPDIR": str(asked.parent), "FANCYLOGGER_IGNORE_MPI4PY": "1"}
        ended = context.supervisor.run(Command(argv, env, Path.cwd()), log, limit)
        if ended.stopped:
            raise InfrastructureError(f"EasyBuild took over {limit:g} s. Raise build.timeout")
        if not answered.exists():
            said = excerpt(log).strip()
            if ended.status == _BAD_OPTION:
                raise UsageError(f"--options: EasyBuild: {said.rpartition('error: ')[2]}")
            raise InfrastructureError(f"EasyBuild ended with {ended} and no answer:\n{said}")
        answer = msgspec.json.decode(answered.read_bytes(), type=EasybuildReply)
    if answer.problem:
        raise (UsageError if answer.is_usage else InfrastructureError)(answer.problem)
    return answer


def _with_job_options(submit: Submit, answer: EasybuildReply) -> Submit:
    """A site's EasyBuild configuration may say what fabci's settings do not."""
    return replace(
        submit,
        cores=submit.cores or answer.cores,
        walltime=submit.walltime or (answer.hours and 3600.0 * answer.hours) or None,
        command=submit.command or answer.command,
        output_dir=submit.output_dir or answer.output_dir,
    )


def _forwarded(options: Sequence[EasybuildOption], submit: Submit) -> Iterator[str]:
    for name, value in options:
        if not _NOT_FOR_JOBS.fullmatch(name):
            yield name if value is None else f"{name}={always_quoted(value)}"
    if submit.force:
        yield "--rebuild"
    yield "--disable-job"  # EasyBuild's configuration may turn it on


def _eb() -> str:
    """The one that was asked, though its virtual environment may not be active."""
    beside, on_path = Path(sys.executable).with_name("eb"), shutil.which("eb")
    if beside.exists() and not (on_path and beside.samefile(on_path)):
        return shlex.quote(str(beside))
    return "eb"
