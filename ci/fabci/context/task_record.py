"""One task's entry in the stored plan, from before its work starts until it has ended."""

import os
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from fabci.model.invocation import Invocation
from fabci.model.results import Plan, PlannedTask, Suite, TaskState
from fabci.reports.directory import TAP, OutputDirectory
from fabci.results.plan import does_work_of, suite_of_task


def new_id() -> str:
    return os.urandom(6).hex()


def planned_task(call: Invocation, group: str, *, can_rerun: bool, cell: str = "") -> PlannedTask:
    """A task that is waiting for its turn. The secrets in `call` have to be masked."""
    task = PlannedTask(new_id(), TaskState.WAITING, call, cell, group, socket.gethostname())
    return replace(task, started=time.time(), can_rerun=can_rerun)


@dataclass
class TaskRecord:
    """From `start` until `finish`, the report cannot pass, however this process ends."""

    out: OutputDirectory
    task: PlannedTask
    as_typed: Invocation | None = None
    """The call as an earlier task of its chain planned it, without the flags that it inherits."""
    later: Sequence[PlannedTask] = ()
    """The tasks of its chain, or the cells of Nox, that are to run too."""
    is_started: bool = False
    _replaced: list[PlannedTask] = field(default_factory=list)
    _made_directory: bool = False
    _had_report: bool = False
    _had_tap: bool = False

    def __post_init__(self) -> None:
        self.out.ignored_tasks = {self.task.id, self.task.group} - {""}

    def start(self) -> None:
        """Store the plan, unless it is stored already."""
        if self.is_started:
            return
        out, self.task.state = self.out, TaskState.RUNNING
        self._made_directory, self._had_report = not out.path.exists(), out.exists
        self._had_tap = (out.path / TAP).exists()
        with out.starting(self.task) as plan:
            out.unpublish()
            self._replaced = self._made_up_for(plan)
            gone = {task.id for task in self._replaced}
            plan.tasks = [*(task for task in plan.tasks if task.id not in gone), replace(self.task)]
            self._add_later(plan)
        self.is_started = True
        out.write_junit()

    def finish(self, *, passed_nothing: bool = False) -> None:
        self._end(state=TaskState.PASSED_NOTHING if passed_nothing else TaskState.FINISHED)

    def break_off(self, reason: str, *, infrastructure: bool = False, any_flags: bool) -> None:
        """Mark the task as unfinished. With `any_flags`, any later call in its cell replaces it."""
        self.start()
        self._end(
            state=TaskState.BROKE_OFF,
            reason=reason,
            infrastructure=infrastructure,
            any_flags=any_flags,
        )

    def as_error(self, reason: str, infrastructure: bool) -> Suite:
        return suite_of_task(replace(self.task, reason=reason, infrastructure=infrastructure))

    def withdraw(self) -> None:
        """Leave the report as it was before `start`, for a task that turned out to do nothing."""
        if not self.is_started:
            return
        self.is_started, own = False, {self.task.id, *(task.id for task in self.later)}
        with self.out.editing() as report:
            others = [task for task in report.plan.tasks if task.id not in own]
            report.plan.tasks = others + self._replaced
        self.leave()
        if self._had_report or not self.out.remove_if_unused(whole=self._made_directory):
            self.out.publish(tap=self._had_tap, to_ci=False)

    def plan_later_tasks(self) -> None:
        """Store the rest of the chain, for a task that has no results of its own but can fail."""
        with self.out.editing() as report:
            self._add_later(report.plan)

    def plan_steps(self, calls: Sequence[Invocation]) -> None:
        """Store the tasks that this one is about to call."""
        self.later = [planned_task(call, self.task.group, can_rerun=True) for call in calls]
        self.plan_later_tasks()

    def leave(self) -> None:
        """Let others reset the report. If the task has not ended by now, it counts as killed."""
        self.out.leave(self.task)

    def _end(self, **changes: object) -> None:
        self.task = replace(self.task, **changes)
        with self.out.editing() as report:
            others = [task for task in report.plan.tasks if task.id != self.task.id]
            report.plan.tasks = [*others, self.task]

    def _made_up_for(self, plan: Plan) -> list[PlannedTask]:
        """Return the plan's entries that this task replaces, and those that are obsolete."""
        forms = [self.task, replace(self.task, call=self.as_typed or self.task.call)]
        with_suites = {suite.task for suite in plan.suites.values()}
        # An unfinished suite keeps the report from passing until its own tests have run.
        killed_in_a_suite = {
            suite.task
            for name, suite in plan.suites.items()
            if not suite.finished and not self.out.is_running(name)
        }

        def is_replaced(task: PlannedTask) -> bool:
            if task.state.has_ended and task.id not in with_suites:
                return task.group != self.task.group
            old = replace(task, any_flags=True) if task.id in killed_in_a_suite else task
            return any(does_work_of(form, old) for form in forms)

        return list(filter(is_replaced, plan.tasks))

    def _add_later(self, plan: Plan) -> None:
        ours = (task for task in plan.tasks if task.group == self.task.group)
        present = {task.call.work for task in ours if task.call}
        present |= {self.as_typed.work} if self.as_typed else set()
        new = {task.call.work: task for task in self.later if task.call}
        new = {work: task for work, task in new.items() if work not in present}
        # This chain takes over the tasks that an earlier chain never reached.
        waiting = [task for task in plan.tasks if task.state is TaskState.WAITING]
        taken = [task for task in waiting if task.call and task.call.work in new]
        self._replaced += taken
        gone = {task.id for task in taken}
        plan.tasks = [*(task for task in plan.tasks if task.id not in gone), *new.values()]
