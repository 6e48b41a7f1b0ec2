"""PBS Pro, OpenPBS and Torque, through qsub, qrls, qstat and qdel."""

import dataclasses
import functools
import getpass
import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from fabci.config.pipeline import Job, Pbs, PbsFlavour
from fabci.execution.files import file_name, short_digest
from fabci.model.errors import InfrastructureError, MissingPart, UsageError
from fabci.pipelines.schedulers import qstat
from fabci.pipelines.schedulers.api import (
    JobHandle,
    JobState,
    JobStatus,
    Scheduler,
    Submission,
    scheduler,
)
from fabci.pipelines.schedulers.qstat import Attributes, has_finished, number_of, status_of
from fabci.pipelines.schedulers.slurm import SLURM_VARIABLES, scrubbed_variables
from fabci.pipelines.schedulers.tools import Answer, call, chunks, refusal, require

_ID = re.compile(r"^\s*(\d+(?:\.[\w.@:-]+)?)\s*$", re.MULTILINE)
_VERSIONS: dict[PbsFlavour, str] = {
    "pro": r"pbs_version",
    "torque": r"(?m)^[Vv]ersion: ",
    "slurm": r"Unknown option: version",
}
_GONE = r"Unknown Job Id|Invalid job id|has (already )?finished|invalid for state"
_NO_HISTORY = re.compile(r"not configured to maintain job history|job_history_enable")
_ONLY_IN_HISTORY = "use -x or -H"
_EXIT_UNKNOWN = 153
_SHOW_THE_MARK = ("variable_list", "submit_arguments", "submit_args")

_LONGEST_NAME = 236
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
# These describe the machine, the shell or the job that fabci runs in. The new job has its own.
_NOT_CARRIED = re.compile(
    r"PBS_(?!CONF_FILE$|DEFAULT$|SERVER$).*|SLURM_(?!CONF).*|ENVIRONMENT|NCPUS|TMPDIR"
    r"|CUDA_VISIBLE_DEVICES|HOSTNAME|PWD|OLDPWD|SHLVL|_|SHELLOPTS|BASHOPTS|E?UID|PPID"
)


