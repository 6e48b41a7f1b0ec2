"""What qsub is given: its arguments, and a script around that of the job."""

import math
import os
import re
import shlex
from pathlib import Path

from fabci.config.pipeline import Job, Pbs, PbsFlavour
from fabci.execution.files import file_name, short_digest
from fabci.model.errors import UsageError
from fabci.pipelines.schedulers.protocol import Submission

_LONGEST_NAME = 236
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
# These describe the machine, the shell or the job that fabci runs in. The new job has its own.
_NOT_CARRIED = re.compile(
    r"PBS_(?!CONF_FILE$|DEFAULT$|SERVER$).*|SLURM_(?!CONF).*|ENVIRONMENT|NCPUS|TMPDIR"
    r"|CUDA_VISIBLE_DEVICES|HOSTNAME|PWD|OLDPWD|SHLVL|_|SHELLOPTS|BASHOPTS|E?UID|PPID"
)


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
