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

from fabci.config.notations import Count, Text, Words
from fabci.config.pipeline import Job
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
from fabci.pipelines.schedulers.qstat import (
    Attributes,
    PbsFlavour,
    has_finished,
    number_of,
    status_of,
)
from fabci.pipelines.schedulers.slurm import SLURM_VARIABLES, inherited_variables_to_unset
from fabci.pipelines.schedulers.tools import ToolOutput, call, chunks, require, scheduler_error

_JOB_ID = re.compile(r"^\s*(\d+(?:\.[\w.@:-]+)?)\s*$", re.MULTILINE)
_VERSIONS: dict[PbsFlavour, str] = {
    "pro": r"pbs_version",
    "torque": r"(?m)^[Vv]ersion: ",
    "slurm": r"Unknown option: version",
}
_JOB_IS_GONE = r"Unknown Job Id|Invalid job id|has (already )?finished|invalid for state"
_NO_HISTORY = re.compile(r"not configured to maintain job history|job_history_enable")
_ONLY_IN_HISTORY = "use -x or -H"
_EXIT_UNKNOWN = 153
_ATTRIBUTES_WITH_MARKER = ("variable_list", "submit_arguments", "submit_args")

_LONGEST_NAME = 236
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
# These describe the machine, the shell or the job that fabci runs in. The new job has its own.
_NOT_EXPORTED = re.compile(
    r"PBS_(?!CONF_FILE$|DEFAULT$|SERVER$).*|SLURM_(?!CONF).*|ENVIRONMENT|NCPUS|TMPDIR"
    r"|CUDA_VISIBLE_DEVICES|HOSTNAME|PWD|OLDPWD|SHLVL|_|SHELLOPTS|BASHOPTS|E?UID|PPID"
)


@dataclasses.dataclass(frozen=True)
class Pbs:
    """Options for every job that is submitted to PBS."""

    flavour: PbsFlavour | None = None
    """Which PBS this is. By default it is read from `qstat --version`."""
    queue: Text | None = None
    account: Text | None = None
    node_cores: Count | None = None
    """The cores of a node, for jobs that take whole nodes. PBS cannot ask for all of them."""
    options: Words = dataclasses.field(default_factory=list)


