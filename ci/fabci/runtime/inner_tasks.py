"""The tasks that a pipeline names: as its jobs, and to be called before and after them."""

import dataclasses
import time
from collections.abc import Sequence

from fabci.config.loading import Override
from fabci.context.recorder import Reported
from fabci.model.errors import UsageError, unknown
from fabci.model.invocation import Invocation
from fabci.runtime.call import Call
from fabci.runtime.definition import TASKS
from fabci.runtime.execute import execute
from fabci.runtime.planning import TaskGroup
from fabci.runtime.task_settings import given_flags
from fabci.runtime.teardown_guard import COST_MONEY, ON_EXIT, TeardownGuard


class InnerTasks:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._standby: TeardownGuard | None = None

    def check(self, words: Sequence[str]) -> None:
        name, *rest = words or [""]
        if name not in TASKS:
            raise UsageError(unknown("task", name, TASKS))
        flags = TASKS[name].parse(rest)
        if "out" in flags:
            raise UsageError("--out would keep it from the pipeline's report")
        if "dry_run" in flags:
            raise UsageError("with --dry-run it would pass without having run")
        if name == "run-pipeline" and "config" not in flags:
            raise UsageError("it would run itself. Give it another --config")

    def planned(self, words: Sequence[str]) -> Invocation | None:
        context, task = self._call.context, TASKS[words[0]]
        if not task.adds_results:
            return None
        flags = given_flags({"config": self._call.flags.get("config"), **task.parse(words[1:])})
        call = dataclasses.replace(context.invocation, task=task.typed_name, flags=flags)
        context.supervisor.secrets.learn_from_words(words)
        return call.masked(context.supervisor.secrets)

    def call(self, words: Sequence[str]) -> int:
        """One that fails also fails a run that would have passed.

        After one that costs money, `on-exit` runs whether the pipeline names it or not.
        """
        call, name, task = self._call, words[0], TASKS[words[0]]
        shared = {"out": str(call.context.report.out.path), "config": call.flags.get("config")}
        if name in COST_MONEY and not self._standby:
            self._standby = TeardownGuard({**shared, "made_after": repr(time.time())})
            call.context.held.callback(lambda: self._standby and self.call([ON_EXIT]))
        flags = self._standby.flags if self._standby and name == ON_EXIT else shared
        flags = {flag: value for flag, value in flags.items() if flag in task.flags}
        afresh = [*call.overrides, Override("rerun", False, "the pipeline")]
        group = TaskGroup(call.context.report.task.task.group)
        code = execute(task, {**flags, **task.parse(words[1:])}, under=afresh, group=group).code
        if name == ON_EXIT and self._standby:
            self._standby.dismiss()
            self._standby = None
        if code and not call.failed_step:
            call.failed_step = Reported(f"its step `{name}` ended with exit {code}", code)
        return code
