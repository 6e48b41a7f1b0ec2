"""Makes a case of each job, and takes the reports that jobs wrote into the pipeline's."""

import os
import time
from pathlib import Path

from fabci.execution.files import blot_out
from fabci.model.errors import FabciError, Interrupted, explain
from fabci.model.pipeline import Job
from fabci.model.results import BUILD, Case, Outcome, Output, Suite, tally, tally_all
from fabci.pipelines.dispatch import Dispatcher
from fabci.pipelines.state import Attempt, PipelineState, Progress
from fabci.pipelines.verdicts import Ending
from fabci.readers.text import excerpt
from fabci.reports.merging import adopt
from fabci.results.attempts import NOT_RUN, REBUILT
from fabci.run import Recorder, Run


class Scribe:
    def __init__(self, run: Run, recorder: Recorder, dispatcher: Dispatcher) -> None:
        self._run, self._recorder, self._dispatcher = run, recorder, dispatcher
        self._out = run.out.path.absolute()
        self._builds: set[str] = set()

    def conclude(self, one: Progress, attempt: Attempt | None, ending: Ending) -> None:
        job, suites = one.job, []
        if attempt:
            try:
                report = self._dispatcher.collect(job, attempt)
                suites = adopt(self._run.out, report, job.name) if report else []
                ending = _in_the_light_of(suites, ending)
            except Interrupted as signal:
                ending = Ending(Outcome.ERROR, str(signal), is_final=True)
            except FabciError as problem:
                cause = f"its results are missing: {explain(problem)}"
                reason = "; ".join(filter(None, [ending.reason, cause]))
                ending = Ending(Outcome.ERROR, reason, infrastructure=True)
        case = self._case(job, attempt, ending)
        may_retry = attempt and len(one.earlier) < job.retries and not ending.is_final
        is_rebuilt = any(REBUILT in suite.properties for suite in suites)
        if not (is_retried := ending.outcome.bad and may_retry):
            self._keep(suites)
        stored = self._recorder.add(
            case, one_of_many=not is_retried, may_excuse=False, is_rebuilt=is_rebuilt
        )
        if is_retried:
            one.earlier.append(case)
            self._recorder.expect_again(job.name)
            self._run.console.warn(f"{job.name}: {case.reason}. Trying again")
        else:
            one.case = stored

    def _case(self, job: Job, attempt: Attempt | None, ending: Ending) -> Case:
        now = time.time()
        case = Case(
            job.name, ending.outcome, ending.reason, now, infrastructure=ending.infrastructure
        )
        if ending.outcome.bad:
            case.reproduce = self._run.reproduce(**self._run.invocation.only_job(job.name))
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
                    self._run.supervisor.floods.cut(log, self._run.supervisor.secrets)
                blot_out(log, self._run.supervisor.secrets)
            output.log = os.path.relpath(log, self._out)
            output.excerpt = excerpt(log) if ending.outcome.bad else ""
        case.outputs = [output]
        return case

    def _keep(self, suites: list[Suite]) -> None:
        """A build is told by the job that made it, and not by each that found it in the cache."""
        for suite in suites:
            if suite.kind == BUILD and suite.name in self._builds:
                if not tally(suite.cases).bad:
                    continue
                suite.name = f"{suite.name} #{len(self._run.suites)}"
            self._builds.add(suite.name)
            self._run.out.save(suite, final=True)
            self._run.suites.append(suite)


def lets_others_run(case: Case) -> bool:
    """A flaky job has done its work, even where that fails the run."""
    return case.outcome is Outcome.PASSED or case.flaky


def held_back_by(job: str) -> str:
    return f'{NOT_RUN} it depends on "{job}", which failed'


def forget_suites(run: Run, state: PipelineState) -> None:
    """Those of the jobs that are about to run again. The others still count."""
    due = {one.job.name: not one.case for one in state.jobs}
    theirs = [suite for suite in run.out.read().suites if suite.job in due]
    run.out.exchange([suite.name for suite in theirs if due[suite.job]], [])
    run.suites += [suite for suite in theirs if not due[suite.job]]


def _in_the_light_of(suites: list[Suite], ending: Ending) -> Ending:
    """A job's own report knows better than its exit code, which Make and Nox flatten."""
    counts = tally_all(suites)
    if not counts.bad or ending.outcome is Outcome.ERROR:
        return ending
    reason = f"{ending.reason or 'ended with exit 0'}, and its report has {counts.bad} not passed"
    if counts.infrastructure == counts.bad:
        return Ending(Outcome.ERROR, reason, infrastructure=True)
    return Ending(Outcome.FAILED, reason)
