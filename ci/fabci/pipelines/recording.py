"""Records a case for each job, and merges the reports that jobs wrote into the pipeline's."""

import os
import socket
import time
from collections import defaultdict
from pathlib import Path

from msgspec.structs import replace

from fabci.config.pipeline import Job
from fabci.context.context import Context
from fabci.context.recorder import Recorder
from fabci.execution.files import mask_file
from fabci.model.errors import FabciError, Interrupted, explain
from fabci.model.results import (
    BUILD,
    TESTS,
    Case,
    NotRunReason,
    Outcome,
    Output,
    ShardScope,
    Suite,
    bad_cases,
    tally,
    tally_all,
)
from fabci.model.text import excerpt
from fabci.pipelines.dispatch import Dispatcher
from fabci.pipelines.monitor import JobEnding
from fabci.pipelines.schedulers.script import start_marker
from fabci.pipelines.state import JobAttempt, JobProgress, PipelineState
from fabci.results.attempts import EARLIER_BUILD
from fabci.results.axes import as_properties
from fabci.results.merging import import_suites, with_earlier_failures
from fabci.results.store import load_report
from fabci.results.verdict import Status, Verdict, judge


class JobRecorder:
    """Decides each job's result from how it ended, from its own report and from its log."""

    def __init__(self, context: Context, recorder: Recorder, dispatcher: Dispatcher) -> None:
        self._context, self._recorder, self._dispatcher = context, recorder, dispatcher
        self._out = context.report.out.path.absolute()
        self._builds: set[str] = set()
        self._earlier: defaultdict[str, list[Suite]] = defaultdict(list)
        """The test suites of each job's last attempt, by job. Their failed tests must run again."""
        self._failed_attempts: dict[str, list[Suite]] = {}
        """The same for a job that is being retried. These are not in the report."""
        for suite in context.report.out.read().suites:
            if suite.job and suite.kind == TESTS:
                self._earlier[suite.job].append(suite)
        # A pipeline that is one worker's, or runs only some of its jobs, lacks the other shards.
        is_partial = "selected" in recorder.suite.properties or context.settings.nworkers > 1
        self._shards = ShardScope.SELECTED if is_partial else ShardScope.ALL

    def record_ending(
        self, progress: JobProgress, attempt: JobAttempt | None, ending: JobEnding
    ) -> None:
        """Record an attempt, as the job's final case or as a failure that will be retried.

        `attempt` is None for a job that was never submitted, or was cancelled before it started.
        """
        job, suites = progress.job, list[Suite]()
        if attempt:
            try:
                suites, ending = self._merge_job_report(job, attempt, ending)
            except Interrupted as signal:
                ending = JobEnding(Outcome.ERROR, str(signal), is_final=True)
            except FabciError as problem:
                cause = f"its results are missing: {explain(problem)}"
                reason = "; ".join(filter(None, [ending.reason, cause]))
                ending = JobEnding(Outcome.ERROR, reason, infrastructure=True)
            suites, ending = self._with_earlier_failures(job, suites, ending)
        case = self._case(job, attempt, ending)
        case.axes, case.hosts = dict(job.axes), _hosts_of(job, attempt, suites)
        if attempt and case.outcome is Outcome.PASSED and not job.has_report:
            self._check_diagnostics(case, job, Path(attempt.log), suites)
        may_retry = attempt and len(progress.earlier) < job.retries and not ending.is_final
        if case.outcome.bad and any(each.leaked for _, each in (("", case), *bad_cases(suites))):
            may_retry = False  # a second attempt without the leak would hide it
        is_rebuilt = any(EARLIER_BUILD in suite.properties for suite in suites)
        if not (is_retried := case.outcome.bad and may_retry):
            self._save_suites(
                suites, in_place_of=self._earlier.pop(job.name, []) if attempt else []
            )
        stored = self._recorder.add(
            case, one_of_many=not is_retried, may_excuse=False, is_rebuilt=is_rebuilt
        )
        if is_retried:
            self._failed_attempts[job.name] = [suite for suite in suites if suite.kind == TESTS]
            progress.earlier.append(case)
            self._recorder.expect_again(job.name)
            self._context.console.warn(f"{job.name}: {case.reason}. Trying again")
        else:
            progress.case = stored

    def _merge_job_report(
        self, job: Job, attempt: JobAttempt, ending: JobEnding
    ) -> tuple[list[Suite], JobEnding]:
        """Return the suites of the job's own report, and the ending that they imply.

        The report says more than the exit code, which Make and Nox reduce to a plain failure.
        """
        if not (directory := self._dispatcher.collect(job, attempt)):
            if job.has_report and ending.outcome is Outcome.PASSED:
                return [], JobEnding(Outcome.ERROR, "ended with exit 0, but wrote no report")
            return [], ending
        report = load_report(directory)
        if report.state and not report.suites:  # The job only stored state for later steps.
            return [], ending
        if job.has_report and not report.suites and report.plan.tasks:
            return [], ending  # Its task had nothing to do: another worker has that shard.
        # Only the pipeline's whole report can show whether all the shards are there.
        own = [replace(suite, shard_scope=ShardScope.SELECTED) for suite in report.suites]
        verdict = judge(own, as_one_cell=True)
        suites = import_suites(
            self._context.report.out, report, directory, job.name, shards=self._shards
        )
        # A build is listed once for all the jobs that use it, so it has only its own axes.
        axes = as_properties(self._context.supervisor.secrets.mask_all(job.axes))
        for suite in (suite for suite in suites if suite.kind != BUILD):
            suite.properties = suite.properties | axes
        return suites, _combine_with_verdict(verdict, ending)

    def _with_earlier_failures(
        self, job: Job, suites: list[Suite], ending: JobEnding
    ) -> tuple[list[Suite], JobEnding]:
        """Keep the earlier failures that did not run again, and fail the job for them."""
        earlier = self._failed_attempts.pop(job.name, None) or self._earlier.get(job.name, [])
        if not tally_all(earlier).bad:
            return suites, ending
        merged = with_earlier_failures(earlier, suites)
        if ending.outcome is Outcome.PASSED and (left := tally_all(merged).bad):
            reason = f"ended with exit 0, but {left} of its earlier failures did not run again"
            ending = JobEnding(Outcome.FAILED, reason)
        return merged, ending

    def _check_diagnostics(self, case: Case, job: Job, log: Path, suites: list[Suite]) -> None:
        """Fail a job that exited 0 for what a sanitizer, a launcher or a runner printed in it."""
        if not log.exists() or not log.stat().st_size:
            return
        from fabci.logs import attribution, diagnostics, scanner  # These are slow to import.

        secrets = self._context.supervisor.secrets
        # A fabci within the job has judged its own tests, and prints those that it excused.
        kinds = diagnostics.IN_ANY_TEST if suites else diagnostics.IN_A_LOG
        found = scanner.scan_file(log, self._recorder.accepted_diagnostics, kinds, secrets)
        cases = (one for suite in suites if found for one in suite.cases)
        judged = [one for each in cases for one in (each, *each.earlier) if one.reason]
        reported = "\n".join(
            f"{one.reason} {' '.join(o.excerpt for o in one.outputs)}" for one in judged
        )
        if attribution.attribute_diagnostics(
            case, [one for one in found if one.text[:40] not in reported]
        ):
            case.reproduce = self._context.reproduce(**self._context.invocation.only_job(job.name))

    def _case(self, job: Job, attempt: JobAttempt | None, ending: JobEnding) -> Case:
        """Return a job's case. A batch job's log is masked here, since fabci did not write it."""
        now = time.time()
        case = Case(
            job.name, ending.outcome, ending.reason, now, infrastructure=ending.infrastructure
        )
        case.not_run = ending.not_run
        if ending.outcome.bad:
            case.reproduce = self._context.reproduce(**self._context.invocation.only_job(job.name))
        if not attempt:
            return case
        log = Path(attempt.log).absolute()
        output = Output(f"job {attempt.id}" if attempt.result else "job", job.command_line)
        if attempt.started:
            case.started = attempt.started
            case.duration = round(max(0, (attempt.ended or now) - attempt.started), 3)
        if log.exists():
            if attempt.result:
                if ending.outcome.bad:
                    self._context.supervisor.log_limit.cut(log, self._context.supervisor.secrets)
                mask_file(log, self._context.supervisor.secrets)
            output.log = os.path.relpath(log, self._out)
            output.excerpt = excerpt(log) if ending.outcome.bad else ""
        case.outputs = [output]
        return case

    def _save_suites(self, suites: list[Suite], in_place_of: list[Suite]) -> None:
        """Add a job's suites to the report.

        A passed build is listed once, and not again for each job that found it in the cache.
        """
        if in_place_of:
            self._context.report.out.save(in_place_of=[s.name for s in in_place_of], may_wait=True)
        for suite in suites:
            if suite.kind == BUILD and suite.name in self._builds:
                if not tally(suite.cases).bad:
                    continue
                suite.name = f"{suite.name} #{len(self._context.report.suites)}"
            self._builds.add(suite.name)
            self._context.report.out.save(suite, may_wait=True)  # written with the job's own case
            self._context.report.suites.append(suite)