@scheduler("pbs", options=Pbs)
class PbsScheduler(Scheduler):
    """An id is what qsub printed, such as `812.server`."""

    # Slurm's are for the PBS commands that come with Slurm.
    variables = ("PBS_CONF_FILE", "PBS_DEFAULT", "PBS_SERVER", *SLURM_VARIABLES)

    def __init__(self, options: Pbs) -> None:
        self._options = options
        self._env = {**scrubbed_variables(), "PBS_QSTAT_NO_COMPLETE": None}
        self._held: set[str] = set()
        self._has_history = self._has_json = True
        """Until Pro shows otherwise."""

    @functools.cached_property
    def flavour(self) -> PbsFlavour:
        if self._options.flavour:
            return self._options.flavour
        answer = self._call("qstat", "--version")  # which asks no server
        for flavour, sign in _VERSIONS.items():
            if re.search(sign, f"{answer.out}\n{answer.err}"):
                return flavour
        said = (answer.out + answer.err).strip().partition("\n")[0]
        raise InfrastructureError(
            f"`qstat --version` does not tell which PBS this is ({said!r}). Set pbs.flavour"
        )

    def describe(self, submission: Submission) -> str:
        try:
            flavour = self.flavour
        except MissingPart:
            flavour = "pro"
        return shlex.join(qsub_arguments(submission, self._options, flavour))

    def submit(self, submission: Submission) -> JobHandle:
        submission = self._without_ended_parents(submission)
        argv = qsub_arguments(submission, self._options, self.flavour)
        answer = call(
            argv, self._env, cwd=submission.directory, text=wrapper(submission), is_submission=True
        )
        if found := _ID.findall(answer.out):
            self._held.add(found[-1])
            return JobHandle(found[-1], log_of(submission, number_of(found[-1])))
        if (again := self._without_ended_parents(submission)).after != submission.after:
            return self.submit(again)
        cause = answer.complaint if answer.status else f"no job id in {answer.out.strip()!r}"
        raise refusal(f"qsub did not take it: {cause}")

    def release(self, ids: Sequence[str]) -> None:
        self._held.difference_update(ids)
        for some in chunks(ids):
            # A job that has been deleted meanwhile is reported by the next poll.
            if failure := self._call("qrls", *some).failure_apart_from(_GONE):
                raise refusal(f"qrls failed: {failure}")

    def poll(self, ids: Sequence[str]) -> Mapping[str, JobStatus] | None:
        if not ids:
            require("qstat")
            return {}
        if (jobs := self._ask_pro(ids) if self.flavour == "pro" else self._ask(ids)) is None:
            return None
        known = {one: status_of(job, self.flavour) for one, job in jobs.items()}
        return {one: known.get(one, JobStatus(JobState.VANISHED)) for one in ids}

    def cancel(self, ids: Sequence[str]) -> None:
        for some in chunks(ids):
            self._call("qdel", *some)

    def unfinished_jobs(self, directory: Path, ids: Sequence[str]) -> list[str] | None:
        """Jobs with the directory's mark. That finds one whose id was never written down, and
        spares one that has since been given an id of ours. It works the same in every flavour."""
        try:
            if (listed := self._call("qselect", "-u", getpass.getuser())).status:
                return None
            candidates = [*_ID.findall(listed.out), *ids]
        except MissingPart:
            candidates = list(ids)
        unique = list({number_of(one): one for one in candidates}.values())
        if (jobs := self._ask(unique) if unique else {}) is None:
            return None
        mark, recorded = mark_of(directory), set(ids)

        def is_ours(one: str, job: Attributes) -> bool:
            shown = [job[name] for name in _SHOW_THE_MARK if name in job]
            return any(mark in text for text in shown) if shown else one in recorded

        return [one for one, job in jobs.items() if is_ours(one, job) and not has_finished(job)]

    def _without_ended_parents(self, submission: Submission) -> Submission:
        """PBS may refuse or delete a job that names one. Its script checks their results."""
        released = [one for one in submission.after if one not in self._held]
        statuses = (self.poll(released) or {}) if released else {}
        ended = {one for one, status in statuses.items() if status.state.is_over}
        return dataclasses.replace(
            submission, after=[one for one in submission.after if one not in ended]
        )

    def _ask_pro(self, ids: Sequence[str]) -> dict[str, Attributes] | None:
        """What fails once while the server answers, history or JSON, is not asked for again."""
        if self._has_json:
            answer = self._ask_history("-f", "-F", "json", *ids)
            if (jobs := _complete(ids, qstat.read_json(answer.out) or {}, answer)) is not None:
                return jobs
        answer = self._ask_history("-f", *ids)
        jobs = _complete(ids, qstat.read_text(answer.out), answer)
        self._has_json &= jobs is None
        return jobs

    def _ask_history(self, *words: str) -> Answer:
        """Without history, `-x` shows no job at all, and exits with 0."""
        answer = self._call("qstat", *["-x"] * self._has_history, *words)
        if _NO_HISTORY.search(answer.err) if self._has_history else _ONLY_IN_HISTORY in answer.err:
            self._has_history = not self._has_history
            return self._call("qstat", *["-x"] * self._has_history, *words)
        return answer

    def _ask(self, ids: Sequence[str]) -> dict[str, Attributes] | None:
        answer = self._call("qstat", "-f", *ids)
        return _complete(ids, qstat.read_text(answer.out), answer)

    def _call(self, *argv: str) -> Answer:
        return call(argv, self._env)


def _complete(
    ids: Sequence[str], jobs: Mapping[str, Attributes], answer: Answer
) -> dict[str, Attributes] | None:
    """The jobs by our ids, less those that are gone. None unless that accounts for every one."""
    shown = {number_of(one): job for one, job in jobs.items() if "job_state" in job}
    found = {one: shown[number_of(one)] for one in ids if number_of(one) in shown}
    missing = {number_of(one) for one in ids} - set(shown) - qstat.unknown_jobs(answer.err)
    missing -= set(re.findall(rf"(\d+)\S* Job has finished, {_ONLY_IN_HISTORY}", answer.err))
    # Slurm's qstat passes over the jobs that it does not know.
    is_slurms = "Job Id:\t" in answer.out or (answer.status == _EXIT_UNKNOWN and not answer.err)
    return found if not missing or (is_slurms and answer.status in (0, _EXIT_UNKNOWN)) else None


def mark_of(directory: Path) -> str:
    """What qstat shows of every job whose script is in `directory`."""
    return f"SUBMITTED_BY_FABCI={short_digest(str(directory.absolute()), 16)}"