@scheduler("pbs", options=Pbs)
class PbsScheduler(Scheduler):
    """A job's id is what qsub printed, such as `812.server`."""

    # Slurm's are for the PBS commands that come with Slurm.
    variables = ("PBS_CONF_FILE", "PBS_DEFAULT", "PBS_SERVER", *SLURM_VARIABLES)

    def __init__(self, options: Pbs) -> None:
        self._options = options
        self._env = {**inherited_variables_to_unset(), "PBS_QSTAT_NO_COMPLETE": None}
        self._held: set[str] = set()
        self._has_history = self._has_json = True
        """Both are assumed until PBS Pro shows otherwise."""

    @functools.cached_property
    def flavour(self) -> PbsFlavour:
        """Which PBS this is, from the settings or else from `qstat --version`."""
        if self._options.flavour:
            return self._options.flavour
        answer = self._call("qstat", "--version")  # This does not contact the server.
        for flavour, sign in _VERSIONS.items():
            if re.search(sign, f"{answer.out}\n{answer.err}"):
                return flavour
        detail = (answer.out + answer.err).strip().partition("\n")[0]
        raise InfrastructureError(
            f"`qstat --version` does not tell which PBS this is ({detail!r}). Set pbs.flavour"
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
            argv,
            self._env,
            cwd=submission.directory,
            text=wrapper_script(submission),
            is_submission=True,
        )
        if found := _JOB_ID.findall(answer.out):
            self._held.add(found[-1])
            own = submission.directory / _own_output(submission.job)
            own.unlink(missing_ok=True)  # of an earlier attempt, since this one is still held
            return JobHandle(found[-1], log_of(submission, number_of(found[-1])), own)
        if (again := self._without_ended_parents(submission)).after != submission.after:
            return self.submit(again)
        cause = answer.error_text if answer.status else f"no job id in {answer.out.strip()!r}"
        raise scheduler_error(f"qsub did not take it: {cause}")

    def release(self, ids: Sequence[str]) -> None:
        self._held.difference_update(ids)
        for chunk in chunks(ids):
            # A job that has been deleted meanwhile is reported by the next poll.
            if failure := self._call("qrls", *chunk).failure_apart_from(_JOB_IS_GONE):
                raise scheduler_error(f"qrls failed: {failure}")

    def poll(self, ids: Sequence[str]) -> Mapping[str, JobStatus] | None:
        if not ids:
            require("qstat")
            return {}
        if (jobs := self._query_pro(ids) if self.flavour == "pro" else self._query(ids)) is None:
            return None
        known = {one: status_of(job, self.flavour) for one, job in jobs.items()}
        return {one: known.get(one, JobStatus(JobState.VANISHED)) for one in ids}

    def cancel(self, ids: Sequence[str]) -> None:
        for chunk in chunks(ids):
            self._call("qdel", *chunk)

    def unfinished_jobs(self, directory: Path, ids: Sequence[str]) -> list[str] | None:
        """Search for jobs that carry the directory's `run_marker`, the same way in every flavour.

        Where qstat shows no attribute that could hold the marker, the recorded ids decide.
        """
        try:
            if (listed := self._call("qselect", "-u", getpass.getuser())).status:
                return None
            candidates = [*_JOB_ID.findall(listed.out), *ids]
        except MissingPart:
            candidates = list(ids)
        unique = list({number_of(one): one for one in candidates}.values())
        if (jobs := self._query(unique) if unique else {}) is None:
            return None
        marker, recorded = run_marker(directory), set(ids)

        def is_ours(one: str, job: Attributes) -> bool:
            shown = [job[name] for name in _ATTRIBUTES_WITH_MARKER if name in job]
            return any(marker in text for text in shown) if shown else one in recorded

        return [one for one, job in jobs.items() if is_ours(one, job) and not has_finished(job)]

    def _without_ended_parents(self, submission: Submission) -> Submission:
        """Drop the dependencies on jobs that have ended.

        PBS may refuse or delete a job that names one. The job's script checks their results itself.
        """
        released = [one for one in submission.after if one not in self._held]
        statuses = (self.poll(released) or {}) if released else {}
        ended = {one for one, status in statuses.items() if status.state.is_over}
        return dataclasses.replace(
            submission, after=[one for one in submission.after if one not in ended]
        )

    def _query_pro(self, ids: Sequence[str]) -> dict[str, Attributes] | None:
        """Query PBS Pro as JSON, or as text. If only text works, JSON is not tried again."""
        if self._has_json:
            answer = self._query_with_history("-f", "-F", "json", *ids)
            if (jobs := _if_complete(ids, qstat.read_json(answer.out) or {}, answer)) is not None:
                return jobs
        answer = self._query_with_history("-f", *ids)
        jobs = _if_complete(ids, qstat.read_text(answer.out), answer)
        self._has_json &= jobs is None
        return jobs

    def _query_with_history(self, *words: str) -> ToolOutput:
        """Run qstat with `-x` if the server keeps a job history, and remember whether it does.

        On a server without one, `-x` shows no job at all, and exits with 0.
        """
        answer = self._call("qstat", *["-x"] * self._has_history, *words)
        if _NO_HISTORY.search(answer.err) if self._has_history else _ONLY_IN_HISTORY in answer.err:
            self._has_history = not self._has_history
            return self._call("qstat", *["-x"] * self._has_history, *words)
        return answer

    def _query(self, ids: Sequence[str]) -> dict[str, Attributes] | None:
        answer = self._call("qstat", "-f", *ids)
        return _if_complete(ids, qstat.read_text(answer.out), answer)

    def _call(self, *argv: str) -> ToolOutput:
        return call(argv, self._env)


def _if_complete(
    ids: Sequence[str], jobs: Mapping[str, Attributes], answer: ToolOutput
) -> dict[str, Attributes] | None:
    """Return the attributes of the jobs that qstat showed, by the ids that were asked for.

    Returns None if a job is missing that the server did not declare gone, as in an outage.
    """
    shown = {number_of(one): job for one, job in jobs.items() if "job_state" in job}
    found = {one: shown[number_of(one)] for one in ids if number_of(one) in shown}
    missing = {number_of(one) for one in ids} - set(shown) - qstat.unknown_jobs(answer.err)
    missing -= set(re.findall(rf"(\d+)\S* Job has finished, {_ONLY_IN_HISTORY}", answer.err))
    # Slurm's qstat passes over the jobs that it does not know.
    is_slurms = "Job Id:\t" in answer.out or (answer.status == _EXIT_UNKNOWN and not answer.err)
    return found if not missing or (is_slurms and answer.status in (0, _EXIT_UNKNOWN)) else None


