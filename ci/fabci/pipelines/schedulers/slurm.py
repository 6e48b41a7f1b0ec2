"""Slurm, through sbatch, scontrol, squeue and scancel. sacct is used if it works."""

import math
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fabci.config.notations import Text, Words
from fabci.execution.files import file_name
from fabci.model.errors import InfrastructureError, UsageError
from fabci.pipelines.schedulers.api import (
    JobHandle,
    JobState,
    JobStatus,
    Scheduler,
    Submission,
    scheduler,
)
from fabci.pipelines.schedulers.tools import ToolOutput, call, chunks, require, scheduler_error

_JOB_ID = re.compile(
    r"^(?:(\d+)(?:;(\S+))?|Submitted batch job (\d+)(?: on cluster (\S+))?)\s*$", re.MULTILINE
)
_STATES = {
    **dict.fromkeys(("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD"), JobState.PENDING),
    **dict.fromkeys(("REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT"), JobState.PENDING),
    **dict.fromkeys(("COMPLETED", "FAILED"), JobState.ENDED),
    **dict.fromkeys(("TIMEOUT", "DEADLINE"), JobState.TIMEOUT),
    **dict.fromkeys(("NODE_FAIL", "BOOT_FAIL"), JobState.NODE_FAIL),
    **dict.fromkeys(("CANCELLED", "REVOKED"), JobState.CANCELLED),
    "OUT_OF_MEMORY": JobState.OUT_OF_MEMORY,
    "PREEMPTED": JobState.PREEMPTED,
}
_CAN_NEVER_START = ("DependencyNeverSatisfied",)
# If inherited, these would filter the queue, or give a job the CPU binding of fabci's own job.
_UNSET_PREFIXES = ("SLURM_", "SQUEUE_", "SCANCEL_", "SACCT_", "SBATCH_WAIT", "SBATCH_ARRAY")
SLURM_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS")
"""The variables that say which cluster to talk to."""
_JOB_IS_GONE = r"already finished|Invalid job id"


def inherited_variables_to_unset() -> dict[str, None]:
    """Return the changes to the environment that hide an enclosing Slurm job from ours."""
    inherited = (name for name in os.environ if name.startswith(_UNSET_PREFIXES))
    return {name: None for name in inherited if name not in (*SLURM_VARIABLES, "SLURM_JWT")}


@dataclass(frozen=True)
class Slurm:
    """Options for every job that is submitted to Slurm."""

    partition: Text | None = None
    account: Text | None = None
    options: Words = field(default_factory=list)


