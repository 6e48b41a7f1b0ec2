"""PBS Pro, OpenPBS and Torque, through qsub, qrls, qstat and qdel."""

import dataclasses
import functools
import getpass
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from fabci.config.pipeline import Job, Pbs, PbsFlavour
from fabci.model.errors import InfrastructureError, MissingPart
from fabci.pipelines.schedulers import qstat
from fabci.pipelines.schedulers.pbs_request import log_of, mark_of, qsub_arguments, wrapper
from fabci.pipelines.schedulers.pbs_states import has_finished, status_of
from fabci.pipelines.schedulers.protocol import JobHandle, State, Status, Submission
from fabci.pipelines.schedulers.qstat import Attributes, number_of
from fabci.pipelines.schedulers.slurm import scrubbed_variables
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


class PbsScheduler:
    """An id is what qsub printed, such as `812.server`."""

    name, is_batch = "pbs", True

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

    def has_room(self, job: Job) -> bool:
        return True

    def submit(self, submission: Submission) -> JobHandle:
        submission = self._without_ended_parents(submission)
        argv = qsub_arguments(submission, self._options, self.flavour)
        answer = call(argv, self._env, cwd=submission.directory, text=wrapper(submission))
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

    def poll(self, ids: Sequence[str]) -> Mapping[str, Status] | None:
        if not ids:
            require("qstat")
            return {}
        if (jobs := self._ask_pro(ids) if self.flavour == "pro" else self._ask(ids)) is None:
            return None
        known = {one: status_of(job, self.flavour) for one, job in jobs.items()}
        return {one: known.get(one, Status(State.VANISHED)) for one in ids}

    def cancel(self, ids: Sequence[str]) -> None:
        for some in chunks(ids):
            self._call("qdel", *some)

    def unfinished_below(self, directory: Path, ids: Sequence[str]) -> list[str] | None:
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
