"""Submits each job as soon as it can run, and handles retries, failures and dependents."""

import contextlib
import heapq
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from fabci.context.context import Context
from fabci.execution.signals import POLL
from fabci.model.errors import EXIT_INFRASTRUCTURE, FabciError, exit_code_for, explain
from fabci.model.results import NotRunReason, Outcome
from fabci.pipelines.dispatch import Dispatcher
from fabci.pipelines.monitor import JobEnding, JobMonitor
from fabci.pipelines.recording import blocked_by, unblocks_dependents
from fabci.pipelines.schedulers.api import QueueFull, SchedulerUnavailable
from fabci.pipelines.schedulers.local import LocalScheduler
from fabci.pipelines.state import JobAttempt, JobProgress, PipelineState

_FAIL_FAST = JobEnding(Outcome.SKIPPED, "not run: --fail-fast", not_run=NotRunReason.FAIL_FAST)
_SHORTEST_PAUSE = 0.5
"""Seconds before a job that a full queue refused is submitted again."""
RecordEnding = Callable[[JobProgress, JobAttempt | None, JobEnding], None]
"""Records how an attempt ended: sets the job's `case`, or adds to `earlier` if it is retried."""


class PipelineEngine:
    """Runs the jobs of a `PipelineState`, and updates their progress in it.

    A batch scheduler is given jobs together with their dependencies, before those have ended. The
    jobs thus gain priority in its queue meanwhile, and start without fabci's help.
    """

    def __init__(
        self,
        context: Context,
        state: PipelineState,
        dispatcher: Dispatcher,
        record_ending: RecordEnding,
        save_progress: Callable[[], None] = lambda: None,
    ) -> None:
        """`save_progress` is called after jobs are submitted, and before they are released."""
        self._save_progress = save_progress
        self._context, self._dispatcher, self._record_ending = context, dispatcher, record_ending
        self._options, self._jobs = context.settings.pipeline, state.jobs
        self.monitor = JobMonitor(context)
        self._numbers = {progress.job.name: number for number, progress in enumerate(state.jobs)}
        self._dependents: defaultdict[str, list[JobProgress]] = defaultdict(list)
        for progress in state.jobs:
            for need in progress.job.needs:
                self._dependents[need].append(progress)
        self._active = {progress.job.name: progress for progress in state.jobs if progress.attempt}
        self._candidates = list(range(len(state.jobs)))
        """A heap of the indexes of the jobs that may be ready to submit."""
        self._held: list[str] = []
        """The ids of the batch jobs that are submitted and not yet released."""
        self._full_since: float | None = None
        """Since when the batch scheduler has refused jobs because its queue is full."""
        self._next_try = 0.0
        self._site_count = len({progress.job.site for progress in state.jobs})
        Path(state.logs).mkdir(parents=True, exist_ok=True)

    def run(self) -> None:
        """Submit and follow jobs until every one has a result."""
        while True:
            self.submit_all()
            if not self._active and not self._candidates:
                return
            self._context.supervisor.wait(self._has_local_exit, POLL)
            self._collect_results()

    def submit_for_detaching(self) -> None:
        """Submit every job in an allocation of its own, waiting for room in a full queue."""
        self.submit_all(pack=False)
        while self._candidates:
            self._context.supervisor.wait(lambda: False, self._next_try - time.monotonic())
            self.submit_all(pack=False)

    def _collect_results(self) -> None:
        for progress, ending in self.monitor.finished_jobs(
            list(self._active.values()), self._dispatcher.schedulers
        ):
            self._finish(progress, ending)

    def submit_all(self, *, pack: bool = True) -> None:
        """Submit every job that can be submitted now, store their ids, and release them together.

        With `pack`, short jobs share allocations.
        """
        full: set[str] = set()
        postponed = []
        while self._candidates and len(full) < self._site_count:
            self._context.signals.check()
            progress = self._jobs[number := heapq.heappop(self._candidates)]
            if (parents := self._parents(progress)) is None:
                continue
            try:
                if progress.job.site in full or not self._has_room(progress):
                    full.add(progress.job.site)
                    postponed.append(number)
                    continue
                group = self._pack_with(progress) if pack and not parents else [progress]
                self._submit(group, parents)
            except SchedulerUnavailable:
                raise
            except FabciError as problem:
                if isinstance(problem, QueueFull) and self._wait_for_room(problem):
                    heapq.heappush(self._candidates, number)
                    continue
                is_infrastructure = exit_code_for(problem) == EXIT_INFRASTRUCTURE
                self._finish(
                    progress, JobEnding(Outcome.ERROR, explain(problem), is_infrastructure)
                )
        for number in postponed:
            heapq.heappush(self._candidates, number)
        if self._held:
            self._save_progress()
            self._retry_during_outage(lambda: self._dispatcher.main.release(self._held))
            self._held = []
            self.monitor.poll_sooner()

    def abort(self, reason: str, *, infrastructure: bool = False) -> int:
        """Cancel all queued and running jobs, and return the number of jobs that never started."""
        active = list(self._active.values())
        self._cancel(active)
        for progress in active:
            attempt, progress.attempt = progress.attempt, None
            if attempt and attempt.started:
                self.monitor.flush_log(progress, attempt)
                self._record_ending(
                    progress,
                    attempt,
                    JobEnding(Outcome.ERROR, reason, infrastructure, is_final=True),
                )
        self._active.clear()
        return sum(not (progress.case or progress.earlier) for progress in self._jobs)

    def _retry_during_outage(self, request: Callable[[], None]) -> None:
        """Repeat a request while the scheduler is unavailable, for up to `pipeline.outage`."""
        deadline, pause = time.monotonic() + self._options.outage, POLL
        while True:
            try:
                return request()
            except SchedulerUnavailable:
                if time.monotonic() > deadline:
                    raise
            self._context.signals.wait_for(
                lambda: False,
                pause := min(2 * pause, self._options.poll),
                what="the scheduler to answer again",
            )

    def _wait_for_room(self, refusal: QueueFull) -> bool:
        """Put off submissions for a while. Return False if the refusal has to count as final."""
        now = time.monotonic()
        if refusal.may_never_fit and not self._active:
            return False
        if self._full_since is None:
            self._full_since = now
        if (waited := now - self._full_since) > self._options.queue_timeout:
            return False
        if not self._next_try:
            self._context.console.note(f"waiting for room in the queue: {refusal}")
        self._next_try = now + min(self._options.poll, max(_SHORTEST_PAUSE, waited / 2))
        return True

    def _has_local_exit(self) -> bool:
        schedulers = self._dispatcher.schedulers.values()
        return any(isinstance(one, LocalScheduler) and one.has_exited_job() for one in schedulers)

    def _has_room(self, progress: JobProgress) -> bool:
        scheduler, limit = self._dispatcher.scheduler_of(progress.job), self._options.jobs
        if isinstance(scheduler, LocalScheduler):
            return scheduler.has_room(progress.job)
        if time.monotonic() < self._next_try:
            return False
        queued = (other.attempt for other in self._active.values() if not other.job.site)
        return not limit or len({attempt.id for attempt in queued if attempt}) < limit

    def _parents(self, progress: JobProgress) -> list[JobAttempt] | None:
        """Return the attempts that the job must wait for, or None if it cannot be submitted now."""
        if progress.case or progress.attempt:
            return None
        parents, is_batch = [], self._dispatcher.main.is_batch and not progress.job.site
        for need in reversed(progress.job.needs):  # The last need is the likeliest to be unmet.
            parent = self._jobs[self._numbers[need]]
            if parent.case:
                continue
            attempt = parent.attempt
            if not (is_batch and attempt and attempt.result and not attempt.is_packed):
                return None
            parents.append(attempt)
        return parents[::-1]

    def _pack_with(self, first: JobProgress) -> list[JobProgress]:
        """Return `first` and, if it is short, ready short jobs that need the same resources."""

        def resources(progress: JobProgress) -> object:
            job = progress.job
            return (
                job.short,
                job.site,
                job.partition,
                job.nodes,
                job.cores,
                job.is_task,
                job.options,
            )

        group = [first]
        if first.job.short and self._dispatcher.scheduler_of(first.job).is_batch:
            for other in (self._jobs[number] for number in sorted(set(self._candidates))):
                if len(group) == self._options.pack:
                    break
                if (
                    other is not first
                    and resources(other) == resources(first)
                    and self._parents(other) == []
                ):
                    group.append(other)
        return group

    def _submit(self, group: list[JobProgress], parents: list[JobAttempt]) -> None:
        self._retry_during_outage(lambda: self._dispatcher.submit(group, parents))
        if not group[0].job.site:
            self._full_since = None
        for progress in group:
            assert progress.attempt
            self._active[progress.job.name] = progress
            progress.attempt.queued = 0.0 if parents else time.time()
            if not progress.attempt.result:
                progress.attempt.started = progress.attempt.queued
                continue
            self._held += [progress.attempt.id] * (progress is group[0])
            self._reconsider(self._dependents[progress.job.name])

    def _finish(self, progress: JobProgress, ending: JobEnding | None) -> None:
        """Record the end of an attempt, and then unblock, cancel or resubmit the job's dependents.

        `ending` is None for a packed job that never started, which is submitted again.
        """
        attempt, progress.attempt = progress.attempt, None
        self._active.pop(progress.job.name, None)
        if ending and ending.outcome.bad and attempt and self._waits_for_others(progress):
            # It may have failed only because a job that it needs has, so wait for that result.
            progress.attempt, self._active[progress.job.name] = attempt, progress
            return
        if ending:
            self._record_ending(progress, attempt, ending)
        if progress.case and unblocks_dependents(progress.case):
            self._unblock_dependents(progress)
            return
        descendants = list(self._descendants(progress))
        self._cancel(descendants)
        for other in descendants:
            other.attempt = None
            self._active.pop(other.job.name, None)
            if progress.case:
                self._record_ending(other, None, blocked_by(progress.job.name))
        self._reconsider([progress])
        if progress.case and self._context.settings.fail_fast:
            self._skip_unstarted()

    def _waits_for_others(self, progress: JobProgress) -> bool:
        return any(
            not self._jobs[self._numbers[need]].case for need in reversed(progress.job.needs)
        )

    def _unblock_dependents(self, progress: JobProgress) -> None:
        """Start the queue time of dependents that now wait for nothing, and consider the others."""
        for other in self._dependents[progress.job.name]:
            if other.attempt and not other.attempt.queued and not self._waits_for_others(other):
                other.attempt.queued = time.time()
        self._reconsider(self._dependents[progress.job.name])

    def _skip_unstarted(self) -> None:
        """Apply --fail-fast. Packed jobs stay, since others in their allocation may be running."""
        waiting = [j for j in self._jobs if not j.case and not (j.attempt and j.attempt.started)]
        waiting = [
            progress
            for progress in waiting
            if not (progress.attempt and progress.attempt.is_packed)
        ]
        self._cancel(waiting)
        for progress in waiting:
            progress.attempt = None
            self._active.pop(progress.job.name, None)
            self._record_ending(progress, None, _FAIL_FAST)

    def _descendants(self, root: JobProgress) -> Iterator[JobProgress]:
        """Yield the unfinished jobs that depend on `root`, directly or not."""
        seen, stack = set(), [root]
        while stack:
            for other in self._dependents[stack.pop().job.name]:
                if other.job.name not in seen and not other.case:
                    seen.add(other.job.name)
                    stack.append(other)
                    yield other

    def _reconsider(self, jobs: list[JobProgress]) -> None:
        for progress in jobs:
            heapq.heappush(self._candidates, self._numbers[progress.job.name])

    def _cancel(self, jobs: list[JobProgress]) -> None:
        by_site: defaultdict[str, dict[str, None]] = defaultdict(dict)
        for progress in jobs:
            if progress.attempt:
                by_site[progress.job.site][progress.attempt.id] = None
        with contextlib.ExitStack() as each:  # Cancel on every site, even if one raises.
            for site, ids in by_site.items():
                each.callback(self._dispatcher.schedulers[site].cancel, list(ids))