@scheduler("slurm", options=Slurm)
class SlurmScheduler(Scheduler):
    """A job's id is Slurm's number, followed by `;CLUSTER` if sbatch named a cluster."""

    variables = SLURM_VARIABLES

    def __init__(self, options: Slurm) -> None:
        self._options = options
        self._env = inherited_variables_to_unset()

    def describe(self, submission: Submission) -> str:
        return shlex.join(self._sbatch(submission))

    def submit(self, submission: Submission) -> JobHandle:
        answer = call(
            self._sbatch(submission), {**self._env, **submission.command.env}, is_submission=True
        )
        if not (found := _JOB_ID.findall(answer.out)):
            cause = answer.error_text if answer.status else f"no job id in {answer.out.strip()!r}"
            raise scheduler_error(f"sbatch did not take it: {cause}")
        number, cluster = found[-1][0] or found[-1][2], found[-1][1] or found[-1][3]
        log = submission.directory / f"{file_name(submission.job.name)}-{number}.out"
        return JobHandle(f"{number};{cluster}" if cluster else number, log)

    def release(self, ids: Sequence[str]) -> None:
        for cluster, numbers in _by_cluster(ids).items():
            for chunk in chunks(numbers):
                answer = self._call("scontrol", cluster, "release", ",".join(chunk))
                # A job that someone has cancelled meanwhile is reported by the next poll.
                if failure := answer.failure_apart_from(_JOB_IS_GONE):
                    raise scheduler_error(f"scontrol release failed: {failure}")

    def poll(self, ids: Sequence[str]) -> Mapping[str, JobStatus] | None:
        require("squeue")
        statuses = {}
        for cluster, numbers in _by_cluster(ids).items():
            if (rows := self._queue(cluster, "JobID:|,State:|,exit_code:|,Reason:|")) is None:
                return None
            known = {row[0]: _status(row[1], _wait_status(row[2]), row[3]) for row in rows}
            if forgotten := [number for number in numbers if number not in known]:
                known |= self._from_sacct(cluster, forgotten)
            for number in numbers:
                one = known.get(number, JobStatus(JobState.VANISHED))
                statuses[f"{number};{cluster}" if cluster else number] = one
        return statuses

    def cancel(self, ids: Sequence[str]) -> None:
        for cluster, numbers in _by_cluster(ids).items():
            for chunk in chunks(numbers):
                self._call("scancel", cluster, *chunk)

    def unfinished_jobs(self, directory: Path, ids: Sequence[str]) -> list[str] | None:
        """Search the queue for jobs whose script is in `directory`."""
        found = []
        for cluster in {"", *_by_cluster(ids)}:
            if (rows := self._queue(cluster, "JobID:|,State:|,Reason:|,Command:|")) is None:
                return None
            found += [
                f"{row[0]};{cluster}" if cluster else row[0]
                for row in rows
                if row[1] not in _STATES or not _STATES[row[1]].is_over
                if "|".join(row[3:]).startswith(f"{directory}/")
            ]
        return found

    def _sbatch(self, submission: Submission) -> list[str]:
        job, options = submission.job, self._options
        output = submission.directory.absolute() / file_name(job.name)
        if "\\" in str(output):  # sbatch would drop it, and leave %j as it is
            raise UsageError(f"Slurm cannot write to {output.parent}, because of the backslash")
        chosen = {
            "job-name": job.name,
            "nodes": job.nodes,
            "ntasks": job.nodes * (job.cores or 1),
            "ntasks-per-node": job.nodes > 1 and (job.cores or 1),
            "time": job.timeout and math.ceil(job.timeout / 60),
            "output": f"{str(output).replace('%', '%%')}-%j.out",
            "partition": job.partition or options.partition,
            "account": options.account,
            "dependency": submission.after
            and ":".join(["afterok", *(one.partition(";")[0] for one in submission.after)]),
        }
        argv = ["sbatch", "--parsable", "--hold", "--no-requeue", "--export=ALL"]
        argv += [f"--{name}={value}" for name, value in chosen.items() if value]
        argv += ["--exclusive"] if job.takes_whole_nodes else []
        return [*argv, *options.options, *job.options, *submission.command.argv]

    def _queue(self, cluster: str, fields: str) -> list[list[str]] | None:
        """Return the fields of all of this user's jobs, or None if squeue fails.

        It does not ask by id, because squeue refuses a list that has an id that it has forgotten.
        """
        query = ["--noheader", "--all", "--states=all", f"--user={os.getuid()}"]
        answer = self._call("squeue", cluster, *query, f"--Format={fields}")
        rows = ([word.strip() for word in line.split("|")] for line in answer.out.splitlines())
        return None if answer.status else [row for row in rows if len(row) >= 4]

    def _from_sacct(self, cluster: str, numbers: Sequence[str]) -> dict[str, JobStatus]:
        """Return the final states that accounting has for jobs that have left the queue."""
        query = ["-X", "--noheader", "--parsable2", "--format=JobID,State,ExitCode"]
        answer = self._call("sacct", cluster, *query, f"--jobs={','.join(numbers)}", optional=True)
        rows = re.findall(r"^(\d+)\|([A-Z_]+)([^|]*)\|(\d+):(\d+)", answer.out, re.MULTILINE)
        found = {
            number: _status(state, -int(signal) or int(code), (state + more) * bool(more))
            for number, state, more, code, signal in rows
        }
        return {number: status for number, status in found.items() if status.state.is_over}

    def _call(self, tool: str, cluster: str, *words: str, optional: bool = False) -> ToolOutput:
        try:
            return call([tool, *(["-M", cluster] if cluster else []), *words], self._env)
        except InfrastructureError as problem:
            if not optional:
                raise
            return ToolOutput(1, "", str(problem))


def _status(word: str, code: int | None, reason: str) -> JobStatus:
    """Translate Slurm's state, exit code and reason. An unknown state counts as running."""
    state, reason = _STATES.get(word, JobState.RUNNING), "" if reason == "None" else reason
    if state is JobState.PENDING and reason in _CAN_NEVER_START:
        return JobStatus(JobState.NEVER, None, reason)
    if state is JobState.ENDED:  # Slurm has reported FAILED with an exit code of 0
        return JobStatus(state, code or int(word == "FAILED"), word)
    if state.is_over:
        return JobStatus(state, None, reason if reason.startswith(word) else word)
    return JobStatus(state, None, reason)


def _wait_status(text: str) -> int | None:
    """Parse squeue's exit code: the status from wait(2), or `CODE:SIGNAL` in later versions."""
    if found := re.fullmatch(r"(\d+):(\d+)", text):
        return -int(found[2]) or int(found[1])
    return (-(int(text) & 0x7F) or int(text) >> 8) if text.isdecimal() else None


def _by_cluster(ids: Iterable[str]) -> dict[str, list[str]]:
    """Group job numbers by their cluster. The default cluster has the empty name."""
    grouped = defaultdict(list)
    for number, _, cluster in (one.partition(";") for one in ids):
        grouped[cluster].append(number)
    return grouped
