"""Submits each job as soon as it can be, and deals with each ending."""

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
from fabci.pipelines.monitor import Ending, JobMonitor
from fabci.pipelines.recording import held_back_by, lets_others_run
from fabci.pipelines.schedulers.api import SchedulerUnavailable
from fabci.pipelines.schedulers.local import LocalScheduler
from fabci.pipelines.state import Attempt, PipelineState, Progress

_FAIL_FAST = Ending(Outcome.SKIPPED, "not run: --fail-fast", not_run=NotRunReason.FAIL_FAST)
Conclude = Callable[[Progress, Attempt | None, Ending], None]
"""Sets the job's case, or adds to its earlier ones if it is to be tried again."""


class Engine:
    """A batch scheduler is given the graph, so jobs age in its queue and start without fabci."""

    def __init__(
        self,
        context: Context,
        state: PipelineState,
        dispatcher: Dispatcher,
        conclude: Conclude,
        write_down: Callable[[], None] = lambda: None,
    ) -> None:
        """`write_down` is called between a submission and its release."""
        self._write_down = write_down
        self._context, self._dispatcher, self._conclude = context, dispatcher, conclude
        self._options, self._jobs = context.settings.pipeline, state.jobs
        self.watch = JobMonitor(context)
        self._numbers = {one.job.name: number for number, one in enumerate(state.jobs)}
        self._dependents: defaultdict[str, list[Progress]] = defaultdict(list)
        for one in state.jobs:
            for need in one.job.needs:
                self._dependents[need].append(one)
        self._active = {one.job.name: one for one in state.jobs if one.attempt}
        self._candidates = list(range(len(state.jobs)))
        """A heap of those whose turn may have come."""
        self._held: list[str] = []
        self._places = len({one.job.site for one in state.jobs})
        Path(state.logs).mkdir(parents=True, exist_ok=True)

    def play(self) -> None:
        """Until every job has its case."""
        while True:
            self.submit_all()
            if not self._active:
                return
            self._context.supervisor.wait(self._has_news, POLL)
            self.settle()

    def settle(self) -> None:
        for one, ending in self.watch.endings(
            list(self._active.values()), self._dispatcher.schedulers
        ):
            self._end(one, ending)

    def submit_all(self, *, pack: bool = True) -> None:
        """All that can be now. They are released together, once each is on record."""
        full: set[str] = set()
        postponed = []
        while self._candidates and len(full) < self._places:
            self._context.signals.check()
            one = self._jobs[number := heapq.heappop(self._candidates)]
            if (parents := self._parents(one)) is None:
                continue
            try:
                if one.job.site in full or not self._has_room(one):
                    full.add(one.job.site)
                    postponed.append(number)
                    continue
                group = self._group(one) if pack and not parents else [one]
                self._submit(group, parents)
            except SchedulerUnavailable:
                raise
            except FabciError as problem:
                is_ours = exit_code_for(problem) == EXIT_INFRASTRUCTURE
                self._end(one, Ending(Outcome.ERROR, explain(problem), is_ours))
        for number in postponed:
            heapq.heappush(self._candidates, number)
        if self._held:
            self._write_down()
            self._patiently(lambda: self._dispatcher.main.release(self._held))
            self._held = []
            self.watch.stir()

    def abort(self, reason: str, *, infrastructure: bool = False) -> int:
        """Cancel what is queued or running. Returns how many jobs were not running."""
        active = list(self._active.values())
        self._cancel(active)
        for one in active:
            attempt, one.attempt = one.attempt, None
            if attempt and attempt.started:
                self.watch.show_rest(one, attempt)
                self._conclude(
                    one, attempt, Ending(Outcome.ERROR, reason, infrastructure, is_final=True)
                )
        self._active.clear()
        return sum(not (one.case or one.earlier) for one in self._jobs)

    def _patiently(self, request: Callable[[], None]) -> None:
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

    def _has_news(self) -> bool:
        schedulers = self._dispatcher.schedulers.values()
        return any(isinstance(one, LocalScheduler) and one.has_news() for one in schedulers)

    def _has_room(self, one: Progress) -> bool:
        scheduler, most = self._dispatcher.scheduler_of(one.job), self._options.jobs
        if isinstance(scheduler, LocalScheduler):
            return scheduler.has_room(one.job)
        queued = (other.attempt for other in self._active.values() if not other.job.site)
        return not most or len({attempt.id for attempt in queued if attempt}) < most

    def _parents(self, one: Progress) -> list[Attempt] | None:
        """What the scheduler must wait for. None if the job cannot be submitted now."""
        if one.case or one.attempt:
            return None
        parents, is_batch = [], self._dispatcher.main.is_batch and not one.job.site
        for need in reversed(one.job.needs):  # the last is the likeliest to be unmet
            parent = self._jobs[self._numbers[need]]
            if parent.case:
                continue
            attempt = parent.attempt
            if not (is_batch and attempt and attempt.result and not attempt.is_packed):
                return None
            parents.append(attempt)
        return parents[::-1]

    def _group(self, first: Progress) -> list[Progress]:
        """With other short jobs that are ready and ask for the same."""

        def wish(one: Progress) -> object:
            job = one.job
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
                if other is not first and wish(other) == wish(first) and self._parents(other) == []:
                    group.append(other)
        return group

    def _submit(self, group: list[Progress], parents: list[Attempt]) -> None:
        self._patiently(lambda: self._dispatcher.submit(group, parents))
        for one in group:
            assert one.attempt
            self._active[one.job.name] = one
            one.attempt.queued = 0.0 if parents else time.time()
            if not one.attempt.result:
                one.attempt.started = one.attempt.queued
                continue
            self._held += [one.attempt.id] * (one is group[0])
            self._reconsider(self._dependents[one.job.name])

    def _end(self, one: Progress, ending: Ending | None) -> None:
        attempt, one.attempt = one.attempt, None
        self._active.pop(one.job.name, None)
        if ending and ending.outcome.bad and attempt and self._waits_for_others(one):
            # Perhaps only because a job that it needs has failed, which is yet to show.
            one.attempt, self._active[one.job.name] = attempt, one
            return
        if ending:
            self._conclude(one, attempt, ending)
        if one.case and lets_others_run(one.case):
            self._go_on_from(one)
            return
        below = list(self._descendants(one))
        self._cancel(below)
        for other in below:
            other.attempt = None
            self._active.pop(other.job.name, None)
            if one.case:
                self._conclude(other, None, held_back_by(one.job.name))
        self._reconsider([one])
        if one.case and self._context.settings.fail_fast:
            self._skip_the_waiting()

    def _waits_for_others(self, one: Progress) -> bool:
        return any(not self._jobs[self._numbers[need]].case for need in reversed(one.job.needs))

    def _go_on_from(self, one: Progress) -> None:
        for other in self._dependents[one.job.name]:
            if other.attempt and not other.attempt.queued and not self._waits_for_others(other):
                other.attempt.queued = time.time()
        self._reconsider(self._dependents[one.job.name])

    def _skip_the_waiting(self) -> None:
        waiting = [j for j in self._jobs if not j.case and not (j.attempt and j.attempt.started)]
        waiting = [one for one in waiting if not (one.attempt and one.attempt.is_packed)]
        self._cancel(waiting)
        for one in waiting:
            one.attempt = None
            self._active.pop(one.job.name, None)
            self._conclude(one, None, _FAIL_FAST)

    def _descendants(self, root: Progress) -> Iterator[Progress]:
        seen, stack = set(), [root]
        while stack:
            for other in self._dependents[stack.pop().job.name]:
                if other.job.name not in seen and not other.case:
                    seen.add(other.job.name)
                    stack.append(other)
                    yield other

    def _reconsider(self, jobs: list[Progress]) -> None:
        for one in jobs:
            heapq.heappush(self._candidates, self._numbers[one.job.name])

    def _cancel(self, jobs: list[Progress]) -> None:
        by_site: defaultdict[str, dict[str, None]] = defaultdict(dict)
        for one in jobs:
            if one.attempt:
                by_site[one.job.site][one.attempt.id] = None
        with contextlib.ExitStack() as each:  # all of them, even if one raises
            for site, ids in by_site.items():
                each.callback(self._dispatcher.schedulers[site].cancel, list(ids))