def run_marker(directory: Path) -> str:
    """Return the variable that identifies the jobs whose scripts are in `directory`."""
    return f"SUBMITTED_BY_FABCI={short_digest(str(directory.absolute()), 16)}"


def log_of(submission: Submission, number: str) -> Path:
    return submission.directory / f"{file_name(submission.job.name)}-{number}.out"


def _own_output(job: Job) -> str:
    """Return the name of PBS's output file, which gets what `pbsdsh` starts and PBS's messages."""
    return f"{file_name(job.name)}.pbs"


def qsub_arguments(submission: Submission, options: Pbs, flavour: PbsFlavour) -> list[str]:
    """Return the qsub command, to run in the submission's directory on `wrapper_script`."""
    job = submission.job
    if "," in (queue := job.partition or options.queue or ""):
        raise UsageError(
            f'job "{job.name}": PBS takes one queue, not "{queue}". '
            "Name one in [pipeline.partitions] or pbs.queue"
        )
    output = _own_output(job)  # relative: PBS reads a host name before a colon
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
    if flavour == "slurm":  # Its qstat shows no variables, and its qsub needs a file name.
        return [*argv, *options.options, *job.options, "/dev/stdin"]
    argv += ["-S", "/bin/sh", "-v", run_marker(Path(submission.command.argv[0]).parent)]
    return [*argv, *options.options, *job.options]


def wrapper_script(submission: Submission) -> str:
    """Return the script that qsub reads, which sets up the job's environment and log.

    It holds secrets, so it must not be stored. `qsub -V` is no alternative: it shows them in qstat,
    and garbles some values. The script writes the log itself, because PBS delivers output only when
    the job has ended.
    """
    command, log = submission.command, log_of(submission, "\0").absolute()
    before, after = map(_quote, str(log).split("\0"))
    lines = [
        "#!/bin/sh",
        "set -- ${PBS_JOBID:-$SLURM_JOB_ID}",
        f'exec >{before}"${{1%%.*}}"{after} 2>&1',
        f"cd {_quote(str(command.cwd or Path.cwd()))} || exit",
    ]
    own = {name: value for name, value in os.environ.items() if not _NOT_EXPORTED.fullmatch(name)}
    for name, value in {**own, **command.env}.items():
        if _NAME.fullmatch(name):
            lines.append(f"unset {name}" if value is None else f"export {name}={_quote(value)}")
    if submission.job.nodes > 1:
        lines.append('[ -z "$PBS_NODEFILE" ] || export FABCI_HOSTS="${FABCI_HOSTS:-$PBS_NODEFILE}"')
    return "\n".join([*lines, f"exec {' '.join(map(_quote, command.argv))}", ""])


def _quote(text: str) -> str:
    """Quote text for sh without a literal carriage return, which PBS may refuse as a DOS file."""
    return "\"$(printf '\\r')\"".join(map(shlex.quote, text.split("\r")))


def _job_name(name: str, flavour: PbsFlavour) -> str:
    """Replace the characters that this PBS forbids in a job's name."""
    forbidden = r"[^!-~]+" if flavour == "torque" else r"[^A-Za-z0-9_+-]+"
    allowed = re.sub(forbidden, "_", name).strip("_")
    return (allowed if allowed[:1].isalpha() else f"j{allowed}")[:_LONGEST_NAME]


def _resources(job: Job, options: Pbs, flavour: PbsFlavour) -> list[str]:
    """Return qsub's arguments for the job's nodes, cores and time limit."""
    is_exclusive = job.takes_whole_nodes
    cores = job.cores or (is_exclusive and options.node_cores) or 1
    limits = [f"walltime={_walltime(job.timeout)}"] if job.timeout else []
    if flavour != "pro":  # Use a single -l, since Slurm's qsub keeps only the last one.
        whole = ["-n"] if is_exclusive and flavour == "torque" else []
        return ["-l", ",".join([f"nodes={job.nodes}:ppn={cores}", *limits]), *whole]
    place = ":".join(["scatter"] * (job.nodes > 1) + ["excl"] * is_exclusive)
    wanted = [f"select={job.nodes}:ncpus={cores}:mpiprocs={cores}"]
    wanted += [f"place={place}"] if place else []
    return [word for one in (*wanted, *limits) for word in ("-l", one)]


def _walltime(seconds: float) -> str:
    minutes, rest = divmod(math.ceil(seconds), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{rest:02}"