def log_of(submission: Submission, number: str) -> Path:
    return submission.directory / f"{file_name(submission.job.name)}-{number}.out"


def qsub_arguments(submission: Submission, options: Pbs, flavour: PbsFlavour) -> list[str]:
    """To be run in the submission's directory, with `wrapper` as its standard input."""
    job = submission.job
    if "," in (queue := job.partition or options.queue or ""):
        raise UsageError(
            f'job "{job.name}": PBS takes one queue, not "{queue}". '
            "Name one in [pipeline.partitions] or pbs.queue"
        )
    output = f"{file_name(job.name)}.pbs"  # relative: PBS reads a host name before a colon
    if flavour == "slurm":
        output = str(submission.directory.absolute() / output).replace("%", "%%")
    chosen = {
        "-N": _job_name(job.name, flavour),
        "-o": output,
        "-q": queue,
        "-A": options.account,
        "-W": ":".join(["depend=afterok", *submission.after]) if submission.after else None,
    }
    argv = ["qsub", "-h", "-r", "n", "-j", "oe"]
    for flag, value in chosen.items():
        if value:  # Slurm's qsub pastes its arguments into a shell command
            argv += [flag, shlex.quote(value) if flavour == "slurm" else value]
    argv += _resources(job, options, flavour)
    if flavour == "slurm":  # it shows no variables, and wants a file name
        return [*argv, *options.options, *job.options, "/dev/stdin"]
    argv += ["-S", "/bin/sh", "-v", mark_of(Path(submission.command.argv[0]).parent)]
    return [*argv, *options.options, *job.options]


def wrapper(submission: Submission) -> str:
    """It holds secrets. `qsub -V` would show them in qstat, and garbles some values.

    It writes the log itself, because PBS delivers output only when the job has ended.
    """
    command, log = submission.command, log_of(submission, "\0").absolute()
    before, after = map(_word, str(log).split("\0"))
    lines = [
        "#!/bin/sh",
        "set -- ${PBS_JOBID:-$SLURM_JOB_ID}",
        f'exec >{before}"${{1%%.*}}"{after} 2>&1',
        f"cd {_word(str(command.cwd or Path.cwd()))} || exit",
    ]
    own = {name: value for name, value in os.environ.items() if not _NOT_CARRIED.fullmatch(name)}
    for name, value in {**own, **command.env}.items():
        if _NAME.fullmatch(name):
            lines.append(f"unset {name}" if value is None else f"export {name}={_word(value)}")
    if submission.job.nodes > 1:
        lines.append('[ -z "$PBS_NODEFILE" ] || export FABCI_HOSTS="${FABCI_HOSTS:-$PBS_NODEFILE}"')
    return "\n".join([*lines, f"exec {' '.join(map(_word, command.argv))}", ""])


def _word(text: str) -> str:
    """Without a carriage return, for which a script may be refused as a DOS file."""
    return "\"$(printf '\\r')\"".join(map(shlex.quote, text.split("\r")))


def _job_name(name: str, flavour: PbsFlavour) -> str:
    forbidden = r"[^!-~]+" if flavour == "torque" else r"[^A-Za-z0-9_+-]+"
    allowed = re.sub(forbidden, "_", name).strip("_")
    return (allowed if allowed[:1].isalpha() else f"j{allowed}")[:_LONGEST_NAME]


def _resources(job: Job, options: Pbs, flavour: PbsFlavour) -> list[str]:
    is_exclusive = job.takes_whole_nodes
    cores = job.cores or (is_exclusive and options.node_cores) or 1
    limits = [f"walltime={_walltime(job.timeout)}"] if job.timeout else []
    if flavour != "pro":  # in one list, since Slurm's qsub keeps only the last
        whole = ["-n"] if is_exclusive and flavour == "torque" else []
        return ["-l", ",".join([f"nodes={job.nodes}:ppn={cores}", *limits]), *whole]
    place = ":".join(["scatter"] * (job.nodes > 1) + ["excl"] * is_exclusive)
    wanted = [f"select={job.nodes}:ncpus={cores}:mpiprocs={cores}"]
    wanted += [f"place={place}"] if place else []
    return [word for one in (*wanted, *limits) for word in ("-l", one)]


def _walltime(seconds: float) -> str:
    minutes, rest = divmod(math.ceil(seconds), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{rest:02}"