def _hosts_of(job: Job, attempt: JobAttempt | None, suites: list[Suite]) -> list[str]:
    """Return the host on which a job's command ran. On a site, only its report tells that."""
    if not attempt:
        return []
    if job.site:
        return sorted({suite.host for suite in suites if suite.host})
    if not attempt.result:
        return [socket.gethostname()]
    try:
        return start_marker(Path(attempt.result)).read_text(errors="replace").split()
    except OSError:  # It never started.
        return []


def unblocks_dependents(case: Case) -> bool:
    """Return whether a job's dependents may run.

    They may after a flaky job, even where flakiness fails the run.
    """
    return case.outcome is Outcome.PASSED or case.flaky


def blocked_by(job: str) -> JobEnding:
    """Return the ending of a job that is skipped because it depends on the failed `job`."""
    reason = f'not run: it depends on "{job}", which failed'
    return JobEnding(Outcome.SKIPPED, reason, not_run=NotRunReason.PREREQUISITE)


def forget_suites(context: Context, state: PipelineState, recorder: Recorder) -> None:
    """Remove the suites of the jobs that are about to run again. The others still count.

    Failed tests stay until their job has run again, unless its command has changed.
    """
    due = {one.job.name: not one.case for one in state.jobs}
    changed = {case.name for case in recorder.suite.cases if case.not_run is NotRunReason.CHANGED}
    theirs = [suite for suite in context.report.out.read().suites if suite.job in due]
    failed = {
        s.name for s in theirs if s.kind == TESTS and s.job not in changed and tally(s.cases).bad
    }
    context.report.out.remove({suite.name for suite in theirs if due[suite.job]} - failed)
    context.report.suites += [suite for suite in theirs if not due[suite.job]]


def _combine_with_verdict(verdict: Verdict, ending: JobEnding) -> JobEnding:
    """Fail a job whose own report does not pass, whatever its exit code was."""
    if not verdict.exit_code or ending.outcome is Outcome.ERROR:
        return ending
    bad = verdict.counts.bad
    found = f"its report has {bad} not passed" if bad else "no test in its report passed"
    reason = f"{ending.reason or 'ended with exit 0'}, and {found}"
    if verdict.status is Status.INFRASTRUCTURE_ERROR:
        return JobEnding(Outcome.ERROR, reason, infrastructure=True)
    return JobEnding(Outcome.FAILED, reason)
