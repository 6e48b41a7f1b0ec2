"""The tasks that a pipeline names: as its jobs, and to be called before and after them."""

import dataclasses
import functools
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from fabci.config.loading import Override
from fabci.context.recorder import Reported
from fabci.execution.short_commands import check_output
from fabci.model.commands import Command
from fabci.model.errors import UsageError, unknown
from fabci.model.invocation import Invocation
from fabci.runtime.call import Call
from fabci.runtime.definition import TASKS, Trait
from fabci.runtime.execute import execute
from fabci.runtime.planning import TaskGroup
from fabci.runtime.task_settings import given_flags
from fabci.runtime.teardown_guard import ON_EXIT, TeardownGuard


class InnerTasks:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._guard: TeardownGuard | None = None

    def check(self, words: Sequence[str]) -> None:
        name, *rest = words or [""]
        if name not in TASKS and name not in self._users_tasks:
            raise UsageError(unknown("task", name, [*TASKS, *self._users_tasks]))
        if name not in TASKS:
            return
        flags = TASKS[name].parse(rest)
        if "out" in flags:
            raise UsageError("--out would keep it from the pipeline's report")
        if "dry_run" in flags:
            raise UsageError("with --dry-run it would pass without having run")
        if name == "run-pipeline" and "config" not in flags:
            raise UsageError("it would run itself. Give it another --config")

    def user_task_command(self, words: Sequence[str], *, on_site: bool = False) -> list[str] | None:
        """Return the command for a task of the user's tasks.py, or None for one of fabci's."""
        if words[0] in TASKS:
            return None
        here = [sys.executable, "-m", "invoke", f"--search-root={Path.cwd()}"]
        return [*(["inv"] if on_site else here), *words]

    def planned(self, words: Sequence[str]) -> Invocation | None:
        """Return the call to store in the plan for a step, or None if it adds no results."""
        context, task = self._call.context, TASKS.get(words[0])
        if not task or not task.has(Trait.ADDS_RESULTS):
            return None
        flags = given_flags({"config": self._call.flags.get("config"), **task.parse(words[1:])})
        call = dataclasses.replace(context.invocation, task=task.typed_name, flags=flags)
        context.supervisor.secrets.learn_from_words(words)
        return call.masked(context.supervisor.secrets)

    def call(self, words: Sequence[str]) -> int:
        """Run a step, and return its exit code. One that fails also fails the pipeline.

        After a step that costs money, `on-exit` runs whether the pipeline names it or not.
        """
        command = self.user_task_command(words)
        code = self._call_users_task(words[0], command) if command else self._call_own_task(words)
        if code and not self._call.failed_step:
            self._call.failed_step = Reported(f"its step `{words[0]}` ended with exit {code}", code)
        return code

    def _call_own_task(self, words: Sequence[str]) -> int:
        call, name, task = self._call, words[0], TASKS[words[0]]
        shared = {"out": str(call.context.report.out.path), "config": call.flags.get("config")}
        if task.has(Trait.COSTS_MONEY) and not self._guard:
            self._guard = TeardownGuard({**shared, "made_after": repr(time.time())})
            call.context.held.callback(lambda: self._guard and self.call([ON_EXIT]))
        flags = self._guard.flags if self._guard and name == ON_EXIT else shared
        flags = {flag: value for flag, value in flags.items() if flag in task.flags}
        afresh = [*call.overrides, Override("rerun", False, "the pipeline")]
        group = TaskGroup(call.context.report.task.task.group)
        code = execute(task, {**flags, **task.parse(words[1:])}, under=afresh, group=group).code
        if name == ON_EXIT and self._guard:
            self._guard.dismiss()
            self._guard = None
        return code

    def _call_users_task(self, name: str, argv: Sequence[str]) -> int:
        context, config = self._call.context, self._call.flags.get("config")
        env = {"FABCI_OUT": str(context.report.out.path.absolute())}
        env |= {"FABCI_CONFIG": str(Path(config).absolute())} if config else {}
        with context.supervisor.scratch() as scratch:
            log, limit = scratch / "output", context.settings.pipeline.timeout or math.inf
            ended = context.supervisor.run(Command(argv, env, Path.cwd()), log, limit)
            context.console.note(f"== {name}\n{log.read_text(errors='replace')}".rstrip())
        return min(ended.shell_status, 1)

    @functools.cached_property
    def _users_tasks(self) -> list[str]:
        """The tasks in the nearest tasks.py. That is code, so it is read only when it is needed."""
        return (
            check_output(sys.executable, "-m", "invoke", "--complete", "--", "inv") or ""
        ).split()
