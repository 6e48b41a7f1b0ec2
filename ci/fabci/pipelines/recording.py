"""Makes a case of each job, and takes the reports that jobs wrote into the pipeline's."""

import os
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
from fabci.pipelines.monitor import Ending
from fabci.pipelines.state import Attempt, PipelineState, Progress
from fabci.results.attempts import REBUILT
from fabci.results.merging import adopt, keeping_failures
from fabci.results.store import load_report
from fabci.results.verdict import Status, Verdict, judge


class JobRecorder:
    def __init__(self, context: Context, recorder: Recorder, dispatcher: Dispatcher) -> None:
        self._context, self._recorder, self._dispatcher = context, recorder, dispatcher
        self._out = context.report.out.path.absolute()
        self._builds: set[str] = set()
        self._earlier: defaultdict[str, list[Suite]] = defaultdict(list)
        """By job, the test suites of its last attempt, whose failures have to run again."""
        self._failed_attempts: dict[str, list[Suite]] = {}
        """The same for a job that is being retried. These are not in the report."""
        for suite in context.report.out.read().suites:
            if suite.job and suite.kind == TESTS:
                self._earlier[suite.job].append(suite)
        # A pipeline that is one worker's, or runs only some of its jobs, lacks the other shards.
        is_partial = "selected" in recorder.suite.properties or context.settings.nworkers > 1
        self._shards = ShardScope.SELECTED if is_partial else ShardScope.ALL

    def conclude(self, one: Progress, attempt: Attempt | None, ending: Ending) -> None:
        job, suites = one.job, list[Suite]()
        if attempt:
            try:
                suites, ending = self._with_its_report(job, attempt, ending)
            except Interrupted as signal:
                ending = Ending(Outcome.ERROR, str(signal), is_final=True)
            except FabciError as problem:
                cause = f"its results are missing: {explain(problem)}"
                reason = "; ".join(filter(None, [ending.reason, cause]))
                ending = Ending(Outcome.ERROR, reason, infrastructure=True)
            suites, ending = self._with_earlier_failures(job, suites, ending)
        case = self._case(job, attempt, ending)
        if attempt and case.outcome is Outcome.PASSED and not job.has_report:
            self._charge_diagnostics(case, job, Path(attempt.log), suites)
        may_retry = attempt and len(one.earlier) < job.retries and not ending.is_final
        if case.outcome.bad and any(each.leaked for _, each in (("", case), *bad_cases(suites))):
            may_retry = False  # a second attempt without the leak would excuse it
        is_rebuilt = any(REBUILT in suite.properties for suite in suites)
        if not (is_retried := case.outcome.bad and may_retry):
            self._keep(suites, in_place_of=self._earlier.pop(job.name, []) if attempt else [])
        stored = self._recorder.add(
            case, one_of_many=not is_retried, may_excuse=False, is_rebuilt=is_rebuilt
        )
        if is_retried:
            self._failed_attempts[job.name] = [suite for suite in suites if suite.kind == TESTS]
            one.earlier.append(case)
            self._recorder.expect_again(job.name)
            self._context.console.warn(f"{job.name}: {case.reason}. Trying again")
        else:
            one.case = stored

    def _with_its_report(
        self, job: Job, attempt: Attempt, ending: Ending
    ) -> tuple[list[Suite], Ending]:
        """A job's own report knows better than its exit code, which Make and Nox flatten."""
        if not (directory := self._dispatcher.collect(job, attempt)):
            if job.has_report and ending.outcome is Outcome.PASSED:
                return [], Ending(Outcome.ERROR, "ended with exit 0, but wrote no report")
            return [], ending
        report = load_report(directory)
        if report.state and not report.suites:  # a step that only left a note for later ones
            return [], ending
        if job.has_report and not report.suites and report.plan.tasks:
            return [], ending  # its task finished with nothing to do, as another worker has that
        # Whether the shards add up is for the pipeline's whole report to show.
        own = [replace(suite, shard_scope=ShardScope.SELECTED) for suite in report.suites]
        verdict = judge(own, as_one_cell=True)
        suites = adopt(self._context.report.out, report, directory, job.name, shards=self._shards)
        return suites, _in_the_light_of(verdict, ending)

    def _with_earlier_failures(
        self, job: Job, suites: list[Suite], ending: Ending
    ) -> tuple[list[Suite], Ending]:
        """A job does not pass while a test that failed in its last attempt has not run again."""
        earlier = self._failed_attempts.pop(job.name, None) or self._earlier.get(job.name, [])
        if not tally_all(earlier).bad:
            return suites, ending
        merged = keeping_failures(earlier, suites)
        if ending.outcome is Outcome.PASSED and (left := tally_all(merged).bad):
            reason = f"ended with exit 0, but {left} of its earlier failures did not run again"
            ending = Ending(Outcome.FAILED, reason)
        return merged, ending

    def _charge_diagnostics(self, case: Case, job: Job, log: Path, suites: list[Suite]) -> None:
        """Fail a job that exited 0 for what a sanitizer, a launcher or a runner printed in it."""
        if not log.exists() or not log.stat().st_size:
            return
        from fabci.logs import attribution, diagnostics  # most pipelines' start can do without

        secrets = self._context.supervisor.secrets
        # A fabci within the job has judged its own tests, and prints those that it excused.
        kinds = diagnostics.IN_ANY_TEST if suites else diagnostics.IN_A_LOG
        found = diagnostics.scan_file(log, self._recorder.accepted_diagnostics, kinds, secrets)
        cases = (one for suite in suites if found for one in suite.cases)
        judged = [one for each in cases for one in (each, *each.earlier) if one.reason]
        said = "\n".join(
            f"{one.reason} {' '.join(o.excerpt for o in one.outputs)}" for one in judged
        )
        if attribution.charge(case, [one for one in found if one.text[:40] not in said]):
            case.reproduce = self._context.reproduce(**self._context.invocation.only_job(job.name))

    def _case(self, job: Job, attempt: Attempt | None, ending: Ending) -> Case:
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
            case.started, case.duration = (
                attempt.started,
                round(max(0, (attempt.ended or now) - attempt.started), 3),
            )
        if log.exists():
            if attempt.result:
                if ending.outcome.bad:
                    self._context.supervisor.log_limit.cut(log, self._context.supervisor.secrets)
                mask_file(log, self._context.supervisor.secrets)
            output.log = os.path.relpath(log, self._out)
            output.excerpt = excerpt(log) if ending.outcome.bad else ""
        case.outputs = [output]
        return case

    def _keep(self, suites: list[Suite], in_place_of: list[Suite]) -> None:
        """A build is told by the job that made it, and not by each that found it in the cache."""
        if in_place_of:
            self._context.report.out.save(in_place_of=[s.name for s in in_place_of], may_wait=True)
        for suite in suites:
            if suite.kind == BUILD and suite.name in self._builds:
                if not tally(suite.cases).bad:
                    continue
                suite.name = f"{suite.name} #{len(self._context.report.suites)}"
            self._builds.add(suite.name)
            self._context.report.out.save(suite, may_wait=True)  # until the job's own case is saved
            self._context.report.suites.append(suite)


def lets_others_run(case: Case) -> bool:
    """A flaky job has done its work, even where that fails the run."""
    return case.outcome is Outcome.PASSED or case.flaky


def held_back_by(job: str) -> Ending:
    reason = f'not run: it depends on "{job}", which failed'
    return Ending(Outcome.SKIPPED, reason, not_run=NotRunReason.PREREQUISITE)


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


def _in_the_light_of(verdict: Verdict, ending: Ending) -> Ending:
    if not verdict.exit_code or ending.outcome is Outcome.ERROR:
        return ending
    bad = verdict.counts.bad
    found = f"its report has {bad} not passed" if bad else "no test in its report passed"
    reason = f"{ending.reason or 'ended with exit 0'}, and {found}"
    if verdict.status is Status.INFRASTRUCTURE_ERROR:
        return Ending(Outcome.ERROR, reason, infrastructure=True)
    return Ending(Outcome.FAILED, reason)
